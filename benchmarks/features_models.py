"""The models of `features.py`. The package was tuned on none of them."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy.integrate import solve_ivp

import numpyro_ode as npo

VISITS = np.array([2, 6, 12, 23, 47, 71, 96, 144.0])
# The logarithms of the elimination rate, the baseline, the turnover rate and IC50.
TYPICAL = np.log([0.08, 100, 0.05, 30])
SPREAD = np.array([0.3, 0.2])


def turnover(t, y, p):
    """A drug inhibits the making of a biomarker, which is held as a share of its baseline."""
    inhibition = y["drug"] / (p["ic50"] + y["drug"])
    return {"drug": -p["ke"] * y["drug"], "marker": p["kout"] * (1 - inhibition - y["marker"])}


def trial_table(subjects):
    """Three daily doses and eight visits a subject, simulated by SciPy."""
    rng = np.random.default_rng(0)
    ke, baseline = np.exp(TYPICAL[:2] + SPREAD * rng.normal(size=(subjects, 2))).T
    kout, ic50 = np.exp(TYPICAL[2:])

    def slope(t, marker):
        drug = sum(100 * np.exp(-ke * (t - given)) for given in (0, 24, 48) if t >= given)
        return kout * (1 - drug / (ic50 + drug) - marker)

    shares = solve_ivp(slope, (0, VISITS[-1]), np.ones(subjects), t_eval=VISITS, rtol=1e-6).y
    dv = baseline[:, None] * shares * rng.lognormal(0, 0.1, shares.shape)
    is_dose = np.tile(np.arange(1 + len(VISITS)) == 0, subjects)
    return pd.DataFrame(
        {
            "ID": np.repeat(np.arange(subjects), 1 + len(VISITS)),
            "TIME": np.tile([0, *VISITS], subjects),
            "AMT": 100 * is_dose,
            "II": 24 * is_dose,
            "ADDL": 2 * is_dose,
            "DV": np.column_stack([np.full(subjects, np.nan), dv.round(2)]).ravel(),
        }
    )


def trial_data(subjects):
    return {"events": npo.read_events(trial_table(subjects), compartments=["drug"])}


def trial(events):
    typical = numpyro.sample("typical", dist.Normal(TYPICAL.round(), 1).to_event(1))
    omega = numpyro.sample("omega", dist.LogNormal(-1.2, 0.5).expand([2]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(0.3))
    with numpyro.plate("subject", events.n_subjects):
        eta = numpyro.sample("eta", dist.Normal(0, omega).to_event(1))
    ke, baseline = jnp.exp(typical[:2] + eta).T
    p = {"ke": ke, "kout": jnp.exp(typical[2]), "ic50": jnp.exp(typical[3])}
    y = npo.odeint("y", turnover, {"drug": 0.0, "marker": 1.0}, events, p)
    mean = jnp.log(baseline[events.subject] * y["marker"])
    numpyro.sample("dv", dist.LogNormal(mean, sigma), obs=events.dv)


def infection(t, y, p, xp=jnp):
    """Target cells, infected cells and virus."""
    infected = p[0] * y[0] * y[2]
    return xp.array([-infected, infected - p[1] * y[1], p[2] * y[1] - 5 * y[2]])


def virus_data(rows):
    ts, p = np.linspace(0.5, 9, rows), [0.5, 1.5, 100]
    y = solve_ivp(infection, (0, 9), [1, 0, 1e-3], t_eval=ts, args=(p, np), rtol=1e-8, atol=1e-12).y
    return {"ts": ts, "load": y[2] * np.random.default_rng(0).lognormal(0, 0.3, rows)}


def virus(ts, load):
    p = numpyro.sample("p", dist.LogNormal(np.log([0.5, 1, 100]), 0.7).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(0.5))
    y = npo.odeint("y", infection, jnp.array([1, 0, 1e-3]), ts, p)
    numpyro.sample("load", dist.LogNormal(jnp.log(y[:, 2]), sigma), obs=load)


def clinics_data(count):
    rng = np.random.default_rng(0)
    clinic, x = np.repeat(np.arange(count), 10), rng.normal(size=10 * count)
    mean = np.exp(1 + 0.3 * x + rng.normal(0, 0.5, count)[clinic])
    return {"clinic": clinic, "x": x, "visits": rng.negative_binomial(5, 5 / (5 + mean))}


def clinics(clinic, x, visits):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([2]).to_event(1))
    sd = numpyro.sample("sd", dist.HalfNormal(1))
    shape = numpyro.sample("shape", dist.LogNormal(1, 1))
    with numpyro.plate("clinics", clinic.max() + 1):
        effect = numpyro.sample("effect", dist.Normal(0, sd))
    mean = jnp.exp(beta[0] + beta[1] * x + effect[clinic])
    numpyro.sample("visits", dist.NegativeBinomial2(mean, shape), obs=visits)


def weekly_data(weeks):
    week = np.arange(weeks)
    log_rate = 2 + 0.5 * np.sin(week / 40) + 0.4 * np.cos(2 * np.pi * week / 52)
    return {"week": week, "deaths": np.random.default_rng(0).poisson(np.exp(log_rate))}


def weekly(week, deaths):
    scales = numpyro.sample("scales", npo.fields.PCScale(0.5, 0.05).expand([2]).to_event(1))
    level = numpyro.sample("level", dist.Normal(0, 5))
    trend = numpyro.sample("trend", npo.fields.RandomWalk(len(week), scales[0]))
    season = numpyro.sample("season", npo.fields.RandomWalk(52, scales[1], cyclic=True))
    numpyro.sample("deaths", dist.Poisson(jnp.exp(level + trend + season[week % 52])), obs=deaths)
