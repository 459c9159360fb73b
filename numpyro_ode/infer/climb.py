"""L-BFGS ascent, driven from Python over the compiled gradient.

A compiled search would compile the model's gradient once more, which takes several times as long
as all the searches together.
"""

import numpy as np
from scipy.linalg.blas import dtrsv

from numpyro_ode.infer.density import Evaluate, Point

_MEMORY = 40


def climb(evaluate: Evaluate, point: Point, factor: np.ndarray, gain: float, steps: int) -> Point:
    """Climb until less than `gain` is both promised and, in the last few steps, achieved.

    `factor`, a vector or a matrix, gives directions of about unit scale.
    """
    times = np.matmul if factor.ndim == 2 else np.multiply
    slope = times(factor.T, point.gradient)
    moves = changes = np.zeros((0, len(slope)))
    heights, reach = [point.log_density], 1.0
    with np.errstate(all="ignore"):
        for _ in range(steps):
            direction = _direction(slope, moves, changes)
            promised = direction @ slope / 2
            achieved = heights[-1] - heights[max(len(heights) - 4, 0)]
            if not promised > (gain / 10 if achieved < gain else gain / 1000):
                break
            # A leap into the tails is slow to solve there, and may land in another basin.
            length = min(1.0, reach / np.max(np.abs(direction)))
            length, moved = _along(evaluate, point, times(factor, direction), length)
            if not length:
                break
            move, old_slope = length * direction, slope
            point, slope = moved, times(factor.T, moved.gradient)
            heights.append(point.log_density)
            reach = max(1.0, 2 * np.max(np.abs(move)))
            if 0 < move @ (old_slope - slope) < np.inf:
                moves = np.vstack([moves[-_MEMORY:], move])
                changes = np.vstack([changes[-_MEMORY:], old_slope - slope])
    return point


def _direction(slope: np.ndarray, moves: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The two-loop recursion of L-BFGS, with each loop as one triangular solve."""
    if not len(moves):
        return slope
    bends = moves @ changes.T
    first = dtrsv(bends, moves @ slope)
    rest = bends[-1, -1] / (changes[-1] @ changes[-1]) * (slope - first @ changes)
    return rest + dtrsv(bends, np.diag(bends) * first - changes @ rest, trans=1) @ moves


def _along(
    evaluate: Evaluate, start: Point, line: np.ndarray, length: float
) -> tuple[float, Point]:
    """A step that meets the weak Wolfe conditions, or at least rises. Its length is 0 if none."""
    slope = start.gradient @ line
    found, too_long = (0.0, start), False
    for _ in range(16):
        point = evaluate(start.position + length * line, start)
        rise = point.log_density - start.log_density
        if rise > max(1e-4 * length * slope, found[1].log_density - start.log_density):
            found = length, point
            if too_long or point.gradient @ line < 0.9 * slope:
                break
            length *= 4
        elif found[0]:
            break
        else:
            too_long = True
            length *= np.clip(length * slope / (2 * (length * slope - rise)), 0.1, 0.5)
    return found
