"""The search for modes of a log density from several starts, with gradients alone."""

import functools
from typing import NamedTuple

import numpy as np

from numpyro_ode.infer.climb import climb
from numpyro_ode.infer.density import Evaluate, Point
from numpyro_ode.infer.layout import Layout
from numpyro_ode.infer.starts import Starts
from numpyro_ode.infer.warn import warn
from numpyro_ode.infer.workers import in_threads, on_all_hosts
from numpyro_ode.words import in_words

# The step of the differences that give the curvature, in standard deviations.
_STEP = 0.01
# A search that ends this far below the best is taken to have found no mass.
_NEGLIGIBLE = 25.0
_MOST_EXAMINED = 6
_REAL_MASS = 0.01
# Beyond this many unknowns, a dense curvature would cost more than the warm-up that it shortens.
_LARGEST_EXAMINED = 150


class Peak(NamedTuple):
    """Where a search ended. If that is a mode, its covariance is `factor @ factor.T`.

    Otherwise `doubtful` marks the columns of `factor` along which the density is flat or rising.
    """

    point: Point
    factor: np.ndarray
    doubtful: np.ndarray

    @property
    def is_mode(self) -> bool:
        return not self.doubtful.any()

    @property
    def log_volume(self) -> float:
        """The log of the Gaussian's integral, when its height is one."""
        return len(self.factor) / 2 * np.log(2 * np.pi) + np.linalg.slogdet(self.factor)[1]

    def distance(self, position: np.ndarray) -> float:
        """How many standard deviations away a position is."""
        offset = position - self.point.position
        return float(np.linalg.norm(np.linalg.solve(self.factor, offset)))


class Survey(NamedTuple):
    """The modes of real mass, heaviest first, with their shares of it.

    `stray` is the highest end that is no mode, if it is as high as they are. `unsettled` are the
    starts of the searches that found no mode, those that got highest first.
    """

    modes: list[Peak]
    shares: np.ndarray
    stray: Peak | None
    unsettled: list[Point]


def survey(evaluate: Evaluate, starts: Starts, *, precise: bool) -> Survey:
    """Climb from every start, and examine the distinct ends that are high enough to matter."""
    climb_roughly = functools.partial(climb, evaluate, factor=starts.scale, gain=0.02, steps=150)
    climbs = zip(starts.points, on_all_hosts(climb_roughly, starts.points), strict=True)
    ranked = sorted(climbs, key=lambda pair: -pair[1].log_density)
    if not precise and len(starts.scale) > _LARGEST_EXAMINED:
        return Survey([], np.zeros(0), None, [start for start, _ in ranked])
    modes: list[Peak] = []
    strays: list[Peak] = []
    unsettled: list[Point] = []
    examined = 0
    for start, end in ranked:
        if modes and end.log_density < modes[0].point.log_density - _NEGLIGIBLE:
            break
        if any(_belongs(end, mode) for mode in modes):
            continue
        if len(strays) >= 2 and not _is_level(end, starts.scale):
            unsettled.append(start)
        elif examined < _MOST_EXAMINED:
            examined += 1
            if end.inner is not None:  # The latents may have been led into a poor mode on the way.
                end = max(end, evaluate(end.position), key=lambda point: point.log_density)
            # A second mode is claimed only once the search has fully converged on it.
            peak = examine(evaluate, end, starts.scale, precise=precise or bool(modes))
            if not peak.is_mode:
                strays.append(peak)
                unsettled.append(start)
            elif not any(
                _belongs(peak.point, mode) or _belongs(mode.point, peak) for mode in modes
            ):
                modes.append(peak)
    stray = max(strays, key=lambda peak: peak.point.log_density, default=None)
    if not modes:
        return Survey([], np.zeros(0), stray, [start for start, _ in ranked])
    if stray and stray.point.log_density < max(mode.point.log_density for mode in modes) - 3:
        stray, unsettled = None, []
    log_masses = np.array([mode.point.log_density + mode.log_volume for mode in modes])
    shares = np.exp(log_masses - np.logaddexp.reduce(log_masses))
    highest = np.argmax([mode.point.log_density for mode in modes])
    order = [
        i for i in np.argsort(-shares) if shares[i] >= _REAL_MASS or (precise and i == highest)
    ]
    return Survey([modes[i] for i in order], shares[order], stray, unsettled)


def warn_of_modes(layout: Layout, found: Survey, consequence: str) -> None:
    if len(found.modes) > 1:
        first, second = found.modes[:2]
        gaps = np.abs(first.point.position - second.point.position)
        gaps /= np.linalg.norm(first.factor, axis=1)
        shares = in_words(f"{share:.0%}" for share in found.shares)
        warn(
            f"The posterior has at least {len(found.modes)} modes, with about {shares} of the "
            f"mass. They differ in {layout.describe(gaps >= min(gaps.max(), 2))}. {consequence} "
            "Order or constrain the parameters, or use priors that rule out the unwanted modes."
        )


def examine(evaluate: Evaluate, point: Point, scale: np.ndarray, *, precise: bool) -> Peak:
    """Measure the curvature, climb on in the coordinates that it whitens, and repeat until level.

    Differences are accurate only once their steps suit the density's own scale in each direction.
    A `precise` mode must show that they do, and that a longer step gives the same curvature.
    """
    factor = np.diag(scale * 0.01)
    for attempt in range(8 if precise else 3):
        bend = functools.partial(_bend, evaluate, point, central=attempt > 0)
        with np.errstate(all="ignore"):
            hessian = (
                np.reshape(on_all_hosts(bend, _STEP * factor.T), factor.shape) @ factor / _STEP
            )
        hessian = np.nan_to_num(hessian, posinf=0, neginf=0)
        curvatures, axes = np.linalg.eigh(hessian / 2 + hessian.T / 2)
        factor = factor @ axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-8))
        slope = factor.T @ point.gradient
        doubtful = (curvatures < 1e-8) | (np.abs(slope) > (0.002 if precise else 0.2))
        if precise:
            doubtful |= (np.abs(curvatures - 1) > 0.9) | (attempt == 0)
        if precise and not doubtful.any():
            # One Newton step gives the last digits.
            steps = 3 * _STEP * factor.sum(axis=1), factor @ slope
            further, polished = in_threads(functools.partial(_step, evaluate, point), steps)
            if np.isfinite(further.log_density):
                bent = factor.T @ (point.gradient - further.gradient) / (3 * _STEP)
                doubtful = np.abs(bent - 1) > 0.3
            point = polished if np.isfinite(polished.log_density) else point
            break
        if not doubtful.any():
            break
        point = _climb_on(evaluate, point, factor, gain=1e-4 if precise else 0.02)
    return Peak(point, factor, doubtful)


def _step(evaluate: Evaluate, point: Point, step: np.ndarray) -> Point:
    return evaluate(point.position + step, point)


def _climb_on(evaluate: Evaluate, point: Point, factor: np.ndarray, gain: float) -> Point:
    newton = factor.T @ point.gradient
    if np.linalg.norm(newton) < 0.1:
        # A gain this small can drown in a solver's error, while the gradient still shows the way.
        moved = _step(evaluate, point, factor @ newton)
        if np.isfinite(moved.log_density) and moved.log_density > point.log_density - 0.01:
            return moved
    return climb(evaluate, point, factor, gain, steps=300)


def _bend(evaluate: Evaluate, point: Point, step: np.ndarray, *, central: bool) -> np.ndarray:
    """The negative Hessian times `step`, by differences of the gradient."""
    for share in 0.01 ** np.arange(4):  # Shorter steps, if the density ends close by.
        ahead = _step(evaluate, point, share * step)
        behind = _step(evaluate, point, -share * step) if central else point
        if np.isfinite(ahead.log_density + behind.log_density):
            return (behind.gradient - ahead.gradient) / (2 * share if central else share)
    return np.zeros_like(step)


def _belongs(point: Point, mode: Peak) -> bool:
    return mode.distance(point.position) < 1.5


def _is_level(point: Point, scale: np.ndarray) -> bool:
    return bool(np.max(np.abs(point.gradient * scale)) < 3)
