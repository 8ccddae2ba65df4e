"""Actions on every finished job of a queue that fits a description."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, Field

from queue_doctor.actions.narrowing import failed_ids
from queue_doctor.actions.on_jobs import JobRun
from queue_doctor.actions.result import ActionResult
from queue_doctor.diagnosis.sources import Source
from queue_doctor.model.callers import READ
from queue_doctor.model.changes import Action, JobSelection, Target
from queue_doctor.model.errors import ForbiddenError, RefusedError
from queue_doctor.model.failures import ErrorClass, RawError
from queue_doctor.model.queues import Queues
from queue_doctor.model.snapshot import DEFAULT_WINDOW, Cause, Snapshot
from queue_doctor.rules.retry_storm import retry_storm
from queue_doctor.tools.actions.common import ActionArguments, acting, action_result, source_of
from queue_doctor.tools.arguments import Name, SliceArguments
from queue_doctor.tools.tool import Context, action
from queue_doctor.triage.classify import classify

Moment = Annotated[
    AwareDatetime,
    Field(gt=datetime(1970, 1, 1, tzinfo=UTC), lt=datetime(9999, 1, 1, tzinfo=UTC)),
    AfterValidator(lambda time: time.astimezone(UTC)),
]

_JUST_FINISHED = timedelta(seconds=10)
_MADE_WORSE_BY_RETRIES = (ErrorClass.RATE_LIMIT, ErrorClass.AUTH, ErrorClass.MAIL_DEFERRED, ErrorClass.MAIL_REJECTED)


class RetryAllArguments(SliceArguments, ActionArguments):
    error_class: ErrorClass | None = None
    """Only jobs whose error is of this class, as failed_jobs shows it."""
    reason_filter: Name | None = None
    """Only jobs whose error contains this text, ignoring case."""
    error_groups: list[Name] | None = Field(default=None, min_length=1, max_length=100)
    """Only jobs whose error is in one of these groups, as a finding's step names them."""
    failed_from: Moment | None = None
    """Only jobs that failed at or after this time."""
    failed_before: Moment | None = None
    """Only jobs that failed before this time."""
    limit: int | None = Field(default=None, ge=1)
    """The most to retry, such as 1 for a trial. By default, all."""
    force: bool = False
    """Go ahead even while a rate-limit, auth or mail storm is still going."""


class CleanArguments(ActionArguments):
    status: Literal["completed", "failed"]
    """Which finished jobs to delete: `completed` or `failed`."""
    finished_before: Moment | None = None
    """Only jobs that finished before this time."""


@action("Retry all failed jobs", Action.RETRY)
async def retry_all_failed(context: Context, arguments: RetryAllArguments) -> ActionResult:
    """Runs every failed job of a queue again, in batches, or those that fit the filters. Prefer retry_jobs with the
    ids that are safe to retry, and call this with dryRun first. It refuses while a rate-limit, auth or mail storm is
    still going, since retries would fail too and prolong it; use force only if the user says that the cause is gone."""

    only = arguments.wanted_slice(hides_payloads=context.doctor.settings.payloads == "hidden")
    if only and READ not in context.caller.permissions:
        raise ForbiddenError(f'A slice shows what jobs hold, so it needs the permission "{READ}" too.')
    source = await source_of(context, arguments)
    async with acting(context, arguments, Action.RETRY, source) as session:
        if not arguments.force:
            await _refuse_in_a_storm(context, source, arguments.queue)
        # Ending at the start keeps out the jobs that are retried here and fail again.
        end = min(arguments.failed_before or session.now, session.now)
        selection = JobSelection("failed", end, arguments.failed_from, arguments.reason_filter)
        groups = arguments.error_groups
        ids = await failed_ids(source, arguments.queue, selection, groups, only) if groups or only else None

        def is_wanted(target: Target) -> bool:
            is_of_class = arguments.error_class in (None, classify(target.error or RawError("")))
            return is_of_class and (ids is None or target.id in ids)

        outcome = await JobRun(session, wanted=is_wanted).on_selection(selection, arguments.limit)
        return _ending_at(end, "failedBefore", action_result(outcome, "retry", "Retried"))


@action("Clean a queue", Action.CLEAN, is_destructive=True)
async def clean_queue(context: Context, arguments: CleanArguments) -> ActionResult:
    """Deletes all of a queue's completed or failed jobs for good, with their errors, except those that finished in
    the last 10 seconds. Call it with dryRun first."""
    async with acting(context, arguments, Action.CLEAN) as session:
        end = min(arguments.finished_before or session.now, session.now - _JUST_FINISHED)
        selection = JobSelection(arguments.status, end)
        outcome = await JobRun(session).on_selection(selection)
        return _ending_at(end, "finishedBefore", action_result(outcome, "delete", "Deleted"))


def _ending_at(end: datetime, argument: str, result: ActionResult) -> ActionResult:
    return result.model_copy(update={"confirm_with": {argument: end.isoformat()}}) if result.dry_run else result


async def _refuse_in_a_storm(context: Context, source: Source, queue: str) -> None:
    way_out = "Retry one with retry_job as a trial, or pass force if the cause is known to be gone."
    examination = await context.doctor.examine(DEFAULT_WINDOW, source.name)
    doubts = [str(obstacle.error) for obstacle in examination.obstacles]
    for judgement in examination.judgements:
        fed = _queues_that_get_the_retries(judgement.snapshot, queue)
        gap = judgement.not_run.get(retry_storm.name)
        doubts += [gap.reason] if gap and gap.cause not in (Cause.DISABLED, Cause.UNSUPPORTED) else []
        doubts += [
            spot.reason
            for rule, spot in judgement.blind_spots
            if rule == retry_storm.name and spot.queue in fed and spot.cause is not Cause.UNSUPPORTED
        ]
        for sourced in (
            sourced for sourced in judgement.problems if sourced.rule == retry_storm.name and sourced.problem.ongoing
        ):
            for problem in sourced.problem.parts or [sourced.problem]:
                if problem.queues[0] in fed and problem.evidence["errorClass"] in _MADE_WORSE_BY_RETRIES:
                    what = problem.summary if context.scope.match(problem.queues[0]) else "It is in another queue."
                    raise RefusedError(f"A storm is still going (finding {sourced.id}): {what} {way_out}")
    if doubts:
        raise RefusedError(f"Could not check whether a storm is still going. {doubts[0]} {way_out}")


def _queues_that_get_the_retries(snapshot: Snapshot, queue: str) -> set[str]:
    """Where failed jobs are moved to a dead-letter queue, retrying that one sends them home."""
    queues = snapshot.get(Queues)
    homes = (each for each in (queues.by_name.values() if queues else ()) if not each.copies_dead_letters)
    return {queue, *(home.name for home in homes if home.dead_letter == queue)}
