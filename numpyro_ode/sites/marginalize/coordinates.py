"""The coordinates in which latent sites are integrated, as one flat vector."""

import math
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from jaxtyping import Array, Bool, Float
from numpyro import distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import IdentityTransform, Transform

from numpyro_ode.indexing import unpack
from numpyro_ode.words import describe

type Site = dict[str, Any]

WRAPPERS = (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution)
# Each constraint costs two solves a factorisation. Short or many events are better off as blocks.
_SHORTEST_ZERO_SUM = 17
_MOST_COPIES = 64


@singledispatch
def linear_constraints(
    support: Any, event_shape: tuple[int, ...]
) -> Float[np.ndarray, "rows size"] | None:
    """C, if `support` is the subspace C x = 0 of flattened events.

    A site with such a support keeps its own coordinates, in which its precision is sparse. To
    register one, its `biject_to` must preserve lengths, and its distributions' `log_prob` must be
    smooth off the subspace too.
    """
    return None


@linear_constraints.register(constraints.zero_sum)
def _zero_sum(support: Any, event_shape: tuple[int, ...]) -> np.ndarray | None:
    is_long_vector = len(event_shape) == 1 and event_shape[0] >= _SHORTEST_ZERO_SUM
    return np.ones((1, *event_shape)) if is_long_vector else None


@dataclass(frozen=True)
class Subspace:
    normals: Float[np.ndarray, "rows size"]  # Orthonormal, over the whole flattened site.
    transform: Transform  # From NumPyro's unconstrained coordinates.

    @classmethod
    def of(cls, site: Site) -> "Subspace | None":
        shape, support = shape_of(site), site["fn"].support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        batch = len(shape) - support.event_dim
        matrix, copies = linear_constraints(support, shape[batch:]), math.prod(shape[:batch])
        if matrix is None or copies > _MOST_COPIES or step_of(site) is not None:
            return None
        return cls(np.kron(np.eye(copies), scipy.linalg.orth(matrix.T).T), biject_to(support))

    def project(self, x: Array) -> Array:
        """Remove rounding errors that would fail the support's check, but no derivative."""
        normals = self.normals.astype(x.dtype)
        return x - lax.stop_gradient((normals @ x.ravel()) @ normals).reshape(x.shape)


@dataclass(frozen=True)
class Latent:
    """A marginalised site. `shape` is that of its coordinates."""

    name: str
    shape: tuple[int, ...]
    is_masked: bool
    subspace: Subspace | None = field(compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def transform(self, site: Site) -> Transform:
        return IdentityTransform() if self.subspace else transform_of(site)

    def value(self, site: Site, x: Array) -> Array:
        return self.subspace.project(x) if self.subspace else transform_of(site)(x)


@dataclass(frozen=True)
class Layout:
    """The latent sites, one after another."""

    latents: tuple[Latent, ...]

    @property
    def size(self) -> int:
        return sum(latent.size for latent in self.latents)

    @property
    def by_name(self) -> dict[str, Latent]:
        return {latent.name: latent for latent in self.latents}

    def split(self, flat: Any) -> dict[str, Any]:
        parts = unpack(flat, [latent.shape for latent in self.latents])
        return dict(zip(self.by_name, parts, strict=True))

    def unconstrained(self, flat: Array) -> dict[str, Array]:
        """Each site in NumPyro's own unconstrained coordinates."""
        parts = self.split(flat)
        for latent in self.latents:
            if latent.subspace:
                parts[latent.name] = latent.subspace.transform.inv(parts[latent.name])
        return parts

    def normals(self) -> Float[np.ndarray, "rows size"]:
        """All the linear constraints."""
        return scipy.linalg.block_diag(
            *(
                latent.subspace.normals if latent.subspace else np.zeros((0, latent.size))
                for latent in self.latents
            )
        )

    def describe(self, chosen: Bool[np.ndarray, " size"]) -> str:
        return describe(self.split(chosen))


def shape_of(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def step_of(site: Site) -> Array | None:
    """The index of the step, for a site that is being run inside NumPyro's `scan`."""
    return site["infer"].get("_scan_current_index")


def is_scanned(site: Site) -> bool:
    """Whether a site lies in NumPyro's `scan`. In a finished trace it has no step."""
    return "_scan_current_index" in site["infer"]


def unwrapped(distribution: dist.Distribution, weight: Any = 1.0) -> tuple[dist.Distribution, Any]:
    """What lies under `expand`, `to_event` and `mask`; and `weight`, which is zero where masked."""
    while isinstance(distribution, WRAPPERS):
        if isinstance(distribution, dist.Independent):
            weight = jnp.expand_dims(weight, range(-distribution.reinterpreted_batch_ndims, 0))
        elif isinstance(distribution, dist.MaskedDistribution):
            weight = jnp.where(distribution._mask, weight, 0)  # NumPyro has no public view of it.
        distribution = distribution.base_dist
    return distribution, weight


def transform_of(site: Site) -> Transform:
    try:
        return biject_to(site["fn"].support)
    except NotImplementedError:
        raise ValueError(
            f"Site '{site['name']}' has the support {site['fn'].support}, which cannot be mapped "
            "to unconstrained space. Rewrite it with `numpyro.handlers.reparam`."
        ) from None


def centre(site: Site, transform: Transform) -> Array:
    """The coordinates of a typical value under the site's prior; zero where there is none."""
    shape = shape_of(site)
    try:
        x = transform.inv(jnp.broadcast_to(_typical(site["fn"]), shape).astype(float))
    except NotImplementedError:
        return jnp.zeros(transform.inverse_shape(shape))
    return lax.stop_gradient(jnp.where(jnp.isfinite(x), x, 0))


def _typical(distribution: dist.Distribution) -> Array:
    """The mean, taken before any transform: a vague log-normal's own mean is far from typical."""
    if isinstance(distribution, WRAPPERS):
        return _typical(distribution.base_dist)
    if isinstance(distribution, dist.TransformedDistribution):
        base = distribution.base_dist
        value = jnp.broadcast_to(_typical(base), base.shape())
        for transform in distribution.transforms:
            value = transform(value)
        return value
    if isinstance(distribution, dist.Cauchy | dist.StudentT):
        return distribution.loc
    if isinstance(distribution, dist.HalfCauchy):
        return distribution.scale
    return distribution.mean
