"""Facts about the processes that take jobs, where a queue system records them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from queue_doctor.model.snapshot import Section


@dataclass(frozen=True)
class Worker:
    name: str
    queues: Sequence[str]
    """Empty where they are not recorded."""
    started_at: datetime | None
    last_seen_at: datetime
    is_alive: bool
    stopped_cleanly: bool = False


@dataclass(frozen=True)
class Workers(Section):
    title = "the workers"
    entries: Sequence[Worker]
