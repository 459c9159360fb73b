"""Making every solve more accurate from outside, to see whether its error matters."""

import contextlib

import jax
from jaxtyping import PyTree

from numpyro_ode.ode.settings import DEFAULT_RTOL

_TIGHTER = 1e-3
_TIGHTEST = 1e-13

# Unlike with a plain global, `jit` knows that this changes a trace.
_is_tight = jax.make_user_context(False)


def tightened() -> contextlib.AbstractContextManager:
    """Make solves 1,000 times more accurate than they are asked to be, or are by default."""
    return _is_tight(True)


def settings_in_force(
    rtol: float | None, atol: PyTree, max_steps: int | None
) -> tuple[float | None, PyTree, int | None]:
    if not _is_tight.value:
        return rtol, atol, max_steps
    loose = DEFAULT_RTOL if rtol is None else rtol
    tight = min(loose, max(_TIGHTER * min(loose, DEFAULT_RTOL), _TIGHTEST))
    atol = jax.tree.map(lambda part: part * (tight / loose), atol)
    if max_steps is not None:  # As many more as a method of second order would need.
        max_steps = min(int(max_steps * (loose / tight) ** 0.5), 10**9)
    return tight, atol, max_steps
