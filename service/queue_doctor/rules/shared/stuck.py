"""What "stuck" means, for the rule and for the tools that count or list stuck jobs."""

from collections import defaultdict
from dataclasses import replace
from datetime import datetime

from queue_doctor.model.queues import ActiveCohort, ActiveJobs, StuckLimits
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Thresholds, Tuning
from queue_doctor.rules.shared.usual import BEYOND_THE_USUAL, usual_for

RECLAIM_GRACE_SECONDS = 180
"""A supervisor looks for expired jobs about once a minute, and now and then skips a pass."""


def stuck_limits(thresholds: Thresholds) -> StuckLimits:
    return StuckLimits(thresholds.heartbeat_missed_multiplier, RECLAIM_GRACE_SECONDS, thresholds.stuck_after_seconds)


def find_stuck(snapshot: Snapshot, tuning: Tuning) -> dict[str, list[ActiveCohort]]:
    stuck: dict[str, list[ActiveCohort]] = defaultdict(list)
    for cohort in snapshot[ActiveJobs].cohorts:
        if is_unusually_stuck(cohort, snapshot, tuning):
            stuck[cohort.queue].append(cohort)
    return dict(stuck)


def is_unusually_stuck(cohort: ActiveCohort, snapshot: Snapshot, tuning: Tuning) -> bool:
    """Where age is the only sign, it is none in a queue whose jobs often run as long."""
    thresholds, usual = tuning.for_queue(cohort.queue), usual_for(snapshot, cohort.queue)
    limits = stuck_limits(thresholds)
    if usual and usual.days and usual.longest_run and not thresholds.is_set("stuck_after_seconds"):
        limits = replace(limits, age_seconds=max(limits.age_seconds, BEYOND_THE_USUAL * usual.longest_run))
    return is_stuck(cohort, limits, snapshot.now)


def is_stuck(cohort: ActiveCohort, limits: StuckLimits, now: datetime) -> bool:
    """Goes by the cohort's healthiest job."""
    if cohort.worker_died_at:
        return True
    if cohort.lease_ends_at:
        return (now - cohort.lease_ends_at).total_seconds() > cohort.lease_grace_seconds
    if cohort.heartbeat_seconds and cohort.last_heartbeat_at:
        return (now - cohort.last_heartbeat_at).total_seconds() > cohort.heartbeat_seconds * limits.missed_heartbeats
    age = (now - (cohort.last_started_at or now)).total_seconds()
    if cohort.expiry_seconds is not None:
        return age > cohort.expiry_seconds + limits.seconds_past_expiry
    return age > limits.age_seconds
