from collections.abc import Iterator
from dataclasses import replace

from queue_doctor.model import remedies
from queue_doctor.model.backlog import Backlogs, Hold, QueueBacklog
from queue_doctor.model.effects import Effect
from queue_doctor.model.keys import HeldKeys
from queue_doctor.model.queues import ActiveJobs
from queue_doctor.model.runs import RunningTasks, Runs
from queue_doctor.model.slices import DueJobs, DueTasks, Slices
from queue_doctor.model.snapshot import Cause, Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.traffic import RECENT_PERIODS, Traffic
from queue_doctor.model.usual import Usuals
from queue_doctor.model.verdict import BlindSpot, CauseHints, Problem, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.backlog import LONG, BacklogReader, label, waits_in_words
from queue_doctor.rules.shared.pace import Trend, trend_of, was_just_resumed
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.usual import NO_USUAL, slice_evidence, slice_sentence
from queue_doctor.text import prose


@rule(
    "backlog-growing",
    needs=[Backlogs],
    uses=[Traffic, ActiveJobs, HeldKeys, Runs, Usuals, RunningTasks, DueJobs, DueTasks, Slices],
    causes=[Effect.OUTRUNS_WORKERS, Effect.DELAYS_JOBS],
    explained_by=[Effect.KILLS_WORKERS, Effect.CROWDS_OUT, Effect.SLOWS_JOBS, Effect.TAKES_SLOTS, Effect.WASTES_RUNS],
    tolerated_lag_seconds=60,
)
def backlog_growing(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem | BlindSpot]:
    """Jobs are finishing, but they arrive faster, so each waits longer than the last.

    ## Example
    A dependency slows down, and each job takes three times as long. Nothing fails, and by the afternoon a password
    reset takes an hour to arrive.

    ## When it fires
    `backlogMinJobs` are due, the oldest for a third of `notDrainingAfterSeconds`, and in each of the last three such
    periods a tenth more arrived than finished. The summary says [why it is behind](signs.md#why-a-queue-is-behind), and
    what would clear it. It is a note until the wait reaches `notDrainingAfterSeconds`, and critical at four times that.

    Where finished jobs are deleted, two readings a minute or more apart are compared instead, once the wait has
    reached `notDrainingAfterSeconds`. A single `diagnose` command has only one, and lists the queue as unchecked.

    ## When it stays quiet
    A burst, a bulk load that is shrinking, a deep queue with short waits, a queue whose wait is
    [usual](signs.md), and one that is rate limited, paused, or has only just been resumed. One at its own concurrency
    limit is a note.
    """
    reader = BacklogReader(snapshot, tuning)
    for backlog in snapshot[Backlogs].entries:
        thresholds = tuning.for_queue(backlog.queue)
        patience, waited = thresholds.not_draining_after_seconds, (snapshot.now - backlog.oldest_due_at).total_seconds()
        is_throttled = backlog.hold in (Hold.PAUSED, Hold.RATE_LIMITED) or was_just_resumed(backlog, snapshot)
        if backlog.due < thresholds.backlog_min_jobs or waited <= patience / RECENT_PERIODS or is_throttled:
            continue
        if reader.is_usual(backlog):
            continue
        trend = trend_of(replace(backlog, running=reader.running(backlog)), snapshot)
        if trend and trend.is_growing and (trend.recent or waited > patience):
            yield _fault(backlog, trend, reader, snapshot, patience)
        elif trend is None and waited > patience and reader.is_moving(backlog):
            reason = (
                f"Whether the backlog of {label(backlog)} grows takes two readings, a minute apart, by one service."
            )
            yield BlindSpot(backlog.queue, Cause.PENDING, reason)


def _fault(backlog: QueueBacklog, trend: Trend, reader: BacklogReader, snapshot: Snapshot, patience: float) -> Problem:
    recent, outlook, usual, slices = (
        trend.recent,
        reader.outlook(backlog),
        reader.usual_wait(backlog),
        snapshot.get(Slices),
    )
    waited = (snapshot.now - backlog.oldest_due_at).total_seconds()
    found = slices.of_backlogs.get(backlog.queue) if slices else None
    evidence: dict[str, object] = {
        "due": backlog.due,
        "oldestWaitSeconds": round(waited),
        "usualWaitSeconds": None if usual is None else round(usual),
        **outlook.evidence,
        **slice_evidence(found),
    }
    if recent:
        arriving, finishing = (60 * jobs / recent.seconds for jobs in (recent.arrived, recent.finished))
        to_drain = 60 * backlog.due / finishing
        evidence |= {
            "arrivedPerMinute": round(arriving, 1),
            "finishedPerMinute": round(finishing, 1),
            "secondsToDrainIfArrivalsStop": round(to_drain),
        }
        explanation = (
            f"Over the last {prose.duration(recent.seconds)}, {prose.figure(arriving)} jobs a minute arrived and "
            f"{prose.figure(finishing)} finished. If nothing more arrived, "
            f"it would take {prose.duration(to_drain)} to drain."
        )
    else:
        evidence["growthPerMinute"] = round(trend.growth_per_minute, 1)
        explanation = (
            f"Work is being taken, yet since the last reading the backlog has grown by "
            f"{prose.figure(trend.growth_per_minute)} a minute, and the wait has grown too. "
            "Finished jobs are not on record, so we cannot tell what changed."
        )
    severity = Severity.CRITICAL if waited >= LONG * patience else Severity.WARNING
    clause = f"the backlog of {label(backlog)} is growing"
    return Problem(
        subject=[backlog.queue, backlog.group or ""],
        severity=Severity.INFO if backlog.hold is Hold.AT_CONCURRENCY or waited <= patience else severity,
        queues=[backlog.queue],
        since=trend.since,
        ongoing=True,
        summary=f"{label(backlog)} is falling behind: {waits_in_words(backlog, snapshot.now, usual)}{outlook.reason}"
        f"{slice_sentence(found, backlog.due, 'the jobs before them')}{outlook.clearing}",
        explanation=explanation + (f" {NO_USUAL}" if usual is None else ""),
        evidence={**({"group": backlog.group} if backlog.group else {}), **evidence},
        advice=outlook.advice,
        avoid=["Do not delete waiting jobs to make the graph look better, unless their owner says they are obsolete."],
        proof=remedies.Proof(remedies.Topic.BACKLOG, backlog.queue),
        jobs_affected=backlog.due,
        hints=CauseHints(
            clause=clause,
            rules_out=outlook.rules_out,
            shared_keys={shared_keys.backlog(backlog.queue, backlog.group)},
        ),
    )
