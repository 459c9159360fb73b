"""`check`: a fit's draws, weighed against a tighter solver and the exact joint density."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from numpyro_ode.infer.arguments import check_counts
from numpyro_ode.infer.check.blocks import Blocks, weigh_blocks
from numpyro_ode.infer.check.verdict import Check, assess, conclude
from numpyro_ode.infer.density import Density
from numpyro_ode.infer.layout import Layout
from numpyro_ode.infer.programs import computing
from numpyro_ode.infer.progress import Progress
from numpyro_ode.infer.record import Recorder
from numpyro_ode.infer.results import Result
from numpyro_ode.infer.workers import in_threads
from numpyro_ode.ode.tightening import tightened
from numpyro_ode.sites.marginalize import Marginal

if TYPE_CHECKING:
    import xarray as xr

_FEWEST_DRAWS = 100
# The least share of a block's proposals that must count.
_LEAST_EFFICIENCY = 0.15


def check(
    model: Callable,
    data: Any,
    result: "xr.DataTree",
    *,
    seed: int = 0,
    draws: int = 1000,
    proposals: int = 32,
    tolerance: float = 0.2,
    progress: bool = True,
) -> Check:
    """Measure what the ODE solver and Laplace's approximation did to a fit, and undo it.

    Args:
        model: The model that was fitted: the marginal one, if it was.
        data: The data that it was fitted to.
        result: From any engine.
        seed: Fixes the proposals and the corrected draws.
        draws: The most draws to use, spread evenly over the result's.
        proposals: How many values of each block of marginalised sites to try at each draw.
        tolerance: The largest shift that passes, in posterior sds; and the same for the relative
            change of an sd. Both are taken in unconstrained space.
        progress: Whether to show the stage that the check has reached.

    Returns:
        A `Check`, with `.passed`, `.verdict`, `.summary`, `.shifts` and `.corrected`.
    """
    check_counts(seed=(seed, 0), draws=(draws, _FEWEST_DRAWS), proposals=(proposals, 16))
    if not tolerance > 0:
        raise ValueError(f"`tolerance` must be positive, but it is {tolerance}.")
    if (count := min(draws, math.prod(Result(result, None).shape))) < _FEWEST_DRAWS:
        raise ValueError(f"The result has {count} draws, and `check` needs {_FEWEST_DRAWS}.")
    fit, rng = Result(result, count), np.random.default_rng(seed)
    is_inla = fit.attrs.get("engine") == "inla"
    is_marginal = is_inla or fit.find("sample_stats", "latent_log_weight") is not None
    is_marginal &= not fit.attrs.get("exact", 0)
    if is_marginal and not isinstance(model, Marginal):
        raise ValueError("The result is of a marginal model. Pass that model, not the original.")
    original = model.model if isinstance(model, Marginal) else model

    with computing(), Progress(progress) as bar:
        bar.stage("setup")
        loose = Density(original, data)
        _check_data(loose, fit)
        with tightened():
            tight = Density(original, data)
            names = tight.whole.names("latent", "deterministic", "observed")
            recorder = Recorder(tight, *fit.labels(names), (), count)
        has_solves = tight.fingerprint != loose.fingerprint
        evaluate = loose.evaluator() if has_solves else None
        positions = fitted = _positions(loose, fit)
        table = kept = pd.DataFrame(fitted, columns=loose.layout.labels())
        ratios: dict[str, np.ndarray] = {}
        notes = [] if has_solves else ["The model has no ODE solve that could be tightened."]
        if is_inla:
            notes.append("The error of integrating over the hyperparameters is not measured here.")
        doubt = ""

        if is_marginal:
            bar.stage("blocks")
            marginal = Density(model, data)
            kept = table[marginal.layout.labels()]
            blocks = weigh_blocks(marginal, kept.to_numpy(), proposals, rng)
            positions = _with_latents(loose.layout, fitted, blocks.latents)
            ratios["laplace"] = blocks.log_ratio
            if np.nanmedian(blocks.effective) < _LEAST_EFFICIENCY * proposals:
                doubt = "the Gaussian is too far from a block's posterior to be reweighted"

        bar.stage("solver")
        records = recorder.records(positions[None], rng)
        exact = np.where(records.failures.any(axis=-1), np.nan, records.log_density)[0]
        used = exact
        if evaluate:
            # Steps adapt to the sensitivities too, so this is the density that a sampler saw.
            used = np.array([point.log_density for point in in_threads(evaluate, positions)])
            ratios = {"solver": exact - used} | ratios
        if fit.find("sample_stats", "log_q") is not None:
            target = fit.draws("lp", "sample_stats") if is_marginal else used
            ratios["gaussian"] = target - fit.draws("log_q", "sample_stats")
        if not ratios:
            return conclude({}, [*notes, "The fit made no other approximation."], tolerance, None)

        bar.stage("report")
        ratios["all"] = functools.reduce(np.add, ratios.values()) + 0 * exact
        findings = {
            source: assess(
                ratio, table if source == "solver" else kept, doubt * (source in ("laplace", "all"))
            )
            for source, ratio in ratios.items()
        }
        if is_marginal and not doubt:
            shifts = _latent_shifts(loose.layout, table, blocks, is_inla).drop(kept.columns)
            if not np.ptp(
                kept.to_numpy(), axis=0
            ).any():  # The latents are all that there is to judge.
                findings["laplace"] = findings["laplace"]._replace(shifts=shifts)
            elif shifts.abs().max() > tolerance:
                name = shifts.abs().idxmax()
                notes.append(
                    "The verdict is on the kept sites. Among the marginalised ones, the largest "
                    f"shift is {shifts[name]:+.2f} sd, in {name}."
                )

        corrected = None
        if not (overall := findings["all"]).doubt:
            # Systematic resampling keeps the order, so that ArviZ sees repeats as autocorrelation.
            marks = (np.arange(count) + rng.random()) / count
            rows = np.minimum(np.searchsorted(np.cumsum(overall.weights), marks), count - 1)
            chosen = jax.tree.map(lambda column: column[:, rows], records)
            attrs = {"engine": "check", "seed": str(seed), "pareto_k": overall.pareto_k}
            corrected = recorder.tree(chosen, {"lp": chosen.log_density}, attrs)
        return conclude(findings, notes, tolerance, corrected)


def _check_data(density: Density, fit: Result) -> None:
    for name, values in density.observed().items():
        old = fit.find("observed_data", name)
        if old is not None and not (
            old.shape == values.shape and np.allclose(old, values, 1e-6, 0, equal_nan=True)
        ):
            raise ValueError(f"The result was fitted to other data: those of '{name}' differ.")


def _positions(density: Density, fit: Result) -> np.ndarray:
    """The draws in unconstrained space."""
    draws = {name: fit.draws(name) for name in density.layout.shapes}
    for name, values in draws.items():
        if values.shape[1:] != (shape := density.layout.sites[name].shape):
            raise ValueError(
                f"Site '{name}' has shape {shape}, but in the result {values.shape[1:]}."
            )
    rows = zip(*draws.values(), strict=True)
    return np.array([density.unconstrain(dict(zip(draws, row, strict=True))) for row in rows])


def _with_latents(layout: Layout, positions: np.ndarray, latents: dict) -> np.ndarray:
    positions, entries = positions.copy(), layout.entries()
    for name, values in latents.items():
        positions[:, entries[name]] = values
    return positions


def _latent_shifts(layout: Layout, table: pd.DataFrame, blocks: Blocks, is_inla: bool) -> pd.Series:
    """How far each latent's mean lies from that of its draws, in its posterior sds."""
    drawn = table.to_numpy()
    # Gaussian draws are centred on their mode, which unlike their mean has no noise.
    centres = drawn if is_inla else _with_latents(layout, drawn, blocks.modes)
    return np.nanmean(_with_latents(layout, drawn, blocks.means) - centres, axis=0) / table.std()
