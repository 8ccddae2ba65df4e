"""The statement for each recovery. Each re-checks the job's state, so running one late or twice does no extra harm."""

from datetime import datetime, timedelta

from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.graphile import expressions as job
from queue_doctor.backends.graphile import replaced, statements
from queue_doctor.backends.graphile.expressions import NAMED_QUEUES, PAYLOADS, TASKS
from queue_doctor.backends.job_change import Changed, JobChange, has_id, require_arguments
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.db.sql import is_one_of, literal
from queue_doctor.model import recoveries as to
from queue_doctor.model.changes import Action
from queue_doctor.model.dropped import HolderState
from queue_doctor.model.errors import BadArgumentError
from queue_doctor.model.keys import Holder
from queue_doctor.model.storage import LONG_KEPT

_DELETION_BATCH = 5000
_ROUNDING = timedelta(milliseconds=1)
"""Times reach us as floats, and may be off by a microsecond."""
_UNLOCK = "locked_at = NULL, locked_by = NULL"
# A dead job that kept its job key would have every new job with that key discarded under unsafe_dedupe.
_GIVE_UP = f"attempts = max_attempts, key = NULL, last_error = '{job.FAILED_BY_HAND}', updated_at = now()"


def change_for(layout: SchemaLayout, task: str, recovery: to.Recovery) -> JobChange:
    of_task = statements.is_of_task(layout.name_of, literal(task))

    def own(*conditions: str) -> str:
        return "\n    AND ".join([of_task, *conditions])

    match recovery:
        case to.ReleaseJobs(only_idle_workers=True, taken_before=datetime() as taken_before):
            require_arguments(recovery, takes="taken_before only_idle_workers")
            return _unlock_workers(layout, task, taken_before)
        case to.ReleaseJobs(job_ids=ids, taken_before=taken_before):
            require_arguments(recovery, needs="taken_before", takes="job_ids only_idle_workers")
            assert taken_before
            return _unlock(layout, own() if ids is None else own(has_id(IdType.INTEGER, ids)), taken_before, _UNLOCK)
        case to.FreeKey(holder_state=Holder.GONE):
            require_arguments(recovery, takes="key held_since")
            return _free_locks(layout, task, recovery)
        case to.FreeKey(holder_state=Holder.RUNNING) | to.SkipHolder(holder_state=Holder.RUNNING):
            require_arguments(recovery, needs="key held_since")
            assert recovery.held_since
            # The holder goes by its named queue, since its id may belong to a task that the caller may not see.
            named = (
                f"SELECT id FROM {layout.name_of(NAMED_QUEUES)} WHERE {is_one_of('queue_name', [recovery.key or ''])}"
            )
            changes = _UNLOCK if isinstance(recovery, to.FreeKey) else f"{_UNLOCK},\n    {_GIVE_UP}"
            return _unlock(layout, f"job_queue_id IN ({named})", recovery.held_since + _ROUNDING, changes)
        case to.FreeKey() | to.SkipHolder():
            raise BadArgumentError("In graphile-worker, a key's holder is running, or for free_key also gone.")
        case to.ParkJobs(job_ids=ids):
            # permanently_fail_jobs would pass over a job that its dead worker still has locked.
            return _update(layout, _GIVE_UP, own(has_id(IdType.INTEGER, ids), "attempts > 1 AND last_error IS NULL"))
        case to.DeleteLeftovers(as_of=as_of):
            require_arguments(recovery)
            long_ago = literal(as_of - LONG_KEPT)
            is_old = own(statements.died_before(long_ago), statements.is_unchanged_from(long_ago))
            return _call(layout, Action.CLEAN, is_old, _DELETION_BATCH)
        case to.DropOldTicks(scheduler_id=key, sent_before=sent_before):
            ticks = job.waiting_ticks(layout.name_of("jobs"), layout.name_of(PAYLOADS), literal(task))
            is_old_tick = (
                f"id IN (SELECT id FROM (\n{ticks}) AS ticks\n"
                f"  WHERE {is_one_of('schedule', [key])} AND sent_at < {literal(sent_before - _ROUNDING)})"
            )
            return _call(layout, Action.REMOVE, own("attempts = 0 AND locked_at IS NULL", is_old_tick))
        case to.RunHolders(state=HolderState.DELAYED, since=since):
            require_arguments(recovery, takes="by_key")
            return _call(layout, Action.PROMOTE, own(*replaced.put_off(since)))
        case to.RunHolders(state=HolderState.FAILED) | to.ReleaseHolders(state=HolderState.FAILED):
            require_arguments(recovery, needs="until", takes="by_key")
            assert recovery.until
            holders = own(*replaced.failed_holders(recovery.until))
            if isinstance(recovery, to.RunHolders):
                return _call(layout, Action.RETRY, holders)
            return _update(layout, "key = NULL", holders)
    raise BadArgumentError("In graphile-worker, a job key's holder is failed, or for run_holders also delayed.")


def _jobs(layout: SchemaLayout) -> Changed:
    return Changed(
        f"{layout.name_of(PAYLOADS)} AS job",
        IdType.INTEGER,
        queue=f"(SELECT identifier FROM {layout.name_of(TASKS)} AS task WHERE task.id = task_id)",
        state=job.state("false"),
        error=f"CASE WHEN last_error IS NOT NULL THEN {job.MESSAGE} END",
    )


def _call(layout: SchemaLayout, action: Action, where: str, limit: int | None = None) -> JobChange:
    return JobChange(_jobs(layout), where, lambda also: statements.change_some(layout, action, where + also, limit))


def _update(layout: SchemaLayout, changes: str, where: str) -> JobChange:
    jobs = _jobs(layout)
    return JobChange(jobs, where, lambda also: f"UPDATE {jobs.table} SET {changes}\nWHERE {where}{also}")


def _unlock(layout: SchemaLayout, chosen: str, taken_before: datetime, changes: str) -> JobChange:
    """Unlocks jobs together with their named queues. It goes by the time of the lock, which a later run lacks."""
    jobs, is_same_lock = _jobs(layout), f"locked_at < {literal(taken_before)}"
    # A job that was taken within a minute of the stuck one is no sign that the worker outlived it.
    where = (
        f"{is_same_lock} AND {chosen}\n"
        f"    AND NOT EXISTS (SELECT FROM {layout.name_of(PAYLOADS)} WHERE locked_by = job.locked_by\n"
        "      AND locked_at > now() - interval '5 minutes' AND locked_at > job.locked_at + interval '1 minute')"
    )
    return JobChange(
        jobs,
        where,
        lambda also: (
            f"WITH freed AS (\n  UPDATE {jobs.table} SET {changes}\n  WHERE {where}{also}\n"
            "  RETURNING id, job_queue_id),\n"
            f"queues AS (\n  UPDATE {layout.name_of(NAMED_QUEUES)} SET {_UNLOCK}\n"
            f"  WHERE {is_same_lock} AND id IN (SELECT job_queue_id FROM freed))\n"
            "SELECT id FROM freed"
        ),
    )


def _unlock_workers(layout: SchemaLayout, task: str, taken_before: datetime) -> JobChange:
    jobs = _jobs(layout)
    where = (
        "locked_by IN (\n"
        f"  SELECT locked_by FROM {layout.name_of('jobs')} WHERE locked_at IS NOT NULL GROUP BY locked_by\n"
        f"  HAVING bool_and(task_identifier = {literal(task)} AND locked_at < {literal(taken_before)}))"
    )
    return JobChange(
        jobs,
        where,
        lambda also: (
            f"SELECT {layout.name_of('force_unlock_workers')}(ARRAY(\n"
            f"  SELECT DISTINCT locked_by FROM {jobs.table} WHERE {where}{also}))"
        ),
        is_indivisible=True,
    )


def _free_locks(layout: SchemaLayout, task: str, free: to.FreeKey) -> JobChange:
    """The locks that no job holds, of named queues in which the task has jobs."""
    named = layout.name_of(NAMED_QUEUES)
    # The age is checked again if a worker takes the lock while this runs. The subquery would not be.
    taken_before = literal(free.held_since + _ROUNDING) if free.held_since else "now() - interval '1 minute'"
    is_it = "" if free.key is None else f" WHERE {is_one_of('queue_name', [free.key])}"
    where = (
        f"locked_at < {taken_before} AND queue_name IN (\n"
        f"  SELECT queue_name FROM {layout.name_of('jobs')}{is_it} GROUP BY queue_name\n"
        f"  HAVING bool_or(task_identifier = {literal(task)}) AND count(locked_at) = 0)"
    )
    locks = Changed(named, IdType.TEXT, f"{literal(task)}::text", "'locked'", id="queue_name", noun="lock")
    return JobChange(locks, where, lambda also: f"UPDATE {named} SET {_UNLOCK}\nWHERE {where}{also}")
