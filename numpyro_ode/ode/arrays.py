"""Array operations in the forms that XLA keeps inside a compiled loop.

A scatter, a sort or a matrix product calls a library, and then the loop is no longer one kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import xla_metadata_call
from jaxtyping import Array, ArrayLike, Bool, Int

# Up to this many entries of a state, no operation on it gains from a second core.
_ONE_CORE = 4096


def combine(weights: Any, terms: Sequence[Array] | Array) -> Array:
    """The weighted sum over the first axis of `terms`."""
    return sum((weights[i] * terms[i] for i in range(1, len(terms))), weights[0] * terms[0])


def outer(weights: ArrayLike, value: Array) -> Array:
    """`value` times each weight, along a new first axis."""
    return lead(weights, value.ndim + 1) * value


def lead(values: ArrayLike, ndim: int) -> Array:
    """`values`, with trailing axes added so that it broadcasts from the left."""
    return jnp.expand_dims(values, range(jnp.ndim(values), ndim))


def horner(coefficients: Array, x: Array) -> Array:
    """The polynomial whose coefficients rise in degree along the first axis."""
    value = coefficients[-1]
    for degree in reversed(range(len(coefficients) - 1)):
        value = value * x + coefficients[degree]
    return value


def where_tree[T](condition: Array, chosen: T, otherwise: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def only_if[T](condition: Array, update: Callable[[T], T], value: T) -> T:
    """`update(value)` or `value`. Unlike `lax.cond`, it copies nothing, and `vmap` can skip it."""
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.array(False), update(carry[1])),
        (condition, value),
    )[1]


def count_leading(
    holds: Callable[[Array], Bool[Array, "*batch"]], size: int, batch: tuple[int, ...] = ()
) -> Int[Array, "*batch"]:
    """By bisection, how many indices below `size` satisfy a test that turns from true to false."""

    def halve(level: Array, count: Array) -> Array:
        trial = count + (1 << (size.bit_length() - 1 - level)).astype(jnp.int32)
        return jnp.where((trial <= size) & holds(jnp.minimum(trial, size) - 1), trial, count)

    count = jnp.zeros(batch, jnp.int32)
    return (
        lax.fori_loop(jnp.int32(0), jnp.int32(size.bit_length()), halve, count) if size else count
    )


def as_one_kernel(fn: Any, state: Array) -> Any:
    """Ask XLA to compile `fn` for a CPU as one kernel, as it would by itself for a smaller loop.

    This is a hint: XLA runs `fn` in the ordinary way if it calls a library.
    """
    if jax.default_backend() != "cpu" or state.size > _ONE_CORE:
        return fn
    return xla_metadata_call(fn, xla_cpu_small_call="true", inlineable="false")
