from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import takewhile

from queue_doctor.model import remedies
from queue_doctor.model.effects import Effect
from queue_doctor.model.failures import NO_ERROR_STORED, Completions, Ending, ErrorClass, Failures, OlderFailures
from queue_doctor.model.queues import Queues, settings_of
from queue_doctor.model.runs import Runs
from queue_doctor.model.slices import Slices
from queue_doctor.model.snapshot import Cause, Snapshot
from queue_doctor.model.thresholds import Thresholds, Tuning
from queue_doctor.model.usual import FailedWork, OpenStorms, Usuals
from queue_doctor.model.verdict import Advice, BlindSpot, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.failed_work import (
    avoid_for,
    batch_size,
    digest_of_error,
    first_steps,
    retry_step,
    slice_of,
)
from queue_doctor.rules.shared.merge_findings import combine
from queue_doctor.rules.shared.outages import QueueStorm, find_outages
from queue_doctor.rules.shared.playbooks import PLAYBOOKS
from queue_doctor.rules.shared.remainders import find_remainders
from queue_doctor.rules.shared.routine_failures import is_daily, is_routine
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.storms import MINUTE, Storm, StormFinder
from queue_doctor.rules.shared.usual import slice_evidence, slice_sentence, usual_for
from queue_doctor.text import prose
from queue_doctor.triage.fingerprint import distinct_errors
from queue_doctor.triage.selector import select_errors

_OVER_AFTER = timedelta(minutes=10)
_LISTED = 3


@rule(
    "retry-storm",
    needs=[Failures],
    uses=[Completions, Queues, Runs, Usuals, Slices, OpenStorms, OlderFailures],
    causes=[Effect.FAILS_JOBS, Effect.WASTES_RUNS],
    explained_by=[Effect.REFUSES_CONNECTIONS, Effect.LACKS_A_HANDLER],
    tolerated_lag_seconds=300,
)
def retry_storm(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem | BlindSpot]:
    """Many jobs failed close together, mostly with one error.

    ## Example
    A daily API quota runs out, and 875 jobs fail overnight. That is one problem, not 875, and retrying
    them all would spend the next day's quota too.

    ## When it fires
    One error reaches `stormPeakPerMinute` in a minute in which, with the two minutes either side, at least
    `stormMinFailureShare` of the runs failed. The burst spreads from there until the error pauses for 30 minutes or
    drops to an everyday share. It must hold `stormMinFailures` jobs, `stormDominantShare` of them with that error. Such
    bursts are added up, and while they go on are critical above `stormCriticalFailures`. Jobs that will be retried
    count, once each. The storm has ended after 10 minutes without the error.

    Errors are compared without their ids, times, counts and addresses, but with their status codes. Different rate
    limit errors, or different connection errors, also count together. The kind of error decides the advice; one that
    is not recognised is `unknown`, and is quoted. One error that strikes several queues at the same time is one
    finding, and counts even if it reaches these thresholds only over all of them together.

    The summary names the [slice](signs.md#which-slice) that holds the failures, and says if whole batches fail
    together. The finding stays until its jobs are retried or deleted, however few are left. Once they are older than
    the window, it is a note.

    ## When it stays quiet
    A small share of a busy queue, jobs that were interrupted by a deploy, and jobs that always fail a few times
    before they succeed. A burst that is no larger than on most days is a note. A trickle and a mix of unrelated errors
    belong to `failure-rate`. Jobs killed at their expiry belong to `expiry-overrun`, and those of a dead worker
    to `stuck-jobs`.
    """
    completions, completions_gap = snapshot.get(Completions), snapshot.gap(Completions)
    errors_by_queue = {
        queue: distinct_errors(group for group in groups if group.ending is Ending.ERROR and group.per_minute)
        for queue, groups in snapshot[Failures].by_queue.items()
    }
    storms: list[QueueStorm] = []
    for queue, errors in errors_by_queue.items():
        thresholds = tuning.for_queue(queue)
        completed = completions.per_minute.get(queue, {}) if completions else {}
        for storm in StormFinder(errors, completed, thresholds).storms():
            if storm.error.fingerprint is None:
                burst = f"{prose.plural(storm.failures, 'job')} failed in a burst, with errors too varied to group."
                yield BlindSpot(queue, Cause.UNSUPPORTED, f"{burst} Read some with failed_jobs.")
            elif completions_gap and completions_gap.is_failure:
                burst = f"{prose.plural(storm.failures, 'job')} failed in a burst, out of an unknown number."
                yield BlindSpot(queue, completions_gap.cause, f"{burst} {completions_gap.reason}")
            elif (
                completions
                and queue in completions.partly_deleted
                and (storm.failure_share or 0) < thresholds.storm_min_failure_share
            ):
                burst = f"{prose.plural(storm.failures, 'job')} failed in a burst, out of an unknown number."
                why = "The jobs that completed then were deleted, so this may be an everyday share of a busy queue."
                yield BlindSpot(queue, Cause.UNSUPPORTED, f"{burst} {why}")
            elif not is_routine(snapshot, queue, storm, thresholds):
                storms.append((queue, storm))
    is_blind = completions_gap is not None and completions_gap.is_failure
    reported = set()
    for outage in find_outages(storms, {} if is_blind else errors_by_queue, completions, tuning):
        outage = [each for each in outage if not is_routine(snapshot, *each, tuning.for_queue(each[0]))]
        parts = [_fault(snapshot, queue, storm, tuning.for_queue(queue)) for queue, storm in outage]
        reported |= {(work.queue, work.error) for part in parts for work in part.failed_work}
        if parts:
            yield parts[0] if len(parts) == 1 else _across_queues(parts, outage, tuning)
    yield from find_remainders(snapshot, tuning, reported)


def _across_queues(parts: Sequence[Problem], outage: Sequence[QueueStorm], tuning: Tuning) -> Problem:
    storms = [storm for _, storm in outage]
    error, last_at = storms[0].error, max(storm.last_failure_at for storm in storms)
    failures, alike = sum(storm.failures for storm in storms), sum(storm.dominant_count for storm in storms)
    playbook, span = PLAYBOOKS[error.error_class], max(last_at - storms[0].started_at, timedelta(seconds=1))
    whole = combine(
        parts,
        # That of the first queue, so that the id stays as the error spreads.
        subject=parts[0].subject,
        clause=f"{len(parts):,} queues ran into {playbook.cause}",
        summary=f"{len(parts):,} queues had {prose.plural(failures, 'job')} fail in {prose.duration(span)}, "
        f"{prose.percent(alike / failures)} of them with one error: {_name_or_quote(storms)}.",
        explanation="The same error at the same time points to something that these queues share, and not to their "
        f"own code. {playbook.meaning} {storms[0].start_in_words}",
        evidence={
            "failures": failures,
            "errorClass": error.error_class,
            "dominantShare": round(alike / failures, 3),
            **({"sharesAreEstimates": True} if any(storm.error.is_estimate for storm in storms) else {}),
            "stillRetrying": sum(storm.retrying for storm in storms),
            "lastFailureAt": last_at,
        },
        figure="failures",
    )
    is_critical = all(failures > tuning.for_queue(queue).storm_critical_failures for queue, _ in outage)
    is_critical &= any(part.severity is not Severity.INFO for part in parts)
    return replace(whole, severity=Severity.CRITICAL) if is_critical else whole


def _fault(snapshot: Snapshot, queue: str, storm: Storm, thresholds: Thresholds) -> Problem:
    playbook = PLAYBOOKS[storm.error.error_class]
    quiet_for = snapshot.now - storm.last_failure_at
    ongoing = quiet_for <= _OVER_AFTER
    share = storm.dominant_count / storm.failures
    span = prose.duration(max(storm.last_failure_at - storm.started_at, timedelta(seconds=1)))
    span += f" ({storm.episodes} separate bursts)" if storm.episodes > 1 else ""
    about = "about " if storm.error.is_estimate else ""
    meaning = f"This is one problem, reproduced {about}{prose.plural(storm.dominant_count, 'time')}. {playbook.meaning}"
    if storm.error.is_only_a_task:
        meaning = (
            "No error is stored that can be read, so only the workers' logs can tell whether these have one cause."
        )
    state = (
        f"It counts as still going: the last failure was {prose.duration(quiet_for)} ago."
        if ongoing
        else f"It ended {prose.duration(quiet_for)} ago, which does not prove that the cause is gone."
    )
    selector = select_errors(storm.error.groups, snapshot[Failures].by_queue[queue])
    found, batch = slice_of(snapshot, queue, storm.error), batch_size(snapshot, queue, storm.error)
    hint = (
        ""
        if storm.error.is_only_a_task and found and found.slice.by == "task"
        else slice_sentence(found, storm.dominant_count)
    )
    hint += f" They fail in whole batches of up to {batch:,}, so one job in each may be the cause." if batch else ""
    severity = Severity.CRITICAL if storm.failures > thresholds.storm_critical_failures else Severity.WARNING
    if is_daily(snapshot, queue, storm, thresholds):
        severity, hint = Severity.INFO, f"{hint} As many fail on most days."
    exhausted, usual = storm.dominant_count - storm.retrying, usual_for(snapshot, queue)
    return Problem(
        subject=[queue, storm.error.fingerprint or ""],
        severity=severity,
        queues=[queue],
        since=storm.started_at,
        ongoing=ongoing,
        summary=f"{prose.name(queue)} had {prose.plural(storm.failures, 'job')} fail in {span}, "
        f"{prose.percent(share)} of them {_what_they_share(storm)}.{hint}",
        explanation=f"{meaning} {storm.start_in_words} {state} {_fate(storm)}",
        evidence={
            "failures": storm.failures,
            "errorClass": storm.error.error_class,
            "dominantError": storm.error.message,
            "dominantShare": round(share, 3),
            **slice_evidence(found),
            **({"batchSize": batch} if batch else {}),
            **({"sharesAreEstimates": True} if storm.error.is_estimate else {}),
            "stillRetrying": storm.retrying,
            "failureShare": None if storm.failure_share is None else round(storm.failure_share, 3),
            **({"usualFailedShare": round(usual.failed_share, 4)} if usual and usual.failed_share is not None else {}),
            "lastFailureAt": storm.last_failure_at,
            "peakPerMinute": max(storm.per_minute.values()),
            "busiestMinutes": [
                {"minute": minute, "failures": count}
                for minute, count in sorted(storm.per_minute.items(), key=lambda item: (-item[1], item[0]))[:_LISTED]
            ],
            "otherErrors": [{"message": error.message, "count": count} for error, count in storm.others[:_LISTED]],
        },
        advice=list(_advice(snapshot, queue, storm, ongoing)),
        avoid=avoid_for(snapshot, queue, storm.error),
        proof=remedies.Proof(
            remedies.Topic.ERRORS, queue, storm.minutes[0], remedies.ShownError(selector, storm.error.message)
        ),
        last_sign_at=storm.last_failure_at,
        jobs_affected=storm.failures,
        failed_work=[
            FailedWork(queue, digest_of_error(group), storm.minutes[0], storm.minutes[-1] + MINUTE, exhausted)
            for group in storm.error.groups
            if severity is not Severity.INFO
        ],
        hints=CauseHints(
            clause=f"{prose.name(queue)} ran into {playbook.cause}",
            shared_keys=shared_keys.errors(snapshot, queue, storm.error.groups),
        ),
    )


def _what_they_share(storm: Storm) -> str:
    error = storm.error
    if not error.is_only_a_task:
        return f"with {'one kind of error' if error.is_family else 'one error'}: {_name_or_quote([storm])}"
    task = error.message.removeprefix(NO_ERROR_STORED).removesuffix(".")
    return f"in {task} and other tasks" if error.is_family else f"in one task, {task}"


def _name_or_quote(storms: Sequence[Storm]) -> str:
    """An error of no known class is quoted, as far as it reads alike in every queue: a caller may see only some."""
    kind, messages = storms[0].error.error_class, {storm.error.message for storm in storms}
    columns = zip(*(message.split(" ") for message in messages), strict=False)
    shared = [words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns)]
    if kind is not ErrorClass.UNKNOWN or not shared:
        return PLAYBOOKS[kind].cause
    return f'"{" ".join(shared)}{" …" if len(messages) > 1 else ""}"'


def _fate(storm: Storm) -> str:
    exhausted = storm.dominant_count - storm.retrying
    if not storm.retrying:
        return "None of these jobs has an attempt left."
    if not exhausted:
        return "All of these jobs still have an attempt to come."
    return f"Of these jobs, {storm.retrying:,} still have an attempt to come and {exhausted:,} have none."


def _advice(snapshot: Snapshot, queue: str, storm: Storm, ongoing: bool) -> Iterator[Advice]:
    playbook, settings = PLAYBOOKS[storm.error.error_class], settings_of(snapshot, queue)
    yield from first_steps(snapshot, queue, storm.error, ongoing=ongoing)
    # A pause would also stop the jobs that succeed.
    if (
        ongoing
        and playbook.pause
        and not slice_of(snapshot, queue, storm.error)
        and not (settings and settings.is_paused)
    ):
        pause, resume = (
            "Pause the queue, so that waiting jobs keep their attempts.",
            f"{playbook.retry_when}, resume it.",
        )
        yield Advice(Risk.REVERSIBLE, pause, remedies.PauseQueue(queue), only_if_supported=True)
        yield Advice(Risk.REVERSIBLE, resume, remedies.ResumeQueue(queue), only_if_supported=True)
    if playbook.backoff_seconds and settings and settings.retry_backoff is False and not settings.retry_delay_seconds:
        yield Advice(
            Risk.REVERSIBLE,
            "The queue sets no delay between attempts. Give new jobs a backoff.",
            remedies.AddBackoff(queue, playbook.backoff_seconds),
        )
    if storm.retrying < storm.dominant_count:
        in_queue = snapshot[Failures].by_queue[queue]
        yield retry_step(snapshot, queue, storm.error, in_queue, storm.minutes[0], storm.minutes[-1] + MINUTE)
