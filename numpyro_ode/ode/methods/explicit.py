"""Explicit Runge-Kutta steps on diffrax's tableaus, for a state that is one array."""

from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax.numpy as jnp
from jaxtyping import Array

from numpyro_ode.ode.methods.term import combine


class Explicit(diffrax.AbstractAdaptiveSolver):
    """The steps of `base`, a first-same-as-last method, in a form that XLA compiles tightly."""

    base: diffrax.AbstractERK
    term_structure: ClassVar = diffrax.ODETerm

    @property
    def interpolation_cls(self) -> Callable[..., diffrax.AbstractLocalInterpolation]:
        return self.base.interpolation_cls

    def order(self, terms: Any) -> int:
        return self.base.order(terms)

    def func(self, terms: Any, t0: Array, y0: Array, args: Any) -> Array:
        return terms.vf(t0, y0, args)

    def init(self, terms: Any, t0: Array, t1: Array, y0: Array, args: Any) -> Array:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Array, t1: Array, y0: Array, args: Any, rate: Array, made_jump: Any
    ) -> tuple:
        tableau = self.base.tableau
        h = terms.contr(t0, t1)
        k = [h * rate]
        for row, c in zip(tableau.a_lower, tableau.c.tolist(), strict=True):
            y1 = y0 + combine(row.tolist(), k)
            rate = terms.vf(t0 + c * (t1 - t0), y1, args)
            k.append(h * rate)
        error = combine(tableau.b_error.tolist(), k)
        return y1, error, {"y0": y0, "y1": y1, "k": jnp.stack(k)}, rate, diffrax.RESULTS.successful
