"""Shared by the benchmarks: the corpus, and the time and peak memory of a whole process tree."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

CORPUS = Path(os.environ.get("GEMMGATE_CORPUS", Path(__file__).parents[2] / "shared" / "data"))
GEMMGATE = [sys.executable, "-m", "gemmgate"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def seconds(command):
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start


def peak_megabytes(command):
    """The largest sum of resident memory over the process and its workers.

    Sampling takes CPU time, so memory is measured in a run of its own.
    """
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    root, peak = psutil.Process(process.pid), 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        try:
            peak = max(peak, sum(p.memory_info().rss for p in [root, *root.children(True)]))
        except psutil.Error:
            continue
        time.sleep(0.005)
    process.returncode = os.waitstatus_to_exitcode(ended[1])
    if process.returncode:
        sys.exit(f"{command} failed")
    return max(peak, ended[2].ru_maxrss * 1024) / 1e6


def interleaved(commands, rounds):
    """Each command's median time over rounds in which they take turns, and its peak memory."""
    times = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            times[name].append(seconds(command))
    return {
        name: Cost(sorted(times[name])[rounds // 2], peak_megabytes(command))
        for name, command in commands.items()
    }


def finish(targets):
    """Print each target and whether it was met. Returns the exit code."""
    for name, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'}  {name}")
    return 0 if all(targets.values()) else 1
