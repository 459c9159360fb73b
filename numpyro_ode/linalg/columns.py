"""The short columns of a sparse Cholesky factor, eliminated one scalar update at a time.

XLA compiles a loop of scalar updates into one kernel. That beats dense panels, in running and
in compiling, while the list of updates is short.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from numpyro_ode.indexing import gather, put, take


class Columns(NamedTuple):
    """They come first in a padded vector, and in the storage, each one under its pivot."""

    pivots: Int[np.ndarray, " columns"]  # where each is stored
    owners: Int[np.ndarray, " stored"]  # the column of each stored value
    below: Int[np.ndarray, "entries 3"]  # where an entry is stored; the slots of its row and column
    updates: Int[np.ndarray, "updates 4"]  # where a target, two entries and their pivot are stored


class Factor(NamedTuple):
    """L = U D^(1/2), with U unit triangular."""

    scale: Float[Array, " columns"]  # D^(-1/2)
    unit: Float[Array, " stored"]  # U, as it is stored


def eliminate(columns: Columns, storage: Array) -> tuple[Array, Factor]:
    def update(x: Array, target: Array, a: Array, b: Array, pivot: Array) -> Array:
        return _add(x, target, -take(x, a) * take(x, b) / take(x, pivot))

    storage = _loop(update, storage, columns.updates)
    pivots = gather(storage, columns.pivots)
    unit = storage[: len(columns.owners)] / gather(pivots, columns.owners)
    return storage, Factor(jnp.where(pivots > 0, lax.rsqrt(pivots), jnp.nan), unit)


def forward(columns: Columns, factor: Factor, x: Array) -> tuple[Array, Array]:
    """The right-hand side that remains, and the solution on these columns."""

    def substitute(x: Array, entry: Array, row: Array, column: Array) -> Array:
        return _add(x, row, -take(factor.unit, entry) * take(x, column))

    x = _loop(substitute, x, columns.below)
    return x, factor.scale * x[: len(factor.scale)]


def backward(columns: Columns, factor: Factor, x: Array) -> Array:
    def substitute(x: Array, entry: Array, row: Array, column: Array) -> Array:
        return _add(x, column, -take(factor.unit, entry) * take(x, row))

    count = len(factor.scale)
    x = jnp.concatenate([factor.scale * x[:count], x[count:]])
    return _loop(substitute, x, columns.below, reverse=True)


def invert(columns: Columns, factor: Factor, storage: Array) -> Array:
    """Takahashi's recursion, which runs the updates backwards."""

    def update(x: Array, target: Array, a: Array, b: Array, pivot: Array) -> Array:
        # Fused into each of its uses, this read would make XLA copy all the storage.
        later = lax.optimization_barrier(take(x, target) * jnp.where(a == b, 0.5, 1))
        first, second = take(factor.unit, a), take(factor.unit, b)
        x = _add(_add(x, a, -later * second), b, -later * first)
        return _add(x, pivot, 2 * later * first * second)

    stored = len(columns.owners)
    is_pivot = np.isin(np.arange(stored), columns.pivots)
    start = jnp.where(is_pivot, gather(factor.scale, columns.owners) ** 2, 0)
    return _loop(update, jnp.concatenate([start, storage[stored:]]), columns.updates, reverse=True)


def _loop(step: Callable[..., Array], x: Array, table: np.ndarray, reverse: bool = False) -> Array:
    if not len(table):
        return x
    return lax.scan(lambda x, row: (step(x, *row), None), x, tuple(table.T), reverse=reverse)[0]


def _add(x: Array, index: Array, amount: Array) -> Array:
    return put(x, index, take(x, index) + amount)
