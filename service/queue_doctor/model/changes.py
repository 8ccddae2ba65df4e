"""What an action is asked to do, and what it finds that it would do."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import JsonValue

from queue_doctor.model.failures import RawError


class Action(StrEnum):
    """The first six are done to jobs, one batch at a time. The last ones are recoveries, named as their tools are."""

    RETRY = "retry"
    CANCEL = "cancel"
    PROMOTE = "promote"
    REMOVE = "remove"
    ARCHIVE = "archive"
    CLEAN = "clean"
    ADD = "add"
    PAUSE = "pause"
    UNSCHEDULE = "unschedule"
    OBLITERATE = "obliterate"
    RELEASE_JOBS = "release_jobs"
    FREE_KEY = "free_key"
    SKIP_HOLDER = "skip_holder"
    PARK_JOBS = "park_jobs"
    RETRY_CHILDREN = "retry_children"
    FORGET_CHILDREN = "forget_children"
    REDRIVE_DEAD_LETTERS = "redrive_dead_letters"
    CLEAR_DEAD_LETTERS = "clear_dead_letters"
    KEEP_JOBS = "keep_jobs"
    DROP_OLD_TICKS = "drop_old_ticks"
    DELETE_LEFTOVERS = "delete_leftovers"
    RUN_HOLDERS = "run_holders"
    RELEASE_HOLDERS = "release_holders"


@dataclass(frozen=True)
class JobRef:
    queue: str
    id: str


@dataclass(frozen=True)
class Parent:
    """A job that waits for the target, and stops waiting for it if the action is carried out."""

    job: JobRef
    waits_for: int
    """How many jobs it is waiting for now. It is released when the last of them goes."""


@dataclass(frozen=True)
class Target:
    """A job as it is at this moment."""

    id: str
    state: str
    """The system's own word."""
    name: str | None = None
    error: RawError | None = None
    refusal: str | None = None
    """Why the action cannot be done to it, as a sentence that names the way forward."""
    slot: str | None = None
    """Of the jobs that the action would put in one slot, as under a queue policy, only the first can have it."""
    parents: Sequence[Parent] = ()
    also_changes: Sequence[JobRef] = ()
    """Other jobs that are changed or removed with it, such as a flow's children."""
    note: str | None = None
    """A consequence that the caller should know of. The same words for every job that has it, naming no other queue."""


@dataclass(frozen=True)
class JobSelection:
    """Finished jobs of one queue. For archiving: those stuck since `finished_before`, or out of retries."""

    status: Literal["completed", "failed", "stuck", "exhausted"]
    finished_before: datetime
    finished_from: datetime | None = None
    reason_contains: str | None = None
    """As in `JobFilter`."""


@dataclass(frozen=True)
class NewJob:
    name: str | None
    data: JsonValue
    delay_ms: int
    priority: int | None
    """Lower runs first."""
    attempts: int | None
    """In all, counting the first."""
