"""Facts about single jobs' times, from which a queue's signs and its usual are worked out.

There are tens of thousands of these times, so they are plain seconds since the epoch.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from queue_doctor.model.snapshot import Section

NO_TASK = ""
"""The task of jobs that have none, or whose tasks are too many and too small to be told apart."""
DEEP_RETRY = 5
"""A job that has been started this often, and has failed each time, is unlikely to have been merely unlucky."""


class Run(NamedTuple):
    """A job that has completed, or failed for good."""

    finished_at: float
    arrived_at: float
    waited: float | None
    """Known only for a job that was started once."""
    ran: float | None
    """How long its last attempt took."""
    attempts: int
    has_failed: bool
    weight: float = 1
    """How many jobs it stands for, where the record is a sample."""


@dataclass(frozen=True)
class Runs(Section):
    title = "when finished jobs arrived and ran"
    by_task: Mapping[str, Mapping[str, Sequence[Run]]]
    """By queue and then by task, in the order in which they finished."""
    read_at: datetime
    """When all but the last few minutes were read."""
    last_completed_at: Mapping[str, datetime] = field(default_factory=dict)
    """By queue, however long ago."""
    sampled: Collection[str] = ()
    """The queues whose older jobs may not all be here, nor their last completion."""
    without_completions: Collection[str] = ()
    """The queues whose completed jobs are deleted at once, so that only their failures are here."""
    has_old_failures: bool = True
    """False where only the last few minutes' failures are among them."""

    @cached_property
    def by_queue(self) -> Mapping[str, Sequence[Run]]:
        return {
            queue: sorted((run for runs in tasks.values() for run in runs), key=lambda run: run.finished_at)
            for queue, tasks in self.by_task.items()
        }

    def series(self, queue: str) -> Iterator[tuple[str | None, Sequence[Run]]]:
        """The whole queue under None, and then each task, if it mixes several."""
        yield None, self.by_queue.get(queue, ())
        if len(tasks := self.by_task.get(queue, {})) > 1:
            yield from ((task, runs) for task, runs in tasks.items() if task != NO_TASK)


@dataclass(frozen=True)
class RunningTask:
    queue: str
    task: str
    count: int
    started_at: Sequence[float]
    ids: Sequence[str]
    """Both are of those that have run longest, the longest first."""


@dataclass(frozen=True)
class RunningTasks(Section):
    title = "how long the running jobs have run"
    tasks: Sequence[RunningTask]


@dataclass(frozen=True)
class FailingTask:
    """The jobs of one task that, within the window, have failed for good or for the DEEP_RETRY-th time."""

    queue: str
    task: str
    count: int
    failed_for_good: int
    added_at: Sequence[float]
    """Those of the first few, in order."""
    last_failed_at: datetime
    added_meanwhile: int | None = None
    """At most this many jobs were added from the first of them to the last. Known where jobs are numbered."""
    scheduled_failed_at: datetime | None = None
    """When the latest that a schedule had sent failed for good."""


@dataclass(frozen=True)
class FailingTasks(Section):
    title = "the jobs that keep failing"
    tasks: Sequence[FailingTask]
