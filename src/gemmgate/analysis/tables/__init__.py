"""A run's summary tables: the `tables` of its JSON."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import cast

import polars as pl

from gemmgate.analysis.quality import quality_remarks, run_summary
from gemmgate.model.run import Run
from gemmgate.model.settings import Settings

Builder = Callable[[Run, Settings], Mapping[str, pl.DataFrame]]

#: (sample table, module). A run that has the table gets what the module's `tables` returns.
#: Each builder sees the tables made so far in `run.tables`, and may replace one of them.
_BUILDERS = (
    ("step_times", "tables.timeline"),
    ("calls", "tables.gemms"),
    ("kernel_totals", "tables.kernels"),
    ("collective_calls", "tables.collectives"),
    ("comms", "tables.variance"),
    ("step_times", "tables.configs"),
    ("bench_results", "tables.bench"),
    ("checks", "tables.checks"),
    ("tuning", "tables.tuning"),
    ("counters", "counters"),
)


def summarize(run: Run, settings: Settings | None = None) -> Run:
    """`run` with its tables, its summary and the warnings that follow from its samples."""
    settings = settings or Settings()
    run = replace(run, tables={}, remarks=())
    for sample, name in _BUILDERS:
        if sample in run.samples:
            module = import_module(f"gemmgate.analysis.{name}")
            made = cast(Builder, module.tables)(run, settings)
            run = replace(run, tables={**run.tables, **{n: _plain(t) for n, t in made.items()}})
            if hasattr(module, "remarks"):
                run = replace(run, remarks=(*run.remarks, *module.remarks(run, settings)))
    if run.failed:
        run = replace(run, tables={**run.tables, "failures": _plain(run.samples["failures"])})
    run = replace(run, summary=run_summary(run))
    return replace(run, remarks=(*quality_remarks(run), *run.remarks))


def _plain(table: pl.DataFrame) -> pl.DataFrame:
    """Categoricals save memory in samples, but would surprise the user of a table."""
    return table.with_columns(pl.selectors.categorical().cast(pl.String))
