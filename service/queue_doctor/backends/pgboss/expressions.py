"""How to read meaning out of a row of `job`. Shared by the reads and by the SQL that we hand to users."""

from queue_doctor.backends.declaration import Columns, Flows
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.db.sql import epoch
from queue_doctor.model.failures import CLOSE_TO_EXPIRY, Ending
from queue_doctor.model.storage import DELETION_HORIZON, LONG_KEPT
from queue_doctor.triage.fingerprint import READ_CHARACTERS

# Spelt as pg-boss 12.40's partial index has it.
IS_LIVE = "state IN ('created', 'retry', 'active', 'failed')"

# A retry that is running still shows the error of the attempt before it.
HAS_FAILED = "(state IN ('failed', 'retry') OR (state = 'active' AND retry_count > 0 AND output IS NOT NULL))"


# A thrown Error, one of pg-boss's own verdicts, or text passed to fail(). Never a whole object, which may be data.
# Prisma puts the cause on the last line, after a listing of the code that made the call.
MESSAGE = (
    "left(coalesce(CASE WHEN output ? 'clientVersion' THEN substring(output->>'message' FROM '[^\\n]+$') END, "
    "output->>'message', output#>>'{value,message}', output#>>'{error,message}', output->>'error', "
    f"output->>'reason', output->>'value', output#>>'{{0,message}}', output->>0, ''), {READ_CHARACTERS})"
)

# Node's fetch says only "fetch failed", and keeps the reason in `cause`.
LABELS = (
    "left(concat_ws(' ', nullif(output->>'name', 'Error'), output->>'code', output#>>'{cause,code}', "
    "'status ' || coalesce(output->>'status', output->>'statusCode', output#>>'{response,status}')), 120)"
)

_UNPACKED = "(SELECT {} FROM (SELECT output#>'{{}}' AS output OFFSET 0) AS unpacked)"
"""Unpacks a large output once, not once per field."""
ERROR = _UNPACKED.format(f"ARRAY[{MESSAGE}, {LABELS}]")
KEY = "coalesce(singleton_key, '')"

_MOST_OF_EXPIRY = f"interval '{CLOSE_TO_EXPIRY}s'"

# Slower to work out, but an index's predicate must be free of the time zone. The planner takes an equality to be rare.
RAN_LONG = (
    f"(timezone('UTC', completed_on) >= timezone('UTC', started_on) + expire_seconds * {_MOST_OF_EXPIRY})::int = 1"
)

CLEAN_UP_SECONDS = 25 * 3600
"""Deletion runs at least once a day."""


def timeout_message(layout: Layout) -> str:
    """What a supervisor writes when it takes back an expired job."""
    return "job failed by timeout in active state" if layout.has_archive else "job timed out"


def verdicts(layout: Layout) -> dict[str, Ending]:
    return {
        "handler execution exceeded ": Ending.EXPIRED,
        timeout_message(layout): Ending.RECLAIMED,
        "job heartbeat timeout": Ending.WORKER_SILENT,
        "pg-boss shut down while active": Ending.SHUTDOWN,
    }


def is_ready(layout: Layout) -> str:
    """As the index that fetches use has it."""
    return "state < 'active' AND NOT blocked" if layout.schema.has("job", "blocked") else "state < 'active'"


def is_lapsing(now: str) -> str:
    """A retry that has only just come due has had no chance to be taken."""
    return (
        f"state < 'active' AND (keep_until < start_after AND start_after > {now} "
        f"OR keep_until < {now} + interval '{DELETION_HORIZON.total_seconds():.0f}s' "
        f"AND start_after <= {now} - (state = 'retry')::int * interval '1min')"
    )


def is_leftover(now: str) -> str:
    return (
        f"state > 'active' AND completed_on < {now} - interval '1s' * CASE WHEN deletion_seconds > 0 "
        f"THEN deletion_seconds::float8 + {CLEAN_UP_SECONDS} ELSE {LONG_KEPT.total_seconds():.0f} END"
    )


def is_stuck(layout: Layout, now: str, missed_heartbeats: str, seconds_past_expiry: str) -> str:
    """Every pg-boss job has an expiry, so age alone never decides."""
    overdue = f"started_on + ({layout.expiry_seconds} + {seconds_past_expiry}) * interval '1s' < {now}"
    if not layout.has_heartbeats:
        return overdue
    silent = f"coalesce(heartbeat_on, started_on) + heartbeat_seconds * {missed_heartbeats} * interval '1s' < {now}"
    return f"CASE WHEN heartbeat_seconds > 0 THEN {silent} ELSE {overdue} END"


def columns(layout: Layout) -> Columns:
    beat, beats = layout.optional("job", "heartbeat_seconds", "int"), layout.has_heartbeats
    is_letter = f"name IN (SELECT dead_letter FROM {layout.name_of('queue')})"
    expiry, ends = layout.expiry_seconds, verdicts(layout)
    endings = " ".join(f"WHEN starts_with(verdict, '{start}') THEN '{each}'" for start, each in ends.items())
    ran_long = RAN_LONG if layout.has_live_index else f"completed_on >= started_on + {expiry} * {_MOST_OF_EXPIRY}"
    return Columns(
        id="id",
        queue="name",
        state="state",
        priority="priority",
        # retry_count rises when the next attempt is fetched, not when one fails.
        attempts="retry_count + (started_on IS NOT NULL)::int",
        max_attempts="retry_limit + 1::int8",
        created_at="created_on",
        due_at="start_after",
        # A job can be sent with a start in the past, and has not waited since then.
        arrived_at="greatest(start_after, CASE WHEN created_on <= started_on THEN created_on END)",
        waiting_since="start_after",
        waited_seconds=f"{epoch('started_on')} - {epoch('start_after')}",
        started_at="started_on",
        finished_at="CASE WHEN state > 'active' THEN completed_on END",
        is_blocked="blocked" if layout.schema.has("job", "blocked") else "false",
        # A job can name a dead-letter queue that no queue names. From 12, its copy says where it came from.
        is_dead_letter=f"source_name IS NOT NULL OR {is_letter}" if layout.links_dead_letters else is_letter,
        has_failed="(state = 'retry' OR state = 'active' AND retry_count > 0 AND output IS NOT NULL)",
        # Only a final failure is timed. For the others, the start of the attempt is the nearest thing on record.
        failed_at="coalesce(CASE WHEN state = 'failed' THEN completed_on END, started_on, created_on)",
        error=_UNPACKED.format(MESSAGE),
        error_label=_UNPACKED.format(LABELS),
        error_bytes="pg_column_size(output)",
        # These are the two places in which pg-boss writes its own verdicts.
        ending=f"(SELECT CASE {endings} ELSE '{Ending.ERROR}' END\n"
        "  FROM coalesce(output->>'message', output#>>'{value,message}') AS verdict)",
        # Every fetch stamps heartbeat_on. It means something only for a job that promised to renew it.
        heartbeat_at="CASE WHEN heartbeat_seconds > 0 THEN coalesce(heartbeat_on, started_on) END" if beats else None,
        heartbeat_seconds=beat if beats else None,
        expiry_seconds=expiry,
        # One that ended long after its expiry was completed by hand, or by a fetch() user that nothing supervises.
        is_near_expiry=f"{ran_long} AND completed_on <= started_on + {expiry} * interval '1.1s'",
        # A start that ends in silence lasts until it times out. A job that got through its earlier starts faster than
        # that had ordinary failures, and was then interrupted once.
        silent_starts="CASE WHEN retry_count > 0 AND started_on NOT BETWEEN created_on\n"
        f"  AND created_on + least({expiry}, {beat}) * interval '1s' * retry_count\n"
        f"  AND output#>>'{{value,message}}' IN ('{timeout_message(layout)}', 'job heartbeat timeout')\n"
        "  THEN retry_count + (state <> 'active')::int END",
        key="singleton_key",
        job_group="group_id" if layout.schema.has("job", "group_id") else None,
        batch="concat(started_on, coalesce(completed_on, start_after))",
        is_low_priority="priority < 0",
        # A job does not say who sent it.
        is_scheduled=f"name IN (SELECT name FROM {layout.name_of('schedule')})"
        if layout.can_read("schedule", "name")
        else None,
        payload="data",
        output="output",
        dead_letter="dead_letter",
        more={
            "table_id": "job.tableoid::int8",
            # It has used up half of its retention, or will not live to be due.
            "is_lapsing": f"state < 'active' AND {epoch('keep_until')} < greatest({epoch('start_after')}, "
            f"(SELECT 2 * {epoch('now()')}) - {epoch('created_on')})",
        },
    )


def kept_since(layout: Layout) -> str:
    """For pg-boss 10, whose retention is set in code: the time from which completed jobs are known to be on record.

    The archive is emptied in the order in which it was filled, so any job that is left vouches for all later ones.
    """
    completed = "SELECT completed_on FROM {} WHERE state = 'completed'"
    archived = f"{completed.format(layout.name_of('archive'))} ORDER BY archived_on"
    first = "(SELECT min(completed_on) FROM ({} LIMIT 500) AS oldest)"
    # With nothing archived, jobs are taken to stay for at least the default 12 hours.
    return (
        f"coalesce({first.format(archived)}, least({first.format(completed.format(layout.name_of('job')))},\n"
        f"  (SELECT coalesce(max(maintained_on) - interval '12 h', '-infinity') FROM {layout.name_of('version')})))"
    )


def flows(layout: Layout) -> Flows:
    """pg-boss calls the job that is waited for the parent. Here, as in BullMQ, it is the child.

    Maintenance deletes the link to a job that is gone, and then only the waiting job's own count shows it.
    """
    jobs, dependencies = layout.name_of("job"), layout.name_of("job_dependency")
    links = f"{dependencies} link JOIN {jobs} awaited ON (name, id) = (parent_name, parent_id)"
    is_its_link = "(link.child_name, link.child_id) = (waiting.name, waiting.id)"
    return Flows(
        dead_ends="SELECT waiting.name AS queue, waiting.id, awaited.name AS child_queue, awaited.id AS child_id,\n"
        "  awaited.state AS child_state, awaited.completed_on AS child_finished_at\n"
        f"FROM {jobs} waiting LEFT JOIN ({links})\n  ON {is_its_link} AND awaited.state > 'completed'\n"
        "WHERE waiting.blocked AND waiting.state < 'active' AND (awaited.id IS NOT NULL\n"
        f"  OR waiting.pending_dependencies > (SELECT count(*) FROM {links}\n  WHERE {is_its_link} AND blocking))",
        children=lambda queue, job_id: (
            f"""
            SELECT parent_name AS queue, parent_id AS id, state, is_finished, error[1], error[2] AS error_label
            FROM {dependencies} LEFT JOIN {jobs} ON (name, id) = (parent_name, parent_id),
            LATERAL (SELECT coalesce(state = 'completed', (
                         SELECT NOT blocked FROM {jobs} WHERE (name, id) = (child_name, child_id))) AS is_finished,
                     CASE WHEN {HAS_FAILED} THEN {ERROR} END AS error) AS outcome
            WHERE child_name = {queue} AND child_id = {job_id}::uuid ORDER BY is_finished, parent_name, parent_id
        """
        ),
    )
