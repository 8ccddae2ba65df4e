"""Schedules as Ruby's Fugit reads them: cron with the seconds first and a zone last, or English.

croniter lacks its days and weeks from the end of a month, and is too slow to step a schedule in every zone.
"""

import re
from bisect import bisect_left, bisect_right
from calendar import monthrange
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache

from queue_doctor.schedules.base import (
    InvalidScheduleError,
    Timetable,
    UnjudgeableScheduleError,
    ZonedTimetable,
    find_zone,
)
from queue_doctor.schedules.english import WEEKDAYS, as_cron
from queue_doctor.schedules.zones import InAnyZone, distinct_zones
from queue_doctor.text import prose

_ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@noon": "0 12 * * *",
    "@hourly": "0 * * * *",
}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_RANGE = re.compile(r"(?:\*?|(\d\d?)(?:-(\d\d?))?)(?:/(0?[1-9]|[1-9]\d))?", re.A)
_DAYS_TO_SEARCH = 8 * 366
"""The longest wait for a 29 February."""

_DayTest = Callable[[date], bool]


@dataclass(frozen=True)
class _Pattern:
    seconds: Sequence[int]
    """The ticks of a day, in seconds since midnight."""
    has_day: _DayTest

    def has(self, wall: datetime) -> bool:
        second = _second_of_day(wall)
        return bisect_left(self.seconds, second) < bisect_right(self.seconds, second) and self.has_day(wall.date())


class _InZone(ZonedTimetable):
    def __init__(self, pattern: _Pattern, zone: tzinfo) -> None:
        super().__init__(zone)
        self._pattern = pattern

    def _wall_tick_at_or_before(self, wall: datetime) -> datetime | None:
        seconds = self._pattern.seconds
        passed = bisect_right(seconds, _second_of_day(wall))
        return self._search(wall.date(), -1, seconds[passed - 1] if passed else None, seconds[-1])

    def _wall_tick_after(self, wall: datetime) -> datetime | None:
        seconds = self._pattern.seconds
        passed = bisect_right(seconds, _second_of_day(wall))
        return self._search(wall.date(), 1, seconds[passed] if passed < len(seconds) else None, seconds[0])

    def _search(self, start: date, step: int, today: int | None, on_other_days: int) -> datetime | None:
        for days in range(_DAYS_TO_SEARCH):
            day, second = start + timedelta(step * days), on_other_days if days else today
            if second is not None and self._pattern.has_day(day):
                return datetime.combine(day, time()) + timedelta(seconds=second)
        return None


def fugit_timetable(expression: str, past_ticks: Sequence[datetime] = ()) -> Timetable:
    """With no zone in the expression, it holds for the zones that fit the past ticks, which come newest first."""
    rest, zone = split_zone(expression)
    pattern = _pattern(rest)
    if zone:
        return _InZone(pattern, find_zone(zone))
    zones = distinct_zones((past_ticks[0] if past_ticks else datetime.now(UTC)).year)
    for tick in past_ticks:
        # A tick that fits none was of an earlier timetable.
        if not (fitting := [each for each in zones if pattern.has(tick.astimezone(each))]):
            break
        zones = fitting
    return InAnyZone([_InZone(pattern, each) for each in zones])


def split_zone(expression: str) -> tuple[str, str | None]:
    """The timetable, and the zone that ends it, if one does."""
    *words, last = expression.split() or [""]
    if not re.fullmatch(r"[A-Z][\w/+-]+|[+-]\d\d:?\d\d", last):
        return expression, None
    try:
        find_zone(last)
    except (InvalidScheduleError, UnjudgeableScheduleError):
        return expression, None
    return " ".join(words[:-1] if words[-1:] in (["in"], ["on"]) else words), last


@lru_cache(maxsize=256)
def _pattern(expression: str) -> _Pattern:
    """Solid Queue stores only what Fugit has accepted, so nothing is taken to be invalid."""
    text = " ".join(expression.lower().split())
    if "~" in text:
        raise UnjudgeableScheduleError("~ in its cron picks a new random time whenever a scheduler starts")
    fields = (_ALIASES.get(text) or as_cron(text) or text).replace("&", "").split()
    if len(fields) not in (5, 6):
        raise _unknown(text)
    second, minute, hour, day, month, weekday = ["0"] * (6 - len(fields)) + fields
    # Midnight may be written as hour 24.
    hours = {each % 24 for each in _values(hour, 0, 23, also=24)}
    minutes, seconds, months = (
        _values(minute, 0, 59),
        _values(second, 0, 59),
        _values(_numbered(month, _MONTHS, 1), 1, 12),
    )
    tests = list(filter(None, (_day_test(day), _weekday_test(_numbered(weekday, WEEKDAYS, 0)))))
    combine = any if tests and "&" not in text else all
    return _Pattern(
        sorted(3600 * h + 60 * m + s for h in hours for m in minutes for s in seconds),
        lambda on: on.month in months and combine(test(on) for test in tests),
    )


def _day_test(field: str) -> _DayTest | None:
    """None where the field leaves the choice to the other day field."""
    items = re.sub("last|l", "-1", field).split(",")
    if not {"*", "*/1", "/1", "1/1", "1-31", "1-31/1"}.isdisjoint(items):
        return None
    from_end = {int(item) for item in items if re.fullmatch(r"-\d\d?", item)}
    days = {day for item in items if not re.fullmatch(r"-\d\d?", item) for day in _values(item, 1, 31)}
    return lambda on: on.day in days or _from_month_end(on) in from_end


def _weekday_test(field: str) -> _DayTest | None:
    if field == "*":
        return None
    weekdays: set[int] = set()
    in_weeks: set[tuple[int, int]] = set()
    for item in field.split(","):
        if nth := re.fullmatch(r"([0-7])#(-?[1-5]|last|l)", item):
            in_weeks.add((int(nth[1]) % 7, -1 if nth[2][0] == "l" else int(nth[2])))
        elif re.fullmatch(r"[0-7](?:-[0-7])?", item):
            first, last = int(item[0]), int(item[-1])
            weekdays |= {each % 7 for each in range(first, last + 7 * (first > last) + 1)}
        elif re.fullmatch(r"\*/[1-6]", item):
            weekdays |= _values(item, 0, 6)
        else:
            # Such as alternate weeks, which are counted from a day that the application may set.
            raise _unknown(item)

    def has(on: date) -> bool:
        weekday, weeks = on.isoweekday() % 7, ((on.day + 6) // 7, _from_month_end(on) // 7)
        return weekday in weekdays or any((weekday, week) in in_weeks for week in weeks)

    return has


def _values(field: str, low: int, high: int, also: int | None = None) -> set[int]:
    values: set[int] = set()
    for item in field.split(","):
        if not (span := item and _RANGE.fullmatch(item)):
            raise _unknown(item)
        first = int(span[1] or low)
        last = int(span[2] or (high if span[3] or not span[1] else first))
        if not all(low <= each <= high or each == also for each in (first, last)) or first > max(high, last):
            raise _unknown(item)
        # A range may wrap round, as 22-2 does.
        spanned = [*range(first, last + 1)] or [*range(first, high + 1), *range(low, last + 1)]
        values.update(spanned[:: int(span[3] or 1)])
    return values


def _numbered(field: str, names: Sequence[str], first: int) -> str:
    for number, name in enumerate(names, first):
        field = field.replace(name[:3], str(number))
    return field


def _from_month_end(day: date) -> int:
    """-1 on a month's last day."""
    return day.day - monthrange(day.year, day.month)[1] - 1


def _second_of_day(wall: datetime) -> int:
    return 3600 * wall.hour + 60 * wall.minute + wall.second


def _unknown(text: str) -> UnjudgeableScheduleError:
    return UnjudgeableScheduleError(f'"{prose.name(text)}" is a form we cannot step')
