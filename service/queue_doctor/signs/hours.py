"""Sums up a queue's finished jobs hour by hour. Hours are numbered from the epoch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from queue_doctor.model.runs import Run
from queue_doctor.model.usual import HOUR, SUMMED, Hour

_SHORTEST_RUN = 0.001
_LONGEST_WAIT = 30 * HOUR
_ARRIVED, _COMPLETED, _FAILED, _RESTARTS, _TIMED, _BUSY, _LOG_BUSY, _RUN, _WAIT, _STOP, _SILENCE, _RETRYING = range(
    len(Hour._fields)
)


def hour_of(seconds: float) -> int:
    return int(seconds // HOUR)


def hours_of(runs: Sequence[Run]) -> dict[int, Hour]:
    """Every hour from the first arrival to the last finish, the quiet ones too."""
    hours: dict[int, list[float]] = defaultdict(lambda: [0.0] * len(Hour._fields))
    for run in runs:
        hours[hour_of(run.arrived_at)][_ARRIVED] += run.weight
        _count(hours[hour_of(run.finished_at)], run)
    waits = sorted((run.arrived_at + run.waited, run.arrived_at) for run in runs if run.waited is not None)
    ages = {
        # One job that was passed over for days must not make a long wait usual on each of them.
        _WAIT: ((max(arrived_at, started_at - _LONGEST_WAIT), started_at) for started_at, arrived_at in waits),
        _STOP: _stops(waits),
        _SILENCE: pairwise(sorted(run.arrived_at for run in runs)),
    }
    for place, spans in ages.items():
        for hour, age in _highest_ages(spans).items():
            hours[hour][place] = age
    return {hour: Hour._make(hours[hour]) for hour in range(min(hours, default=0), max(hours, default=-1) + 1)}


def summed(runs: Iterable[Run]) -> Hour:
    """Some runs as if they had all arrived and finished in one hour."""
    total = [0.0] * len(Hour._fields)
    for run in runs:
        total[_ARRIVED] += run.weight
        _count(total, run)
    return Hour._make(total)


def merged(first: Hour, second: Hour) -> Hour:
    pairs = zip(Hour._fields, first, second, strict=True)
    return Hour._make(one + other if name in SUMMED else max(one, other) for name, one, other in pairs)


def typical_run(hour: Hour) -> float | None:
    return math.exp(hour.log_busy / hour.timed) if hour.timed else None


def _count(hour: list[float], run: Run) -> None:
    if run.has_failed:
        hour[_FAILED] += run.weight
        return
    hour[_COMPLETED] += run.weight
    if run.attempts > 1:
        hour[_RESTARTS] += run.weight * (run.attempts - 1)
        hour[_RETRYING] += run.weight * (run.finished_at - run.arrived_at) / HOUR
    if run.ran is not None:
        hour[_TIMED] += run.weight
        hour[_BUSY] += run.weight * run.ran
        hour[_LOG_BUSY] += run.weight * math.log(max(run.ran, _SHORTEST_RUN))
        hour[_RUN] = max(hour[_RUN], run.ran)


def _stops(waits: Sequence[tuple[float, float]]) -> Iterable[tuple[float, float]]:
    """Before each start, the time since which work was due and none was started. `waits` are in order of start."""
    first_due = math.inf
    for place in reversed(range(len(waits))):
        started_at, arrived_at = waits[place]
        first_due = min(first_due, arrived_at)
        yield max(first_due, waits[place - 1][0] if place else -math.inf), started_at


def _highest_ages(spans: Iterable[tuple[float, float]]) -> dict[int, float]:
    """For each hour, the greatest age that any of the spans reached in it."""
    ages: dict[int, float] = defaultdict(float)
    earliest: dict[int, float] = {}
    for start, end in spans:
        last = hour_of(end)
        ages[last] = max(ages[last], end - start)
        earliest[last] = min(earliest.get(last, start), start)
    for last, start in earliest.items():
        for hour in range(hour_of(start), last):
            ages[hour] = max(ages[hour], (hour + 1) * HOUR - start)
    return ages


def most_at_once(runs: Sequence[Run]) -> int:
    """How many jobs ran together, leaving out the busiest few starts, as when old and new workers overlap."""
    # One job can seem to start a moment before the last in its slot has ended.
    timed = [(run.finished_at - 0.9 * run.ran, run.finished_at) for run in runs if run.ran]
    changes = sorted([*((start, 1) for start, _ in timed), *((end, -1) for _, end in timed)])
    running = accumulate(change for _, change in changes)
    at_starts = sorted(jobs for jobs, (_, change) in zip(running, changes, strict=True) if change > 0)
    return at_starts[-1 - len(at_starts) // 50] if at_starts else 0
