"""Integrated nested Laplace approximations (Rue, Martino and Chopin, 2009)."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from numpyro_ode.infer.arguments import check_approximation
from numpyro_ode.infer.density import Density, Evaluate, Point
from numpyro_ode.infer.failures import warn_of_failures
from numpyro_ode.infer.inla import designs, held_out, quality
from numpyro_ode.infer.inla.draws import Draws, Tools
from numpyro_ode.infer.inla.lattice import Endless
from numpyro_ode.infer.inla.mixture import Mixture
from numpyro_ode.infer.inla.nodes import Node, expander
from numpyro_ode.infer.inla.skewness import colours_of, sds_of, skewnesses
from numpyro_ode.infer.inla.summary import STATISTICS, Summariser
from numpyro_ode.infer.inla.transport import Transport
from numpyro_ode.infer.jumps import check_jumps
from numpyro_ode.infer.programs import computing
from numpyro_ode.infer.progress import Progress
from numpyro_ode.infer.record import Recorder, prepare_report
from numpyro_ode.infer.search import Peak, survey
from numpyro_ode.infer.starts import Space, find_starts
from numpyro_ode.infer.warn import collected_warnings
from numpyro_ode.infer.workers import from_all_hosts, on_all_hosts
from numpyro_ode.linalg import Structure
from numpyro_ode.report.labels import stored_name
from numpyro_ode.sites.marginalize import Marginal

if TYPE_CHECKING:
    import xarray as xr

_DESIGNS = {"grid": designs.grid, "ccd": designs.composite, "eb": designs.empirical_bayes}
_MOST_HYPERPARAMETERS = {"grid": 3, "ccd": 64, "eb": 150}
# Latents and observations; and their number times that of the products that give a Hessian.
_LARGE, _LARGE_HESSIAN = 2000, 40_000
# The least share of a latent's variance that lies within the nodes, for its quantiles.
_WITHIN = {"grid": 0.3, "ccd": 0.6, "eb": 0.0}


def inla(
    marginal: Callable,
    data: Any = None,
    *,
    seed: int = 0,
    draws: int = 1000,
    progress: bool = True,
    design: Literal["auto", "grid", "ccd", "eb"] = "auto",
    starts: int | None = None,
    init: Mapping[str, Any] | None = None,
    omit: Collection[str] = (),
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> "xr.DataTree":
    """Integrate numerically over the sites that a marginal model keeps: its hyperparameters.

    Args:
        marginal: What `marginalize` returned.
        data: The model's arguments by name: arrays, lists, pandas objects or anything else.
        seed: Fixes the draws. Nothing else depends on it.
        draws: How many independent, joint draws to make. With 0 there are only the summaries.
        progress: Whether to show the stage that the fit has reached.
        design: "grid", the default for up to two hyperparameters; "ccd", a central composite
            design, the default for more; or "eb", empirical Bayes, which takes only the mode.
        starts: How many searches look for the mode: by default 8, or 2 for a costly model.
        init: Values of some or all hyperparameters, from which one of the searches starts.
        omit: Sites and groups to leave out of the draws.
        dims: Names for the axes of sites, beyond those that plates give.
        coords: Labels along those axes.

    Returns:
        An ArviZ `DataTree` with one chain. It also has the groups `summary`, `cpo`, `pit` and
        `design`, none of which comes from draws. Its `attrs` include `log_evidence` and `pareto_k`.
    """
    if not isinstance(marginal, Marginal):
        raise TypeError(
            "`inla` needs to know the latent sites. Pass `marginalize(model, sites)`, with any "
            "handlers applied to `model` first."
        )
    if design not in ("auto", *_DESIGNS):
        raise ValueError(f'`design` must be "auto", "grid", "ccd" or "eb", but it is {design!r}.')
    check_approximation(seed, draws, starts)
    rng = np.random.default_rng(seed)

    with computing(), collected_warnings() as warnings, Progress(progress) as bar:
        bar.stage("setup")
        density = Density(marginal, data)
        assert density.marginal is not None
        structure, layout = density.marginal.structure, density.marginal.layout
        method = _choose(design, density.layout.size)
        plain = density.evaluator()  # First, since it takes the longest to compile.
        recorder = Recorder(density, dims, coords, omit, draws, given_latents=True)
        expand = expander(density)
        transport, summariser = Transport(density, structure), Summariser(density)
        prepare_report()
        check_jumps(density, init)
        is_costly = _is_costly(density, structure)

        bar.stage("search")
        peak = _find_mode(density, plain, starts or (2 if is_costly else 8), init, method)

        bar.stage("integration")
        failures: list[np.ndarray] = []

        def evaluate(position: np.ndarray, near: Point | None = None, /) -> Point:
            point = plain(position, near)
            failures.append(point.failures)
            return point

        try:
            plan = _DESIGNS[method](evaluate, peak, is_costly)
        except Endless as endless:
            raise quality.endless_error(density.layout, peak, *endless.args) from None
        expanded = on_all_hosts(lambda point: expand(point, True), plan.points)
        nodes = [node for node, _ in expanded]
        held = held_out.combine([part for _, part in expanded], plan.weights)
        places = designs.whitened(peak, [point.position for point in plan.points])
        colours, probes = colours_of(structure, layout), 128 if is_costly else 2048
        skews = skewnesses(transport, nodes, places, plan.weights, colours, probes)
        mixture = _mixture(nodes, plan.weights, skews)
        summary = summariser.hyperparameters(plan.quantiles) | summariser.latents(
            mixture, mixture.smoothed(_WITHIN[method]), peak.point.position
        )
        attrs: dict[str, Any] = {"engine": "inla", "seed": str(seed), "design": method}
        attrs |= quality.judge_design(plan, method) | quality.judge_skewness(layout, mixture)

        records, stats = None, dict[str, np.ndarray]()
        if draws:
            bar.stage("draws")
            drawn = Draws(Tools(evaluate, expand, transport, peak), plan, nodes, draws, rng)
            attrs |= quality.judge_draws(drawn, structure)
            bar.stage("report")
            records = recorder.records(drawn.positions[None], rng)
            stats["lp"] = records.log_density
        masks = from_all_hosts(np.array(failures))
        warn_of_failures(density.guards, masks, "evaluations around the mode")
        bar.stage("done")
        attrs["warnings"] = "\n".join(warnings)
        fixed = {
            "cpo": {name: np.exp(part.log_cpo) for name, part in held.items()},
            "pit": {name: part.pit for name, part in held.items()},
        }
        extras = {
            "summary": _labelled(summary, recorder, density),
            "design": _listed(plan, density),
        }
        return recorder.tree(records, stats, attrs | bar.seconds, fixed, extras)


def _choose(design: str, size: int) -> str:
    method = "eb" if not size else design if design != "auto" else "grid" if size <= 2 else "ccd"
    if size > _MOST_HYPERPARAMETERS[method]:
        raise ValueError(
            f'The design "{method}" takes at most {_MOST_HYPERPARAMETERS[method]} hyperparameters, '
            f"and the model keeps {size}. Marginalise regression coefficients and effects too."
        )
    return method


def _is_costly(density: Density, structure: Structure) -> bool:
    """A costly model gets fewer evaluations. A clock can't decide this, or results would vary."""
    observed = (density.whole.sites[name].shape for name in density.whole.names("observed"))
    size, has_solves = structure.size + sum(map(math.prod, observed)), density.whole.names("guard")
    return size >= _LARGE or size * structure.n_probes >= _LARGE_HESSIAN or bool(has_solves)


def _find_mode(density: Density, evaluate: Evaluate, starts: int, init: Any, method: str) -> Peak:
    """The starts are fixed, so that the summaries don't depend on the seed."""
    points = find_starts(Space(density), evaluate, starts, init, np.random.default_rng(0))
    # An integral needs only a rough centre.
    found = survey(evaluate, points, precise=method == "eb")
    quality.judge_modes(density.layout, found)
    return found.modes[0]


def _mixture(nodes: list[Node], weights: np.ndarray, skews: np.ndarray) -> Mixture:
    means = np.array([np.asarray(node.mode) + np.asarray(node.shift) for node in nodes])
    return Mixture(weights, means, np.array([sds_of(node) for node in nodes]), skews)


def _labelled(summary: dict, recorder: Recorder, density: Density) -> dict[str, tuple]:
    variables = {
        stored_name(name): (["statistic", *recorder.labels.dims[name]], summary[name])
        for name in density.whole.sites
        if name in summary
    }
    used = {dim for dims, _ in variables.values() for dim in dims}
    coords = {**recorder.labels.coords, "statistic": np.array(STATISTICS)}
    return variables | {dim: (dim, values) for dim, values in coords.items() if dim in used}


def _listed(plan: designs.Design, density: Density) -> dict[str, tuple]:
    return {
        "position": (("node", "row"), np.array([point.position for point in plan.points])),
        "log_density": ("node", np.array([point.log_density for point in plan.points])),
        "weight": ("node", plan.weights),
        "row": ("row", np.array(density.layout.labels(), str)),
    }
