"""Indexing in the forms that XLA compiles well.

All leave out the wrapping of negative indices that `x[index]` adds, which XLA would otherwise
fold, slowly, over each large table of constants.
"""

import itertools
import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike


def take(x: ArrayLike, index: ArrayLike) -> Array:
    """x[index] for one index, which is clamped to the array."""
    return lax.dynamic_index_in_dim(
        jnp.asarray(x), jnp.asarray(index), keepdims=False, allow_negative_indices=False
    )


def put(x: Array, index: Array, value: Array) -> Array:
    """x with `value` at x[index]. A scatter would keep a loop from being one kernel."""
    return lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)


def gather(x: Array, index: ArrayLike) -> Array:
    """x[..., index], for indices that are in bounds by construction."""
    return jnp.asarray(x).at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(x: Array, index: ArrayLike, values: ArrayLike) -> Array:
    """x, with `values` added at x[..., index]."""
    return x.at[..., index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def unpack(flat: Any, shapes: Collection[tuple[int, ...]]) -> list[Any]:
    """Cut the last axis of a JAX or NumPy array into consecutive parts of these shapes."""
    ends = itertools.accumulate(map(math.prod, shapes))
    return [
        flat[..., end - math.prod(shape) : end].reshape(flat.shape[:-1] + shape)
        for shape, end in zip(shapes, ends, strict=True)
    ]
