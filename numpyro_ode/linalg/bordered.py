"""Another structure, followed by a few dense rows such as an intercept's."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from numpyro_ode.linalg import triangular
from numpyro_ode.linalg.dense import Dense
from numpyro_ode.linalg.operator import Entries, Factors, Structure, Vector

type _Side = Float[Array, "width base"]
# The matrix [[A, B^T], [C, D]] as (A, B, C, D), where B = C.
type _Entries = tuple[Entries, _Side, _Side, Array]
# With A = L L^T: (L, C L^-T, the factor of the Schur complement D - C A^-1 C^T).
type _Factors = tuple[Factors, _Side, Array]


@dataclass(frozen=True)
class Bordered(Structure):
    """The rows of `base`, then `width` rows that may touch any other."""

    base: Structure
    width: int

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.base.size + self.width

    @property
    def _corner(self) -> Dense:
        return Dense(self.width)

    def probes(self, dtype: DTypeLike) -> Array:
        return jax.scipy.linalg.block_diag(self.base.probes(dtype), self._corner.probes(dtype))

    def unpack(self, products: Array) -> _Entries:
        side, corner = self._split(products[-self.width :])
        base = self.base.unpack(self._split(products[: -self.width])[0])
        return base, side, side, self._corner.unpack(corner)

    def mv(self, entries: _Entries, x: Vector) -> Vector:
        base, right, bottom, corner = entries
        head, tail = self._split(x)
        return jnp.append(
            self.base.mv(base, head) + tail @ right, bottom @ head + self._corner.mv(corner, tail)
        )

    def diagonal(self, entries: _Entries) -> Vector:
        return jnp.append(self.base.diagonal(entries[0]), self._corner.diagonal(entries[3]))

    def shift(self, entries: _Entries, amount: Vector) -> _Entries:
        base, right, bottom, corner = entries
        head, tail = self._split(amount)
        return self.base.shift(base, head), right, bottom, self._corner.shift(corner, tail)

    def factorise(self, entries: _Entries) -> _Factors:
        base, _, side, corner = entries
        base = self.base.factorise(base)
        side = jax.vmap(self.base.forward, (None, 0))(base, side)
        return base, side, self._corner.factorise(corner - side @ side.T)

    def logdets(self, factors: _Factors) -> Array:
        return self.base.logdets(factors[0]).sum() + self._corner.logdets(factors[2])

    def forward(self, factors: _Factors, b: Vector) -> Vector:
        base, side, corner = factors
        head, tail = self._split(b)
        head = self.base.forward(base, head)
        return jnp.append(head, self._corner.forward(corner, tail - side @ head))

    def backward(self, factors: _Factors, b: Vector) -> Vector:
        base, side, corner = factors
        head, tail = self._split(b)
        tail = self._corner.backward(corner, tail)
        return jnp.append(self.base.backward(base, head - tail @ side), tail)

    def selected_inverse(self, factors: _Factors) -> _Entries:
        base, side, corner = factors
        # The inverse's leading block is A^-1 + V^T V.
        v = triangular.forward(corner, jax.vmap(self.base.backward, (None, 0))(base, side))
        inverse = self.base.add_outer(self.base.selected_inverse(base), v, v)
        side = -triangular.backward(corner, v)
        return inverse, side, side, self._corner.selected_inverse(corner)

    def _split(self, x: Array) -> tuple[Array, Array]:
        return x[..., : self.base.size], x[..., self.base.size :]
