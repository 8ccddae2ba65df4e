from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise

from queue_doctor.model import remedies
from queue_doctor.model.effects import Effect
from queue_doctor.model.failures import Ending, ErrorClass, Failures
from queue_doctor.model.queues import JobCounts, Queues
from queue_doctor.model.runs import NO_TASK, FailingTask, FailingTasks, Runs
from queue_doctor.model.slices import Slices
from queue_doctor.model.snapshot import Cause, Snapshot
from queue_doctor.model.thresholds import Thresholds, Tuning
from queue_doctor.model.usual import HOUR, Usuals, moment_of
from queue_doctor.model.verdict import Advice, BlindSpot, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.failed_work import avoid_for, first_steps, retry_step, slice_of
from queue_doctor.rules.shared.playbooks import PLAYBOOKS
from queue_doctor.rules.shared.routine_failures import earlier_per_day
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.streaks import worst_streak
from queue_doctor.rules.shared.usual import (
    BEYOND_THE_USUAL,
    NO_USUAL,
    Series,
    is_clockwork,
    name_of,
    slice_evidence,
    slice_sentence,
    task_evidence,
    usual_for,
)
from queue_doctor.signs.now import finished_since
from queue_doctor.text import prose
from queue_doctor.triage.fingerprint import Error, distinct_errors
from queue_doctor.triage.selector import select_errors

_FEWEST_JOBS, _FEWEST_IF_UNHEARD_OF = 5, 3
_MOST_JOBS, _SMALLEST_SHARE = 0.5, 0.03
_MARGIN = timedelta(minutes=1)
_BESIDE = 120


@dataclass(frozen=True)
class _Verdict:
    kind: str
    task: str | None
    jobs: int
    since: datetime
    last_at: datetime
    ongoing: bool
    what: str
    """Follows the queue's name."""
    why: str
    evidence: dict[str, object]


@rule(
    "failure-rate",
    needs=[Failures, FailingTasks],
    uses=[Runs, Usuals, JobCounts, Queues, Slices],
    causes=[Effect.FAILS_JOBS, Effect.WASTES_RUNS],
    explained_by=[Effect.REFUSES_CONNECTIONS],
    tolerated_lag_seconds=300,
    yields_to=["retry-storm", "expiry-overrun", "stuck-jobs", "poison-job", "unknown-handler", "blocked-key"],
)
def failure_rate(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem | BlindSpot]:
    """Far more jobs fail for good than usually do, however slowly and whatever their errors.

    ## Example
    An hourly export has failed every time since a password was changed. Twenty-four failures in a day are no storm.

    ## When it fires
    A queue, and each of its tasks, is held against its own [usual](signs.md). The evidence gives the `kind`:

    - `nothing_succeeds`: since the last success, five jobs have failed over `notDrainingAfterSeconds` or more. Three
      are enough where failures are rare. So are `stormMinFailures` that came together and have been retrying that long.
    - `risen`: in some stretch of the window, `stormMinFailureShare` of the jobs failed: `unusualFactor` times the
      usual, and more than chance or an ordinary day's worst hour explains. From `stormMinFailures` jobs, 3% is enough.
      With no usual, half of them must fail. It takes five jobs, or ten if it has ended, or `stormMinFailures` if it was
      shorter than `notDrainingAfterSeconds`.
    - `piling_up`: successes are not on record. Five jobs have failed for good or for the fifth time, mostly with one
      error, and they are a large share of the ids, or come like clockwork, or are `unusualFactor` times as many as on
      earlier days.
    - `scheduled_run`: the latest run of a schedule, or of a job that comes like clockwork, failed for good, and none
      has followed for four times `notDrainingAfterSeconds`.

    It is critical while it goes on, above `stormCriticalFailures` jobs.

    ## When it stays quiet
    A queue's everyday share of failures, a single failed run that the next has made good, and jobs that were failed
    by hand or by a deploy.
    """
    runs, by_queue = snapshot.get(Runs), defaultdict(list)
    for task in snapshot[FailingTasks].tasks:
        by_queue[task.queue].append(task)
    for queue, failing in sorted(by_queue.items()):
        groups = [group for group in snapshot[Failures].by_queue.get(queue, ()) if group.ending is not Ending.MANUAL]
        if not (errors := distinct_errors(group for group in groups if group.ending is not Ending.SHUTDOWN)):
            continue
        thresholds, is_kept = tuning.for_queue(queue), runs and queue not in runs.without_completions
        series = [
            Series(queue, task, own, usual_for(snapshot, queue, task), thresholds)
            for task, own in (runs.series(queue) if runs and is_kept else ())
        ]
        verdicts = [judge(snapshot, each, failing) for judge in (_nothing_succeeds, _risen) for each in series]
        verdicts += [_piling_up(snapshot, each, errors, thresholds) for each in failing if not is_kept]
        verdicts += [_scheduled_run(snapshot, each, series, thresholds) for each in failing]
        if found := sorted(filter(None, verdicts), key=lambda verdict: not verdict.ongoing):
            yield _fault(snapshot, queue, found[0], errors, thresholds)
        elif not is_kept and (jobs := _unjudged(snapshot, queue, failing, thresholds)):
            why = "Its successes are not on record, so this may or may not be an everyday share."
            yield BlindSpot(queue, Cause.UNSUPPORTED, f"{prose.plural(jobs, 'job')} failed in the window. {why}")


def _unjudged(snapshot: Snapshot, queue: str, failing: Sequence[FailingTask], thresholds: Thresholds) -> int:
    """How many jobs have failed, if that is many with nothing to hold them against. A burst is `retry-storm`'s."""
    jobs, times = sum(each.count for each in failing), [at for each in failing for at in each.added_at]
    is_spread = max(times, default=0) - min(times, default=0) >= thresholds.not_draining_after_seconds
    return jobs if is_spread and jobs >= thresholds.storm_min_failures and not earlier_per_day(snapshot, queue) else 0


def _fewest(thresholds: Thresholds, otherwise: int = _FEWEST_JOBS) -> int:
    return thresholds.storm_min_failures if thresholds.is_set("storm_min_failures") else otherwise


def _nothing_succeeds(snapshot: Snapshot, series: Series, failing: Sequence[FailingTask]) -> _Verdict | None:
    own = [each for each in failing if series.task in (None, each.task)]
    succeeded_at = next((run.finished_at for run in reversed(series.runs) if not run.has_failed), 0)
    if series.task is None and (at := snapshot[Runs].last_completed_at.get(series.queue)):
        succeeded_at = at.timestamp()
    # The older jobs of a large table are a sample, which may have missed a success.
    failed = [run.finished_at for run in finished_since(series.runs, succeeded_at) if run.has_failed]
    added = sorted(at for each in own for at in each.added_at if at > succeeded_at)
    times, usual = max(failed, added, key=len), series.usual
    is_rare = usual is not None and usual.failed_share is not None and usual.failed_share < 0.1
    if not own or len(times) < _fewest(series.thresholds, _FEWEST_IF_UNHEARD_OF if is_rare else _FEWEST_JOBS):
        return None
    last_at, span = max(each.last_failed_at for each in own), times[-1] - times[0]
    is_brief = span < series.thresholds.not_draining_after_seconds
    is_burst = is_brief or sum(after - before >= 30 for before, after in pairwise(times)) < 2
    # A burst is a storm, until backoff has spread its retries so far that no minute holds many.
    goes_on = (
        min(len(added), sum(each.count - each.failed_for_good for each in own)) >= series.thresholds.storm_min_failures
        and last_at.timestamp() - times[-1] >= series.thresholds.not_draining_after_seconds
        and not (usual and (usual.restarts_per_job or 0) >= 1)
    )
    if (is_burst and not goes_on) or (usual and (usual.failed_share or 0) ** len(times) > 1e-4):
        return None
    jobs = (
        len(times)
        if succeeded_at > snapshot.window_start.timestamp()
        else max(len(times), sum(each.count for each in own))
    )
    success = f"since its last success, {prose.duration(snapshot.now.timestamp() - succeeded_at)} ago"
    what = f"{prose.plural(jobs, 'job')} failed {success if succeeded_at else 'and none is known to have succeeded'}"
    usually = (
        f", usually {prose.fine_percent(usual.failed_share)} do" if usual and usual.failed_share is not None else ""
    )
    return _Verdict(
        "nothing_succeeds",
        series.task,
        jobs,
        moment_of(times[0]),
        last_at,
        ongoing=True,
        what=f"has stopped succeeding: {what}{usually}" if succeeded_at else f"never succeeds: {what}",
        why="Nothing in it succeeds, so the next job will fail too.",
        evidence={
            "failedShare": 1,
            "usualFailedShare": usual and usual.failed_share and round(usual.failed_share, 4),
            "lastSuccessAt": moment_of(succeeded_at) if succeeded_at else None,
        },
    )


def _risen(snapshot: Snapshot, series: Series, failing: Sequence[FailingTask]) -> _Verdict | None:
    thresholds, usual = series.thresholds, series.usual if snapshot[Runs].has_old_failures else None
    usual_share = usual.failed_share if usual else None
    # A record of under a day may be all incident, so it cannot make a large share usual.
    if usual and not usual.days and (usual_share or 0) >= thresholds.storm_min_failure_share:
        usual, usual_share = None, None
    runs = finished_since(series.runs, snapshot.window_start.timestamp())
    streak = worst_streak(runs, lambda run: run.has_failed, 0.1 if usual_share is None else usual_share, snapshot.now)
    if streak is None or not any(series.task in (None, each.task) for each in failing):
        return None
    bar = _MOST_JOBS
    if usual and usual_share is not None:
        bar = min(thresholds.unusual_factor * usual_share, (1 + usual_share) / 2)
        per_hour = streak.jobs / max(1, streak.seconds / HOUR)
        if per_hour <= BEYOND_THE_USUAL * usual.most_failed_per_hour and streak.seconds <= HOUR:
            return None
        bar = max(bar, min(BEYOND_THE_USUAL * usual.worst_failed_share, 0.9) * (streak.seconds <= 3 * HOUR))
    if streak.seconds < thresholds.not_draining_after_seconds:
        # The edges of a burst are chosen to make its share large, so the minutes beside it count too.
        start, end = streak.runs[0].finished_at - _BESIDE, streak.runs[-1].finished_at + _BESIDE
        around = sum(run.weight for run in runs if start <= run.finished_at <= end)
        if not usual or usual.record_seconds < 3 * HOUR or streak.jobs < thresholds.storm_min_failure_share * around:
            return None
    fewest = thresholds.storm_min_failures
    if usual and streak.seconds >= thresholds.not_draining_after_seconds:
        fewest = _fewest(thresholds, _FEWEST_JOBS * (2 if streak.is_outlived else 1))
    floor = thresholds.storm_min_failure_share
    if (
        usual_share is not None
        and streak.jobs >= thresholds.storm_min_failures
        and not thresholds.is_set("storm_min_failure_share")
    ):
        floor = _SMALLEST_SHARE
    if streak.jobs < fewest or streak.share < max(bar, floor):
        return None
    usually = "" if usual_share is None else f", usually {prose.fine_percent(usual_share)}"
    verb = "fails" if streak.ongoing and runs[-1].has_failed else "failed"
    about = "about " * (streak.jobs != streak.sampled)
    return _Verdict(
        "risen",
        series.task,
        streak.jobs,
        moment_of(streak.runs[0].finished_at),
        moment_of(streak.runs[-1].finished_at),
        streak.ongoing,
        what=f"{verb} {prose.percent(streak.share)} of its jobs for good{usually}: {about}{streak.jobs:,} in "
        f"{prose.duration(max(1, streak.seconds))}",
        why=NO_USUAL if usual_share is None else "That is more than chance explains.",
        evidence={"failedShare": round(streak.share, 3), "usualFailedShare": usual_share and round(usual_share, 4)},
    )


def _piling_up(
    snapshot: Snapshot, failing: FailingTask, errors: Sequence[Error], thresholds: Thresholds
) -> _Verdict | None:
    times, now = failing.added_at, snapshot.now
    has_one_error = errors[0].count >= thresholds.storm_dominant_share * sum(each.count for each in errors)
    if failing.count < _fewest(thresholds) or len(times) < _FEWEST_IF_UNHEARD_OF or not has_one_error:
        return None
    span = max(times[-1], failing.last_failed_at.timestamp() * (failing.count > failing.failed_for_good)) - times[0]
    gaps = sorted(after - before for before, after in pairwise(times))
    if failing.count == len(times) and span < thresholds.not_draining_after_seconds:
        return None
    share, earlier = (
        failing.count / (failing.added_meanwhile or float("inf")),
        earlier_per_day(snapshot, failing.queue),
    )
    per_day = failing.count / (snapshot.window / timedelta(days=1))
    if earlier is not None and per_day < thresholds.unusual_factor * earlier and share < _MOST_JOBS:
        return None
    if share >= thresholds.storm_min_failure_share:
        why = (
            f"By their ids, they are {'all' if share >= 1 else f'at least {prose.percent(share)}'} of the jobs "
            f"that were added meanwhile."
        )
    elif is_clockwork(times) and gaps[len(gaps) // 2] >= 60:
        why = f"They were added every {prose.duration(gaps[len(gaps) // 2])}, so it seems that every one fails."
    elif earlier is not None and failing.count >= 2 * _FEWEST_JOBS:
        why = "That is far more than on earlier days."
    else:
        return None
    retrying, gap = failing.count - failing.failed_for_good, gaps[len(gaps) // 2]
    usually = "" if earlier is None else f", usually {prose.figure(earlier)} a day"
    return _Verdict(
        "piling_up",
        failing.task or None,
        failing.count,
        moment_of(times[0]),
        failing.last_failed_at,
        ongoing=retrying > 0
        or (now - failing.last_failed_at).total_seconds() <= max(thresholds.not_draining_after_seconds, 3 * gap),
        what=f"had {prose.plural(failing.count, 'job')} fail {'again and again' if retrying else 'for good'} in "
        f"{prose.duration(max(1, failing.last_failed_at.timestamp() - times[0]))}{usually}",
        why=f"Its successes are not on record. {why}",
        evidence={"stillRetrying": retrying, "usualFailuresPerDay": earlier and round(earlier, 1)},
    )


def _scheduled_run(
    snapshot: Snapshot, failing: FailingTask, series: Sequence[Series], thresholds: Thresholds
) -> _Verdict | None:
    own = next((each for each in series if each.task == failing.task), series[0] if series else None)
    is_regular = own and len(own.runs) > _FEWEST_IF_UNHEARD_OF and is_clockwork([run.arrived_at for run in own.runs])
    at = failing.scheduled_failed_at or (failing.last_failed_at if is_regular and failing.failed_for_good else None)
    if at is None or (snapshot.now - at).total_seconds() < 4 * thresholds.not_draining_after_seconds:
        return None
    if own and any(not run.has_failed for run in finished_since(own.runs, at.timestamp())):
        return None
    return _Verdict(
        "scheduled_run",
        own.task if own else None if failing.task == NO_TASK else failing.task,
        1,
        at,
        at,
        ongoing=True,
        what=f"had its latest scheduled run fail for good, {prose.duration(snapshot.now - at)} ago",
        why="Nothing will try it again, so its work stays undone until the schedule's next run, which may fail too.",
        evidence={},
    )


def _fault(
    snapshot: Snapshot, queue: str, verdict: _Verdict, errors: Sequence[Error], thresholds: Thresholds
) -> Problem:
    during = [each for each in errors if each.last_at + _MARGIN >= verdict.since] or errors
    error, total = during[0], sum(each.count for each in during)
    is_dominant = error.fingerprint is not None and error.count >= thresholds.storm_dominant_share * total
    found = slice_of(snapshot, queue, error if is_dominant else None)
    summary, advice = (
        f"{name_of(queue, verdict.task)} {verdict.what}.",
        [Advice(Risk.NONE, "Read their errors with failed_jobs.")],
    )
    groups, start = snapshot[Failures].by_queue[queue], max(verdict.since, snapshot.window_start) - _MARGIN
    if is_dominant and error.says_something:
        cause = f'"{error.message}"'
        cause += f" ({PLAYBOOKS[error.error_class].cause})" * (error.error_class is not ErrorClass.UNKNOWN)
        summary += f" {'The error' if error.count == total else 'The commonest error'}: {cause}."
    if is_dominant:
        advice = [*first_steps(snapshot, queue, error, ongoing=verdict.ongoing)]
        if error.count > sum(group.retrying for group in error.groups):
            advice.append(retry_step(snapshot, queue, error, groups, start, verdict.last_at + _MARGIN))
    meaning = PLAYBOOKS[error.error_class].meaning if is_dominant else "No one error accounts for most of them."
    if error.is_only_a_task:
        meaning = "No error is stored that can be read, so only the workers' logs can tell why."
    ended = f" It ended {prose.duration(snapshot.now - verdict.last_at)} ago, and the jobs are still failed."
    is_critical = verdict.ongoing and verdict.jobs > thresholds.storm_critical_failures
    return Problem(
        subject=[queue],
        severity=Severity.CRITICAL if is_critical else Severity.WARNING,
        queues=[queue],
        since=verdict.since,
        ongoing=verdict.ongoing,
        summary=summary
        + ("" if verdict.task and found and found.slice.by == "task" else slice_sentence(found, verdict.jobs)),
        explanation=f"{verdict.why} {meaning}{'' if verdict.ongoing else ended}",
        evidence={
            "kind": verdict.kind,
            **task_evidence(verdict.task),
            **slice_evidence(found),
            "failures": verdict.jobs,
            **verdict.evidence,
            **({"errorClass": error.error_class, "dominantError": error.message} if is_dominant else {}),
            "lastFailureAt": verdict.last_at,
        },
        advice=advice,
        avoid=avoid_for(snapshot, queue, error) if is_dominant else (),
        proof=remedies.Proof(
            remedies.Topic.ERRORS,
            queue,
            start,
            remedies.ShownError(select_errors(error.groups, groups), error.message) if error.fingerprint else None,
        ),
        last_sign_at=verdict.last_at,
        jobs_affected=verdict.jobs,
        hints=CauseHints(
            clause=f"jobs of {prose.name(queue)} fail for good",
            shared_keys=shared_keys.errors(snapshot, queue, (group for each in during for group in each.groups)),
        ),
    )
