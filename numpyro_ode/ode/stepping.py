"""The adaptive step loop, and the loop over the segments between boundaries."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from numpyro_ode.ode.arrays import as_one_kernel, only_if
from numpyro_ode.ode.control import Gauge, Tolerance, allowed_error
from numpyro_ode.ode.methods import Method
from numpyro_ode.ode.methods.explicit import Explicit
from numpyro_ode.ode.methods.stepper import Attempt, Stepper
from numpyro_ode.ode.methods.term import Equations
from numpyro_ode.ode.system import Flow, Scalar
from numpyro_ode.status import Status

# A segment is stiff once stability has limited the step so many times, net.
_STIFF = 3
# Going on explicitly for this many steps costs about as much as changing method.
_WORTH_CHANGING = 100


class Cursor(NamedTuple):
    """How far a solve has come. A solve can be resumed from one."""

    t: Scalar
    y: Array
    h: Scalar
    segment: Any
    opened: Scalar  # When the segment began.
    gauge: Gauge
    status: Array
    steps: Array  # Tried, whether accepted or not.
    rejected: Array
    stiff_steps: Array  # Tried by the method that takes over when a segment is stiff.
    stiffness: Array  # The evidence that this segment is stiff.

    @classmethod
    def start(cls, t: Scalar, y: Array, segment: Any, span: Scalar) -> "Cursor":
        zero = jnp.zeros((), jnp.int32)
        status = jnp.where(jnp.all(jnp.isfinite(y)), zero, Status.NOT_FINITE)
        return cls(t, y, 3e-3 * span, segment, t, Gauge.start(y), status, zero, zero, zero, zero)

    def fail(self, where: Array, cause: Array | Status) -> "Cursor":
        failed = where & (self.status == Status.OK)
        return self._replace(status=jnp.where(failed, cause, self.status).astype(jnp.int32))


class Goal(NamedTuple):
    """A time, and the segment that it is seen from, which matters at a boundary."""

    t: Scalar
    segment: Any

    def holds(self, cursor: Cursor) -> Array:
        """Whether `cursor` is in the goal's segment."""
        pairs = zip(*map(jax.tree.leaves, (self.segment, cursor.segment)), strict=True)
        return jnp.all(jnp.array([a == b for a, b in pairs]))

    def reached(self, cursor: Cursor) -> Array:
        return self.holds(cursor) & (cursor.t >= self.t)


class Step(NamedTuple):
    """An attempt at a step, as shown to a recorder. Each segment opens with one of no length."""

    accepted: Array
    start: Cursor
    t1: Scalar
    evaluate: Callable[[Scalar], Array]
    solver: Stepper | None = None
    attempt: Attempt | None = None


class Recorder:
    """Keeps something of each step in a record. This one keeps nothing."""

    def add(self, record: Any, step: Step) -> Any:
        return record

    def reads_before(self, record: Any, t: Scalar) -> Array | bool:
        """Whether a step that ends at `t` will be read inside."""
        return False

    def has_room(self, record: Any) -> Array | bool:
        return True


class _Loop(NamedTuple):
    cursor: Cursor
    record: Any
    solver_state: Any
    rejections: Array  # In a row.


@dataclass(frozen=True)
class Integrator:
    """One subject's equations, with a method and its tolerance.

    This drives diffrax solvers itself, as `diffeqsolve` can neither write ragged subjects into one
    array, nor hand over to another solver, nor refrain from raising.
    """

    flow: Flow
    params: Any
    method: Method
    tolerance: Tolerance
    span: Scalar
    max_steps: int
    segmented: bool
    longest_step: Callable[[Cursor], Scalar] | None = None

    def run(
        self, cursor: Cursor, goal: Goal, recorder: Recorder, record: Any = None
    ) -> tuple[Cursor, Any]:
        """Go on until the goal, a failure or a full record, whichever is first."""

        def through_segment(carry: tuple[Array, Cursor, Any]) -> tuple[Array, Cursor, Any]:
            _, cursor, record = carry
            end = goal.t
            if self.segmented:
                boundary = self.flow.boundary(cursor.segment, self.params)
                end = jnp.where(goal.holds(cursor), end, boundary)
            y = cursor.y
            record = recorder.add(record, Step(jnp.array(True), cursor, cursor.t, lambda _: y))
            cursor, record = self._advance(self.method.solver, end, recorder, (cursor, record))
            if self.method.fallback is not None:
                take_over = partial(self._advance, self.method.fallback, end, recorder)
                cursor, record = only_if(cursor.stiffness >= _STIFF, take_over, (cursor, record))
            cursor = cursor.fail((cursor.t < end) & recorder.has_room(record), Status.MAX_STEPS)
            more = (cursor.status == Status.OK) & ~goal.holds(cursor) & recorder.has_room(record)
            if self.segmented:
                cursor = lax.cond(more, self._cross, lambda cursor: cursor, cursor)
            return more, cursor, record

        carry = (jnp.array(True), cursor, record)
        if not self.segmented:
            return through_segment(carry)[1:]
        return lax.while_loop(lambda carry: carry[0], through_segment, carry)[1:]

    def equations(self, segment: Any, gauge: Gauge, is_read: Array | bool = True) -> Equations:
        """The term that a solver sees."""
        flow, params = self.flow, self.params

        def allowed(y0: Array, y1: Array) -> Array:
            size = jnp.maximum(abs(y0), abs(y1))
            peak = jnp.maximum(size, abs(gauge.extreme))
            magnitude = flow.magnitude(size, peak, params)
            return allowed_error(self.tolerance, gauge, size, peak, magnitude)

        return Equations(
            lambda t, y, _: self._field(segment, t, y, params),
            jacobian=lambda t, y: flow.jacobian(segment, t, y, params),
            resolve=lambda t, y, *solve: flow.resolve(segment, t, y, params, *solve),
            decouple=flow.decouple,
            allowed=allowed,
            is_read=is_read,
        )

    @cached_property
    def _field(self) -> Callable[..., Array]:
        """Traced once, however many stages call it."""
        return jax.jit(partial(type(self.flow).field, self.flow))

    def _cross(self, cursor: Cursor) -> Cursor:
        segment, y = self.flow.cross(cursor.segment, cursor.y, self.params)
        cursor = cursor._replace(
            segment=segment,
            opened=cursor.t,
            y=y,
            gauge=cursor.gauge.observe(y),
            stiffness=jnp.int32(0),
        )
        return cursor.fail(~jnp.all(jnp.isfinite(y)), Status.NOT_FINITE)

    def _resolution(self, t: Scalar) -> Scalar:
        """The shortest interval of time that means anything near `t`."""
        eps = jnp.finfo(t.dtype).eps
        return eps * (abs(t) + eps * self.span)

    def _advance(
        self, solver: Stepper, end: Scalar, recorder: Recorder, carry: tuple[Cursor, Any]
    ) -> tuple[Cursor, Any]:
        """Take steps with one solver towards `end`, within one segment."""
        is_fallback = solver is self.method.fallback
        may_hand_over = self.method.fallback is not None and not is_fallback

        def going(loop: _Loop) -> Array:
            cursor = loop.cursor
            able = (cursor.status == Status.OK) & (cursor.steps < self.max_steps)
            if may_hand_over:
                able &= cursor.stiffness < _STIFF
            return able & (cursor.t < end) & recorder.has_room(loop.record)

        def try_step(loop: _Loop) -> _Loop:
            cursor = loop.cursor
            t0, y0 = cursor.t, cursor.y
            resolution = self._resolution(t0)
            h = cursor.h
            if self.longest_step is not None:
                h = jnp.minimum(h, self.longest_step(cursor))
            h = jnp.maximum(h, resolution)
            t1 = jnp.where(t0 + 1.01 * h >= end, end, t0 + h)
            h = t1 - t0
            terms = self.equations(
                cursor.segment, cursor.gauge, recorder.reads_before(loop.record, t1)
            )
            attempt, error = solver.attempt(terms, t0, t1, y0, loop.solver_state)
            y1 = attempt.y1

            # No step can be more accurate than the rounding of its times allows. A root of time
            # looks the same at every scale, so that the first instants of a segment get more slack.
            is_early = t0 - cursor.opened < 1e3 * resolution
            slack = jnp.where(is_early, 100 * resolution / h, jnp.minimum(resolution / h, 0.1))
            allowed = terms.allowed(y0, y1) + abs(y1 - y0) * slack
            finite = jnp.isfinite(y1) & jnp.isfinite(error)
            ratios = jnp.where(finite, abs(error) / allowed, jnp.inf)
            ratio = jnp.max(ratios)
            accepted = ratio <= 1
            state, growth = solver.adapt(terms, attempt, ratio, loop.rejections)

            y = jnp.where(accepted, y1, y0)
            moved = cursor._replace(
                t=jnp.where(accepted, t1, t0),
                y=y,
                # A step cut short by a boundary says nothing against the length that was planned.
                h=jnp.where(accepted & (t1 == end), jnp.maximum(h, cursor.h), h * growth),
                gauge=cursor.gauge.observe(y).suspect(ratios > 1, loop.rejections),
                steps=cursor.steps + 1,
                rejected=cursor.rejected + ~accepted,
                stiff_steps=cursor.stiff_steps + is_fallback,
            )
            stuck = ~accepted & (cursor.h <= resolution)
            if may_hand_over:
                assert isinstance(solver, Explicit)
                weigh = partial(self._weigh_stiffness, solver, attempt, allowed, end, moved)
                due = accepted & (cursor.steps % 4 == 3) & (end - t1 > 20 * h)
                evidence = lax.cond(due, weigh, lambda: cursor.stiffness)
                moved = moved._replace(stiffness=jnp.where(stuck, _STIFF, evidence))
            else:
                never_moved = (moved.steps == moved.rejected) & (ratio == jnp.inf)
                cause = jnp.where(never_moved, Status.NOT_FINITE, Status.STEP_TOO_SMALL)
                moved = moved.fail(stuck, cause)
            step = Step(
                accepted, cursor, t1, partial(solver.evaluate, terms, attempt), solver, attempt
            )
            rejections = jnp.where(accepted, 0, loop.rejections + 1)
            return _Loop(moved, recorder.add(loop.record, step), state, rejections)

        cursor, record = carry
        cursor = cursor._replace(h=solver.first_step(cursor.h, end - cursor.t))
        terms = self.equations(cursor.segment, cursor.gauge)
        state = solver.init(
            terms, cursor.t, cursor.t + self._resolution(cursor.t) + cursor.h, cursor.y, None
        )
        loop = _Loop(cursor, record, state, jnp.int32(0))
        run = partial(lax.while_loop, going, try_step)
        loop = as_one_kernel(run, cursor.y)(loop)
        return loop.cursor, loop.record

    def _weigh_stiffness(
        self, solver: Explicit, attempt: Attempt, allowed: Array, end: Scalar, cursor: Cursor
    ) -> Array:
        """Add to the evidence if stability limits the step, or the steps are about to run out."""
        remaining = (end - attempt.t1) / (attempt.t1 - attempt.t0)
        unstable = (solver.stiffness(attempt, allowed) > 2) & (remaining > _WORTH_CHANGING)
        doomed = (remaining > self.max_steps - cursor.steps) & (cursor.steps > self.max_steps // 5)
        return jnp.maximum(cursor.stiffness + jnp.where(unstable | doomed, 1, -1), 0).astype(
            jnp.int32
        )
