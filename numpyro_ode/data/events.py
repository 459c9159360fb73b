"""`Events`: a study's observations, doses and covariates, as a model uses them."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from numpyro_ode.data.covariates import Covariate
from numpyro_ode.data.sheet import Label, as_label, canonical
from numpyro_ode.ode import Design, Doses, Piecewise
from numpyro_ode.ode.dosing.doses import ByCompartment
from numpyro_ode.ode.dosing.events import MODELLED_DURATION, MODELLED_RATE
from numpyro_ode.ode.inputs import as_array, is_traced

_MOST_ROWS = 10_000_000


class Records(NamedTuple):
    """All the rows of the table, grouped by subject."""

    times: Float[Any, " records"]
    starts: Int[np.ndarray, " subjects+1"]
    of_rows: Int[np.ndarray, " rows"]
    of_doses: Int[np.ndarray, " doses"] | None
    shift: Covariate


class Events(Design):
    """What `read_events` returns. `odeint` takes it in the place of `ts`, `subject` and `doses`.

    `ts`, `subject`, `time`, `dv`, `cens` and `row` have an entry for each observation, in the
    table's order. `t0` has each subject's first time.
    """

    time: Float[Any, " rows"]
    """As the table has it. Where it starts again after a reset, `ts` runs on."""
    dv: Float[Any, " rows"]
    """NaN in a table that only says when to look."""
    cens: Int[np.ndarray, " rows"]
    """1 if the true value is below `dv`, -1 if it is above, and otherwise 0."""
    row: Int[np.ndarray, " rows"]
    """The row of the file, from 1, or the position in the frame, from 0."""
    _endpoint: Int[np.ndarray, " rows"]
    _records: Records
    _covariates: dict[str, Covariate]
    ids: tuple[Label, ...] = eqx.field(static=True)
    """Of the subjects, in the order of their first appearance."""
    endpoints: tuple[Label, ...] = eqx.field(static=True)
    """The observations' values of DVID, or else of CMT."""
    has_data: bool = eqx.field(static=True)
    left_out: tuple[tuple[str, int], ...] = eqx.field(static=True)
    """How many rows of each kind are neither observations nor doses nor resets."""

    @property
    def n_subjects(self) -> int:
        return len(self.ids)

    @property
    def dose_subject(self) -> Int[np.ndarray, " doses"]:
        """The subject of each row that doses or resets."""
        return np.searchsorted(self._records.starts, self._dose_records(), side="right") - 1

    def endpoint(self, label: Label) -> Bool[np.ndarray, " rows"]:
        """Which observations are of this endpoint."""
        if (label := as_label(label)) in self.endpoints:
            return self._endpoint == self.endpoints.index(label)
        if self.has_data or not self.endpoints:
            known = f"it has {list(self.endpoints)}" if self.endpoints else "add a column DVID"
            raise ValueError(f"The table has no endpoint {label!r}: {known}.")
        return np.zeros(len(self._endpoint), bool)

    def covariate(
        self,
        name: str,
        at: Literal["subject", "observation", "dose"] = "subject",
        *,
        missing: Any = None,
    ) -> Any:
        """A column's value for each subject, each observation, or each row that doses or resets.

        A row without a value takes the subject's last, or else the first. A subject who has none
        is an error, unless `missing` is given to stand in. Text comes as an array of strings.
        """
        covariate, starts = self._covariate(name, missing is None), self._records.starts
        counts = covariate.counts(starts)
        if at == "subject":
            if counts.max() > 1:
                raise ValueError(
                    f"Column {name} varies within subject {self.ids[np.argmax(counts > 1)]!r}. "
                    f"Use `piecewise({name!r})` in `rhs`, or `at='observation'` or `at='dose'`."
                )
            records, subject = starts[:-1], np.arange(self.n_subjects)
        elif at == "observation":
            records, subject = self._records.of_rows, self.subject
        elif at == "dose":
            records, subject = self._dose_records(), self.dose_subject
        else:
            raise ValueError(f"`at` must be 'subject', 'observation' or 'dose', not {at!r}.")
        if not counts.any():
            return np.ones(len(subject)) * missing
        values = covariate.at(records, subject, starts)
        return values if counts.all() else _where(counts[subject] > 0, values, missing)

    def piecewise(
        self, name: str, between: Literal["next", "previous", "linear"] = "next"
    ) -> Piecewise:
        """A column as a function of time for each subject. Pass it in `args`; call it in `rhs`.

        Between two rows it has the value of the "next", as in NONMEM, or of the "previous", as in
        nlmixr2 and Monolix, or it is "linear" between the rows that have values.
        """
        if between not in ("next", "previous", "linear"):
            raise ValueError(f"`between` must be 'next', 'previous' or 'linear', not {between!r}.")
        covariate = self._covariate(name, True)
        if covariate.labels:
            raise TypeError(f"Column {name} holds labels. For use in `rhs`, code them as numbers.")
        return covariate.piecewise(self._records.times, self._records.starts, between)

    def shift(self) -> Piecewise:
        """What was added where time started again: the table's time is `t - shift(t)`."""
        return self._records.shift.piecewise(self._records.times, self._records.starts, "previous")

    def with_parameters(
        self,
        *,
        lag: ByCompartment | None = None,
        bioavailability: ByCompartment | None = None,
        duration: ByCompartment | None = None,
        rate: ByCompartment | None = None,
    ) -> Self:
        """This table with the model's ALAG, F, D and R by compartment, as `Doses` takes them."""
        if self.doses is None:
            return self
        doses = self.doses.with_parameters(
            lag=lag, bioavailability=bioavailability, duration=duration, rate=rate
        )
        if self.has_data and not doses.names and not is_traced(doses.columns["compartment"]):
            dosed = set(np.unique(np.asarray(doses.columns["compartment"])).tolist())
            for name, values in doses.parameters.items():
                for index in dosed - set(values):
                    if index + 1 in set(values) - dosed:
                        raise ValueError(
                            f"`{name}` is for index {index + 1} of the state, which gets no dose. "
                            f"CMT {index + 1} is index {index}: give that a `{name}`."
                        )
        return dataclasses.replace(self, doses=doses)

    def with_dose_parameters(
        self,
        *,
        lag: ArrayLike | None = None,
        bioavailability: ArrayLike | None = None,
        duration: ArrayLike | None = None,
        rate: ArrayLike | None = None,
    ) -> Self:
        """The same with a value for each row that doses or resets. Each costs a sensitivity."""
        shape = self._dose_records().shape
        if self.doses is None:
            return self
        columns = dict(self.doses.columns)
        given = {"lag": lag, "bioavailability": bioavailability, "duration": duration, "rate": rate}
        for name, value in given.items():
            if value is None:
                continue
            if (value := as_array(value) * 1.0).shape not in ((), shape):
                raise ValueError(
                    f"`{name}` needs an entry for each of the {shape[0]} dose rows, but its shape "
                    f"is {value.shape}. Index a subject's value by `dose_subject`."
                )
            if name in ("lag", "bioavailability"):
                columns[name] = value
            elif "rate" in columns:
                code = MODELLED_RATE if name == "rate" else MODELLED_DURATION
                asked = columns["rate"] == code
                columns["rate"] = _where(asked, 0.0, columns["rate"])
                # NaN is a failure, where a bolus or one of the codes would be a wrong answer.
                value = _where(value > 0, value, np.nan)
                columns[name] = _where(asked, value, columns.get(name, 0.0))
        return dataclasses.replace(
            self, doses=eqx.tree_at(lambda d: d.columns, self.doses, columns)
        )

    def at(self, times: ArrayLike | None = None, *, doses: Doses | None = None) -> Self:
        """The same subjects, with each endpoint read at new times and no data, for `predict`.

        Args:
            times: On the clock of `ts`. Those before a subject's start are left out. By default
                they cover each subject's own rows finely enough to draw a curve.
            doses: A regimen that replaces the table's. Subjects then start with its first dose or
                the first of `times`, if that is before their first row.
        """
        records, t0 = self._records, np.asarray(self.t0)
        if times is None and doses is not None:
            raise ValueError("A new regimen needs `times`.")
        if times is not None:
            times = np.sort(np.asarray(times, float), axis=None)
            if not times.size or not np.isfinite(times).all():
                raise ValueError("`times` must hold at least one time, and no NaN or infinity.")
            if doses is not None:
                t0 = np.minimum(t0, min(np.min(np.asarray(doses.columns["time"])), times[0]))
        points = self._points() if times is None else len(times)
        copies = max(len(self.endpoints), 1)
        if (size := points * copies * self.n_subjects) > _MOST_ROWS:
            raise ValueError(f"That makes {size:,} rows, and the limit is {_MOST_ROWS:,}.")

        grids, before = [], []
        for i, own in enumerate(np.split(np.asarray(records.times), records.starts[1:-1])):
            grid = np.union1d(np.linspace(own[0], own[-1], points), own) if times is None else times
            grids.append(np.repeat(grid[grid >= t0[i]], copies))
            before.append(np.searchsorted(own, grids[-1]))
        ts, passed = np.concatenate(grids), np.concatenate(before)
        subject = np.repeat(np.arange(self.n_subjects, dtype=np.int32), list(map(len, grids)))
        start, end = records.starts[subject], records.starts[subject + 1]
        shift = records.shift.at(start + np.maximum(passed - 1, 0), subject, records.starts)
        records = records._replace(of_rows=np.minimum(start + passed, end - 1))
        if doses is not None:
            records = records._replace(of_doses=None)
        elif (doses := self.doses) is not None:
            # Complex numbers sort by subject and then by time. A row precedes a dose at its time.
            moments = doses.columns.get("subject", 0) + 1j * np.asarray(doses.columns["time"])
            first_row = np.searchsorted(subject + 1j * ts, moments, side="right").astype(np.int32)
            doses = eqx.tree_at(
                lambda d: d.columns, doses, doses.columns | {"first_row": first_row}
            )
        return dataclasses.replace(
            self,
            ts=ts,
            subject=subject,
            doses=doses,
            t0=t0,
            time=ts - shift,
            dv=np.full(len(ts), np.nan),
            cens=np.zeros(len(ts), np.int8),
            row=np.full(len(ts), -1),
            _endpoint=np.arange(len(ts)) % copies,
            _records=records,
            has_data=False,
            left_out=(),
        )

    def __repr__(self) -> str:
        counts = [("subjects", self.n_subjects)]
        counts += [("observations" if self.has_data else "times", len(self.subject))]
        counts += [("dose and reset rows", self.doses.shape[-1] if self.doses else 0)]
        parts = [f"{what}: {count:,}" for what, count in (*counts, *self.left_out)]
        for what, names in (("endpoints", self.endpoints), ("covariates", self._covariates)):
            parts += [f"{what}: {' '.join(map(str, names))}"] if names else []
        return f"Events({', '.join(parts)})"

    def _covariate(self, name: str, is_needed: bool) -> Covariate:
        if (covariate := self._covariates.get(canonical(name))) is None:
            raise ValueError(f"The table has no covariate {name}, only {list(self._covariates)}.")
        if covariate.fault:
            raise ValueError(covariate.fault)
        if is_needed and not (counts := covariate.counts(self._records.starts)).all():
            raise ValueError(
                f"Subject {self.ids[np.argmin(counts)]!r} has no value in column {name}. Fill it "
                "in, or give `covariate` a value to stand in, as in `missing=70`."
            )
        return covariate

    def _dose_records(self) -> np.ndarray:
        if self._records.of_doses is None:
            raise ValueError("These doses have no rows. Write the new regimen as a table instead.")
        return self._records.of_doses

    def _points(self) -> int:
        if self.doses is None:
            return 200
        columns, shape = self.doses.columns, self.doses.shape[-1:]
        subject = np.broadcast_to(columns.get("subject", 0), shape)
        counts = np.bincount(subject, np.ones(shape) + columns.get("additional", 0))
        return int(np.clip(24 * counts.max(), 200, 1000))


def _where(*arrays: Any) -> Any:
    """Concrete data stay in NumPy, so that they can still be checked."""
    is_concrete = all(isinstance(array, np.ndarray) or np.isscalar(array) for array in arrays)
    return (np if is_concrete else jnp).where(*arrays)
