"""Puts the sections of a run's or a comparison's report together."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from gemmgate.model.comparison import Comparison
from gemmgate.model.run import Run
from gemmgate.reports.blocks import Report, Section
from gemmgate.reports.cells import counted
from gemmgate.reports.sections.findings import BADGES, headline

#: (table, module in `sections`), in the order shown. A module is used if a run has the table.
#: It defines `run_sections(run, full)`, `comparison_sections(comparison, full)` or both. `full`
#: is true for HTML; without it, a section gives no charts and only what fits a screen.
_SECTIONS = (
    ("failures", "failures"),
    ("checks", "checks"),
    ("tuning", "tuning"),
    ("bench", "bench"),
    ("configs", "sweep"),
    ("timeline", "timeline"),
    ("gemms", "gemms"),
    ("metrics", "counters"),
    ("collectives", "collectives"),
    ("variance", "variance"),
    ("kernels", "kernels"),
)


def compose(result: Run | Comparison, full: bool) -> Report:
    if isinstance(result, Run):
        sections = list(_sections([result], "run_sections", result, full))
        subtitle = describe(result)
        if result.failed:
            failures = counted(result.sample("failures")["case"].n_unique(), "case")
            return Report(
                "FAIL",
                "bad",
                f"{failures} failed ({result.label})",
                subtitle,
                sections,
                result.warnings,
            )
        return Report(None, "plain", result.label, subtitle, sections, result.warnings)

    from gemmgate.reports.sections import distributions, findings, provenance

    runs = [result.base, *result.candidates.values()]
    sections = list(findings.comparison_sections(result, full))
    if full:
        sections += distributions.comparison_sections(result)
    sections += _sections(runs, "comparison_sections", result, full)
    if full:
        sections.append(provenance.section(runs))
    names = f"{result.base.label} → {', '.join(result.candidates)}"
    subtitle = f"{names} · {describe(runs[-1], result.base)}"
    said = {mismatch.message for mismatch in result.mismatches}
    warnings = [notice for notice in result.warnings if notice.message not in said]
    return Report(*BADGES[result.verdict], headline(result), subtitle, sections, warnings)


def _sections(runs: list[Run], function: str, result: Any, full: bool) -> Iterator[Section]:
    for table, name in _SECTIONS:
        if any(table in run.tables and run.tables[table].height for run in runs):
            module = import_module(f"gemmgate.reports.sections.{name}")
            if hasattr(module, function):
                yield from (s for s in getattr(module, function)(result, full) if s.blocks)


def describe(run: Run, base: Run | None = None) -> str:
    """One line: what the run is, and how much of its time could be attributed."""
    summary = run.summary
    devices = " and ".join(summary.get("devices", ()))
    if base and (before := " and ".join(base.summary.get("devices", ()))) not in ("", devices):
        devices = f"{before} → {devices or 'unknown device'}"
    parts = ["SYNTHETIC DATA" if summary.get("synthetic") else "", devices]
    parts += [
        counted(count, noun)
        for noun in ("config", "repeat", "rank", "step")
        if (count := summary.get(f"{noun}s") or 0) > 1
    ]
    if run.kind == "trace" and (share := summary.get("attributed_share")) is not None:
        parts.append(f"{share:.0%} of compute time attributed to ops")
    return " · ".join(part for part in parts if part)
