"""Whole fits against closed forms and quadrature."""

from types import SimpleNamespace

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import special, stats

import numpyro_ode as npo

LEVELS = [0.025, 0.5, 0.975]
SIZE = 20
Y = 1 + np.sin(np.arange(SIZE) / 3) + np.random.default_rng(0).normal(0, 0.3, SIZE)
WALK = np.linalg.pinv(np.diff(np.eye(SIZE)) @ np.diff(np.eye(SIZE)).T)


def describe(values, weights):
    """The statistics of a summary, for masses on an increasing grid."""
    mean = weights @ values
    quantiles = np.interp(LEVELS, np.cumsum(weights) - weights / 2, values)
    return np.array([mean, np.sqrt(weights @ (values - mean) ** 2), *quantiles])


def assert_summary(found, expected, sds):
    np.testing.assert_allclose(found, expected, rtol=0, atol=sds * expected[1])


def smooth(y):
    step = numpyro.sample("step", dist.Exponential(2.0))
    noise = numpyro.sample("noise", dist.LogNormal(-1, 0.7))
    level = numpyro.sample("level", dist.Normal(0, 3))
    walk = numpyro.sample("walk", npo.fields.RandomWalk(SIZE))
    with numpyro.plate("day", SIZE):
        fitted = numpyro.deterministic("fitted", level + step * walk)
        numpyro.sample("y", dist.Normal(fitted, noise), obs=y)


SMOOTH = npo.marginalize(smooth, ["level", "walk"])


@pytest.fixture(scope="module")
def exact():
    """Given the two scales the model is Gaussian, so a fine grid over them is all that it takes."""
    logs = np.linspace(-3.5, 0.5, 90), np.linspace(-4.5, 0.5, 110)
    step, noise = (np.exp(axis).ravel() for axis in np.meshgrid(*logs, indexing="ij"))
    signal = 9 + step[:, None, None] ** 2 * WALK
    precision = np.linalg.inv(signal + noise[:, None, None] ** 2 * np.eye(SIZE))
    pull, diagonal = precision @ Y, np.diagonal(precision, axis1=1, axis2=2)
    log_joint = (np.linalg.slogdet(precision)[1] - pull @ Y - SIZE * np.log(2 * np.pi)) / 2
    log_joint += stats.expon(scale=0.5).logpdf(step) + np.log(step)
    log_joint += stats.norm(-1, 0.7).logpdf(np.log(noise))
    weights, cell = special.softmax(log_joint), np.prod([axis[1] - axis[0] for axis in logs])
    held = stats.norm(Y - pull / diagonal, diagonal**-0.5)
    without = weights[:, None] / held.pdf(Y)
    link = step[:, None] * WALK[5]
    walk = stats.norm(
        np.sum(link * pull, 1),
        np.sqrt(WALK[5, 5] - np.einsum("ki,kij,kj->k", link, precision, link)),
    )
    values = np.linspace(-5, 15, 801)
    masses = walk.pdf(values[:, None]) @ weights
    fitted = Y - noise[:, None] ** 2 * pull
    spread = noise[:, None] ** 2 - noise[:, None] ** 4 * diagonal + (fitted - weights @ fitted) ** 2
    return SimpleNamespace(
        step=describe(np.exp(logs[0]), weights.reshape(90, 110).sum(1)),
        noise=describe(np.exp(logs[1]), weights.reshape(90, 110).sum(0)),
        walk=describe(values, masses / masses.sum()),
        fitted=(weights @ fitted, np.sqrt(weights @ spread)),
        log_evidence=special.logsumexp(log_joint) + np.log(cell),
        cpo=1 / without.sum(0),
        pit=np.sum(without * held.cdf(Y), 0) / without.sum(0),
    )


@pytest.fixture(scope="module")
def fit():
    labels = {"dims": {"walk": ["day"]}, "coords": {"day": 100 + np.arange(SIZE)}}
    return npo.inla(SMOOTH, {"y": Y}, draws=4000, progress=False, **labels)


def test_two_hyperparameters_get_a_grid_and_exact_summaries(fit, exact):
    assert (fit.attrs["design"], fit.attrs["warnings"]) == ("grid", "")
    assert_summary(fit.summary.step, exact.step, 0.02)
    assert_summary(fit.summary.noise, exact.noise, 0.02)
    assert_summary(fit.summary.walk.sel(day=105), exact.walk, 0.03)
    assert fit.attrs["log_evidence"] == pytest.approx(exact.log_evidence, abs=2e-3)
    assert fit.attrs["pareto_k"] < 0.5


def test_cpo_and_pit_are_those_of_refits(fit, exact):
    np.testing.assert_allclose(fit.cpo.y, exact.cpo, rtol=0.01)
    np.testing.assert_allclose(fit.pit.y, exact.pit, atol=2e-3)


def test_draws_are_smooth_and_joint(fit, exact, assert_mean):
    assert len(np.unique(fit.posterior.step)) == 4000
    assert_mean(fit.posterior.step, exact.step[0])
    # The product of a hyperparameter and the latents is far better known than either.
    residuals = (fit.posterior.fitted - exact.fitted[0]) / exact.fitted[1]
    assert np.abs(residuals.mean("draw")).max() < 0.06
    assert float(residuals.std()) == pytest.approx(1, abs=0.015)
    np.testing.assert_allclose(fit.posterior.walk.sum("day"), 0, atol=1e-9)


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_arviz_and_netcdf_take_the_result(fit, tmp_path):
    assert az.loo(fit).n_data_points == SIZE
    assert fit.posterior_predictive.y.shape == (1, 4000, SIZE)
    fit.to_netcdf(tmp_path / "fit.nc")
    xr.testing.assert_identical(xr.load_datatree(tmp_path / "fit.nc"), fit)


def test_summaries_need_no_seed_or_draws_and_new_data_no_compilation(fit, compilations):
    again = npo.inla(SMOOTH, {"y": Y}, seed=1, draws=0, progress=False)
    np.testing.assert_array_equal(again.summary.walk, fit.summary.walk)
    assert "posterior" not in again
    first, second = (npo.inla(SMOOTH, {"y": -Y}, draws=30, progress=False) for _ in range(2))
    xr.testing.assert_identical(first.posterior, second.posterior)
    assert compilations == []


@pytest.mark.filterwarnings("ignore:The approximation to the hyperparameters")
def test_the_composite_design_comes_close(exact):
    fit = npo.inla(SMOOTH, {"y": Y}, design="ccd", draws=0, progress=False)
    assert fit.design.sizes["node"] == 9
    assert_summary(fit.summary.step[:2], exact.step[:2], 0.05)
    assert_summary(fit.summary.walk[:, 5], exact.walk, 0.25)
    assert fit.attrs["log_evidence"] == pytest.approx(exact.log_evidence, abs=0.05)


@pytest.mark.filterwarnings("ignore:The approximation to the hyperparameters")
def test_empirical_bayes_conditions_on_the_mode():
    fit = npo.inla(SMOOTH, {"y": Y}, design="eb", draws=0, progress=False)
    step, noise = np.exp(fit.design.position[0].to_numpy())
    gain = 9 * np.linalg.solve(9 + step**2 * WALK + noise**2 * np.eye(SIZE), np.ones(SIZE))
    level = stats.norm(gain @ Y, np.sqrt(9 - 9 * gain.sum()))
    expected = [level.mean(), level.std(), *level.ppf(LEVELS)]
    np.testing.assert_allclose(fit.summary["level"], expected, rtol=1e-5)


def test_an_improper_posterior_is_refused():
    def model():
        tail = numpyro.sample("tail", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.factor("shelf", jnp.log(0.1 + jnp.exp(-(tail**2))))
        numpyro.sample("z", dist.Normal())

    with pytest.raises(ValueError, match="along tail, and may be improper"):
        npo.inla(npo.marginalize(model, "z"), init={"tail": 0.1}, starts=1, progress=False)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (smooth, {}, TypeError, "marginalize"),
        (SMOOTH, {"design": "dense"}, ValueError, "`design` must be"),
        (SMOOTH, {"draws": 3}, ValueError, "`draws`"),
        (SMOOTH, {"omit": ["wlak"]}, ValueError, "wlak"),
    ],
)
def test_mistakes_are_named(model, options, error, message):
    with pytest.raises(error, match=message):
        npo.inla(model, {"y": Y}, progress=False, **options)
