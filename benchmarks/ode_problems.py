"""The ODE problems of the gradient benchmarks. `stan/ode_gradient.stan` has the same ones.

Each loss is a sum of squares of the logarithms of the states, about simulated data.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

from numpyro_ode import ode


@dataclass(frozen=True, eq=False)
class Problem:
    name: str
    number: int  # In the Stan program.
    rhs: Callable
    y0: np.ndarray
    ts: np.ndarray
    theta: np.ndarray  # Logarithms, with a row for each subject.
    seen: slice = slice(None)
    estimates_start: bool = False

    def split(self, theta):
        """The initial states and the parameters."""
        p, n = jnp.exp(theta), len(self.y0)
        if self.estimates_start:
            return p[:, -n:], p[:, :-n]
        return jnp.broadcast_to(self.y0, (len(p), n)), p

    @functools.cached_property
    def centre(self):
        """The simulated data, from SciPy; all subjects share the first one's curve."""
        with jax.ensure_compile_time_eval():
            return self._simulate()

    def _simulate(self):
        y0, p = (np.asarray(x[0]) for x in self.split(self.theta))
        rhs = jax.jit(self.rhs)
        options = {"method": "LSODA", "t_eval": self.ts, "rtol": 1e-6, "atol": 1e-14}
        ys = solve_ivp(lambda t, y: np.asarray(rhs(t, y, p)), (0, self.ts[-1]), y0, **options).y.T
        noise = np.random.default_rng(1).normal(0, 0.2, (len(self.theta), *ys.shape))
        return np.log(abs(ys)) + noise

    def loss(self, ys):
        return -0.5 * jnp.sum((jnp.log(ys[..., self.seen]) - self.centre[..., self.seen]) ** 2)

    def ours(self, theta, **options):
        (y0, p), subjects = self.split(theta), len(theta)
        if subjects == 1:
            return self.loss(ode.solve(self.rhs, y0[0], self.ts, p[0], **options).ys)
        ts, subject = np.tile(self.ts, subjects), np.repeat(np.arange(subjects), len(self.ts))
        ys = ode.solve(self.rhs, y0, ts, p, subject=subject, **options).ys
        return self.loss(ys.reshape(subjects, len(self.ts), -1))

    def diffrax(self, theta, solver, rtol, atol):
        def one(y0, p):
            return diffrax.diffeqsolve(
                *(diffrax.ODETerm(self.rhs), solver, 0.0, self.ts[-1], None, y0, p),
                saveat=diffrax.SaveAt(ts=self.ts),
                stepsize_controller=diffrax.PIDController(rtol=rtol, atol=atol),
            ).ys

        y0, p = self.split(theta)
        return self.loss(one(y0[0], p[0]) if len(theta) == 1 else jax.vmap(one)(y0, p))

    def stan_data(self, rtol, atol):
        weight = np.zeros(len(self.y0))
        weight[self.seen] = 1
        sizes = {"states": len(self.y0), "times": len(self.ts), "count": self.theta.shape[1]}
        arrays = {"y0": self.y0, "ts": self.ts, "centre": self.centre, "weight": weight}
        rest = {"problem": self.number, "subjects": len(self.theta), "rtol": rtol, "atol": atol}
        return sizes | arrays | rest


def lynx_hare():
    def rhs(t, y, p):
        return jnp.array([(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]])

    theta = np.log([[0.55, 0.028, 0.8, 0.024, 34, 5.9]])
    return Problem("Lynx-hare", 1, rhs, np.ones(2), np.arange(1.0, 21), theta, estimates_start=True)


def population(subjects):
    """Oral absorption and saturable elimination, with three parameters a subject."""

    def rhs(t, y, p):
        return jnp.array([-p[0] * y[0], p[0] * y[0] - p[1] * y[1] / (p[2] + y[1])])

    theta = np.log([1.5, 1.0, 5.0]) + np.random.default_rng(0).normal(0, 0.3, (subjects, 3))
    ts = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    return Problem(f"{subjects:,} subjects", 2, rhs, np.array([10.0, 0]), ts, theta, slice(1, 2))


def one_comp_mm():
    def rhs(t, y, p):
        return 15 * p[0] * jnp.exp(-p[0] * t) - 0.5 * p[2] * y / (p[1] + y)

    theta = np.log([[0.76, 0.98, 1.0]])
    return Problem("`one_comp_mm`", 3, rhs, np.zeros(1), np.arange(1, 21) / 2, theta)


def robertson():
    def rhs(t, y, p):
        slow, fast = p[0] * y[0] - p[1] * y[1] * y[2], p[2] * y[1] ** 2
        return jnp.array([-slow, slow - fast, fast])

    theta = np.log([[0.04, 1e4, 3e7]])
    return Problem("Robertson", 4, rhs, np.eye(3)[0], 0.4 * np.logspace(0, 6, 13), theta)


def hires():
    def rhs(t, y, p):
        bound = p[4] * y[5] * y[7]
        return jnp.array(
            [
                -p[0] * y[0] + p[1] * y[1] + p[2] * y[2] + p[5],
                p[0] * y[0] - 8.75 * y[1],
                -10.03 * y[2] + p[1] * y[3] + 0.035 * y[4],
                p[2] * y[1] + p[0] * y[2] - 1.12 * y[3],
                -1.745 * y[4] + p[1] * (y[5] + y[6]),
                -bound + p[3] * (y[3] + y[6]) + p[0] * y[4] - p[1] * y[5],
                bound - 1.81 * y[6],
                1.81 * y[6] - bound,
            ]
        )

    y0, theta = (
        np.array([1, 0, 0, 0, 0, 0, 0, 0.0057]),
        np.log([[1.71, 0.43, 8.32, 0.69, 280, 7e-4]]),
    )
    return Problem("HIRES", 5, rhs, y0, np.linspace(0, 321.8122, 11)[1:], theta)


def diffusion(n=100):
    """Logistic growth at a different rate in each cell, with fast diffusion between the cells."""

    def rhs(t, y, p):
        padded = jnp.concatenate([y[:1], y, y[-1:]])
        return 1000 * (padded[:-2] + padded[2:] - 2 * y) + p * y * (1 - y)

    x = np.linspace(0, 1, n)
    y0, theta = 0.01 + 0.5 * np.exp(-((10 * x) ** 2)), 0.5 * np.sin(7 * x)[None]
    return Problem("Reaction-diffusion", 6, rhs, y0, np.arange(1, 11) / 2, theta)
