"""The diagnosis as users receive it."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Literal

from pydantic import Field, JsonValue

from queue_doctor.model.failures import NO_ERROR_STORED
from queue_doctor.model.snapshot import Cause
from queue_doctor.model.verdict import Risk, Severity
from queue_doctor.model.wire import Output, Time


class Status(StrEnum):
    HEALTHY = "healthy"
    WARNING = "warning"
    CRITICAL = "critical"
    UNKNOWN = "unknown"


class Code(Output):
    language: str
    text: str


class ToolCall(Output):
    name: str
    arguments: dict[str, JsonValue]


class Command(Output):
    """A backend's way to carry out a rule's advice."""

    sql: str | None = None
    code: Code | None = None
    step: str | None = None
    """Replaces the rule's words, where this system needs its own."""
    risk: Risk | None = None
    """Replaces the rule's."""
    tool: ToolCall | None = None
    """An action that does the same, where that is particular to this system."""
    avoid: tuple[str, ...] = ()
    """What bites operators of this system. Added to the finding's."""


class Step(Output):
    step: str
    risk: Risk
    """`reruns` means that work may run twice."""
    sql: str | None = Field(default=None, exclude_if=lambda sql: sql is None)
    code: Code | None = Field(default=None, exclude_if=lambda code: code is None)
    tool: ToolCall | None = Field(default=None, exclude_if=lambda tool: tool is None)
    """The call that carries it out, if this caller may make it."""


class LogStatus(StrEnum):
    NOT_CONFIGURED = "not_configured"
    FOUND = "found"
    NOTHING_FOUND = "nothing_found"
    FAILED = "failed"
    NOT_SEARCHED = "not_searched"


class LogLine(Output):
    time: Time
    line: str


class Logs(Output):
    status: LogStatus
    """`failed` means that we could not look, which says nothing about what is there."""
    lines: list[LogLine] = Field(default=[], exclude_if=lambda lines: not lines)
    reason: str | None = Field(default=None, exclude_if=lambda reason: reason is None)


class Silenced(Output):
    reason: str
    until: Time


class Chart(Output):
    """One of a queue's signs over time."""

    title: str
    unit: Literal["seconds", "per minute", "starts"]
    queue: str
    span_seconds: int
    points: list[float | None]
    """Evenly spaced, up to the time of the report. Null where nothing is known."""
    usual: float | None


class Examined(Output):
    source: str
    system: str
    queues: int
    rules: int
    """How many ran."""


class Finding(Output):
    id: str
    """Opaque, and the same for as long as the fault lasts."""
    rule: str
    severity: Severity
    source: str
    backend: str
    queues: list[str]
    queues_omitted: int = Field(default=0, exclude_if=lambda count: not count)
    """How many more queues have it."""
    since: Time | None
    ongoing: bool
    summary: str
    story: str | None = Field(default=None, exclude_if=lambda story: story is None)
    """On a root cause: the chain from its furthest symptom back to it, in one sentence."""
    explanation: str
    evidence: dict[str, JsonValue]
    recovery: list[Step]
    """Safest first."""
    avoid: list[str]
    verify: str
    """A read-only query that shows the evidence again."""
    caused_by: list[str]
    """The id of the finding that this is a symptom of. Empty for a root cause."""
    symptoms_omitted: int = Field(default=0, exclude_if=lambda count: not count)
    """How many findings that name this one as their cause are not listed."""
    logs: Logs
    silenced: Silenced | None = Field(default=None, exclude_if=lambda silenced: silenced is None)
    """If set, the finding does not count towards the status or the alerts."""
    chart: Chart | None = Field(default=None, exclude_if=lambda chart: chart is None)
    """Only with forTerminal."""


class Unchecked(Output):
    rule: str
    source: str | None
    cause: Cause
    reason: str
    also_rules: list[str] = Field(default=[], exclude_if=lambda rules: not rules)
    """In a long report, the other rules that went unchecked here for the same reason."""
    applies: bool = Field(default=True, exclude_if=lambda applies: applies)
    """False where the queue system has no such notion. That is listed only for a rule that was asked for."""
    queue: str | None = Field(default=None, exclude_if=lambda queue: queue is None)
    """Set where the rule ran, but could not judge something in this queue."""


class Unread(Output):
    source: str | None
    cause: Cause
    reason: str


class Report(Output):
    status: Status
    complete: bool
    """False when a read of the queue failed: there may be faults that are not listed."""
    summary: str
    checked_at: Time
    age_seconds: int | None = Field(default=None, exclude_if=lambda age: age is None)
    """Set only where this is an earlier diagnosis, given again to spare the database. Things may have changed since."""
    findings: list[Finding]
    """The most urgent root cause first, each followed by its symptoms."""
    omitted: int
    """Findings that are not listed. Symptoms are left out before any root cause is."""
    left_out: str | None = Field(default=None, exclude_if=lambda note: note is None)
    """What the answer leaves out, and how to ask for it."""
    unchecked: list[Unchecked]
    """What was not looked at. It is not known to be healthy."""
    examined: list[Examined] = Field(default=[], exclude_if=lambda examined: not examined)
    """Only with forTerminal."""


def error_in(evidence: Mapping[str, object]) -> str | None:
    """The masked error that a finding is about, whichever rule it is of."""
    errors = (evidence.get(key) for key in ("dominantError", "commonestError", "error", "holderError", "lastError"))
    return next((each for each in errors if isinstance(each, str) and each and NO_ERROR_STORED not in each), None)
