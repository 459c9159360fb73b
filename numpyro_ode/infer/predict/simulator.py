"""A model with its data, compiled to run forwards from some of its unknowns."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array
from numpyro import handlers

from numpyro_ode.bounds import check_bounds
from numpyro_ode.infer import runs
from numpyro_ode.infer.data import Data, with_traced_floats
from numpyro_ode.infer.failures import bit_masks
from numpyro_ode.infer.layout import Site, kind_of
from numpyro_ode.infer.mistakes import with_remedies
from numpyro_ode.infer.predict.matching import Known, Unknown
from numpyro_ode.infer.programs import compile_in_background, programs_of
from numpyro_ode.infer.rows import Table, fill_rows, first_rows
from numpyro_ode.infer.workers import CORES, in_threads
from numpyro_ode.sites.fingerprint import fingerprint
from numpyro_ode.sites.marginalize.coordinates import is_scanned, step_of, unwrapped


class Simulator:
    """A model with its data. Unlike a `Density`, it may have discrete unknowns, or none."""

    sites: dict[str, Site]
    unknowns: dict[str, Unknown]

    def __init__(self, model: Callable, data: Any) -> None:
        self._model = model
        with with_remedies():
            look = with_traced_floats(model, data, self._trace_look)
        check_bounds(look.jaxpr)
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

    def _trace_look(self, data: Data) -> jax.stages.Traced:
        self.data = data
        return jax.jit(self._look).trace(data.floats)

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
                joint_axes = unwrapped(trace[name]["fn"])[0].event_dim
                self.unknowns[name] = Unknown(site, joint_axes, is_scanned(trace[name]))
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
            step = ... if step_of(site) is None else step_of(site)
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
        return (
            {name: jnp.asarray(trace[name]["value"]) for name in names if name not in not_drawn},
            bit_masks(trace[name]["value"] for name in self.guards),
        )
