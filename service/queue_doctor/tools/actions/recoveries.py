"""Actions that carry out a finding's recovery step. Each changes only what is still as the finding saw it."""

from pydantic import ConfigDict

from queue_doctor.actions.on_recovery import RecoveryRun
from queue_doctor.actions.result import ActionResult
from queue_doctor.model import recoveries
from queue_doctor.model.changes import Action
from queue_doctor.text import prose
from queue_doctor.tools.actions.common import ActionArguments, acting, action_result
from queue_doctor.tools.tool import Context, action


class _Arguments(ActionArguments):
    model_config = ConfigDict(validate_by_name=False)


class ReleaseJobsArguments(recoveries.ReleaseJobs, _Arguments):
    pass


@action("Release a dead worker's jobs", Action.RELEASE_JOBS, is_idempotent=True)
async def release_jobs(context: Context, arguments: ReleaseJobsArguments) -> ActionResult:
    """Takes back running jobs whose worker is dead, with the keys that they hold. They start again from the top, or
    fail for good if that was their last attempt. Be sure that the worker is gone, and call it with dryRun first."""
    return await _recover(context, arguments, recoveries.ReleaseJobs, "release", "Released")


class FreeKeyArguments(recoveries.FreeKey, _Arguments):
    pass


@action("Free a blocked key", Action.FREE_KEY, is_idempotent=True)
async def free_key(context: Context, arguments: FreeKeyArguments) -> ActionResult:
    """Gets the jobs behind a blocked key moving, in their order: it frees a lock that is dead or left over, or puts the
    job that has to run first ahead. Take the arguments from a blocked-key finding's step."""
    return await _recover(context, arguments, recoveries.FreeKey, "free", "Freed")


class SkipHolderArguments(recoveries.SkipHolder, _Arguments):
    pass


@action("Give up a key's holder", Action.SKIP_HOLDER, is_destructive=True, is_idempotent=True)
async def skip_holder(context: Context, arguments: SkipHolderArguments) -> ActionResult:
    """Gives up the job that holds a key, so that the jobs behind it run without it. Its row is kept. Take the arguments
    from a blocked-key finding's step, and call it with dryRun first."""
    return await _recover(context, arguments, recoveries.SkipHolder, "give up", "Gave up")


class ParkJobsArguments(recoveries.ParkJobs, _Arguments):
    pass


@action("Park poison jobs", Action.PARK_JOBS, is_destructive=True, is_idempotent=True)
async def park_jobs(context: Context, arguments: ParkJobsArguments) -> ActionResult:
    """Takes jobs that kill their workers out of circulation, and keeps their payloads. Call it with dryRun first."""
    return await _recover(context, arguments, recoveries.ParkJobs, "park", "Parked")


class RetryChildrenArguments(recoveries.RetryChildren, _Arguments):
    pass


@action("Retry failed children", Action.RETRY_CHILDREN, is_idempotent=True)
async def retry_children(context: Context, arguments: RetryChildrenArguments) -> ActionResult:
    """Runs again the failed jobs that this queue's blocked jobs wait for, in whichever queue they are."""
    return await _recover(context, arguments, recoveries.RetryChildren, "retry", "Retried")


class ForgetChildrenArguments(recoveries.ForgetChildren, _Arguments):
    pass


@action("Stop waiting for lost children", Action.FORGET_CHILDREN, is_destructive=True, is_idempotent=True)
async def forget_children(context: Context, arguments: ForgetChildrenArguments) -> ActionResult:
    """Has parents stop waiting for children whose rows are gone. They then run without those results. Call it with
    dryRun first."""
    return await _recover(context, arguments, recoveries.ForgetChildren, "stop the wait of", "Stopped the wait of")


class RedriveDeadLettersArguments(recoveries.RedriveDeadLetters, _Arguments):
    pass


@action("Send dead letters back", Action.REDRIVE_DEAD_LETTERS)
async def redrive_dead_letters(context: Context, arguments: RedriveDeadLettersArguments) -> ActionResult:
    """Given a dead-letter queue, retries each letter's failed original and removes the letter. Fix the cause first, and
    send one as a trial."""
    return await _recover(context, arguments, recoveries.RedriveDeadLetters, "send back", "Sent back")


class ClearDeadLettersArguments(recoveries.ClearDeadLetters, _Arguments):
    pass


@action("Clear settled dead letters", Action.CLEAR_DEAD_LETTERS, is_destructive=True, is_idempotent=True)
async def clear_dead_letters(context: Context, arguments: ClearDeadLettersArguments) -> ActionResult:
    """Deletes the dead letters whose jobs have since been retried or cancelled. Call it with dryRun first."""
    return await _recover(context, arguments, recoveries.ClearDeadLetters, "delete", "Deleted")


class KeepJobsArguments(recoveries.KeepJobs, _Arguments):
    pass


@action("Keep waiting jobs longer", Action.KEEP_JOBS, is_idempotent=True)
async def keep_jobs(context: Context, arguments: KeepJobsArguments) -> ActionResult:
    """Gives waiting jobs or dead letters two more weeks before retention deletes them."""
    return await _recover(context, arguments, recoveries.KeepJobs, "put off the deletion of", "Put off the deletion of")


class DropOldTicksArguments(recoveries.DropOldTicks, _Arguments):
    pass


@action("Drop piled-up ticks", Action.DROP_OLD_TICKS, is_destructive=True, is_idempotent=True)
async def drop_old_ticks(context: Context, arguments: DropOldTicksArguments) -> ActionResult:
    """Drops a schedule's waiting jobs, except for the newest. Jobs that were sent by hand stay. Call it with dryRun
    first."""
    return await _recover(context, arguments, recoveries.DropOldTicks, "drop", "Dropped")


class DeleteLeftoversArguments(recoveries.DeleteLeftovers, _Arguments):
    pass


@action("Delete long-finished jobs", Action.DELETE_LEFTOVERS, is_destructive=True, is_idempotent=True)
async def delete_leftovers(context: Context, arguments: DeleteLeftoversArguments) -> ActionResult:
    """Deletes for good the jobs that finished long ago and that nothing else deletes. Call it with dryRun first."""
    return await _recover(context, arguments, recoveries.DeleteLeftovers, "delete", "Deleted")


class RunHoldersArguments(recoveries.RunHolders, _Arguments):
    pass


@action("Run jobs that drop new ones", Action.RUN_HOLDERS, is_idempotent=True)
async def run_holders(context: Context, arguments: RunHoldersArguments) -> ActionResult:
    """Retries or promotes the jobs whose id or key makes new jobs be dropped or put off. Take the arguments from a
    work-dropped finding's step."""
    return await _recover(context, arguments, recoveries.RunHolders, "queue", "Queued")


class ReleaseHoldersArguments(recoveries.ReleaseHolders, _Arguments):
    pass


@action("Free ids that drop new jobs", Action.RELEASE_HOLDERS, is_destructive=True, is_idempotent=True)
async def release_holders(context: Context, arguments: ReleaseHoldersArguments) -> ActionResult:
    """Frees the ids or keys for which new jobs are dropped. On BullMQ, freeing a jobId deletes its finished job. Take
    the arguments from a work-dropped finding's step, and call it with dryRun first."""
    return await _recover(context, arguments, recoveries.ReleaseHolders, "release", "Released")


async def _recover(
    context: Context, arguments: _Arguments, kind: type[recoveries.Recovery], verb: str, past: str
) -> ActionResult:
    async with acting(context, arguments, kind.action) as session:
        given = {name: getattr(arguments, name) for name in kind.model_fields}
        # Judged at a later time, a live job would seem stuck, and a recent one old.
        given |= {name: min(given[name], session.now) for name in ("stuck_at", "as_of") if given.get(name)}
        change = session.operator.change_for(arguments.queue, kind(**given))
        outcome = await RecoveryRun(session, change).run()
        what = f"{prose.plural(outcome.count, change.changed.noun)} for {prose.name(arguments.queue)}"
        return action_result(outcome, verb, past, what)
