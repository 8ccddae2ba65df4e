from collections.abc import Iterator, Sequence
from datetime import timedelta

from queue_doctor.model import remedies
from queue_doctor.model.backlog import Backlogs, QueueBacklog
from queue_doctor.model.effects import Effect
from queue_doctor.model.failures import Ending, ErrorGroup, Failures
from queue_doctor.model.queues import Queues, settings_of
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.backlog import BacklogReader
from queue_doctor.rules.shared.rule import rule
from queue_doctor.text import prose
from queue_doctor.triage.classify import is_unknown_handler
from queue_doctor.triage.fingerprint import display
from queue_doctor.triage.selector import select_errors

_ROLLING_DEPLOY = timedelta(minutes=10)
_OVER_AFTER = timedelta(hours=1)
_FEWEST_JOBS = 3
_RESTORE = "Restore the old name or add an alias for it, and check that every worker runs the same release."


@rule(
    "unknown-handler",
    needs=[Failures],
    uses=[Backlogs, Queues],
    causes=[Effect.LACKS_A_HANDLER, Effect.FAILS_JOBS],
    tolerated_lag_seconds=300,
)
def unknown_handler(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """Jobs are sent under a name that the workers do not know.

    ## Example
    A task is renamed. Jobs that were enqueued under the old name fail with "unknown job type", or are never taken.

    ## When it fires
    Jobs fail with an error that says so, such as "no handler registered for" or "unknown task". It is a warning if
    three have failed for good, or if it has gone on for 10 minutes; fewer failed jobs are a note. It has ended after an
    hour without one. It also fires for a queue that is not draining and has never been attempted, while workers are
    known to be serving others.

    ## When it stays quiet
    The minutes of a rolling deploy, as long as the jobs have attempts left.
    """
    for queue, groups in snapshot[Failures].by_queue.items():
        unknown = [group for group in groups if group.key and group.ending is Ending.ERROR]
        unknown = [group for group in unknown if is_unknown_handler(group.sample)]
        if unknown and (problem := _refused(snapshot, queue, unknown)):
            yield problem
    if backlogs := snapshot.get(Backlogs):
        reader = BacklogReader(snapshot, tuning)
        for backlog in backlogs.entries:
            if backlog.is_passed_over and (reading := reader.read(backlog)) and reading.is_stop:
                yield _passed_over(backlog)


def _refused(snapshot: Snapshot, queue: str, groups: Sequence[ErrorGroup]) -> Problem | None:
    count, retrying = sum(group.count for group in groups), sum(group.retrying for group in groups)
    first_at, last_at = min(group.first_at for group in groups), max(group.last_at for group in groups)
    # A job keeps only its latest failure, so one that is still retrying after a deploy's length counts too.
    has_lasted = last_at - first_at > _ROLLING_DEPLOY or (retrying and snapshot.now - first_at > _ROLLING_DEPLOY)
    if count == retrying and not has_lasted:
        return None
    is_serious = count - retrying >= _FEWEST_JOBS or (has_lasted and count >= _FEWEST_JOBS)
    settings = settings_of(snapshot, queue)
    policy = settings.policy if settings else None
    start = first_at.replace(microsecond=0)
    error = select_errors(groups, snapshot[Failures].by_queue[queue])
    message = display(max(groups, key=lambda group: group.count).sample)
    retry = remedies.RetryFailed(queue, error, start, snapshot.now, count - retrying, policy)
    return Problem(
        subject=[queue, "refused"],
        severity=Severity.WARNING if is_serious else Severity.INFO,
        queues=[queue],
        since=first_at,
        ongoing=retrying > 0 or snapshot.now - last_at <= _OVER_AFTER,
        summary=f"{prose.name(queue)} had {prose.plural(count, 'job')} fail because the worker has no handler for "
        f"{'it' if count == 1 else 'them'}, the latest {prose.duration(snapshot.now - last_at)} ago.",
        explanation="The producer and a worker disagree about a name, as after a rename or a partial deploy.",
        evidence={
            "jobs": count,
            "failedForGood": count - retrying,
            **({"countsAreEstimates": True} if any(group.is_estimate for group in groups) else {}),
            "error": message,
        },
        advice=[
            Advice(Risk.NONE, _RESTORE),
            *([Advice(Risk.RERUNS, "Then retry the jobs that failed.", retry)] if count > retrying else []),
        ],
        proof=remedies.Proof(remedies.Topic.ERRORS, queue, start, remedies.ShownError(error, message)),
        last_sign_at=last_at,
        jobs_affected=count,
        hints=CauseHints(
            clause=f"a worker of {prose.name(queue)} lacks a handler",
            shared_keys=shared_keys.errors(snapshot, queue, groups),
        ),
    )


def _passed_over(backlog: QueueBacklog) -> Problem:
    return Problem(
        subject=[backlog.queue, "passed over"],
        severity=Severity.WARNING,
        queues=[backlog.queue],
        since=backlog.oldest_due_at,
        ongoing=True,
        summary=f"No worker seems to know {prose.name(backlog.queue)}: none of its jobs has been attempted.",
        explanation="Workers are serving other queues and pass this one over. Its name may be misspelt or renamed, "
        "or the separate worker that handles it may be down.",
        evidence={"jobs": backlog.due},
        advice=[Advice(Risk.NONE, f"Compare the name that is sent with those that workers register. {_RESTORE}")],
        proof=remedies.Proof(remedies.Topic.BACKLOG, backlog.queue),
        jobs_affected=backlog.due,
        hints=CauseHints(
            clause=f"no running worker handles {prose.name(backlog.queue)}",
            shared_keys={shared_keys.backlog(backlog.queue)},
        ),
    )
