"""Adaptive Gauss-Hermite quadrature over small independent groups of latents."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from numpyro_ode.linalg import Cholesky
from numpyro_ode.linalg.choice import rank_in_group
from numpyro_ode.linalg.memory import require
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.sites.marginalize.expansion import Integrand
from numpyro_ode.sites.marginalize.plan import Plan

_MOST_POINTS = 50_000


def check_quadrature(plan: Plan, nodes: int) -> None:
    if plan.structure.n_groups > 1 and not plan.grouping:
        cause = (
            f"site '{plan.shared[0]}' sums over several of them. Give it one term for each"
            if plan.shared
            else "the data are traced, so it can't tell which. Use `marginal.prepared(...)`"
        )
        raise ValueError(f"Quadrature needs each term to belong to one group, but {cause}.")
    width = int(np.bincount(plan.structure.groups).max())
    if width * np.log(nodes) > np.log(_MOST_POINTS):
        raise ValueError(
            f"Quadrature is for small independent groups of latents. The largest here has {width}, "
            f"which would take {nodes}^{width} points, and the limit is {_MOST_POINTS:,}."
        )
    require(nodes**width * plan.structure.n_groups, f"Quadrature with {nodes} nodes")


def log_correction(
    integrand: Integrand, mode: Vector, cholesky: Cholesky, log_peak: Array, nodes: int
) -> Float[Array, " groups"]:
    """The log of each group's integral over its Laplace approximation.

    That is the mean, under the Gaussian at the mode, of the integrand's ratio to that Gaussian.
    """
    structure = integrand.plan.structure
    ranks = rank_in_group(structure.groups)
    abscissas, weights = np.polynomial.hermite_e.hermegauss(nodes)
    # A narrower group ignores the last axes of the grid, whose weights sum to one.
    grid = np.indices((nodes,) * (ranks.max() + 1)).reshape(ranks.max() + 1, -1).T
    log_weights = np.log(weights / weights.sum())[grid].sum(axis=1).astype(mode.dtype)
    points = abscissas[grid].astype(mode.dtype)
    axes = jnp.asarray(ranks == np.arange(grid.shape[1])[:, None], mode.dtype)
    roots = jax.vmap(cholesky.unwhiten)(axes)

    @jax.checkpoint
    def log_ratio(point: Array) -> Array:
        logs = integrand.by_group(integrand.logs(mode + point @ roots))
        return logs - log_peak + structure.sum_groups(point[ranks] ** 2) / 2

    return jax.nn.logsumexp(lax.map(log_ratio, points) + log_weights[:, None], axis=0)
