"""The local model of an objective, and the descent direction that it gives."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from numpyro_ode.linalg import Cholesky, Structure, Symmetric
from numpyro_ode.linalg.operator import Vector

type PerGroup = Float[Array, " groups"]
type Flags = Bool[Array, " groups"]

RESTING = 1e-6
"""A step that promises less than this share of the objective counts as stationary."""

# Shifts are odd powers of two, so that none cancels a negative diagonal entry exactly.
_FIRST_SHIFT = 2.0**-3
_LEAST_SHIFT = 2.0**-15
_GREATEST_SHIFT = 2.0**61
_INVERSE_ITERATIONS = 32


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


class Factorised(Quadratic):
    """A model that factorises H + shift D, with the least shift that is positive definite.

    The metric D has the units of H, so that the shift has none. The memory is the last
    factorisation, which is undamped in every group that has converged.
    """

    @abc.abstractmethod
    def factor(self, shift: PerGroup, unit: PerGroup) -> Any:
        """Factorise H + shift D."""

    @abc.abstractmethod
    def is_positive(self, factor: Any) -> Flags:
        """Whether `factor` is of a matrix that is positive definite."""

    @abc.abstractmethod
    def descend(self, factor: Any) -> Vector:
        """-(H + shift D)^-1 gradient."""

    @abc.abstractmethod
    def amplify(self, factor: Any, unit: PerGroup, v: Vector) -> Vector:
        """(H + shift D)^-1 D v."""

    @abc.abstractmethod
    def square_norm(self, unit: PerGroup, v: Vector) -> PerGroup:
        """v^T D v."""

    @abc.abstractmethod
    def probe(self, unit: PerGroup) -> Vector:
        """A vector with a share in every direction."""

    def step(self, shift: PerGroup, unit: PerGroup) -> Vector:
        return self.descend(self.factor(shift, unit))

    def direction(self, context: Context, memory: Any) -> tuple[Direction, Any]:
        accepted, unit, last_shift, *_ = context
        groups = self.groups
        first = jnp.where(last_shift > 0, jnp.maximum(last_shift / 4, _LEAST_SHIFT), _FIRST_SHIFT)
        first = jnp.minimum(first, 2)

        def attempt(carry: tuple) -> tuple:
            failed, shift, _ = carry
            larger = jnp.where(shift > 0, 4 * shift, first)
            shift = jnp.where(shift < 0, 0, jnp.where(failed, larger, shift))
            factor = self.factor(shift, unit)
            return accepted & ~self.is_positive(factor) & (shift < _GREATEST_SHIFT), shift, factor

        # A negative shift marks the first attempt. The loop is the only copy of the factorisation.
        start = (accepted, jnp.full_like(unit, -1), memory)
        _, shift, factor = lax.while_loop(lambda carry: jnp.any(carry[0]), attempt, start)
        step = self.descend(factor)
        slope = groups.sum(self.gradient * step)
        resting = accepted & (shift > 0) & (-slope <= RESTING * unit)
        escape, bend = self._way_down(factor, unit, resting)
        step = step + jnp.where(groups.spread(bend < 0), escape, 0)
        flat = resting & (bend == 0) & (shift <= _LEAST_SHIFT)
        flat &= -slope <= jnp.finfo(unit.dtype).eps * unit
        return Direction(step, shift, shift == 0, bend, flat, self.curvature(context.step)), factor

    def is_minimum(self, wanted: Flags, unit: PerGroup, memory: Any) -> Flags:
        # A singular matrix often factorises, with a pivot that is only rounding error. One round
        # of inverse iteration bounds its least eigenvalue, relative to the metric, from above.
        v = self.amplify(memory, unit, self.probe(unit))
        return self.curvature(v) > 16 * jnp.finfo(v.dtype).eps * self.square_norm(unit, v)

    def _way_down(self, factor: Any, unit: PerGroup, wanted: Flags) -> tuple[Vector, PerGroup]:
        """A downhill step of negative curvature by inverse iteration, and that curvature or 0."""
        groups = self.groups

        def unfinished(carry: tuple) -> Array:
            count, _, curvature = carry
            # The first rounds sharpen the direction, even if its curvature is already negative.
            searching = wanted & ((curvature == 0) | (count < 4))
            return jnp.any(searching) & (count < _INVERSE_ITERATIONS)

        def iterate(carry: tuple) -> tuple:
            count, v, _ = carry
            v = self.amplify(factor, unit, v)
            v = v * groups.spread(lax.rsqrt(self.square_norm(unit, v)))
            curvature = self.curvature(v)
            # Rounding can make a singular matrix look slightly indefinite.
            return count + 1, v, jnp.where(curvature < -64 * jnp.finfo(v.dtype).eps, curvature, 0)

        probe = self.probe(unit)
        _, v, curvature = lax.while_loop(unfinished, iterate, (0, probe, jnp.zeros_like(unit)))
        found = wanted & (curvature < 0)
        downhill = jnp.where(groups.sum(self.gradient * v) > 0, -1, 1)
        length = downhill * jnp.sqrt(unit / -curvature)
        return groups.spread(length) * v, jnp.where(found, -unit, 0)


def generic_vector(size: int, dtype: DTypeLike, seed: ArrayLike = 0) -> Vector:
    """A fixed vector with entries of order one and no symmetry, far cheaper than a random one."""
    bits = jnp.arange(1, size + 1, dtype=jnp.uint32) + jnp.uint32(seed) * np.uint32(0x9E3779B9)
    # The finaliser of Appleby's MurmurHash3.
    for multiplier, places in [(0x85EBCA6B, 16), (0xC2B2AE35, 13), (1, 16)]:
        bits = (bits ^ (bits >> places)) * np.uint32(multiplier)
    magnitude = 0.5 + (bits >> 8).astype(dtype) / 2**24
    return jnp.where(bits & 1, magnitude, -magnitude)


class Structured(Factorised):
    """A model whose curvature is a `linalg` operator, damped along its diagonal."""

    value: PerGroup
    gradient: Vector
    groups: Groups
    hessian: Symmetric

    @staticmethod
    def blank_memory(structure: Structure, dtype: DTypeLike) -> Cholesky:
        shapes = jax.eval_shape(lambda: structure.assemble(lambda v: v, dtype).factor())
        return jax.tree.map(jnp.zeros_like, shapes)

    @property
    def finite(self) -> Flags:
        rows = jnp.isfinite(self.gradient) & jnp.isfinite(self.hessian.diagonal())
        return jnp.isfinite(self.value) & self.groups.all(rows)

    def curvature(self, v: Vector) -> PerGroup:
        return self.groups.sum(v * self.hessian.mv(v))

    def _metric(self, unit: PerGroup) -> Vector:
        diagonal = jnp.abs(self.hessian.diagonal())
        metric = jnp.maximum(diagonal, self.gradient * (self.gradient / self.groups.spread(unit)))
        return lax.stop_gradient(jnp.where(metric > 0, metric, 1))

    def factor(self, shift: PerGroup, unit: PerGroup) -> Cholesky:
        shift = self.groups.spread(shift)
        return self.hessian.shift(jnp.where(shift > 0, shift * self._metric(unit), 0)).factor()

    def is_positive(self, factor: Cholesky) -> Flags:
        positive = factor.positive
        return positive if self.groups.structure is not None else jnp.all(positive, keepdims=True)

    def descend(self, factor: Cholesky) -> Vector:
        return -factor.solve(self.gradient)

    def amplify(self, factor: Cholesky, unit: PerGroup, v: Vector) -> Vector:
        return factor.solve(self._metric(unit) * v)

    def square_norm(self, unit: PerGroup, v: Vector) -> PerGroup:
        return self.groups.sum(v * self._metric(unit) * v)

    def probe(self, unit: PerGroup) -> Vector:
        return generic_vector(self.gradient.size, unit.dtype) * lax.rsqrt(self._metric(unit))


def is_definite(cholesky: Cholesky) -> Bool[Array, ""]:
    """Whether a factorised matrix is positive definite by more than rounding error."""
    matrix = cholesky.matrix
    groups = Groups(matrix.structure)
    one = jnp.ones(groups.count, matrix.dtype)
    model = Structured(one, jnp.zeros(matrix.structure.size, matrix.dtype), groups, matrix)
    return jnp.all(model.is_minimum(one > 0, one, cholesky))
