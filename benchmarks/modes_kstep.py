"""The error, cost and memory of `KStep`.

python benchmarks/modes_kstep.py [figure.png]
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optimistix as optx
from harness import best_time, print_machine, print_table

from numpyro_ode import modes

jax.config.update("jax_enable_x64", True)

SIZE = 100
KS = (1, 2, 4, 8, 16, 32, 64)
RNG = np.random.default_rng(0)
FORWARD = RNG.normal(size=(SIZE, SIZE)) / SIZE**0.5
Y = RNG.normal(size=SIZE)
SOLVERS = {
    "Newton": modes.Newton(),
    "GaussNewtonCG": modes.GaussNewtonCG(),
    "GradientDescent": optx.GradientDescent(0.3, 1e-10, 1e-10),
}


def residuals(x, y):
    return jnp.tanh(FORWARD @ x) - y / 2, x


def total(y, **options):
    return optx.least_squares(
        residuals, y0=jnp.zeros(SIZE), args=y, throw=False, **options
    ).value.sum()


def gradient(solver, adjoint, max_steps=1000):
    function = partial(total, solver=solver, adjoint=adjoint, max_steps=max_steps)
    return jax.jit(jax.grad(function)).lower(Y).compile()


def memory():
    """With no tolerance and a tiny step, the solver runs every one of its iterations."""
    solver, rows = optx.GradientDescent(1e-4, 0.0, 0.0), []
    for steps in (100, 10_000):
        adjoints = modes.KStep(8), optx.RecursiveCheckpointAdjoint()
        sizes = (gradient(solver, a, steps).memory_analysis().temp_size_in_bytes for a in adjoints)
        rows.append([steps, *(f"{size / 1e3:.0f} kB" for size in sizes)])
    print_table(["Iterations", "KStep(8)", "RecursiveCheckpointAdjoint"], rows)


def error_and_cost(path="kstep.png"):
    exact = gradient(modes.Newton(), optx.ImplicitAdjoint())(Y)
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), dpi=90, layout="constrained")
    for name, solver in SOLVERS.items():
        runs = [gradient(solver, modes.KStep(k)) for k in KS]
        errors = [np.linalg.norm(run(Y) - exact) / np.linalg.norm(exact) for run in runs]
        left.loglog(KS, errors, "o-", label=name)
        (line,) = right.loglog(KS, [1e3 * best_time(run, Y, number=5) for run in runs], "o-")
        implicit = 1e3 * best_time(gradient(solver, modes.Implicit()), Y, number=5)
        right.axhline(implicit, color=line.get_color(), linestyle=":")
    left.set(ylabel="Relative error of the gradient")
    right.set(ylabel="Solve and gradient (ms)", title="Dotted: Implicit")
    for axes in (left, right):
        axes.set_xticks(KS, KS)
        axes.set_xticks([], minor=True)
        axes.set_xlabel("k")
    figure.legend(frameon=False, ncols=3, loc="outside lower center")
    figure.savefig(path)


if __name__ == "__main__":
    print_machine("optimistix")
    memory()
    error_and_cost(*sys.argv[1:])
