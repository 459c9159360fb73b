"""Derivatives of a minimiser: by the implicit function theorem, or through its last steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from equinox.internal import while_loop
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from numpyro_ode.linalg import Structure
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes.batching import call_in_chunks
from numpyro_ode.modes.derivatives import (
    frozen,
    implicit_root,
    spoil_derivative,
    with_derivative_of,
)
from numpyro_ode.modes.hessian import audit, exact_hessian
from numpyro_ode.modes.solver import AbstractNewton, Problem, Stationarity, replay, result_of
from numpyro_ode.modes.truncated_loop import truncated_loop

_PLAIN_LOOP = partial(while_loop, kind="lax")


class _Inputs(NamedTuple):
    """What optimistix hands to an adjoint. The layout is private to it, so only this file knows."""

    fn: Callable
    solver: optx.AbstractIterativeSolver
    y0: PyTree
    args: PyTree
    options: dict
    max_steps: int | None
    f_struct: PyTree
    aux_struct: PyTree
    tags: frozenset

    @property
    def problem(self) -> Problem:
        if not isinstance(self.solver, optx.AbstractMinimiser | optx.AbstractLeastSquaresSolver):
            raise TypeError(
                f"This adjoint is for minimisers and least squares, not for "
                f"`{type(self.solver).__name__}`."
            )
        squares = isinstance(self.solver, optx.AbstractLeastSquaresSolver)
        return Problem(self.fn, self.args, frozen(self.y0), squares)


class _Outputs(NamedTuple):
    """What optimistix's loop returns beside the solution; private likewise."""

    num_steps: Array
    result: optx.RESULTS
    state: Any
    static_state: Any
    aux: PyTree
    stats: dict


def _run(primal_fn: Callable, given: _Inputs, loop: Callable) -> tuple[Vector, _Outputs]:
    y, outputs = primal_fn((*given, loop))
    return ravel_pytree(y)[0], _Outputs(*outputs)


def _run_frozen(primal_fn: Callable, given: _Inputs) -> tuple[Vector, _Outputs]:
    return call_in_chunks(lambda given: _run(primal_fn, given, _PLAIN_LOOP), frozen(given))


def _audited(given: _Inputs, x: Vector, outputs: _Outputs, hessian: Stationarity) -> _Outputs:
    status = audit(*frozen((hessian, given.solver, ravel_pytree(given.y0)[0], x)))
    succeeded = outputs.result == optx.RESULTS.successful
    return outputs._replace(result=optx.RESULTS.where(succeeded, result_of(status), outputs.result))


def _finish(problem: Problem, x: Vector, outputs: _Outputs, failed: Array) -> tuple[PyTree, tuple]:
    x = spoil_derivative(x, failed)
    if jax.tree.leaves(outputs.aux):
        # Taken afresh, it belongs to the returned point and has the right derivative.
        outputs = outputs._replace(aux=problem(x)[1])
    return problem.unravel(x), tuple(outputs)


class Implicit(optx.AbstractAdjoint):
    """Derivatives of any order by the implicit function theorem, with the exact Hessian.

    The derivative of a failed solve is NaN, and nothing raises. A point that one of optimistix's
    own solvers accepts is checked, and fails if it isn't a minimum.

    Args:
        structure: The Hessian's pattern, for solvers other than `Newton`, whose factorisation is
            reused. Without one the solve is dense up to 128 unknowns, and by conjugate gradients
            beyond.
    """

    structure: Structure | None = eqx.field(static=True, default=None)

    def apply(
        self, primal_fn: Callable, rewrite_fn: Callable, inputs: PyTree, tags: frozenset
    ) -> PyTree:
        given = _Inputs(*inputs)
        problem, solver = given.problem, given.solver
        x, outputs = _run_frozen(primal_fn, given)
        x0 = frozen(ravel_pytree(given.y0)[0])
        hessian = None
        if isinstance(solver, AbstractNewton):
            hessian = solver.at_mode(frozen(problem), x, outputs.state.memory)
        else:
            hessian = exact_hessian(frozen(problem), x, self.structure)
            outputs = _audited(given, x, outputs, hessian)
        failed = jnp.asarray(outputs.result != optx.RESULTS.successful)
        # A failure may end where the objective overflows, which would turn a masked zero to NaN.
        root = implicit_root(
            jnp.where(failed, x0, x),
            (problem, hessian, self.structure, failed),
            equation=_equation,
            solve=partial(_solve, "solve"),
            transpose_solve=partial(_solve, "transpose_solve"),
        )
        return _finish(problem, jnp.where(failed, x + (root - x0), root), outputs, failed)


def _equation(x: Vector, inputs: tuple) -> Vector:
    problem, hessian, _, _ = inputs
    if hessian is None:
        return jax.grad(problem.objective)(x)
    return eqx.tree_at(lambda h: h.problem, hessian, problem).equation(x)


def _solve(method: str, matvec: Callable, b: Vector, x: Vector, inputs: tuple) -> Vector:
    problem, hessian, structure, failed = inputs
    if hessian is None:
        hessian = exact_hessian(problem, x, structure)
    # The product hands on the NaN of a spoilt cotangent, and the zero of a masked one.
    return jnp.where(failed, 0 * b, getattr(hessian, method)(x, b))


class KStep(optx.AbstractAdjoint):
    """Derivatives through the solve's own last `k` steps, in memory independent of their number.

    The value is that of the plain solve. The derivative's error falls with `k` as fast as the
    solver converges. It works with this package's solvers, where rejected trial points don't
    count as steps, and with optimistix's `GradientDescent` and `OptaxMinimiser`.
    """

    k: int = eqx.field(static=True, default=1)

    def __check_init__(self) -> None:
        if not isinstance(self.k, int) or self.k < 1:
            raise ValueError(f"`k` must be a positive integer; got {self.k!r}.")

    def apply(
        self, primal_fn: Callable, rewrite_fn: Callable, inputs: PyTree, tags: frozenset
    ) -> PyTree:
        given = _Inputs(*inputs)
        problem, solver = given.problem, given.solver
        if isinstance(solver, AbstractNewton):
            keeping = given._replace(options={**given.options, "keep_steps": self.k})
            x, outputs = _run_frozen(primal_fn, keeping)
            x0, search = ravel_pytree(given.y0)[0], outputs.state
            offset = jnp.where(search.line.accepted <= self.k, x0 - frozen(x0), 0)
            inputs = (solver, problem, given.options, search.legs, offset)
            x = with_derivative_of(x, inputs, function=replay)
            too_short = search.line.accepted[0] == 0
        else:
            lag = _lag(solver)
            x, outputs = _run(primal_fn, given, partial(truncated_loop, depth=self.k + lag))
            outputs = _audited(given, x, outputs, exact_hessian(*frozen((problem, x)), None))
            too_short = outputs.num_steps <= lag
        # An iterate short of the mode still has a derivative through its last steps.
        cut_off = outputs.result == optx.RESULTS.nonlinear_max_steps_reached
        failed = too_short | ~(cut_off | (outputs.result == optx.RESULTS.successful))
        return _finish(problem, x, outputs, failed)


def _lag(solver: optx.AbstractIterativeSolver) -> int:
    """By how many calls of `step` the solver's output trails its newest iterate."""
    lags = {optx.GradientDescent: 1, optx.OptaxMinimiser: 0}
    if type(solver) not in lags:
        raise TypeError(
            f"`KStep` can't replay `{type(solver).__name__}`, whose last steps may be rejected "
            "trials with no derivative. Use `Implicit()`, or the solvers `Newton` or "
            "`GaussNewtonCG`."
        )
    return lags[type(solver)]


class OneStep(KStep):
    """`KStep(1)`. With `Newton` its first derivative is exact, though its second is not.

    See Bolte, Pauwels and Vaiter (2023), One-step differentiation of iterative algorithms.
    """

    k: int = eqx.field(static=True, default=1, init=False)


def to_optimistix_adjoint(spec: Any) -> optx.AbstractAdjoint:
    """The adjoint for a specification from any library, matched by the name of its class.

    `Implicit`, `Truncated` (with a field `k`) and `RecursiveCheckpoint` (with an optional field
    `checkpoints`) are known. An optimistix adjoint is returned as it is.
    """
    if isinstance(spec, optx.AbstractAdjoint):
        return spec
    match name := type(spec).__name__:
        case "Implicit":
            return Implicit()
        case "Truncated":
            return KStep(spec.k)
        case "RecursiveCheckpoint":
            return optx.RecursiveCheckpointAdjoint(getattr(spec, "checkpoints", None))
        case "Direct" | "Backsolve":
            raise ValueError(
                f"`{name}` differentiates an ODE solve, not a minimiser. Choose that with "
                "`sensitivity=` in `odeint` or `ode.solve`."
            )
    raise ValueError(
        f"Unknown adjoint {spec!r}: expected an instance of `Implicit`, `Truncated` or "
        "`RecursiveCheckpoint`."
    )
