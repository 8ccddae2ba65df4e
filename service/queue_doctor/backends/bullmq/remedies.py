"""Recovery commands. They call BullMQ's own functions, which also wake its workers, and re-check each job's state."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial

from queue_doctor.backends.bullmq import dropped, statements
from queue_doctor.backends.bullmq import expressions as job
from queue_doctor.backends.bullmq.drifts import INDEXES
from queue_doctor.backends.bullmq.outcomes import OUTCOMES
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.error_groups import has_error
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.inventory import inventory
from queue_doctor.backends.reader.pasted import of_slice
from queue_doctor.db.sql import as_shown, is_one_of, literal
from queue_doctor.model import remedies as do
from queue_doctor.model.dropped import HolderState
from queue_doctor.model.keys import HeldKey, Holder
from queue_doctor.model.maintenance import Drift
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.report import Command
from queue_doctor.model.storage import LONG_KEPT
from queue_doctor.model.verdict import Risk

_DELETE_BATCH = 5000
_ID = as_shown("id", ())
_ERASES_THE_ERROR = "Do not retry a job whose error you still need: a retry erases its reason and stack trace."
LEVERS = {
    do.Lever.SLOTS: "Raise the Worker's concurrency, or start more of them, if what the jobs call has room.",
    do.Lever.POLLING: "A Worker takes its next job at once, so look for a limiter in its options, "
    "or for code that pauses it.",
    do.Lever.TIME_LIMIT: "Give the "
    "processor's calls a timeout, as with AbortSignal.timeout: BullMQ has none for a job.",
    do.Lever.OWN_WORKERS: "Add the large "
    "task's jobs to a queue of their own, or with a priority: jobs that have none go first.",
}


def commands_for(installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    layout = installed.layout
    match remedy:
        case do.PauseQueue(queue) | do.ResumeQueue(queue):
            pause = statements.set_paused(layout, literal(queue), paused=isinstance(remedy, do.PauseQueue))
            return [Command(sql=f"{pause};")]
        case do.RetryFailed():
            return [_retry_failed(installed, remedy)]
        case do.ReleaseStuck():
            return _release_stuck(layout, remedy)
        case do.RestoreConsumer():
            step = (
                "Start one Worker with this queue's name and schema and the PostgreSQL backend, and add more "
                "gradually. It also promotes the delayed jobs that are overdue."
            )
            return [Command(step=step)]
        case do.RetryChildren():
            return _unblock(layout, remedy)
        case do.ParkJobs():
            return [_park(layout, remedy)]
        case do.DeleteFailed():
            return [_delete_failed(layout, remedy)]
        case do.FreeKey(held, as_of):
            return [_free_key(layout, held, as_of)]
        case do.RunHolders(holding) if holding.state is HolderState.DELAYED:
            return [Command(sql=dropped.promote(layout, holding))]
        case do.RunHolders(holding):
            return [Command(sql=_retry(layout, [dropped.is_holder(layout, holding)]), avoid=(_ERASES_THE_ERROR,))]
        case do.ReleaseHolders(holding):
            return [_release_holders(layout, holding)]
        case do.StopDropping():
            step = (
                "Give new work a jobId of its own, or set removeOnComplete and removeOnFail. To drop only what is "
                "already queued, use a deduplication id with no ttl and no extend: it is freed when its job finishes."
            )
            return [Command(step=step)]
        case do.DeleteLeftovers():
            return _delete_leftovers(layout, remedy)
        case do.RepairSchema(drift):
            return [_repair(layout, drift)]
    return []


def _retry(layout: SchemaLayout, conditions: Sequence[str], limit: str = "ALL") -> str:
    """Retries the failed jobs that meet the conditions, unless that would upset their flow."""
    guards = (statements.would_start_parent_early(layout), statements.would_run_before_children(layout))
    where = "\n    AND ".join(["state = 'failed'", *conditions, *(f"NOT {guard}" for guard in guards)])
    chosen = (
        f"  SELECT queue, id FROM {layout.name_of('job')} WHERE {where}\n"
        f"  ORDER BY finished_at_ms, id LIMIT {limit} FOR UPDATE"
    )
    return f"{statements.retry(layout, chosen, _ID)};"


def _retry_failed(installed: Installed, retry: do.RetryFailed) -> Command:
    layout, queue = installed.layout, literal(retry.queue)
    conditions = (
        f"queue = {queue}",
        has_error(retry.error, job.message(), searched=job.discreet()),
        f"finished_at_ms >= {job.pasted_time(retry.start)}",
        f"finished_at_ms < {job.pasted_time(retry.end)}",
        f"NOT {statements.was_added_again(layout, queue)}{of_slice(installed.system, retry)}",
    )
    avoid = (
        _ERASES_THE_ERROR,
        "Do not use retryJobs() for this: it retries every failed job of the queue, whatever its error. The command "
        "also passes over a job that was added again under its deduplication id, and one whose flow is not ready: "
        "retry a failed child before its parent, and an ignored child after its siblings.",
        "Do not count on retrying jobs that removeOnFail has deleted: their producer must add them again.",
    )
    return Command(sql=_retry(layout, conditions, str(retry.batch)), avoid=avoid)


def _put_back(layout: SchemaLayout, chosen: str, as_of: datetime) -> str:
    return (
        f"SELECT {_ID},\n"
        f"  {layout.name_of('move_active_to_wait')}(queue, id, '0', {job.NOW}) FROM (\n"
        f"  SELECT queue, id FROM {layout.name_of('job')} WHERE {chosen} AND state = 'active'\n"
        f"    AND locked_until_ms < {job.pasted_time(as_of)} FOR UPDATE) AS lapsed;"
    )


def _free_key(layout: SchemaLayout, held: HeldKey, as_of: datetime) -> Command:
    queue, holder = literal(held.queue), [held.holder_id or ""]
    avoid = ("Do not wait for the discarded jobs: they were never stored, and their producer must add them again.",)
    if held.holder is Holder.RUNNING:
        return Command(sql=_put_back(layout, f"queue = {queue} AND {is_one_of('id', holder)}", as_of), avoid=avoid)
    return Command(
        step="Release the deduplication id. Adding a job with the jobId of a finished one takes it again, for good.",
        sql=f"DELETE FROM {layout.name_of('dedup')} WHERE queue = {queue} AND {is_one_of('job_id', holder)}\n"
        f"  AND expire_at_ms IS NULL\n"
        f"  AND NOT EXISTS (SELECT FROM {layout.name_of('job')} WHERE queue = {queue} AND id = job_id\n"
        "    AND state NOT IN ('completed', 'failed'));",
        avoid=avoid,
    )


def _release_stuck(layout: SchemaLayout, release: do.ReleaseStuck) -> Sequence[Command]:
    return [
        Command(
            step="Once it is gone, start a worker for this queue. Its stall check takes the jobs back within about "
            "two stalledIntervals (a minute by default), and they start again from the top.",
            avoid=("Do not remove these jobs to unstick the queue: a lapsed lock no longer protects them.",),
        ),
        Command(
            step="If every worker runs with skipStalledCheck, put the jobs back yourself. This does not count as a "
            "stall, so a job that kills its worker is not stopped by maxStalledCount.",
            sql=_put_back(layout, f"queue = {literal(release.queue)}", release.as_of),
        ),
    ]


def _unblock(layout: SchemaLayout, retry: do.RetryChildren) -> Sequence[Command]:
    queue = literal(retry.queue)
    # A child may have failed with a child of its own, which must then succeed first.
    is_awaited = (
        f"(queue, id) IN (WITH RECURSIVE awaited AS (\nSELECT child.queue, child.id {job.dead_ends(layout.name_of)}\n"
        f"AND parent.queue = {queue}\n"
        f"UNION SELECT child_queue, child_id FROM awaited JOIN {layout.name_of('job_dependency')}\n"
        "  ON (parent_queue, parent_id) = (queue, id) WHERE status = 'failed') TABLE awaited)"
    )
    had_failed = f"finished_at_ms <= {job.pasted_time(retry.as_of)}"
    # BullMQ's own function for this needs the child's row. Nothing says when a row went, so the parents are named.
    forget_gone_children = (
        f"WITH dropped AS (\n"
        f"  DELETE FROM {layout.name_of('job_dependency')} WHERE parent_queue = {queue} AND status = 'pending'\n"
        f"    AND {is_one_of('parent_id', retry.sample_parent_ids)}\n"
        f"    AND {job.is_gone(layout.name_of, 'child_queue', 'child_id')} RETURNING parent_id),\n"
        f"parents AS (\n"
        f"  UPDATE {layout.name_of('job')} SET pending_deps = greatest(0, pending_deps - gone)\n"
        f"  FROM (SELECT parent_id AS id, count(*) AS gone FROM dropped GROUP BY 1) AS lost\n"
        f"  WHERE queue = {queue} AND job.id = lost.id RETURNING queue, job.id, pending_deps)\n"
        f"SELECT {_ID},\n"
        f"  {layout.name_of('move_parent_to_wait')}(queue, id, {job.NOW}) FROM parents WHERE pending_deps = 0;"
    )
    avoid = (
        "Do not remove or clean the failed children: their parent then runs without their results, and clean() "
        "deletes a parent that is in the same queue.",
        _ERASES_THE_ERROR,
    )
    return [
        Command(
            step="Retry the failed children. Each parent runs once all of its own have succeeded. Where a child "
            "failed with a child of its own, this retries that one: repeat it once that has succeeded. A child that "
            "was delayed as a poison job needs job.promote() instead.",
            sql=_retry(layout, [is_awaited, had_failed]),
            avoid=avoid,
        ),
        Command(
            step="Only if get_flow shows children whose rows are gone, and the parents can do without their "
            "results: stop waiting for those. This covers the parents in sampleJobIds.",
            risk=Risk.DESTRUCTIVE,
            sql=forget_gone_children,
        ),
    ]


def _park(layout: SchemaLayout, park: do.ParkJobs) -> Command:
    # BullMQ can delay only a job that a worker holds, and these are as often waiting.
    # A parked job that kept its deduplication id would have every new job with that id discarded, and would hold back
    # the one that keepLastIfActive has stored. With its stalls forgotten, it is not parked again once it is promoted.
    return Command(
        step="Delay these jobs by a year, keeping their payloads. One that a live worker holds is passed over, so "
        "repeat until each id has been returned. So is a scheduler's job until it has made the next one. "
        "job.promote() brings one back.",
        sql=f"UPDATE {layout.name_of('job')} SET state = 'delayed', lock_token = NULL, locked_until_ms = NULL,\n"
        f"  stalled_count = 0, delay_ms = {job.PARKED_MS}, process_at_ms = {job.NOW} + {job.PARKED_MS}\n"
        f"WHERE queue = {literal(park.queue)} AND {is_one_of('id', park.job_ids)}\n"
        "  AND stalled_count > 1\n"
        f"  AND (state IN ('waiting', 'delayed') OR (state = 'active' AND locked_until_ms < {job.NOW}))\n"
        f"  AND NOT EXISTS (SELECT FROM {layout.name_of('scheduler')} WHERE queue = job.queue\n"
        "    AND job.id = 'repeat:' || scheduler_id || ':' || next_run_ms\n"
        "    AND (iteration_count < limit_count) IS NOT FALSE)\n"
        f"RETURNING {as_shown('id', park.job_ids)},\n"
        f"  {layout.name_of('dedup_on_removal')}(queue, id, dedup_id),\n"
        f"  {layout.name_of('requeue_dedup_next')}(queue, dedup_id, {job.NOW});",
    )


def _clean(layout: SchemaLayout, queue: str, before: datetime, condition: str) -> str:
    """Deletes a batch of the jobs that finished before a time and meet the condition, unless a parent needs them."""
    ids = (
        f"ARRAY(\n  SELECT id FROM {layout.name_of('job')} WHERE queue = {queue}\n"
        f"    AND finished_at_ms < ({job.pasted_time(before)})::bigint\n"
        f"    AND {condition}\n"
        f"    AND NOT {statements.is_needed_by_parent(layout)}\n"
        f"  LIMIT {_DELETE_BATCH} FOR UPDATE SKIP LOCKED)"
    )
    return f"{statements.clean(layout, queue, ids)};"


def _release_holders(layout: SchemaLayout, holding: do.Holding) -> Command:
    if holding.by_key:
        step = "Release their deduplication ids, so that the next add of each is stored and runs."
        return Command(step=step, sql=dropped.release_ids(layout, holding))
    return Command(
        step=f"Delete the holders that are {holding.state}, so that the next add of each jobId is stored and runs. "
        "Repeat this until it deletes none. A job that a parent cannot complete without is kept.",
        risk=Risk.DESTRUCTIVE,
        sql=_clean(layout, literal(holding.queue), holding.as_of, dropped.is_holder(layout, holding)),
    )


def _delete_failed(layout: SchemaLayout, delete: do.DeleteFailed) -> Command:
    return Command(
        step="If nobody will retry or read the old jobs, delete them, repeating this until it deletes none. A job "
        "that a parent cannot complete without is kept.",
        sql=_clean(layout, literal(delete.queue), delete.before, "state = 'failed'"),
    )


def _delete_leftovers(layout: SchemaLayout, delete: do.DeleteLeftovers) -> Sequence[Command]:
    queue, before = literal(delete.queue), delete.as_of - LONG_KEPT
    kept_for_ever = "\n      OR ".join(
        f"state = '{state}' AND coalesce({job.removal_option(layout.name_of, queue, state)}, 'false') = 'false'"
        for state in OUTCOMES
    )
    # BullMQ ignores a new job whose jobId it still has, and producers rely on that to do a thing only once.
    bars_a_repeat = "(state = 'completed' AND opts->>'jobId' IS NOT NULL AND scheduler_id IS NULL)"
    return [
        Command(
            step="Delete them in batches, repeating this until it deletes none. Then set removeOnComplete and "
            "removeOnFail to an age or a count. This keeps a job that a parent cannot complete without, and one "
            "that completed under a jobId of its own, which stops the same work from being added again.",
            sql=_clean(layout, queue, before, f"({kept_for_ever})\n    AND NOT {bars_a_repeat}"),
        ),
        Command(
            step="Only if no producer will add those jobIds again, delete those jobs too, in the same way.",
            sql=_clean(layout, queue, before, f"({kept_for_ever})\n    AND {bars_a_repeat}"),
        ),
    ]


def _repair(layout: SchemaLayout, drift: Drift) -> Command:
    if index := INDEXES.get(drift.subject):
        return Command(
            step="Build the index again, outside a transaction. Workers carry on meanwhile.",
            sql=f"CREATE INDEX CONCURRENTLY IF NOT EXISTS {drift.subject} ON {layout.name_of('job')} "
            f"({index.columns}) WHERE {index.condition};",
        )
    return Command(
        step="Take a backup. BullMQ does not repeat a migration, so let the same release migrate an empty database "
        "under the same schema name, and copy what is missing from there with pg_dump."
    )


def query_for(installed: Installed, proof: Proof) -> str | None:
    """The proofs of BullMQ's own facts. None prints a job's error, payload, id or key."""
    layout, queue, shown = installed.layout, literal(proof.queue or ""), partial(as_shown, harmless=proof.shown_ids)
    in_queue = f"FROM {layout.name_of('job')} WHERE queue = {queue}"
    return {
        Topic.SCHEDULES: f"SELECT queue, {shown('scheduler_id')},\n"
        f"  pattern, every_ms, {job.time('next_run_ms')} AS next_run, now() "
        f"FROM {layout.name_of('scheduler')}" + (f" WHERE queue = {queue};" if proof.queue else ";"),
        Topic.BACKLOG: f"SELECT state, count(*), "
        f"{job.time('min(coalesce(process_at_ms, added_at_ms))')} AS first_due,\n"
        f"  (SELECT json_object_agg(field, value) FROM {layout.name_of('meta')} WHERE queue = {queue}\n"
        "   AND field IN ('paused', 'concurrency', 'max', 'duration')) AS limits,\n"
        f"  (SELECT {job.time('expire_at_ms')} FROM {layout.name_of('rate_limit')} WHERE queue = {queue}) "
        f"AS rate_window_ends\n{in_queue} AND state IN ('waiting', 'delayed', 'active') GROUP BY state;",
        Topic.KEYS: f"SELECT {shown('job_id')},\n  state, {job.time('locked_until_ms')} AS locked_until, now() "
        f"FROM {layout.name_of('dedup')}\nJOIN {layout.name_of('job')} USING (queue) WHERE queue = {queue} "
        "AND id = job_id AND expire_at_ms IS NULL\n"
        "  AND state IN ('active', 'completed', 'failed') ORDER BY processed_at_ms LIMIT 20;",
        Topic.DROPS: dropped.proof_of(layout, proof),
        Topic.MIGRATIONS: f"{inventory(installed, ['job'])};",
    }.get(proof.topic)
