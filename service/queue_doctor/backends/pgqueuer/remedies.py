"""The steps of a recovery, in PgQueuer's own terms."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.pgqueuer.tables import Tables
from queue_doctor.backends.reader.fact import Ask, Fact, Installed, Pool, Size
from queue_doctor.backends.reader.pasted import chosen_by
from queue_doctor.db.sql import literal
from queue_doctor.model import remedies as do
from queue_doctor.model.failures import Failures
from queue_doctor.model.report import Command
from queue_doctor.model.snapshot import Section
from queue_doctor.model.storage import LONG_KEPT

LEVERS = MappingProxyType(
    {
        do.Lever.SLOTS: "Raise the entrypoint's concurrency_limit or the workers' max_concurrent_tasks, or start more "
        "workers, if what the jobs call has room. concurrency_limit counts the jobs of all workers together.",
        do.Lever.POLLING: "Check that the workers receive notifications, with `pgq listen`, and lower dequeue_timeout.",
        do.Lever.TIME_LIMIT: "Give the handler's calls a timeout, as with asyncio.timeout: PgQueuer has none for jobs.",
        do.Lever.OWN_WORKERS: "Give the large entrypoint a concurrency_limit or workers of its own, or enqueue its "
        "jobs with a lower priority.",
    }
)
_ONLY_HELD_JOBS = (
    'Do not count on a retry where the entrypoint lacks on_failure="hold": PgQueuer has deleted those jobs with their '
    "payloads, so the application must enqueue them again. failed_jobs shows them in the state exception."
)


@dataclass(frozen=True)
class Held(Section):
    title = "queues with held jobs"
    queues: Collection[str]


HELD = Fact(
    "the held jobs",
    [Held],
    lambda _: Ask(
        {"held": "SELECT DISTINCT queue FROM held"}, [Pool("held", [Phase.FAILED], "queue", size=Size.STORM)]
    ),
    lambda _, answers: {Held: Held({row["queue"] for row in answers["held"]})},
    improves=[Failures],
)
"""Only a held job can be retried, so this decides which step a failure gets."""


def commands_for(tables: Tables, installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    system, jobs = installed.system, f"{tables.jobs} AS job"

    def logged(changes: str) -> str:
        """The library looks up a job's status in the log, and no trigger writes there."""
        return (
            f"WITH changed AS (UPDATE {jobs}\nSET {changes}, updated = now(), queue_manager_id = NULL\n"
            f"WHERE {chosen_by(system, remedy)}\nRETURNING id, status, entrypoint, priority)\n"
            f"INSERT INTO {tables.log} (job_id, status, entrypoint, priority) TABLE changed;"
        )

    match remedy:
        case do.RetryFailed() if tables.is_current and _holds_jobs(installed, remedy.queue):
            # As `pgq requeue` does it, except that a unique index would refuse a dedupe key that is in use again.
            changes = "status = 'queued', execute_after = now(), attempts = 0, dedupe_key = NULL"
            return [Command(sql=logged(changes), avoid=(_ONLY_HELD_JOBS,))]
        case do.RetryFailed():
            step = (
                "Once the cause is gone, have the application enqueue the lost work again, one job first. PgQueuer "
                "deletes a job that fails for good, with its payload. failed_jobs lists their ids and times."
            )
            return [Command(step=step + ' To keep such jobs, set on_failure="hold".' * tables.is_current)]
        case do.ReleaseStuck() | do.TakeBack():
            step = "Once it is gone, put its jobs back in the queue. They start again from the top."
            if tables.is_current:
                step += (
                    " Any worker that has this entrypoint does so by itself after heartbeat_timeout: see that one runs."
                )
            sql = f"UPDATE {jobs} SET status = 'queued', queue_manager_id = NULL\nWHERE {chosen_by(system, remedy)};"
            return [Command(step=step, sql=sql)]
        case do.ParkJobs() if tables.is_current:
            step = (
                "Put these jobs on hold, which keeps their rows. `pgq requeue ID` brings one back. A worker takes jobs "
                "in batches, so some may only have died beside the one at fault: requeue them one at a time."
            )
            return [Command(step=step, sql=logged("status = 'failed'"))]
        case do.ParkJobs():
            step = "Put these jobs off for ten years, which keeps their rows. Set execute_after to bring one back."
            return [Command(step=step, sql=logged("status = 'queued', execute_after = now() + interval '10 years'"))]
        case do.DeleteFailed():
            sql = (
                f"WITH gone AS (DELETE FROM {jobs}\nWHERE {chosen_by(system, remedy)}\n"
                "RETURNING id, entrypoint, priority)\n"
                f"INSERT INTO {tables.log} (job_id, status, entrypoint, priority)\n"
                "SELECT id, 'deleted', entrypoint, priority FROM gone;"
            )
            return [Command(sql=sql)]
        case do.DeleteLeftovers(queue, as_of):
            sql = (
                f"DELETE FROM {tables.log} WHERE job_id IN (\n"
                f"  SELECT job_id FROM {tables.log} WHERE entrypoint = {literal(queue)}\n"
                "  AND status IN ('successful', 'exception', 'canceled', 'deleted')\n"
                f"  AND created < {literal(as_of - LONG_KEPT)} LIMIT 10000);"
            )
            return [Command(sql=sql, avoid=("Do not truncate the log: it is the only record of recent failures.",))]
        case do.Unschedule(_, keys):
            ids = ", ".join(str(int(key)) for key in keys)
            sql = f"DELETE FROM {tables.schedules} WHERE id IN ({ids}) AND next_run < now() - interval '2 min';"
            return [Command(sql=sql)]
    return []


def _holds_jobs(installed: Installed, queue: str) -> bool:
    """False only if it is known that none of the queue's failed jobs has a row."""
    held = installed.found.get(Held)
    return held is None or queue in held.queues
