"""Where the chains start, and the warm-up that they share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numpyro_ode.infer.climb import Evaluate
from numpyro_ode.infer.density import Point, random_keys
from numpyro_ode.infer.metric import Metric, fisher_scale
from numpyro_ode.infer.nuts import Chain, Draws, Sampler
from numpyro_ode.infer.search import Peak, Survey
from numpyro_ode.infer.starts import Starts

_SETTLING = 10
_FIRST_WINDOW = 25
_STEP_WINDOW = 40
_LONGEST = 1000
_TARGETS = (0.8, 0.95, 0.99)
AGREE = 1.1


class Warmed(NamedTuple):
    chains: list[Chain]
    metric: Metric
    target_accept: float


def start_chains(
    evaluate: Evaluate,
    starts: Starts,
    found: Survey,
    count: int,
    rank: int,
    rng: np.random.Generator,
) -> tuple[list[Chain], Metric]:
    """Chains that start apart, shared among the modes, and a first metric.

    Where the density rises without bound, as in a centred hierarchical model, a search ends deep
    in a funnel. A chain then starts where the search did.
    """
    homes: list[Peak | None] = [*found.modes, *([None] if found.unsettled else [])]
    unsettled = iter(found.unsettled)
    points = []
    for i in range(count):
        mode = homes[i % len(homes)]
        if mode is None and (start := next(unsettled, None)):
            points.append(start)
        elif mode is None:
            again = starts.points[i % len(starts.points)]
            points.append(_draw_near(evaluate, again, starts.scale * 0.1, rng))
        else:
            points.append(_draw_near(evaluate, mode.point, mode.factor, rng))
    if found.modes:
        metric = Metric.from_factor(found.modes[0].factor, rank)
    else:
        steepness = np.mean([np.abs(point.gradient) for point in points], axis=0)
        metric = Metric.diagonal(starts.scale / np.sqrt(1 + starts.scale * steepness), rank)
    step_size = len(starts.scale) ** -0.25 * (1.0 if found.modes else 0.3)
    keys = random_keys(rng, count)
    return [Chain.start(*pair, step_size) for pair in zip(points, keys, strict=True)], metric


def warm_up(
    sampler: Sampler,
    chains: list[Chain],
    metric: Metric,
    length: int | None,
    target_accept: float | None,
    tick: Callable[[int], Any],
) -> Warmed:
    """Learn one metric and one step size from all chains, in windows that double in length.

    Without a `length` it ends once the chains agree within a window. Without a `target_accept`
    the steps are shortened for as long as trajectories diverge.
    """
    targets = _TARGETS if target_accept is None else (target_accept,)
    total = _LONGEST if length is None else length
    last = min(_STEP_WINDOW, total // 3) if length is None else max(total // 6, min(total // 3, 40))
    settling = min(_SETTLING, total // 5)
    chains, _ = sampler.run(chains, metric, settling, tick, targets[0])
    left, window = total - last - settling, _FIRST_WINDOW
    while left:
        window = window if left >= 2 * window else left
        chains, draws = sampler.run(chains, metric, window, tick, targets[0])
        left, window = left - window, 2 * window
        kept = _hold_mass(draws)
        metric = _learn_metric(draws, kept, metric)
        step_size = _pooled_step([chains[i] for i in kept])
        chains = [
            _restarted(chain, draws, i, kept).with_step(step_size) for i, chain in enumerate(chains)
        ]
        enough = draws.lp.size >= 3 * sampler.rank and len(kept) == len(chains)
        if length is None and enough and _disagreement(draws) < AGREE:
            break
    for target in targets if length is None else targets[:1]:
        chains, draws = sampler.run(chains, metric, last, tick, target)
        step_size = _pooled_step(chains)
        chains = [chain.with_step(step_size) for chain in chains]
        if not draws.diverging[:, last // 4 :].any():
            break
    return Warmed(chains, metric, target)


def _draw_near(
    evaluate: Evaluate, centre: Point, factor: np.ndarray, rng: np.random.Generator
) -> Point:
    """A Gaussian draw, pulled in until its density is not far below what the Gaussian expects."""
    for shrink in 0.6 ** np.arange(40):
        noise = rng.standard_normal(len(factor))
        offset = factor * noise if factor.ndim == 1 else factor @ noise
        point = evaluate(centre.position + shrink * offset)
        if point.log_density > centre.log_density - len(noise) - 5:
            return point
    return centre


def _hold_mass(draws: Draws) -> list[int]:
    """The chains that are not stuck where there is next to no mass.

    Mass is density times volume. By density alone, a chain in the neck of a funnel would win.
    """
    half = draws.lp.shape[1] // 2
    scales = np.array(list(map(fisher_scale, draws.position[:, half:], draws.gradient[:, half:])))
    with np.errstate(divide="ignore"):
        log_mass = draws.lp[:, half:].mean(axis=1) + np.log(scales).sum(axis=1)
    margin = 15 + 3 * np.sqrt(scales.shape[1])
    return list(np.flatnonzero(log_mass >= log_mass.max() - margin))


def _restarted(chain: Chain, draws: Draws, index: int, kept: list[int]) -> Chain:
    """The chain, moved to an earlier draw of a better one unless it is kept."""
    if index in kept:
        return chain
    length = draws.lp.shape[1]
    row = kept[index % len(kept)], length // 2 + index * length // (2 * len(draws.lp))
    point = Point(draws.position[row], draws.lp[row], draws.gradient[row], chain.point.failures)
    return chain._replace(point=point)


def _learn_metric(draws: Draws, kept: list[int], current: Metric) -> Metric:
    positions, gradients = (
        np.concatenate(rows[kept] - rows[kept].mean(axis=1, keepdims=True))
        for rows in (draws.position, draws.gradient)
    )
    if not np.ptp(draws.position[kept], axis=1).any(axis=0).all():
        return current
    return Metric.from_draws(positions, gradients, len(current.stretch))


def _pooled_step(chains: list[Chain]) -> float:
    return float(np.exp(np.mean([np.log(chain.step_size) for chain in chains])))


def _disagreement(draws: Draws) -> float:
    """The largest split R-hat among the coordinates and the log density."""
    values = np.dstack([draws.position, draws.lp])
    half = values.shape[1] // 2
    halves = np.concatenate([values[:, :half], values[:, -half:]])
    with np.errstate(all="ignore"):
        return np.sqrt(np.max(halves.var(axis=(0, 1)) / halves.var(axis=1).mean(axis=0)))
