"""Sharing the subjects of a solve among devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, PyTree

type Share = Callable[[Any, Int[Array, " share"]], tuple[PyTree, PyTree]]


def in_lockstep() -> bool:
    """Whether solves should run as a batch. On a CPU, each would pay for the slowest."""
    return jax.default_backend() != "cpu"


def share_out(solve: Share, inputs: PyTree, count: int) -> tuple[PyTree, PyTree]:
    """Call `solve(inputs, subjects)` on parts of `range(count)`, padded with higher numbers.

    Returns the sum of its first results, and its second results joined along their first axis.
    Under `jax.set_mesh` there is a part for each device. Otherwise there is one.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if count > 1 and mesh.size > 1 and not mesh.manual_axes:
        axes, size = mesh.axis_names, -(-count // mesh.size)

        def on_device(inputs: PyTree) -> tuple[PyTree, PyTree]:
            first = lax.axis_index(axes) * size
            total, each = solve(inputs, first + jnp.arange(size, dtype=jnp.int32))
            return lax.psum(total, axes), lax.all_gather(each, axes, tiled=True)

        whole = PartitionSpec()
        total, each = jax.shard_map(on_device, in_specs=whole, out_specs=whole, check_vma=False)(
            inputs
        )
        return total, jax.tree.map(lambda leaf: leaf[:count], each)

    return solve(inputs, jnp.arange(count, dtype=jnp.int32))


def one_at_a_time(fn: Any) -> Any:
    """Make `vmap` a loop, unless solves run in lockstep."""
    return fn if in_lockstep() else jax.custom_batching.sequential_vmap(fn)
