"""Local models whose curvature is factorised, with the least damping that allows it."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from numpyro_ode.linalg import Cholesky, Structure, Symmetric
from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes.generic import generic_vector
from numpyro_ode.modes.quadratic import (
    RESTING,
    Context,
    Direction,
    Flags,
    Groups,
    PerGroup,
    Quadratic,
)

# Shifts are odd powers of two, so that none cancels a negative diagonal entry exactly.
_FIRST_SHIFT = 2.0**-3
_LEAST_SHIFT = 2.0**-15
_GREATEST_SHIFT = 2.0**61
_INVERSE_ITERATIONS = 32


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
