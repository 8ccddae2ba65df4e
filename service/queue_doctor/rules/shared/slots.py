"""Measures how a queue's workers have spent their time since its backlog began."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from queue_doctor.model.backlog import QueueBacklog
from queue_doctor.model.runs import Run, RunningTasks, Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.signs.hours import most_at_once, summed, typical_run
from queue_doctor.signs.now import finished_since

_ENOUGH_RUNS = 30
_FEWEST_RUNS = 3
_IDLE_SHARE, _IDLE_SLOTS = 0.5, 0.3


@dataclass(frozen=True)
class SlotUse:
    """Work was due for all of this time, so whatever the workers did not do, they could not."""

    seconds: float
    finished: float
    run: float
    """That of a typical job."""
    mean_run: float
    busy_slots: float
    """On average."""
    most_at_once: int | None
    """None where the runs are a sample."""
    idle_gaps: Sequence[float]
    """The times in which nothing ran, other than the present one."""

    @property
    def is_idle(self) -> bool:
        """Whether the workers rest again and again, and not just once for long."""
        idle = sum(self.idle_gaps)
        if len(self.idle_gaps) < _FEWEST_RUNS - 1 or max(self.idle_gaps) > 0.7 * idle:
            return False
        return self.busy_slots < _IDLE_SLOTS or (self.most_at_once is not None and idle >= _IDLE_SHARE * self.seconds)


def _start(run: Run) -> float:
    return run.finished_at - (run.ran or 0)


def _own_runs(backlog: QueueBacklog, snapshot: Snapshot) -> Sequence[Run]:
    runs = snapshot.get(Runs)
    is_kept = runs and backlog.queue not in runs.without_completions and not backlog.group
    return runs.by_queue.get(backlog.queue, ()) if runs and is_kept else ()


def end_of_stop(backlog: QueueBacklog, snapshot: Snapshot, patience: float) -> float | None:
    """When work was taken again, if most of the oldest job's wait was one stretch in which nothing was taken."""
    own, start = _own_runs(backlog, snapshot), backlog.oldest_due_at.timestamp()
    lately = finished_since(own, start)
    # The jobs that were taken first had been due before the one that is oldest now.
    first_due_at = min([start, *(run.arrived_at for run in lately)])
    began_at = max(first_due_at, own[-1 - len(lately)].finished_at) if len(own) > len(lately) else first_due_at
    marks = [began_at, *sorted(map(_start, lately))]
    stop, ended_at = max(((after - before, after) for before, after in pairwise(marks)), default=(0, 0))
    longest_run = max((run.ran or 0 for run in lately), default=0)
    return ended_at if stop > max(patience, 2 * longest_run, (snapshot.now.timestamp() - start) / 2) else None


def slot_use(backlog: QueueBacklog, snapshot: Snapshot, patience: float) -> SlotUse | None:
    """Over the last `patience`, or as much longer as it takes to see enough runs."""
    now, running = snapshot.now.timestamp(), snapshot.get(RunningTasks)
    start = max(backlog.oldest_due_at.timestamp(), end_of_stop(backlog, snapshot, patience) or 0)
    runs = [run for run in finished_since(_own_runs(backlog, snapshot), start) if run.ran is not None]
    if len(runs) > _ENOUGH_RUNS:
        start = max(start, min(now - patience, runs[-_ENOUGH_RUNS - 1].finished_at))
        runs = [run for run in runs if run.finished_at > start]
    total = summed(run._replace(has_failed=False) for run in runs)
    if len(runs) < _FEWEST_RUNS or now <= start:
        return None
    unfinished = [
        at for task in (running.tasks if running else ()) if task.queue == backlog.queue for at in task.started_at
    ]
    spans = sorted(
        [*((max(start, _start(run)), run.finished_at) for run in runs), *((max(start, at), now) for at in unfinished)]
    )
    gaps, busy_until = [], start
    for began, ended in spans:
        gaps += [began - busy_until] * (began > busy_until)
        busy_until = max(busy_until, ended)
    busy = sum(run.weight * (run.finished_at - max(start, _start(run))) for run in runs)
    return SlotUse(
        seconds=now - start,
        finished=total.completed,
        run=typical_run(total) or 0,
        mean_run=total.busy / total.timed,
        busy_slots=(busy + sum(now - max(start, at) for at in unfinished)) / (now - start),
        most_at_once=max(backlog.running, most_at_once(runs)) if all(run.weight == 1 for run in runs) else None,
        idle_gaps=gaps,
    )
