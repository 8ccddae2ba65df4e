"""Cron as the `cron-parser` package reads it, stepped by croniter.

The two disagree on ranges such as `9-9`, on `5L`, on short expressions and on when the two day fields
combine. So each field is spelt out as a plain list, on which they agree.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo

from croniter import CroniterBadDateError, CroniterError, croniter

from queue_doctor.schedules.base import SECOND, InvalidScheduleError, UnjudgeableScheduleError, ZonedTimetable
from queue_doctor.text import prose

_ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@hourly": "0 * * * *",
    "@minutely": "* * * * *",
    "@secondly": "* * * * * *",
    "@weekdays": "0 0 * * 1-5",
    "@weekends": "0 0 * * 0,6",
}
_RANGE = re.compile(r"(?:[*?]|(\d{1,9})(?:-(\d{1,9}))?)(?:/(\d{1,9}))?", re.A)


@dataclass(frozen=True)
class _Field:
    title: str
    low: int
    high: int
    names: str = ""


_SECONDS = _Field("second", 0, 59)
_DAY = _Field("day of month", 1, 31)
_WEEKDAY = _Field("day of week", 0, 7, "sun mon tue wed thu fri sat")
_MONTH = _Field("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec")
_FIELDS = (_SECONDS, _Field("minute", 0, 59), _Field("hour", 0, 23), _DAY, _MONTH, _WEEKDAY)


class Cron(ZonedTimetable):
    def __init__(self, expression: str, zone: tzinfo) -> None:
        super().__init__(zone)
        typed = _ALIASES.get(expression, expression).lower().split()
        if len(typed) > len(_FIELDS):
            raise InvalidScheduleError(f"its cron has {len(typed)} fields, and five or six are expected")
        if len(typed) < 4:
            for text, field in zip(reversed(typed), reversed(_FIELDS), strict=False):
                _spell_out(text, field)
            raise UnjudgeableScheduleError(f"its cron has only {prose.plural(len(typed), 'field')}")
        typed = ["0", "*"][: len(_FIELDS) - len(typed)] + typed
        second, minute, hour, day, month, weekday = map(_spell_out, typed, _FIELDS)
        # Where both day fields are given, either may match.
        days = [(item, "*") for item in day if day != ["*"]] + [("*", item) for item in weekday if weekday != ["*"]]
        self._every_hour = hour == day == month == weekday == ["*"]
        # croniter takes the seconds last.
        self._alternatives = [
            f"{minute[0]} {hour[0]} {day_item} {month[0]} {weekday_item} {second[0]}"
            for day_item, weekday_item in days or [("*", "*")]
        ]

    def _zone_at(self, moment: datetime) -> tzinfo:
        # A schedule that fires in every hour carries on through a change of clocks.
        if self._every_hour:
            return timezone(moment.astimezone(self._zone).utcoffset() or timedelta())
        return self._zone

    def _wall_tick_at_or_before(self, wall: datetime) -> datetime | None:
        return max(self._step(wall + SECOND, backwards=True), default=None)

    def _wall_tick_after(self, wall: datetime) -> datetime | None:
        return min(self._step(wall, backwards=False), default=None)

    def _step(self, wall: datetime, *, backwards: bool) -> list[datetime]:
        ticks = []
        for alternative in self._alternatives:
            try:
                # A bad date is one that never comes, such as 30 February.
                with suppress(CroniterBadDateError):
                    steps = croniter(alternative, wall)
                    ticks.append(steps.get_prev(datetime) if backwards else steps.get_next(datetime))
            except CroniterError:
                raise UnjudgeableScheduleError("its cron combines fields in a way we cannot step") from None
        return ticks


def _spell_out(text: str, field: _Field) -> list[str]:
    """Alternatives in croniter's dialect. Only a day field with `L` or `#` in it has more than one."""
    if text in ("*", "?"):
        return ["*"]
    invalid = InvalidScheduleError(f'"{prose.name(text)}" is not a valid {field.title} in a cron')
    for number, name in enumerate(field.names.split(), field.low):
        text = text.replace(name, str(number))
    values: set[int] = set()
    special = []
    for item in text.split(","):
        if re.fullmatch(r"h(?:\(\d+-\d+\))?(?:/\d+)?", item):
            raise UnjudgeableScheduleError("H in its cron picks a new random time at every pass")
        if field is _DAY and item == "l":
            special.append("L")
        elif field is _WEEKDAY and (rare := re.fullmatch(r"([0-7])(?:l|#([1-5]))", item)):
            weekday = int(rare[1]) % 7
            special.append(f"{weekday}#{rare[2]}" if rare[2] else f"L{weekday}")
        elif span := _RANGE.fullmatch(item):
            first = int(span[1] or field.low)
            last = int(span[2] or (field.high if span[3] or not span[1] else first))
            step = int(span[3] or 1)
            if not (field.low <= first <= last <= field.high and step):
                raise invalid
            values.update(value % 7 if field is _WEEKDAY else value for value in range(first, last + 1, step))
        elif re.fullmatch(r"[\d*?l/-]*[*?l][\d*?l/-]*", item):
            raise UnjudgeableScheduleError(f'"{prose.name(item)}" in its cron is a form we cannot step')
        else:
            raise invalid
    return ([",".join(map(str, sorted(values)))] if values else []) + special
