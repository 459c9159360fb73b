"""Any diffrax solver, under our step control."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array

from numpyro_ode.ode.methods.stepper import Attempt, Borrowed
from numpyro_ode.ode.methods.term import Equations

# A solver of low order takes many steps, whose errors add up.
_CAUTION = 2.0


class _Weighted(eqx.Module):
    weights: Array

    def __call__(self, change: Any) -> Array:
        return optx.max_norm(jax.tree.map(lambda leaf: leaf * self.weights, change))


def _tolerances(solver: Any) -> tuple:
    return solver.root_finder.rtol, solver.root_finder.atol, solver.root_finder.norm


class Foreign(Borrowed):
    """`base`, with an error estimate by step doubling if it has none of its own."""

    def __init__(self, solver: diffrax.AbstractSolver) -> None:
        if solver.term_structure not in (diffrax.AbstractTerm, diffrax.ODETerm):
            raise ValueError(
                f"`method` is {type(solver).__name__}, which needs the equation split into "
                "several terms. Choose a solver that takes one `ODETerm`."
            )
        self.base = solver

    def init(self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any) -> Any:
        return self.base.init(terms, t0, t1, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any, state: Any, made_jump: Any
    ) -> tuple:
        solver = self.base
        if isinstance(solver, diffrax.AbstractImplicitSolver):
            # Runge-Kutta stages are solved for rates, and other methods for increments.
            h = t1 - t0 if isinstance(solver, diffrax.AbstractRungeKutta) else 1
            allowed = terms.allowed(y0, y0 + (t1 - t0) * terms.rate(t0, y0))
            weights = jnp.minimum(h / allowed, jnp.finfo(y0.dtype).max)
            norm = _Weighted(jax.lax.stop_gradient(weights))
            solver = eqx.tree_at(_tolerances, solver, (0.0, 1.0, norm))
        if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
            solver = diffrax.HalfSolver(solver)
        term = diffrax.ODETerm(terms.vector_field)
        y1, error, *rest = solver.step(term, t0, t1, y0, args, state, made_jump)
        assert error is not None
        return y1, _CAUTION * error, *rest

    def evaluate(self, terms: Equations, attempt: Attempt, t: Array) -> Array:
        # Nothing is known of the accuracy of its interpolant.
        return self.step_to(terms, attempt, t)
