from collections.abc import Iterator

from queue_doctor.model import remedies
from queue_doctor.model.backlog import Backlogs, Hold
from queue_doctor.model.effects import Effect
from queue_doctor.model.schedules import Pileups
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.traffic import RECENT_PERIODS
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared.backlog import BacklogReader
from queue_doctor.rules.shared.pace import was_just_resumed
from queue_doctor.rules.shared.rule import rule
from queue_doctor.text import prose


@rule("cron-pileup", needs=[Pileups, Backlogs], explained_by=[Effect.DELAYS_JOBS], tolerated_lag_seconds=60)
def cron_pileup(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """A schedule keeps firing while its earlier jobs are still waiting.

    ## Example
    The worker for a five-minute sync is down over a weekend. When it returns, it runs the same sync 700 times.

    ## When it fires
    `cronPileupMin` ticks of one schedule wait together, the oldest for a third of `notDrainingAfterSeconds`. In a
    queue that has just been resumed, it is a note.

    ## When it stays quiet
    One job from each of several schedules, jobs sent by hand, the few ticks that gather during a restart, and a queue
    that is worked off in batches and usually waits this long. A paused queue has its own finding, from
    `queue-not-draining`.
    """
    reader = BacklogReader(snapshot, tuning)
    backlogs = {backlog.queue: backlog for backlog in snapshot[Backlogs].entries}
    for pile in snapshot[Pileups].groups:
        thresholds, backlog = tuning.for_queue(pile.queue), backlogs.get(pile.queue)
        if backlog and backlog.hold is Hold.PAUSED:
            continue
        waited = (snapshot.now - pile.oldest_at).total_seconds()
        is_moving = backlog is not None and reader.is_moving(backlog)
        patience = thresholds.not_draining_after_seconds / RECENT_PERIODS
        if pile.ticks < thresholds.cron_pileup_min or waited <= patience or (backlog and reader.is_usual(backlog)):
            continue
        is_excused = backlog is not None and was_just_resumed(backlog, snapshot)
        name = prose.name(pile.queue) + (f' (key "{prose.key(pile.key)}")' if pile.key else "")
        why = (
            "Its jobs are being taken, but have not caught up with the ticks." if is_moving else "None is being taken."
        )
        yield Problem(
            subject=[pile.queue, pile.key],
            severity=Severity.INFO if is_excused else Severity.WARNING,
            queues=[pile.queue],
            since=pile.oldest_at,
            ongoing=True,
            summary=f"{name} has {pile.ticks:,} ticks waiting, the oldest for {prose.duration(waited)}.",
            explanation=f"{why} They will all run, back to back, when a worker gets to them.",
            evidence={"key": pile.key, "ticks": pile.ticks, "newestTickAt": pile.newest_at},
            advice=[
                Advice(Risk.NONE, "Decide whether every tick must run, before the consumer is fixed or restarted."),
                Advice(
                    Risk.DESTRUCTIVE,
                    "If one run does the work of all, drop all but the newest.",
                    remedies.DropOldTicks(pile.queue, pile.key, pile.newest_at),
                ),
            ],
            proof=remedies.Proof(remedies.Topic.PILEUPS, pile.queue),
            jobs_affected=pile.ticks,
            hints=CauseHints(clause=f"ticks of {name} are piling up", onset=pile.newest_at),
        )
