"""`Piecewise`: a known function of time, such as a covariate or a lockdown."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from numpyro_ode.indexing import take
from numpyro_ode.ode.inputs import as_array

# Up to this many knots, comparing with all of them is faster than bisection.
_FEW = 32


class Piecewise(eqx.Module):
    """Call it with `t` inside `rhs`. The solver lands on every knot.

    `values[i]` holds from `times[i]` to the next knot or, if `linear`, changes evenly between
    them. The first and last values go on for ever. Times and values are differentiable.

    Close over one that all subjects share. For one each, pass it in `args` with a leading subject
    axis on `times` and `values`, and pad `times` with `inf`.
    """

    times: Float[Array, "*subjects knots"]
    values: Float[Array, "..."]
    linear: bool = eqx.field(static=True)

    def __init__(self, times: ArrayLike, values: ArrayLike, *, linear: bool = False) -> None:
        knots: Any = as_array(times) * 1.0
        self.times, self.values, self.linear = knots, as_array(values) * 1.0, linear
        if knots.ndim == 0 or knots.size == 0 or self.values.shape[: knots.ndim] != knots.shape:
            raise ValueError(
                "`Piecewise` needs one of `values` for each of `times`, and at least one, but "
                f"their shapes are {self.values.shape} and {knots.shape}."
            )
        in_order = (knots[..., 1:] >= knots[..., :-1]).all() & (knots == knots).all()
        if not isinstance(knots, np.ndarray):
            # The times may be parameters, and then disorder is a failure rather than a mistake.
            self.values = jnp.where(in_order, self.values, jnp.nan)
        elif not in_order:
            raise ValueError("The `times` of a `Piecewise` must be in order, with no NaN.")

    def __call__(self, t: ArrayLike) -> Array:
        times = jnp.asarray(self.times)
        if times.ndim != 1:
            raise ValueError("A `Piecewise` with a subject axis must reach `rhs` through `args`.")
        method = "compare_all" if len(times) <= _FEW else "scan"
        passed = jnp.searchsorted(times, t, side="right", method=method)
        left = jnp.maximum(passed - 1, 0)
        value = take(self.values, left)
        if self.linear:
            start, end = take(times, left), take(times, passed)
            between = (end > start) & jnp.isfinite(end)
            fraction = (t - start) / jnp.where(between, end - start, 1)
            following = jnp.where(between, take(self.values, passed), value)
            value = value + fraction * (following - value)
        return value
