"""The quick engine: a Gaussian at the mode, in unconstrained space."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np

from numpyro_ode.infer.arguments import check_approximation
from numpyro_ode.infer.density import Density
from numpyro_ode.infer.failures import warn_of_failures
from numpyro_ode.infer.importance import smoothed_weights
from numpyro_ode.infer.jumps import check_jumps
from numpyro_ode.infer.latents import Placement, judge_latents
from numpyro_ode.infer.layout import Layout
from numpyro_ode.infer.programs import computing
from numpyro_ode.infer.progress import Progress
from numpyro_ode.infer.record import Recorder, Records, prepare_report
from numpyro_ode.infer.search import Peak, survey, warn_of_modes
from numpyro_ode.infer.starts import Space, count_starts, find_starts
from numpyro_ode.infer.warn import collected_warnings, warn

if TYPE_CHECKING:
    import xarray as xr

_MOST_UNKNOWNS = 5000


def laplace(
    model: Callable,
    data: Any = None,
    *,
    seed: int = 0,
    draws: int = 1000,
    jacobian: bool = True,
    progress: bool = True,
    starts: int | None = None,
    init: Mapping[str, Any] | None = None,
    omit: Collection[str] = (),
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> "xr.DataTree":
    """Fit a Gaussian at the posterior's mode in unconstrained space, and draw from it.

    Args:
        model: A NumPyro model whose unknowns are all continuous.
        data: The model's arguments by name: arrays, lists, pandas objects or anything else.
        seed: Fixes the starts and the draws.
        draws: How many draws to map through the constraints. With 0 there is only the estimate.
        jacobian: With `False` the mode is taken in the sites' own units, which gives the
            maximum-likelihood estimate under flat priors and a penalised one otherwise.
        progress: Whether to show the stage that the fit has reached.
        starts: How many searches look for the mode: by default 16, or 8 for a marginal model.
        init: Values of some or all unknowns, from which one of the searches starts.
        omit: Sites and groups to leave out of the result.
        dims: Names for the axes of sites, beyond those that plates give.
        coords: Labels along those axes.

    Returns:
        An ArviZ `DataTree` with one chain. It also has the groups `estimate` and `standard_error`,
        in the sites' own units, and `gaussian`, with the unconstrained `mode` and `covariance`.
        Its `attrs` include `log_evidence` and `pareto_k`.
    """
    check_approximation(seed, draws, starts)
    rng = np.random.default_rng(seed)

    with computing(), collected_warnings() as warnings, Progress(progress) as bar:
        bar.stage("setup")
        density = Density(model, data)
        layout = density.layout
        if layout.size > _MOST_UNKNOWNS:
            raise ValueError(
                f"The model has {layout.size:,} unknowns, and `laplace` holds a dense covariance "
                f"of at most {_MOST_UNKNOWNS:,}. Integrate the large sites out with `marginalize`."
            )
        evaluate = density.evaluator(jacobian=bool(jacobian))
        recorder = Recorder(density, dims, coords, omit, max(draws, 2 * layout.size))
        prepare_report()
        check_jumps(density, init)

        bar.stage("search")
        points = find_starts(Space(density), evaluate, count_starts(density, starts), init, rng)
        found = survey(evaluate, points, precise=True)
        if found.stray and not found.modes:
            _refuse(layout, found.stray, points.scale)
        if found.stray:
            warn(
                "The Gaussian may be at a local mode. Another search reached a log density of "
                f"{found.stray.point.log_density:.1f}, against "
                f"{found.modes[0].point.log_density:.1f} here, and found no mode in "
                f"{_culprits(layout, found.stray, points.scale)}. Use priors that rule that out, "
                "or integrate any random effects out with `marginalize`."
            )
        warn_of_modes(layout, found, "The Gaussian covers only one.")
        # An estimate is the highest mode. A posterior's main mode is the heaviest.
        highest = max(found.modes, key=lambda mode: mode.point.log_density)
        mode = found.modes[0] if jacobian else highest

        bar.stage("report")
        density.start_inner_searches_at(mode.point.inner)
        estimate, standard_error, log_density = _estimates(density, recorder, mode, rng)
        attrs = {
            "engine": "laplace",
            "seed": str(seed),
            "jacobian": int(bool(jacobian)),
            "log_density": float(mode.point.log_density),
            "log_evidence": float(log_density + mode.log_volume),
        }
        records, stats, failed = None, dict[str, np.ndarray](), dict[str, np.ndarray]()
        if draws:
            records, stats, failed = _draw(density, recorder, mode, draws, rng)
            weights = smoothed_weights(stats["lp"] - stats["log_q"])
            stats["log_weight"], attrs["pareto_k"] = weights
            attrs |= judge_latents(records.latents)
            if not weights.are_reliable:
                warn(
                    f"The Gaussian is a poor fit (Pareto k {weights.pareto_k:.2f}), so its "
                    "intervals and log evidence are unreliable. Use `mcmc`"
                    + ("." if density.marginal else ", or `marginalize` any random effects first.")
                )
        bar.stage("done")
        attrs["warnings"] = "\n".join(warnings)
        gaussian = {
            "mode": ("row", mode.point.position),
            "covariance": (("row", "column"), mode.factor @ mode.factor.T),
            "row": ("row", layout.labels()),
            "column": ("column", layout.labels()),
        }
        fixed = {"estimate": estimate, "standard_error": standard_error}
        return recorder.tree(
            records, stats, attrs | bar.seconds, fixed, {"gaussian": gaussian}, {"failed": failed}
        )


def _estimates(
    density: Density, recorder: Recorder, mode: Peak, rng: np.random.Generator
) -> tuple[dict, dict, float]:
    """Every site at the mode, its standard error by the delta method, and the log density."""
    step, size = 1e-3, len(mode.factor)
    offsets = np.vstack([np.zeros(size), step * mode.factor.T, -step * mode.factor.T])
    records = recorder.records(mode.point.position + offsets, rng, Placement(noise=0.0))
    estimate, variance = {}, {}
    for name, values in records.posterior.items():
        estimate[name] = values[0].copy()
        ahead, behind = np.split(values[1:].astype(float), 2)
        variance[name] = np.sum((ahead - behind) ** 2, axis=0) / (2 * step) ** 2
    if density.marginal:
        # A latent also varies about its mode. What follows from several would need covariances.
        shifted = recorder.records(mode.point.position[None], rng, Placement(0.0, step / 10))
        for name in set(variance) - set(density.layout.sites):
            variance[name] += ((shifted.posterior[name][0] - estimate[name]) * 10 / step) ** 2
            if not density.whole.sites[name].is_elementwise:
                del variance[name]
    return estimate, jax.tree.map(np.sqrt, variance), records.log_density[0]


def _draw(
    density: Density, recorder: Recorder, mode: Peak, count: int, rng: np.random.Generator
) -> tuple[Records, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Draws from the Gaussian. One at which the model has no density is drawn again.

    The last result has the unknowns of the first draws if any failed, to go with their `failures`.
    """

    def attempt(count: int) -> tuple[Records, np.ndarray]:
        noise = rng.standard_normal((1, count, len(mode.factor)))
        records = recorder.records(mode.point.position + noise @ mode.factor.T, rng)
        return records, -np.sum(noise**2, axis=-1) / 2 - mode.log_volume

    drawn = records, log_q = attempt(count)
    failures = records.failures.copy()
    unknowns = records.posterior.keys() & density.layout.shapes if failures.any() else ()
    failed = {name: records.posterior[name].copy() for name in unknowns}
    warn_of_failures(density.guards, failures, "draws from the Gaussian, which were drawn again")
    if lost := np.sum(~np.isfinite(records.log_density) & ~failures.any(axis=-1)):
        warn(f"The model has no density at {lost} of {count} draws, which were drawn again.")
    for _ in range(100):
        if not (bad := ~np.isfinite(records.log_density)).any():
            return (
                records,
                {"lp": records.log_density, "log_q": log_q, "failures": failures},
                failed,
            )
        for old, new in zip(*map(jax.tree.leaves, (drawn, attempt(bad.sum()))), strict=True):
            old[bad] = new[0]
    raise ValueError(
        "The model has no density at nearly all draws from the Gaussian at its mode. Use `mcmc`."
    )


def _refuse(layout: Layout, stray: Peak, scale: np.ndarray) -> NoReturn:
    raise ValueError(
        f"There is no mode for a Gaussian. Not identified: {_culprits(layout, stray, scale)}. "
        "The density is flat that way, or keeps rising towards a boundary, or is not smooth. Add "
        "priors, or remove a redundant parameter. If the model is hierarchical, integrate its "
        "effects out with `marginalize`, or use `mcmc`."
    )


def _culprits(layout: Layout, stray: Peak, scale: np.ndarray) -> str:
    """The unknowns that take part in the directions in which a peak is no mode."""
    moves = np.linalg.norm(stray.factor[:, stray.doubtful], axis=1)
    conditional_sd = 1 / np.linalg.norm(np.linalg.pinv(stray.factor, rcond=0), axis=0)
    return layout.describe(
        (moves / scale > 0.1 * np.max(moves / scale)) | (moves > 100 * conditional_sd)
    )
