import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats

import numpyro_ode as npo


def model(adjoint=None):
    a = numpyro.sample("a", dist.Normal())
    z = npo.argmin("z", lambda z, _: a * z**2 / 2 - z, 0.0, adjoint=adjoint)
    numpyro.sample("y", dist.Normal(z), obs=1.0)


@pytest.mark.parametrize("adjoint", [npo.modes.Implicit(), npo.modes.KStep(2)])
def test_density_follows_the_minimiser_and_is_zero_where_there_is_none(adjoint):
    density = jax.jit(jax.value_and_grad(lambda a: log_density(model, (adjoint,), {}, {"a": a})[0]))
    value, slope = density(2.0)
    assert value == pytest.approx(stats.norm.logpdf(2) + stats.norm.logpdf(0.5))
    assert slope == pytest.approx(-2 + 0.5 * -0.25)
    for a in [0.0, -1.0]:
        value, slope = density(a)
        assert value == -np.inf
        assert slope == pytest.approx(-a)


def test_prediction_from_a_failed_search_is_nan():
    def predictor():
        a = numpyro.sample("a", dist.Normal())
        npo.argmin("z", lambda z, a: a * z["u"] ** 2 / 2 - z["u"], {"u": 0.0}, a)

    draws = Predictive(predictor, {"a": jnp.array([2.0, -1.0])})(jax.random.key(0))
    np.testing.assert_allclose(draws["z.u"], [0.5, np.nan])
