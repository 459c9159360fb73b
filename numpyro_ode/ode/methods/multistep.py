"""The core of the multistep methods: variable step and order on a Nordsieck history.

Row j of the history is h^j y^(j) / j!. A step of order q predicts by Taylor's formula, and then
adds a multiple of one correction to each row. Row q + 1 holds what the next order would need. The
scheme is that of Radhakrishnan and Hindmarsh's description of LSODE (NASA RP-1327, 1993).
"""

import abc
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from numpyro_ode.indexing import take
from numpyro_ode.ode.arrays import lead, outer, where_tree
from numpyro_ode.ode.methods.inverse import multiply, shifted_inverse
from numpyro_ode.ode.methods.stepper import Attempt, Memory, Polynomial, Stepper
from numpyro_ode.ode.methods.term import Equations, LinearMap, as_equations

# The estimates are inflated so that a tolerance buys about the accuracy that it does elsewhere.
_CAUTION = 8.0
# The corrector stops when what remains is this fraction of the allowed error.
_SETTLED = 0.02
# The most of a stretch that the first step, which is of order one, may cover.
_FIRST_SHARE = 1e-3
_STARTING_ORDER = 3
_PATIENCE = 3


class Formulas(NamedTuple):
    """A family of methods, with a row for each order from zero to one above the highest."""

    weights: Float[np.ndarray, "orders rows"]  # Of the correction of y, in each row.
    error: Float[np.ndarray, " orders"]  # The local error, in units of row q + 1.

    @classmethod
    def build(
        cls, highest: int, corrector: Callable[[int], np.ndarray], constant: Callable[[int], float]
    ) -> "Formulas":
        """From each order's corrector polynomial, and its error in units of h^(q+1) y^(q+1)."""
        weights, error = np.ones((highest + 2, highest + 2)), np.full(highest + 2, np.inf)
        for q in range(1, highest + 1):
            row = corrector(q) / corrector(q)[0]
            weights[q] = np.pad([*row, row[q] / (q + 1)], (0, highest - q))
            error[q] = _CAUTION * constant(q) * math.factorial(q + 1)
        return cls(weights, error)


class State(NamedTuple):
    memory: Memory
    held: Int[Array, ""]  # Steps since the last change of step or order.
    setbacks: Int[Array, ""]  # Rejections since a step was last held for long enough to review it.
    growth: Float[Array, ""]
    settled: Bool[Array, ""]  # Whether the last corrector converged.
    linear: Any


class Multistep(Stepper):
    """`rtol` and `atol` are for `diffrax.diffeqsolve` alone: give those of its controller."""

    rtol: float = 1e-6
    atol: float = 1e-9
    interpolation_cls: ClassVar = Polynomial
    formulas: ClassVar[Formulas]

    @abc.abstractmethod
    def start_linear(self, terms: Equations, t: Array, y: Array) -> Any:
        """Whatever the corrector keeps between steps."""

    @abc.abstractmethod
    def prepare(
        self, terms: Equations, t: Array, y: Array, shift: Array, state: State
    ) -> tuple[Any, LinearMap]:
        """What is kept, and a map near to (shift - d rate / dy)^-1."""

    @abc.abstractmethod
    def is_current(self, linear: Any) -> Array:
        """Whether the corrector rests on nothing older than this step."""

    def order(self, terms: Any) -> int:
        return self.memory_rows - 2

    def first_step(self, planned: Array, length: Array) -> Array:
        # What a brief pulse adds can be far below the tolerance on the total, and yet be all that
        # a derivative rests on. So the order must rise within any stretch, however short.
        return jnp.where(length > 0, jnp.minimum(planned, _FIRST_SHARE * length), planned)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any) -> State:
        equations, h = as_equations(terms, args), jnp.asarray(t1 - t0, y0.dtype)
        memory = Memory(self._begin(equations, t0, y0, h), jnp.int32(1), h)
        linear = self.start_linear(equations, t0, y0)
        return State(memory, jnp.int32(0), jnp.int32(0), jnp.ones_like(h), jnp.array(False), linear)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any, state: State, made_jump: Any
    ) -> tuple:
        equations, h = as_equations(terms, args, self.rtol, self.atol), t1 - t0
        memory, q = state.memory, state.memory.order
        if made_jump is not False:
            restarted = Memory(self._begin(equations, t0, y0, h), jnp.int32(1), h)
            memory = where_tree(made_jump, restarted, memory)
            q = memory.order
        predicted = _predict(memory, h)
        weights = take(self.formulas.weights.astype(y0.dtype), q)
        shift, allowed = weights[1] / h, equations.allowed(y0, predicted[0])
        linear, solve = self.prepare(equations, t1, predicted[0], shift, state)
        residual = partial(_residual, equations, t1, h, predicted, shift)
        doubt = jnp.where(self.is_current(linear), 3, 1000)
        change, leftover = _correct(residual, solve, predicted[0], allowed, doubt)

        history = predicted + outer(weights, change)
        error = take(self.formulas.error.astype(y0.dtype), q) * take(weights, q + 1) * abs(change)
        order, growth = lax.cond(
            state.held >= q,
            lambda: self._choose(memory, history, h, allowed),
            lambda: (q, jnp.ones_like(h)),
        )
        held = jnp.where((order != q) | (growth != 1), 0, state.held + 1)
        settled = jnp.max(leftover / allowed) <= _SETTLED
        setbacks = jnp.where(state.held >= q, 0, state.setbacks)
        state = State(Memory(history, order, h), held, setbacks, growth, settled, linear)
        return (
            history[0],
            error + leftover,
            _dense(history, q, t1),
            state,
            diffrax.RESULTS.successful,
        )

    def adapt(
        self, terms: Equations, attempt: Attempt, ratio: Array, rejections: Array
    ) -> tuple[State, Array]:
        accepted, old, state = ratio <= 1, attempt.before.memory, attempt.after
        shrink = jnp.clip(0.8 * ratio ** (-1 / (old.order + 1).astype(ratio.dtype)), 0.05, 0.9)
        unsettled = jnp.where(self.is_current(state.linear), jnp.minimum(shrink, 0.25), 1)
        # At a high order, to change the step every few steps is unstable however short they are.
        lower = jnp.maximum(old.order - ((rejections > 0) | (state.setbacks >= _PATIENCE)), 1)
        state = state._replace(
            memory=where_tree(accepted, state.memory, old._replace(order=lower)),
            held=jnp.where(accepted, state.held, 0),
            setbacks=state.setbacks + ~accepted,
        )
        return state, jnp.where(accepted, state.growth, jnp.where(state.settled, shrink, unsettled))

    def remember(self, attempt: Attempt) -> Memory:
        return attempt.before.memory

    def replay(
        self, terms: Equations, t0: Array, t1: Array, memory: Memory, y1: Array, first: Array
    ) -> tuple[Array, Callable[[Array], Array]]:
        h, begun = t1 - t0, self._begin(terms, t0, memory.history[0], memory.h)
        predicted = _predict(memory._replace(history=jnp.where(first, begun, memory.history)), h)
        weights = take(self.formulas.weights.astype(y1.dtype), memory.order)
        shift = weights[1] / h
        # An exact Newton step from the root has the derivative of the root.
        inverse = shifted_inverse(lax.stop_gradient(terms.jacobian(t1, y1)), shift)
        solve = terms.resolve(t1, y1, partial(multiply, inverse), shift)
        change = y1 - predicted[0]
        change = change + solve(_residual(terms, t1, h, predicted, shift, change))
        history = predicted + outer(weights, change)
        return history, Polynomial(t0, t1, **_dense(history, memory.order, t1)).evaluate

    def _begin(self, terms: Equations, t: Array, y: Array, h: Array) -> Array:
        rows = jnp.stack([y, h * terms.rate(t, y)])
        return jnp.pad(rows, [(0, self.memory_rows - 2)] + [(0, 0)] * y.ndim)

    def _choose(self, old: Memory, history: Array, h: Array, allowed: Array) -> tuple[Array, Array]:
        """The order, within one of the present, that allows the longest step; and its growth."""
        q = old.order
        orders = q + np.array([-1, 0, 1], np.int32)
        top = take(history, q + 1)
        beyond = (top - take(old.history, q + 1) * (h / old.h) ** (q + 1)) / (q + 2)
        rows = jnp.stack([take(history, q), top, beyond])
        sizes = jnp.max((abs(rows) / allowed).reshape(3, -1), axis=1)
        constants = lax.dynamic_slice_in_dim(self.formulas.error.astype(h.dtype), q - 1, 3)
        ratios = constants * jnp.maximum(sizes, 1e-20)
        # A change of order has to earn its cost.
        safety = np.array([0.75, 0.8, 0.72], h.dtype)
        growths = safety * ratios ** (-1 / (orders + 1).astype(h.dtype))
        # While steps grow as fast as they may, the low orders gain nothing and are less accurate.
        rises = (q < _STARTING_ORDER) & (growths[2] >= 10)
        best = jnp.where(rises, 2, lax.argmax(jnp.asarray(growths), 0, jnp.int32))
        growth = jnp.minimum(take(growths, best), 10)
        worthwhile = (growth > 1.15) | (growth < 0.92)
        return jnp.where(worthwhile, q - 1 + best, q), jnp.where(worthwhile, growth, 1)


def _predict(memory: Memory, h: Array) -> Array:
    """Rescale the history to the step `h`, and move it one step on."""
    history, powers = memory.history, np.arange(len(memory.history))
    scales = [jnp.where(j <= memory.order, (h / memory.h) ** int(j), 0) for j in powers[:-1]]
    pascal = np.array([[math.comb(j, i) for i in powers] for j in powers], history.dtype)
    return sum(
        (outer(pascal[j] * scales[j], history[j]) for j in powers[1:-1]),
        outer(pascal[0], history[0]),
    )


def _residual(
    terms: Equations, t: Array, h: Array, predicted: Array, shift: Array, change: Array
) -> Array:
    """How far the corrected history is from satisfying the equation at the end of the step."""
    return terms.rate(t, predicted[0] + change) - predicted[1] / h - shift * change


def _correct(
    residual: LinearMap, solve: LinearMap, y: Array, allowed: Array, doubt: Array
) -> tuple[Array, Array]:
    """Iterate for the correction of `y`. Returns it, with a bound on its remaining error.

    The rate of convergence is measured in every step, as a Jacobian that has become too large
    makes small updates that only look converged. `doubt` caps how much a slow rate counts.
    """
    rounding = 4 * jnp.finfo(y.dtype).eps * abs(y)

    def iterate(carry: tuple) -> tuple:
        count, change, _, previous, _ = carry
        update = solve(residual(change))
        size = jnp.maximum(abs(update) - rounding, 0)
        norm = jnp.max(size / allowed)
        tail = jnp.where(norm < previous, jnp.minimum(norm / (previous - norm), doubt), doubt)
        return count + 1, change + update, size, norm, tail.astype(y.dtype)

    def going(carry: tuple) -> Array:
        count, _, _, norm, tail = carry
        # Each order of derivative lags the one below by an iteration.
        return (count < 2) | ((count < 3 + y.ndim) & (norm * tail > _SETTLED))

    zeros, zero = jnp.zeros_like(y), jnp.zeros((), y.dtype)
    _, change, size, _, tail = lax.while_loop(going, iterate, (0, zeros, zeros, zero, zero))
    return change, size * tail


def _dense(history: Array, order: Array, t1: Array) -> dict[str, Array]:
    used = lead(np.arange(len(history) - 1) <= order, history.ndim)
    return {"origin": t1, "coefficients": jnp.where(used, history[:-1], 0)}
