"""What a diagnosis asks of a queue system, and the small things that it hears back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Self

from queue_doctor.db.sql import Row
from queue_doctor.model.snapshot import Section, Sections
from queue_doctor.model.traffic import RECENT_PERIODS
from queue_doctor.model.usual import FailedWork

_LONGEST_KEPT = timedelta(hours=1)


@dataclass(frozen=True)
class KeptAnswer:
    """The rows of an earlier read, for a fact that need not be read every time."""

    at: datetime
    rows: Mapping[str, list[Row]]
    subjects: Collection[str] = ()


SlowFacts = dict[tuple[str, timedelta], KeptAnswer]
"""By the purpose of a read and its window."""


@dataclass(frozen=True)
class ReadPlan:
    now: datetime
    window: timedelta
    sections: frozenset[type[Section]]
    """The sections that are wanted. A backend may return more."""
    burst_failures: int
    burst_per_minute: int
    """Minute-by-minute detail is worth reading only for queues that reach both of these."""
    long_wait: timedelta
    """A queue's progress is worth reading only if something in it has been due for longer than this."""
    broker_urls: Sequence[str] = ()
    """Prometheus endpoints of the processes in front of the database, for systems that have any."""
    statement_seconds: float = 5
    too_slow: Collection[str] = ()
    """The purposes of the reads that have lately run into that timeout here. Ask for less this time."""
    burst_dominant_share: float = 0
    """An error that never makes up this share of the failures around it is no storm."""
    patience: Callable[[str], timedelta] | None = None
    """The long wait of one queue. `long_wait` is the shortest of them."""
    slow_facts: SlowFacts = field(default_factory=dict)
    """What earlier reads of this source found, for the facts that need not be read every time."""
    slow_tier: timedelta = timedelta()
    """How old those may be."""
    last_read: Sections = field(default_factory=dict)
    """The sections of the last read of this source. They only suggest where to look."""
    missed_heartbeats: float = 3
    """After this many, a running job is taken to be stuck whatever its queue."""
    reads_payloads: bool = False
    open_storms: Sequence[FailedWork] = ()

    @property
    def window_start(self) -> datetime:
        return self.now - self.window

    def long_wait_of(self, queue: str) -> timedelta:
        return self.patience(queue) if self.patience else self.long_wait

    @property
    def short_wait(self) -> timedelta:
        """A queue's pace is worth reading only if something in it has been due for longer than this."""
        return self.long_wait / RECENT_PERIODS

    def forget_old_facts(self) -> None:
        for key in [key for key, kept in self.slow_facts.items() if self.now - kept.at >= _LONGEST_KEPT]:
            del self.slow_facts[key]

    def wants(self, *kinds: type[Section]) -> bool:
        return not self.sections.isdisjoint(kinds)


@dataclass(frozen=True)
class Capability:
    name: str
    available: bool
    detail: str

    @classmethod
    def of(cls, name: str, available: bool, if_so: str, if_not: str) -> Self:
        return cls(name, available, if_so if available else if_not)


@dataclass(frozen=True)
class Refusal:
    """A schema that belongs to a queue system, in a layout that we would misread."""

    dialect: str
    reason: str


@dataclass(frozen=True)
class HelpfulIndex:
    sql: str
    effect: str
    """What it saves a diagnosis, and what it costs the workers."""


@dataclass(frozen=True)
class Trial:
    """A cheap read by which `check` finds mistakes in what a user has said of a table."""

    select: str
    problem: Callable[[Row], str]
    """Puts one of its rows into words."""


def heartbeats(are_readable: bool) -> Capability:
    return Capability.of(
        "heartbeats",
        are_readable,
        "A dead worker is told from a slow job by its heartbeats.",
        "This version records no heartbeats, or the role cannot read them, so stuck jobs go by age.",
    )
