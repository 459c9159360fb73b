"""`read_events`: from a file or a frame in NONMEM's layout to `Events`."""

import os
import warnings
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import pandas as pd

from numpyro_ode.data.covariates import Covariate
from numpyro_ode.data.dosing import Compartments, read_doses
from numpyro_ode.data.events import Events, Records
from numpyro_ode.data.records import Kinds, read_clock, read_kinds, read_subjects
from numpyro_ode.data.sheet import Label, Sheet
from numpyro_ode.data.text import read_sheet

# CMT and DVID are not here, since a model may want them as covariates too.
_SCHEDULE = ("ID", "TIME", "AMT", "EVID", "RATE", "DUR", "II", "ADDL", "SS", "DV", "MDV", "CENS")


def read_events(
    path_or_frame: str | os.PathLike | IO | pd.DataFrame | Mapping[str, Any],
    *,
    columns: Mapping[str, str] | None = None,
    compartments: Compartments = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Events:
    """Read a table of doses and observations, with NONMEM's columns, meanings and row order.

    ID and TIME are required. AMT, EVID, CMT, RATE, DUR, II, ADDL, SS, DV, MDV, DVID and CENS are
    understood, in any letter case, and every other column is a covariate.

    Args:
        path_or_frame: A text file, a data frame, or a dict of columns.
        columns: The table's own names for any of those, as in `{"DV": "conc"}`.
        compartments: The keys of a dict state that CMT 1, 2 and so on stand for; or a dict from
            each CMT to a key or a zero-based index. By default CMT 1 is index 0, and text is a key.
        decimal: "." or ",", for a file that doesn't show which it has.
        encoding: Of the file.
    """
    if isinstance(path_or_frame, pd.DataFrame | Mapping):
        frame = pd.DataFrame(path_or_frame)
        levels = [name for name in frame.index.names if name and name not in frame]
        flat = frame.reset_index(levels).reset_index(drop=True)
        sheet = Sheet(flat, columns or {}, decimal or ".", "the row at position")
    elif isinstance(path_or_frame, str | os.PathLike) or hasattr(path_or_frame, "read"):
        sheet = read_sheet(path_or_frame, columns or {}, decimal, encoding)
    else:
        kind = type(path_or_frame).__name__
        raise TypeError(f"`read_events` takes a path, a pandas frame or a dict, not a {kind}.")

    subject, ids = read_subjects(sheet)
    kinds = read_kinds(sheet)
    clock = read_clock(sheet, subject, kinds.resets)
    ts, rows = clock.time + clock.shift, np.flatnonzero(kinds.observes)
    doses = read_doses(sheet, kinds, subject, ts, compartments)
    endpoint, endpoints = _read_endpoints(sheet, kinds)
    cens = sheet.codes("CENS", (-1, 0, 1))[rows]
    for note in kinds.notes:
        warnings.warn(note, stacklevel=2)

    acts = np.flatnonzero(kinds.doses | kinds.resets)
    places = rows, acts
    if not isinstance(clock.order, slice):
        place = np.argsort(clock.order)
        places = place[rows], place[acts]
    shift = Covariate.of(clock.shift, np.ones(len(sheet), bool), clock)
    records = Records(ts[clock.order], clock.starts, *places, shift)
    left_out = {"other rows": len(sheet) - len(rows) - len(acts), "comments": sheet.comments}
    others = [name for name in sheet.names if name not in _SCHEDULE]
    return Events(
        ts=ts[rows],
        subject=subject[rows],
        doses=doses,
        t0=records.times[clock.starts[:-1]],
        time=clock.time[rows],
        dv=kinds.dv[rows],
        cens=cens,
        row=sheet.index[rows].to_numpy(),
        _endpoint=endpoint,
        _records=records,
        _covariates={name: Covariate.read(sheet, name, clock) for name in others},
        ids=tuple(ids),
        endpoints=tuple(endpoints),
        has_data=not np.isnan(kinds.dv[rows]).all(),
        left_out=tuple((what, count) for what, count in left_out.items() if count),
    )


def _read_endpoints(sheet: Sheet, kinds: Kinds) -> tuple[np.ndarray, list[Label]]:
    name = "DVID" if "DVID" in sheet else "CMT"
    codes, labels = sheet.labels(name)
    seen = codes[kinds.observes]
    used = [code for code in pd.unique(seen).tolist() if code >= 0]
    if len(used) > 1:
        sheet.refuse(kinds.observes & (codes < 0), name, "leaves the endpoint in doubt.")
    plain = [str(labels[code]).casefold() for code in used]
    if len(set(plain)) < len(plain):
        code = next(code for i, code in enumerate(used) if plain[i] in plain[:i])
        sheet.refuse(kinds.observes & (codes == code), name, "is also spelt in another case.")
    numbers = np.zeros(len(labels) + 1, np.int32)
    numbers[used] = np.arange(len(used))
    return numbers[seen], [labels[code] for code in used]
