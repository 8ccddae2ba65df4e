"""Facts about keys that let only one job run at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from queue_doctor.model.failures import RawError
from queue_doctor.model.queues import ActiveCohort
from queue_doctor.model.snapshot import Section


class Holder(StrEnum):
    RUNNING = "running"
    """A job that is marked as running. Whether it is stuck is for the rule to say."""
    FAILED = "failed"
    """A job that has failed for good, and keeps its place in the order."""
    PARKED = "parked"
    """A job that is waiting to run again, but that no worker can take."""
    DEFERRED = "deferred"
    """A job that is first in line, but was scheduled for later."""
    GONE = "gone"
    """A lock with no job behind it."""
    BUSY = "busy"
    """A job that runs normally, while every fetch fails on the next job with its key. Only a rule concludes this."""
    CACHED = "cached"
    """An entry in the system's cache of keys in use, with no running job behind it."""
    BATCHED = "batched"
    """A due job that each fetch takes together with another of its key, so that the fetch fails."""


@dataclass(frozen=True)
class HeldKey:
    queue: str
    """The queue of the jobs that wait."""
    key: str
    holder: Holder
    holder_id: str | None
    held_since: datetime | None
    waiting: int
    """Due jobs of this queue with this key."""
    run: ActiveCohort | None = None
    """The holder alone, if it is running. It may be in another queue."""
    error: RawError | None = None
    stalls_queue: bool = False
    """Whether jobs with other keys are held up too."""
    others_waiting: int = 0
    others_since: datetime | None = None
    """How many such jobs are due, and since when, where that is known."""
    drops_new_jobs: bool = False
    """Whether a job that is sent with this key is discarded."""
    holder_queue: str | None = None
    """The queue of a holder that is not running, where that may be another queue."""


@dataclass(frozen=True)
class HeldKeys(Section):
    title = "keys that run one job at a time"
    keys: Sequence[HeldKey]
    """The keys that hold up or drop a job. If there are many, those held longest in each queue."""
