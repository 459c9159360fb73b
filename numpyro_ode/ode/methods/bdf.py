"""Backward differentiation formulas, solved by Newton's method on a matrix that is kept."""

from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.polynomial import polynomial

from numpyro_ode.ode.arrays import only_if
from numpyro_ode.ode.methods.inverse import multiply, shifted_inverse
from numpyro_ode.ode.methods.multistep import Formulas, Multistep, State
from numpyro_ode.ode.methods.term import Equations, LinearMap

# The inverse is renewed when the shift has moved by this fraction.
_DRIFT = 0.25


class _Kept(NamedTuple):
    jacobian: Float[Array, "n n"]
    age: Int[Array, ""]  # Of the Jacobian, in steps.
    inverse: Float[Array, "n n"]
    shift: Float[Array, ""]  # That of the inverse.


class BDF(Multistep):
    """Orders 1 to 5. The method for large stiff systems."""

    formulas: ClassVar = Formulas.build(
        5, lambda q: polynomial.polyfromroots(-np.arange(1, q + 1)), lambda q: 1 / (q + 1)
    )
    memory_rows: ClassVar = len(formulas.error)

    def start_linear(self, terms: Equations, t: Array, y: Array) -> _Kept:
        matrix = jnp.zeros_like(jax.eval_shape(terms.jacobian, t, y))
        return _Kept(matrix, jnp.int32(0), matrix, jnp.ones((), y.dtype))

    def prepare(
        self, terms: Equations, t: Array, y: Array, shift: Array, state: State
    ) -> tuple[_Kept, LinearMap]:
        kept, renew = state.linear, ~state.settled
        jacobian = only_if(renew, lambda _: terms.jacobian(t, y), kept.jacobian)
        refactor = renew | (abs(shift / kept.shift - 1) > _DRIFT)
        inverse = only_if(refactor, lambda _: shifted_inverse(jacobian, shift), kept.inverse)
        used = jnp.where(refactor, shift, kept.shift)
        # Halfway between the exact factors for the stiffest and for the slowest components.
        damping = 2 * used / (used + shift)
        solve = terms.decouple(partial(multiply, inverse), used)
        kept = _Kept(jacobian, jnp.where(renew, 0, kept.age + 1), inverse, used)
        return kept, lambda residual: damping * solve(residual)

    def is_current(self, linear: _Kept) -> Array:
        return linear.age == 0
