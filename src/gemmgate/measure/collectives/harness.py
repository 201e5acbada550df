"""From a plan to a Run."""

from collections.abc import Callable

from gemmgate.measure.collectives.launch.fleet import Fleet
from gemmgate.measure.collectives.launch.watch import watch
from gemmgate.measure.collectives.plan import Plan
from gemmgate.model.run import Run


def run_plan(
    plan: Plan, fleet: Fleet, progress: Callable[[int, int], None] = lambda done, total: None
) -> Run:
    """Each implementation gets fresh processes, so that one's hang does not stop the next."""
    tasks = len(plan.tasks())
    outcomes = []
    for index, impl in enumerate(plan.impls):

        def advance(done: int, before: int = index * tasks) -> None:
            progress(before + done, len(plan.impls) * tasks)

        outcomes.append(watch(fleet, plan, impl, advance))

    from gemmgate.analysis.tables import summarize
    from gemmgate.measure.collectives.results import build_run

    return summarize(build_run(plan, outcomes))
