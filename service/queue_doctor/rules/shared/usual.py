"""What the rules that hold a sign against its usual have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from queue_doctor.model.runs import NO_TASK, Run, RunningTask, RunningTasks, Runs
from queue_doctor.model.slices import TroubledSlice
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Thresholds, Tuning
from queue_doctor.model.usual import Usual, Usuals
from queue_doctor.text import prose

BEYOND_THE_USUAL = 1.5
"""Up to this many times its usual peak, a sign is within its usual."""
NO_USUAL = "There is no record of what is usual here, so a fixed threshold decides."
_FEW_RUNS = 10


def usual_for(snapshot: Snapshot, queue: str, task: str | None = None) -> Usual | None:
    usuals = snapshot.get(Usuals)
    return usuals.of(queue, task) if usuals else None


def is_clockwork(times: Sequence[float]) -> bool:
    """Whether nearly all of the gaps between some times are alike."""
    gaps = sorted(after - before for before, after in pairwise(sorted(times)))
    short, long = (gaps[len(gaps) // 12], gaps[-1 - len(gaps) // 12]) if gaps[1:] else (0, 0)
    return short >= 1 and long <= 1.2 * short + 1


def name_of(queue: str, task: str | None) -> str:
    return prose.name(queue) + (f' (task "{prose.key(task)}")' if task else "")


def task_evidence(task: str | None) -> dict[str, object]:
    return {"slice": {"by": "task", "value": prose.key(task)}} if task else {}


def slice_evidence(found: TroubledSlice | None) -> dict[str, object]:
    if found is None:
        return {}
    shares = {"share": round(found.troubled / found.sampled, 2), "shareOfSoundJobs": round(found.sound_share, 2)}
    return {"slice": {"by": found.slice.by, "value": prose.name(found.slice.value), **shares}}


def slice_sentence(found: TroubledSlice | None, jobs: int, sound: str = "the other jobs") -> str:
    """Led by a space, or empty. `jobs` is how many are in trouble, of which the slice knows a sample."""
    if found is None:
        return ""
    share = "All" if found.troubled == found.sampled else f"{found.troubled:,} of"
    sample = f"{found.sampled:,}" + " that were sampled" * (found.sampled < jobs)
    trait = f"{prose.name(found.slice.by.removeprefix('payload.'))} = {prose.name(found.slice.value)}"
    return f" {share} {sample} have {trait}, against {prose.fine_percent(found.sound_share)} of {sound}."


@dataclass(frozen=True)
class Series:
    """The finished jobs of a queue, or of one of the tasks that it mixes."""

    queue: str
    task: str | None
    runs: Sequence[Run]
    usual: Usual | None
    thresholds: Thresholds

    @property
    def name(self) -> str:
        return name_of(self.queue, self.task)


def series_by_queue(snapshot: Snapshot, tuning: Tuning) -> Iterator[list[Series]]:
    """For each queue whose completed jobs are kept: the whole queue, and then its tasks if it mixes several."""
    runs = snapshot.get(Runs)
    for queue in sorted(runs.by_task.keys() - set(runs.without_completions)) if runs else ():
        assert runs
        thresholds = tuning.for_queue(queue)
        yield [
            Series(queue, task, own, usual_for(snapshot, queue, task), thresholds) for task, own in runs.series(queue)
        ]


@dataclass(frozen=True)
class LongRuns:
    """The running jobs of one task that have run for far longer than its jobs ever do."""

    running: RunningTask
    usual: Usual
    count: int
    is_one_of_several_tasks: bool


def usual_of_task(snapshot: Snapshot, queue: str, task: str) -> Usual | None:
    """A task that has never finished has none, whatever the rest of its queue does."""
    runs = snapshot.get(Runs)
    tasks = runs.by_task.get(queue, {}) if runs else {}
    if task != NO_TASK and tasks and (tasks.keys() != {NO_TASK}) and (len(tasks) > 1 or task not in tasks):
        return usual_for(snapshot, queue, task)
    return usual_for(snapshot, queue)


def find_long_runs(snapshot: Snapshot, tuning: Tuning) -> list[LongRuns]:
    running, runs, now, found = snapshot.get(RunningTasks), snapshot.get(Runs), snapshot.now.timestamp(), []
    for task in running.tasks if running else ():
        usual, thresholds = usual_of_task(snapshot, task.queue, task.task), tuning.for_queue(task.queue)
        if usual is None or usual.longest_run is None:
            continue
        tasks = runs.by_task.get(task.queue, {}) if runs else {}
        # A handful of runs from one day say little about how long the next may take.
        caution = 3 if not usual.days and sum(map(len, tasks.values())) < _FEW_RUNS else 1
        limit = max(thresholds.not_draining_after_seconds, caution * thresholds.unusual_factor * usual.longest_run)
        limit = max(limit, thresholds.stuck_after_seconds * thresholds.is_set("stuck_after_seconds"))
        if count := sum(now - at > limit for at in task.started_at):
            found.append(LongRuns(task, usual, task.count if count == len(task.ids) else count, len(tasks) > 1))
    return found
