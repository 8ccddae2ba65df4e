"""Finds the stretch of a queue's finished jobs in which some mishap was too common to be chance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

from queue_doctor.model.runs import Run

_SHARES_TRIED = (0.05, 0.15, 0.4, 0.9)
_LOWEST_USUAL_SHARE = 0.007
_BEYOND_CHANCE = 13
"""The logarithm of the odds against the usual share: about half a million to one."""
_CLEARLY_OVER = 4
"""The same for the runs since, against the share in the stretch."""
_QUIET_SECONDS = 600


@dataclass(frozen=True)
class Streak:
    runs: Sequence[Run]
    """From its first mishap to its last."""
    sampled: int
    jobs: int
    """These two count the mishaps."""
    ongoing: bool
    is_outlived: bool
    """Whether enough has finished since to show that it is over. In a queue that rests, it may be neither."""

    @property
    def share(self) -> float:
        return self.jobs / sum(run.weight for run in self.runs)

    @property
    def seconds(self) -> float:
        return self.runs[-1].finished_at - self.runs[0].finished_at


def worst_streak(
    runs: Sequence[Run], is_mishap: Callable[[Run], bool], usual_share: float, now: datetime
) -> Streak | None:
    """The stretch that a higher share explains best, unless a later one is still going on."""
    marks, usual = [*map(is_mishap, runs)], max(usual_share, _LOWEST_USUAL_SHARE)
    best = latest = (float(_BEYOND_CHANCE), 0, 0)
    for share in (each for each in _SHARES_TRIED if each > usual and any(marks)):
        for_it, against_it = math.log(share / usual), math.log((1 - share) / (1 - usual))
        odds, first, peak = 0.0, 0, (0.0, 0, 0)
        for place, is_marked in enumerate(marks):
            odds += for_it if is_marked else against_it
            if odds <= 0:
                odds, first, peak = 0, place + 1, (0.0, 0, 0)
            peak = max(peak, (odds, first, place + 1))
            best = max(best, peak)
        latest = max(latest, peak)
    streaks = [_streak(runs, marks, first, end, now) for _, first, end in (latest, best) if end]
    return next((each for each in streaks if not each.is_outlived), streaks[-1] if streaks else None)


def _streak(runs: Sequence[Run], marks: Sequence[bool], first: int, end: int, now: datetime) -> Streak:
    sampled, quiet = sum(marks[first:end]), now.timestamp() - runs[end - 1].finished_at
    jobs = sum(run.weight for run, is_marked in zip(runs[first:end], marks[first:end], strict=True) if is_marked)
    is_outlived = (len(runs) - end) * -math.log(1 - min(0.9, sampled / (end - first))) >= _CLEARLY_OVER
    gap = (runs[end - 1].finished_at - runs[first].finished_at) / sampled
    is_over = (is_outlived and 3 * quiet > _QUIET_SECONDS) or quiet > max(_QUIET_SECONDS, 5 * gap)
    return Streak(runs[first:end], sampled, round(jobs), not is_over, is_outlived and is_over)
