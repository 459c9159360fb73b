"""Keeping a search cheap under `vmap`."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Bool, PyTree

_CHUNK = 128


def if_any[T](flags: Bool[Array, "..."], general: Callable[[], T], shortcut: Callable[[], T]) -> T:
    """`general()` if any flag is set, so it must also be right for those who set none.

    A batch branches as one: with a plain `cond`, `vmap` would always run both sides.
    """
    return lax.cond(unvmap_any(jnp.any(flags)), general, shortcut)


def call_in_chunks(function: Callable, inputs: PyTree) -> PyTree:
    """`function(inputs)`, for a function that closes over no traced value and has no derivative.

    On a CPU, `vmap` then takes a large batch a chunk at a time. A chunk fits in the cache, and
    waits only for its own slowest member.
    """
    arrays, static = eqx.partition(inputs, eqx.is_array)
    leaves, tree = jax.tree.flatten(arrays)

    @jax.jit
    def plain(leaves: list) -> PyTree:
        return function(eqx.combine(jax.tree.unflatten(tree, leaves), static))

    chunked = jax.custom_batching.custom_vmap(plain)

    @chunked.def_vmap
    def rule(size: int, flags: list, leaves: list) -> tuple[PyTree, PyTree]:
        rows, shared = eqx.partition(leaves, flags[0])
        batched = jax.vmap(lambda rows: plain(eqx.combine(rows, shared)))
        if size < 2 * _CHUNK or jax.default_backend() != "cpu":
            outputs = batched(rows)
        else:
            # The last chunk is filled with repeats, since a remainder would compile it all twice.
            index = jnp.arange(size + -size % _CHUNK).reshape(-1, _CHUNK) % size
            chunks = lax.map(lambda i: batched(jax.tree.map(lambda x: x[i], rows)), index)
            outputs = jax.tree.map(lambda x: x.reshape(index.size, *x.shape[2:])[:size], chunks)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return chunked(leaves)
