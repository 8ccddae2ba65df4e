from collections.abc import Iterator
from datetime import timedelta

from queue_doctor.model import remedies
from queue_doctor.model.effects import Effect
from queue_doctor.model.failures import CLOSE_TO_EXPIRY, Ending, Failures, LongFailures, NearExpiries, NearExpiry
from queue_doctor.model.queues import Queues, settings_of
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.overruns import find_overruns
from queue_doctor.rules.shared.rule import rule
from queue_doctor.text import prose

_LONGEST_SUGGESTED_EXPIRY_SECONDS = 23 * 3600
_SHORTEST_QUIET = timedelta(minutes=10)
_NARROW_ESCAPE = 0.9
_BUDGET = CLOSE_TO_EXPIRY - 0.05
"""Following the advice must not bring on the early warning."""
_RAISED = " The queue's own expiry is longer: it was raised since, or the sender sets its own."


@rule(
    "expiry-overrun",
    needs=[LongFailures],
    uses=[Queues, Failures, NearExpiries],
    causes=[Effect.FAILS_JOBS],
    tolerated_lag_seconds=3600,
)
def expiry_overrun(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """Runs keep failing at the moment their expiry is reached.

    ## Example
    A throttled nightly sweep grows until it needs more than its 30 minutes, and "fails" every night with
    nothing wrong in it. The cure is a time budget inside the job.

    ## When it fires
    `expiryMinJobs` failed runs in the last week each used `expiryProximity` of their own expiry, and the latest is
    in the window. It is critical above `stormCriticalFailures` runs, unless they were one batch. It has ended once
    twice the usual gap between overruns has passed without one.

    It warns early when `expiryMinJobs` successful runs in the window each used 80% of their expiry, and one of them
    90%. Short of that one, it is a note.

    ## When it stays quiet
    Slow jobs that succeed with time to spare, and failures well before the expiry. Jobs that a supervisor took
    back from a silent worker count only if that happened on `expiryMinJobs` separate occasions: one crash is not slow
    code.
    """
    failures, close_calls = snapshot.get(Failures), snapshot.get(NearExpiries)
    overruns = find_overruns(snapshot, tuning)
    for close in close_calls.groups if close_calls else ():
        settings = settings_of(snapshot, close.queue)
        is_raised = bool(settings and (settings.expiry_seconds or 0) > close.expiry_seconds)
        if close.queue not in overruns and close.count >= tuning.for_queue(close.queue).expiry_min_jobs:
            yield _close_call(close, is_raised)
    for queue, groups in overruns.items():
        cut_off = [
            group
            for group in (failures.by_queue.get(queue, ()) if failures else ())
            if group.ending in (Ending.EXPIRED, Ending.RECLAIMED)
        ]
        latest = max(groups, key=lambda group: group.last_at)
        first_at = min(group.first_at for group in groups)
        runs = sum(group.count for group in groups)
        reclaimed = sum(group.count for group in groups if group.ending is Ending.RECLAIMED)
        expiry = latest.expiry_seconds
        settings = settings_of(snapshot, queue)
        raised = bool(settings and (settings.expiry_seconds or 0) > expiry)
        occasions, thresholds = sum(group.occasions for group in groups), tuning.for_queue(queue)
        # One slow batch fails all of its jobs at the same moment.
        is_repeated = latest.last_at - first_at > timedelta(seconds=expiry)
        is_critical = runs > thresholds.storm_critical_failures and is_repeated
        usual_gap = (latest.last_at - first_at) / max(1, occasions - 1)
        quiet_for = snapshot.now - latest.last_at
        expected_within = max(2 * usual_gap, timedelta(seconds=2 * expiry), _SHORTEST_QUIET)

        explanation = (
            f"{reclaimed:,} of them never reported back, on separate occasions. Either the job blocks or "
            "crashes its worker, or it is too slow."
            if reclaimed
            else "Runs that end at their time limit were cut off: the work is too slow for it, or hangs."
        )
        look = Advice(Risk.NONE, "Find out from the logs of one run whether it was still making progress, or hung.")
        yield Problem(
            subject=[queue],
            severity=Severity.CRITICAL if is_critical else Severity.WARNING,
            queues=[queue],
            since=first_at,
            ongoing=quiet_for <= expected_within,
            summary=f"{prose.name(queue)} had {prose.plural(runs, 'run')} fail at the "
            f"{prose.duration(expiry)} expiry, the latest {prose.duration(quiet_for)} ago.",
            explanation=f"{explanation} Expiry does not stop a handler, so the expired copy may still be running."
            + _RAISED * raised,
            evidence={
                "runs": runs,
                "expirySeconds": expiry,
                "neverReportedBack": reclaimed,
                "latestAt": latest.last_at,
                "sampleJobIds": latest.sample_ids[:1],
            },
            advice=[look, *_more_time(queue, expiry, raised)],
            avoid=["Do not retry them as they are: a retry meets the same limit, and may overlap the run before it."],
            proof=remedies.Proof(remedies.Topic.RUN_TIMES, queue, first_at.replace(microsecond=0)),
            last_sign_at=latest.last_at,
            jobs_affected=runs,
            hints=CauseHints(
                clause=f"runs of {prose.name(queue)} outlast their expiry",
                shared_keys=shared_keys.errors(snapshot, queue, cut_off),
            ),
        )


def _close_call(close: NearExpiry, is_raised: bool) -> Problem:
    is_narrow = close.longest_seconds >= _NARROW_ESCAPE * close.expiry_seconds
    return Problem(
        subject=[close.queue],
        severity=Severity.WARNING if is_narrow and not is_raised else Severity.INFO,
        queues=[close.queue],
        since=close.first_at,
        ongoing=True,
        summary=f"{prose.name(close.queue)} had {prose.plural(close.count, 'run')} succeed close to the "
        f"{prose.duration(close.expiry_seconds)} expiry, the longest after {prose.duration(close.longest_seconds)}.",
        explanation="A little slower, and such a run is failed and retried while the expired copy may still be running."
        + (_RAISED if is_raised else ""),
        evidence={
            "closeCalls": close.count,
            "expirySeconds": close.expiry_seconds,
            "longestSeconds": round(close.longest_seconds, 1),
            "sampleJobIds": list(close.sample_ids),
        },
        advice=list(_more_time(close.queue, close.expiry_seconds, is_raised)),
        proof=remedies.Proof(remedies.Topic.CLOSE_CALLS, close.queue, close.first_at.replace(microsecond=0)),
        last_sign_at=close.last_at,
        jobs_affected=close.count,
    )


def _more_time(queue: str, expiry: int, is_raised: bool) -> Iterator[Advice]:
    yield Advice(
        Risk.NONE,
        f"Give the job a time budget: stop after about {prose.duration(expiry * _BUDGET)}, save the position, and "
        "enqueue the rest as a new job.",
    )
    if not is_raised and 2 * expiry <= _LONGEST_SUGGESTED_EXPIRY_SECONDS:
        yield Advice(
            Risk.REVERSIBLE,
            "As a stopgap, double the expiry for new jobs. One given when sending or scheduling overrides it.",
            remedies.SetExpiry(queue, 2 * expiry),
        )
