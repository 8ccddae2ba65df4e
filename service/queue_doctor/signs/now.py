"""A queue's five signs at present, and its usual ones in the same units."""

from collections.abc import Sequence
from dataclasses import dataclass

from queue_doctor.model.queues import JobCounts
from queue_doctor.model.runs import Run, Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.usual import HOUR, Usual
from queue_doctor.signs.hours import summed, typical_run

_LATELY = 1200


@dataclass(frozen=True)
class Signs:
    """None is a sign that is not known."""

    arrivals_per_minute: float | None = None
    wait_seconds: float | None = None
    run_seconds: float | None = None
    failed_share: float | None = None
    starts_per_job: float | None = None


def finished_since(runs: Sequence[Run], start: float) -> Sequence[Run]:
    first = len(runs)
    while first and runs[first - 1].finished_at >= start:
        first -= 1
    return runs[first:]


def present_signs(snapshot: Snapshot, queue: str) -> Signs:
    """Over the last 20 minutes, but for the wait, which is that of the oldest due job."""
    runs, counts, now = snapshot.get(Runs), snapshot.get(JobCounts), snapshot.now.timestamp()
    due_at = counts.by_queue[queue].oldest_due_at if counts and queue in counts.by_queue else None
    wait = max(0, now - due_at.timestamp()) if due_at else 0 if counts else None
    if runs is None or queue in runs.without_completions:
        return Signs(wait_seconds=wait)
    lately = finished_since(runs.by_queue.get(queue, ()), now - _LATELY)
    total, arrived = summed(lately), sum(run.weight for run in lately if run.arrived_at >= now - _LATELY)
    own = counts.by_queue.get(queue) if counts else None
    # Of an old backlog, it is not known how much arrived lately.
    is_countable = wait is not None and wait < _LATELY
    return Signs(
        arrivals_per_minute=60 * (arrived + (own.waiting if own else 0)) / _LATELY if is_countable else None,
        wait_seconds=wait,
        run_seconds=typical_run(total),
        failed_share=total.failed / total.arrived if lately else None,
        starts_per_job=1 + total.restarts / total.completed if total.completed else None,
    )


def usual_signs(usual: Usual) -> Signs:
    # Without completed jobs, and so without a share of failures, arrivals were not counted.
    arrivals = None if usual.failed_share is None else usual.arrivals_per_hour
    return Signs(
        arrivals_per_minute=60 * arrivals / HOUR if arrivals is not None else None,
        wait_seconds=max(usual.wait, usual.longest_delay),
        run_seconds=usual.run,
        failed_share=usual.failed_share,
        starts_per_job=None if usual.restarts_per_job is None else 1 + usual.restarts_per_job,
    )
