"""Refusing a known index that is out of bounds, as one that counts from 1 is at its end.

JAX would read the nearest entry instead, and leave that read out of the gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util


def _broadcast(x: np.ndarray, *, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> np.ndarray:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


# What indexing does to an index. In NumPy these take no compilation.
_RULES: dict[str, Callable] = {
    "add": lambda a, b, **_: a + b,
    "sub": lambda a, b, **_: a - b,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
}


def check_bounds(jaxpr: core.Jaxpr, inputs: Sequence[Any] = ()) -> None:
    """Look at a program's own level, given its constants and any first `inputs`."""
    given = [*zip(jaxpr.constvars, jaxpr.consts, strict=True)]
    given += zip(jaxpr.invars, inputs, strict=False)
    known = {var: np.asarray(value) for var, value in given if _is_known_integer(var, value)}
    for eqn in jaxpr.eqns:
        values = [
            np.asarray(atom.val) if isinstance(atom, core.Literal) else known.get(atom)
            for atom in eqn.invars
        ]
        if eqn.primitive.name in _RULES and all(value is not None for value in values):
            known[eqn.outvars[0]] = np.asarray(_RULES[eqn.primitive.name](*values, **eqn.params))
        for index, length, width in _indices(eqn, values):
            if index is not None and (stray := (index < 0) | (index + width > length)).any():
                first = index[stray].flat[0]
                raise IndexError(
                    f"At {source_info_util.summarize(eqn.source_info)}, the index "
                    f"{first - length * (first < 0)} is out of bounds for an axis of length "
                    f"{length}. Indices count from 0: subtract 1 from those that count from 1."
                )


def _is_known_integer(var: Any, value: Any) -> bool:
    is_integer = isinstance(var.aval.dtype, np.dtype) and var.aval.dtype.kind in "biu"
    return is_integer and not isinstance(value, jax.core.Tracer)


def _indices(eqn: Any, values: list) -> Iterator[tuple[np.ndarray | None, int, int]]:
    """For each indexed axis: where the slices start, its length, and theirs."""
    name, params = eqn.primitive.name, eqn.params
    if name == "dynamic_slice":
        yield from zip(values[1:], eqn.invars[0].aval.shape, params["slice_sizes"], strict=True)
    elif name == "gather" and values[1] is not None:
        if params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
            for column, axis in enumerate(params["dimension_numbers"].start_index_map):
                length = eqn.invars[0].aval.shape[axis]
                yield values[1][..., column], length, params["slice_sizes"][axis]
    # Of many updates some may be meant to be dropped, but not the only one.
    elif name.startswith("scatter") and values[1] is not None and values[1].ndim == 1:
        for column, axis in enumerate(params["dimension_numbers"].scatter_dims_to_operand_dims):
            yield values[1][column, ...], eqn.invars[0].aval.shape[axis], 1
