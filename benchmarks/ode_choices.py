"""What the automatic choices of gradient and of method cost, and the adjoint's memory.

uv run benchmarks/ode_choices.py
"""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import ode_problems as problems
from harness import seconds
from ode_gradient import jax_timer, print_table

from numpyro_ode import ode

MODES = ("forward", "adjoint", "discrete")


def ring(count, rows=10):
    """Competing species in a ring, with as many states as parameters."""

    def rhs(t, y, p):
        return p * y * (1 - y - 1.6 * jnp.roll(y, 1) + 0.2 * jnp.sin(t))

    y0, theta = 0.2 + 0.1 * np.cos(np.arange(count)), 0.3 * np.sin(np.arange(count))[None]
    name = f"{count} states" + f", {rows} rows" * (rows != 10)
    return problems.Problem(name, 0, rhs, y0, np.linspace(0, 10, rows + 1)[1:], theta)


def epidemic(count):
    """Three states, and a transmission rate that takes a new value `count` times."""

    def rhs(t, y, p):
        infections = ode.Piecewise(np.arange(count) * 100 / count, p)(t) * y[0] * y[1]
        return jnp.array([-infections, infections - 0.2 * y[1], 0.2 * y[1]])

    theta = np.log(0.3) + 0.1 * np.sin(np.arange(count))[None]
    y0, ts = np.array([0.99, 0.005, 0.005]), np.linspace(0, 100, 21)[1:]
    return problems.Problem("3 states", 0, rhs, y0, ts, theta)


def choice_row(problem, option, values):
    """The times for each value of an option, and that of the last over the best of the others."""
    timers = [
        jax_timer(functools.partial(problem.ours, **{option: v}), problem.theta) for v in values
    ]

    def row():
        times = [time() for time in timers]
        return [
            problem.name,
            problem.theta.size,
            *map(seconds, times),
            f"{times[-1] / min(times[:-1]):.2f}",
        ]

    return row


def choice_table(option, values, cases):
    header = ["System", "Parameters", *values, "auto / best"]
    return header, [choice_row(problem, option, values) for problem in cases]


def prepare_tables():
    cases = [
        *map(ring, (2, 32, 40, 200)),
        ring(32, rows=300),
        epidemic(200),
        problems.diffusion(30),
        problems.diffusion(40),
    ]
    return [
        choice_table("sensitivity", (*MODES, "auto"), cases),
        choice_table("method", ("tsit5", "auto"), [problems.lynx_hare(), problems.population(12)]),
    ]


def memory_table():
    problem, rows = ring(200), []
    for steps in (10**4, 10**5, 10**6):
        loss = functools.partial(
            problem.ours, method="tsit5", sensitivity="adjoint", max_steps=steps
        )
        program = jax.jit(jax.grad(loss)).lower(problem.theta).compile()
        rows.append([f"{steps:,}", f"{program.memory_analysis().temp_size_in_bytes / 1e6:.1f} MB"])
    harness.print_table(["`max_steps`", "Adjoint's memory, 200 states"], rows)


if __name__ == "__main__":
    harness.print_machine("diffrax")
    for table in prepare_tables():
        print_table(*table)
    memory_table()
