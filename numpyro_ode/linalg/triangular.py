"""Cholesky factors A = L L^T of dense matrices, over any leading batch axes.

A *root* stands for L. For a large matrix it is L itself, from LAPACK. For a small one it is the
inverse of L, from plain array operations: a LAPACK call would split the loop around it, which
XLA otherwise compiles into one kernel. A matrix that isn't positive definite gives NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

_LARGEST_SMALL = 16
_LARGEST_UNROLLED = 4
_LARGEST_WHOLE = 256

type Square = Float[Array, "*batch n n"]
type Columns = Float[Array, "*batch n k"]


def _is_small(matrix: Square) -> bool:
    return matrix.shape[-1] <= _LARGEST_SMALL


def matmul(a: Float[Array, "*batch m n"], b: Columns) -> Float[Array, "*batch m k"]:
    """`a @ b`, with short sums written so that XLA fuses them with their neighbours."""
    if 0 < a.shape[-1] <= _LARGEST_UNROLLED:
        products = [a[..., :, j, None] * b[..., None, j, :] for j in range(a.shape[-1])]
        return sum(products[1:], products[0])
    return a @ b


def root(matrix: Square) -> Square:
    """Factorise a symmetric matrix, reading its lower triangle."""
    if not _is_small(matrix):
        return lax.linalg.cholesky(matrix, symmetrize_input=False)
    size = matrix.shape[-1]
    if size == 1:
        return jnp.where(matrix > 0, lax.rsqrt(matrix), jnp.nan)
    index = np.arange(size)

    # Row operations that take [A | I] to [L^T | L^-1].
    def eliminate(j: Array, rows: Array) -> Array:
        row = lax.dynamic_index_in_dim(rows, j, axis=-2)
        pivot = lax.dynamic_index_in_dim(row, j, axis=-1)
        row = row * jnp.where(pivot > 0, lax.rsqrt(pivot), jnp.nan)
        below = jnp.where(index[:, None] > j, rows - row[..., :size].mT * row, rows)
        return jnp.where(index[:, None] == j, row, below)

    identity = jnp.broadcast_to(np.eye(size, dtype=matrix.dtype), matrix.shape)
    return lax.fori_loop(0, size, eliminate, jnp.concatenate([matrix.mT, identity], -1))[..., size:]


def forward(root: Square, b: Columns) -> Columns:
    """L^-1 b."""
    if _is_small(root):
        return matmul(root, b)
    return jax.scipy.linalg.solve_triangular(root, b, lower=True)


def backward(root: Square, b: Columns) -> Columns:
    """L^-T b."""
    if _is_small(root):
        return matmul(root.mT, b)
    return jax.scipy.linalg.solve_triangular(root, b, lower=True, trans=1)


def log_pivots(root: Square) -> Float[Array, "*batch n"]:
    """Twice the log of L's diagonal, which sums to log det A."""
    return (-2 if _is_small(root) else 2) * jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1))


def inverse(root: Square) -> Square:
    """A^-1."""
    size = root.shape[-1]
    if size > _LARGEST_WHOLE:
        # By halves, which takes a quarter of the arithmetic since it skips the zeros.
        half = size // 2
        first, later = root[..., :half, :half], inverse(root[..., half:, half:])
        weights = backward(first, root[..., half:, :half].mT)
        side = -weights @ later
        return jnp.block([[inverse(first) - side @ weights.mT, side], [side.mT, later]])
    if not _is_small(root):
        root = forward(root, jnp.broadcast_to(jnp.eye(size, dtype=root.dtype), root.shape))
    return matmul(root.mT, root)
