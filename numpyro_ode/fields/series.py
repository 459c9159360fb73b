"""Fields over evenly spaced times."""

import functools
import math
import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike
from numpyro.distributions import constraints

from numpyro_ode.fields.field import Field, unconstrained
from numpyro_ode.fields.subspace import Rows, normals_of
from numpyro_ode.linalg.operator import Vector


class AR1(Field):
    """A stationary autoregression. `scale` is the standard deviation of each value."""

    arg_constraints: dict[str, Any] = {  # noqa: RUF012
        "scale": constraints.positive,
        "correlation": constraints.interval(-1.0, 1.0),
    }

    def __init__(
        self,
        size: int,
        scale: ArrayLike,
        correlation: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.correlation = correlation
        super().__init__(scale, unconstrained(_checked(size, 1)), validate_args)

    @property
    def _parameters(self) -> tuple:
        return (self.correlation,)

    def _log_standard(self, x: Vector, correlation: Array) -> Array:  # type: ignore[override]
        variance = (1 - correlation) * (1 + correlation)
        squares = x[0] ** 2 + jnp.sum((x[1:] - correlation * x[:-1]) ** 2) / variance
        return -(squares + (len(x) - 1) * jnp.log(variance)) / 2

    def _colour(self, noise: Vector, correlation: Array) -> Vector:  # type: ignore[override]
        innovations = jnp.sqrt((1 - correlation) * (1 + correlation)) * noise[1:]
        _, rest = lax.scan(lambda x, e: (correlation * x + e,) * 2, noise[0], innovations)
        return jnp.append(noise[0], rest)


class RandomWalk(Field):
    """A walk that sums to zero, whose differences of `order` 1 or 2 have the sd `scale`.

    At order 2, unless it is `cyclic`, the linear trend has a flat prior and draws have none.
    `.constrained(np.arange(size))` removes the trend.

    Args:
        cyclic: Whether the last value is followed by the first.
        scaled: Whether `scale` is instead the geometric mean of the values' own sds.
    """

    pytree_aux_fields = ("order", "cyclic", "scaled")

    def __init__(
        self,
        size: int,
        scale: ArrayLike = 1.0,
        *,
        order: int = 1,
        cyclic: bool = False,
        scaled: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        if order not in (1, 2):
            raise ValueError(f"`order` must be 1 or 2, but it is {order!r}.")
        self.order, self.cyclic, self.scaled = int(order), bool(cyclic), bool(scaled)
        size = _checked(size, self.order + 1)
        super().__init__(scale, normals_of(np.full((1, size), size**-0.5), (size,)), validate_args)

    @property
    def _walk(self) -> "_Walk":
        return _walk(self.event_shape[0], self.order, self.cyclic, self.scaled)

    @property
    def _flat(self) -> Rows:
        return self._walk.null[1:]

    def _log_standard(self, x: Vector) -> Array:  # type: ignore[override]
        steps = jnp.diff(jnp.append(x, x[: self.order]) if self.cyclic else x, self.order)
        return (self._walk.logdet - self._walk.precision * jnp.sum(steps**2)) / 2

    def _colour(self, noise: Vector) -> Vector:  # type: ignore[override]
        x, null = noise / math.sqrt(self._walk.precision), self._walk.null.astype(noise.dtype)
        for _ in range(self.order):
            x = jnp.cumsum(x - jnp.mean(x) if self.cyclic else x)
        return x - (null @ x) @ null


class _Walk(NamedTuple):
    null: Rows
    precision: float  # Of a difference.
    logdet: float


@functools.lru_cache(16)
def _walk(size: int, order: int, cyclic: bool, scaled: bool) -> _Walk:
    """In closed form: at order 2 the precision's condition number grows like size^4."""
    null = np.array([np.ones(size), np.arange(size) - (size - 1) / 2][: 1 if cyclic else order])
    null /= np.linalg.norm(null, axis=1, keepdims=True)
    if cyclic:
        logdet = 2 * order * math.log(size)
        variances = np.sum((2 * np.sin(np.pi * np.arange(1, size) / size)) ** (-2 * order)) / size
    else:
        logdet = math.log(size if order == 1 else size**2 * (size**2 - 1) / 12)
        # The walk is (I - N^T N) S z, where S takes `order` running sums.
        pulled, diagonal = null, np.cumsum(np.arange(1.0, size + 1) ** (2 * order - 2))
        for direction in [-1] * order + [1] * order:
            pulled = np.cumsum(pulled[:, ::direction], axis=1)[:, ::direction]
        variances = diagonal + np.sum(null * (pulled @ null.T @ null - 2 * pulled), axis=0)
    precision = math.exp(np.mean(np.log(variances))) if scaled else 1.0
    return _Walk(null, precision, logdet + (size - len(null)) * math.log(precision))


def _checked(size: Any, least: int) -> int:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < least:
        raise ValueError(f"`size` must be an integer of at least {least}, but it is {size!r}.")
    return int(size)
