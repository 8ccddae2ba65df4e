"""Finds the task whose jobs are so many that other tasks wait behind them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from queue_doctor.model.backlog import Backlogs, QueueBacklog
from queue_doctor.model.runs import Runs
from queue_doctor.model.slices import DueTask, DueTasks
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.usual import HOUR
from queue_doctor.rules.shared.usual import BEYOND_THE_USUAL, usual_for

_MOST = 0.6


@dataclass(frozen=True)
class Crowding:
    queue: str
    task: str | None
    """None where the tasks are queues of their own, which share their workers."""
    due: int
    since: datetime
    held_up: Sequence[DueTask]


def find_crowding(snapshot: Snapshot, tuning: Tuning) -> Iterator[Crowding]:
    backlogs, tasks = snapshot[Backlogs], snapshot.get(DueTasks)
    if backlogs.shares_workers:
        yield from _among_queues(snapshot, tuning, backlogs.entries)
        return
    for backlog in backlogs.entries:
        due = [each for each in (tasks.by_queue.get(backlog.queue, ()) if tasks else ()) if each.task]
        if not due or backlog.hold or not (backlog.running or _was_just_served(snapshot, tuning, backlog)):
            continue
        largest = max(due, key=lambda each: each.due)
        share = _earlier_share(snapshot, backlog.queue, largest)
        # A task that is always most of the queue is most of any backlog.
        is_large = largest.due >= max(_MOST, min(0.95, 2 * share)) * sum(each.due for each in due)
        others = [each for each in due if each.task != largest.task and _is_late(snapshot, tuning, backlog.queue, each)]
        if is_large and others and largest.due >= tuning.for_queue(backlog.queue).backlog_min_jobs:
            yield Crowding(backlog.queue, largest.task, largest.due, largest.oldest_due_at, others)


def _earlier_share(snapshot: Snapshot, queue: str, task: DueTask) -> float:
    """The task's share of the jobs that had arrived well before those that wait."""
    runs, end = snapshot.get(Runs), task.oldest_due_at.timestamp() - HOUR
    tasks = runs.by_task.get(queue, {}) if runs else {}
    jobs = {name: sum(run.weight for run in own if run.arrived_at < end) for name, own in tasks.items()}
    return jobs.get(task.task, 0) / (sum(jobs.values()) or 1)


def _among_queues(snapshot: Snapshot, tuning: Tuning, backlogs: Sequence[QueueBacklog]) -> Iterator[Crowding]:
    largest = max(backlogs, key=lambda each: each.due, default=None)
    if largest is None or largest.due < tuning.for_queue(largest.queue).backlog_min_jobs:
        return
    has_the_slots = largest.running > _MOST * sum(each.running for each in backlogs)
    behind = [
        DueTask(each.queue, each.due, each.oldest_due_at, is_low_priority=False)
        for each in backlogs
        if each is not largest and not each.is_passed_over and each.oldest_due_at >= largest.oldest_due_at
    ]
    late = [each for each in behind if _is_late(snapshot, tuning, each.task, each)]
    if late and has_the_slots and largest.due >= _MOST * sum(each.due for each in backlogs):
        yield Crowding(largest.queue, None, largest.due, largest.oldest_due_at, late)


def _was_just_served(snapshot: Snapshot, tuning: Tuning, backlog: QueueBacklog) -> bool:
    patience = tuning.for_queue(backlog.queue).not_draining_after_seconds
    return backlog.last_taken_at is not None and (snapshot.now - backlog.last_taken_at).total_seconds() <= patience


def _is_late(snapshot: Snapshot, tuning: Tuning, queue: str, task: DueTask) -> bool:
    usual, waited = usual_for(snapshot, queue), (snapshot.now - task.oldest_due_at).total_seconds()
    usual_wait = BEYOND_THE_USUAL * usual.longest_delay if usual else 0
    return not task.is_low_priority and waited > max(tuning.for_queue(queue).not_draining_after_seconds, usual_wait)
