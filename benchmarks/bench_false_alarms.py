"""How often `gemmgate bench` cries wolf on this machine, and whether it catches a detuned tile.

Runs the default suite with the `cpu` kernel again and again, at default settings, and compares
each run with the one before it, as CI would with a stored baseline. With `--interleaved`, each
comparison is one `bench --python A --python A` instead.

Targets: at most 1 false alarm in 20 comparisons, and every detuned tile caught. Exits 1 on a miss.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

#: One vector wide or less, so that loads outnumber multiply-adds on any CPU.
DETUNED = ("2x8", "1x16", "3x8", "2x16", "4x4")


def gemmgate(*arguments):
    command = [sys.executable, "-m", "gemmgate", *map(str, arguments), "--json", "-"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def report(title, comparison):
    findings = comparison["findings"]
    changes = [f["change"] for f in findings if f["change"] is not None]
    print(
        f"{title:14} {comparison['verdict']:5} {min(changes):+8.1%} to {max(changes):+8.1%}, "
        f"{sum(f['status'] == 'regressed' for f in findings)} of {len(findings)} regressed, "
        f"could detect {comparison['summary']['detectable']:.0%}",
        flush=True,
    )
    return comparison


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=20)
    parser.add_argument("--detuned", type=int, default=len(DETUNED), help="tiles to try")
    parser.add_argument("--interleaved", action="store_true")
    arguments = parser.parse_args()
    same, detuned = [], []
    with tempfile.TemporaryDirectory() as scratch:
        runs = [Path(scratch, f"run{number}") for number in range(arguments.comparisons + 1)]
        gemmgate("bench", "--impl", "cpu", "-o", runs[0])
        latest = runs[0]
        for run in runs[1:]:
            if arguments.interleaved:
                found = gemmgate("bench", "--impl", "cpu", *["--python", sys.executable] * 2)
            else:
                gemmgate("bench", "--impl", "cpu", "-o", run)
                found, latest = gemmgate("compare", latest, run), run
            same.append(report("same code", found))
        for tile in DETUNED[: arguments.detuned]:
            gemmgate("bench", "--impl", f"cpu:tile={tile}", "-o", Path(scratch, tile))
            detuned.append(report(f"tile {tile}", gemmgate("compare", latest, Path(scratch, tile))))

    alarms = sum(comparison["verdict"] != "pass" for comparison in same)
    caught = sum(comparison["verdict"] == "fail" for comparison in detuned)
    allowed = -(-len(same) // 20)
    if same:
        naive = sum(any(f["change"] > 0 for f in c["findings"]) for c in same)
        smallest = median(comparison["summary"]["detectable"] for comparison in same)
        print(f"false alarms: {alarms} of {len(same)} (target: at most {allowed})")
        print(f"the rule 'any slowdown' would have raised {naive} on the same data")
        print(f"smallest detectable slowdown, median: {smallest:.0%}")
    print(f"detuned tiles caught: {caught} of {len(detuned)} (target: all)")
    return int(alarms > allowed or caught < len(detuned))


if __name__ == "__main__":
    sys.exit(main())
