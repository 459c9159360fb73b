"""Explicit Runge-Kutta steps on diffrax's tableaus, for a state that is one array."""

from typing import Any

import diffrax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from numpyro_ode.ode.arrays import combine
from numpyro_ode.ode.methods.stepper import Attempt, Borrowed
from numpyro_ode.ode.methods.term import Equations


class Explicit(Borrowed):
    """The steps of `base`, a first-same-as-last method, in a form that XLA compiles tightly."""

    base: diffrax.Tsit5 | diffrax.Dopri5 | diffrax.Dopri8

    def init(self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any) -> Array:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any, rate: Array, made_jump: Any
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

    def stiffness(self, attempt: Attempt, allowed: Array) -> Array:
        """The step times the fastest rate, from the two last stages, which share their time.

        See Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.2.
        """
        k, (*_, earlier, last) = attempt.dense["k"], self.base.tableau.a_lower
        apart = combine((last - np.append(earlier, 0)).tolist(), k[:-1])
        return jnp.max(abs(k[-1] - k[-2]) / allowed) / jnp.max(abs(apart) / allowed)

    def evaluate(self, terms: Equations, attempt: Attempt, t: Array) -> Array:
        # Each interpolant is of lower order than its method, and the eighth-order one too far so.
        if isinstance(self.base, diffrax.Dopri8):
            return self.step_to(terms, attempt, t)
        return super().evaluate(terms, attempt, t)
