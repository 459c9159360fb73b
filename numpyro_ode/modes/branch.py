"""Work that is skipped when nothing needs it, under `vmap` too."""

from collections.abc import Callable

import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Bool


def if_any[T](flags: Bool[Array, "..."], general: Callable[[], T], shortcut: Callable[[], T]) -> T:
    """`general()` if any flag is set, so it must also be right for those who set none.

    A batch branches as one: with a plain `cond`, `vmap` would always run both sides.
    """
    return lax.cond(unvmap_any(jnp.any(flags)), general, shortcut)
