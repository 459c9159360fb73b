"""Steady states: the fixed points of one cycle of dosing, differentiated implicitly."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from numpyro_ode.ode.control import Tolerance
from numpyro_ode.ode.problem import Problem
from numpyro_ode.ode.system import EDGES, EVENTS, T0, Params, substitute
from numpyro_ode.ode.timeline import solve_at
from numpyro_ode.status import Status

_MOST_ITERATIONS = 40

type Levels = Float[Array, "cycles n"]


def steady_levels(
    problem: Problem, params: Params, tolerance: Tolerance
) -> tuple[Float[Array, "subjects steady n"], Int[Array, " subjects"]]:
    """The state just before each steady-state record, and each subject's status."""
    system = problem.system.base
    assert system.dosing is not None
    dosing, shape = system.dosing, params[system.dosing.place("levels")].shape

    # Each such record becomes a subject of its own, which is dosed for one interval.
    def by_cycle(leaf: Array, own: bool) -> Array:
        return jnp.repeat(leaf, shape[1], axis=0) if own else leaf

    params = tuple(map(by_cycle, params, problem.per_subject))
    subjects = jnp.arange(shape[0] * shape[1], dtype=jnp.int32)

    def describe(subject: Array) -> tuple:
        own = problem.select(params, subject)
        number = own[dosing.place("steady")][subject % shape[1]]
        record = dosing.record(jnp.maximum(number, 0), own)
        return number, record.time, record.interval, system.initial(own)[: shape[2]]

    numbers, times, intervals, guess = jax.vmap(describe)(subjects)
    repeats = np.tile(-np.arange(dosing.earlier + 1, dtype=np.int32), (len(subjects), 1))
    nothing = jnp.zeros((len(subjects), 0), jnp.int32)
    changed = {
        T0: times - intervals,
        EDGES: nothing,
        EVENTS: nothing,
        dosing.place("steady"): numbers[:, None],
        dosing.place("resets"): nothing,
        dosing.place("pulse_record"): jnp.broadcast_to(numbers[:, None], repeats.shape),
        dosing.place("pulse_repeat"): jnp.asarray(repeats),
    }
    own = tuple(flag or i in changed for i, flag in enumerate(problem.per_subject))
    cyclic = replace(
        problem, system=replace(system, dosing=replace(dosing, cycle=True)), per_subject=own
    )
    inputs = substitute(params, list(changed), list(changed.values()))

    def cycle(inputs: Params, times: Array, skipped: Array, levels: Levels) -> tuple[Levels, Array]:
        moved = substitute(inputs, [dosing.place("levels")], [levels[:, None]])
        faults = jnp.where(skipped, Status.NO_STEADY_STATE, Status.OK)
        outcome = solve_at(cyclic, moved, times, subjects, tolerance, faults).outcome
        return outcome.ys[:, : shape[2]], outcome.status

    unused = numbers < 0
    fixed, guess = lax.stop_gradient(((inputs, times), guess))
    found, status = _search(partial(cycle, *fixed), guess, unused, tolerance.rtol)
    failed = status != Status.OK
    levels = lax.custom_root(
        lambda x: jnp.where(failed[:, None], 1, cycle(inputs, times, failed, x)[0]) - x,
        jnp.where(failed[:, None], 1, found),
        lambda _, x: x,
        lambda linear, b: _solve(_blocks(linear, b), b),
    )
    status = jnp.where(unused, Status.OK, status).reshape(shape[:2])
    return levels.reshape(shape), jnp.max(status, axis=1)


def _search(
    cycle: Callable, guess: Levels, unused: Bool[Array, " cycles"], rtol: Array
) -> tuple[Levels, Int[Array, " cycles"]]:
    """Newton's method for cycle(x) = x. Each cycle stops by itself."""
    identity = jnp.eye(guess.shape[1], dtype=guess.dtype)

    def iterate(carry: tuple) -> tuple:
        count, x, done, status = carry
        after, linear, solved = jax.linearize(partial(cycle, done), x, has_aux=True)
        jacobian = _blocks(linear, x)
        proposal = x + _solve(identity - jacobian, after - x)
        scale = abs(proposal) + 1e-6 * jnp.max(abs(proposal), axis=1, keepdims=True)
        close = jnp.all(abs(proposal - x) <= 30 * rtol * scale, axis=1)
        # A fixed point that repels is not where a run of doses leads.
        remote = lax.fori_loop(0, 40, lambda _, power: power @ power, jacobian)
        attracts = jnp.all(abs(remote) < 1e-3, axis=(1, 2))
        # Where Newton would overshoot zero, one more dose is the safer step.
        proposal = jnp.where(proposal * after < 0, after, proposal)
        broken = (solved != Status.OK) | ~jnp.all(jnp.isfinite(proposal), axis=1)
        verdict = jnp.where(close & attracts, Status.OK, Status.NO_STEADY_STATE)
        verdict = jnp.where((solved != Status.OK) & (count == 0), solved, verdict)
        verdict = jnp.where(broken & (verdict == Status.OK), Status.NO_STEADY_STATE, verdict)
        x, status = jnp.where(done[:, None], x, proposal), jnp.where(done, status, verdict)
        return count + 1, x, done | close | broken, status.astype(jnp.int32)

    status = jnp.full(len(guess), Status.NO_STEADY_STATE, jnp.int32)
    _, x, _, status = lax.while_loop(
        lambda carry: (carry[0] < _MOST_ITERATIONS) & ~jnp.all(carry[2]),
        iterate,
        (0, guess, unused, status),
    )
    return x, status


def _blocks(linear: Callable[[Levels], Levels], like: Levels) -> Float[Array, "cycles n n"]:
    """The matrices of a map that acts on each cycle by itself."""
    basis = np.eye(like.shape[1], dtype=like.dtype)
    return jax.vmap(lambda unit: linear(jnp.broadcast_to(unit, like.shape)), out_axes=2)(basis)


def _solve(matrices: Array, vectors: Levels) -> Levels:
    return jnp.linalg.solve(matrices, vectors[..., None])[..., 0]
