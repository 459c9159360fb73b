"""The exact Hessian at the end of a search that never formed it."""

import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, Int

from numpyro_ode.linalg import Structure
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes import cg
from numpyro_ode.modes.factorised import is_definite
from numpyro_ode.modes.matrix_free import column_scales, linearise, looks_positive
from numpyro_ode.modes.solver import FactorisedHessian, Problem, Stationarity, checked_structure
from numpyro_ode.status import Status

_LARGEST_DENSE = 128


class _IterativeHessian(Stationarity):
    problem: Problem

    def scales(self, x: Vector) -> Vector:
        if not self.problem.is_least_squares:
            return jnp.ones_like(x)
        residuals, _, _, vjp = linearise(self.problem, x, "bwd")
        return column_scales(vjp, residuals, x)

    def solve(self, x: Vector, b: Vector) -> Vector:
        scales = self.scales(x)
        return cg.solve(jax.linearize(self.equation, x)[1], b, precondition=lambda r: r / scales)


def exact_hessian(problem: Problem, x: Vector, structure: Structure | None) -> Stationarity:
    """Factorised if it has a structure or is small; otherwise solved by conjugate gradients."""
    if structure is None and x.size > _LARGEST_DENSE:
        return _IterativeHessian(problem)
    _, hvp = jax.linearize(jax.grad(problem.objective), x)
    return FactorisedHessian(
        problem, checked_structure(structure, x.size).assemble(hvp, x.dtype).factor()
    )


def audit(
    hessian: Stationarity, solver: optx.AbstractIterativeSolver, x0: Vector, x: Vector
) -> Int[Array, ""]:
    """The status of a point that one of optimistix's own solvers calls a minimum.

    They stop when their steps are small, which also happens at a saddle and in a narrow valley.
    """
    objective = hessian.problem.objective
    value, gradient = jax.value_and_grad(objective)(x)
    if isinstance(hessian, FactorisedHessian):
        positive, step = is_definite(hessian.cholesky), hessian.solve(x, gradient)
    else:
        assert isinstance(hessian, _IterativeHessian)
        _, hvp = jax.linearize(hessian.equation, x)
        scales = hessian.scales(x)
        solved = cg.conjugate_gradients(hvp, gradient, 1e-3, 200, lambda r: r / scales)
        positive, step = looks_positive(hvp, scales) & solved.positive, solved.x
    # Far short means by both measures: the solver's own tolerance, and the decrease still to come.
    rtol = jnp.maximum(solver.rtol, jnp.finfo(x.dtype).eps)
    far = jnp.any(jnp.abs(step) > 100 * (solver.atol + rtol * jnp.abs(x)))
    scale = jnp.minimum(jnp.abs(objective(x0) - value), jnp.maximum(jnp.abs(value), 1))
    far &= gradient @ step > jnp.maximum(1e-4, 100 * rtol) * scale
    status = jnp.where(far, Status.NOT_CONVERGED.value, Status.OK.value)
    status = jnp.where(positive, status, Status.NOT_A_MINIMUM.value)
    return jnp.where(jnp.isfinite(value), status, Status.NOT_FINITE.value)
