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
    width = 1
    while width * _FIRST_RANGES < size:
        width *= _SPLIT
    columns = np.arange(size)
    is_open = np.ones(size, bool)  # not yet read in full, as a row and so as a column
    found = []
    rows, ranges = touches(columns // width).tocoo().coords
    while width > 1:
        lengths = np.bincount(rows, minlength=size)
        long = longest_rows(lengths * _SPLIT)
        if len(long):
            labels = np.full(size, -1)
            labels[long] = np.arange(len(long))
            others, label = touches(labels).tocoo().coords
            found.append((others, long[label]))
            is_open[long] = False
        width //= _SPLIT
        require(len(rows) * _SPLIT, "The search for a sparsity pattern")
        ranges = (ranges[:, None] * _SPLIT + np.arange(_SPLIT)).ravel()
        rows = np.repeat(rows, _SPLIT)
        possible = is_open[rows] & (ranges * width < size)
        rows, ranges = rows[possible], ranges[possible]
        colours = colour_columns(_marks(rows, ranges, (size, -(-size // width))))
        hits = touches(np.where(is_open, colours[columns // width], -1))
        hits.resize(size, colours.max() + 1)
        touched = hits[rows, colours[ranges]] if len(rows) else np.zeros(0, bool)
        rows, ranges = rows[touched], ranges[touched]
    return symmetric_pattern(_marks(*np.hstack([(rows, ranges), *found]), (size, size)))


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
