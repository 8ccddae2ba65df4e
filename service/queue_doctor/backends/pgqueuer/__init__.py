"""PgQueuer, the Python library. It deletes a job that finishes, and logs every change of state in a second table."""

from collections.abc import Iterable
from functools import cache, partial
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import Refusal, heartbeats
from queue_doctor.backends.declaration import Listing, OldJobs, Phase, Recent, Rows, System
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.pgqueuer import columns, line, remedies, schedules
from queue_doctor.backends.pgqueuer.tables import JOBS, LOG, SCHEDULES, Tables
from queue_doctor.backends.reader.tasks import DUE_TASKS
from queue_doctor.db.catalog import Schema
from queue_doctor.model.failures import LongFailures, NearExpiries
from queue_doctor.model.maintenance import Drifts
from queue_doctor.model.queues import EmptyQueues
from queue_doctor.model.remedies import Topic
from queue_doctor.model.schedules import Duplicates

_LONGEST_NAME = 63
_LATEST_LOG_ROWS, _SAMPLED_LOG_PAGES = 10_000, 200
"""How much of the log is searched for entrypoints that have no job now. No index has them."""


class PgQueuer(Backend):
    name = "pgqueuer"
    title = "PgQueuer"
    usual_schema = "public"
    payload_columns = ("payload", "headers")
    gaps = MappingProxyType(
        {
            LongFailures: "PgQueuer jobs have no expiry to overrun.",
            NearExpiries: "PgQueuer jobs have no expiry to overrun.",
            Duplicates: "PgQueuer's scheduled runs make no job and no log row, so they cannot be compared.",
            EmptyQueues: "PgQueuer has no table of entrypoints, so one without jobs leaves no trace.",
            Drifts: "PgQueuer records no schema version to compare its tables with.",
        }
    )
    limitations = (
        "Each entrypoint counts as a queue. One that no worker has just waits, so it shows as a stopped queue.",
        "Finished jobs are known only from the log, which has no payloads. What was cleared from it, or lost with an "
        "unlogged log in a crash, is not counted.",
        "Failures are counted once per job, by its latest error. A job that then succeeded is not counted.",
        "Every RetryRequested counts as a failed run, even where a handler raises it only to wait.",
        "The log does not say when a job was due, so past waits are judged by the delays of the jobs now queued.",
        "Idle workers leave no trace. By default a job is stuck after 45 seconds of silence, whatever "
        "heartbeat_timeout is.",
        "A standby cannot read an unlogged log. There only stuck jobs and schedules are checked.",
        "The log has no index by entrypoint. Once it is large, a rare one may be missing from queue_overview, and "
        "its usual comes from the service's history alone.",
        "A scheduled run that raises is recorded like one that succeeds.",
    )
    verified_against = "PgQueuer 1.6.0"

    def __init__(self, prefix: str | None = None) -> None:
        """Without a prefix, it is the backend that looks for the installations with any."""
        self._prefix = own = prefix or ""
        self.job_table = own + JOBS
        self.required_columns = {
            own
            + JOBS: "id entrypoint status priority created updated heartbeat execute_after queue_manager_id payload",
            own + LOG: "id job_id created status priority entrypoint traceback",
        }
        self.optional_columns = {
            own + JOBS: "attempts dedupe_key headers slot",
            own + SCHEDULES: "id entrypoint expression status created updated heartbeat next_run last_run",
        }
        if prefix is None:
            self.ungranted_columns = dict.fromkeys((f"*{table}" for table in (JOBS, LOG, SCHEDULES)), "")
        super().__init__()

    @property
    def label(self) -> str:
        return self.job_table

    def variants(self, schema: Schema) -> Iterable[Backend]:
        return map(_with_prefix, sorted(name.removesuffix(JOBS) for name in schema.tables if name.endswith(JOBS)))

    def old_layout(self, schema: Schema) -> Refusal | None:
        log = self._prefix + LOG
        advice = "Upgrade the library to 0.22 or later, and run `pgq upgrade`."
        if not schema.has(log, "traceback"):
            # With a later job table, the log has been dropped or given another name.
            if schema.has(self.job_table, "dedupe_key"):
                return None
            return Refusal("PgQueuer before 0.20", f"PgQueuer from before 0.20, which logs no errors. {advice}")
        if f"{log}_job_id_status"[:_LONGEST_NAME] in schema.tables[log].indexes:
            return None
        return Refusal(
            "PgQueuer without an index of its log",
            f"PgQueuer without the index {log}_job_id_status, which came in 0.22. Each job's history would take a "
            f"scan of the whole log. {advice}",
        )

    def describe(self, schema: Schema) -> System:
        tables = Tables(SchemaLayout(schema), self._prefix)
        from_log = columns.of_log(tables)

        def logged(statuses: str) -> Rows:
            recent = Recent(lambda since: f"job.created >= {since}", "job.created")
            return Rows(f"job.status IN ({statuses})", recent, source=f"{tables.log} AS job", columns=from_log)

        return System(
            dialect="PgQueuer" if tables.is_current else "PgQueuer 0.x",
            source=f"{tables.jobs} AS job",
            joins={"life": columns.life(tables)},
            columns=columns.of_rows(tables),
            rows={
                Phase.WAITING: Rows("job.status = 'queued'"),
                Phase.RUNNING: Rows("job.status = 'picked'"),
                Phase.FAILED: Rows("job.status = 'failed'" if tables.is_current else "job.status::text = 'failed'"),
                Phase.DELETED: logged("'exception'"),
                Phase.COMPLETED: logged("'successful'"),
                Phase.CANCELLED: logged("'canceled', 'deleted'"),
            },
            states={
                "queued": Listing(Phase.WAITING),
                "picked": Listing(Phase.RUNNING),
                "failed": Listing([Phase.FAILED, Phase.DELETED]),
                "held": Listing(Phase.FAILED),
                "exception": Listing(Phase.DELETED),
                "successful": Listing(Phase.COMPLETED),
                "canceled": Listing(Phase.CANCELLED),
            },
            capabilities=[heartbeats(tables.is_current)],
            finished_pages=tables.log_pages,
            finished_jobs_are_logged=True,
            queues=_entrypoints(tables),
            kept_since=lambda _: f"(SELECT min(created) FROM {tables.log})",
            old_jobs=OldJobs(phase=Phase.COMPLETED),
            payload_is_bytes=True,
            read_payload=columns.payload_as_json,
            throughput_notes=(
                "Percentiles are of completed jobs' last runs, as far back as the log goes.",
                "The log does not say when a job was due, so a wait may include a delay or earlier attempts.",
            ),
            levers=remedies.LEVERS,
            extras=[
                remedies.HELD,
                line.fact(tables),
                DUE_TASKS,
                *[schedules.fact(tables)] * (self._prefix + SCHEDULES in schema.tables),
            ],
            commands=partial(remedies.commands_for, tables),
            proofs=lambda _, proof: schedules.query_for(tables, proof) if proof.topic is Topic.SCHEDULES else None,
        )


_with_prefix = cache(PgQueuer)


def _entrypoints(tables: Tables) -> str:
    percent = min(100, 100 * _SAMPLED_LOG_PAGES / max(1, tables.log_pages))
    names = [f"SELECT entrypoint AS name FROM {tables.jobs}"]
    if tables.can_read(LOG):
        names.append(f"(SELECT entrypoint FROM {tables.log} ORDER BY id DESC LIMIT {_LATEST_LOG_ROWS})")
        # The catalog's size is zero until a first vacuum, however large the log has grown.
        if tables.log_pages:
            names.append(f"SELECT entrypoint FROM {tables.log} TABLESAMPLE SYSTEM ({percent:.9f}) REPEATABLE (0)")
    return f"SELECT DISTINCT name, false AS is_paused FROM ({' UNION ALL '.join(names)}) AS found"
