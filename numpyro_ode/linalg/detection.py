"""Find where a symmetric matrix is nonzero from its products with a few vectors.

Entries outside the pattern contribute exact zeros to a product, so no threshold is involved.
Each round splits the columns into finer ranges and asks which ranges each row touches. Ranges
that no row can confuse share a probe, so a matrix with d entries a row takes O(d log n) products.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse

from numpyro_ode.linalg.choice import longest_rows
from numpyro_ode.linalg.colouring import colour_columns
from numpyro_ode.linalg.memory import require
from numpyro_ode.linalg.sparse import symmetric_pattern

# Given a label for each column, or -1, say which rows touch the columns of each label.
type Touches = Callable[[Int[np.ndarray, " size"]], Bool[sparse.csr_array, "rows labels"]]

_FIRST_RANGES = 16
_SPLIT = 4


def find_pattern(touches: Touches, size: int) -> sparse.csr_array:
    """The symmetric pattern of a square matrix, with its diagonal."""
    width = _first_width(size)
    is_open = np.ones(size, bool)  # not yet read in full, as a row and so as a column
    found = []
    rows, ranges = touches(np.arange(size) // width).tocoo().coords
    while width > 1:
        long = longest_rows(np.bincount(rows, minlength=size) * _SPLIT)
        if len(long):
            labels = np.full(size, -1)
            labels[long] = np.arange(len(long))
            others, label = touches(labels).tocoo().coords
            found.append((others, long[label]))
            is_open[long] = False
        width //= _SPLIT
        rows, ranges = _refine(touches, rows[is_open[rows]], ranges[is_open[rows]], width, is_open)
    rows, columns = np.hstack([(rows, ranges), *found])
    return symmetric_pattern(_marks(rows, columns, (size, size)))


def find_short_rows(
    touches: Touches, size: int, longest: int
) -> tuple[sparse.csr_array, Bool[np.ndarray, " rows"]]:
    """The pattern of any matrix's rows of at most `longest` entries, and which rows those are."""
    width = _first_width(size)
    hits = touches(np.arange(size) // width)
    rows, ranges = hits.tocoo().coords
    is_short = np.ones(hits.shape[0], bool)
    while True:
        is_short &= np.bincount(rows, minlength=len(is_short)) <= longest
        rows, ranges = rows[is_short[rows]], ranges[is_short[rows]]
        if width == 1:
            return _marks(rows, ranges, (len(is_short), size)), is_short
        width //= _SPLIT
        rows, ranges = _refine(touches, rows, ranges, width, np.ones(size, bool))


def _first_width(size: int) -> int:
    width = 1
    while width * _FIRST_RANGES < size:
        width *= _SPLIT
    return width


def _refine(
    touches: Touches, rows: np.ndarray, ranges: np.ndarray, width: int, is_open: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Split each row's ranges into parts of `width` columns, and keep the parts that it touches."""
    if not len(rows):
        return rows, ranges
    size = len(is_open)
    require(len(rows) * _SPLIT, "The search for a sparsity pattern")
    ranges = (ranges[:, None] * _SPLIT + np.arange(_SPLIT)).ravel()
    rows = np.repeat(rows, _SPLIT)
    rows, ranges = rows[ranges * width < size], ranges[ranges * width < size]
    colours = colour_columns(_marks(rows, ranges, (rows.max() + 1, -(-size // width))))
    hits = touches(np.where(is_open, colours[np.arange(size) // width], -1))
    hits.resize(hits.shape[0], colours.max() + 1)
    touched = hits[rows, colours[ranges]]
    return rows[touched], ranges[touched]


def find_labels(touches: Touches, labels: Int[np.ndarray, " size"]) -> Int[np.ndarray, " rows"]:
    """For each row of any matrix, the one label that it touches: -1 for none, -2 for several.

    This takes O(log labels) products: it asks for each digit of the label in turn.
    """
    found, place = np.zeros((), int), 1
    while True:
        hits = touches(np.where(labels >= 0, labels // place % _FIRST_RANGES, -1))
        counts = hits.sum(axis=1)
        digit = hits @ np.arange(hits.shape[1])
        found = np.where((counts > 1) | (found == -2), -2, found + place * digit)
        found = np.where(counts == 0, -1, found)
        place *= _FIRST_RANGES
        if place > labels.max():
            return found


def _marks(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)
