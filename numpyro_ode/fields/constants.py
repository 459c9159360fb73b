"""The fixed arrays that define a field: reading them, and working on each of them only once."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from scipy import sparse

from numpyro_ode.recent import Recent

_REMEMBERED = 16


def remembered[T](function: Callable[..., T]) -> Callable[..., T]:
    """Cache by the content of arrays, since a model builds its fields anew in every trace."""
    results: Recent[T] = Recent(_REMEMBERED)

    @functools.wraps(function)
    def recall(*args: Any) -> T:
        return results.get(_content(args), lambda: function(*args))

    return recall


def _content(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_content, value))
    if isinstance(value, sparse.csr_array):
        return value.shape, _content((value.indptr, value.indices, value.data))
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    return value


def symmetric(matrix: Any, name: str) -> sparse.csr_array:
    """A copy of a SciPy or dense matrix, which must be finite and symmetric."""
    matrix = matrix if sparse.issparse(matrix) else np.asarray(matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ValueError(f"`{name}` must be a square matrix, but its shape is {matrix.shape}.")
    matrix = sparse.csr_array(matrix, dtype=float, copy=True)
    if not np.isfinite(matrix.data).all():
        raise ValueError(f"`{name}` has entries that are NaN or infinite.")
    scale = np.sqrt(abs(matrix).max(axis=1).toarray())
    excess = sparse.coo_array(matrix - matrix.T)
    rows, columns = excess.coords
    if (differs := np.abs(excess.data) > 1e-7 * scale[rows] * scale[columns]).any():
        i, j = rows[differs][0], columns[differs][0]
        raise ValueError(
            f"`{name}` must be symmetric, but entry ({i}, {j}) is {matrix[i, j]:g} and entry "
            f"({j}, {i}) is {matrix[j, i]:g}."
        )
    return sparse.csr_array((matrix + matrix.T) / 2)
