"""Facts about work that is dropped or replaced because another job has its id or key."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from queue_doctor.model.snapshot import Section


class Timing(StrEnum):
    """What replacing a job does to the time at which it is due."""

    DUE = "due"
    """It is due between one replacement and the next."""
    PUT_OFF = "put_off"
    """Each replacement seems to move it a little further ahead."""
    PLANNED = "planned"
    """It is far ahead, or seems to have been chosen once and kept."""


@dataclass(frozen=True)
class ReplacedJobs:
    """Waiting jobs of one queue that were added long ago, and have been replaced too often to ever look old."""

    queue: str
    timing: Timing
    jobs: int
    replacements: int
    """Of all of them together."""
    first_added_at: datetime
    gap_seconds: float
    """The usual time from one replacement of a job to the next."""
    delay_seconds: float
    """How long after its last replacement such a job is usually due."""
    sample_ids: Sequence[str]
    sample_key: str


class HolderState(StrEnum):
    FAILED = "failed"
    COMPLETED = "completed"
    """The job may have been deleted since, and its key kept."""
    DELAYED = "delayed"


@dataclass(frozen=True)
class Holders:
    """Jobs that are not about to run, and that still have the id or key for which new jobs were dropped."""

    queue: str
    task: str | None
    """None where the queue does not mix tasks, and for those with too few drops to be told apart."""
    state: HolderState
    by_key: bool
    """Whether they hold a key, as opposed to the new jobs' own id."""
    jobs: int
    dropped: int
    since: datetime
    """The first drop on record. Where only the last is, when the first holder finished."""
    last_dropped_at: datetime
    outlived_seconds: float
    """The longest time from a holder's end to a drop on its behalf."""
    sample_id: str
    sample_key: str | None
    is_upper_bound: bool = False
    """Whether `dropped` includes adds from before the holders finished."""


@dataclass(frozen=True)
class AddPeriod:
    """What became of the adds of one task in a stretch of time."""

    queue: str
    task: str | None
    place: int
    """0 is the latest. Periods with one place cover the same time, and earlier ones are longer."""
    stored: int
    dropped: int
    held: int
    """The dropped adds that `Holders` account for."""
    first_at: datetime
    last_at: datetime


@dataclass(frozen=True)
class DroppedWork(Section):
    title = "jobs that were dropped or replaced for their id or key"
    replaced: Sequence[ReplacedJobs] = ()
    holders: Sequence[Holders] = ()
    periods: Sequence[AddPeriod] = ()
    """Only for queues that have dropped an add in the window, and only where each add leaves a record."""
