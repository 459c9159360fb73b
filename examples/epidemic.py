"""An epidemic whose weekly transmission rate is a random walk inside an SIR model.

The counts are simulated. `inla` integrates out the 100 rates, and `mcmc` checks the result.
"""

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from scipy.integrate import solve_ivp

import numpyro_ode as npo

POPULATION, REPORTED = 1e6, 0.3
RECOVERY, IMPORTS = 1.0, 1e-5  # A week. Imported cases keep the disease from dying out.
LATENTS = ["level", "walk", "seed"]


def rhs(t, state, rate):
    ever, infectious = state  # Shares of the population. The rest are susceptible.
    incidence = (rate * infectious + IMPORTS) * (1 - ever)
    return jnp.stack([incidence, incidence - RECOVERY * infectious])


def step(state, rate):
    """A solve of one week has three inputs, so its third derivatives are cheap."""
    (after,) = npo.odeint("state", rhs, state, [1.0], rate)
    return after, after[0] - state[0]


def model(weeks, cases=None):
    volatility = numpyro.sample("volatility", npo.fields.PCScale(0.3, 0.05))
    dispersion = numpyro.sample("dispersion", npo.fields.PCScale(0.5, 0.05))
    level = numpyro.sample("level", dist.Normal(np.log(1.2), 0.5))
    walk = numpyro.sample("walk", npo.fields.RandomWalk(weeks, volatility))
    seed = numpyro.sample("seed", dist.LogNormal(np.log(2e-4), 1.0))
    rate = numpyro.deterministic("rate", jnp.exp(level + walk))
    _, infections = scan(step, jnp.stack([seed, seed]), rate)
    expected = numpyro.deterministic("expected", REPORTED * POPULATION * infections)
    with numpyro.plate("week", weeks):
        numpyro.sample("cases", dist.NegativeBinomial2(expected, dispersion**-2), obs=cases)


def simulate(weeks=100):
    """Three waves, solved by SciPy. Gives the data and the true rates."""
    rng, week = np.random.default_rng(0), np.arange(weeks)
    rates = np.exp(0.1 + 0.002 * week + 0.3 * np.cos(week / 5.5) + rng.normal(0, 0.02, weeks))
    states = [np.array([2e-4, 2e-4])]
    for rate in rates:

        def slope(t, state, rate=rate):
            incidence = (rate * state[1] + IMPORTS) * (1 - state[0])
            return [incidence, incidence - RECOVERY * state[1]]

        states.append(solve_ivp(slope, (0, 1), states[-1], rtol=1e-9, atol=1e-14).y[:, -1])
    expected = REPORTED * POPULATION * np.diff(np.array(states)[:, 0])
    cases = rng.poisson(expected * rng.gamma(0.12**-2, 0.12**2, weeks))
    return {"weeks": weeks, "cases": cases}, rates


def plot(fits, data, rates):
    figure = plt.figure(figsize=(10, 6), layout="constrained")
    panels = figure.subplot_mosaic(
        [["expected"] * 3 + ["volatility"], ["rate"] * 3 + ["dispersion"]]
    )
    week = np.arange(data["weeks"])
    for name in ("expected", "rate"):
        low, high = fits["inla"].posterior[name].quantile([0.05, 0.95], ["chain", "draw"])
        panels[name].fill_between(week, low, high, alpha=0.4, linewidth=0, label="inla, 90%")
        ends = fits["mcmc"].posterior[name].quantile([0.05, 0.95], ["chain", "draw"])
        panels[name].plot(week, ends.T, "C1", linewidth=0.8, label=["mcmc, 90%", None])
    panels["expected"].plot(week, data["cases"], "k.", markersize=3, label="simulated counts")
    panels["expected"].set(yscale="log", ylabel="Reported cases a week")
    panels["rate"].plot(week, rates, "k:", label="true rate")
    panels["rate"].set(xlabel="Week", ylabel="Transmission rate (a week)")
    for name in ("volatility", "dispersion"):
        for engine, fit in fits.items():
            grid, density, _ = az.kde(fit.posterior[name].to_numpy().ravel())
            panels[name].plot(grid, density, label=engine)
        panels[name].set(xlabel=name, yticks=[], ylim=0)
    for panel in panels.values():
        panel.legend(frameon=False, fontsize=8)
    return figure


if __name__ == "__main__":
    data, rates = simulate()
    fits = {"inla": npo.inla(npo.marginalize(model, LATENTS), data), "mcmc": npo.mcmc(model, data)}
    scalars = ["volatility", "dispersion", "level", "seed"]
    print(fits["inla"].summary.to_dataset()[scalars].to_dataframe().T)
    print(az.summary(fits["mcmc"], var_names=scalars))
    plot(fits, data, rates).savefig("epidemic.png", dpi=90)
    print("Saved epidemic.png")
