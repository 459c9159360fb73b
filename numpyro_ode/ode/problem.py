"""A whole solve over plain arrays: each subject by itself, into one array of rows."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from numpyro_ode.indexing import put, take
from numpyro_ode.ode import subjects
from numpyro_ode.ode.arrays import lead
from numpyro_ode.ode.control import Tolerance, keep_sign
from numpyro_ode.ode.methods import Method
from numpyro_ode.ode.rows import Rows
from numpyro_ode.ode.stepping import Cursor, Goal, Integrator, Recorder, Step
from numpyro_ode.ode.system import EDGES, T0, Params, System, first_segment
from numpyro_ode.ode.tangent import Differentiable, Direction, Tangent
from numpyro_ode.ode.taylor import Taylor
from numpyro_ode.status import Status

_MOST_PADDING = 16


class Stats(NamedTuple):
    """Counts of steps, for each subject."""

    steps: Int[Array, " subjects"]
    rejected: Int[Array, " subjects"]
    stiff_steps: Int[Array, " subjects"]


class Outcome(NamedTuple):
    """The rows of a failed subject are all ones, so that no NaN meets a zero cotangent."""

    ys: Float[Array, "rows n ..."]
    status: Int[Array, " subjects"]
    stats: Stats


@dataclass(frozen=True)
class Problem:
    """All that is known of a solve before it is compiled."""

    system: Differentiable
    per_subject: tuple[bool, ...]  # Which inputs have a leading subject axis.
    method: Method
    sensitivity: str
    max_steps: int
    most_rows: int  # Of one subject. Only solves in lockstep need it, and otherwise it is zero.

    def is_batched(self, rows: int, count: int) -> bool:
        """Whether `count` subjects run side by side, each with room for the most rows."""
        return count > 1 and 0 < count * self.most_rows <= _MOST_PADDING * max(rows, 10_000)

    def select(self, params: Params, subject: Array | int) -> Params:
        """One subject's inputs."""
        return tuple(
            take(leaf, subject) if own else leaf
            for leaf, own in zip(params, self.per_subject, strict=True)
        )

    def state_type(self, params: Params) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(lambda params: self.system.initial(self.select(params, 0)), params)

    def columns(self, params: Params, active: tuple[int, ...]) -> int:
        """How many entries of the `active` inputs one subject depends on."""
        return sum(params[i].size // (len(params[i]) if self.per_subject[i] else 1) for i in active)

    def with_columns(
        self, params: Params, active: tuple[int, ...]
    ) -> tuple["Problem", Tangent | Taylor]:
        """The problem with a column for each entry of the `active` inputs, and its system."""
        system = self.system
        if isinstance(system, Taylor) and system.active == active:
            return self._widened(replace(system, order=system.order + 1))
        if system == Tangent(system.base, active):
            return self._widened(Taylor(system.base, active, self.columns(params, active), 2))
        return self._widened(Tangent(system, active))

    def along(
        self, params: Params, active: tuple[int, ...], direction: Direction
    ) -> tuple["Problem", Params]:
        """The problem with one column of sensitivities, and its inputs."""
        places = tuple(range(len(params), len(params) + len(active)))
        wider, _ = self._widened(Tangent(self.system, active, places))
        per_subject = self.per_subject + tuple(self.per_subject[i] for i in active)
        return replace(wider, per_subject=per_subject), (*params, *direction)

    def _widened[S: (Tangent, Taylor)](self, system: S) -> tuple["Problem", S]:
        method = self.method if isinstance(self.system, System) else self.method.for_high_orders()
        return replace(self, system=system, method=method), system

    def begin(
        self, params: Params, rows: Rows, tolerance: Tolerance, subject: Array
    ) -> tuple[Integrator, Cursor, Goal]:
        """One subject's integrator, where it starts, and where its last row is."""
        params = self.select(params, subject)
        t0, first, stop = params[T0], take(rows.starts, subject), take(rows.starts, subject + 1)
        segment, observed = first_segment(params), stop > first
        goal = Goal(
            jnp.where(observed, take(rows.times, stop - 1), t0),
            jnp.where(observed, take(rows.segment, stop - 1), segment),
        )
        span, segmented = goal.t - t0, params[EDGES].size > 0
        integrator = Integrator(
            self.system, params, self.method, tolerance, span, self.max_steps, segmented
        )
        cursor = Cursor.start(t0, self.system.initial(params), segment, span)
        given = take(rows.status, subject)
        status = jnp.where((given == Status.OK) & observed, cursor.status, given)
        return integrator, cursor._replace(status=status), goal


@dataclass(frozen=True)
class _RowWriter(Recorder):
    """The record is the next row to write, and the array of the rows from `offset` on."""

    rows: Rows
    offset: Array | int
    stop: Array
    tolerance: Tolerance

    def add(self, record: tuple[Array, Array], step: Step) -> tuple[Array, Array]:
        times, segments = self.rows.times, self.rows.segment

        def due(record: tuple[Array, Array]) -> Array:
            row = record[0]
            passed = (take(times, row) <= step.t1) & (take(segments, row) <= step.start.segment)
            return step.accepted & (row < self.stop) & passed

        def write(record: tuple[Array, Array]) -> tuple[Array, Array]:
            row, ys = record
            y = keep_sign(step.evaluate(take(times, row)), step.start.gauge, self.tolerance)
            return row + 1, put(ys, row - self.offset, y)

        return lax.while_loop(due, write, record)

    def reads_before(self, record: tuple[Array, Array], t: Array) -> Array:
        return take(self.rows.times, record[0]) < t


@partial(jax.jit, static_argnums=0)
def integrate(problem: Problem, params: Params, rows: Rows, tolerance: Tolerance) -> Outcome:
    """Solve for every row. This is never differentiated: see `derivative`."""
    return subjects.one_at_a_time(partial(_integrate, problem))(params, rows, tolerance)


def _integrate(problem: Problem, params: Params, rows: Rows, tolerance: Tolerance) -> Outcome:
    solve = partial(_solve_subjects, problem)
    ys, (status, stats) = subjects.share_out(solve, (params, rows, tolerance), len(rows.status))
    failed = (status != Status.OK)[rows.subject]
    return Outcome(jnp.where(lead(failed, ys.ndim), 1, ys), status, stats)


def _solve_subjects(
    problem: Problem, inputs: tuple[Params, Rows, Tolerance], numbers: Int[Array, " share"]
) -> tuple[Array, tuple[Array, Stats]]:
    """All the rows, zero but for those of the consecutive subjects `numbers`; and their ends."""
    params, rows, tolerance = inputs
    state = problem.state_type(params)

    def solve(
        ys: Array, subject: Array, offset: Array | int = 0
    ) -> tuple[Array, tuple[Array, Stats]]:
        integrator, cursor, goal = problem.begin(params, rows, tolerance, subject)
        writer = _RowWriter(rows, offset, take(rows.starts, subject + 1), tolerance)
        end, (_, ys) = integrator.run(cursor, goal, writer, (take(rows.starts, subject), ys))
        return ys, (end.status, Stats(end.steps, end.rejected, end.stiff_steps))

    def blank(length: int) -> Array:
        return jnp.zeros((length, *state.shape), state.dtype)

    if not problem.is_batched(len(rows.times), len(numbers)):
        return lax.scan(solve, blank(len(rows.times)), numbers)
    ys, outcomes = jax.vmap(lambda i: solve(blank(problem.most_rows), i, take(rows.starts, i)))(
        numbers
    )
    place = rows.subject - numbers[0]
    ys = ys[place, jnp.arange(len(place)) - rows.starts[rows.subject]]
    return jnp.where(lead((place >= 0) & (place < len(numbers)), ys.ndim), ys, 0), outcomes
