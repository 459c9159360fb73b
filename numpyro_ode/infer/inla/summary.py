"""Means, standard deviations and quantiles in the sites' own units, with no random draws."""

import jax
import numpy as np
from jaxtyping import Array

from numpyro_ode.infer.density import Density
from numpyro_ode.infer.inla.cubature import evenly
from numpyro_ode.infer.inla.designs import Quantiles
from numpyro_ode.infer.inla.mixture import Mixture
from numpyro_ode.infer.inla.nodes import at
from numpyro_ode.infer.workers import in_threads
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.sites.marginalize.function import Function

LEVELS = (0.025, 0.5, 0.975)
STATISTICS = ("mean", "sd", "q2.5", "q50", "q97.5")

_POINTS = 2**13
_HERMITE = np.polynomial.hermite_e.hermegauss(9)


class Summariser:
    """Each summary leads with an axis of `STATISTICS`."""

    def __init__(self, density: Density) -> None:
        self._density = density
        positions = jax.ShapeDtypeStruct((_POINTS, density.layout.size), np.float64)
        self._kept_values = density.program(
            "kept values", lambda: jax.jit(self._kept).trace(positions, density.floats), quick=True
        )
        arguments = density.position, density.floats[-1], density.floats
        self._latent_values = density.program(
            "latent values", lambda: jax.jit(self._transformed).trace(*arguments), quick=True
        )

    def hyperparameters(self, quantiles: Quantiles) -> dict[str, np.ndarray]:
        positions, _ = quantiles(evenly(self._density.layout.size, _POINTS))
        return {
            name: np.array([v.mean(0), v.std(0), *np.quantile(v, LEVELS, axis=0, method="hazen")])
            for name, v in jax.device_get(self._kept_values(positions)).items()
        }

    def latents(self, mixture: Mixture, smoothed: Mixture, position: np.ndarray) -> dict:
        """Those whose entries are fixed, monotone functions of their own coordinates."""
        assert self._density.marginal is not None
        whole = mixture.pooled()
        quantiles = np.array(in_threads(smoothed.quantile, LEVELS))
        rows = np.vstack([whole.means, whole.sds, quantiles])

        def values(x: np.ndarray) -> dict[str, np.ndarray | None]:
            return jax.device_get(self._latent_values(position, x))

        parts = self._density.marginal.layout.split
        sites = values(whole.means[0])
        summary = {name: np.array([parts(row)[name] for row in rows]) for name in sites}
        if names := [name for name, value in sites.items() if value is not None]:
            weights = np.outer(_HERMITE[1] / _HERMITE[1].sum(), mixture.weights).ravel()
            spread = [values(x) for z in _HERMITE[0] for x in mixture.at(z)]
            for name in names:
                table = np.array([each[name] for each in spread])
                mean = np.tensordot(weights, table, 1)
                sd = np.sqrt(np.tensordot(weights, (table - mean) ** 2, 1))
                ends = np.sort([values(x)[name] for x in quantiles], axis=0)
                summary[name] = np.array([mean, sd, *ends])
        return summary

    def _kept(self, positions: Array, floats: list) -> dict[str, Array]:
        def values(position: Array) -> dict[str, Array]:
            found = self._density.score(position, floats).values
            return {name: found[name] for name in self._density.layout.shapes}

        return jax.lax.map(values, positions)

    def _transformed(self, position: Array, x: Vector, floats: list) -> dict[str, Array | None]:
        """The values of the sites that can be summarised, and None where they are `x` itself."""
        is_plain: dict[str, bool] = {}

        def read(position: Array, x: Vector) -> dict[str, tuple]:
            conditional, trace = at(self._density, position, floats)
            sites, found = trace(x), {}
            for latent in conditional.layout.latents:
                site = sites[latent.name]
                if latent.subspace or self._density.whole.sites[latent.name].is_elementwise:
                    transform = latent.transform(site)
                    found[latent.name] = site["value"], jax.tree.leaves(transform)
                    part = conditional.split(x)[latent.name]
                    is_plain[latent.name] = transform(part) is part
            return found

        function = Function.trace(read, position, x)
        depends = function.dependence()
        return {
            name: None if is_plain[name] else value
            for name, (value, _) in function(position, x).items()
            if not any(depends[name][1])
        }
