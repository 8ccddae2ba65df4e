"""Gathers one list from several sources, of which some may be unreadable."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import cast

from queue_doctor.diagnosis.sources import Source, UnreadableSource
from queue_doctor.diagnosis.view import View
from queue_doctor.model.errors import ReadError, UnsupportedError
from queue_doctor.model.job import Job
from queue_doctor.model.queues import JobCounts, Queues, queues_missing_from
from queue_doctor.model.report import Unread
from queue_doctor.model.snapshot import DEFAULT_WINDOW, Section, Snapshot, Unavailable
from queue_doctor.model.wire import LeftOut, Output, Time
from queue_doctor.text import prose
from queue_doctor.text.untrusted import excerpt_json, shorten
from queue_doctor.tools.arguments import QueueArguments
from queue_doctor.tools.tool import Context

_MOST_UNREAD = 8
_LONGEST_REASON = 500


class Listing(Output):
    checked_at: Time
    total: int
    """How many there are, listed or not."""
    truncated: bool
    complete: bool
    """False when something could not be read, so that there may be more."""
    unchecked: list[Unread]
    """Sources that could not be read, or that keep no such data."""
    left_out: LeftOut = None


class SourceReads:
    def __init__(self, view: View, now: datetime, obstacles: Collection[UnreadableSource]) -> None:
        self.view = view
        self.now = now
        self.snapshots: list[tuple[Source, Snapshot]] = []
        self.obstacles = list(obstacles)
        self._unable: list[UnreadableSource] = []
        self.has_read = False

    @contextmanager
    def reading(self, source: Source) -> Iterator[None]:
        """A read that fails inside costs only this source."""
        try:
            yield
            self.has_read = True
        except UnsupportedError as error:
            self._unable.append(
                UnreadableSource(source.name, UnsupportedError(f"{source.name} ({source.backend.title}): {error}"))
            )
        except ReadError as error:
            self.obstacles.append(UnreadableSource(source.name, error))

    def queue_filter(self, snapshot: Snapshot) -> list[str] | None:
        """The queues to ask a backend for, or None for all."""
        if self.view.is_everything:
            return None
        if (gap := snapshot.gap(Queues)) and gap.is_failure and not self.view.queue:
            raise gap.as_error()
        return [self.view.queue] if self.view.queue else self.view.queues_in(snapshot)

    def require_a_read(self, *, every_source: bool = False) -> None:
        """An empty list must never stand in for "could not look"."""
        if self.obstacles and (every_source or not self.has_read):
            raise self.obstacles[0].error
        if self._unable and not self.has_read:
            raise self._unable[0].error

    def listing(self, total: int, listed_up_to: int, note: str | None = None) -> Listing:
        """`note` says what is left out."""
        self.require_a_read()
        gaps = [
            (obstacle.source, Unavailable.because_of(obstacle.error)) for obstacle in (*self.obstacles, *self._unable)
        ]
        unread = [Unread(source=source, cause=gap.cause, reason=gap.reason) for source, gap in gaps]
        return Listing(
            checked_at=self.now,
            total=total,
            truncated=listed_up_to < total or note is not None,
            complete=not self.obstacles,
            unchecked=bounded(unread),
            left_out=note,
        )


def bounded(unread: list[Unread]) -> list[Unread]:
    """Many unreadable sources must leave room for what the others hold, and still be counted."""
    if len(unread) <= _MOST_UNREAD:
        return unread
    listed = [
        each.model_copy(update={"reason": shorten(each.reason, _LONGEST_REASON)}) for each in unread[:_MOST_UNREAD]
    ]
    advice = "server_info names the sources. Pass source to see one's reason."
    return listed + [
        Unread(source=None, cause=cause, reason=f"{prose.plural(count, 'more source')} went unread. {advice}")
        for cause, count in Counter(each.cause for each in unread[_MOST_UNREAD:]).items()
    ]


async def gather(
    context: Context,
    arguments: QueueArguments,
    sections: Collection[type[Section]] = (),
    window: timedelta = DEFAULT_WINDOW,
) -> SourceReads:
    view = View(context.scope, arguments.queue)
    selection = await context.doctor.select(arguments.source)
    gathering = SourceReads(view, selection.now, selection.obstacles)
    for source in selection.sources:
        # A system with no table of queues is known only by its jobs.
        names = Queues if Queues in source.backend.sections else JobCounts
        wanted = {*sections} if view.is_everything else {*sections, names}
        snapshot = await context.doctor.snapshot(source, window, wanted)
        if snapshot.is_current:
            gathering.snapshots.append((source, snapshot))
            unread = queues_missing_from(snapshot, names, *sections)
            gaps = dict.fromkeys(gap for queue, gap in unread.items() if view.shows(queue))
            gathering.obstacles += [UnreadableSource(source.name, gap.as_error()) for gap in gaps]
        else:
            gathering.obstacles.append(UnreadableSource(source.name, snapshot.lag_gap().as_error()))
    view.require_queue((snapshot for _, snapshot in gathering.snapshots), saw_every_source=not gathering.obstacles)
    # A source that lacks the queue has nothing to say about it, not even that it cannot serve the tool.
    gathering.snapshots = (
        [pair for pair in gathering.snapshots if view.queues_in(pair[1]) or pair[1].failed_reads]
        if view.queue
        else gathering.snapshots
    )
    return gathering


_LONGEST_FIELD = 120


def headline(job: Job, context: Context) -> dict[str, str] | None:
    """A few telling fields of a job. They come from the payload, so they are hidden with it."""
    if not job.headline or context.doctor.settings.payloads == "hidden":
        return None
    return cast(dict[str, str], excerpt_json(dict(job.headline), budget=4 * _LONGEST_FIELD))
