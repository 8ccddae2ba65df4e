"""What is normal for a queue, and what the service remembers of it. Times are in seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from queue_doctor.model.snapshot import Section

HOUR = 3600


def moment_of(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


class Hour(NamedTuple):
    """What one queue did in one hour of the clock. The first seven add up, and the rest are the highest reached."""

    arrived: float = 0
    completed: float = 0
    failed: float = 0
    restarts: float = 0
    """The starts beyond the first, of the completed jobs."""
    timed: float = 0
    """The completed jobs whose run time is known."""
    busy: float = 0
    log_busy: float = 0
    """The sum of the logarithms of their run times. One slow job moves their mean far less than it moves `busy`."""
    longest_run: float = 0
    longest_wait: float = 0
    longest_stop: float = 0
    """The time for which work was due, and none was started."""
    longest_silence: float = 0
    """The time since the last arrival."""
    retrying: float = 0


SUMMED = Hour._fields[:7]


@dataclass(frozen=True, kw_only=True)
class Usual:
    """None is a sign that the record does not show. "At this time" is within an hour of now, on earlier days."""

    days: int
    """On how many of the last seven days this time is on record. With none, the usual may raise an alarm, but can
    seldom excuse one: the whole record may be the incident."""
    record_seconds: float
    may_rest_at_weekends: bool = False
    """Whether it rests at other times, and the record does not show what it does at a weekend."""

    wait: float = 0
    """The longest in an ordinary hour."""
    longest_wait: float = 0
    longest_stop: float = 0
    longest_silence: float = 0
    """These three are what it reaches at this time or, if it has no daily rhythm, every other day."""
    has_daily_silence: bool = False
    """Whether its long silences end at the same time each day."""

    arrivals_per_hour: float | None = None
    """At this time, or else in any hour."""
    fewest_arrivals_per_hour: float = 0
    """At this time, on the quietest day."""
    most_arrivals_per_hour: float = 0
    mean_arrivals_per_hour: float = 0

    completed_per_hour: float = 0
    """In the busiest hour around this time."""
    most_at_once: int = 0
    """Only as many as have been needed, so the workers may have more slots."""

    run: float | None = None
    mean_run: float | None = None
    slowest_hourly_run: float = 0
    """The typical run in the slowest hour of an ordinary day."""
    longest_run: float | None = None

    failed_share: float | None = None
    worst_failed_share: float = 0
    """In the worst hour of an ordinary day, or at this time."""
    most_failed_per_hour: float = 0
    restarts_per_job: float | None = None
    worst_restarts_per_job: float = 0
    most_restarts_per_hour: float = 0
    retrying: float = 0

    @property
    def longest_delay(self) -> float:
        """How long work is left at this time, whether it waits its turn or nothing is started."""
        return max(self.longest_wait, self.longest_stop)


@dataclass(frozen=True)
class Usuals(Section):
    title = "what is usual for each queue"
    by_series: Mapping[tuple[str, str | None], Usual]
    """By queue and task. The task is None for the whole queue."""

    def of(self, queue: str, task: str | None = None) -> Usual | None:
        return self.by_series.get((queue, task))


@dataclass(frozen=True)
class FailedWork:
    """The jobs of one queue that a storm left failed."""

    queue: str
    error: str
    """A digest of the error's fingerprint."""
    since: datetime
    until: datetime
    jobs: int
    """The most that there have been."""
    subject: Sequence[str] = ()
    """That of the storm's finding, once it is remembered. A storm can span several errors and queues."""


@dataclass(frozen=True)
class OpenStorms(Section):
    title = "earlier storms whose jobs were still failed at the last reading"
    storms: Sequence[FailedWork] = field(default_factory=list)
