"""The damped Newton loop as a plain function, for objectives that are sums of independent parts."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from numpyro_ode.linalg import Cholesky, Structure, Symmetric
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes import search as loop
from numpyro_ode.modes.derivatives import frozen, spoil_derivative, with_derivative_of
from numpyro_ode.modes.factorised import Structured
from numpyro_ode.modes.quadratic import Groups, PerGroup
from numpyro_ode.status import Status

type Evaluate = Callable[[Vector], tuple[Float[Array, "*groups"], Vector, Symmetric]]

_CHORD_RATE = 0.2
# From this near, one plain step does; and an adaptive solver's two gradients may differ by as much.
_NEAR = 1e-3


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
    gradient: Callable[[Vector], Vector] | None = None,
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
        gradient: The gradient alone, if that is far cheaper than `evaluate` and a factorisation.
            Each factorisation then serves for several steps. This needs a scalar value, and is
            not for use with `replay`.
    """
    evaluate = eqx.filter_closure_convert(evaluate, x0)
    value, _, hessian = evaluate.out_struct  # type: ignore[attr-defined]
    structure: Structure = hessian.structure
    if value.shape not in [(), (structure.n_groups,)]:
        raise ValueError(
            f"`evaluate` must give one value, or one for each of the {structure.n_groups} groups; "
            f"got shape {value.shape}."
        )
    if gradient is not None and (value.shape or replay):
        raise ValueError("`gradient` needs a scalar value from `evaluate`, and no `replay`.")
    groups = Groups(structure if value.shape else None)
    fixed = frozen(evaluate)

    def unfinished(search: loop.Search) -> Array:
        return jnp.any((search.status == loop.RUNNING) & (search.evaluations < max_steps))

    def go_round(search: loop.Search) -> loop.Search:
        x = loop.trial_point(search, groups)
        search = loop.advance(search, x, _model(fixed, groups, x), rtol, atol)
        return search if gradient is None else _refined(search, gradient, atol / 100)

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


def _refined(search: loop.Search, gradient: Callable[[Vector], Vector], goal: float) -> loop.Search:
    """Add chord steps, which reuse the factorisation, to a new step while they shrink fast."""
    leg, decrement = search.leg, search.line.decrement[0]
    is_new = (search.status == loop.RUNNING) & (search.rejections == 0) & (leg.length == 1)

    def correct(carry: tuple) -> tuple:
        _, step, last = carry
        slope = gradient(leg.x + step)
        correction = search.memory.solve(slope)
        length = jnp.sqrt(jnp.abs(jnp.sum(slope * correction)))
        shrinks = length < _CHORD_RATE * last
        return shrinks & (length > goal), jnp.where(shrinks, step - correction, step), length

    wanted = is_new[0] & jnp.isfinite(decrement) & (decrement > _NEAR)
    _, step, _ = lax.while_loop(lambda carry: carry[0], correct, (wanted, search.step, decrement))
    return search._replace(step=step)


def _replay(inputs: tuple) -> Vector:
    evaluate, groups, legs, offset = inputs
    return loop.replay(legs, offset, groups, lambda x: _model(evaluate, groups, x))
