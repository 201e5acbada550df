"""Reads CSV, JSON, Parquet and XLSX files as plain tables of exact values."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import polars as pl

from gemmgate.model.errors import GemmgateError, file_error
from gemmgate.readers import tabular
from gemmgate.readers.text import read_text

SUFFIXES = (".csv", ".tsv", ".json", ".parquet", ".xlsx")
#: Numbers are decimals, so that a nanosecond timestamp keeps every digit.
Value = Decimal | str | bool | None

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d{1,4})?|nan|inf(inity)?)", re.I)
_LINES_TO_FIND_HEADER = 30


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[dict[str, Value]]


def read_tables(path: Path) -> dict[str, Table]:
    """The file's tables by name: a sheet's, a place in the JSON, or "" for the only one."""
    readers = {".json": _json, ".parquet": _parquet, ".xlsx": _workbook}
    try:
        return readers.get(path.suffix.lower(), _delimited)(path)
    except GemmgateError:
        raise
    except Exception as error:  # each library has its own errors for a damaged file
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise file_error(path, f"cannot be read as {path.suffix[1:].upper()}: {reason}") from error


def _value(cell: Any) -> Value:
    if cell is None or isinstance(cell, bool | str | Decimal):
        return cell
    return Decimal(repr(cell)) if isinstance(cell, int | float) else str(cell)


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Value]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list):
        yield f"{name}.length", Decimal(len(value))
        for index, item in enumerate(value):
            yield from _flat(item, f"{name}[{index}]")
    else:
        yield name or "value", _value(value)


def _from_records(records: Iterable[Any], columns: Iterable[str] = ()) -> Table:
    rows = [dict(_flat(record)) for record in records]
    return Table(list(dict.fromkeys(name for row in rows for name in row)) or list(columns), rows)


def _json(path: Path) -> dict[str, Table]:
    """Each list of objects is a table. Whatever else there is makes one more, of one row."""
    tables: dict[str, Table] = {}

    def without_tables(value: Any, name: str) -> Any:
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            tables[name] = _from_records(value)
            return {}
        if isinstance(value, dict):
            return {k: without_tables(v, f"{name}.{k}" if name else k) for k, v in value.items()}
        return value

    document = json.loads(read_text(path), parse_float=Decimal, parse_constant=Decimal)
    if isinstance(document, dict) and {"format", "warnings", "origin"} <= document.keys():
        del document["origin"]  # gemmgate's note of where and when it ran
    if (rest := _from_records([without_tables(document, "")])).columns:
        tables[""] = rest
    return tables


def _parquet(path: Path) -> dict[str, Table]:
    frame = pl.read_parquet(path.read_bytes())
    return {"": _from_records(frame.iter_rows(named=True), frame.columns)}


def _workbook(path: Path) -> dict[str, Table]:
    import openpyxl

    tables = {}
    with path.open("rb") as file:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some writers state a wrong size
            lines = [row for row in sheet.iter_rows(values_only=True) if _filled(row)]
            enough = _header_width(_filled(row) for row in lines[:_LINES_TO_FIND_HEADER])
            top = next((i for i, row in enumerate(lines) if _filled(row) >= enough), 0)
            width = max(map(len, lines), default=0)
            header, *rows = [(*row, *[None] * (width - len(row))) for row in lines[top:]] or [()]
            names = _distinct([str(cell if cell is not None else "").strip() for cell in header])
            records = [dict(zip(names, map(_value, row), strict=True)) for row in rows]
            tables[sheet.title] = Table(names, records)
    return tables


def _filled(cells: Iterable[Any]) -> int:
    return sum(cell not in (None, "") for cell in cells)


def _header_width(widths: Iterable[int]) -> int:
    """A title is narrower than the table. A header may leave the index column unnamed."""
    widest = max(widths, default=1)
    return max(widest - 1, min(widest, 2))


def _distinct(names: Sequence[str]) -> list[str]:
    return [n if n and n not in names[:i] else f"{n}#{i + 1}" for i, n in enumerate(names)]


def _delimited(path: Path) -> dict[str, Table]:
    text = read_text(path)
    lines = [line for line in text.split("\n") if line.strip(" \t,;|")][:_LINES_TO_FIND_HEADER]
    if not lines:
        return {"": Table([], [])}
    widths = {
        s: [_filled(tabular.split_line(line, s)) for line in lines] for s in tabular.SEPARATORS
    }
    # The right separator splits the header as well as the rows, which a decimal comma does not.
    separator = max(widths, key=lambda s: (sum(w > 1 for w in widths[s]), max(widths[s])))
    usual = sorted(widths[separator])[len(lines) // 2]
    enough = _header_width([usual])
    frame, layout = tabular.scan_table(path, lambda cells: _filled(cells) >= enough, "a table")
    cells = tabular.collect(frame, path)
    mark = tabular.decimal_mark((c for column in cells for c in column), layout.separator, path)
    numbers = cells.select(
        tabular.number(pl.col(f"^{re.escape(n)}$"), mark).alias(n) for n in cells.columns
    )
    rows = [
        {
            name: _cell(text, number, mark)
            for name, text, number in zip(cells.columns, *pair, strict=True)
        }
        for pair in zip(cells.iter_rows(), numbers.iter_rows(), strict=True)
    ]
    return {"": Table(cells.columns, rows)}


def _cell(text: str | None, number: float | None, mark: str) -> Value:
    if text is None:
        return None
    if (mark == "." or "." not in text) and _NUMBER.fullmatch(plain := text.replace(mark, ".")):
        return Decimal(plain)
    if number is not None:
        return _value(number)
    return {"true": True, "false": False}.get(text.lower(), text)
