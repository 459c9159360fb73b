"""Against R-INLA, Stan and long runs of `mcmc`."""

import json
import runpy
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.numpy import append, exp

import numpyro_ode as npo
from numpyro_ode.fields import BYM2, PCMixing, PCScale


def read(folder):
    return (json.loads((folder / f"{name}.json").read_text()) for name in ("data", "reference"))


def disease_map(edges, expected, covariates, y, priors):
    beta, sigma, phi = map(numpyro.sample, ["beta", "sigma", "phi"], priors())
    effect, _ = numpyro.sample("b", BYM2(edges, sigma, phi))
    mean = numpyro.deterministic("mu", expected * exp(covariates @ beta + effect))
    numpyro.sample("y", dist.Poisson(mean), obs=y)


def fit_map(edges, expected, covariates, y, priors):
    data = {"edges": edges, "expected": expected, "covariates": covariates, "y": y}
    marginal = npo.marginalize(disease_map, ["beta", "b"])
    fit = npo.inla(marginal, data | {"priors": priors}, draws=4000, progress=False)
    assert fit.attrs["warnings"] == ""
    return fit


def fit_scotland(data, edges, priors):
    covariates = np.column_stack([np.ones(56), np.array(data["aff_percent"]) / 10])
    return fit_map(edges, data["E"], covariates, data["y"], priors)


def assert_close(mean, sd, expected, means=0.1, sds=0.05):
    error = np.max(np.abs(np.asarray(mean) - expected["mean"]) / expected["sd"])
    ratios = np.asarray(sd) / expected["sd"]
    print(f"{ratios.size}: means within {error:.3f}, sds {ratios.min():.2f} to {ratios.max():.2f}")
    assert error < means
    np.testing.assert_allclose(sd, expected["sd"], rtol=sds)


def normal(scale, size):
    return dist.Normal(0, scale).expand([size]).to_event(1)


def test_scotland_with_penalised_complexity_priors_matches_r_inla(reference):
    data, answers = read(reference / "scotland_lip_cancer")
    edges, answers = data["edges_inla_demo"], answers["variant_pc"]
    priors = lambda: (normal(1000**0.5, 2), PCScale(1, 0.01), PCMixing(edges, 0.5, 2 / 3))  # noqa: E731
    fit = fit_scotland(data, edges, priors)
    for i in range(2):
        expected = answers["parameters"][f"beta{i}"]
        mean, sd, *quantiles = fit.summary.beta[:, i].to_numpy()
        assert_close(mean, sd, expected)
        published = [expected[name] for name in ("q025", "q50", "q975")]
        np.testing.assert_allclose(quantiles, published, atol=0.15 * sd)
    expected = {"mean": answers["b_mean"], "sd": np.array(answers["b_sd"])}
    assert_close(*fit.summary.b[:2, 0], expected)
    draws = fit.posterior.b[0, :, 0]
    assert_close(draws.mean("draw"), draws.std("draw"), expected, means=0.15, sds=0.07)
    # R-INLA gives no sd for tau. That of its logarithm is 0.3.
    tau = answers["parameters"]["tau"]
    assert float(fit.summary.sigma.sel(statistic="q50")) ** -2 == pytest.approx(tau["q50"], 0.03)
    # R-INLA's grid misses the long tail. This figure is from importance sampling.
    assert float(fit.summary.phi.sel(statistic="mean")) == pytest.approx(0.950, abs=0.005)


@pytest.mark.slow
def test_scotland_with_a_half_normal_prior_matches_r_inla_and_stan(reference):
    data, answers = read(reference / "scotland_lip_cancer")
    priors = lambda: (normal(5, 2), dist.HalfNormal(5), dist.Beta(0.5, 0.5))  # noqa: E731
    fit = fit_scotland(data, data["edges_geobugs"], priors)
    rinla, stan = (answers["variant_halfnormal"][tool]["parameters"] for tool in ("rinla", "stan"))
    for i in range(2):
        assert_close(*fit.summary.beta[:2, i], rinla[f"beta{i}"])
    for name in ("sigma", "phi"):
        assert_close(*fit.summary[name][:2], stan[name], sds=0.07)
    assert_close(fit.posterior.mu[..., 4].mean(), fit.posterior.mu[..., 4].std(), stan["mu[5]"])


@pytest.mark.slow
def test_new_york_matches_the_published_table(reference):
    data, answers = read(reference / "nyc_bym2")
    edges, answers = np.column_stack([data["node1"], data["node2"]]) - 1, answers["parameters"]
    priors = lambda: (normal(1, 1), dist.HalfNormal(1), dist.Beta(0.5, 0.5))  # noqa: E731
    fit = fit_map(edges, np.array(data["E"], float), np.ones((1921, 1)), data["y"], priors)
    for ours, theirs in {"beta": "beta0", "sigma": "sigma", "phi": "rho"}.items():
        assert_close(*fit.summary[ours][:2], answers[theirs], means=0.3)
    for tract in (1, 2, 3, 500, 1000, 1500, 1900):
        draws = fit.posterior.mu[..., tract - 1]
        assert_close(draws.mean(), draws.std(), answers[f"mu[{tract}]"], sds=0.15)


def assert_matches_mcmc(model, latents, data, sds, **options):
    fit = npo.inla(npo.marginalize(model, latents), data, draws=8000, progress=False)
    assert fit.attrs["warnings"] == ""
    exact = npo.mcmc(model, data, progress=False, **options).posterior
    for name, summary in fit.summary.items():
        expected = {"mean": exact[name].mean(["chain", "draw"]).to_numpy()}
        expected["sd"] = exact[name].std(["chain", "draw"]).to_numpy()
        limit, draws = 0.1 if name in latents else 0.2, fit.posterior[name][0]
        assert_close(*summary[:2], expected, means=limit, sds=sds)
        assert_close(draws.mean("draw"), draws.std("draw"), expected, means=limit, sds=sds)


@pytest.mark.slow
@pytest.mark.parametrize("latents", [["u"], ["u", "beta"]])
def test_cbpp_matches_mcmc_whether_or_not_the_coefficients_are_kept(reference, latents):
    def herds(herd, period, size, incidence):
        beta = numpyro.sample("beta", normal(5, 4))
        sigma = numpyro.sample("sigma", dist.HalfNormal(2))
        with numpyro.plate("herds", 15):
            u = numpyro.sample("u", dist.Normal(0, sigma))
        logits = beta[0] + append(0, beta[1:])[period - 1] + u[herd - 1]
        numpyro.sample("incidence", dist.Binomial(size, logits=logits), obs=incidence)

    assert_matches_mcmc(
        herds, latents, pd.read_csv(reference / "cbpp" / "data.csv"), 0.06, draws=5000
    )


@pytest.mark.slow
def test_the_epidemic_matches_mcmc():
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "epidemic.py")
    assert_matches_mcmc(
        example["model"], example["LATENTS"], example["simulate"]()[0], 0.1, draws=2000
    )
