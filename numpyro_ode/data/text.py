"""From a text file to a `Sheet`. We find the header and the decimal mark, and pandas parses."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from numpyro_ode.data.sheet import MISSING, REQUIRED, Sheet, canonical, renamed

_SPACES = r"\s+"
_LAST_HEADER_ROW = 1000
_LINE_END = re.compile(r"\r\n?")
_COMMENT = re.compile(r'^[ \t]*"?#(?!N/A).*', re.MULTILINE)


class Header(NamedTuple):
    row: int
    end: int  # Where the next line starts.
    separator: str
    names: list[str]


def read_sheet(
    source: Any, columns: Mapping[str, str], decimal: str | None, encoding: str
) -> Sheet:
    """The table in a file, whose rows are numbered as in a spreadsheet or an editor."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', not {decimal!r}.")
    try:
        text = source.read() if hasattr(source, "read") else Path(source).read_bytes()
        text = text if isinstance(text, str) else text.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"The file is not {encoding} text (see byte {error.start}). Save it as CSV in UTF-8, "
            "or name its encoding, as in `encoding='cp1252'` or `encoding='utf-16'`."
        ) from None
    header = _find_header(text, columns)
    body, comments = text[header.end :], 0
    if "#" in body:
        body, comments = _COMMENT.subn("", _LINE_END.sub("\n", body))
    decimal = decimal or _find_decimal(body, header)

    # Lines in the place of the header keep pandas' line numbers true. The last of them sets the
    # width, with one cell to spare for a trailing separator.
    width, mark = len(header.names), header.separator.replace(_SPACES, " ")
    data = ("\n" * (header.row - 1) + mark.join("0" * (width + 1)) + "\n" + body).encode()

    def parse(**options: Any) -> pd.DataFrame:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                io.BytesIO(data),
                sep=header.separator,
                header=None,
                skiprows=header.row - 1,
                skip_blank_lines=False,
                skipinitialspace=True,
                decimal=decimal,
                na_values=MISSING,
                keep_default_na=False,
                **options,
            )
        return frame.iloc[1:].set_axis(pd.RangeIndex(header.row + 1, header.row + len(frame)))

    try:
        frame = parse()
    except pd.errors.ParserError as error:
        raise ValueError(f"The rows do not fit the header's {width} columns. {error}") from None
    _refuse_width(frame.pop(width).notna(), "more", header)
    if header.separator == _SPACES and frame[width - 1].isna().any():
        # Between spaces a blank cell cannot be seen, and it would shift the rest of its row.
        cells = parse(dtype=object, na_filter=False, usecols=[0, width - 1])
        _refuse_width((cells[0] != "") & (cells[width - 1] == ""), "fewer", header)
    # pandas types each stretch of a long file by itself. IDs such as 1.1 and 1.10 differ as text.
    texts = [i for i, dtype in enumerate(frame.dtypes) if pd.api.types.is_object_dtype(dtype)]
    ids = frame[at := renamed(header.names, columns).index("ID")]
    if ids.dtype.kind == "f" and ((ids % 1 > 0) | (ids.abs() > 1e15)).any():
        texts.append(at)
    if texts:
        frame[sorted(texts)] = parse(dtype=object, usecols=texts)
    sheet = Sheet(frame.set_axis(header.names, axis=1), columns, decimal)
    sheet.comments += comments
    return sheet


def _find_header(text: str, columns: Mapping[str, str]) -> Header:
    """The first row that names the required columns. A comment counts if no other row does."""
    commented = None
    lines = itertools.islice(re.finditer(r"[^\r\n]*(\r\n?|\n|$)", text), _LAST_HEADER_ROW)
    for row, match in enumerate(lines, 1):
        line = match[0].rstrip("\r\n").removeprefix("\ufeff")[:100_000]
        for separator in (",", ";", "\t", "|", _SPACES):
            names = _split(line, separator)
            if set(REQUIRED) <= set(renamed(names, columns)):
                if not _COMMENT.match(line):
                    return Header(row, match.end(), separator, names)
                commented = Header(row, match.end(), separator, names)
                break
    if commented is None:
        wanted = {canonical(role): name for role, name in columns.items()}
        raise ValueError(
            f"No row names the columns {' and '.join(wanted.get(n, n) for n in REQUIRED)}. The "
            f"file begins {text[:80]!r}. If they have other names, pass "
            "`columns={'ID': name, 'TIME': name}`."
        )
    return commented


def _split(line: str, separator: str) -> list[str]:
    if separator == _SPACES:
        line, separator = " ".join(line.lstrip(" \t#@").split()), " "
    elif separator == "\t" and "\t\t" in line.strip():  # These tabs only align.
        return []
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_decimal(body: str, header: Header) -> str:
    """A comma if a cell shows it. Where it may as well mark thousands, the user must say."""

    def find(number: str) -> re.Match | None:
        if header.separator == ",":
            return re.search(f'"-?{number}"', body)
        return re.search(rf'(?<![^\s;|"])-?{number}(?![^\s;|"])', body)

    thousands = r"[1-9]\d{0,2}%s\d{3}"
    if ('"' if header.separator == "," else ",") in body and (cell := find(r"\d*,\d+")):
        if find(rf"(?!{thousands % ','}\b)\d*,\d+([eE][+-]?\d+)?"):
            return ","
    elif (
        header.separator != ";"
        or find(rf"(?!{thousands % r'\.'}\b)\d*\.\d+")
        or not (cell := find(thousands % r"\."))
    ):
        return "."
    *above, line = _LINE_END.sub("\n", body[: cell.start()]).split("\n")
    row = header.row + 1 + len(above)
    column = header.names[min(len(_split(line + "0", header.separator)), len(header.names)) - 1]
    raise ValueError(
        f"In row {row}, column {canonical(column)}, {cell[0]} may have a decimal mark or a "
        "separator of thousands. Pass `decimal=','` or `decimal='.'`, or remove the separators."
    )


def _refuse_width(rows: pd.Series, than: str, header: Header) -> None:
    if rows.any():
        raise ValueError(
            f"In row {rows.idxmax()} there are {than} cells than the {len(header.names)} "
            f"columns that row {header.row} names. Write `.` for a missing value, and quote any "
            "cell that holds the separator."
        )
