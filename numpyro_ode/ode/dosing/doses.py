"""`Doses` and `Design`: what the user says is given, and when."""

from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike

from numpyro_ode.ode.dosing.events import MODELLED_DURATION, MODELLED_RATE
from numpyro_ode.ode.inputs import as_array, is_traced

type Compartment = int | str
type ByCompartment = Mapping[Compartment, ArrayLike]

QUANTITIES = ("time", "amount", "duration", "rate", "interval", "lag", "bioavailability")


class Doses(eqx.Module):
    """A schedule of doses. Each argument is a number, or has an entry for each dose.

    Under `subject=`, `subject` says whose each dose is. Without it, every subject gets them all,
    and an argument of shape (subjects, doses) differs between subjects. All of `time`, `amount`,
    `duration`, `rate`, `interval`, `lag` and `bioavailability` are differentiable.

    Args:
        compartment: A zero-based index into a flat state, or a key of a dict state.
        duration: Zero for a bolus; otherwise the length of an infusion.
        rate: Instead of `duration`, the rate of an infusion. As in NONMEM, -1 takes the rate, and
            -2 the duration, from `with_parameters`.
        additional: So many more doses follow, `interval` apart.
        steady_state: 1 replaces the state by that of this dose given every `interval` for ever,
            and cancels what earlier doses have still to give. 2 adds that state instead. With a
            `rate` and no `amount`, it is the state under a constant infusion, which then stops.
        reset: First return to `y0`, and cancel what earlier doses have still to give.
        lag: A delay of the dose.
        bioavailability: A factor on the amount. An infusion keeps the `rate` or the `duration`
            that it was given.
        first_row: By default a row of `ts` at the very time of a dose sees the state before it.
            Rows from this index on see the state after it instead. Then NONMEM's rules hold for
            the rest: a row comes before an additional dose, but after a lagged one.
    """

    columns: dict[str, Any]
    parameters: dict[str, dict[Compartment, Any]]
    names: tuple[str, ...] = eqx.field(static=True)  # Of compartments, if they are not indices.

    def __init__(
        self,
        time: ArrayLike,
        amount: ArrayLike,
        compartment: Any = 0,
        duration: ArrayLike = 0.0,
        subject: ArrayLike | None = None,
        *,
        rate: ArrayLike = 0.0,
        additional: ArrayLike = 0,
        interval: ArrayLike = 0.0,
        steady_state: ArrayLike = 0,
        reset: ArrayLike = False,
        lag: ArrayLike = 0.0,
        bioavailability: ArrayLike = 1.0,
        first_row: ArrayLike | None = None,
    ) -> None:
        compartment, self.names, self.parameters = as_array(compartment), (), {}
        if compartment.dtype.kind in "UO":
            names, codes = np.unique(compartment.astype(str), return_inverse=True)
            compartment, self.names = codes.reshape(compartment.shape), tuple(names.tolist())
        given = {"time": time, "amount": amount, "compartment": compartment}
        given |= {"subject": subject, "first_row": first_row}
        self.columns = {name: _checked(name, x) for name, x in given.items() if x is not None}
        optional = {"duration": duration, "rate": rate, "interval": interval, "lag": lag}
        optional |= {"additional": additional, "steady_state": steady_state, "reset": reset}
        for name, value in (optional | {"bioavailability": bioavailability}).items():
            column = _checked(name, value)
            # A column that says nothing is left out, and costs nothing even when data are traced.
            if isinstance(column, jax.Array) or np.any(column != (name == "bioavailability")):
                self.columns[name] = column
        _check_together(self.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        """(doses,) or (subjects, doses)."""
        return np.broadcast_shapes((1,), *(np.shape(column) for column in self.columns.values()))

    @property
    def least_subjects(self) -> int:
        """How many subjects there must be, as far as can be seen."""
        subject = self.columns.get("subject")
        if subject is None or is_traced(subject):
            return self.shape[0] if len(self.shape) > 1 else 1
        return int(np.max(np.asarray(subject), initial=0)) + 1

    def with_parameters(
        self,
        *,
        lag: ByCompartment | None = None,
        bioavailability: ByCompartment | None = None,
        duration: ByCompartment | None = None,
        rate: ByCompartment | None = None,
    ) -> Self:
        """These doses, with the model's parameters for each compartment that has any.

        Each value is a number or, under `subject=`, has an entry for each subject. This is the
        cheap way to estimate them: a value for each dose costs a sensitivity for each dose.
        `duration` is for doses whose `rate` is -2, and `rate` for those whose `rate` is -1.
        """
        given = {"lag": lag, "bioavailability": bioavailability, "duration": duration, "rate": rate}
        parameters = dict(self.parameters)
        for name, values in given.items():
            if values is not None and not isinstance(values, Mapping):
                raise TypeError(f"`{name}` must map compartments to values, as in {name}={{0: x}}.")
            if values:
                new = {key: as_array(value) for key, value in values.items()}
                parameters[name] = parameters.get(name, {}) | new
        return eqx.tree_at(lambda doses: doses.parameters, self, parameters)


class Design(eqx.Module):
    """Times, subjects and doses in one object, which `solve` takes in the place of `ts`."""

    ts: Any
    subject: Any
    doses: Doses | None
    t0: Any  # For each subject. It holds unless `solve` is given another.


def _checked(name: str, value: Any) -> Any:
    column, whole = as_array(value), name not in QUANTITIES
    if isinstance(column, jax.Array):
        # These may be parameters, whose bad values are failures and not mistakes.
        if column.dtype.kind not in ("biu" if whole else "biuf"):
            raise TypeError(
                f"`{name}` of `Doses` must hold {'integers' if whole else 'real numbers'}."
            )
        return column
    if column.dtype.kind not in "biuf":
        raise TypeError(f"`{name}` of `Doses` must hold numbers, not {column.dtype}.")
    faults = {"is NaN or infinite": ~np.isfinite(column)}
    if whole:
        faults["is not a whole number below 2^31"] = (column != np.round(column * 1.0)) | (
            column >= 2.0**31
        )
    if name == "rate":
        faults["is negative, but neither -1 nor -2"] = (column < 0) & ~np.isin(
            column, [MODELLED_RATE, MODELLED_DURATION]
        )
    elif name not in ("time", "amount"):
        faults["is negative"] = column < 0
    if name == "steady_state":
        faults["is not 0, 1 or 2"] = column > 2
    for fault, where in faults.items():
        _refuse(where, f"`{name}` {fault}")
    return column.astype(np.int32) if whole else column * 1.0


def _check_together(columns: dict[str, Any]) -> None:
    shapes = {name: column.shape for name, column in columns.items() if column.ndim > 0}
    try:
        shape = np.broadcast_shapes(*shapes.values())
    except ValueError as error:
        raise ValueError(f"The arguments of `Doses` differ in length: {shapes}.") from error
    if len(shape) > 2 - ("subject" in columns):
        raise ValueError(
            "The arguments of `Doses` are vectors, or matrices of shape (subjects, doses) if there "
            f"is no `subject`, but their shapes are {shapes}."
        )

    def known(*names: str) -> list[Any] | None:
        values = [columns.get(name, 0) for name in names]
        return None if any(isinstance(value, jax.Array) for value in values) else values

    if values := known("rate", "duration"):
        _refuse((values[0] != 0) & (values[1] != 0), "there is both a `rate` and a `duration`")
    if values := known("additional", "interval"):
        _refuse(
            (values[0] > 0) & (values[1] == 0), "there are `additional` doses but no `interval`"
        )
    if values := known("steady_state", "interval", "amount", "rate"):
        steady, interval, amount, rate = values
        constant = (amount == 0) & (rate != 0)
        _refuse((steady > 0) & (interval == 0) & ~constant, "the `steady_state` has no `interval`")


def _refuse(where: Any, fault: str) -> None:
    if np.any(where):
        place = f" at entry {', '.join(map(str, np.argwhere(where)[0]))}" if np.ndim(where) else ""
        raise ValueError(f"In `Doses`{place}, {fault}.")
