"""What is likely to be wrong with an `rhs`, in the caller's own terms."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

_TIMES = {"t", "time"}


def check_rhs(rhs: Callable) -> None:
    if not callable(rhs):
        raise TypeError(f"`rhs` must be a function, but it is of type {type(rhs).__name__}.")
    signature = inspect.signature(rhs)
    try:
        inspect.signature(rhs, follow_wrapped=False).bind(0, 0, 0)
    except TypeError:
        raise TypeError(
            f"`rhs` must take the three arguments (t, y, args), but it takes {signature}. `args` "
            "comes whole, even if it is a tuple or None."
        ) from None
    # With one state, SciPy's order would run, and solve another equation.
    names = list(signature.parameters)
    if _TIMES.isdisjoint(names[:1]) and not _TIMES.isdisjoint(names[1:2]):
        raise TypeError(f"`rhs` must take the time first, (t, y, args), but it takes {signature}.")


@contextlib.contextmanager
def explaining(state: Any, args: Any, *, population: bool) -> Iterator[None]:
    """Add notes to an error from tracing a function of a state and `args` of these shapes."""
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        if any(isinstance(e, jax.errors.JAXTypeError) for e in (error, error.__cause__)):
            error.add_note(
                "`rhs` is traced by JAX, so its arguments have no values yet. Use `jax.numpy` in "
                "the place of `numpy` and `math`, `jnp.where(a < b, x, y)` for an `if`, and "
                "return the rates as `jnp.array([...])`."
            )
            raise
        error.add_note(f"`rhs(t, y, args)` was given `y` of shape {state} and `args` of {args}.")
        if population and not isinstance(error, ValueError):
            error.add_note(
                "Under `subject=`, the first axis of each array in `y0` and `args` is that of "
                "the subjects, and `rhs` sees one subject's slice. To share an array, close "
                "over it, or write `jnp.broadcast_to(array, (subjects, *array.shape))`."
            )
        raise
