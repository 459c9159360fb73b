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
from jaxtyping import Array, ArrayLike, PyTree

from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes.batching import if_any
from numpyro_ode.modes.derivatives import frozen
from numpyro_ode.modes.factorised import Factorised
from numpyro_ode.modes.forcing import Forecast
from numpyro_ode.modes.generic import generic_vector
from numpyro_ode.modes.latent_system import LARGEST_DIRECT, Factor, Matrix, iterate, roots, solve
from numpyro_ode.modes.minimiser import Mode, minimise
from numpyro_ode.modes.quadratic import Context, Direction, Flags, Groups, PerGroup, Quadratic
from numpyro_ode.modes.solver import AbstractNewton, Problem, Stationarity, vouched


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

    def mode(self, solver: "LatentGaussianNewton | None" = None, **keywords: Any) -> Mode:
        """The most probable latents, with their weights as `aux`. Keywords go to `minimise`."""
        solver = solver or LatentGaussianNewton()  # type: ignore[call-arg]
        mode = minimise(self.objective, jnp.zeros_like(self.mean), self, solver=solver, **keywords)
        return Mode(self.latents(mode.value), mode.status, mode.steps, mode.value)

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


class _Memory(NamedTuple):
    forecast: Forecast
    direct: Flags
    """Whether conjugate gradients have proved too slow."""
    definite: Flags
    """Whether the last curvature was positive definite by more than rounding error."""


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

    def factor(self, shift: PerGroup, unit: PerGroup) -> Factor:
        return Factor.of(*frozen((self.covariance, self.curvatures, 1 + shift[0])))

    def is_positive(self, factor: Factor) -> Flags:
        return jnp.isfinite(jnp.trace(factor.convex) + jnp.trace(factor.concave))[None]

    def descend(self, factor: Factor) -> Vector:
        fixed = frozen(self.covariance)
        return lax.custom_linear_solve(
            lambda v: factor.c * v + self.curvatures * (self.covariance @ v),
            -self.residual,
            lambda _, b: factor.solve(fixed, b),
            lambda _, b: (b - fixed @ factor.solve(fixed, factor.curvatures * b)) / factor.c,
        )

    def amplify(self, factor: Factor, unit: PerGroup, v: Vector) -> Vector:
        return factor.solve(self.covariance, v)

    def square_norm(self, unit: PerGroup, v: Vector) -> PerGroup:
        return (v @ self.covariance @ v)[None]

    def probe(self, unit: PerGroup) -> Vector:
        # The curvature can be negative only through these sites.
        return generic_vector(self.gradient.size, unit.dtype) * roots(self.curvatures)[1]

    def direction(self, context: Context, memory: _Memory) -> tuple[Direction, _Memory]:
        def direct(wanted: Flags) -> tuple[Direction, Flags]:
            square = jnp.zeros_like(self.covariance)
            blank = Factor(jnp.ones((), square.dtype), self.curvatures, square, square)
            direction, factor = Factorised.direction(self, context._replace(accepted=wanted), blank)
            pivots = jnp.diagonal(factor.concave) ** 2
            return direction, jnp.all(pivots > 64 * jnp.finfo(square.dtype).eps, keepdims=True)

        if self.residual.size <= LARGEST_DIRECT:
            direction, definite = direct(context.accepted)
            return direction, memory._replace(definite=definite)

        forcing, _ = memory.forecast.forcing(context, self.residual, jnp.linalg.norm, 0.1)
        tried = context.accepted & ~memory.direct
        solved = iterate(self.covariance, self.curvatures, -self.residual, forcing, tried[0])
        quick = (Direction.undamped(solved.x, self.curvature(context.step)), jnp.array([True]))
        left = context.accepted & ~solved.converged
        direction, definite = if_any(
            left,
            lambda: jax.tree.map(lambda a, b: jnp.where(left, a, b), direct(left), quick),
            lambda: quick,
        )
        forecast = memory.forecast.renewed(context, self.residual, -solved.residual)
        too_slow = left & jnp.all(self.curvatures >= 0)
        return direction, _Memory(forecast, memory.direct | too_slow, definite)

    def is_minimum(self, wanted: Flags, unit: PerGroup, memory: _Memory) -> Flags:
        return memory.definite


class _Balance(Stationarity):
    problem: Problem

    def equation(self, x: Vector) -> Vector:
        model = self.problem.args
        return x + jax.grad(model.misfit)(model.latents(x))

    def solve(self, x: Vector, b: Vector) -> Vector:
        return solve(*self._system(x), b)

    def transpose_solve(self, x: Vector, b: Vector) -> Vector:
        return solve(*self._system(x), b, transpose=True)

    def _system(self, x: Vector) -> tuple[Matrix, Vector]:
        model = self.problem.args
        return model.covariance, _derivatives(model, model.latents(x))[1]


class LatentGaussianNewton(AbstractNewton, optx.AbstractMinimiser):  # type: ignore[misc]
    """`Newton` for `LatentGaussian.objective`, with a `LatentGaussian` as its `args`.

    Zero weights start the search at the prior mean. `rtol` and `atol` are as for `Newton`.
    """

    rtol: float = 1e-8
    atol: float = 0.0

    def blank_memory(self, problem: Problem, x: Vector) -> _Memory:
        if not isinstance(problem.args, LatentGaussian):
            raise TypeError("`LatentGaussianNewton` needs a `LatentGaussian` as `args`.")
        return _Memory(Forecast.blank(x), jnp.array([False]), jnp.array([False]))

    def at_mode(self, problem: Problem, x: Vector, memory: Any) -> Stationarity:
        return _Balance(problem)

    def model(self, problem: Problem, x: Vector, options: dict) -> tuple[Quadratic, PyTree]:
        model = problem.args
        value, aux = vouched(problem, x, model.objective(x, model))
        slopes, curvatures = _derivatives(model, model.latents(x))
        residual = x + slopes
        gradient = model.covariance @ residual
        return _Local(value[None], gradient, Groups(), residual, curvatures, model.covariance), aux
