"""Backward differentiation formulas, solved by Newton's method on a matrix that is kept."""

import math
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.polynomial import polynomial

from numpyro_ode.ode.arrays import only_if
from numpyro_ode.ode.methods.inverse import multiply, shifted_inverse
from numpyro_ode.ode.methods.multistep import Formulas, Multistep, State
from numpyro_ode.ode.methods.term import Equations, LinearMap

# An inverse serves for shifts within this factor of its own. As steps mostly grow, it is made for
# a step that is longer than the present one by the second factor.
_REACH, _AHEAD = 1.5, 1.35


class _Kept(NamedTuple):
    inverse: Float[Array, " n*n"]  # Flat, or XLA would change its layout twice in every step.
    shift: Float[Array, ""]  # That of the inverse.
    is_new: Bool[Array, ""]


class BDF(Multistep):
    """Orders 1 to 5. The method for large stiff systems: one Jacobian serves about ten steps."""

    formulas: ClassVar = Formulas.build(
        5, lambda q: polynomial.polyfromroots(-np.arange(1, q + 1)), lambda q: 1 / (q + 1)
    )
    memory_rows: ClassVar = len(formulas.error)

    def start_linear(self, terms: Equations, t: Array, y: Array) -> _Kept:
        matrix = jnp.zeros_like(jax.eval_shape(terms.jacobian, t, y))
        return _Kept(matrix.ravel(), jnp.ones((), y.dtype), jnp.array(False))

    def prepare(
        self, terms: Equations, t: Array, y: Array, shift: Array, state: State
    ) -> tuple[_Kept, LinearMap]:
        kept = state.linear
        renew = ~state.settled | (shift > _REACH * kept.shift) | (_REACH * shift < kept.shift)
        used = jnp.where(renew, shift / _AHEAD, kept.shift)
        inverse = only_if(
            renew, lambda _: shifted_inverse(terms.jacobian(t, y), used).ravel(), kept.inverse
        )
        # Halfway between the exact factors for the stiffest and for the slowest components.
        damping = 2 * used / (used + shift)
        solve = terms.decouple(
            partial(multiply, inverse.reshape(math.isqrt(len(inverse)), -1)), used
        )
        return _Kept(inverse, used, renew), lambda residual: damping * solve(residual)

    def is_current(self, linear: _Kept) -> Array:
        return linear.is_new
