"""How the user's pytrees lie in plain arrays, and the user's functions over those arrays."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from numpyro_ode.indexing import unpack
from numpyro_ode.ode.inputs import as_array, cast
from numpyro_ode.ode.mistakes import explaining
from numpyro_ode.ode.switches import switch_times
from numpyro_ode.ode.traced import Traced, trace


@dataclass(frozen=True)
class Layout:
    """How a pytree state lies in a flat vector."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def template(self) -> PyTree[int]:
        """The state's structure, with each leaf's number."""
        return jax.tree.unflatten(self.tree, range(len(self.shapes)))

    def index(self, compartment: int | str) -> int:
        """Where a compartment is in the flat state."""
        starts = np.cumsum([0, *map(math.prod, self.shapes)])
        keys = {
            path[-1].key if isinstance(path[-1], jax.tree_util.DictKey) else path[-1].name: leaf
            for path, leaf in jax.tree.leaves_with_path(self.template)
            if path and isinstance(path[-1], jax.tree_util.DictKey | jax.tree_util.GetAttrKey)
        }
        # The flat order of a dict is alphabetical, and so an index into it would be a guess.
        if keys and compartment not in keys:
            raise ValueError(
                f"The compartment {compartment!r} is not a key of the state: {list(keys)}. Name "
                "one in `Doses`, or name a table's with `read_events(..., compartments=[...])`."
            )
        if keys and math.prod(self.shapes[keys[compartment]]) != 1:
            raise ValueError(f"The compartment {compartment!r} must be one number, to take a dose.")
        if keys:
            return int(starts[keys[compartment]])
        if isinstance(compartment, str) or not 0 <= compartment < self.size:
            raise ValueError(
                f"The state has {self.size} entries and no names, so a compartment is an index "
                f"from 0 to {self.size - 1}, not {compartment!r}. Names need a dict for `y0`."
            )
        return int(compartment)

    def unravel(self, flat: Array) -> PyTree[Array]:
        """Unpack the last axis."""
        return jax.tree.unflatten(self.tree, unpack(flat, self.shapes))

    def ravel(self, rates: PyTree[Array]) -> Array:
        """Pack what `rhs` returned."""
        if self.tree.num_nodes == 1 and isinstance(rates, list | tuple):
            rates = jnp.asarray(rates)
        leaves, tree = jax.tree.flatten(rates)
        shapes = tuple(map(jnp.shape, leaves))
        if (tree, shapes) != (self.tree, self.shapes):
            is_sequence = isinstance(self.template, list | tuple) and jax.tree_util.treedef_is_leaf(
                tree
            )
            raise ValueError(
                "`rhs` must return the same structure and shape as the state, "
                f"{jax.tree.unflatten(self.tree, self.shapes)}, but it returned "
                f"{jax.tree.unflatten(tree, shapes)}."
                + is_sequence
                * " For a vector state, give `y0` as `jnp.array([...])`."
            )
        if any(map(jnp.iscomplexobj, leaves)):
            raise TypeError("`rhs` returned complex numbers; split them into two real states.")
        return jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])


@dataclass(frozen=True)
class Arguments:
    """`args`, split into the arrays that the integrator carries and all the rest."""

    arrays: PyTree
    static: PyTree

    @classmethod
    def split(cls, args: PyTree, dtype: np.dtype) -> "Arguments":
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, float) or hasattr(leaf, "__array__"):
                leaf = as_array(leaf)
                return cast("args", leaf, dtype) if leaf.dtype.kind == "f" else leaf
            return leaf

        return cls(*eqx.partition(jax.tree.map(convert, args), eqx.is_array))

    def rebuild(self, leaves: tuple[Array, ...]) -> PyTree:
        return eqx.combine(jax.tree.unflatten(jax.tree.structure(self.arrays), leaves), self.static)


@dataclass(frozen=True)
class Signature:
    """Traces functions of `(t, y, args)` as functions of one subject's plain arrays."""

    layout: Layout
    arguments: Arguments
    arg_types: tuple[jax.ShapeDtypeStruct, ...]
    dtype: np.dtype
    population: bool
    closed: list[Any]

    @classmethod
    def of(
        cls, layout: Layout, arguments: Arguments, dtype: np.dtype, population: bool
    ) -> "Signature":
        types = tuple(
            jax.ShapeDtypeStruct(leaf.shape[population:], jax.dtypes.canonicalize_dtype(leaf.dtype))
            for leaf in jax.tree.leaves(arguments.arrays)
        )
        return cls(layout, arguments, types, dtype, population, [])

    def trace(self, fn: Callable[..., Any], pack: Callable[[Any], list[Array]]) -> Traced:
        def flat(t: Array, y: Array, *leaves: Array) -> list[Array]:
            value = fn(t, self.layout.unravel(y), self.arguments.rebuild(leaves))
            return [array.astype(self.dtype) for array in pack(value)]

        state = jax.tree.unflatten(self.layout.tree, self.layout.shapes)
        args = jax.tree.map(lambda leaf: leaf.shape[self.population :], self.arguments.arrays)
        with explaining(state, args, population=self.population):
            return trace(flat, self._types, self.closed)

    def trace_switches(self, rhs: Traced) -> Traced | None:
        """The times at which `rhs` changes branch, if there are any."""
        if 0 not in rhs.sources()[0]:
            return None

        def times(*inputs: Array) -> list[Array]:
            closed = rhs.bound(self.closed)
            return [switch_times(rhs.jaxpr, [*closed, *inputs], len(closed))]

        switches = trace(times, self._types, self.closed)
        return switches if switches.size else None

    @property
    def _types(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        t, y = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in [(), (self.layout.size,)])
        return t, y, *self.arg_types
