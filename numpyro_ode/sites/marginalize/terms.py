"""The log integrand as a sum of terms, kept apart so that independent groups can be told."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from numpyro import distributions as dist
from numpyro.distributions.transforms import IdentityTransform, IndependentTransform

from numpyro_ode.sites.failure import is_guard
from numpyro_ode.sites.marginalize.coordinates import Layout, Site, step_of
from numpyro_ode.sites.marginalize.fisher import Information, information
from numpyro_ode.sites.marginalize.survey import Survey, is_unobserved

# A site's name, and "density", "jacobian" or "padding".
type Key = tuple[str, str]
type LogTerms = dict[Key, Float[Array, "..."]]

LOG_ROOT_TAU = math.log(math.tau) / 2


class Terms(NamedTuple):
    logs: LogTerms
    statuses: dict[str, Int[Array, "..."]]
    """Of the guards inside the integrand."""
    information: dict[Key, list[Information]]
    """If asked for, that of each observed site whose distribution has a formula."""


def total(logs: LogTerms) -> Float[Array, ""]:
    return sum(map(jnp.sum, logs.values()), jnp.zeros(()))


def flatten(logs: LogTerms) -> Float[Array, " terms"]:
    return jnp.concatenate([jnp.ravel(logs[key]) for key in sorted(logs)])


def own_part(site: Site, parts: dict[str, Array]) -> Array:
    """The site's entry of `parts`, or inside a `scan` the current step of it."""
    step = step_of(site)
    return parts[site["name"]] if step is None else parts[site["name"]][step]


def choosing(layout: Layout, x: Array, inputs: dict[str, Array]) -> Callable[[Site], Array | None]:
    """A substitution that puts the latents at `x`, and the kept sites and params at `inputs`."""
    latents, parts = layout.by_name, layout.split(x)

    def choose(site: Site) -> Array | None:
        if is_unobserved(site) and site["name"] in latents:
            return latents[site["name"]].value(site, own_part(site, parts))
        return inputs.get(site["name"])

    return choose


def read_terms(
    trace: dict[str, Site], survey: Survey, x: Array, idle: Bool[ArrayLike, " size"], fisher: bool
) -> Terms:
    """The terms of a run at `x`.

    An `idle` latent is masked out and affects nothing, as a padded subject's does. It gets a
    standard normal density, which integrates to one.
    """
    layout, terms = survey.layout, Terms({}, {}, {})
    for name in [*survey.observed, *layout.by_name, *survey.children]:
        site = trace[name]
        if is_guard(site):
            terms.statuses[name] = jnp.asarray(site["value"])
            continue
        distribution, scale = _elementwise(site)
        log_prob = distribution.log_prob(site["value"])
        terms.logs[name, "density"] = log_prob if site["scale"] is None else scale * log_prob
        if fisher and site["is_observed"] and (known := information(distribution, log_prob, scale)):
            terms.information[name, "density"] = known
    parts, idle_parts = layout.split(x), layout.split(idle)
    for name, latent in layout.by_name.items():
        transform, part, unused = latent.transform(trace[name]), parts[name], idle_parts[name]
        while isinstance(transform, IndependentTransform):
            transform = transform.base_transform
        if latent.is_masked:
            terms.logs[name, "padding"] = jnp.where(unused, -(part**2) / 2 - LOG_ROOT_TAU, 0)
        if not isinstance(transform, IdentityTransform):
            jacobian = transform.log_abs_det_jacobian(part, trace[name]["value"])
            if latent.is_masked:
                event = range(-transform.domain.event_dim, 0)
                jacobian = jnp.where(jnp.all(unused, axis=tuple(event)), 0, jacobian)
            terms.logs[name, "jacobian"] = jacobian
    return terms


def _elementwise(site: Site) -> tuple[dist.Distribution, Array]:
    """The distribution without `to_event`, which would sum over subjects, and the site's scale."""
    distribution = site["fn"]
    scale = jnp.asarray(1.0 if site["scale"] is None else site["scale"])
    while isinstance(distribution, dist.Independent):
        scale = scale.reshape(scale.shape + (1,) * distribution.reinterpreted_batch_ndims)
        distribution = distribution.base_dist
    return distribution, scale
