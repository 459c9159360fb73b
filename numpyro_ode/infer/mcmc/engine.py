"""The exact engine: NUTS, started from a search for the modes."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_ode.infer.arguments import (
    check_counts,
    check_optional_counts,
)
from numpyro_ode.infer.density import Density
from numpyro_ode.infer.failures import warn_of_failures
from numpyro_ode.infer.jumps import check_jumps
from numpyro_ode.infer.latents import judge_latents
from numpyro_ode.infer.mcmc.checkpoint import Checkpoint
from numpyro_ode.infer.mcmc.coordinates import Coordinates
from numpyro_ode.infer.mcmc.diagnostics import warn_of_sampling
from numpyro_ode.infer.mcmc.effects import Effects, read_priors, with_scaled
from numpyro_ode.infer.mcmc.kept import Kept
from numpyro_ode.infer.programs import computing
from numpyro_ode.infer.progress import Progress
from numpyro_ode.infer.record import Recorder, prepare_report
from numpyro_ode.infer.search import survey, warn_of_modes
from numpyro_ode.infer.starts import count_starts, find_starts
from numpyro_ode.infer.warn import collected_warnings

if TYPE_CHECKING:
    import xarray as xr

_TARGETS = (0.85, 0.95, 0.99)
# The metric is dense for few unknowns, and for more is diagonal but for some directions.
_LARGEST_DENSE, _LOW_RANK = 200, 64


def mcmc(
    model: Callable,
    data: Any = None,
    *,
    seed: int = 0,
    chains: int = 4,
    draws: int = 1000,
    progress: bool = True,
    exact: bool = False,
    warmup: int | None = None,
    target_accept: float | None = None,
    max_tree_depth: int = 10,
    starts: int | None = None,
    init: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike | None = None,
    omit: Collection[str] = (),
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
        exact: For a marginal model, whether to sample the original model's posterior, with
            Laplace's approximation serving only as its coordinates.
        warmup: Warm-up draws for each chain. By default it goes on until the chains agree.
        target_accept: The mean acceptance probability that sets the step size. By default it is
            0.85, and rises to 0.95 and then 0.99 if trajectories diverge.
        max_tree_depth: A trajectory takes fewer than `2**max_tree_depth` steps.
        starts: How many searches look for modes first: by default 16, or 8 for a marginal model.
        init: Values of some or all unknowns, from which one of those searches starts.
        checkpoint: A file that keeps every draw as it is made. The same call resumes from it.
        omit: Sites and groups to leave out of the result.
        dims: Names for the axes of sites, beyond those that plates give.
        coords: Labels along those axes.

    Returns:
        An ArviZ `DataTree`. Any warnings are also kept in its `attrs["warnings"]`. After Ctrl-C it
        has the draws so far, and `attrs["partial"]` is 1.
    """
    check_counts(seed=(seed, 0), chains=(chains, 1), draws=(draws, 1))
    check_counts(max_tree_depth=(max_tree_depth, 1))
    check_optional_counts(starts=(starts, 1), warmup=(warmup, 20))
    if target_accept is not None and not 0 < target_accept < 1:
        raise ValueError(f"`target_accept` must lie between 0 and 1, but it is {target_accept}.")
    rng = np.random.default_rng(seed)

    with computing(), collected_warnings() as warnings, Progress(progress) as bar:
        bar.stage("setup")
        density = Density(model, data, exact=bool(exact))
        if not density.layout.size:
            raise ValueError("Every unknown is marginalised. Use `exact=True`, or `laplace`.")
        density.evaluator()
        # BlackJAX is slow to import, so it waits until the compiler has something to do.
        from numpyro_ode.infer.mcmc import nuts
        from numpyro_ode.infer.mcmc.sampling import sample
        from numpyro_ode.infer.mcmc.warmup import start_chains, warm_up

        options = (seed, chains, draws, warmup, target_accept, max_tree_depth, starts, init, exact)
        rank = density.layout.size if density.layout.size <= _LARGEST_DENSE else _LOW_RANK
        with Checkpoint(checkpoint, density, options) as saved:

            def sampler_in(coordinates: Coordinates) -> nuts.Sampler:
                return nuts.Sampler(coordinates, rank, max_tree_depth, saved, bar.tick)

            effects, candidates = (Effects(), {}) if density.exact else read_priors(density)
            coordinates = Coordinates.non_centred(density, effects)
            if not candidates:
                sampler_in(coordinates)  # It takes longest to compile, so it begins when it can.
            recorder = Recorder(density, dims, coords, omit, chains * draws)
            check_jumps(density, init)
            searched = Kept(density) if density.exact else coordinates
            evaluate = searched.evaluator()
            count = max(count_starts(density, starts), chains)
            points = find_starts(searched, evaluate, count, init, rng)
            effects = with_scaled(effects, candidates, density, evaluate, points.points[0].position)
            coordinates = Coordinates.non_centred(density, effects)
            sampler = sampler_in(coordinates)
            prepare_report()

            bar.stage("search")
            found = survey(evaluate, points, precise=False)
            warn_of_modes(
                density.layout,
                found,
                "The chains start in different modes and seldom cross, so the draws don't weigh "
                "them.",
            )

            if found.modes:
                density.start_inner_searches_at(found.modes[0].point.inner)

            bar.stage("warm-up", None if warmup is None else chains * warmup)
            states, metric = start_chains(evaluate, points, found, chains, rank, rng)
            if isinstance(searched, Kept):
                states = [state.at(searched.completed(state.point, rng)) for state in states]
                metric = metric.padded(density.layout.size)
            settings = nuts.Settings(coordinates, metric, target_accept or _TARGETS[0])
            states, settings = warm_up(sampler, states, settings, warmup, at_mode=bool(found.modes))
            higher = _TARGETS[1:] if target_accept is None and warmup is None else ()
            sampled = sample(sampler, states, settings, draws, higher, recorder, bar)

        bar.stage("report")
        records, drawn = sampled.records, sampled.draws
        warn_of_failures(density.guards, drawn.failures, "trajectories")
        warn_of_sampling(
            density.whole if density.exact else density.layout,
            drawn,
            records.posterior,
            max_tree_depth,
            sampled.target_accept,
        )
        stats = {name: rows for name, rows in drawn._asdict().items() if rows is not None}
        quality = {} if exact else judge_latents(records.latents)
        bar.stage("done")
        attrs = {
            "engine": "mcmc",
            "seed": str(seed),
            "exact": int(density.exact),
            "partial": int(drawn.lp.shape[1] < draws),
            "warmup": sampled.warmup,
            "target_accept": sampled.target_accept,
            "warnings": "\n".join(warnings),
        }
        return recorder.tree(records, stats, attrs | quality | bar.seconds)
