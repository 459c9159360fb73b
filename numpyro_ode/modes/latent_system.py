"""Solves with I + W K, for a diagonal W and a dense covariance K that may be singular.

A smooth K gives that matrix few eigenvalues far from one, and conjugate gradients then beat a
factorisation. They are tried first, for about the time that a factorisation would take.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes import cg
from numpyro_ode.modes.batching import if_any

type Matrix = Float[Array, "size size"]

LARGEST_DIRECT = 64
"""Up to this size, iterating isn't tried."""


class Factor(NamedTuple):
    """Of c I + W K, by two Cholesky factorisations: one for each sign in W."""

    c: Array
    curvatures: Vector
    convex: Matrix
    concave: Matrix

    @classmethod
    def of(cls, covariance: Matrix, curvatures: Vector, c: Array) -> "Factor":
        up, down = roots(curvatures)
        identity = jnp.eye(curvatures.size, dtype=curvatures.dtype)
        convex = _cholesky(c * identity + up[:, None] * covariance * up)

        def concave() -> Matrix:
            cross = lax.linalg.triangular_solve(
                convex, up[:, None] * covariance * down, left_side=True, lower=True
            )
            return _cholesky(identity + (cross.T @ cross - down[:, None] * covariance * down) / c)

        return cls(c, curvatures, convex, if_any(curvatures < 0, concave, lambda: identity))

    def solve(self, covariance: Matrix, b: Vector) -> Vector:
        up, down = roots(self.curvatures)

        def convex(b: Vector) -> Vector:
            return (b - up * _cholesky_solve(self.convex, up * (covariance @ b))) / self.c

        def corrected() -> Vector:
            return x + convex(down * _cholesky_solve(self.concave, down * (covariance @ x)))

        x = convex(b)
        return if_any(self.curvatures < 0, corrected, lambda: x)


def roots(curvatures: Vector) -> tuple[Vector, Vector]:
    return jnp.sqrt(jnp.maximum(curvatures, 0)), jnp.sqrt(jnp.maximum(-curvatures, 0))


def _cholesky(matrix: Matrix) -> Matrix:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _cholesky_solve(root: Matrix, b: Vector) -> Vector:
    return jax.scipy.linalg.cho_solve((root, True), b)


def iterate(
    covariance: Matrix, curvatures: Vector, b: Vector, rtol: ArrayLike, wanted: ArrayLike = True
) -> cg.Iterate:
    """(I + W K)^-1 b by conjugate gradients, which count as converged only if W isn't negative."""
    wanted &= jnp.all(curvatures >= 0)
    solved = cg.conjugate_gradients(
        lambda v: curvatures * v,
        b,
        rtol,
        jnp.where(wanted, 40 + b.size // 5, 0),
        lambda r: covariance @ r,
        prior=True,
        plain_rtol=rtol,
    )
    return solved._replace(converged=solved.converged & wanted)


def solve(covariance: Matrix, curvatures: Vector, b: Vector, transpose: bool = False) -> Vector:
    """(I + W K)^-1 b, or (I + K W)^-1 b, with a residual near rounding error.

    Nothing less will do: the derivative of K times the weights is a difference of terms that
    exceed it by the condition number.
    """

    def direct() -> Vector:
        factor = Factor.of(covariance, curvatures, jnp.ones((), b.dtype))

        def refine(_: int, x: Vector) -> Vector:
            if not transpose:
                return x + factor.solve(covariance, b - x - curvatures * (covariance @ x))
            residual = b - x - covariance @ (curvatures * x)
            return x + residual - covariance @ factor.solve(covariance, curvatures * residual)

        return lax.fori_loop(0, 3, refine, jnp.zeros_like(b))

    if b.size <= LARGEST_DIRECT:
        return direct()
    eps, strengths = float(jnp.finfo(b.dtype).eps), curvatures * jnp.diagonal(covariance)
    rtol = jnp.maximum(eps**0.5 / (1 + jnp.sum(strengths)), eps)
    solved = iterate(covariance, curvatures, curvatures * b if transpose else b, rtol)
    x = solved.x
    if transpose:
        x = jnp.where(strengths > eps, x / curvatures, b - covariance @ x)
    return if_any(~solved.converged, lambda: jnp.where(solved.converged, x, direct()), lambda: x)
