"""What the step loop asks of a diffrax solver beyond diffrax's own protocol."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from numpyro_ode.ode.arrays import horner, where_tree
from numpyro_ode.ode.methods.term import Equations


class Attempt(NamedTuple):
    """A step that has been tried, and may yet be rejected."""

    t0: Float[Array, ""]
    t1: Float[Array, ""]
    y0: Array
    y1: Array
    before: Any  # The solver's state.
    after: Any
    dense: dict[str, Array]


class Memory(NamedTuple):
    """All that a step takes over from earlier ones. Only `history` is differentiated."""

    history: Float[Array, "rows ..."]  # The first row is the state.
    order: Int[Array, ""]
    h: Float[Array, ""]


class Polynomial(diffrax.AbstractLocalInterpolation):
    """A polynomial in (t - origin) / (t1 - t0)."""

    t0: Array  # type: ignore[misc]
    t1: Array  # type: ignore[misc]
    origin: Array
    coefficients: Array

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Array:
        if t1 is not None:
            return self.evaluate(t1) - self.evaluate(t0)
        length = jnp.where(self.t1 == self.t0, 1, self.t1 - self.t0)
        return horner(self.coefficients, (t0 - self.origin) / length)


class Stepper(diffrax.AbstractAdaptiveSolver):
    """A diffrax solver for a state that is one array. The defaults suit one-step methods."""

    term_structure: ClassVar = diffrax.ODETerm
    memory_rows: ClassVar[int] = 1

    def func(self, terms: Any, t0: Any, y0: Array, args: Any) -> Array:
        return terms.vf(t0, y0, args)

    def first_step(self, planned: Array, length: Array) -> Array:
        """The step to begin a stretch of this `length` with."""
        return planned

    def attempt(
        self, terms: Equations, t0: Array, t1: Array, y0: Array, state: Any
    ) -> tuple[Attempt, Array]:
        """Try a step, and estimate its error."""
        y1, error, dense, after, result = self.step(terms, t0, t1, y0, None, state, False)
        assert error is not None
        error = jnp.where(result == diffrax.RESULTS.successful, error, jnp.inf)
        return Attempt(t0, t1, y0, y1, state, after, dense), error

    def adapt(
        self, terms: Equations, attempt: Attempt, ratio: Array, rejections: Array
    ) -> tuple[Any, Array]:
        """The next state and the factor on the step, when the error was `ratio` times too large."""
        order: Any = self.error_order(terms)
        growth = jnp.clip(0.9 * ratio ** (-1 / order), 0.1, 10)
        state = where_tree(ratio <= 1, attempt.after, attempt.before)
        return state, jnp.where(rejections > 0, jnp.minimum(growth, 1), growth)

    def evaluate(self, terms: Equations, attempt: Attempt, t: Array) -> Array:
        """The solution inside a step, as accurate as at its end."""
        return self.interpolation_cls(t0=attempt.t0, t1=attempt.t1, **attempt.dense).evaluate(t)

    def remember(self, attempt: Attempt) -> Memory:
        return Memory(attempt.y0[None], jnp.int32(0), attempt.t1 - attempt.t0)

    def replay(
        self, terms: Equations, t0: Array, t1: Array, memory: Memory, y1: Array, first: Array
    ) -> tuple[Array, Callable[[Array], Array]]:
        """An accepted step, differentiably: the next history, and the solution inside the step.

        `y1` is where the step ended, and `first` says whether the solver began with it.
        """
        y0 = memory.history[0]
        attempt, _ = self.attempt(terms, t0, t1, y0, self.init(terms, t0, t1, y0, None))
        return attempt.y1[None], lambda t: self.evaluate(terms, attempt, t)


class Borrowed(Stepper):
    """A stepper that takes its order and its interpolant from one of diffrax's solvers."""

    base: diffrax.AbstractSolver

    @property
    def interpolation_cls(self) -> Any:  # type: ignore[override]
        return self.base.interpolation_cls

    def order(self, terms: Any) -> int | None:
        return self.base.order(terms)

    def step_to(self, terms: Equations, attempt: Attempt, t: Array) -> Array:
        """The solution inside a step, by a shorter step from the same start."""
        return self.attempt(terms, attempt.t0, t, attempt.y0, attempt.before)[0].y1
