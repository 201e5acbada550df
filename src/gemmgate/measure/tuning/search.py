"""Picks the fastest of some calls, and keeps `Default` unless it is beaten beyond noise."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from gemmgate.measure.device import Call, Timer
from gemmgate.measure.timing import Budget, time_interleaved
from gemmgate.model.tuning import DEFAULT

#: A candidate is dropped at first sight if it is this much slower than the best so far.
SLOW = 1.5
#: A turn counts as won only by this margin.
MARGIN = 1.03
_FALSE_WINS = 0.01
# Three turns can never pass the sign test, but a slow Default must not be called more often.
_LANDSLIDE, _LANDSLIDE_TURNS = 2.0, 3
_SCREEN_CALLS, _SCREEN_NS = 5, 5e6
_RANKING = Budget(seconds=0.02, precision=0.01, min_samples=3)
_CONFIRMING_SECONDS, _CONFIRMING_TURNS, _CONFIRMING_ROUNDS = 0.05, 8, 3


@dataclass(frozen=True)
class Choice:
    solution: str
    default_ns: float
    tuned_ns: float


def choose(
    default: Call,
    candidates: Iterable[tuple[str, Call]],
    timer: Timer,
    overhead_ns: float = 0.0,
    deadline: float = math.inf,
) -> Choice:
    """`overhead_ns` is what it costs to reach a candidate, on top of its own time."""
    default()
    screened, calls = {DEFAULT: _screen(default, timer)}, {}
    for name, call in candidates:
        screened[name], calls[name] = _screen(call, timer) + overhead_ns, call
        if time.perf_counter() + 2 * _CONFIRMING_TURNS * screened[DEFAULT] / 1e9 > deadline:
            break
    limit = SLOW * min(screened.values())
    calls = {name: call for name, call in calls.items() if screened[name] <= limit}
    if not calls:
        default_ns = time_interleaved({DEFAULT: default}, timer, _RANKING)[DEFAULT].median_ns
        return Choice(DEFAULT, default_ns, default_ns)
    winner = next(iter(calls))
    if len(calls) > 1:
        ranked = time_interleaved(calls, timer, _RANKING)
        winner = min(ranked, key=lambda name: ranked[name].median_ns)
    far_ahead = screened[DEFAULT] > SLOW * _LANDSLIDE * screened[winner]
    # The best of many is partly luck, so only fresh samples may confirm it.
    defaults: list[float] = []
    tuned: list[float] = []
    for attempt in range(_CONFIRMING_ROUNDS):
        turns = _LANDSLIDE_TURNS if far_ahead else _CONFIRMING_TURNS
        more = duel(default, calls[winner], timer, turns, seed=attempt + 1)
        defaults += more[0]
        tuned += [ns + overhead_ns for ns in more[1]]
        if beats(tuned, defaults):
            return Choice(winner, median(defaults), median(tuned))
        if median(tuned) * MARGIN >= median(defaults) or time.perf_counter() > deadline:
            break
    return Choice(DEFAULT, median(defaults), median(defaults))


def duel(
    first: Call, second: Call, timer: Timer, turns: int = _CONFIRMING_TURNS, seed: int = 0
) -> tuple[list[float], list[float]]:
    """The times of two calls in alternating turns."""
    budget = Budget(seconds=_CONFIRMING_SECONDS, precision=0.003, min_samples=turns)
    timings = time_interleaved({0: first, 1: second}, timer, budget, seed)
    return timings[0].turns_ns, timings[1].turns_ns


def beats(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """A sign test over paired turns, since a busy machine's outliers would ruin a t-test."""
    turns = len(ours)
    if turns >= _LANDSLIDE_TURNS and max(ours) * _LANDSLIDE < min(theirs):
        return True
    wins = sum(a * MARGIN < b for a, b in zip(ours, theirs, strict=True))
    chance = sum(math.comb(turns, count) for count in range(wins, turns + 1)) / (1 << turns)
    return chance <= _FALSE_WINS


def _screen(call: Call, timer: Timer) -> float:
    """The best of a few calls, or of one if it is slow."""
    times = [timer(call, 1)[0].dur_ns]
    while len(times) < _SCREEN_CALLS and len(times) * min(times) < _SCREEN_NS:
        times.append(timer(call, 1)[0].dur_ns)
    return min(times)
