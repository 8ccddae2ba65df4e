from collections.abc import Iterator, Sequence
from datetime import timedelta
from statistics import median

from queue_doctor.model import remedies
from queue_doctor.model.backlog import Backlogs
from queue_doctor.model.effects import Effect
from queue_doctor.model.keys import HeldKeys
from queue_doctor.model.queues import ActiveJobs
from queue_doctor.model.runs import Run, RunningTasks, Runs
from queue_doctor.model.slices import Slices
from queue_doctor.model.snapshot import Cause, Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.usual import HOUR, Usuals, moment_of
from queue_doctor.model.verdict import Advice, BlindSpot, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.stuck import find_stuck
from queue_doctor.rules.shared.usual import (
    BEYOND_THE_USUAL,
    LongRuns,
    Series,
    find_long_runs,
    name_of,
    series_by_queue,
    task_evidence,
    usual_of_task,
)
from queue_doctor.signs.now import finished_since
from queue_doctor.text import prose

_LATEST_RUNS, _FEWEST_RUNS = 8, 3
_LOST_SECONDS = 10
"""A job that is slower by less than this holds nobody up, unless a backlog says otherwise."""
_NOTABLE_SECONDS = 1
_INSTANT = 100
"""A job that has become this many times faster has hardly been optimised."""
_SAMPLE_IDS = 3
_BEFORE = timedelta(hours=6)


@rule(
    "run-time-changed",
    needs=[RunningTasks],
    uses=[Runs, Usuals, Backlogs, HeldKeys, ActiveJobs, Slices],
    causes=[Effect.SLOWS_JOBS, Effect.TAKES_SLOTS],
    explained_by=[Effect.SLOWS_DATABASE],
    tolerated_lag_seconds=60,
    yields_to=["stuck-jobs", "expiry-overrun", "poison-job"],
)
def run_time_changed(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem | BlindSpot]:
    """Jobs run for far longer than they usually do, or hardly run at all.

    ## Example
    Jobs take a second. One calls a service that never answers, and has held the only slot for nine hours, well within
    its expiry.

    ## When it fires
    Each task is held against its own [usual](signs.md). The evidence gives the `kind`:

    - `still_running`: a job has run for `notDrainingAfterSeconds`, and `unusualFactor` times as long as the longest
      usually do.
    - `slower`: the latest runs take `unusualFactor` times the usual, and longer than in an ordinary day's slowest hour.
      It is a note while that is under 10 seconds more and nothing waits.
    - `faster`: jobs that took a second or more now complete a hundred times faster, as if they did nothing.

    ## When it stays quiet
    A long job of a task that has had such runs on two days, or at this time last week. A job that has run long where
    there is no usual is listed as unchecked, until `stuck-jobs` judges it by its age.
    """
    long_runs = {}
    for each in sorted(find_long_runs(snapshot, tuning), key=lambda each: -each.running.started_at[0]):
        long_runs[each.running.queue] = each
    judged, slices = set(), snapshot.get(Slices)
    for series in series_by_queue(snapshot, tuning):
        problems = (_changed(snapshot, each) for each in series[1:] or series)
        problem = max(filter(None, problems), key=lambda each: (-each.severity.rank, each.jobs_affected), default=None)
        # Where all jobs have slowed down, a long one is no news.
        if problem and (series[0].queue not in long_runs or problem.severity is Severity.WARNING):
            judged.add(series[0].queue)
            # A load of another kind of job, in a queue whose jobs have no tasks, slows none of the usual kind.
            if series[1:] or not slices or series[0].queue not in slices.of_backlogs:
                yield problem
    yield from (_still_running(snapshot, each) for queue, each in long_runs.items() if queue not in judged)
    stuck = find_stuck(snapshot, tuning) if snapshot.get(ActiveJobs) else {}
    for task in (each for each in snapshot[RunningTasks].tasks if each.queue not in stuck):
        age, usual = snapshot.now.timestamp() - task.started_at[0], usual_of_task(snapshot, task.queue, task.task)
        if age > HOUR and (usual is None or usual.longest_run is None):
            why = "there is no record of how long its jobs usually take"
            reason = f"A job of {name_of(task.queue, task.task)} has run for {prose.duration(age)}, and {why}."
            yield BlindSpot(task.queue, Cause.UNSUPPORTED, reason)


def _still_running(snapshot: Snapshot, found: LongRuns) -> Problem:
    running, usual, backlogs, held = found.running, found.usual, snapshot.get(Backlogs), snapshot.get(HeldKeys)
    queue, task = running.queue, running.task if found.is_one_of_several_tasks else None
    ids, since = running.ids[: found.count], moment_of(running.started_at[0])
    age, due = snapshot.now - since, sum(each.due for each in backlogs.of_queue(queue)) if backlogs else 0
    usually = (
        f"usually {prose.run_time(usual.run)}"
        if usual.run
        else f"usually at most {prose.run_time(usual.longest_run or 0)}"
    )
    jobs = f"Job {prose.key(ids[0])}" if found.count == 1 else f"{found.count:,} jobs"
    summary = (
        f"{jobs} of {name_of(queue, task)} {'has' if found.count == 1 else 'have'} run for "
        f"{'up to ' * (found.count > 1)}"
    )
    summary += f"{prose.duration(age)}, {usually}."
    if key := next((key for key in (held.keys if held else ()) if key.queue == queue and key.holder_id in ids), None):
        summary += f' It holds the key "{prose.key(key.key)}", with {key.waiting:,} due behind it.'
    elif due:
        summary += f" {due:,} more {'is' if due == 1 else 'are'} due."
    return Problem(
        subject=[queue],
        severity=Severity.WARNING,
        queues=[queue],
        since=since,
        ongoing=True,
        summary=summary,
        explanation=f"Its longest runs usually take {prose.run_time(usual.longest_run or 0)}. Either the handler "
        f"hangs, "
        "as on a call with no timeout, or its worker has died and left the job marked as running. Until it ends, it "
        "keeps its slot and any key.",
        evidence={
            "kind": "still_running",
            **task_evidence(task),
            "jobs": found.count,
            "runSeconds": round(age.total_seconds()),
            "usualRunSeconds": usual.run and round(usual.run, 3),
            "sampleJobIds": [*ids[:_SAMPLE_IDS]],
        },
        advice=[
            Advice(
                Risk.NONE,
                "Read the job with job_detail, and find out whether its worker is alive and what it waits for.",
            ),
            Advice(Risk.RERUNS, "If the worker is alive and hangs, stop it and start another."),
            Advice(
                Risk.RERUNS,
                "Once the worker is gone, have the queue take the job back. It starts again from the top.",
                remedies.TakeBack(queue, ids, moment_of(running.started_at[len(ids) - 1] + 1)),
                only_if_supported=True,
            ),
            Advice(Risk.NONE, "Give the handler's calls a timeout.", remedies.Tune(remedies.Lever.TIME_LIMIT)),
        ],
        avoid=["Do not take the job back while its worker may still be running it: the work would run twice at once."],
        proof=remedies.Proof(remedies.Topic.ACTIVE, queue),
        jobs_affected=found.count + due,
        hints=CauseHints(
            clause=f"a job of {name_of(queue, task)} has run for {prose.duration(age)}, {usually}",
            rules_out=[Effect.SLOWS_JOBS],
            reaches_all=bool(backlogs and backlogs.shares_workers and due),
            shared_keys={shared_keys.job(queue, job_id) for job_id in ids},
        ),
    )


def _changed(snapshot: Snapshot, series: Series) -> Problem | None:
    usual, thresholds, now = series.usual, series.thresholds, snapshot.now.timestamp()
    if usual is None or usual.run is None:
        return None
    timed = [run for run in finished_since(series.runs, snapshot.window_start.timestamp()) if _ran(run) is not None]
    latest = max(finished_since(timed, now - thresholds.not_draining_after_seconds), timed[-_LATEST_RUNS:], key=len)
    # A few runs are enough if each of them is longer than any usually is. The fewest are for a job that runs seldom.
    few = 1 if 12 * usual.mean_arrivals_per_hour < 1 else 2 if 3 * usual.mean_arrivals_per_hour < 1 else _FEWEST_RUNS
    for runs in (latest, timed[-few:] if len(latest) <= _LATEST_RUNS else ()):
        if len(times := sorted(_ran(run) or 0 for run in runs)) < few:
            continue
        typical, quick, slow = median(times), times[len(times) // 4], times[-1 - len(times) // 4]
        is_slower = typical >= max(thresholds.unusual_factor * usual.run, usual.run + _NOTABLE_SECONDS)
        if len(times) >= _LATEST_RUNS:
            is_slower &= typical >= BEYOND_THE_USUAL * usual.slowest_hourly_run and quick > 2 * usual.run
        else:
            is_slower &= times[0] >= BEYOND_THE_USUAL * (usual.longest_run or 0)
        is_faster = _NOTABLE_SECONDS <= usual.run >= _INSTANT * slow and len(times) >= _LATEST_RUNS and usual.days > 0
        if is_slower or is_faster:
            return _finished(snapshot, series, timed, usual.run, typical)
    return None


def _ran(run: Run) -> float | None:
    return None if run.has_failed else run.ran


def _changed_runs(runs: Sequence[Run], usual: float, typical: float) -> Sequence[Run]:
    """The latest runs, back to where most were nearer to the usual than to the present run time."""
    middle, balance, best, first = (usual * max(typical, 0.001)) ** 0.5, 0, 0, len(runs) - 1
    for place in reversed(range(len(runs))):
        balance += 1 if ((runs[place].ran or 0) > middle) == (typical > usual) else -1
        best, first = (balance, place) if balance > best else (best, first)
    return runs[first:]


def _finished(snapshot: Snapshot, series: Series, timed: Sequence[Run], usual: float, typical: float) -> Problem:
    patience, backlogs = series.thresholds.not_draining_after_seconds, snapshot.get(Backlogs)
    changed, is_slower = _changed_runs(timed, usual, typical), typical > usual
    since = moment_of(min(run.finished_at - (run.ran or 0) for run in changed))
    waits = [snapshot.now - each.oldest_due_at for each in (backlogs.of_queue(series.queue) if backlogs else ())]
    matters = typical - usual >= _LOST_SECONDS or any(3 * wait.total_seconds() > patience for wait in waits)
    has_lasted = 3 * (snapshot.now - since).total_seconds() >= patience
    clause = f"a job of {series.name} takes {prose.run_time(typical)}, usually {prose.run_time(usual)}"
    if is_slower:
        why = "The jobs still succeed, but each keeps its slot for longer, so the same workers finish fewer."
        steps = [
            "Find what changed then: a deploy, a slow dependency, larger inputs, or a query that lost its index.",
            "Add workers only if what has become slow has room for more.",
        ]
    else:
        why = "They count as completed, but may no longer do their work: a call that is not awaited, an error that is "
        why += "swallowed, or an early return."
        steps = ["Check that one of the latest jobs had its effect.", "If not, find the deploy or setting from then."]
    return Problem(
        subject=[series.queue],
        severity=Severity.WARNING if has_lasted and (matters or not is_slower) else Severity.INFO,
        queues=[series.queue],
        since=since,
        ongoing=True,
        summary=f"{prose.sentence(clause)}.",
        explanation=f"It has been so since about {prose.moment(since)}. {why}",
        evidence={
            "kind": "slower" if is_slower else "faster",
            **task_evidence(series.task),
            "runSeconds": round(typical, 3),
            "usualRunSeconds": round(usual, 3),
        },
        advice=[Advice(Risk.NONE, step) for step in steps],
        proof=remedies.Proof(remedies.Topic.HOURS, series.queue, since - _BEFORE, task=series.task),
        jobs_affected=round(sum(run.weight for run in changed)),
        hints=CauseHints(clause=clause, rules_out=[Effect.TAKES_SLOTS] + [Effect.SLOWS_JOBS] * (not is_slower)),
    )
