"""The damped Newton loop as an optimistix solver."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Int, PyTree

from numpyro_ode.linalg import Cholesky, Dense, Structure
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes import search as loop
from numpyro_ode.modes.derivatives import frozen, with_derivative_of
from numpyro_ode.modes.factorised import Structured
from numpyro_ode.modes.quadratic import Groups, Quadratic
from numpyro_ode.modes.search import Search
from numpyro_ode.status import Status

_LARGEST_DENSE = 10_000
_RESULTS = {
    Status.NOT_FINITE: optx.RESULTS.nonfinite,
    Status.NOT_A_MINIMUM: optx.RESULTS.singular,
    Status.NOT_CONVERGED: optx.RESULTS.nonlinear_divergence,
}


def status_of(result: optx.RESULTS) -> Int[Array, "..."]:
    """The `Status` for the `result` of an optimistix solution."""
    status = jnp.where(
        result == optx.RESULTS.successful, Status.OK.value, Status.NOT_CONVERGED.value
    )
    for cause, known in _RESULTS.items():
        status = jnp.where(result == known, cause.value, status)
    return status.astype(jnp.int32)


def result_of(status: Int[Array, ""]) -> optx.RESULTS:
    """The optimistix result for a status, which counts as a success while still running."""
    result: Any = optx.RESULTS.successful
    for cause, known in _RESULTS.items():
        result = optx.RESULTS.where(status == cause, known, result)
    return result


class Problem(eqx.Module):
    """An optimistix function and its arguments, as a function of a flat vector."""

    fn: Callable
    args: PyTree
    like: PyTree
    """Any value of the unknowns."""
    is_least_squares: bool = eqx.field(static=True, default=False)

    def unravel(self, x: Vector) -> PyTree:
        return ravel_pytree(self.like)[1](x)

    def __call__(self, x: Vector) -> tuple[PyTree, PyTree]:
        return self.fn(self.unravel(x), self.args)

    def objective(self, x: Vector) -> Array:
        output, _ = self(x)
        return jnp.sum(ravel_pytree(output)[0] ** 2) / 2 if self.is_least_squares else output


class Stationarity(eqx.Module):
    """An equation whose root is the mode, with the inverse of its Jacobian there."""

    problem: eqx.AbstractVar[Problem]

    def equation(self, x: Vector) -> Vector:
        return jax.grad(self.problem.objective)(x)

    @abc.abstractmethod
    def solve(self, x: Vector, b: Vector) -> Vector:
        """The Jacobian's inverse times `b`, or NaN."""

    def transpose_solve(self, x: Vector, b: Vector) -> Vector:
        return self.solve(x, b)


class FactorisedHessian(Stationarity):
    problem: Problem
    cholesky: Cholesky

    def solve(self, x: Vector, b: Vector) -> Vector:
        return self.cholesky.solve(b)


class AbstractNewton(eqx.Module):
    """Optimistix's solver protocol, for any local model of the objective."""

    rtol: eqx.AbstractVar[float]
    atol: eqx.AbstractVar[float]
    norm: ClassVar[Callable] = staticmethod(optx.two_norm)

    @abc.abstractmethod
    def model(self, problem: Problem, x: Vector, options: dict) -> tuple[Quadratic, PyTree]:
        """The local model at `x`, and the function's auxiliary output."""

    @abc.abstractmethod
    def blank_memory(self, problem: Problem, x: Vector) -> Any:
        """The memory that the first model gets."""

    @abc.abstractmethod
    def at_mode(self, problem: Problem, x: Vector, memory: Any) -> Stationarity | None:
        """The equation that the mode solves; None leaves the choice to the adjoint."""

    def _problem(self, fn: Callable, args: PyTree, y: PyTree) -> Problem:
        return Problem(fn, args, frozen(y), isinstance(self, optx.AbstractLeastSquaresSolver))

    def init(self, fn: Callable, y: PyTree, args: PyTree, options: dict, *_: Any) -> Search:
        x0 = ravel_pytree(y)[0]
        memory = self.blank_memory(self._problem(fn, args, y), x0)
        return loop.start(x0, Groups(), memory, options.get("keep_steps", 1))

    def step(
        self, fn: Callable, y: PyTree, args: PyTree, options: dict, state: Search, tags: Any
    ) -> tuple[PyTree, Search, PyTree]:
        problem = self._problem(fn, args, y)
        x = ravel_pytree(y)[0]
        model, aux = frozen(self).model(*frozen((problem, x, options)))
        new = loop.advance(*frozen((state, x, model, self.rtol, self.atol)))
        # For adjoints that go through the iterations. The derivative is taken at the accepted
        # point, never at a rejected one, where it may overflow.
        base = jnp.where(new.line.accepted > state.line.accepted, x, state.leg.x)
        leg = jax.tree.map(lambda a: a[None], new.leg)
        inputs = (self, problem, options, leg, base - frozen(base))
        end = with_derivative_of(loop.end_point(new, Groups()), inputs, function=replay)
        return problem.unravel(end), new._replace(leg=new.leg._replace(x=base)), aux

    def terminate(
        self, fn: Callable, y: PyTree, args: PyTree, options: dict, state: Search, tags: Any
    ) -> tuple[Bool[Array, ""], optx.RESULTS]:
        return state.status[0] != loop.RUNNING, result_of(state.status[0])

    def postprocess(self, fn: Callable, y: PyTree, aux: PyTree, *_: Any) -> tuple[Any, Any, dict]:
        return y, aux, {}


def vouched(problem: Problem, x: Vector, value: Array) -> tuple[Array, PyTree]:
    """A special solver's own `value` of the objective, and the function's auxiliary output.

    Such a solver takes its steps from `args` alone. If the function it was given is another, the
    value is NaN, so that this doesn't pass as solved.
    """
    given, aux = problem(x)
    return jnp.where(jnp.abs(given - value) <= 1e-3 * (1 + jnp.abs(value)), value, jnp.nan), aux


def replay(inputs: tuple) -> Vector:
    """`search.replay` for a solver, in the form that `with_derivative_of` takes."""
    solver, problem, options, legs, offset = inputs
    return loop.replay(legs, offset, Groups(), lambda x: solver.model(problem, x, options)[0])


class Newton(AbstractNewton, optx.AbstractMinimiser):  # type: ignore[misc]
    """Newton's method with the exact Hessian, a line search, and damping where it is indefinite.

    It succeeds only at a point whose undamped Hessian is positive definite.

    Args:
        rtol: Stop when the Newton decrement, which is the distance to the mode in the Hessian's
            metric, is below `rtol` and below `rtol` times its largest value. Floored at 64 machine
            epsilons.
        atol: Also stop when the decrement is below this. For a negative log density, it is a
            number of posterior standard deviations.
        structure: The Hessian's pattern over the flattened unknowns; dense by default.
    """

    rtol: float = 1e-8
    atol: float = 0.0
    structure: Structure | None = eqx.field(static=True, default=None)

    def _structure(self, x: Vector) -> Structure:
        return checked_structure(self.structure, x.size)

    def blank_memory(self, problem: Problem, x: Vector) -> Any:
        return Structured.blank_memory(self._structure(x), x.dtype)

    def at_mode(self, problem: Problem, x: Vector, memory: Any) -> Stationarity:
        return FactorisedHessian(problem, memory)

    def model(self, problem: Problem, x: Vector, options: dict) -> tuple[Quadratic, PyTree]:
        def gradient(x: Vector) -> tuple[Vector, tuple]:
            output, gradient = jax.value_and_grad(problem, has_aux=True)(x)
            return gradient, output

        slope, hvp, (value, aux) = jax.linearize(gradient, x, has_aux=True)
        hessian = self._structure(x).assemble(hvp, x.dtype)
        return Structured(value.astype(x.dtype)[None], slope, Groups(), hessian), aux


def refuse_too_large(size: int, remedy: str) -> None:
    if size > _LARGEST_DENSE:
        raise ValueError(
            f"This needs a dense matrix of {size} rows, and the limit is {_LARGEST_DENSE}. {remedy}"
        )


def checked_structure(structure: Structure | None, size: int) -> Structure:
    """`structure`, or a dense one, for a problem with `size` unknowns."""
    if structure is None:
        refuse_too_large(size, "Give a `structure`, or use a matrix-free method.")
        return Dense(size)
    if structure.size != size:
        raise ValueError(f"`structure` has {structure.size} rows, but there are {size} unknowns.")
    return structure
