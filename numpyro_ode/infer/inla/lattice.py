"""The hyperparameters' density on a regular grid along some axes, and between its nodes."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from numpyro_ode.infer.density import Evaluate, Point
from numpyro_ode.infer.inla.axes import Axes, Rows
from numpyro_ode.infer.workers import on_all_hosts

type Index = tuple[int, ...]

# By the number of axes.
_MOST_NODES = {1: 400, 2: 6000, 3: 30_000}
_MOST_CELLS = 500_000
_CELLS_A_STEP = {1: 32, 2: 12, 3: 6}
_HALVINGS = 2
_TOLERATED_DEFECT = 0.05


class Mesh(NamedTuple):
    """The step in standard deviations, and how far the log density falls before the grid ends."""

    step: float
    depth: float


class Endless(Exception):
    """The density doesn't fall away. The argument is the farthest position reached."""


class Lattice:
    """Nodes at `step` times integer `indices` along the axes `along`, with the others at zero."""

    def __init__(
        self, axes: Axes, along: Sequence[int], step: float, points: dict[Index, Point]
    ) -> None:
        self.step, self.points = step, list(points.values())
        self.indices = np.array(list(points))
        whole = self.step * self.indices @ np.eye(len(axes.factor))[along]
        log_densities = np.array([point.log_density for point in self.points])
        gradients = np.array([point.gradient for point in self.points])
        self.logs = log_densities + axes.log_jacobian(whole)
        self.slopes = axes.gradient(whole, gradients)[:, along]
        self.weights = softmax(self.logs)

    @property
    def nodes(self) -> Rows:
        return self.step * self.indices

    @property
    def log_integral(self) -> float:
        return float(logsumexp(self.logs) + self.indices.shape[1] * np.log(self.step))

    @property
    def defect(self) -> float:
        """The grid's error in E[(u - mean) grad log p] = -I, which is far above that in moments."""
        centred = self.nodes - self.weights @ self.nodes
        products = self.weights * centred.T @ self.slopes
        return float(np.max(np.abs(np.diag(products) + 1)))

    def quantiles(self, uniforms: Rows) -> tuple[Rows, np.ndarray]:
        """Map the unit cube to the interpolated density, an axis at a time. Gives its log too."""
        corner, width, masses, log_total = self._cells
        cell, places = np.zeros(len(uniforms), int), []
        for axis, length in enumerate(masses.shape):
            shares = masses.sum(axis=tuple(range(axis + 1, masses.ndim))).reshape(-1, length)
            shares = shares / np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
            # With each row's sums offset by its number, one search serves all rows.
            ends = (
                np.minimum(np.cumsum(shares, axis=1), 1) + np.arange(len(shares))[:, None]
            ).ravel()
            wanted = cell + np.clip(uniforms[:, axis], 1e-9, 1 - 1e-9)
            cell = np.searchsorted(ends, wanted)
            places.append(cell % length + 1 - (ends[cell] - wanted) / shares.ravel()[cell])
        u = corner + width * np.transpose(places)
        return u, self._interpolate(u / self.step) - log_total

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest index of a box around the nodes, and the node at each place in it, or -1."""
        low = self.indices.min(axis=0) - 1
        table = np.full(self.indices.max(axis=0) + 2 - low, -1)
        table[*(self.indices - low).T] = np.arange(len(self.indices))
        return low, table

    @cached_property
    def _cells(self) -> tuple[np.ndarray, float, np.ndarray, float]:
        """The lowest corner, width and shares of much smaller cells, and their log mass."""
        low, table = self._table
        spans = np.array(table.shape) - 1
        affordable = int((_MOST_CELLS / np.prod(spans)) ** (1 / len(low)))
        # An even number, so that no cell straddles the edge of a failed node's own square.
        parts = int(np.clip(affordable // 2 * 2, 2, _CELLS_A_STEP[len(low)]))
        centres = low + (np.indices(spans * parts).reshape(len(low), -1).T + 0.5) / parts
        logs, width = self._interpolate(centres), self.step / parts
        log_total = logsumexp(logs) + len(low) * np.log(width)
        return self.step * low, width, softmax(logs).reshape(spans * parts), log_total

    def _interpolate(self, steps: Rows) -> np.ndarray:
        """A multilinear blend of f + grad f . offset / 2, which is exact for quadratics.

        Here f is the log ratio to a standard normal, so that it can be carried past the last
        nodes. Beside a cliff the blend overshoots, and is held near the best corner's value.
        """
        low, table = self._table
        at = np.clip(steps - low, 0, np.array(table.shape) - 1 - 1e-9)
        is_good = np.append(np.isfinite(self.logs), False)
        ratios = np.where(is_good[:-1], self.logs + np.sum(self.nodes**2, axis=1) / 2, 0)
        slopes = self.slopes + self.nodes
        total, weights, best = np.zeros(len(at)), np.zeros(len(at)), np.full(len(at), -np.inf)
        for side in itertools.product((0, 1), repeat=len(low)):
            corner = at.astype(int) + side
            node, offset = table[*corner.T], at - corner
            weight = np.prod(1 - np.abs(offset), axis=1) * is_good[node]
            total += weight * (ratios[node] + self.step * np.sum(offset * slopes[node], axis=1) / 2)
            weights += weight
            best = np.where(is_good[node], np.maximum(best, self.logs[node]), best)
        nearest = table[*np.rint(at).astype(int).T]
        is_known = np.where(nearest < 0, weights > 0, is_good[nearest])
        logs = total / np.where(is_known, weights, 1) - np.sum((self.step * steps) ** 2, 1) / 2
        return np.where(is_known, np.minimum(logs, best + len(low) / 2), -np.inf)


def explore(evaluate: Evaluate, axes: Axes, along: Sequence[int], mesh: Mesh) -> Lattice:
    """Spread from the mode while there is mass, and halve the step while it is too coarse."""
    step, known = mesh.step, {(0,) * len(along): axes.origin}
    lattice = _spread(evaluate, axes, along, Mesh(step, mesh.depth), known)
    for _ in range(_HALVINGS):
        is_affordable = 2 ** len(along) * len(known) < _MOST_NODES[len(along)] / 2
        if lattice.defect < _TOLERATED_DEFECT or not is_affordable:
            break
        step, known = step / 2, {tuple(2 * i for i in at): point for at, point in known.items()}
        lattice = _spread(evaluate, axes, along, Mesh(step, mesh.depth + 2), known)
    return lattice


def _spread(
    evaluate: Evaluate, axes: Axes, along: Sequence[int], mesh: Mesh, known: dict[Index, Point]
) -> Lattice:
    """Adds to `known`."""
    moves = np.vstack([np.eye(len(along), dtype=int), -np.eye(len(along), dtype=int)])
    embedding, done = mesh.step * np.eye(len(axes.factor))[along], 0

    def visit(job: tuple[Index, Index]) -> Point:
        index, parent = job
        near, behind = known[parent], known.get(tuple(2 * np.array(parent) - index))
        if behind and near.inner is not None and np.isfinite(behind.log_density):
            # The search for the latents starts in line with the last two modes.
            ahead = near._replace(inner=2 * near.inner - behind.inner)
            if np.isfinite((point := evaluate(axes.place(index @ embedding), ahead)).log_density):
                return point
        return evaluate(axes.place(index @ embedding), near)

    while True:
        lattice = Lattice(axes, along, mesh.step, known)
        # Far nodes count for more in a variance, so a long tail is followed further down.
        heights = lattice.logs + np.log1p(np.sum(lattice.nodes**2, axis=1))
        inside = done + np.flatnonzero(heights[done:] > lattice.logs.max() - mesh.depth)
        jobs = {
            index: tuple(lattice.indices[node].tolist())
            for node in inside
            for index in map(tuple, (lattice.indices[node] + moves).tolist())
            if index not in known
        }
        if not jobs:
            return lattice
        if len(known) + len(jobs) > _MOST_NODES[len(along)]:
            raise Endless(lattice.points[inside[-1]].position)
        done = len(known)
        known.update(zip(jobs, on_all_hosts(visit, jobs.items()), strict=True))
