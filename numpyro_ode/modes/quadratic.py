"""The local model of an objective, and the descent direction that it gives."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from numpyro_ode.linalg import Structure
from numpyro_ode.linalg.operator import Vector

type PerGroup = Float[Array, " groups"]
type Flags = Bool[Array, " groups"]

RESTING = 1e-6
"""A step that promises less than this share of the objective counts as stationary."""


class Groups(eqx.Module):
    """The rows that search together: each independent group of `structure`, or else all."""

    structure: Structure | None = eqx.field(static=True, default=None)

    @property
    def count(self) -> int:
        return 1 if self.structure is None else self.structure.n_groups

    def sum(self, x: Vector) -> PerGroup:
        return jnp.sum(x, keepdims=True) if self.structure is None else self.structure.sum_groups(x)

    def all(self, flags: Bool[Array, " size"]) -> Flags:
        return self.sum(jnp.where(flags, np.float32(0), np.float32(1))) == 0

    def spread(self, per_group: Array) -> Array:
        """Something that broadcasts against a vector, giving each row its group's value."""
        return per_group if self.structure is None else self.structure.spread(per_group)


class Direction(NamedTuple):
    """Where to go from an accepted point."""

    step: Vector
    shift: PerGroup
    """The damping behind `step`, which `Quadratic.step` takes to repeat it."""
    positive: Flags
    """Whether `step` is the undamped step of a positive definite model, fit to judge a mode."""
    bend: PerGroup
    """The curvature along `step` if it leaves a saddle, which is negative; otherwise zero."""
    flat: Flags
    """Whether this is a stationary point with singular curvature, and no way down."""
    behind: PerGroup
    """The curvature here along the last step."""

    @classmethod
    def undamped(cls, step: Vector, behind: PerGroup) -> "Direction":
        zero = jnp.zeros_like(behind)
        return cls(step, zero, zero == 0, zero, zero > 0, behind)


class Context(NamedTuple):
    """What the search knows that may help to choose a direction."""

    accepted: Flags
    """Groups that need a direction. The others' is ignored."""
    unit: PerGroup
    """A sizeable change in the objective, which stands in where the curvature gives no scale."""
    shift: PerGroup
    """The damping of the last step; zero if it had none."""
    gain: PerGroup
    """The last step's decrease as a share of what the whole step promised."""
    promise: PerGroup
    """Minus the slope along the last step; zero if there was none."""
    target: PerGroup
    """The Newton decrement at which the search will stop."""
    step: Vector
    """The last step, before any shortening."""


class Quadratic(eqx.Module):
    """The value, gradient and curvature H of an objective at one point."""

    value: eqx.AbstractVar[PerGroup]
    gradient: eqx.AbstractVar[Vector]
    groups: eqx.AbstractVar[Groups]

    @property
    @abc.abstractmethod
    def finite(self) -> Flags:
        """Whether the model can be used."""

    @abc.abstractmethod
    def curvature(self, v: Vector) -> PerGroup:
        """v^T H v."""

    @abc.abstractmethod
    def direction(self, context: Context, memory: Any) -> tuple[Direction, Any]:
        """The next direction, and the `memory` to hand to the next model."""

    @abc.abstractmethod
    def step(self, shift: PerGroup, unit: PerGroup) -> Vector:
        """The step with the given damping, differentiably."""

    @abc.abstractmethod
    def is_minimum(self, wanted: Flags, unit: PerGroup, memory: Any) -> Flags:
        """A last check of a point that has passed the stopping test."""
