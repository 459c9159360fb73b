"""What the two backward passes share: one subject's cotangents, and the transposed jumps."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from numpyro_ode.ode.control import Gauge
from numpyro_ode.ode.reverse.tape import Tape
from numpyro_ode.ode.rows import Rows
from numpyro_ode.ode.stepping import Cursor, Goal, Integrator, Step
from numpyro_ode.ode.system import Params, Segment, substitute
from numpyro_ode.ode.tangent import Differentiable, Tangent


@dataclass(frozen=True)
class Pullback:
    """One subject's gradient: that of its rows, weighted by `cotangent`, in the `active` inputs."""

    system: Differentiable
    active: tuple[int, ...]
    integrator: Integrator
    rows: Rows
    first: Array
    stop: Array
    cotangent: Float[Array, "rows n ..."]

    @property
    def inputs(self) -> Float[Array, " columns"]:
        """The active inputs, as one vector. The gradient has the same layout."""
        return self._raveled()[0]

    def params_at(self, inputs: Array) -> Params:
        return substitute(self.integrator.params, self.active, self._raveled()[1](inputs))

    def through_event(self, segment: Segment, y: Array, adjoint: Array) -> tuple[Array, Array]:
        """The adjoint before the event that ends `segment` at `y`, and what the gradient gains."""
        tangent, (inputs, unravel) = Tangent(self.system, self.active), self._raveled()

        def cross(column: Array, direction: Array) -> Array:
            return tangent.cross_column(
                segment, y, self.integrator.params, column, unravel(direction)
            )

        return jax.vjp(cross, y, inputs)[1](adjoint)

    def through_start(self, adjoint: Array) -> Array:
        """What the gradient gains from the initial state and time."""
        tangent, (inputs, unravel) = Tangent(self.system, self.active), self._raveled()

        def start(direction: Array) -> Array:
            return tangent.initial_column(self.integrator.params, None, unravel(direction))

        return jax.vjp(start, inputs)[1](adjoint)[0]

    def _raveled(self) -> tuple[Array, Any]:
        inputs, unravel = ravel_pytree(tuple(self.integrator.params[i] for i in self.active))
        return inputs.astype(self.cotangent.dtype), lambda x: unravel(jnp.astype(x, inputs.dtype))


class BackwardPass(Protocol):
    def keep(self, step: Step) -> Any:
        """What the tape holds of a step."""

    def start(self, goal: Goal) -> Any:
        """The state of the pass at the last row, before it has taken in any."""

    def rewind(self, state: Any, tape: Tape, checkpoint: Cursor, gauge: Gauge) -> Any:
        """Go back over `tape`, which began at `checkpoint`. `gauge` is of the whole solve."""

    def finish(self, state: Any) -> Float[Array, " columns"]:
        """The gradient; NaN if the pass failed."""
