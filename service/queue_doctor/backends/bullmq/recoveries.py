"""The statement for each recovery. They call BullMQ's own functions, which wake its workers, and re-check each job."""

from collections.abc import Sequence
from datetime import datetime

from queue_doctor.backends.bullmq import dropped, statements
from queue_doctor.backends.bullmq import expressions as job
from queue_doctor.backends.bullmq.outcomes import OUTCOMES
from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.job_change import Changed, JobChange, has_id, require_arguments
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.db.sql import as_shown, is_one_of, literal
from queue_doctor.model import recoveries as to
from queue_doctor.model.dropped import HolderState
from queue_doctor.model.errors import BadArgumentError
from queue_doctor.model.keys import Holder
from queue_doctor.model.remedies import Holding
from queue_doctor.model.storage import LONG_KEPT

_DELETE_BATCH = 5000
_ID = as_shown("id", ())


def change_for(layout: SchemaLayout, queue: str, recovery: to.Recovery) -> JobChange:
    name = literal(queue)
    match recovery:
        case to.ReleaseJobs(job_ids=ids, stuck_at=stuck_at):
            require_arguments(recovery, takes="job_ids stuck_at")
            these = "" if ids is None else f" AND {has_id(IdType.TEXT, ids)}"
            return _put_back(layout, f"queue = {name}{these}", stuck_at)
        case to.FreeKey(holder_state=Holder.GONE, holder_id=holder):
            require_arguments(recovery, needs="holder_id")
            return _delete_ids(
                layout,
                f"queue = {name} AND {is_one_of('job_id', [holder or ''])}\n  AND expire_at_ms IS NULL\n"
                f"  AND NOT EXISTS (SELECT FROM {layout.name_of('job')} WHERE queue = {name} AND id = job_id\n"
                "    AND state NOT IN ('completed', 'failed'))",
            )
        case to.RetryChildren(failed_before=end):
            return retry(layout, [_is_awaited(layout, name), f"finished_at_ms <= {job.pasted_time(end)}"])
        case to.ForgetChildren(parent_ids=ids):
            return _forget_children(layout, name, ids)
        case to.ParkJobs(job_ids=ids):
            return _park(layout, name, ids)
        case to.DeleteLeftovers():
            require_arguments(recovery, takes="with_own_ids")
            return _delete_leftovers(layout, name, recovery)
        case to.RunHolders() | to.ReleaseHolders():
            require_arguments(recovery, needs="until", takes="name by_key")
            assert recovery.until
            holding = Holding(queue, recovery.name, recovery.state, recovery.by_key, recovery.since, recovery.until)
            return (_run_holders if isinstance(recovery, to.RunHolders) else _release_holders)(layout, holding)
    raise BadArgumentError("In BullMQ, free_key is for a holder that is gone. For a running one, use release_jobs.")


def _jobs(layout: SchemaLayout) -> Changed:
    error = f"CASE WHEN {job.HAS_FAILED} THEN {job.message()} END"
    return Changed(layout.name_of("job"), IdType.TEXT, "queue", "state", error)


def retry(layout: SchemaLayout, conditions: Sequence[str], limit: int | None = None) -> JobChange:
    """Retries the failed jobs that meet the conditions, unless that would upset their flow."""
    guards = (statements.would_start_parent_early(layout), statements.would_run_before_children(layout))
    where = "\n    AND ".join(["state = 'failed'", *conditions, *(f"NOT {guard}" for guard in guards)])
    order = "finished_at_ms, id"

    def statement(also: str) -> str:
        chosen = (
            f"  SELECT queue, id FROM {layout.name_of('job')} WHERE {where}{also}\n"
            f"  ORDER BY {order} LIMIT {limit or 'ALL'} FOR UPDATE"
        )
        return statements.retry(layout, chosen, _ID)

    return JobChange(_jobs(layout), where, statement, order, limit)


def clean(layout: SchemaLayout, queue: str, before: datetime, condition: str) -> JobChange:
    """Deletes a batch of the jobs that finished before a time and meet the condition, unless a parent needs them."""
    where = (
        f"queue = {queue}\n    AND finished_at_ms < ({job.pasted_time(before)})::bigint\n"
        f"    AND {condition}\n    AND NOT {statements.is_needed_by_parent(layout)}"
    )

    def statement(also: str) -> str:
        chosen = f"SELECT id FROM {layout.name_of('job')} WHERE {where}{also}"
        return statements.clean(layout, queue, f"ARRAY(\n  {chosen}\n  LIMIT {_DELETE_BATCH} FOR UPDATE SKIP LOCKED)")

    return JobChange(_jobs(layout), where, statement)


def _call(layout: SchemaLayout, call: str, where: str) -> JobChange:
    chosen = f"SELECT queue, id FROM {layout.name_of('job')} WHERE {where}"
    return JobChange(
        _jobs(layout), where, lambda also: f"SELECT {_ID},\n  {call} FROM (\n  {chosen}{also} FOR UPDATE) AS chosen"
    )


def _put_back(layout: SchemaLayout, chosen: str, stuck_at: datetime | None) -> JobChange:
    lapsed = f"state = 'active'\n    AND locked_until_ms < {job.pasted_time(stuck_at) if stuck_at else job.NOW}"
    return _call(
        layout, f"{layout.name_of('move_active_to_wait')}(queue, id, '0', {job.NOW})", f"{chosen} AND {lapsed}"
    )


def _delete_ids(layout: SchemaLayout, where: str) -> JobChange:
    """Does what queue.removeDeduplicationKey() does."""
    ids = Changed(layout.name_of("dedup"), IdType.TEXT, "queue", "'holding'", id="job_id", noun="deduplication id")
    return JobChange(ids, where, lambda also: f"DELETE FROM {ids.table} WHERE {where}{also}")


def _is_awaited(layout: SchemaLayout, queue: str) -> str:
    """A child may have failed with a child of its own, which must then succeed first."""
    return (
        f"(queue, id) IN (WITH RECURSIVE awaited AS (\nSELECT child.queue, child.id {job.dead_ends(layout.name_of)}\n"
        f"AND parent.queue = {queue}\n"
        f"UNION SELECT child_queue, child_id FROM awaited JOIN {layout.name_of('job_dependency')}\n"
        "  ON (parent_queue, parent_id) = (queue, id) WHERE status = 'failed') TABLE awaited)"
    )


def _forget_children(layout: SchemaLayout, queue: str, parent_ids: Sequence[str]) -> JobChange:
    """BullMQ's own function for this needs the child's row. Nothing says when a row went, so the parents are named."""
    jobs, links = layout.name_of("job"), layout.name_of("job_dependency")
    named = f"queue = {queue} AND {has_id(IdType.TEXT, parent_ids)}"
    is_gone = job.is_gone(layout.name_of, "child_queue", "child_id")
    is_lost = f"parent_queue = {queue} AND status = 'pending'\n    AND {is_gone}"
    return JobChange(
        _jobs(layout),
        f"{named} AND EXISTS (SELECT FROM {links} WHERE parent_id = job.id AND {is_lost})",
        lambda also: (
            f"WITH dropped AS (\n  DELETE FROM {links} WHERE {is_lost}\n"
            f"    AND parent_id IN (SELECT id FROM {jobs} WHERE {named}{also}) RETURNING parent_id),\n"
            f"parents AS (\n  UPDATE {jobs} SET pending_deps = greatest(0, pending_deps - gone)\n"
            "  FROM (SELECT parent_id AS id, count(*) AS gone FROM dropped GROUP BY 1) AS lost\n"
            f"  WHERE queue = {queue} AND job.id = lost.id RETURNING queue, job.id, pending_deps)\n"
            f"SELECT {_ID},\n"
            f"  {layout.name_of('move_parent_to_wait')}(queue, id, {job.NOW}) FROM parents WHERE pending_deps = 0"
        ),
    )


def _park(layout: SchemaLayout, queue: str, ids: Sequence[str]) -> JobChange:
    # BullMQ can delay only a job that a worker holds, and these are as often waiting.
    # A parked job that kept its deduplication id would have every new job with that id discarded, and would hold back
    # the one that keepLastIfActive has stored. With its stalls forgotten, it is not parked again once it is promoted.
    where = (
        f"queue = {queue} AND {has_id(IdType.TEXT, ids)}\n  AND stalled_count > 1\n"
        f"  AND (state IN ('waiting', 'delayed') OR (state = 'active' AND locked_until_ms < {job.NOW}))\n"
        f"  AND NOT EXISTS (SELECT FROM {layout.name_of('scheduler')} WHERE queue = job.queue\n"
        "    AND job.id = 'repeat:' || scheduler_id || ':' || next_run_ms\n"
        "    AND (iteration_count < limit_count) IS NOT FALSE)"
    )
    return JobChange(
        _jobs(layout),
        where,
        lambda also: (
            f"UPDATE {layout.name_of('job')} SET state = 'delayed', lock_token = NULL, locked_until_ms = NULL,\n"
            f"  stalled_count = 0, delay_ms = {job.PARKED_MS}, process_at_ms = {job.NOW} + {job.PARKED_MS}\n"
            f"WHERE {where}{also}\nRETURNING {as_shown('id', ids)},\n"
            f"  {layout.name_of('dedup_on_removal')}(queue, id, dedup_id),\n"
            f"  {layout.name_of('requeue_dedup_next')}(queue, dedup_id, {job.NOW})"
        ),
    )


def _delete_leftovers(layout: SchemaLayout, queue: str, delete: to.DeleteLeftovers) -> JobChange:
    kept_for_ever = "\n      OR ".join(
        f"state = '{state}' AND coalesce({job.removal_option(layout.name_of, queue, state)}, 'false') = 'false'"
        for state in OUTCOMES
    )
    # BullMQ ignores a new job whose jobId it still has, and producers rely on that to do a thing only once.
    bars_a_repeat = "(state = 'completed' AND opts->>'jobId' IS NOT NULL AND scheduler_id IS NULL)"
    condition = f"({kept_for_ever})\n    AND {'' if delete.with_own_ids else 'NOT '}{bars_a_repeat}"
    return clean(layout, queue, delete.as_of - LONG_KEPT, condition)


def _run_holders(layout: SchemaLayout, holding: Holding) -> JobChange:
    is_holder = dropped.is_holder(layout, holding)
    if holding.state is HolderState.DELAYED:
        return _call(layout, f"{layout.name_of('promote')}(queue, id) = 0 AS is_done", is_holder)
    return retry(layout, [is_holder])


def _release_holders(layout: SchemaLayout, holding: Holding) -> JobChange:
    if holding.by_key:
        return _delete_ids(layout, dropped.is_kept_id(layout, holding))
    return clean(layout, literal(holding.queue), holding.as_of, dropped.is_holder(layout, holding))
