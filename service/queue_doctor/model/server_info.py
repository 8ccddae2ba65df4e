"""What `server_info` answers with."""

from pydantic import Field, JsonValue

from queue_doctor.model.wire import LeftOut, Output, Time


class ReadOnlyGuarantees(Output):
    transaction: bool
    """Each read runs in a READ ONLY transaction."""
    connection: bool
    """The connection defaults to read-only. A pooler may refuse or drop this option."""
    role: bool | None
    """The role is no superuser, and cannot write the queue's tables. Null where that is unknown."""


class ReadCost(Output):
    read: str
    seconds: float
    timed_out: bool


class DiagnosisCost(Output):
    at: Time
    seconds: float
    """The time that its reads took, one after another."""
    statements: int
    slowest: ReadCost
    refresh_seconds: float
    """The pause that the background refresh takes after a diagnosis of this cost."""


class IndexInfo(Output):
    sql: str
    effect: str


class PossibleQueue(Output):
    table: str
    columns: list[str]
    """Those that make it look like a job queue."""
    command: str
    """It drafts the table's block for the config file."""


class DatabaseInfo(Output):
    name: str
    address: str
    transport: str
    connected: bool
    server_version: str | None = None
    role: str | None = None
    standby: bool | None = None
    replay_lag_seconds: float | None = None
    read_only: ReadOnlyGuarantees | None = None
    last_diagnosis: DiagnosisCost | None = None
    """Null until this process has made one."""
    possible_queues: list[PossibleQueue] | None = None
    """Tables that look like job queues and are not watched. Null where they could not be looked for."""
    limitations: list[str]
    problems: list[str]


class CapabilityInfo(Output):
    name: str
    available: bool
    detail: str


class SourceInfo(Output):
    name: str
    database: str
    schema_: str | None
    backend: str | None
    dialect: str | None
    schema_version: int | None = None
    verified: bool | None = None
    """Whether queue-doctor is tested against this schema version."""
    version_note: str | None = None
    verified_against: str | None = None
    rules: dict[str, str] = Field(default={})
    """For each rule, `yes` or why this queue system cannot answer it."""
    tools: dict[str, bool] = Field(default={})
    helpful_index: IndexInfo | None = None
    """One that would make a diagnosis clearly cheaper."""
    capabilities: list[CapabilityInfo]
    limitations: list[str]
    problems: list[str]


class Limits(Output):
    statement_timeout_ms: int
    deadline_seconds: float
    max_rows: int


class HistoryInfo(Output):
    file: str | None
    """Null if the history is kept in memory."""
    problem: str | None
    """Why the file is not in use. Diagnosis goes on without it."""


class ServerInfo(Output):
    version: str
    ready: bool
    """Whether every database answers, and every source in it can be read."""
    databases: list[DatabaseInfo]
    sources: list[SourceInfo]
    thresholds: dict[str, int | float]
    overridden_thresholds: list[str]
    queue_thresholds: list[dict[str, JsonValue]] | None
    """Overrides by queue pattern. Null for a token that cannot see every queue."""
    log_service: str | None
    disabled_rules: list[str]
    payloads: str
    limits: Limits
    history: HistoryInfo
    left_out: LeftOut = None
