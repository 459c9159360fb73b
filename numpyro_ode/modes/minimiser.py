"""One call for a minimiser with safe defaults, which fails with a status and never raises."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, Bool, Int, PyTree

from numpyro_ode.modes.adjoints import Implicit, KStep, to_optimistix_adjoint
from numpyro_ode.modes.derivatives import spoil_derivative
from numpyro_ode.modes.solver import AbstractNewton, Newton, status_of
from numpyro_ode.status import Status


class Mode(eqx.Module):
    """The outcome of `minimise`."""

    value: PyTree[Array]
    """The minimiser. If the search failed, it and its derivatives are NaN."""
    status: Int[Array, ""]
    steps: Int[Array, ""]
    aux: PyTree

    @property
    def ok(self) -> Bool[Array, ""]:
        return self.status == Status.OK


def minimise(
    objective: Callable,
    x0: PyTree,
    args: PyTree = None,
    *,
    solver: optx.AbstractMinimiser | optx.AbstractLeastSquaresSolver | None = None,
    adjoint: Any = None,
    has_aux: bool = False,
    max_steps: int = 256,
    options: dict | None = None,
) -> Mode:
    """Find a local minimum of `objective(x, args)`, starting from `x0`.

    Args:
        objective: Gives a scalar; or residuals, if `solver` is for least squares.
        solver: Any optimistix solver; `Newton()` by default.
        adjoint: `Implicit()` by default, or `KStep(k)`, or what `to_optimistix_adjoint` takes.
        has_aux: Whether `objective` returns a pair, whose second part is passed on as `aux`.
        max_steps: The most evaluations of the objective.
        options: For the solver.
    """
    solver = Newton() if solver is None else solver  # type: ignore[call-arg]
    adjoint = Implicit() if adjoint is None else to_optimistix_adjoint(adjoint)
    _check(x0, solver, adjoint)
    squares = isinstance(solver, optx.AbstractLeastSquaresSolver)
    # Python numbers would be compiled in as constants, afresh for every value.
    args = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, args)
    solve: Callable = optx.least_squares if squares else optx.minimise
    solution = solve(
        objective,
        solver,
        x0,
        args,
        options,
        has_aux=has_aux,
        max_steps=max_steps,
        adjoint=adjoint,
        throw=False,
    )
    return _as_mode(solution.value, solution.aux, solution.result, solution.stats["num_steps"])


def _check(x0: PyTree, solver: Any, adjoint: optx.AbstractAdjoint) -> None:
    if not isinstance(solver, optx.AbstractMinimiser | optx.AbstractLeastSquaresSolver):
        raise TypeError(f"`solver` must be an optimistix solver, as `Newton()` is; got {solver!r}.")
    if isinstance(adjoint, optx.ImplicitAdjoint):
        raise TypeError(
            "optimistix's `ImplicitAdjoint` raises where a search fails. Use `modes.Implicit()`."
        )
    if not isinstance(adjoint, Implicit | KStep) and not isinstance(solver, AbstractNewton):
        raise TypeError(
            f"With `{type(adjoint).__name__}`, nothing would check that `{type(solver).__name__}` "
            "stops at a minimum. Use `modes.Implicit()`, or one of the solvers in `modes`."
        )
    if not sum(jnp.size(leaf) for leaf in jax.tree.leaves(x0)):
        raise ValueError("`x0` is empty: there is nothing to minimise over.")


@eqx.filter_jit
def _as_mode(value: PyTree, aux: PyTree, result: optx.RESULTS, steps: Array) -> Mode:
    status = status_of(result)
    failed = status != Status.OK

    def blank(x: Any) -> Any:
        if not eqx.is_inexact_array(x):
            return x
        # Added, since `where` would hand a failure a derivative of zero.
        return spoil_derivative(x, failed) + jnp.where(failed, jnp.nan, 0).astype(x.dtype)

    return Mode(jax.tree.map(blank, value), status, steps, jax.tree.map(blank, aux))
