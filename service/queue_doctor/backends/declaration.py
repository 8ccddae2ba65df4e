"""How a queue system says where its jobs are and what its columns mean. The reader writes the SQL from this."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import TYPE_CHECKING
from uuid import UUID

from queue_doctor.backends.contract import Capability, HelpfulIndex, Trial
from queue_doctor.model.failures import Ending
from queue_doctor.model.remedies import Lever, Proof, Remedy
from queue_doctor.model.report import Command
from queue_doctor.model.snapshot import Section, Unavailable
from queue_doctor.model.storage import LONG_KEPT

if TYPE_CHECKING:
    from queue_doctor.backends.reader.fact import Fact, Installed

SAMPLED = "\0"
"""In a source that is a union of tables, it follows the name of each, where a sample of its pages can be asked for."""


class Phase(StrEnum):
    WAITING = "waiting"
    """Not finished and not running: due, deferred, blocked, or awaiting a retry."""
    RETRYING = "retrying"
    """The waiting jobs that have been started before. Declare it only if they are quicker to find than all of them."""
    RUNNING = "running"
    FAILED = "failed"
    """Failed for good."""
    DELETED = "deleted"
    """Failed for good and then deleted, so that only a log shows them. With a `Rows.source`, that log is as full as
    the record of completed jobs, and they count wherever failed jobs do."""
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    STRAY = "stray"
    """In a state that the declaration does not know."""
    ARCHIVED_STRAY = "archived stray"
    """The same in a second source."""


class IdType(Enum):
    INTEGER = ("int8", "hashint8")
    """It rises as jobs are added."""
    UUID = ("uuid", "uuid_hash")
    """It is random, so the first jobs in its order are a fair sample."""
    TEXT = ("text", "hashtext")
    """Applications may choose it, so it is masked like any job text."""

    def __init__(self, sql: str, hash_function: str) -> None:
        self.sql, self.hash_function = sql, hash_function

    def stored(self, given: str) -> str | None:
        """An id as PostgreSQL prints it, or None if no job can have it."""
        if self is IdType.INTEGER:
            return str(int(given)) if re.fullmatch("[0-9]{1,19}", given) and int(given) < 2**63 else None
        with suppress(ValueError):
            return str(UUID(given)) if self is IdType.UUID else given
        return None


@dataclass(frozen=True, kw_only=True)
class Columns:
    """An SQL expression for each thing that a job can record. None means that this system does not record it.

    Names that end in `_at` or `_since` are timestamptz. A column costs nothing in the reads that do not use it.
    """

    id: str | None = None
    queue: str | None = None
    origin_queue: str | None = None
    """For a job that was moved to a dead-letter queue, the queue in which it failed and is counted as failed."""
    task: str | None = None
    state: str | None = None
    """The system's own word."""
    priority: str | None = None
    is_low_priority: str = "false"
    """Whether a job gives way to those with the default priority."""
    serial: str | None = None
    """A number that rises with each job that is added, to the queue or to any."""
    attempts: str | None = None
    """How many times the job has been started, counting a run that is under way."""
    max_attempts: str | None = None

    created_at: str | None = None
    due_at: str | None = None
    """Null for a job that was due as soon as it was added. It is read for every waiting job, so it must be cheap."""
    arrived_at: str | None = None
    """When it first became due. By default, the later of the two above."""
    waiting_since: str | None = None
    """When a waiting job last became due. By default, its arrival."""
    waited_seconds: str | None = None
    """How long a completed job waited for a worker, or null if that is not telling. By default, until its start."""
    started_at: str | None = None
    """The start of the latest run."""
    finished_at: str | None = None
    is_blocked: str = "false"
    """Whether a waiting job is held back by another job, so that even an idle worker could not take it."""
    is_dead_letter: str = "false"
    """Whether a waiting job waits for a person, not for a worker."""

    has_failed: str | None = None
    """Whether an unfinished job has a failed run behind it."""
    failed_at: str | None = None
    """The end of the latest failed run, or the nearest time on record."""
    first_failed_at: str | None = None
    """For a job that has failed more than once, where it can be worked out. It keeps a storm's start from moving."""
    error: str | None = None
    """The message of the latest failed run, without its stack trace."""
    error_label: str | None = None
    """Tells errors apart word for word, whereas messages are compared without their ids, paths and dotted names."""
    whole_error: str | None = None
    """The text that a caller's filter searches. By default, the message."""
    has_error: str | None = None
    """Whether there is an error to show. By default, only if the job has failed and has not succeeded since."""
    error_bytes: str | None = None
    ending: str | None = None
    """The `Ending` of the latest failed run. It goes with `expiry_seconds`."""

    worker: str | None = None
    heartbeat_at: str | None = None
    heartbeat_seconds: str | None = None
    expiry_seconds: str | None = None
    is_near_expiry: str | None = None
    """Whether a completed job used CLOSE_TO_EXPIRY of its time."""
    lease_ends_at: str | None = None
    lease_grace_seconds: str | None = None
    """How long after that the system's own recovery may normally take."""
    silent_starts: str | None = None
    """How many of the job's starts ended with no result, as when its worker died."""
    is_past_limit: str = "false"
    """Whether the system's own limit on those has been reached, or has failed to stop them."""
    will_run_again: str | None = None
    """By default, true of every job that has not failed for good."""
    restarting_since: str | None = None
    """By default, since the job was added."""

    key: str | None = None
    """A key by which the system keeps jobs from running together, or from being added twice."""
    job_group: str | None = None
    """A group or tenant that the system itself knows the job by."""
    batch: str | None = None
    """For a job that has failed, the same in all that a worker took and failed together."""
    key_holder: str | None = None
    """Where jobs with one key run one at a time, in any queue: the id of the one that runs, or is first in line."""
    schedule: str | None = None
    """Names the schedule that sent the job. Null for any other job."""
    is_scheduled: str | None = None
    """Whether a schedule sent the job, as far as can be told."""

    payload: str | None = None
    may_be_large: str | None = None
    """A cheaper way to find the jobs with a large payload or error than to measure each."""
    output: str | None = None
    options: str | None = None
    progress: str | None = None
    headline: str | None = None
    """JSON with a few fields of the payload that say what the job is. It goes with `System.read_headline`."""
    dead_letter: str | None = None
    """The queue that holds the job if it fails for good."""
    more: Mapping[str, str] = field(default_factory=dict)
    """Further columns by name, for the system's own facts and orders."""


@dataclass(frozen=True)
class Recent:
    """How to find the jobs that finished since some time, without reading the older ones."""

    where: Callable[[str], str]
    """Turns the SQL for that time into a condition that an index can serve."""
    sort_key: str
    """What that index orders them by, from the oldest to the newest."""
    source: Callable[[str], str] | None = None
    """Another FROM for that time, such as a log of events. It must still call the job's row `job`."""
    finished_at: str | None = None
    """The time in that source, where it is cheaper than the column's own expression."""


@dataclass(frozen=True)
class Rows:
    """The jobs of one phase."""

    where: str
    """Spelt as the library's index has it, or the index is not used."""
    recent: Recent | None = None
    is_indexed_by_queue: bool = False
    """Whether its index begins with the queue and then has the finish time, so that it needs the queues named."""
    source: str | None = None
    """Another FROM than the system's, such as an archive."""
    columns: Columns | None = None
    """Other columns than the system's, for another source or because they are simpler in this phase."""
    lighter: str | None = None
    """For after a timeout: a condition that is quicker than `where`, but misses some of the jobs."""


NONE_KEPT = Rows("false")
"""The failed jobs of a system that keeps none. Their count is then unknown, and not zero."""


@dataclass(frozen=True)
class Listing:
    """The jobs that `list_jobs` shows for one state."""

    phases: Phase | Sequence[Phase] | None
    where: str | None = None
    order: str | None = None
    """By the names of `Columns`. By default, newest first."""


@dataclass(frozen=True)
class OldJobs:
    """The finished jobs that have outstayed their time."""

    where: Callable[[str], str] | None = None
    """Turns the SQL for the present time into a condition. By default, those of the phase that finished long ago."""
    phase: Phase | None = None
    overdue_since: str = "NULL::timestamptz"
    """When the system's own clean-up should have deleted the job."""
    is_deliberate: str = "false"
    """Whether someone chose to keep the job for ever."""


def long_before(now: str) -> str:
    return f"({now} - interval '{LONG_KEPT.days} days')"


@dataclass(frozen=True)
class Flows:
    """Jobs that wait for other jobs, which are called their children."""

    dead_ends: str
    """A SELECT of `queue` and `id` for the jobs that wait for a child which will never complete, with a row for each
    such child: `child_queue`, `child_id`, `child_state` and `child_finished_at`."""
    children: Callable[[str, str], str]
    """From the SQL for a job's queue and id, a SELECT of its children, the unfinished first: `queue`, `id`, `state`,
    `is_finished`, `error` and `error_label`."""


@dataclass(frozen=True, kw_only=True)
class System:
    """One installation of a queue system. Differences between its versions are plain `if`s where it is built."""

    dialect: str
    version: str | None = None
    """A SELECT of the schema's version."""
    trial: Trial | None = None
    capabilities: Sequence[Capability] = ()
    """What differs between installations of this system."""
    gaps: Mapping[type[Section], Unavailable | None] = field(default_factory=dict)
    """Why this installation lacks a section that others have."""

    source: str = ""
    """The FROM clause for its jobs, which calls the job's row `job`."""
    only: str = "true"
    """Which rows of that are jobs. The condition of each phase must say so too."""
    joins: Mapping[str, str] = field(default_factory=dict)
    """More of the FROM clause, by the alias that each part brings. A part is added only where its alias is used."""
    columns: Columns = field(default_factory=Columns)
    id_type: IdType = IdType.INTEGER
    rows: Mapping[Phase, Rows] = field(default_factory=dict)
    """Empty for a log, which has no row for each job."""
    states: Mapping[str, Listing] = field(default_factory=dict)
    """The system's own words for states, and the common words where it gives them another meaning."""

    is_indexed: bool = True
    """Whether each phase has an index. If not, one scan looks for all of them."""
    scan_seconds: float = 0
    """About how long a busy server takes to count the jobs, where that grows with the whole table."""
    scans_finished_jobs: bool = False
    """Whether that scan passes over the finished jobs too, so that it can read some of them at no further cost."""
    finished_pages: int = 0
    """The size of the plain table that holds the finished jobs, if no index counts them. A large one is sampled."""
    share_of_runs: float = 1
    """Where a source is read in parts: this part's share of the finished jobs that one diagnosis may weigh."""
    helpful_index: HelpfulIndex | None = None
    dates_are_looked_up: bool = False
    """Whether a job's times are in another table. The reader then dates only the first job of a group, by its id."""
    finished_jobs_are_logged: bool = False
    """Whether a finished job is a row of a log with no index by queue, and its earlier times take a look-up."""

    queues: str | None = None
    """A SELECT with a row for each queue, and a column for each field of `Queue` that it knows, with times in seconds.
    It may add `has_consumer`. Without it, the queues are those that have jobs."""
    queue_names: str | None = None
    """A SELECT of the queues' names, where the indexes begin with the queue."""
    internal_prefix: str | None = None
    """How the names of the library's own queues begin."""
    kept_since: Callable[[str], str] = lambda _queue: "NULL::timestamptz"
    """From the SQL for a queue, that for the time from which its completed jobs are all on record. Null if none is."""
    old_jobs: OldJobs | None = None
    sweeps: str | None = None
    """A SELECT with a row for each of the library's chores, and a column for each field of `Sweep` that it knows."""
    workers: str | None = None
    """A SELECT with a row for each worker, and a column for each field of `Worker`, with times in seconds."""
    ticks: Callable[[str], str] | None = None
    """In place of `Columns.schedule`: from the SQL for an array of queues, a SELECT of the due and untried jobs that
    schedules sent there, with `queue`, `id`, `schedule`, `tick` and `sent_at`."""
    flows: Flows | None = None
    logs: str | None = None
    """A SELECT of the lines that jobs have logged: `queue`, `id`, `line`, and `number`, which counts from 0."""

    endings: Mapping[str, Ending] = field(default_factory=dict)
    """How the errors begin that mean something else than that the job's own code failed."""
    failures_show_workers: bool = True
    """False where a sweep can fail a job, so that a failure is no sign that a worker is alive."""
    shares_workers: bool = False
    """Whether one worker's slots serve every queue, as where a queue is only a kind of job."""
    may_delete_successes: bool = False
    """Whether a worker may leave no trace, so that only a second look tells a moving queue from a stopped one."""
    may_clear_starts: bool = False
    """Whether a job that was run may have no start time once it has completed."""
    has_hidden_heartbeats: bool = False
    """Whether it records heartbeats that the role, or a standby, cannot read."""
    why_no_payload: str | None = None
    payload_is_unchecked: bool = False
    """True for a column of type json, which stores escapes that jsonb refuses and that its own operators fail on."""
    payload_is_bytes: bool = False
    """True for a column of type bytea, in which SQL can find no fields. `read_payload` must make JSON of it."""
    read_payload: Callable[[str], str] = str
    read_headline: Callable[[str], Mapping[str, str] | None] = lambda _json: None
    throughput_notes: Sequence[str] = (
        "Percentiles are of completed jobs' last attempts. Jobs that have been deleted are not counted.",
    )

    levers: Mapping[Lever, str] = field(default_factory=dict)
    """How to set its workers up differently, in its own terms. Each replaces a rule's general words."""

    counted_by: str = ""
    """More columns to group the job counts by, so that the system's own facts need no second pass over the jobs."""
    extras: Sequence["Fact"] = ()
    """Its own facts. One replaces the reader's fact for a section that it fills, unless it `uses` that section."""
    commands: Callable[["Installed", Remedy], Sequence[Command]]
    """The steps that carry out a rule's advice, safest first. Empty where the system has no way to do it."""
    proofs: Callable[["Installed", Proof], str | None] = lambda _installed, _proof: None
    """The queries that show its own facts again. None leaves the topic to the reader."""

    @property
    def most_dated_jobs(self) -> int:
        """How many finished jobs one read may take the times of."""
        return 20_000 if self.dates_are_looked_up or self.finished_jobs_are_logged else 200_000

    @property
    def failed_phases(self) -> tuple[Phase, ...]:
        """The phases whose jobs count as failed for good."""
        deleted = self.rows.get(Phase.DELETED)
        return (Phase.FAILED, Phase.DELETED) if deleted and deleted.source else (Phase.FAILED,)

    @property
    def unpacked_bytes(self) -> str:
        """The SQL for the size of `payload` as a worker gets it."""
        return "octet_length(payload)" if self.payload_is_bytes else "octet_length(payload::text)"
