"""Hints by which the compiler splits independent work among the devices of `jax.set_mesh`."""

import jax
from jax.sharding import PartitionSpec


def split[T](tree: T) -> T:
    """Under `jit`, give each device a part of the first axis of every array that is long enough."""
    mesh = jax.sharding.get_abstract_mesh()
    if not _takes_hints():
        return tree
    return jax.tree.map(
        lambda x: (
            jax.lax.with_sharding_constraint(x, PartitionSpec(mesh.axis_names))
            if x.ndim and len(x) >= mesh.size
            else x
        ),
        tree,
    )


def joined[T](tree: T) -> T:
    """Give each device the whole of every array, so that every host can read it."""
    return jax.lax.with_sharding_constraint(tree, PartitionSpec()) if _takes_hints() else tree


def _takes_hints() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size > 1 and mesh.are_all_axes_auto
