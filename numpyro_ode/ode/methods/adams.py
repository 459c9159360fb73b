"""Adams-Moulton formulas, solved by fixed-point iteration."""

import math
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.polynomial import polynomial

from numpyro_ode.ode.methods.multistep import Formulas, Multistep, State
from numpyro_ode.ode.methods.term import Equations, LinearMap


def _integral(roots: np.ndarray) -> np.ndarray:
    """Of the monic polynomial with these roots, from -1."""
    return polynomial.polyint(polynomial.polyfromroots(roots), lbnd=-1)


class Adams(Multistep):
    """Orders 1 to 8. For smooth, non-stiff systems whose `rhs` is costly: it needs no Jacobian."""

    formulas: ClassVar = Formulas.build(
        8,
        lambda q: _integral(-np.arange(1, q)),
        lambda q: abs(_integral(-np.arange(q))[0]) / math.factorial(q),
    )
    memory_rows: ClassVar = len(formulas.error)

    def start_linear(self, terms: Equations, t: Array, y: Array) -> None:
        return None

    def prepare(
        self, terms: Equations, t: Array, y: Array, shift: Array, state: State
    ) -> tuple[None, LinearMap]:
        return None, lambda residual: residual / shift

    def is_current(self, linear: None) -> Array:
        return jnp.array(True)
