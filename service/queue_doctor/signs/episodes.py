"""Finds the past stretches in which one of a queue's signs was far from its usual, for the timeline."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial, reduce
from itertools import groupby

from queue_doctor.model.runs import Run
from queue_doctor.model.thresholds import Thresholds
from queue_doctor.model.usual import HOUR, Hour, Usual
from queue_doctor.signs.hours import hour_of, merged, typical_run
from queue_doctor.signs.usual import usual_in, whole_record
from queue_doctor.text import prose

_FEWEST_JOBS = 5
_NOTABLE_SECONDS = 1


def episodes_of(
    queue: str, runs: Sequence[Run], remembered: Mapping[int, Hour], start: datetime, thresholds: Thresholds
) -> Iterator[tuple[datetime, str]]:
    """When each began, and a sentence about it. An hour counts as a whole, unless single jobs tell more."""
    record, first = whole_record(runs, remembered), hour_of(start.timestamp())
    patience, factor = thresholds.not_draining_after_seconds, thresholds.unusual_factor
    if not (hours := [at for at in sorted(record) if at >= first]):
        return
    usual, name = usual_in(record, hours[0], runs), prose.name(queue)
    usual_at = partial(usual_in, record, runs=runs)

    def stretches(is_off: Callable[[Hour], bool]) -> Iterator[tuple[list[int], Hour]]:
        off = [at for at in hours if is_off(record[at])]
        for _, pairs in groupby(enumerate(off), lambda pair: pair[1] - pair[0]):
            together = [at for _, at in pairs]
            yield together, reduce(merged, map(record.__getitem__, together))

    def told(together: Sequence[int], times: Sequence[float], what: str) -> tuple[datetime, str]:
        began, ended = (min(times), max(times)) if times else (together[0] * HOUR, (together[-1] + 1) * HOUR)
        until = "" if together[-1] == hours[-1] and not times else f", until about {prose.moment(_time(ended))}"
        return max(start, _time(began)), f"In {name}, {what}{until}."

    def within(together: Sequence[int]) -> list[Run]:
        return [run for run in runs if together[0] <= hour_of(run.finished_at) <= together[-1]]

    for together, total in stretches(lambda each: each.longest_wait > patience):
        then = usual_at(max(together, key=lambda at: record[at].longest_wait))
        if total.longest_wait > factor / 2 * then.longest_wait:
            late = [run for run in within(together) if (run.waited or 0) > patience]
            times = [run.arrived_at + wait for run in late for wait in (0, run.waited or 0)]
            usually = f", usually up to {prose.duration(max(1, then.longest_wait))}" * bool(then.days)
            yield told(together, times, f"jobs waited up to {prose.duration(total.longest_wait)}{usually}")
    for together, total in stretches(lambda each: each.longest_silence > max(patience, factor * _gap(usual))):
        last = max(together, key=lambda at: record[at].longest_silence)
        if (then := usual_at(last)).days and total.longest_silence > factor * max(then.longest_silence, _gap(then)):
            ends = [run.arrived_at for run in runs if hour_of(run.arrived_at) == last]
            began = max(
                (run.arrived_at for run in runs if run.arrived_at < together[0] * HOUR + HOUR - patience), default=None
            )
            times = [began, began + total.longest_silence] if began and ends else []
            yield told(together, times, f"nothing arrived for {prose.duration(total.longest_silence)}")
    slow = max(factor * (usual.run or 0), usual.slowest_hourly_run * factor / 2, _NOTABLE_SECONDS)
    for together, total in stretches(lambda each: bool(usual.run) and (typical_run(each) or 0) > slow):
        times = [run.finished_at for run in within(together) if (run.ran or 0) > slow]
        took = f"{prose.run_time(typical_run(total) or 0)}, usually {prose.run_time(usual.run or 0)}"
        yield told(together, times, f"a job took {took}")
    share = max(thresholds.storm_min_failure_share, factor * (usual.failed_share or 0))
    for together, total in stretches(lambda each: each.failed > share * (each.failed + each.completed)):
        if total.failed >= _FEWEST_JOBS:
            times = [run.finished_at for run in within(together) if run.has_failed]
            usually = "" if usual.failed_share is None else f", usually {prose.fine_percent(usual.failed_share)}"
            failed = f"{prose.percent(total.failed / (total.failed + total.completed))} of the jobs"
            yield told(together, times, f"{failed} ({prose.figure(total.failed)}) failed for good{usually}")
    restarts = max(0.25, factor * (usual.restarts_per_job or 0))
    for together, total in stretches(lambda each: each.restarts > max(_FEWEST_JOBS, restarts * each.completed)):
        times = [run.finished_at for run in within(together) if run.attempts > 1]
        starts = f"{1 + total.restarts / total.completed:.1f} starts, usually {1 + (usual.restarts_per_job or 0):.1f}"
        yield told(together, times, f"a job took {starts}")
    surge = factor * max(usual.most_arrivals_per_hour, _FEWEST_JOBS)
    for together, total in stretches(lambda each: bool(usual.days) and each.arrived > surge):
        rate = f"{prose.figure(total.arrived / len(together))} jobs an hour arrived"
        yield told(together, [], f"{rate}, usually {prose.figure(usual.mean_arrivals_per_hour)}")


def _gap(usual: Usual) -> float:
    return HOUR / usual.mean_arrivals_per_hour if usual.mean_arrivals_per_hour else float("inf")


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
