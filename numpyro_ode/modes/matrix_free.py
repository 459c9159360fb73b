"""Curvature known only by its products with vectors."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes import cg
from numpyro_ode.modes.cg import Matvec
from numpyro_ode.modes.generic import generic_vector

type Residuals = Float[Array, " residuals"]

_SCALE_PROBES = 4
_TOLERATED_SPREAD = 30.0
_MOST_CHECK_STEPS = 64


def linearise(
    function: Callable[[Vector], tuple[PyTree, PyTree]], x: Vector, jac: str = "fwd"
) -> tuple[Residuals, PyTree, Matvec, Matvec]:
    """The flattened residuals, the auxiliary output, and the maps v -> J v and w -> J^T w.

    With `jac="bwd"` only reverse mode is used, which suits a function with a `custom_vjp`.
    """

    def flat(x: Vector) -> tuple[Residuals, PyTree]:
        residuals, aux = function(x)
        return ravel_pytree(residuals)[0].astype(x.dtype), aux

    if jac == "fwd":
        residuals, push, aux = jax.linearize(flat, x, has_aux=True)
        pull = jax.linear_transpose(push, x)
        return residuals, aux, push, lambda w: pull(w)[0]
    if jac == "bwd":
        residuals, pull, aux = jax.vjp(flat, x, has_aux=True)
        _, pull_twice = jax.vjp(lambda w: pull(w)[0], jnp.zeros_like(residuals))
        return residuals, aux, lambda v: pull_twice(v)[0], lambda w: pull(w)[0]
    raise ValueError(f'`jac` must be "fwd" or "bwd"; got {jac!r}.')


def column_scales(vjp: Matvec, residuals: Residuals, x: Vector) -> Vector:
    """A diagonal preconditioner for J^T J, which takes out the units of the unknowns.

    It follows a probed estimate of the diagonal only where that is far from typical: the noise
    of a few probes would otherwise slow a problem that is already well scaled.
    """

    def add(seed: Array, total: Vector) -> Vector:
        return total + vjp(generic_vector(residuals.size, x.dtype, seed)) ** 2 / _SCALE_PROBES

    diagonal = lax.stop_gradient(lax.fori_loop(1, _SCALE_PROBES + 1, add, jnp.zeros_like(x)))
    seen = diagonal > 0
    logs = jnp.log(jnp.where(seen, diagonal, 1))
    typical = jnp.exp(jnp.sum(logs) / jnp.maximum(jnp.sum(seen), 1).astype(x.dtype))
    scales = jnp.clip(typical, diagonal / _TOLERATED_SPREAD, diagonal * _TOLERATED_SPREAD)
    return jnp.where(seen, scales, typical)


def looks_positive(
    hvp: Matvec, scales: Vector, wanted: ArrayLike = True, prior: Matvec | None = None
) -> Bool[Array, ""]:
    """Whether a short Krylov search finds no direction of zero or negative curvature.

    With a `prior` covariance, its inverse is added to the curvature.
    """
    probe = generic_vector(scales.size, scales.dtype) * jnp.sqrt(scales)
    # One bad direction holds a share of about 1 / sqrt(size) of the probe.
    rtol = 0.01 / scales.size**0.5
    steps = jnp.where(wanted, min(2 * scales.size, _MOST_CHECK_STEPS), 0)
    precondition = prior or (lambda r: r / scales)
    return cg.conjugate_gradients(hvp, probe, rtol, steps, precondition, prior=bool(prior)).positive
