"""The linear systems of the implicit methods.

Each matrix serves a dozen solves or more, so that its explicit inverse is faster than its LU.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from numpyro_ode.indexing import take
from numpyro_ode.ode.arrays import combine

# Up to this many states, a call to LAPACK costs more than it saves.
SMALL = 16


def shifted_inverse(jacobian: Float[Array, "n n"], shift: Array) -> Float[Array, "n n"]:
    """(shift - jacobian)^-1; not finite where that is singular."""
    diagonal = jnp.eye(len(jacobian), dtype=bool)
    return _invert(jnp.where(diagonal, shift, 0) - jacobian)


def multiply(matrix: Float[Array, "n n"], vector: Float[Array, " n"]) -> Float[Array, " n"]:
    if len(matrix) > SMALL:
        return matrix @ vector
    # XLA would otherwise compute the vector anew for each row.
    return combine(lax.optimization_barrier(vector), matrix.T)


@jax.custom_jvp
def _invert(matrix: Array) -> Array:
    n = len(matrix)
    if n == 1:
        return 1 / matrix
    if n > SMALL:
        return jnp.linalg.inv(matrix)
    rows = np.arange(n, dtype=np.int32)

    def eliminate(k: Array, table: Array) -> Array:
        """One column of Gauss-Jordan elimination with partial pivoting."""
        column = take(table.T, k)
        pivot = lax.argmax(jnp.where(rows >= k, abs(column), -1), 0, jnp.int32)
        leading = take(table, pivot) / take(column, pivot)
        table = jnp.where(rows[:, None] == pivot, take(table, k), table)
        column = jnp.where(rows == pivot, take(column, k), column)
        return jnp.where(rows[:, None] == k, leading, table - column[:, None] * leading)

    table = jnp.concatenate([matrix, np.eye(n, dtype=matrix.dtype)], axis=1)
    return lax.fori_loop(jnp.int32(0), jnp.int32(n), eliminate, table)[:, n:]


@_invert.defjvp
def _invert_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = _invert(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
