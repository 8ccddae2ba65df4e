"""Finds the past stretches in which one of a queue's signs was far from its usual, for the timeline."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from enum import Enum, auto
from functools import partial, reduce
from itertools import groupby, pairwise
from typing import NamedTuple

from queue_doctor.model.runs import Run
from queue_doctor.model.thresholds import Thresholds
from queue_doctor.model.usual import HOUR, Hour, Usual, moment_of
from queue_doctor.signs.hours import hour_of, merged, summed, typical_run
from queue_doctor.signs.usual import usual_in, whole_record
from queue_doctor.text import prose

_FEWEST_JOBS = 5
_NOTABLE_SECONDS = 1
_MINUTE = 60


class Sign(Enum):
    ARRIVALS = auto()
    WAIT = auto()
    RUN_TIME = auto()
    FAILURE = auto()
    RESTARTS = auto()


class Episode(NamedTuple):
    sign: Sign
    began: datetime
    ended: datetime
    summary: str


def episodes_of(
    queue: str,
    runs: Sequence[Run] | None,
    remembered: Mapping[int, Hour],
    start: datetime,
    now: datetime,
    thresholds: Thresholds,
) -> list[Episode]:
    """An hour counts as a whole, unless single jobs tell more. `runs` is None where completed jobs are deleted."""
    found = _episodes(queue, runs or (), remembered, start, now.timestamp(), thresholds, has_shares=runs is not None)
    return [episode for episode in found if episode.ended >= start]


def _episodes(
    queue: str,
    runs: Sequence[Run],
    remembered: Mapping[int, Hour],
    start: datetime,
    now: float,
    thresholds: Thresholds,
    *,
    has_shares: bool,
) -> Iterator[Episode]:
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

    def told(sign: Sign, together: Sequence[int], times: Sequence[float], what: str) -> Episode:
        began, ended = (min(times), max(times)) if times else (together[0] * HOUR, (together[-1] + 1) * HOUR)
        since = f", from about {prose.moment(moment_of(began))}" * (began < start.timestamp())
        until = f", until about {prose.moment(moment_of(ended))}" * (ended < now and ended - began >= _MINUTE)
        return Episode(
            sign, moment_of(min(began, now)), moment_of(min(ended, now)), f"In {name}, {what}{since}{until}."
        )

    def within(together: Sequence[int]) -> list[Run]:
        return [run for run in runs if together[0] <= hour_of(run.finished_at) <= together[-1]]

    def exactly(together: Sequence[int], total: Hour, is_off: Callable[[Run], bool]) -> tuple[list[float], Hour]:
        """From the first such job to the last, which may be in the hours on either side."""
        places = [
            n for n, run in enumerate(runs) if together[0] <= hour_of(run.finished_at) <= together[-1] and is_off(run)
        ]
        if not places or hour_of(runs[0].finished_at) > together[0]:
            return [], total
        low, high = places[0], places[-1]
        while low and is_off(runs[low - 1]) and hour_of(runs[low - 1].finished_at) >= together[0] - 1:
            low -= 1
        while (
            high + 1 < len(runs) and is_off(runs[high + 1]) and hour_of(runs[high + 1].finished_at) <= together[-1] + 1
        ):
            high += 1
        span = runs[low : high + 1]
        # Jobs that have been retried or deleted since are only in the hours.
        is_whole = sum(each.weight for each in within(together)) >= (total.completed + total.failed) / 2
        return ([span[0].finished_at, span[-1].finished_at], summed(span)) if is_whole else ([], total)

    for together, total in stretches(lambda each: each.longest_wait > patience):
        then = usual_at(max(together, key=lambda at: record[at].longest_wait))
        if total.longest_wait > factor / 2 * then.longest_wait:
            late = [run for run in within(together) if (run.waited or 0) > patience]
            times = [run.arrived_at + wait for run in late for wait in (0, run.waited or 0)]
            # With no job left to tell, the wait began that long before the end of its first hour, or a little earlier.
            waited_from = min(now, (together[0] + 1) * HOUR) - record[together[0]].longest_wait
            times = times or [waited_from, waited_from + total.longest_wait]
            usually = f", usually up to {prose.duration(max(1, then.longest_wait))}" * bool(then.days)
            yield told(Sign.WAIT, together, times, f"jobs waited up to {prose.duration(total.longest_wait)}{usually}")
    for together, total in stretches(lambda each: each.longest_silence > max(patience, factor * _gap(usual))):
        last = max(together, key=lambda at: record[at].longest_silence)
        if (then := usual_at(last)).days and total.longest_silence > factor * max(then.longest_silence, _gap(then)):
            gaps = (pair for pair in pairwise(sorted(run.arrived_at for run in runs)) if hour_of(pair[1]) in together)
            end = min(now, (last + 1) * HOUR)
            longest = max(gaps, key=lambda pair: pair[1] - pair[0], default=(end, end))
            is_in_tables = longest[1] - longest[0] >= total.longest_silence / 2
            times = [*longest] if is_in_tables else [end - total.longest_silence, end]
            yield told(Sign.ARRIVALS, together, times, f"nothing arrived for {prose.duration(total.longest_silence)}")
    slow = max(factor * (usual.run or 0), usual.slowest_hourly_run * factor / 2, _NOTABLE_SECONDS)
    for together, total in stretches(lambda each: bool(usual.run) and (typical_run(each) or 0) > slow):
        times, total = exactly(together, total, lambda run: (run.ran or 0) > slow and not run.has_failed)
        took = f"{prose.run_time(typical_run(total) or 0)}, usually {prose.run_time(usual.run or 0)}"
        yield told(Sign.RUN_TIME, together, times, f"a job took {took}")
    if not has_shares:
        burst = max(thresholds.storm_min_failures, factor * usual.most_failed_per_hour)
        for together, total in stretches(lambda each: each.failed >= burst):
            yield told(Sign.FAILURE, together, [], f"{prose.figure(total.failed)} jobs failed for good")
        return
    share = max(thresholds.storm_min_failure_share, factor * (usual.failed_share or 0))
    for together, total in stretches(lambda each: each.failed > share * (each.failed + each.completed)):
        if total.failed >= _FEWEST_JOBS:
            times, total = exactly(together, total, lambda run: run.has_failed)
            usually = "" if usual.failed_share is None else f", usually {prose.fine_percent(usual.failed_share)}"
            failed = f"{prose.percent(total.failed / (total.failed + total.completed))} of the jobs"
            yield told(
                Sign.FAILURE, together, times, f"{failed} ({prose.figure(total.failed)}) failed for good{usually}"
            )
    restarts = max(0.25, factor * (usual.restarts_per_job or 0))
    for together, total in stretches(lambda each: each.restarts > max(_FEWEST_JOBS, restarts * each.completed)):
        times, total = exactly(together, total, lambda run: run.attempts > 1 and not run.has_failed)
        starts = f"{1 + total.restarts / total.completed:.1f} starts, usually {1 + (usual.restarts_per_job or 0):.1f}"
        yield told(Sign.RESTARTS, together, times, f"a job took {starts}")
    surge = factor * max(usual.most_arrivals_per_hour, _FEWEST_JOBS)
    for together, total in stretches(lambda each: bool(usual.days) and each.arrived > surge):
        rate = f"{prose.figure(total.arrived / len(together))} jobs an hour arrived"
        yield told(Sign.ARRIVALS, together, [], f"{rate}, usually {prose.figure(usual.mean_arrivals_per_hour)}")


def _gap(usual: Usual) -> float:
    return HOUR / usual.mean_arrivals_per_hour if usual.mean_arrivals_per_hour else float("inf")
