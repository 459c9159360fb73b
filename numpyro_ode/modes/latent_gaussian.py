"""Newton's method for a Gaussian prior and a factorised likelihood, never inverting the prior.

With prior N(m, K), the unknowns are weights a, and the latents are f = m + K a. The objective is
a^T K a / 2 - log p(y | f). Its gradient is K r, with r = a - d log p / df, and its Hessian is
K (I + W K), with W the diagonal of -d^2 log p / df^2. The common factor K cancels from the step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PyTree

from numpyro_ode.modes.branch import if_any
from numpyro_ode.modes.derivatives import frozen
from numpyro_ode.modes.quadratic import (
    Factorised,
    Flags,
    Groups,
    PerGroup,
    Quadratic,
    Vector,
    generic_vector,
)
from numpyro_ode.modes.solver import AbstractNewton, Problem, Stationarity, vouched

type Matrix = Float[Array, "size size"]


class LatentGaussian(eqx.Module):
    """Latents with a Gaussian prior, each observed through a likelihood of its own.

    Args:
        log_likelihood: `log_likelihood(latent, data)` for one latent. It needn't be log-concave.
        data: A pytree. Arrays have a leading axis over the latents, and scalars are shared.
        covariance: The prior's. It may be singular.
        mean: The prior's.
    """

    log_likelihood: Callable
    data: PyTree
    covariance: Matrix
    mean: Vector

    def __init__(
        self, log_likelihood: Callable, data: PyTree, covariance: ArrayLike, mean: ArrayLike = 0.0
    ) -> None:
        self.covariance = jnp.asarray(covariance, jnp.result_type(covariance, float))
        shape = self.covariance.shape
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f"`covariance` must be a square matrix; got shape {shape}.")
        self.mean = jnp.broadcast_to(jnp.asarray(mean, self.covariance.dtype), shape[:1])

        def spread(leaf: ArrayLike) -> Array:
            if jnp.shape(leaf)[:1] not in [(), shape[:1]]:
                raise ValueError(
                    f"Each array in `data` needs a leading axis of {shape[0]}, one entry for each "
                    f"latent; got shape {jnp.shape(leaf)}."
                )
            return jnp.broadcast_to(leaf, (shape[0], *jnp.shape(leaf)[1:]))

        self.data = jax.tree.map(spread, data)
        one = jax.tree.map(lambda leaf: leaf[0], (self.mean, self.data))
        self.log_likelihood = eqx.filter_closure_convert(log_likelihood, *one)

    @staticmethod
    def objective(weights: Vector, model: "LatentGaussian") -> Array:
        """Minus the log posterior, up to a constant: the function to minimise."""
        offset = model.covariance @ weights
        return weights @ offset / 2 + model.misfit(model.mean + offset)

    def latents(self, weights: Vector) -> Vector:
        return self.mean + self.covariance @ weights

    def misfit(self, latents: Vector) -> Array:
        """Minus the log likelihood."""
        return -jnp.sum(jax.vmap(self.log_likelihood)(latents, self.data)).astype(latents.dtype)

    def log_marginal(self, weights: Vector) -> Array:
        """Laplace's approximation of the log marginal likelihood, given the mode's weights."""
        sign, logdet = jnp.linalg.slogdet(self._jacobian(weights))
        return jnp.where(sign > 0, -self.objective(weights, self) - logdet / 2, jnp.nan)

    def posterior_covariance(self, weights: Vector) -> Matrix:
        """(K^-1 + W)^-1, given the mode's weights."""
        covariance = jnp.linalg.solve(self._jacobian(weights).T, self.covariance)
        return (covariance + covariance.T) / 2

    def _jacobian(self, weights: Vector) -> Matrix:
        _, curvatures = _derivatives(self, self.latents(weights))
        return jnp.eye(weights.size, dtype=weights.dtype) + curvatures[:, None] * self.covariance


def _derivatives(model: LatentGaussian, latents: Vector) -> tuple[Vector, Vector]:
    return jax.jvp(jax.grad(model.misfit), (latents,), (jnp.ones_like(latents),))


class _Factor(NamedTuple):
    """Of c I + W K, by two Cholesky factorisations: one for each sign in W."""

    c: Array
    curvatures: Vector
    convex: Matrix
    concave: Matrix

    @classmethod
    def of(cls, covariance: Matrix, curvatures: Vector, c: Array) -> "_Factor":
        up, down = _roots(curvatures)
        identity = jnp.eye(curvatures.size, dtype=curvatures.dtype)
        convex = _cholesky(c * identity + up[:, None] * covariance * up)

        def concave() -> Matrix:
            cross = lax.linalg.triangular_solve(
                convex, up[:, None] * covariance * down, left_side=True, lower=True
            )
            return _cholesky(identity + (cross.T @ cross - down[:, None] * covariance * down) / c)

        return cls(c, curvatures, convex, if_any(curvatures < 0, concave, lambda: identity))

    def solve(self, covariance: Matrix, b: Vector) -> Vector:
        up, down = _roots(self.curvatures)

        def convex(b: Vector) -> Vector:
            return (b - up * _cholesky_solve(self.convex, up * (covariance @ b))) / self.c

        def corrected() -> Vector:
            return x + convex(down * _cholesky_solve(self.concave, down * (covariance @ x)))

        x = convex(b)
        return if_any(self.curvatures < 0, corrected, lambda: x)

    def transpose_solve(self, covariance: Matrix, b: Vector) -> Vector:
        return (b - covariance @ self.solve(covariance, self.curvatures * b)) / self.c


def _roots(curvatures: Vector) -> tuple[Vector, Vector]:
    return jnp.sqrt(jnp.maximum(curvatures, 0)), jnp.sqrt(jnp.maximum(-curvatures, 0))


def _cholesky(matrix: Matrix) -> Matrix:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _cholesky_solve(root: Matrix, b: Vector) -> Vector:
    return jax.scipy.linalg.cho_solve((root, True), b)


class _Local(Factorised):
    """The metric is K, so that damping strengthens the prior."""

    value: PerGroup
    gradient: Vector
    groups: Groups
    residual: Vector
    curvatures: Vector
    covariance: Matrix

    @property
    def finite(self) -> Flags:
        rows = jnp.isfinite(self.gradient) & jnp.isfinite(self.curvatures)
        return jnp.isfinite(self.value) & jnp.all(rows)

    def curvature(self, v: Vector) -> PerGroup:
        latents = self.covariance @ v
        return jnp.sum(latents * (v + self.curvatures * latents), keepdims=True)

    def factor(self, shift: PerGroup, unit: PerGroup) -> _Factor:
        return _Factor.of(*frozen((self.covariance, self.curvatures, 1 + shift[0])))

    def is_positive(self, factor: _Factor) -> Flags:
        return jnp.isfinite(jnp.trace(factor.convex) + jnp.trace(factor.concave))[None]

    def descend(self, factor: _Factor) -> Vector:
        fixed = frozen(self.covariance)
        return lax.custom_linear_solve(
            lambda v: factor.c * v + self.curvatures * (self.covariance @ v),
            -self.residual,
            lambda _, b: factor.solve(fixed, b),
            lambda _, b: factor.transpose_solve(fixed, b),
        )

    def amplify(self, factor: _Factor, unit: PerGroup, v: Vector) -> Vector:
        return factor.solve(self.covariance, v)

    def square_norm(self, unit: PerGroup, v: Vector) -> PerGroup:
        return (v @ self.covariance @ v)[None]

    def probe(self, unit: PerGroup) -> Vector:
        # The curvature can be negative only through these sites.
        return generic_vector(self.gradient.size, unit.dtype) * _roots(self.curvatures)[1]

    def is_minimum(self, wanted: Flags, unit: PerGroup, memory: _Factor) -> Flags:
        return (jnp.min(jnp.diagonal(memory.concave)) ** 2 > 64 * jnp.finfo(unit.dtype).eps)[None]


class _Balance(Stationarity):
    problem: Problem
    factor: _Factor

    def equation(self, x: Vector) -> Vector:
        model = self.problem.args
        return x + jax.grad(model.misfit)(model.latents(x))

    def solve(self, x: Vector, b: Vector) -> Vector:
        return self.factor.solve(self.problem.args.covariance, b)

    def transpose_solve(self, x: Vector, b: Vector) -> Vector:
        return self.factor.transpose_solve(self.problem.args.covariance, b)


class LatentGaussianNewton(AbstractNewton, optx.AbstractMinimiser):  # type: ignore[misc]
    """`Newton` for `LatentGaussian.objective`, with a `LatentGaussian` as its `args`.

    Zero weights start the search at the prior mean. `rtol` and `atol` are as for `Newton`.
    """

    rtol: float = 1e-8
    atol: float = 0.0

    def blank_memory(self, problem: Problem, x: Vector) -> _Factor:
        if not isinstance(problem.args, LatentGaussian):
            raise TypeError("`LatentGaussianNewton` needs a `LatentGaussian` as `args`.")
        square = jnp.zeros((x.size, x.size), x.dtype)
        return _Factor(jnp.ones((), x.dtype), jnp.zeros_like(x), square, square)

    def at_mode(self, problem: Problem, x: Vector, memory: Any) -> Stationarity:
        return _Balance(problem, memory)

    def model(self, problem: Problem, x: Vector, options: dict) -> tuple[Quadratic, PyTree]:
        model = problem.args
        value, aux = vouched(problem, x, model.objective(x, model))
        slopes, curvatures = _derivatives(model, model.latents(x))
        residual = x + slopes
        gradient = model.covariance @ residual
        return _Local(value[None], gradient, Groups(), residual, curvatures, model.covariance), aux
