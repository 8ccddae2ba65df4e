"""Facts about jobs that failed."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from queue_doctor.model.snapshot import Section

MINUTES_AROUND_A_BURST = 2
"""Completions are counted this far either side, so that one unlucky minute does not pass for an outage."""
MINUTES_AROUND_A_STORM = 5
"""Other errors this close to a storm are counted as part of it."""
CLOSE_TO_EXPIRY = 0.8
NO_ERROR_STORED = "No error can be read. The task is "
"""With a task's name in quotes, it stands for the error in a system that records none. Failures then group by task."""


class ErrorClass(StrEnum):
    RATE_LIMIT = "rate_limit"
    TRANSIENT_TRANSPORT = "transient_transport"
    AUTH = "auth"
    NOT_FOUND = "not_found"
    TIMEOUT = "timeout"
    DATABASE = "database"
    RESOURCE = "resource"
    VALIDATION = "validation"
    BUG = "bug"
    UNKNOWN_HANDLER = "unknown_handler"
    MAIL_DEFERRED = "mail_deferred"
    MAIL_REJECTED = "mail_rejected"
    UNKNOWN = "unknown"


class Ending(StrEnum):
    """Who ended a failed run."""

    ERROR = "error"
    """The job's own code."""
    EXPIRED = "expired"
    """The job's own worker ended it, at its expiry."""
    RECLAIMED = "reclaimed"
    """A supervisor, after the expiry had passed with no word from the worker."""
    WORKER_SILENT = "worker_silent"
    """A supervisor, after the heartbeats had stopped."""
    SHUTDOWN = "shutdown"
    """A worker that was told to stop."""
    MANUAL = "manual"
    """A person, who marked the job as failed."""


@dataclass(frozen=True)
class RawError:
    """An error as a job recorded it: shortened, but not yet masked."""

    message: str
    labels: str = ""
    """The error's type, code and status, where the record has them apart from the message."""


@dataclass(frozen=True)
class ErrorGroup:
    """The jobs of one queue whose latest error reads alike. Each job counts once."""

    key: str | None
    """Lets the backend find these jobs again. None for the remainder beyond a queue's cap on groups."""
    sample: RawError
    ending: Ending
    count: int
    retrying: int
    first_at: datetime
    last_at: datetime
    per_minute: Mapping[datetime, int] = field(default_factory=dict)
    """Left empty where all queues together have too few failures to hold a burst."""
    retrying_per_minute: Mapping[datetime, int] = field(default_factory=dict)
    is_estimate: bool = False
    """Whether its share of the queue's failures comes from a sample. The queue's total is always exact."""
    first_failures: "ErrorGroup | None" = None
    """The jobs that have been retried, each dated by its first failure, where that can be worked out."""


@dataclass(frozen=True)
class Failures(Section):
    title = "failed runs"
    by_queue: Mapping[str, Sequence[ErrorGroup]]
    """Within the window, counting jobs that will be retried."""

    def write_times(self) -> Iterable[datetime]:
        return (group.last_at for groups in self.by_queue.values() for group in groups)


@dataclass(frozen=True)
class OlderFailures(Section):
    title = "the jobs that earlier storms left failed"
    by_queue: Mapping[str, Sequence[ErrorGroup]]
    """From before the window, and only for the storms that the service remembers."""


@dataclass(frozen=True)
class Completions(Section):
    title = "completed runs"
    per_minute: Mapping[str, Mapping[datetime, int]]
    """Counted only around bursts of failures. A minute that is absent was not counted."""
    partly_deleted: Collection[str] = ()
    """Queues that delete completed jobs, so that any number may have completed in a minute that is absent."""


@dataclass(frozen=True)
class LongFailure:
    """Failed runs of one queue that used the same share of their expiry."""

    queue: str
    ending: Ending
    expiry_seconds: int
    share_of_expiry: float
    """Rounded down to a hundredth, and at most 1."""
    count: int
    occasions: int
    """How many separate moments they ended at. One dead worker fails many jobs on one occasion."""
    first_at: datetime
    last_at: datetime
    sample_ids: Sequence[str]


@dataclass(frozen=True)
class LongFailures(Section):
    title = "how long failed runs took"
    groups: Sequence[LongFailure]


@dataclass(frozen=True)
class NearExpiry:
    """Runs of one queue that succeeded in the window, having used at least CLOSE_TO_EXPIRY of their expiry."""

    queue: str
    count: int
    expiry_seconds: int
    longest_seconds: float
    first_at: datetime
    last_at: datetime
    sample_ids: Sequence[str]


@dataclass(frozen=True)
class NearExpiries(Section):
    title = "how long successful runs took"
    groups: Sequence[NearExpiry]
