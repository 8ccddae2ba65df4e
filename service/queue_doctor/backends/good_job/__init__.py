"""GoodJob, for Rails. A job keeps one row through its retries, and each of its runs has a row in another table."""

from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import Refusal, heartbeats
from queue_doctor.backends.declaration import (
    Columns,
    IdType,
    Listing,
    OldJobs,
    Phase,
    Recent,
    Rows,
    System,
    long_before,
)
from queue_doctor.backends.good_job import tables as t
from queue_doctor.backends.good_job.cron import SCHEDULES, proofs
from queue_doctor.backends.good_job.queues import queues, workers
from queue_doctor.backends.good_job.remedies import LEVERS, commands
from queue_doctor.backends.rails import NO_TIMEOUT
from queue_doctor.backends.reader.jobs import LARGE_BYTES
from queue_doctor.db.catalog import Schema
from queue_doctor.model.failures import Ending, LongFailures, NearExpiries
from queue_doctor.model.keys import HeldKeys
from queue_doctor.model.maintenance import Drifts, Maintenance
from queue_doctor.model.queues import EmptyQueues
from queue_doctor.model.schedules import Duplicates

_HEARTBEAT_SECONDS = 33
"""Every 30 seconds, and up to a tenth later."""
_INTERRUPT = "GoodJob::Interrupt"
"""How both InterruptError and the later InterruptedError begin."""
_CONCURRENCY = "GoodJob::ActiveJobExtensions::Concurrency::"
_RUNS_LOOKED_AT = 100


def _count(path: str) -> str:
    """One of Active Job's counters."""
    value = f"job.serialized_params #>> '{{{path}}}'"
    return f"coalesce(substring({value} FROM '^[0-9]{{1,9}}')::int, 0)"


class GoodJob(Backend):
    name = "good_job"
    title = "GoodJob"
    usual_schema = "public"
    required_columns = MappingProxyType(
        {
            t.JOBS: "id queue_name job_class priority serialized_params active_job_id scheduled_at performed_at "
            "finished_at error executions_count concurrency_key cron_key cron_at created_at updated_at",
            t.EXECUTIONS: "active_job_id finished_at error created_at",
            t.PROCESSES: "id state created_at updated_at",
            t.SETTINGS: "key value created_at updated_at",
        }
    )
    optional_columns = MappingProxyType(
        {
            t.JOBS: "error_event labels locked_by_id locked_at lock_type retried_good_job_id",
            t.EXECUTIONS: "error_event process_id",
        }
    )
    job_table = t.JOBS
    payload_columns = ("serialized_params",)
    gaps = MappingProxyType(
        {
            LongFailures: NO_TIMEOUT,
            NearExpiries: NO_TIMEOUT,
            HeldKeys: "GoodJob's concurrency limits are in the code, and a job that is over one is simply put off.",
            Maintenance: "Every GoodJob worker does the upkeep, and leaves no mark of it.",
            Duplicates: "A unique key keeps a GoodJob cron entry from firing a tick twice.",
            EmptyQueues: "GoodJob has no table of queues, so one without jobs leaves no trace.",
            Drifts: "GoodJob records no schema version to compare its tables with.",
        }
    )
    limitations = (
        "Failures are counted once per job, by its latest error. A job that then succeeded is not counted.",
        "A job that discard_on drops counts as cancelled, however many there are.",
        "Cron entries are in the code. One is known by its past ticks, so one that has never fired cannot be seen.",
        "A cron entry that runs on only some days of the month can look missed on the rest.",
        "A pause counts until a job starts in spite of it, since enable_pauses is not stored.",
        "Finished jobs, failed ones too, are deleted after 14 days by default.",
        "Times with no zone are taken to be in UTC, so default_timezone = :local shifts every age.",
    )
    verified_against = "fixtures of the schema and rows of GoodJob 4.19.2 and 3.21"

    def old_layout(self, schema: Schema) -> Refusal | None:
        if schema.has(t.JOBS, "executions_count"):
            return None
        reason = "GoodJob's tables from before 3.15.4. Run `bin/rails g good_job:update`, and then its migrations."
        return Refusal("GoodJob before 3.15.4", reason)

    def describe(self, schema: Schema) -> System:
        tables = t.Tables(schema)
        jobs, executions, at = tables.name_of(t.JOBS), tables.name_of(t.EXECUTIONS), tables.clock(t.JOBS)
        has_owners = tables.has(t.JOBS, "locked_by_id") and tables.has(t.EXECUTIONS, "process_id")
        runs = f"{executions} WHERE active_job_id = job.active_job_id ORDER BY created_at DESC"
        # A process that only lost its connection is taken off its jobs, but their runs still name it.
        owner = f"coalesce(job.locked_by_id, (SELECT process_id FROM {runs} LIMIT 1))"
        was_cut_off = f"starts_with(run.error, '{_INTERRUPT}')"
        if tables.has(t.EXECUTIONS, "error_event"):
            # With InterruptErrors, the run after it has such an error too.
            was_cut_off += f" AND coalesce(run.error_event, {t.INTERRUPTED}) = {t.INTERRUPTED}"
        # Active Job does not count a run that was cut off, so few jobs need a closer look. A parked one needs none.
        silent_starts = (
            f"CASE WHEN job.executions_count > 1 THEN CASE WHEN job.executions_count > {_count('executions')}\n"
            f"  + (job.performed_at IS NOT NULL)::int AND job.scheduled_at < {at.now} + interval '5 years'\n"
            f"  THEN (SELECT count(*) FROM (SELECT * FROM {runs} LIMIT {_RUNS_LOOKED_AT}) AS run\n"
            f"  WHERE {was_cut_off}) END END"
        )
        throttled = _count(f'exception_executions,"[{_CONCURRENCY}ConcurrencyExceededError]"')
        is_dropped = f"starts_with(job.error, '{t.DISCARDED_BY_HAND}')"
        if tables.has(t.JOBS, "error_event"):
            is_dropped = f"job.error_event IS NOT DISTINCT FROM {t.DISCARDED}"
        arguments = "job.serialized_params->'arguments'"

        def finished(how: str) -> Rows:
            recent = Recent(lambda since: f"job.finished_at >= {at(since)}", "job.finished_at")
            return Rows(f"job.finished_at IS NOT NULL{tables.is_last_row} AND {how}", recent)

        return System(
            dialect="GoodJob" if has_owners else "GoodJob without heartbeats",
            source=f"{jobs} AS job",
            joins={
                "process": f"LEFT JOIN {tables.name_of(t.PROCESSES)} AS process\n"
                f"  ON process.id = CASE WHEN job.finished_at IS NULL THEN {owner} END"
            },
            id_type=IdType.UUID,
            columns=Columns(
                id="job.id",
                queue="job.queue_name",
                task="coalesce(job.job_class, job.serialized_params->>'job_class')",
                state="CASE WHEN job.finished_at IS NOT NULL\n"
                "  THEN CASE WHEN job.error IS NULL THEN 'succeeded' ELSE 'discarded' END\n"
                "  WHEN job.performed_at IS NOT NULL THEN 'running' WHEN job.error IS NOT NULL THEN 'retried'\n"
                f"  WHEN job.scheduled_at > {at.now} THEN 'scheduled' ELSE 'queued' END",
                priority="job.priority",
                # Version 3 ran high numbers first, unless told otherwise.
                is_low_priority="job.priority > 0" if has_owners else "false",
                key="job.concurrency_key",
                schedule="job.cron_key",
                # A lone hash is unwrapped, so that its fields can tell the jobs apart.
                payload=f"CASE WHEN jsonb_typeof({arguments}->0) = 'object' AND {arguments}->1 IS NULL\n"
                f"  THEN {arguments}->0 ELSE {arguments} END",
                may_be_large=f"pg_column_size(job.serialized_params) >= {LARGE_BYTES}",
                options=f"json_build_object('labels', {tables.optional(t.JOBS, 'labels', 'text')})",
                # A start that a concurrency limit turned away ran nothing.
                attempts=f"CASE WHEN job.executions_count > 1 THEN job.executions_count\n  - {throttled}\n"
                "  ELSE coalesce(job.executions_count, (job.performed_at IS NOT NULL)::int) END",
                created_at=at("job.created_at"),
                due_at=at("job.scheduled_at"),
                started_at=at("job.performed_at"),
                finished_at=at("job.finished_at"),
                has_failed=f"(job.error IS NOT NULL AND NOT starts_with(job.error, '{_CONCURRENCY}')\n"
                f"  AND NOT starts_with(job.error, '{_INTERRUPT}'))",
                failed_at=at("coalesce(job.finished_at, least(job.updated_at, job.scheduled_at))"),
                error="job.error",
                has_error="job.error IS NOT NULL",
                worker="(process.state->>'hostname') || ':' || (process.state->>'pid')" if has_owners else None,
                # A live process deletes the rows of dead ones.
                heartbeat_at=f"coalesce({tables.clock(t.PROCESSES)('process.updated_at')}, {at('job.performed_at')})"
                if has_owners
                else None,
                heartbeat_seconds=str(_HEARTBEAT_SECONDS) if has_owners else None,
                silent_starts=silent_starts,
                more={"payload_bytes": "pg_column_size(job.serialized_params)"},
            ),
            rows={
                Phase.WAITING: Rows("job.finished_at IS NULL AND job.performed_at IS NULL"),
                Phase.RUNNING: Rows("job.finished_at IS NULL AND job.performed_at IS NOT NULL"),
                Phase.FAILED: finished(f"job.error IS NOT NULL AND NOT {is_dropped}"),
                Phase.COMPLETED: finished("job.error IS NULL"),
                Phase.CANCELLED: finished(f"job.error IS NOT NULL AND {is_dropped}"),
            },
            states={
                "scheduled": Listing(Phase.WAITING, f"job.scheduled_at > {at.now} AND job.error IS NULL"),
                "queued": Listing(Phase.WAITING, f"coalesce(job.scheduled_at <= {at.now}, true)"),
                "retried": Listing(Phase.WAITING, "job.error IS NOT NULL"),
                "running": Listing(Phase.RUNNING),
                "succeeded": Listing(Phase.COMPLETED),
                "discarded": Listing([Phase.FAILED, Phase.CANCELLED]),
            },
            capabilities=[heartbeats(has_owners)],
            finished_pages=schema.tables[t.JOBS].pages,
            queues=queues(tables),
            # A cron entry's jobs are kept even where no others are.
            kept_since=lambda _: (
                f"(SELECT {at('min(finished_at)')} FROM {jobs} AS job WHERE error IS NULL{tables.is_last_row}\n"
                f"AND NOT EXISTS (SELECT FROM {tables.name_of(t.PROCESSES)}\n"
                "WHERE state->>'preserve_job_records' IN ('false', 'on_unhandled_error')))"
            ),
            old_jobs=OldJobs(lambda now: f"job.finished_at < {at(long_before(now))}{tables.is_last_row}"),
            workers=workers(tables),
            endings={_INTERRUPT: Ending.WORKER_SILENT},
            levers=LEVERS,
            extras=[SCHEDULES],
            commands=commands,
            proofs=proofs,
        )
