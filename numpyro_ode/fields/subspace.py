"""The support of a field with linear constraints, and the map onto it."""

import math
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform
from scipy import sparse

from numpyro_ode.fields.constants import remembered
from numpyro_ode.sites.marginalize import linear_constraints

type Rows = Float[np.ndarray, "rows size"]


class Normals:
    """Orthonormal `rows`, each of which is zero against a flattened event of this `shape`."""

    def __init__(self, rows: Rows, shape: tuple[int, ...]) -> None:
        self.rows, self.shape = rows, shape
        self.dimension = math.prod(shape) - len(rows)

    @cached_property
    def reflection(self) -> tuple[Rows, Rows, Rows]:
        """B, M B and W, of the block Householder reflection that clears the last coordinates.

        With the rows [B, A] and the polar form A = P W, M is the inverse of I + P.
        """
        first, last = np.split(self.rows, [self.dimension], axis=1)
        left, values, right = np.linalg.svd(last)
        return first, left / (1 + values) @ (left.T @ first), left @ right


normals_of = remembered(Normals)


def read_constraints(matrix: Any, size: int) -> Rows:
    """Orthonormal rows that say the same as `matrix @ x = 0`."""
    rows = np.atleast_2d(np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix, float))
    if rows.ndim != 2 or rows.shape[1] != size:
        raise ValueError(
            f"The constraints must have a row each, and {size} columns; got shape {rows.shape}."
        )
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    if not np.all(np.isfinite(lengths) & (lengths > 0)):
        raise ValueError("Each constraint must be finite, and not all zero.")
    return _span(rows / lengths)


_span = remembered(lambda rows: scipy.linalg.orth(rows.T).T)


def support_of(normals: Normals) -> constraints.Constraint:
    if not normals.dimension:
        raise ValueError("The constraints leave only the field that is zero everywhere.")
    if len(normals.rows):
        return _Subspace(normals)
    return constraints.independent(constraints.real, len(normals.shape))


class _Subspace(constraints.Constraint):
    def __init__(self, normals: Normals) -> None:
        self.normals = normals

    @property
    def event_dim(self) -> int:  # type: ignore[override]
        return len(self.normals.shape)

    def __call__(self, x: Any) -> Array:
        x = _flat(jnp.asarray(x) * 1.0, self.normals)
        size = jnp.maximum(jnp.max(jnp.abs(x), axis=-1, keepdims=True), 1)
        tolerance = math.sqrt(jnp.finfo(jnp.float32).eps) * size
        return jnp.all(jnp.abs(x @ self.normals.rows.T.astype(x.dtype)) <= tolerance, axis=-1)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, _Subspace) and other.normals is self.normals

    def tree_flatten(self) -> tuple:
        return (), ((), {"normals": self.normals})


class _Onto(Transform):
    """From free coordinates onto the subspace, keeping lengths."""

    def __init__(self, normals: Normals) -> None:
        self.normals = normals

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.real_vector

    @property
    def codomain(self) -> constraints.Constraint:
        return _Subspace(self.normals)

    def __call__(self, x: Any) -> Array:
        b, mb, w = (jnp.asarray(part, x.dtype) for part in self.normals.reflection)
        along = x @ b.T
        y = jnp.concatenate([x - along @ mb, -along @ w], axis=-1)
        return y.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Any) -> Array:
        y = _flat(jnp.asarray(y), self.normals)
        b, mb, w = (jnp.asarray(part, y.dtype) for part in self.normals.reflection)
        first, last = jnp.split(y, [self.normals.dimension], axis=-1)
        return first - (first @ mb.T + last @ w.T) @ b

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.zeros_like(x, shape=x.shape[:-1])

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], *self.normals.shape)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: -len(self.normals.shape)], self.normals.dimension)

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, _Onto) and other.normals is self.normals

    def tree_flatten(self) -> tuple:
        return (), ((), {"normals": self.normals})


def _flat(x: Array, normals: Normals) -> Array:
    return x.reshape(*x.shape[: -len(normals.shape)], math.prod(normals.shape))


biject_to.register(_Subspace, lambda support: _Onto(support.normals))
linear_constraints.register(_Subspace, lambda support, _: support.normals.rows)
