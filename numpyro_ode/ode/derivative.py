"""The one derivative rule of a solve, for every mode and order."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array

from numpyro_ode.ode.arrays import lead
from numpyro_ode.ode.control import Tolerance
from numpyro_ode.ode.multilinear import Form, Operands, backward_cost
from numpyro_ode.ode.problem import Outcome, Problem, integrate
from numpyro_ode.ode.rows import Rows
from numpyro_ode.ode.system import Params
from numpyro_ode.ode.tangent import Direction
from numpyro_ode.status import Status

SENSITIVITIES = ("auto", "forward", "adjoint", "discrete")


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve_rows(problem: Problem, params: Params, rows: Rows, tolerance: Tolerance) -> Outcome:
    """`integrate`, differentiable in `params`."""
    return integrate(problem, params, rows, tolerance)


@partial(solve_rows.defjvp, symbolic_zeros=True)
def _solve_rows_jvp(problem: Problem, primals: Any, tangents: Any) -> tuple[Outcome, Outcome]:
    params, rows, tolerance = primals
    active = tuple(
        i for i, d in enumerate(tangents[0]) if not isinstance(d, SymbolicZero) and d.size > 0
    )
    direction = tuple(tangents[0][i] for i in active)
    changes = []
    if active and _goes_forward(problem, params, rows, active):
        outcome, change = _forward(problem, active, params, rows, tolerance, direction)
        changes.append(change)
    else:
        outcome = solve_rows(problem, *primals)
        if active:
            slot = dict(zip(active, direction, strict=True))
            changes += Form(problem, _states, _slopes)(Operands(params, rows, tolerance, (slot,)))
    if not isinstance(delay := tangents[1].times, SymbolicZero):
        rates = _rates(problem, params, rows, outcome)
        changes.append(rates * lead(delay, rates.ndim))
    zero = zero_from_primal(outcome, symbolic_zeros=True)
    return outcome, zero._replace(ys=sum(changes[1:], changes[0])) if changes else zero


def _goes_forward(problem: Problem, params: Params, rows: Rows, active: tuple[int, ...]) -> bool:
    if problem.sensitivity != "auto":
        return problem.sensitivity == "forward"
    return problem.columns(params, active) <= backward_cost(problem, rows)


def _forward(
    problem: Problem,
    active: tuple[int, ...],
    params: Params,
    rows: Rows,
    tolerance: Tolerance,
    direction: Direction,
) -> tuple[Outcome, Array]:
    """Solve for every column. Differentiating this comes back to the rule, one order higher."""
    wider, system = problem.with_columns(params, active)
    outcome = solve_rows(wider, params, rows, tolerance)
    ys, columns = system.split(outcome.ys)
    return outcome._replace(ys=ys), _contract(problem, active, rows, columns, direction)


def _states(problem: Problem, params: Params, rows: Rows, tolerance: Tolerance) -> Array:
    return solve_rows(problem, params, rows, tolerance).ys


def _slopes(problem: Problem, params: Params, rows: Rows, tolerance: Tolerance) -> Array:
    return _rates(problem, params, rows, solve_rows(problem, params, rows, tolerance))


def _rates(problem: Problem, params: Params, rows: Rows, outcome: Outcome) -> Array:
    """The derivative of each row in its own time; from its own side of an event."""

    def rate(t: Array, y: Array, subject: Array, segment: Array) -> Array:
        own = problem.select(params, subject)
        value = problem.system.field(segment, t, y, own)
        return jnp.where(outcome.status[subject] == Status.OK, value, 1)

    return jax.vmap(rate)(rows.times, outcome.ys, rows.subject, rows.segment)


def _contract(
    problem: Problem, active: tuple[int, ...], rows: Rows, columns: Array, direction: Direction
) -> Array:
    """Each row's columns times the change in its own subject's inputs."""
    subjects = len(rows.status)
    flat = jnp.concatenate(
        [
            leaf.reshape(subjects, -1)
            if problem.per_subject[i]
            else jnp.broadcast_to(leaf.ravel(), (subjects, leaf.size))
            for i, leaf in zip(active, direction, strict=True)
        ],
        axis=1,
    ).astype(columns.dtype)
    own = flat if subjects == 1 else flat[rows.subject]
    return jnp.sum(columns * jnp.expand_dims(own, range(1, columns.ndim - 1)), axis=-1)
