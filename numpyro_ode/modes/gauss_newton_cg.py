"""Gauss-Newton and Levenberg-Marquardt, with each step found by conjugate gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jaxtyping import Array, PyTree

from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes import cg
from numpyro_ode.modes.batching import if_any
from numpyro_ode.modes.cg import Matvec
from numpyro_ode.modes.forcing import Forecast
from numpyro_ode.modes.matrix_free import column_scales, linearise, looks_positive
from numpyro_ode.modes.quadratic import (
    RESTING,
    Context,
    Direction,
    Flags,
    Groups,
    PerGroup,
    Quadratic,
)
from numpyro_ode.modes.solver import AbstractNewton, Problem

_EXACT = -1.0
"""The shift that stands for a step with the exact Hessian."""
_SLOW = 0.02
_MISJUDGED = 0.25
_FEW = 8


class GaussNewtonCG(AbstractNewton, optx.AbstractLeastSquaresSolver):  # type: ignore[misc]
    """Least squares from products with the Jacobian J, in memory linear in its two sides.

    Each step solves (J^T J + shift D) step = -J^T r by conjugate gradients, as loosely as
    Eisenstat and Walker's first rule allows, and is guarded by a line search. If large residuals
    stall it, the last steps take products with the exact Hessian instead. Pass
    `options={"jac": "bwd"}` for residuals that have only a reverse-mode derivative.

    Args:
        rtol, atol: As for `Newton`.
        damping: If positive, the first shift of Levenberg-Marquardt, relative to the diagonal D.
            It then follows the ratio of actual to promised decrease, and ends at zero.
        max_cg_steps: The most inner iterations for one step.
        forcing: The loosest relative tolerance of an inner solve.
    """

    rtol: float = 1e-8
    atol: float = 0.0
    damping: float = 0.0
    max_cg_steps: int = 1000
    forcing: float = 0.1

    def blank_memory(self, problem: Problem, x: Vector) -> Forecast:
        return Forecast.blank(x)

    def at_mode(self, problem: Problem, x: Vector, memory: Any) -> None:
        return None

    def model(self, problem: Problem, x: Vector, options: dict) -> tuple[Quadratic, PyTree]:
        jac = options.get("jac", "fwd")
        residuals, aux, jvp, vjp = linearise(problem, x, jac)
        gradient = jax.grad(problem.objective)

        def hessian() -> Matvec:
            if jac == "fwd":
                return jax.linearize(gradient, x)[1]
            _, pull = jax.vjp(gradient, x)
            return lambda v: pull(v)[0]

        value = jnp.sum(residuals**2, keepdims=True) / 2
        scales = column_scales(vjp, residuals, x)
        return _Linearised(value, vjp(residuals), Groups(), self, scales, jvp, vjp, hessian), aux


class _Linearised(Quadratic):
    value: PerGroup
    gradient: Vector
    groups: Groups
    solver: GaussNewtonCG
    scales: Vector
    jvp: Matvec
    vjp: Matvec
    hessian: Callable[[], Matvec]

    @property
    def finite(self) -> Flags:
        rows = jnp.isfinite(self.gradient) & jnp.isfinite(self.scales)
        return jnp.isfinite(self.value) & jnp.all(rows)

    def curvature(self, v: Vector) -> PerGroup:
        return jnp.sum(self.jvp(v) ** 2, keepdims=True)

    def _matvec(self, shift: PerGroup) -> Matvec:
        return lambda v: self.vjp(self.jvp(v)) + shift * self.scales * v

    def _precondition(self, r: Vector) -> Vector:
        return r / self.scales

    def _norm(self, gradient: Vector) -> Array:
        return jnp.sqrt(jnp.sum(gradient * self._precondition(gradient)))

    def step(self, shift: PerGroup, unit: PerGroup) -> Vector:
        exact, approximate = self.hessian(), self._matvec(shift)

        def matvec(v: Vector) -> Vector:
            return lax.cond(shift[0] == _EXACT, lambda: exact(v), lambda: approximate(v))

        return cg.solve(matvec, -self.gradient, precondition=self._precondition)

    def direction(self, context: Context, memory: Forecast) -> tuple[Direction, Forecast]:
        # So few unknowns are solved in full for about the price of one more linearisation.
        loosest = self.solver.forcing if self.gradient.size > _FEW else 0.0
        forcing, disagreement = memory.forcing(context, self.gradient, self._norm, loosest)

        def solve(matvec: Matvec, wanted: Flags) -> cg.Iterate:
            steps = jnp.where(wanted[0], self.solver.max_cg_steps, 0)
            return cg.conjugate_gradients(
                matvec, -self.gradient, forcing, steps, self._precondition
            )

        # Where the residuals stay large, J^T J can misjudge the curvature for ever.
        was_exact = context.shift == _EXACT
        slow = (context.promise > 0) & (context.gain * context.promise < _SLOW * self.value)
        wanted = context.accepted & (was_exact | (slow & (disagreement > _MISJUDGED)))

        def with_hessian() -> tuple[cg.Iterate, Array]:
            hvp = self.hessian()
            return solve(hvp, wanted), jnp.sum(context.step * hvp(context.step))

        nothing = cg.Iterate(context.step, context.step, jnp.array(False), jnp.array(False))
        newton, behind = if_any(wanted, with_hessian, lambda: (nothing, self.value[0]))
        exact, damping = wanted & newton.positive, self._shift(context)
        solved = solve(self._matvec(damping), context.accepted & ~exact)
        solved = jax.tree.map(lambda a, b: jnp.where(exact[0], a, b), newton, solved)
        damping = jnp.where(exact, 0, damping)
        direction = Direction(
            step=solved.x,
            shift=jnp.where(exact, _EXACT, damping),
            positive=(damping == 0) & solved.converged,
            bend=jnp.zeros_like(damping),
            flat=jnp.array([False]),
            behind=jnp.where(was_exact, behind, self.curvature(context.step)),
        )
        expected = -solved.residual - damping * self.scales * solved.x
        return direction, memory.renewed(context, self.gradient, expected)

    def _shift(self, context: Context) -> PerGroup:
        damping, last = self.solver.damping, jnp.maximum(context.shift, 0)
        least = 1e-3 * damping
        shift = jnp.where(context.gain > 0.75, last / 10, last)
        shift = jnp.where(context.gain < 0.25, jnp.maximum(4 * last, least), shift)
        # Only an undamped step can show that the search has converged.
        shift = jnp.where((shift < least) | (context.promise <= RESTING * context.unit), 0, shift)
        return jnp.where(context.promise == 0, damping, shift).astype(last.dtype)

    def is_minimum(self, wanted: Flags, unit: PerGroup, memory: Any) -> Flags:
        # J^T J is blind to saddles, so the check takes the exact Hessian.
        return looks_positive(self.hessian(), self.scales, wanted[0])[None]
