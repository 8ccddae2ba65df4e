from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from queue_doctor.model import remedies
from queue_doctor.model.effects import Effect
from queue_doctor.model.failures import Ending, ErrorGroup, Failures, LongFailures
from queue_doctor.model.queues import ActiveCohort, ActiveJobs, Queues, Redeliveries, settings_of
from queue_doctor.model.snapshot import Cause, Snapshot
from queue_doctor.model.thresholds import Thresholds, Tuning
from queue_doctor.model.verdict import Advice, BlindSpot, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.overruns import find_overruns
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.stuck import RECLAIM_GRACE_SECONDS, find_stuck, stuck_limits
from queue_doctor.text import prose
from queue_doctor.triage.fingerprint import display
from queue_doctor.triage.selector import select_errors

_SAMPLE_IDS = 3
_HIDDEN_HEARTBEATS = (
    "Its jobs are running, but their workers' heartbeats cannot be read, so only a great age would show a dead one. "
    "Run `queue-doctor grants` again, and use the primary if this is a standby."
)
_FIND_THE_WORKER = "Find out what became of the worker: killed, out of memory, or alive with a blocked event loop."


@rule(
    "stuck-jobs",
    needs=[ActiveJobs],
    uses=[Queues, Failures, LongFailures, Redeliveries],
    causes=[Effect.HOLDS_JOBS, Effect.FAILS_JOBS, Effect.TAKES_SLOTS],
    explained_by=[Effect.KILLS_WORKERS, Effect.STOPS_RECOVERY, Effect.STOPS_WORKERS],
    tolerated_lag_seconds=10,
)
def stuck_jobs(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem | BlindSpot]:
    """Jobs are marked as running, but nothing seems to be running them.

    ## Example
    A worker is killed in the middle of its jobs. Their rows stay `active`, and look like work in progress.

    ## When it fires
    Each job is judged by the best sign that it has. With a lock or a visibility timeout: it ran out, and the system's
    own recovery has had its turn. With heartbeats: `heartbeatMissedMultiplier` of them were missed. With an expiry:
    it passed over 3 minutes ago. With none of these: the job is older than `stuckAfterSeconds`. The finding says which
    sign it went by. It is critical once a job has been overdue for `stuckAfterSeconds`, unless age is the only sign.

    Where processes register themselves, a job is stuck as soon as the one that took it is on record as dead, and no
    live one can be running it.

    Jobs that were taken back from a silent worker with no retries left are listed as a fault that has ended.

    ## When it stays quiet
    A job with a fresh heartbeat, however old. A long job within its own expiry, unless its process is dead. A job
    that has only just expired, which the next supervisor pass will take back. A job that is judged by its age alone,
    in a queue where such runs are [usual](signs.md).
    """
    stuck = find_stuck(snapshot, tuning)
    for queue, cohorts in stuck.items():
        yield _still_stuck(snapshot, queue, cohorts, tuning.for_queue(queue))
    if snapshot[ActiveJobs].has_hidden_heartbeats:
        for queue in sorted({cohort.queue for cohort in snapshot[ActiveJobs].cohorts} - stuck.keys()):
            yield BlindSpot(queue, Cause.UNSUPPORTED, _HIDDEN_HEARTBEATS)

    failures = snapshot.get(Failures)
    overruns = find_overruns(snapshot, tuning)
    # Jobs that silenced one worker after another belong to poison-job, whose advice is not to retry them.
    redeliveries = snapshot.get(Redeliveries)
    poisoned = {
        group.queue
        for group in (redeliveries.groups if redeliveries else ())
        if group.is_past_limit
        or (not group.is_still_queued and group.most_starts >= tuning.for_queue(group.queue).poison_min_starts)
    }
    for queue, groups in failures.by_queue.items() if failures else ():
        reported = {group.ending for group in overruns.get(queue, ())}
        endings = {Ending.RECLAIMED, Ending.WORKER_SILENT} - reported
        lost = [group for group in groups if group.ending in endings and group.count > group.retrying]
        if lost and queue not in stuck and queue not in poisoned:
            yield _taken_back(snapshot, queue, lost)


@dataclass(frozen=True)
class _Sign:
    basis: str
    since: datetime
    overdue_seconds: float
    summary: str
    explanation: str
    fate: str = "has not finished a job that it took at"


def _sign(cohort: ActiveCohort, snapshot: Snapshot) -> _Sign:
    since = cohort.lease_ends_at or cohort.last_heartbeat_at or cohort.first_started_at or snapshot.now
    seconds = (snapshot.now - since).total_seconds()
    if cohort.lease_ends_at:
        why = "A live worker would have finished, or renewed its claim, and nothing has taken the jobs back."
        fate = "let its claim run out at"
        return _Sign("lease", since, seconds, f"{prose.duration(seconds)} past its lock or timeout", why, fate)
    has_missed_a_beat = cohort.last_heartbeat_at and seconds > (cohort.heartbeat_seconds or 0)
    if (died_at := cohort.worker_died_at) and not has_missed_a_beat and _is_in_time(cohort, snapshot.now):
        since = max(died_at, cohort.first_started_at or died_at)
        seconds = (snapshot.now - since).total_seconds()
        why = (
            "The process that took the jobs stopped reporting without shutting down, and no live one can be running "
            "them. The queue itself takes them back only when they time out."
        )
        summary = f"left by a process that died {prose.duration(seconds)} ago"
        return _Sign("process", since, seconds, summary, why, "died at")
    if cohort.last_heartbeat_at:
        why = (
            f"A heartbeat is due every {prose.duration(cohort.heartbeat_seconds or 0)}, so the worker is dead, "
            "blocked, or cut off from the database."
        )
        return _Sign("heartbeat", since, seconds, f"silent for {prose.duration(seconds)}", why, "went silent at")
    lacking = "These jobs send" if snapshot[ActiveJobs].supports_heartbeats else "This version has"
    why = f"{lacking} no heartbeats, so this goes by age alone."
    if snapshot[ActiveJobs].has_hidden_heartbeats:
        why = "The workers' heartbeats cannot be read, so this goes by age alone."
    active = f"active for {prose.duration(seconds)}"
    if cohort.expiry_seconds is None:
        return _Sign("age", since, seconds, active, f"{why} The worker may be dead or hung, or the job just long.")
    active += f" against an expiry of {prose.duration(cohort.expiry_seconds)}"
    return _Sign("age", since, seconds - cohort.expiry_seconds, active, f"{why} The worker is dead, or hung.")


def _still_stuck(snapshot: Snapshot, queue: str, found: Sequence[ActiveCohort], thresholds: Thresholds) -> Problem:
    cohorts = sorted(found, key=lambda cohort: _sign(cohort, snapshot).since)
    oldest, sign, count = cohorts[0], _sign(cohorts[0], snapshot), sum(cohort.count for cohort in cohorts)
    sample_ids = [job_id for cohort in cohorts for job_id in cohort.sample_ids][:_SAMPLE_IDS]
    workers = list(dict.fromkeys(worker for cohort in cohorts for worker in cohort.workers))
    queues, settings = snapshot.get(Queues), settings_of(snapshot, queue)
    supervised_at = settings.supervised_at if settings else None
    # Age alone, with no expiry to hold it against, is never sure enough to wake someone.
    is_certain = sign.basis != "age" or oldest.expiry_seconds is not None

    allowed = timedelta(seconds=oldest.heartbeat_seconds or oldest.expiry_seconds or 0)
    last_sign_at = _sign(cohorts[-1], snapshot).since + allowed

    def seconds_since(time: datetime | None) -> int | None:
        return round((snapshot.now - time).total_seconds()) if time else None

    return Problem(
        subject=[queue],
        severity=Severity.CRITICAL
        if is_certain and sign.overdue_seconds > thresholds.stuck_after_seconds
        else Severity.WARNING,
        queues=[queue],
        since=sign.since,
        ongoing=True,
        summary=f"{prose.name(queue)} has {prose.plural(count, 'stuck job')}, "
        f"{'the oldest ' if count > 1 else ''}{sign.summary}.",
        explanation=sign.explanation + _supervision(supervised_at, queues, snapshot.now),
        evidence={
            "stuck": count,
            "basis": sign.basis,
            "oldestAgeSeconds": seconds_since(oldest.first_started_at),
            "expirySeconds": oldest.expiry_seconds,
            "heartbeatSeconds": oldest.heartbeat_seconds,
            "silentSeconds": seconds_since(oldest.last_heartbeat_at),
            "lastSupervisedAt": supervised_at,
            "sampleJobIds": sample_ids,
            **({"workers": [prose.key(worker) for worker in workers]} if workers else {}),
        },
        advice=[
            Advice(Risk.NONE, f"{_FIND_THE_WORKER} If it is alive, stop it first."),
            Advice(
                Risk.RERUNS,
                "Once it is gone, have the queue take the jobs back. They start again from the top.",
                remedies.ReleaseStuck(queue, snapshot.now, stuck_limits(thresholds), sample_ids, workers),
            ),
        ],
        proof=remedies.Proof(remedies.Topic.ACTIVE, queue),
        last_sign_at=min(snapshot.now, last_sign_at) if sign.basis == "process" else last_sign_at,
        jobs_affected=count,
        hints=CauseHints(
            clause=f"a worker of {prose.name(queue)} {sign.fate} {prose.moment(sign.since)}",
            # No sweep would have taken these back yet.
            rules_out=[Effect.STOPS_RECOVERY] if sign.basis == "process" else (),
            onset=snapshot.now - timedelta(seconds=sign.overdue_seconds - oldest.lease_grace_seconds),
            shared_keys={shared_keys.stuck_in(queue), *(shared_keys.job(queue, job_id) for job_id in sample_ids)},
        ),
    )


def _is_in_time(cohort: ActiveCohort, now: datetime) -> bool:
    return (now - (cohort.first_started_at or now)).total_seconds() < (cohort.expiry_seconds or 0)


def _supervision(supervised_at: datetime | None, queues: Queues | None, now: datetime) -> str:
    if supervised_at is None and queues and queues.records_supervision:
        return " No supervisor has ever checked this queue, so nothing will take the jobs back."
    if supervised_at and (now - supervised_at).total_seconds() > RECLAIM_GRACE_SECONDS:
        return f" Nothing has checked this queue for dead workers' jobs for {prose.duration(now - supervised_at)}."
    return ""


def _taken_back(snapshot: Snapshot, queue: str, groups: Sequence[ErrorGroup]) -> Problem:
    count = sum(group.count - group.retrying for group in groups)
    first_at, last_at = min(group.first_at for group in groups), max(group.last_at for group in groups)
    settings = settings_of(snapshot, queue)
    policy = settings.policy if settings else None
    error = select_errors(groups, snapshot[Failures].by_queue[queue])
    return Problem(
        subject=[queue],
        severity=Severity.WARNING,
        queues=[queue],
        since=first_at,
        ongoing=False,
        summary=f"{prose.name(queue)} lost {prose.plural(count, 'job')} to a worker that went silent, "
        f"the latest {prose.duration(snapshot.now - last_at)} ago.",
        explanation="A supervisor took the jobs back, so nothing is stuck now. They had no retries left and "
        "failed, perhaps half done.",
        evidence={
            "stuck": 0,
            "failedAfterReclaim": count,
            **({"countsAreEstimates": True} if any(group.is_estimate for group in groups) else {}),
            "latestAt": last_at,
        },
        advice=[
            Advice(Risk.NONE, _FIND_THE_WORKER),
            Advice(
                Risk.RERUNS,
                "If the work is safe to repeat, retry the jobs.",
                remedies.RetryFailed(queue, error, first_at.replace(microsecond=0), snapshot.now, count, policy),
            ),
        ],
        proof=remedies.Proof(
            remedies.Topic.ERRORS,
            queue,
            first_at.replace(microsecond=0),
            remedies.ShownError(error, display(groups[0].sample)),
        ),
        last_sign_at=last_at,
        jobs_affected=count,
        hints=CauseHints(
            clause=f"a worker of {prose.name(queue)} went silent",
            rules_out=[Effect.TAKES_SLOTS, Effect.STOPS_RECOVERY, Effect.STOPS_WORKERS],
            shared_keys=shared_keys.errors(snapshot, queue, groups),
        ),
    )
