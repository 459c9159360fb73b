"""The continuous adjoint, integrated under its own step control in the reversed time s = -t.

    d adjoint / ds = Jy^T adjoint,    d gradient / ds = Jtheta^T adjoint

The adjoint jumps by the cotangent at each row. The state comes from the tape.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from numpyro_ode.indexing import take
from numpyro_ode.ode.arrays import count_leading
from numpyro_ode.ode.control import Gauge, Tolerance, keep_sign, negligible, resolved_depth
from numpyro_ode.ode.methods.term import LinearMap
from numpyro_ode.ode.reverse.pullback import Pullback
from numpyro_ode.ode.reverse.tape import Tape, evaluate_fit, fit
from numpyro_ode.ode.stepping import Cursor, Goal, Recorder, Step
from numpyro_ode.ode.system import EDGES, Params, Scalar, Segment, edge
from numpyro_ode.status import Status

# A backward step spans at most so many forward ones, so that it cannot miss a brief episode.
_REACH = 6
# The allowance for starting afresh after each row.
_STEPS_A_ROW = 300


class _Place(NamedTuple):
    """A segment of the backward pass. Rows from `stop` on have been taken in."""

    stop: Array
    segment: Segment


@dataclass(frozen=True)
class _Flow:
    """The adjoint and the gradient, as one vector."""

    pullback: Pullback
    tape: Tape
    gauge: Gauge  # Of the forward solution.

    @property
    def peak(self) -> Array:
        return abs(self.gauge.extreme)

    def field(self, place: _Place, s: Scalar, z: Array, params: Params) -> Array:
        return _join(*self._transposed(place, s)(self._split(z)[0]))

    def boundary(self, place: _Place, params: Params) -> Scalar:
        row_time = take(self.pullback.rows.times, place.stop - 1)
        return -jnp.where(self._row_is_next(place), row_time, edge(place.segment - 1, params, 0))

    def cross(self, place: _Place, z: Array, params: Params) -> tuple[_Place, Array]:
        adjoint, gradient = self._split(z)

        def row() -> tuple[_Place, Array]:
            jump = take(self.pullback.cotangent, place.stop - 1)
            return place._replace(stop=place.stop - 1), _join(adjoint + jump, gradient)

        def event() -> tuple[_Place, Array]:
            segment = place.segment - 1
            y = self._state(segment, edge(segment, params, 0))
            before, gain = self.pullback.through_event(segment, y, adjoint)
            return place._replace(segment=segment), _join(before, gradient + gain)

        return lax.cond(self._row_is_next(place), row, event) if params[EDGES].size else row()

    def jacobian(self, place: _Place, s: Scalar, z: Array, params: Params) -> Array:
        y = self._state(place.segment, -s)
        return self.pullback.system.jacobian(place.segment, -s, y, params).T

    def resolve(
        self, place: _Place, s: Scalar, z: Array, params: Params, inverse: LinearMap, shift: Scalar
    ) -> LinearMap:
        y, transposed = self._state(place.segment, -s), self._transposed(place, s)
        forward = _transpose(inverse, y.reshape(len(y), -1)[:, 0])
        inner = _transpose(
            self.pullback.system.resolve(place.segment, -s, y, params, forward, shift), y
        )

        def solve(right: Array) -> Array:
            adjoint, gradient = self._split(right)
            adjoint = inner(adjoint)
            return _join(adjoint, (gradient + transposed(adjoint)[1]) / shift)

        return solve

    def decouple(self, inverse: LinearMap, shift: Scalar) -> LinearMap:
        def solve(right: Array) -> Array:
            adjoint, gradient = self._split(right)
            return _join(self.pullback.system.decouple(inverse, shift)(adjoint), gradient / shift)

        return solve

    def magnitude(self, size: Array, peak: Array, params: Params) -> Array:
        # Times its state or its input, every entry has the units of the objective.
        scale = _join(self.peak, abs(self.pullback.inputs))
        unit, count = jnp.where(scale > 0, 1 / scale, 0), self.peak.size
        return _join(negligible(size[:count], unit[:count]), negligible(size, unit)[count:])

    def longest_step(self, cursor: Cursor) -> Scalar:
        index = self.tape.locate(cursor.segment.segment, -cursor.t) - _REACH
        return jnp.where(index > 0, -cursor.t - take(self.tape.entries.t0, index), jnp.inf)

    def _row_is_next(self, place: _Place) -> Array:
        segment = take(self.pullback.rows.segment, place.stop - 1)
        return (place.stop > self.pullback.first) & (segment == place.segment)

    def _state(self, segment: Segment, t: Scalar) -> Array:
        entry = self.tape.read(self.tape.locate(segment, t))
        y = evaluate_fit(entry.kept, entry.t0, entry.t1, t)
        return keep_sign(y, self.gauge, self.pullback.integrator.tolerance)

    def _transposed(self, place: _Place, s: Scalar) -> Any:
        def field(y: Array, inputs: Array) -> Array:
            return self.pullback.system.field(place.segment, -s, y, self.pullback.params_at(inputs))

        return jax.vjp(field, self._state(place.segment, -s), self.pullback.inputs)[1]

    def _split(self, z: Array) -> tuple[Array, Array]:
        return z[: self.peak.size].reshape(self.peak.shape), z[self.peak.size :]


@dataclass(frozen=True)
class Adjoint:
    pullback: Pullback

    def keep(self, step: Step) -> Array:
        return fit(
            self.pullback.integrator.method, step.start.y, step.evaluate, step.start.t, step.t1
        )

    def start(self, goal: Goal) -> Cursor:
        pullback = self.pullback
        zeros = jnp.zeros_like(_join(pullback.cotangent[0], pullback.inputs))
        place = _Place(pullback.stop, goal.segment)
        return Cursor.start(-goal.t, zeros, place, pullback.integrator.span)

    def rewind(self, state: Cursor, tape: Tape, checkpoint: Cursor, gauge: Gauge) -> Cursor:
        forward, rows, peak = self.pullback.integrator, self.pullback.rows, abs(gauge.extreme)

        def is_earlier(row: Array) -> Array:
            earlier = (take(rows.segment, row) < checkpoint.segment) | (
                take(rows.times, row) < checkpoint.t
            )
            return (row < self.pullback.first) | ((row < self.pullback.stop) & earlier)

        flow = _Flow(self.pullback, tape, gauge)
        integrator = replace(
            forward,
            flow=flow,
            tolerance=Tolerance(
                forward.tolerance.rtol, None, resolved_depth(forward.tolerance, peak)
            ),
            max_steps=min(forward.max_steps + _STEPS_A_ROW * len(rows.times), 2**31 - 1),
            segmented=True,
            longest_step=flow.longest_step,
        )
        place = _Place(count_leading(is_earlier, len(rows.times)), checkpoint.segment)
        return integrator.run(state, Goal(-checkpoint.t, place), Recorder())[0]

    def finish(self, state: Cursor) -> Array:
        shape = self.pullback.cotangent.shape[1:]
        adjoint, gradient = jnp.split(state.y, [math.prod(shape)])
        gradient += self.pullback.through_start(adjoint.reshape(shape))
        return jnp.where(state.status == Status.OK, gradient, jnp.nan)


def _join(adjoint: Array, gradient: Array) -> Array:
    return jnp.concatenate([adjoint.ravel(), gradient])


def _transpose(linear: LinearMap, like: Array) -> LinearMap:
    pull = jax.vjp(linear, like)[1]
    return lambda vector: pull(vector)[0]
