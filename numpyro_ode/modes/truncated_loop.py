"""A `while_loop` that is differentiated through its last few iterations."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from numpyro_ode.modes.derivatives import frozen, with_derivative_of


def truncated_loop(
    cond: Callable, body: Callable, init: PyTree, *, max_steps: int | None, depth: int
) -> PyTree:
    """Run the loop, keeping the carries before its last `depth` iterations in a ring buffer."""
    body = eqx.filter_closure_convert(body, init)
    fixed_body, fixed_init = frozen((body, init))

    def unfinished(state: tuple) -> Array:
        count, carry, _ = state
        return cond(carry) & (True if max_steps is None else count < max_steps)

    def iterate(state: tuple) -> tuple:
        count, carry, ring = state
        ring = jax.tree.map(lambda slots, x: slots.at[count % depth].set(x), ring, carry)
        return count + 1, fixed_body(carry), ring

    ring = jax.tree.map(lambda x: jnp.broadcast_to(x, (depth, *jnp.shape(x))), fixed_init)
    count, final, ring = lax.while_loop(unfinished, iterate, (0, fixed_init, ring))
    # A loop no longer than the buffer is replayed whole, from its differentiable start.
    start = jax.tree.map(
        lambda x, slots: jnp.where(count <= depth, x, slots[count % depth]), init, ring
    )
    return with_derivative_of(final, (body, start, jnp.arange(depth) < count), function=_replay)


def _replay(inputs: tuple) -> PyTree:
    body, start, taken = inputs

    def iterate(carry: PyTree, is_taken: Array) -> tuple[PyTree, None]:
        return lax.cond(is_taken, lambda: body(carry), lambda: carry), None

    return lax.scan(iterate, start, taken)[0]
