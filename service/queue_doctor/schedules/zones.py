"""Every way in which a wall clock can run, for a schedule whose zone is not on record."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, available_timezones

from queue_doctor.schedules.base import Timetable


@lru_cache(maxsize=4)
def distinct_zones(year: int) -> Sequence[tzinfo]:
    """One of each group of zones whose clocks agree throughout that year."""
    weeks = [datetime(year, 1, 1, tzinfo=UTC) + timedelta(weeks=week) for week in range(53)]
    zones = map(ZoneInfo, sorted(available_timezones()))
    return list({tuple(at.astimezone(zone).utcoffset() for at in weeks): zone for zone in zones}.values())


def clocks_change_between(start: datetime, end: datetime) -> bool:
    """Anywhere in the world."""
    return any(
        start.astimezone(zone).utcoffset() != end.astimezone(zone).utcoffset() for zone in distinct_zones(end.year)
    )


class InAnyZone(Timetable):
    """One schedule in each zone that it may be meant for. A tick is owed only once it is owed in all of them."""

    def __init__(self, timetables: Sequence[Timetable]) -> None:
        self._timetables = timetables

    def at_or_before(self, moment: datetime) -> datetime | None:
        return min(filter(None, (each.at_or_before(moment) for each in self._timetables)), default=None)

    def after(self, moment: datetime) -> datetime | None:
        return max(filter(None, (each.after(moment) for each in self._timetables)), default=None)
