"""The verdict on counter metrics, and what they say about a kernel that got slower."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from gemmgate.analysis.counters.catalog import Metric, all_metrics
from gemmgate.analysis.counters.values import Dispatches
from gemmgate.analysis.counters.wording import moved_words
from gemmgate.analysis.statistics import holm
from gemmgate.model.comparison import Finding
from gemmgate.model.counters import case_name
from gemmgate.model.errors import GemmgateError, unknown_name
from gemmgate.model.kernel_names import short_name
from gemmgate.model.run import Notice
from gemmgate.model.settings import KINDS, Settings
from gemmgate.verdict.cases import MIN_CALLS
from gemmgate.verdict.claims import ALPHA
from gemmgate.verdict.estimates import MAX_BLOCKS, Series
from gemmgate.verdict.extensions import Extension
from gemmgate.verdict.noise import Change, measure_change, run_noise
from gemmgate.verdict.sides import Side

_TIME = "duration_us"
_EXPLAINED_BY = 3
_KEY = ["kernel", "grid"]
_COLUMNS = ("metric", "unit", "base", "new", "change", "difference", "worse")
_THRESHOLDS = dict.fromkeys(("tolerance", "absolute"), pl.Float64)


@dataclass(frozen=True)
class _Move:
    """One metric of one kernel, on both sides."""

    metric: Metric
    row: Mapping[str, Any]
    gated: bool
    #: Relative to the larger side. None if the metric stayed within its thresholds.
    change: Change | None

    @property
    def case(self) -> str:
        return str(self.row["case"])

    @property
    def worsened(self) -> bool:
        return bool((self.row["difference"] > 0) == (self.metric.worse == "higher"))

    @property
    def p_value(self) -> float:
        return replace(self.change, log=abs(self.change.log)).p_slower if self.change else 1.0

    @property
    def thin(self) -> bool:
        return self.metric.timed and self.row["dispatches"] < MIN_CALLS

    @property
    def words(self) -> str:
        return moved_words(self.metric, self.row["base"], self.row["new"])


def judge(base: Side, new: Side, findings: Sequence[Finding], settings: Settings) -> Extension:
    sides = [Dispatches(s.table("counters"), s.table("machines"), settings) for s in (base, new)]
    metrics = {metric.name: metric for metric in sides[1].metrics}
    gates = _gates(metrics, settings)
    paired = _paired(sides[0], sides[1], metrics, findings)
    known = paired.drop_nulls(["base", "new"])
    moves = list(_moves(known, sides, metrics, gates, settings))
    slower = {c for f in findings if f.status == "regressed" for c in f.new_cases}
    proven = _proven(moves)
    own = [
        _finding(move, sure, move.case in slower, new.config, settings)
        for move, sure in zip(moves, proven, strict=True)
        if "metric" in settings.only and (move.gated or (sure and _worth_telling(move, slower)))
    ]
    statuses = {f.case: f.status for f in own}
    names = pl.format("{} of {}", "metric", "case")
    table = known.select(
        pl.lit(new.config).alias("config"),
        *_KEY,
        *_COLUMNS,
        moved=_beyond_thresholds(),
        status=names.replace_strict(statuses, default=None, return_dtype=pl.String),
    )
    blocked = [*_absent(paired, gates, settings), *_unreadable_times(base, new, settings)]
    if "metric" not in settings.only:
        blocked = [notice for notice in blocked if notice.code != "metric_absent"]
    return Extension([*_explained(findings, moves), *own], {"metrics": table}, (), blocked)


def _gates(metrics: Mapping[str, Metric], settings: Settings) -> set[str]:
    """The metrics that may fail the comparison. Time is not among them: it has its own rule."""
    known = all_metrics(settings)
    named = {*settings.gate_metrics, *(m.name for m in known.values() if m.gate)} - {"all"}
    for name in sorted(named):
        if name not in known:
            raise unknown_name("metric", name, ["all", *known])
        if known[name].worse is None:
            raise GemmgateError(
                f"{name} cannot gate, as neither direction is worse. "
                f'Set metrics.{name}.worse to "higher" or "lower" in the config'
            )
        if name not in metrics and name in settings.gate_metrics:
            raise GemmgateError(f"{name} cannot gate, as --block leaves it out")
    # With --only metric and no names, nothing else could fail.
    asked = "metric" in settings.only and set(settings.only) != set(KINDS) and not named
    if asked or "all" in settings.gate_metrics:
        named |= {
            m.name
            for m in metrics.values()
            if m.worse and m.gate is not False and m.block != "time"
        }
    return (named & set(metrics)) - {_TIME}


def _paired(
    base: Dispatches, new: Dispatches, metrics: Mapping[str, Metric], findings: Sequence[Finding]
) -> pl.DataFrame:
    """Kernels pair by name and grid, or as the verdict on time has paired two that differ."""
    sides = []
    for side in (base, new):
        table = side.statistics.with_columns(pl.col(_KEY).cast(pl.String))
        kernels = table.select(*_KEY, "total_ns").unique(_KEY)
        kernels = kernels.with_columns(
            case=pl.Series(
                [case_name(*key) for key in kernels.select(_KEY).rows()], dtype=pl.String
            ),
            share=(pl.col("total_ns") / pl.col("total_ns").sum()).fill_nan(1.0),
        )
        sides.append(table.join(kernels, on=_KEY, nulls_equal=True, maintain_order="left"))
    renamed = {
        f.base_cases[0]: f.new_cases[0]
        for f in findings
        if len(f.base_cases) == 1 == len(f.new_cases)
    }
    before = sides[0].select(
        "metric",
        case=pl.col("case").replace(renamed),
        base="mean",
        base_group="group",
        base_share="share",
        base_dispatches="dispatches",
    )
    rules = pl.DataFrame(
        [(m.name, m.unit, m.worse, m.tolerance, m.absolute) for m in metrics.values()],
        {**dict.fromkeys(("metric", "unit", "worse"), pl.String), **_THRESHOLDS},
        orient="row",
    )
    difference = pl.col("new") - pl.col("base")
    return (
        sides[1]
        .rename({"mean": "new"})
        .join(before, on=["case", "metric"], maintain_order="left")
        .join(rules, on="metric", maintain_order="left")
        .with_columns(
            difference=difference,
            change=pl.when(pl.col("base") != 0)
            .then(difference / pl.col("base").abs())
            .when(difference == 0)
            .then(0.0),
            share=pl.max_horizontal("share", "base_share"),
            dispatches=pl.min_horizontal("dispatches", "base_dispatches"),
        )
    )


def _beyond_thresholds() -> pl.Expr:
    least = pl.max_horizontal((pl.col("tolerance") + 1e-9) * pl.col("base").abs(), "absolute")
    return pl.col("difference").abs() > least


def _moves(
    known: pl.DataFrame,
    sides: Sequence[Dispatches],
    metrics: Mapping[str, Metric],
    gates: set[str],
    settings: Settings,
) -> Iterator[_Move]:
    rows = known.with_columns(moved=_beyond_thresholds()).filter(
        pl.col("share") >= settings.min_share,
        pl.col("metric") != _TIME,
        pl.col("moved") | pl.col("metric").is_in(list(gates)),
    )
    moved = rows.filter("moved")
    series = [
        _series(side, moved.select("metric", group=column))
        for side, column in zip(sides, ("base_group", "group"), strict=True)
    ]
    for row in rows.iter_rows(named=True):
        name, change = row["metric"], None
        if settings.rule_for(row["case"]).ignore:
            continue
        if row["moved"]:
            scale = max(abs(row["base"]), abs(row["new"]))
            before = _scaled(series[0][row["base_group"], name], scale)
            after = _scaled(series[1][row["group"], name], scale)
            # A count of instructions or registers repeats exactly, unless the data show otherwise.
            floor = settings.noise.kernel if metrics[name].timed else metrics[name].tolerance / 10
            change = measure_change(before, after, run_noise([(before, after)], floor))
        yield _Move(metrics[name], row, name in gates, change)


def _series(side: Dispatches, wanted: pl.DataFrame) -> dict[tuple[int, str], Series]:
    """For some kernels and metrics, the mean of each repeat and of each block of dispatches."""
    found: dict[tuple[int, str], Series] = defaultdict(Series)
    groups = side.statistics.select(*_KEY, "group").unique()
    rows = side.values.select(*_KEY, "repeat").join(
        groups, on=_KEY, nulls_equal=True, how="left", maintain_order="left"
    )
    position = pl.int_range(pl.len()) * pl.min_horizontal(pl.len(), MAX_BLOCKS) // pl.len()
    rows = rows.select("group", "repeat", block=position.over("group", "repeat"))
    for name, kernels in wanted.group_by("metric").agg("group").iter_rows():
        own = rows.with_columns(value=side.values[name]).drop_nulls("value")
        own = own.filter(pl.col("group").is_in(kernels))
        for group, _, mean in own.group_by("group", "repeat").agg(pl.mean("value")).iter_rows():
            found[group, name].repeats.append(mean)
        for group, block, mean in own.group_by("group", "block").agg(pl.mean("value")).iter_rows():
            found[group, name].blocks[block] = mean
    return found


def _scaled(series: Series, scale: float) -> Series:
    """For changes of the size that is in doubt, shares behave like the logs that times use."""
    blocks = {block: value / scale for block, value in series.blocks.items()}
    return Series([value / scale for value in series.repeats], blocks)


def _proven(moves: Sequence[_Move]) -> list[bool]:
    """Gated metrics are one family of tests and the rest another, so neither dilutes the other."""
    proven = [False] * len(moves)
    for gated in (True, False):
        members = [i for i, move in enumerate(moves) if move.gated is gated]
        rejected = holm([moves[i].p_value for i in members], ALPHA, max(len(members), 1))
        for index, significant in zip(members, rejected, strict=True):
            proven[index] = significant and not moves[index].thin
    return proven


def _is_cause(metric: Metric) -> bool:
    """Cycles and rates move with the time itself, so they explain nothing."""
    rate = metric.unit.endswith(("/s", "/second")) or metric.name == "hbm_util_pct"
    return metric.block != "time" and not rate


def _worth_telling(move: _Move, slower: set[str]) -> bool:
    """Whether a metric that does not gate still makes a finding."""
    seen = move.row["dispatches"] >= MIN_CALLS or move.case in slower
    return seen and move.metric.worse is not None and _is_cause(move.metric)


def _finding(move: _Move, sure: bool, slower: bool, config: str, settings: Settings) -> Finding:
    status, detail = "unchanged", None
    if move.change and move.worsened:
        status = "regressed" if sure and (move.gated or slower) else "suspect"
    elif move.change and sure:
        status = "improved"
    if status != "unchanged":
        detail = move.words + ("" if move.gated else "; not gated")
    return Finding(
        config=config,
        kind="metric",
        case=f"{move.metric.name} of {move.case}",
        status=status,
        fails=move.gated and (status == "regressed" or (settings.strict and status == "suspect")),
        base=move.row["base"],
        new=move.row["new"],
        unit=move.metric.unit,
        per=None,
        change=move.row["change"],
        detail=detail,
        base_kernel=move.row["kernel"],
        new_kernel=move.row["kernel"],
        gated=move.gated,
        tolerance=move.metric.tolerance,
        p_value=move.p_value if move.change else None,
    )


def _explained(findings: Sequence[Finding], moves: Sequence[_Move]) -> Iterator[Finding]:
    causes: dict[str, list[_Move]] = defaultdict(list)
    for move in moves:
        if move.change and _is_cause(move.metric) and move.p_value < ALPHA and not move.thin:
            causes[move.case].append(move)
    for finding in findings:
        found = causes[finding.new_cases[0]] if len(finding.new_cases) == 1 else []
        if finding.status not in ("regressed", "suspect") or not found:
            yield finding
            continue
        found.sort(key=_weight, reverse=True)
        words = ", ".join(move.words for move in found[:_EXPLAINED_BY])
        yield replace(finding, detail="; ".join(filter(None, (finding.detail, words))))


def _weight(move: _Move) -> float:
    """The size of the move. Whatever falls as time rises is more likely an effect than a cause."""
    size = abs(move.change.log) if move.change else 0.0
    better = move.metric.worse is not None and not move.worsened
    return size / (1 + move.metric.timed) / (1 + better)


def _absent(paired: pl.DataFrame, gates: set[str], settings: Settings) -> Iterator[Notice]:
    """A gate on counters that were not collected must not pass."""
    counts = paired.group_by("metric").agg(
        base=pl.col("base").count(), both=(pl.col("new") - pl.col("base")).count()
    )
    asked = {*settings.gate_metrics, *(n for n, rule in settings.metrics.items() if rule.gate)}
    lacking = [
        name
        for name, base, both in counts.sort("metric").iter_rows()
        if name in gates and not both and (base or name in asked)
    ]
    if lacking:
        names = ", ".join(lacking[:5]) + (f" and {len(lacking) - 5} more" if lacking[5:] else "")
        message = f"{names} should gate, but no kernel has a value on both sides"
        yield Notice("metric_absent", f"{message}. gemmgate analyze gives the reason")


def _unreadable_times(base: Side, new: Side, settings: Settings) -> Iterator[Notice]:
    """A kernel that has lost its times would otherwise look like a kernel that went away."""
    if not {"gemm", "kernel", "timeline"} & set(settings.only):
        return
    for side, name in ((base, "baseline"), (new, "candidate")):
        groups = side.table("counters").group_by(_KEY, maintain_order=True)
        lost = groups.agg(lost=pl.col("dur_ns").null_count(), all=pl.len())
        lost = lost.filter(2 * pl.col("lost") > pl.col("all"))
        kernels = [
            key[0]
            for key in lost.select(_KEY).iter_rows()
            if not settings.rule_for(case_name(*key)).ignore
        ]
        if kernels:
            more = f" and {len(kernels) - 1} more kernels" if kernels[1:] else ""
            yield Notice(
                "unreadable_times",
                f"the {name} has no usable times for {short_name(kernels[0])}{more}. Record it "
                "again, or judge its counters alone with --only metric",
            )
