"""Facts about recurring schedules."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from queue_doctor.model.snapshot import Section


@dataclass(frozen=True)
class Schedule:
    queue: str
    key: str
    expression: str
    zone: str
    registered_at: datetime | None
    """None only with `next_due_at`, `is_finished` or `why_unknown`."""
    kind: Literal["cron", "rrule", "every", "fugit"] = "cron"
    to_the_second: bool = False
    """Otherwise it fires at most once a minute, and firings are known only by their minute."""
    saved_at: datetime | None = None
    """The latest registration, which may or may not have changed the expression."""
    settled_until: datetime | None = None
    """No tick up to here is owed, where the library keeps such a mark."""
    next_due_at: datetime | None = None
    """Where the system stores its next tick, this alone decides, and the expression is only shown."""
    is_finished: bool = False
    """Whether the schedule has reached its end date or its limit."""
    has_fired: bool = False
    """Known to have fired, even if the time is no longer on record."""
    last_fired_at: datetime | None = None
    previous_fired_at: datetime | None = None
    back_to_back: Sequence[datetime] = ()
    """Recent minutes in which it fired, having fired in the minute before too."""
    past_ticks: tuple[datetime, ...] = ()
    """The latest ticks of its present expression, newest first, where its zone must be worked out from them."""
    why_unknown: str | None = None
    """A sentence, if the record cannot show whether it is on time."""


@dataclass(frozen=True)
class Schedules(Section):
    title = "schedules"
    entries: Sequence[Schedule]
    last_pass_at: datetime | None
    """When a scheduler last looked for due ticks. None if none ever has."""
    history_start: datetime | None = None
    """Firings before this may have been pruned."""
    one_bad_schedule_stops_all: bool = False
    has_scheduler: bool = True
    """False where each queue's own workers fire its schedules. `last_pass_at` then means nothing."""
    run_in_their_own_processes: bool = False
    """Without a scheduler: whether each runs, and makes no job, in the processes whose code has it. Its row outlives
    that code, and `last_pass_at` is the latest sign of any such process."""


@dataclass(frozen=True)
class DoubledTicks:
    """Ticks at which one queue was sent the same payload more than once."""

    queue: str
    keys: Sequence[str]
    ticks: int
    most_copies: int
    first_at: datetime
    last_at: datetime


@dataclass(frozen=True)
class Duplicates(Section):
    title = "schedule firings"
    groups: Sequence[DoubledTicks]


@dataclass(frozen=True)
class Pileup:
    """Jobs from separate ticks of one schedule, all due and not yet started."""

    queue: str
    key: str
    ticks: int
    oldest_at: datetime
    newest_at: datetime


@dataclass(frozen=True)
class Pileups(Section):
    title = "ticks that wait together"
    groups: Sequence[Pileup]
    """From two ticks up."""
