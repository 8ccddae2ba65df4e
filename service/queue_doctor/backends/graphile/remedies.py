"""The steps of a recovery, and the proofs of findings."""

from collections.abc import Sequence
from datetime import timedelta

from queue_doctor.backends.graphile import drifts, replaced, statements
from queue_doctor.backends.graphile import expressions as job
from queue_doctor.backends.graphile.expressions import LOCK_LIFETIME, NAMED_QUEUES
from queue_doctor.backends.graphile.recoveries import change_for
from queue_doctor.backends.job_change import holders_of, step_for
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.error_groups import has_error
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.inventory import inventory
from queue_doctor.backends.reader.pasted import of_slice
from queue_doctor.db.sql import as_shown, literal
from queue_doctor.model import recoveries as to
from queue_doctor.model import remedies as do
from queue_doctor.model.changes import Action
from queue_doctor.model.dropped import HolderState
from queue_doctor.model.keys import Holder
from queue_doctor.model.maintenance import Drift
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.report import Command
from queue_doctor.model.verdict import Risk

_SPARES_THE_LIVING = "This passes over a worker that holds a job which it took in the last 5 minutes, as it is alive."
_PRESERVE_RUN_AT = (
    "Add these jobs with jobKeyMode 'preserve_run_at'. A replaced job then gets the new payload, and keeps its time "
    "and its place in line."
)
_AVOID_DEDUPE = "Add these jobs without jobKeyMode 'unsafe_dedupe'. The other modes take the key from a failed job."
_AS_OWNER = (
    "Do not run the changes as any role but the schema's owner: row-level security lets them succeed and touch nothing."
)
LEVERS = {
    do.Lever.SLOTS: "Raise the "
    "workers' concurrency and maxPoolSize, or start more of them, if what the jobs call has room.",
    do.Lever.TIME_LIMIT: "Give the "
    "task's calls a timeout, as with AbortSignal.timeout: graphile-worker has none for a job.",
    do.Lever.OWN_WORKERS: "Run the large task in a worker whose task list has it alone, "
    "and take it off the others' lists. "
    "Or add its jobs with a higher priority number, which reschedule_jobs can also give to those that wait.",
    do.Lever.KEYS: "Add the jobs with a finer queueName, or with none: a named queue runs one job at a time.",
}


def commands_for(installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    layout = installed.layout
    match remedy:
        case do.RetryFailed():
            return [_retry_batch(installed, remedy)]
        case do.ReleaseStuck():
            return _release(layout, remedy)
        case do.TakeBack(task, ids, started_by):
            step = f"Once the worker is gone, unlock the job, which starts again from the top. {_SPARES_THE_LIVING}"
            return [_step(layout, task, to.ReleaseJobs(job_ids=list(ids), taken_before=started_by), step=step)]
        case do.RestoreConsumer(task):
            return _restore_worker(layout, task)
        case do.FreeKey(held) if held.holder is Holder.RUNNING:
            step = (
                "Once it is gone, unlock the holder. It starts again from the top, unless that was its last attempt: "
                f"then it is left failed, and the jobs behind it run. {_SPARES_THE_LIVING}"
            )
            free = to.FreeKey(holder_state=held.holder, key=held.key, held_since=held.held_since)
            return [_step(layout, held.queue, free, step=step)]
        case do.FreeKey(held):
            free = to.FreeKey(holder_state=Holder.GONE, key=held.key, held_since=held.held_since)
            return [_step(layout, held.queue, free)]
        case do.SkipHolder(held) if held.holder is Holder.RUNNING:
            step = "Or, only if it can never succeed, fail it for good. The jobs behind it then run without it."
            skip = to.SkipHolder(holder_state=held.holder, key=held.key, held_since=held.held_since)
            return [_step(layout, held.queue, skip, step=f"{step} {_SPARES_THE_LIVING}")]
        case do.RunHolders(holding):
            return [_step(layout, holding.queue, holders_of(to.RunHolders, holding))]
        case do.ReleaseHolders(holding):
            step = "Or leave them failed and clear their job keys, so that the next add is stored."
            return [_step(layout, holding.queue, holders_of(to.ReleaseHolders, holding), step=step)]
        case do.RunPutOff(task, added_before):
            return [_step(layout, task, to.RunHolders(state=HolderState.DELAYED, since=added_before))]
        case do.StopDropping(is_replaced):
            return [Command(step=_PRESERVE_RUN_AT if is_replaced else _AVOID_DEDUPE)]
        case do.ParkJobs(task, ids):
            step = (
                "Fail these jobs for good, which keeps their payloads. One that is locked stays so until it is "
                "released as a stuck job. To bring one back, call reschedule_jobs with `attempts => 0`."
            )
            return [_step(layout, task, to.ParkJobs(job_ids=list(ids)), step=step)]
        case do.DeleteLeftovers(task, as_of):
            return [_step(layout, task, to.DeleteLeftovers(as_of=as_of))]
        case do.DropOldTicks(task, key, newest_at):
            return [_step(layout, task, to.DropOldTicks(scheduler_id=key, sent_before=newest_at))]
        case do.RepairSchema(found):
            return [_repair(layout, found)]
        case do.RestartSweep():
            step = (
                "Start a worker that keeps running: each one sweeps within a minute, and then every 10. runOnce() and "
                "--once never do. The jobs that it frees start again from the top."
            )
            return [Command(step=step)]
    return ()


def _step(
    layout: SchemaLayout,
    task: str,
    recovery: to.Recovery,
    *avoid: str,
    step: str | None = None,
    risk: Risk | None = None,
) -> Command:
    return step_for(change_for(layout, task, recovery), task, recovery, *avoid, _AS_OWNER, step=step, risk=risk)


def _retry_batch(installed: Installed, retry: do.RetryFailed) -> Command:
    layout = installed.layout
    conditions = (
        statements.is_of_task(layout.name_of, literal(retry.queue)),
        has_error(retry.error, job.MESSAGE, searched=statements.WHOLE_ERROR),
        statements.died_before(literal(retry.end)),
        statements.died_from(literal(retry.start)),
        f"NOT {statements.was_replaced(layout)}{of_slice(installed.system, retry)}",
    )
    return Command(
        sql=statements.change_some(layout, Action.RETRY, "\n    AND ".join(conditions), retry.batch) + ";",
        avoid=(
            "Do not retry a job that the command passes over without reading it: it was changed as if a newer job "
            "had taken over its job key, and so its work. If none did, retry it by its id.",
            "Do not use rescheduleJobs() in JavaScript for this: it ignores `attempts: 0`, and the job stays dead.",
            _AS_OWNER,
        ),
    )


def _release(layout: SchemaLayout, release: do.ReleaseStuck) -> Sequence[Command]:
    jobs = layout.name_of("jobs")
    taken_before = release.as_of - timedelta(seconds=release.limits.age_seconds)
    is_stuck = f"task_identifier = {literal(release.queue)} AND locked_at < {literal(taken_before)}"
    by_worker = f"FROM {jobs} WHERE locked_at IS NOT NULL GROUP BY locked_by\n"
    return [
        Command(
            step="See what else those workers hold. One that has taken a job lately is probably alive.",
            risk=Risk.NONE,
            sql=f"SELECT {as_shown('locked_by', release.workers)},\n"
            f"  count(*) AS jobs, max(locked_at) AS last_taken\n{by_worker}"
            f"HAVING bool_or({is_stuck});",
        ),
        _step(
            layout,
            release.queue,
            to.ReleaseJobs(taken_before=taken_before, only_idle_workers=True),
            "Do not call force_unlock_workers for a process that may be alive: from 0.17, one id covers all of its "
            "jobs, and they would run twice.",
            "Do not delete a locked job, or use complete_jobs on it: its named queue would stay locked.",
            step="Once they are gone, unlock their jobs and named queues, as any live worker does after 4 hours. "
            "The jobs start again from the top, but one on its last attempt is left failed. This passes over a "
            "worker that also holds other jobs.",
        ),
        _step(
            layout,
            release.queue,
            to.ReleaseJobs(taken_before=taken_before),
            step="If a worker was passed over, and is gone too, unlock only these jobs and their named queues. "
            + _SPARES_THE_LIVING,
        ),
    ]


def _restore_worker(layout: SchemaLayout, task: str) -> Sequence[Command]:
    start = Command(
        step="Start one worker that has this task in its task list, and add more gradually. A worker passes over "
        "other tasks, and jobs with a flag that it forbids, without an error."
    )
    if job.sees_locks(layout):
        return [start]
    step = (
        "If the jobs have a queue_name, a job that was deleted while it ran may have left that locked. This role "
        "cannot see such locks. Unless the job may still be running, free the lock."
    )
    return [start, _step(layout, task, to.FreeKey(holder_state=Holder.GONE), step=step, risk=Risk.REVERSIBLE)]


def _repair(layout: SchemaLayout, found: Drift) -> Command:
    if index := drifts.INDEXES.get(found.subject):
        return Command(
            step="Make it again, outside a transaction. The library will not, as its migration is on record.",
            sql=f"CREATE {'' if index.rest else 'UNIQUE '}INDEX CONCURRENTLY IF NOT EXISTS {found.subject}\n"
            f"ON {layout.name_of(index.table)} ({index.columns}){index.rest};",
        )
    what = "the rows of the migrations table" if found.kind == "version" else "its definition"
    return Command(
        step=f"Take a backup. Then restore {what} from an earlier one, or from an empty database that the release "
        "which last migrated this schema has set up with `graphile-worker --schema-only`."
    )


def query_for(installed: Installed, proof: Proof) -> str | None:
    """The proofs of graphile-worker's own facts. None prints a job's error, payload or key."""
    layout = installed.layout
    jobs = layout.name_of("jobs")
    of_task = f"FROM {jobs} WHERE task_identifier = {literal(proof.queue or '')}"
    locks = layout.name_of(NAMED_QUEUES) if job.sees_locks(layout) else jobs
    worker, named_queue = as_shown("locked_by", proof.shown_ids), as_shown("queue_name", proof.shown_ids)
    return {
        Topic.BACKLOG: f"SELECT {named_queue}, count(*) AS due,\n"
        f"  min({job.DUE_AT}) AS first_due,\n  max(attempts) AS most_attempts\n"
        f"{of_task}\n  AND {job.IS_QUEUED} AND run_at <= now() GROUP BY 1 ORDER BY 3 LIMIT 20;",
        Topic.KEYS: f"SELECT {named_queue},\n  locked_at, {worker}, waiting\n"
        f"FROM {locks} JOIN (\n  SELECT queue_name, count(*) AS waiting {of_task}\n"
        f"    AND {job.IS_QUEUED} AND run_at <= now() GROUP BY 1) AS behind USING (queue_name)\n"
        "WHERE locked_at IS NOT NULL ORDER BY locked_at LIMIT 20;",
        Topic.MAINTENANCE: "SELECT count(*) AS stale_locks, min(locked_at) AS oldest\n"
        f"FROM (SELECT locked_at FROM {jobs}{f' UNION ALL SELECT locked_at FROM {locks}' * (locks != jobs)}) AS locks\n"
        f"WHERE locked_at < now() - {LOCK_LIFETIME};",
        Topic.DROPS: replaced.proof_of(layout, proof),
        Topic.MIGRATIONS: f"{inventory(installed, drifts.INDEXED_TABLES)};",
    }.get(proof.topic)
