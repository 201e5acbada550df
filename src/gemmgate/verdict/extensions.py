"""Verdicts on what is not a timed call: counters, tuning results, correctness checks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import cast

import polars as pl

from gemmgate.model.comparison import Finding
from gemmgate.model.run import Notice
from gemmgate.model.settings import Settings
from gemmgate.verdict.sides import Side


@dataclass(frozen=True)
class Extension:
    """`findings` replaces the findings that the judge was given. The caller fills in `run`."""

    findings: Sequence[Finding]
    tables: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    warnings: Sequence[Notice] = ()
    #: Reasons why this config cannot pass, which `--allow-mismatch` does not lift.
    mismatches: Sequence[Notice] = ()


#: Called for each config with the baseline, the candidate, and the findings so far.
Judge = Callable[[Side, Side, Sequence[Finding], Settings], Extension]

#: (sample table, module with a `judge`). It applies if both runs have the table.
_JUDGES = (("counters", "metrics"), ("tuning", "tuning"), ("checks", "checks"))


def judges(base: Side, new: Side) -> Iterator[Judge]:
    for table, module in _JUDGES:
        if table in base.run.samples and table in new.run.samples:
            yield cast(Judge, import_module(f"gemmgate.verdict.{module}").judge)
