"""The corrections of the mean and the skewness, on log-gamma posteriors."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import numpyro_ode as npo

COUNTS = np.array([1.0, 4, 30, np.nan])


def gamma_poisson(shape, y):
    """Each rate's posterior is Gamma(shape + y, 2). No site is kept."""
    with numpyro.plate("unit", 4):
        rate = numpyro.sample("rate", dist.Gamma(shape, 1.0))
        with numpyro.handlers.mask(mask=np.arange(4) < 3):
            numpyro.sample("y", dist.Poisson(rate), obs=y)


MARGINAL = npo.marginalize(gamma_poisson, "rate")


@pytest.fixture(scope="module")
def fit():
    data = {"shape": 6.0, "y": np.nan_to_num(COUNTS)}
    return npo.inla(MARGINAL, data, draws=20_000, progress=False)


def test_summaries_of_a_positive_latent_are_in_its_own_units(fit):
    exact = stats.gamma(6 + np.nan_to_num(COUNTS), scale=[0.5, 0.5, 0.5, 1])
    expected = [exact.mean(), exact.std(), *exact.ppf([[0.025], [0.5], [0.975]])]
    # With no corrections the errors reach 0.9 sd, and with that of the mean alone 0.35.
    np.testing.assert_allclose((fit.summary.rate - expected) / exact.std(), 0, atol=0.13)


def test_draws_have_the_mean_and_the_skewness(fit):
    logs, shapes = np.log(fit.posterior.rate[0, :, :3].to_numpy() * 2), 6 + COUNTS[:3]
    variances = special.polygamma(1, shapes)
    np.testing.assert_allclose(
        (logs.mean(0) - special.digamma(shapes)) / variances**0.5, 0, atol=0.03
    )
    np.testing.assert_allclose(
        stats.skew(logs), special.polygamma(2, shapes) / variances**1.5, atol=0.06
    )


def test_a_masked_observation_has_no_cpo_and_the_others_are_near_the_prior_predictive(fit):
    exact = stats.nbinom(6, 0.5)
    np.testing.assert_allclose(fit.cpo.y[1], exact.pmf(4), rtol=0.1)
    np.testing.assert_allclose(fit.pit.y, exact.cdf(COUNTS), atol=0.03)


def test_a_posterior_that_is_too_skewed_gets_a_warning():
    data = {"shape": 0.3, "y": np.array([0.0, 5, 5, 0])}
    with pytest.warns(UserWarning, match=r"rate\[0\] and rate\[3\] is too skewed"):
        npo.inla(MARGINAL, data, draws=0, progress=False)


@pytest.mark.slow
def test_a_large_field_gets_its_skewness_from_shared_probes():
    size, rng = 700, np.random.default_rng(0)
    y = rng.poisson(np.exp(np.sin(np.arange(size) / 9)))

    def model():
        field = numpyro.sample("field", npo.fields.AR1(size, 1.0, 0.8))
        numpyro.sample("y", dist.Poisson(jnp.exp(field)), obs=y)

    fit = npo.inla(npo.marginalize(model, "field"), draws=0, progress=False)
    lags = np.abs(np.arange(size) - np.arange(size)[:, None])
    prior, mode = np.linalg.inv(0.8**lags), np.zeros(size)
    for _ in range(12):
        covariance = np.linalg.inv(prior + np.diag(np.exp(mode)))
        mode += covariance @ (y - np.exp(mode) - prior @ mode)
    skewness = -(covariance**3) @ np.exp(mode) / np.diag(covariance) ** 1.5
    mean, sd, _, median, _ = fit.summary.field.to_numpy()
    np.testing.assert_allclose(6 * (mean - median) / sd, skewness, atol=0.01)
