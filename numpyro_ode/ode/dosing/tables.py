"""From `Doses` to a padded table for each subject, with the repeats written out."""

import math
from typing import Any, NamedTuple, SupportsInt

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ode.ode.dosing.doses import QUANTITIES, Doses
from numpyro_ode.ode.dosing.events import MODELLED_DURATION, MODELLED_RATE, Dosing
from numpyro_ode.ode.inputs import cast, is_traced
from numpyro_ode.ode.signature import Layout

# The most doses, counting repeats, that all subjects' tables may hold when padded to the longest.
MOST_DOSES = 10_000_000
# The same where `subject` is traced, so that each subject's table must have room for all doses.
_MOST_UNSORTED = 100_000
# Where they are traced, a steady state's lag and infusion may together last so many intervals.
OVERLAP = 4


class Leaf(NamedTuple):
    array: Any
    per_subject: bool


def tabulate(
    doses: Doses, layout: Layout, subjects: int | None, t0: Any, first_place: int
) -> tuple[Dosing, list[Leaf]]:
    """The inputs that hold the doses, which are to go from `first_place` on."""
    dtype, shape = t0.dtype, doses.shape
    columns = {
        name: cast(name, column, dtype) if name in QUANTITIES else column
        for name, column in doses.columns.items()
    }
    columns["compartment"] = _compartments(doses, layout)
    subject = columns.pop("subject", None)
    if subjects is None and (subject is not None or len(shape) > 1):
        raise ValueError("The doses belong to several subjects, but the solve has no `subject=`.")
    if len(shape) > 1 and shape[0] not in (1, subjects):
        raise ValueError(f"The doses have {shape[0]} rows, but there are {subjects} subjects.")
    parameters = [
        (name, layout.index(key), _per_subject(name, cast(name, value, dtype), subjects))
        for name, values in doses.parameters.items()
        for key, value in values.items()
    ]
    _check_known(columns, subject, t0, parameters)

    codes = {
        name: _structure(name, columns, shape) for name in ("additional", "steady_state", "reset")
    }
    steady, count = codes["steady_state"] > 0, subjects or 1
    earlier = _earlier_doses(columns, steady, bool(parameters))
    lists = {"steady": steady, "resets": (codes["reset"] > 0) & ~steady}
    lists["pulse_record"] = 1 + codes["additional"] + earlier * steady
    leaves, infused = {}, _infused(columns, layout)
    if is_traced(subject):
        # A dose for nobody must not vanish: an impossible compartment makes it a failure.
        stray = jnp.any((subject < 0) | (subject >= count))
        columns["compartment"] = jnp.where(stray, -1, columns["compartment"])
        subject = jnp.clip(subject, 0, count - 1)
    if subject is None:
        leaves = {name: _spread(column, shape, count) for name, column in columns.items()}
        own, counts = len(shape) > 1, {name: np.atleast_2d(n) for name, n in lists.items()}
        present: Any = None
    else:
        index, present = _group(
            jnp.broadcast_to(subject, shape)
            if is_traced(subject)
            else np.broadcast_to(subject, shape),
            count,
        )
        for name, column in columns.items():
            leaves[name] = (
                Leaf(column.reshape(()), False) if column.size == 1 else Leaf(column[index], True)
            )
        own, counts = True, {name: n[index] for name, n in lists.items()}

    for name, n in counts.items():
        record, repeat = _expand(n if is_traced(present) or present is None else n * present)
        if name == "pulse_record":
            back = earlier * np.take_along_axis(counts["steady"], np.maximum(record, 0), axis=1)
            leaves["pulse_repeat"] = _rows(
                (repeat - back * (record >= 0)).astype(np.int32), own, count
            )
        if is_traced(present):
            record = jnp.where(
                jnp.take_along_axis(present, np.maximum(record, 0), axis=1), record, -1
            )
        leaves[name] = _rows(record, own, count)
    leaves["levels"] = Leaf(
        np.zeros((count, leaves["steady"].array.shape[-1], layout.size), dtype), True
    )

    places = tuple((name, first_place + i) for i, name in enumerate(leaves))
    extra = tuple(
        (name, at, first_place + len(leaves) + i) for i, (name, at, _) in enumerate(parameters)
    )
    dosing = Dosing(places, extra, layout.size, infused, earlier)
    return dosing, [*leaves.values(), *(leaf for *_, leaf in parameters)]


def _compartments(doses: Doses, layout: Layout) -> Any:
    """Each dose's index in the flat state. One that is traced and out of range fails later."""
    codes = doses.columns["compartment"]
    if is_traced(codes):
        if not doses.names:
            layout.index(0)
            return codes
        return jnp.asarray([layout.index(name) for name in doses.names])[codes]
    unique, inverse = np.unique(np.asarray(codes), return_inverse=True)
    found = [layout.index(doses.names[code] if doses.names else int(code)) for code in unique]
    return np.array(found, np.int32)[inverse].reshape(np.shape(codes))


def _per_subject(name: str, value: Any, subjects: int | None) -> Leaf:
    if value.shape not in ((), (subjects,)):
        raise ValueError(
            f"A `{name}` in `with_parameters` is a number or, under `subject=`, has an entry for "
            f"each of the {subjects or 1} subjects, but one has shape {value.shape}."
        )
    return Leaf(value, value.ndim > 0)


def _check_known(columns: dict[str, Any], subject: Any, t0: Any, parameters: list[Any]) -> None:
    """Raise for the mistakes that can be seen now. The rest give a failure status."""
    time, rate, compartment = columns["time"], columns.get("rate", 0), columns["compartment"]
    if isinstance(time, np.ndarray) and isinstance(t0, np.ndarray) and not is_traced(subject):
        start = t0 if t0.ndim == 0 else t0[:, None] if subject is None else t0[np.asarray(subject)]
        if np.any(early := time < start):
            first = np.broadcast_to(time, early.shape)[early][0]
            raise ValueError(f"A dose at time {first} is before `t0`. Start the solve earlier.")
    if is_traced(rate, compartment):
        return
    for name, code in (("rate", MODELLED_RATE), ("duration", MODELLED_DURATION)):
        covered = [at for quantity, at, _ in parameters if quantity == name]
        if np.any((np.asarray(rate) == code) & ~np.isin(compartment, covered)):
            raise ValueError(
                f"A dose has a `rate` of {code}, which leaves its {name} to the model. Give one "
                f"for its compartment with `.with_parameters({name}={{compartment: value}})`."
            )


def _structure(name: str, columns: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    if is_traced(column := columns.get(name, 0)):
        raise ValueError(
            f"`{name}` of `Doses` decides how many events there are, and so cannot be traced. "
            "Build it with NumPy, not `jax.numpy`, and do not pass it as an argument of `jit`."
        )
    return np.broadcast_to(np.asarray(column, np.int64), shape)


def _earlier_doses(columns: dict[str, Any], steady: np.ndarray, has_parameters: bool) -> int:
    """How many doses from before a steady state may reach past it."""
    if not steady.any() or not (has_parameters or {"lag", "rate", "duration"} & columns.keys()):
        return 0
    names = ("lag", "duration", "rate", "amount", "bioavailability", "interval")
    values = [columns.get(name, float(name == "bioavailability")) for name in names]
    if is_traced(values):
        return OVERLAP
    lag, duration, rate, amount, fraction, interval = map(np.asarray, values)
    reach = lag + duration + amount * fraction / np.where(rate > 0, rate, np.inf)
    intervals = np.where(steady, reach / np.where(interval > 0, interval, np.inf), 0)
    return math.floor(np.nanmax(intervals, initial=0) + 1e-3) + OVERLAP * has_parameters


def _group(subject: Any, count: int) -> tuple[np.ndarray, Any]:
    """The doses in each subject's table, and which of its places are in use."""
    if is_traced(subject):
        if count * len(subject) > _MOST_UNSORTED:
            raise ValueError(
                "`subject` of `Doses` is traced, which is too slow for this many doses. Build it "
                "with NumPy, not `jax.numpy`, and do not pass it as an argument of `jit`."
            )
        return np.tile(np.arange(len(subject)), (count, 1)), subject == np.arange(count)[:, None]
    if subject.min() < 0:
        raise ValueError(
            "`subject` of `Doses` has a negative entry; it must be a zero-based index."
        )
    sizes = np.bincount(subject, minlength=count)
    _check_size(count, sizes.max())
    present = np.arange(sizes.max()) < sizes[:, None]
    index = np.zeros(present.shape, np.int32)
    index[present] = np.argsort(subject, kind="stable")
    return index, present


def _expand(counts: np.ndarray) -> tuple[Any, np.ndarray]:
    """Each column's number as often as its count, and which copy each is; padded with -1 and 0."""
    totals, flat = counts.sum(axis=1), counts.ravel().astype(np.int64)
    _check_size(len(counts), totals.max())
    used = np.arange(totals.max()) < totals[:, None]
    record, repeat = np.full(used.shape, -1, np.int32), np.zeros(used.shape, np.int32)
    record[used] = np.repeat(np.arange(flat.size) % counts.shape[1], flat)
    repeat[used] = np.arange(flat.sum()) - np.repeat(np.cumsum(flat) - flat, flat)
    return record, repeat


def _check_size(subjects: int, longest: SupportsInt) -> None:
    if subjects * int(longest) > MOST_DOSES:
        raise ValueError(
            f"The longest schedule has {longest:,} doses, counting repeats, and for {subjects:,} "
            f"subjects that is past the limit of {MOST_DOSES:,}. Use a steady state for long runs "
            "of equal doses."
        )


def _spread(column: Any, shape: tuple[int, ...], count: int) -> Leaf:
    """A column with no `subject`. Along an axis where it is constant, it stays one number."""
    if column.ndim > 0 and column.shape[-1] == 1:
        column = column[..., 0]
        return Leaf(column.reshape(()), False) if column.size == 1 else Leaf(column, True)
    return _rows(column, True, count) if column.ndim > 1 else Leaf(column, False)


def _rows(table: Any, own: bool, count: int) -> Leaf:
    return Leaf(table, True) if own and len(table) == count else Leaf(table[0], False)


def _infused(columns: dict[str, Any], layout: Layout) -> tuple[int, ...]:
    """The compartments that may receive an infusion."""
    if not {"rate", "duration"} & columns.keys():
        return ()
    if isinstance(columns["compartment"], jax.core.Tracer):
        return tuple(range(layout.size))
    return tuple(np.unique(columns["compartment"]).tolist())
