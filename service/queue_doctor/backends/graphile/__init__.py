"""graphile-worker 0.16 and later. A "queue" is a task identifier."""

from collections.abc import Sequence
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import Capability, Refusal
from queue_doctor.backends.declaration import Listing, OldJobs, Phase, Rows, System
from queue_doctor.backends.grants import unless
from queue_doctor.backends.graphile import expressions as job
from queue_doctor.backends.graphile import remedies, tasks
from queue_doctor.backends.graphile.backlog import BACKLOG
from queue_doctor.backends.graphile.drifts import DRIFTS, VERIFIED_VERSIONS
from queue_doctor.backends.graphile.expressions import CRONTABS, NAMED_QUEUES, PAYLOADS, TASKS
from queue_doctor.backends.graphile.operator import GraphileOperator
from queue_doctor.backends.graphile.replaced import REPLACED
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.db.catalog import Schema
from queue_doctor.model.failures import LongFailures, NearExpiries
from queue_doctor.model.queues import EmptyQueues, Retention
from queue_doctor.model.runs import Runs
from queue_doctor.model.schedules import Duplicates, Pileups, Schedules
from queue_doctor.model.snapshot import Cause, Unavailable
from queue_doctor.model.storage import BulkyJobs
from queue_doctor.model.traffic import Traffic

_OLD_CRONTABS = "known_crontabs"
_NARROW_SEQUENCES = ("tasks_id_seq", "job_queues_id_seq")
"""32 bits wide. Before 0.18, every add_job spends one of each, even for a name that is known."""
_COUNTED_PER_SECOND = 500_000
_NO_PAYLOADS = Unavailable(
    Cause.DENIED,
    "The role cannot see graphile-worker's payloads. `queue-doctor grants` prints the optional grant.",
    is_optional=True,
)


class Graphile(Backend):
    name = "graphile"
    title = "graphile-worker"
    usual_schema = "graphile_worker"
    required_columns = MappingProxyType(
        {
            "jobs": "id queue_name task_identifier priority run_at attempts max_attempts last_error created_at "
            "updated_at "
            "key locked_at locked_by revision flags",
            "migrations": "id",
        }
    )
    optional_columns = MappingProxyType(
        {TASKS: "identifier", NAMED_QUEUES: "queue_name locked_at", CRONTABS: "identifier last_execution"}
    )
    ungranted_columns = MappingProxyType({PAYLOADS: "id payload", _OLD_CRONTABS: ""})
    views = ("jobs",)
    job_table = PAYLOADS
    operator = GraphileOperator
    payload_columns = ("payload",)
    gaps = MappingProxyType(
        {
            LongFailures: "graphile-worker gives jobs no expiry, and does not record how long a run took.",
            Schedules: "graphile-worker keeps its crontab in the workers, so its tables cannot say when a tick is due.",
            Duplicates: "graphile-worker deletes a cron job once it succeeds, so a doubled tick leaves no trace.",
            Retention: "graphile-worker has no retention: it deletes a job that succeeds, and never one that failed.",
            EmptyQueues: "graphile-worker deletes jobs that succeed, so an unused task looks like one that keeps up.",
            NearExpiries: "graphile-worker gives jobs no expiry, and deletes those that succeed.",
            Runs: "graphile-worker deletes a job that succeeds, so arrivals and starts per job are unknown.",
            Traffic: "graphile-worker deletes a job that succeeds, so a backlog's growth takes two readings.",
        }
    )
    limitations = (
        "A queue is a task identifier. A job's queue_name is a key: a lock that lets one job run at a time.",
        "Jobs that succeed are deleted, so completed counts, run times and failure rates are unknown.",
        "A job keeps only its latest error. Failures are counted once per job, not per attempt.",
        "A failure is not timed. Its time is worked out from the backoff, and is off if the job was rescheduled since.",
        "Workers leave no record, so a dead worker's job looks like a long one until it is old enough to be stuck.",
        "A replaced job is inferred from when its row changed, so a dead one edited by hand can look the same.",
    )
    verified_versions = VERIFIED_VERSIONS
    verified_against = "graphile-worker 0.16.6, 0.17.3 and 0.18.0"

    def looks_like(self, schema: Schema) -> bool:
        """Never by `jobs` or `migrations` alone, which many applications have."""
        has = SchemaLayout(schema).has
        is_current = has(PAYLOADS, "task_id job_queue_id") or (
            has(TASKS, "identifier") and has(NAMED_QUEUES, "queue_name")
        )
        return is_current or bool(self.old_layout(schema))

    def old_layout(self, schema: Schema) -> Refusal | None:
        if (
            not (schema.has(_OLD_CRONTABS, "known_since") and schema.has("jobs", "locked_by"))
            or PAYLOADS in schema.tables
        ):
            return None
        return Refusal(
            "graphile-worker 0.15 or earlier",
            "graphile-worker 0.15 or earlier, which is not supported: it lacks the jobs view, which is read in place "
            "of tables that row-level security hides. Upgrade to graphile-worker 0.16 or later.",
        )

    def describe(self, schema: Schema) -> System:
        layout = SchemaLayout(schema)
        jobs, payloads, columns = layout.name_of("jobs"), layout.name_of(PAYLOADS), job.columns(layout)
        sees_tasks, no_payloads = layout.can_read(TASKS, "identifier"), None if columns.payload else _NO_PAYLOADS

        def by_grant(name: str, table: str, is_granted: object, if_so: str, if_not: str) -> Capability:
            how = f"`queue-doctor grants` prints the grant and policy for {table}."
            return Capability.of(name, bool(is_granted), if_so, f"{if_not} {how}")

        return System(
            # The layout is the same from 0.16 to 0.18, whatever the migration number.
            dialect="graphile-worker 0.16 or later",
            version=f"SELECT max(id) FROM {layout.name_of('migrations')}",
            capabilities=(
                Capability(
                    "heartbeats", False, "graphile-worker has no heartbeats or expiry, so stuck jobs go by age."
                ),
                by_grant(
                    "taskList",
                    TASKS,
                    sees_tasks,
                    "A task is known even while it has no jobs.",
                    "A task is known only while it has jobs.",
                ),
                by_grant(
                    "namedQueueLocks",
                    NAMED_QUEUES,
                    job.sees_locks(layout),
                    "Jobs behind any locked named queue count as blocked.",
                    "Jobs count as blocked only behind a running job, not behind a lock that was left over.",
                ),
                by_grant(
                    "crontab",
                    CRONTABS,
                    columns.is_scheduled,
                    "A scheduled run that has failed for good is reported.",
                    "A scheduled run that has failed for good looks like any one failed job.",
                ),
                by_grant(
                    "payloads",
                    PAYLOADS,
                    columns.payload,
                    "job_detail can show payloads. Their sizes and cron pile-ups are checked.",
                    "job_detail cannot show payloads. Their sizes and cron pile-ups are not checked.",
                ),
            ),
            gaps={BulkyJobs: no_payloads, Pileups: no_payloads or layout.refused("pg_column_size")},
            source=f"{jobs} AS job",
            joins={"held": job.held_queues(layout)},
            columns=columns,
            rows={
                Phase.WAITING: Rows(job.IS_QUEUED),
                Phase.RETRYING: Rows(f"attempts > 0 AND {job.IS_QUEUED}"),
                Phase.RUNNING: Rows("locked_at IS NOT NULL"),
                Phase.FAILED: Rows(job.IS_DEAD),
            },
            # A retry is also waiting, blocked or delayed, according to when it can run.
            states={
                "waiting": Listing(Phase.WAITING, "run_at <= now() AND held.name IS NULL"),
                "blocked": Listing(Phase.WAITING, "run_at <= now() AND held.name IS NOT NULL"),
            },
            is_indexed=False,
            scan_seconds=schema.tables[PAYLOADS].rows / _COUNTED_PER_SECOND if PAYLOADS in schema.tables else 0,
            queues=f"SELECT identifier AS name, true AS retry_backoff FROM {layout.name_of(TASKS)}"
            if sees_tasks
            else None,
            old_jobs=OldJobs(phase=Phase.FAILED),
            ticks=lambda tasks: job.waiting_ticks(jobs, payloads, f"ANY ({tasks})"),
            endings=job.ENDINGS,
            payload_is_unchecked=True,
            why_no_payload=None
            if columns.payload
            else "the role cannot see payloads: `queue-doctor grants` prints the optional grant for them",
            throughput_notes=(
                "graphile-worker deletes a job that succeeds, so completions, waits and run times are unknown.",
                "Failed jobs are those with no attempts left. Their times are worked out from the backoff.",
            ),
            levers=remedies.LEVERS,
            counted_by="priority held_queue is_plain is_named",
            extras=(*([] if sees_tasks else [tasks.NAMES]), *tasks.FACTS, BACKLOG, REPLACED, DRIFTS),
            commands=remedies.commands_for,
            proofs=remedies.query_for,
        )

    def extra_grants(self, schema: str, role: str) -> Sequence[str]:
        def policy(table: str) -> str:
            # Named after the role, so that each role gets its own. Workers queue up behind its wait for a lock.
            create = f"CREATE POLICY {role} ON {schema}.{table} FOR SELECT TO {role} USING (true)"
            return unless("duplicate_object", f"SET LOCAL lock_timeout = '2s'; {create}")

        return (
            "-- These two 32-bit sequences can run out.",
            *(
                unless("undefined_table", f"GRANT SELECT ON SEQUENCE {schema}.{sequence} TO {role}")
                for sequence in _NARROW_SEQUENCES
            ),
            "-- Optional: these show idle tasks, "
            "the locks of named queues and cron ticks. Each locks its table briefly.",
            *map(policy, self.optional_tables),
            "-- The jobs view has no payloads. To show them, and check their sizes and cron ticks, also run these:",
            f"-- GRANT SELECT ON {schema}.{PAYLOADS} TO {role};",
            f"-- {policy(PAYLOADS)}",
        )
