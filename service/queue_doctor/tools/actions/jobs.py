"""Actions on jobs that the caller names."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field

from queue_doctor.actions.on_jobs import JobRun
from queue_doctor.actions.outcome import MOST_IDS
from queue_doctor.actions.result import ActionResult
from queue_doctor.model.changes import Action, JobSelection
from queue_doctor.model.errors import BadArgumentError, ConnectionLostError, NotFoundError, RefusedError
from queue_doctor.model.wire import id_as_text
from queue_doctor.text import prose
from queue_doctor.tools.actions.common import ActionArguments, acting, action_result
from queue_doctor.tools.actions.sweeps import Moment
from queue_doctor.tools.arguments import Name
from queue_doctor.tools.tool import Context, action

JobId = Annotated[Name, BeforeValidator(id_as_text)]

_PAST = {
    Action.RETRY: "Retried",
    Action.CANCEL: "Cancelled",
    Action.PROMOTE: "Promoted",
    Action.REMOVE: "Removed",
    Action.ARCHIVE: "Archived",
}


class OneJob(ActionArguments):
    job_id: JobId
    """The job's id."""


class OneFailure(OneJob):
    failed_before: Moment | None = None
    """Only if it is failed, and failed before this time. Otherwise nothing is done, and `count` is 0."""


class SeveralJobs(ActionArguments):
    job_ids: list[JobId] = Field(min_length=1, max_length=MOST_IDS)
    """From 1 to 100 ids."""


class ArchiveArguments(SeveralJobs):
    force: bool = False
    """Also archive a message whose timeout is still running. Its consumer may be working on it."""
    timed_out_before: Moment | None = None
    """Only those that are still taken, with a timeout before this time."""
    only_exhausted: bool = False
    """Only those that have no retries left."""


@action("Retry a job", Action.RETRY)
async def retry_job(context: Context, arguments: OneFailure) -> ActionResult:
    """Runs one failed job again, from the top. Fix the cause first, and check that the work is safe to repeat."""
    return await _on_one(context, arguments, Action.RETRY)


@action("Retry jobs", Action.RETRY)
async def retry_jobs(context: Context, arguments: SeveralJobs) -> ActionResult:
    """Runs the given failed jobs again. Prefer this to retry_all_failed: read the failures with failed_jobs or
    list_jobs, pass only the ids whose error was passing, and leave the rest for a person. One id's trouble does not
    stop the others."""
    return await _on_several(context, arguments, arguments.job_ids, Action.RETRY)


@action("Cancel a job", Action.CANCEL, is_destructive=True, is_idempotent=True)
async def cancel_job(context: Context, arguments: OneFailure) -> ActionResult:
    """Keeps an unfinished job from running, and keeps its row. It cannot stop a handler that is already running.
    Call it with dryRun first."""
    return await _on_one(context, arguments, Action.CANCEL)


@action("Promote a job", Action.PROMOTE)
async def promote_job(context: Context, arguments: OneJob) -> ActionResult:
    """Makes a delayed job due now."""
    return await _on_one(context, arguments, Action.PROMOTE)


@action("Promote jobs", Action.PROMOTE)
async def promote_jobs(context: Context, arguments: SeveralJobs) -> ActionResult:
    """Makes the given delayed jobs due now. One id's trouble does not stop the others."""
    return await _on_several(context, arguments, arguments.job_ids, Action.PROMOTE)


@action("Remove a job", Action.REMOVE, is_destructive=True, is_idempotent=True)
async def remove_job(context: Context, arguments: OneJob) -> ActionResult:
    """Deletes a job for good, but never one that is running. Call it with dryRun first: it may release a parent
    that waits for the job, or take the job's children with it."""
    return await _on_one(context, arguments, Action.REMOVE)


@action("Remove jobs", Action.REMOVE, is_destructive=True, is_idempotent=True)
async def remove_jobs(context: Context, arguments: SeveralJobs) -> ActionResult:
    """Deletes the given jobs for good, but never one that is running. Call it with dryRun first: it may release
    parents that wait for them, or take their children with them. One id's trouble does not stop the others."""
    return await _on_several(context, arguments, arguments.job_ids, Action.REMOVE)


@action("Archive messages", Action.ARCHIVE, is_destructive=True, is_idempotent=True)
async def archive_jobs(context: Context, arguments: ArchiveArguments) -> ActionResult:
    """On the Cortex bus, moves messages to the archive, so that they are never delivered again. Check that their
    consumer is dead, and call it with dryRun first."""
    if arguments.timed_out_before and arguments.only_exhausted:
        raise BadArgumentError("Pass timedOutBefore or onlyExhausted, not both.")
    async with acting(context, arguments, Action.ARCHIVE) as session:
        only = JobSelection("exhausted", session.now) if arguments.only_exhausted else None
        if arguments.timed_out_before:
            only = JobSelection("stuck", arguments.timed_out_before)
        outcome = await JobRun(session, force=arguments.force).on_ids(arguments.job_ids, only)
        return action_result(outcome, Action.ARCHIVE, _PAST[Action.ARCHIVE])


async def _on_several(context: Context, arguments: ActionArguments, ids: Sequence[str], verb: Action) -> ActionResult:
    end = arguments.failed_before if isinstance(arguments, OneFailure) else None
    async with acting(context, arguments, verb) as session:
        only = JobSelection("failed", end) if end else None
        return action_result(await JobRun(session).on_ids(ids, only), verb, _PAST[verb])


async def _on_one(context: Context, arguments: OneJob, verb: Action) -> ActionResult:
    """With one job there is no partial success, so anything else is an error."""
    result = await _on_several(context, arguments, [arguments.job_id], verb)
    job = f'job "{prose.key(arguments.job_id)}"'
    if result.unknown:
        raise ConnectionLostError(f"The connection was lost during the commit. Look at {job} before calling again.")
    if result.not_found:
        raise NotFoundError(f"There is no {job} in {prose.name(arguments.queue)}. It may have been deleted.")
    if result.errors:
        failure = RefusedError if result.complete else ConnectionLostError
        raise failure(f"Cannot {verb} {job}. {result.errors[0].error}")
    return result
