"""The things that a timeline tells of."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum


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
