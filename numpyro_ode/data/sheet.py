"""A table's cells by column, as numbers or labels, with errors that name the row and the column."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

MISSING = ("", ".", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
REQUIRED = ("ID", "TIME")

type Label = int | str

# A whole number as a program prints a float: 1.0, or NONMEM's 1.0000E+00.
_WHOLE = re.compile(r"-?\d+\.0*|-?\d(\.\d*)?[eE]\+\d\d")
_PLAIN = re.compile(r"0|-?[1-9]\d{0,17}")


def canonical(name: Any) -> str:
    """A column's name without case or padding. A header may be marked as a comment."""
    return str(name).strip().lstrip("\ufeff#@").strip().upper()


def renamed(names: Sequence[Any], columns: Mapping[str, str]) -> list[str]:
    """Each column's name once `columns` has given out the roles. One that lost its own has none."""
    roles = {canonical(name): canonical(role) for role, name in columns.items()}
    plain = map(canonical, names)
    return [roles.get(name, "" if name in roles.values() else name) for name in plain]


def as_label(value: Any) -> Label:
    """The label of a cell, which is the same whether it was stored as text or as a number."""
    text = unicodedata.normalize("NFC", str(value).strip())
    if _WHOLE.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return int(text) if _PLAIN.fullmatch(text) else text


class Sheet:
    """The rows of `frame` that hold anything. Its index is what messages call them."""

    def __init__(
        self, frame: pd.DataFrame, columns: Mapping[str, str], decimal: str = ".", word: str = "row"
    ) -> None:
        given = set(map(canonical, frame.columns))
        if absent := [name for name in columns.values() if canonical(name) not in given]:
            raise ValueError(f"`columns` names {absent}, but the table has {sorted(given)}.")
        names = renamed(list(frame.columns), columns)
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"The table has several columns named {twice[0]}. Keep one of them.")
        if absent := [name for name in REQUIRED if name not in names]:
            raise ValueError(
                f"The table has no column {absent[0]}, only {names}. If it has another name, "
                f"pass `columns={{'{absent[0]}': name}}`."
            )
        self._decimal, self._word = decimal, word
        self._columns = {name: frame.iloc[:, i] for i, name in enumerate(names) if name}
        self._amounts: dict[str, np.ndarray] = {}
        self._factors: dict[str, tuple] = {}
        self.index = frame.index
        self.comments = 0
        if "C" in self:  # The column by which NONMEM's users comment rows out.
            codes, labels = self.labels("C")
            marked = np.isin(codes, [i for i, label in enumerate(labels) if label in ("C", "c")])
            if set(labels) <= {"C", "c", 0}:
                self.comments = int(marked.sum())
                self._keep(~marked)
                del self._columns["C"]
        blank = np.flatnonzero(_is_missing(self._columns["TIME"]))
        for column in self._columns.values():
            blank = blank[_is_missing(column.iloc[blank])]
        if len(blank):
            self._keep(np.bincount(blank, minlength=len(self)) == 0)
        if not len(self):
            raise ValueError("The table has no rows, apart from its header and comments.")

    def __len__(self) -> int:
        return len(self.index)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def parse(self, name: str) -> tuple[Float[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
        """The numbers in a column, NaN elsewhere, and which cells hold something else."""
        column = self._columns.get(name)
        if column is None:
            return np.broadcast_to(np.nan, len(self)), np.zeros(len(self), bool)
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(float, na_value=np.nan)
            return values, np.isinf(values)
        codes, cells = self._factorized(name)
        cells = pd.Series([*map(str, cells), ""]).str.strip()
        text = (
            cells.str.replace("\N{MINUS SIGN}", "-")
            .str.upper()
            .replace({"TRUE": "1", "FALSE": "0"})
        )
        if self._decimal == ",":
            text = text.str.replace(".", "?").str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce").to_numpy(float)
        return values[codes], (~np.isfinite(values) & ~cells.isin(MISSING).to_numpy())[codes]

    def numbers(self, name: str, used: Any = True, remedy: str = "") -> Float[np.ndarray, " rows"]:
        """A column in which each `used` cell must be a number or missing."""
        values, is_other = self.parse(name)
        mark = "comma" if self._decimal == "," else "point"
        self.refuse(is_other & used, name, f"is not a number (with a decimal {mark}). {remedy}")
        return values

    def amounts(self, name: str) -> Float[np.ndarray, " rows"]:
        """A column in which a missing value means zero. It may not be written to."""
        if name not in self:
            return np.broadcast_to(np.int8(0), len(self))
        if name not in self._amounts:
            column = self._columns[name]
            if column.dtype == np.int64:
                self._amounts[name] = column.to_numpy()
            else:
                values = self.numbers(name)
                self._amounts[name] = np.where(np.isnan(values), 0, values)
        return self._amounts[name]

    def codes(self, name: str, allowed: Sequence[int]) -> Int[np.ndarray, " rows"]:
        """A column of flags, in which a missing value means zero."""
        if name not in self:
            return np.zeros(len(self), np.int8)
        values = self.amounts(name)
        self.refuse(is_none_of(values, allowed), name, f"is not one of {list(allowed)}.")
        return values.astype(np.int8)

    def labels(self, name: str) -> tuple[Int[np.ndarray, " rows"], list[Label]]:
        """Each cell's number, by first appearance and -1 if it is missing, and their labels."""
        if name not in self:
            return np.full(len(self), -1, np.int32), []
        codes, cells = self._factorized(name)
        if cells.dtype.kind == "i":
            return codes, cells.tolist()
        numbers: dict[Label, int] = {}
        merged = [
            -1 if text.strip() in MISSING else numbers.setdefault(as_label(text), len(numbers))
            for text in map(str, cells)
        ]
        return np.array([*merged, -1], np.int32)[codes], list(numbers)

    def is_categorical(self, name: str) -> bool:
        return isinstance(self._columns[name].dtype, pd.CategoricalDtype)

    def describe(self, where: Bool[np.ndarray, " rows"], name: str) -> str:
        """The first of the chosen cells of a column, as the start of a sentence."""
        row, more = int(np.argmax(where)), int(np.sum(where)) - 1
        cell = self._columns[name].iloc[row : row + 1] if name in self else pd.Series([None])
        text = "a missing value" if _is_missing(cell)[0] else repr(str(cell.iloc[0]).strip())
        if pd.api.types.is_numeric_dtype(cell) and cell.notna().all():
            text = f"{cell.iloc[0]:.12g}"
        others = f" (and in {more:,} more)" if more else ""
        return f"In {self._word} {self.index[row]}{others}, column {name}, {text}"

    def refuse(self, where: Bool[np.ndarray, " rows"], name: str, fault: str) -> None:
        if where.any():
            raise ValueError(f"{self.describe(where, name)} {fault}".strip())

    def _factorized(self, name: str) -> tuple[Int[np.ndarray, " rows"], np.ndarray]:
        if name not in self._factors:
            self._factors[name] = _factorize(self._columns[name])
        return self._factors[name]

    def _keep(self, rows: Bool[np.ndarray, " rows"]) -> None:
        chosen, self._factors = np.flatnonzero(rows), {}
        self._columns = {name: column.iloc[chosen] for name, column in self._columns.items()}
        self.index = self.index[chosen]


def _is_missing(column: pd.Series) -> Bool[np.ndarray, " rows"]:
    if pd.api.types.is_numeric_dtype(column):
        return column.isna().to_numpy()
    codes, cells = _factorize(column)
    return np.array([*(str(cell).strip() in MISSING for cell in cells), True])[codes]


def is_none_of(values: np.ndarray, allowed: Sequence[int]) -> Bool[np.ndarray, " rows"]:
    """For a few values this is several times faster than `np.isin`."""
    return np.logical_and.reduce([values != value for value in allowed])


def _factorize(column: pd.Series) -> tuple[Int[np.ndarray, " rows"], np.ndarray]:
    """`pd.factorize`, which hashes only the first of each run of equal cells."""
    if not isinstance(column.dtype, np.dtype | pd.StringDtype) or not len(column):
        codes, cells = pd.factorize(column)
        return codes.astype(np.int32), np.asarray(cells, object)
    values = np.asarray(column.array)
    if values.dtype.kind == "O":  # Some objects, such as `pd.NA`, cannot be compared.
        codes, cells = pd.factorize(values)
        return codes.astype(np.int32), cells
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    codes, cells = pd.factorize(values[starts])
    return np.repeat(codes.astype(np.int32), np.diff(starts, append=len(values))), cells
