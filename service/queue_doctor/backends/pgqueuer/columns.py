"""What PgQueuer records of a job: in its row while it has one, and in the log once it has finished."""

import json
from contextlib import suppress
from typing import NoReturn

from queue_doctor.backends.declaration import Columns
from queue_doctor.backends.pgqueuer.tables import LOG, Tables

HEARTBEAT_SECONDS = 15
"""Half of the default `heartbeat_timeout`. That is set in the workers' code, so the tables do not show it."""
IS_ALIVE = f"job.heartbeat > now() - interval '{3 * HEARTBEAT_SECONDS} s'"
_NO_ERROR = "no error is on record: the log was emptied, or the job was put on hold by hand"
_SAMPLED_DELAYS = 2000

_RAISED = "concat_ws(': ', traceback->>'exception_type', nullif(traceback->>'exception_message', ''))"
_REASON = "(traceback#>>'{additional_context,reason}')"
# The library retries with the cause's message as the reason. The cause's class is the word before that message.
_CAUSE = (
    "reverse(substring(split_part(reverse(traceback->>'traceback'),\n"
    rf"  reverse(CASE {_REASON} WHEN '' THEN E'\n\nThe above' ELSE ': ' || {_REASON} || E'\n\n' END), 2)"
    " FROM '^[[:alnum:]_]+'))"
)
_ERROR = (
    "coalesce(CASE traceback->>'exception_type' WHEN 'RetryRequested'\n"
    f"  THEN nullif(concat_ws(': ', {_CAUSE},\n  nullif({_REASON}, '')), '') END,\n  {_RAISED})"
)
"""A retry reads as the failure that caused it, so that it is grouped with the jobs that failed for good."""


def of_rows(tables: Tables) -> Columns:
    """`updated` is when a job was last picked, sent back for a retry, or put on hold. Heartbeats leave it alone."""
    own_log, is_current = f"FROM {tables.log} WHERE job_id = job.id", tables.is_current
    retries = "job.attempts" if is_current else "0"
    was_tried = f"(job.status <> 'queued' OR {retries} > 0)"
    last_failure = f"{own_log} AND traceback IS NOT NULL ORDER BY created DESC LIMIT 1"
    # In a WHERE, the status would tempt the planner to read that column's index once for each job.
    last_pick = f"SELECT max(created) FILTER (WHERE status = 'picked') {own_log}"
    earlier_start = f" WHEN {was_tried} THEN ({last_pick})" * tables.can_read(LOG)
    # Without heartbeats, the run that is under way is taken to be alive.
    is_alive = f"({IS_ALIVE})::int" if is_current else "1"
    return Columns(
        # It was once an int4. A UNION of unlike types would look up the log for jobs that a fact then passes over.
        id="job.id::int8",
        queue="job.entrypoint",
        state="job.status::text",
        priority="job.priority",
        is_low_priority="job.priority < 0",
        serial="job.id::int8",
        attempts=f"{retries} + (job.status <> 'queued')::int",
        created_at="job.created",
        due_at="job.execute_after",
        started_at=f"CASE WHEN job.status = 'picked' THEN job.updated{earlier_start} END",
        finished_at="CASE WHEN job.status > 'picked' THEN job.updated END",
        has_failed=f"{retries} > 0",
        failed_at="CASE job.status WHEN 'picked' THEN job.execute_after ELSE job.updated END",
        error=f"CASE WHEN {was_tried} THEN coalesce((SELECT {_ERROR}\n  {last_failure}),\n  '{_NO_ERROR}') END",
        worker="job.queue_manager_id::text",
        heartbeat_at="job.heartbeat" if is_current else None,
        heartbeat_seconds=str(HEARTBEAT_SECONDS) if is_current else None,
        # A job that is taken from a silent worker is logged as picked again, with nothing in between.
        silent_starts=f"CASE job.status WHEN 'picked' THEN (SELECT count(*)::int {own_log}\n"
        f"  AND id > ALL (SELECT id {own_log} AND status <> 'picked')) - {is_alive} END",
        key="job.dedupe_key" if tables.jobs_have("dedupe_key") else None,
        payload="job.payload",
        output=f"(SELECT traceback {last_failure})",
        options="json_build_object('headers', job.headers)" if tables.jobs_have("headers") else None,
    )


def life(tables: Tables) -> str:
    """A join that gives a finished job's earlier times, in one look-up."""
    return (
        "LEFT JOIN LATERAL (SELECT min(created) FILTER (WHERE status = 'queued') AS added,\n"
        "  max(created) FILTER (WHERE status = 'picked') AS started,\n"
        "  count(*) FILTER (WHERE status = 'picked')::int AS starts\n"
        f"  FROM {tables.log} WHERE job_id = job.job_id) AS life ON true"
    )


def of_log(tables: Tables) -> Columns:
    """`job` is the row that logs how a job ended."""
    # The log does not say when a job was due, so a delay would pass for a wait, and then excuse a real one.
    # The jobs that are still queued show how far ahead each entrypoint's are usually sent.
    delays = (
        "SELECT jsonb_object_agg(entrypoint, delay) FROM (\n"
        "  SELECT entrypoint, percentile_disc(0.5) WITHIN GROUP (ORDER BY execute_after - created) AS delay\n"
        f"  FROM (SELECT entrypoint, execute_after, created FROM {tables.jobs}\n"
        f"  WHERE updated = created AND isfinite(execute_after) ORDER BY id LIMIT {_SAMPLED_DELAYS}) AS untried\n"
        "  GROUP BY 1) AS usual"
    )
    return Columns(
        id="job.job_id",
        queue="job.entrypoint",
        state="job.status::text",
        priority="job.priority",
        serial="job.job_id",
        attempts="greatest(life.starts, (job.status < 'canceled')::int)",
        created_at="life.added",
        arrived_at=f"least(life.started, life.added + greatest('0', (({delays})->>job.entrypoint)::interval))",
        started_at="life.started",
        finished_at="job.created",
        has_failed="false",
        failed_at="job.created",
        error=_RAISED,
        output="job.traceback",
    )


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def payload_as_json(printed: str) -> str:
    """From a bytea as PostgreSQL prints it. Only JSON and plain text are shown: nothing else is ever decoded."""
    if printed.startswith("\\x"):
        payload = bytes.fromhex(printed[2:])
    else:
        payload = printed.encode().decode("unicode_escape").encode("latin-1")
    try:
        text = payload.decode()
    except UnicodeDecodeError:
        return json.dumps(f"[{len(payload):,} bytes that are not text]")
    with suppress(ValueError, RecursionError):
        json.loads(text, parse_constant=_refuse)
        return text
    return json.dumps(text)
