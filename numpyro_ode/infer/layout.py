"""What sites a model has, and where its unknowns lie in one flat, unconstrained vector."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, Unit, constraints
from numpyro.distributions.transforms import Transform

from numpyro_ode.indexing import unpack
from numpyro_ode.sites.failure import is_guard
from numpyro_ode.sites.marginalize import coordinates
from numpyro_ode.words import describe, label

type Kind = Literal["latent", "observed", "deterministic", "factor", "guard", "param"]


def kind_of(site: dict[str, Any]) -> Kind | None:
    """The part that a site plays in a fit, if any."""
    if site["type"] in ("deterministic", "param"):
        return site["type"]
    if site["type"] != "sample":
        return None
    if is_guard(site):
        return "guard"
    base: Distribution = site["fn"]
    while not isinstance(base, Unit) and hasattr(base, "base_dist"):
        base = base.base_dist
    if isinstance(base, Unit):
        return "factor"
    return "observed" if site["is_observed"] else "latent"


def transform_of(site: dict[str, Any]) -> Transform:
    """The map from unconstrained space to a latent site's support."""
    if site["fn"].support.is_discrete:
        raise ValueError(
            f"Site '{site['name']}' is discrete and has no data, so it has no gradient. If it is "
            "an observation, pass it in `data`. Otherwise sum it out, as `MixtureSameFamily` does."
        )
    return coordinates.transform_of(site)


@dataclass(frozen=True)
class Site:
    """A site's kind, its value's shape, and the plate, if any, along each axis."""

    kind: Kind
    shape: tuple[int, ...]
    plates: tuple[str | None, ...]
    is_elementwise: bool
    """Whether it is an unknown whose support constrains each entry by itself."""

    @classmethod
    def of(cls, kind: Kind, site: dict[str, Any]) -> "Site":
        shape = jnp.shape(site["value"])
        frames = site["cond_indep_stack"]
        if site["type"] == "sample":
            shape = jnp.broadcast_shapes(shape, site["fn"].shape())
            event_dims = [site["fn"].event_dim]
        else:  # Such a site doesn't say where its batch axes end. Most often they come first.
            depth = max((-frame.dim for frame in frames), default=0)
            event_dims = list(range(len(shape) - depth, -1, -1))
        plates: list[str | None] = [None] * len(shape)
        for event_dim in event_dims:
            for frame in frames:
                axis = len(shape) - event_dim + frame.dim
                if axis >= 0 and shape[axis] == frame.size:
                    plates[axis] = frame.name
            if any(plates):
                break
        support = site["fn"].support if kind == "latent" else None
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        return cls(kind, shape, tuple(plates), support is not None and support.event_dim == 0)


@dataclass(frozen=True)
class Layout:
    """Every site in the model's order, and the unconstrained shape of each unknown."""

    sites: dict[str, Site]
    shapes: dict[str, tuple[int, ...]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def names(self, *kinds: Kind) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    def unflatten(self, position: Any) -> dict[str, Any]:
        return dict(zip(self.shapes, unpack(position, self.shapes.values()), strict=True))

    def entries(self) -> dict[str, np.ndarray]:
        """Where each unknown's entries lie in a position."""
        return self.unflatten(np.arange(self.size))

    def labels(self) -> list[str]:
        """A name such as `eta[3, 0]` for each entry of a position."""
        return [
            label(name, index) for name, shape in self.shapes.items() for index in np.ndindex(shape)
        ]

    def describe(self, chosen: np.ndarray) -> str:
        """The entries that a mask over a position picks, in words."""
        return describe(self.unflatten(chosen))
