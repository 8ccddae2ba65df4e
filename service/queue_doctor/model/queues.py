"""Facts about queues and the jobs that they hold now."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from queue_doctor.model.snapshot import Section, Snapshot, Unavailable


@dataclass(frozen=True)
class Queue:
    name: str
    is_internal: bool = False
    """Whether the queue library made it for its own use."""
    policy: str | None = None
    expiry_seconds: int | None = None
    heartbeat_seconds: int | None = None
    retry_limit: int | None = None
    retry_delay_seconds: int | None = None
    retry_backoff: bool | None = None
    keep_waiting_seconds: int | None = None
    keep_finished_seconds: int | None = None
    """None where finished jobs are never deleted."""
    dead_letter: str | None = None
    copies_dead_letters: bool = True
    """False where a failed job is moved there, so that it exists only once."""
    is_paused: bool = False
    paused_at: datetime | None = None
    resumed_at: datetime | None = None
    """When a pause ended, where the system records that. It may be left out once a job has been taken."""
    supervised_at: datetime | None = None
    """When the library last looked here for jobs to take back from dead workers."""
    table: str | None = None
    """The partition that holds its jobs, where there are several."""


@dataclass(frozen=True)
class Queues(Section):
    title = "registered queues"
    by_name: Mapping[str, Queue]
    records_supervision: bool = False
    """If so, a queue with no `supervised_at` has never been supervised."""


def settings_of(snapshot: Snapshot, queue: str) -> Queue | None:
    queues = snapshot.get(Queues)
    return queues.by_name.get(queue) if queues else None


@dataclass(frozen=True)
class UnreadQueues(Section):
    """Where each queue has tables of its own, a section can lack some queues and be whole for the rest."""

    title = "the queues that could not be read"
    by_queue: Mapping[str, Mapping[type[Section], Unavailable]]


def queues_missing_from(snapshot: Snapshot, *kinds: type[Section]) -> dict[str, Unavailable]:
    unread = (snapshot.get(UnreadQueues) or UnreadQueues({})).by_queue
    return {queue: gaps[kind] for queue, gaps in unread.items() for kind in kinds if kind in gaps}


@dataclass(frozen=True)
class EmptyQueues(Section):
    title = "when each queue was registered"
    registered_at: Mapping[str, datetime]
    """When each queue that holds no job in any state was registered."""


@dataclass(frozen=True)
class Retention(Section):
    title = "how long failed jobs are kept"
    kept_seconds: Mapping[str, int | None]
    """None for a queue that keeps them for ever. A queue that is absent does not say."""


@dataclass(frozen=True)
class Counts:
    """Exact counts. A job is in one of the first six; the rest describe those."""

    waiting: int = 0
    deferred: int = 0
    blocked: int = 0
    retrying: int = 0
    active: int = 0
    failed: int = 0
    failed_in_window: int = 0
    due_retries: int = 0
    """How many of `retrying` have finished their backoff."""
    oldest_due_at: datetime | None = None
    oldest_failed_at: datetime | None = None
    latest_failed_at: datetime | None = None


@dataclass(frozen=True)
class JobCounts(Section):
    title = "job counts"
    by_queue: Mapping[str, Counts]
    """Queues with no unfinished or failed job are left out."""
    unknown: Collection[str] = ()
    """The fields of `Counts` that this system cannot know. They are reported as null."""


@dataclass(frozen=True)
class ActiveCohort:
    """Running jobs of one queue that are about equally overdue, so that one verdict fits them all."""

    queue: str
    count: int
    first_started_at: datetime | None
    last_started_at: datetime | None
    """None only with a lease."""
    sample_ids: Sequence[str]
    expiry_seconds: int | None = None
    heartbeat_seconds: int | None = None
    last_heartbeat_at: datetime | None = None
    lease_ends_at: datetime | None = None
    """The latest end of their locks or visibility timeouts. Where it is set, it alone decides."""
    lease_grace_seconds: float = 0
    """How long after that the system's own recovery may normally take."""
    workers: Sequence[str] = ()
    worker_died_at: datetime | None = None
    """The last sign of life of the process that took them, if it is dead and no live one can be running them."""


@dataclass(frozen=True)
class ActiveJobs(Section):
    title = "running jobs"
    cohorts: Sequence[ActiveCohort]
    supports_heartbeats: bool
    has_hidden_heartbeats: bool = False
    """Whether the system records heartbeats that could not be read."""


@dataclass(frozen=True)
class StuckLimits:
    """A running job with no lease is judged by the first of these that applies to it."""

    missed_heartbeats: float
    seconds_past_expiry: float
    age_seconds: float


@dataclass(frozen=True)
class Finished:
    completed: int | None
    cancelled: int | None
    completed_in_window: int | None
    is_estimate: bool = False


@dataclass(frozen=True)
class Redelivered:
    """Jobs of one queue that have been started again after a start that ended with no result."""

    queue: str
    count: int
    most_starts: int
    is_past_limit: bool
    """Whether the system's own limit on such starts has been reached, or has failed to stop them."""
    is_still_queued: bool
    since: datetime | None
    sample_ids: Sequence[str]
    only_latest_is_known: bool = False
    """Whether the earlier starts may have ended in ordinary errors, because only the latest ending is kept."""
    may_have_succeeded: bool = False
    """Whether they have left the queue in a way that does not tell a success from giving up."""
    consumer_group: str | None = None
    """Set in a log, where each of these is a batch that holds up one partition for this group."""


@dataclass(frozen=True)
class Redeliveries(Section):
    title = "starts that ended with no result"
    groups: Sequence[Redelivered]
