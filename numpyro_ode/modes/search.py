"""The damped Newton loop: its line search, its stopping test and the replay of its last steps.

One round evaluates the objective once, at a trial point, and either accepts that point and takes
a new direction from it or shortens the old step. So the objective is compiled once. Independent
groups of unknowns share the rounds, and decide everything else for themselves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes.batching import if_any
from numpyro_ode.modes.quadratic import Context, Direction, Flags, Groups, PerGroup, Quadratic
from numpyro_ode.status import Status

RUNNING = -1
_ARMIJO = 1e-4
_MOST_REJECTIONS = 40
_MOST_FADING = 3


class Leg(NamedTuple):
    """A step from an accepted point: all that a replay needs."""

    x: Vector
    length: PerGroup
    shift: PerGroup
    unit: PerGroup


class Line(NamedTuple):
    """What is known at the accepted point, about the line that leaves it."""

    value: PerGroup
    slope: PerGroup
    bend: PerGroup
    curvature: PerGroup
    decrement: PerGroup
    """sqrt(g^T H^-1 g), the distance to the mode in posterior sds; infinite if H was damped."""
    largest_decrement: PerGroup
    least_decrement: PerGroup
    """The decrement before the current run of stalls."""
    close: Flags
    """Whether the step is so small that the objective's noise may hide its effect."""
    stalls: Int[Array, " groups"]
    """For how many such steps the decrement has not fallen."""
    fading: Int[Array, " groups"]
    """For how many steps the gradient has been negligible while the curvature kept falling."""
    accepted: Int[Array, " groups"]
    """The number of accepted points."""


class Search(NamedTuple):
    """The state of the loop. The next trial point is `leg.x + leg.length * step`."""

    leg: Leg
    step: Vector
    line: Line
    reach: Vector
    """The longest accepted move of each unknown."""
    rejections: Int[Array, " groups"]
    status: Int[Array, " groups"]
    evaluations: Int[Array, " groups"]
    memory: Any
    earlier: Leg
    """The legs before `leg`, oldest first, along a leading axis."""

    @property
    def legs(self) -> Leg:
        return jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]]), self.earlier, self.leg)

    @property
    def final_status(self) -> Int[Array, " groups"]:
        return jnp.where(self.status == RUNNING, Status.NOT_CONVERGED.value, self.status)


def start(x0: Vector, groups: Groups, memory: Any, keep: int = 1) -> Search:
    """The state before the first round. It will remember its last `keep` legs."""
    zero = jnp.zeros(groups.count, x0.dtype)
    count = jnp.zeros(groups.count, jnp.int32)
    leg = Leg(x0, zero, zero, zero + 1)
    far = zero + jnp.inf
    line = Line(far, zero, zero, zero, far, zero, far, count > 0, count, count, count)
    earlier = jax.tree.map(lambda a: jnp.broadcast_to(a, (keep - 1, *a.shape)), leg)
    still = jnp.zeros_like(x0)
    return Search(leg, still, line, still, count, count + RUNNING, count, memory, earlier)


def trial_point(search: Search, groups: Groups) -> Vector:
    """Where to evaluate next. A group that has finished stays at its accepted point."""
    running = groups.spread(search.status == RUNNING)
    return jnp.where(running, end_point(search, groups), search.leg.x)


def end_point(search: Search, groups: Groups) -> Vector:
    """The end of the current leg: after convergence, the mode polished by one more step."""
    return search.leg.x + groups.spread(search.leg.length) * search.step


def advance(search: Search, x: Vector, model: Quadratic, rtol: float, atol: float) -> Search:
    """One round, given the `model` at the trial point `x`."""
    groups, leg, line = model.groups, search.leg, search.line
    running = search.status == RUNNING
    first = line.accepted == 0
    accepted = running & model.finite & (first | _is_acceptable(search, model))
    rejected = running & ~accepted

    decrease = jnp.where(first, 0, line.value - model.value)
    # An objective that passes through zero says nothing of its scale, but a cut step does.
    unit = jnp.maximum(jnp.abs(model.value), jnp.where(leg.length < 1, decrease, 0))
    unit = jnp.where(unit > 0, unit, 1)
    gain = jnp.where(first, 1, -2 * decrease / line.slope)
    target = _target(line, rtol, atol)
    context = Context(accepted, unit, leg.shift, gain, -line.slope, target, search.step)
    direction, memory = model.direction(context, search.memory)

    slope = groups.sum(model.gradient * direction.step)
    decrement = jnp.where(direction.positive, jnp.sqrt(jnp.abs(slope)), jnp.inf)
    new_line = line._replace(
        value=model.value,
        slope=slope,
        bend=direction.bend,
        curvature=jnp.where(direction.positive, -slope, jnp.nan),
        decrement=decrement,
        largest_decrement=jnp.maximum(
            line.largest_decrement, jnp.where(direction.positive, decrement, 0)
        ),
        accepted=line.accepted + 1,
    )
    moved = groups.spread(accepted)
    reach = jnp.where(moved, jnp.maximum(search.reach, jnp.abs(x - leg.x)), search.reach)
    converged, new_line = _judge(search, new_line, x, direction, reach, model, rtol, atol)

    converged &= accepted
    minimum = if_any(
        converged, lambda: model.is_minimum(converged, unit, memory), lambda: converged
    )

    rejections = jnp.where(accepted, 0, search.rejections + rejected)
    status = search.status
    for happened, outcome in [
        (rejected & (rejections >= _MOST_REJECTIONS), Status.NOT_CONVERGED),
        (rejected & first, Status.NOT_FINITE),
        (accepted & ~jnp.isfinite(slope), Status.NOT_CONVERGED),
        (accepted & (direction.flat | (new_line.fading >= _MOST_FADING)), Status.NOT_A_MINIMUM),
        (converged & ~minimum, Status.NOT_A_MINIMUM),
        (converged & minimum, Status.OK),
    ]:
        status = jnp.where(happened, outcome.value, status)

    # Down an exponential, each Newton step is as long as the last. Two at once are then safe.
    onward = -groups.sum(model.gradient * search.step) / direction.behind
    crawling = (leg.length >= 1) & (onward > 0.85) & (onward < 1.05) & (line.decrement > 1)
    crawling &= direction.positive & (decrement > 1) & (status == RUNNING)
    onward_leg = Leg(x, jnp.where(crawling, 2, jnp.ones_like(unit)), direction.shift, unit)
    shortened = leg._replace(length=jnp.where(rejected, _shorter(search, model), leg.length))
    pushed = jax.tree.map(lambda a: a[1:], search.legs)
    return Search(
        leg=_choose(groups, accepted, onward_leg, shortened),
        step=jnp.where(moved, direction.step, search.step),
        line=jax.tree.map(lambda new, old: jnp.where(accepted, new, old), new_line, line),
        reach=reach,
        rejections=rejections,
        status=status,
        evaluations=search.evaluations + running,
        memory=memory,
        earlier=_choose(groups, accepted, pushed, search.earlier),
    )


def _is_acceptable(search: Search, model: Quadratic) -> Flags:
    """Armijo's test, relaxed where the objective's noise can exceed the promised decrease."""
    line, length = search.line, search.leg.length
    rise = model.value - line.value
    promised = length * line.slope + length**2 * line.bend / 2
    # As in Hager and Zhang's approximate Wolfe test, the slopes vouch for a step that the
    # values can't resolve. An adaptive ODE solve makes the values jump by its tolerance.
    slope = model.groups.sum(model.gradient * search.step)
    noise = 1e-5 * jnp.abs(line.value) + 1e-2 * jnp.minimum(1, line.largest_decrement) ** 2
    levelled = (jnp.abs(slope) <= -line.slope / 2) & (rise <= noise)
    rounding = 4 * jnp.finfo(rise.dtype).eps * jnp.abs(line.value)
    lower = rise <= _ARMIJO * promised + jnp.where(slope < 0, rounding, 0)
    # Close to the mode, only a first and plain overshoot is told apart from noise.
    overshot = (slope > -0.9 * line.slope) & (search.rejections == 0)
    return jnp.where(line.close, ~overshot & (rise <= noise), lower | levelled)


def _shorter(search: Search, model: Quadratic) -> PerGroup:
    """The length to try after a rejection."""
    line, length = search.line, search.leg.length
    promised = -length * line.slope
    parabola = promised / (2 * (model.value - line.value + promised))
    secant = line.slope / (line.slope - model.groups.sum(model.gradient * search.step))
    parabola = jnp.where(line.close, secant, parabola)
    share = jnp.where(jnp.isfinite(parabola), jnp.clip(parabola, 0.1, 0.5), 0.1)
    # Where the curvature almost vanishes, the step can be too long by hundreds of digits.
    plausible = 16 * search.leg.unit / jnp.abs(promised)
    return length * jnp.where(plausible < 1e-4, plausible, share)


def _target(line: Line, rtol: float, atol: float) -> PerGroup:
    dtype = line.value.dtype
    tight = jnp.maximum(rtol, 64 * float(jnp.finfo(dtype).eps))
    return jnp.maximum(atol, tight * jnp.minimum(1, line.largest_decrement)).astype(dtype)


def _judge(
    search: Search,
    line: Line,
    x: Vector,
    direction: Direction,
    reach: Vector,
    model: Quadratic,
    rtol: float,
    atol: float,
) -> tuple[Flags, Line]:
    """Whether the newly accepted point is a mode; and `line` with its record of the signs.

    No test changes with the units of any unknown. The objective's units enter only to make the
    test stricter, so that the error is also small in posterior sds.
    """
    groups, before, decrement = model.groups, search.line, line.decrement
    step, eps = direction.step, float(jnp.finfo(x.dtype).eps)
    loose = jnp.sqrt(jnp.maximum(rtol, 64 * eps)).astype(x.dtype)
    scale = jnp.maximum(jnp.abs(x), reach)
    small = decrement <= _target(line, rtol, atol)
    small &= groups.all(jnp.abs(step) <= loose * scale)
    exact = jnp.isfinite(decrement) & groups.all(jnp.abs(step) <= 4 * eps * jnp.abs(x))

    # The gradient also vanishes towards an inflection or an asymptote, but so does the curvature.
    ratio = direction.behind / before.curvature
    fading = ratio < 0.75
    steady = ~fading & ~(ratio > 1.33)

    # At the objective's noise floor, steps are tiny but no longer shrink the decrement.
    weight = jnp.abs(model.gradient)
    rounding = 16 * eps * (jnp.abs(line.value) + groups.sum(weight * jnp.abs(x)))
    close = (decrement <= loose) | (decrement**2 <= rounding)
    close &= groups.sum(weight * jnp.abs(step)) <= loose * groups.sum(weight * scale)
    close |= decrement**2 <= eps**1.5 * jnp.abs(line.value)
    stalled = close & before.close & (decrement >= 0.99 * before.least_decrement)

    # An asymptote must be told before the gradient underflows, since zero looks like a mode.
    underflowing = before.decrement**2 < float(jnp.finfo(x.dtype).tiny) / eps**2
    faded = jnp.where(underflowing, _MOST_FADING, before.fading + 1)
    line = line._replace(
        close=close,
        least_decrement=jnp.where(stalled, before.least_decrement, decrement),
        stalls=jnp.where(stalled, before.stalls + 1, 0),
        fading=jnp.where(fading & (small | exact | close | underflowing), faded, 0),
    )
    return steady & (small | exact | (line.stalls >= 2)), line


def replay(
    legs: Leg, offset: Vector, groups: Groups, evaluate: Callable[[Vector], Quadratic]
) -> Vector:
    """Zero, with the derivative of the point that `legs` lead to; `offset` is that of the first."""
    last = jax.tree.map(lambda a: a[-1], legs)

    def retrace(offset: Vector, leg: Leg) -> tuple[Vector, None]:
        # Legs from before the start have no length, but their steps must still be finite.
        unused = leg.length == 0
        x, _, shift, unit = _choose(groups, unused, last, leg)
        step = groups.spread(leg.length) * evaluate(x + offset).step(shift, unit)
        return offset + (step - lax.stop_gradient(step)), None

    return lax.scan(retrace, offset, legs)[0]


def _choose(groups: Groups, flags: Flags, a: Leg, b: Leg) -> Leg:
    return jax.tree.map(jnp.where, Leg(groups.spread(flags), flags, flags, flags), a, b)
