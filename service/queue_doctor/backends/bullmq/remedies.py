"""The steps of a recovery, and the proofs of findings."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial

from queue_doctor.backends.bullmq import dropped, recoveries, statements
from queue_doctor.backends.bullmq import expressions as job
from queue_doctor.backends.bullmq.drifts import INDEXES
from queue_doctor.backends.job_change import holders_of, step_for
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.error_groups import has_error
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.inventory import inventory
from queue_doctor.backends.reader.pasted import of_slice
from queue_doctor.db.sql import as_shown, literal
from queue_doctor.model import recoveries as to
from queue_doctor.model import remedies as do
from queue_doctor.model.dropped import HolderState
from queue_doctor.model.keys import HeldKey, Holder
from queue_doctor.model.maintenance import Drift
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.report import Command
from queue_doctor.model.verdict import Risk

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
            return [_step(layout, holding.queue, holders_of(to.RunHolders, holding))]
        case do.RunHolders(holding):
            return [_step(layout, holding.queue, holders_of(to.RunHolders, holding), _ERASES_THE_ERROR)]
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


def _step(
    layout: SchemaLayout,
    queue: str,
    recovery: to.Recovery,
    *avoid: str,
    step: str | None = None,
    risk: Risk | None = None,
) -> Command:
    return step_for(recoveries.change_for(layout, queue, recovery), queue, recovery, *avoid, step=step, risk=risk)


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
    return Command(sql=recoveries.retry(layout, conditions, retry.batch).statement("") + ";", avoid=avoid)


def _free_key(layout: SchemaLayout, held: HeldKey, as_of: datetime) -> Command:
    holder = held.holder_id or ""
    avoid = "Do not wait for the discarded jobs: they were never stored, and their producer must add them again."
    if held.holder is Holder.RUNNING:
        return _step(layout, held.queue, to.ReleaseJobs(job_ids=[holder], stuck_at=as_of), avoid)
    step = "Release the deduplication id. Adding a job with the jobId of a finished one takes it again, for good."
    return _step(layout, held.queue, to.FreeKey(holder_state=Holder.GONE, holder_id=holder), avoid, step=step)


def _release_stuck(layout: SchemaLayout, release: do.ReleaseStuck) -> Sequence[Command]:
    return [
        Command(
            step="Once it is gone, start a worker for this queue. Its stall check takes the jobs back within about "
            "two stalledIntervals (a minute by default), and they start again from the top.",
            avoid=("Do not remove these jobs to unstick the queue: a lapsed lock no longer protects them.",),
        ),
        _step(
            layout,
            release.queue,
            to.ReleaseJobs(stuck_at=release.as_of),
            step="If every worker runs with skipStalledCheck, put the jobs back yourself. This does not count as a "
            "stall, so a job that kills its worker is not stopped by maxStalledCount.",
        ),
    ]


def _unblock(layout: SchemaLayout, retry: do.RetryChildren) -> Sequence[Command]:
    return [
        _step(
            layout,
            retry.queue,
            to.RetryChildren(failed_before=retry.as_of),
            "Do not remove or clean the failed children: their parent then runs without their results, and clean() "
            "deletes a parent that is in the same queue.",
            _ERASES_THE_ERROR,
            step="Retry the failed children. Each parent runs once all of its own have succeeded. Where a child "
            "failed with a child of its own, this retries that one: repeat it once that has succeeded. A child that "
            "was delayed as a poison job needs job.promote() instead.",
        ),
        _step(
            layout,
            retry.queue,
            to.ForgetChildren(parent_ids=list(retry.sample_parent_ids)),
            step="Only if get_flow shows children whose rows are gone, and the parents can do without their "
            "results: stop waiting for those. This covers the parents in sampleJobIds.",
            risk=Risk.DESTRUCTIVE,
        ),
    ]


def _park(layout: SchemaLayout, park: do.ParkJobs) -> Command:
    step = (
        "Delay these jobs by a year, keeping their payloads. One that a live worker holds is passed over, so repeat "
        "until each id has been returned. So is a scheduler's job until it has made the next one. job.promote() brings "
        "one back."
    )
    return _step(layout, park.queue, to.ParkJobs(job_ids=list(park.job_ids)), step=step)


def _release_holders(layout: SchemaLayout, holding: do.Holding) -> Command:
    release = holders_of(to.ReleaseHolders, holding)
    if holding.by_key:
        step = "Release their deduplication ids, so that the next add of each is stored and runs."
        return _step(layout, holding.queue, release, step=step)
    step = (
        f"Delete the holders that are {holding.state}, so that the next add of each jobId is stored and runs. Repeat "
        "this until it deletes none. A job that a parent cannot complete without is kept."
    )
    return _step(layout, holding.queue, release, step=step, risk=Risk.DESTRUCTIVE)


def _delete_failed(layout: SchemaLayout, delete: do.DeleteFailed) -> Command:
    return Command(
        step="If nobody will retry or read the old jobs, delete them, repeating this until it deletes none. A job "
        "that a parent cannot complete without is kept.",
        sql=recoveries.clean(layout, literal(delete.queue), delete.before, "state = 'failed'").statement("") + ";",
    )


def _delete_leftovers(layout: SchemaLayout, delete: do.DeleteLeftovers) -> Sequence[Command]:
    return [
        _step(
            layout,
            delete.queue,
            to.DeleteLeftovers(as_of=delete.as_of),
            step="Delete them in batches, repeating this until it deletes none. Then set removeOnComplete and "
            "removeOnFail to an age or a count. This keeps a job that a parent cannot complete without, and one "
            "that completed under a jobId of its own, which stops the same work from being added again.",
        ),
        _step(
            layout,
            delete.queue,
            to.DeleteLeftovers(as_of=delete.as_of, with_own_ids=True),
            step="Only if no producer will add those jobIds again, delete those jobs too, in the same way.",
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
