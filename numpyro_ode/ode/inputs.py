"""From the caller's pytrees and functions to plain arrays, with an early error for each mistake."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from numpyro_ode.ode.control import Tolerance
from numpyro_ode.ode.rows import time_faults
from numpyro_ode.ode.traced import Traced, trace

DEFAULT_RTOL = 1e-6


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def as_array(value: Any) -> Any:
    """An array of a list, a Series or a number. Concrete data stay concrete, to be checked."""
    if isinstance(value, jax.Array):
        return value
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def working_dtype(*values: Any) -> np.dtype:
    """The widest floating-point type among the arrays; Python numbers follow them."""
    arrays = [leaf for leaf in jax.tree.leaves(values) if eqx.is_inexact_array(leaf)]
    dtype = jnp.result_type(float, *arrays)
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"An ODE is solved in float32 or float64, but the inputs are {dtype}.")
    return dtype


def cast(name: str, value: Any, dtype: np.dtype) -> Any:
    """`value` in `dtype`, unless that would turn a number into zero or infinity."""
    value = as_array(value)
    if value.dtype.kind not in "biuf":
        raise TypeError(f"`{name}` must hold real numbers, not {value.dtype}.")
    if isinstance(value, np.ndarray) and value.dtype.itemsize > dtype.itemsize:
        size, info = abs(value[np.isfinite(value) & (value != 0)]), np.finfo(dtype)
        if np.any((size < info.tiny) | (size > info.max)):
            raise ValueError(
                f"`{name}` has a value outside the range of {dtype}. Rescale it, or turn on "
                "float64 with `numpyro.enable_x64()`."
            )
    return value.astype(dtype)


@dataclass(frozen=True)
class Layout:
    """How a pytree state lies in a flat vector."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unravel(self, flat: Array) -> PyTree[Array]:
        """Unpack the last axis."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        leaves = [
            flat[..., end - math.prod(shape) : end].reshape(flat.shape[:-1] + shape)
            for end, shape in zip(ends, self.shapes, strict=True)
        ]
        return jax.tree.unflatten(self.tree, leaves)

    def ravel(self, rates: PyTree[Array]) -> Array:
        """Pack what `rhs` returned."""
        if self.tree.num_nodes == 1 and isinstance(rates, list | tuple):
            rates = jnp.asarray(rates)
        leaves, tree = jax.tree.flatten(rates)
        shapes = tuple(map(jnp.shape, leaves))
        if (tree, shapes) != (self.tree, self.shapes):
            raise ValueError(
                "`rhs` must return the same structure and shape as the state, "
                f"{jax.tree.unflatten(self.tree, self.shapes)}, but it returned "
                f"{jax.tree.unflatten(tree, shapes)}."
            )
        if any(map(jnp.iscomplexobj, leaves)):
            raise TypeError("`rhs` returned complex numbers; split them into two real states.")
        return jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])


@dataclass(frozen=True)
class Arguments:
    """`args`, split into the arrays that the integrator carries and all the rest."""

    arrays: PyTree
    static: PyTree

    @classmethod
    def split(cls, args: PyTree, dtype: np.dtype) -> "Arguments":
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, float) or hasattr(leaf, "__array__"):
                leaf = as_array(leaf)
                return cast("args", leaf, dtype) if leaf.dtype.kind == "f" else leaf
            return leaf

        return cls(*eqx.partition(jax.tree.map(convert, args), eqx.is_array))

    def rebuild(self, leaves: tuple[Array, ...]) -> PyTree:
        return eqx.combine(jax.tree.unflatten(jax.tree.structure(self.arrays), leaves), self.static)


@dataclass(frozen=True)
class Signature:
    """Traces functions of `(t, y, args)` as functions of one subject's plain arrays."""

    layout: Layout
    arguments: Arguments
    arg_types: tuple[jax.ShapeDtypeStruct, ...]
    dtype: np.dtype
    closed: list[Any]

    def trace(self, fn: Callable[..., Any], pack: Callable[[Any], list[Array]]) -> Traced:
        def flat(t: Array, y: Array, *leaves: Array) -> list[Array]:
            value = fn(t, self.layout.unravel(y), self.arguments.rebuild(leaves))
            return [array.astype(self.dtype) for array in pack(value)]

        t, y = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in [(), (self.layout.size,)])
        return trace(flat, (t, y, *self.arg_types), self.closed)


def count_subjects(subject: Any, inputs: dict[str, PyTree]) -> int:
    """The common length of the leading axes of `inputs`, checked against `subject`."""
    lengths = {
        name + jax.tree_util.keystr(path): leaf.shape
        for name, tree in inputs.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
        if leaf.ndim > 0
    }
    needed = 1
    if not is_traced(subject) and subject.size > 0:
        if np.min(np.asarray(subject)) < 0:
            raise ValueError("`subject` has a negative entry; it must be a zero-based index.")
        needed = int(np.max(np.asarray(subject))) + 1
    counts = {shape[0] for shape in lengths.values()}
    if len(counts) > 1 or needed > min(counts, default=needed):
        likely = [count for count in counts if count >= needed]
        count = min(likely, default=needed)
        name, shape = next(item for item in lengths.items() if item[1][0] != count)
        found = ", ".join(f"{name} has shape {shape}" for name, shape in lengths.items())
        raise ValueError(
            f"With `subject=`, every array needs a leading axis of one entry for each subject "
            f"({count}, it seems; `subject` counts from zero), but {found}. To share an array "
            f"between subjects, write `jnp.broadcast_to({name}, {(count, *shape)})`."
        )
    return min(counts, default=needed)


def check_subject(subject: Any, ts: Any) -> Any:
    subject = as_array(subject)
    if subject.dtype.kind not in "iu":
        raise TypeError(
            f"`subject` must hold zero-based integer indices, not {subject.dtype}. Number other "
            "labels with `pandas.factorize(labels)[0]`."
        )
    if subject.shape != ts.shape:
        raise ValueError(
            f"`subject` needs one entry for each of `ts`, but their shapes are {subject.shape} "
            f"and {ts.shape}."
        )
    return subject


def check_times(ts: Any, t0: Any, subject: Any, breaks: Any) -> None:
    """Raise for what can be seen now. Traced times get a failure status instead."""
    if not is_traced(breaks) and np.isnan(np.asarray(breaks)).any():
        raise ValueError("`breaks` has a NaN. Pad ragged breaks with `inf`.")
    if is_traced(ts) or ts.size == 0:
        return
    ts = np.asarray(ts)
    if is_traced(t0) or (t0.ndim > 0 and is_traced(subject)):
        faults = {"is NaN or infinite": ~np.isfinite(ts)}
    else:
        owner = np.arange(len(ts)) if is_traced(subject) else np.asarray(subject)
        start = np.asarray(t0)[owner] if t0.ndim > 0 else np.asarray(t0)
        with np.errstate(invalid="ignore"):
            faults = time_faults(ts, start, owner, np)
    for fault, rows in faults.items():
        if rows.any():
            row = int(np.argmax(rows))
            raise ValueError(f"The time ts[{row}] = {ts[row]} {fault}.")


def choose_tolerance(
    rtol: float | None, atol: PyTree, layout: Layout, dtype: np.dtype
) -> Tolerance:
    least = 50 * float(np.finfo(dtype).eps)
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
        parts = (
            layout.tree.flatten_up_to(atol)
            if not np.isscalar(atol)
            else [atol] * len(layout.shapes)
        )
        pairs = zip(parts, layout.shapes, strict=True)
        absolute = np.concatenate([np.broadcast_to(part, shape).ravel() for part, shape in pairs])
    except ValueError as error:
        raise ValueError("`atol` must be a number, or have the shape of the state.") from error
    if not np.all(np.isfinite(absolute) & (absolute >= 0)):
        raise ValueError(f"`atol` must be finite and not negative, but it is {atol}.")
    return Tolerance(relative, absolute.astype(dtype))
