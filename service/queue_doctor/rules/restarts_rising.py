from collections.abc import Iterator
from datetime import timedelta

from queue_doctor.model import remedies
from queue_doctor.model.effects import Effect
from queue_doctor.model.runs import Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.usual import Usuals, moment_of
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.streaks import worst_streak
from queue_doctor.rules.shared.usual import BEYOND_THE_USUAL, Series, series_by_queue, task_evidence
from queue_doctor.signs.hours import summed
from queue_doctor.signs.now import finished_since
from queue_doctor.text import prose

_FEWEST_JOBS = 8
_FEWEST_RESTARTS_PER_JOB = 0.15
_BEFORE = timedelta(hours=6)


@rule(
    "restarts-rising",
    needs=[Runs],
    uses=[Usuals],
    causes=[Effect.WASTES_RUNS],
    tolerated_lag_seconds=300,
    yields_to=["retry-storm", "failure-rate", "poison-job", "expiry-overrun", "stuck-jobs", "unknown-handler"],
)
def restarts_rising(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """Jobs succeed in the end, but need far more starts than they usually do.

    ## Example
    A handler has begun to block its event loop, so its lock lapses and another worker starts the job again. Every job
    completes, and most customers get their mail twice.

    ## When it fires
    For `notDrainingAfterSeconds` and up to the latest, the completed jobs of a queue or task have been restarted
    `unusualFactor` times as often as is [usual](signs.md), at least once in seven jobs, and more than in an ordinary
    day's worst hour.

    ## When it stays quiet
    A deploy or a short outage that retries have already made good, and jobs that always take several tries.
    """
    for series in series_by_queue(snapshot, tuning):
        if problem := next(filter(None, (_restarted(snapshot, each) for each in series)), None):
            yield problem


def _restarted(snapshot: Snapshot, series: Series) -> Problem | None:
    usual, thresholds = series.usual, series.thresholds
    if usual is None or usual.restarts_per_job is None:
        return None
    completed = [run for run in finished_since(series.runs, snapshot.window_start.timestamp()) if not run.has_failed]
    # Where jobs are always restarted, the odd ones are those that need far more starts than the rest.
    many = 1 + int(2 * usual.restarts_per_job)
    streak = worst_streak(completed, lambda run: run.attempts > many, min(usual.restarts_per_job, 0.1), snapshot.now)
    if (
        not streak
        or streak.is_outlived
        or streak.sampled < _FEWEST_JOBS
        or streak.seconds < thresholds.not_draining_after_seconds
    ):
        return None
    total = summed(streak.runs)
    restarts = total.restarts / total.completed
    bars = (thresholds.unusual_factor * usual.restarts_per_job, BEYOND_THE_USUAL * usual.worst_restarts_per_job)
    if restarts < max(_FEWEST_RESTARTS_PER_JOB, *bars):
        return None
    since = moment_of(streak.runs[0].finished_at)
    clause = (
        f"a job of {series.name} takes {1 + restarts:.1f} starts to succeed, usually {1 + usual.restarts_per_job:.1f}"
    )
    return Problem(
        subject=[series.queue],
        severity=Severity.WARNING,
        queues=[series.queue],
        since=since,
        ongoing=True,
        summary=f"{prose.sentence(clause)}.",
        explanation=f"It has been so since about {prose.moment(since)}. The earlier starts ended in an error, or were "
        "cut off by a lost lock, an expiry or a dying worker. What they had already done is done again.",
        evidence={
            **task_evidence(series.task),
            "startsPerJob": round(1 + restarts, 2),
            "usualStartsPerJob": round(1 + usual.restarts_per_job, 2),
            "restartedJobs": streak.jobs,
        },
        advice=[
            Advice(
                Risk.NONE, "Read the errors of the jobs that await a retry with failed_jobs, and the workers' logs."
            ),
            Advice(
                Risk.NONE, "If there is no error, look for workers that restart, or that are too busy to renew a lock."
            ),
            Advice(Risk.NONE, "Check whether a second run repeats an effect, such as a mail or a charge."),
        ],
        avoid=["Do not just allow more attempts: that hides the cause."],
        proof=remedies.Proof(remedies.Topic.HOURS, series.queue, since - _BEFORE, task=series.task),
        jobs_affected=streak.jobs,
        hints=CauseHints(clause=clause),
    )
