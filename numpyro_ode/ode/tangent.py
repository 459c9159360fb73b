"""The sensitivity equations: a system together with its derivatives in some directions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from numpyro_ode.ode.arrays import lead
from numpyro_ode.ode.control import negligible, states
from numpyro_ode.ode.methods.term import LinearMap
from numpyro_ode.ode.system import (
    T0,
    Flow,
    Params,
    Scalar,
    Segment,
    System,
    first_segment,
    substitute,
)

type Direction = tuple[Array, ...]

# A derivative is not resolved below this fraction of its state.
_LEAST = 1e-18


class Differentiable(Flow, Protocol):
    """A system, with or without some of its derivatives."""

    @property
    def base(self) -> System:
        """The equations themselves."""

    def initial(self, params: Params) -> Array:
        """The value at `t0`."""


@dataclass(frozen=True)
class Tangent:
    """`inner` with one more trailing axis: its own value first, then a column for each direction.

    There is a column for every entry of the `active` inputs or, if `direction` is given, a single
    one, along the inputs in those places. A tangent of a tangent holds second derivatives.
    """

    inner: "Differentiable"
    active: tuple[int, ...]
    direction: tuple[int, ...] | None = None

    @property
    def base(self) -> System:
        return self.inner.base

    def initial(self, params: Params) -> Array:
        y0 = self.inner.initial(params)
        return _join(y0, self._columns(self.initial_column, params)(None))

    def field(self, segment: Segment, t: Scalar, y: Array, params: Params) -> Array:
        """S' = Jy S + Jtheta, beside y' = rhs."""
        field = partial(self.inner.field, segment, t)
        rates = self._columns(partial(self.push, field, y[..., 0]), params)(y[..., 1:])
        return _join(field(y[..., 0], params), rates)

    def boundary(self, segment: Segment, params: Params) -> Scalar:
        return self.inner.boundary(segment, params)

    def cross(self, segment: Segment, y: Array, params: Params) -> tuple[Segment, Array]:
        following, after = self.inner.cross(segment, y[..., 0], params)
        columns = self._columns(partial(self.cross_column, segment, y[..., 0]), params)
        return following, _join(after, columns(y[..., 1:]))

    def jacobian(self, segment: Segment, t: Scalar, y: Array, params: Params) -> Array:
        return self.inner.jacobian(segment, t, y[..., 0], params)

    def resolve(
        self,
        segment: Segment,
        t: Scalar,
        y: Array,
        params: Params,
        inverse: LinearMap,
        shift: Scalar,
    ) -> LinearMap:
        """Substitute through the block triangle: exact, with only the state's own matrix."""
        inner = self.inner.resolve(segment, t, y[..., 0], params, inverse, shift)

        def solve(right: Array) -> Array:
            first = inner(right[..., 0])

            def slope(state: Array, params: Params) -> Array:
                field = partial(self.inner.field, segment, t, params=params)
                return jax.jvp(field, (state,), (first,))[1]

            coupling = self._columns(partial(self.push, slope, y[..., 0]), params)(y[..., 1:])
            return _join(first, jax.vmap(inner, -1, -1)(right[..., 1:] + coupling))

        return solve

    def decouple(self, inverse: LinearMap, shift: Scalar) -> LinearMap:
        return jax.vmap(self.inner.decouple(inverse, shift), -1, -1)

    def magnitude(self, size: Array, peak: Array, params: Params) -> Array:
        inner = self.inner.magnitude(size[..., 0], peak[..., 0], params) + jnp.zeros_like(
            size[..., 0]
        )
        unit, columns = lead(states(peak), size.ndim), size[..., 1:]
        if isinstance(self.inner, System):
            # A column that rises from nothing would otherwise be followed through every decade.
            least = _LEAST * unit * self._pace(params)
            return _join(inner, jnp.maximum(negligible(columns, unit), least))
        first = size.reshape(len(size), -1, size.shape[-1])[:, 0, 1:]
        first = jnp.expand_dims(first, range(1, size.ndim - 1))
        parent = jnp.maximum(size[..., 0], inner)[..., None]
        return _join(inner, column_floor(columns, parent, first, unit))

    def split(self, ys: Array) -> tuple[Array, Array]:
        """The inner system's entries, and their derivatives in each direction."""
        return ys[..., 0], ys[..., 1:]

    def _pace(self, params: Params) -> Array:
        """How fast each column's direction moves the inputs, beside their size or else one."""
        sizes = [jnp.maximum(abs(params[i]), 1).ravel() for i in self.active]
        if self.direction is None:
            return 1 / jnp.concatenate(sizes)
        moves = [abs(params[i]).ravel() for i in self.direction]
        return jnp.max(jnp.concatenate(moves) / jnp.concatenate(sizes), keepdims=True)

    def initial_column(self, params: Params, _: None, direction: Direction) -> Array:
        """S(t0) = dy0/dtheta, less the drift that a later start misses."""
        column = self.push(lambda _, params: self.inner.initial(params), None, params, _, direction)
        if T0 not in self.active:
            return column
        y0 = self.inner.initial(params)
        rate = self.inner.field(first_segment(params), params[T0], y0, params)
        return column - rate * direction[self.active.index(T0)]

    def cross_column(
        self, segment: Segment, y: Array, params: Params, column: Array, direction: Direction
    ) -> Array:
        """A column just after an event. A later event trades the new rate for the old."""

        def cross(y: Array, params: Params) -> Array:
            return self.inner.cross(segment, y, params)[1]

        def moment(_: None, params: Params) -> Scalar:
            return self.base.moment(segment, params)

        if self.base.timing.isdisjoint(self.active):
            return self.push(cross, y, params, column, direction)
        t, delay = moment(None, params), self.push(moment, None, params, None, direction)
        before = self.inner.field(segment, t, y, params)
        after = self.inner.field(segment + 1, t, cross(y, params), params)
        return self.push(cross, y, params, column + before * delay, direction) - after * delay

    def push(
        self,
        fn: Callable[..., Array],
        y: PyTree[Array],
        params: Params,
        column: PyTree[Array],
        direction: Direction,
    ) -> Array:
        """The derivative of `fn(y, params)` along one column and its direction."""

        def moved(y: Array, values: Direction) -> Array:
            return fn(y, substitute(params, self.active, values))

        return jax.jvp(moved, (y, tuple(params[i] for i in self.active)), (column, direction))[1]

    def _columns(self, fn: Callable[..., Array], params: Params) -> Callable[..., Array]:
        """Map `fn(params, column, direction)` over the columns."""
        if self.direction is not None:
            directions = tuple(params[i][..., None] for i in self.direction)
        else:
            directions = unit_directions([params[i] for i in self.active])
        return lambda columns: jax.vmap(partial(fn, params), -1, -1)(columns, directions)


def column_floor(size: Array, parent: Array, first: Array, unit: Array) -> Array:
    """The size below which a second or higher derivative is negligible.

    It is the derivative of `parent` in a direction in which the states, of size `unit`, have the
    derivatives `first`. To change at the same relative pace as they do would be ordinary.
    """
    pace = jnp.max(jnp.where(unit > 0, first / unit, 0), axis=0)
    return jnp.maximum(negligible(size, unit), jnp.fmin(parent * pace, jnp.max(size)))


def unit_directions(leaves: list[Array]) -> tuple:
    """One direction for each entry of `leaves`, along a trailing axis of each."""
    sizes = [leaf.size for leaf in leaves]
    rows = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
    return tuple(
        block.reshape(*leaf.shape, sum(sizes)).astype(leaf.dtype)
        for block, leaf in zip(rows, leaves, strict=True)
    )


def _join(value: Array, columns: Array) -> Array:
    return jnp.concatenate([value[..., None], columns], axis=-1)
