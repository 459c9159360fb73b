"""The dose rows of a table, as `Doses`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from numpyro_ode.data.records import Kinds
from numpyro_ode.data.sheet import Sheet, as_label
from numpyro_ode.ode import Doses
from numpyro_ode.ode.dosing.events import MODELLED_DURATION, MODELLED_RATE
from numpyro_ode.ode.dosing.tables import MOST_DOSES

type Compartments = Sequence[str] | Mapping[int | str, int | str] | None


def read_doses(
    sheet: Sheet,
    kinds: Kinds,
    subject: Int[np.ndarray, " rows"],
    time: Float[np.ndarray, " rows"],
    compartments: Compartments,
) -> Doses | None:
    """One entry for each row that doses or resets."""
    rows = np.flatnonzero(kinds.doses | kinds.resets)
    compartment = _read_compartments(sheet, kinds, rows, compartments)
    if not len(rows):
        return None
    doses = kinds.doses[rows]

    def refuse(where: np.ndarray, name: str, fault: str) -> None:
        if where.any():
            sheet.refuse(np.isin(np.arange(len(sheet)), rows[where & doses]), name, fault)

    def column(name: str) -> np.ndarray:
        """A column that the table lacks is one zero, and so costs nothing."""
        values = sheet.amounts(name)[rows] * doses if name in sheet else np.zeros(())
        refuse((values < 0) & (name != "RATE"), name, "is negative.")
        return values

    amount, rate, duration, interval, additional = map(column, ("AMT", "RATE", "DUR", "II", "ADDL"))
    steady = sheet.codes("SS", (0, 1, 2, 3))[rows] if "SS" in sheet else np.zeros((), int)
    steady = np.where(steady == 3, 1, steady)  # They differ only in where NONMEM's search starts.
    constant = (steady > 0) & (amount == 0) & (rate != 0)
    if not amount.all():
        refuse(doses & np.isnan(sheet.parse("AMT")[0][rows]) & ~constant, "AMT", "is no dose.")
    modelled = np.isin(rate, [MODELLED_RATE, MODELLED_DURATION])
    refuse((rate < 0) & ~modelled, "RATE", "is negative, but neither -1 nor -2.")
    refuse(constant & (rate == MODELLED_DURATION), "RATE", "needs an amount.")
    refuse((rate > 0) & (amount == 0) & ~constant, "RATE", "needs an amount, or SS.")
    rate = np.where((rate == MODELLED_DURATION) & (duration > 0), 0, rate)
    if (both := (rate != 0) & (duration > 0)).any():
        clash = both & ~np.isclose(rate * duration, amount, rtol=1e-3, atol=0)
        refuse(clash, "DUR", "is not AMT / RATE. Give a rate or a duration.")
    refuse(additional != np.round(additional), "ADDL", "is not a whole number.")
    refuse((additional > 0) & (interval == 0), "II", "is no interval for the ADDL doses.")
    refuse((steady > 0) & (interval == 0) & ~constant, "II", "is no interval for a steady state.")

    owner, resets = subject[rows], kinds.resets[rows]
    counts = np.bincount(owner, 1 + additional if additional.ndim else None, subject.max() + 1)
    if counts.max() * len(counts) > MOST_DOSES:
        own = (owner == np.argmax(counts)) * (1 + additional)
        refuse(
            own == own.max(),
            "ADDL" if own.max() > 1 else "AMT",
            f"makes a schedule of {counts.max():,.0f} doses. The longest schedule times the number "
            f"of subjects ({len(counts):,}) may be {MOST_DOSES:,} at most. Use SS for long runs.",
        )
    return Doses(
        time[rows],
        amount,
        compartment,
        np.where(rate == 0, duration, 0),
        owner,
        rate=rate,
        additional=additional,
        interval=interval,
        steady_state=steady,
        reset=resets if resets.any() else False,
        first_row=np.cumsum(kinds.observes, dtype=np.int32)[rows],
    )


def _read_compartments(
    sheet: Sheet, kinds: Kinds, rows: np.ndarray, compartments: Compartments
) -> np.ndarray:
    """Where each of `rows` goes in the state: an index, or a key."""
    codes, labels = sheet.labels("CMT")
    codes, labels = codes + 1, [0, *labels]  # A missing one is 0, the default.
    off = np.array([str(label).startswith("-") for label in labels])
    if off.any():
        sheet.refuse(off[codes], "CMT", "turns a compartment off, which is not supported.")
    if kinds.coded_compartment.any():
        numbers = np.array([label if isinstance(label, int) else 0 for label in labels])[codes]
        coded = kinds.coded_compartment
        sheet.refuse((coded > 0) & (numbers > 0) & (coded != numbers), "CMT", "contradicts EVID.")
        is_blank = np.array([label == 0 for label in labels])[codes]
        codes = np.where((coded > 0) & is_blank, len(labels) - 1 + coded.astype(int), codes)
        labels += range(1, int(coded.max()) + 1)

    places = _places(compartments)
    found: dict[int, Any] = {}
    for code in pd.unique(codes[kinds.doses]).tolist():
        label, here = labels[code] or 1, kinds.doses & (codes == code)
        if places is not None and label not in places:
            sheet.refuse(here, "CMT", f"is compartment {label!r}, which `compartments` lacks.")
        if (
            places is None
            and isinstance(label, str)
            and not np.isnan(sheet.parse("CMT")[0][here][0])
        ):
            sheet.refuse(here, "CMT", "is not the number of a compartment.")
        found[code] = places[label] if places else label if isinstance(label, str) else label - 1
        if isinstance(found[code], str) != isinstance(next(iter(found.values())), str):
            sheet.refuse(here, "CMT", "mixes names with numbers. Name them all in `compartments`.")
    distinct = list(dict.fromkeys(found.values())) or [0]
    if len(distinct) == 1:
        return np.array(distinct[0])
    # A reset with no dose has no compartment, and any will do.
    return np.array([found.get(code, distinct[0]) for code in range(len(labels))])[codes[rows]]


def _places(compartments: Compartments) -> dict[int | str, int | str] | None:
    if compartments is None:
        return None
    if isinstance(compartments, Mapping):
        return {as_label(label): place for label, place in compartments.items()}
    if isinstance(compartments, str) or not all(isinstance(name, str) for name in compartments):
        raise TypeError(
            "`compartments` must list the names of CMT 1, 2 and so on, or map each CMT to a key "
            f"or an index of the state, but it is {compartments!r}."
        )
    return {key: name for cmt, name in enumerate(compartments, 1) for key in (cmt, name)}
