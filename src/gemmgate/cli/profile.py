"""`gemmgate profile`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmgate.cli.outputs import STDOUT, write_json
from gemmgate.cli.streams import say
from gemmgate.model.errors import Exit, GemmgateError


def command(
    program: Annotated[
        list[str], Argument(metavar="-- COMMAND...", help="The program, as you would run it.")
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR", help="A new folder, or one to resume.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="NAME=a,b", help="Set this variable, and {NAME} in COMMAND, to each value."),
    ] = None,
    repeats: Annotated[int, Option(min=1, metavar="N", help="Runs of each point.")] = 1,
    warmup: Annotated[int, Option(min=0, metavar="N", help="Steps to skip.")] = 2,
    steps: Annotated[int, Option(min=1, metavar="N", help="Steps to record.")] = 5,
    timeout: Annotated[
        float | None, Option(min=0.001, metavar="SECONDS", help="Fail a point that takes longer.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and run nothing.")] = False,
    json_file: Annotated[
        Path | None,
        Option("--json", metavar="FILE", help="Write each point's record; - is stdout."),
    ] = None,
) -> int:
    """Run an unmodified program under a profiler."""
    from gemmgate.measure.profile.runner import Sweep, run_sweep
    from gemmgate.measure.profile.sweep import plan_points
    from gemmgate.measure.profile.traces import TraceRecorder
    from gemmgate.model.run import JSON_FORMAT

    points = plan_points(sweep or [], repeats)
    if dry_run:
        say("".join(f"{point.folder}: {shlex.join(point.fill(program))}\n" for point in points))
        return Exit.OK
    if output is None:
        raise GemmgateError("profile needs -o DIR, the folder to record into")
    job = Sweep(output, program, points, TraceRecorder(warmup, steps), timeout)
    records = run_sweep(job, lambda line: say(f"{line}\n", error=True))
    failed = [record for record in records if record["status"] != "done"]
    if json_file:
        warnings = [
            {"code": "failed_point", "message": f"{r['folder']}: {r['reason']}"} for r in failed
        ]
        write_json(json_file, {"format": JSON_FORMAT, "warnings": warnings, "points": records})
    advice = (
        "Run the same command again to retry the rest"
        if failed
        else f"Next: gemmgate analyze {output}"
    )
    say(
        f"Recorded {len(records) - len(failed)} of {len(records)}. {advice}\n",
        error=json_file == STDOUT,
    )
    return Exit.FAILED if failed else Exit.OK
