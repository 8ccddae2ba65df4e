"""Facts about which part of a queue's work holds its trouble."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from queue_doctor.model.snapshot import Section

PAYLOAD = "payload."
"""With a field's name after it, it is what a slice goes by. The others are in TRAITS."""
TRAITS = ("task", "worker", "key", "group")


@dataclass(frozen=True)
class Slice:
    """The jobs that have one value of a trait, or of a top-level field of the payload."""

    by: str
    value: str
    """As it may be shown."""


@dataclass(frozen=True)
class TroubledSlice:
    slice: Slice
    can_be_selected: bool
    """False where the value is masked beyond finding it again."""
    troubled: int
    sampled: int
    """`troubled` of this many troubled jobs are in the slice."""
    sound_share: float
    """The share of the sound jobs that are in it."""


@dataclass(frozen=True)
class Slices(Section):
    title = "what the troubled jobs have in common"
    of_failures: Mapping[tuple[str, str | None], TroubledSlice] = field(default_factory=dict)
    """By queue and the fingerprint of an error, or None for all of its failures."""
    of_backlogs: Mapping[str, TroubledSlice] = field(default_factory=dict)
    batch_sizes: Mapping[tuple[str, str | None], int] = field(default_factory=dict)
    """For the failures that came in whole batches, each with a single message: how many jobs a batch has."""


@dataclass(frozen=True)
class DueTask:
    task: str
    due: int
    oldest_due_at: datetime
    is_low_priority: bool


@dataclass(frozen=True)
class DueJobs(Section):
    title = "the priorities of the due jobs"
    by_queue: Mapping[str, Sequence[DueTask]]
    """For the deepest backlogs that have waited long. A task comes twice if only some of it has a low priority."""


class DueTasks(DueJobs):
    """The same, in a system whose jobs have tasks."""

    title = "which tasks are waiting"
