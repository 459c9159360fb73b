"""A stretch of the forward solution, kept step by step for a backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.polynomial import chebyshev, polynomial

from numpyro_ode.indexing import put, take
from numpyro_ode.ode.arrays import combine, count_leading, horner, outer
from numpyro_ode.ode.methods import Method
from numpyro_ode.ode.stepping import Recorder, Step
from numpyro_ode.ode.system import Scalar, Segment


class Entry(NamedTuple):
    t0: Scalar
    t1: Scalar
    segment: Segment
    kept: Any


class Tape(NamedTuple):
    used: Int[Array, ""]
    entries: Entry  # With a leading axis, of which the first `used` count.

    @classmethod
    def blank(cls, entry: Entry, length: int) -> "Tape":
        return cls(
            jnp.int32(0), jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), entry)
        )

    def read(self, index: Array) -> Entry:
        return jax.tree.map(lambda column: take(column, index), self.entries)

    def locate(self, segment: Segment, t: Scalar) -> Array:
        """The last entry of `segment` that starts by the time `t`, or else its first."""
        entries, t = self.entries, jax.lax.stop_gradient(t)

        def has_begun(i: Array) -> Array:
            own, t0 = take(entries.segment, i), take(entries.t0, i)
            opens = t0 == take(entries.t1, i)
            return (i < self.used) & ((own < segment) | ((own == segment) & (opens | (t0 <= t))))

        return jnp.maximum(count_leading(has_begun, len(entries.t0)) - 1, 0)


@dataclass(frozen=True)
class TapeWriter(Recorder):
    keep: Callable[[Step], Any]

    def entry(self, step: Step) -> Entry:
        return Entry(step.start.t, step.t1, step.start.segment, self.keep(step))

    def add(self, record: Tape, step: Step) -> Tape:
        # A rejected step is written too, and the next one takes its place.
        entries = jax.tree.map(
            lambda a, x: put(a, record.used, x), record.entries, self.entry(step)
        )
        return Tape(record.used + step.accepted, entries)

    def reads_before(self, record: Tape, t: Scalar) -> bool:
        return True

    def has_room(self, record: Tape) -> Array:
        return record.used < len(record.entries.t0)


def fit(
    method: Method, y0: Array, evaluate: Callable[[Scalar], Array], t0: Scalar, t1: Scalar
) -> Float[Array, "powers ..."]:
    """Any solver's solution inside a step, as a polynomial in a time that runs from 0 to 1."""
    degree = max(3, *(solver.order(None) or 0 for solver in method.solvers))
    nodes = (chebyshev.chebpts2(degree + 1)[1:] + 1) / 2
    changes = jax.vmap(evaluate)(t0 + (t1 - t0) * nodes.astype(t0.dtype)) - y0
    weights = np.linalg.inv(polynomial.polyvander(nodes, degree)[:, 1:]).astype(t0.dtype)
    rest = combine([1] * degree, [outer(weights[:, i], changes[i]) for i in range(degree)])
    return jnp.concatenate([y0[None], rest])


def evaluate_fit(coefficients: Array, t0: Scalar, t1: Scalar, t: Scalar) -> Array:
    return horner(coefficients, (t - t0) / jnp.where(t1 > t0, t1 - t0, jnp.inf))
