"""Solid Queue, the default of Rails. A job has no state: that is whichever other table has a row for it."""

from dataclasses import replace
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import heartbeats
from queue_doctor.backends.declaration import Columns, Listing, OldJobs, Phase, Recent, Rows, System, long_before
from queue_doctor.backends.rails import IS_ALIVE_FOR, NO_TIMEOUT
from queue_doctor.backends.reader import probes
from queue_doctor.backends.reader.jobs import LARGE_BYTES
from queue_doctor.backends.solid_queue import tables as t
from queue_doctor.backends.solid_queue.facts import IDLE_KEYS, SCHEDULES, proofs
from queue_doctor.backends.solid_queue.remedies import LEVERS, commands
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import epoch
from queue_doctor.model.failures import Ending, LongFailures, NearExpiries
from queue_doctor.model.maintenance import Drifts
from queue_doctor.model.queues import EmptyQueues, Redeliveries
from queue_doctor.model.schedules import Duplicates

_HEARTBEAT_SECONDS = 60
"""The library's default. It is set in the application's code, so the tables do not show it."""
_LOST_WORKER = ("ProcessPruned", "ProcessExit", "ProcessMissing", "ThreadTerminated")
_EXECUTIONS = {
    "scheduled": t.SCHEDULED,
    "ready": t.READY,
    "blocked": t.BLOCKED,
    "claimed": t.CLAIMED,
    "failed": t.FAILED,
    "tick": t.TICKS,
}


class SolidQueue(Backend):
    name = "solid_queue"
    title = "Solid Queue"
    usual_schema = "public"
    required_columns = MappingProxyType(
        {
            t.JOBS: "id queue_name class_name arguments priority active_job_id scheduled_at finished_at "
            "concurrency_key created_at",
            t.SCHEDULED: "job_id scheduled_at created_at",
            t.READY: "job_id queue_name created_at",
            t.BLOCKED: "job_id queue_name concurrency_key expires_at created_at",
            t.CLAIMED: "job_id process_id created_at",
            t.FAILED: "job_id error created_at",
            t.TICKS: "job_id task_key run_at created_at",
            t.PROCESSES: "id kind pid hostname metadata last_heartbeat_at created_at",
            t.PAUSES: "queue_name created_at",
        }
    )
    optional_columns = MappingProxyType({t.TASKS: "key schedule class_name queue_name static created_at updated_at"})
    job_table = t.JOBS
    payload_columns = ("arguments",)
    gaps = MappingProxyType(
        {
            LongFailures: NO_TIMEOUT,
            NearExpiries: NO_TIMEOUT,
            Redeliveries: "Solid Queue fails a job whose worker dies, and does not start it again.",
            Duplicates: "A unique key keeps a Solid Queue task from firing a tick twice.",
            EmptyQueues: "Solid Queue has no table of queues, so one without jobs leaves no trace.",
            Drifts: "Solid Queue records no schema version to compare its tables with.",
        }
    )
    limitations = (
        "A job that awaits a retry shows the classes of its retry_on rule, and no message.",
        "An error that discard_on, rescue_from or a block of retry_on swallows is stored as a success.",
        "A job's start is deleted when it ends, so no run times are known, and a wait includes the run.",
        "Failures are counted once per job, by its latest error. A job that then succeeded is not counted.",
        "Finished jobs are usually deleted after a day, and the ticks of recurring tasks go with them.",
        "Recurring tasks are stored when a scheduler starts. One whose class uses another adapter seems never to fire.",
        "Times with no zone are taken to be in UTC, so default_timezone = :local shifts every age.",
    )
    where_else = (
        'Solid Queue often has a database of its own, named like app_production_queue: see "queue" in '
        "config/database.yml."
    )
    verified_against = "a fixture of Solid Queue 1.5.0's schema and rows"

    def describe(self, schema: Schema) -> System:
        tables = t.Tables(schema)
        jobs, processes, at = tables.name_of(t.JOBS), tables.name_of(t.PROCESSES), tables.clock(t.JOBS)
        seen_at, failed_at = tables.clock(t.PROCESSES), tables.clock(t.FAILED)
        # A run that Active Job retries is finished like a success, and the job goes on in a new row.
        was_retried = f"EXISTS (SELECT FROM {jobs} WHERE active_job_id = job.active_job_id AND id > job.id)"
        is_waiting = "job.finished_at IS NULL AND coalesce(ready.job_id, scheduled.job_id, blocked.job_id) IS NOT NULL"
        # A job that was failed as pruned may have been running after all, and have finished since.
        is_failed = "failed.job_id IS NOT NULL AND job.finished_at IS NULL"
        started_at = tables.clock(t.CLAIMED)("claimed.created_at")
        arrived_at = at("greatest(job.created_at, job.scheduled_at)")
        columns = Columns(
            id="job.id",
            queue="job.queue_name",
            task="job.class_name",
            state=f"CASE WHEN job.finished_at IS NOT NULL THEN CASE WHEN {was_retried}\n"
            "  THEN 'retried' ELSE 'finished' END\n  "
            + " ".join(f"WHEN {name}.job_id IS NOT NULL THEN '{name}'" for name in _EXECUTIONS if name != "tick")
            + " ELSE 'orphaned' END",
            priority="job.priority",
            is_low_priority="job.priority > 0",
            serial="job.id",
            key="job.concurrency_key",
            key_holder="holder.id",
            schedule="tick.task_key",
            payload=t.PAYLOAD,
            may_be_large=f"pg_column_size(job.arguments) >= {LARGE_BYTES}",
            options="json_build_object('active_job_id', job.active_job_id)",
            attempts=f"{t.EARLIER_RUNS}\n  + (job.finished_at IS NOT NULL "
            "OR coalesce(claimed.job_id, failed.job_id) IS NOT NULL)::int",
            created_at=at("job.created_at"),
            due_at=at("job.scheduled_at"),
            arrived_at=arrived_at,
            waiting_since=f"coalesce({tables.clock(t.READY)('ready.created_at')}, {arrived_at})",
            waited_seconds=f"{epoch('job.finished_at')} - {epoch(arrived_at)}",
            started_at=started_at,
            finished_at=f"coalesce({at('job.finished_at')}, {failed_at('failed.created_at')})",
            # No worker can take a scheduled job until a dispatcher has moved it. A backlog behind a job of its own
            # queue is that queue's to work off, and counts as waiting.
            is_blocked=f"(scheduled.job_id IS NOT NULL AND job.scheduled_at <= {at.now}\n"
            "  OR blocked.job_id IS NOT NULL AND holder.queue_name IS DISTINCT FROM job.queue_name)",
            has_failed=t.IS_RETRY,
            failed_at=f"coalesce({failed_at('failed.created_at')}, {at('job.created_at')})",
            error=f"CASE WHEN failed.job_id IS NULL THEN {t.RETRIED_ERROR}\n  ELSE {t.FINAL_ERROR} END",
            worker="coalesce(process.hostname || ':' || process.pid, claimed.process_id::text)",
            # A claim can outlive the row of its process.
            heartbeat_at=f"coalesce({seen_at('process.last_heartbeat_at')}, {started_at})",
            heartbeat_seconds=str(_HEARTBEAT_SECONDS),
            more={"payload_bytes": "pg_column_size(job.arguments)"},
        )
        return System(
            dialect="Solid Queue",
            source=f"{jobs} AS job",
            joins={
                **{
                    alias: f"LEFT JOIN {tables.name_of(table)} AS {alias} ON {alias}.job_id = job.id"
                    for alias, table in _EXECUTIONS.items()
                },
                "process": f"LEFT JOIN {processes} AS process ON process.id = claimed.process_id",
                "holder": f"LEFT JOIN ({tables.holders}) AS holder ON holder.concurrency_key = job.concurrency_key",
            },
            columns=columns,
            rows={
                Phase.WAITING: Rows(is_waiting),
                Phase.RUNNING: Rows("claimed.job_id IS NOT NULL AND job.finished_at IS NULL"),
                Phase.FAILED: Rows(
                    is_failed,
                    Recent(lambda since: f"failed.created_at >= {failed_at(since)}", "failed.created_at"),
                    columns=replace(columns, error=t.FINAL_ERROR, has_failed="true", is_blocked="false"),
                ),
                Phase.COMPLETED: Rows(
                    f"job.finished_at IS NOT NULL AND NOT {was_retried}",
                    Recent(lambda since: f"job.finished_at >= {at(since)}", "job.finished_at"),
                    columns=replace(
                        columns,
                        attempts=f"{t.EARLIER_RUNS} + 1",
                        finished_at=at("job.finished_at"),
                        is_blocked="false",
                        started_at=None,
                        worker=None,
                    ),
                ),
            },
            states={
                **{name: Listing(None, f"{name}.job_id IS NOT NULL") for name in ("scheduled", "ready", "claimed")},
                "finished": Listing(Phase.COMPLETED),
                "retried": Listing(None, f"job.finished_at IS NOT NULL AND {was_retried}"),
            },
            capabilities=[heartbeats(are_readable=True)],
            finished_pages=schema.tables[t.JOBS].pages,
            may_clear_starts=True,
            queues=f"""
                SELECT name, pause.created_at IS NOT NULL AS is_paused, {epoch("pause.created_at")} AS paused_at,
                       {tables.is_served("name")} AS has_consumer
                FROM ({probes.distinct_values(jobs, "queue_name")}) AS queue
                LEFT JOIN {tables.name_of(t.PAUSES)} AS pause ON pause.queue_name = name
            """,
            kept_since=lambda _: f"(SELECT {at('min(finished_at)')} FROM {jobs})",
            old_jobs=OldJobs(lambda now: f"job.finished_at < {at(long_before(now))}"),
            sweeps=_dispatching(tables),
            workers=f"""
                SELECT concat(hostname, ':', pid) AS name,
                       coalesce(CASE WHEN strpos(metadata, '*') = 0 THEN {t.QUEUE_PATTERNS} END, '{{}}') AS queues,
                       {epoch("created_at")} AS started_at, {epoch("last_heartbeat_at")} AS last_seen_at,
                       last_heartbeat_at > {seen_at.now} - {IS_ALIVE_FOR} AS is_alive
                FROM {processes} WHERE kind = 'Worker'
            """,
            endings={f"SolidQueue::Processes::{name}Error": Ending.WORKER_SILENT for name in _LOST_WORKER},
            payload_is_unchecked=True,
            throughput_notes=(
                "Solid Queue deletes a job's start when it ends, so waits and run times are unknown. Jobs that have "
                "been deleted are not counted.",
            ),
            levers=LEVERS,
            extras=[IDLE_KEYS, SCHEDULES] if t.TASKS in schema.tables else [IDLE_KEYS],
            commands=commands,
            proofs=proofs,
        )


def _dispatching(tables: t.Tables) -> str:
    """It goes by the work that is left, since a dispatcher that hangs still sends heartbeats."""
    return (
        f"SELECT 'dispatcher' AS name, NULL::float8 AS last_ran_at, {epoch('min(scheduled_at)')} AS overdue_since,\n"
        "  1 AS period_seconds, false AS is_recorded,\n"
        "  'hands scheduled jobs and retries to the workers: ' || count(*) || ' overdue. '\n"
        f"  || CASE WHEN EXISTS (SELECT FROM {tables.live('Dispatcher')})\n"
        "  THEN 'A dispatcher is alive, so it hangs or is far behind' ELSE 'No dispatcher is alive' END AS purpose\n"
        f"FROM {tables.name_of(t.SCHEDULED)} WHERE scheduled_at < {tables.clock(t.SCHEDULED).now}"
    )
