"""Predictions for new times, regimens and subjects, from any engine's result or from the prior."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro import handlers

from numpyro_ode.infer import checks, runs
from numpyro_ode.infer.data import Data
from numpyro_ode.infer.density import random_keys
from numpyro_ode.infer.layout import Site, kind_of
from numpyro_ode.infer.matching import Known, Matcher, Unknown
from numpyro_ode.infer.programs import (
    CORES,
    Table,
    compile_in_background,
    computing,
    fill_rows,
    first_rows,
    in_threads,
    programs_of,
)
from numpyro_ode.infer.record import failure_stats
from numpyro_ode.infer.results import Result
from numpyro_ode.infer.starts import causes
from numpyro_ode.infer.subjects import SUBJECT, id_group, subject_ids, with_subjects
from numpyro_ode.infer.warn import collected_warnings, warn
from numpyro_ode.report.labels import Labels, label_axes
from numpyro_ode.sites.fingerprint import fingerprint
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

    checks.check_counts(seed=(seed, 0), draws=(1 if draws is None else draws, 1))
    if not callable(model):
        raise TypeError(f"`model` must be a function, but it is a {type(model).__name__}.")
    new, subject_dims, omit = (
        {x} if isinstance(x, str) else set(x) for x in (new, subject_dims, omit)
    )
    with computing(), collected_warnings() as warnings:
        simulator = _Simulator(model.model if isinstance(model, Marginal) else model, data)
        sites, ids = simulator.sites, subject_ids(simulator.data)
        names = [
            name for name in sites if sites[name].kind in ("latent", "deterministic", "observed")
        ]
        if unknown := omit - set(names):
            raise ValueError(f"`omit` names {sorted(unknown)}, but the sites are {names}.")
        kept = [name for name in names if name not in omit]
        width = sum(math.prod(sites[name].shape) for name in kept)
        checks.check_result_size(draws or 1, width)
        fit = None if result is None else Result(result, draws)
        shape = fit.shape if fit else (1, draws or _PRIOR_DRAWS)
        checks.check_result_size(math.prod(shape), width)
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


class _Simulator:
    """A model with its data. Unlike a `Density`, it may have discrete unknowns, or none."""

    sites: dict[str, Site]
    unknowns: dict[str, Unknown]

    def __init__(self, model: Callable, data: Any) -> None:
        self._model, self.data = model, Data(model, data)
        try:
            look = jax.jit(self._look).trace(self.data.floats)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            # The model hands float data to NumPy or Python.
            self.data = Data(model, data, traced=False)
            look = jax.jit(self._look).trace(self.data.floats)
        self._programs = programs_of(model, ("predict", repr(self.sites)))
        self._observed = self._compiled(look, xla_backend_optimization_level=0)
        self.guards = [name for name, site in self.sites.items() if site.kind == "guard"]

    def observed(self) -> dict[str, np.ndarray]:
        values = jax.tree.map(np.array, self._observed(self.data.floats))
        return {name: value for name, value in values.items() if not np.isnan(value).all()}

    def run(
        self, known: dict[str, Known], keys: np.ndarray, names: list[str], width: int
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The sites `names` for each key, and a bit mask of statuses for each key and guard."""
        capacity = int(np.clip(2**20 // max(width, 1), 1, 125))
        masks = {name: match.mask for name, match in known.items()}

        def simulate(given: dict, keys: Array, count: Array, floats: list) -> Any:
            def row(_: None, index: Array) -> tuple[None, Any]:
                key = jax.random.wrap_key_data(keys[index], impl="threefry2x32")
                own = {name: (draws[index], masks[name]) for name, draws in given.items()}
                return None, self._simulate(own, key, names, floats)

            return fill_rows(row, None, count, capacity)[1]

        def inputs(rows: np.ndarray) -> tuple:
            padded = np.resize(rows, capacity)
            given = {name: match.draws[padded] for name, match in known.items()}
            return given, keys[padded], len(rows), self.data.floats

        program = self._compiled(jax.jit(simulate).trace(*inputs(np.arange(1))))
        table, step = Table(len(keys)), min(capacity, -(-len(keys) // CORES))

        def write(start: int) -> None:
            rows = np.arange(start, min(start + step, len(keys)))
            table.write((), start, first_rows(program(*inputs(rows)), len(rows)))

        in_threads(write, range(0, len(keys), step))
        return table.columns

    def _compiled(self, traced: jax.stages.Traced, **options: Any) -> Callable:
        key = fingerprint(traced.jaxpr), str(traced.in_tree), str(traced.out_tree)
        if key not in self._programs:
            self._programs[key] = compile_in_background(traced, **options)
        return self._programs[key]

    def _trace(self, choose: Callable, key: Array, floats: list) -> dict[str, Any]:
        bound = functools.partial(self._model, **self.data.arguments(floats))
        chosen = handlers.substitute(handlers.seed(bound, key), substitute_fn=choose)
        return handlers.trace(chosen).get_trace()

    def _look(self, floats: list) -> dict[str, Array]:
        """Find the sites, and return the observations."""

        def anything(site: dict[str, Any]) -> Array | None:
            if kind_of(site) != "latent" or site["value"] is not None:
                return None
            try:
                return site["fn"](**site["kwargs"])
            except NotImplementedError:
                zeros = jnp.zeros(site["fn"].shape(site["kwargs"]["sample_shape"]))
                return site["fn"].support.feasible_like(zeros)

        trace = self._trace(anything, jax.random.key(0), floats)
        self.sites = {
            n: Site.of(kind, site) for n, site in trace.items() if (kind := kind_of(site))
        }
        self.unknowns, observed = {}, {}
        for name, site in self.sites.items():
            if site.kind == "latent":
                is_scanned = "_scan_current_index" in trace[name]["infer"]
                self.unknowns[name] = Unknown(site, _joint_axes(trace[name]["fn"]), is_scanned)
            elif site.kind == "observed":
                observed[name] = jnp.broadcast_to(jnp.asarray(trace[name]["value"]), site.shape)
        return observed

    def _simulate(self, given: dict, key: Array, names: list[str], floats: list) -> tuple:
        not_drawn = set()

        def choose(site: dict[str, Any]) -> Array | None:
            name, kind = site["name"], kind_of(site)
            if kind == "observed":
                if (value := runs.redraw(site, numpyro.prng_key())) is None:
                    not_drawn.add(name)
                return value
            if kind != "latent" or site["value"] is not None:
                return None
            value, mask = given.get(name, (None, np.array(False)))
            # Inside NumPyro's `scan` a site is one step of the whole.
            step = site["infer"].get("_scan_current_index", ...)
            if mask.all():
                return value[step]
            try:
                fresh = site["fn"](**site["kwargs"])
            except NotImplementedError:
                raise ValueError(
                    f"Site '{name}' has a prior that cannot be sampled, such as an improper one. "
                    "Give it a proper prior, or predict from a result that has it."
                ) from None
            return jnp.where(jnp.asarray(mask)[step], value[step], fresh) if mask.any() else fresh

        trace = self._trace(choose, key, floats)
        masks = [jnp.ravel((1 << jnp.asarray(trace[name]["value"])) & ~1) for name in self.guards]
        return (
            {name: jnp.asarray(trace[name]["value"]) for name in names if name not in not_drawn},
            jnp.array([jnp.bitwise_or.reduce(mask) for mask in masks], jnp.int32),
        )


def _joint_axes(prior: dist.Distribution) -> int:
    while isinstance(prior, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution):
        prior = prior.base_dist
    return prior.event_dim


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
    for guard, masks in zip(guards, failures.T, strict=True):
        for status in causes(masks):
            failed = f"Site '{guard.removesuffix('_status')}' failed with {status.name}"
            if status.is_mistake and masks.all():
                raise ValueError(f"{failed}. {status.advice}")
            count = np.sum(masks >> status & 1)
            warn(f"{failed} in {count} of {len(masks)} draws, which predict NaN. {status.advice}")
    if (failed_draws := failures.any(axis=1)).any():
        for name, value in values.items():
            if value.dtype.kind != "f":  # A count drawn from NaN looks like any other.
                values[name] = value.astype(float)
                values[name][failed_draws] = np.nan
