"""Facts about how fast work arrives and finishes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from queue_doctor.model.snapshot import Section

RECENT_PERIODS = 3
_EDGES_IN_PERIODS = (0, 1, 2, 3, 6, 12, 24, 48)


def period_edges(now: datetime, long_wait: timedelta) -> list[datetime]:
    """Oldest first. Three equal periods fill the last long wait, and those before them double in length."""
    return [now - long_wait / RECENT_PERIODS * edge for edge in reversed(_EDGES_IN_PERIODS)]


@dataclass(frozen=True)
class Period:
    start: datetime
    end: datetime
    arrived: int
    """Jobs that became due in it, whatever has become of them since."""
    finished: int
    """Completed, or failed for good."""
    busy_seconds: float | None = None
    """The run times of the finished jobs, added up."""

    @property
    def seconds(self) -> float:
        return (self.end - self.start).total_seconds()


@dataclass(frozen=True)
class Pace:
    periods: Sequence[Period]
    """Oldest first. A period whose finished jobs may have been deleted is left out, with all before it."""


@dataclass(frozen=True)
class Traffic(Section):
    title = "how fast jobs arrive and finish"
    by_queue: Mapping[str, Pace]
    """Only queues in which something has been due for a whole period, and whose finished jobs are on record."""
