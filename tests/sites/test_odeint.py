import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from numpyro.infer.util import log_density
from scipy import stats

import numpyro_ode as npo

KEY = jax.random.key(0)


def square(likelihood=None):
    """y(1) = 1 / (1 - a), which blows up for a of one or more."""
    a = numpyro.sample("a", dist.Normal(0, 1))
    y = npo.odeint("y", lambda t, y, a: a * y**2, 1.0, [1.0], a, method="tsit5")
    if likelihood is not None:
        numpyro.sample("seen", likelihood(y), obs=jnp.zeros(1, int))


@pytest.mark.parametrize("likelihood", [None, dist.Poisson, dist.BernoulliLogits, dist.Exponential])
def test_a_failed_solve_has_no_density_whatever_uses_it(likelihood):
    assert log_density(square, (likelihood,), {}, {"a": 2.0})[0] == -np.inf


def test_a_good_solve_adds_nothing_to_the_density():
    density, trace = log_density(square, (), {}, {"a": 0.5})
    assert_allclose([density, trace["y"]["value"][0]], [stats.norm.logpdf(0.5), 2], rtol=1e-5)


def test_numpyros_sampler_never_accepts_a_failure():
    sampler = MCMC(NUTS(square), num_warmup=100, num_samples=600, progress_bar=False)
    sampler.run(KEY)
    draws = sampler.get_samples()
    assert draws["a"].max() < 1
    assert abs(draws["a"].mean() - stats.truncnorm.mean(-np.inf, 1)) < 0.25
    assert np.isfinite(draws["y"]).all()


def test_a_prediction_from_a_failure_is_nan():
    def model():
        a = numpyro.sample("a", dist.Normal(0, 1))
        y = npo.odeint("y", lambda t, y, a: a * y**2, 1.0, [1.0], a, method="tsit5")
        numpyro.sample("seen", dist.Normal(y, 1e-9))

    predicted = Predictive(model, {"a": jnp.array([0.5, 2.0])})(KEY)
    assert_allclose(predicted["seen"][:, 0], [2, np.nan], rtol=1e-5)
    assert_allclose(predicted["y"][:, 0], [2, np.nan], rtol=1e-5)


def population(seen):
    with handlers.scope(prefix="arm"), numpyro.plate("subjects", 3):
        start = numpyro.sample("start", dist.Normal(0, 1))
        y0, ts, subject = {"level": start}, np.full(3, np.log(2)), jnp.arange(3)
        y = npo.odeint(
            "y", lambda t, y, _: {"level": y["level"]}, y0, ts, subject=subject, method="tsit5"
        )
        numpyro.sample("seen", dist.Normal(y["level"], 1), obs=seen)


def test_the_site_works_in_a_plate_and_a_scope_under_svi():
    seen = np.array([-1.0, 0.0, 5.0])
    trace = handlers.trace(handlers.seed(population, 0)).get_trace(seen)
    assert trace["arm/y.level"]["value"].shape == (3,)
    guide = autoguide.AutoDelta(population)
    fit = SVI(population, guide, numpyro.optim.Adam(0.05), Trace_ELBO()).run(
        KEY, 400, seen, progress_bar=False
    )
    assert_allclose(guide.median(fit.params)["arm/start"], 0.4 * seen, atol=1e-3)


def test_the_model_renders():
    assert "y" in numpyro.render_model(square, (dist.Poisson,)).source


def test_the_site_works_outside_a_model():
    assert_allclose(
        npo.odeint("y", lambda t, y, a: a * y**2, 1.0, [1.0], 0.5, method="tsit5"), 2, rtol=1e-5
    )
