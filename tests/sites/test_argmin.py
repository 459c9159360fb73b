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


def test_the_objective_may_solve_an_ode():
    def rate(level):
        def objective(k, _):
            decayed = npo.ode.solve(lambda t, y, k: -k * y, 1.0, jnp.array([2.0]), k).ys[0]
            return (decayed - level) ** 2

        return npo.argmin("k", objective, 3.0)

    found = jax.jit(jax.value_and_grad(rate))(0.25)
    np.testing.assert_allclose(found, [np.log(4) / 2, -2], rtol=1e-5)


@pytest.mark.slow
def test_nuts_recovers_a_posterior_that_failures_truncate():
    def truncated():
        a = numpyro.sample("a", dist.Normal(1.0))
        npo.argmin("z", lambda z, _: a * z**2 / 2 - z, 0.0)

    with pytest.warns(UserWarning, match="'z' failed"):
        posterior = npo.mcmc(truncated, progress=False).posterior
    np.testing.assert_allclose(posterior["z"], 1 / posterior["a"])
    assert posterior["a"].min() > 0
    assert posterior["a"].mean() == pytest.approx(stats.truncnorm(-1, np.inf, 1).mean(), abs=0.1)
