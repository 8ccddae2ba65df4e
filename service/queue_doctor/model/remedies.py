"""What a rule wants done or shown. A backend turns each into SQL or a library call."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from queue_doctor.model.dropped import HolderState
from queue_doctor.model.keys import HeldKey
from queue_doctor.model.maintenance import Drift
from queue_doctor.model.queues import StuckLimits
from queue_doctor.model.server import Counter, Horizon, Index, Session
from queue_doctor.model.slices import Slice


@dataclass(frozen=True)
class PauseQueue:
    queue: str


@dataclass(frozen=True)
class ResumeQueue:
    queue: str


@dataclass(frozen=True)
class AddBackoff:
    queue: str
    delay_seconds: int


@dataclass(frozen=True)
class SetExpiry:
    queue: str
    seconds: int


@dataclass(frozen=True)
class ErrorSelector:
    keys: Sequence[str]
    """The backend's own keys for the error's groups."""
    phrase: str | None
    """Text that this error has and the queue's others do not, if there is any. It holds nothing that is masked."""
    has_fields: bool = False
    """Whether the error holds values of fields, which takes a longer expression to work out its key."""


@dataclass(frozen=True)
class ShownError:
    selector: ErrorSelector
    text: str
    """Masked, as the finding shows it."""


@dataclass(frozen=True)
class RetryFailed:
    """Retry a batch of the jobs that failed for good with this error, between these times."""

    queue: str
    error: ErrorSelector
    start: datetime
    end: datetime
    batch: int
    policy: str | None
    """The queue's own, which may limit how many jobs can wait at once."""
    only: Slice | None = None


@dataclass(frozen=True)
class TakeBack:
    """Have the queue take back these jobs, if they are still on the run that had begun by `started_by`."""

    queue: str
    job_ids: Sequence[str]
    started_by: datetime


class Lever(StrEnum):
    SLOTS = "slots"
    POLLING = "polling"
    TIME_LIMIT = "time limit"
    OWN_WORKERS = "own workers"
    KEYS = "keys"
    BATCHES = "batches"


@dataclass(frozen=True)
class Tune:
    """Change how the workers are set up. A system says how in words, since that is in the application's code."""

    lever: Lever


@dataclass(frozen=True)
class ReleaseStuck:
    """Have the queue take back the jobs that were stuck at `as_of`, and still are."""

    queue: str
    as_of: datetime
    limits: StuckLimits
    sample_ids: Sequence[str]
    workers: Sequence[str]


@dataclass(frozen=True)
class RestoreConsumer:
    queue: str
    group: str | None


@dataclass(frozen=True)
class RetryChildren:
    """Retry the jobs that had failed by `as_of`, and that this queue's blocked jobs wait for."""

    queue: str
    as_of: datetime
    sample_parent_ids: Sequence[str]


@dataclass(frozen=True)
class ParkJobs:
    """Take poison jobs out of circulation, keeping their payloads."""

    queue: str
    job_ids: Sequence[str]
    as_of: datetime


@dataclass(frozen=True)
class SaveDeadLetters:
    queue: str
    as_of: datetime


@dataclass(frozen=True)
class RedriveDeadLetters:
    queue: str
    as_of: datetime


@dataclass(frozen=True)
class ResendDeadLetters:
    """Make a new job of one dead letter that is a copy of a job which no longer exists."""

    queue: str
    letter_id: str


@dataclass(frozen=True)
class ClearDeadLetters:
    """Delete the dead letters that are copies of a job which has since been retried, or cancelled."""

    queue: str
    as_of: datetime


@dataclass(frozen=True)
class CreateDeadLetterQueue:
    queue: str
    """The queue that lacks one."""


@dataclass(frozen=True)
class RestartSweep:
    name: str


@dataclass(frozen=True)
class ResetSwitch:
    name: str


@dataclass(frozen=True)
class EnableRetention:
    queue: str


@dataclass(frozen=True)
class DropConsumerGroup:
    queue: str
    group: str


@dataclass(frozen=True)
class FireTimers:
    queue: str


@dataclass(frozen=True)
class DrainSpool:
    broker: str


@dataclass(frozen=True)
class Unschedule:
    queue: str
    keys: Sequence[str]
    in_favour_of: Sequence[str] = ()
    """If given, nothing is removed unless all of these schedules still exist."""
    expression: str | None = None
    """If given, a schedule that has since been given another timetable is kept."""


@dataclass(frozen=True)
class DeleteFailed:
    queue: str
    before: datetime


@dataclass(frozen=True)
class DeleteQueue:
    queue: str


@dataclass(frozen=True)
class FreeKey:
    """Get this one holder moving, if it still holds the key in the same way. Order is kept."""

    held: HeldKey
    as_of: datetime


@dataclass(frozen=True)
class SkipHolder:
    """Give up on this one holder, so that the jobs behind it run without it."""

    held: HeldKey


@dataclass(frozen=True)
class Holding:
    """The jobs in one state for whose id or key adds were dropped between two times."""

    queue: str
    task: str | None
    state: HolderState
    by_key: bool
    since: datetime
    as_of: datetime


@dataclass(frozen=True)
class RunHolders:
    holding: Holding


@dataclass(frozen=True)
class ReleaseHolders:
    holding: Holding


@dataclass(frozen=True)
class RunPutOff:
    """Make the jobs due that were added before this time, and that each new add still puts off."""

    queue: str
    added_before: datetime


@dataclass(frozen=True)
class StopDropping:
    """Change how the producer adds jobs."""

    is_replaced: bool


@dataclass(frozen=True)
class DropOldTicks:
    """Cancel the waiting jobs of this schedule that are older than its newest."""

    queue: str
    key: str
    newest_at: datetime


@dataclass(frozen=True)
class KeepLonger:
    """Put off the deletion of the unfinished jobs that were at risk at `as_of`."""

    queue: str
    as_of: datetime


@dataclass(frozen=True)
class DeleteLeftovers:
    """Delete one batch of the finished jobs that were past their retention, or LONG_KEPT, at `as_of`."""

    queue: str
    as_of: datetime
    is_overdue: bool


@dataclass(frozen=True)
class RepairSchema:
    drift: Drift


@dataclass(frozen=True)
class CancelStatement:
    session: Session


@dataclass(frozen=True)
class EndSession:
    session: Session


@dataclass(frozen=True)
class RollBackPrepared:
    name: str


@dataclass(frozen=True)
class DropSlot:
    horizon: Horizon


@dataclass(frozen=True)
class Vacuum:
    tables: Sequence[str]


@dataclass(frozen=True)
class EnableAutovacuum:
    table: str


@dataclass(frozen=True)
class DropIndex:
    index: Index


@dataclass(frozen=True)
class RebuildIndex:
    index: Index


@dataclass(frozen=True)
class RewindCounter:
    counter: Counter


ServerRemedy = (
    CancelStatement
    | EndSession
    | RollBackPrepared
    | DropSlot
    | Vacuum
    | EnableAutovacuum
    | DropIndex
    | RebuildIndex
    | RewindCounter
)
"""The remedies that act on PostgreSQL itself, and so are the same for every queue system."""

Remedy = (
    ServerRemedy
    | FreeKey
    | SkipHolder
    | RunHolders
    | ReleaseHolders
    | RunPutOff
    | StopDropping
    | DropOldTicks
    | KeepLonger
    | DeleteLeftovers
    | RepairSchema
    | PauseQueue
    | ResumeQueue
    | AddBackoff
    | SetExpiry
    | RetryFailed
    | ReleaseStuck
    | TakeBack
    | Tune
    | Unschedule
    | DeleteFailed
    | DeleteQueue
    | RestoreConsumer
    | RetryChildren
    | ParkJobs
    | SaveDeadLetters
    | RedriveDeadLetters
    | ResendDeadLetters
    | ClearDeadLetters
    | CreateDeadLetterQueue
    | RestartSweep
    | ResetSwitch
    | EnableRetention
    | DropConsumerGroup
    | FireTimers
    | DrainSpool
)


class Topic(StrEnum):
    ERRORS = "errors"
    RUN_TIMES = "run times"
    ACTIVE = "active jobs"
    SCHEDULES = "schedules"
    SENDS = "sends"
    JOBS = "jobs"
    STATES = "states"
    BACKLOG = "backlog"
    BLOCKED_FLOWS = "blocked flows"
    REDELIVERIES = "redeliveries"
    DEAD_LETTERS = "dead letters"
    MAINTENANCE = "upkeep"
    SWITCHES = "switches"
    RETENTION = "retention"
    TIMERS = "timers"
    SPOOLS = "spools"
    KEYS = "held keys"
    DROPS = "dropped adds"
    PILEUPS = "waiting ticks"
    LAPSING = "deletion times"
    LEFTOVERS = "old finished jobs"
    SIZES = "payload sizes"
    MIGRATIONS = "migrations"
    CLOSE_CALLS = "successful run times"
    HOURS = "finished jobs by hour"
    STRAYS = "rows in no state"
    CLOCKS = "earliest and latest times"


class ServerTopic(StrEnum):
    HORIZONS = "horizons"
    TABLES = "tables"
    LOCKS = "locks"
    CONNECTIONS = "connections"
    INDEXES = "indexes"
    SEQUENCES = "sequences"
    SCHEMA = "schema"


@dataclass(frozen=True)
class Proof:
    """What a finding's `verify` query should show. A backend meets only the topics of the sections that it fills."""

    topic: Topic
    queue: str | None = None
    """None for the whole installation."""
    since: datetime | None = None
    """For errors and run times, where to start. For states, the start of the window."""
    error: ShownError | None = None
    task: str | None = None
    shown_ids: Sequence[str] = ()
    """The ids, keys and worker names in the finding's evidence. The query prints any other only as a digest."""


@dataclass(frozen=True)
class ServerProof:
    topic: ServerTopic
    names: Sequence[str] = ()
    """The tables or sequences to show."""
    shown_ids: Sequence[str] = ()
    """As in `Proof`."""
