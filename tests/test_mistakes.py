"""A newcomer's mistakes in an epidemic, a drug study and a mixed model. Each is named early."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro.infer.util import log_density

import numpyro_ode as npo

OUTBREAK = {"days": np.arange(1.0, 6), "cases": np.array([3, 8, 26, 76, 225])}
TABLE = {"ID": [1, 1, 1, 2, 2], "TIME": [0, 1, 5, 0, 2], "AMT": [9, 0, 0, 9, 0], "WT": 70}
TABLE |= {"DV": [None, 8, 5, None, 7], "CENS": [0, 0, 1, 0, 0]}
COUNTS = {"group": np.array([0, 0, 1, 2]), "y": np.array([1, 2, 4, 9])}


def sir(t, y, p):
    susceptible, infected = y
    return jnp.array([-p[0] * susceptible * infected, (p[0] * susceptible - p[1]) * infected])


def epidemic(rhs=sir, y0=(762.0, 1.0), column=1, solve=npo.odeint):
    def model(days, cases):
        p = numpyro.sample("p", dist.LogNormal(np.log([0.002, 0.5])))
        y = solve("y", rhs, np.array(y0), days, p)
        numpyro.sample("cases", dist.Poisson(y[:, column]), obs=cases)

    return model


def study(
    mean=lambda amount, volume, events: amount / volume[events.subject], error=lambda d, _: d
):
    def model(events):
        volume = numpyro.sample("volume", dist.LogNormal().expand([events.n_subjects]))
        amount = 9 * jnp.exp(-0.1 * events.time)
        numpyro.sample(
            "dv", error(dist.Normal(mean(amount, volume, events)), events), obs=events.dv
        )

    return model


def mixed(group, y):
    sd = numpyro.sample("sd", dist.LogNormal())
    u = numpyro.sample("u", dist.Normal(0, sd).expand([3]))
    numpyro.sample("y", dist.Poisson(jnp.exp(u[group])), obs=y)


def sampling(t, y, p):
    return numpyro.sample("noise", dist.Normal()) * y


EVENTS = {"events": npo.read_events(TABLE)}
MARGINAL = npo.marginalize(mixed, "u")
FROM_ONE = COUNTS | {"group": COUNTS["group"] + 1}
DATES = OUTBREAK | {"days": pd.date_range("2020-01-01", periods=5).to_numpy()}
MISTAKES = {
    "time first": (epidemic(lambda y, t, p: -y), OUTBREAK),
    r"three arguments .* takes \(t, y\)": (epidemic(lambda t, y: -y), OUTBREAK),
    "Use `jax.numpy`": (epidemic(lambda t, y, p: np.array([y[0], y[1]])), OUTBREAK),
    "`numpy` and `math`": (epidemic(lambda t, y, p: math.exp(-t) * y), OUTBREAK),
    "for an `if`": (epidemic(lambda t, y, p: y if t < 2 else -y), OUTBREAK),
    r"`y` of shape \(3,\) and `args` of \(2,\)": (epidemic(y0=(762, 1, 0)), OUTBREAK),
    "`args` of None": (epidemic(solve=lambda *a: npo.odeint(*a[:-1])), OUTBREAK),
    "the site's name": (epidemic(solve=lambda *a: npo.odeint(*a[1:])), OUTBREAK),
    "holds the site 'noise'": (epidemic(sampling), OUTBREAK),
    r"lambda.*index 2 is out": (epidemic(lambda t, y, p: jnp.array([y[1], y[2]])), OUTBREAK),
    "index 5 is out": (epidemic(lambda t, y, p: y.at[5].set(0)), OUTBREAK),
    r"model.*index 2 is out": (epidemic(column=2), OUTBREAK),
    "index -3 is out": (epidemic(column=-3), OUTBREAK),
    "elapsed time": (epidemic(), DATES),
    r"names \['day'\], but the model takes \(days, cases\)": (epidemic(), {"day": [1.0]}),
    r"volume\[subject\]": (study(lambda amount, volume, _: amount / volume), EVENTS),
    "events.covariate": (study(lambda amount, _, events: amount / events.WT), EVENTS),
    "`read_events` first": (study(), {"events": pd.DataFrame(TABLE)}),
    "'events': events": (study(), EVENTS["events"]),
    "pandas.factorize": (mixed, COUNTS | {"group": np.array(list("aabc"), object)}),
    "index 3 is out of bounds for an axis of length 3": (mixed, FROM_ONE),
    "subtract 1": (MARGINAL, FROM_ONE),
    r"cannot reach \['y'\]": (numpyro.handlers.condition(MARGINAL, {"y": np.ones(4)}), COUNTS),
    "order of arguments": (mixed, xr.DataTree()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(
        (AttributeError, IndexError, RuntimeError, TypeError, ValueError), match=message
    ):
        npo.mcmc(*MISTAKES[message], progress=False)


def test_an_index_from_one_is_refused_outside_the_engines_too():
    with pytest.raises(IndexError, match="subtract 1"):
        npo.predict(mixed, FROM_ONE)
    with pytest.raises(IndexError, match="subtract 1"):
        log_density(MARGINAL, (), FROM_ONE, {"sd": 1.0})
    with pytest.raises(IndexError, match="subtract 1"):
        npo.ode.solve(lambda t, y, _: y[np.array([1, 2])], np.ones(2), [1.0])


def test_an_index_may_count_from_the_end_or_be_clipped_on_purpose():
    def model():
        u = numpyro.sample("u", dist.Normal().expand([3]))
        numpyro.deterministic("ends", u[np.array([-3, -1])])
        numpyro.deterministic("clipped", u.at[np.array([0, 7])].get(mode="clip"))
        numpyro.deterministic("sums", jax.ops.segment_sum(u, np.array([0, 1, 2]), 2))

    prior = npo.predict(model, draws=5).prior
    np.testing.assert_array_equal(prior["ends"], prior["clipped"])


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_censoring_that_the_model_ignores_is_noticed(is_used):
    def error(normal, events):
        return dist.LeftCensoredDistribution(normal, events.cens == 1) if is_used else normal

    fit = npo.laplace(study(error=error), EVENTS, draws=0, progress=False)
    assert ("CENS marks 1 " in fit.attrs["warnings"]) != is_used


def test_data_that_no_site_observes_are_noticed():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())))

    with pytest.warns(UserWarning, match="No site is observed"):
        npo.laplace(model, {"y": 1.0}, draws=0, progress=False)
