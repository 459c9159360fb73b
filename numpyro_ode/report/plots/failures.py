"""Where in parameter space solves failed."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection, visuals

from numpyro_ode.report.labels import SAMPLE_DIMS, stored_name
from numpyro_ode.report.plots import panels

_MOST_SHOWN = 4
_SOLVED = "solved"


def plot_failures(
    result: xr.DataTree,
    *,
    var_names: Sequence[str] | None = None,
    backend: str | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """The draws in pairs of parameters, coloured by the cause of any failure.

    From `predict` and `laplace` these are the very points that failed. A chain cannot enter where
    solves fail, so from `mcmc` they are the draws whose trajectories ran into that region.

    Args:
        result: From an engine, or from `predict`, with which the whole prior can be explored.
        var_names: The sites to choose from, by default the unknowns. The four entries that best
            tell failures from the rest are shown.
        backend: ArviZ's name for it.
        pc_kwargs: For `PlotCollection.wrap`.
    """
    if "sample_stats" not in result.children or "failures" not in result["sample_stats"]:
        raise ValueError(
            "The result has no record of failures. Make it with an engine or `predict`."
        )
    failures = result["sample_stats"].dataset["failures"].transpose(*SAMPLE_DIMS, "cause")
    counts = failures.to_numpy().reshape(-1, failures.sizes["cause"])
    failed = counts.any(axis=1)
    outcome = np.where(failed, failures["cause"].to_numpy()[counts.argmax(axis=1)], _SOLVED)
    table = _telling(_entries(result, var_names), failed)
    if table.shape[1] == 1:
        table["draw"] = table.index
    pairs = list(itertools.combinations(table.columns, 2))

    outcomes = [_SOLVED, *np.unique(outcome[failed]).tolist()]
    points = panels.line_data("draws", [(table[x], table[y]) for x, y in pairs])
    layers = [points.where(xr.DataArray(outcome == name, dims="point")) for name in outcomes]
    data = xr.concat(layers, pd.Index(outcomes, name="outcome"))
    colors = ["#b0b0b0", *(f"C{i}" for i in range(1, len(outcomes)))]
    options = {"aes": {"color": ["outcome"]}, "color": colors} | pc_kwargs
    plots = panels.make_panels(
        data, (5.5, 4) if len(pairs) == 1 else (3.6, 3), False, backend, options
    )
    plots.map(visuals.scatter_xy, "draws", size=9, width=0)
    for panel, pair in enumerate(pairs):
        for name, set_scale in zip(pair, (visuals.set_xscale, visuals.set_yscale), strict=True):
            if table[name].max() > 50 * table[name].min() > 0:
                set_scale(None, plots.get_target(None, {panels.PANEL: panel}), "log")
    panels.label_panels(plots, [""] * len(pairs), *zip(*pairs, strict=True))
    plots.add_legend("outcome")
    plots.add_title(f"Failures at {failed.sum():,} of {len(failed):,} draws")
    return plots


def _entries(result: xr.DataTree, var_names: Sequence[str] | None) -> pd.DataFrame:
    """A column for each entry of the sites."""
    group = next(name for name in ("failed", "posterior", "prior") if name in result.children)
    draws = result[group].dataset
    if var_names is None and "log_prior" in result.children:
        var_names = list(map(str, result["log_prior"].data_vars))
    elif var_names is None:
        var_names = result.attrs.get("unknowns", "\n".join(map(str, draws))).splitlines()
    names = list(map(stored_name, [var_names] if isinstance(var_names, str) else var_names))
    if not names or set(names) - set(draws):
        raise ValueError(f"`var_names` must name some of {list(draws)}.")
    columns = {}
    for name in names:
        site = draws[name].transpose(*SAMPLE_DIMS, ...)
        values = site.to_numpy().reshape(site.shape[0] * site.shape[1], -1)
        labels = itertools.product(*(site[dim].to_numpy().astype(str) for dim in site.dims[2:]))
        for label, column in zip(labels, values.T, strict=True):
            columns[f"{name}[{', '.join(label)}]" if label else name] = column
    return pd.DataFrame(columns, dtype=float)


def _telling(table: pd.DataFrame, failed: np.ndarray) -> pd.DataFrame:
    """The entries in which failures lie most to one side, or to both."""
    ranks = table.rank(pct=True) - 0.5
    gaps = [(part[failed].mean() - part.mean()).abs() / part.std() for part in (ranks, ranks.abs())]
    order = np.argsort(-np.fmax(*gaps).fillna(0).to_numpy(), kind="stable")
    return table.iloc[:, order[:_MOST_SHOWN]].copy()
