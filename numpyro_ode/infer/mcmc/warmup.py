"""Where the chains start, and the warm-up that they share."""

import itertools
from collections.abc import Iterator

import numpy as np

from numpyro_ode.infer.density import Evaluate, Point, random_keys
from numpyro_ode.infer.mcmc.metric import Metric, fisher_scale
from numpyro_ode.infer.mcmc.nuts import Chain, Draws, Sampler, Settings
from numpyro_ode.infer.search import Peak, Survey
from numpyro_ode.infer.starts import Starts
from numpyro_ode.infer.workers import in_threads

# Early windows are short, and so are their trajectories, which a poor metric would draw out.
_WINDOWS = (10, 10, 15, 25, 50, 100, 200, 400)
_SHORT_REACH = 24
_STEP_WINDOW = 40
_AGREEMENT = 1.1
# Dual averaging's regularisation: to find the step's order of magnitude, and then to refine it.
_BOLD, _GENTLE = 0.1, 0.3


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
    step_size = (1 + len(starts.scale)) ** -0.25 * (1.0 if found.modes else 0.3)
    keys = random_keys(rng, count)
    return [Chain.start(*pair, step_size) for pair in zip(points, keys, strict=True)], metric


def warm_up(
    sampler: Sampler, chains: list[Chain], settings: Settings, length: int | None, *, at_mode: bool
) -> tuple[list[Chain], Settings]:
    """Learn the coordinates, metric and step size from all chains, in windows of growing length.

    Without a `length` it ends once the chains agree within a window. A metric taken `at_mode`
    stays until there are enough draws to improve on it.
    """
    target, rank = settings.target_accept, len(settings.metric.stretch)
    last = _STEP_WINDOW if length is None else max(length // 6, min(length // 3, _STEP_WINDOW))
    for window in _WINDOWS if length is None else _windows(length - last):
        reach = _SHORT_REACH if window < 25 else window**2 / 10
        settings = settings._replace(target_accept=target**1.3, gamma=_BOLD, reach=reach)
        chains, draws = sampler.collect(chains, settings, window)
        kept = _hold_mass(draws)
        step_size = _pooled_step([chains[i] for i in kept])
        chains = [
            _restarted(chain, draws, i, kept).with_step(step_size) for i, chain in enumerate(chains)
        ]
        enough = window >= 25 and draws.lp.size >= 3 * rank
        if enough or not at_mode or len(settings.coordinates.rows):
            chains, settings = _learn(chains, settings, Draws(*(rows[kept] for rows in draws)))
        uncut = np.mean(draws.n_steps > reach) < 0.2
        if length is None and enough and uncut and len(kept) == len(chains) and _agree(draws):
            break
    return _tune_step(sampler, chains, settings._replace(target_accept=target), last)


def shorten_steps(
    sampler: Sampler, chains: list[Chain], settings: Settings, target_accept: float
) -> tuple[list[Chain], Settings]:
    """Warm up some more, for a higher acceptance probability."""
    # The rate of rejection goes with the square of the step.
    shrink = np.sqrt((1 - target_accept) / (1 - settings.target_accept))
    chains = [chain.with_step(shrink * chain.step_size) for chain in chains]
    settings = settings._replace(target_accept=target_accept)
    chains, draws = sampler.collect(chains, settings, 100)
    return _tune_step(sampler, *_learn(chains, settings, draws), _STEP_WINDOW)


def _tune_step(
    sampler: Sampler, chains: list[Chain], settings: Settings, count: int
) -> tuple[list[Chain], Settings]:
    settings = settings._replace(gamma=_GENTLE, reach=np.inf)
    chains, _ = sampler.collect(chains, settings, count)
    return [chain.with_step(_pooled_step(chains)) for chain in chains], settings


def _windows(total: int) -> Iterator[int]:
    """Windows that add up to `total`. The last takes in what would not fill another."""
    for window in itertools.chain(_WINDOWS, itertools.repeat(_WINDOWS[-1])):
        if total < 2 * window:
            yield total
            return
        yield window
        total -= window


def _learn(chains: list[Chain], settings: Settings, draws: Draws) -> tuple[list[Chain], Settings]:
    """New coordinates and a new metric, with the chains carried over into them."""
    if not np.ptp(draws.whitened, axis=1).any(axis=0).all():
        return chains, settings
    old, whitened, gradients = settings.coordinates, draws.whitened, draws.gradient
    if len(old.rows):
        new = old.refitted(draws.position, gradients)
        evaluate = new.evaluator()

        def carry(position: np.ndarray) -> Point:
            return evaluate(new.whiten(position))

        points = [carry(old.place(chain.point.position)) for chain in chains]
        rows = in_threads(lambda positions: list(map(carry, positions)), draws.position)
        if all(np.isfinite(point.log_density) for point in itertools.chain(points, *rows)):
            chains = [chain.at(point) for chain, point in zip(chains, points, strict=True)]
            whitened = np.array([[point.position for point in row] for row in rows])
            gradients = np.array([[point.gradient for point in row] for row in rows])
            settings = settings._replace(coordinates=new)
    centred = (np.concatenate(a - a.mean(axis=1, keepdims=True)) for a in (whitened, gradients))
    metric = Metric.from_draws(next(centred), next(centred), len(settings.metric.stretch))
    return chains, settings._replace(metric=metric)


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
    scales = np.array(list(map(fisher_scale, draws.whitened[:, half:], draws.gradient[:, half:])))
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
    return chain.at(Point(draws.whitened[row], draws.lp[row], draws.gradient[row], None))


def _pooled_step(chains: list[Chain]) -> float:
    return float(np.exp(np.mean([np.log(chain.step_size) for chain in chains])))


def _agree(draws: Draws) -> bool:
    """Whether the split R-hat is small in every coordinate and in the log density."""
    values = np.dstack([draws.whitened, draws.lp])
    half = values.shape[1] // 2
    halves = np.concatenate([values[:, :half], values[:, -half:]])
    with np.errstate(all="ignore"):
        ratios = halves.var(axis=(0, 1)) / halves.var(axis=1).mean(axis=0)
    return bool(np.max(ratios) < _AGREEMENT**2)
