"""The tolerances and the step limit: their defaults, and their checks."""

import math
import numbers
import warnings

import jax
import numpy as np
from jaxtyping import PyTree

from numpyro_ode.ode.control import DEFAULT_ATOL, Tolerance
from numpyro_ode.ode.signature import Layout

DEFAULT_RTOL = 1e-6


def choose_tolerance(
    rtol: float | None, atol: PyTree, layout: Layout, dtype: np.dtype
) -> Tolerance:
    least = 50 * float(np.finfo(dtype).eps)
    if isinstance(rtol, jax.core.Tracer):
        raise TypeError("`rtol` must be a plain number, not an argument that is traced.")
    if rtol is not None and not 0 < rtol < 1:
        raise ValueError(f"`rtol` must lie between 0 and 1, not {rtol}.")
    if rtol is not None and rtol < least:
        remedy = " Turn on float64 with `numpyro.enable_x64()`." if dtype == np.float32 else ""
        message = f"{dtype} cannot reach rtol={rtol:g}, so {least:.1e} is used.{remedy}"
        warnings.warn(message, stacklevel=4)
    relative = np.asarray(max(rtol or DEFAULT_RTOL, least), dtype)
    if atol is None:
        return Tolerance(relative)
    try:
        whole = (
            jax.tree.broadcast(atol, layout.template, is_leaf=lambda part: part is None)
            if layout.tree.num_nodes > 1
            else atol
        )
        parts = layout.tree.flatten_up_to(whole)
        pairs = zip(parts, layout.shapes, strict=True)
        blocks = [
            np.broadcast_to(DEFAULT_ATOL if part is None else part, shape) for part, shape in pairs
        ]
    except ValueError as error:
        raise ValueError("`atol` must be a number, or have the shape of the state.") from error
    if not all(
        part is None or np.all(np.isfinite(part) & (np.asarray(part) >= 0)) for part in parts
    ):
        raise ValueError(f"`atol` must be finite and not negative, but it is {atol}.")
    return Tolerance(relative, np.concatenate([block.ravel() for block in blocks]).astype(dtype))


def choose_max_steps(max_steps: int | None, tolerance: Tolerance, events: int, rows: int) -> int:
    """The limit for one subject. The default grows with the work that has been asked for."""
    if max_steps is None:
        tighter = max(1.0, DEFAULT_RTOL / float(tolerance.rtol)) ** 0.25
        return min(math.ceil((10_000 + 300 * events + 30 * rows) * tighter), 10**9)
    if not isinstance(max_steps, numbers.Real) or not 1 <= max_steps <= 10**9:
        raise ValueError(f"`max_steps` must be a number from 1 to 10^9, not {max_steps!r}.")
    return int(max_steps)
