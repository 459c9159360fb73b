"""Nothing is lost by marginalising."""

import json

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from scipy import special, stats

import numpyro_ode as npo

GROUP = np.repeat(np.arange(4), 3)
Y = np.random.default_rng(1).normal(GROUP, 0.5)
DATA = {"group": GROUP, "y": Y}
# The covariance of (mu, effect), and its map to the means.
PRIOR = np.diag([4.0, 1, 1, 1, 1])
DESIGN = np.column_stack([np.ones(12), np.eye(4)[GROUP]])
COVARIANCE = np.linalg.inv(np.linalg.inv(PRIOR) + DESIGN.T @ DESIGN / 0.25)
MEAN = COVARIANCE @ DESIGN.T @ Y / 0.25


def intercepts(group, y):
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    with numpyro.plate("school", 4):
        effect = numpyro.sample("effect", dist.Normal())
        fitted = numpyro.deterministic("fitted", mu + effect)
    numpyro.sample("y", dist.Normal(fitted[group], 0.5), obs=y)


MARGINAL = npo.marginalize(intercepts, "effect")


@pytest.fixture(scope="module", params=["laplace", "mcmc"])
def fit(request):
    return getattr(npo, request.param)(MARGINAL, DATA, progress=False)


def test_latents_are_drawn_given_each_draw_of_the_rest(fit, assert_mean):
    assert fit.attrs["warnings"] == ""
    mu, effect = fit.posterior.mu - MEAN[0], fit.posterior.effect.isel(school=2) - MEAN[3]
    assert_mean(effect, 0)
    assert_mean(effect**2, COVARIANCE[3, 3])
    assert_mean(effect * mu, COVARIANCE[0, 3])


def test_the_original_model_gives_the_other_groups(fit):
    fitted = fit.posterior.mu + fit.posterior.effect
    np.testing.assert_allclose(fit.posterior.fitted, fitted)
    means = fitted.to_numpy()[..., GROUP]
    np.testing.assert_allclose(fit.log_likelihood.y, stats.norm(means, 0.5).logpdf(Y))
    assert np.std(fit.posterior_predictive.y - means) == pytest.approx(0.5, rel=0.05)
    assert list(fit.observed_data) == ["y"]
    assert set(fit.log_prior) == {"mu", "effect"}


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_each_group_has_its_marginal_likelihood(fit):
    residuals = Y.reshape(4, 3) - fit.posterior.mu.to_numpy()[..., None, None]
    expected = stats.multivariate_normal(cov=1 + np.eye(3) / 4).logpdf(residuals)
    np.testing.assert_allclose(fit.log_likelihood.by_group, expected.reshape(-1, 1000, 4))
    assert az.loo(fit).n_data_points == 12
    assert az.loo(fit, var_name="by_group").n_data_points == 4


def test_the_inner_search_is_reported(fit, tmp_path):
    assert (fit.sample_stats.inner_evaluations >= 1).all()
    assert not fit.sample_stats.failures.any()
    np.testing.assert_allclose(fit.sample_stats.latent_log_weight, 0, atol=1e-8)
    assert fit.attrs["latent_efficiency"] == pytest.approx(1)
    fit.to_netcdf(tmp_path / "fit.nc")
    xr.testing.assert_identical(xr.load_datatree(tmp_path / "fit.nc"), fit)


def test_a_latents_standard_error_includes_that_of_the_rest(request):
    npo.laplace(MARGINAL, DATA | {"y": Y + 1}, draws=0, progress=False)
    compilations = request.getfixturevalue("compilations")
    fit = npo.laplace(MARGINAL, DATA, draws=0, progress=False)
    assert compilations == []
    np.testing.assert_allclose(fit.estimate.effect, MEAN[1:], rtol=1e-6)
    np.testing.assert_allclose(fit.standard_error.effect, np.diag(COVARIANCE)[1:] ** 0.5, rtol=1e-5)
    assert "fitted" not in fit.standard_error


def test_with_every_site_marginalised_laplace_gives_the_evidence():
    fit = npo.laplace(npo.marginalize(intercepts, ["mu", "effect"]), DATA, progress=False)
    evidence = stats.multivariate_normal(cov=DESIGN @ PRIOR @ DESIGN.T + np.eye(12) / 4).logpdf(Y)
    assert fit.attrs["log_evidence"] == pytest.approx(evidence)
    assert fit.standard_error.mu == pytest.approx(COVARIANCE[0, 0] ** 0.5, rel=1e-5)


def test_exact_sampling_removes_the_error_of_the_approximation(assert_mean):
    def model():
        scale = numpyro.sample("scale", dist.LogNormal(1.5, 0.5))
        z = numpyro.sample("z", dist.Normal(0, scale).expand([6]))
        numpyro.sample("y", dist.Bernoulli(logits=z), obs=np.ones(6, int))

    # By symmetry the data say nothing of the scale, though Laplace's approximation thinks so.
    posterior = npo.mcmc(npo.marginalize(model, "z"), exact=True, progress=False).posterior
    assert_mean(np.log(posterior.scale), 1.5)
    nodes, weights = special.roots_hermitenorm(60)
    units = np.linspace(-7, 7, 2001)
    likelihood = special.expit(np.exp(1.5 + 0.5 * nodes)[:, None] * units) * stats.norm.pdf(units)
    mean = np.average(likelihood @ units / likelihood.sum(axis=1), weights=weights)
    assert_mean((posterior.z / posterior.scale).mean("z_dim_0"), mean)


def test_a_poor_gaussian_for_the_latents_is_warned_of():
    def model():
        a = numpyro.sample("a", dist.Normal())
        z = numpyro.sample("z", dist.MultivariateNormal(jnp.full(30, a), 25 * np.eye(30) + 1))
        numpyro.sample("y", dist.Poisson(jnp.exp(z)), obs=np.zeros(30, int))

    with pytest.warns(UserWarning, match="poor fit to the marginalised sites"):
        npo.laplace(npo.marginalize(model, "z"), progress=False)


def test_a_search_that_always_fails_names_the_subject():
    def model(curvature):
        a = numpyro.sample("a", dist.Normal())
        z = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real, (3,), ()))
        numpyro.factor("bowl", -curvature * (z - a) ** 2)

    with pytest.raises(ValueError, match=r"failed for z\[1\] with"):
        npo.laplace(npo.marginalize(model, "z"), {"curvature": [1.0, 0.0, 1.0]}, progress=False)


def flat(size):
    return numpyro.sample("theta", dist.ImproperUniform(dist.constraints.real, (), (size,)))


def cbpp(herd, period, size, incidence):
    theta = flat(5)
    u = numpyro.sample("u", dist.Normal(0, jnp.exp(theta[4])).expand([15]))
    logits = theta[0] + jnp.append(0.0, theta[1:4])[period - 1] + u[herd - 1]
    numpyro.sample("y", dist.Binomial(size, logits=logits), obs=incidence)


def stochastic_volatility(pdx):
    mu, phi, sigma = flat(3)
    phi, sigma = jnp.tanh(phi), jnp.exp(sigma)
    u = numpyro.sample("u", dist.ImproperUniform(dist.constraints.real, (), pdx.shape))
    numpyro.factor("first", dist.Normal(0, sigma / jnp.sqrt(1 - phi**2)).log_prob(u[0]))
    numpyro.factor("steps", dist.Normal(phi * u[:-1], sigma).log_prob(u[1:]))
    numpyro.sample("y", dist.Normal(0, jnp.exp((mu + u) / 2)), obs=pdx - pdx.mean())


def theophylline(Subject, Dose, Time, conc):
    def rhs(t, y, p):
        return jnp.stack([-p[0] * y[0], (p[0] * y[0] - p[1] * y[1]) / p[2]])

    theta = flat(7)
    u = numpyro.sample("u", dist.Normal(0, jnp.exp(theta[3:6])).expand([12, 3]))
    y0 = jnp.stack([Dose[::11], jnp.zeros(12)], axis=1)
    ys = npo.odeint("ys", rhs, y0, Time, jnp.exp(theta[:3] + u), subject=Subject - 1)
    numpyro.sample("conc", dist.Normal(ys[:, 1], jnp.exp(theta[6])), obs=conc)


@pytest.mark.filterwarnings("ignore:The Gaussian may be at a local mode")
@pytest.mark.parametrize(
    "model",
    [
        cbpp,
        *(pytest.param(m, marks=pytest.mark.slow) for m in (stochastic_volatility, theophylline)),
    ],
)
def test_estimates_and_standard_errors_match_tmb(model, reference):
    folder = reference / model.__name__
    expected = json.loads((folder / "reference.json").read_text())["mle"]
    data = pd.read_csv(folder / "data.csv")
    fit = npo.laplace(npo.marginalize(model, "u"), data, draws=0, progress=False)
    np.testing.assert_allclose(fit.estimate.theta, expected["theta"], atol=1e-4)
    np.testing.assert_allclose(fit.standard_error.theta, expected["se"], rtol=1e-3)
    np.testing.assert_allclose(fit.estimate.u.T.to_numpy().ravel(), expected["mode"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_a_latent_gaussian_process_matches_its_reference(exact, reference, assert_mean):
    def model(N, x, k):
        rho = numpyro.sample("rho", dist.Gamma(25, 4))
        alpha = numpyro.sample("alpha", dist.HalfNormal(2))
        kernel = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(N)
        z = numpyro.sample("z", dist.Normal().expand([N]))
        f = numpyro.deterministic("f", jnp.linalg.cholesky(kernel) @ z)
        numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)

    data = json.loads((reference / "gp_pois_regr" / "data.json").read_text())
    expected = json.loads((reference / "gp_pois_regr" / "reference.json").read_text())["parameters"]
    posterior = npo.mcmc(npo.marginalize(model, "z"), data, exact=exact, progress=False).posterior
    for name in ("rho", "alpha"):
        assert abs(posterior[name].mean() - expected[name]["mean"]) < 0.2 * expected[name]["sd"]
    if exact:
        for i in range(11):
            summary = expected[f"f[{i + 1}]"]
            assert_mean(posterior.f[..., i], summary["mean"], summary["mcse_mean"])
