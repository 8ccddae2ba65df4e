"""Two views of one judgement: every schedule, and those in trouble."""

import asyncio

from queue_doctor.model.schedules import Schedules
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.wire import Output, ShownId, Time
from queue_doctor.rules.missed_schedule import missed_schedule
from queue_doctor.rules.shared.missed_ticks import State, judge, scheduler_is_down
from queue_doctor.text import prose
from queue_doctor.tools.arguments import Limit, Offset, QueueArguments
from queue_doctor.tools.fitting import largest_that_fits, left_out
from queue_doctor.tools.listing import Listing, SourceReads, gather
from queue_doctor.tools.tool import Context, tool

_MOST_SCHEDULERS = 30


class ScheduleArguments(QueueArguments):
    limit: Limit = 50
    offset: Offset = 0


class ScheduleStatus(Output):
    source: str
    queue: str
    key: ShownId
    scheduler_id: ShownId
    """The key again, under the name that remove_job_scheduler takes it by."""
    kind: str
    """`cron`, `rrule`, `every`, or `fugit` for Rails."""
    cron: str
    timezone: str
    state: State
    last_fired_at: Time | None
    """Null where no firing is on record."""
    last_expected_at: Time | None
    next_expected_at: Time | None
    late_seconds: int | None
    """Since the first missed tick. Null where none was missed."""
    note: str | None


class Scheduler(Output):
    source: str
    running: bool
    last_pass_at: Time | None


class ScheduleList(Listing):
    schedules: list[ScheduleStatus]
    schedulers: list[Scheduler]
    """Stopped ones first."""
    next_offset: int | None
    """Null on the last page."""


class MissedSchedules(ScheduleList):
    unjudged: list[ScheduleStatus]
    """Neither missed nor known to be on time. Each one's note says why."""


@tool("Schedule status", route="schedules", needs_section=Schedules)
async def schedule_status(context: Context, arguments: ScheduleArguments) -> ScheduleList:
    """Every cron or RRULE schedule in the queue's own schedule table, per key: its expression, zone, last
    firing and next expected firing, and whether a scheduler is running. It includes all that missed_schedules lists.
    A firing only enqueues a job: list_jobs shows whether that ran, or whether one was sent by hand."""
    gathering, statuses, schedulers = await _read(context, arguments)

    def answer_of(count: int) -> ScheduleList:
        return _page(gathering, statuses, schedulers, arguments.offset, count)

    return largest_that_fits(answer_of, context.cap(arguments.limit), context.budget_for(arguments))


@tool("Missed schedules", route="missed-schedules", needs_section=Schedules)
async def missed_schedules(context: Context, arguments: ScheduleArguments) -> MissedSchedules:
    """Schedules whose last tick passed without a firing, or that cannot be parsed, most overdue first. Tells those
    that never fired from those that stopped."""
    gathering, statuses, schedulers = await _read(context, arguments)
    missed = [status for status in statuses if status.late_seconds is not None or status.state is State.INVALID]
    missed.sort(key=lambda status: -(status.late_seconds or 0))
    unjudged = [status for status in statuses if status.state is State.UNKNOWN]

    def answer_of(count: int) -> MissedSchedules:
        page = _page(gathering, missed, schedulers, arguments.offset, count, len(unjudged))
        return MissedSchedules(**dict(page), unjudged=unjudged[arguments.offset :][:count])

    return largest_that_fits(answer_of, context.cap(arguments.limit), context.budget_for(arguments))


def _page(
    gathering: SourceReads,
    statuses: list[ScheduleStatus],
    schedulers: list[Scheduler],
    offset: int,
    count: int,
    unjudged: int = 0,
) -> ScheduleList:
    end = offset + count
    has_more = end < max(len(statuses), unjudged)
    note = left_out(
        {
            "schedules": len(statuses) - end,
            "unjudged": unjudged - end,
            "schedulers": len(schedulers) - _MOST_SCHEDULERS,
        },
        f"Pass offset={end} for the next page, or queue or source." if has_more else "Pass source to see them.",
    )
    return ScheduleList(
        **dict(gathering.listing(len(statuses), end, note)),
        schedules=statuses[offset:end],
        schedulers=schedulers[:_MOST_SCHEDULERS],
        next_offset=end if has_more else None,
    )


async def _read(
    context: Context, arguments: QueueArguments
) -> tuple[SourceReads, list[ScheduleStatus], list[Scheduler]]:
    gathering = await gather(context, arguments, (Schedules,))
    statuses: list[ScheduleStatus] = []
    schedulers = []
    for source, snapshot in gathering.snapshots:
        with gathering.reading(source):
            if obstacle := missed_schedule.obstacle(snapshot):
                raise obstacle.as_error()
            schedules = snapshot[Schedules]
            running = not scheduler_is_down(schedules, snapshot.now)
            if schedules.has_scheduler:
                schedulers.append(Scheduler(source=source.name, running=running, last_pass_at=schedules.last_pass_at))
            statuses += await asyncio.to_thread(_statuses, source.name, snapshot, gathering)
    schedulers.sort(key=lambda scheduler: scheduler.running)
    return gathering, statuses, schedulers


def _statuses(source: str, snapshot: Snapshot, gathering: SourceReads) -> list[ScheduleStatus]:
    schedules = snapshot[Schedules]
    verdicts = [
        judge(entry, schedules, snapshot.now) for entry in schedules.entries if gathering.view.shows(entry.queue)
    ]
    return [
        ScheduleStatus(
            source=source,
            queue=verdict.schedule.queue,
            key=verdict.schedule.key,
            scheduler_id=verdict.schedule.key,
            kind=verdict.schedule.kind,
            cron=prose.name(verdict.schedule.expression),
            timezone=prose.name(verdict.schedule.zone),
            state=verdict.state,
            last_fired_at=verdict.schedule.last_fired_at,
            last_expected_at=verdict.last_expected_at,
            next_expected_at=verdict.next_expected_at,
            late_seconds=round((snapshot.now - verdict.first_missed_at).total_seconds())
            if verdict.first_missed_at
            else None,
            note=verdict.note or None,
        )
        for verdict in verdicts
    ]
