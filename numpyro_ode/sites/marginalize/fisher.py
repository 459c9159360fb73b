"""The Fisher information of common likelihoods, in parameters in which it is diagonal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import polygamma
from jaxtyping import Array, ArrayLike
from numpyro import distributions as dist

from numpyro_ode.sites.marginalize.coordinates import unwrapped


class Information(NamedTuple):
    """A parameter p adds `weight` (dp/dx)^T (dp/dx) to the curvature in x."""

    parameter: Array
    weight: Array


def information(
    distribution: dist.Distribution, log_prob: Array, scale: ArrayLike
) -> list[Information]:
    """An entry for each parameter, or none if the distribution has no formula here."""
    scale = jnp.broadcast_to(scale, jnp.broadcast_shapes(jnp.shape(scale), jnp.shape(log_prob)))
    distribution, scale = unwrapped(distribution, scale)
    if isinstance(distribution, dist.CategoricalProbs | dist.CategoricalLogits):
        scale = jnp.expand_dims(scale, -1)
    return [
        Information(*jnp.broadcast_arrays(parameter * 1.0, jnp.where(scale > 0, scale * weight, 0)))
        for parameter, weight in _formula(distribution)
    ]


def _formula(d: dist.Distribution) -> list[tuple]:
    kind = type(d)  # A subclass may have another density.
    if kind in (dist.Normal, dist.LogNormal):
        return [(d.loc, d.scale**-2.0), (d.scale, 2 * d.scale**-2.0)]
    if kind is dist.Cauchy:
        return [(d.loc, d.scale**-2.0 / 2), (d.scale, d.scale**-2.0 / 2)]
    if kind is dist.Laplace:
        return [(d.loc, d.scale**-2.0), (d.scale, d.scale**-2.0)]
    if kind is dist.Poisson:
        return [(d.rate, _inverse(d.rate))]
    if kind is dist.Exponential:
        return [(d.rate, d.rate**-2.0)]
    if kind is dist.Gamma:
        shape = d.concentration * 1.0
        return [(d.mean, shape / d.mean**2), (shape, polygamma(1, shape) - 1 / shape)]
    if kind in (dist.BernoulliLogits, dist.BinomialLogits):
        variance = jax.nn.sigmoid(d.logits) * jax.nn.sigmoid(-d.logits)
        return [(d.logits, getattr(d, "total_count", 1) * variance)]
    if kind in (dist.BernoulliProbs, dist.BinomialProbs):
        return [(d.probs, getattr(d, "total_count", 1) * _inverse(d.probs * (1 - d.probs)))]
    if kind in (dist.CategoricalProbs, dist.CategoricalLogits):
        return [(d.probs, _inverse(d.probs))]
    return []


def _inverse(x: Array) -> Array:
    """1 / x, and zero for a mean that is fixed at zero."""
    return jnp.where(x > 0, 1 / jnp.where(x > 0, x, 1), 0)
