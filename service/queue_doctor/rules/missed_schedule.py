from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from queue_doctor.model import remedies
from queue_doctor.model.effects import Effect
from queue_doctor.model.queues import ActiveJobs, Queues, settings_of
from queue_doctor.model.schedules import Schedule, Schedules
from queue_doctor.model.snapshot import Cause, Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import Advice, BlindSpot, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared.missed_ticks import FIRING_GRACE, Punctuality, State, judge, scheduler_is_down
from queue_doctor.rules.shared.pace import pause_just_ended
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.stuck import is_stuck, stuck_limits
from queue_doctor.text import prose

_WHAT_HAPPENED = {
    State.NEVER_FIRED: "has never fired",
    State.STOPPED_FIRING: "has stopped firing",
    State.NO_FIRING_ON_RECORD: "has no firing on record",
}
_NOT_MADE_UP = "Missed ticks are not made up by default. Send a job by hand if one is still needed."
_ONE_STILL_RUNS = "The overdue tick runs once a worker takes it. Send a job by hand only for a later tick that matters."
_PRUNED = "Older firings are pruned, so we cannot tell whether it stopped or never started."


@rule(
    "missed-schedule",
    needs=[Schedules],
    uses=[ActiveJobs, Queues],
    explained_by=[Effect.LEAVES_JOBS_UNTAKEN, Effect.STOPS_WORKERS],
    tolerated_lag_seconds=30,
)
def missed_schedule(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem | BlindSpot]:
    """A schedule's last tick came and went without a firing.

    ## Example
    A nightly report does not arrive. Nothing has failed, because nothing was enqueued: either no scheduler
    was ever started, or the one that ran has stopped.

    ## When it fires
    The latest firing is older than the latest tick that was due over 2 minutes ago. Ticks come from the queue's
    own schedule table, per key, in the schedule's zone. The finding tells "never fired" from "stopped firing",
    and says so where pruned history leaves that open. It is critical once the first missed tick is
    `missedScheduleCriticalSeconds` old. When no scheduler is running, all misses are one finding.
    Where a system stores its next tick, that is used instead.

    A cron or zone that cannot be parsed is reported too.

    ## When it stays quiet
    A schedule that is new or was edited after its last tick, and a tick in the hour that daylight saving skips.
    Where workers fire the schedules, a tick that waits because they are busy with a job under `stuckAfterSeconds` old,
    or that came due in a pause which still lasts or has only just ended.
    A tick older than the record of firings, and a cron with a random `H`, are listed as unchecked.
    """
    schedules = snapshot[Schedules]
    verdicts = [judge(schedule, schedules, snapshot.now) for schedule in schedules.entries]
    busy = set() if schedules.has_scheduler else _queues_at_work(snapshot, tuning)
    missed = [verdict for verdict in verdicts if verdict.first_missed_at and verdict.schedule.queue not in busy]
    if not schedules.has_scheduler:
        missed = [verdict for verdict in missed if not _waits_for_a_pause(verdict, snapshot)]
    invalid = [verdict for verdict in verdicts if verdict.state is State.INVALID]
    for verdict in verdicts:
        if verdict.state is State.UNKNOWN:
            gap = Cause.UNSUPPORTED if verdict.unknown_for_good else Cause.PENDING
            yield BlindSpot(verdict.schedule.queue, gap, f"Schedule {_label(verdict.schedule)}: {verdict.note}")
    yield from (_invalid(verdict, schedules) for verdict in invalid)

    if schedules.run_in_their_own_processes:
        yield from _without_a_process(snapshot, tuning, [each for each in verdicts if each.first_missed_at])
        return
    if not schedules.has_scheduler:
        cause = "Each tick is made when a worker takes the one before, so nothing is taking this queue's jobs."
        fix = "Check that a worker for this queue is running, and that the queue is not paused or far behind."
        for queue in dict.fromkeys(verdict.schedule.queue for verdict in missed):
            yield _missed(
                snapshot, tuning, [each for each in missed if each.schedule.queue == queue], [queue], cause, fix
            )
        return
    if scheduler_is_down(schedules, snapshot.now):
        cause, fix = _scheduler_down(schedules.last_pass_at, snapshot.now)
        shared_subject = "scheduler"
    elif invalid and schedules.one_bad_schedule_stops_all:
        cause = "Another schedule cannot be parsed, and in this version that stops the scheduler from sending any."
        fix = "Correct or remove the schedule that cannot be parsed. It has a finding of its own."
        shared_subject = "invalid schedule"
    else:
        cause = "A scheduler is running now, so it was down at the tick, or the send failed."
        fix = "Check whether every scheduling process was down at that time, and their logs for a failed send."
        for verdict in missed:
            yield _missed(snapshot, tuning, [verdict], [verdict.schedule.queue, verdict.schedule.key], cause, fix)
        return
    if missed:
        yield _missed(snapshot, tuning, missed, [shared_subject], cause, fix)


def _without_a_process(snapshot: Snapshot, tuning: Tuning, missed: Sequence[Punctuality]) -> Iterator[Problem]:
    seen_at = snapshot[Schedules].last_pass_at or snapshot.now
    # Schedules that were due together with the last one to fire have stopped with it.
    alone = [each for each in missed if each.first_missed_at and each.first_missed_at + FIRING_GRACE < seen_at]
    if together := [each for each in missed if each not in alone]:
        cause = f"No schedule has run for {prose.duration(snapshot.now - seen_at)}: no process seems to run them."
        fix = "Check that a process which registers these schedules is running, and runs its scheduler."
        yield _missed(snapshot, tuning, together, ["scheduler"], cause, fix)
    for verdict in alone:
        queue, key = verdict.schedule.queue, verdict.schedule.key
        cause = (
            "A scheduler has been at work since. So the process that has this schedule is down, its last run has not "
            "ended, or it was taken out of the code, which leaves its row behind."
        )
        problem = _missed(snapshot, tuning, [verdict], [queue, key], cause, "Check that a running process has it.")
        step = "If it was taken out of the code on purpose, remove its row."
        remove = Advice(Risk.DESTRUCTIVE, step, remedies.Unschedule(queue, [key]))
        yield replace(problem, advice=[*problem.advice, remove])


def _queues_at_work(snapshot: Snapshot, tuning: Tuning) -> set[str]:
    active = snapshot.get(ActiveJobs)
    return {
        cohort.queue
        for cohort in (active.cohorts if active else ())
        if not is_stuck(cohort, stuck_limits(tuning.for_queue(cohort.queue)), snapshot.now)
        and (snapshot.now - (cohort.last_started_at or snapshot.now)).total_seconds()
        < tuning.for_queue(cohort.queue).stuck_after_seconds
    }


def _waits_for_a_pause(verdict: Punctuality, snapshot: Snapshot) -> bool:
    """A tick that was already late when its queue was paused has another cause."""
    name = verdict.schedule.queue
    queue = settings_of(snapshot, name)
    if not queue or not queue.is_paused:
        return pause_just_ended(name, snapshot)
    return not (
        queue.paused_at and verdict.first_missed_at and verdict.first_missed_at + FIRING_GRACE < queue.paused_at
    )


def _scheduler_down(last_pass_at: datetime | None, now: datetime) -> tuple[str, str]:
    cause = (
        f"No scheduler has run for {prose.duration(now - last_pass_at)}."
        if last_pass_at
        else "No scheduler has ever run against this database."
    )
    return (cause, "Keep one process running with scheduling turned on. Registering a schedule does not run it.")


def _missed(
    snapshot: Snapshot, tuning: Tuning, missed: Sequence[Punctuality], subject: Sequence[str], cause: str, fix: str
) -> Problem:
    late = sorted(((verdict.first_missed_at or snapshot.now, verdict) for verdict in missed), key=lambda pair: pair[0])
    since, first = late[0]
    queues = sorted({verdict.schedule.queue for verdict in missed})
    is_critical = any(
        (snapshot.now - at).total_seconds() >= tuning.for_queue(verdict.schedule.queue).missed_schedule_critical_seconds
        for at, verdict in late
    )
    states = {verdict.state for verdict in missed}
    lateness = prose.duration(snapshot.now - since)
    if len(missed) == 1:
        summary = f"The schedule of {_label(first.schedule)} {_WHAT_HAPPENED[first.state]}, and is {lateness} late."
    else:
        happened = _WHAT_HAPPENED[first.state].replace("has", "have", 1) if len(states) == 1 else "are not firing"
        summary = f"{len(missed):,} schedules {happened}, and are up to {lateness} late."
    notes = dict.fromkeys(verdict.note for verdict in missed if verdict.note and len(missed) == 1)
    return Problem(
        subject=subject,
        severity=Severity.CRITICAL if is_critical else Severity.WARNING,
        queues=queues,
        since=since,
        ongoing=True,
        summary=summary,
        explanation=" ".join([cause, *([_PRUNED] if State.NO_FIRING_ON_RECORD in states else []), *notes]),
        evidence={
            "lastSchedulerPassAt": snapshot[Schedules].last_pass_at,
            "schedules": [
                {**_describe(verdict), "firstMissedAt": at, "lateSeconds": round((snapshot.now - at).total_seconds())}
                for at, verdict in late
            ],
        },
        advice=[
            Advice(Risk.NONE, fix),
            Advice(Risk.RERUNS, _NOT_MADE_UP if snapshot[Schedules].has_scheduler else _ONE_STILL_RUNS),
        ],
        avoid=["Do not register it again under a new key: once scheduling works, both would fire."],
        proof=remedies.Proof(remedies.Topic.SCHEDULES, queues[0] if len(queues) == 1 else None),
        jobs_affected=len(missed),
        hints=CauseHints(
            clause=f"the schedule of {_label(first.schedule)} is late" if len(missed) == 1 else "schedules are late",
            rules_out=[Effect.LEAVES_JOBS_UNTAKEN] if snapshot[Schedules].has_scheduler else (),
        ),
    )


def _invalid(verdict: Punctuality, schedules: Schedules) -> Problem:
    schedule = verdict.schedule
    others = " In this version it stops every other schedule too." if schedules.one_bad_schedule_stops_all else ""
    return Problem(
        subject=[schedule.queue, schedule.key],
        severity=Severity.WARNING,
        queues=[schedule.queue],
        since=None,
        ongoing=True,
        summary=f"The schedule of {_label(schedule)} cannot be parsed.",
        explanation=verdict.note + others,
        evidence={"schedules": [_describe(verdict)]},
        advice=[
            Advice(Risk.NONE, "Correct it in the code that registers it, and register it again under the same key."),
            Advice(
                Risk.DESTRUCTIVE,
                "Or remove it.",
                remedies.Unschedule(schedule.queue, [schedule.key], expression=schedule.expression),
            ),
        ],
        proof=remedies.Proof(remedies.Topic.SCHEDULES, schedule.queue),
    )


def _label(schedule: Schedule) -> str:
    return prose.name(schedule.queue) + (f' (key "{prose.key(schedule.key)}")' if schedule.key else "")


def _describe(verdict: Punctuality) -> dict[str, object]:
    schedule = verdict.schedule
    return {
        "queue": schedule.queue,
        "key": schedule.key,
        "cron": prose.name(schedule.expression),
        "timezone": prose.name(schedule.zone),
        "state": verdict.state,
        "lastFiredAt": schedule.last_fired_at,
    }
