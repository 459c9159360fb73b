"""Checkpointing: forward in stretches that fit on the tape, then backward over each in turn.

Only the last stretch is still on the tape when the forward solve ends; each earlier one is solved
again from its checkpoint. Memory is that of the tape and of one state for each stretch.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from numpyro_ode.indexing import put, take, unpack
from numpyro_ode.ode import subjects
from numpyro_ode.ode.arrays import only_if, where_tree
from numpyro_ode.ode.control import Gauge, Tolerance
from numpyro_ode.ode.problem import Problem
from numpyro_ode.ode.reverse.adjoint import Adjoint
from numpyro_ode.ode.reverse.discrete import Discrete, probe
from numpyro_ode.ode.reverse.pullback import BackwardPass, Pullback
from numpyro_ode.ode.reverse.tape import Tape, TapeWriter
from numpyro_ode.ode.rows import Rows
from numpyro_ode.ode.stepping import Cursor, Goal, Integrator, Step
from numpyro_ode.ode.system import EDGES, Params
from numpyro_ode.ode.tangent import Direction
from numpyro_ode.status import Status

# The tape holds this many steps, or fewer if that would take more than so many numbers.
TAPE_STEPS, TAPE_NUMBERS = 512, 2**22


class _Storage(NamedTuple):
    tape: Tape
    checkpoints: Cursor


class _Sweep(NamedTuple):
    storage: _Storage
    stretch: Array
    outward: Array
    failed: Array
    gauge: Gauge
    backward: Any


@partial(jax.jit, static_argnums=(0, 1))
def pull_back(
    problem: Problem,
    active: tuple[int, ...],
    params: Params,
    rows: Rows,
    tolerance: Tolerance,
    cotangent: Float[Array, "rows n ..."],
) -> Direction:
    """The gradient of sum(cotangent * ys) in the `active` inputs. It is NaN if a pass fails."""
    return subjects.one_at_a_time(partial(_pull_back, problem, active))(
        params, rows, tolerance, cotangent
    )


def _pull_back(
    problem: Problem,
    active: tuple[int, ...],
    params: Params,
    rows: Rows,
    tolerance: Tolerance,
    cotangent: Array,
) -> Direction:
    differentiate = partial(_differentiate_subjects, problem, active)
    _, gradients = subjects.share_out(
        differentiate, (params, rows, tolerance, cotangent), len(rows.status)
    )
    blocks = unpack(gradients, [(problem.columns(params, (i,)),) for i in active])
    return tuple(
        (block if problem.per_subject[i] else block.sum(axis=0))
        .reshape(params[i].shape)
        .astype(params[i].dtype)
        for i, block in zip(active, blocks, strict=True)
    )


def _differentiate_subjects(
    problem: Problem, active: tuple[int, ...], given: tuple, numbers: Array
) -> tuple[None, Float[Array, "share columns"]]:
    params, rows, tolerance, cotangent = given
    # Each stretch restarts its solver, so that a solve which only just succeeded needs more room.
    forward = replace(problem, max_steps=min(2 * problem.max_steps, 2**30))
    discrete = problem.sensitivity == "discrete"
    if discrete:
        forward, params = forward.along(params, active, probe(params, active))
    wanted = rows.count_by_subject(jnp.any(cotangent.reshape(len(cotangent), -1) != 0, axis=1)) > 0

    def begin(subject: Array) -> tuple[BackwardPass, Integrator, Cursor, Goal]:
        integrator, cursor, goal = forward.begin(params, rows, tolerance, subject)
        first, stop = take(rows.starts, subject), take(rows.starts, subject + 1)
        pullback = Pullback(problem.system, active, integrator, rows, first, stop, cotangent)
        return Discrete(pullback) if discrete else Adjoint(pullback), integrator, cursor, goal

    def differentiate(storage: _Storage, subject: Array) -> tuple[_Storage, Array]:
        return _sweep(*begin(subject), take(wanted, subject), storage)

    storage = _allocate(*begin(numbers[0])[:3])
    if problem.is_batched(len(rows.times), len(numbers)):
        return None, jax.vmap(lambda subject: differentiate(storage, subject)[1])(numbers)
    return None, lax.scan(differentiate, storage, numbers)[1]


def _allocate(backward: BackwardPass, integrator: Integrator, cursor: Cursor) -> _Storage:
    entry = TapeWriter(backward.keep).entry(
        Step(jnp.array(True), cursor, cursor.t, lambda _: cursor.y)
    )
    entries = integrator.max_steps + integrator.params[EDGES].size + 1
    affordable = TAPE_NUMBERS // sum(leaf.size for leaf in jax.tree.leaves(entry))
    length = min(TAPE_STEPS, max(affordable, math.isqrt(entries) // 4, 4))
    stretches = entries // (length - 1) + 2
    checkpoints = jax.tree.map(lambda x: jnp.zeros((stretches, *x.shape), x.dtype), cursor)
    return _Storage(Tape.blank(entry, length), checkpoints)


def _sweep(
    backward: BackwardPass,
    integrator: Integrator,
    start: Cursor,
    goal: Goal,
    wanted: Array,
    storage: _Storage,
) -> tuple[_Storage, Array]:
    """One loop serves both directions, so that the forward solve is compiled only once."""

    def save(checkpoints: Cursor, stretch: Array, cursor: Cursor) -> Cursor:
        return jax.tree.map(lambda all, one: put(all, stretch, one), checkpoints, cursor)

    def solve_stretch(sweep: _Sweep) -> _Sweep:
        tape, checkpoints = sweep.storage
        checkpoint = jax.tree.map(lambda all: take(all, sweep.stretch), checkpoints)
        end, tape = integrator.run(
            checkpoint, goal, TapeWriter(backward.keep), tape._replace(used=jnp.int32(0))
        )
        failed, gauge = end.status != Status.OK, where_tree(sweep.outward, end.gauge, sweep.gauge)
        outward = sweep.outward & ~goal.reached(end)
        rewind = partial(backward.rewind, tape=tape, checkpoint=checkpoint, gauge=gauge)
        return _Sweep(
            _Storage(tape, save(checkpoints, sweep.stretch + 1, end)),
            sweep.stretch + jnp.where(outward, 1, -1).astype(jnp.int32),
            outward,
            failed,
            gauge,
            only_if(~outward & ~failed, rewind, sweep.backward),
        )

    zero, storage = (
        jnp.int32(0),
        storage._replace(checkpoints=save(storage.checkpoints, jnp.int32(0), start)),
    )
    sweep = _Sweep(storage, zero, jnp.array(True), ~wanted, start.gauge, backward.start(goal))
    sweep = lax.while_loop(lambda sweep: (sweep.stretch >= 0) & ~sweep.failed, solve_stretch, sweep)
    gradient = jnp.where(sweep.failed, jnp.nan, backward.finish(sweep.backward))
    return sweep.storage, jnp.where(wanted, gradient, 0)
