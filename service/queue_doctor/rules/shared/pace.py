"""Whether a backlog is growing or shrinking, and how fast."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile

from queue_doctor.model.backlog import Backlogs, Hold, QueueBacklog
from queue_doctor.model.queues import settings_of
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.storage import LapsingWork
from queue_doctor.model.traffic import RECENT_PERIODS, Period, Traffic

_CLEAR_EXCESS = 1.1
_TIME_TO_POLL = timedelta(minutes=2)


@dataclass(frozen=True)
class Trend:
    growth_per_minute: float
    is_growing: bool
    since: datetime
    recent: Period | None = None
    """None where finished jobs are not on record, so that only the backlog's size could be compared."""
    before: Period | None = None
    """The latest period in which the queue kept up."""

    def seconds_to_drain(self, due: int) -> float | None:
        return 60 * due / -self.growth_per_minute if self.growth_per_minute < 0 else None


def trend_of(backlog: QueueBacklog, snapshot: Snapshot) -> Trend | None:
    traffic = snapshot.get(Traffic)
    pace = traffic.by_queue.get(backlog.queue) if traffic and not backlog.group else None
    if pace and len(pace.periods) >= RECENT_PERIODS:
        return _from_history(backlog, pace.periods)
    return _from_two_readings(backlog, snapshot)


def _from_history(backlog: QueueBacklog, periods: Sequence[Period]) -> Trend:
    recent = joined(periods[-RECENT_PERIODS:])
    losing = list(takewhile(lambda period: period.arrived > _CLEAR_EXCESS * period.finished, reversed(periods)))
    earlier = periods[: len(periods) - len(losing)]
    is_moving = periods[-1].finished > 0 or (recent.finished > 0 and backlog.running > 0)
    # The load that made a backlog says nothing about how fast it is now being worked off.
    latest = recent if losing else periods[-1]
    return Trend(
        growth_per_minute=60 * (latest.arrived - latest.finished) / latest.seconds,
        is_growing=is_moving and len(losing) >= RECENT_PERIODS,
        since=min(losing[-1].end, backlog.oldest_due_at) if losing else backlog.oldest_due_at,
        recent=recent,
        before=next((period for period in reversed(earlier) if period.finished), None),
    )


def has_moved_on(backlog: QueueBacklog, snapshot: Snapshot) -> bool:
    """Whether due work has gone since the earlier reading: the only sign of a consumer that leaves no record."""
    before = _as_it_was(backlog, snapshot)
    if not before or _may_have_lapsed(before, snapshot):
        return False
    # Jobs that are sent together share one date, so a consumer can be at work for long within it.
    return backlog.oldest_due_at > before.oldest_due_at or backlog.due < before.due


def keeps_pace(backlog: QueueBacklog, snapshot: Snapshot) -> bool:
    """Whether it is being worked off, and its wait is not clearly longer than at the earlier reading."""
    earlier, before = snapshot.earlier, _as_it_was(backlog, snapshot)
    if not earlier or not before or not has_moved_on(backlog, snapshot):
        return False
    return _CLEAR_EXCESS * (backlog.oldest_due_at - before.oldest_due_at) >= snapshot.now - earlier.now


def was_just_resumed(backlog: QueueBacklog, snapshot: Snapshot) -> bool:
    """Whether a pause has only just ended, so that its workers may not have polled yet."""
    return backlog.hold is not Hold.PAUSED and pause_just_ended(backlog.queue, snapshot, backlog.group)


def pause_just_ended(name: str, snapshot: Snapshot, group: str | None = None) -> bool:
    """Goes by the queue's own record, or else by the earlier reading."""
    queue, earlier = settings_of(snapshot, name), snapshot.get_earlier(Backlogs)
    if queue and queue.resumed_at and snapshot.now - queue.resumed_at <= _TIME_TO_POLL:
        return True
    return any(each.group == group and each.hold is Hold.PAUSED for each in (earlier.of_queue(name) if earlier else ()))


def _as_it_was(backlog: QueueBacklog, snapshot: Snapshot) -> QueueBacklog | None:
    earlier = snapshot.get_earlier(Backlogs)
    backlogs = earlier.of_queue(backlog.queue) if earlier else ()
    return next((each for each in backlogs if each.group == backlog.group), None)


def _may_have_lapsed(before: QueueBacklog, snapshot: Snapshot) -> bool:
    """Whether retention could have deleted what was its oldest work."""
    queue = settings_of(snapshot, before.queue)
    kept = queue.keep_waiting_seconds if queue else None
    if kept and (snapshot.now - before.oldest_due_at).total_seconds() >= kept:
        return True
    # Work can have a limit of its own, or have used up some of it before it became due.
    lapsing = snapshot.get_earlier(LapsingWork)
    backlogs = snapshot.get_earlier(Backlogs)
    if not lapsing or not backlogs:
        return False
    # The first deletion is that of the slowest group. Another is safe for as long as it is ahead of that one.
    lead = before.oldest_due_at - min(backlog.oldest_due_at for backlog in backlogs.of_queue(before.queue))
    return any(each.queue == before.queue and snapshot.now - each.first_deletion_at >= lead for each in lapsing.groups)


def _from_two_readings(backlog: QueueBacklog, snapshot: Snapshot) -> Trend | None:
    earlier, before = snapshot.earlier, _as_it_was(backlog, snapshot)
    if not earlier or not before:
        return None
    elapsed, advance = snapshot.now - earlier.now, backlog.oldest_due_at - before.oldest_due_at
    return Trend(
        growth_per_minute=60 * (backlog.due - before.due) / elapsed.total_seconds(),
        is_growing=backlog.due > before.due and has_moved_on(backlog, snapshot) and _CLEAR_EXCESS * advance < elapsed,
        since=before.oldest_due_at,
    )


def joined(periods: Sequence[Period]) -> Period:
    busy = [period.busy_seconds for period in periods if period.busy_seconds is not None]
    return Period(
        periods[0].start,
        periods[-1].end,
        sum(period.arrived for period in periods),
        sum(period.finished for period in periods),
        sum(busy) if busy else None,
    )
