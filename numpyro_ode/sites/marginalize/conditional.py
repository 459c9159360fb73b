"""The Gaussian approximation to the latents, given the kept sites and the data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from numpyro_ode import mesh
from numpyro_ode.linalg import Cholesky, Symmetric
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.sites.marginalize.coordinates import Layout
from numpyro_ode.sites.marginalize.expansion import Integrand
from numpyro_ode.sites.marginalize.terms import LOG_ROOT_TAU, total


class Conditional(eqx.Module):
    """A flat vector holds the latent sites' coordinates, in the order in which they were named.

    The groups are the independent blocks of latents, or else all of them as one.
    """

    mode: Vector
    cholesky: Cholesky
    """Of the precision."""
    log_marginal: Float[Array, ""]
    """NaN if any group failed."""
    log_marginals: Float[Array, " groups"] | None
    """Each group's share, if there are several. Terms that involve no latent are in none."""
    status: Int[Array, " groups"]
    evaluations: Int[Array, " groups"]
    _integrand: Integrand
    layout: Layout = eqx.field(static=True)

    def unravel(self, flat: Vector) -> dict[str, Array]:
        """Each site's value, in NumPyro's unconstrained coordinates."""
        return self.layout.unconstrained(flat)

    def split(self, flat: Vector) -> dict[str, Array]:
        """Each site's part of any flat vector, such as the variances."""
        return self.layout.split(flat)

    def draw(self, noise: Vector) -> tuple[Vector, Float[Array, ""]]:
        """The draw that standard normal `noise` gives, and its log density."""
        precision = self.cholesky.matrix
        offset = self.cholesky.unwhiten(noise)
        log_density = (self.cholesky.logdet() - jnp.sum(offset * precision.mv(offset))) / 2
        return self.mode + offset, log_density - precision.structure.dimension * LOG_ROOT_TAU

    @eqx.filter_jit
    def log_joint(self, flat: Vector) -> Float[Array, ""]:
        """The log of the integrand, Jacobians included."""
        return total(self._integrand.logs(flat))

    @eqx.filter_jit
    def log_joints(self, flat: Vector) -> Float[Array, " groups"]:
        """Each group's share of `log_joint`."""
        return mesh.joined(jnp.atleast_1d(self._integrand.by_group(self._integrand.logs(flat))))

    @eqx.filter_jit
    def hessian(self, flat: Vector) -> Symmetric:
        """Of minus `log_joint`. It is differentiable, which gives the third derivatives."""
        return mesh.joined(self._integrand.evaluate(flat, fisher=False)[2])

    def detached(self) -> "Conditional":
        """The Gaussian without the model, and so without the three methods above."""
        return eqx.tree_at(lambda own: own._integrand, self, None)

    def attached(self, other: "Conditional") -> "Conditional":
        """A detached Gaussian, with the model of `other`."""
        return dataclasses.replace(self, _integrand=other._integrand)


def conditional_of(trace: Mapping[str, Mapping[str, Any]]) -> Conditional | None:
    """The conditional behind a trace of a marginal model, if it is one."""
    found = (site.get("infer", {}).get("conditional") for site in trace.values())
    return next((conditional for conditional in found if conditional is not None), None)
