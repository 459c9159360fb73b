"""Conjugate gradients that report what they meet, and never raise.

Lineax's solver takes a small curvature for a breakdown, whatever the units, and passes over a
negative one. Here neither the test nor the outcome depends on the scale of the matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

type Vector = Float[Array, " size"]
type Matvec = Callable[[Vector], Vector]


class Iterate(NamedTuple):
    x: Vector
    residual: Vector
    converged: Bool[Array, ""]
    positive: Bool[Array, ""]
    """False if a direction had negative curvature, or none beyond rounding."""


def default_rtol(dtype: DTypeLike) -> float:
    return max(1e-11, 8 * float(jnp.finfo(dtype).eps))


def default_steps(size: int) -> int:
    return 10 * size + 100


def conjugate_gradients(
    matvec: Matvec,
    b: Vector,
    rtol: ArrayLike,
    max_steps: ArrayLike,
    precondition: Matvec = lambda r: r,
    metric: Matvec = lambda v: v,
) -> Iterate:
    """Iterate from zero until the preconditioned residual falls by `rtol`. Not differentiable.

    The matrix must be symmetric in the inner product a^T metric(b).
    """

    def dot(a: Vector, b: Vector) -> Array:
        return jnp.sum(a * metric(b))

    eps = jnp.finfo(b.dtype).eps
    # Squares of a tiny or huge right-hand side would leave the floating-point range.
    size = jnp.max(jnp.abs(b), initial=0)
    size = jnp.where(size > 0, size, 1)
    b = b / size
    z = precondition(b)
    first = dot(b, z)
    goal = jnp.asarray(rtol, b.dtype) ** 2 * first

    def unfinished(carry: tuple) -> Array:
        count, _, _, _, square, _, _, positive = carry
        return (count < max_steps) & (square > goal) & positive

    def iterate(carry: tuple) -> tuple:
        count, x, r, p, square, length, stiffest, _ = carry
        product = matvec(p)
        curvature = dot(p, product)
        # `length` is the squared norm of p in the preconditioner's metric.
        stiffest = jnp.maximum(stiffest, curvature / length)
        positive = curvature > eps * stiffest * length
        alpha = jnp.where(positive, square / curvature, 0)
        r = r - alpha * product
        z = precondition(r)
        new_square = dot(r, z)
        beta = new_square / square
        length = new_square + beta**2 * length
        return count + 1, x + alpha * p, r, z + beta * p, new_square, length, stiffest, positive

    start = (0, jnp.zeros_like(b), b, z, first, first, jnp.zeros_like(first), True)
    _, x, r, _, square, _, _, positive = lax.while_loop(unfinished, iterate, start)
    return Iterate(size * x, size * r, (square <= goal) & jnp.isfinite(first), positive)


def solve(
    matvec: Matvec,
    b: Vector,
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
    precondition: Matvec = lambda r: r,
) -> Vector:
    """A^-1 b for a positive definite A, differentiably; NaN if the iteration doesn't converge."""
    tolerance = max(rtol, 8 * float(jnp.finfo(b.dtype).eps)) if rtol else default_rtol(b.dtype)

    def inverse(matvec: Matvec, b: Vector) -> Vector:
        steps = max_steps or default_steps(b.size)
        result = conjugate_gradients(matvec, b, tolerance, steps, precondition)
        return jnp.where(result.converged, result.x, jnp.nan)

    return lax.custom_linear_solve(matvec, b, inverse, symmetric=True)
