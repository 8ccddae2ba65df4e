"""Facts about work that waits, and about what it waits for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cached_property

from queue_doctor.model.failures import RawError
from queue_doctor.model.snapshot import Section


class Hold(StrEnum):
    """A reason, on record, why a queue is not being served."""

    PAUSED = "paused"
    RATE_LIMITED = "rate_limited"
    AT_CONCURRENCY = "at_concurrency"


@dataclass(frozen=True)
class QueueBacklog:
    """The due work of one queue, or of one consumer group on it."""

    queue: str
    due: int
    oldest_due_at: datetime
    running: int
    """Jobs or leases that are marked as running. Rules take off those that they find to be stuck."""
    group: str | None = None
    is_ordered: bool = False
    """Whether new work waits behind all that is older, so that the oldest wait is everyone's."""
    last_taken_at: datetime | None = None
    """When a worker last took or finished something here. None where there is no record."""
    taken_no_later_than: datetime | None = None
    """Set where `last_taken_at` comes from a sample, and the true time may be anywhere up to this."""
    has_consumer: bool | None = None
    is_passed_over: bool = False
    """Whether live workers are known to be serving others, while nothing here has ever been attempted."""
    hold: Hold | None = None
    held_since: datetime | None = None
    held_until: datetime | None = None


@dataclass(frozen=True)
class Backlogs(Section):
    title = "what is waiting for a worker"
    is_remembered = True
    entries: Sequence[QueueBacklog]
    """Only those with due work. Dead-letter queues are left out, and so are jobs that wait for another job."""
    last_taken_anywhere_at: datetime | None = None
    """The latest sign of a worker in any of the application's queues, if there is a recent one."""
    shares_workers: bool = False
    """Whether one worker's slots serve many queues, so that a long job in one can hold up another."""

    def of_queue(self, queue: str) -> Sequence[QueueBacklog]:
        return self._by_queue.get(queue, ())

    @cached_property
    def _by_queue(self) -> Mapping[str, Sequence[QueueBacklog]]:
        by_queue: dict[str, list[QueueBacklog]] = {}
        for backlog in self.entries:
            by_queue.setdefault(backlog.queue, []).append(backlog)
        return by_queue


@dataclass(frozen=True)
class DeadLetterBox:
    queue: str
    count: int
    """The letters that have not been dealt with. The other fields describe these, if there are any."""
    oldest_at: datetime
    newest_at: datetime
    first_deletion_at: datetime | None = None
    """When the first of them will be, or may be, deleted without trace."""
    commonest_error: RawError | None = None
    sample_ids: Sequence[str] = ()
    settled: int = 0
    """Where letters are copies: those whose original has since been retried, or cancelled."""
    without_original: int = 0
    """Where letters are copies: those of `count` whose original has been deleted, so that its fate is unknown."""
    id_without_original: str | None = None
    """One of those."""
    unlinked: int = 0
    """Where letters are copies: those of `count` that do not name their original."""


@dataclass(frozen=True)
class DeadLetters(Section):
    title = "dead letters"
    boxes: Sequence[DeadLetterBox]
    """Only those that hold something."""


@dataclass(frozen=True)
class BlockedFlow:
    """The jobs of one queue that wait for a job which has failed for good, or is gone."""

    queue: str
    parents: int
    since: datetime | None
    sample_parent_ids: Sequence[str]
    sample_children: Sequence[tuple[str, str]]
    """Queue and id."""
    beyond_retry: int = 0
    """How many of `parents` wait only for jobs that no longer exist."""


@dataclass(frozen=True)
class BlockedFlows(Section):
    title = "jobs that wait for other jobs"
    flows: Sequence[BlockedFlow]


@dataclass(frozen=True)
class OverdueTimers:
    queue: str
    count: int
    oldest_due_at: datetime
    backing_off: int
    """How many of them have failed to fire, and will be tried again."""
    error: RawError | None = None


@dataclass(frozen=True)
class Timers(Section):
    title = "timers"
    overdue: Sequence[OverdueTimers]
    """The timers that are past their time, by however little."""
    firing_is_off: bool = False
