"""What the plots share: a site's draws by a table's rows, and a grid of labelled panels."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import xarray as xr
from arviz_base import rcParams
from arviz_plots import PlotCollection, visuals
from jaxtyping import Bool, Float

from numpyro_ode.report.labels import SAMPLE_DIMS, stored_name

PANEL = "panel"
_GROUPS = ("posterior_predictive", "prior_predictive", "posterior", "prior")


class Table(Protocol):
    """The part of `Events` that plots read."""

    ts: Any
    time: Any
    subject: Any
    dv: Any
    cens: Any
    ids: tuple
    endpoints: tuple

    def endpoint(self, label: Any) -> Bool[np.ndarray, " rows"]: ...

    def covariate(self, name: str, at: Any) -> Any: ...


def rows_of(table: Table, var_name: str, endpoint: Any) -> Bool[np.ndarray, " rows"]:
    """The rows of `endpoint`, which by default is the only one, or the one named as the site."""
    if not hasattr(table, "endpoints"):
        raise TypeError(
            f"A plot needs a table from `read_events`, not a {type(table).__name__}. For plain "
            "arrays, use `read_events({'ID': subject, 'TIME': time, 'DV': values})`."
        )
    if endpoint is None and len(table.endpoints) < 2:
        return np.ones(len(table.ts), bool)
    if endpoint is None and var_name not in table.endpoints:
        raise ValueError(f"Say which `endpoint` '{var_name}' is: one of {list(table.endpoints)}.")
    return table.endpoint(var_name if endpoint is None else endpoint)


def draws_of(result: xr.DataTree, var_name: str, rows: np.ndarray) -> Float[np.ndarray, "draws n"]:
    """A site that has an entry for each row of a table, or for each of the chosen `rows`."""
    groups = [result[group].dataset for group in _GROUPS if group in result.children]
    found = [group[stored_name(var_name)] for group in groups if stored_name(var_name) in group]
    if not found:
        raise ValueError(f"The result has no '{var_name}', only {[n for g in groups for n in g]}.")
    values = found[0].transpose(*SAMPLE_DIMS, ...).to_numpy()
    if values.shape[2:] not in ((len(rows),), (rows.sum(),)):
        raise ValueError(
            f"'{var_name}' has shape {values.shape[2:]}, but the table has {rows.sum()} such rows. "
            "Pass the table that the result was made with, and a site with a number for each row."
        )
    values = values.reshape(-1, values.shape[2]).astype(float, copy=False)
    return values[:, rows] if values.shape[1] == len(rows) else values


def padded(name: str, panels: Sequence[Any], axis: str, parts: list) -> xr.Dataset:
    """Each panel's equally long `parts`, with NaN to make all panels as long."""
    values = np.full((len(panels), len(parts), max(1, *(len(own[0]) for own in panels))), np.nan)
    for row, own in zip(values, panels, strict=True):
        row[:, : len(own[0])] = own
    return xr.Dataset(
        {name: ((PANEL, axis, "point"), values)}, {PANEL: range(len(panels)), axis: parts}
    )


def line_data(name: str, panels: Sequence[Any]) -> xr.Dataset:
    return padded(name, panels, "plot_axis", ["x", "y"])


def band_data(name: str, panels: Sequence[Any]) -> xr.Dataset:
    return padded(name, panels, "kwarg", ["x", "y_bottom", "y_top"])


def make_panels(
    data: xr.Dataset, size: tuple[float, float], shared: bool, backend: str | None, options: dict
) -> PlotCollection:
    """`size` is that of one panel, in inches. `options` go to `PlotCollection.wrap`."""
    count, backend = data.sizes[PANEL], backend or rcParams["plot.backend"]
    wrap = min(options.get("col_wrap") or (6 if count > 16 else 4 if count > 6 else 3), count)
    figure: dict[str, Any] = {"sharex": shared, "sharey": shared, "figsize_units": "inches"}
    figure["figsize"] = size[0] * wrap, size[1] * -(-count // wrap)
    figure |= {"layout": "constrained"} if backend == "matplotlib" else {}
    figure |= options.get("figure_kwargs", {})
    options = options | {"col_wrap": wrap, "figure_kwargs": figure}
    return PlotCollection.wrap(data, cols=[PANEL], backend=backend, **options)


def label_panels(
    plots: PlotCollection, titles: Sequence[str], xs: Sequence[str], ys: Sequence[str]
) -> None:
    # Matplotlib would read an ID with dollar signs as a formula.
    plain = {"parse_math": False} if plots.backend == "matplotlib" else {}
    for panel, texts in enumerate(zip(titles, xs, ys, strict=True)):
        target = plots.get_target(None, {PANEL: panel})
        writers = (visuals.labelled_title, visuals.labelled_x, visuals.labelled_y)
        for write, text in zip(writers, texts, strict=True):
            if text:
                write(None, target, text=text, **plain)


def outer_labels(plots: PlotCollection, x: str, y: str) -> tuple[list[str], list[str]]:
    """Labels for the panels at the bottom and at the left only."""
    columns = plots.viz["col_index"].to_numpy().tolist()
    xs = [x * (column not in columns[i + 1 :]) for i, column in enumerate(columns)]
    return xs, [y * (column == 0) for column in columns]
