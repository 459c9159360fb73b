"""Traces, diagonals and log determinants from random probes, each with its standard error."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray
from matfree import decomp, stochtrace

from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes.cg import Matvec

_BATCH_ENTRIES = 2**20


class Estimate(NamedTuple):
    """A value and its standard error, which is zero if the value is exact."""

    value: Array
    stderr: Array

    @classmethod
    def exact(cls, value: Array) -> "Estimate":
        return cls(value, jnp.zeros_like(value))

    @classmethod
    def mean_of(cls, samples: Float[Array, "probes ..."]) -> "Estimate":
        # A spread of zero has no derivative, and would spoil that of the mean.
        spread = jnp.std(lax.stop_gradient(samples), axis=0, ddof=1)
        return cls(jnp.mean(samples, axis=0), spread / len(samples) ** 0.5)


def map_vectors(function: Callable, inputs: Array, size: int) -> Array:
    """`vmap(function)`, in batches that bound the memory when it works on vectors of `size`."""
    most = max(_BATCH_ENTRIES // size, 1)
    if len(inputs) <= most:
        return jax.vmap(function)(inputs)
    # A remainder would compile `function` a second time.
    batch = max(n for n in range(1, most + 1) if len(inputs) % n == 0)
    return lax.map(function, inputs, batch_size=batch)


def exact_diagonal(matvec: Matvec, like: Vector) -> Vector:
    """The diagonal of a linear map, from one product for each entry."""
    index = jnp.arange(like.size)
    return map_vectors(lambda i: matvec((index == i).astype(like.dtype))[i], index, like.size)


def signs(key: PRNGKeyArray, like: Vector, num_probes: int) -> Float[Array, "probes size"]:
    if num_probes < 2:
        raise ValueError(f"`num_probes` must be at least 2 to give an error; got {num_probes}.")
    return stochtrace.sampler_signs(like, num=num_probes)(key)


def probe(integrand: Callable, matvec: Matvec, probes: Float[Array, "probes size"]) -> Estimate:
    """The mean of one of matfree's integrands over the probes."""
    return Estimate.mean_of(map_vectors(lambda z: integrand(matvec, z), probes, probes.shape[1]))


def log_quadratures(matvec: Matvec, z: Vector, depth: int) -> Float[Array, " 2"]:
    """z^T log(A) z by Lanczos quadrature, with `depth` nodes and with half as many."""
    depth = min(depth, z.size)
    lanczos = decomp.hessenberg(depth, reortho="full", custom_vjp=False)
    projected = lanczos(matvec, z / jnp.linalg.norm(z)).J_small
    # The identity plus a matrix of low rank exhausts the Krylov space, and what follows is
    # rounding error or 0 / 0. Only the subdiagonal shows where, so it isn't symmetrised.
    diagonal, beside = jnp.diagonal(projected), jnp.diagonal(projected, -1)
    linked = beside > 64 * jnp.finfo(z.dtype).eps * lax.cummax(jnp.abs(diagonal[:-1]))
    live = 1 + jnp.sum(jnp.cumprod(linked))

    def quadrature(count: Array) -> Array:
        kept = jnp.arange(depth) < jnp.minimum(count, live)
        lower = jnp.diag(jnp.where(kept[1:], beside, 0), -1)
        nodes, vectors = jnp.linalg.eigh(jnp.diag(jnp.where(kept, diagonal, 1)) + lower + lower.T)
        return (z @ z) * (vectors[0] ** 2 @ jnp.log(nodes))

    return jax.vmap(quadrature)(jnp.array([depth, depth if depth == z.size else depth // 2]))
