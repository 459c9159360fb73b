"""Another structure, with its rows in a different order."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from numpyro_ode.indexing import gather
from numpyro_ode.linalg.operator import Entries, Factors, Structure, Vector


class Reordered(Structure):
    """Row i is row `slots[i]` of `base`.

    Rows of `base` that no slot names hold the identity, which pads blocks of unequal widths.
    """

    def __init__(self, base: Structure, slots: Int[np.ndarray, " size"]) -> None:
        self.base = base
        self.size = len(slots)
        self._slots = np.asarray(slots, np.int32)
        self._rows = np.zeros(base.size, np.int32)
        self._rows[slots] = np.arange(self.size)
        self._is_padding = ~np.isin(np.arange(base.size), slots)

    def __repr__(self) -> str:
        return f"Reordered({self.base})"

    @property
    def n_groups(self) -> int:
        return self.base.n_groups

    @property
    def groups(self) -> np.ndarray:
        return self.base.groups[self._slots]

    def sum_groups(self, x: Vector) -> Array:
        return self.base.sum_groups(self._to_base(x))

    def spread(self, per_group: Array) -> Array:
        return self._from_base(self.base.spread(per_group))

    def probes(self, dtype: DTypeLike) -> Array:
        return self._from_base(self.base.probes(dtype))

    def unpack(self, products: Array) -> Entries:
        entries = self.base.unpack(self._to_base(products))
        if self.base.size == self.size:
            return entries
        return self.base.shift(entries, jnp.asarray(self._is_padding, products.dtype))

    def mv(self, entries: Entries, x: Vector) -> Vector:
        return self._from_base(self.base.mv(entries, self._to_base(x)))

    def diagonal(self, entries: Entries) -> Vector:
        return self._from_base(self.base.diagonal(entries))

    def shift(self, entries: Entries, amount: Vector) -> Entries:
        return self.base.shift(entries, self._to_base(amount))

    def inner(self, a: Entries, b: Entries) -> Array:
        return self.base.inner(a, b)

    def factorise(self, entries: Entries) -> Factors:
        return self.base.factorise(entries)

    def logdets(self, factors: Factors) -> Array:
        return self.base.logdets(factors)

    def forward(self, factors: Factors, b: Vector) -> Vector:
        return self._from_base(self.base.forward(factors, self._to_base(b)))

    def backward(self, factors: Factors, b: Vector) -> Vector:
        return self._from_base(self.base.backward(factors, self._to_base(b)))

    def selected_inverse(self, factors: Factors) -> Entries:
        return self.base.selected_inverse(factors)

    def _to_base(self, x: Array) -> Array:
        x = gather(x, self._rows)
        return x if self.base.size == self.size else jnp.where(self._is_padding, 0, x)

    def _from_base(self, x: Array) -> Array:
        return gather(x, self._slots)
