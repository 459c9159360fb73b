"""From standard normal noise to the latents, with their mean and their skewness corrected.

Let the log density have the Hessian -H and the third derivatives T at its mode, and let v be
Gaussian with the precision H. To first order in T, this has the density's first three cumulants:

    mode + v + H^-1 T[v, v] / 6 + 2 shift / 3

It keeps linear constraints, and skews sums of latents as rightly as the latents themselves. The
derivatives are differences of gradients at the draw's own hyperparameters. So they also correct
the mode and the covariance for the distance to the node that lends its factorisation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from numpyro_ode.infer.density import Density
from numpyro_ode.infer.inla.nodes import Node, at
from numpyro_ode.infer.rows import fill_rows, first_rows
from numpyro_ode.linalg import Structure
from numpyro_ode.linalg.operator import Vector

# The step of the differences, in standard deviations.
_STEP = 0.1
# Corrections past these sizes leave errors of over 0.1 sd in the mode, or 2% in an sd.
_FARTHEST_MODE, _TYPICAL_MISMATCH, _WORST_MISMATCH = 0.5, 0.25, 0.7


class Moved(NamedTuple):
    latents: Any
    gaussian: Any
    """v."""
    is_near: Any
    """Whether the node was near enough to serve."""
    log_weight: Any
    """Of each independent group, to first order. It is not finite where there is no density."""


class Transport:
    def __init__(self, density: Density, structure: Structure) -> None:
        self._density, self._structure = density, structure
        self.capacity = capacity = int(np.clip(2**16 // structure.size, 1, 32))

        def trace() -> jax.stages.Traced:
            positions, noise = (
                jax.ShapeDtypeStruct((capacity, size), np.float64)
                for size in (density.layout.size, structure.size)
            )
            node = Node.shapes(density, structure)
            return jax.jit(self._rows).trace(node, positions, noise, 0, np.True_, density.floats)

        self._run = density.program("transport", trace)

    def __call__(
        self, node: Node, positions: np.ndarray, noise: np.ndarray, *, as_forces: bool = False
    ) -> Moved:
        """Move at most `capacity` rows. With `as_forces`, v is H^-1 times each row."""
        padded = np.resize(np.arange(len(noise)), self.capacity)
        moved = self._run(node, positions[padded], noise[padded], len(noise), np.bool_(as_forces))
        return first_rows(moved, len(noise))

    def _rows(
        self,
        node: Node,
        positions: Array,
        noise: Array,
        count: Array,
        as_forces: Array,
        floats: list,
    ) -> Moved:
        def move(_: None, row: Array) -> tuple[None, Moved]:
            return None, self._move(node, positions[row], noise[row], as_forces, floats)

        return fill_rows(move, None, count, self.capacity)[1]

    def _move(
        self, node: Node, position: Array, noise: Vector, as_forces: Array, floats: list
    ) -> Moved:
        structure, (conditional, _) = self._structure, at(self._density, position, floats)
        precision = node.cholesky(structure).matrix
        forward = jax.jit(lambda b: structure.forward(node.factors, b))
        backward = jax.jit(lambda b: structure.backward(node.factors, b))

        @jax.jit
        def slope(x: Vector) -> tuple[Vector, Array]:
            return jax.grad(
                lambda x: ((logs := conditional.log_joints(x)).sum(), logs), has_aux=True
            )(x)

        v = backward(jax.lax.cond(as_forces, forward, lambda z: z, noise))
        centre = node.mode + backward(forward(slope(node.mode)[0]))
        (behind, level, ahead), logs = jax.lax.map(
            lambda step: slope(centre + step * v), np.array([-_STEP, 0, _STEP])
        )
        pull = precision.mv(v)
        mismatch = (ahead - behind) / (2 * _STEP) + pull
        bend = (ahead + behind - 2 * level) / _STEP**2
        newton, mismatch, bend = jax.lax.map(forward, jnp.stack([level, mismatch, bend]))
        x = centre + v + backward(newton + mismatch / 2 + bend / 6) + 2 * node.shift / 3

        is_near = (
            (jnp.sum(newton**2) < _FARTHEST_MODE**2)
            & (jnp.sum(mismatch**2) < _TYPICAL_MISMATCH**2 * (v @ pull))
            & (jnp.max(jnp.abs(mismatch)) < _WORST_MISMATCH)
        )
        # The noise's energy, and the map's log Jacobian.
        volume = pull * (v / 2 + 2 * node.shift / 3)
        volume = structure.sum_groups(volume) if logs.shape[1] > 1 else volume.sum()
        return Moved(x, v, is_near, conditional.log_joints(x) - logs[1] + volume)
