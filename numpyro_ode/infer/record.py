"""From unconstrained positions to every site's values, and on to the `DataTree`."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from numpyro_ode.indexing import take
from numpyro_ode.infer import runs
from numpyro_ode.infer.arguments import check_result_size
from numpyro_ode.infer.density import KEY, Density, random_keys
from numpyro_ode.infer.failures import failure_stats
from numpyro_ode.infer.latents import NOISE, Placement, place_latents
from numpyro_ode.infer.layout import Kind
from numpyro_ode.infer.rows import Table, fill_rows, first_rows
from numpyro_ode.infer.searched import Searches
from numpyro_ode.infer.tables import id_group, subject_ids, with_subjects
from numpyro_ode.infer.workers import CORES, in_threads
from numpyro_ode.report.labels import GROUP, SAMPLE_DIMS, label_axes

if TYPE_CHECKING:
    import xarray as xr


GROUPS = ("posterior", "log_likelihood", "log_prior", "posterior_predictive")
_DRAWN = Placement()
_REDRAWS = 20


class Records(NamedTuple):
    """What the model gives at some positions. Each array leads with the positions' own axes."""

    posterior: dict[str, Any]
    log_likelihood: dict[str, Any]
    log_prior: dict[str, Any]
    posterior_predictive: dict[str, Any]
    log_density: Any
    failures: Any
    latents: dict[str, Any]
    """What `place_latents` tells of a marginal model's groups."""


class Recorder:
    """Turns an engine's positions into its result. Making one checks `dims` and `coords`.

    It is to make about `count` records, and refuses too many.
    With `given_latents`, a marginal model's positions are followed by its latents' coordinates.
    """

    def __init__(
        self,
        density: Density,
        dims: Any,
        coords: Any,
        omit: Collection[str],
        count: int,
        *,
        given_latents: bool = False,
    ) -> None:
        self._density = density
        size = density.layout.size + (len(density.floats[-1]) if given_latents else 0)
        layout = density.whole
        names = layout.names("latent", "deterministic", "observed")
        self._omit = {omit} if isinstance(omit, str) else set(omit)
        if unknown := self._omit - {*names, *GROUPS[1:]}:
            raise ValueError(
                f"`omit` names {sorted(unknown)}, but it can only name the sites {names} and the "
                f"groups {list(GROUPS[1:])}."
            )
        shapes = {name: layout.sites[name].shape for name in names}
        plates = {name: layout.sites[name].plates for name in names}
        self._ids = subject_ids(density.data)
        coords = with_subjects(coords, self._ids, layout.sites)
        self.labels = label_axes(shapes, plates, dims, coords)
        width = sum(math.prod(shapes[name]) for g in GROUPS for name in self._kept(g))
        check_result_size(count, width + size - density.layout.size)
        self._searches = searches = Searches(density, math.inf if given_latents else count)
        width += sum(leaf.size for leaf in searches.shapes())
        self._capacity = capacity = int(np.clip(2**20 // (width + layout.size), 1, 125))

        def trace() -> jax.stages.Traced:
            positions = jax.ShapeDtypeStruct((capacity, size), np.float64)
            keys = jax.ShapeDtypeStruct((capacity, *KEY.shape), KEY.dtype)
            rows = positions, keys, searches.shapes(capacity)
            return jax.jit(self._record_rows).trace(rows, 0, Placement(), density.floats)

        name = ("record", size, frozenset(self._omit), searches.is_borrowed)
        self._run = density.program(name, trace)

    def records(
        self, positions: np.ndarray, rng: np.random.Generator, placement: Placement = _DRAWN
    ) -> Records:
        """The records at positions with any leading axes, made on all cores."""
        flat = positions.reshape(math.prod(positions.shape[:-1]), positions.shape[-1])
        keys, table = random_keys(rng, len(flat)), Table(len(flat))
        step = min(self._capacity, -(-len(flat) // CORES))

        def write(start: int) -> None:
            rows = slice(start, start + step)
            for offset, records in self.chunks(flat[rows], keys[rows], placement):
                table.write((), start + offset, records)

        in_threads(write, range(0, len(flat), step))
        return jax.tree.map(lambda a: a.reshape(positions.shape[:-1] + a.shape[1:]), table.columns)

    def chunks(
        self, positions: np.ndarray, keys: np.ndarray, placement: Placement = _DRAWN
    ) -> Iterator[tuple[int, Records]]:
        """The records at a row of positions, a few at a time, each with its offset."""

        def run(rows: np.ndarray, attempt: int) -> Records:
            lent = jax.tree.map(lambda *a: np.stack(a), *map(self._searches.lent, positions[rows]))
            padded = np.resize(np.arange(len(rows)), self._capacity)
            given = jax.tree.map(lambda a: a[padded], (positions[rows], keys[rows] + attempt, lent))
            return first_rows(self._run(given, len(rows), placement), len(rows))

        for start in range(0, len(positions), self._capacity):
            rows = np.arange(start, min(start + self._capacity, len(positions)))
            records = run(rows, 0)
            # The Gaussian of marginalised sites may reach where the model has no density.
            for attempt in range(1, _REDRAWS + 1):
                if not (bad := _has_bad_latents(records)).any():
                    break
                records = jax.tree.map(np.array, records)
                for old, new in zip(
                    *map(jax.tree.leaves, (records, run(rows[bad], attempt))), strict=True
                ):
                    old[bad] = new
            if _has_bad_latents(records).any():
                raise ValueError(
                    "The model has no density at nearly all draws from the Gaussian of the "
                    "marginalised sites. Use `mcmc` on the original model."
                )
            yield start, records

    def tree(
        self,
        records: Records | None,
        sample_stats: Mapping[str, np.ndarray],
        attrs: Mapping[str, Any],
        fixed: Mapping[str, Mapping[str, np.ndarray]] | None = None,
        extras: Mapping[str, Mapping[str, tuple]] | None = None,
        drawn: Mapping[str, Mapping[str, np.ndarray]] | None = None,
    ) -> "xr.DataTree":
        """The result. `sample_stats["failures"]` holds bit masks, which are counted by cause.

        `fixed` and `drawn` are further groups of sites' values, without and with sample axes.
        """
        from numpyro_ode.report.tree import build_tree  # Slow to import; see `prepare_report`.

        def in_order(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {name: arrays[name] for name in self._density.whole.sites if name in arrays}

        stats: dict[str, tuple] = {name: (SAMPLE_DIMS, v) for name, v in sample_stats.items()}
        if "failures" in stats:
            stats |= failure_stats(sample_stats["failures"])
        by_group = None
        if records and records.latents:
            stats["inner_evaluations"] = (SAMPLE_DIMS, records.latents["inner_evaluations"])
            stats["latent_log_weight"] = (
                [*SAMPLE_DIMS, GROUP],
                records.latents["latent_log_weight"],
            )
            by_group = records.latents.get("log_marginals")
        fixed = {"observed_data": self._density.observed(), **(fixed or {})}
        drawn = {**{group: getattr(records, group) for group in GROUPS if records}, **(drawn or {})}
        return build_tree(
            {group: in_order(arrays) for group, arrays in drawn.items()},
            {group: in_order(arrays) for group, arrays in fixed.items()},
            self.labels,
            {"sample_stats": stats, **id_group(self._ids), **(extras or {})},
            attrs,
            by_group,
        )

    def _kept(self, group: str) -> list[str]:
        kinds: dict[str, tuple[Kind, ...]] = {
            "posterior": ("latent", "deterministic"),
            "log_prior": ("latent",),
        }
        names = self._density.whole.names(*kinds.get(group, ("observed",)))
        return [name for name in names if not self._omit & {name, group}]

    def _record_rows(
        self, rows: tuple, count: Array, placement: Placement, floats: list
    ) -> Records:
        def record(_: None, index: Array) -> tuple[None, Records]:
            position, key, lent = jax.tree.map(lambda column: take(column, index), rows)
            key = jax.random.wrap_key_data(key, impl="threefry2x32")
            return None, self._record(position, key, lent, placement, floats)

        return fill_rows(record, None, count, self._capacity)[1]

    def _record(
        self, position: Array, key: Array, lent: list, placement: Placement, floats: list
    ) -> Records:
        density, model = self._density, self._density.original(floats)
        free = density.layout.unflatten(position)
        stats: dict[str, Array] = {}
        if len(position) > density.layout.size:
            assert density.marginal is not None
            free |= density.marginal.layout.unconstrained(position[density.layout.size :])
        if density.marginal and len(position) == density.layout.size:
            log_density, failures, conditional = self._searches.traced(position, lent, floats)
            key, noise_key = jax.random.split(key)
            noise = free.pop(NOISE, jax.random.normal(noise_key, conditional.mode.shape))
            latents, stats = place_latents(conditional, noise, placement)
            whole, predicted = runs.score_and_replicate(model, free | latents, key)
            stats["latent_log_weight"] += jnp.where(jnp.isfinite(whole.log_joint), 0, -jnp.inf)
        else:
            whole, predicted = runs.score_and_replicate(model, free, key)
            log_density, failures = whole.log_joint + whole.log_jacobian, density.failures(whole)
        sources = (whole.values, whole.log_probs, whole.log_probs, predicted)
        groups = {
            group: {name: source[name] for name in self._kept(group) if name in source}
            for group, source in zip(GROUPS, sources, strict=True)
        }
        return Records(**groups, log_density=log_density, failures=failures, latents=stats)


def _has_bad_latents(records: Records) -> np.ndarray:
    if not records.latents:
        return np.zeros(len(records.log_density), bool)
    log_weight = records.latents["latent_log_weight"].sum(axis=-1)
    return np.isfinite(records.log_density) & ~np.isfinite(log_weight)


def prepare_report() -> None:
    """Import the reporting libraries, which takes over a second, while the compiler is busy."""
    import arviz_stats.base  # noqa: F401

    import numpyro_ode.report.tree  # noqa: F401
