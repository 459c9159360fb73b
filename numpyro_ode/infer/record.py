"""From unconstrained positions to every site's values, and on to the `DataTree`."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from numpyro_ode.infer import runs
from numpyro_ode.infer.density import KEY, Density, random_keys
from numpyro_ode.infer.programs import fill_rows, in_threads
from numpyro_ode.report.labels import SAMPLE_DIMS, label_axes
from numpyro_ode.status import Status

if TYPE_CHECKING:
    import xarray as xr


class Records(NamedTuple):
    """What the model gives at some positions. Each array leads with the positions' own axes."""

    posterior: dict[str, Any]
    log_likelihood: dict[str, Any]
    log_prior: dict[str, Any]
    posterior_predictive: dict[str, Any]
    log_density: Any
    failures: Any


class Recorder:
    """Turns an engine's positions into its result. Making one checks `dims` and `coords`."""

    def __init__(self, density: Density, dims: Any, coords: Any) -> None:
        self._density = density
        layout = density.layout
        names = layout.names("latent", "deterministic", "observed")
        shapes = {name: layout.sites[name].shape for name in names}
        plates = {name: layout.sites[name].plates for name in names}
        self._labels = label_axes(shapes, plates, dims, coords)
        self.width = 3 * sum(map(math.prod, shapes.values()))
        self._capacity = capacity = int(np.clip(2**21 // self.width, 1, 125))

        def trace() -> jax.stages.Traced:
            positions = jax.ShapeDtypeStruct((capacity, layout.size), np.float64)
            keys = jax.ShapeDtypeStruct((capacity, *KEY.shape), KEY.dtype)
            return jax.jit(self._record_rows).trace(positions, keys, 0, density.data.floats)

        self._run = density.program("record", trace)

    def records(self, positions: np.ndarray, rng: np.random.Generator) -> Records:
        flat = positions.reshape(-1, positions.shape[-1])
        keys = random_keys(rng, len(flat))

        def chunk(start: int) -> Records:
            rows = np.arange(start, start + self._capacity)
            count = min(self._capacity, len(flat) - start)
            padded = (array.take(rows, axis=0, mode="clip") for array in (flat, keys))
            return jax.tree.map(lambda a: np.asarray(a)[:count], self._run(*padded, count))

        chunks = in_threads(chunk, range(0, len(flat), self._capacity))
        return jax.tree.map(
            lambda *parts: np.concatenate(parts).reshape(positions.shape[:-1] + parts[0].shape[1:]),
            *chunks,
        )

    def tree(
        self,
        records: Records | None,
        sample_stats: Mapping[str, np.ndarray],
        attrs: Mapping[str, Any],
        fixed: Mapping[str, Mapping[str, np.ndarray]] | None = None,
        extras: Mapping[str, Mapping[str, tuple]] | None = None,
    ) -> "xr.DataTree":
        """The result. `sample_stats["failures"]` holds bit masks, which are counted by cause."""
        from numpyro_ode.report.tree import build_tree  # Slow to import; see `prepare_report`.

        def in_order(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {name: arrays[name] for name in self._density.layout.sites if name in arrays}

        stats: dict[str, tuple] = {name: (SAMPLE_DIMS, v) for name, v in sample_stats.items()}
        if "failures" in stats:
            masks = np.bitwise_or.reduce(sample_stats["failures"], axis=-1)
            causes = [status for status in Status if status]
            counts = np.stack([masks >> status & 1 for status in causes], axis=-1).astype(np.int8)
            stats["failures"] = ([*SAMPLE_DIMS, "cause"], counts)
            stats["cause"] = ("cause", [status.name for status in causes])
        groups = ("posterior", "log_likelihood", "log_prior", "posterior_predictive")
        fixed = {"observed_data": self._density.observed(), **(fixed or {})}
        return build_tree(
            {group: in_order(getattr(records, group)) for group in groups if records},
            {group: in_order(arrays) for group, arrays in fixed.items()},
            self._labels,
            {"sample_stats": stats, **(extras or {})},
            attrs,
        )

    def _record_rows(self, positions: Array, keys: Array, count: Array, floats: list) -> Records:
        density, layout = self._density, self._density.layout

        def record(_: None, index: Array) -> tuple[None, Records]:
            score = density.score(positions[index], floats)
            latents = {name: score.values[name] for name in layout.shapes}
            key = jax.random.wrap_key_data(keys[index], impl="threefry2x32")
            arguments = density.data.arguments(floats)
            return None, Records(
                posterior=score.values,
                log_likelihood={name: score.log_probs[name] for name in layout.names("observed")},
                log_prior={name: score.log_probs[name] for name in latents},
                posterior_predictive=runs.replicate(density.model, arguments, latents, key),
                log_density=score.log_joint + score.log_jacobian,
                failures=density.failures(score),
            )

        return fill_rows(record, None, count, self._capacity)[1]


def prepare_report() -> None:
    """Import the reporting libraries, which takes over a second, while the compiler is busy."""
    import arviz_stats.base  # noqa: F401

    import numpyro_ode.report.tree  # noqa: F401
