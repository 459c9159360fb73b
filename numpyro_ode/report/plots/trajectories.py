"""Bands of predicted trajectories over the data, with a panel for each subject."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection, visuals

from numpyro_ode.report.plots import panels
from numpyro_ode.report.plots.panels import Table

_MOST_SUBJECTS = 36


def plot_trajectories(
    result: xr.DataTree,
    table: Table,
    var_name: str,
    *,
    data: Table | None = None,
    endpoint: Any = None,
    subjects: Sequence[Any] | None = None,
    probs: Sequence[float] = (0.5, 0.9),
    backend: str | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """The median of a site and its central intervals against time, and the observations.

    Args:
        result: From `predict` or from an engine.
        table: The one that `result` was made with, such as `events.at()`.
        var_name: A site with an entry for each of the table's rows, or of the endpoint's.
        data: The table whose DV to show, by default `table`. Censored values are in another colour.
        endpoint: Which, if there are several and none is named `var_name`.
        subjects: Their IDs. By default the first 36.
        probs: The mass of each interval.
        backend: ArviZ's name for it.
        pc_kwargs: For `PlotCollection.wrap`.
    """
    if not all(0 < prob < 1 for prob in probs):
        raise ValueError(f"`probs` must lie between 0 and 1, but they are {probs}.")
    rows, data = panels.rows_of(table, var_name, endpoint), table if data is None else data
    draws, seen = panels.draws_of(result, var_name, rows), panels.rows_of(data, var_name, endpoint)
    names = list(map(str, table.ids))
    shown = names[:_MOST_SUBJECTS] if subjects is None else list(map(str, subjects))
    if not shown or set(shown) - set(names):
        raise ValueError(f"`subjects` must be IDs of the table, such as {list(table.ids[:3])}.")

    levels = [0.5, *(0.5 + side * prob / 2 for prob in probs for side in (-1, 1))]
    ts, subject = np.asarray(table.ts)[rows], np.asarray(table.subject)[rows]
    owners = np.array(list(map(str, data.ids)))[data.subject]
    curves, points = [], []
    for name in shown:
        own = np.flatnonzero(subject == names.index(name))
        solved = draws[:, own][~np.isnan(draws[:, own]).any(axis=1)]
        quantiles = np.quantile(solved if len(solved) else draws[:, own], levels, axis=0)
        curves.append(np.vstack([ts[own], quantiles]))
        points.append(seen & (owners == name))

    median = panels.line_data(var_name, [curve[:2] for curve in curves])
    plots = panels.make_panels(median, (2.6, 2.0), True, backend, pc_kwargs)
    for i, prob in enumerate(probs):
        band = panels.band_data(var_name, [curve[[0, 2 * i + 2, 2 * i + 3]] for curve in curves])
        plots.map(visuals.fill_between_y, f"band_{prob}", data=band, color="C0", alpha=0.25)
    plots.map(visuals.line_xy, "median", color="C0", width=1)
    for label, code, marker in (("observed", 0, "C0"), ("below", 1, "C4"), ("above", -1, "C2")):
        chosen = [own & (data.cens == code) for own in points]
        marks = panels.line_data(var_name, [(data.ts[own], data.dv[own]) for own in chosen])
        color = "C1" if code else "B1"
        plots.map(visuals.scatter_xy, label, data=marks, color=color, marker=marker, size=9)
    titles = [f"ID {name}" for name in shown]
    panels.label_panels(plots, titles, *panels.outer_labels(plots, "time", var_name))
    if subjects is None and len(shown) < len(names):
        plots.add_title(f"The first {len(shown)} of {len(names):,} subjects")
    return plots
