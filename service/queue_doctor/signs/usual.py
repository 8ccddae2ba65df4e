"""Works out a queue's usual from its hours. It goes by medians and ranks, so that one incident changes nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from statistics import median, median_high, median_low

from queue_doctor.model.runs import Run
from queue_doctor.model.usual import HOUR, Hour, Usual, moment_of
from queue_doctor.signs.hours import hour_of, hours_of, merged, most_at_once, typical_run

DAY, WEEK, WEEKS_KEPT = 24, 168, 5
"""The first two are in hours."""
_UNSETTLED = 12
"""The latest hours may be the incident, and are left out of the usual if there is an older record."""
_FEWEST_JOBS = 3
_FEWEST_FOR_A_SHARE = 10
_SAME_TIME_OF_DAY = 1
"""In hours either way. It leaves room for a change of the clocks."""
_MOSTLY = 0.75
_STEP = 4
_LONGEST_INCIDENT = 3
"""In days. A change that has lasted longer is the new usual."""
_LULL = 3 * HOUR
_WEEKEND_EVERYWHERE = range(5 * DAY + 8, 6 * DAY + 14)
_WEEKEND_SOMEWHERE = range(4 * DAY + 20, 7 * DAY)

Measure = Callable[[Hour], float]


def hours_that_count(hour: int) -> list[int]:
    """The earlier hours that a usual is worked out from: the last eight days, and this time in the weeks before."""
    weekly = (hour - week * WEEK + offset for week in range(2, WEEKS_KEPT + 1) for offset in range(-2, 2))
    return [*weekly, *range(hour - WEEK - DAY, hour + 1)]


def whole_record(runs: Sequence[Run], remembered: Mapping[int, Hour]) -> dict[int, Hour]:
    """The tables know more than the service saw, except in the hour in which their record begins."""
    from_tables = hours_of(runs)
    first = min(from_tables, default=0)
    return {**remembered, **from_tables, **({first: remembered[first]} if first in remembered else {})}


def usual_of(runs: Sequence[Run], remembered: Mapping[int, Hour], now: float) -> Usual | None:
    record = whole_record(runs, remembered)
    is_on_record = len(runs) >= _FEWEST_JOBS or min(record, default=math.inf) < hour_of(now) - _UNSETTLED
    return usual_in(record, hour_of(now), runs) if is_on_record else None


def usual_in(record: Mapping[int, Hour], hour: int, runs: Sequence[Run] = ()) -> Usual:
    """The usual as of one hour. In a record that is too short to leave its latest hours out, the older half counts."""
    past = _Past(record, hour)
    base = {at: each for at, each in past.hours.items() if hour - WEEK - 2 * DAY <= at < hour - _UNSETTLED}
    if _total(base.values(), _finished) < max(_FEWEST_JOBS, min(_FEWEST_FOR_A_SHARE, len(runs) // 2)) and runs:
        base = hours_of(runs[: (len(runs) + 1) // 2])
    base = _before_a_step(base, hour)
    days = _by_day(base, hour)
    completed, finished = _total(base.values(), attrgetter("completed")), _total(base.values(), _finished)
    typical_runs = [run for each in base.values() if (run := typical_run(each))]
    is_timed = _total(base.values(), attrgetter("timed")) >= _FEWEST_JOBS
    longest_runs = sorted(filter(None, (max(each.longest_run for each in day) for day in days)))
    # Where no start is kept, a job's wait runs up to its finish, so it ran for no longer. Waits are in whole seconds.
    untimed = [
        1 + run.waited
        for run in runs
        if run.ran is None and run.waited is not None and not run.has_failed and hour_of(run.finished_at) in base
    ]
    arrivals = [each.arrived for each in base.values()]
    lows = [min(each.arrived for each in window) for window in past.windows(DAY, before=2)]
    weekly_lows = [min(each.arrived for each in window) for window in past.windows(WEEK, before=2)]
    means = [_total(window, attrgetter("arrived")) / len(window) for window in past.windows(DAY)]
    silence, has_daily_silence = past.peak(attrgetter("longest_silence"))
    stops = sorted(each.longest_stop for each in past.hours.values())
    # Workers that start on demand leave work waiting in most hours that have any. A pause or an outage does not.
    stops_with_work = [each.longest_stop for each in past.hours.values() if each.arrived or each.longest_wait]
    common_stop = 3 * median_low(stops_with_work or [0])
    stop = past.peak(attrgetter("longest_stop"), common_stop)[0]
    # A first day that is little but one stop, and the run that ended it, is of a queue that is served in batches.
    longest_stop = max(past.peaks(attrgetter("longest_stop")), default=(0, 0))[0]
    if len(past.windows(DAY)) <= 1 and longest_stop >= max(_LULL, _MOSTLY * HOUR * len(stops_with_work)):
        stop = longest_stop

    def on_a_bad_day(measure: Measure) -> float:
        return max(past.at_this_time(measure), median_high([max(map(measure, day)) for day in days] or [0]))

    return Usual(
        days=len(past.windows(DAY)),
        record_seconds=(hour - min(record)) * HOUR,
        may_rest_at_weekends=past.may_rest_at_weekends,
        wait=median_low([each.longest_wait for each in base.values() if _finished(each)] or [0]),
        longest_wait=past.peak(attrgetter("longest_wait"))[0],
        # Workers that come every hour or two leave no quiet hour to tell one stop from the next.
        longest_stop=max(stop, stops[len(stops) // 4] if stops[3:] else 0),
        longest_silence=silence,
        has_daily_silence=has_daily_silence,
        # The first and the last hour of a record are not whole.
        arrivals_per_hour=median(means or arrivals[1:-1]) if finished and (means or arrivals[2:]) else None,
        fewest_arrivals_per_hour=min([*lows, *weekly_lows], default=0),
        most_arrivals_per_hour=max(arrivals, default=0),
        mean_arrivals_per_hour=sum(arrivals) / max(1, len(arrivals)),
        completed_per_hour=past.at_this_time(attrgetter("completed")),
        most_at_once=most_at_once([run for run in runs if hour_of(run.finished_at) in base]),
        run=median(typical_runs) if is_timed else None,
        mean_run=median(each.busy / each.timed for each in base.values() if each.timed) if is_timed else None,
        slowest_hourly_run=on_a_bad_day(lambda each: typical_run(each) or 0),
        # In a record of several days, a run that was long on only one may have been a fault.
        longest_run=max(longest_runs[-2 if longest_runs[3:] else -1], past.weekly(attrgetter("longest_run")))
        if longest_runs and (is_timed or longest_runs[1:])
        else (max(untimed) if len(untimed) >= _FEWEST_JOBS else None),
        failed_share=_share(days, attrgetter("failed"), _finished) if completed else None,
        worst_failed_share=on_a_bad_day(lambda each: each.failed / max(_FEWEST_FOR_A_SHARE, _finished(each))),
        most_failed_per_hour=on_a_bad_day(attrgetter("failed")),
        restarts_per_job=_share(days, attrgetter("restarts"), attrgetter("completed")) if completed else None,
        worst_restarts_per_job=on_a_bad_day(lambda each: each.restarts / max(_FEWEST_FOR_A_SHARE, each.completed)),
        most_restarts_per_hour=on_a_bad_day(attrgetter("restarts")),
        retrying=on_a_bad_day(attrgetter("retrying")),
    )


def _finished(hour: Hour) -> float:
    return hour.completed + hour.failed


def _total(hours: Iterable[Hour], measure: Measure) -> float:
    return sum(map(measure, hours))


def _by_day(hours: Mapping[int, Hour], now: int) -> list[list[Hour]]:
    """The days on which anything was seen to run or finish."""
    days: dict[int, list[Hour]] = defaultdict(list)
    for at, each in hours.items():
        days[max(0, now - _UNSETTLED - 1 - at) // DAY].append(each)
    return [day for day in days.values() if any(_finished(each) or each.longest_run or each.retrying for each in day)]


def _before_a_step(hours: Mapping[int, Hour], now: int) -> dict[int, Hour]:
    """Leaves out the latest few days if each was far worse than all before them, as after an outage over a weekend."""
    days: dict[int, Hour] = defaultdict(Hour)
    for at, each in hours.items():
        days[(now - at) // DAY] = merged(days[(now - at) // DAY], each)
    busy = [(ago, day) for ago, day in sorted(days.items()) if _finished(day) >= 2 * _FEWEST_FOR_A_SHARE]
    signs: tuple[Measure, ...] = (
        lambda day: max(0.02, day.failed / _finished(day)),
        lambda day: max(0.05, day.restarts / _finished(day)),
        lambda day: max(0.1, typical_run(day) or 0),
    )
    for sign in signs:
        values = [sign(day) for _, day in busy]
        for place in range(1, len(busy)):
            # The day on which it began has some of both.
            before = values[place + 1 :] or values[place:]
            if busy[place - 1][0] <= _LONGEST_INCIDENT and min(values[:place]) >= _STEP * max(before):
                first_kept = busy[len(busy) - len(before)][0]
                return {at: each for at, each in hours.items() if (now - at) // DAY >= first_kept}
    return dict(hours)


def _share(days: Sequence[Sequence[Hour]], part: Measure, whole: Measure) -> float:
    """That of the middle day, or of all days together where a day has too few jobs to have a share."""
    pairs = [(_total(day, part), _total(day, whole)) for day in days]
    shares = [some / jobs for some, jobs in pairs if jobs >= 10 * _FEWEST_FOR_A_SHARE]
    return median_low(shares) if shares else sum(some for some, _ in pairs) / sum(jobs for _, jobs in pairs)


class _Past:
    """A queue's record, as seen from one hour."""

    def __init__(self, record: Mapping[int, Hour], hour: int) -> None:
        self._hour = hour
        # Nothing has finished since the record's last hour.
        quiet = dict.fromkeys(range(max(record) + 1, hour + 1), Hour())
        self.hours = {at: each for at, each in sorted({**record, **quiet}.items()) if at <= hour}

    def windows(self, period: int, before: int = _SAME_TIME_OF_DAY) -> list[list[Hour]]:
        """The hours around this time on each of the last seven days, or in each earlier week, that is on record."""
        middles = (self._hour - period * back for back in range(1, 1 + (WEEKS_KEPT if period == WEEK else WEEK // DAY)))
        around = (range(middle - before, middle + _SAME_TIME_OF_DAY + 1) for middle in middles)
        return [window for hours in around if (window := [self.hours[at] for at in hours if at in self.hours])]

    def weekly(self, measure: Measure) -> float:
        return median_low([max(map(measure, window)) for window in self.windows(WEEK)] or [0])

    def at_this_time(self, measure: Measure) -> float:
        """What most days reach now, or most weeks. Of two days the lower counts, as one may have had a fault."""
        daily = [max(map(measure, window)) for window in self.windows(DAY)]
        return max(median_high(daily) if daily[2:] else min(daily, default=0), self.weekly(measure))

    def peak(self, measure: Measure, most_at_any_time: float = math.inf) -> tuple[float, bool]:
        """How high an age may climb now, and whether its peaks keep to one time of day."""
        peaks = sorted(self.peaks(measure), reverse=True)
        every_other_day = max(2, len(self.windows(DAY)) // 2)
        routine = peaks[every_other_day - 1][0] if len(peaks) >= every_other_day else 0
        ends = [at for height, at in peaks if height >= routine / 2]
        together = max((sum(min((at - end) % DAY, (end - at) % DAY) <= 1 for at in ends) for end in ends), default=0)
        is_daily = routine > 0 and together >= _MOSTLY * len(ends)
        return max(self.at_this_time(measure), 0 if is_daily else min(routine, most_at_any_time)), is_daily

    def peaks(self, measure: Measure) -> list[tuple[float, int]]:
        """The height and the hour of each climb in the last eight days that has come down again."""
        peaks, top = [], (0.0, 0)
        for at, each in self.hours.items():
            if at >= self._hour - WEEK - DAY:
                if (age := measure(each)) < top[0] / 2:
                    peaks.append(top)
                    top = (0.0, 0)
                top = max(top, (age, at))
        return peaks

    @property
    def may_rest_at_weekends(self) -> bool:
        weekend = (each for at, each in self.hours.items() if _hour_of_week(at) in _WEEKEND_EVERYWHERE)
        has_lulls = any(max(each.longest_silence, each.longest_stop) >= _LULL for each in self.hours.values())
        return has_lulls and self._hour - WEEK - 2 not in self.hours and not any(each.completed for each in weekend)


def _hour_of_week(hour: int) -> int:
    """Counted from Monday, in UTC."""
    time = moment_of(hour * HOUR)
    return time.weekday() * DAY + time.hour


def may_be_the_weekend(usual: Usual | None, since: datetime, now: datetime) -> bool:
    """Whether a weekend that is not on record could explain why a queue has rested since some time."""
    hours = range(hour_of(since.timestamp()), hour_of(now.timestamp()) + 1)
    is_near = len(hours) < 4 * DAY and any(_hour_of_week(at) in _WEEKEND_SOMEWHERE for at in hours)
    return usual is not None and usual.may_rest_at_weekends and is_near
