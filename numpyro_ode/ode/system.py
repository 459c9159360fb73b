"""The initial value problem over plain arrays, and the only place where `rhs` is differentiated."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from numpyro_ode.indexing import take
from numpyro_ode.ode.dosing.events import Dosing, Params
from numpyro_ode.ode.methods.term import LinearMap
from numpyro_ode.ode.traced import Traced

# One subject's inputs: `t0`; the sorted times of its events, and which event each is; the breaks;
# then the leaves of `y0`, of `args` and of the closure; and the doses.
T0, EDGES, EVENTS, BREAKS, FIRST_LEAF = range(5)

type Scalar = Float[Array, ""]
type Segment = Int[Array, ""]


class Flow(Protocol):
    """What the integrator follows: a vector field that is smooth between boundaries."""

    def field(self, segment: Any, t: Scalar, y: Array, params: Any) -> Array:
        """The rate of change of `y`, as seen from inside `segment`."""

    def boundary(self, segment: Any, params: Any) -> Scalar:
        """When `segment` ends; infinity for the last."""

    def cross(self, segment: Any, y: Array, params: Any) -> tuple[Any, Array]:
        """The next segment, and the value of `y` at its start."""

    def jacobian(self, segment: Any, t: Scalar, y: Array, params: Any) -> Float[Array, "n n"]:
        """The one n x n block that implicit methods factorise."""

    def resolve(
        self, segment: Any, t: Scalar, y: Array, params: Any, inverse: LinearMap, shift: Scalar
    ) -> LinearMap:
        """Apply (shift - d field / dy)^-1, given `inverse`, which applies (shift - jacobian)^-1."""

    def decouple(self, inverse: LinearMap, shift: Scalar) -> LinearMap:
        """The same for the diagonal blocks of d field / dy alone."""

    def magnitude(self, size: Array, peak: Array, params: Any) -> Array | float:
        """The size below which each entry is negligible beside the others."""


@dataclass(frozen=True)
class System:
    """y' = rhs(t, y, args) for a flat state. Segment k lies between events k - 1 and k."""

    rhs: Traced
    states: int
    state_leaves: int
    arg_leaves: int
    state_jacobian: Traced | None = None
    args_jacobian: Traced | None = None
    switches: Traced | None = None  # The times at which `rhs` changes branch.
    dosing: Dosing | None = None  # Its rates of infusion follow the user's states.

    @property
    def base(self) -> "System":
        """The equations themselves, without any derivatives."""
        return self

    @property
    def arg_indices(self) -> range:
        start = FIRST_LEAF + self.state_leaves
        return range(start, start + self.arg_leaves)

    @property
    def switch_count(self) -> int:
        return self.switches.size if self.switches else 0

    @property
    def infused(self) -> tuple[int, ...]:
        return self.dosing.infused if self.dosing else ()

    @cached_property
    def timing(self) -> frozenset[int]:
        """The inputs that the times of the events depend on."""
        inputs, closed = self.switches.sources() if self.switches else ((), ())
        args = self.arg_indices
        places = [
            BREAKS,
            *(args[i - 2] for i in inputs if i >= 2),
            *(args.stop + i for i in closed),
        ]
        return frozenset(places) | (self.dosing.timing if self.dosing else frozenset())

    def break_times(self, params: Params) -> Float[Array, " breaks"]:
        """The declared breaks, and those found in `rhs`. As events, they follow the doses."""
        if self.switches is None:
            return params[BREAKS]
        t = jnp.zeros((), params[BREAKS].dtype)
        found = self.call(self.switches, t, jnp.zeros(self.states, t.dtype), params)[0]
        return jnp.concatenate([params[BREAKS], found])

    def moment(self, segment: Segment, params: Params) -> Scalar:
        """When `segment` ends, as a differentiable function of the inputs."""
        event, breaks = take(params[EVENTS], segment), self.break_times(params)
        if self.dosing is None:
            return take(breaks, event)
        dose, count = self.dosing.moment(event, params), self.dosing.count(params)
        return jnp.where(event < count, dose, take(breaks, event - count)) if breaks.size else dose

    def initial(self, params: Params) -> Array:
        leaves = params[FIRST_LEAF : FIRST_LEAF + self.state_leaves]
        y0 = jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])
        return jnp.pad(y0, (0, len(self.infused))) if self.infused else y0

    def field(self, segment: Segment, t: Scalar, y: Array, params: Params) -> Array:
        t = _within(segment, t, params)
        if not self.infused:
            return _rhs(self, t, y, params)
        rate = jnp.pad(_rhs(self, t, y[: self.states], params), (0, len(self.infused)))
        for k, compartment in enumerate(self.infused):
            rate += jnp.where(np.arange(len(y)) == compartment, y[self.states + k], 0)
        return rate

    def boundary(self, segment: Segment, params: Params) -> Scalar:
        return edge(segment, params, jnp.inf)

    def cross(self, segment: Segment, y: Array, params: Params) -> tuple[Segment, Array]:
        if self.dosing is None:
            return segment + 1, y
        event = take(params[EVENTS], segment)
        dosed = self.dosing.apply(event, y, self.initial(params), params)
        return segment + 1, jnp.where(event < self.dosing.count(params), dosed, y)

    def jacobian(self, segment: Segment, t: Scalar, y: Array, params: Params) -> Array:
        if self.state_jacobian is None or self.infused:
            return jax.jacfwd(self.field, argnums=2)(segment, t, y, params)
        y = _off_zero(t, y, self.field(segment, t, y, params))
        return self.call(self.state_jacobian, _within(segment, t, params), y, params)[0]

    def resolve(
        self,
        segment: Segment,
        t: Scalar,
        y: Array,
        params: Params,
        inverse: LinearMap,
        shift: Scalar,
    ) -> LinearMap:
        return inverse

    def decouple(self, inverse: LinearMap, shift: Scalar) -> LinearMap:
        return inverse

    def magnitude(self, size: Array, peak: Array, params: Params) -> float:
        # States have their own units, so that none is small because another is large.
        return 0.0

    def call(self, fn: Traced, t: Scalar, y: Array, params: Params) -> list[Array]:
        """Evaluate `rhs` or one of its analytic Jacobians."""
        args = self.arg_indices
        return fn(params[args.stop :], t, y, *params[args.start : args.stop])


def first_segment(params: Params) -> Segment:
    """The segment that a solve starts in. An event at `t0` itself is still to come."""
    return jnp.sum(params[EDGES] < params[T0], dtype=jnp.int32)


def substitute(params: Params, indices: Sequence[int], values: Sequence[Array]) -> Params:
    """`params`, with `values` in the places `indices`."""
    new = dict(zip(indices, values, strict=True))
    return tuple(new.get(index, old) for index, old in enumerate(params))


def edge(index: Segment, params: Params, beyond: float) -> Scalar:
    """The time of an event, or `beyond` if there is none of that number."""
    edges = params[EDGES]
    if edges.size == 0:
        return jnp.asarray(beyond, edges.dtype)
    return jnp.where((index >= 0) & (index < edges.size), take(edges, index), beyond)


def _within(segment: Segment, t: Scalar, params: Params) -> Scalar:
    """Move `t` just inside its segment, so that `t < b` and `t <= b` pick the same branch."""
    params = jax.lax.stop_gradient(params[:FIRST_LEAF])
    info = jnp.finfo(t.dtype)

    def inward(time: Scalar, direction: int) -> Scalar:
        return time * (1 + 2 * direction * info.eps * jnp.sign(time)) + 4 * direction * info.tiny

    start = jnp.maximum(params[T0], edge(segment - 1, params, -jnp.inf))
    end = inward(edge(segment, params, jnp.inf), -1)
    return _clip(t, inward(start, 1), jnp.maximum(end, params[T0]))


@jax.custom_jvp
def _clip(t: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return jnp.minimum(jnp.maximum(t, low), high)


# The move is a few rounding errors long: time still passes at the edge of a segment.
_clip.defjvps(lambda dt, *_: dt, None, None)


def _off_zero(t: Scalar, y: Array, rate: Array) -> Array:
    """Where derivatives are taken. A state at zero is moved on by a rounding error's worth of time.

    Powers and roots have infinite slope at zero, which would make NaN of a zero tangent.
    """
    eps, least = jnp.finfo(y.dtype).eps, 1e-100 if y.dtype == np.float64 else 1e-18
    move = jnp.where(rate == 0, least, eps * (abs(t) + eps) * rate)
    return y + jax.lax.stop_gradient(jnp.where(y == 0, move, 0))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rhs(system: System, t: Scalar, y: Array, params: Params) -> Array:
    return system.call(system.rhs, t, y, params)[0]


@partial(_rhs.defjvp, symbolic_zeros=True)
def _rhs_jvp(system: System, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Jy dy + Jtheta dtheta: analytic Jacobians where there are any, and autodiff for the rest."""
    t, y, params = primals
    dt, dy, dparams = tangents
    value = _rhs(system, t, y, params)
    point = (t, _off_zero(t, y, value), *params)
    moving = {i: d for i, d in enumerate((dt, dy, *dparams)) if not isinstance(d, SymbolicZero)}

    def call(fn: Traced, values: Params) -> list[Array]:
        return system.call(fn, values[0], values[1], values[2:])

    blocks = {}
    if system.state_jacobian is not None:
        blocks[1] = call(system.state_jacobian, point)[0]
    if system.args_jacobian is not None:
        places = [2 + index for index in system.arg_indices]
        blocks |= zip(places, call(system.args_jacobian, point), strict=True)
    terms = [jnp.sum(blocks[i] * moving.pop(i).ravel(), axis=1) for i in blocks if i in moving]

    def rest(*values: Array) -> Array:
        return call(system.rhs, substitute(point, list(moving), values))[0]

    if moving:
        terms.append(jax.jvp(rest, [point[i] for i in moving], list(moving.values()))[1])
    return value, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)
