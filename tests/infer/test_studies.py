"""Whole studies, from a table to a posterior."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import numpyro_ode as npo

pytestmark = pytest.mark.slow


def warfarin(events):
    """Oral doses with a lag; the drug inhibits the synthesis of the prothrombin complex."""
    with numpyro.plate("parameter", 6):  # ka, CL, V, the baseline, C50 and the turnover rate.
        centres = np.log([1.0, 0.1, 10.0, 100.0, 1.0, 0.05])
        typical = numpyro.sample("typical", dist.LogNormal(centres, 1.0))
    omega = numpyro.sample("omega", dist.LogNormal(np.log(0.3), 0.5).expand([4]))
    lag = numpyro.sample("lag", dist.Uniform(0.5, 1.0))  # Between two times of sampling.
    sigma = numpyro.sample("sigma", dist.LogNormal(np.log([1.0, 5.0]), 1.0))
    with numpyro.plate("subject", events.n_subjects):
        eta = numpyro.sample("eta", dist.Normal(0, omega).to_event(1))
    size = events.covariate("wt")[:, None] / 70
    varied = typical[np.array([0, 1, 2, 4])] * jnp.exp(eta) * size ** np.array([0, 0.75, 1, 0])
    ka, clearance, volume, c50 = varied.T

    def rhs(t, y, own):
        ka, ke, half = own
        return {
            "gut": -ka * y["gut"],
            "body": ka * y["gut"] - ke * y["body"],
            "pca": typical[5] * (half / (half + y["body"]) - y["pca"]),
        }

    y0, dosed = {"gut": 0.0, "body": 0.0, "pca": 1.0}, events.with_parameters(lag={"gut": lag})
    y = npo.odeint("y", rhs, y0, dosed, (ka, clearance / volume, c50 * volume), method="tsit5")
    means = {"cp": y["body"] / volume[events.subject], "pca": typical[3] * y["pca"]}
    for (name, mean), sd in zip(means.items(), sigma, strict=True):
        rows = events.endpoint(name)
        numpyro.sample(name, dist.Normal(mean[rows], sd), obs=events.dv[rows])


def test_warfarin_fits_with_a_lag_and_two_endpoints(reference):
    events = npo.read_events(reference / "event_tables" / "warfarin.csv", compartments=["gut"])
    marginal = npo.marginalize(warfarin, "eta", curvature="gauss-newton")
    fit = npo.laplace(marginal, {"events": events}, starts=1, draws=100, progress=False)
    typical = fit.estimate["typical"].to_numpy()

    # With no model: the clearance is the dose over the area under the terminal exponential.
    clearances = []
    for subject, dose in enumerate(events.doses.columns["amount"]):
        rows = events.endpoint("cp") & (events.subject == subject) & (events.dv > 0)
        t, c = events.ts[rows], events.dv[rows]
        slope, level = np.polyfit(t[t >= 24], np.log(c[t >= 24]), 1)
        clearances.append(dose * -slope / np.exp(level))
    per_70_kg = np.array(clearances) / (events.covariate("wt") / 70) ** 0.75
    assert typical[1] == pytest.approx(stats.gmean(per_70_kg), rel=0.1)
    baseline = events.dv[events.endpoint("pca") & (events.ts == 0)]
    assert typical[3] == pytest.approx(baseline.mean(), rel=0.03)
    for name in ("cp", "pca"):
        low, high = np.quantile(fit.posterior_predictive[name], [0.05, 0.95], axis=(0, 1))
        seen = events.dv[events.endpoint(name)]
        assert np.mean((low < seen) & (seen < high)) > 0.85
        assert np.mean(high - low) < 1.5 * seen.std()


PRIORS = {"ka": (0.0, 0.3), "vmax": (np.log(12), 0.3), "lag": (np.log(0.5), 0.3), "sd": (-2.0, 0.3)}


def saturable(events):
    ka, vmax, lag, sd = (numpyro.sample(name, dist.LogNormal(*p)) for name, p in PRIORS.items())

    def rhs(t, y, _):
        return jnp.stack([-ka * y[0], ka * y[0] - vmax * y[1] / (50 + y[1])])

    dosed = events.with_parameters(lag={0: lag})
    y = npo.odeint("y", rhs, jnp.zeros((1, 2)), dosed, method="tsit5")
    numpyro.sample("dv", dist.LogNormal(jnp.log(y[:, 1]), sd), obs=events.dv)


def by_scipy(times, ka, vmax, lag):
    def rhs(t, y):
        return [-ka * y[0], ka * y[0] - vmax * y[1] / (50 + y[1])]

    y, found = np.zeros(2), []
    for start in lag + 12 * np.arange(3):
        leg = solve_ivp(
            rhs, (start, start + 12), y + np.array([100, 0]), rtol=1e-9, dense_output=True
        )
        y = leg.y[:, -1]
        found += [leg.sol(t)[1] for t in times if start <= t < start + 12]
    return np.array(found)


@pytest.mark.filterwarnings("ignore:.*(effective sample size|R-hat)")
def test_the_sampler_is_calibrated_on_a_dosed_model():
    """Simulation-based calibration: the truth's rank among 19 spaced draws is uniform."""
    times, rng, ranks = np.array([2.0, 3, 6, 11, 23, 26, 30, 35]), np.random.default_rng(0), []
    first = np.arange(9) == 0
    design = npo.read_events(
        {"ID": 1, "TIME": [0, *times], "AMT": 100 * first, "ADDL": 2 * first, "II": 12 * first}
    )
    for seed in range(100):
        truth = np.array([rng.lognormal(*prior) for prior in PRIORS.values()])
        dv = rng.lognormal(np.log(by_scipy(times, *truth[:3])), truth[3])
        data = {"events": dataclasses.replace(design, dv=dv)}
        fit = npo.mcmc(saturable, data, seed=seed, chains=1, draws=95, starts=2, progress=False)
        draws = np.array([fit.posterior[name][0, ::5] for name in PRIORS])
        ranks.append(np.sum(draws < truth[:, None], axis=1))
    for name, own in zip(PRIORS, np.transpose(ranks), strict=True):
        counts = np.bincount(own // 2, minlength=10)
        assert stats.chisquare(counts).pvalue > 0.005, (name, counts)
