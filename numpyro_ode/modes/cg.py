"""Conjugate gradients that report what they meet, and never raise.

Lineax's solver takes a small curvature for a breakdown, whatever the units, and passes over a
negative one. Here neither the test nor the outcome depends on the scale of the matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool

from numpyro_ode.linalg.operator import Vector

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
    # Rounding takes an ill-conditioned solve far past the `size` steps of exact arithmetic.
    return 10 * size + 10_000


class _State(NamedTuple):
    steps: Array
    x: Vector
    residual: Vector
    direction: Vector
    source: Vector
    """The preconditioner's inverse times `direction`."""
    square: Array
    length: Array
    """The squared norm of `direction` in the preconditioner's metric."""
    stiffest: Array
    positive: Array


def conjugate_gradients(
    matvec: Matvec,
    b: Vector,
    rtol: ArrayLike,
    max_steps: ArrayLike,
    precondition: Matvec = lambda r: r,
    *,
    prior: bool = False,
    plain_rtol: ArrayLike | None = None,
) -> Iterate:
    """Iterate from zero until the preconditioned residual falls by `rtol`. Not differentiable.

    Args:
        prior: With the preconditioner K, solve (I + A K) x = b instead. This is the iteration for
            K^-1 + A, rearranged so that K is never inverted.
        plain_rtol: By how much the residual's Euclidean norm must fall as well.
    """
    eps = jnp.finfo(b.dtype).eps
    # Squares of a tiny or huge right-hand side would leave the floating-point range.
    size = jnp.max(jnp.abs(b), initial=0)
    size = jnp.where(size > 0, size, 1)
    b = b / size
    z = precondition(b)
    first = jnp.sum(b * z)
    goal = jnp.asarray(rtol, b.dtype) ** 2 * first
    plain_goal = None if plain_rtol is None else jnp.square(plain_rtol) * jnp.sum(b**2)

    def converged(state: _State) -> Array:
        small = state.square <= goal
        return small if plain_goal is None else small & (jnp.sum(state.residual**2) <= plain_goal)

    def iterate(state: _State) -> _State:
        count, x, r, p, source, square, length, stiffest, _ = state
        product = matvec(p) + source if prior else matvec(p)
        curvature = jnp.sum(p * product)
        stiffest = jnp.maximum(stiffest, curvature / length)
        positive = curvature > eps * stiffest * length
        alpha = jnp.where(positive, square / curvature, 0)
        x, r = x + alpha * (source if prior else p), r - alpha * product
        z = precondition(r)
        new_square = jnp.sum(r * z)
        beta = new_square / square
        source = r + beta * source if prior else source
        length = new_square + beta**2 * length
        return _State(count + 1, x, r, z + beta * p, source, new_square, length, stiffest, positive)

    end = lax.while_loop(
        lambda state: (state.steps < max_steps) & state.positive & ~converged(state),
        iterate,
        _State(jnp.array(0), 0 * b, b, z, b, first, first, jnp.zeros_like(first), jnp.array(True)),
    )
    solved = converged(end) & jnp.isfinite(first)
    return Iterate(size * end.x, size * end.residual, solved, end.positive)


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
