"""How large an error each entry may have, in terms that do not depend on the user's units."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# An entry keeps its relative accuracy until it has fallen to this fraction of its peak.
DEPTH = 1e-6
# Marks a state for which no `atol` was given.
DEFAULT_ATOL = -1.0
# Rounding errors, in machine epsilons of the largest entry; and the most that they add up to.
_NOISE, _NOISE_PEAK = 1e2, 1e6
# After this many rejections in a row, a shorter step is not what an entry needs.
_PATIENCE = 3


class Tolerance(NamedTuple):
    """`atol` is None for the default, and otherwise an array with an entry for each state."""

    rtol: Any
    atol: Any = None
    depth: Float[Array, ""] | float = DEPTH

    def padded(self, extra: int) -> "Tolerance":
        """With the default for so many further states."""
        if self.atol is None:
            return self
        return self._replace(atol=jnp.pad(self.atol, (0, extra), constant_values=DEFAULT_ATOL))

    def absolute(self, default: Any) -> Array:
        return (
            default
            if self.atol is None
            else jnp.where(self.atol == DEFAULT_ATOL, default, self.atol)
        )


class Gauge(NamedTuple):
    """What a solve has seen of each entry so far."""

    extreme: Array  # The value of largest magnitude, with its sign.
    born: Bool[Array, "..."]  # It started at zero, and so without a scale of its own.
    noisy: Bool[Array, "..."]  # It has shown errors that may be mere rounding.

    @classmethod
    def start(cls, y: Array) -> "Gauge":
        return cls(y, y == 0, jnp.zeros(y.shape, bool))

    def observe(self, y: Array) -> "Gauge":
        return self._replace(extreme=jnp.where(abs(y) > abs(self.extreme), y, self.extreme))

    def suspect(self, failing: Array, rejections: Array) -> "Gauge":
        """Mark the entries born at zero whose relative error no shorter step has cured.

        Such an entry is rounding noise, or grows from zero faster than the method's order.
        """
        return self._replace(noisy=self.noisy | (failing & self.born & (rejections >= _PATIENCE)))


def allowed_error(
    tolerance: Tolerance, gauge: Gauge, size: Array, peak: Array, magnitude: Array | float
) -> Array:
    """The local error allowed in entries of the current `size`, which have reached `peak`."""
    info = jnp.finfo(size.dtype)
    rounding = info.eps * jnp.max(peak, axis=0)
    floor = tolerance.rtol * resolved_depth(tolerance, peak) * peak
    is_noise = gauge.noisy & (peak < _NOISE_PEAK * rounding)
    floor = jnp.where(is_noise, jnp.maximum(floor, _NOISE * rounding), floor)
    if tolerance.atol is not None:
        floor = with_states(floor, tolerance.absolute(states(floor)))
    return tolerance.rtol * jnp.maximum(size, magnitude) + floor + 1e4 * info.tiny


def resolved_depth(tolerance: Tolerance, peak: Array) -> Array | float:
    """The fraction of its peak down to which a derivative is resolved: as deep as any state."""
    if tolerance.atol is None:
        return tolerance.depth
    depths = tolerance.absolute(jnp.inf) / (
        tolerance.rtol * states(peak) + jnp.finfo(peak.dtype).tiny
    )
    return jnp.minimum(tolerance.depth, jnp.min(depths))


def negligible(size: Array, unit: Array) -> Array:
    """The size of a vector (along axis 0) in the units of each of its entries.

    Entries whose `unit` is zero take no part. The plain maximum caps the result, so that one
    entry with a tiny unit cannot make all the others negligible.
    """
    relative = jnp.max(jnp.where(unit > 0, size / unit, 0), axis=0)
    return jnp.fmin(unit * relative, jnp.max(size, axis=0))


def keep_sign(y: Array, gauge: Gauge, tolerance: Tolerance) -> Array:
    """Give states that have decayed into the tolerance the sign that they decayed from.

    The solver's error would otherwise turn a mean negative. Derivatives are left alone.
    """
    extreme, value = states(gauge.extreme), states(y)
    default = tolerance.rtol * tolerance.depth * abs(extreme)
    within = abs(value) < 10 * tolerance.absolute(default)
    return with_states(y, jnp.where(within & (extreme != 0), jnp.copysign(value, extreme), value))


def states(y: Array) -> Float[Array, " n"]:
    """The states themselves, without any columns of derivatives."""
    return y.reshape(len(y), -1)[:, 0]


def with_states(y: Array, values: Float[Array, " n"]) -> Array:
    columns = y.reshape(len(y), -1)
    return jnp.where(jnp.arange(columns.shape[1]) == 0, values[:, None], columns).reshape(y.shape)
