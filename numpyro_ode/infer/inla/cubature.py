"""Small sets of points that stand for a distribution."""

import itertools

import numpy as np
import scipy.linalg
from scipy.optimize import nnls
from scipy.stats import qmc

from numpyro_ode.infer.inla.axes import Rows

# A composite design's corners lie at this many sds along each axis, as in R-INLA.
_CORNER = 1.1
_MOST_AXES_RESOLVED = 8


def central_composite(size: int) -> tuple[Rows, np.ndarray]:
    """The centre, a fractional factorial and the axes, weighted to suit a standard normal.

    The factorial has resolution V up to 8 axes, and beyond that IV, which grows only linearly.
    """
    words = 3 if size <= _MOST_AXES_RESOLVED else 2
    # Walsh functions multiply by XOR. No column may be a product of so few others.
    products: list[set[int]] = [{0} for _ in range(words + 1)]
    columns = []
    for _ in range(size):
        column = next(c for c in itertools.count() if c not in products[-1])
        columns.append(column)
        for count in range(words, 0, -1):
            products[count] |= {column ^ product for product in products[count - 1]}
    corners = scipy.linalg.hadamard(2 ** columns[-1].bit_length())[:, columns]
    stars = np.sqrt(size) * np.vstack([np.eye(size), -np.eye(size)])
    outer = _CORNER * np.unique(np.vstack([corners, stars]), axis=0)
    weights = np.append(1 - _CORNER**-2, np.full(len(outer), _CORNER**-2 / len(outer)))
    return np.vstack([np.zeros(size), outer]), weights


def thinned(nodes: Rows, weights: np.ndarray, degree: int) -> np.ndarray:
    """Weights with the same moments up to `degree`, and no more nonzeros than moments."""
    powers = itertools.product(range(degree + 1), repeat=nodes.shape[1])
    moments = np.array([np.prod(nodes**p, axis=1) for p in powers if sum(p) <= degree]) * weights
    moments /= np.abs(moments).sum(axis=1, keepdims=True) + 1e-300
    kept = weights * nnls(moments, moments.sum(axis=1), maxiter=100 * len(weights))[0]
    return kept / kept.sum()


def evenly(size: int, count: int) -> Rows:
    """Fixed points that fill the unit cube. `count` is a power of two."""
    if not size:
        return np.zeros((count, 0))
    # One point then lies at the middle of each of `count` slices along every axis.
    return (np.floor(count * qmc.Sobol(size, rng=0).random(count)) + 0.5) / count


def far_apart(points: Rows, weights: np.ndarray, count: int) -> tuple[list[int], np.ndarray]:
    """Up to `count` of the points, chosen greedily to cover them all, and each one's nearest."""
    chosen: list[int] = []
    nearest, gaps = np.zeros(len(points), int), np.full(len(points), 1e100)
    while len(chosen) < count and np.any(weights * gaps):
        chosen.append(int(np.argmax(weights * gaps)))
        distances = np.sum((points - points[chosen[-1]]) ** 2, axis=1)
        nearest[distances < gaps] = len(chosen) - 1
        gaps = np.minimum(gaps, distances)
    return chosen, nearest
