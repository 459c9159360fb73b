"""A narrow band about the diagonal, as in a state-space model."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from numpyro_ode.linalg.operator import Structure, Vector

# A = U D U^T with U unit lower triangular: D^(-1/2), and the entries below U's diagonal by column.
type _Factors = tuple[Vector, Float[Array, "size bandwidth"]]


@dataclass(frozen=True)
class Banded(Structure):
    """Entries at most `bandwidth` from the diagonal: `entries[bandwidth + k, i]` is A[i, i + k]."""

    size: int
    bandwidth: int

    def __post_init__(self) -> None:
        if not 0 < self.bandwidth < self.size:
            raise ValueError(f"`bandwidth` must lie in 1..{self.size - 1}, not {self.bandwidth}.")

    def probes(self, dtype: DTypeLike) -> Array:
        colours = 2 * self.bandwidth + 1
        return jnp.asarray(np.arange(self.size) % colours == np.arange(colours)[:, None], dtype)

    def unpack(self, products: Array) -> Array:
        rows = np.arange(self.size)
        columns = rows + np.arange(self.bandwidth + 1)[:, None]
        upper = products.ravel()[columns % len(products) * self.size + rows]
        return self._mirror(jnp.where(columns < self.size, upper, 0))

    def mv(self, entries: Array, x: Vector) -> Vector:
        terms = [diagonal * _ahead(x, k - self.bandwidth) for k, diagonal in enumerate(entries)]
        return sum(terms[1:], terms[0])

    def diagonal(self, entries: Array) -> Vector:
        return entries[self.bandwidth]

    def shift(self, entries: Array, amount: Vector) -> Array:
        is_main = np.arange(len(entries))[:, None] == self.bandwidth
        return jnp.where(is_main, entries + amount, entries)

    def factorise(self, entries: Array) -> _Factors:
        # `pending` is what the columns so far subtract from the next rows and columns.
        def eliminate(pending: Array, column: Array) -> tuple[Array, Any]:
            pending = jnp.pad(pending, (0, 1))
            column = column - pending[0]
            below = column[1:] / column[0]
            return pending[1:, 1:] + jnp.outer(below, column[1:]), (column[0], below)

        start = jnp.zeros((self.bandwidth, self.bandwidth), entries.dtype)
        _, (pivots, below) = lax.scan(eliminate, start, entries[self.bandwidth :].T)
        return jnp.where(pivots > 0, lax.rsqrt(pivots), jnp.nan), below

    def logdets(self, factors: _Factors) -> Array:
        return -2 * self.sum_groups(jnp.log(factors[0]))

    def forward(self, factors: _Factors, b: Vector) -> Vector:
        def substitute(pending: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            value, below = row
            value = value - pending[0]
            return _ahead(pending, 1) + below * value, value

        scale, below = factors
        return scale * lax.scan(substitute, jnp.zeros_like(below[0]), (b, below))[1]

    def backward(self, factors: _Factors, b: Vector) -> Vector:
        def substitute(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            value, below = row
            value = value - jnp.sum(below * later)
            return jnp.append(value, later[:-1]), value

        scale, below = factors
        return lax.scan(substitute, jnp.zeros_like(below[0]), (scale * b, below), reverse=True)[1]

    def selected_inverse(self, factors: _Factors) -> Array:
        # Takahashi's recursion; `later` is the inverse's block on the next `bandwidth` rows.
        def extend(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            scale, below = row
            side = -jnp.sum(later * below, axis=1)
            top = jnp.append(scale**2 - jnp.sum(below * side), side)
            return jnp.block([[top], [side[:, None], later]])[:-1, :-1], top

        start = jnp.zeros((self.bandwidth, self.bandwidth), factors[0].dtype)
        return self._mirror(lax.scan(extend, start, factors, reverse=True)[1].T)

    def _mirror(self, upper: Array) -> Array:
        """The entries, from the main diagonal and those above it."""
        lower = [_ahead(upper[k], -k) for k in range(self.bandwidth, 0, -1)]
        return jnp.concatenate([jnp.stack(lower), upper])


def _ahead(x: Array, k: int) -> Array:
    """x[i + k] at each i, and zero past either end."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(-k, k, 0)])
