"""The requested times: checking them, and sorting them by subject."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from numpyro_ode.ode.problem import Rows
from numpyro_ode.status import Status


def time_faults(ts: Array, t0: Array, subject: Array, xp: object = jnp) -> dict[str, Array]:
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
    breaks: Float[Array, "*subjects breaks"],
) -> tuple[Rows, Int[Array, " rows"]]:
    """The sorted rows, and the place of each of the caller's rows among them."""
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

    def total(values: Array) -> Array:
        if count == 1:
            return jnp.sum(values, dtype=jnp.int32, keepdims=True)
        return jax.ops.segment_sum(values.astype(jnp.int32), subject, count)

    starts = jnp.pad(jnp.cumsum(total(jnp.ones_like(subject))), (1, 0))
    bad_times = (total(faulty) > 0) | jnp.any(jnp.isnan(breaks), axis=-1)
    status = jnp.where(stray, Status.BAD_SUBJECT, jnp.where(bad_times, Status.BAD_TIMES, Status.OK))
    return Rows(ts[order], owner, starts, status.astype(jnp.int32)), places
