"""Turns ticks on a wall clock into moments, across daylight-saving changes."""

import re
from abc import ABC, abstractmethod
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from dateutil.tz import datetime_exists

from queue_doctor.text import prose

SECOND = timedelta(seconds=1)
_OFFSET = re.compile(r"(?:UTC)?([+-])([01]?\d)(?::?([0-5]\d))?", re.I)
# Names that Node may know and the IANA database does not.
_NODE_ONLY_ZONE = re.compile(r"[a-z]{3}|systemv/.*|local|system|default", re.I)


class InvalidScheduleError(Exception):
    """The queue library cannot run it either. The message completes "because ..."."""


class UnjudgeableScheduleError(Exception):
    """The queue library may well run it, but we cannot tell when. The message completes "because ..."."""


class Timetable(ABC):
    @abstractmethod
    def at_or_before(self, moment: datetime) -> datetime | None: ...

    @abstractmethod
    def after(self, moment: datetime) -> datetime | None: ...


class ZonedTimetable(Timetable):
    """A tick in the hour that spring skips never happens. In the hour that autumn repeats, only the first
    is owed: some library versions fire the second too, and we must not expect it of the others."""

    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone

    @abstractmethod
    def _wall_tick_at_or_before(self, wall: datetime) -> datetime | None: ...

    @abstractmethod
    def _wall_tick_after(self, wall: datetime) -> datetime | None: ...

    def _zone_at(self, moment: datetime) -> tzinfo:
        return self._zone

    def at_or_before(self, moment: datetime) -> datetime | None:
        zone = self._zone_at(moment)
        wall = _wall(moment, zone)
        while tick := self._wall_tick_at_or_before(wall):
            if datetime_exists(tick, zone):
                return tick.replace(tzinfo=zone).astimezone(UTC)
            wall = tick - SECOND
        return None

    def after(self, moment: datetime) -> datetime | None:
        zone = self._zone_at(moment)
        wall = _wall(moment, zone)
        while tick := self._wall_tick_after(wall):
            found = tick.replace(tzinfo=zone).astimezone(UTC)
            if found > moment and datetime_exists(tick, zone):
                return found
            wall = tick
        return None


def _wall(moment: datetime, zone: tzinfo) -> datetime:
    return moment.astimezone(zone).replace(tzinfo=None, microsecond=0, fold=0)


def find_zone(name: str) -> tzinfo:
    if known := _zones_by_lowercase_name().get(name.lower()):
        return ZoneInfo(known)
    if offset := _OFFSET.fullmatch(name):
        span = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-span if offset[1] == "-" else span)
    problem = f'"{prose.name(name)}" is not an IANA time zone, such as Europe/Berlin'
    raise (UnjudgeableScheduleError if _NODE_ONLY_ZONE.fullmatch(name) else InvalidScheduleError)(problem)


@cache
def _zones_by_lowercase_name() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}
