"""graphile-worker's tables, and how to read meaning out of a row of its `jobs` view.

These are shared by the reads and by the SQL that we hand to users.
"""

from queue_doctor.backends.declaration import Columns
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.jobs import LARGE_BYTES
from queue_doctor.model.failures import Ending
from queue_doctor.triage.fingerprint import READ_CHARACTERS

PAYLOADS = "_private_jobs"
TASKS = "_private_tasks"
NAMED_QUEUES = "_private_job_queues"
CRONTABS = "_private_known_crontabs"
LOCK_LIFETIME = "interval '4 hours'"
"""Any live worker frees locks that are older. It cannot be configured."""

# `attempts` rises when a job is taken, so a locked row with none left is on its last try.
IS_DEAD = "locked_at IS NULL AND attempts >= max_attempts"
IS_QUEUED = "locked_at IS NULL AND attempts < max_attempts"

# A job can be added with a run_at in the past, and one whose attempts were reset may keep its old one.
DUE_AT = "greatest(run_at, CASE WHEN attempts = 0 AND last_error IS NOT NULL THEN updated_at ELSE created_at END)"

ENDED_ATTEMPTS = "attempts - (locked_at IS NOT NULL)::int"

# An error outlives a reset of the attempts. A job whose worker died on the last try is dead without one.
HAS_FAILED = f"(last_error IS NOT NULL AND {ENDED_ATTEMPTS} > 0 OR {IS_DEAD})"

# Starts that ended with no result. A start under way is not one, unless its lock has outlived any run.
# Attempts can also be set by hand, or used up when a newer job takes the key. Both show in `updated_at`.
SILENT_STARTS = (
    "CASE WHEN attempts > 1 AND last_error IS NULL AND (updated_at = created_at OR key IS NOT NULL) "
    f"THEN attempts - coalesce(locked_at > now() - {LOCK_LIFETIME}, false)::int END"
)

FAILED_BY_HAND = "Manually marked as failed"
# Only unsafe_dedupe leaves a dead job its key, and then it sets `updated_at`, which a failure never does.
# Failing or rescheduling a job by hand sets that too.
IS_DISCARDING = (
    f"(revision > 0 AND key IS NOT NULL AND {IS_DEAD} AND updated_at <> run_at\n"
    f"    AND last_error IS DISTINCT FROM '{FAILED_BY_HAND}'\n"
    "    AND run_at - (last_error IS NOT NULL)::int * exp(least(attempts, 10)) * interval '1s'\n"
    "      BETWEEN created_at AND updated_at)"
)
_NO_ERROR = "no error was recorded: its last attempt never reported back"
MESSAGE = f"left(coalesce(last_error, '{_NO_ERROR}'), {READ_CHARACTERS})"
ENDINGS = {
    _NO_ERROR: Ending.RECLAIMED,
    FAILED_BY_HAND: Ending.MANUAL,
    **dict.fromkeys(
        (
            "Forced worker shutdown due to ",
            "Graceful worker shutdown due to ",
            "Runner is shutting down",
            "Worker pool is shutting down",
        ),
        Ending.SHUTDOWN,
    ),
    "Terminated through .kill": Ending.SHUTDOWN,
}
_FEWEST_PAST_LIMIT = 3
"""A job that is allowed only an attempt or two can lose them to ordinary deploys."""


def sees_locks(layout: SchemaLayout) -> bool:
    """Row-level security hides every row of a private table, without an error, from a role that has no policy."""
    return layout.can_read(NAMED_QUEUES, "queue_name locked_at")


def failed_at(ended_attempts: str = ENDED_ATTEMPTS) -> str:
    """A failure stamps no time, but moves `run_at` ahead by a known backoff.

    Where undoing that gives an impossible time, someone has changed the row since, and `updated_at` says when.
    The bound has slack: a job can fail between the start of a statement and its first read.
    """
    estimate = f"run_at - make_interval(secs => exp(least({ended_attempts}, 10)))"
    return (
        "CASE WHEN last_error IS NULL THEN greatest(run_at, updated_at)\n"
        f"      WHEN {estimate} BETWEEN created_at AND statement_timestamp() + interval '2s'\n"
        f"      THEN {estimate} ELSE updated_at END"
    )


def waiting_ticks(jobs: str, payloads: str, task: str) -> str:
    """Cron jobs that are due and untried, other than those that a backfill asked for.

    A job does not name its schedule, so schedules are told apart by a hash of the rest of the payload.
    That is matched as text, because the JSON operators fail on a payload with a NUL in it.
    """
    mark = """'"_cron": ?[{][^}]*[}]'"""
    return (
        "  SELECT id, task_identifier AS queue, due_at AS sent_at, tick, CASE WHEN rest = '{}' "
        "THEN '' ELSE left(md5(rest), 8) END "
        "AS schedule\n"
        f"  FROM (SELECT id, task_identifier, {DUE_AT} AS due_at\n"
        f"    FROM {jobs} WHERE task_identifier = {task}\n"
        "      AND attempts = 0 AND locked_at IS NULL AND run_at <= now()) AS due,\n"
        f"  LATERAL (SELECT substring(payload::text FROM {mark}) AS tick,\n"
        f"      regexp_replace(payload::text, {mark}, '') AS rest\n"
        f"    FROM {payloads} WHERE id = due.id AND pg_column_size(payload) < 2000 OFFSET 0) AS opened\n"
        "  WHERE tick NOT LIKE '%true%'"
    )


def state(behind_a_lock: str) -> str:
    """graphile-worker has no states of its own. These are ours."""
    return (
        "CASE WHEN locked_at IS NOT NULL THEN 'active' WHEN attempts >= max_attempts THEN 'failed'\n"
        "  WHEN attempts > 0 THEN 'retrying' WHEN run_at > now() THEN 'delayed'\n"
        f"  WHEN {behind_a_lock} THEN 'blocked' ELSE 'waiting' END"
    )


def held_queues(layout: SchemaLayout) -> str:
    """A named queue is locked together with its running job, but stays locked if that job is deleted."""
    locks = layout.name_of(NAMED_QUEUES if sees_locks(layout) else "jobs")
    held = f"SELECT DISTINCT queue_name AS name FROM {locks} WHERE locked_at IS NOT NULL"
    return f"LEFT JOIN ({held}) AS held ON held.name = job.queue_name"


def columns(layout: SchemaLayout) -> Columns:
    payloads, sees_payloads = layout.name_of(PAYLOADS), layout.can_read(PAYLOADS, "id payload")
    # The backoffs are e, e², ... seconds, and stop growing at the tenth.
    backoffs = "((exp(least(ended, 11)) - 2.72) / 1.72 + greatest(ended - 11, 0) * 22026) * interval '1s'"
    # A large value is stored out of line, so the jobs are not read at all while nothing is stored there.
    is_large = f"greatest(pg_column_size(payload), pg_column_size(last_error)) >= {LARGE_BYTES}"
    if not layout.refused("pg_relation_size"):
        is_large += f""" AND (SELECT pg_relation_size(reltoastrelid) FROM pg_catalog.pg_class
                             WHERE relname = '{PAYLOADS}' AND relnamespace = {layout.oid}) > 0"""
    # A crontab item is named after its task unless it is given a name, and then only the time tells its job.
    is_last_tick = f"""EXISTS (SELECT FROM {layout.name_of(CRONTABS)} WHERE job.created_at >= last_execution
        AND (identifier = job.task_identifier OR job.created_at < last_execution + interval '2s'))"""
    return Columns(
        id="id",
        queue="task_identifier",
        state=state("held.name IS NOT NULL"),
        priority="priority",
        is_low_priority="priority > 0",
        serial="id",
        attempts="attempts",
        max_attempts="max_attempts",
        created_at="created_at",
        due_at="run_at",
        waiting_since=DUE_AT,
        started_at="locked_at",
        finished_at=f"CASE WHEN {IS_DEAD} THEN {failed_at('attempts')} END",
        is_blocked="held.name IS NOT NULL AND attempts = 0 AND run_at <= now()",
        has_failed=f"{ENDED_ATTEMPTS} > 0",
        failed_at=f"CASE WHEN {HAS_FAILED} THEN {failed_at()} END",
        # Each attempt also takes a poll and a run. If that explains the rest, it first failed when it was added.
        first_failed_at=f"""(
            SELECT CASE WHEN at < updated_at + ended * interval '15s' THEN updated_at ELSE at END
            FROM int4({ENDED_ATTEMPTS}) AS ended, LATERAL (SELECT {failed_at("ended")} - {backoffs} AS at) AS first
            WHERE ended > 1)""",
        error=MESSAGE,
        whole_error="last_error",
        has_error=f"(last_error IS NOT NULL OR {IS_DEAD})",
        error_bytes="pg_column_size(last_error)",
        worker="locked_by",
        silent_starts=SILENT_STARTS,
        is_past_limit=f"attempts >= max_attempts AND {SILENT_STARTS} >= {_FEWEST_PAST_LIMIT}",
        will_run_again="attempts < max_attempts",
        key="key",
        job_group="queue_name",
        is_scheduled=is_last_tick if layout.can_read(CRONTABS, "identifier last_execution") else None,
        payload=f"(SELECT payload FROM {payloads} WHERE id = job.id)" if sees_payloads else None,
        may_be_large=f"id IN (SELECT id FROM {payloads} WHERE {is_large})",
        # As addJob() names them.
        options="json_build_object('queueName', queue_name, 'maxAttempts', max_attempts, "
        "'flags', ARRAY(SELECT jsonb_object_keys(flags)))",
        more={
            "named_queue": "queue_name",
            "held_queue": "held.name",
            "revision": "revision",
            "updated_at": "updated_at",
            "is_discarding": IS_DISCARDING,
            "is_named": "queue_name IS NOT NULL",
            # A worker that knows the task still passes over a flag that it forbids, and a lock that we may not see.
            "is_plain": "flags IS NULL AND last_error IS NULL"
            + ("" if sees_locks(layout) else " AND queue_name IS NULL"),
        },
    )
