"""The models of the whole-fit benchmarks. Each takes its ODE solver as an argument."""

import json
from collections.abc import Callable
from typing import NamedTuple

import harness
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist


def predation(t, z, rates):
    alpha, beta, gamma, delta = rates
    return jnp.stack([(alpha - beta * z[1]) * z[0], (delta * z[0] - gamma) * z[1]])


def absorption(t, amounts, rates):
    ka, ke = rates
    return jnp.stack([-ka * amounts[0], ka * amounts[0] - ke * amounts[1]])


def with_odeint(rhs, y0, ts, args):
    """One system, or one for each row of `ts`."""
    import numpyro_ode as npo

    if ts.ndim == 1:
        return npo.odeint("states", rhs, y0, ts, args)
    subject = np.repeat(np.arange(len(ts)), ts.shape[1])
    return npo.odeint("states", rhs, y0, ts.ravel(), args, subject=subject).reshape(*ts.shape, -1)


def with_diffrax(rhs, y0, ts, args):
    """The same by hand, with diffrax's default adjoint and Stan's default tolerances."""
    import diffrax
    import jax

    def solve(y0, ts, args):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(rhs),
            diffrax.Tsit5(),
            0.0,
            ts[-1],
            None,
            y0,
            args,
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
            throw=False,
        ).ys

    return (solve if ts.ndim == 1 else jax.vmap(solve))(y0, ts, args)


def lynx_hare(solve, ts, pelts):
    alpha = numpyro.sample("alpha", dist.TruncatedNormal(1.0, 0.5, low=0.0))
    beta = numpyro.sample("beta", dist.TruncatedNormal(0.05, 0.05, low=0.0))
    gamma = numpyro.sample("gamma", dist.TruncatedNormal(1.0, 0.5, low=0.0))
    delta = numpyro.sample("delta", dist.TruncatedNormal(0.05, 0.05, low=0.0))
    with numpyro.plate("species", 2):
        z0 = numpyro.sample("z0", dist.LogNormal(np.log(10), 1.0))
        sigma = numpyro.sample("sigma", dist.LogNormal(-1.0, 1.0))
    z = solve(predation, z0, ts, (alpha, beta, gamma, delta))
    numpyro.sample("pelts", dist.LogNormal(jnp.log(z), sigma), obs=pelts)


def theophylline(solve, dose, time, conc):
    mu = numpyro.sample("mu", dist.Normal(np.array([0.0, -3.0, -1.0]), 1.0))
    omega = numpyro.sample("omega", dist.HalfNormal(np.ones(3)))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    eta = numpyro.sample("eta", dist.Normal().expand([len(dose), 3]))
    ka, clearance, volume = jnp.exp(mu + omega * eta).T
    y0 = jnp.stack([dose, jnp.zeros_like(dose)], axis=1)
    amounts = solve(absorption, y0, time, (ka, clearance / volume))
    numpyro.sample("conc", dist.Normal(amounts[..., 1] / volume[:, None], sigma), obs=conc)


def lynx_hare_data():
    """The data for the NumPyro model, and for Stan."""
    raw = json.loads((harness.reference("lotka_volterra") / "data.json").read_text())
    ts, pelts = np.array([0, *raw["ts"]], float), np.array([raw["y_init"], *raw["y"]], float)
    return {"ts": ts, "pelts": pelts}, raw


def theophylline_data():
    table = np.genfromtxt(harness.reference("theophylline") / "data.csv", delimiter=",", names=True)
    dose, time, conc = (table[name].reshape(12, 11) for name in ("Dose", "Time", "conc"))
    data = {"dose": dose[:, 0], "time": time, "conc": conc}
    return data, data | {"subjects": 12, "visits": 11}


class Problem(NamedTuple):
    """The peers get a good `start` and their better `metric`. We get neither."""

    model: Callable
    load: Callable
    effects: list[str]
    start: dict
    metric: str


PROBLEMS = {
    "lynx_hare": Problem(
        lynx_hare,
        lynx_hare_data,
        [],
        {"alpha": 0.5, "beta": 0.03, "gamma": 0.8, "delta": 0.03, "z0": [30.0, 5.0]},
        "dense_e",
    ),
    "theophylline": Problem(
        theophylline,
        theophylline_data,
        ["eta"],
        {"mu": [0.0, -3.0, -1.0], "omega": [0.3, 0.3, 0.3]},
        "diag_e",
    ),
}
