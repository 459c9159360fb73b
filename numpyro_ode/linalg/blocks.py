"""Independent dense blocks along the diagonal."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from numpyro_ode.linalg import triangular
from numpyro_ode.linalg.operator import Structure, Vector


@dataclass(frozen=True)
class Blocks(Structure):
    """`count` groups of `width` consecutive rows. The entries have shape (count, width, width)."""

    count: int
    width: int

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.count * self.width

    @property
    def n_groups(self) -> int:
        return self.count

    @property
    def groups(self) -> np.ndarray:
        return np.arange(self.size, dtype=np.int32) // self.width

    def sum_groups(self, x: Vector) -> Array:
        return x.reshape(self.count, self.width).sum(axis=1)

    def spread(self, per_group: Array) -> Array:
        return jnp.broadcast_to(per_group[:, None], (self.count, self.width)).ravel()

    def probes(self, dtype: DTypeLike) -> Array:
        return jnp.tile(jnp.eye(self.width, dtype=dtype), self.count)

    def unpack(self, products: Array) -> Array:
        blocks = products.T.reshape(self.count, self.width, self.width)
        return (blocks + blocks.mT) / 2

    def mv(self, entries: Array, x: Vector) -> Vector:
        return triangular.matmul(entries, self._columns(x)).ravel()

    def diagonal(self, entries: Array) -> Vector:
        return jnp.diagonal(entries, axis1=1, axis2=2).ravel()

    def shift(self, entries: Array, amount: Vector) -> Array:
        return jnp.where(np.eye(self.width, dtype=bool), entries + self._columns(amount), entries)

    def inner(self, a: Array, b: Array) -> Array:
        return jnp.sum(a * b, axis=(1, 2))

    def factorise(self, entries: Array) -> Array:
        return triangular.root(entries)

    def logdets(self, factors: Array) -> Array:
        return triangular.log_pivots(factors).sum(axis=1)

    def forward(self, factors: Array, b: Vector) -> Vector:
        return triangular.forward(factors, self._columns(b)).ravel()

    def backward(self, factors: Array, b: Vector) -> Vector:
        return triangular.backward(factors, self._columns(b)).ravel()

    def selected_inverse(self, factors: Array) -> Array:
        return triangular.inverse(factors)

    def _columns(self, x: Vector) -> Array:
        return x.reshape(self.count, self.width, 1)
