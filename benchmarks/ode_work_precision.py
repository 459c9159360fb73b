"""The time for a gradient against its error, for each method, on a non-stiff and a stiff problem.

uv run benchmarks/ode_work_precision.py
"""

import functools

import harness
import jax
import matplotlib.pyplot as plt
import numpy as np
import ode_problems as problems

from numpyro_ode.ode.prepare import prepare
from numpyro_ode.ode.solve import _solve

jax.config.update("jax_enable_x64", True)

PANELS = [
    (problems.lynx_hare(), ["auto", "dopri8", "adams", "rosenbrock", "bdf"]),
    (problems.hires(), ["auto", "tsit5", "rosenbrock", "bdf"]),
]
METHODS = ["auto", "tsit5", "dopri8", "adams", "rosenbrock", "bdf"]


def loss(problem, method, theta, rtol):
    """`Problem.ours` with a traced tolerance, so that each method compiles once."""
    y0, p = (leaf[0] for leaf in problem.split(theta))
    options = (method, "forward", None, None, None, 10**6)
    job = prepare(problem.rhs, y0, problem.ts, p, 0.0, None, None, None, *options)
    arrays = (job.params, job.ts, job.subject, job.tolerance._replace(rtol=rtol))
    return problem.loss(_solve(job.problem, job.signature.layout, None, *arrays)[0].ys)


def compile_all():
    gradients = {}
    for problem, methods in PANELS:
        for method in methods:
            gradients[problem, method] = jax.jit(jax.grad(functools.partial(loss, problem, method)))
            gradients[problem, method](problem.theta, 1e-3)
    return gradients


def plot(gradients):
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    tolerances = np.logspace(-3, -10, 8).tolist()
    for panel, (problem, methods) in zip(panels, PANELS, strict=True):
        truth = gradients[problem, "auto"](problem.theta, 1e-13)
        for method in methods:
            gradient = functools.partial(gradients[problem, method], problem.theta)
            errors = [abs(gradient(rtol) - truth).max() / abs(truth).max() for rtol in tolerances]
            times = [1e3 * harness.best_time(gradient, rtol, repeats=9) for rtol in tolerances]
            colour = f"C{METHODS.index(method)}"
            panel.loglog(errors, times, "o-", color=colour, markersize=3, label=method)
        panel.set(
            title=problem.name, xlabel="Relative error of the gradient", ylabel="Milliseconds"
        )
        panel.invert_xaxis()
        panel.legend(frameon=False)
    figure.savefig("work_precision.png", dpi=90)


if __name__ == "__main__":
    plot(compile_all())
