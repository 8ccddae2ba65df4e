"""The things that a timeline tells of."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from pydantic import Field

from queue_doctor.model.report import Unread
from queue_doctor.model.wire import LeftOut, Output, Time


class EventKind(StrEnum):
    FINDING_BEGAN = "finding_began"
    FINDING_WORSENED = "finding_worsened"
    FINDING_EASED = "finding_eased"
    FINDING_ENDED = "finding_ended"
    ACTION = "action"
    SETTINGS_CHANGED = "settings_changed"
    SIGN_CHANGED = "sign_changed"
    WORKER_CAME = "worker_came"
    WORKER_WENT = "worker_went"


@dataclass(frozen=True)
class Event:
    at: datetime
    source: str
    kind: EventKind
    summary: str
    queue: str | None = None
    is_part: bool = False
    """Whether it is one queue's share of an event of several, for a caller who sees only some."""
    has_parts: bool = False
    finding_id: str | None = None
    jobs: int | None = None
    wait_seconds: int | None = None
    error: str | None = None
    cause_id: str | None = None


class TimelineEvent(Output):
    at: Time
    kind: EventKind
    summary: str
    source: str
    queue: str | None
    """Null for an event of several queues, or of none."""
    finding_id: str | None = Field(default=None, exclude_if=lambda finding_id: finding_id is None)
    jobs: int | None = Field(default=None, exclude_if=lambda jobs: jobs is None)
    """The most jobs that the finding has been about."""
    wait_seconds: int | None = Field(default=None, exclude_if=lambda seconds: seconds is None)
    """The longest that one of them has been seen to wait."""
    error: str | None = Field(default=None, exclude_if=lambda error: error is None)
    cause_id: str | None = Field(default=None, exclude_if=lambda cause_id: cause_id is None)
    """The finding that this one is a symptom of."""


class Timeline(Output):
    checked_at: Time
    events: list[TimelineEvent]
    """Oldest first. If there are too many, those of findings and actions are kept, and then the latest."""
    watched_since: Time | None
    """Before this, only what the queue's tables still show is known. Null if nothing is remembered."""
    complete: bool
    unchecked: list[Unread]
    left_out: LeftOut = None
