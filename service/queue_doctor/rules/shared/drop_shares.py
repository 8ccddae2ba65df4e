"""Finds the point from which nearly all adds were dropped, where earlier ones were stored."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from typing import Self

from queue_doctor.model.dropped import AddPeriod

_NEARLY_ALL = 0.9
_HIGHEST_USUAL = 0.6
"""Above this, dropping is how the queue works: a poller or a debounce drops everything through any quiet hour."""
_FEWEST_ADDS = 5
_FEWEST_MISSING = 3
_MORE = 1.5
_STORED_WEIGHT = 3
"""A period belongs to the trouble if it dropped more than this many adds for each that it stored."""


@dataclass(frozen=True)
class Adds:
    stored: int
    dropped: int
    held: int
    first_at: datetime
    last_at: datetime

    @classmethod
    def of(cls, periods: Sequence["AddPeriod | Adds"]) -> Self:
        return cls(
            sum(each.stored for each in periods),
            sum(each.dropped for each in periods),
            sum(each.held for each in periods),
            min(each.first_at for each in periods),
            max(each.last_at for each in periods),
        )

    @property
    def share(self) -> float:
        return self.dropped / (self.stored + self.dropped)

    @property
    def seconds(self) -> float:
        return (self.last_at - self.first_at).total_seconds()


@dataclass(frozen=True)
class Shift:
    now: Adds
    usual: Adds


def find_shift(periods: Iterable[AddPeriod], patience: float) -> Shift | None:
    """None unless it has lasted for `patience` seconds, and the jobs that it was dropped for are still in the way."""
    by_place: dict[int, list[AddPeriod]] = defaultdict(list)
    for period in periods:
        by_place[period.place].append(period)
    latest_first = [Adds.of(by_place[place]) for place in sorted(by_place)]
    scores = list(accumulate(each.dropped - _STORED_WEIGHT * each.stored for each in latest_first))
    split = scores.index(max(scores)) + 1
    recent, earlier = latest_first[:split], latest_first[split:]
    if not earlier or _has_ended(recent):
        return None
    now, usual = Adds.of(recent), Adds.of(earlier)
    is_lasting = now.share >= _NEARLY_ALL and now.dropped >= _FEWEST_ADDS and now.seconds >= patience
    # One batch that is then added again and again has no usual.
    is_unusual = usual.share <= _HIGHEST_USUAL and usual.stored >= _FEWEST_ADDS and usual.seconds >= patience
    if not (is_lasting and is_unusual and 2 * now.held >= now.dropped):
        return None
    # The share also rises in a replay of old work, when as much is stored as ever, and in a lull, when no more is
    # dropped than ever.
    scale = now.seconds / usual.seconds
    stores_less = usual.stored * scale >= max(_FEWEST_MISSING, 2 * now.stored)
    drops_more = now.dropped >= _MORE * usual.dropped * scale
    return Shift(now, usual) if stores_less and drops_more else None


def _has_ended(latest_first: Sequence[Adds]) -> bool:
    """Whether the last few adds were mostly stored, which hours of drops would outweigh for a long time."""
    sums = accumulate(latest_first, lambda later, each: Adds.of([later, each]))
    last_few = next((each for each in sums if each.stored + each.dropped >= _FEWEST_ADDS), None)
    return last_few is not None and last_few.share < _HIGHEST_USUAL
