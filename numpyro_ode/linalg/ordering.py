"""An order of elimination that keeps a Cholesky factor sparse, and the factor's pattern."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy import sparse
from scipy.sparse import linalg as sparse_linalg

from numpyro_ode.linalg.memory import require


class Tree(NamedTuple):
    """`parents` and `reaches` number the columns in the order of their elimination."""

    rank: Int[np.ndarray, " size"]  # when each column is eliminated
    parents: list[int]  # -1 at a root
    reaches: list[np.ndarray]  # the sorted rows below the diagonal in each column of the factor

    @property
    def work(self) -> int:
        return sum(len(reach) ** 2 for reach in self.reaches)


def elimination_tree(pattern: sparse.csr_array) -> Tree:
    """Order by minimum degree, unless the given order or its reverse takes less work.

    They do for crossed effects, where it is best to eliminate the whole of one factor first.
    """
    best = _eliminate(pattern, _minimum_degree(pattern), np.inf)
    assert best is not None
    natural = np.arange(pattern.shape[0])
    for rank in (natural, natural[::-1]):
        best = _eliminate(pattern, rank, 0.8 * best.work) or best
    return best


def _minimum_degree(pattern: sparse.csr_array) -> np.ndarray:
    """Dense rows go last: among the others they would make the search take quadratic time."""
    lengths = np.diff(pattern.indptr)
    is_dense = lengths > max(10 * np.sqrt(len(lengths)), lengths.min())
    rank = np.cumsum(is_dense) + np.sum(~is_dense) - 1
    pattern = pattern[~is_dense][:, ~is_dense]
    # SciPy offers this order only as part of a factorisation, so ask for a trivial one.
    dominant = sparse.csc_array(pattern + sparse.diags_array(np.diff(pattern.indptr), dtype=float))
    options = {"SymmetricMode": True}
    rank[~is_dense] = sparse_linalg.spilu(
        dominant, drop_tol=1, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options
    ).perm_c
    return rank


def _eliminate(pattern: sparse.csr_array, rank: np.ndarray, budget: float) -> Tree | None:
    order = np.argsort(rank)
    lower = sparse.tril(pattern[order][:, order], k=-1, format="csc")
    lower.sort_indices()
    inherited: list[list[np.ndarray]] = [[] for _ in order]
    tree, entries = Tree(rank, [], []), 0
    for column, parts in enumerate(inherited):
        reach = lower.indices[lower.indptr[column] : lower.indptr[column + 1]]
        if parts:
            reach = np.unique(np.concatenate([reach, *parts]))
        if len(reach) > 1:
            inherited[reach[0]].append(reach[1:])
        tree.parents.append(int(reach[0]) if len(reach) else -1)
        tree.reaches.append(reach)
        budget -= len(reach) ** 2
        if budget < 0:
            return None
        entries += len(reach)
        require(entries, "The sparse Cholesky factor")
    return tree
