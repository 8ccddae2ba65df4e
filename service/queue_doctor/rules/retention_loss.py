from collections.abc import Iterator, Sequence
from datetime import timedelta

from queue_doctor.model import remedies
from queue_doctor.model.backlog import Backlogs, QueueBacklog
from queue_doctor.model.effects import Effect
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.storage import ExpiringUnrun, LapsingWork
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.traffic import Traffic
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared.backlog import BacklogReader
from queue_doctor.rules.shared.pace import keeps_pace, trend_of
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.usual import BEYOND_THE_USUAL
from queue_doctor.text import prose

_MEANT_TO_LAPSE_SECONDS = 3600
_IMMINENT = timedelta(hours=1)


@rule(
    "retention-loss",
    needs=[LapsingWork, Backlogs],
    uses=[Traffic],
    explained_by=[Effect.DELAYS_JOBS],
    tolerated_lag_seconds=300,
)
def retention_loss(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """Work that has not run is about to be deleted by retention, without a trace.

    ## Example
    A queue loses its worker, and nobody notices. Two weeks later its oldest jobs start to vanish, so the backlog even
    seems to level off.

    ## When it fires
    A job will be deleted before it becomes due. Or a due job has used up half of its retention, will be deleted within
    a day, and will not be reached in time at the queue's pace. It is critical within an hour of the deletion. Due work
    that was given under an hour is taken to be meant to lapse, and is a note. What only an abandoned consumer group
    has left unread is never critical.

    ## When it stays quiet
    A backlog that will drain in time, a consumer group whose lag is steady, and a queue whose usual wait ends before
    the deletion.
    """
    reader = BacklogReader(snapshot, tuning)
    for group in snapshot[LapsingWork].groups:
        backlogs = snapshot[Backlogs].of_queue(group.queue)
        if group.is_before_due or not _will_be_reached(group, backlogs, reader, snapshot):
            waits = ((backlog, (snapshot.now - backlog.oldest_due_at).total_seconds()) for backlog in backlogs)
            at_risk = [backlog for backlog, waited in waits if waited >= group.kept_seconds / 2]
            yield _fault(group, snapshot, is_unwanted=bool(at_risk) and all(map(reader.seems_abandoned, at_risk)))


def _will_be_reached(
    group: ExpiringUnrun, backlogs: Sequence[QueueBacklog], reader: BacklogReader, snapshot: Snapshot
) -> bool:
    seconds_left = (group.first_deletion_at - snapshot.now).total_seconds()
    if seconds_left > group.kept_seconds / 2:
        return True
    if seconds_left <= 0 or not backlogs:
        return False
    backlog = min(backlogs, key=lambda backlog: backlog.oldest_due_at)
    usual = reader.usual_wait(backlog) or 0
    if (snapshot.now - backlog.oldest_due_at).total_seconds() <= usual < group.kept_seconds / BEYOND_THE_USUAL:
        return True
    if backlog.is_ordered and keeps_pace(backlog, snapshot):
        return True
    trend = trend_of(backlog, snapshot) if reader.is_moving(backlog) else None
    if trend and trend.recent and trend.recent.finished:
        # The jobs at risk are the oldest, and so are first in line.
        return (group.jobs or backlog.due) * trend.recent.seconds / trend.recent.finished < seconds_left
    to_drain = trend.seconds_to_drain(backlog.due) if trend else None
    return to_drain is not None and to_drain < seconds_left


def _fault(group: ExpiringUnrun, snapshot: Snapshot, *, is_unwanted: bool) -> Problem:
    time_left = group.first_deletion_at - snapshot.now
    work = "unread work" if group.jobs is None else prose.plural(group.jobs, "job")
    when = f"in {prose.duration(time_left)}" if time_left > timedelta() else "at the next clean-up"
    severity = Severity.CRITICAL if time_left <= _IMMINENT and not is_unwanted else Severity.WARNING
    why = f"Work is kept for {prose.duration(group.kept_seconds)} whether or not it ran, and nothing records the loss."
    if group.is_before_due:
        why = "Their retention ends before they are due, as after a long backoff, so no worker can get to them."
    elif group.kept_seconds < _MEANT_TO_LAPSE_SECONDS:
        severity, why = Severity.INFO, f"{why} So short a retention usually means that stale work is meant to lapse."
    return Problem(
        subject=[group.queue, "before due" if group.is_before_due else "waiting"],
        severity=severity,
        queues=[group.queue],
        since=None,
        ongoing=True,
        summary=f"{prose.name(group.queue)} has {work} that may be deleted unrun, the first {when}.",
        explanation=why,
        evidence={
            "jobs": group.jobs,
            "firstDeletionAt": group.first_deletion_at,
            "deletedBeforeDue": group.is_before_due,
            "sampleJobIds": list(group.sample_ids),
        },
        advice=[
            Advice(Risk.REVERSIBLE, "Put off the deletion first.", remedies.KeepLonger(group.queue, snapshot.now)),
            Advice(
                Risk.NONE,
                "Then make the retention longer than the longest delay or backoff."
                if group.is_before_due
                else "Then get the queue draining.",
            ),
        ],
        proof=remedies.Proof(remedies.Topic.LAPSING, group.queue),
        jobs_affected=group.jobs or 0,
        hints=CauseHints(
            clause=f"{prose.name(group.queue)} is about to lose work to retention",
            rules_out=[Effect.DELAYS_JOBS] if group.is_before_due else (),
            onset=snapshot.now,
        ),
    )
