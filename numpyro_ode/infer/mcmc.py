"""The exact engine: NUTS, started from a search for the modes."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from numpyro_ode.infer import checks
from numpyro_ode.infer.density import Density
from numpyro_ode.infer.progress import Progress
from numpyro_ode.infer.record import Recorder, prepare_report
from numpyro_ode.infer.search import Survey, survey
from numpyro_ode.infer.starts import find_starts
from numpyro_ode.infer.warn import collected_warnings

if TYPE_CHECKING:
    import xarray as xr

# Beyond this many unknowns, a dense curvature would cost more than the warm-up that it shortens.
_LARGEST_SEARCH = 1000


def mcmc(
    model: Callable,
    data: Any = None,
    *,
    seed: int = 0,
    chains: int = 4,
    draws: int = 1000,
    progress: bool = True,
    warmup: int | None = None,
    target_accept: float | None = None,
    max_tree_depth: int = 10,
    starts: int = 16,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> "xr.DataTree":
    """Sample the posterior of a NumPyro model with BlackJAX's NUTS, in float64 and on all cores.

    Args:
        model: A NumPyro model whose unknowns are all continuous.
        data: The model's arguments by name: arrays, lists, pandas objects or anything else.
        seed: The same seed gives the same draws, on any number of cores.
        chains: How many chains to run.
        draws: How many draws to keep from each.
        progress: Whether to show a progress bar.
        warmup: Warm-up draws for each chain. By default it goes on until the chains agree.
        target_accept: The mean acceptance probability that sets the step size. By default it is
            0.8, and rises to 0.95 and then 0.99 if the warm-up diverges.
        max_tree_depth: A trajectory takes fewer than `2**max_tree_depth` steps.
        starts: How many searches look for modes before the chains start.
        dims: Names for the axes of sites, beyond those that plates give.
        coords: Labels along those axes.

    Returns:
        An ArviZ `DataTree`. Any warnings are also kept in its `attrs["warnings"]`.
    """
    checks.check_counts(seed=(seed, 0), chains=(chains, 1), draws=(draws, 1), starts=(starts, 1))
    checks.check_counts(max_tree_depth=(max_tree_depth, 1))
    if warmup is not None:
        checks.check_counts(warmup=(warmup, 20))
    if target_accept is not None and not 0 < target_accept < 1:
        raise ValueError(f"`target_accept` must lie between 0 and 1, but it is {target_accept}.")
    rng = np.random.default_rng(seed)

    with jax.enable_x64(True), collected_warnings() as warnings, Progress(progress) as bar:
        bar.stage("setup")
        density = Density(model, data)
        size = density.layout.size
        evaluate = density.evaluator()
        # BlackJAX is slow to import, so it waits until the compiler has something to do.
        from numpyro_ode.infer import nuts, warmup as adaptation

        # Where a gradient involves a solve, it dwarfs the cost of a dense metric.
        rank = min(size, 400 if density.guards else 64)
        sampler = nuts.Sampler(density, rank, max_tree_depth)
        recorder = Recorder(density, dims, coords)
        checks.check_result_size(chains * draws, recorder.width)
        prepare_report()

        bar.stage("search")
        points = find_starts(density, evaluate, max(starts, chains), rng)
        if size <= _LARGEST_SEARCH:
            found = survey(evaluate, points, precise=False)
        else:
            found = Survey([], np.zeros(0), None, points.points)
        checks.warn_of_modes(
            density.layout,
            found,
            "The chains start in different modes and seldom cross, so the draws don't weigh them.",
        )

        bar.stage("warm-up", None if warmup is None else chains * warmup)
        started = adaptation.start_chains(evaluate, points, found, chains, rank, rng)
        warmed = adaptation.warm_up(sampler, *started, warmup, target_accept, bar.tick)

        bar.stage("sampling", chains * draws)
        _, drawn = sampler.run(warmed.chains, warmed.metric, draws, bar.tick)

        bar.stage("report")
        records = recorder.records(drawn.position, rng)
        checks.warn_of_failures(density, drawn.failures, "trajectories")
        checks.warn_of_sampling(density.layout, drawn, records.posterior, max_tree_depth)
        stats = drawn._asdict()
        del stats["position"], stats["gradient"]
        bar.stage("done")
        attrs = {
            "engine": "mcmc",
            "seed": str(seed),
            "warmup": int(warmed.chains[0].iteration),
            "target_accept": warmed.target_accept,
            "warnings": "\n".join(warnings),
        }
        return recorder.tree(records, stats, attrs | bar.seconds)
