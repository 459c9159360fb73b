"""Programs that fill a few rows at a time, and the arrays that collect those rows."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from numpyro_ode.indexing import put


def fill_rows(step: Callable, carry: PyTree, count: Any, capacity: int) -> tuple[PyTree, PyTree]:
    """`lax.scan` of `step(carry, index)` for a traced `count`. Later rows are left at zero."""
    step = jax.jit(step, inline=True)  # So that finding the shapes costs no second trace.
    first = jnp.zeros((), int)
    _, row = jax.eval_shape(step, carry, first)
    empty = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), row)

    def body(state: tuple) -> tuple:
        index, carry, rows = state
        carry, row = step(carry, index)
        return index + 1, carry, jax.tree.map(lambda a, b: put(a, index, b), rows, row)

    return jax.lax.while_loop(lambda state: state[0] < count, body, (first, carry, empty))[1:]


def first_rows(rows: PyTree, count: int) -> PyTree:
    """What `fill_rows` filled, in NumPy."""
    return jax.tree.map(lambda column: np.asarray(column)[:count], rows)


class Table:
    """Arrays with the leading axes `shape`, which threads fill in place, a few rows at a time."""

    columns: PyTree = None

    def __init__(self, *shape: int) -> None:
        self._shape, self._lock = shape, threading.Lock()

    def write(self, index: int | tuple[()], start: int, rows: PyTree) -> None:
        with self._lock:
            if self.columns is None:
                self.columns = jax.tree.map(
                    lambda a: np.empty((*self._shape, *a.shape[1:]), a.dtype), rows
                )
        for column, part in zip(*map(jax.tree.leaves, (self.columns, rows)), strict=True):
            column[index][start : start + len(part)] = part
