"""Time and memory of `gemmgate analyze` as the number of ranks grows, on synthetic traces.

Each rank has about as many GPU events as a rank of a100-megatron-tp8. Memory is the peak sum
over the process and its workers.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from processes import GEMMGATE, finish, interleaved, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, help="a folder in which to keep the traces and reports"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        commands = {}
        for ranks in (50, 500, 1024):
            shape = [f"--ranks={ranks}", "--threads=none", "--channels=none", "--layers=16"]
            if not (folder / str(ranks)).exists():
                seconds([*GEMMGATE, "synth", folder / str(ranks), *shape])
            outputs = ["-o", folder / f"run{ranks}", "--html", folder / f"{ranks}.html"]
            commands[ranks] = [*GEMMGATE, "analyze", folder / str(ranks), *outputs]
        saved = folder / "run1024"
        commands["compare"] = [
            *GEMMGATE,
            "compare",
            saved,
            saved,
            "--html",
            folder / "compare.html",
        ]
        costs = interleaved(commands, 1)
        pages = [(folder / f"{name}.html").stat().st_size / 1e6 for name in (1024, "compare")]
    for name, cost in costs.items():
        label = "compare two saved runs of 1,024" if name == "compare" else f"analyze {name} ranks"
        print(f"{label:<34}{cost.seconds:7.1f} s {cost.megabytes:7.0f} MB")
    time, memory = (
        costs[500].seconds / costs[50].seconds,
        costs[500].megabytes / costs[50].megabytes,
    )
    return finish(
        {
            "1,024 ranks in under 2 GB": costs[1024].megabytes < 2000,
            f"ten times the ranks take {time:.1f} times the time, at most 12": time <= 12,
            f"and {memory:.2f} times the memory, at most 2": memory <= 2,
            f"the reports are {pages[0]:.1f} and {pages[1]:.1f} MB, under 15": max(pages) < 15,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
