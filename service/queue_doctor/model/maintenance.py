"""Facts about the queue system's own machinery: its sweeps, switches, retention and brokers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from queue_doctor.model.failures import RawError
from queue_doctor.model.snapshot import Section


@dataclass(frozen=True)
class FailedPasses:
    """Work that is still undone, although a sweep has begun a pass over it since it became due."""

    since: datetime
    leaves_stuck_jobs: bool
    leaves_old_jobs: bool
    cause: str | None = None
    """The likely reason, as a clause that can follow "because". Never with a queue's name."""


@dataclass(frozen=True)
class Sweep:
    """A chore that the queue system must run regularly."""

    name: str
    purpose: str
    """Completes "Nothing ...", as in "takes back the jobs of dead workers"."""
    last_ran_at: datetime | None
    period_seconds: float | None = None
    """None where the schema does not say, so that a long silence may be a long period."""
    is_disabled: bool = False
    overdue_since: datetime | None = None
    """When the oldest piece of work that it has left undone became due."""
    takes_back_jobs: bool = False
    """Whether it is what recovers the jobs of dead workers."""
    is_recorded: bool = True
    """False where its runs leave no mark, so that only undone work shows that it has stopped."""
    failed_passes: FailedPasses | None = None


@dataclass(frozen=True)
class SweepBlocker:
    """Jobs that make a sweep fail as a whole, because their queue has no dead-letter queue to move them to."""

    queue: str
    jobs: int
    blocks_from: datetime
    """In the future if the first of them has yet to time out, and so may still succeed."""
    sample_ids: Sequence[str]
    is_certain: bool = True
    """False where it cannot be told whether this version of the sweep creates the queue itself."""


@dataclass(frozen=True)
class Maintenance(Section):
    title = "its own maintenance"
    sweeps: Sequence[Sweep] = ()
    blockers: Sequence[SweepBlocker] = ()


@dataclass(frozen=True)
class Switch:
    name: str
    is_on: bool
    effect: str
    """What the position does, as a sentence."""
    since: datetime | None
    stops_work: bool
    """Whether messages are being held up, as opposed to a side feature being off."""


@dataclass(frozen=True)
class Switches(Section):
    title = "maintenance switches"
    thrown: Sequence[Switch]
    """Only those that are not in their normal position."""


@dataclass(frozen=True)
class RetainedLog:
    """A queue that is a log: consuming deletes nothing, and only retention does."""

    queue: str
    messages: int
    last_write_at: datetime | None
    groups: int
    """How many consumer groups have a cursor in it."""
    keep_any_seconds: int | None = None
    """The limit in force on any message's age, read or not."""
    keep_consumed_seconds: int | None = None
    """The limit in force on messages that every group has read."""
    has_unused_windows: bool = False
    """Limits are set, but the flag that turns them on is not."""
    bytes: int | None = None


@dataclass(frozen=True)
class LogRetention(Section):
    title = "the retention of a log"
    logs: Sequence[RetainedLog]


@dataclass(frozen=True)
class Spool:
    """One broker's buffer on disk, for pushes that it could not write to the database. None is unknown."""

    broker: str
    reaches_database: bool | None = None
    pending: int | None = None
    lost: int | None = None
    """Since the broker started."""
    problem: str | None = None
    """Why it could not be asked."""


@dataclass(frozen=True)
class Spools(Section):
    title = "a broker's disk spool"
    is_remembered = True
    brokers: Sequence[Spool]


@dataclass(frozen=True)
class Drift:
    """One way in which a schema differs from what its own record of migrations promises."""

    kind: Literal["missing", "version", "migration_failed", "migration_pending", "stranded_jobs"]
    subject: str
    """The object or migration. Never a queue's name."""
    problem: str
    """A sentence without its full stop, which can follow "because"."""
    effect: str
    """What follows from it, as a sentence."""
    stops_work: bool = False
    since: datetime | None = None
    error: RawError | None = None


@dataclass(frozen=True)
class Drifts(Section):
    title = "its migrations"
    found: Sequence[Drift]


@dataclass(frozen=True)
class LibraryWarning:
    """Warnings of one type that the queue library stored about itself, within the window."""

    type: str
    count: int
    last_at: datetime
    rules: Collection[str]
    """The rules whose findings it bears on."""
    queue: str | None = None


@dataclass(frozen=True)
class LibraryWarnings(Section):
    title = "its own warnings"
    found: Sequence[LibraryWarning]
