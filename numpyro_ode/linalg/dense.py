"""The two extremes: every entry may be nonzero, or only the diagonal."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from numpyro_ode.linalg import triangular
from numpyro_ode.linalg.operator import Structure, Symmetric, Vector


@dataclass(frozen=True)
class Dense(Structure):
    """No structure. The entries are the matrix."""

    size: int

    def probes(self, dtype: DTypeLike) -> Array:
        return jnp.eye(self.size, dtype=dtype)

    def unpack(self, products: Array) -> Array:
        return (products + products.T) / 2

    def mv(self, entries: Array, x: Vector) -> Vector:
        return triangular.matmul(entries, x[:, None])[:, 0]

    def diagonal(self, entries: Array) -> Vector:
        return jnp.diagonal(entries)

    def shift(self, entries: Array, amount: Vector) -> Array:
        return entries + jnp.diag(amount)

    def factorise(self, entries: Array) -> Array:
        return triangular.root(entries)

    def logdets(self, factors: Array) -> Array:
        return self.sum_groups(triangular.log_pivots(factors))

    def forward(self, factors: Array, b: Vector) -> Vector:
        return triangular.forward(factors, b[:, None])[:, 0]

    def backward(self, factors: Array, b: Vector) -> Vector:
        return triangular.backward(factors, b[:, None])[:, 0]

    def selected_inverse(self, factors: Array) -> Array:
        return triangular.inverse(factors)


@dataclass(frozen=True)
class Diagonal(Structure):
    """Each row is a group of its own. The entries are the diagonal."""

    size: int

    @property
    def n_groups(self) -> int:
        return self.size

    @property
    def groups(self) -> np.ndarray:
        return np.arange(self.size, dtype=np.int32)

    def sum_groups(self, x: Vector) -> Array:
        return x

    def probes(self, dtype: DTypeLike) -> Array:
        return jnp.ones((1, self.size), dtype)

    def unpack(self, products: Array) -> Array:
        return products[0]

    def mv(self, entries: Array, x: Vector) -> Vector:
        return entries * x

    def diagonal(self, entries: Array) -> Vector:
        return entries

    def shift(self, entries: Array, amount: Vector) -> Array:
        return entries + amount

    def inner(self, a: Array, b: Array) -> Array:
        return a * b

    def factorise(self, entries: Array) -> Array:
        return jnp.where(entries > 0, lax.rsqrt(entries), jnp.nan)

    def logdets(self, factors: Array) -> Array:
        return -2 * jnp.log(factors)

    def forward(self, factors: Array, b: Vector) -> Vector:
        return factors * b

    def backward(self, factors: Array, b: Vector) -> Vector:
        return factors * b

    def selected_inverse(self, factors: Array) -> Array:
        return factors**2


def from_matrix(matrix: Float[Array, "size size"]) -> Symmetric:
    """The symmetric part of a dense matrix, as an operator."""
    structure = Dense(len(matrix))
    return Symmetric(structure, structure.unpack(jnp.asarray(matrix)))


def from_diagonal(diagonal: Vector) -> Symmetric:
    """A diagonal matrix, as an operator."""
    return Symmetric(Diagonal(len(diagonal)), jnp.asarray(diagonal))
