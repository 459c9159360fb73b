"""A column that is no part of the schedule, kept only at the rows where it changes."""

from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from numpyro_ode.data.records import Clock
from numpyro_ode.data.sheet import Label, Sheet
from numpyro_ode.ode import Piecewise

_MOST_KNOTS = 10_000_000


class Covariate(eqx.Module):
    """The first and last of each run of equal values; or, if constant, one for each subject.

    Only `values` is ever traced, so all that is known of them is in the other fields.
    """

    records: Int[np.ndarray, " kept"]  # Places among the rows, once those are grouped by subject.
    values: Any  # Numbers, or indices of `labels`.
    is_change: Bool[np.ndarray, " kept"]
    labels: tuple[Label, ...] = eqx.field(static=True, default=())
    # What is wrong with a column matters only if it is used.
    fault: str = eqx.field(static=True, default="")

    @classmethod
    def read(cls, sheet: Sheet, name: str, clock: Clock) -> Self:
        values, is_text = sheet.parse(name)
        is_known = np.isfinite(values)
        if sheet.is_categorical(name) or np.count_nonzero(is_text) > np.count_nonzero(is_known):
            codes, labels = sheet.labels(name)
            return cls.of(codes, codes >= 0, clock, labels=tuple(labels))
        fault = ""
        if is_text.any():
            fault = (
                f"{sheet.describe(is_text, name)} is not a number, unlike most of the column. "
                "Correct it. If these are labels, pass a frame in which they are a `category`."
            )
        return cls.of(values, is_known, clock, fault=fault)

    @classmethod
    def of(cls, values: np.ndarray, is_known: np.ndarray, clock: Clock, **static: Any) -> Self:
        values, records, firsts = values[clock.order], None, clock.starts
        if not is_known.all():
            records = np.flatnonzero(is_known[clock.order])
            values, firsts = values[records], np.searchsorted(records, clock.starts)
        is_first = np.zeros(len(values) + 1, bool)
        is_first[firsts] = True
        is_change = is_first.copy()
        is_change[1:-1] |= values[1:] != values[:-1]
        kept = np.flatnonzero(is_change[:-1] | (is_change[1:] & ~is_first[1:]))
        places = kept if records is None else records[kept]
        return cls(places, values[kept], is_change[kept], **static)

    def counts(self, starts: np.ndarray) -> Int[np.ndarray, " subjects"]:
        """How many values each subject has."""
        return np.diff(np.searchsorted(self.records, starts))

    def at(self, records: np.ndarray, subject: np.ndarray, starts: np.ndarray) -> Any:
        """The last value up to each record, or else its subject's first."""
        first = np.searchsorted(self.records, starts[subject])
        last = np.searchsorted(self.records, records, side="right") - 1
        values = self.values[np.minimum(np.maximum(first, last), len(self.records) - 1)]
        if not self.labels:
            return values
        is_text = any(isinstance(label, str) for label in self.labels)
        return np.array(self.labels, str if is_text else int)[values]

    def piecewise(self, times: Float[Any, " rows"], starts: np.ndarray, between: str) -> Piecewise:
        """With a row for each subject, each of whom must have a value."""
        used = np.flatnonzero(self.is_change | (between == "linear"))
        records = self.records[used]
        bounds = np.searchsorted(records, starts)
        counts = np.diff(bounds)[:, None]
        if counts.max() * len(counts) > _MOST_KNOTS:
            raise ValueError(
                f"One subject's covariate changes {counts.max():,} times, and for {len(counts):,} "
                f"subjects that is past the limit of {_MOST_KNOTS:,}."
            )
        knots = np.arange(counts.max())
        index = bounds[:-1, None] + np.minimum(knots, counts - 1)
        since = np.maximum(records[index] - (between == "next"), starts[:-1, None])
        padding = np.where(knots < counts, 0, np.inf)
        return Piecewise(
            times[since] + padding, self.values[used[index]], linear=between == "linear"
        )
