"""The neighbours of regions on a map, and the intrinsic precision that they define."""

import numbers
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from numpyro_ode.fields.constants import remembered, symmetric
from numpyro_ode.fields.precision import Factored, Precision
from numpyro_ode.fields.subspace import Normals
from numpyro_ode.linalg.memory import require


class Graph:
    """An undirected graph. The fields make one themselves from either of these forms.

    Args:
        neighbours: An integer array of shape (edges, 2), with nodes numbered from zero, that
            lists each edge once or else each in both directions. Or a symmetric SciPy or dense
            adjacency matrix, whose entries may be weights.
        size: The number of nodes. For a list of edges, the default is the highest node plus one.
    """

    def __init__(self, neighbours: Any, size: int | None = None) -> None:
        if size is not None and not (isinstance(size, numbers.Integral) and size > 0):
            raise ValueError(f"`size` must be a positive integer, but it is {size!r}.")
        if not sparse.issparse(neighbours):
            neighbours = np.asarray(neighbours)
        is_list = not sparse.issparse(neighbours) and neighbours.shape[1:] == (2,)
        if not is_list and neighbours.shape[:1] != neighbours.shape[1:]:
            raise ValueError(
                "A graph must be an array of shape (edges, 2) or a square adjacency matrix, but "
                f"its shape is {neighbours.shape}."
            )
        adjacency = _from_edges(neighbours, size) if is_list else symmetric(neighbours, "graph")
        self.adjacency: sparse.csr_array = adjacency
        self.size: int = adjacency.shape[0]
        if size not in (None, self.size):
            raise ValueError(f"`size` is {size}, but the adjacency matrix has {self.size} rows.")
        if adjacency.diagonal().any():
            raise ValueError(f"Node {adjacency.diagonal().nonzero()[0][0]} is its own neighbour.")
        if (adjacency.data < 0).any():
            raise ValueError("The graph has negative weights. Pass the adjacency matrix itself.")


def _from_edges(edges: np.ndarray, size: int | None) -> sparse.csr_array:
    if edges.dtype.kind not in "iuf" or not np.all(np.isfinite(edges) & (edges == edges.round())):
        raise ValueError("A list of edges must hold whole numbers, which are nodes.")
    if size is None and not np.any(edges <= 0):
        raise ValueError(
            "No edge has node 0. Nodes are numbered from zero, so subtract 1 if these start at 1. "
            "If node 0 is an island, pass `Graph(edges, size)`."
        )
    size = size or int(edges.max()) + 1
    if (stray := (edges < 0) | (edges >= size)).any():
        raise ValueError(
            f"An edge has node {edges[stray][0]:.0f}, but the nodes are 0 to {size - 1}."
        )
    require(size, "The graph")
    directed = sparse.csr_array((np.ones(len(edges)), edges.T.astype(int)), shape=(size, size))
    rows, columns = directed.tocoo().coords
    if (repeated := directed.data > 1).any():
        raise ValueError(f"The edge ({rows[repeated][0]}, {columns[repeated][0]}) is listed twice.")
    adjacency = sparse.csr_array(directed + directed.T)
    is_paired = (adjacency[rows, columns] == 2) & (rows != columns) if len(rows) else rows > 0
    if is_paired.any() and not is_paired.all():
        i, j = rows[~is_paired][0], columns[~is_paired][0]
        raise ValueError(
            f"The graph is asymmetric: it lists some edges in both directions, but ({i}, {j}) "
            f"without ({j}, {i})."
        )
    return adjacency.sign()


class Laplacian:
    """Q = degrees - adjacency, on the fields that sum to zero in each connected component.

    An island has no constraint, and a precision of one. The scaled Q is multiplied in each
    component by the geometric mean of its variances, which is `inflation` at its nodes.
    """

    def __init__(self, adjacency: sparse.csr_array) -> None:
        self.size = adjacency.shape[0]
        self._labels = csgraph.connected_components(adjacency, directed=False)[1]
        self._sizes = np.bincount(self._labels)
        joined = np.flatnonzero(self._sizes > 1)
        require(len(joined) * self.size, f"A constraint for each of {len(joined):,} components")
        rows = (self._labels == joined[:, None]) / np.sqrt(self._sizes[joined, None])
        self.normals = Normals(rows, (self.size,))
        degrees = adjacency.sum(axis=1)
        matrix = sparse.diags_array(np.where(degrees > 0, degrees, 1.0)) - adjacency
        self.precision = Precision((sparse.csr_array(matrix),), self.normals)

    @cached_property
    def factored(self) -> Factored:
        return self.precision.factored()

    @cached_property
    def inflation(self) -> np.ndarray:
        logs = np.bincount(self._labels, np.log(self.factored.variances)) / self._sizes
        return np.exp(logs)[self._labels]

    @cached_property
    def log_inflation(self) -> float:
        """What scaling adds to the log determinant."""
        return float(np.log(self.inflation) @ (1 - 1 / self._sizes[self._labels]))

    def log_blend(self, odds: float) -> float:
        """log det(I + odds G), where G is the covariance of the scaled field."""
        shifted = self.precision.factored(odds / self.inflation)
        return shifted.logdet - self.factored.logdet


_laplacian = remembered(Laplacian)


def laplacian_of(graph: Any) -> Laplacian:
    return _laplacian((graph if isinstance(graph, Graph) else Graph(graph)).adjacency)
