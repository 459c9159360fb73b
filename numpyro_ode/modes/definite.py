"""A positive definite matrix in any form that a user may give: factorised, or else matrix-free."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from numpyro_ode.linalg import Cholesky, Dense, Symmetric, from_diagonal, from_matrix
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes import cg
from numpyro_ode.modes.cg import Matvec
from numpyro_ode.modes.derivatives import frozen, partial_jvp
from numpyro_ode.modes.estimate import Estimate, log_quadratures, map_vectors, signs
from numpyro_ode.modes.factorised import is_definite
from numpyro_ode.modes.generic import generic_vector
from numpyro_ode.modes.matrix_free import column_scales
from numpyro_ode.modes.solver import refuse_too_large

type MatrixLike = ArrayLike | lx.AbstractLinearOperator
"""A lineax operator, a matrix, a vector for a diagonal, or a scalar for a multiple of I."""


def as_operator(matrix: MatrixLike, like: Vector, name: str) -> lx.AbstractLinearOperator:
    """An operator on flat vectors such as `like`. `name` is the argument's, for errors."""
    size = like.size
    if isinstance(matrix, lx.MatrixLinearOperator):
        matrix = matrix.as_matrix()
    if not isinstance(matrix, lx.AbstractLinearOperator):
        array = jnp.asarray(matrix, like.dtype)
        if array.shape not in [(), (size,), (size, size)]:
            raise ValueError(
                f"`{name}` must be a scalar, a diagonal of shape {(size,)}, a matrix of shape "
                f"{(size, size)} or a lineax operator; got shape {array.shape}."
            )
        return (
            from_matrix(array) if array.ndim == 2 else from_diagonal(array + jnp.zeros_like(like))
        )
    for side in (matrix.in_structure(), matrix.out_structure()):
        if getattr(side, "shape", None) != (size,) or side.dtype != like.dtype:
            raise ValueError(
                f"`{name}` must act on flat vectors of {size} {like.dtype} entries; got {side}."
            )
    if isinstance(matrix, Symmetric) or not lx.is_diagonal(matrix):
        return matrix
    return from_diagonal(lx.diagonal(matrix))


def zeros_of(structure: jax.ShapeDtypeStruct) -> Vector:
    return jnp.zeros(structure.shape, structure.dtype)


def positive_operator(matvec: Matvec, like: Vector) -> lx.AbstractLinearOperator:
    structure = jax.ShapeDtypeStruct(like.shape, like.dtype)
    return lx.FunctionLinearOperator(matvec, structure, lx.positive_semidefinite_tag)


class Definite(eqx.Module):
    """What is derived from a matrix that is singular or indefinite is NaN."""

    operator: lx.AbstractLinearOperator
    cholesky: Cholesky | None
    scales: Vector
    """Roughly the diagonal, as a preconditioner where there is no factorisation."""

    def __init__(
        self, operator: lx.AbstractLinearOperator, root: lx.AbstractLinearOperator | None = None
    ) -> None:
        self.operator = operator
        self.cholesky = _factor(operator) if isinstance(operator, Symmetric) else None
        like = zeros_of(operator.in_structure())
        if root is None:
            self.scales = jnp.ones_like(like)
        else:
            self.scales = column_scales(root.mv, zeros_of(root.in_structure()), like)

    def solve(self, b: Vector, rtol: float | None = None) -> Vector:
        if self.cholesky is not None:
            return self.cholesky.solve(b)
        return cg.solve(self.operator.mv, b, rtol=rtol, precondition=lambda r: r / self.scales)

    def nan_if_singular(self) -> Float[Array, ""]:
        """Otherwise zero. A right-hand side in the matrix's range would not show it."""
        fixed = frozen(self)
        b = generic_vector(self.scales.size, self.scales.dtype) * jnp.sqrt(fixed.scales)
        # One null direction holds a share of about 1 / sqrt(size) of `b`, which no solve removes.
        return 0 * fixed.solve(b, rtol=1e-3 / b.size**0.5)[0]

    def factor(self, remedy: str) -> Cholesky:
        """The factorisation, for which a matrix-free operator is made dense."""
        if self.cholesky is not None:
            return self.cholesky
        refuse_too_large(self.scales.size, remedy)
        return _factor(Dense(self.scales.size).assemble(self.operator.mv, self.scales.dtype))

    def logdet(self, key: PRNGKeyArray | None, num_probes: int, depth: int) -> Estimate:
        """Exact if it is factorised or there is no key; otherwise by Lanczos quadrature."""
        if key is None or self.cholesky is not None:
            return Estimate.exact(self.factor("Estimate it, with a random key.").logdet())
        if depth < 2:
            raise ValueError(f"`depth` must be at least 2; got {depth}.")
        probes, fixed = signs(key, self.scales, num_probes), frozen(self)
        weights = lax.rsqrt(fixed.scales)

        def integrand(z: Vector) -> Array:
            return log_quadratures(lambda v: weights * fixed.operator.mv(weights * v), z, depth)

        deep, shallow = map_vectors(integrand, probes, depth * weights.size).T
        value, stderr = Estimate.mean_of(deep + jnp.sum(jnp.log(fixed.scales)))
        # The spread of the probes doesn't show the quadrature's own error, which they share.
        stderr = jnp.hypot(stderr, jnp.mean(shallow - deep))
        return Estimate(_as_logdet(value + self.nan_if_singular(), self, probes), stderr)


@eqx.filter_jit
def _factor(matrix: Symmetric) -> Cholesky:
    cholesky = matrix.factor()
    poison = jnp.where(is_definite(frozen(cholesky)), 1, jnp.nan)
    return jax.tree.map(lambda x: x * poison if eqx.is_inexact_array(x) else x, cholesky)


@eqx.filter_custom_jvp
def _as_logdet(value: Array, matrix: Definite, probes: Float[Array, "probes size"]) -> Array:
    """`value`, with the derivative trace(A^-1 dA) estimated from the probes."""
    return value


@_as_logdet.def_jvp
def _as_logdet_jvp(primals: tuple, tangents: Any) -> tuple[Array, Array]:
    _, matrix, probes = primals
    root = jnp.sqrt(matrix.scales)
    solved = map_vectors(matrix.solve, probes * root, root.size)

    def trace(matrix: Definite) -> Array:
        return jnp.vdot(solved, jax.vmap(matrix.operator.mv)(probes / root)) / len(probes)

    return _as_logdet(*primals), partial_jvp(trace, matrix, tangents[1])
