"""The sign that a finding is about, over the time before it, beside its usual."""

import math
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from statistics import fmean, median

from queue_doctor.model.failures import Failures
from queue_doctor.model.queues import ActiveJobs, JobCounts
from queue_doctor.model.report import Chart
from queue_doctor.model.runs import Run, Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.usual import Usuals
from queue_doctor.signs.episodes import Sign
from queue_doctor.signs.now import Signs, usual_signs

RULES_BY_SIGN = {
    Sign.ARRIVALS: ("arrivals-changed",),
    Sign.WAIT: ("queue-not-draining", "backlog-growing", "crowded-out"),
    Sign.RUN_TIME: ("run-time-changed",),
    Sign.FAILURE: ("retry-storm", "failure-rate", "expiry-overrun", "unknown-handler"),
    Sign.RESTARTS: ("restarts-rising",),
}
_SIGN_OF = {rule: sign for sign, rules in RULES_BY_SIGN.items() for rule in rules} | {
    "stuck-jobs": Sign.RUN_TIME,
    "blocked-key": Sign.WAIT,
}
_POINTS = 30


class _Axis:
    """Equal steps of whole minutes up to now, of which the finding takes about the last third."""

    def __init__(self, snapshot: Snapshot, since: datetime | None) -> None:
        self.now, age = snapshot.now.timestamp(), (snapshot.now - (since or snapshot.now)).total_seconds()
        self.step = 60 * max(1, math.ceil(min(3 * age, snapshot.window.total_seconds()) / _POINTS / 60))
        self.ends = [self.now - self.step * place for place in reversed(range(_POINTS))]

    def points(
        self, values: Iterable[tuple[float, float]], summary: Callable[[Sequence[float]], float]
    ) -> list[float | None]:
        steps: list[list[float]] = [[] for _ in self.ends]
        for at, value in values:
            if (place := _POINTS - 1 - int(max(0, self.now - at) // self.step)) >= 0:
                steps[place].append(value)
        return [summary(some) if some else None for some in steps]

    def per_minute(self, counts: Iterable[tuple[float, float]]) -> list[float | None]:
        return [60 * (total or 0) / self.step for total in self.points(counts, sum)]

    def with_age(self, points: Sequence[float | None], since: datetime | None) -> list[float | None]:
        """Raised to the age that something which is still waiting or running had at each step."""
        ages = (end - since.timestamp() if since else 0 for end in self.ends)
        return [max(point or 0, age) if age > 0 else point for point, age in zip(points, ages, strict=True)]


def chart_of(rule: str, queue: str, since: datetime | None, snapshot: Snapshot) -> Chart | None:
    """None for a rule that is about no sign, and where the sign is not on record."""
    axis, usuals, all_runs = _Axis(snapshot, since), snapshot.get(Usuals), snapshot.get(Runs)
    usual = usual_signs(found) if usuals and (found := usuals.of(queue)) else Signs()
    runs: Sequence[Run] = all_runs.by_queue.get(queue, ()) if all_runs else ()
    counts, active, failures = snapshot.get(JobCounts), snapshot.get(ActiveJobs), snapshot.get(Failures)
    sound = [run for run in runs if not run.has_failed]
    match _SIGN_OF.get(rule):
        case Sign.FAILURE:
            groups = failures.by_queue.get(queue, ()) if failures else ()
            minutes = [(at.timestamp(), jobs) for group in groups for at, jobs in group.per_minute.items()]
            points = axis.per_minute(minutes or [(run.finished_at, run.weight) for run in runs if run.has_failed])
            rate = usual.arrivals_per_minute
            title, unit, norm = "Failures", "per minute", None if rate is None else rate * (usual.failed_share or 0)
            points = points if any(points) else []
        case Sign.ARRIVALS:
            # Jobs that still wait have arrived too, and their times are not known.
            own = counts.by_queue.get(queue) if counts else None
            known_until = own.oldest_due_at.timestamp() if own and own.oldest_due_at else axis.now
            rates = axis.per_minute((run.arrived_at, run.weight) for run in runs)
            points = [rate if end <= known_until else None for rate, end in zip(rates, axis.ends, strict=True)]
            title, unit, norm = "Arrivals", "per minute", usual.arrivals_per_minute
        case Sign.WAIT:
            waits = ((run.arrived_at + run.waited, run.waited) for run in runs if run.waited is not None)
            due_at = counts.by_queue[queue].oldest_due_at if counts and queue in counts.by_queue else None
            title, unit, norm = "Longest wait", "seconds", usual.wait_seconds
            points = axis.with_age(axis.points(waits, max), due_at)
        case Sign.RUN_TIME:
            starts = (each.first_started_at for each in (active.cohorts if active else ()) if each.queue == queue)
            times = axis.points(((run.finished_at, run.ran) for run in sound if run.ran is not None), median)
            title, unit, norm = "Run time", "seconds", usual.run_seconds
            points = axis.with_age(times, min(filter(None, starts), default=None))
        case Sign.RESTARTS:
            title, unit, norm = "Starts per job", "starts", usual.starts_per_job
            points = axis.points(((run.finished_at, run.attempts) for run in sound), fmean)
        case _:
            return None
    if all(point is None for point in points):
        return None
    rounded = [None if point is None else round(point, 3) for point in points]
    chart = {"title": title, "unit": unit, "queue": queue, "points": rounded, "usual": norm}
    return Chart.model_validate(chart | {"span_seconds": axis.step * _POINTS})
