"""BullMQ 6 with its PostgreSQL backend. BullMQ on Redis is a different store."""

from dataclasses import replace
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.bullmq import backlog, finished, remedies
from queue_doctor.backends.bullmq import expressions as job
from queue_doctor.backends.bullmq.deleted_runs import DELETED_RUNS
from queue_doctor.backends.bullmq.drifts import DRIFTS, VERIFIED_VERSIONS
from queue_doctor.backends.bullmq.dropped import DROPPED
from queue_doctor.backends.bullmq.held_keys import DEDUP_COLUMNS, HELD_KEYS
from queue_doctor.backends.bullmq.operator import BullMqOperator
from queue_doctor.backends.bullmq.schedules import SCHEDULES
from queue_doctor.backends.declaration import IdType, Listing, OldJobs, Phase, Recent, Rows, System, long_before
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.db.catalog import Schema
from queue_doctor.model.dropped import DroppedWork
from queue_doctor.model.failures import Ending, LongFailures
from queue_doctor.model.keys import HeldKeys
from queue_doctor.model.maintenance import Maintenance
from queue_doctor.model.queues import EmptyQueues
from queue_doctor.model.schedules import Duplicates
from queue_doctor.model.snapshot import Cause, Unavailable

_SIGNATURE = {
    "job": "stalled_marked locked_until_ms deferred_failure pending_deps",
    "job_dependency": "child_key",
    "scheduler": "template_opts",
    "metrics": "prev_ts",
}
_SIGNS_NEEDED = 3
_LATEST_EVENTS = 100
"""How far back a resume is looked for, since no index finds one. It matters only until a worker has polled."""
# The library's own split: a waiting job with a priority is "prioritized", and is not among the "waiting".
_STATES = {
    "waiting": Listing(None, "state = 'waiting' AND priority = 0", "seq"),
    "prioritized": Listing(None, "state = 'waiting' AND priority > 0", "priority, seq"),
    "delayed": Listing(None, "state = 'delayed'", "process_at_ms"),
    "active": Listing(Phase.RUNNING, order="started_at"),
    "completed": Listing(Phase.COMPLETED, order="finished_at_ms DESC"),
    "failed": Listing(Phase.FAILED, order="finished_at_ms DESC"),
    "waiting-children": Listing(None, "state = 'waiting-children'", "seq"),
}


class BullMq(Backend):
    name = "bullmq"
    title = "BullMQ"
    usual_schema = "bullmq"
    installation = finished.BullMqInstallation
    required_columns = MappingProxyType(
        {
            "job": "queue id seq name state data opts priority delay_ms attempts_made attempts_started progress "
            "return_value "
            "failed_reason deferred_failure processed_by added_at_ms process_at_ms processed_at_ms finished_at_ms "
            "locked_until_ms stalled_count dedup_id scheduler_id stacktrace",
            "job_dependency": "parent_queue parent_id child_queue child_id status value",
            "job_log": "queue job_id idx row",
            "scheduler": "queue scheduler_id pattern every_ms tz next_run_ms end_date_ms limit_count iteration_count",
            "meta": "queue field value",
            "rate_limit": "queue points expire_at_ms",
            "event": "queue id event data created_at_ms",
            "metrics": "queue kind count prev_ts prev_count data",
            "migration": "version",
        }
    )
    optional_columns = MappingProxyType({"dedup": DEDUP_COLUMNS})
    job_table = "job"
    payload_columns = ("data", "return_value", "progress", "template_data", "payload", "value")
    gaps = MappingProxyType(
        {
            LongFailures: "BullMQ jobs have no expiry to overrun.",
            EmptyQueues: "BullMQ does not record when a queue was first used.",
            Duplicates: "One BullMQ scheduler cannot fire a tick twice. Two with the same payload are not compared.",
            Maintenance: "Each queue's own workers take back stalled jobs. Where none does, that shows as stuck-jobs.",
        }
    )
    limitations = (
        "Failures are counted once per job, by its latest error. A job that then succeeded is not counted.",
        "Jobs deleted by removeOnComplete or removeOnFail are known only from recent events, and from worker metrics.",
        "A handler that hangs in a live process keeps its lock, so it is not called stuck. stuck_jobs lists by age.",
        "Dropped adds are known only from recent events. addBulk() writes none for a jobId that is taken.",
        "Retries and retention are set on each job or worker, so a queue has no such settings to show.",
        "A worker is known by its session's name, which holds no schema, so it counts for every queue of that name.",
        "With a custom backoff or jitter, moveToDelayed() after a failure looks like another failure.",
        "Job times come from the clocks of the application's hosts, and are compared with the database's.",
    )
    verified_versions = VERIFIED_VERSIONS
    verified_against = "BullMQ 6.9.0 for Node"
    operator = BullMqOperator

    def looks_like(self, schema: Schema) -> bool:
        """BullMQ's tables have everyday names, so it is recognised by several of their less usual columns."""
        signs = (schema.has(table, column) for table, columns in _SIGNATURE.items() for column in columns.split())
        return sum(signs) >= _SIGNS_NEEDED

    def describe(self, schema: Schema) -> System:
        layout = SchemaLayout(schema)
        table, columns = layout.name_of, job.columns(layout)
        recent = Recent(lambda since: f"finished_at_ms >= {job.in_ms(since)}", "finished_at_ms")
        # Spelled out, because each state has a partial index of its own.
        is_waiting = "(state = 'waiting' OR state = 'delayed' OR state = 'waiting-children')"
        # With nothing that only a waiting job has, failed ones are counted from their index alone.
        as_failed = replace(
            columns,
            failed_at=columns.finished_at,
            has_failed="true",
            due_at=None,
            waiting_since=columns.finished_at,
            is_blocked="false",
            more={**columns.more, "is_tick": "false"},
        )
        no_dedup = Unavailable(Cause.UNSUPPORTED, "This schema has no dedup table in a known layout.")

        def is_kept_for_ever(state: str) -> str:
            removal = job.removal_option(table, "known.queue", state)
            queues = (
                f"SELECT queue FROM ({job.queues_with_jobs(table)}) AS known "
                f"WHERE coalesce({removal}, 'false') = 'false'"
            )
            return f"state = '{state}' AND queue IN ({queues})"

        return System(
            dialect="BullMQ on PostgreSQL",
            version=f"SELECT max(version) FROM {table('migration')}",
            gaps=dict.fromkeys((HeldKeys, DroppedWork), None if layout.has("dedup", DEDUP_COLUMNS) else no_dedup),
            source=f"{table('job')} AS job",
            columns=columns,
            id_type=IdType.TEXT,
            rows={
                Phase.WAITING: Rows(is_waiting),
                # A retry that is due is as good as lost among the other waiting jobs.
                Phase.RETRYING: Rows(is_waiting, lighter="state = 'delayed'"),
                Phase.RUNNING: Rows("state = 'active'"),
                Phase.FAILED: Rows("state = 'failed'", recent, is_indexed_by_queue=True, columns=as_failed),
                Phase.DELETED: job.deleted_failures(table, columns),
                Phase.COMPLETED: Rows("state = 'completed'", recent, is_indexed_by_queue=True),
            },
            states=_STATES,
            finished_pages=schema.tables["job"].pages,
            # There is no table of queues.
            queues=f"""
                SELECT queue AS name, is_paused,
                       {job.seconds(job.setting(table, "known.queue", "stalled-check"))} AS supervised_at,
                       CASE WHEN is_paused THEN (
                           SELECT {job.seconds("created_at_ms")} FROM {table("event")}
                           WHERE event.queue = known.queue AND event = 'paused'
                           ORDER BY id DESC LIMIT 1) END AS paused_at,
                       (SELECT CASE WHEN event = 'resumed' THEN {job.seconds("created_at_ms")} END FROM (
                            SELECT event, created_at_ms FROM {table("event")} WHERE event.queue = known.queue
                            ORDER BY id DESC LIMIT {_LATEST_EVENTS}) AS latest
                        WHERE event IN ('resumed', 'active', 'completed', 'failed') AND NOT is_paused
                        LIMIT 1) AS resumed_at
                FROM (({job.queues_with_jobs(table)}) UNION SELECT queue FROM {table("meta")}
                      UNION SELECT queue FROM {table("scheduler")}) AS known,
                LATERAL (SELECT {job.setting(table, "known.queue", "paused")} = 1 IS TRUE AS is_paused OFFSET 0)
                    AS pause
            """,
            queue_names=job.queues_with_jobs(table),
            # Its own facts work out where rows have been deleted.
            kept_since=lambda _queue: "timestamptz '-infinity'",
            old_jobs=OldJobs(
                lambda now: (
                    f"finished_at_ms < {job.in_ms(long_before(now))}\n"
                    f"AND ({is_kept_for_ever('completed')}\n  OR {is_kept_for_ever('failed')})"
                ),
                is_deliberate=f"opts ? {job.REMOVAL_OPTION} OR queue IN (SELECT queue FROM {table('event')} "
                f"WHERE event = 'cleaned')",
            ),
            flows=job.flows(table),
            logs=f"SELECT queue, job_id AS id, job_log.row AS line, idx AS number FROM {table('job_log')}",
            endings={job.STALLED_OUT.strip("'"): Ending.WORKER_SILENT},
            throughput_notes=(),
            levers=remedies.LEVERS,
            counted_by="is_tick",
            extras=(SCHEDULES, HELD_KEYS, DROPPED, DRIFTS, *backlog.FACTS, *finished.FACTS, DELETED_RUNS),
            commands=remedies.commands_for,
            proofs=remedies.query_for,
        )
