"""RFC 5545 recurrence rules, stepped by dateutil."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from itertools import takewhile

from dateutil.rrule import rrulestr

from queue_doctor.schedules.base import InvalidScheduleError, UnjudgeableScheduleError, ZonedTimetable, find_zone

_DEFAULT_START = "19700101T000000"
_PERIOD_SECONDS = {"SECONDLY": 1, "MINUTELY": 60, "HOURLY": 3600, "DAILY": 86400, "WEEKLY": 604800}
_FREQUENCIES = {*_PERIOD_SECONDS, "MONTHLY", "YEARLY"}
_LINE = re.compile(r"([a-z]+)((?:;[^:]*)?):(.*)", re.I)
_MOST_STEPS = 100_000


class Recurrence(ZonedTimetable):
    def __init__(self, expression: str, zone: tzinfo) -> None:
        lines = _lines(expression)
        rule = next((value for name, _, value in lines if name == "RRULE"), "")
        self._parts = dict(part.partition("=")[::2] for part in rule.upper().split(";") if part and part[:2] != "X-")
        if self._parts.get("FREQ") not in _FREQUENCIES:
            raise InvalidScheduleError("its recurrence rule has no valid FREQ")
        start = next((line for line in lines if line[0] == "DTSTART"), ("", "", _DEFAULT_START))
        super().__init__(_zone_of(start[1], start[2], zone))
        try:
            self._start = self._wall(start[1], start[2])
            self._added = self._dates(lines, "RDATE")
            self._removed = self._dates(lines, "EXDATE")
            until = self._parts.pop("UNTIL", None)
            if until and "T" not in until:
                until += "T235959"
            self._until = self._wall("", until) if until else None
            interval = int(self._parts.get("INTERVAL", 1))
            if interval < 1:
                raise InvalidScheduleError("its recurrence rule has an INTERVAL below 1")
            self._period = timedelta(seconds=_PERIOD_SECONDS.get(self._parts["FREQ"], 0) * interval)
            self._rule = ";".join(f"{name}={value}" for name, value in self._parts.items())
            rrulestr(self._rule, dtstart=self._start)
        except (ValueError, OverflowError):
            raise UnjudgeableScheduleError("its recurrence rule uses a form we cannot step") from None

    def _wall_tick_at_or_before(self, wall: datetime) -> datetime | None:
        added = [date for date in self._added - self._removed if date <= wall]
        wall = min(wall, self._until or wall)
        origin = self._origin_seen_from(wall)
        # dateutil only steps forwards, so look back ever further until a tick turns up.
        look_back = self._period
        while True:
            earliest = wall - min(look_back, max(wall - origin, timedelta()))
            latest = max(takewhile(lambda tick: tick <= wall, self._ticks(origin, earliest)), default=None)
            if latest or earliest <= origin or not self._can_skip_ahead:
                return self._in_phase(max(filter(None, [latest, *added]), default=None), origin)
            look_back *= 8

    def _wall_tick_after(self, wall: datetime) -> datetime | None:
        added = [date for date in self._added - self._removed if date > wall]
        origin = self._origin_seen_from(max(wall, self._start))
        following = next((tick for tick in self._ticks(origin, wall) if tick > wall), None)
        return self._in_phase(min(filter(None, [following, *added]), default=None), origin)

    @property
    def _can_skip_ahead(self) -> bool:
        return bool(self._period) and "COUNT" not in self._parts

    def _origin_seen_from(self, wall: datetime) -> datetime:
        """Rules finer than a day count elapsed time, so a change of clocks shifts them on the wall."""
        if self._parts["FREQ"] not in ("SECONDLY", "MINUTELY", "HOURLY"):
            return self._start
        clocks = timezone(wall.replace(tzinfo=self._zone).utcoffset() or timedelta())
        return self._start.replace(tzinfo=self._zone).astimezone(clocks).replace(tzinfo=None)

    def _in_phase(self, tick: datetime | None, origin: datetime) -> datetime | None:
        if tick and self._period and (self._origin_seen_from(tick) - origin) % self._period:
            raise UnjudgeableScheduleError("a change of clocks is shifting its interval")
        return tick

    def _ticks(self, origin: datetime, earliest: datetime) -> Iterator[datetime]:
        """Skips whole periods towards `earliest`, rather than walk every minute since 1970."""
        skipped = max(0, (earliest - origin) // self._period - 1) if self._can_skip_ahead else 0
        start = origin + skipped * self._period
        # dateutil counts BYSETPOS from the start, not from the beginning of its period.
        trusted_from = start + self._period if skipped else start
        try:
            for steps, tick in enumerate(rrulestr(self._rule, dtstart=start)):
                if steps > _MOST_STEPS:
                    raise UnjudgeableScheduleError("its recurrence rule takes too many steps to follow")
                if self._until and tick > self._until:
                    return
                if tick >= trusted_from and tick not in self._removed:
                    yield tick
        except (ValueError, IndexError, OverflowError):
            raise UnjudgeableScheduleError("its recurrence rule uses a form we cannot step") from None

    def _dates(self, lines: list[tuple[str, str, str]], wanted: str) -> set[datetime]:
        listed = ((options, values) for name, options, values in lines if name == wanted)
        return {self._wall(options, value) for options, values in listed for value in values.split(",")}

    def _wall(self, options: str, value: str) -> datetime:
        written = datetime.fromisoformat(value).replace(tzinfo=_zone_of(options, value, self._zone))
        return written.astimezone(self._zone).replace(tzinfo=None)


def _lines(expression: str) -> list[tuple[str, str, str]]:
    """Name, options and value of each line. A line with no name is the rule itself."""
    lines = []
    for text in filter(None, map(str.strip, re.sub(r"\r?\n[ \t]", "", expression).splitlines())):
        named = _LINE.fullmatch(text)
        lines.append((named[1].upper(), named[2], named[3]) if named else ("RRULE", "", text))
    return lines


def _zone_of(options: str, value: str, default: tzinfo) -> tzinfo:
    if value.upper().endswith("Z"):
        return UTC
    named = re.search(r'TZID="?([^;"]+)', options, re.I)
    return find_zone(named[1]) if named else default
