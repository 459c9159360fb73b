"""The Gaussian at a mode."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree
from matfree import stochtrace

from numpyro_ode.linalg import Structure
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes.definite import (
    Definite,
    MatrixLike,
    as_operator,
    positive_operator,
    zeros_of,
)
from numpyro_ode.modes.estimate import Estimate, map_vectors, probe, signs
from numpyro_ode.modes.matrix_free import linearise
from numpyro_ode.modes.solver import checked_structure

_MOST_DENSE_UNKNOWNS = 2000
_MOST_JACOBIAN_ENTRIES = 2**25


def as_floats(tree: PyTree) -> PyTree[Array]:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, float)), tree)


class Laplace(eqx.Module):
    """N(mode, precision^-1). If the precision isn't positive definite, the results are NaN.

    Args:
        mode: A pytree. Draws and variances have its form, and operators act on it flattened.
        precision: A matrix, a diagonal or a `linalg` operator, which is factorised; or any other
            lineax operator, which is solved by conjugate gradients.
        root: For a matrix-free precision, an operator C such that it equals C C^T. Draws then
            need no factorisation.
    """

    mode: PyTree[Array]
    definite: Definite
    root: lx.AbstractLinearOperator | None

    def __init__(
        self, mode: PyTree, precision: MatrixLike, *, root: lx.AbstractLinearOperator | None = None
    ) -> None:
        self.mode, self.root = as_floats(mode), root
        operator = as_operator(precision, ravel_pytree(self.mode)[0], "precision")
        self.definite = Definite(operator, root)

    @property
    def precision(self) -> lx.AbstractLinearOperator:
        return self.definite.operator

    @property
    def flat_mode(self) -> Vector:
        return ravel_pytree(self.mode)[0]

    def unravel(self, x: Vector) -> PyTree[Array]:
        return ravel_pytree(self.mode)[1](x)

    def covariance(self) -> lx.AbstractLinearOperator:
        """The covariance, lazily: each product is a solve, and `as_matrix()` forms it."""
        return positive_operator(lambda b: self.definite.solve(b), self.flat_mode)

    @eqx.filter_jit
    def variances(self) -> PyTree[Array]:
        """The exact marginal variances."""
        return self.unravel(self.definite.factor("Use `estimate_variances`.").variances())

    @eqx.filter_jit
    def estimate_variances(self, key: PRNGKeyArray, num_probes: int = 64) -> Estimate:
        """The marginal variances from one solve for each probe; exact if factorised.

        With a `root` they are positive, with a relative error of at most sqrt(2 / num_probes).
        """
        if self.definite.cholesky is not None:
            flat = Estimate.exact(self.definite.cholesky.variances())
        elif self.root is None:
            probes = signs(key, self.flat_mode, num_probes)
            flat = probe(stochtrace.monte_carlo_diagonal(), self.definite.solve, probes)
        else:
            probes = signs(key, zeros_of(self.root.in_structure()), num_probes)
            flat = probe(stochtrace.monte_carlo_rownorms_squared(), self._perturbation, probes)
            flat = flat._replace(value=flat.value + self.definite.nan_if_singular())
        return Estimate(*map(self.unravel, flat))

    @eqx.filter_jit
    def logdet_precision(self) -> Float[Array, ""]:
        """The exact log determinant of the precision."""
        return self.definite.factor("Use `estimate_logdet_precision`.").logdet()

    @eqx.filter_jit
    def estimate_logdet_precision(
        self, key: PRNGKeyArray, num_probes: int = 32, depth: int = 64
    ) -> Estimate:
        """The same from `depth` Lanczos steps for each probe; exact if factorised.

        The standard error includes the change since half that depth.
        """
        return self.definite.logdet(key, num_probes, depth)

    def log_marginal(self, log_joint: Float[ArrayLike, ""]) -> Float[Array, ""]:
        """Laplace's approximation of the integral of a density, given its log at the mode."""
        constant = self.flat_mode.size * float(np.log(2 * np.pi))
        return (constant - self.logdet_precision()) / 2 + log_joint

    @eqx.filter_jit
    def sample(self, key: PRNGKeyArray, n: int) -> PyTree[Float[Array, "n ..."]]:
        """`n` draws, along a leading axis."""
        if self.root is None or self.definite.cholesky is not None:
            offsets = self.definite.factor("Give `Laplace` a `root`.").sample(key, (n,))
        else:
            noise = self.root.in_structure()

            def draw(key: PRNGKeyArray) -> Vector:
                return self._perturbation(jax.random.normal(key, noise.shape, noise.dtype))

            offsets = map_vectors(draw, jax.random.split(key, n), noise.size)
            offsets += self.definite.nan_if_singular()
        return jax.vmap(self.unravel)(self.flat_mode + offsets)

    def _perturbation(self, noise: Array) -> Vector:
        """H^-1 C noise, whose covariance is H^-1 C C^T H^-1 = H^-1."""
        assert self.root is not None
        return self.definite.solve(self.root.mv(noise))


@eqx.filter_jit
def gauss_newton(
    residuals: Callable,
    mode: PyTree,
    args: PyTree = None,
    *,
    structure: Structure | None = None,
    matrix_free: bool | None = None,
    jac: str = "fwd",
) -> Laplace:
    """The Gaussian with precision J^T J, where J is the Jacobian of `residuals(mode, args)`.

    Args:
        residuals: Whitened, with the prior's among them. Any pytree.
        structure: The pattern of J^T J, which is then factorised at any size.
        matrix_free: Whether J^T J is left unformed. By default it is, beyond 2000 unknowns or
            33 million entries of J.
        jac: "bwd" for residuals that have only a reverse-mode derivative.
    """
    if matrix_free and structure is not None:
        raise ValueError("A `structure` forms the precision, so it can't go with `matrix_free`.")
    x, unravel = ravel_pytree(as_floats(mode))
    values, _, jvp, vjp = linearise(lambda x: (residuals(unravel(x), args), None), x, jac)
    if matrix_free is None:
        large = x.size > _MOST_DENSE_UNKNOWNS or x.size * values.size > _MOST_JACOBIAN_ENTRIES
        matrix_free = large and structure is None

    def matvec(v: Vector) -> Vector:
        return vjp(jvp(v))

    if matrix_free:
        root = lx.FunctionLinearOperator(vjp, jax.ShapeDtypeStruct(values.shape, values.dtype))
        return Laplace(mode, positive_operator(matvec, x), root=root)
    return Laplace(mode, checked_structure(structure, x.size).assemble(matvec, x.dtype))
