"""Predictions for new times, regimens and subjects, from any engine's result or from the prior."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_ode.infer.arguments import check_counts, check_optional_counts, check_result_size
from numpyro_ode.infer.density import random_keys
from numpyro_ode.infer.failures import failure_stats, tally
from numpyro_ode.infer.layout import Site
from numpyro_ode.infer.predict.matching import Matcher, Unknown
from numpyro_ode.infer.predict.simulator import Simulator
from numpyro_ode.infer.programs import computing
from numpyro_ode.infer.results import Result
from numpyro_ode.infer.tables import SUBJECT, id_group, subject_ids, with_subjects
from numpyro_ode.infer.warn import collected_warnings, warn
from numpyro_ode.report.labels import Labels, label_axes
from numpyro_ode.sites.marginalize import Marginal

if TYPE_CHECKING:
    import xarray as xr

_PRIOR_DRAWS = 1000


def predict(
    model: Callable,
    data: Any = None,
    result: "xr.DataTree | None" = None,
    *,
    seed: int = 0,
    draws: int | None = None,
    new: Collection[str] = (),
    subject_dims: Collection[str] = (SUBJECT,),
    omit: Collection[str] = (),
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> "xr.DataTree":
    """Run the model on `data` at each draw of `result`, and draw every observed site again.

    The subjects of an event table are matched with the fit's by ID. Known ones keep their own
    latents, and new ones get theirs from the population.

    Args:
        model: The model that was fitted, marginalised or not.
        data: Its arguments by name. Observations are never used, so they may be NaN or `None`.
        result: From any engine. Without one, the unknowns come from their priors.
        seed: Fixes all that is drawn.
        draws: How many, spread evenly over the result's. By default all, or 1,000 from the prior.
        new: Sites and plates to draw afresh. `new="subject"` makes everybody a new subject.
        subject_dims: The plates or dimensions that run over a table's subjects. They need naming
            only if the table has as many subjects as the fit's, but not the same.
        omit: Sites to leave out of the result.
        dims: Names for the axes of sites, beyond those that plates and `result` give.
        coords: Labels along those axes. Entries are matched with the result's by these, and those
            that it lacks are new.

    Returns:
        An ArviZ `DataTree`. Latent and deterministic sites are in `posterior`, and observed ones
        in `posterior_predictive`; or, without a result, in `prior` and `prior_predictive`.
    """
    from numpyro_ode.report.tree import build_tree

    check_counts(seed=(seed, 0))
    check_optional_counts(draws=(draws, 1))
    new, subject_dims, omit = (
        {x} if isinstance(x, str) else set(x) for x in (new, subject_dims, omit)
    )
    with computing(), collected_warnings() as warnings:
        simulator = Simulator(model.model if isinstance(model, Marginal) else model, data)
        sites, ids = simulator.sites, subject_ids(simulator.data)
        names = [
            name for name in sites if sites[name].kind in ("latent", "deterministic", "observed")
        ]
        if unknown := omit - set(names):
            raise ValueError(f"`omit` names {sorted(unknown)}, but the sites are {names}.")
        kept = [name for name in names if name not in omit]
        width = sum(math.prod(sites[name].shape) for name in kept)
        check_result_size(draws or 1, width)
        fit = None if result is None else Result(result, draws)
        shape = fit.shape if fit else (1, draws or _PRIOR_DRAWS)
        check_result_size(math.prod(shape), width)
        _check_new(new, simulator.unknowns, fit)

        known = {}
        if fit:
            matcher = Matcher(fit, ids, coords or {}, subject_dims, new)
            matched = {name: matcher.known(name, site) for name, site in simulator.unknowns.items()}
            known = {name: match for name, match in matched.items() if match}
        labels = _labels(
            {name: sites[name] for name in names}, fit, ids, subject_dims, dims, coords
        )
        keys = random_keys(np.random.default_rng(seed), math.prod(shape))
        values, failures = simulator.run(known, keys, kept, width)
        _report_failures(values, failures, simulator.guards)

        group = "posterior" if fit else "prior"
        drawn: dict[str, dict] = {group: {}, f"{group}_predictive": {}}
        for name in filter(values.__contains__, kept):
            was_observed = fit and fit.find("observed_data", name) is not None
            suffix = "_predictive" if was_observed or sites[name].kind == "observed" else ""
            drawn[group + suffix][name] = values[name].reshape(shape + values[name].shape[1:])
        stats = failure_stats(failures.reshape(*shape, len(simulator.guards)))
        attrs = {"engine": "predict", "seed": str(seed), "unknowns": "\n".join(simulator.unknowns)}
        return build_tree(
            drawn,
            {"observed_data": simulator.observed()},
            labels,
            {"sample_stats": stats, **id_group(ids)},
            attrs | {"warnings": "\n".join(warnings)},
        )


def _check_new(new: set[str], unknowns: dict[str, Unknown], fit: Result | None) -> None:
    axes = [(*own.site.plates, *(fit.axes(name) if fit else ())) for name, own in unknowns.items()]
    allowed = list(dict.fromkeys([*unknowns, *(axis for own in axes for axis in own if axis)]))
    if stray := new - set(allowed):
        raise ValueError(f"`new` names {sorted(stray)}, but it can only name {allowed}.")


def _labels(
    sites: dict[str, Site],
    fit: Result | None,
    ids: np.ndarray | None,
    subject_dims: set[str],
    dims: Any,
    coords: Any,
) -> Labels:
    """The fit's names of axes, and its labels where they can only mean the same."""
    shapes = {name: site.shape for name, site in sites.items()}
    plates = {name: site.plates for name, site in sites.items()}
    named, old = fit.labels(sites) if fit else ({}, {})
    named = {name: axes for name, axes in named.items() if len(axes) == len(shapes[name])}
    axes = label_axes(shapes, plates, named | dict(dims or {}), None).dims
    sizes = {dim: n for name in sites for dim, n in zip(axes[name], shapes[name], strict=True)}
    of_unknowns = {dim for name in sites if sites[name].kind == "latent" for dim in axes[name]}
    same = {dim: old[dim] for dim in of_unknowns & set(old) if len(old[dim]) == sizes[dim]}
    if ids is not None:
        same |= {dim: ids for dim in subject_dims if sizes.get(dim) == len(ids)}
    return label_axes(shapes, plates, axes, same | with_subjects(coords, ids, sites))


def _report_failures(
    values: dict[str, np.ndarray], failures: np.ndarray, guards: list[str]
) -> None:
    for what, status, count in tally(guards, failures):
        if status.is_mistake and count == len(failures):
            raise ValueError(f"{what}. {status.advice}")
        warn(f"{what} in {count} of {len(failures)} draws, which predict NaN. {status.advice}")
    if (failed_draws := failures.any(axis=1)).any():
        for name, value in values.items():
            if value.dtype.kind != "f":  # A count drawn from NaN looks like any other.
                values[name] = value.astype(float)
                values[name][failed_draws] = np.nan
