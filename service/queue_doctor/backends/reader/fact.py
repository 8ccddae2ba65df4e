"""What the reader knows about each kind of fact: which jobs it reads, how to ask for it, and how to read the answer."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import IntEnum, auto

from queue_doctor.backends.contract import KeptAnswer, ReadPlan
from queue_doctor.backends.declaration import Phase, System
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import Row, epoch
from queue_doctor.model.failures import RawError
from queue_doctor.model.snapshot import Section, Sections, Snapshot

UNSORTABLE = "xid '0'"
"""A constant to group by, from behind OFFSET 0. It makes the planner hash, where it would sort every job on disk."""

Answers = Mapping[str, list[Row]]
"""The rows of each of a fact's SELECTs, by its name. One that was not asked has none."""
ReadRows = Callable[[str, str], Awaitable[list[Row]]]
"""Runs one SELECT for a tool, given what completes "Could not read ..."."""


@dataclass(frozen=True)
class Installed:
    """One queue system in one schema, as far as it is known."""

    schema: Schema
    system: System
    found: Snapshot
    """The sections that have been read so far."""

    @property
    def layout(self) -> SchemaLayout:
        return SchemaLayout(self.schema)


@dataclass(frozen=True)
class Question(Installed):
    plan: ReadPlan
    kept: Mapping[str, KeptAnswer]
    """By purpose, the answers about slow-moving facts that are reused this time."""
    estimated: set[str]
    """The purposes of the facts that were read with `Rows.lighter`."""

    def as_of(self, slow_fact: "Fact") -> datetime:
        """When a slow-moving fact was read, so that another can take over from exactly there."""
        return self.kept[slow_fact.purpose].at if slow_fact.purpose in self.kept else self.plan.now


class Size(IntEnum):
    """How many rows a pool may come to. When a shared scan finds too many, the larger pools are read apart."""

    FEW = auto()
    STORM = auto()
    BACKLOG = auto()


@dataclass(frozen=True)
class Pool:
    """Jobs that a fact's SELECTs read as a relation with this name. One scan can fill the pools of several facts."""

    name: str
    phases: Sequence[Phase]
    columns: str
    """Names of `Columns`, with spaces between them."""
    where: str = "true"
    """A condition on those names."""
    since: datetime | None = None
    """Of the finished jobs, only those from this time on."""
    queues: Collection[str] | None = None
    latest: int | None = None
    """Where an index has the finish times, at most this many jobs of each finished phase."""
    size: Size = Size.FEW


@dataclass(frozen=True)
class Ask:
    selects: Mapping[str, str]
    """Each SELECT by a name."""
    pools: Sequence[Pool] = ()
    subjects: Collection[str] = ()
    """The queues that it is about, if not all. A kept answer is reused only if it was about all of them."""
    pause_seconds: float = 0
    """How long to wait first, for a second look at something that may be moving."""
    then: Callable[[Answers], "Ask | None"] | None = field(default=None, compare=False)
    """Gives a further read, if the answers call for one. Its answers are added to them."""


@dataclass(frozen=True)
class Fact:
    purpose: str
    """Completes "Could not read ..."."""
    fills: Sequence[type[Section]]
    ask: Callable[[Question], Ask | None]
    """It gives None when the sections so far show that there is nothing to look at."""
    parse: Callable[[Question, Answers], Sections]
    after: Sequence[type[Section]] = ()
    """The sections that say where to look, which puts the fact in the second round of reads."""
    uses: Sequence[type[Section]] = ()
    """Further sections that `parse` needs. Without one of either, the fact is unavailable for the same reason."""
    improves: Sequence[type[Section]] = ()
    """Sections of other facts that it adds to, and that are of use without it."""
    needs: Callable[[System], object] = lambda system: system.rows
    """For the reader's own facts: gives the part of a declaration without which a system cannot answer."""
    calls: Sequence[str] = ()
    """The system functions that it uses and that a hosted server may refuse."""
    is_urgent: bool = False
    """Whether it is still read when the jobs are too many to read everything."""
    is_slow_moving: bool = False
    """If so, the service reads it from a large table only now and then."""


def no_read(_question: Question) -> None:
    """The `ask` of a fact that is worked out from other sections alone."""


def sample_ids(order: str, most: int = 3) -> str:
    return f"(array_agg(id::text ORDER BY {order}))[1:{most}]"


def seconds_between(earlier: str, later: str) -> str:
    """Safe where either is `infinity`, which cannot be subtracted as a timestamp."""
    return f"({epoch(later)} - {epoch(earlier)})"


def by_queue(rows: Iterable[Row]) -> Mapping[str, list[Row]]:
    grouped: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        grouped[row["queue"]].append(row)
    return grouped


def error_of(row: Row) -> RawError | None:
    return None if row.get("error") is None else RawError(row["error"], row.get("error_label") or "")
