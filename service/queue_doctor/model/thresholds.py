from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import ConfigDict, Field

from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.model.storage import SMALLEST_BULKY_BYTES
from queue_doctor.model.wire import Input

LOWEST_EXPIRY_PROXIMITY = 0.5


class Thresholds(Input):
    """The numbers that users may tune."""

    model_config = ConfigDict(strict=True)

    unusual_factor: float = Field(default=4, gt=1)
    """How many times its usual a sign must be, or how many times less, to count as far from it."""
    storm_min_failures: int = Field(default=20, ge=1)
    """Failures needed for a storm."""
    storm_dominant_share: float = Field(default=0.5, gt=0, le=1)
    """Share that makes one error dominant."""
    storm_peak_per_minute: int = Field(default=5, ge=1)
    """Failures in the busiest minute that tell a burst from a trickle."""
    storm_critical_failures: int = Field(default=100, ge=0)
    """A storm of more failures than this is critical."""
    storm_min_failure_share: float = Field(default=0.1, ge=0, le=1)
    """Share of the runs in those minutes that must fail, where completions are known."""
    expiry_proximity: float = Field(default=0.95, ge=LOWEST_EXPIRY_PROXIMITY, le=1)
    """Share of the expiry at which a failed run looks killed."""
    expiry_min_jobs: int = Field(default=3, ge=1)
    """Such runs needed for a pattern."""
    stuck_after_seconds: float = Field(default=7200, gt=0)
    """Age at which a job is stuck, where neither a heartbeat nor an expiry tells better."""
    heartbeat_missed_multiplier: float = Field(default=3, ge=1)
    """Missed heartbeats before a worker counts as gone."""
    missed_schedule_critical_seconds: float = Field(default=86400, ge=0)
    """Lateness that makes a missed schedule critical."""
    retention_mismatch_min: int = Field(default=5, ge=1)
    """Failed rows older than the window before they are mentioned."""
    duplicate_tick_min: int = Field(default=2, ge=1)
    """Doubled ticks needed to suspect a double registration."""
    idle_queue_seconds: float = Field(default=604800, ge=0)
    """Age at which an empty queue is mentioned."""
    not_draining_after_seconds: float = Field(default=900, gt=0)
    """How long due work may wait, with nothing being taken, before a queue counts as not draining."""
    poison_min_starts: int = Field(default=3, ge=2)
    """Starts that ended with no result before a job counts as poison."""
    dead_letter_min: int = Field(default=10, ge=1)
    """Dead letters, the latest of them in the window, that make a note a warning."""
    retention_off_min_messages: int = Field(default=100_000, ge=1)
    """Retained messages at which a growing log with no retention is a warning. A tenth of it is a note."""
    timer_overdue_seconds: float = Field(default=120, gt=0)
    """Lateness at which a timer is overdue."""
    backlog_min_jobs: int = Field(default=50, ge=1)
    """Due jobs needed for a backlog to count as growing."""
    cron_pileup_min: int = Field(default=3, ge=2)
    """Ticks of one schedule that must wait together."""
    oversized_payload_bytes: int = Field(default=500_000, ge=SMALLEST_BULKY_BYTES)
    """Stored size at which a payload or an error is large."""
    table_growth_min_rows: int = Field(default=50_000, ge=1)
    """Finished jobs kept past their time that make a warning. A tenth of it is a note."""
    vacuum_min_dead_rows: int = Field(default=10_000, ge=1)
    """Dead rows in one table before vacuum is looked into."""
    vacuum_blocked_after_seconds: float = Field(default=300, ge=0)
    """How long a transaction may keep those rows from being removed."""
    lock_wait_seconds: float = Field(default=5, ge=0)
    """How long a session may wait for a lock on the queue's tables."""
    sequence_used_share: float = Field(default=0.8, gt=0, le=1)
    """Share of a sequence's range that may be used up."""
    correlated_log_sample: int = Field(default=5, ge=0, le=50)
    """Log lines attached to a finding, where a log service is set up."""

    def is_set(self, *names: str) -> bool:
        """Whether a user has chosen any of these, which no usual may then overrule."""
        return not self.model_fields_set.isdisjoint(names)


@dataclass(frozen=True)
class Tuning:
    """The thresholds in force, which may differ from queue to queue."""

    base: Thresholds = field(default_factory=Thresholds)
    overrides: Sequence[tuple[QueuePatterns, Mapping[str, float]]] = ()
    """All that match a queue apply, a later one over an earlier."""

    def for_queue(self, queue: str) -> Thresholds:
        changes = {
            name: value for patterns, found in self.overrides if patterns.match(queue) for name, value in found.items()
        }
        return self.base.model_copy(update=changes) if changes else self.base

    @property
    def variants(self) -> list[Thresholds]:
        """Every value that a threshold takes for some queue is in one of these."""
        return [self.base, *(self.base.model_copy(update=changes) for _, changes in self.overrides)]
