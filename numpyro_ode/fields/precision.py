"""A precision that is a weighted sum of fixed sparse matrices."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse

from numpyro_ode import linalg
from numpyro_ode.fields.constants import remembered
from numpyro_ode.fields.subspace import Normals
from numpyro_ode.indexing import add_at, gather
from numpyro_ode.linalg.operator import Factors, Vector

type Weights = Float[Any, " matrices"]


class Factored(NamedTuple):
    """In float64, and in NumPy."""

    logdet: float
    variances: np.ndarray
    factors: Factors


class Precision:
    """The sum of `matrices` times weights, on the subspace that `normals` leave."""

    def __init__(self, matrices: tuple[sparse.csr_array, ...], normals: Normals) -> None:
        self.matrices, self.normals = matrices, normals
        self._pattern = sparse.csr_array(sum(map(abs, matrices)))
        upper = sparse.triu(self._pattern, 1).tocoo().coords
        self._rows, self._columns = (index.astype(np.int32) for index in upper)
        self._diagonals = np.array([matrix.diagonal() for matrix in matrices])
        self._links = np.array([matrix[upper] if len(upper[0]) else [] for matrix in matrices])

    @cached_property
    def structure(self) -> linalg.Structure:
        base, rows = linalg.from_pattern(self._pattern), self.normals.rows
        return linalg.Constrained(base, rows) if len(rows) else base

    def mv(self, weights: Weights, x: Vector) -> Vector:
        diagonal, links = self._entries(weights, x.dtype)
        product = add_at(diagonal * x, self._rows, links * gather(x, self._columns))
        return add_at(product, self._columns, links * gather(x, self._rows))

    def quadratic(self, weights: Weights, x: Vector) -> Float[Array, ""]:
        diagonal, links = self._entries(weights, x.dtype)
        across = jnp.sum(links * gather(x, self._rows) * gather(x, self._columns))
        return jnp.sum(diagonal * x**2) + 2 * across

    def matrix(self, weights: Float[Array, " matrices"]) -> linalg.Symmetric:
        return self.structure.assemble(lambda x: self.mv(weights, x), weights.dtype)

    def factored(self, shift: np.ndarray | float = 0.0) -> Factored:
        """Of the one matrix plus diag(shift). It is worked out now, even inside a trace."""
        shift = np.broadcast_to(shift, self.normals.shape)
        with jax.core.eval_context(), jax.enable_x64(True):
            logdet, *arrays = jax.device_get(self._factored(shift))
        return Factored(float(logdet), *arrays)

    def unwhiten(self, factored: Factored, noise: Vector) -> Vector:
        factors = jax.tree.map(lambda part: jnp.asarray(part, noise.dtype), factored.factors)
        return self.structure.backward(factors, noise)

    @cached_property
    def _factored(self) -> Callable:
        def run(shift: Array) -> tuple:
            cholesky = self.matrix(jnp.ones(1)).shift(shift).factor()
            return cholesky.logdet(), cholesky.variances(), cholesky.factors

        return jax.jit(run)

    def _entries(self, weights: Weights, dtype: Any) -> tuple[Array, Array]:
        parts = (part.astype(dtype) for part in (self._diagonals, self._links))
        diagonal, links = (sum(w * row for w, row in zip(weights, p, strict=True)) for p in parts)
        return jnp.asarray(diagonal, dtype), jnp.asarray(links, dtype)


precision_of = remembered(Precision)
