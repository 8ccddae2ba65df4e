"""The words of the simulation. Times are seconds since it began, and every fault begins at `ONSET`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

MINUTE, HOUR, DAY = 60, 3600, 86_400
KEPT = 7.5 * DAY
"""For how long finished jobs stay: a week, and half a day until the daily sweep."""
ONSET = KEPT
END = ONSET + DAY

SUCCEEDED, FAILED, LOST = "succeeded", "failed", "lost"
"""How a run ends. A lost one has no result, and the library takes its job back."""


class Arrival(NamedTuple):
    at: float
    task: str
    seconds: float
    """How long it takes to run."""
    shop: str
    luck: int
    """Decides its fate, so that it has the same one with and without a fault."""
    sent_with: float
    """The same for the jobs of one burst or batch."""


class Run(NamedTuple):
    due: float
    started: float
    ended: float
    """For a lost run, when the job is taken back."""
    outcome: str
    error: str | None
    slot: int


@dataclass(slots=True)
class Job:
    arrival: Arrival
    due: float
    runs: list = field(default_factory=list)
    state: str = "waiting"
    """Or running, completed or failed. A job in backoff is waiting, and not yet due."""


@dataclass
class Workload:
    arrivals: list
    slots: int
    attempts: int
    backoff: int
    """Seconds before the first retry. It doubles with each."""
    error: Callable
    """Takes an arrival, the number of its attempt and the time. Returns the error that it meets on an ordinary day."""
    about: dict
    shifts: list | None = None
    """The starts and ends of the times at which workers run, if they do not always."""
    cold_start: float | None = None
    """If set, workers start this long after there is work, and leave when they have been idle for a while."""
    is_punctual: bool = False
    """Whether its work is sent by a clock, so that a single missed or failed run matters."""
    has_planned_waits: bool = False
    """Whether long waits come at known hours, and so excuse none at other times."""


@dataclass(frozen=True)
class Library:
    """What a queue library does that changes the course of events."""

    pickup: float = 0.05
    """The longest that an idle worker takes to see a job."""
    backoff: Callable = lambda first, attempt, chance: first * 2 ** (attempt - 1)
    takes_back_after: float | None = None
    """Seconds from the start of a lost run. Without it, the queue's own expiry decides."""
    takes_back_live_runs: bool = False
    retries_keep_their_place: bool = False
    """Whether jobs are taken in the order in which they were sent, or else that in which they became due."""


@dataclass
class History:
    """Everything that has happened in one queue by `now`."""

    now: float
    jobs: list
    shifts: list
    expiry: int

    def waits(self):
        """Of the jobs that are due now."""
        return [self.now - job.due for job in self.jobs if job.state == "waiting" and job.due <= self.now]

    def runs_since(self, time):
        return [run for job in self.jobs for run in job.runs if run.started >= time]


def chance(arrival, attempt, purpose):
    """A number from 0 to 1 that is always the same for the same job, attempt and purpose."""
    return hash((arrival.luck, attempt, purpose)) * 0x9E3779B97F4A7C15 % 2**64 / 2**64
