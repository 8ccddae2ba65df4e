"""When a schedule is due, stepped as its queue library steps it."""

from datetime import datetime
from functools import lru_cache

from queue_doctor.schedules.base import InvalidScheduleError, Timetable, UnjudgeableScheduleError, find_zone
from queue_doctor.schedules.cron import Cron
from queue_doctor.schedules.fugit import fugit_timetable
from queue_doctor.schedules.recurrence import Recurrence

__all__ = ["InvalidScheduleError", "Timetable", "UnjudgeableScheduleError", "timetable"]

_LONGEST_EXPRESSION = 10_000


@lru_cache(maxsize=1024)
def timetable(kind: str, expression: str, zone: str, past_ticks: tuple[datetime, ...] = ()) -> Timetable:
    """Fugit's zone is in its expression, or else is worked out from the past ticks, which come newest first."""
    if len(expression) > _LONGEST_EXPRESSION:
        raise UnjudgeableScheduleError(f"its expression is longer than {_LONGEST_EXPRESSION:,} characters")
    if kind == "fugit":
        return fugit_timetable(expression, past_ticks)
    return (Recurrence if kind == "rrule" else Cron)(expression, find_zone(zone))
