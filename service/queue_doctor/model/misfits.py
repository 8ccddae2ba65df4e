"""Facts about the rows of a home-made job table that its description does not account for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from queue_doctor.model.snapshot import Section


@dataclass(frozen=True)
class Strays:
    """The rows of one queue that have the same value in the state column, and match no state."""

    queue: str
    value: str | None
    """None where the table has no state column."""
    count: int
    latest_at: datetime | None


@dataclass(frozen=True)
class StrayRows(Section):
    title = "rows that match no state"
    groups: Sequence[Strays]
    known_values: Sequence[str]


@dataclass(frozen=True)
class DoubtfulTimes(Section):
    title = "times that are missing or impossible"
    undated_waiting: Mapping[str, int]
    """By queue, the due jobs that have no time to tell their wait by."""
    undated_running: Mapping[str, int]
    """By queue, the running jobs that have no time to tell their age by, and may be old."""
    ahead: Mapping[str, datetime]
    """By queue, the latest time at which a job claims to have been added or started, where that is yet to come."""
    before_2000: Mapping[str, datetime]
    """By queue, the earliest time at which an unfinished job claims to have been added, where that is so early."""
