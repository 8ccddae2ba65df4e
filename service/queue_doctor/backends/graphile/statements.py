"""The SQL that changes graphile-worker's jobs, and its guards. Actions and pasted commands are both built from it.

Arguments are SQL: a bound parameter in an action, and a literal in a pasted command.
"""

from collections.abc import Callable

from queue_doctor.backends.graphile import expressions as job
from queue_doctor.backends.graphile.expressions import PAYLOADS, TASKS
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.model.changes import Action

_CALLS = {
    Action.RETRY: ("reschedule_jobs", ", run_at => now(), attempts => 0"),
    Action.PROMOTE: ("reschedule_jobs", ", run_at => now()"),
    Action.CANCEL: ("permanently_fail_jobs", ""),
    Action.REMOVE: ("complete_jobs", ""),
    Action.CLEAN: ("complete_jobs", ""),
}

WHOLE_ERROR = f"coalesce(last_error, {job.MESSAGE})"


def change(layout: SchemaLayout, action: Action, ids: str) -> str:
    """Calls the library's function for the action on an array of jobs, which must already be locked."""
    function, options = _CALLS[action]
    return f"SELECT id::text FROM {layout.name_of(function)}({ids}{options})"


def of_task(table: Callable[[str], str], task: str) -> str:
    """FROM and WHERE for the jobs of one task. Rows cannot be locked through the view."""
    return f"{table(PAYLOADS)}\n  WHERE {is_of_task(table, task)}"


def is_of_task(table: Callable[[str], str], task: str) -> str:
    return f"task_id = (SELECT id FROM {table(TASKS)} WHERE identifier = {task})"


def change_some(layout: SchemaLayout, action: Action, which: str, limit: int | None = None) -> str:
    """Does the action to the jobs that meet a condition, which is checked again once a job is locked."""
    chosen = f"SELECT id FROM {layout.name_of(PAYLOADS)} AS job\n  WHERE {which}"
    return change(layout, action, f"ARRAY(\n  {chosen}\n  ORDER BY id FOR UPDATE LIMIT {limit or 'ALL'})")


def died_before(end: str) -> str:
    return f"{job.IS_DEAD}\n    AND {job.failed_at('attempts')} < {end}"


def is_unchanged_from(time: str) -> str:
    """Guards a deletion. A job that was failed by hand seems to have died at its last attempt, perhaps weeks before."""
    return f"updated_at < {time}"


def died_from(start: str) -> str:
    return f"{job.failed_at('attempts')} >= {start}"


def was_replaced(layout: SchemaLayout) -> str:
    """Whether a dead job seems to have lost its job key to a newer job, so that a retry would repeat that one's work.

    The library leaves no mark, but it clears the key, uses up the attempts and sets `updated_at`, which a failure
    never does. So the job was changed after it died, or too shortly before to have used its attempts by failing.
    With one attempt that proves nothing, and the sign is a job with a key that was added at the moment of the change.
    """
    died_at = "run_at - exp(least(attempts, 10)) * interval '1s'"
    last_backoff = "(exp(least(max_attempts - 1, 10)) - 1) * interval '1s'"
    return (
        "(key IS NULL AND updated_at NOT IN (created_at, run_at) AND (last_error IS NULL\n"
        f"      OR last_error <> '{job.FAILED_BY_HAND}' AND {died_at} >= created_at\n"
        f"      AND ({died_at} < updated_at + {last_backoff}\n"
        "        OR max_attempts = 1\n"
        f"        AND updated_at IN (SELECT created_at FROM {layout.name_of(PAYLOADS)} WHERE key IS NOT NULL))))"
    )
