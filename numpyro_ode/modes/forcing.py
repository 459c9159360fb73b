"""How accurately to solve for a step: Eisenstat and Walker's (1996) first rule."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from numpyro_ode.linalg.operator import Vector
from numpyro_ode.modes import cg
from numpyro_ode.modes.quadratic import Context


class Forecast(NamedTuple):
    """The gradient before a step, and what the linear model expects after the whole of it."""

    before: Vector
    after: Vector

    @classmethod
    def blank(cls, x: Vector) -> "Forecast":
        return cls(jnp.zeros_like(x), jnp.zeros_like(x))

    def renewed(self, context: Context, before: Vector, after: Vector) -> "Forecast":
        new = Forecast(before, after)
        return jax.tree.map(lambda a, b: jnp.where(context.accepted, a, b), new, self)

    def forcing(
        self, context: Context, gradient: Vector, norm: Callable[[Vector], Array], loosest: float
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The next solve's relative tolerance, and the relative error of this forecast.

        A solve is as good as the last linear model was, and no better than the goal needs.
        """
        error = norm(gradient - self.after) / norm(self.before)
        decrement = jnp.sqrt(jnp.abs(context.promise[0])) * norm(gradient) / norm(self.before)
        forcing = jnp.maximum(error, 0.1 * context.target[0] / decrement)
        forcing = jnp.where(forcing < loosest, forcing, loosest)
        return jnp.maximum(forcing, cg.default_rtol(forcing.dtype)), error
