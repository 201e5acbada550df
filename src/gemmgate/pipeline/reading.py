"""Reads one input into samples. This is the function that every kind of worker runs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gemmgate.model.errors import file_error
from gemmgate.model.run import Run
from gemmgate.model.settings import ReadOptions
from gemmgate.model.storage import load_run
from gemmgate.pipeline.discovery import Input, discover

if TYPE_CHECKING:
    from gemmgate.analysis.attribution.capture import Graph


def read_input(source: Input, options: ReadOptions, graphs: Sequence[Graph]) -> list[Run]:
    if source.format is None:
        return [load_run(source.paths[0])]
    parts = source.format.reader.read(source.paths, options)

    # Imported after the read, which loads Polars while its own workers are busy.
    from gemmgate.analysis.attribution import attribute

    return [
        part
        if isinstance(part, Run)
        else attribute(part, keep_left_over=options.keep_left_over, graphs=graphs)
        for part in parts
    ]


def read_graphs(capture: Path | None) -> list[Graph]:
    """The distinct graphs in a capture trace, or in a folder of them."""
    if capture is None:
        return []
    from gemmgate.analysis.attribution.capture import captured_graphs
    from gemmgate.readers.kineto import read_capture

    inputs = [i for i in discover(capture)[0] if i.format and i.format.module == "kineto"]
    graphs = [graph for i in inputs for graph in captured_graphs(read_capture(i.paths[0]))]
    if not graphs:
        raise file_error(capture, "holds no graph capture: no trace there has captured launches")
    return list(dict.fromkeys(graphs))
