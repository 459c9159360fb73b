import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import numpyro_ode as npo
from numpyro_ode.infer.density import Density
from numpyro_ode.infer.mcmc.coordinates import Coordinates, Pseudo
from numpyro_ode.infer.mcmc.effects import read_priors, with_scaled

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def centred(y, errors):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", 8):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), errors), obs=y
        )


def non_centred(y, errors):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", 8):
        theta = mu + tau * numpyro.sample("z", dist.Normal())
        numpyro.sample("y", dist.Normal(theta, errors), obs=y)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("errors", [ERRORS, ERRORS / 100], ids=["weak data", "strong data"])
@pytest.mark.parametrize("model", [centred, non_centred])
def test_eight_schools_is_right_and_quick_in_either_form(model, errors, assert_mean):
    log_tau = np.linspace(-12, 7, 1000)
    density = [
        stats.multivariate_normal(cov=25 + np.diag(np.exp(2 * t) + errors**2)).logpdf(EFFECTS)
        for t in log_tau
    ]
    weights = np.exp(density + log_tau) * stats.halfcauchy(scale=5).pdf(np.exp(log_tau))
    mean = np.average(log_tau, weights=weights)

    fit = npo.mcmc(model, {"y": EFFECTS, "errors": errors}, progress=False)
    assert_mean(np.log(fit.posterior.tau), mean)
    assert_mean((np.log(fit.posterior.tau) - mean) ** 2, np.cov(log_tau, aweights=weights, ddof=0))
    assert az.ess(fit).tau / fit.sample_stats.n_steps.sum() > 0.02


def mixed(x):
    slopes = numpyro.sample("slopes", dist.Normal().expand([3]))
    z = numpyro.sample("z", dist.Normal(0, 2).expand([3, 2]))
    sd = numpyro.sample("sd", dist.HalfNormal())
    precision = numpyro.sample("precision", dist.Gamma(2, 2))
    noise = numpyro.sample("noise_variance", dist.Gamma(2, 2))
    upper = numpyro.sample("upper", dist.LogNormal(z[0, 0] * sd, jnp.exp(slopes[0])).expand([2]))
    lower = numpyro.sample("lower", dist.Normal(upper[0], upper[1]).expand([3]))
    mean = slopes * x + sd * z[:, 0] + z[:, 1] / jnp.sqrt(precision) + lower
    numpyro.sample("y", dist.Normal(mean, jnp.sqrt(noise)), obs=np.array([1.0, -1.0, 2.0]))


@pytest.fixture(scope="module")
def coordinates():
    density = Density(mixed, {"x": np.array([1.0, 2.0, 3.0])})
    effects, candidates = read_priors(density)
    evaluate = Coordinates.non_centred(density, effects).evaluator()
    position = np.random.default_rng(0).uniform(-1, 1, density.layout.size)
    return Coordinates.non_centred(
        density, with_scaled(effects, candidates, density, evaluate, position)
    )


def test_each_effect_is_matched_with_its_scale_and_fixed_effects_with_none(coordinates):
    effects, labels = coordinates.effects, np.array(coordinates.density.layout.labels())
    assert effects.centred == ("upper", "lower")
    found = set(zip(labels[effects.scaled], labels[effects.parent], effects.power, strict=True))
    assert found == {
        (f"z[{i}, {j}]", *scale)
        for i in range(3)
        for j, scale in enumerate([("sd", 1.0), ("precision", -0.5)])
    }


@given(st.integers(0, 1000))
def test_any_pseudo_observations_give_an_exact_change_of_variables(coordinates, seed):
    rng, count = np.random.default_rng(seed), len(coordinates.rows)
    pseudo = Pseudo(rng.exponential(size=count), rng.normal(size=count))
    moved = Coordinates(coordinates.density, coordinates.effects, pseudo)
    whitened = rng.uniform(-1, 1, coordinates.density.layout.size)
    evaluate = moved.evaluator()

    def derivative(function):
        steps = 1e-6 * np.eye(len(whitened))
        return np.array([function(whitened + h) - function(whitened - h) for h in steps]) / 2e-6

    position, point = moved.place(whitened), evaluate(whitened)
    np.testing.assert_allclose(moved.whiten(position), whitened, atol=1e-10)
    original = coordinates.density.evaluator()(position).log_density
    volume = np.linalg.slogdet(derivative(moved.place))[1]
    assert point.log_density == pytest.approx(original + volume, abs=1e-6)
    slopes = derivative(lambda w: evaluate(w).log_density)
    np.testing.assert_allclose(point.gradient, slopes, rtol=1e-5, atol=1e-5)
