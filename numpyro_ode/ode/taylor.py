"""Second and higher derivatives in one set of inputs, with each distinct derivative held once.

A tangent of a tangent holds both d2y / da db and d2y / db da. At third order in six inputs that is
343 columns, of which 84 differ.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from numpyro_ode.indexing import gather
from numpyro_ode.ode.methods.term import LinearMap
from numpyro_ode.ode.system import Params, Scalar, Segment, System
from numpyro_ode.ode.tangent import Direction, Tangent, column_floor, unit_directions


@dataclass(frozen=True)
class Taylor:
    """A column for each sorted tuple of up to `order` of the `count` entries of the active inputs.

    Each follows the equation of a nest of tangents, one along each entry of its tuple.
    """

    base: System
    active: tuple[int, ...]
    count: int
    order: int

    @cached_property
    def _tuples(self) -> list[list[tuple[int, ...]]]:
        entries = range(self.count)
        return [
            list(itertools.combinations_with_replacement(entries, k)) for k in range(self.order + 1)
        ]

    @cached_property
    def _column(self) -> dict[tuple[int, ...], int]:
        return {entries: i for i, entries in enumerate(itertools.chain(*self._tuples))}

    def split(self, ys: Array) -> tuple[Array, Array]:
        """The columns of one order less, and their derivatives in each entry along a new axis."""
        lower = list(itertools.chain(*self._tuples[:-1]))
        index = [
            [self._column[tuple(sorted((*own, j)))] for j in range(self.count)] for own in lower
        ]
        return ys[..., : len(lower)], ys[..., np.array(index, np.int32)]

    def initial(self, params: Params) -> Array:
        return self._each(lambda nest, params: nest.initial(params), params)

    def field(self, segment: Segment, t: Scalar, y: Array, params: Params) -> Array:
        """As `_each`, but over lists and with one shared state, which XLA compiles far better."""
        first = Tangent(self.base, self.active)

        def derivative(directions: list[Direction], parts: list[Array], params: Params) -> Array:
            if not directions:
                return self.base.field(segment, t, parts[0], params)
            half, lower = len(parts) // 2, partial(derivative, directions[1:])
            return first.push(lower, parts[:half], params, parts[half:], directions[0])

        def column(directions: list[Direction], parts: list[Array]) -> Array:
            return derivative(directions, [y[:, 0], *parts], params)

        blocks = [derivative([], [y[:, 0]], params)[:, None]]
        for tuples in self._tuples[1:]:
            parts = [gather(y, part) for part in self._parts(tuples).reshape(-1, len(tuples))[1:]]
            blocks.append(jax.vmap(column, -1, -1)(self._directions(tuples, params), parts))
        return jnp.concatenate(blocks, axis=1)

    def boundary(self, segment: Segment, params: Params) -> Scalar:
        return self.base.boundary(segment, params)

    def cross(self, segment: Segment, y: Array, params: Params) -> tuple[Segment, Array]:
        after = self._each(lambda nest, params, y: nest.cross(segment, y, params)[1], params, y)
        return segment + 1, after

    def jacobian(self, segment: Segment, t: Scalar, y: Array, params: Params) -> Array:
        return self.base.jacobian(segment, t, y[:, 0], params)

    def resolve(
        self,
        segment: Segment,
        t: Scalar,
        y: Array,
        params: Params,
        inverse: LinearMap,
        shift: Scalar,
    ) -> LinearMap:
        def solve(nest: Any, params: Params, y: Array, right: Array) -> Array:
            return nest.resolve(segment, t, y, params, inverse, shift)(right)

        return lambda right: self._each(solve, params, y, right)

    def decouple(self, inverse: LinearMap, shift: Scalar) -> LinearMap:
        return jax.vmap(inverse, -1, -1)

    def magnitude(self, size: Array, peak: Array, params: Params) -> Array:
        first = Tangent(self.base, self.active)
        floors = [first.magnitude(size[:, : 1 + self.count], peak[:, : 1 + self.count], params)]
        scale = jnp.maximum(size[:, : 1 + self.count], floors[0])
        for tuples in self._tuples[2:]:
            own = slice(self._column[tuples[0]], self._column[tuples[-1]] + 1)
            parents = np.array([self._column[entries[:-1]] for entries in tuples])
            last = np.array([1 + entries[-1] for entries in tuples])
            floors.append(
                column_floor(size[:, own], gather(scale, parents), gather(size, last), peak[:, :1])
            )
            scale = jnp.concatenate([scale, jnp.maximum(size[:, own], floors[-1])], axis=1)
        return jnp.concatenate(floors, axis=1)

    def _each(self, fn: Callable[..., Array], params: Params, *arrays: Array) -> Array:
        """`fn(nest, params, *arrays)` for each column's nest, keeping its last entry."""
        nest: System | Tangent = self.base
        blocks = [fn(nest, params, *(array[:, 0] for array in arrays))[:, None]]
        for order, tuples in enumerate(self._tuples[1:], 1):
            start = len(params) + (order - 1) * len(self.active)
            nest = Tangent(nest, self.active, tuple(range(start, start + len(self.active))))
            directions = list(itertools.chain(*self._directions(tuples, params)))

            def column(directions: list[Array], *arrays: Array, nest: Tangent = nest) -> Array:
                value = fn(nest, (*params, *directions), *arrays)
                return value[:, *[1] * (value.ndim - 1)]

            parts = self._parts(tuples)
            blocks.append(
                jax.vmap(column, -1, -1)(directions, *(gather(array, parts) for array in arrays))
            )
        return jnp.concatenate(blocks, axis=1)

    def _directions(self, tuples: list[tuple[int, ...]], params: Params) -> list[Direction]:
        """For each member, its direction in each tuple along a trailing axis."""
        units = unit_directions([params[i] for i in self.active])
        return [
            tuple(jnp.asarray(unit[..., entry]) for unit in units) for entry in np.array(tuples).T
        ]

    def _parts(self, tuples: list[tuple[int, ...]]) -> Int[np.ndarray, "... tuples"]:
        """The column of each entry of each tuple's nest: an axis of two for each member."""
        order = len(tuples[0])
        masks = itertools.product((False, True), repeat=order)
        table = [
            [self._column[tuple(itertools.compress(own, mask))] for own in tuples] for mask in masks
        ]
        return np.array(table, np.int32).reshape(*[2] * order, len(tuples))
