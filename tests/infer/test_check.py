import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import numpyro_ode as npo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"progress": False}


def moments(grid, log_density):
    weights = special.softmax(log_density)
    mean = weights @ grid
    return mean, np.sqrt(weights @ (grid - mean) ** 2)


def oscillator(time, y, digits, sd):
    w = numpyro.sample("w", dist.Normal(1, 0.01))

    def rhs(t, x, w):
        return jnp.stack([x[1], -(w**2) * x[0]])

    rtol = digits and 10.0**-digits
    x = npo.odeint("x", rhs, jnp.array([1.0, 0.0]), time, w, rtol=rtol, method="rk45")
    numpyro.sample("y", dist.Normal(x[:, 0], sd), obs=y)


def oscillations(digits, sd):
    time, grid = np.linspace(1, 60, 40), np.linspace(0.97, 1.03, 20_001)
    y = np.cos(time) + sd * np.random.default_rng(1).standard_normal(40)
    log_density = stats.norm.logpdf(y, np.cos(grid[:, None] * time), sd).sum(axis=1)
    exact = moments(grid, log_density + stats.norm.logpdf(grid, 1, 0.01))
    return {"time": time, "y": y, "digits": digits, "sd": sd}, *exact


@pytest.mark.parametrize("engine", ["laplace", pytest.param("mcmc", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sd", [0.5, 0.05])
def test_a_loose_solver_is_flagged_and_corrected_or_said_to_be_past_correcting(engine, sd):
    data, mean, its_sd = oscillations(2, sd)
    fit = getattr(npo, engine)(oscillator, data, **QUIET)
    found, error = npo.check(oscillator, data, fit, **QUIET), mean - fit.posterior["w"].mean()
    assert not found.summary.loc["solver", "passed"]
    assert "smaller `rtol`" in found.verdict
    if sd < 0.1:
        assert found.corrected is None
        assert_allclose(found.shifts.loc["w", "all"], error / its_sd, rtol=0.2)
        assert "cannot correct" in found.verdict
    else:
        assert abs(error) > 0.3 * its_sd
        assert_allclose(found.corrected.posterior["w"].mean(), mean, atol=0.15 * its_sd)


def test_the_default_solver_passes():
    data = oscillations(None, 0.1)[0]
    found = npo.check(oscillator, data, npo.laplace(oscillator, data, **QUIET), **QUIET)
    assert found.passed
    assert found.summary.loc["solver", "largest_shift"] < 1e-3


def binary(y, trials):
    log_sd = numpyro.sample("log_sd", dist.Normal(0.5, 0.5))
    with numpyro.plate("group", len(y)):
        u = numpyro.sample("u", dist.Normal(0, jnp.exp(log_sd)))
        numpyro.sample("y", dist.Binomial(trials, logits=u), obs=y)


MARGINAL = npo.marginalize(binary, "u")


def groups(count, trials):
    """The data, and the exact posterior's moments by quadrature."""
    rng, grid, z = np.random.default_rng(0), np.linspace(-2, 3, 2001), np.linspace(-8, 8, 801)
    y = rng.binomial(trials, special.expit(2 * rng.standard_normal(count)))
    chance = special.expit(np.exp(grid)[:, None] * z)
    log_density = stats.norm.logpdf(grid, 0.5, 0.5)
    for value, times in zip(*np.unique(y, return_counts=True), strict=True):
        mass = (chance**value * (1 - chance) ** (trials - value)) @ stats.norm.pdf(z)
        log_density += times * np.log(mass)
    return {"y": y, "trials": trials}, *moments(grid, log_density)


@pytest.mark.parametrize(
    "engine",
    ["laplace", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mcmc", "inla"))],
)
def test_binary_pairs_are_flagged_and_corrected(engine):
    data, mean, sd = groups(40, 2)
    fit = getattr(npo, engine)(MARGINAL, data, **QUIET)
    found = npo.check(MARGINAL, data, fit, **QUIET)
    assert not found.summary.loc["laplace", "passed"]
    assert mean - fit.posterior["log_sd"].mean() > 0.3 * sd
    assert_allclose(found.corrected.posterior["log_sd"].mean(), mean, atol=0.15 * sd)
    with pytest.raises(ValueError, match="marginal model"):
        npo.check(binary, data, fit, **QUIET)
    with pytest.raises(ValueError, match="other data"):
        npo.check(MARGINAL, data | {"y": 2 - data["y"]}, fit, **QUIET)


@pytest.mark.parametrize("trials", [2, pytest.param(200, marks=pytest.mark.slow)])
def test_the_shift_is_measured_with_a_thousand_groups(trials):
    data, mean, _ = groups(1000, trials)
    fit = npo.laplace(MARGINAL, data, draws=200, **QUIET)
    found, draws = npo.check(MARGINAL, data, fit, **QUIET), fit.posterior["log_sd"]
    assert found.passed == (trials > 2)
    assert (found.corrected is None) == (trials == 2)
    expected = (mean - draws.mean()) / draws.std()
    assert_allclose(found.shifts.loc["log_sd", "all"], expected, rtol=0.2, atol=0.15)


def test_a_gaussian_field_in_one_block_has_no_laplace_error():
    def model(y):
        level = numpyro.sample("level", dist.Normal())
        x = numpyro.sample("x", dist.GaussianRandomWalk(1.0, len(y)))
        numpyro.sample("y", dist.Normal(level + x, 1), obs=y)

    marginal, data = npo.marginalize(model, "x"), {"y": np.sin(np.arange(6.0))}
    found = npo.check(marginal, data, npo.laplace(marginal, data, **QUIET), **QUIET)
    assert found.passed
    assert found.shifts.abs().to_numpy().max() < 1e-6
