import asyncio
from collections.abc import Sequence
from dataclasses import replace

from queue_doctor.diagnosis.history.timeline import Question, read_timeline
from queue_doctor.diagnosis.view import View
from queue_doctor.model.events import Event, EventKind, Timeline, TimelineEvent
from queue_doctor.model.report import Unread
from queue_doctor.model.snapshot import DEFAULT_WINDOW, Cause, Unavailable
from queue_doctor.tools.arguments import Limit, WindowArguments
from queue_doctor.tools.fitting import largest_that_fits, left_out
from queue_doctor.tools.listing import bounded
from queue_doctor.tools.tool import Context, tool


class TimelineArguments(WindowArguments):
    limit: Limit = 50


@tool("Timeline", route="timeline")
async def timeline(context: Context, arguments: TimelineArguments) -> Timeline:
    """What happened, in order: findings that began, worsened and ended, signs that were far from their usual, changed
    queue settings, workers that came and went, and actions taken here. Use it for "what happened last night?"."""
    doctor, view = context.doctor, View(context.scope, arguments.queue)
    # Only a diagnosis of the default window is recorded, and so brings the history up to date.
    windows = sorted({DEFAULT_WINDOW, max(arguments.window, DEFAULT_WINDOW)})
    *_, examination = await asyncio.gather(*(doctor.examine(window, arguments.source) for window in windows))
    judgements, start = examination.judgements, examination.now - arguments.window
    view.require_queue((each.snapshot for each in judgements), saw_every_source=not examination.obstacles)
    question = Question(start, arguments.source, view, context.cap(arguments.limit))
    events, total = await asyncio.to_thread(read_timeline, doctor.history.store, judgements, question, doctor.tuning)
    unread = [
        *(
            Unread(source=each.source, cause=Unavailable.because_of(each.error).cause, reason=str(each.error))
            for each in examination.obstacles
        ),
        *(
            Unread(source=each.source.name, cause=Cause.FAILED, reason=reason)
            for each in judgements
            for reason in each.snapshot.failed_reads[:1]
        ),
        *(
            Unread(source=None, cause=Cause.FAILED, reason=reason)
            for reason in filter(None, [doctor.history.store.problem])
        ),
    ]
    watched_since = await asyncio.to_thread(doctor.history.watched_since, arguments.source, examination.now)

    def answer_of(count: int) -> Timeline:
        return Timeline(
            checked_at=examination.now,
            events=_in_order(events[:count]),
            watched_since=watched_since,
            complete=not unread,
            unchecked=bounded(unread),
            left_out=left_out(
                {"events": total - len(events[:count])}, "Pass queue, fewer windowHours or a higher limit."
            ),
        )

    return largest_that_fits(answer_of, context.cap(arguments.limit), context.budget_for(arguments))


def _in_order(events: Sequence[Event]) -> list[TimelineEvent]:
    # A cause may lie in a queue that the caller cannot see.
    shown = {each.finding_id for each in events}
    told = (each if each.cause_id in shown else replace(each, cause_id=None) for each in events)
    return [
        TimelineEvent(**{name: getattr(each, name) for name in TimelineEvent.model_fields})
        for each in sorted(told, key=lambda each: (each.at, list(EventKind).index(each.kind)))
    ]
