"""The sampler's metric: a scale for each coordinate, corrected along a few directions."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

_RIDGE = 1e-6


class Metric(NamedTuple):
    """The factor `diag(scale) @ (I + axes @ diag(stretch - 1) @ axes.T)` of a covariance."""

    scale: Float[Any, " size"]
    axes: Float[Any, "size rank"]
    stretch: Float[Any, " rank"]

    def times(self, vector: Any) -> Any:
        return self.scale * self._stretched(vector)

    def transpose_times(self, vector: Any) -> Any:
        return self._stretched(self.scale * vector)

    def _stretched(self, vector: Any) -> Any:
        return vector + ((vector @ self.axes) * (self.stretch - 1)) @ self.axes.T

    def padded(self, size: int) -> "Metric":
        """The metric with further coordinates, which are independent and of unit scale."""
        extra = size - len(self.scale)
        scale = np.append(self.scale, np.ones(extra))
        return Metric(scale, np.pad(self.axes, [(0, extra), (0, 0)]), self.stretch)

    @classmethod
    def diagonal(cls, scale: np.ndarray, rank: int) -> "Metric":
        return cls(scale, np.zeros((len(scale), rank)), np.ones(rank))

    @classmethod
    def from_factor(cls, factor: np.ndarray, rank: int) -> "Metric":
        """The metric for the covariance `factor @ factor.T`."""
        # The geometric mean of the marginal and conditional scales, as `from_draws` would find.
        scale = np.sqrt(
            np.linalg.norm(factor, axis=1) / np.linalg.norm(np.linalg.inv(factor), axis=0)
        )
        axes, stretch, _ = np.linalg.svd(factor / scale[:, None])
        return cls._truncated(scale, axes, stretch, rank)

    @classmethod
    def from_draws(cls, draws: np.ndarray, gradients: np.ndarray, rank: int) -> "Metric":
        """The metric of least Fisher divergence, from centred draws and their centred gradients.

        Its covariance is the geometric mean of the draws' and the inverse of the gradients'. That
        is exact for a Gaussian as soon as there are more draws than dimensions, however poorly
        they mix. The estimator is nutpie's, which BlackJAX has as `fisher_score_low_rank`.
        """
        scale = fisher_scale(draws, gradients)
        draws, gradients = draws / scale, gradients * scale
        count, size = draws.shape
        basis = np.eye(size)
        if 2 * count < size:
            basis = np.linalg.qr(np.vstack([draws, gradients]).T)[0]
            draws, gradients = draws @ basis, gradients @ basis
        ridge = _RIDGE * np.eye(basis.shape[1])
        spread, information = (
            draws.T @ draws / count + ridge,
            gradients.T @ gradients / count + ridge,
        )
        root, inverse_root = _power(information, 0.5), _power(information, -0.5)
        covariance = inverse_root @ _power(root @ spread @ root, 0.5) @ inverse_root
        variances, axes = np.linalg.eigh(covariance)
        return cls._truncated(scale, basis @ axes, np.sqrt(np.maximum(variances, 1e-16)), rank)

    @classmethod
    def _truncated(
        cls, scale: np.ndarray, axes: np.ndarray, stretch: np.ndarray, rank: int
    ) -> "Metric":
        keep = np.argsort(-np.abs(np.log(stretch)))[:rank]
        metric = cls.diagonal(scale, rank)
        metric.axes[:, : len(keep)], metric.stretch[: len(keep)] = axes[:, keep], stretch[keep]
        return metric


def fisher_scale(draws: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """The best scale for each coordinate alone, bounded where the gradient is constant."""
    spread, steepness = draws.std(axis=0), gradients.std(axis=0)
    with np.errstate(all="ignore"):
        return np.fmin(np.sqrt(spread / steepness), 100 * spread)


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-16 * values[-1]) ** exponent @ vectors.T
