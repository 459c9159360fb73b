"""Whose each row of a table is, when it happens, and what it is, by NONMEM's rules."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from numpyro_ode.data.sheet import Label, Sheet, is_none_of

OBSERVATION, DOSE, OTHER, RESET, RESET_AND_DOSE = range(5)

type Mask = Bool[np.ndarray, " rows"]


class Kinds(NamedTuple):
    """What each row is, in the table's order."""

    observes: Mask
    doses: Mask
    resets: Mask
    coded_compartment: Int[np.ndarray, " rows"]  # From one of rxode2's EVIDs, or else 0.
    dv: Float[np.ndarray, " rows"]
    notes: list[str]


class Clock(NamedTuple):
    """The rows, grouped by subject and otherwise in the table's order."""

    order: Int[np.ndarray, " rows"] | slice
    starts: Int[np.ndarray, " subjects+1"]
    time: Float[np.ndarray, " rows"]  # As written, in the table's order.
    shift: Float[np.ndarray, " rows"]  # What keeps it from going back, in the table's order.


def read_subjects(sheet: Sheet) -> tuple[Int[np.ndarray, " rows"], list[Label]]:
    subject, ids = sheet.labels("ID")
    sheet.refuse(subject < 0, "ID", "leaves the row without a subject. Fill it in.")
    if any(isinstance(name, str) for name in ids):
        plain = [str(name).casefold().lstrip("0") for name in ids]
        if twins := [name for name, count in Counter(plain).items() if count > 1]:
            first, second = [i for i, name in enumerate(plain) if name == twins[0]][:2]
            fault = f"may or may not be subject {ids[first]!r}. Spell them alike, or rename one."
            sheet.refuse(subject == second, "ID", fault)
    return subject, ids


def read_kinds(sheet: Sheet) -> Kinds:
    amount, rate = sheet.amounts("AMT"), sheet.amounts("RATE")
    coded = np.zeros(len(sheet), np.int8)
    if "EVID" in sheet:
        evid = sheet.amounts("EVID")
        if evid.max() > 100:
            # rxode2 writes a bolus into compartment n as 100 n + 1.
            bolus = (evid > 100) & (evid < 10_000) & (evid % 100 == 1)
            coded[bolus], evid = evid[bolus] // 100, np.where(bolus, DOSE, evid)
        fault = "is not 0, 1, 2, 3, 4 or rxode2's code for a bolus, such as 101."
        sheet.refuse(is_none_of(evid, range(5)), "EVID", fault)
        evid = evid.astype(np.int8)
    else:
        evid = ((amount != 0) | (rate != 0)).astype(np.int8)
    doses = (evid == DOSE) | (evid == RESET_AND_DOSE)
    for name in ("AMT", "RATE", "ADDL", "SS"):
        if name in sheet:
            fault = "belongs to a dose, but the row is none. Give a dose a row of its own (EVID 1)."
            sheet.refuse((sheet.amounts(name) != 0) & ~doses, name, fault)

    mdv, plain = sheet.parse("MDV")[0], evid == OBSERVATION
    observes = plain & (sheet.codes("MDV", (0, 1, 100, 101)) == 0)
    dv = sheet.numbers("DV", observes, "Below a limit, write the limit in DV and 1 in CENS.")
    has_dv, notes = ~np.isnan(dv), []
    if not (has_dv & plain).any():  # A design: the rows only say when to look.
        observes = observes if observes.any() else plain
    else:
        sheet.refuse(observes & ~has_dv & (mdv == 0), "DV", "contradicts MDV 0.")
        if (empty := observes & ~has_dv).any():
            notes.append(
                f"{sheet.describe(empty, 'DV')} makes the row no observation. Say so with MDV 1."
            )
        observes &= has_dv
    unused, remedy = ~plain & has_dv & (dv != 0), "Give an observation a row of its own."
    sheet.refuse(unused & (mdv == 0), "MDV", f"marks an observation, but the row is none. {remedy}")
    if (unused := unused & np.isnan(mdv)).any():
        if "EVID" not in sheet:
            sheet.refuse(
                unused, "DV", f"may or may not be observed, as the row has a dose. {remedy}"
            )
        notes.append(f"{sheet.describe(unused, 'DV')} is unused, as EVID is not 0. {remedy}")
    return Kinds(observes, doses, evid >= RESET, coded, dv, notes)


def read_clock(sheet: Sheet, subject: Int[np.ndarray, " rows"], resets: Mask) -> Clock:
    time = sheet.numbers(
        "TIME",
        remedy="Turn dates and clock times into elapsed time, and start a comment row with #.",
    )
    sheet.refuse(np.isnan(time), "TIME", "leaves the row without a time.")
    is_grouped = np.all(subject[1:] >= subject[:-1])
    order = slice(None) if is_grouped else np.argsort(subject, kind="stable")
    starts = np.searchsorted(subject[order], np.arange(subject.max() + 2, dtype=subject.dtype))
    for name in ("DATE", "DAT1", "DAT2", "DAT3"):
        if name in sheet and time.min() >= 0 and time.max() <= 24:
            day = sheet.labels(name)[0]
            fault = "is a new day, so TIME may be a time of day. Use elapsed time, and drop it."
            sheet.refuse((day >= 0) & (day != day[order][starts[:-1]][subject]), name, fault)

    grouped, shift = time[order], np.zeros(len(time))
    falls = np.concatenate([[False], grouped[1:] < grouped[:-1]])
    falls[starts[:-1]] = False
    if (back := np.flatnonzero(falls)).size:
        falls[order] = falls.copy()
        sheet.refuse(
            falls & ~resets,
            "TIME",
            "is before the subject's previous row. Sort each subject's rows by time; mark a new "
            "period with EVID 3 or 4; and give different subjects different IDs.",
        )
        # A round shift adds no rounding error, which could part a dose from a row at its time.
        fall = grouped[back - 1] - grouped[back]
        unit = 2.0 ** (np.floor(np.log2(fall)) - 4)
        shift[back] = (np.floor(fall / unit) + 1) * unit
        total = np.cumsum(shift)
        shift[order] = total - np.repeat(total[starts[:-1]], np.diff(starts))
    return Clock(order, starts, time, shift)
