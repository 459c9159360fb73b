"""The requested times: checking them, and sorting them by subject."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from numpyro_ode.ode.arrays import count_leading
from numpyro_ode.status import Status


class Rows(NamedTuple):
    """The requested times, sorted by subject and then by time."""

    times: Float[Array, " rows"]
    subject: Int[Array, " rows"]
    segment: Int[Array, " rows"]  # How many of the subject's events come before the row.
    starts: Int[Array, " subjects+1"]
    status: Int[Array, " subjects"]  # Whatever was wrong before any solving.

    def count_by_subject(self, flags: Array) -> Int[Array, " subjects"]:
        return _count_by_subject(flags, self.subject, len(self.status))


def time_faults(ts: Any, t0: Any, subject: Any, xp: Any = jnp) -> dict[str, Array]:
    """Which rows have each fault, by its description. `t0` has an entry for each row."""
    eps = np.finfo(ts.dtype).eps
    spacing = eps * xp.maximum(abs(ts), abs(t0))
    span = xp.max(xp.where(xp.isfinite(ts - t0), ts - t0, 0))
    # Where whole numbers no longer differ, equal neighbours were probably distinct times.
    merged = (spacing > 1) & (
        (ts == t0)
        | ((ts == xp.roll(ts, 1)) & (subject == xp.roll(subject, 1)) & (xp.arange(len(ts)) > 0))
    )
    return {
        "is NaN or infinite, or its `t0` is": ~xp.isfinite(ts - t0),
        "is before `t0`": ts < t0,
        f"is too large for {ts.dtype} to tell the times apart. Subtract an origin from the times, "
        "or use float64": merged | ((spacing > 1e-3 * span) & (span > 0)),
    }


def sort_rows(
    ts: Float[Array, " rows"],
    subject: Int[Array, " rows"],
    t0: Float[Array, " subjects"],
    edges: Float[Array, "*subjects events"],
    ranks: Int[Array, "*subjects events"],
    faults: Int[Array, " subjects"],
) -> tuple[Rows, Int[Array, " rows"]]:
    """The sorted rows, and the place of each of the caller's rows among them.

    An event at a row's own time comes before it if the event's rank is at most the row's number.
    """
    count, numbers = len(t0), jnp.arange(len(ts), dtype=jnp.int32)
    stray = jnp.any((subject < 0) | (subject >= count))
    subject = jnp.clip(subject, 0, count - 1)
    faulty = jnp.any(jnp.stack(list(time_faults(ts, t0[subject], subject).values())), axis=0)

    def sort() -> tuple[Array, Array, Array]:
        owner, _, order = lax.sort((subject, lax.stop_gradient(ts), numbers), num_keys=2)
        return order, owner, jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)

    # Times are traced, so this runs for every gradient; most data come in order.
    same = subject[1:] == subject[:-1]
    in_order = jnp.all(jnp.where(same, ts[1:] >= ts[:-1], subject[1:] > subject[:-1]))
    order, owner, places = lax.cond(in_order, lambda: (numbers, subject, numbers), sort)

    def precedes(event: Array) -> Array:
        index = (owner, event) if edges.ndim > 1 else event
        return (edges[index] < times) | ((edges[index] == times) & (ranks[index] <= order))

    times = ts[order]
    segment = count_leading(precedes, edges.shape[-1], times.shape)
    starts = jnp.pad(jnp.cumsum(_count_by_subject(jnp.ones_like(subject), subject, count)), (1, 0))
    bad_times = _count_by_subject(faulty, subject, count) > 0
    status = jnp.where(stray, Status.BAD_SUBJECT, jnp.where(bad_times, Status.BAD_TIMES, faults))
    return Rows(times, owner, segment, starts, status.astype(jnp.int32)), places


def _count_by_subject(flags: Array, subject: Array, count: int) -> Array:
    if count == 1:
        return jnp.sum(flags, dtype=jnp.int32, keepdims=True)
    return jax.ops.segment_sum(flags.astype(jnp.int32), subject, count)
