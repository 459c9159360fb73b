"""Putting each subject's events and rows in order, and solving along them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from numpyro_ode.ode.control import Tolerance
from numpyro_ode.ode.derivative import solve_rows
from numpyro_ode.ode.dosing.events import LAST
from numpyro_ode.ode.problem import Outcome, Problem
from numpyro_ode.ode.rows import Rows, sort_rows
from numpyro_ode.ode.system import EDGES, EVENTS, T0, Params, System, substitute
from numpyro_ode.status import Status


class Solved(NamedTuple):
    outcome: Outcome
    rows: Rows
    places: Int[Array, " rows"]  # Of the caller's times among the rows.
    params: Params  # With the events filled in.


def solve_at(
    problem: Problem,
    params: Params,
    ts: Float[Array, " rows"],
    subject: Int[Array, " rows"],
    tolerance: Tolerance,
    faults: Int[Array, " subjects"],
) -> Solved:
    """Solve for the subjects whose `faults` are `Status.OK`."""
    count, fixed = len(faults), lax.stop_gradient(params)

    def order(subject: Array | int) -> tuple[Array, ...]:
        return _order_events(problem.system.base, problem.select(fixed, subject))

    own = problem.per_subject[EDGES]
    edges, events, ranks, status = jax.vmap(order)(jnp.arange(count)) if own else order(0)
    params = substitute(params, [EDGES, EVENTS], [edges, events])
    faults = jnp.where(status == Status.OK, faults, status)
    rows, places = sort_rows(ts, subject, jnp.broadcast_to(params[T0], count), edges, ranks, faults)
    return Solved(solve_rows(problem, params, rows, tolerance), rows, places, params)


def _order_events(system: System, params: Params) -> tuple[Array, Array, Array, Array]:
    """The sorted times, which event each is, the first row that sees it, and a status."""
    times = system.break_times(params)
    status = jnp.where(jnp.isnan(times).any(), Status.BAD_TIMES, Status.OK)
    keys = [times, jnp.full(times.shape, LAST), jnp.full(times.shape, LAST)]
    if system.dosing is not None:
        *first, valid = system.dosing.table(params[T0], params)
        keys = [
            jnp.concatenate(pair, dtype=pair[0].dtype) for pair in zip(first, keys, strict=True)
        ]
        status = jnp.where(valid, status, Status.BAD_DOSE)
    events = jnp.arange(len(keys[0]), dtype=jnp.int32)
    if len(events) > 1:
        *keys, events = lax.sort((*keys, events), num_keys=3)
    return keys[0], events, keys[1], status
