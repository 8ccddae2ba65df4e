"""Recovery commands. Each re-checks the job's state, so pasting one late or twice does no extra harm."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from queue_doctor.backends.graphile import drifts, replaced, statements
from queue_doctor.backends.graphile import expressions as job
from queue_doctor.backends.graphile.expressions import LOCK_LIFETIME, NAMED_QUEUES, PAYLOADS
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.error_groups import has_error
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.inventory import inventory
from queue_doctor.backends.reader.pasted import of_slice
from queue_doctor.db.sql import as_shown, is_one_of, literal
from queue_doctor.model import remedies as do
from queue_doctor.model.changes import Action
from queue_doctor.model.keys import HeldKey, Holder
from queue_doctor.model.maintenance import Drift
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.report import Command
from queue_doctor.model.storage import LONG_KEPT
from queue_doctor.model.verdict import Risk

_DELETION_BATCH = 5000
_ROUNDING = timedelta(milliseconds=1)
"""Times reach us as floats, and may be off by a microsecond."""
_UNLOCK = "locked_at = NULL, locked_by = NULL"
# A dead job that kept its job key would have every new job with that key discarded under unsafe_dedupe.
_GIVE_UP = f"attempts = max_attempts, key = NULL, last_error = '{job.FAILED_BY_HAND}', updated_at = now()"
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
            chosen = (
                f"{statements.of_task(layout.name_of, literal(task))} "
                f"AND id IN ({', '.join(str(int(each)) for each in ids)})"
            )
            step = f"Once the worker is gone, unlock the job, which starts again from the top. {_SPARES_THE_LIVING}"
            return [Command(step=step, sql=_unlock(layout, chosen, started_by, _UNLOCK), avoid=(_AS_OWNER,))]
        case do.RestoreConsumer(task):
            return _restore_worker(layout, task)
        case do.FreeKey(held) if held.holder is Holder.RUNNING:
            step = (
                "Once it is gone, unlock the holder. It starts again from the top, unless that was its last attempt: "
                "then it is left failed, and the jobs behind it run."
            )
            return [_free_holder(layout, held, _UNLOCK, step)]
        case do.FreeKey(held):
            return [_free_lock(layout, held)]
        case do.SkipHolder(held) if held.holder is Holder.RUNNING:
            step = "Or, only if it can never succeed, fail it for good. The jobs behind it then run without it."
            return [_free_holder(layout, held, f"{_UNLOCK},\n    {_GIVE_UP}", step)]
        case do.RunHolders(holding):
            retry = _change(layout, Action.RETRY, holding.queue, replaced.failed_holders(holding))
            return [Command(sql=retry, avoid=(_AS_OWNER,))]
        case do.ReleaseHolders(holding):
            return [_clear_keys(layout, holding)]
        case do.RunPutOff(task):
            return [Command(sql=_change(layout, Action.PROMOTE, task, replaced.put_off(remedy)), avoid=(_AS_OWNER,))]
        case do.StopDropping(is_replaced):
            return [Command(step=_PRESERVE_RUN_AT if is_replaced else _AVOID_DEDUPE)]
        case do.ParkJobs():
            return [_park(layout, remedy)]
        case do.DeleteLeftovers():
            return [_delete_leftovers(layout, remedy)]
        case do.DropOldTicks():
            return [_drop_old_ticks(layout, remedy)]
        case do.RepairSchema(found):
            return [_repair(layout, found)]
        case do.RestartSweep():
            step = (
                "Start a worker that keeps running: each one sweeps within a minute, and then every 10. runOnce() and "
                "--once never do. The jobs that it frees start again from the top."
            )
            return [Command(step=step)]
    return ()


def _change(layout: SchemaLayout, action: Action, task: str, conditions: Sequence[str], limit: str = "ALL") -> str:
    """Does the action to the task's jobs that meet the conditions, which are checked again once a job is locked."""
    chosen = "\n    AND ".join([statements.of_task(layout.name_of, literal(task)), *conditions])
    ids = f"ARRAY(\n  SELECT id FROM {chosen}\n  ORDER BY id FOR UPDATE LIMIT {limit})"
    return f"{statements.change(layout, action, ids)};"


def _retry_batch(installed: Installed, retry: do.RetryFailed) -> Command:
    layout = installed.layout
    conditions = (
        has_error(retry.error, job.MESSAGE, searched=statements.WHOLE_ERROR),
        statements.died_before(literal(retry.end)),
        statements.died_from(literal(retry.start)),
        f"NOT {statements.was_replaced(layout)}{of_slice(installed.system, retry)}",
    )
    return Command(
        sql=_change(layout, Action.RETRY, retry.queue, conditions, str(retry.batch)),
        avoid=(
            "Do not retry a job that the command passes over without reading it: it was changed as if a newer job "
            "had taken over its job key, and so its work. If none did, retry it by its id.",
            "Do not use rescheduleJobs() in JavaScript for this: it ignores `attempts: 0`, and the job stays dead.",
            _AS_OWNER,
        ),
    )


def _unlock(layout: SchemaLayout, chosen: str, taken_before: datetime, changes: str) -> str:
    """Unlocks jobs together with their named queues. It goes by the time of the lock, which a later run lacks."""
    jobs, is_same_lock = layout.name_of(PAYLOADS), f"locked_at < {literal(taken_before)}"
    # A job that was taken within a minute of the stuck one is no sign that the worker outlived it.
    return (
        f"WITH freed AS (\n  UPDATE {jobs} AS stuck SET {changes}\n"
        f"  WHERE {is_same_lock} AND id IN (SELECT id FROM {chosen})\n"
        f"    AND NOT EXISTS (SELECT FROM {jobs} WHERE locked_by = stuck.locked_by\n"
        "      AND locked_at > now() - interval '5 minutes' AND locked_at > stuck.locked_at + interval '1 minute')\n"
        "  RETURNING id, job_queue_id),\n"
        f"queues AS (\n  UPDATE {layout.name_of(NAMED_QUEUES)} SET {_UNLOCK}\n"
        f"  WHERE {is_same_lock} AND id IN (SELECT job_queue_id FROM freed))\n"
        "SELECT id FROM freed;"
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
        Command(
            step="Once they are gone, unlock their jobs and named queues, as any live worker does after 4 hours. "
            "The jobs start again from the top, but one on its last attempt is left failed. This passes over a "
            "worker that also holds other jobs.",
            sql=f"SELECT {layout.name_of('force_unlock_workers')}(ARRAY(\n  SELECT locked_by {by_worker}"
            f"  HAVING bool_and({is_stuck})));",
            avoid=(
                "Do not call force_unlock_workers for a process that may be alive: from 0.17, one id covers all of "
                "its jobs, and they would run twice.",
                "Do not delete a locked job, or use complete_jobs on it: its named queue would stay locked.",
                _AS_OWNER,
            ),
        ),
        Command(
            step="If a worker was passed over, and is gone too, unlock only these jobs and their named queues. "
            + _SPARES_THE_LIVING,
            sql=_unlock(layout, statements.of_task(layout.name_of, literal(release.queue)), taken_before, _UNLOCK),
        ),
    ]


def _restore_worker(layout: SchemaLayout, task: str) -> Sequence[Command]:
    start = Command(
        step="Start one worker that has this task in its task list, and add more gradually. A worker passes over "
        "other tasks, and jobs with a flag that it forbids, without an error."
    )
    if job.sees_locks(layout):
        return [start]
    return [
        start,
        Command(
            step="If the jobs have a queue_name, a job that was deleted while it ran may have left that locked. This "
            "role cannot see such locks. Unless the job may still be running, free the lock.",
            risk=Risk.REVERSIBLE,
            # The age is checked again if a worker takes the lock while this runs. The subquery would not be.
            sql=f"UPDATE {layout.name_of(NAMED_QUEUES)} SET {_UNLOCK}\n"
            "WHERE locked_at < now() - interval '1 minute' AND queue_name IN (\n"
            f"  SELECT queue_name FROM {layout.name_of('jobs')} GROUP BY queue_name\n"
            f"  HAVING bool_or(task_identifier = {literal(task)}) AND count(locked_at) = 0);",
            avoid=(_AS_OWNER,),
        ),
    ]


def _free_holder(layout: SchemaLayout, held: HeldKey, changes: str, step: str) -> Command:
    """Finds the holder by its named queue, since its id may belong to a task that the caller may not see."""
    assert held.held_since
    in_queue = f"{layout.name_of('jobs')} WHERE {is_one_of('queue_name', [held.key])}"
    sql = _unlock(layout, in_queue, held.held_since + _ROUNDING, changes)
    return Command(step=f"{step} {_SPARES_THE_LIVING}", sql=sql, avoid=(_AS_OWNER,))


def _free_lock(layout: SchemaLayout, held: HeldKey) -> Command:
    assert held.held_since
    return Command(
        sql=f"UPDATE {layout.name_of(NAMED_QUEUES)} SET {_UNLOCK}\n"
        f"WHERE {is_one_of('queue_name', [held.key])} AND locked_at < {literal(held.held_since + _ROUNDING)};",
        avoid=(_AS_OWNER,),
    )


def _clear_keys(layout: SchemaLayout, holding: do.Holding) -> Command:
    chosen = [statements.of_task(layout.name_of, literal(holding.queue)), *replaced.failed_holders(holding)]
    ids = "\n    AND ".join(chosen)
    return Command(
        step="Or leave them failed and clear their job keys, so that the next add is stored.",
        sql=f"UPDATE {layout.name_of(PAYLOADS)} SET key = NULL WHERE id IN (\n  SELECT id FROM {ids} FOR UPDATE);",
        avoid=(_AS_OWNER,),
    )


def _park(layout: SchemaLayout, park: do.ParkJobs) -> Command:
    # permanently_fail_jobs would pass over a job that its dead worker still has locked.
    return Command(
        step="Fail these jobs for good, which keeps their payloads. One that is locked stays so until it is released "
        "as a stuck job. To bring one back, call reschedule_jobs with `attempts => 0`.",
        sql=f"UPDATE {layout.name_of(PAYLOADS)} SET {_GIVE_UP}\n"
        f"WHERE id IN ({', '.join(map(literal, park.job_ids))}) AND attempts > 1 AND last_error IS NULL;",
        avoid=(_AS_OWNER,),
    )


def _delete_leftovers(layout: SchemaLayout, delete: do.DeleteLeftovers) -> Command:
    long_ago = literal(delete.as_of - LONG_KEPT)
    is_old = (statements.died_before(long_ago), statements.is_unchanged_from(long_ago))
    return Command(sql=_change(layout, Action.CLEAN, delete.queue, is_old, str(_DELETION_BATCH)), avoid=(_AS_OWNER,))


def _drop_old_ticks(layout: SchemaLayout, drop: do.DropOldTicks) -> Command:
    ticks = job.waiting_ticks(layout.name_of("jobs"), layout.name_of(PAYLOADS), literal(drop.queue))
    is_old_tick = (
        f"id IN (SELECT id FROM (\n{ticks}) AS ticks\n"
        f"  WHERE schedule = {literal(drop.key)} AND sent_at < {literal(drop.newest_at - _ROUNDING)})"
    )
    is_untried = "attempts = 0 AND locked_at IS NULL"
    return Command(sql=_change(layout, Action.REMOVE, drop.queue, [is_untried, is_old_tick]), avoid=(_AS_OWNER,))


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
