from bisect import bisect
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import pairwise
from statistics import median, median_high

from queue_doctor.model import remedies
from queue_doctor.model.effects import Effect
from queue_doctor.model.queues import Counts, JobCounts, Queues
from queue_doctor.model.runs import RunningTasks, Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.usual import HOUR, Usual, Usuals, moment_of
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared.merge_findings import combine
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.usual import (
    BEYOND_THE_USUAL,
    Series,
    is_clockwork,
    series_by_queue,
    task_evidence,
)
from queue_doctor.signs.now import finished_since
from queue_doctor.signs.usual import may_be_the_weekend
from queue_doctor.text import prose

_RETIRED = 3 * 86_400
_FEWEST_JOBS = 4
_FEW_RETRIES = 4
_MANY_MISSED = 14
"""By chance, so many in a row are missing about once in a million times."""
_DAY = 24 * HOUR
_CLOCKWORK_MARGIN, _CHANCE_MARGIN = 2, 3
_ALL_DAY = 12 * HOUR
_FLOOD_GAP = 5
_COUNTABLE = 20
"""Sampled jobs in an hour. With fewer, chance alone makes a rate rise and fall."""
_RUNAWAY = 5
"""In `unusualFactor`s."""
_TOGETHER = timedelta(hours=1)
_SHOWN = timedelta(hours=26)


@rule(
    "arrivals-changed",
    needs=[Runs, JobCounts],
    uses=[Usuals, RunningTasks, Queues],
    explained_by=[Effect.STOPS_NEW_JOBS, Effect.REFUSES_WRITES, Effect.STOPS_WORKERS],
    tolerated_lag_seconds=60,
    yields_to=["missed-schedule", "blocked-key", "work-dropped"],
)
def arrivals_changed(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """Work has stopped arriving, or arrives at nothing like its usual rate.

    ## Example
    A job has come every 30 seconds for days. A deploy breaks the code that sends it, and the queue is empty, which on
    a dashboard is the picture of health.

    ## When it fires
    A queue that keeps up, and each of its tasks, is held against its own [usual](signs.md). The evidence gives the
    `kind`:

    - `stopped`: nothing has arrived for `notDrainingAfterSeconds`, and for longer than the longest usual gap by more
      than chance explains. Where jobs come like clockwork, twice the gap is enough. It is a note after three days, with
      only some hours on record, or if another task began just then. Queues that fell silent together are one finding.
    - `fell`: in the last hour, `unusualFactor` times fewer arrived than usual, and under half as many as on the
      quietest day.
    - `surged`: for an hour, `unusualFactor` times as many have arrived as in its busiest hour. It is a note, and a
      warning at five times that.

    ## When it stays quiet
    Nights and weekends that were as quiet before, a queue that is used only now and then, and one with a backlog. On
    a first weekend, the silence of a queue that is quiet at night is a note. Holidays are not known: silence them in
    the [config file](config-file.md).
    """
    stopped = []
    for series in series_by_queue(snapshot, tuning):
        queue = series[0].queue
        counts = snapshot[JobCounts].by_queue.get(queue, Counts())
        waited = (snapshot.now - (counts.oldest_due_at or snapshot.now)).total_seconds()
        # The jobs of a backlog have arrived, though none of them is among the finished.
        if 3 * waited > series[0].thresholds.not_draining_after_seconds or counts.blocked:
            continue
        silent = (_stopped(snapshot, each, counts) for each in series)
        if problem := next(filter(None, silent), None) or _rate_changed(snapshot, series[0], counts):
            if problem.evidence["kind"] == "stopped" and problem.severity is Severity.WARNING:
                stopped.append(problem)
            else:
                yield problem
    last = max((each.since for each in stopped if each.since), default=snapshot.now)
    together = [each for each in stopped if each.since and last - each.since <= _TOGETHER]
    yield from (each for each in stopped if each not in together or not together[1:])
    if together[1:]:
        yield _all_at_once(together, snapshot)


def _last_arrival(snapshot: Snapshot, series: Series, counts: Counts) -> float:
    """The latest that it can have been."""
    now, running = snapshot.now.timestamp(), snapshot.get(RunningTasks)
    own = [each for each in (running.tasks if running else ()) if each.queue == series.queue]
    times = [at for each in own if series.task in (None, each.task) for at in each.started_at]
    if series.task is None:
        times += [now] * bool(counts.waiting or (counts.active and not own))
    last = max([0, *times, *(run.arrived_at for run in series.runs)])
    # The jobs that are being retried may be all that has arrived since.
    expected = (now - last) * (series.usual.mean_arrivals_per_hour if series.usual else 0) / HOUR
    return now if counts.retrying > max(_FEW_RETRIES, expected / 4) else last


def _stopped(snapshot: Snapshot, series: Series, counts: Counts) -> Problem | None:
    usual, last = series.usual, _last_arrival(snapshot, series, counts)
    silence = snapshot.now.timestamp() - last
    if usual is None or len(series.runs) < _FEWEST_JOBS or silence <= series.thresholds.not_draining_after_seconds:
        return None
    # That nothing but failures has stopped coming is no loss.
    if all(run.has_failed for run in series.runs):
        return None
    arrivals = sorted(run.arrived_at for run in series.runs)
    gaps = sorted(after - before for before, after in pairwise(arrivals))
    is_regular = is_clockwork(arrivals)
    longest = (
        usual.longest_silence if usual.has_daily_silence else max(usual.longest_silence, gaps[-1 - len(gaps) // 50])
    )
    if silence <= (_CLOCKWORK_MARGIN * min(longest, gaps[-1]) if is_regular else BEYOND_THE_USUAL * longest):
        return None
    if not _is_beyond_chance(usual, arrivals, snapshot.now.timestamp(), last, longest):
        return None
    gap = (
        median(gaps) / series.runs[-1].weight
        if is_regular
        else HOUR / max(usual.arrivals_per_hour or 0, usual.mean_arrivals_per_hour, 1e-3)
    )
    usually = f"usually one comes every {prose.run_time(gap)}"
    if _daily_gaps(arrivals) and not is_regular:
        usually = "usually they come every day, and would have by now"
    elif usual.has_daily_silence and not is_regular and longest > _CHANCE_MARGIN * gap:
        usually = f"at this time of day the gap is usually under {prose.duration(longest)}"
    about = "about " * (series.runs[-1].weight > 1)
    why = (
        "Nothing is due, so the workers are not the cause: whatever sends these jobs has stopped, "
        "or its sends are lost."
    )
    if counts.deferred:
        why += f" Check the times of the {prose.plural(counts.deferred, 'job')} set for later."
    doubt = _doubt(snapshot, series, arrivals, last)
    clause = f"nothing has arrived in {series.name} for {about}{prose.duration(silence)}"
    return Problem(
        subject=[series.queue],
        severity=Severity.INFO if doubt else Severity.WARNING,
        queues=[series.queue],
        since=moment_of(last),
        ongoing=True,
        summary=f"A producer seems to have stopped: {clause}, and {usually}.",
        explanation=f"The last arrived at {about}{prose.moment(moment_of(last))}. {why}{doubt}",
        evidence={
            "kind": "stopped",
            **task_evidence(series.task),
            "lastArrivalAt": moment_of(last),
            "silentSeconds": round(silence),
            "usualGapSeconds": round(gap, 1),
            "usualLongestGapSeconds": round(longest),
        },
        advice=[
            Advice(
                Risk.NONE, "Check the process or schedule that sends these jobs, and what was deployed at that time."
            ),
            Advice(
                Risk.NONE,
                "Check that its sends are not going to another name or database, or being dropped as duplicates.",
            ),
            Advice(Risk.NONE, "Once it sends again, find out whether the missed work has to be sent too."),
        ],
        avoid=["Do not restart or add workers for this: they have nothing to take."],
        proof=remedies.Proof(remedies.Topic.HOURS, series.queue, moment_of(last) - _SHOWN, task=series.task),
        jobs_affected=round(silence / max(gap, 0.001)),
        hints=CauseHints(clause=clause, onset=moment_of(last + longest)),
    )


def _doubt(snapshot: Snapshot, series: Series, arrivals: Sequence[float], last: float) -> str:
    """Why a silence may be meant. Led by a space, or empty."""
    tasks = snapshot[Runs].by_task[series.queue] if series.task else {}
    firsts = {task: min(run.arrived_at for run in runs) for task, runs in tasks.items() if runs[_FEWEST_JOBS:]}
    if heir := next((task for task, at in firsts.items() if task != series.task and abs(at - last) <= HOUR), None):
        return f' The task "{prose.key(heir)}" began then, so it may have been renamed.'
    if may_be_the_weekend(series.usual, moment_of(last), snapshot.now):
        return " It may just be the weekend: there is none on record."
    span, jobs = arrivals[-1] - arrivals[0], sum(run.weight for run in series.runs)
    # A working day can look like a stream that never rests, but seldom like a clock or like a flood.
    if span < _ALL_DAY / (4 if is_clockwork(arrivals) else 2 if jobs > span / _FLOOD_GAP else 1):
        return " Only a few hours are on record, so this may have been a one-off load or a working day."
    return " After so long, it may have been retired." * (snapshot.now.timestamp() - last > _RETIRED)


def _daily_gaps(arrivals: Sequence[float]) -> list[float]:
    """The gaps between the batches, if they come at about one time on nearly every day."""
    long = [after - before for before, after in pairwise(arrivals) if after - before > _ALL_DAY]
    days = [gap for gap in long if abs(gap - _DAY) < _ALL_DAY / 2]
    return days if len(days) >= max(3, 0.75 * len(long)) and max(days) - min(days) < 4 * HOUR else []


def _is_beyond_chance(usual: Usual, arrivals: Sequence[float], now: float, last: float, longest: float) -> bool:
    """Whether the record shows that work comes at this time, and not only that some once came."""
    span, silence, is_regular = arrivals[-1] - arrivals[0], now - last, is_clockwork(arrivals)
    is_plentiful = len(arrivals) >= _COUNTABLE * (1 if is_regular else 10)
    if span < max(HOUR / 2 if is_plentiful else _ALL_DAY, min(silence, _RETIRED) / 2):
        return False
    if is_regular or (silence > _RETIRED and not is_plentiful):
        return is_regular
    if span < _DAY - HOUR:
        # Part of a day shows no rhythm. Only a queue that has never paused is known not to rest.
        return max(after - before for before, after in pairwise(arrivals)) < min(HOUR, silence / _CHANCE_MARGIN)
    # Jobs that are sent together are one event.
    minutes = sorted({at // 60 * 60 for at in arrivals})
    start = max(last, now - _DAY)

    def missed(days_ago: int) -> int:
        shifts = (days_ago * _DAY + shift for shift in (-HOUR, 0, HOUR))
        return min(bisect(minutes, now - shift) - bisect(minutes, start - shift) for shift in shifts)

    earlier = [missed(days) for days in range(1, 8) if arrivals[0] <= start - days * _DAY + HOUR]
    expected = median_high(earlier) if earlier else len(minutes) * silence / span
    if silence <= _CHANCE_MARGIN * longest:
        return expected >= _MANY_MISSED
    # A daily batch is late once it is well outside the times at which it has come.
    days = _daily_gaps(arrivals)
    is_batch = bool(days) and silence > max(days) + max(HOUR, 2 * (max(days) - min(days)))
    return is_batch or max(expected, len(minutes) * silence / span * (not usual.has_daily_silence)) >= _MANY_MISSED / 2


def _all_at_once(parts: Sequence[Problem], snapshot: Snapshot) -> Problem:
    first = min(parts, key=lambda part: (part.since, part.queues))
    last = max(part.since or snapshot.now for part in parts)
    clause = f"nothing has arrived in {len(parts):,} queues for {prose.duration(snapshot.now - last)}"
    return combine(
        parts,
        subject=first.subject,
        clause=clause,
        summary=f"A producer seems to have stopped: {clause}, far longer than is usual in any of them.",
        explanation="They fell silent together, which points to one sender, one scheduler, or the traffic behind them.",
        evidence={"kind": "stopped", "allAtOnce": True, "lastArrivalAt": last},
        figure="missedJobs",
    )


def _rate_changed(snapshot: Snapshot, series: Series, counts: Counts) -> Problem | None:
    usual, now, factor = series.usual, snapshot.now.timestamp(), series.thresholds.unusual_factor
    if usual is None or not usual.days or usual.arrivals_per_hour is None or not series.runs:
        return None
    # One earlier day may itself have been odd.
    factor *= 1 if usual.days > 1 else factor
    lately = [run for run in finished_since(series.runs, now - HOUR) if run.arrived_at >= now - HOUR]
    arrived = sum(run.weight for run in lately) + counts.waiting + counts.active + counts.retrying
    thirds = [
        sum(run.weight for run in lately if int(3 * (now - run.arrived_at) / HOUR) == third) for third in range(3)
    ]
    surge = 3 * min(thirds) / max(usual.most_arrivals_per_hour, _COUNTABLE)
    fewest, is_countable = (
        usual.fewest_arrivals_per_hour,
        usual.fewest_arrivals_per_hour >= _COUNTABLE * series.runs[0].weight,
    )
    if surge >= factor:
        kind, severity = "surged", Severity.WARNING if surge >= _RUNAWAY * factor else Severity.INFO
        why = f"Its busiest hour on record had {prose.figure(usual.most_arrivals_per_hour)}. The workers keep up, but "
        why += "unless this is planned, something may be sending in a loop, or sending each job many times."
        step = "Look at a few of the latest jobs with list_jobs, and find out who sends them."
    elif is_countable and lately and factor * arrived < usual.arrivals_per_hour and 2 * arrived < fewest:
        kind, severity = (
            "fell",
            Severity.INFO if may_be_the_weekend(usual, snapshot.now, snapshot.now) else Severity.WARNING,
        )
        why = (
            f"Even its quietest day had {prose.figure(fewest)} an hour at this time. Part of what sends them may "
            f"have stopped."
        )
        step = "Check each process that sends these jobs, and the traffic behind them."
    else:
        return None
    clause = f"arrivals in {series.name} {kind} to {prose.figure(arrived)} an hour"
    return Problem(
        subject=[series.queue],
        severity=severity,
        queues=[series.queue],
        since=snapshot.now - timedelta(hours=1),
        ongoing=True,
        summary=f"{prose.sentence(clause)}, usually {prose.figure(usual.arrivals_per_hour)} at this time.",
        explanation=f"{why} It began at least an hour ago.",
        evidence={"kind": kind, "arrivedPerHour": round(arrived), "usualPerHour": round(usual.arrivals_per_hour)},
        advice=[Advice(Risk.NONE, step)],
        proof=remedies.Proof(remedies.Topic.HOURS, series.queue, snapshot.now - _SHOWN),
        jobs_affected=round(abs(arrived - usual.arrivals_per_hour)),
        hints=CauseHints(
            clause=clause,
            rules_out=[Effect.STOPS_NEW_JOBS, Effect.REFUSES_WRITES, Effect.STOPS_WORKERS] * (kind == "surged"),
        ),
    )
