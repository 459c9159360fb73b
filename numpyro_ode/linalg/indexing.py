"""Gathers and scatters along the last axis, for indices that are in bounds by construction.

They leave out the wrapping of negative indices that `x[index]` adds, which XLA would otherwise
fold, slowly, over each large table of constants.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def take(x: Array, index: ArrayLike) -> Array:
    """x[..., index]."""
    return jnp.asarray(x).at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(x: Array, index: ArrayLike, values: ArrayLike) -> Array:
    """x, with `values` added at x[..., index]."""
    return x.at[..., index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
