"""The formats that `analyze` reads. A new format is one module and one row of `FORMATS`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from gemmgate.model.settings import ReadOptions
from gemmgate.readers.source import File

if TYPE_CHECKING:
    from gemmgate.model.run import Run
    from gemmgate.model.trace import Trace


class Reader(Protocol):
    """What a reader's module defines."""

    def claim(self, files: Sequence[File]) -> Sequence[Sequence[Path]]:
        """Pick this format's files, in groups that are read together.

        The first path of a group places it in the sweep. `files` is everything unclaimed under
        the folder that the user named, or the one file that they named.
        """

    def read(self, paths: Sequence[Path], options: ReadOptions) -> Sequence[Trace | Run]:
        """Read one group. The caller fills in the config, repeat, rank and window."""


@dataclass(frozen=True)
class Format:
    module: str
    description: str

    @property
    def reader(self) -> Reader:
        # Imported late: a folder of traces should not pay for the other readers.
        return cast(Reader, import_module(f"gemmgate.readers.{self.module}"))


#: Files are offered to the formats in this order.
FORMATS = (
    Format("kineto", "PyTorch profiler traces (JSON, plain or gzipped)"),
    Format("counters", "Omniperf workloads, rocprofv3 output and Nsight Compute CSV"),
    Format("tuning", "TunableOp files and hipBLASLt or rocBLAS logs"),
    Format("nccl_tests", "nccl-tests and rccl-tests logs"),
    Format("tilelang", "TileLang regression results"),
)
