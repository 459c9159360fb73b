"""The damped Newton loop as a plain function, for objectives that are sums of independent parts."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from numpyro_ode.linalg import Cholesky, Structure, Symmetric
from numpyro_ode.modes import search as loop
from numpyro_ode.modes.derivatives import frozen, spoil_derivative, with_derivative_of
from numpyro_ode.modes.quadratic import Groups, PerGroup, Structured, Vector
from numpyro_ode.status import Status

type Evaluate = Callable[[Vector], tuple[Float[Array, "*groups"], Vector, Symmetric]]


class GroupedMode(NamedTuple):
    """A failed group holds its last accepted point, so read `status`."""

    x: Vector
    value: PerGroup
    cholesky: Cholesky
    """Of the undamped curvature at `x`."""
    step: Vector
    """The Newton step from `x`. Adding it polishes the mode, at no further evaluation."""
    status: Int[Array, " groups"]
    evaluations: Int[Array, " groups"]


def newton(
    evaluate: Evaluate,
    x0: Vector,
    *,
    rtol: float = 1e-8,
    atol: float = 0.0,
    max_steps: int = 256,
    replay: int = 0,
) -> GroupedMode:
    """Minimise from `x0`, tracing `evaluate` once.

    Args:
        evaluate: Gives the value, gradient and curvature at a point, and may close over traced
            values. With one value for each group of the curvature's structure, the groups search,
            converge and fail independently. With a scalar they search as one.
        rtol, atol: As for `Newton`.
        max_steps: The most evaluations.
        replay: If positive, `x` is differentiable through that many last steps, as with `KStep`.
            Nothing else that is returned has a derivative.
    """
    evaluate = eqx.filter_closure_convert(evaluate, x0)
    value, _, hessian = evaluate.out_struct  # type: ignore[attr-defined]
    structure: Structure = hessian.structure
    if value.shape not in [(), (structure.n_groups,)]:
        raise ValueError(
            f"`evaluate` must give one value, or one for each of the {structure.n_groups} groups; "
            f"got shape {value.shape}."
        )
    groups = Groups(structure if value.shape else None)
    fixed = frozen(evaluate)

    def unfinished(search: loop.Search) -> Array:
        return jnp.any((search.status == loop.RUNNING) & (search.evaluations < max_steps))

    def go_round(search: loop.Search) -> loop.Search:
        x = loop.trial_point(search, groups)
        return loop.advance(search, x, _model(fixed, groups, x), rtol, atol)

    memory = Structured.blank_memory(structure, x0.dtype)
    search = loop.start(frozen(x0), groups, memory, max(replay, 1))
    search = lax.while_loop(unfinished, go_round, search)
    x, status = search.leg.x, search.final_status
    if replay:
        offset = jnp.where(groups.spread(search.line.accepted <= replay), x0 - frozen(x0), 0)
        x = with_derivative_of(x, (evaluate, groups, search.legs, offset), function=_replay)
        x = spoil_derivative(x, groups.spread(status != Status.OK))
    return GroupedMode(x, search.line.value, search.memory, search.step, status, search.evaluations)


def _model(evaluate: Evaluate, groups: Groups, x: Vector) -> Structured:
    value, gradient, hessian = evaluate(x)
    return Structured(jnp.atleast_1d(value).astype(x.dtype), gradient, groups, hessian)


def _replay(inputs: tuple) -> Vector:
    evaluate, groups, legs, offset = inputs
    return loop.replay(legs, offset, groups, lambda x: _model(evaluate, groups, x))
