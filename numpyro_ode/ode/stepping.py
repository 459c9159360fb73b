"""The adaptive step loop, and the loop over the segments between boundaries."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from numpyro_ode.ode.control import Gauge, Tolerance, allowed_error
from numpyro_ode.ode.methods import Method
from numpyro_ode.ode.methods.term import Equations
from numpyro_ode.ode.system import Flow, Scalar
from numpyro_ode.status import Status


class Cursor(NamedTuple):
    """How far a solve has come. A solve can be resumed from one."""

    t: Scalar
    y: Array
    h: Scalar
    segment: Any
    gauge: Gauge
    status: Array
    steps: Array  # Tried, whether accepted or not.
    rejected: Array
    stiff_steps: Array  # Tried by the method that takes over when a segment is stiff.

    @classmethod
    def start(cls, t: Scalar, y: Array, segment: Any, span: Scalar) -> "Cursor":
        zero = jnp.zeros((), jnp.int32)
        status = jnp.where(jnp.all(jnp.isfinite(y)), zero, Status.NOT_FINITE)
        return cls(t, y, 3e-3 * span, segment, Gauge.start(y), status, zero, zero, zero)

    def fail(self, where: Array, cause: Array | Status) -> "Cursor":
        failed = where & (self.status == Status.OK)
        return self._replace(status=jnp.where(failed, cause, self.status).astype(jnp.int32))


class Step(NamedTuple):
    """One attempt at a step, as shown to a recorder."""

    accepted: Array
    start: Cursor
    t1: Scalar
    evaluate: Callable[[Scalar], Array]


type Recorder = Callable[[Any, Step], Any]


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
    segmented: bool

    def run(
        self, cursor: Cursor, until: Scalar, limit: Array | int, recorder: Recorder, record: Any
    ) -> tuple[Cursor, Any]:
        """Go on to the time `until`, a failure, or a total of `limit` steps, whichever is first.

        A boundary is crossed on leaving it, so `until` itself sees the value from before.
        """

        def through_segment(carry: tuple[Cursor, Any]) -> tuple[Cursor, Any]:
            cursor, record = carry
            end = until
            if self.segmented:
                reached = cursor.t >= self.flow.boundary(cursor.segment, self.params)
                cursor = lax.cond(reached, self._cross, lambda cursor: cursor, cursor)
                end = jnp.minimum(until, self.flow.boundary(cursor.segment, self.params))
            for solver in self.method.solvers:
                cursor, record = self._advance(solver, cursor, end, limit, recorder, record)
            return cursor, record

        if not self.segmented:
            return through_segment((cursor, record))
        return lax.while_loop(
            lambda carry: _going(carry[0], until, limit), through_segment, (cursor, record)
        )

    def equations(self, cursor: Cursor) -> Equations:
        """The term that a solver sees for a step from `cursor`."""
        flow, segment, params = self.flow, cursor.segment, self.params

        def allowed(y0: Array, y1: Array) -> Array:
            size = jnp.maximum(abs(y0), abs(y1))
            peak = jnp.maximum(size, abs(cursor.gauge.extreme))
            magnitude = flow.magnitude(size, peak, params)
            return allowed_error(self.tolerance, cursor.gauge, size, peak, magnitude)

        return Equations(
            lambda t, y, _: flow.field(segment, t, y, params),
            jacobian=lambda t, y: flow.jacobian(segment, t, y, params),
            resolve=lambda t, y, *solve: flow.resolve(segment, t, y, params, *solve),
            allowed=allowed,
        )

    def _cross(self, cursor: Cursor) -> Cursor:
        segment, y = self.flow.cross(cursor.segment, cursor.y, self.params)
        cursor = cursor._replace(segment=segment, y=y, gauge=cursor.gauge.observe(y))
        return cursor.fail(~jnp.all(jnp.isfinite(y)), Status.NOT_FINITE)

    def _resolution(self, t: Scalar) -> Scalar:
        """The shortest interval of time that means anything near `t`."""
        eps = jnp.finfo(t.dtype).eps
        return eps * (abs(t) + eps * self.span)

    def _advance(
        self,
        solver: diffrax.AbstractSolver,
        cursor: Cursor,
        end: Scalar,
        limit: Array | int,
        recorder: Recorder,
        record: Any,
    ) -> tuple[Cursor, Any]:
        def attempt(loop: _Loop) -> _Loop:
            cursor = loop.cursor
            t0, y0, terms = cursor.t, cursor.y, self.equations(cursor)
            resolution = self._resolution(t0)
            h = jnp.maximum(cursor.h, resolution)
            t1 = jnp.where(t0 + 1.01 * h >= end, end, t0 + h)
            h = t1 - t0
            y1, error, dense, state, result = solver.step(
                terms, t0, t1, y0, None, loop.solver_state, False
            )

            # No step can be more accurate than the rounding of its times allows.
            allowed = terms.allowed(y0, y1) + abs(y1 - y0) * jnp.minimum(resolution / h, 0.1)
            ratios = jnp.where(
                jnp.isfinite(y1) & jnp.isfinite(error), abs(error) / allowed, jnp.inf
            )
            ratio = jnp.where(result == diffrax.RESULTS.successful, jnp.max(ratios), jnp.inf)
            accepted = ratio <= 1
            keep = partial(jax.tree.map, partial(jnp.where, accepted))

            def evaluate(t: Scalar) -> Array:
                if self.method.interpolates:
                    return solver.interpolation_cls(t0=t0, t1=t1, **dense).evaluate(t)
                return solver.step(terms, t0, t, y0, None, loop.solver_state, False)[0]

            growth = jnp.clip(0.9 * ratio ** (-1 / solver.error_order(terms)), 0.1, 10)
            growth = jnp.where(loop.rejections > 0, jnp.minimum(growth, 1), growth)
            y = keep(y1, y0)
            moved = cursor._replace(
                t=keep(t1, t0),
                y=y,
                # A step cut short by a boundary says nothing against the length that was planned.
                h=jnp.where(accepted & (t1 == end), jnp.maximum(h, cursor.h), h * growth),
                gauge=cursor.gauge.observe(y).suspect(ratios > 1, loop.rejections),
                steps=cursor.steps + 1,
                rejected=cursor.rejected + ~accepted,
            )
            never_moved = (moved.steps == moved.rejected) & (ratio == jnp.inf)
            cause = jnp.where(never_moved, Status.NOT_FINITE, Status.STEP_TOO_SMALL)
            return _Loop(
                moved.fail(~accepted & (cursor.h <= resolution), cause),
                recorder(loop.record, Step(accepted, cursor, t1, evaluate)),
                keep(state, loop.solver_state),
                jnp.where(accepted, 0, loop.rejections + 1),
            )

        state = solver.init(self.equations(cursor), cursor.t, cursor.t + cursor.h, cursor.y, None)
        loop = _Loop(cursor, record, state, jnp.zeros((), jnp.int32))
        loop = lax.while_loop(lambda loop: _going(loop.cursor, end, limit), attempt, loop)
        return loop.cursor, loop.record


def _going(cursor: Cursor, until: Scalar, limit: Array | int) -> Array:
    return (cursor.status == Status.OK) & (cursor.t < until) & (cursor.steps < limit)
