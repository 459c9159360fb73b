"""The diffrax term that tells implicit methods the structure of their linear systems."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array

type LinearMap = Callable[[Array], Array]


class Equations(diffrax.ODETerm):
    """An ODE whose Jacobian is block triangular, with one small block to factorise.

    `jacobian(t, y)` is that block. Given `inverse`, which applies (shift - jacobian)^-1,
    `resolve(t, y, inverse, shift)` applies the same for the whole system, and
    `decouple(inverse, shift)` for its diagonal blocks alone. `allowed(y0, y1)` is the error
    allowed in each entry of a step from `y0` to `y1`.
    """

    jacobian: Callable[[Array, Array], Array]
    resolve: Callable[[Array, Array, LinearMap, Array], LinearMap]
    decouple: Callable[[LinearMap, Array], LinearMap]
    allowed: Callable[[Array, Array], Array]
    is_read: Array | bool = True  # Whether anything reads the solution inside the step.

    def rate(self, t: Array, y: Array) -> Array:
        return self.vector_field(t, y, None)


def as_equations(
    terms: diffrax.AbstractTerm, args: Any, rtol: float = 0.0, atol: float = 0.0
) -> Equations:
    """`terms` itself, or a dense view of the term that `diffrax.diffeqsolve` has for a vector."""
    if isinstance(terms, Equations):
        return terms

    def field(t: Any, y: Array, _: Any = None) -> Array:
        # In reversed time, diffrax puts the sign in the control.
        return terms.vf_prod(t, y, args, terms.contr(jnp.zeros_like(t), jnp.ones_like(t)))

    return Equations(
        field,
        jacobian=jax.jacfwd(field, argnums=1),
        resolve=lambda t, y, inverse, shift: inverse,
        decouple=lambda inverse, shift: inverse,
        allowed=lambda y0, y1: atol + rtol * jnp.maximum(abs(y0), abs(y1)),
    )
