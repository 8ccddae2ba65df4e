from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from queue_doctor.model import remedies
from queue_doctor.model.backlog import Backlogs, QueueBacklog
from queue_doctor.model.effects import Effect
from queue_doctor.model.keys import HeldKeys
from queue_doctor.model.maintenance import LogRetention
from queue_doctor.model.queues import ActiveJobs
from queue_doctor.model.runs import RunningTasks, Runs
from queue_doctor.model.schedules import Pileups
from queue_doctor.model.slices import DueJobs, DueTasks, Slices
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.storage import LapsingWork
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.traffic import Traffic
from queue_doctor.model.usual import Usuals
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.backlog import BacklogReader, BacklogState, Kind, label, stopped_at, waits_in_words
from queue_doctor.rules.shared.merge_findings import combine
from queue_doctor.rules.shared.outlook import Outlook
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.usual import slice_evidence, slice_sentence
from queue_doctor.text import prose

_ONE_SHUTDOWN = timedelta(minutes=5)
_NEXT_JOB = timedelta(hours=1)
"""A queue shows that its workers have gone only when its next job is due."""
_EVER = datetime.min.replace(tzinfo=UTC)


@rule(
    "queue-not-draining",
    needs=[Backlogs],
    uses=[
        ActiveJobs,
        HeldKeys,
        Traffic,
        LapsingWork,
        LogRetention,
        Runs,
        Usuals,
        RunningTasks,
        DueJobs,
        DueTasks,
        Slices,
    ],
    causes=[Effect.LEAVES_JOBS_UNTAKEN, Effect.DELAYS_JOBS, Effect.LEAVES_MESSAGES_UNREAD],
    explained_by=[
        Effect.HOLDS_A_KEY,
        Effect.KILLS_WORKERS,
        Effect.OUTRUNS_WORKERS,
        Effect.STOPS_WORKERS,
        Effect.STOPS_NEW_JOBS,
        Effect.LACKS_A_HANDLER,
        Effect.HOLDS_JOBS,
        Effect.STOPS_ONE_QUEUE,
        Effect.CROWDS_OUT,
        Effect.TAKES_SLOTS,
        Effect.SLOWS_JOBS,
    ],
    tolerated_lag_seconds=60,
)
def queue_not_draining(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """Work is due, and is not being taken.

    ## Example
    A deploy renames a queue in the producer but not in the worker. Nothing fails; jobs just wait.

    ## When it fires
    The oldest due job of a queue, or of one consumer group, has waited for `notDrainingAfterSeconds`, nothing is
    running, and nothing has been taken in that time. It is critical after four times that, if the queue is known to
    have been served before. Queues that stopped together, with nothing taken anywhere since, are one finding. A
    consumer group that has left its work for a week, while another reads on, may be abandoned and is a warning again.

    The evidence gives the `kind`:

    | Kind | Meaning |
    | --- | --- |
    | `no_consumer` | The system records its consumers, and this queue has none |
    | `stopped` | Nothing is taken. The consumer is missing or hung |
    | `blocked` | What is due waits behind a blocked key |
    | `behind` | It moves, but its oldest job has waited for longer than is [usual](signs.md). See below |
    | `overloaded` | The same, and it is growing. A note beside `backlog-growing`, except in a log |
    | `recovering` | It is working off what gathered during a pause or a stop. A note |
    | `usual` | It has waited four times as long, as it usually does. A note |
    | `paused` | A note, and a warning once it has held work for a day |
    | `rate_limited`, `at_concurrency` | A note |

    Whether `behind` is a warning depends on [why it is behind](signs.md#why-a-queue-is-behind). With the default of 15
    minutes, it is:

    - where the workers are at fault: at once, unless it will clear in 30 minutes, and in any case after an hour;
    - after a burst, with a wait that is far from its usual: after 30 minutes if it will have lasted two hours, and
      after an hour if new jobs wait behind it;
    - otherwise: after two hours, unless it will clear within another.

    Jobs with a low priority are a note, as long as some of them are taken.

    ## When it stays quiet
    Deferred jobs, retries in backoff, jobs that wait for other jobs, dead-letter queues, and a queue that usually
    waits as long at this time, as one that is drained nightly does. Due work that has
    gone since the service's last reading counts as taken, unless retention could have deleted it. A queue
    that was still paused at that reading, or is on record as resumed in the last two minutes, has time to start.
    """
    reader, backlogs = BacklogReader(snapshot, tuning), snapshot[Backlogs]
    readings = [(backlog, reading) for backlog in backlogs.entries if (reading := reader.read(backlog))]
    stopped = [backlog for backlog, reading in readings if reading.is_stop and not backlog.group]
    together = set() if reader.anything_runs else _stopped_together(stopped, backlogs)
    parts = []
    for backlog, reading in readings:
        problem = _fault(backlog, reading, reader, snapshot)
        if backlog.queue in together and not backlog.group:
            parts.append(problem)
        else:
            yield problem
    if parts:
        yield _all_at_once(parts, snapshot.now)


def _stopped_together(stopped: Sequence[QueueBacklog], backlogs: Backlogs) -> set[str]:
    """The queues that the workers' last moment of life explains: none of their jobs was left waiting before it."""
    signs = [backlogs.last_taken_anywhere_at, *(backlog.last_taken_at for backlog in backlogs.entries)]
    last_sign = max(filter(None, signs), default=None)
    # Live workers that are on record show that the fleet is up.
    times = {
        backlog.queue: stopped_at(backlog)
        for backlog in stopped
        if not (backlog.has_consumer or backlog.is_passed_over)
        and stopped_at(backlog) + _ONE_SHUTDOWN >= (last_sign or _EVER)
    }
    first = min(times.values(), default=_EVER)
    queues = {queue for queue, at in times.items() if at - first <= _NEXT_JOB}
    return queues if len(queues) > 1 else set()


def _all_at_once(parts: Sequence[Problem], now: datetime) -> Problem:
    due, since = sum(part.jobs_affected for part in parts), min(part.since or now for part in parts)
    clause = f"{len(parts):,} queues are not draining"
    return combine(
        parts,
        # That of the first queue to stop, so that the id stays as others join it.
        subject=min(parts, key=lambda part: (part.hints.onset or now, part.queues)).subject,
        clause=clause,
        summary=f"{clause}: {due:,} due, the oldest for {prose.duration(now - since)}.",
        explanation="They stopped together, and nothing is running in any queue. That points to the workers as a "
        "whole, such as a deploy, a crash or a lost database connection, and not to any one queue.",
        evidence={"kind": parts[0].evidence["kind"], "allAtOnce": True, "due": due},
        figure="due",
    )


def _fault(backlog: QueueBacklog, reading: BacklogState, reader: BacklogReader, snapshot: Snapshot) -> Problem:
    outlook, now, slices = reading.outlook or Outlook(), snapshot.now, snapshot.get(Slices)
    is_behind = reading.outlook is not None and reading.kind is not Kind.RECOVERING
    advice = outlook.advice if is_behind else [Advice(Risk.NONE, reading.first_step)]
    found = slices.of_backlogs.get(backlog.queue) if slices and is_behind else None
    usual = reader.usual_wait(backlog)
    if reading.kind is Kind.PAUSED:
        pileups = snapshot.get(Pileups)
        if ticks := sum(pile.ticks for pile in (pileups.groups if pileups else ()) if pile.queue == backlog.queue):
            advice.append(
                Advice(
                    Risk.NONE,
                    f"Decide whether the {prose.plural(ticks, 'tick')} that schedules have sent must all run.",
                )
            )
        advice.append(Advice(Risk.REVERSIBLE, "If not, resume it.", remedies.ResumeQueue(backlog.queue)))
    elif reading.is_stop or reading.may_be_stopped or backlog.is_ordered:
        restore = remedies.RestoreConsumer(backlog.queue, backlog.group)
        advice.append(Advice(Risk.NONE, "Start one consumer, and add more gradually.", restore))
    tied = {shared_keys.backlog(backlog.queue, backlog.group)}
    if reading.kind is Kind.BLOCKED:
        tied.add(shared_keys.keys_of(backlog.queue))
    if reading.is_stop and reader.last_worker_died(backlog):
        tied.add(shared_keys.stuck_in(backlog.queue))
    clause = f"{label(backlog)} {reading.state}"
    return Problem(
        subject=[backlog.queue, backlog.group or ""],
        severity=reading.severity,
        queues=[backlog.queue],
        since=backlog.oldest_due_at,
        ongoing=True,
        summary=f"{clause}: {waits_in_words(backlog, now, usual)}{outlook.reason}"
        f"{slice_sentence(found, backlog.due, 'the jobs before them')}{outlook.clearing}",
        explanation=reading.explanation,
        evidence={
            "kind": reading.kind,
            **({"group": backlog.group} if backlog.group else {}),
            "due": backlog.due,
            "oldestWaitSeconds": round((now - backlog.oldest_due_at).total_seconds()),
            "running": reader.running(backlog),
            "lastTakenAt": None if backlog.taken_no_later_than else backlog.last_taken_at,
            "usualWaitSeconds": None if usual is None else round(usual),
            **outlook.evidence,
            **slice_evidence(found),
        },
        advice=advice,
        avoid=["Do not enqueue the work again: it is not lost, and would run twice."],
        proof=remedies.Proof(remedies.Topic.BACKLOG, backlog.queue),
        jobs_affected=backlog.due,
        hints=CauseHints(
            clause="" if reading.kind is Kind.OVERLOADED else clause,
            rules_out=_ruled_out(reading),
            onset=stopped_at(backlog) if reading.is_stop else None,
            shared_keys=tied,
        ),
    )


def _ruled_out(reading: BacklogState) -> list[Effect]:
    slowdowns = reading.outlook.rules_out if reading.outlook else [Effect.TAKES_SLOTS, Effect.SLOWS_JOBS]
    if reading.is_stop:
        return [*slowdowns]
    stops = [Effect.STOPS_WORKERS, Effect.STOPS_NEW_JOBS, Effect.STOPS_ONE_QUEUE, *slowdowns]
    return stops if reading.kind in (Kind.BLOCKED, Kind.PAUSED) else [*stops, Effect.LEAVES_JOBS_UNTAKEN]
