"""Actions on a queue as a whole."""

import json
from typing import Annotated

from pydantic import AfterValidator, Field, JsonValue

from queue_doctor.actions.on_queue import Plan, change_queue
from queue_doctor.actions.outcome import Outcome
from queue_doctor.actions.result import ActionResult
from queue_doctor.model.changes import Action, NewJob
from queue_doctor.model.remedies import Unschedule
from queue_doctor.model.wire import Input, storable
from queue_doctor.text import prose
from queue_doctor.tools.actions.common import ActionArguments, acting, action_result
from queue_doctor.tools.arguments import Name
from queue_doctor.tools.tool import Context, action

_LARGEST_DATA_BYTES = 60_000
_LONGEST_DELAY_MS = 10 * 365 * 86_400_000


def _fits_a_job(data: JsonValue) -> JsonValue:
    try:
        text = json.dumps(data, ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except ValueError:
        raise ValueError("it must be valid JSON in valid Unicode") from None
    if size > _LARGEST_DATA_BYTES:
        raise ValueError(f"it is over the limit of {_LARGEST_DATA_BYTES:,} bytes. Send a reference instead")
    if "\\u0000" in text.replace("\\\\", ""):
        raise ValueError("PostgreSQL cannot store a NUL character in JSON")
    return data


class JobOptions(Input):
    delay: int = Field(default=0, ge=0, le=_LONGEST_DELAY_MS, strict=True)
    """Milliseconds until it is due."""
    priority: int | None = Field(default=None, ge=0, le=2_097_151, strict=True)
    """Lower runs first. A job without one counts as 0."""
    attempts: int | None = Field(default=None, ge=1, le=32_767, strict=True)
    """How often it may run in all. By default, as the queue system decides."""


class AddArguments(ActionArguments):
    name: Name | None = None
    """The job's name, in systems whose jobs have one."""
    data: Annotated[JsonValue, AfterValidator(_fits_a_job)] = Field(default={})
    """The payload, up to 60 kB. Left out or null, it is {}."""
    opts: JobOptions = JobOptions()
    """`delay` in milliseconds, `priority` with lower first, and `attempts` in all."""


class SchedulerArguments(ActionArguments):
    scheduler_id: Annotated[str, Field(max_length=1000), AfterValidator(storable)]
    """As schedule_status gives it. It can be empty."""
    if_cron: Annotated[str, Field(max_length=10_000), AfterValidator(storable)] | None = None
    """On pg-boss, refuse unless the schedule still has this timetable."""
    kept_ids: list[Annotated[str, Field(max_length=1000), AfterValidator(storable)]] = Field(default=[], max_length=100)
    """On pg-boss, refuse unless the queue still has all of these schedules."""


class ObliterateArguments(ActionArguments):
    force: bool = False
    """Go ahead although jobs are active, whose handlers keep running, or jobs in other queues wait for these."""


@action("Add a job", Action.ADD)
async def add_job(context: Context, arguments: AddArguments) -> ActionResult:
    """Enqueues a new job in a queue that exists. Each call adds another, so do not repeat one whose answer was lost
    without looking first."""
    options = arguments.opts
    job = NewJob(arguments.name, arguments.data, options.delay, options.priority, options.attempts)
    outcome = await _change(context, arguments, Action.ADD, lambda it, on: it.plan_add(on, arguments.queue, job))
    return action_result(
        outcome, "add", "Added", f"{prose.plural(outcome.count, 'job')} to {prose.name(arguments.queue)}"
    )


@action("Pause a queue", Action.PAUSE, is_idempotent=True)
async def pause_queue(context: Context, arguments: ActionArguments) -> ActionResult:
    """Stops workers from taking new jobs from a queue, until resume_queue. Running jobs finish, and sending to the
    queue still works."""
    return await _set_paused(context, arguments, paused=True)


@action("Resume a queue", Action.PAUSE, is_idempotent=True)
async def resume_queue(context: Context, arguments: ActionArguments) -> ActionResult:
    """Lets workers take jobs from a paused queue again. Find out why it was paused first."""
    return await _set_paused(context, arguments, paused=False)


@action("Remove a schedule", Action.UNSCHEDULE, is_destructive=True, is_idempotent=True)
async def remove_job_scheduler(context: Context, arguments: SchedulerArguments) -> ActionResult:
    """Deletes a schedule, so that it fires no more. Call it with dryRun first. An application that registers the
    schedule at start-up will put it back."""
    queue, key = arguments.queue, arguments.scheduler_id
    removal = Unschedule(queue, [key], arguments.kept_ids, arguments.if_cron)
    outcome = await _change(context, arguments, Action.UNSCHEDULE, lambda it, on: it.plan_unschedule(on, removal))
    return action_result(outcome, "remove", "Removed", f'the schedule "{prose.key(key)}" of {prose.name(queue)}')


@action("Obliterate a queue", Action.OBLITERATE, is_destructive=True, is_idempotent=True)
async def obliterate_queue(context: Context, arguments: ObliterateArguments) -> ActionResult:
    """Deletes a queue for good, with every job and schedule in it. Always call it with dryRun first, and have the
    user confirm. It refuses while jobs are active, unless forced."""
    queue, force = arguments.queue, arguments.force
    outcome = await _change(
        context, arguments, Action.OBLITERATE, lambda it, on: it.plan_obliterate(on, queue, force=force)
    )
    if outcome.stopped_because:
        outcome.notes.append("The queue may have been left paused. Call again, or resume it if it is to be kept.")
    jobs, name = prose.plural(outcome.count, "job"), prose.name(queue)
    return action_result(
        outcome, "delete", "Deleted", f"{jobs} of {name}" if outcome.stopped_because else f"{name} and its {jobs}"
    )


async def _set_paused(context: Context, arguments: ActionArguments, *, paused: bool) -> ActionResult:
    queue = arguments.queue
    outcome = await _change(context, arguments, Action.PAUSE, lambda it, on: it.plan_pause(on, queue, paused=paused))
    if not outcome.count:
        return outcome.result(f"{prose.name(queue)} is {'already' if paused else 'not'} paused.")
    return action_result(outcome, *(("pause", "Paused") if paused else ("resume", "Resumed")), prose.name(queue))


async def _change(context: Context, arguments: ActionArguments, verb: Action, plan: Plan) -> Outcome:
    async with acting(context, arguments, verb) as session:
        return await change_queue(session, plan)
