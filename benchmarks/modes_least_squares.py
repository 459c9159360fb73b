"""Nonlinear least squares beside SciPy: one large problem, and many small ones.

    python benchmarks/modes_least_squares.py [large] [batch]

SciPy gets analytic Jacobians, and stops once it has the answer to 1e-6. We keep our defaults.
"""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from harness import best_time, peak_memory, print_machine, print_table, ratio, seconds, timed
from scipy.optimize import least_squares

from numpyro_ode import modes

jax.config.update("jax_enable_x64", True)

ACCURACY = 1e-6
TOLERANCES = 10.0 ** -np.arange(6, 16)


def compiled(function, *args):
    return timed(lambda: jax.jit(function).lower(*args).compile())


class Deblurring:
    """A smooth log intensity, seen with noise through a blur of five points."""

    weights = np.array([1, 4, 6, 4, 1]) / 16
    noise, roughness = 0.1, 0.1

    def __init__(self, size):
        rng = np.random.default_rng(0)
        truth = np.convolve(rng.normal(size=size), np.hanning(101) / 10, "same")
        self.size = size
        self.y = self.blur(np.exp(truth)) + self.noise * rng.normal(size=size - 4)

    def blur(self, x):
        return sum(w * x[i : self.size - 4 + i] for i, w in enumerate(self.weights))

    def residuals(self, x, y, xp=jnp):
        return (self.blur(xp.exp(x)) - y) / self.noise, (x[1:] - x[:-1]) / self.roughness, x

    def ours(self):
        def solve(y):
            start = jnp.zeros(self.size)
            return modes.minimise(self.residuals, start, y, solver=modes.GaussNewtonCG()).value

        return compiled(solve, self.y)

    def peer(self, answer):
        """Stopped as soon as it reaches the answer, which no real test would know."""
        n, bands = self.size, scipy.sparse.diags_array
        blur = bands(self.weights / self.noise, offsets=range(5), shape=(n - 4, n))
        slope = bands(np.array([-1, 1]) / self.roughness, offsets=(0, 1), shape=(n - 1, n))
        prior = scipy.sparse.vstack([slope, scipy.sparse.eye_array(n)], "csr")

        def jacobian(x):
            return scipy.sparse.vstack([blur @ bands(np.exp(x)), prior], "csr")

        def residuals(x):
            return np.concatenate(self.residuals(x, self.y, np))

        def callback(x):
            if np.abs(x - answer).max() <= ACCURACY:
                raise StopIteration

        stop = {"ftol": None, "gtol": None, "xtol": 1e-12, "max_nfev": 60, "callback": callback}
        # At its default tolerances, lsmr stalls short of the answer.
        inner = {
            "tr_solver": "lsmr",
            "tr_options": {"atol": 1e-9, "btol": 1e-9, "regularize": False},
        }
        return least_squares(residuals, np.zeros(n), jacobian, **inner, **stop).x


def memory(size):
    """In a process of its own, since the peak never falls."""
    problem = Deblurring(int(size))
    run, _ = problem.ours()
    assert np.isfinite(run(problem.y)).all()
    print(f"{run.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB,{peak_memory() / 1e6:.0f} MB")


def large():
    rows = []
    for size in (100_000, 400_000):
        command = [sys.executable, __file__, "memory", str(size)]
        rows.append([size, *subprocess.check_output(command, text=True).strip().split(",")])
    print_table(["Unknowns", "Solver's buffers", "Whole process"], rows)

    problem = Deblurring(100_000)
    run, compiling = problem.ours()
    ours, found = best_time(run, problem.y, repeats=3), np.asarray(run(problem.y))
    x, time = timed(problem.peer, found)
    rows = [
        ["GaussNewtonCG", seconds(ours), seconds(compiling), "", ""],
        ["SciPy, lsmr", seconds(time), "", f"{np.abs(x - found).max():.0e}", ratio(time / ours, 2)],
    ]
    print_table(["Solver", "Time", "Compile", "Difference", "Our lead"], rows)


class Retrievals:
    """Log amounts of four gases, from the light that they let through in 32 channels."""

    count, noise = 10_000, 0.01

    def __init__(self):
        rng = np.random.default_rng(0)
        channels = np.linspace(0, 1, 32)[:, None]
        self.absorption = np.exp(-(((channels - [0.2, 0.4, 0.6, 0.8]) / 0.15) ** 2))
        truth = 0.5 * rng.normal(size=(self.count, 4))
        clean = np.exp(-np.exp(truth) @ self.absorption.T)
        self.y = clean + self.noise * rng.normal(size=clean.shape)

    def residuals(self, x, y, xp=jnp):
        return xp.concatenate([(xp.exp(-self.absorption @ xp.exp(x)) - y) / self.noise, 2 * x])

    def ours(self, solver):
        def objective(x, y):
            r = self.residuals(x, y)
            return r if isinstance(solver, modes.GaussNewtonCG) else r @ r / 2

        def solve(y):
            return modes.minimise(objective, jnp.zeros(4), y, solver=solver).value

        return compiled(jax.vmap(solve), self.y)

    def peer(self, tol, rows):
        prior = 2 * np.eye(4)

        def jacobian(x, y, _):
            depths = self.absorption * np.exp(x)
            return np.concatenate([np.exp(-depths.sum(1))[:, None] * depths / -self.noise, prior])

        def solve(y):
            return least_squares(
                self.residuals, np.zeros(4), jacobian, method="lm", ftol=tol, args=(y, np)
            ).x

        return np.array([solve(y) for y in self.y[:rows]])


def batch():
    problem = Retrievals()
    exact = problem.peer(1e-15, 300)
    tol = next(t for t in TOLERANCES if np.abs(problem.peer(t, 300) - exact).max() <= ACCURACY)
    expected, loop = timed(problem.peer, tol, problem.count)
    rows = [["SciPy loop, MINPACK", seconds(loop), "", "", ""]]
    for solver in (modes.Newton(), modes.GaussNewtonCG()):
        run, compiling = problem.ours(solver)
        time, gap = best_time(run, problem.y), np.abs(run(problem.y) - expected).max()
        name = f"{type(solver).__name__} under vmap"
        rows.append([name, seconds(time), seconds(compiling), f"{gap:.0e}", ratio(loop / time, 20)])
    print_table(["Solver", "Time", "Compile", "Difference", "Our lead"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["memory"]:
        memory(sys.argv[2])
    else:
        print_machine("scipy")
        for name in sys.argv[1:] or ("large", "batch"):
            {"large": large, "batch": batch}[name]()
