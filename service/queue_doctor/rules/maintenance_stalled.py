from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from queue_doctor.model import remedies
from queue_doctor.model.effects import Effect
from queue_doctor.model.maintenance import FailedPasses, Maintenance, Sweep, SweepBlocker
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared.rule import rule
from queue_doctor.text import prose

_MISSED_PERIODS = 10
_SHORTEST_SILENCE = timedelta(minutes=5)
_SILENCE_OF_UNKNOWN_PERIOD = timedelta(minutes=15)


@rule(
    "maintenance-stalled",
    needs=[Maintenance],
    causes=[Effect.STOPS_RECOVERY, Effect.STOPS_CLEAN_UP],
    explained_by=[Effect.STOPS_WORKERS],
    tolerated_lag_seconds=60,
)
def maintenance_stalled(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """The queue system's own upkeep is not running, or cannot finish.

    ## Example
    One exhausted message has no dead-letter queue to go to. The statement that recovers timed-out messages fails on
    it, and so recovers nothing in any queue.

    ## When it fires
    A sweep is switched off, or has missed ten periods and at least 5 minutes. Where its period is not on record, it
    has been silent for 15 minutes: that is a warning if work has been overdue as long, and otherwise a note.

    A sweep that starts but does not finish is a warning: work has been overdue for 5 minutes, though a pass has begun
    since. The finding names the likely cause where the database shows one.

    A job that makes a sweep fail is critical. One that will do so if it times out is a note, and so is one that only
    some versions of the sweep fail on, where the version cannot be told.

    ## When it stays quiet
    A new installation, a sweep that has never run but has nothing to do, and one that creates a missing dead-letter
    queue itself.
    """
    maintenance = snapshot[Maintenance]
    yield from filter(None, (_stalled(sweep, snapshot.now) for sweep in maintenance.sweeps))
    yield from (_blocked(blocker, snapshot.now) for blocker in maintenance.blockers)


def _stalled(sweep: Sweep, now: datetime) -> Problem | None:
    silent, failed = _silent(sweep, now), sweep.failed_passes
    if silent and silent.severity is not Severity.INFO:
        return silent
    return _failing(sweep, failed, now) if failed and now - failed.since > _SHORTEST_SILENCE else silent


def _failing(sweep: Sweep, failed: FailedPasses, now: datetime) -> Problem:
    clause = f"the {prose.name(sweep.name)} sweep starts but does not finish"
    chores = {
        Effect.STOPS_RECOVERY: "expired jobs are not taken back" if failed.leaves_stuck_jobs else None,
        Effect.STOPS_CLEAN_UP: "old jobs are not deleted" if failed.leaves_old_jobs else None,
    }
    undone = prose.listing([chore for chore in chores.values() if chore])
    because = f", probably because {failed.cause}" if failed.cause else ""
    unknown = "" if failed.cause else " The tables do not show why: look for a timeout, a lock or a missing privilege."
    return Problem(
        subject=[sweep.name],
        severity=Severity.WARNING,
        queues=[],
        since=failed.since,
        ongoing=True,
        summary=f"T{clause[1:]}{because}: {undone}, and are up to {prose.duration(now - failed.since)} overdue.",
        explanation=f"Each pass records its time before it does the work, so it only looks as if it ran.{unknown}",
        evidence={
            "sweep": sweep.name,
            "lastRanAt": sweep.last_ran_at,
            "periodSeconds": sweep.period_seconds,
            "workOverdueSince": failed.since,
            "passesFail": True,
            "likelyCause": failed.cause,
        },
        advice=[
            Advice(Risk.NONE, "Read the error in the log of the process that runs it, or of PostgreSQL, and fix that."),
            Advice(Risk.RERUNS, "Then have it make a pass, and catch up.", remedies.RestartSweep(sweep.name)),
        ],
        avoid=["Do not just restart it, or run more of them: each pass fails in the same way."],
        proof=remedies.Proof(remedies.Topic.MAINTENANCE),
        # Work shows the fault only once it is due, so the fault is at least as old as any of it.
        hints=CauseHints(
            clause=clause, rules_out=[effect for effect, chore in chores.items() if not chore], is_from_the_start=True
        ),
    )


def _silent(sweep: Sweep, now: datetime) -> Problem | None:
    patience = _SILENCE_OF_UNKNOWN_PERIOD
    if sweep.period_seconds:
        patience = max(_SHORTEST_SILENCE, timedelta(seconds=_MISSED_PERIODS * sweep.period_seconds))
    has_left_work = sweep.overdue_since is not None and now - sweep.overdue_since > patience
    if sweep.is_disabled:
        state = "is switched off"
    elif sweep.last_ran_at and now - sweep.last_ran_at > patience:
        state = f"has not run for {prose.duration(now - sweep.last_ran_at)}"
    elif sweep.last_ran_at is None and sweep.overdue_since and has_left_work:
        at_least = prose.duration(now - sweep.overdue_since)
        state = "has never run" if sweep.is_recorded else f"has not run for at least {at_least}"
    else:
        return None
    is_sure = sweep.is_disabled or has_left_work or sweep.period_seconds is not None
    doubt = "" if is_sure else " Nothing is overdue because of it, and a long configured interval would look the same."
    return Problem(
        subject=[sweep.name],
        severity=Severity.WARNING if is_sure else Severity.INFO,
        queues=[],
        since=sweep.last_ran_at or sweep.overdue_since,
        ongoing=True,
        summary=f"The {prose.name(sweep.name)} sweep {state}.",
        explanation=f"Until it runs, nothing {sweep.purpose}.{doubt}",
        evidence={
            "sweep": sweep.name,
            "lastRanAt": sweep.last_ran_at,
            "periodSeconds": sweep.period_seconds,
            "workOverdueSince": sweep.overdue_since,
        },
        advice=[
            Advice(Risk.NONE, "Check that a process is meant to run it, and read that process's log for its error."),
            Advice(
                Risk.RERUNS,
                "Get it running again, and expect it to catch up in a burst.",
                remedies.RestartSweep(sweep.name),
            ),
        ],
        proof=remedies.Proof(remedies.Topic.MAINTENANCE),
        hints=CauseHints(
            clause=f"the {prose.name(sweep.name)} sweep {state}",
            rules_out=() if sweep.takes_back_jobs else [Effect.STOPS_RECOVERY],
            is_from_the_start=sweep.last_ran_at is None and not sweep.is_disabled,
        ),
    )


def _blocked(blocker: SweepBlocker, now: datetime) -> Problem:
    is_blocking = blocker.is_certain and blocker.blocks_from <= now
    jobs = prose.plural(blocker.jobs, "job")
    problem = Problem(
        subject=["blocked by", blocker.queue],
        severity=Severity.CRITICAL if is_blocking else Severity.INFO,
        queues=[blocker.queue],
        since=blocker.blocks_from if is_blocking else None,
        ongoing=True,
        summary=f"Recovery is failing for every queue, because {prose.name(blocker.queue)} has no dead-letter queue."
        if is_blocking
        else f"{prose.name(blocker.queue)} has no dead-letter queue, so one more timeout will break recovery.",
        explanation=f"It has {jobs} with no retries left. Moving one to a dead-letter queue that does not exist fails "
        "the whole recovery, so that timed-out jobs stay stuck in every queue.",
        evidence={"jobs": blocker.jobs, "blocksFrom": blocker.blocks_from, "sampleJobIds": list(blocker.sample_ids)},
        advice=[
            Advice(Risk.REVERSIBLE, "Create its dead-letter queue.", remedies.CreateDeadLetterQueue(blocker.queue))
        ],
        proof=remedies.Proof(remedies.Topic.MAINTENANCE, blocker.queue),
        jobs_affected=blocker.jobs,
        hints=CauseHints(rules_out=[Effect.STOPS_RECOVERY]),
    )
    if not blocker.is_certain:
        return replace(
            problem,
            summary=f"{prose.name(blocker.queue)} has no dead-letter queue, which recovery may need.",
            explanation=f"It has {jobs} with no retries left. Some versions of the recovery create the dead-letter "
            "queue, and others fail for every queue without it. Which this one does could not be told.",
        )
    if not is_blocking:
        return problem
    hints = CauseHints(clause="a missing dead-letter queue breaks recovery", reaches_all=True)
    unnamed = replace(
        problem,
        queues=[],
        summary="Recovery is failing for every queue, because another queue has no dead-letter queue.",
        evidence={},
        hints=hints,
        advice=[Advice(Risk.NONE, "Diagnose all queues, with a token that may see them, to learn which one it is.")],
        proof=remedies.Proof(remedies.Topic.MAINTENANCE),
    )
    return replace(problem, hints=hints, for_outsiders=unnamed)
