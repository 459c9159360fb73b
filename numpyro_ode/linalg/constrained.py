"""Another structure, restricted to the vectors that satisfy a few linear constraints."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from numpyro_ode.linalg import triangular
from numpyro_ode.linalg.operator import Entries, Factors, Structure, Vector

type _Rows = Float[Array, "constraints size"]
# The factor L of the anchored matrix; V, Y, X Y and W = R^-1 Y, as in `factorise`; and what they
# add to the log determinant.
type _Factors = tuple[Factors, _Rows, _Rows, _Rows, _Rows, Array]


class Constrained(Structure):
    """The matrix A of `base`, on the subspace C x = 0, at the cost of two solves a constraint.

    With Z an orthonormal basis of that subspace, the log determinant is that of Z^T A Z, and the
    inverse is Z (Z^T A Z)^-1 Z^T. A itself may be singular along the rows of C, as the precision
    of an intrinsic field is.
    """

    def __init__(self, base: Structure, constraints: Float[np.ndarray, "rows size"]) -> None:
        self.base = base
        self.size = base.size
        self.normals = scipy.linalg.orth(np.transpose(constraints)).T
        # The diagonal is doubled at one row for each constraint, which removes such a singularity.
        anchors = scipy.linalg.qr(self.normals, mode="r", pivoting=True)[1][: len(self.normals)]
        self._anchors = np.arange(self.size) == anchors[:, None]

    def __repr__(self) -> str:
        return f"Constrained({self.base}, constraints={len(self.normals)})"

    @property
    def dimension(self) -> int:
        return self.size - len(self.normals)

    def probes(self, dtype: DTypeLike) -> Array:
        return self.base.probes(dtype)

    def unpack(self, products: Array) -> Entries:
        return self.base.unpack(products)

    def mv(self, entries: Entries, x: Vector) -> Vector:
        return self.base.mv(entries, x)

    def diagonal(self, entries: Entries) -> Vector:
        return self.base.diagonal(entries)

    def shift(self, entries: Entries, amount: Vector) -> Entries:
        return self.base.shift(entries, amount)

    def inner(self, a: Entries, b: Entries) -> Array:
        return jnp.sum(self.base.inner(a, b), keepdims=True)

    def factorise(self, entries: Entries) -> _Factors:
        """A + E^T E = L L^T. Whitened by L, the subspace has the projector P = I - V^T V.

        On it A is P - Y^T Y with Y = E L^-T P. If I - Y Y^T = R R^T, its inverse has the root
        P + Y^T X Y with X = R^-T (R + I)^-1 (Andrews's square-root update).
        """
        diagonal = self.base.diagonal(entries)
        count = len(self.normals)
        extra = jnp.where(self._anchors, jnp.sqrt(jnp.abs(diagonal)), 0)
        base = self.base.factorise(self.base.shift(entries, jnp.sum(extra**2, axis=0)))
        rows = jnp.concatenate([self.normals.astype(diagonal.dtype), extra])
        rows = jax.vmap(self.base.forward, (None, 0))(base, rows)
        gram = triangular.root(rows[:count] @ rows[:count].T)
        v = triangular.forward(gram, rows[:count])
        y = rows[count:] - (rows[count:] @ v.T) @ v
        identity = np.eye(count, dtype=diagonal.dtype)
        r = jnp.linalg.cholesky(identity - y @ y.T)
        xy = jax.scipy.linalg.solve_triangular(r + identity, y, lower=True)
        xy = jax.scipy.linalg.solve_triangular(r, xy, lower=True, trans=1)
        logdet = jnp.sum(triangular.log_pivots(gram) + 2 * jnp.log(jnp.diagonal(r)))
        w = jax.scipy.linalg.solve_triangular(r, y, lower=True)
        return base, v, y, xy, w, logdet

    def logdets(self, factors: _Factors) -> Array:
        return jnp.sum(self.base.logdets(factors[0]), keepdims=True) + factors[-1]

    def forward(self, factors: _Factors, b: Vector) -> Vector:
        base, v, y, xy, _, _ = factors
        b = self.base.forward(base, b)
        return b - (v @ b) @ v + (y @ b) @ xy

    def backward(self, factors: _Factors, b: Vector) -> Vector:
        base, v, y, xy, _, _ = factors
        return self.base.backward(base, b - (v @ b) @ v + (xy @ b) @ y)

    def selected_inverse(self, factors: _Factors) -> Entries:
        base, v, _, _, w, _ = factors
        # The whitened inverse is I - V^T V + W^T W.
        rows = jax.vmap(self.base.backward, (None, 0))(base, jnp.concatenate([v, w]))
        signs = np.repeat([-1, 1], len(v)).astype(rows.dtype)[:, None]
        return self.base.add_outer(self.base.selected_inverse(base), rows * signs, rows)
