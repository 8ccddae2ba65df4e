"""Single jobs, for the tools that page through them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from queue_doctor.model.failures import RawError
from queue_doctor.model.slices import Slice


@dataclass(frozen=True)
class Job:
    id: str
    queue: str
    state: str
    """The system's own word."""
    attempts: int | None
    retry_limit: int | None = None
    created_at: datetime | None = None
    due_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    failed_at: datetime | None = None
    """For a job that will be retried, where that is known better than by `started_at`."""
    expiry_seconds: int | None = None
    heartbeat_seconds: int | None = None
    heartbeat_at: datetime | None = None
    lease_ends_at: datetime | None = None
    worker: str | None = None
    error: RawError | None = None
    name: str | None = None
    headline: Mapping[str, str] | None = None
    """A few fields of the payload that say what the job is, such as a sender and a subject. Not yet masked."""


@dataclass(frozen=True)
class JobPage:
    jobs: Sequence[Job]
    total: int


@dataclass(frozen=True)
class Document:
    """A payload or an output, not yet masked."""

    json_text: str | None
    """None where there is none, or where it is too large and was left in the database."""
    characters: int
    withheld: str | None = None
    """Why it could not be read, such as a missing optional grant."""


@dataclass(frozen=True)
class JobRecord:
    job: Job
    payload: Document | None
    """None where the caller did not ask for it."""
    output: Document | None
    priority: int | None = None
    singleton_key: str | None = None
    dead_letter: str | None = None
    options: Document | None = None
    progress: Document | None = None


@dataclass(frozen=True)
class JobFilter:
    queues: Sequence[str] | None
    state: str | None
    """In lower case: waiting, prioritized, delayed, active, completed, failed, or the system's own word."""
    name_contains: str | None
    reason_contains: str | None
    """Both ignore case, and have no wildcards. Where jobs have no name of their own, it is their queue's."""
    limit: int
    offset: int
    with_headlines: bool = True
    """False where payloads are hidden."""
    only: Slice | None = None


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p95: float
    p99: float


@dataclass(frozen=True)
class Throughput:
    completed: Mapping[datetime, int] | None
    failed: Mapping[datetime, int] | None
    """By the start of each bucket, counted from the epoch. None where it is not recorded."""
    wait_seconds: Percentiles | None = None
    run_seconds: Percentiles | None = None
    notes: Sequence[str] = ()
    completed_whole_from: datetime | None = None
    failed_whole_from: datetime | None = None
    """Set where jobs that finished before this may have left no record."""


@dataclass(frozen=True)
class Child:
    queue: str
    id: str
    state: str | None
    """None where its row is gone."""
    is_finished: bool
    """Whether the parent has stopped waiting for it."""
    error: RawError | None = None


@dataclass(frozen=True)
class Flow:
    children: Sequence[Child]
    finished: int
    unfinished: int
