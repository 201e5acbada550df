"""A report as plain data. Sections say what to show; each renderer escapes and lays it out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from gemmgate.model.run import Notice

#: How a column's values are written. `name` may be shortened; `change` and `share` are fractions.
Style = Literal[
    "text", "name", "status", "int", "number", "us", "lost", "change", "share", "percent", "bytes"
]
Tone = Literal["plain", "good", "bad", "warn", "quiet"]


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    style: Style = "text"


@dataclass(frozen=True)
class Table:
    """Columns that are absent or all null are left out, and so is a table without rows."""

    rows: pl.DataFrame
    columns: Sequence[Column]
    title: str | None = None
    limit: int | None = None  # rows shown; the rest are counted
    note: str | None = None  # a column whose text goes under the row's name


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Facts:
    """A few labelled figures."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Chart:
    """Plotly traces and layout, for HTML only.

    Every string in them is escaped, except a `hovertemplate`, which must hold no user text.
    """

    title: str
    data: Sequence[Mapping[str, Any]]
    layout: Mapping[str, Any]
    caption: str | None = None
    height: int = 320
    width: Literal["full", "half", "third"] = "full"


Block = Table | Text | Facts | Chart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Report:
    badge: str | None  # PASS, FAIL or CANNOT COMPARE
    tone: Tone
    headline: str
    subtitle: str
    sections: Sequence[Section]
    warnings: Sequence[Notice]
