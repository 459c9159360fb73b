"""Joint draws: smooth hyperparameters, and the latents given each of them."""

from typing import NamedTuple

import numpy as np

from numpyro_ode.infer.density import Evaluate
from numpyro_ode.infer.inla.cubature import far_apart
from numpyro_ode.infer.inla.designs import Design, nearest, whitened
from numpyro_ode.infer.inla.nodes import Expand, Node
from numpyro_ode.infer.inla.transport import Transport
from numpyro_ode.infer.search import Peak
from numpyro_ode.infer.workers import in_threads

_FIRST_NEW_NODES, _GROWTH = 6, 4
_REDRAWS = 30


class Tools(NamedTuple):
    evaluate: Evaluate
    expand: Expand
    transport: Transport
    peak: Peak


class Draws:
    """A draw borrows the nearest node's factorisation. Where that is too far, nodes are added.

    A draw keeps its noise from one node to the next, so the test of nearness selects nothing.

    Attributes:
        positions: The hyperparameters, then the latents.
        log_weights: For each draw and independent group of latents.
        redrawn: How many draws had no density at first.
    """

    def __init__(
        self, tools: Tools, design: Design, nodes: list[Node], count: int, rng: np.random.Generator
    ) -> None:
        self._tools, self._design = tools, design
        size = len(tools.peak.factor)
        self.positions = np.empty((count, size + len(nodes[0].mode)))
        # The latents hold their noise until they are placed.
        self._kept, self._latents = self.positions[:, :size], self.positions[:, size:]
        self._log_weights: list = [None] * count
        self._is_open, self._is_lost = np.ones(count, bool), np.zeros(count, bool)
        self.redrawn = 0
        rows = np.arange(count)
        for attempt in range(_REDRAWS):
            self._kept[rows] = design.quantiles(rng.uniform(size=(len(rows), size)))[0]
            self._latents[rows] = rng.standard_normal((len(rows), self._latents.shape[1]))
            self._is_open[rows], self._is_lost[rows] = True, False
            self._borrow(nodes, rows)
            budget = _FIRST_NEW_NODES
            while self._is_open.any():
                self._add_nodes(np.flatnonzero(self._is_open), budget)
                budget *= _GROWTH
            if not len(rows := np.flatnonzero(self._is_lost)):
                self.log_weights = np.array(self._log_weights)
                return
            self.redrawn += 0 if attempt else len(rows)
        raise ValueError("The model has no density at nearly all of the draws. Use `mcmc`.")

    def _borrow(self, nodes: list[Node], rows: np.ndarray) -> None:
        lenders = nearest(self._tools.peak, self._design.points, self._kept[rows])
        jobs = [
            (node, part)
            for i, node in enumerate(nodes)
            for part in self._chunks(rows[lenders == i])
        ]
        in_threads(lambda job: self._place(*job), jobs)

    def _add_nodes(self, rows: np.ndarray, budget: int) -> None:
        """Each new node lies at a draw, which it settles one way or the other."""
        evaluate, expand, _, peak = self._tools
        points, positions = self._design.points, self._kept[rows]
        # Where nodes serve only one or two draws each, a draw may as well have its own.
        budget = len(rows) if len(rows) < 3 * budget and budget > _FIRST_NEW_NODES else budget
        chosen, lenders = far_apart(whitened(peak, positions), np.ones(len(rows)), budget)
        starts = nearest(peak, points, positions[chosen])

        def serve(index: int) -> None:
            own, served = rows[chosen[index]], rows[lenders == index]
            point = evaluate(self._kept[own].copy(), points[starts[index]])
            if np.isfinite(point.log_density):
                node, _ = expand(point, False)
                for part in self._chunks(served):
                    self._place(node, part)
            if self._is_open[own]:
                self._is_open[own], self._is_lost[own] = False, True

        in_threads(serve, range(len(chosen)))

    def _place(self, node: Node, rows: np.ndarray) -> None:
        moved = self._tools.transport(node, self._kept[rows], self._latents[rows])
        is_near = moved.is_near | np.all(self._kept[rows] == np.asarray(node.position), axis=1)
        self._is_open[rows[is_near]] = False
        self._is_lost[rows[is_near]] = ~np.isfinite(moved.log_weight[is_near]).all(axis=1)
        self._latents[rows[is_near]] = moved.latents[is_near]
        for row, log_weight in zip(rows, moved.log_weight, strict=True):
            self._log_weights[row] = log_weight

    def _chunks(self, rows: np.ndarray) -> list[np.ndarray]:
        capacity = self._tools.transport.capacity
        return [rows[start : start + capacity] for start in range(0, len(rows), capacity)]
