from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from queue_doctor.model import remedies
from queue_doctor.model.backlog import Backlogs
from queue_doctor.model.effects import Effect
from queue_doctor.model.queues import Redelivered, Redeliveries
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.rule import rule
from queue_doctor.text import prose

_SAMPLE_IDS = 10
_READ_THE_JOB = "Read one with job_detail, and check what became of the consumers that took it."
_FIND_THE_BATCH = (
    "Check what becomes of the group's consumers: do they crash, hand the batch back, or need longer than the lease? "
    "Each id is a partition and the offset at which its batch starts."
)


@rule(
    "poison-job",
    needs=[Redeliveries],
    uses=[Backlogs],
    causes=[Effect.KILLS_WORKERS, Effect.STOPS_ONE_QUEUE],
    explained_by=[Effect.OVERLOADS_A_WORKER],
    tolerated_lag_seconds=300,
)
def poison_job(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """The same job is started again and again, and never reaches a result.

    ## Example
    One message makes its consumer run out of memory. It is handed to the next consumer, which dies too.

    ## When it fires
    A job has had `poisonMinStarts` starts that ended with no result, or is past the system's own limit on those. It
    has ended once no such job can be handed out again. In a log, each consumer group is judged by itself.

    ## When it stays quiet
    Ordinary retries, a job on its last allowed attempt, and jobs that a deploy interrupted once.
    """
    by_queue: dict[tuple[str, str | None], list[Redelivered]] = defaultdict(list)
    for group in snapshot[Redeliveries].groups:
        if group.is_past_limit or group.most_starts >= tuning.for_queue(group.queue).poison_min_starts:
            by_queue[group.queue, group.consumer_group].append(group)
    for (queue, consumer_group), found in by_queue.items():
        circulating = [group for group in found if group.is_still_queued]
        groups = circulating or found
        count, starts = sum(group.count for group in groups), max(group.most_starts for group in groups)
        sample_ids = [job_id for group in groups for job_id in group.sample_ids][:_SAMPLE_IDS]
        is_guess = all(group.only_latest_is_known for group in groups)
        doubt = " Only how the latest ended is on record, so earlier starts may have been ordinary failures."
        fate = "It will be handed out again." if circulating else "The queue has given up on it."
        if all(group.may_have_succeeded for group in groups):
            fate = "These are the latest to have left the queue. Nothing shows whether they succeeded or were given up."
        park = Advice(
            Risk.REVERSIBLE,
            "Take these jobs out of circulation, keeping their payloads.",
            remedies.ParkJobs(queue, sample_ids, snapshot.now),
        )
        since = min((group.since for group in groups if group.since), default=None)
        name, what, first_step = prose.name(queue), prose.plural(count, "job"), _READ_THE_JOB
        if consumer_group is not None:
            name += f' (group "{prose.name(consumer_group)}")'
            what, first_step = f"{count:,} {'batch' if count == 1 else 'batches'}", _FIND_THE_BATCH
        yield Problem(
            subject=[queue] if consumer_group is None else [queue, consumer_group],
            severity=Severity.WARNING,
            queues=[queue],
            since=since,
            ongoing=bool(circulating),
            summary=f"{name} has {what} started up to "
            f"{prose.plural(starts, 'time')}{', the latest' if is_guess else ''} without reaching a result.",
            explanation="Something in such a job usually crashes, hangs or is never acknowledged by whoever takes it. "
            + fate
            + (doubt if is_guess else "")
            + ("" if consumer_group is None else " All that follows it in its partition waits, however many consume."),
            evidence={"jobs": count, "mostStarts": starts, "sampleJobIds": sample_ids}
            | ({} if consumer_group is None else {"group": consumer_group}),
            advice=[
                Advice(Risk.NONE, first_step),
                *([park] if circulating else []),
            ],
            avoid=["Do not release or retry it unchanged: it will do the same to the next consumer."],
            proof=remedies.Proof(remedies.Topic.REDELIVERIES, queue),
            jobs_affected=count,
            hints=CauseHints(
                clause=f"a job of {prose.name(queue)} keeps killing or hanging its worker",
                shared_keys={shared_keys.job(queue, job_id) for job_id in sample_ids}
                | _lags_behind(snapshot, queue, consumer_group, since),
                # One group's loop does not hold up the queue's other groups.
                reaches=None if consumer_group is None else (),
            ),
        )


def _lags_behind(snapshot: Snapshot, queue: str, consumer_group: str | None, since: datetime | None) -> set[str]:
    """The mark of the group's lag, if nothing in that lag has waited longer than the poison has."""
    backlogs = snapshot.get(Backlogs)
    if not backlogs or consumer_group is None or since is None:
        return set()
    of_group = (backlog for backlog in backlogs.of_queue(queue) if backlog.group == consumer_group)
    return {shared_keys.backlog(queue, consumer_group) for backlog in of_group if since <= backlog.oldest_due_at}
