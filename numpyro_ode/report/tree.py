"""The one `DataTree` that every engine returns."""

import importlib.metadata
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from numpyro_ode.indexing import unpack
from numpyro_ode.report.labels import GROUP, SAMPLE_DIMS, Labels, stored_name
from numpyro_ode.words import label

JOINED = "all_observations"

type Arrays = Mapping[str, np.ndarray]


def build_tree(
    drawn: Mapping[str, Arrays],
    fixed: Mapping[str, Arrays],
    labels: Labels,
    extras: Mapping[str, Mapping[str, tuple]],
    attrs: Mapping[str, str | int | float],
    by_group: np.ndarray | None = None,
) -> xr.DataTree:
    """Assemble groups of arrays, each array named for a site. Empty groups are left out.

    Arrays in `drawn` lead with a chain and a draw axis, and those in `fixed` don't. An array may
    lack its site's last axes, as a log probability lacks the event's. `extras` are further groups,
    of `(dims, values)` pairs. `by_group` is the marginal log likelihood of each independent group.
    """
    groups: dict[str, Any] = {}
    for source, leading in ((drawn, SAMPLE_DIMS), (fixed, ())):
        for group, arrays in source.items():
            groups[group] = {
                stored_name(name): ([*leading, *labels.dims[name]][: values.ndim], values)
                for name, values in arrays.items()
            }
    datasets = {
        group: _dataset(variables, {} if group in extras else labels.coords)
        for group, variables in (groups | dict(extras)).items()
        if variables
    }
    if "log_likelihood" in datasets:
        datasets["log_likelihood"] = _fit_for_loo(datasets["log_likelihood"])
    if by_group is not None and "log_likelihood" in datasets:
        # As a coordinate it is there for `var_name="by_group"`, yet no rival for the default.
        datasets["log_likelihood"] = datasets["log_likelihood"].assign_coords(
            {"by_group": ([*SAMPLE_DIMS, GROUP], by_group), GROUP: np.arange(by_group.shape[-1])}
        )
    library = {
        "inference_library": "numpyro_ode",
        "inference_library_version": importlib.metadata.version("numpyro-ode"),
    }
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=library | dict(attrs)), **datasets})


def _dataset(variables: Mapping[str, tuple], coords: Arrays) -> xr.Dataset:
    dataset = xr.Dataset(variables)
    return dataset.assign_coords(
        {
            dim: coords.get(str(dim), np.arange(size))
            for dim, size in dataset.sizes.items()
            if dim not in dataset.coords
        }
    )


def _fit_for_loo(log_likelihood: xr.Dataset) -> xr.Dataset:
    """One variable with an entry for each real observation, which is what `az.loo` needs.

    If there are several sites, or masked entries, that variable is a new one. The sites then stay
    as coordinates, so `log_likelihood["y"]` and `var_name="y"` still find them.
    """
    sites = list(log_likelihood.values())
    shape = sites[0].shape[:2]
    flat = [site.to_numpy().reshape(*shape, -1) for site in sites]
    joined = np.concatenate(flat, axis=-1) if len(flat) > 1 else flat[0]
    is_observed, is_constant = joined.any(axis=(0, 1)), np.ptp(joined, axis=(0, 1)) == 0
    # ArviZ refuses an observation that no unknown affects, so its last digits are made to vary.
    ramp = np.linspace(1, 1 + 1e-11, math.prod(shape)).reshape(*shape, 1)
    joined[..., is_observed & is_constant] *= ramp
    parts = unpack(joined, [site.shape[2:] for site in sites])
    views = {site.name: (site.dims, part) for site, part in zip(sites, parts, strict=True)}
    if is_observed.all() and len(sites) == 1:
        return log_likelihood.assign(views)
    names = np.array(
        [label(str(site.name), index) for site in sites for index in np.ndindex(site.shape[2:])]
    )
    if not is_observed.all():
        joined, names = joined[..., is_observed], names[is_observed]
    dim = f"{JOINED}_dim"
    coords = {**log_likelihood.coords, **views, dim: names}
    return xr.Dataset({JOINED: ([*SAMPLE_DIMS, dim], joined)}, coords)
