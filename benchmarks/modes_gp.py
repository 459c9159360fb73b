"""The mode of a Poisson model with a Gaussian-process prior, and its implicit gradient.

    python benchmarks/modes_gp.py [latents ...]

Every solver gets the loosest tolerances that give the mode and the gradient to 1e-6.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
from harness import best_time, print_machine, print_table, ratio, seconds, timed

from numpyro_ode import modes

jax.config.update("jax_enable_x64", True)

ACCURACY = 1e-6
TOLERANCES = 10.0 ** -np.arange(2, 13)
PEERS = {
    "LBFGS": lambda tol: optx.LBFGS(tol, tol),
    "BFGS": lambda tol: optx.BFGS(tol, tol),
    "Newton on the gradient": lambda tol: optx.Newton(tol, tol, linear_solver=lx.Cholesky()),
}


class PoissonProcess:
    """Counts whose log rate has a Matern 3/2 prior. The gradient is of the mode's squared norm."""

    def __init__(self, size):
        rng = np.random.default_rng(size)
        where = np.sort(rng.uniform(0, 10, size))
        self.distance = np.abs(where[:, None] - where)
        self.theta = jnp.zeros(2)
        rate = np.linalg.cholesky(self.covariance(self.theta)) @ rng.normal(size=size) + 2
        self.counts = rng.poisson(np.exp(rate)).astype(float)

    def covariance(self, theta):
        scaled = np.sqrt(3) * self.distance * jnp.exp(-theta[1])
        smooth = jnp.exp(2 * theta[0]) * (1 + scaled) * jnp.exp(-scaled)
        return smooth + 1e-6 * jnp.eye(len(scaled))

    def exact(self):
        """Undamped Newton steps in NumPy from the log counts, and the implicit function theorem."""
        k, slopes = np.asarray(self.covariance(self.theta)), jax.jacfwd(self.covariance)(self.theta)
        f = np.log(self.counts + 1)
        for _ in range(12):
            jacobian = np.eye(len(k)) + k * np.exp(f)
            f = f - np.linalg.solve(jacobian, f - 2 - k @ (self.counts - np.exp(f)))
        forcing = np.einsum("ijp,j->ip", slopes, self.counts - np.exp(f))
        return 2 * f @ np.linalg.solve(jacobian, forcing), f

    def ours(self, rtol, theta):
        model = modes.LatentGaussian(
            lambda f, y: y * f - jnp.exp(f), self.counts, self.covariance(theta), 2.0
        )
        return model.mode(modes.LatentGaussianNewton(rtol)).value

    def peer(self, solver, linear_solver, theta):
        """In whitened coordinates, where the problem is far better conditioned."""

        def objective(z, root):
            f = 2 + root @ z
            return z @ z / 2 + jnp.sum(jnp.exp(f) - self.counts * f)

        finds_roots = isinstance(solver, optx.AbstractRootFinder)
        root = jnp.linalg.cholesky(self.covariance(theta))
        solution = (optx.root_find if finds_roots else optx.minimise)(
            jax.grad(objective) if finds_roots else objective,
            solver,
            jnp.zeros(len(root)),
            root,
            max_steps=5000,
            adjoint=optx.ImplicitAdjoint(linear_solver),
            tags=frozenset({lx.positive_semidefinite_tag}),
            throw=False,
        )
        return 2 + root @ solution.value


def measure(mode, theta, exact, tolerances):
    """Time, compile time and error, at the first tolerance that is accurate, or else the best."""

    def square(theta, tol):
        f = mode(tol, theta)
        return f @ f, f

    def error(tol):
        pairs = zip(run(theta, tol), exact, strict=True)
        return np.nan_to_num(
            np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]), nan=1
        )

    run, compiling = timed(
        lambda: jax.jit(jax.grad(square, has_aux=True)).lower(theta, tolerances[0]).compile()
    )
    tol = next((t for t in tolerances if error(t) <= ACCURACY), None) or min(tolerances, key=error)
    number = max(1, 20_000 // len(exact[1]) ** 2 * 20)
    return (
        best_time(run, theta, jnp.asarray(tol), repeats=7, number=number),
        compiling,
        tol,
        error(tol),
    )


def compare(size):
    problem = PoissonProcess(size)
    run = partial(measure, theta=problem.theta, exact=problem.exact())
    results = {
        "LatentGaussianNewton": run(problem.ours, tolerances=TOLERANCES),
        "LatentGaussianNewton, default": run(problem.ours, tolerances=np.array([1e-8])),
    }
    for name, solver in PEERS.items():
        for label, linear_solver in {"Cholesky": lx.Cholesky(), "CG": lx.CG(1e-7, 1e-7)}.items():

            def peer(tol, theta, solver=solver, linear_solver=linear_solver):
                return problem.peer(solver(tol), linear_solver, theta)

            results[f"{name}, {label} adjoint"] = run(peer, tolerances=TOLERANCES)
    ours = results["LatentGaussianNewton"][0]
    for name, (time, compiling, tol, error) in results.items():
        lead = "" if name.startswith("Latent") else ratio(time / ours, 3)
        yield size, name, f"{tol:.0e}", f"{error:.0e}", seconds(time), seconds(compiling), lead


if __name__ == "__main__":
    print_machine("optimistix")
    rows = [row for size in sys.argv[1:] or (100, 1000) for row in compare(int(size))]
    print_table(["Latents", "Solver", "Tolerance", "Error", "Time", "Compile", "Our lead"], rows)
