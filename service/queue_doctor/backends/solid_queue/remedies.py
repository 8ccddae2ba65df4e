"""Solid Queue's recoveries. The SQL moves a job's row from one table to another, as the library does."""

from collections.abc import Sequence

from queue_doctor.backends.rails import ruby
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.pasted import chosen_by
from queue_doctor.backends.solid_queue import tables as t
from queue_doctor.db.sql import bound, is_one_of, with_literals
from queue_doctor.model import remedies as do
from queue_doctor.model.keys import HeldKey, Holder
from queue_doctor.model.report import Command
from queue_doctor.model.storage import LONG_KEPT

LEVERS = {
    do.Lever.SLOTS: "Raise threads or processes for its workers in config/queue.yml, if what the jobs call has room.",
    do.Lever.POLLING: "Lower the workers' polling_interval in config/queue.yml.",
    do.Lever.TIME_LIMIT: "Give the job's calls a timeout: Solid Queue has none for a job.",
    do.Lever.OWN_WORKERS: "Give the large class a queue and a worker of its own, or a higher priority number.",
    do.Lever.KEYS: "Give limits_concurrency a finer key, or a higher limit.",
}


def commands(installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    tables, system = t.Tables(installed.schema), installed.system
    jobs = tables.name_of(t.JOBS)

    def chosen(*aliases: str) -> str:
        joins = "\n".join(system.joins[alias] for alias in aliases)
        return f"SELECT job.id FROM {jobs} AS job\n{joins}\nWHERE {chosen_by(system, remedy)}"

    match remedy:
        case do.PauseQueue(queue):
            return [Command(code=ruby("SolidQueue::Queue.new({}).pause", queue))]
        case do.ResumeQueue(queue):
            return [Command(code=ruby("SolidQueue::Queue.new({}).resume", queue))]
        case do.RestoreConsumer():
            step = (
                "Start bin/jobs with a worker whose queues in config/queue.yml cover this name. A worker empties the "
                "earlier names in its list first, so a busy one can starve those after it."
            )
            return [Command(step=step)]
        case do.RestartSweep():
            step = (
                "Start or restart bin/jobs with an entry under dispatchers in config/queue.yml. More workers do not "
                "help: they cannot see these jobs."
            )
            return [Command(step=step)]
        case do.RetryFailed():
            # Only Ruby knows a key's limit, so a dispatcher is left to take the key.
            sql = (
                f"WITH {_taken_from(tables, t.FAILED, chosen('failed'))},\n"
                f"keyed AS ({_schedule(tables)} WHERE concurrency_key IS NOT NULL)\n"
                f"{_make_ready(tables)} WHERE concurrency_key IS NULL;"
            )
            avoid = "Do not count on retry_on afterwards: as with retry_all, a job that used it up gets one more try."
            return [Command(sql=sql, avoid=(avoid,))]
        case do.FreeKey(held) if held.holder is Holder.GONE:
            step = "Release the key, and have a dispatcher give it to the first job in line. One must be running."
            return [Command(step=step, sql=_release(tables, held))]
        case do.FreeKey(held) if held.holder is Holder.PARKED:
            return [
                Command(step="Resume the holder's queue, or start a worker for it: a job takes its key when ready.")
            ]
        case do.ReleaseStuck() | do.TakeBack() | do.FreeKey():
            step = (
                "Once it is gone, make its jobs ready again, as a clean shutdown would. They start again from the top. "
                "Do this before bin/jobs is started: a supervisor fails the jobs of a dead worker, with no retry."
            )
            sql = f"WITH {_taken_from(tables, t.CLAIMED, chosen('claimed'))}\n{_make_ready(tables)};"
            return [Command(step=step, sql=sql)]
        case do.DropOldTicks():
            # A ready job with a key holds it, and only Ruby can hand that on.
            sql = (
                f"WITH old AS ({chosen('scheduled', 'ready', 'blocked')}),\n"
                f"unready AS (DELETE FROM {tables.name_of(t.READY)} USING {jobs} AS job\n"
                "  WHERE job_id IN (TABLE old) AND job.id = job_id AND concurrency_key IS NULL RETURNING job_id),\n"
                f"unblocked AS (DELETE FROM {tables.name_of(t.BLOCKED)} WHERE job_id IN (TABLE old) RETURNING job_id)\n"
                f"DELETE FROM {jobs} WHERE id IN (TABLE unready UNION ALL TABLE unblocked);"
            )
            return [Command(sql=sql)]
        case do.DeleteFailed():
            sql = (
                f"WITH {_taken_from(tables, t.FAILED, chosen('failed'))}\nDELETE FROM {jobs} WHERE id IN (TABLE moved);"
            )
            return [Command(sql=sql)]
        case do.DeleteLeftovers(queue, as_of):
            sql = (
                f"DELETE FROM {jobs} WHERE id IN (SELECT id FROM {jobs}\n  WHERE queue_name = {bound(queue)} "
                f"AND finished_at < {tables.clock(t.JOBS)(bound(as_of - LONG_KEPT))} LIMIT 10000);"
            )
            avoid = "Do not leave it at that: add SolidQueue::Job.clear_finished_in_batches to config/recurring.yml."
            return [Command(sql=with_literals(sql), avoid=(avoid,))]
    return []


def _taken_from(tables: t.Tables, table: str, ids: str) -> str:
    """Defines `moved`. Of two sessions that delete a row only one gets it, so no job is moved twice."""
    return f"moved AS (DELETE FROM {tables.name_of(table)} WHERE job_id IN (\n{ids})\nRETURNING job_id)"


def _move_to(tables: t.Tables, table: str, *times: str) -> str:
    return (
        f"INSERT INTO {tables.name_of(table)} (job_id, queue_name, priority, {', '.join(times)})\n"
        f"SELECT id, queue_name, priority, {', '.join(tables.clock(table).now for _ in times)}\n"
        f"FROM moved JOIN {tables.name_of(t.JOBS)} ON id = job_id"
    )


def _make_ready(tables: t.Tables) -> str:
    return _move_to(tables, t.READY, "created_at")


def _schedule(tables: t.Tables) -> str:
    return _move_to(tables, t.SCHEDULED, "created_at", "scheduled_at")


def _release(tables: t.Tables, held: HeldKey) -> str:
    first = (
        f"SELECT job_id, concurrency_key FROM {tables.name_of(t.BLOCKED)}\n"
        f"  WHERE {is_one_of('concurrency_key', [held.key])}\n"
        f"  AND concurrency_key NOT IN (SELECT concurrency_key FROM ({tables.holders}) AS holder)\n"
        "  ORDER BY priority, job_id LIMIT 1"
    )
    return (
        f"WITH next_job AS ({first}),\n"
        f"released AS (DELETE FROM {tables.name_of(t.SEMAPHORES)}\n"
        "  WHERE key IN (SELECT concurrency_key FROM next_job)),\n"
        f"{_taken_from(tables, t.BLOCKED, 'SELECT job_id FROM next_job')}\n{_schedule(tables)};"
    )
