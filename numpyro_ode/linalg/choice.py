"""Choose the cheapest structure that holds a sparsity pattern."""

from typing import Any

import numpy as np
from jaxtyping import Int
from scipy import sparse
from scipy.sparse import csgraph

from numpyro_ode.linalg.banded import Banded
from numpyro_ode.linalg.blocks import Blocks
from numpyro_ode.linalg.bordered import Bordered
from numpyro_ode.linalg.dense import Dense, Diagonal
from numpyro_ode.linalg.memory import require
from numpyro_ode.linalg.operator import Structure
from numpyro_ode.linalg.reordered import Reordered
from numpyro_ode.linalg.sparse import Sparse, symmetric_pattern

# Below this many rows, dense arithmetic beats anything that has to look up indices.
_SMALL = 16
_WIDEST_BAND = 8
_WIDEST_BORDER = 64
# A regular structure may store this many times the pattern's entries.
_WASTE = 4


def from_pattern(pattern: Any) -> Structure:
    """The structure for a matrix that is nonzero where `pattern`, SciPy or dense, is."""
    pattern = symmetric_pattern(pattern)
    if regular := _blocks(pattern):
        return regular
    size = pattern.shape[0]
    if size <= _SMALL or size**2 <= _WASTE * pattern.nnz / 2:
        require(size**2, "A dense matrix")
        return Dense(size)
    border = np.sort(longest_rows(np.diff(pattern.indptr))[:_WIDEST_BORDER])
    if len(border):
        rest = np.delete(np.arange(size), border)
        base = pattern[rest][:, rest]
        if regular := _blocks(base) or _band(base):
            return _reordered(Bordered(regular, len(border)), np.argsort(np.append(rest, border)))
    return _band(pattern) or Sparse(pattern)


def longest_rows(lengths: Int[np.ndarray, " size"]) -> Int[np.ndarray, " chosen"]:
    """The rows that are worth a product each, since the longest row sets the number of colours."""
    order = np.argsort(-lengths, kind="stable")
    products = np.arange(len(order)) + lengths[order]
    best = np.argmin(products)
    return order[: best if 2 * products[best] <= products[0] else 0]


def _blocks(pattern: sparse.csr_array) -> Structure | None:
    count, groups = csgraph.connected_components(pattern, directed=False)
    widths = np.bincount(groups)
    width = int(widths.max())
    if width == 1:
        return Diagonal(count)
    if count == 1 or count * width**2 > max(_WASTE * pattern.nnz, _SMALL * len(groups)):
        return None
    return _reordered(Blocks(count, width), groups * width + rank_in_group(groups))


def rank_in_group(groups: Int[np.ndarray, " size"]) -> Int[np.ndarray, " size"]:
    """How many earlier rows share each row's group."""
    widths = np.bincount(groups)
    return np.argsort(np.argsort(groups, kind="stable")) - (np.cumsum(widths) - widths)[groups]


def _band(pattern: sparse.csr_array) -> Structure | None:
    size = pattern.shape[0]
    rows, columns = pattern.tocoo().coords
    orders = np.arange(size), np.argsort(csgraph.reverse_cuthill_mckee(pattern, True))
    bandwidths = [int(np.max(slots[rows] - slots[columns])) for slots in orders]
    bandwidth = min(bandwidths)
    if bandwidth > _WIDEST_BAND:
        return None
    return _reordered(Banded(size, bandwidth), orders[bandwidths.index(bandwidth)])


def _reordered(base: Structure, slots: np.ndarray) -> Structure:
    return base if np.array_equal(slots, np.arange(base.size)) else Reordered(base, slots)
