import arviz as az
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import numpyro_ode as npo

matplotlib.use("Agg")
X = np.linspace(0, 1, 12)
Y = 2 * X + np.random.default_rng(0).standard_normal(12)
COUNTS = np.array([1, 3, 2])
SPECIES = ["hare", "lynx $x$", "wolf/é"]


def model(x, y, counts):
    with numpyro.handlers.scope(prefix="line"):
        beta = numpyro.sample("beta", dist.Normal(0, 2).expand([2]).to_event(1))
    numpyro.factor("penalty", -(beta[0] ** 2))
    with numpyro.plate("row", len(x)):
        numpyro.deterministic("slope", beta[1])
        mean = numpyro.deterministic("fitted", beta[0] + beta[1] * x)
        numpyro.sample("y", dist.Normal(mean), obs=y)
    with numpyro.plate("species", 3):
        rate = numpyro.sample("rate", dist.Gamma(20.0, 10.0))
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)


@pytest.fixture(scope="module", params=["mcmc", "laplace"])
def fit(request):
    return getattr(npo, request.param)(
        model,
        {"x": X, "y": Y, "counts": COUNTS},
        dims={"line/beta": ["term"]},
        coords={"species": pd.Series(SPECIES), "term": ["intercept", "slope"]},
        progress=False,
    )


def test_axes_take_their_names_from_plates_and_dims(fit):
    assert {name: v.dims[2:] for name, v in fit.posterior.items()} == {
        "line.beta": ("term",),
        "slope": (),
        "fitted": ("row",),
        "rate": ("species",),
    }
    assert list(fit.observed_data.species) == SPECIES


def test_each_group_holds_what_its_name_says(fit):
    posterior = fit.posterior
    assert set(fit.observed_data) == set(fit.posterior_predictive) == {"y", "counts"}
    np.testing.assert_array_equal(fit.observed_data.y, Y)
    np.testing.assert_allclose(fit.log_likelihood["y"], stats.norm(posterior.fitted).logpdf(Y))
    counts = stats.poisson(posterior.rate).logpmf(COUNTS)
    np.testing.assert_allclose(fit.log_likelihood["counts"], counts)
    prior = stats.gamma(20, scale=0.1).logpdf(posterior.rate)
    np.testing.assert_allclose(fit.log_prior.rate, prior)
    noise = (fit.posterior_predictive.y - posterior.fitted).to_numpy().ravel()
    assert stats.kstest(noise, "norm").pvalue > 0.001


def test_arviz_needs_no_extra_argument(fit):
    assert "rate[hare]" in az.summary(fit).index
    assert az.loo(fit).n_data_points == 15
    assert az.loo(fit, var_name="y").n_data_points == 12
    assert np.isfinite(az.psense(fit)["rate"]).all()
    az.plot_ppc_dist(fit)
    if fit.attrs["engine"] == "mcmc":
        az.plot_energy(fit)


def test_it_survives_netcdf_unchanged(fit, tmp_path):
    fit.to_netcdf(tmp_path / "fit.nc")
    xr.testing.assert_identical(xr.load_datatree(tmp_path / "fit.nc"), fit)


def test_a_new_observation_takes_the_old_ones_place_downstream():
    def chained():
        first = numpyro.sample("first", dist.Normal(numpyro.sample("a", dist.Normal())), obs=1.0)
        numpyro.sample("second", dist.Normal(first, 1e-3), obs=1.0)

    predicted = npo.laplace(chained, progress=False).posterior_predictive
    np.testing.assert_allclose(predicted["second"], predicted["first"], atol=0.01)
    assert predicted["first"].std() == pytest.approx(1.5**0.5, rel=0.1)


def test_loo_skips_masked_entries_and_keeps_those_that_no_unknown_affects():
    x, y = np.array([0.0, 1, 1, 1, 1, 1]), np.array([0.5, np.nan, 0.2, 0.4, 0.6, 0.8])

    def gappy():
        mean = x * numpyro.sample("a", dist.Normal())
        numpyro.sample("y", dist.Normal(mean).mask(~np.isnan(y)), obs=y)

    loo = az.loo(npo.laplace(gappy, draws=4000, progress=False), pointwise=True)
    others = (np.sum(y[2:]) - y[2:]) / 4
    expected = [stats.norm.logpdf(0.5), *stats.norm(others, 1.25**0.5).logpdf(y[2:])]
    np.testing.assert_allclose(loo.elpd_i, expected, atol=0.01)
    assert not loo.warning
