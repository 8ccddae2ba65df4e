"""Finds the jobs that a storm left failed, when too few are left to make a storm."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from queue_doctor.model import remedies
from queue_doctor.model.failures import Ending, ErrorClass, ErrorGroup, Failures, OlderFailures
from queue_doctor.model.runs import Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Thresholds, Tuning
from queue_doctor.model.usual import FailedWork, OpenStorms
from queue_doctor.model.verdict import CauseHints, Problem, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.failed_work import avoid_for, digest_of_error, first_steps, retry_step
from queue_doctor.rules.shared.merge_findings import combine
from queue_doctor.rules.shared.playbooks import PLAYBOOKS
from queue_doctor.signs.now import finished_since
from queue_doctor.text import prose
from queue_doctor.triage.fingerprint import Error, distinct_errors
from queue_doctor.triage.selector import select_errors

_MINUTE = timedelta(minutes=1)
_BURST = timedelta(minutes=30)


class _Left(NamedTuple):
    error: Error
    storm: FailedWork
    jobs: int


def find_remainders(snapshot: Snapshot, tuning: Tuning, reported: Collection[tuple[str, str]]) -> Iterator[Problem]:
    """`reported` has the queue and the error's digest of the storms that have a finding of their own."""
    older, remembered = snapshot.get(OlderFailures) or OlderFailures({}), snapshot.get(OpenStorms) or OpenStorms()
    known = {(each.queue, each.error): each for each in remembered.storms}
    still_storming = {queue for queue, _ in reported}
    by_subject: dict[tuple[str, ...], list[Problem]] = defaultdict(list)
    for queue in sorted({*snapshot[Failures].by_queue, *older.by_queue}):
        groups = [*snapshot[Failures].by_queue.get(queue, ()), *older.by_queue.get(queue, ())]
        thresholds, has_storms = tuning.for_queue(queue), any(name == queue for name, _ in known)
        dead = [
            group for group in groups if group.key and group.ending is Ending.ERROR and group.count > group.retrying
        ]
        found: dict[tuple[str, ...], list[_Left]] = defaultdict(list)
        # Masking is slow, so errors are told apart only where there can be something to find.
        for error in distinct_errors(each for each in dead if has_storms or each.last_at - each.first_at <= _BURST):
            key = (queue, digest_of_error(error.groups[0]))
            storm = None if key in reported else known.get(key) or _half_retried(snapshot, key, error, thresholds)
            if storm and (left := sum(_failed_during(group, storm) for group in error.groups)):
                # The storm's id is kept, unless a part of it that is still large enough may be using it.
                is_free = storm.subject and storm.subject[0] not in still_storming
                subject = tuple(storm.subject) if is_free else (queue, error.fingerprint or "")
                found[subject].append(_Left(error, replace(storm, jobs=max(left, storm.jobs)), left))
        for subject, members in found.items():
            by_subject[subject].append(_remainder(snapshot, subject, members, groups))
    yield from (parts[0] if len(parts) == 1 else _across_queues(parts) for parts in by_subject.values())


def _across_queues(parts: Sequence[Problem]) -> Problem:
    left = sum(part.jobs_affected for part in parts)
    return combine(
        parts,
        subject=parts[0].subject,
        clause=f"{len(parts):,} queues had one storm",
        summary=f"{len(parts):,} queues have {prose.plural(left, 'failed job')} left from one storm.",
        explanation="Nothing will run these jobs again unless they are retried.",
        evidence={"failures": left, "errorClass": parts[0].evidence["errorClass"]},
        figure="failures",
    )


def _failed_during(group: ErrorGroup, storm: FailedWork) -> int:
    if not group.per_minute:
        return group.count - group.retrying if group.first_at <= storm.until and group.last_at >= storm.since else 0
    minutes = (minute for minute in group.per_minute if storm.since - _MINUTE < minute <= storm.until)
    return sum(group.per_minute[minute] - group.retrying_per_minute.get(minute, 0) for minute in minutes)


def _half_retried(snapshot: Snapshot, key: tuple[str, str], error: Error, thresholds: Thresholds) -> FailedWork | None:
    """With no memory of a storm, it shows in the jobs that had come by then, and were later given one more attempt."""
    runs = snapshot.get(Runs)
    if runs is None or error.last_at - error.first_at > _BURST:
        return None
    end = error.last_at.timestamp()
    since = finished_since(runs.by_queue.get(key[0], ()), (error.first_at - _MINUTE).timestamp())
    failed = [run for run in since if run.has_failed and run.finished_at <= end + 1]
    if not failed:
        return None
    attempts, first = (
        max(run.attempts for run in failed),
        min(run.arrived_at for run in failed) - _BURST.total_seconds(),
    )
    revived = sum(
        run.weight
        for run in since
        if run.attempts > attempts and first <= run.arrived_at <= end + 1 and run.finished_at > end
    )
    jobs = error.count + round(revived)
    is_storm = revived and jobs >= thresholds.storm_min_failures and 2 * error.count > len(failed)
    return FailedWork(*key, error.first_at - _MINUTE, error.last_at + _MINUTE, jobs) if is_storm else None


def _remainder(
    snapshot: Snapshot, subject: Sequence[str], members: Sequence[_Left], groups: Sequence[ErrorGroup]
) -> Problem:
    error, storms, left = members[0].error, [each.storm for each in members], sum(each.jobs for each in members)
    if members[1:]:
        error = Error(subject[-1], [group for each in members for group in each.error.groups], is_family=True)
    storm = replace(
        storms[0],
        since=min(each.since for each in storms),
        until=max(each.until for each in storms),
        jobs=max(left, *(each.jobs for each in storms)),
    )
    queue, playbook, selector = storm.queue, PLAYBOOKS[error.error_class], select_errors(error.groups, groups)
    cause = f'"{error.message}"' if error.error_class is ErrorClass.UNKNOWN else playbook.cause
    of_them = f" of {storm.jobs:,}" * (storm.jobs > left)
    return Problem(
        subject=subject,
        severity=Severity.WARNING if storm.until > snapshot.window_start else Severity.INFO,
        queues=[queue],
        since=max(storm.since, min(error.first_at, storm.since + _MINUTE)),
        ongoing=False,
        summary=f"{prose.name(queue)} has {prose.plural(left, 'failed job')} left from a storm{of_them}: {cause}.",
        explanation=f"The storm ended {prose.duration(snapshot.now - min(storm.until, error.last_at))} ago. Nothing "
        "will run these jobs again unless they are retried.",
        evidence={
            "failures": left,
            "failuresAtItsHeight": storm.jobs,
            "errorClass": error.error_class,
            "dominantError": error.message,
            "lastFailureAt": min(storm.until, error.last_at),
        },
        advice=[
            *first_steps(snapshot, queue, error, ongoing=False),
            retry_step(snapshot, queue, error, groups, storm.since, storm.until),
        ],
        avoid=avoid_for(snapshot, queue, error),
        proof=remedies.Proof(remedies.Topic.ERRORS, queue, storm.since, remedies.ShownError(selector, error.message)),
        last_sign_at=min(storm.until, error.last_at),
        jobs_affected=left,
        failed_work=storms,
        hints=CauseHints(
            clause=f"{prose.name(queue)} ran into {playbook.cause}",
            shared_keys=shared_keys.errors(snapshot, queue, error.groups),
        ),
    )
