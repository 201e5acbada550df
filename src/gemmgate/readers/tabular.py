"""Delimited tables as spreadsheets save them. Every reader of such a table goes through here.

Handled once: the separator, a `sep=` line, title rows, empty rows and columns, padding, the
header's letter case, encodings, decimal commas and thousands separators.
"""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from gemmgate.model.errors import file_error
from gemmgate.readers.source import CHUNK_BYTES
from gemmgate.readers.text import decode, read_text

SEPARATORS = (",", ";", "\t", "|")
_MAX_LINES_ABOVE_HEADER = 5000
_BLANKS = ("", "n/a", "na", "#n/a", "null", "none", "-")

#: Given a line's cells, each passed through `fold`, says whether the line is the header.
HeaderTest = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class Layout:
    separator: str
    header_line: int  # counted from 0
    columns: tuple[str, ...]


def fold(name: str) -> str:
    """A column name without its letter case, padding and choice of space or underscore."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def split_line(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def find_header(text: str, is_header: HeaderTest) -> Layout | None:
    """The first line that passes the test, under whichever separator makes it pass."""
    lines = text.split("\n", _MAX_LINES_ABOVE_HEADER)[:_MAX_LINES_ABOVE_HEADER]
    for number, line in enumerate(lines):
        if re.fullmatch(r"\"?sep=.\"?\s*", line, re.I):
            continue
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            cells = split_line(line, separator)
            if any(cells) and is_header([fold(cell) for cell in cells]):
                return Layout(separator, number, tuple(cells))
            if separator not in line:
                break
    return None


def scan_table(
    path: Path, is_header: HeaderTest, what: str, known: Iterable[str] = ()
) -> tuple[pl.LazyFrame, Layout]:
    """The table in a file, as trimmed strings, with empty cells null and empty rows dropped.

    Columns that `fold` to a `known` name get that name. A plain UTF-8 file is scanned where it
    lies, so memory follows the columns that the caller selects. Finish with `collect`.
    """
    source, start = _source(path)
    layout = find_header(start, is_header)
    if layout is None:
        raise file_error(path, f"has no header line of {what}")
    spelling = {fold(name): name for name in known}
    names: dict[str, None] = {}
    for index, cell in enumerate(layout.columns):
        name = spelling.get(fold(cell), cell)
        names[name if name and name not in names else f"#{index}"] = None
    frame = pl.scan_csv(
        source,
        has_header=False,
        separator=layout.separator,
        skip_lines=layout.header_line + 1,
        schema=dict.fromkeys(names, pl.String),
        truncate_ragged_lines=True,
        missing_columns="insert",
        encoding="utf8-lossy",
        raise_if_empty=False,
        glob=False,
    )
    kept = [name for name in names if not re.fullmatch(r"#\d+", name)]
    trimmed = pl.all().str.strip_chars()
    frame = frame.select(pl.selectors.by_name(kept))
    frame = frame.select(pl.when(trimmed != "").then(trimmed).name.keep())
    # A few columns are enough to tell an empty row, and the others can then stay unread.
    filled = pl.any_horizontal(pl.selectors.by_name(kept[:8]).is_not_null())
    return frame.filter(filled), layout


def collect(frame: pl.LazyFrame, path: Path) -> pl.DataFrame:
    try:
        return frame.collect(engine="streaming")
    except pl.exceptions.PolarsError as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise file_error(path, f"cannot be read as a table: {reason}") from error


def _source(path: Path) -> tuple[Path | bytes, str]:
    """What Polars should scan, and the start of its text."""
    try:
        with path.open("rb") as file:
            start = file.read(4 * CHUNK_BYTES)
    except OSError as error:
        raise file_error(path, f"cannot read: {error.strerror or error}") from error
    odd = not start.isascii() or b"\0" in start or b"\x1a" in start or b"\r\r" in start
    if not odd and start.count(b"\r") <= start.count(b"\r\n") + 1 and b"\n" in start:
        return path, decode(start)
    text = read_text(path)
    return text.encode(), text[: 4 * CHUNK_BYTES]


def decimal_mark(cells: Iterable[str | None], separator: str, path: Path) -> str:
    """Whether these numbers are written with a decimal point or a decimal comma.

    `1,234` fits both, so the other cells decide. Where none does, a comma-separated file is taken
    to use the point; in any other file the number is refused rather than guessed.
    """
    doubtful = None
    for cell in cells:
        text = re.sub(r"[\s'’]|^[-+−]|([eE][-+]?\d+)?%?$", "", cell or "")
        if not re.fullmatch(r"\d*[.,][\d.,]*\d", text):
            continue
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text) and "e" not in (cell or "").lower():
            doubtful = doubtful or (text if "," in text else None)
        elif re.fullmatch(r"(\d*|\d{1,3}(,\d{3})+)\.\d+|\d{1,3}(,\d{3}){2,}", text):
            return "."
        elif re.fullmatch(r"(\d*|\d{1,3}(\.\d{3})+),\d+|\d{1,3}(\.\d{3}){2,}", text):
            return ","
    if doubtful and separator != ",":
        raise file_error(
            path,
            f"the comma in {doubtful!r} could be a decimal comma or a thousands separator. "
            "Save the file with decimal points and no digit grouping",
        )
    return "."


def number(cell: pl.Expr, mark: str = ".") -> pl.Expr:
    """Text as Float64, or null where it is no number. Pair it with `is_blank` to find damage."""
    grouping = "," if mark == "." else r"\."
    grouped = cell.str.contains(rf"^[-+−]?\d{{1,3}}([{grouping}\s'’]\d{{3}})+([^\d,.]|\{mark}|$)")
    plain = pl.when(grouped).then(cell.str.replace_all(rf"[{grouping}\s'’]", "")).otherwise(cell)
    if mark == ",":
        plain = plain.str.replace(",", ".", literal=True)
    return plain.str.replace("−", "-", literal=True).cast(pl.Float64, strict=False)


def is_blank(cell: pl.Expr) -> pl.Expr:
    """Whether a cell says that there is no value."""
    return cell.is_null() | cell.str.to_lowercase().is_in(_BLANKS)
