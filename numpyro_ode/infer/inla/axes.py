"""Coordinates in which the hyperparameters' posterior is close to a standard normal."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from numpyro_ode.infer.density import Evaluate, Point
from numpyro_ode.infer.workers import on_all_hosts

type Rows = Float[np.ndarray, "... size"]

# In standard deviations: where each side's stretch is measured, and the width of their join.
_REACH = 2.0


class Axes(NamedTuple):
    """position = origin + factor @ z, where z = stretch * u + skew * (sqrt(u^2 + 4) - 2).

    Each side of an axis has its own scale. They join smoothly, or a grid would converge slowly.
    """

    origin: Point
    factor: np.ndarray
    stretch: np.ndarray
    skew: np.ndarray

    @classmethod
    def measure(cls, evaluate: Evaluate, origin: Point, factor: np.ndarray) -> "Axes":
        below, above = signed_roots(evaluate, origin, factor)
        determinant = above * _bend(below) - below * _bend(above)
        stretch = _REACH * (_bend(below) + _bend(above)) / determinant
        skew = -_REACH * (above + below) / determinant
        return cls(origin, factor, stretch, np.clip(skew, -0.7 * stretch, 0.7 * stretch))

    def place(self, u: Rows) -> Rows:
        return self.origin.position + (self.stretch * u + self.skew * _bend(u)) @ self.factor.T

    def log_jacobian(self, u: Rows) -> np.ndarray:
        return np.linalg.slogdet(self.factor)[1] + np.log(self._slopes(u)).sum(axis=-1)

    def gradient(self, u: Rows, gradient: Rows) -> Rows:
        """Of the log density in `u`, from its gradient in the position."""
        bending = self.skew * _REACH**2 / np.hypot(u, _REACH) ** 3
        return gradient @ self.factor * self._slopes(u) + bending / self._slopes(u)

    def _slopes(self, u: Rows) -> Rows:
        return self.stretch + self.skew * u / np.hypot(u, _REACH)


def _bend(u: Rows) -> Rows:
    return np.hypot(u, _REACH) - _REACH


def signed_roots(evaluate: Evaluate, origin: Point, directions: np.ndarray) -> np.ndarray:
    """Where a standard normal falls as far as the density does, two steps along each column."""
    positions = origin.position + _REACH * np.vstack([-directions.T, directions.T])
    points = on_all_hosts(lambda position: evaluate(position, origin), positions)
    drops = origin.log_density - np.array([point.log_density for point in points])
    return np.sqrt(np.clip(2 * drops, 0.5, 16)).reshape(2, -1) * [[-1], [1]]


def least_gaussian_first(evaluate: Evaluate, origin: Point, covariance: np.ndarray) -> np.ndarray:
    """A Cholesky factor in that order of the hyperparameters.

    A long tail, such as a log scale's, then lies along one axis and is not shared among many.
    """
    roots = signed_roots(evaluate, origin, covariance / np.sqrt(np.diag(covariance)))
    order = np.argsort(-np.abs(np.log(np.abs(roots) / _REACH)).sum(axis=0), kind="stable")
    return np.linalg.cholesky(covariance[order][:, order])[np.argsort(order)]
