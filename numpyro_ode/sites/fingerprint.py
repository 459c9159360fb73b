"""A hash of a traced function, by which equal programs share one compilation."""

import hashlib
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend import core

# JAX caches the trace of a jitted call, so most of a model's new trace has been hashed before.
_known: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def fingerprint(jaxpr: core.ClosedJaxpr) -> str:
    """A hash of all that a traced function computes, the constants it closed over included."""
    digest = hashlib.sha256()
    numbers: dict[Any, int] = {}

    def visit(item: Any) -> None:
        if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
            if item not in _known:
                _known[item] = fingerprint(item)
            digest.update(_known[item].encode())
        elif isinstance(item, core.Var):
            digest.update(f"{numbers.setdefault(item, len(numbers))}:{item.aval},".encode())
        elif isinstance(item, core.Literal):
            visit(item.val)
        elif isinstance(item, list | tuple):
            for part in item:
                visit(part)
        elif hasattr(item, "__array__") and not isinstance(item, type):
            array = plain_array(item)
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        elif isinstance(item, int | float | complex | str | np.dtype | None):
            digest.update(f"{item!r},".encode())
        elif not callable(item) and " at 0x" not in (text := repr(item)):
            digest.update(text.encode())  # Derivative rules are new objects in every trace.

    visit([getattr(jaxpr, "consts", ()), jaxpr.constvars, jaxpr.invars])
    for equation in jaxpr.eqns:
        digest.update(equation.primitive.name.encode())
        visit([*equation.invars, *equation.params.values(), *equation.outvars])
    visit(jaxpr.outvars)
    return digest.hexdigest()


def plain_array(value: Any) -> np.ndarray:
    """The numbers in an array, or in a random key."""
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    return np.asarray(jax.random.key_data(value) if is_key else value)
