"""The latents' posterior at one value of the hyperparameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from numpyro_ode.infer.density import Density, Point
from numpyro_ode.infer.inla.held_out import HeldOut, hold_out
from numpyro_ode.linalg import Cholesky, Structure, Symmetric
from numpyro_ode.linalg.operator import Entries, Factors, Vector
from numpyro_ode.sites.marginalize import Conditional
from numpyro_ode.sites.marginalize.survey import trace_alone
from numpyro_ode.sites.marginalize.terms import choosing


class Node(NamedTuple):
    """The Gaussian at the latents' mode. Their mean is `mode + shift`."""

    position: Any
    mode: Any
    shift: Any
    variances: Any
    entries: Entries
    factors: Factors

    @classmethod
    def shapes(cls, density: Density, structure: Structure) -> "Node":
        def blank(position: Array, x: Vector) -> Node:
            cholesky = structure.assemble(lambda v: v, x.dtype).factor()
            return cls(position, x, x, x, cholesky.matrix.entries, cholesky.factors)

        return jax.eval_shape(blank, density.position, density.floats[-1])

    def cholesky(self, structure: Structure) -> Cholesky:
        return Cholesky(Symmetric(structure, self.entries), self.factors)


type Expand = Callable[[Point, bool], tuple[Node, dict[str, HeldOut]]]


def at(density: Density, position: Array, floats: list) -> tuple[Conditional, Callable]:
    """The latents' conditional, and a function from the latents to the original model's trace.

    If only the conditional's functions are used, its search is dropped from the program.
    """
    score = density.score(position, floats)
    conditional = score.conditional
    assert conditional is not None
    kept = {name: score.values[name] for name in density.layout.shapes}

    def trace(x: Vector) -> dict:
        return trace_alone(density.original(floats), choosing(conditional.layout, x, kept))

    return conditional, trace


def expander(density: Density) -> Expand:
    """A compiled function from a point to its node and, if asked, its held-out predictions."""

    def expand(position: Array, mode: Vector, holds_out: Array, floats: list) -> tuple:
        conditional, trace = at(density, position, floats)
        hessian, pull = jax.vjp(conditional.hessian, mode)
        cholesky = hessian.factor()
        inverse = cholesky.selected_inverse()
        # To first order the mean is the mode less H^-1 grad(log det H) / 2.
        inner = hessian.structure.inner
        (slope,) = pull(jax.grad(lambda h: jnp.sum(inner(inverse.entries, h.entries)))(hessian))
        shift = -cholesky.solve(slope) / 2
        node = Node(position, mode, shift, inverse.diagonal(), hessian.entries, cholesky.factors)
        predict = jax.jit(lambda: hold_out(trace, mode, shift, inverse), inline=True)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(predict))
        return node, jax.lax.cond(holds_out, predict, lambda: blank)

    def trace() -> jax.stages.Traced:
        return jax.jit(expand).trace(density.position, density.floats[-1], np.True_, density.floats)

    run = density.program("node", trace)
    return lambda point, holds_out: run(point.position, point.inner, np.bool_(holds_out))
