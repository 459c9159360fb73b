"""The models and data of the `marginalize` benchmarks. `theta` has a flat prior, as in TMB."""

import json
from typing import Any, NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_ode as npo


class Case(NamedTuple):
    model: Any
    sites: list[str]
    data: dict
    theta: list[float]
    spread: float  # Of the points around `theta`: about a posterior sd.
    latents: int


def flat(name, size):
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), (size,)))


def cbpp_model(herd, period, size, y):
    theta = flat("theta", 5)
    with numpyro.plate("herds", 15):
        u = numpyro.sample("u", dist.Normal(0, jnp.exp(theta[4])))
    logits = theta[0] + jnp.append(0.0, theta[1:4])[period] + u[herd]
    numpyro.sample("y", dist.Binomial(size, logits=logits), obs=y)


def cbpp():
    table = pd.read_csv(harness.reference("cbpp") / "data.csv")
    data = {"herd": table.herd - 1, "period": table.period - 1}
    data |= {"size": table["size"], "y": table.incidence}
    data = {name: column.to_numpy() for name, column in data.items()}
    return Case(cbpp_model, ["u"], data, [-1.4, -1.0, -1.1, -1.6, -0.44], 0.25, 15)


def volatility_model(y):
    theta = flat("theta", 3)
    phi, sigma = jnp.tanh(theta[1]), jnp.exp(theta[2])
    u = flat("u", len(y))
    numpyro.factor("first", dist.Normal(0, sigma / jnp.sqrt(1 - phi**2)).log_prob(u[0]))
    numpyro.factor("steps", dist.Normal(phi * u[:-1], sigma).log_prob(u[1:]))
    numpyro.sample("y", dist.Normal(0, jnp.exp((theta[0] + u) / 2)), obs=y)


def volatility(size=None):
    y = pd.read_csv(harness.reference("stochastic_volatility") / "data.csv").pdx.to_numpy()
    y = np.resize(y - y.mean(), size or len(y))
    spread = 6 / np.sqrt(len(y))
    return Case(volatility_model, ["u"], {"y": y}, [-0.92, 2.17, -1.77], spread, len(y))


def crossed_model(first, second, y):
    theta = flat("theta", 3)
    with numpyro.plate("levels", max(first.max(), second.max()) + 1):
        a = numpyro.sample("a", dist.Normal(0, jnp.exp(theta[1])))
        b = numpyro.sample("b", dist.Normal(0, jnp.exp(theta[2])))
    numpyro.sample("y", dist.Poisson(jnp.exp(theta[0] + a[first] + b[second])), obs=y)


def crossed(rows=50_000, levels=1000):
    rng = np.random.default_rng(0)
    first, second = rng.integers(levels, size=(2, rows))
    a, b = rng.normal(0, [[0.5], [0.3]], (2, levels))
    data = {"first": first, "second": second, "y": rng.poisson(np.exp(0.5 + a[first] + b[second]))}
    return Case(crossed_model, ["a", "b"], data, [0.5, -0.7, -1.2], 0.02, 2 * levels)


def field_model(first, second, y):
    theta = flat("theta", 3)
    tau, kappa = jnp.exp(theta[1:])
    u = flat("u", len(y))
    roughness = jnp.sum((u[first] - u[second]) ** 2) + kappa * jnp.sum(u**2)
    numpyro.factor("field", (len(y) * theta[1] - tau * roughness) / 2)
    numpyro.sample("y", dist.Poisson(jnp.exp(theta[0] + u)), obs=y)


def lattice(side):
    cells = np.arange(side**2).reshape(side, side)
    first = np.append(cells[:-1], cells[:, :-1])
    second = np.append(cells[1:], cells[:, 1:])
    wave = np.sin(np.arange(side) / 7)
    y = np.random.default_rng(0).poisson(np.exp(1 + np.outer(wave, wave))).ravel()
    data = {"first": first, "second": second, "y": y}
    return Case(field_model, ["u"], data, [1.0, 2.0, -3.0], 3 / side, side**2)


def bym2_model(first, second, exposure, scaling, y):
    theta = flat("theta", 2)
    sigma, rho = jnp.exp(theta[0]), jax.nn.sigmoid(theta[1])
    with numpyro.plate("tracts", len(y)):
        independent = numpyro.sample("independent", dist.Normal())
    spatial = flat("spatial", len(y))
    numpyro.factor("field", -jnp.sum((spatial[first] - spatial[second]) ** 2) / 2)
    numpyro.factor("anchor", dist.Normal().log_prob(spatial[0]))
    intercept = numpyro.sample("intercept", dist.Normal())
    effect = sigma * (jnp.sqrt(1 - rho) * independent + jnp.sqrt(rho / scaling) * spatial)
    numpyro.sample("y", dist.Poisson(exposure * jnp.exp(intercept + effect)), obs=y)


def new_york():
    raw = json.loads((harness.reference("nyc_bym2") / "data.json").read_text())
    data = {"first": np.array(raw["node1"]) - 1, "second": np.array(raw["node2"]) - 1}
    data |= {"exposure": np.array(raw["E"], float), "scaling": raw["scaling_factor"]}
    data["y"] = np.array(raw["y"])
    sites = ["independent", "spatial", "intercept"]
    return Case(bym2_model, sites, data, [0.16, 0.19], 0.05, 2 * len(data["y"]) + 1)


def slopes_model(group, x, y):
    theta = flat("theta", 3)
    with numpyro.plate("groups", group.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, jnp.exp(theta[1:])).to_event(1))
    numpyro.sample("y", dist.Poisson(jnp.exp(theta[0] + u[group, 0] + u[group, 1] * x)), obs=y)


def slopes(size):
    rng = np.random.default_rng(0)
    group, x = np.repeat(np.arange(size // 2), 6), rng.normal(size=3 * size)
    u = rng.normal(0, 0.4, (size // 2, 2))
    data = {"group": group, "x": x, "y": rng.poisson(np.exp(1 + u[group, 0] + u[group, 1] * x))}
    return Case(slopes_model, ["u"], data, [1.0, -0.9, -0.9], 0.01, size)


def absorption(t, y, rates):
    ka, clearance, volume = rates
    return jnp.stack([-ka * y[0], (ka * y[0] - clearance * y[1]) / volume])


def theophylline_model(subject, time, dose, y):
    theta = flat("theta", 7)
    with numpyro.plate("subjects", len(dose)):
        u = numpyro.sample("u", dist.Normal(0, jnp.exp(theta[3:6])).to_event(1))
    y0 = jnp.stack([dose, jnp.zeros_like(dose)], axis=1)
    states = npo.odeint("states", absorption, y0, time, jnp.exp(theta[:3] + u), subject=subject)
    numpyro.sample("y", dist.Normal(states[:, 1], jnp.exp(theta[6])), obs=y)


def theophylline(subjects):
    table = pd.read_csv(harness.reference("theophylline") / "data.csv")
    rows = 11 * subjects
    data = {"subject": np.arange(rows) // 11, "time": np.resize(table.Time, rows)}
    data |= {"dose": np.resize(table.Dose[::11], subjects), "y": np.resize(table.conc, rows)}
    theta = [0.46, -3.22, -0.78, -0.43, -1.33, -2.01, -0.37]
    return Case(theophylline_model, ["u"], data, theta, 0.3 / np.sqrt(subjects), 3 * subjects)
