"""Pareto-smoothed importance weights, by which an approximation judges itself."""

from typing import NamedTuple

import numpy as np

FEWEST_DRAWS = 25


class Weights(NamedTuple):
    """Normalised log weights, and the shape of their tail."""

    log_weights: np.ndarray
    pareto_k: float

    @property
    def are_reliable(self) -> bool:
        return bool(self.pareto_k < min(0.7, 1 - 1 / np.log10(self.log_weights.size)))


def smoothed_weights(log_ratios: np.ndarray) -> Weights:
    """Smooth the log ratios of target to proposal density at draws from the proposal."""
    from arviz_stats.base import array_stats

    if np.ptp(log_ratios) < 1e-3:
        # The proposal is the target. Round-off has no tail, and ArviZ refuses to fit one.
        return Weights(np.full(log_ratios.shape, -np.log(log_ratios.size)), 0.0)
    with np.errstate(all="ignore"):
        # ArviZ expects log likelihoods, which are the negatives of their log ratios.
        log_weights, pareto_k = array_stats.psislw(-log_ratios.ravel())
    pareto_k = float(np.nan_to_num(pareto_k, nan=np.inf, posinf=np.inf))
    return Weights(log_weights.reshape(log_ratios.shape), pareto_k)
