"""pg-boss 11 and later. `version10.py` has the release before."""

from collections.abc import Iterable, Sequence
from functools import partial
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import Capability, HelpfulIndex, Refusal
from queue_doctor.backends.declaration import IdType, Listing, OldJobs, Phase, Recent, Rows, System
from queue_doctor.backends.grants import unless
from queue_doctor.backends.pgboss import drifts, remedies, schedules, workers
from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss.dead_letters import DEAD_LETTERS
from queue_doctor.backends.pgboss.failed_passes import FAILED_PASSES
from queue_doctor.backends.pgboss.held_keys import HELD_KEYS
from queue_doctor.backends.pgboss.layout import (
    HELPFUL_INDEX,
    INTERNAL_PREFIX,
    PAGES_PER_SECOND,
    SHARED_TABLE,
    VERIFIED_VERSIONS,
    Layout,
)
from queue_doctor.backends.pgboss.operator import PgBossOperator
from queue_doctor.backends.pgboss.orphans import ORPHANS
from queue_doctor.backends.pgboss.retention import EMPTY_QUEUES, LAPSING
from queue_doctor.backends.pgboss.stored_warnings import WARNINGS
from queue_doctor.backends.pgboss.version10 import PgBoss10
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import epoch
from queue_doctor.model.backlog import BlockedFlows
from queue_doctor.model.maintenance import LibraryWarnings
from queue_doctor.model.snapshot import Cause, Unavailable

_VERSION_10 = PgBoss10()
_SIGNATURE = ("singleton_on", "singletonon", "keep_until", "keepuntil")
_PAGES_WORTH_AN_INDEX = 32_768


class PgBoss(Backend):
    name = "pgboss"
    title = "pg-boss"
    usual_schema = "pgboss"
    required_columns = MappingProxyType(
        {
            "job": "id name state data output priority retry_limit retry_count expire_seconds singleton_key "
            "singleton_on "
            "start_after created_on started_on completed_on keep_until dead_letter",
            "queue": "name policy retry_limit retry_delay retry_backoff expire_seconds retention_seconds "
            "deletion_seconds dead_letter monitor_on created_on",
            "schedule": "name key cron timezone data options created_on updated_on",
            "version": "version cron_on",
        }
    )
    optional_columns = MappingProxyType(
        {"job": "blocked", "job_dependency": "parent_id", "instance": "workers", "bam": "status", "warning": "type"}
    )
    ungranted_columns = MappingProxyType({SHARED_TABLE: "", "archive": ""})
    job_table = "job"
    payload_columns = ("data", "output", "source_output")
    limitations = (
        "A job keeps only its latest error, and success erases it. Failures are counted once per job, not per attempt.",
        "Only a job's last failure is timed. One that awaits a retry is dated by the start of that attempt.",
        "Finished jobs are deleted after their queue's retention, 7 days by default. Nothing older can be seen.",
        "A send that a key or a policy forbids leaves no trace, so it shows only as arrivals that fall or stop.",
        "While a live worker with localConcurrency above 1 is busy, a job taken since its process started is not put "
        "down to a dead process. It goes by its heartbeat or expiry.",
        "Batch size is inferred from completed jobs. With none, keys that collide in a batch look like no worker.",
        "Before 12.40 the supervisor's interval is not stored, so its silence is a warning only once work is overdue.",
    )
    verified_versions = VERIFIED_VERSIONS
    verified_against = "pg-boss 10.4.2, 11.1.2, 12.27.0 and 12.40.0"
    operator = PgBossOperator

    def variants(self, schema: Schema) -> Iterable[Backend]:
        return [_VERSION_10 if Layout(schema).has_archive else self]

    def extra_grants(self, schema: str, role: str) -> Sequence[str]:
        """For when the version is not known. In later ones, a table called `archive` would be the application's."""
        grant = f"PERFORM expire_in FROM {schema}.job LIMIT 0; GRANT SELECT ON {schema}.archive TO {role}"
        return [unless("undefined_table OR undefined_column", grant)]

    def looks_like(self, schema: Schema) -> bool:
        """Strict enough to pass over an application's own table called `job`."""
        return schema.has("version", "cron_on") or sum(schema.has("job", column) for column in _SIGNATURE) >= 2

    def old_layout(self, schema: Schema) -> Refusal | None:
        name = "pg-boss 9 or earlier"
        why = (
            "which is not supported: it has other columns and states, and no table of queues. Move to pg-boss 10 or "
            "later. None of them can migrate this schema: install one in a new schema, and carry the jobs over."
        )
        return Refusal(name, f"{name}, {why}") if schema.has("job", "retrycount") else None

    def describe(self, schema: Schema) -> System:
        layout = Layout(schema)
        jobs, queues, is_indexed = layout.name_of("job"), layout.name_of("queue"), layout.has_history_indexes
        recent = Recent(lambda since: f"completed_on >= {since}", "completed_on")
        claimed_at = layout.optional("queue", "monitor_claim_on", "timestamptz")
        table, paused_on = (
            layout.optional("queue", "table_name", "text"),
            layout.optional("queue", "paused_on", "timestamptz"),
        )
        no_flows = Unavailable(Cause.UNSUPPORTED, "pg-boss has job dependencies only from version 12.", applies=False)
        no_warnings = Unavailable(Cause.UNSUPPORTED, "This version stores no warnings.", applies=False)
        return System(
            dialect=layout.dialect,
            version=f"SELECT max(version) FROM {layout.name_of('version')}",
            capabilities=_capabilities(layout),
            gaps={
                BlockedFlows: None if layout.has_flows else no_flows,
                LibraryWarnings: None if schema.has("warning", "type") else no_warnings,
            },
            source=f"{jobs} AS job",
            columns=job.columns(layout),
            id_type=IdType.UUID,
            # Spelt so that each follows from the condition of 12.40's partial index, and of the helpful one.
            rows={
                Phase.WAITING: Rows("state IN ('created', 'retry')"),
                Phase.RETRYING: Rows("state = 'retry'"),
                Phase.RUNNING: Rows("state = 'active'"),
                Phase.FAILED: Rows("state = 'failed'", recent, is_indexed),
                Phase.COMPLETED: Rows("state = 'completed'", recent, is_indexed),
                Phase.CANCELLED: Rows("state = 'cancelled'"),
            },
            states={word: Listing(None, f"state = '{word}'") for word in ("created", "retry")},
            is_indexed=is_indexed,
            scan_seconds=layout.unindexed_pages / PAGES_PER_SECOND,
            scans_finished_jobs=not layout.has_live_index,
            finished_pages=schema.tables["job"].pages,
            helpful_index=_helpful_index(layout),
            queues=f"""
                SELECT name, policy, expire_seconds AS expiry_seconds, retry_limit, retry_delay AS retry_delay_seconds,
                       retry_backoff, retention_seconds AS keep_waiting_seconds, dead_letter, {table} AS table,
                       nullif(deletion_seconds, 0) AS keep_finished_seconds, true AS records_supervision,
                       {layout.optional("queue", "heartbeat_seconds", "int")} AS heartbeat_seconds,
                       {paused_on} IS NOT NULL AS is_paused, {epoch(paused_on)} AS paused_at,
                       {epoch(f"greatest(monitor_on, {claimed_at})")} AS supervised_at,
                       (SELECT oid::int8 FROM pg_catalog.pg_class
                        WHERE relname = {table}::name AND relnamespace = {layout.oid}) AS table_id
                FROM {queues}
            """,
            queue_names=f"SELECT name FROM {queues}",
            internal_prefix=INTERNAL_PREFIX,
            kept_since=lambda queue: (
                "(SELECT coalesce(now() - nullif(deletion_seconds, 0) * interval '1s', '-infinity') "
                f"FROM {queues} WHERE name = {queue})"
            ),
            old_jobs=OldJobs(
                job.is_leftover,
                overdue_since=f"completed_on + (nullif(deletion_seconds, "
                f"0) + {job.CLEAN_UP_SECONDS}.0) * interval '1s'",
                is_deliberate="deletion_seconds = 0",
            ),
            ticks=partial(schedules.waiting_ticks, layout),
            flows=job.flows(layout) if layout.has_flows else None,
            endings=job.verdicts(layout),
            workers=workers.listed(layout),
            levers=remedies.LEVERS,
            counted_by="table_id is_lapsing",
            extras=(
                *schedules.FACTS,
                *workers.FACTS,
                *(drifts.DRIFTS, drifts.STRANDED),
                *(ORPHANS, FAILED_PASSES, HELD_KEYS, DEAD_LETTERS, LAPSING, EMPTY_QUEUES, WARNINGS),
            ),
            commands=remedies.commands_for,
            proofs=remedies.query_for,
        )


def _capabilities(layout: Layout) -> Sequence[Capability]:
    return (
        Capability.of(
            "heartbeats",
            layout.has_heartbeats,
            "In queues that set heartbeatSeconds, a dead worker is told from a slow job. Others go by age.",
            "This version has no heartbeats, so stuck jobs are judged by age against their expiry.",
        ),
        Capability.of(
            "scheduleTracking",
            layout.tracks_schedules,
            "Each schedule records its last tick, so a miss is seen however long ago it was.",
            "Firings are pruned, after 7 days by default, so a tick older than that cannot be judged.",
        ),
        Capability.of(
            "pause",
            layout.can_pause,
            "Recovery steps can pause a queue.",
            "This version cannot pause a queue; stop its workers instead.",
        ),
        Capability.of(
            "instances",
            layout.can_read("instance", "workers"),
            "Processes register their workers, so a missing consumer is told from a hung one.",
            "There is no instance table, or no grant on it, so a missing consumer looks like a hung one.",
        ),
        Capability.of(
            "backgroundMigrations",
            layout.can_read("bam", "status"),
            "Failed and stalled index builds are seen.",
            "There is no bam table, or no grant on it. Without the grant, the indexes that it builds go unchecked.",
        ),
    )


def _helpful_index(layout: Layout) -> HelpfulIndex | None:
    shared = layout.schema.tables.get(SHARED_TABLE)
    if layout.has_live_index or shared is None or shared.pages < _PAGES_WORTH_AN_INDEX:
        return None
    # On the partition, since a partitioned table cannot be indexed concurrently.
    return HelpfulIndex(
        f"CREATE INDEX CONCURRENTLY {HELPFUL_INDEX} ON {layout.name_of(SHARED_TABLE)} (name)\n"
        f"WHERE {job.IS_LIVE} OR {job.RAN_LONG}",
        "A diagnosis then reads the unfinished, failed and slow jobs, not the whole table. Workers write one more "
        "index entry when a job is sent, taken or failed. Queues with a partition of their own are still scanned. "
        "If the build is interrupted, drop the index and start again. Drop it too after an upgrade to pg-boss 12.40, "
        "which has its own.",
    )
