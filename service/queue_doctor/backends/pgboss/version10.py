"""pg-boss 10, which moves its finished jobs to the table `archive`. It is read as one with `job`, and never changed."""

from dataclasses import replace
from functools import partial
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import heartbeats
from queue_doctor.backends.declaration import (
    SAMPLED,
    IdType,
    Listing,
    OldJobs,
    Phase,
    Recent,
    Rows,
    System,
    long_before,
)
from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss import schedules, version10_remedies, workers
from queue_doctor.backends.pgboss.dead_letters import DEAD_LETTERS
from queue_doctor.backends.pgboss.drifts import DRIFTS
from queue_doctor.backends.pgboss.failed_passes import FAILED_PASSES
from queue_doctor.backends.pgboss.held_keys import HELD_KEYS
from queue_doctor.backends.pgboss.layout import (
    ARCHIVED_COLUMNS,
    INTERNAL_PREFIX,
    PAGES_PER_SECOND,
    VERIFIED_VERSIONS,
    Layout,
)
from queue_doctor.backends.pgboss.retention import EMPTY_QUEUES, LAPSING
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import epoch

_DEFAULT_RETENTION_SECONDS = (12 + 7 * 24) * 3600
"""In `job` and then in `archive`. Both periods are set in the application's code."""
_HAS_LAPSED = "is_archived AND state < 'completed'"


class PgBoss10(Backend):
    name = "pgboss"
    title = "pg-boss"
    usual_schema = "pgboss"
    required_columns = MappingProxyType(
        {
            "job": f"{ARCHIVED_COLUMNS} policy",
            "archive": f"{ARCHIVED_COLUMNS} archived_on",
            "queue": "name policy retry_limit retry_delay retry_backoff expire_seconds retention_minutes dead_letter "
            "partition_name created_on",
            "schedule": "name cron timezone data options created_on updated_on",
            "version": "version cron_on maintained_on",
        }
    )
    job_table = "job"
    payload_columns = ("data", "output")
    limitations = (
        "A job keeps only its latest error, and success erases it. Failures are counted once per job, not per attempt.",
        "Only a job's last failure is timed. One that awaits a retry is dated by the start of that attempt.",
        "Finished jobs are archived after 12 hours and deleted 7 days later, by default. The real periods are set in "
        "code, so the default is what is shown as a queue's retention.",
        "A send that a key or a policy forbids leaves no trace, so it shows only as arrivals that fall or stop.",
        "The supervisor's interval is not stored, so its silence is a warning only once work is overdue.",
    )
    verified_versions = VERIFIED_VERSIONS
    verified_against = "pg-boss 10.4.2"
    why_no_actions = (
        "pg-boss 10 is read-only: actions need pg-boss 11 or later. The steps of each finding give the SQL or the call."
    )

    def describe(self, schema: Schema) -> System:
        layout = Layout(schema)
        queues, versions = layout.name_of("queue"), layout.name_of("version")
        columns, pages = job.columns(layout), sum(schema.tables[name].pages for name in layout.job_tables)
        # No job is archived before it has finished, and only `archived_on` has an index.
        recent = Recent(lambda since: f"completed_on >= {since} AND archived_on >= {since}", "completed_on")
        # deleteQueue() leaves the queue's archived jobs behind.
        is_of_a_queue = f"NOT is_archived OR name IN (SELECT name FROM {queues})"
        return System(
            dialect=layout.dialect,
            version=f"SELECT max(version) FROM {versions}",
            capabilities=[heartbeats(are_readable=False)],
            source=f"(SELECT * FROM {layout.all_jobs(SAMPLED)}\n  WHERE {is_of_a_queue}) AS job",
            # A job that is archived unfinished keeps its state, but will never run.
            columns=replace(columns, state=f"CASE WHEN {_HAS_LAPSED} THEN 'lapsed' ELSE state::text END"),
            id_type=IdType.UUID,
            rows={
                Phase.WAITING: Rows("state < 'active' AND NOT is_archived"),
                Phase.RETRYING: Rows("state = 'retry' AND NOT is_archived"),
                Phase.RUNNING: Rows("state = 'active' AND NOT is_archived"),
                Phase.FAILED: Rows("state = 'failed'", recent),
                Phase.COMPLETED: Rows("state = 'completed'", recent),
                Phase.CANCELLED: Rows("state = 'cancelled'"),
            },
            states={
                **{word: Listing(Phase.WAITING, f"state = '{word}'") for word in ("created", "retry")},
                "lapsed": Listing(None, _HAS_LAPSED),
            },
            is_indexed=False,
            scan_seconds=pages / PAGES_PER_SECOND,
            scans_finished_jobs=True,
            finished_pages=pages,
            # An option that a queue leaves out is taken from the process that sends the job.
            queues=f"""
                SELECT name, policy, expire_seconds AS expiry_seconds, retry_limit, retry_delay AS retry_delay_seconds,
                       retry_backoff, retention_minutes * 60::int8 AS keep_waiting_seconds, dead_letter, NULL AS table,
                       {_DEFAULT_RETENTION_SECONDS} AS keep_finished_seconds, true AS records_supervision,
                       (SELECT {epoch("max(maintained_on)")} FROM {versions}) AS supervised_at
                FROM {queues}
            """,
            queue_names=f"SELECT name FROM {queues}",
            internal_prefix=INTERNAL_PREFIX,
            kept_since=lambda _queue: job.kept_since(layout),
            old_jobs=OldJobs(lambda now: f"state > 'active' AND completed_on < {long_before(now)}"),
            ticks=partial(schedules.waiting_ticks, layout),
            endings=job.verdicts(layout),
            levers=version10_remedies.LEVERS,
            counted_by="is_lapsing",
            extras=(
                *schedules.FACTS,
                *workers.FACTS,
                *(DRIFTS, FAILED_PASSES, HELD_KEYS, DEAD_LETTERS, LAPSING, EMPTY_QUEUES),
            ),
            commands=version10_remedies.commands_for,
            proofs=version10_remedies.query_for,
        )
