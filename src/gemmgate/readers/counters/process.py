"""What rocprofv3 recorded of one process, in whichever of its formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from gemmgate.model.counters import Machine
from gemmgate.readers.counters.dispatches import counter_name, finish

AXES = ("x", "y", "z")
GRID = tuple(f"grid_size_{axis}" for axis in AXES)
WORKGROUP = tuple(f"workgroup_size_{axis}" for axis in AXES)


@dataclass(frozen=True)
class Process:
    path: str
    #: Dispatches with `queue` and `blocks`, the grid in workgroups as PyTorch's traces give it.
    trace: pl.DataFrame | None = None
    counters: pl.DataFrame | None = None
    #: kernel (the direction), source, destination, start_ns, end_ns.
    copies: pl.DataFrame | None = None
    machines: Mapping[int | None, Machine] = field(default_factory=dict)
    host: str | None = None
    truncated: bool = False


def traced(frame: pl.DataFrame) -> pl.DataFrame:
    """`Process.trace`, from whole numbers with sizes by axis. rocprofv3 counts work-items."""
    sizes = {
        name: pl.col(name) if name in frame.columns else pl.lit(1) for name in GRID + WORKGROUP
    }
    blocks = (
        (sizes[grid] + sizes[group] - 1) // sizes[group]
        for grid, group in zip(GRID, WORKGROUP, strict=True)
    )
    x, y, z = (sizes[name] for name in GRID)
    frame = frame.with_columns(
        grid=x * y * z,
        blocks=pl.concat_str(blocks, separator="x").cast(pl.Categorical),
        queue=pl.col("queue") if "queue" in frame.columns else pl.lit(0, pl.Int64),
    )
    return finish(frame.drop(GRID + WORKGROUP, strict=False))


def widen(long: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    """A column for each `counter`, with the sum of its `value` over the hardware's instances."""
    long = long.drop_nulls(["counter", "value"])
    sums = long.group_by(*key, "counter", maintain_order=True).agg(pl.col("value").sum())
    names = {name: counter_name(name.strip()) for name in sums["counter"].unique()}
    sums = sums.with_columns(pl.col("counter").replace(names))
    return sums.pivot("counter", index=key, values="value", aggregate_function="first")
