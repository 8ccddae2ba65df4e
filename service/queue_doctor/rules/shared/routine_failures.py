"""Tells a storm from the failures that are part of how a queue works."""

from datetime import timedelta

from queue_doctor.model.failures import ErrorClass
from queue_doctor.model.queues import Counts, JobCounts
from queue_doctor.model.runs import Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Thresholds
from queue_doctor.model.usual import HOUR
from queue_doctor.rules.shared.storms import Storm
from queue_doctor.rules.shared.usual import BEYOND_THE_USUAL, usual_for
from queue_doctor.signs.hours import summed
from queue_doctor.signs.now import finished_since

_THRESHOLDS = ("storm_min_failures", "storm_peak_per_minute", "storm_min_failure_share")
_OFTEN = 0.2
"""In restarts per job."""
_SHORTEST_RECORD = 2 * HOUR
_STRAYS = 3
_STEADY_DAYS = 1.5
_NEVER_NORMAL = (ErrorClass.AUTH, ErrorClass.BUG, ErrorClass.RESOURCE, ErrorClass.UNKNOWN_HANDLER)


def is_routine(snapshot: Snapshot, queue: str, storm: Storm, thresholds: Thresholds) -> bool:
    """Whether its jobs are always being retried in such numbers, and the usual share still succeeds in the end."""
    usual, runs = usual_for(snapshot, queue), snapshot.get(Runs)
    if usual is None or thresholds.is_set(*_THRESHOLDS) or storm.retrying > 2 * usual.retrying + _STRAYS:
        return False
    lost = storm.dominant_count - storm.retrying
    if runs is None or queue in runs.without_completions:
        return usual.days > 0 and storm.retrying > 0 and lost <= _STRAYS
    if usual.record_seconds < _SHORTEST_RECORD or (usual.restarts_per_job or 0) < _OFTEN:
        return False
    own = runs.by_queue.get(queue, ())
    lately = summed(finished_since(own, snapshot.now.timestamp() - thresholds.not_draining_after_seconds))
    during = summed(finished_since(own, storm.started_at.timestamp()))
    allowed = min(thresholds.storm_min_failure_share, 2 * (usual.failed_share or 0)) * during.completed
    return lately.restarts > 0 and lost <= _STRAYS + allowed


def is_daily(snapshot: Snapshot, queue: str, storm: Storm, thresholds: Thresholds) -> bool:
    """Whether most earlier days had a burst as large, with as little lost."""
    usual = usual_for(snapshot, queue)
    if thresholds.is_set(*_THRESHOLDS) or storm.error.error_class in _NEVER_NORMAL:
        return False
    if usual is None or usual.days < 3 or usual.failed_share is None:
        return _is_as_on_earlier_days(snapshot, queue, storm)
    hours = max(1, len({minute.replace(minute=0) for minute in storm.minutes}) - 1)
    lost, share = (storm.dominant_count - storm.retrying) / hours, usual.failed_share or 0
    # Work that a quota throws away every day is a fault, however regular.
    may_lose = storm.error.error_class is not ErrorClass.RATE_LIMIT and share < 0.5
    return (
        lost <= _STRAYS + BEYOND_THE_USUAL * usual.most_failed_per_hour * may_lose
        and storm.retrying <= _STRAYS + max(usual.most_restarts_per_hour, BEYOND_THE_USUAL * usual.retrying)
        and (hours <= 3 or (storm.failure_share or 1) <= 2 * (share + (usual.restarts_per_job or 0)))
    )


def _is_as_on_earlier_days(snapshot: Snapshot, queue: str, storm: Storm) -> bool:
    """Where failed jobs are kept for longer than completed ones, their own number on earlier days is the usual."""
    counts, earlier = snapshot.get(JobCounts), earlier_per_day(snapshot, queue)
    own = counts.by_queue.get(queue, Counts()) if counts else Counts()
    runs, oldest_at = snapshot.get(Runs), own.oldest_failed_at or snapshot.now
    succeeded_at = runs.last_completed_at.get(queue) if runs else None
    if not earlier or snapshot.window_start - oldest_at < timedelta(days=_STEADY_DAYS) or storm.retrying > _STRAYS:
        return False
    # As many failures as ever are no comfort if nothing succeeds.
    succeeds = succeeded_at is not None and succeeded_at >= storm.last_failure_at - timedelta(minutes=10)
    per_day = own.failed_in_window / (snapshot.window / timedelta(days=1))
    return succeeds and storm.error.error_class is not ErrorClass.RATE_LIMIT and per_day <= BEYOND_THE_USUAL * earlier


def earlier_per_day(snapshot: Snapshot, queue: str) -> float | None:
    """How many jobs failed for good on a day before the window, where that is known."""
    counts, usual = snapshot.get(JobCounts), usual_for(snapshot, queue)
    if counts is None or "failed" in counts.unknown:
        return None
    own = counts.by_queue.get(queue, Counts())
    record = snapshot.window_start - (own.oldest_failed_at or snapshot.now)
    if usual and usual.days > 1:
        record = max(record, timedelta(seconds=usual.record_seconds) - snapshot.window)
    return (own.failed - own.failed_in_window) / (record / timedelta(days=1)) if record >= timedelta(days=1) else None
