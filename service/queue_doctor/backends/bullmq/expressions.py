"""How to read meaning out of BullMQ's rows. Shared by the reads and by the SQL that we hand to users.

Every time in these tables is in milliseconds since the epoch.
"""

from collections.abc import Callable
from datetime import datetime

from queue_doctor.backends.declaration import Columns, Flows, Recent, Rows
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.probes import distinct_values
from queue_doctor.db.sql import epoch, literal
from queue_doctor.triage.fingerprint import READ_CHARACTERS

TableNamer = Callable[[str], str]

NOW = "(extract(epoch FROM now()) * 1000)::bigint"
STALLED_OUT = "'job stalled more than allowable limit'"
FAILED_WITH_CHILD = "'^child [^:]+:[^ ].* failed$'"
"""A pattern for the reason that BullMQ gives a parent under failParentOnFailure."""
PARKED_MS = 365 * 86_400_000
"""The delay with which the printed command takes a poison job out of circulation."""

REMOVAL_OPTION = "CASE state WHEN 'failed' THEN 'removeOnFail' ELSE 'removeOnComplete' END"
_PARKED_BEYOND_MS = 30 * 86_400_000
_LAST_MS = "9000000000000000"
"""A timestamp cannot hold much more."""

# Throwing a string, or anything else with no message, leaves no reason and an empty stack trace.
HAS_ERRED = "(failed_reason IS NOT NULL OR attempts_made > 0 AND stacktrace IS NOT NULL)"

# A job that succeeds on a retry keeps its failed_reason.
HAS_FAILED = f"(state = 'failed' OR state <> 'completed' AND {HAS_ERRED})"

# A handler's moveToDelayed() spends no attempt and keeps an earlier error. Its delay is not the job's backoff.
_PUT_ITSELF_OFF = """(state = 'delayed' AND attempts_started > attempts_made + stalled_count AND CASE
    WHEN opts->'backoff' IS NULL THEN true
    WHEN opts#>>'{backoff,type}' IN ('fixed', 'exponential') AND jsonb_typeof(opts#>'{backoff,delay}') = 'number'
         AND coalesce(opts#>>'{backoff,jitter}', '0') = '0'
    THEN delay_ms <> round((opts#>>'{backoff,delay}')::numeric * CASE opts#>>'{backoff,type}'
                           WHEN 'fixed' THEN 1 ELSE 2::numeric ^ least(attempts_made - 1, 64) END)
    ELSE false END)"""

# A backoff starts at the failure. Once it is over, the start of the attempt is the nearest thing on record.
FAILED_AT = (
    f"CASE WHEN {_PUT_ITSELF_OFF} THEN NULL ELSE "
    "coalesce(CASE state WHEN 'failed' THEN finished_at_ms WHEN 'delayed' THEN process_at_ms - delay_ms END, "
    "processed_at_ms, added_at_ms) END"
)

_STALL_CHECK_MS = 30_000
# One check marks a job and the next takes it back, and a timer that fires a little early skips its turn.
_RECLAIM_MS = 4 * _STALL_CHECK_MS
RECENT_CHECK_MS = 3 * _STALL_CHECK_MS


def milliseconds(time: datetime) -> int:
    return round(time.timestamp() * 1000)


def pasted_time(time: datetime) -> str:
    """In a form that the person who pastes it can check."""
    return f"extract(epoch FROM timestamptz {literal(time)}) * 1000"


def in_ms(time: str) -> str:
    return f"ceil({epoch(time)} * 1000)::int8"


def time(milliseconds: str) -> str:
    return f"to_timestamp({seconds(milliseconds)})"


def seconds(expression: str) -> str:
    return f"(({expression})::float8 / 1000)"


def discreet(reason: str = "failed_reason") -> str:
    """A parent that fails with its child quotes the child's queue, which a caller may not be allowed to see."""
    return f"CASE WHEN {reason} ~ {FAILED_WITH_CHILD} THEN 'a child job failed' ELSE {reason} END"


def message(reason: str = "failed_reason") -> str:
    # Prisma puts the cause on the last line, after a listing of the code that made the call.
    return (
        f"left(coalesce(CASE WHEN {reason} LIKE '_Invalid `%' THEN substring({reason} FROM '[^\\n]+$') END, "
        f"{discreet(reason)}, ''), {READ_CHARACTERS})"
    )


def setting(table: TableNamer, queue: str, field: str) -> str:
    """A number from `meta`, where values are text that any client may write."""
    return (
        f"(SELECT CASE WHEN value ~ '^[0-9]{{1,18}}$' THEN value::bigint END FROM {table('meta')} "
        f"WHERE meta.queue = {queue} AND field = '{field}')"
    )


def has_session(layout: SchemaLayout, queue: str) -> str:
    """Whether a worker of the queue is connected. NULL where the server cannot or will not list their sessions."""
    if not layout.schema.shows_sessions:
        return "NULL::boolean"
    # Node names a worker's session "<queue>[:w:<name>]", and Python puts "bullmq:" first. Long names are cut.
    return f"""EXISTS (
        SELECT FROM pg_catalog.pg_stat_activity, unnest(ARRAY['', 'bullmq:']) AS prefix
        WHERE datname = current_database() AND pid <> pg_backend_pid()
          AND starts_with(application_name || ':w:', left(prefix || {queue} || ':w:', 63)))"""


def reclaim_grace(layout: SchemaLayout, now: str) -> str:
    """How long a lapsed lock may normally stay. Only another worker of the job's queue takes it back."""
    checked_at = setting(layout.name_of, "job.queue", "stalled-check")
    return f"""CASE WHEN locked_until_ms >= {now} THEN 0
        WHEN job.queue IN (SELECT queue FROM (
                 SELECT DISTINCT queue FROM {layout.name_of("job")} WHERE state = 'active' OFFSET 0) AS busy
                 WHERE {has_session(layout, "busy.queue")} IS NOT FALSE)
             OR {checked_at} > greatest(locked_until_ms, {now} - {RECENT_CHECK_MS})
        THEN {_RECLAIM_MS} ELSE 0 END"""


def queues_with_jobs(table: TableNamer) -> str:
    return distinct_values(table("job"), "queue", alias="queue")


def is_gone(table: TableNamer, queue: str, job_id: str) -> str:
    """OFFSET keeps it a probe of the primary key. As a join, it may read the whole table."""
    return f"NOT EXISTS (SELECT FROM {table('job')} kept WHERE (kept.queue, kept.id) = ({queue}, {job_id}) OFFSET 0)"


def removal_option(table: TableNamer, queue: str, state: str) -> str:
    """The removal option of the latest job to finish in this state, as text. A worker's own is stored nowhere."""
    return (
        f"(SELECT opts->>{REMOVAL_OPTION} FROM {table('job')} "
        f"WHERE queue = {queue} AND state = '{state}' ORDER BY finished_at_ms DESC LIMIT 1)"
    )


def dead_ends(table: TableNamer) -> str:
    """FROM and WHERE for parents that wait for a child which has failed for good, was parked, or is gone."""
    return (
        f"FROM {table('job')} parent "
        f"JOIN {table('job_dependency')} link ON (link.parent_queue, link.parent_id) = (parent.queue, parent.id)\n"
        f"LEFT JOIN {table('job')} child ON (child.queue, child.id) = (link.child_queue, link.child_id)\n"
        "WHERE parent.state = 'waiting-children' AND link.status = 'pending' "
        "AND (child.id IS NULL OR child.state = 'failed'\n"
        f"  OR child.state = 'delayed' AND child.delay_ms = {PARKED_MS} AND child.attempts_started > 0)"
    )


def columns(layout: SchemaLayout) -> Columns:
    now, arrived = f"(SELECT {NOW})", "greatest(added_at_ms, process_at_ms)"
    stalled_out = f"(state = 'failed' OR deferred_failure = {STALLED_OUT} IS TRUE)"
    is_parent = (
        f"EXISTS (SELECT FROM {layout.name_of('job_dependency')} WHERE (parent_queue, parent_id) = (job.queue, job.id))"
    )
    return Columns(
        id="job.id",
        queue="job.queue",
        task="name",
        state="state::text",
        priority="priority",
        attempts="greatest(attempts_made + (state = 'active')::int, attempts_started)",
        # Workers obey opts.attempts, whatever the max_attempts column says.
        max_attempts="CASE WHEN jsonb_typeof(opts->'attempts') = 'number' THEN (opts->>'attempts')::float8 ELSE 1 END",
        created_at=time("added_at_ms"),
        # Its times come from the application's clock, and a job that is waiting is due whatever they say.
        due_at=time(
            f"least(coalesce(process_at_ms, added_at_ms), CASE state WHEN 'waiting' THEN {now} - 1 ELSE {_LAST_MS} END)"
        ),
        arrived_at=time(f"least({arrived}, {_LAST_MS})"),
        waiting_since=time(f"least(greatest(added_at_ms, processed_at_ms, process_at_ms), {now})"),
        # A retried job has lost the start of its first attempt, and a parent has waited for its children.
        waited_seconds=f"CASE WHEN attempts_started = 1 AND NOT {is_parent} "
        f"THEN {seconds(f'processed_at_ms - {arrived}')} END",
        started_at=time("processed_at_ms"),
        finished_at=time("finished_at_ms"),
        is_blocked="state = 'waiting-children'",
        has_failed=HAS_ERRED,
        failed_at=time(FAILED_AT),
        error=message(),
        whole_error=discreet(),
        error_bytes="greatest(pg_column_size(stacktrace), octet_length(failed_reason))",
        worker="processed_by",
        lease_ends_at=time(f"int8smaller(locked_until_ms, {_LAST_MS})"),
        lease_grace_seconds=seconds(reclaim_grace(layout, now)),
        # One stall is what a deploy leaves. A job that stalled and then failed with an error of its own had a result.
        silent_starts=f"CASE WHEN stalled_count > 1 AND CASE state WHEN 'failed' THEN failed_reason = {STALLED_OUT}\n"
        f"  WHEN 'delayed' THEN process_at_ms < {now} + {_PARKED_BEYOND_MS} ELSE state <> 'waiting-children' END\n"
        "  THEN stalled_count END",
        # A job that is past the limit waits only for a worker to fail it. Its handler is not called again.
        is_past_limit=stalled_out,
        will_run_again=f"NOT {stalled_out}",
        # Each new start overwrites processed_at_ms.
        restarting_since=time(f"least(processed_at_ms, {arrived}, {_LAST_MS})"),
        key="dedup_id",
        is_low_priority="priority > 0",
        # Unless the application chooses the ids, each queue counts its own.
        serial="CASE WHEN job.id ~ '^[0-9]{1,15}$' THEN job.id::int8 END",
        is_scheduled="scheduler_id IS NOT NULL",
        payload="data",
        output="return_value",
        # A child's options name its parent's queue, which a caller may not be allowed to see.
        options="CASE jsonb_typeof(opts->'parent') WHEN 'object' THEN opts #- '{parent,queue}' ELSE opts END",
        progress="progress",
        more={"is_tick": "scheduler_id IS NOT NULL AND attempts_started = 0"}
        | {name: name for name in ("seq", "process_at_ms", "finished_at_ms")},
    )


def deleted_failures(table: TableNamer, kept: Columns) -> Rows:
    """The jobs that removeOnFail has deleted, which are known from their last event."""

    def last_events(since: str) -> str:
        events = f"FROM {table('event')} WHERE created_at_ms >= {in_ms(since)} AND event"
        # Only a queue with more such events than failed rows is worth a look for each job.
        rows = f"SELECT count(*) FROM {table('job')} WHERE queue = event.queue AND state = 'failed'"
        return f"""(
  SELECT DISTINCT ON (1, 2) queue, data->>'jobId' AS id, event, data->>'failedReason' AS failed_reason, created_at_ms
  {events} IN ('failed', 'completed', 'removed') AND queue = ANY (ARRAY(
    SELECT queue {events} = 'failed' GROUP BY 1
    HAVING count(*) > ({rows} AND finished_at_ms >= min(event.created_at_ms))))
  ORDER BY 1, 2, event.id DESC) AS job"""

    at = time("created_at_ms")
    columns = Columns(
        id=kept.id,
        queue=kept.queue,
        state="'removed'::text",
        attempts="1",
        has_failed="true",
        error=kept.error,
        finished_at=at,
        failed_at=at,
        more={"is_tick": "false"},
    )
    is_deleted = f"event = 'failed' AND {is_gone(table, 'job.queue', 'job.id')}"
    return Rows(is_deleted, Recent(lambda _since: "true", "created_at_ms", last_events), columns=columns)


def flows(table: TableNamer) -> Flows:
    # A link keeps the reason of a failure that the parent was told of, even once the child's row is gone.
    reason = "coalesce(failed_reason, CASE WHEN status IN ('failed', 'ignored') THEN value#>>'{}' END)"
    return Flows(
        dead_ends="SELECT parent.queue, parent.id, child_queue, child_id, child.state AS child_state,\n"
        f"  {time('child.finished_at_ms')} AS child_finished_at\n{dead_ends(table)}",
        children=lambda queue, job_id: (
            f"""
            SELECT child_queue AS queue, child_id AS id, state, status <> 'pending' AS is_finished,
                   CASE WHEN {HAS_FAILED} OR state IS NULL AND status IN ('failed', 'ignored')
                        THEN {message(reason)} END AS error
            FROM {table("job_dependency")} link LEFT JOIN {table("job")} ON (queue, id) = (child_queue, child_id)
            WHERE link.parent_queue = {queue} AND link.parent_id = {job_id}
            ORDER BY status <> 'pending', state <> 'failed' NULLS FIRST, seq, child_queue, child_id
        """
        ),
    )
