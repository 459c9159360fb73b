"""Gauss-Newton in observation space, which never inverts the background covariance B.

The unknowns are weights w, and the state is x = background + B w. With misfit m(x), the objective
is w^T B w / 2 + m(x). Its gradient is B r, with r = w + dm/dx, and its Hessian is B (I + W B),
where W is the Hessian of m. Steps take H^T R^-1 H for W, and derivatives take W itself.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes import cg
from numpyro_ode.modes.cg import Matvec
from numpyro_ode.modes.definite import Definite, MatrixLike, as_operator
from numpyro_ode.modes.gaussian import as_floats
from numpyro_ode.modes.matrix_free import linearise, looks_positive
from numpyro_ode.modes.minimiser import Mode, minimise
from numpyro_ode.modes.quadratic import Context, Direction, Flags, Groups, PerGroup, Quadratic
from numpyro_ode.modes.solver import AbstractNewton, Problem, Stationarity, vouched


@eqx.filter_jit
def dual_solve(
    jvp: Matvec,
    vjp: Matvec,
    background_cov: MatrixLike,
    obs_cov: MatrixLike,
    innovation: Float[Array, " observations"],
    *,
    rtol: float | None = None,
    max_steps: int | None = None,
) -> Vector:
    """The increment B H^T (H B H^T + R)^-1 innovation; NaN if the solve doesn't converge.

    Args:
        jvp, vjp: The products with H and with its transpose, on flat vectors.
        background_cov, obs_cov: B and R: lineax operators, matrices, diagonals or scalars.
        rtol, max_steps: For conjugate gradients, preconditioned by R if that can be factorised.
    """
    innovation = as_floats(innovation)
    state = jax.eval_shape(vjp, innovation)
    background = as_operator(background_cov, jnp.zeros_like(state), "background_cov")
    noise = Definite(as_operator(obs_cov, innovation, "obs_cov"))
    weights = _weights(jvp, vjp, background, noise, innovation, rtol=rtol, max_steps=max_steps)
    return background.mv(weights)


def _weights(
    jvp: Matvec,
    vjp: Matvec,
    background: lx.AbstractLinearOperator,
    noise: Definite,
    innovation: Array,
    **budget: Any,
) -> Vector:
    def matvec(v: Array) -> Array:
        return jvp(background.mv(vjp(v))) + noise.operator.mv(v)

    precondition = (lambda r: r) if noise.cholesky is None else (lambda r: noise.solve(r))
    return vjp(cg.solve(matvec, innovation, precondition=precondition, **budget))


class Assimilation(eqx.Module):
    """A state with prior N(background, B), and observations from N(observe(state, args), R).

    The state and the observations are pytrees. B and R act on them flattened, and are lineax
    operators, matrices, diagonals or scalars. B may be singular.
    """

    observe: Callable
    observations: Float[Array, " observations"]
    background: PyTree[Array]
    background_cov: lx.AbstractLinearOperator
    obs_cov: Definite
    args: PyTree

    def __init__(
        self,
        observe: Callable,
        observations: PyTree,
        background: PyTree,
        background_cov: MatrixLike,
        obs_cov: MatrixLike,
        args: PyTree = None,
    ) -> None:
        self.background, self.args = as_floats(background), args
        self.observe = eqx.filter_closure_convert(observe, self.background, args)
        predicted = jax.tree.map(jnp.shape, self.observe.out_struct)  # type: ignore[attr-defined]
        if predicted != (given := jax.tree.map(jnp.shape, observations)):
            raise ValueError(f"`observe` gives shape {predicted}, but `observations` has {given}.")
        x = ravel_pytree(self.background)[0]
        self.observations = ravel_pytree(observations)[0].astype(x.dtype)
        self.background_cov = as_operator(background_cov, x, "background_cov")
        self.obs_cov = Definite(as_operator(obs_cov, self.observations, "obs_cov"))

    @staticmethod
    def objective(weights: Vector, model: "Assimilation") -> Array:
        """Minus the log posterior, up to a constant: the function for `DualGaussNewton`."""
        offset = model.background_cov.mv(weights)
        return weights @ offset / 2 + model.misfit(offset)

    def state(self, weights: Vector) -> PyTree[Array]:
        return self._shifted(self.background_cov.mv(weights))

    def mode(self, solver: "DualGaussNewton | None" = None, **keywords: Any) -> Mode:
        """The most probable state, with its weights as `aux`. Keywords go to `minimise`."""
        start = jnp.zeros_like(ravel_pytree(self.background)[0])
        solver = solver or DualGaussNewton()  # type: ignore[call-arg]
        mode = minimise(self.objective, start, self, solver=solver, **keywords)
        return Mode(self.state(mode.value), mode.status, mode.steps, mode.value)

    def departures(self, offset: Vector) -> Float[Array, " observations"]:
        """The prediction from the background plus `offset`, less the observations."""
        predicted = ravel_pytree(self.observe(self._shifted(offset), self.args))[0]
        return predicted.astype(offset.dtype) - self.observations

    def misfit(self, offset: Vector) -> Array:
        departures = self.departures(offset)
        return departures @ self.obs_cov.solve(departures) / 2

    def misfit_hessian(self, weights: Vector) -> Matvec:
        return jax.linearize(jax.grad(lambda v: self.misfit(v)), self.background_cov.mv(weights))[1]

    def _shifted(self, offset: Vector) -> PyTree[Array]:
        x, unravel = ravel_pytree(self.background)
        return unravel(x + offset)


class _Linearised(Quadratic):
    value: PerGroup
    gradient: Vector
    groups: Groups
    model: Assimilation
    weights: Vector
    residual: Vector
    jvp: Matvec
    vjp: Matvec

    @property
    def finite(self) -> Flags:
        return jnp.isfinite(self.value) & jnp.all(jnp.isfinite(self.gradient))

    def curvature(self, v: Vector) -> PerGroup:
        offset = self.model.background_cov.mv(v)
        change = self.jvp(offset)
        return (v @ offset + change @ self.model.obs_cov.solve(change))[None]

    def _step(self, wanted: Array | bool) -> Vector:
        # In this form the solve's error shrinks with the gradient. A zero ends it at once.
        innovation = jnp.where(wanted, self.jvp(self.gradient), 0)
        covariances = (self.model.background_cov, self.model.obs_cov)
        return _weights(self.jvp, self.vjp, *covariances, innovation) - self.residual

    def step(self, shift: PerGroup, unit: PerGroup) -> Vector:
        return self._step(True)

    def direction(self, context: Context, memory: None) -> tuple[Direction, None]:
        return Direction.undamped(self._step(context.accepted), self.curvature(context.step)), None

    def is_minimum(self, wanted: Flags, unit: PerGroup, memory: None) -> Flags:
        hvp, prior = self.model.misfit_hessian(self.weights), self.model.background_cov.mv
        return looks_positive(hvp, jnp.ones_like(self.weights), wanted[0], prior)[None]


class _Balance(Stationarity):
    problem: Problem

    def equation(self, x: Vector) -> Vector:
        model = self.problem.args
        return x + jax.grad(lambda v: model.misfit(v))(model.background_cov.mv(x))

    def solve(self, x: Vector, b: Vector) -> Vector:
        hvp, covariance = self.problem.args.misfit_hessian(x), self.problem.args.background_cov.mv

        # In the null space of B the matrix is the identity: the first residual supplies that part.
        def refine(carry: tuple, rtol: Array) -> tuple[tuple, None]:
            v, residual = carry
            v = v + residual
            v = v + self._iterate(hvp, b - v - hvp(covariance(v)), rtol)
            return (v, b - v - hvp(covariance(v))), None

        return lax.scan(refine, (jnp.zeros_like(b), jnp.zeros_like(b)), _tolerances(b))[0][0]

    def transpose_solve(self, x: Vector, b: Vector) -> Vector:
        hvp, covariance = self.problem.args.misfit_hessian(x), self.problem.args.background_cov.mv

        # The subtraction cancels heavily under precise observations. A second pass mends that.
        def refine(u: Vector, rtol: Array) -> tuple[Vector, None]:
            residual = b - u - covariance(hvp(u))
            return u + residual - covariance(self._iterate(hvp, hvp(residual), rtol)), None

        return lax.scan(refine, jnp.zeros_like(b), _tolerances(b))[0]

    def _iterate(self, hvp: Matvec, b: Vector, rtol: Array) -> Vector:
        """(I + W B)^-1 b, apart from its component in the null space of B."""
        covariance, steps = self.problem.args.background_cov.mv, cg.default_steps(b.size)
        solved = cg.conjugate_gradients(hvp, b, rtol, steps, covariance, prior=True)
        return jnp.where(solved.converged, solved.x, jnp.nan)


def _tolerances(like: Vector) -> Array:
    tight = cg.default_rtol(like.dtype)
    return jnp.array([tight, tight**0.5], like.dtype)


class DualGaussNewton(AbstractNewton, optx.AbstractMinimiser):  # type: ignore[misc]
    """The outer loop around `dual_solve`: relinearise, solve, and search along the step.

    It minimises `Assimilation.objective`, with an `Assimilation` as its `args`. Zero weights start
    the search at the background. `rtol` and `atol` are as for `Newton`.
    """

    rtol: float = 1e-8
    atol: float = 0.0

    def blank_memory(self, problem: Problem, x: Vector) -> None:
        if not isinstance(problem.args, Assimilation):
            raise TypeError("`DualGaussNewton` needs an `Assimilation` as `args`.")

    def at_mode(self, problem: Problem, x: Vector, memory: None) -> Stationarity:
        return _Balance(problem)

    def model(self, problem: Problem, x: Vector, options: dict) -> tuple[Quadratic, PyTree]:
        model = problem.args
        offset = model.background_cov.mv(x)
        departures, _, jvp, vjp = linearise(lambda v: (model.departures(v), None), offset)
        weighted = model.obs_cov.solve(departures)
        value, aux = vouched(problem, x, (x @ offset + departures @ weighted) / 2)
        residual = x + vjp(weighted)
        gradient = model.background_cov.mv(residual)
        return _Linearised(value[None], gradient, Groups(), model, x, residual, jvp, vjp), aux
