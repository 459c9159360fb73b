"""The caller's arrays, with an early error for each mistake."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from numpyro_ode.ode.rows import time_faults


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
        elapsed = " Use elapsed time, such as `(dates - start) / np.timedelta64(1, 'D')`."
        remedy = elapsed if value.dtype.kind in "mM" else ""
        raise TypeError(f"`{name}` must hold real numbers, not {value.dtype}.{remedy}")
    if isinstance(value, np.ndarray) and value.dtype.itemsize > dtype.itemsize:
        size, info = abs(value[np.isfinite(value) & (value != 0)]), np.finfo(dtype)
        if np.any((size < info.tiny) | (size > info.max)):
            raise ValueError(
                f"`{name}` has a value outside the range of {dtype}. Rescale it, or turn on "
                "float64 with `numpyro.enable_x64()`."
            )
    return value.astype(dtype)


def check_ranks(ts: Any, t0: Any, breaks: Any, population: bool) -> None:
    if ts.ndim != 1:
        raise ValueError(f"`ts` must be a vector of times, but its shape is {ts.shape}.")
    if t0.ndim > population or not 1 <= breaks.ndim <= 1 + population:
        raise ValueError(
            "`t0` must be a number and `breaks` a vector, each with one more leading axis at most "
            f"under `subject=`, but their shapes are {t0.shape} and {breaks.shape}."
        )


def count_subjects(subject: Any, inputs: dict[str, PyTree], least: int) -> int:
    """The common length of the leading axes of `inputs`, checked against `subject`."""
    lengths = {
        name + jax.tree_util.keystr(path): leaf.shape
        for name, tree in inputs.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
        if leaf.ndim > 0
    }
    needed = least
    if not is_traced(subject) and subject.size > 0:
        if np.min(np.asarray(subject)) < 0:
            raise ValueError("`subject` has a negative entry; it must be a zero-based index.")
        needed = max(least, int(np.max(np.asarray(subject))) + 1)
    counts = {shape[0] for shape in lengths.values()}
    if len(counts) > 1 or needed > min(counts, default=needed):
        likely = [count for count in counts if count >= needed]
        count = min(likely, default=needed)
        name, shape = next(item for item in lengths.items() if item[1][0] != count)
        found = ", ".join(f"{name} has shape {shape}" for name, shape in lengths.items())
        remedy = (
            f"To share an array between subjects, write `jnp.broadcast_to({name}, "
            f"{(count, *shape)})`."
        )
        if shape[0] == len(subject):
            remedy += " If it has an entry for each row, pass it before it is indexed by subject."
        raise ValueError(
            f"With `subject=`, every array needs a leading axis of one entry for each subject "
            f"({count}, it seems; `subject` counts from zero), but {found}. {remedy}"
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
