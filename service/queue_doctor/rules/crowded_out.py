from collections.abc import Iterator

from queue_doctor.model import remedies
from queue_doctor.model.backlog import Backlogs
from queue_doctor.model.effects import Effect
from queue_doctor.model.queues import ActiveJobs
from queue_doctor.model.runs import Runs
from queue_doctor.model.slices import DueTasks
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.traffic import Traffic
from queue_doctor.model.usual import Usuals
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared.backlog import BacklogReader
from queue_doctor.rules.shared.crowding import find_crowding
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.usual import name_of, task_evidence
from queue_doctor.text import prose

_LISTED = 10


@rule(
    "crowded-out",
    needs=[DueTasks, Backlogs],
    uses=[Runs, Usuals, ActiveJobs, Traffic],
    causes=[Effect.CROWDS_OUT],
    explained_by=[Effect.SLOWS_JOBS],
    tolerated_lag_seconds=60,
)
def crowded_out(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """One task's jobs fill the workers, and other tasks wait behind them.

    ## Example
    An import adds 15,000 slow jobs at once. Password resets share its workers, and now take an hour.

    ## When it fires
    One task has `backlogMinJobs` due, which is most of all that is due and far more than its usual share. The line
    moves, but another task's jobs have waited for `notDrainingAfterSeconds`, and for longer than is [usual](signs.md).

    ## When it stays quiet
    A bulk load that has the workers to itself or lets the others pass, jobs with a low priority, and a queue that is
    paused or at a limit.
    """
    reader = BacklogReader(snapshot, tuning)
    for found in find_crowding(snapshot, tuning):
        backlog = snapshot[Backlogs].of_queue(found.queue)[0]
        if not reader.is_moving(backlog):
            continue
        first_at = min(each.oldest_due_at for each in found.held_up)
        tasks, jobs = len({each.task for each in found.held_up}), sum(each.due for each in found.held_up)
        clause = f"{name_of(found.queue, found.task)} crowds out {prose.plural(tasks, 'other task')}"
        # Where the others are queues, a caller may not be allowed to see their names.
        held_up = [
            {"name": each.task, "due": each.due} if found.task else {"queue": each.task, "due": each.due}
            for each in found.held_up[:_LISTED]
        ]
        yield Problem(
            subject=[found.queue],
            severity=Severity.WARNING,
            queues=[found.queue],
            since=min(found.since, first_at),
            ongoing=True,
            summary=f"{clause}: it has {found.due:,} due, and their {prose.plural(jobs, 'job')} "
            f"{'has' if jobs == 1 else 'have'} waited up to {prose.duration(snapshot.now - first_at)} behind it."
            f"{reader.outlook(backlog).clearing}",
            explanation="They share their workers, which take the jobs in order. The others are not broken, "
            "but none runs "
            "until the line reaches it.",
            evidence={
                **task_evidence(found.task),
                "due": found.due,
                "heldUp": held_up,
                "oldestWaitSeconds": round((snapshot.now - first_at).total_seconds()),
            },
            advice=[
                Advice(Risk.NONE, "Check that so many jobs were meant to be sent."),
                Advice(
                    Risk.NONE,
                    "Give the large task workers of its own, or a lower priority than the rest.",
                    remedies.Tune(remedies.Lever.OWN_WORKERS),
                ),
            ],
            avoid=["Do not send the delayed jobs again: they would join the same line, and then run twice."],
            proof=remedies.Proof(remedies.Topic.BACKLOG, found.queue),
            jobs_affected=found.due + jobs,
            hints=CauseHints(
                clause=clause, reaches=[found.queue, *(each.task for each in found.held_up if not found.task)]
            ),
        )
