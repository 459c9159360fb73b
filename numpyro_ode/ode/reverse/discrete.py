"""Reverse-mode differentiation of the solver's own accepted steps, one at a time from the last.

The forward solve carries one column of sensitivities, along a fixed mixture of all the inputs. It
is there for the step control alone, which would otherwise stride over a state that is at rest.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from numpyro_ode.indexing import take
from numpyro_ode.ode.arrays import as_one_kernel, outer
from numpyro_ode.ode.control import Gauge
from numpyro_ode.ode.methods.stepper import Memory, Stepper
from numpyro_ode.ode.reverse.pullback import Pullback
from numpyro_ode.ode.reverse.tape import Entry, Tape, evaluate_fit, fit
from numpyro_ode.ode.stepping import Cursor, Goal, Step
from numpyro_ode.ode.system import EDGES, Params
from numpyro_ode.ode.tangent import Direction


class _Kept(NamedTuple):
    solver: Int[Array, ""]  # Counted from one; zero for the entry that opens a segment.
    memory: Memory
    y1: Array


class _State(NamedTuple):
    stop: Array  # Rows from this one on have been taken in.
    history: Float[Array, "rows ..."]  # The cotangent of the solver's memory.
    gradient: Array


def probe(params: Params, active: tuple[int, ...]) -> Direction:
    """A change of every input by about its own size, in proportions too odd to cancel."""
    generator = np.random.default_rng(0)
    return tuple(
        jnp.where(jnp.isfinite(leaf) & (leaf != 0), leaf, 1)
        * generator.uniform(0.5, 1.5, leaf.shape).astype(leaf.dtype)
        for leaf in (params[i] for i in active)
    )


@dataclass(frozen=True)
class Discrete:
    """`pullback.integrator` follows the system with the probe's column."""

    pullback: Pullback

    def keep(self, step: Step) -> _Kept:
        if step.solver is None or step.attempt is None:
            number, y1 = 0, step.start.y
            memory = Memory(y1[None], jnp.int32(0), step.start.h)
        else:
            number = 1 + (step.solver is self.pullback.integrator.method.fallback)
            memory, y1 = step.solver.remember(step.attempt), step.attempt.y1
        history = self._padded(memory.history[..., 0])
        return _Kept(jnp.int32(number), memory._replace(history=history), y1[..., 0])

    def start(self, goal: Goal) -> _State:
        history = jnp.zeros_like(self._padded(self.pullback.cotangent[:1]))
        return _State(self.pullback.stop, history, jnp.zeros_like(self.pullback.inputs))

    def rewind(self, state: _State, tape: Tape, checkpoint: Cursor, gauge: Gauge) -> _State:
        solvers = (None, *self.pullback.integrator.method.solvers)
        gauge = jax.tree.map(lambda leaf: leaf[..., 0], gauge)

        def undo(back: Array, state: _State) -> _State:
            index = tape.used - 1 - back
            entry, previous = tape.read(index), tape.read(jnp.maximum(index - 1, 0))
            first = previous.kept.solver != entry.kept.solver
            branches = [partial(self._undo_step, solver, entry, first, gauge) for solver in solvers]
            state = lax.switch(entry.kept.solver, branches, state)
            if self.pullback.integrator.params[EDGES].size == 0:
                return state
            undo_event = partial(self._undo_event, previous)
            return lax.cond(previous.segment < entry.segment, undo_event, lambda same: same, state)

        loop = partial(lax.fori_loop, jnp.int32(0), tape.used, undo)
        return as_one_kernel(loop, checkpoint.y)(state)

    def finish(self, state: _State) -> Array:
        return state.gradient + self.pullback.through_start(state.history[0])

    def _undo_step(
        self, solver: Stepper | None, entry: Entry, first: Array, gauge: Gauge, state: _State
    ) -> _State:
        pullback, (_, memory, y1) = self.pullback, entry.kept
        rows, integrator = pullback.rows, replace(pullback.integrator, flow=pullback.system)

        def step(history: Array, inputs: Array) -> tuple[Array, Array]:
            if solver is None:
                return self._padded(history[:1]), history[:1]
            terms = replace(integrator, params=pullback.params_at(inputs)).equations(
                entry.segment, gauge
            )
            own = memory._replace(history=history[: solver.memory_rows])
            history, evaluate = solver.replay(terms, entry.t0, entry.t1, own, y1, first)
            return self._padded(history), fit(
                integrator.method, own.history[0], evaluate, entry.t0, entry.t1
            )

        def due(carry: tuple[Array, Any]) -> Array:
            row = carry[0] - 1
            inside = (take(rows.segment, row) == entry.segment) & (
                take(rows.times, row) >= entry.t0
            )
            return (row >= pullback.first) & inside

        def take_in(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row, total = carry[0] - 1, carry[1]
            basis = jnp.eye(len(total), dtype=total.dtype)
            powers = evaluate_fit(basis, entry.t0, entry.t1, take(rows.times, row))
            return row, total + outer(powers, take(pullback.cotangent, row))

        (_, coefficients), pull = jax.vjp(step, memory.history, pullback.inputs)
        stop, weights = lax.while_loop(due, take_in, (state.stop, jnp.zeros_like(coefficients)))
        history, gain = pull((state.history, weights))
        return _State(stop, history, state.gradient + gain)

    def _undo_event(self, last: Entry, state: _State) -> _State:
        before, gain = self.pullback.through_event(last.segment, last.kept.y1, state.history[0])
        return _State(state.stop, self._padded(before[None]), state.gradient + gain)

    def _padded(self, history: Array) -> Array:
        """With as many rows as any of the solvers keeps."""
        rows = max(solver.memory_rows for solver in self.pullback.integrator.method.solvers)
        return jnp.pad(history, [(0, rows - len(history))] + [(0, 0)] * (history.ndim - 1))
