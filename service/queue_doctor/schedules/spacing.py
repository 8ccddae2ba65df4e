"""When a schedule's next tick is due, going by nothing but its past ticks."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median_low

from queue_doctor.schedules.zones import clocks_change_between

FEWEST_TICKS = 3
_HOUR, _WEEK = timedelta(hours=1), timedelta(weeks=1)
_FRIDAY = 4


@dataclass(frozen=True)
class PastTicks:
    latest: Sequence[datetime]
    """The newest first, with none left out between them."""
    rest_a_day_before: timedelta | None = None
    """How long the next tick took to come at the same time on the day before. None if the record is shorter."""
    rest_a_week_before: timedelta | None = None


def next_tick(past: PastTicks) -> datetime | None:
    """The latest moment at which it would come, or None with too few ticks to tell."""
    if len(past.latest) < FEWEST_TICKS:
        return None
    last, gaps = past.latest[0], [later - earlier for later, earlier in pairwise(past.latest)]
    if past.rest_a_week_before is not None:
        # Nights and weekends come round again, whereas an earlier outage must not excuse this one.
        rest = max(past.rest_a_week_before, median_low(gaps))
    else:
        rest = max(*gaps, past.rest_a_day_before or timedelta())
        # With no weekend on record, it may run on weekdays alone.
        if last.weekday() == _FRIDAY < (last + rest).weekday():
            rest += timedelta(days=2)
    return last + rest + _HOUR * (rest > _HOUR and clocks_change_between(last - _WEEK, last + rest))
