"""Colour the columns of a sparse matrix, so that one product with each colour reveals them."""

import numpy as np
from jaxtyping import Int
from scipy import sparse


def colour_columns(
    pattern: sparse.sparray, wanted: sparse.sparray | None = None
) -> Int[np.ndarray, " columns"]:
    """Colour greedily, so that each wanted entry is the only one of its colour in its row.

    By default every entry of `pattern` is wanted.
    """
    marks = sparse.csc_array(pattern, dtype=np.int8)
    marks = sparse.csc_array(marks + (marks if wanted is None else wanted))
    starts, rows, is_wanted = (x.tolist() for x in (marks.indptr, marks.indices, marks.data > 1))
    # For each row, as bits: the colours that it holds, and those of its wanted entries.
    held, reserved = [0] * marks.shape[0], [0] * marks.shape[0]
    colours = np.zeros(marks.shape[1], np.int32)
    for column in range(marks.shape[1]):
        span = range(starts[column], starts[column + 1])
        taken = 0
        for k in span:
            taken |= held[rows[k]] if is_wanted[k] else reserved[rows[k]]
        free = ~taken & (taken + 1)
        colours[column] = free.bit_length() - 1
        for k in span:
            held[rows[k]] |= free
            if is_wanted[k]:
                reserved[rows[k]] |= free
    return colours


def colour_symmetric(
    pattern: sparse.csr_array,
) -> tuple[Int[np.ndarray, " size"], Int[np.ndarray, " entries"]]:
    """The colours, and where each stored entry lies among the flattened products.

    An entry is read from the shorter of its two rows, so a long row costs few colours.
    """
    size = pattern.shape[0]
    rank = np.diff(pattern.indptr).astype(np.int64) * size + np.arange(size)
    rows, columns = pattern.tocoo().coords
    is_read = rank[rows] <= rank[columns]
    wanted = sparse.csr_array((is_read, (rows, columns)), shape=pattern.shape)
    colours = colour_columns(pattern, wanted)
    rows, columns = np.where(is_read, [rows, columns], [columns, rows])
    return colours, colours[columns].astype(np.int64) * size + rows
