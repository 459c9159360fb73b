"""The visual predictive check: percentiles of the data against those of simulated studies."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection, visuals
from jaxtyping import ArrayLike, Float, Int

from numpyro_ode.report.labels import stored_name
from numpyro_ode.report.plots import panels
from numpyro_ode.report.plots.panels import Table

_PER_BIN = 20
_MOST_BINS = 16


def plot_vpc(
    result: xr.DataTree,
    table: Table,
    var_name: str,
    *,
    endpoint: Any = None,
    x: str | None = None,
    by: str | None = None,
    bins: int | ArrayLike | None = None,
    percentiles: Sequence[float] = (5, 50, 95),
    prob: float = 0.95,
    corrected: bool = False,
    backend: str | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Lines are percentiles of the data in each bin. Bands are where simulations put them.

    If any value is censored, data and simulations alike are cut off at the limit.

    Args:
        result: From `predict(model, data, fit, new="subject")`. A fit's own predictions would
            keep each subject's latents, and so could not show a wrong population model.
        table: The one that `result` was made with.
        var_name: The observed site.
        endpoint: Which, if there are several and none is named `var_name`.
        x: A column to use instead of time, such as the time after a dose.
        by: A column for each of whose values there is a panel.
        bins: How many, of about equal counts; or the edges between them.
        percentiles: Which to compare.
        prob: The mass of each band.
        corrected: Whether to scale each value by its bin's median prediction over its own, which
            removes differences of dose and covariates (Bergstrand and others, 2011).
        backend: ArviZ's name for it.
        pc_kwargs: For `PlotCollection.wrap`.
    """
    if not 0 < prob < 1 or not all(0 <= level <= 100 for level in percentiles):
        raise ValueError("`prob` must lie between 0 and 1, and `percentiles` from 0 to 100.")
    rows = panels.rows_of(table, var_name, endpoint)
    studies, limits = _studies(result, table, var_name, rows)
    where = np.asarray(table.time if x is None else table.covariate(x, "observation"), float)[rows]
    strata = np.zeros(len(where)) if by is None else table.covariate(by, "observation")[rows]
    typical = np.median(studies[1:], axis=0) if corrected else np.ones(len(where))
    if np.any(typical <= 0):
        raise ValueError(
            "`corrected` divides by each row's median prediction, and one is not positive."
        )

    curves, points, values = [], [], np.unique(strata)
    for value in values:
        own = np.flatnonzero(strata == value)
        numbers = _bin(where[own], bins)
        members = [own[numbers == number] for number in np.unique(numbers)]
        for member in members:
            studies[:, member] *= np.median(typical[member]) / typical[member]
        found = np.stack([np.percentile(studies[:, m], percentiles, axis=1) for m in members], -1)
        low, high = np.quantile(found[:, 1:], [0.5 - prob / 2, 0.5 + prob / 2], axis=1)
        curves.append((np.array([np.median(where[m]) for m in members]), found[:, 0], low, high))
        points.append((where[own], studies[0, own]))

    size = (7.5, 4.5) if len(values) == 1 else (4.2, 3.4)
    plots = panels.make_panels(panels.line_data(var_name, points), size, True, backend, pc_kwargs)
    plots.map(visuals.scatter_xy, "observed", color="B2", size=6, alpha=0.35, width=0)
    for i, level in enumerate(percentiles):
        color, style = ("C1", "C0") if level == 50 else ("C0", "C1")
        band = panels.band_data(var_name, [(at, low[i], high[i]) for at, _, low, high in curves])
        plots.map(visuals.fill_between_y, f"simulated_{level}", data=band, color=color, alpha=0.3)
        line = panels.line_data(var_name, [(at, seen[i]) for at, seen, _, _ in curves])
        plots.map(visuals.line_xy, f"observed_{level}", data=line, color="B1", linestyle=style)
    for i, limit in enumerate([] if corrected else limits):
        line = panels.line_data(var_name, [([where.min(), where.max()], [limit] * 2)] * len(values))
        plots.map(visuals.line_xy, f"limit_{i}", data=line, color="B2", linestyle="C2", width=1)
    titles = [f"{by} {v if isinstance(v, str) else f'{v:g}'}" if by else "" for v in values]
    y = f"{var_name}, prediction-corrected" if corrected else var_name
    panels.label_panels(plots, titles, *panels.outer_labels(plots, x or "time", y))
    levels = ", ".join(f"{level:g}" for level in percentiles)
    plots.add_title(f"Percentiles {levels}: observed (lines), simulated ({prob:.0%} bands)")
    return plots


def _studies(
    result: xr.DataTree, table: Table, var_name: str, rows: np.ndarray
) -> tuple[Float[np.ndarray, "studies n"], list[float]]:
    """The real study and then the simulated ones, and the limits at which all are cut off."""
    draws, seen = panels.draws_of(result, var_name, rows), np.asarray(table.dv)[rows]
    if "observed_data" in result.children and stored_name(var_name) in result["observed_data"]:
        # The model may have transformed DV.
        seen = result["observed_data"][stored_name(var_name)].to_numpy()
        seen = seen[rows] if len(seen) == len(rows) else seen
    failed = np.isnan(draws).any(axis=1)
    if failed.all() or not len(seen) or np.isnan(seen).any():
        raise ValueError(f"'{var_name}' needs observations, and simulations that did not fail.")
    if failed.any():
        warnings.warn(f"{failed.sum()} simulations failed, and are left out.", stacklevel=3)
    cens = np.asarray(table.cens)[rows]
    limits = np.max(seen[cens == 1], initial=-np.inf), np.min(seen[cens == -1], initial=np.inf)
    return np.clip(np.vstack([seen, draws[~failed]]), *limits), list(filter(np.isfinite, limits))


def _bin(x: np.ndarray, bins: Any) -> Int[np.ndarray, " n"]:
    """Each point's bin. Equal values share one."""
    if np.ndim(bins):
        return np.searchsorted(np.sort(bins), x, side="right")
    if bins is not None and bins < 1:
        raise ValueError(f"`bins` must be at least 1, but it is {bins}.")
    count = bins or int(np.clip(len(x) // _PER_BIN, 1, _MOST_BINS))
    _, index, sizes = np.unique(x, return_inverse=True, return_counts=True)
    if len(sizes) <= count:
        return index
    return ((np.cumsum(sizes) - sizes / 2) * count // len(x)).astype(int)[index]
