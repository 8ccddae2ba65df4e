"""The SQL that changes pg-boss's jobs and queues, and its guards. Actions run it, and recovery steps print it.

Conditions call the job's row `job`. An argument called `queue` or `which` is SQL: a bound value, or a quoted one.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent

from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.job_change import Changed
from queue_doctor.backends.pgboss.expressions import CLEAN_UP_SECONDS, HAS_FAILED, MESSAGE, timeout_message
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.db.sql import bound, epoch, is_one_of, literal
from queue_doctor.model.changes import Action
from queue_doctor.model.remedies import Unschedule

INHERITED = "policy, expire_seconds, deletion_seconds, retry_delay, retry_backoff, retry_delay_max, dead_letter"
"""The columns that a new job takes from its queue."""
ONE_PER_KEY = ("stately", "exclusive")
"""The policies under which a second unfinished job with the same key can break a unique index."""
SLOT = f"CASE WHEN policy IN {ONE_PER_KEY} THEN coalesce(singleton_key, '') ELSE id::text END"
"""Of the failed jobs of one queue that have the same slot, only one can be retried at a time."""
_IS_FAILED_HOLDER = "job.state = 'failed' AND job.policy IS NOT DISTINCT FROM 'key_strict_fifo'"


@dataclass(frozen=True)
class Guard:
    """A condition that a job must meet to be changed."""

    allows: str
    refusal: str
    """What a caller is told otherwise. It may name the job's {state}."""


def guards(layout: Layout, action: Action, *, may_share_keys: bool = True, state: str | None = None) -> Sequence[Guard]:
    """Leaves out what cannot apply, where the statement selects one `state` or the policy lets any job wait."""
    may_be_finished = state in (None, "failed", "completed")
    found: list[tuple[str | bool | None, str]]
    match action:
        case Action.RETRY:
            found = [
                ("job.state = 'failed'", 'Only a failed job can be retried, and its state is "{state}".'),
                (
                    may_share_keys and _key_is_free(layout),
                    "Another job has its place under the queue's policy. Do it once that one has run.",
                ),
                (
                    _was_not_redriven(layout),
                    "Its dead letter has been sent back as a new job, so the work would run twice.",
                ),
            ]
        case Action.CANCEL:
            found = [
                (
                    may_be_finished and f"(job.state < 'completed' OR {_IS_FAILED_HOLDER})",
                    'It has already finished: its state is "{state}". remove_job deletes it.',
                ),
                (
                    may_be_finished and layout.has_flows and f"(job.state <> 'failed' OR NOT {is_awaited(layout)})",
                    "Other jobs wait for it, and a retry could no longer release them. Cancel or remove those first.",
                ),
            ]
        case Action.PROMOTE:
            found = [
                ("job.state < 'active'", 'Only a delayed job can be promoted, and its state is "{state}".'),
                ("job.start_after > now()", "It is already due. If it does not start, diagnose the queue."),
            ]
        case _:
            found = [
                (
                    action is Action.REMOVE and "job.state <> 'active'",
                    "It is running. Wait for it to finish. If its worker is dead, diagnose the queue.",
                ),
                (
                    layout.has_flows and f"NOT {is_awaited(layout)}",
                    "Other jobs wait for it, and would stay blocked for good. Cancel or remove those first. If it has "
                    "completed, a supervisor has yet to release them.",
                ),
                (
                    action is Action.CLEAN and layout.has_flows and f"NOT ({_holds_up_its_key(layout)})",
                    "Later jobs with its key wait for it, and would run without it. Retry it, or cancel it.",
                ),
                (
                    action is Action.CLEAN
                    and state != "failed"
                    and layout.links_dead_letters
                    and f"NOT ({_settles_a_letter(layout)})",
                    "It is the only sign that its dead letter has been dealt with. Remove that letter first.",
                ),
            ]
    return [Guard(allows, refusal) for allows, refusal in found if isinstance(allows, str)]


def changed_jobs(layout: Layout, noun: str = "job") -> Changed:
    error = f"CASE WHEN {HAS_FAILED} THEN {MESSAGE} END"
    return Changed(f"{layout.name_of('job')} AS job", IdType.UUID, "name", "state", error, noun=noun)


def allowed(layout: Layout, action: Action, *, may_share_keys: bool = True) -> str:
    return "\nAND ".join(guard.allows for guard in guards(layout, action, may_share_keys=may_share_keys)) or "true"


def change(layout: Layout, action: Action, which: str) -> str:
    """The statement for an action. Either `which` includes `allowed`, or its rows are locked and have passed it."""
    jobs = f"{layout.name_of('job')} AS job"
    if action in (Action.REMOVE, Action.CLEAN):
        return f"DELETE FROM {jobs}\nWHERE {which}"
    return f"UPDATE {jobs} SET {_assignments(layout, action)}\nWHERE {which}"


def retry_some(layout: Layout, which: str, limit: int | None = None, *, may_share_keys: bool = True) -> str:
    """Retries those of these jobs that may be, and no two that would need the same slot."""
    chosen, order = "name, id", "completed_on"
    if may_share_keys:
        chosen, order = f"DISTINCT ON (1, {SLOT})\n  name, id", f"1, {SLOT}, completed_on"
    select = (
        f"SELECT {chosen} FROM {layout.name_of('job')} AS job\nWHERE {which}\n"
        f"AND {allowed(layout, Action.RETRY, may_share_keys=may_share_keys)}\n"
        f"ORDER BY {order}{f' LIMIT {limit}' if limit else ''}"
    )
    # The cast keeps the planner on the primary key, and off the indexes of failed jobs.
    return change(layout, Action.RETRY, f"state::text = 'failed' AND (name, id) IN (\n{indent(select, '  ')})")


def time_out(layout: Layout, which: str) -> str:
    """Fails running jobs as a supervisor does: each is retried after its delay, or fails and gets its dead letter."""
    jobs, has = layout.name_of("job"), layout.has
    # A stately queue has room for one retry of each key.
    is_retried = (
        f"retry_count < retry_limit AND (policy IS DISTINCT FROM 'stately' OR NOT EXISTS (SELECT FROM {jobs} AS rival\n"
        "  WHERE name = job.name AND policy = 'stately' AND state = 'retry'\n"
        "  AND coalesce(singleton_key, '') = coalesce(job.singleton_key, '')))"
    )
    base = "greatest(retry_delay, 1) *" if layout.has_heartbeats else "retry_delay +"
    backoff = f"least(retry_delay_max, {base} (2 ^ least(16, retry_count + 1) / 2 * (1 + random())))"
    due = f"now() + CASE WHEN retry_backoff THEN {backoff} ELSE retry_delay END * interval '1s'"
    kept = "keep_until"
    if layout.can_pause:
        window = f"({epoch('keep_until')} - {epoch('start_after')}) * interval '1s'"
        kept = f"CASE WHEN is_retried AND isfinite(keep_until) THEN due + {window} ELSE keep_until END"
    letter = {
        name: f"box.{name}" for name in ("name", "retry_limit", "retry_backoff", "retry_delay", "deletion_seconds")
    }
    letter |= {"data": "lost.data", "keep_until": "now() + box.retention_seconds * interval '1s'"}
    letter["source_output" if has("job", "source_output") else "output"] = "lost.output"
    if layout.links_dead_letters:
        letter |= {f"source_{name}": f"lost.{name}" for name in ("name", "id", "created_on", "retry_count")}
        letter |= {"expire_seconds": "box.expire_seconds", "singleton_key": "lost.singleton_key"}
        letter["heartbeat_seconds"] = "lost.heartbeat_seconds"
    if has("job", "source_root_id"):
        letter |= {name: f"lost.{name}" for name in ("priority", "group_id", "group_tier", "trace_context")}
        letter |= {"heartbeat_seconds": "box.heartbeat_seconds", "source_root_id": "coalesce(source_root_id, lost.id)"}
    letter = {name: value for name, value in letter.items() if has("job", name)}
    return f"""
        WITH lost AS (
            UPDATE {jobs} AS job SET output = '{{"value": {{"message": "{timeout_message(layout)}"}}}}',
                {"heartbeat_on = NULL," if layout.has_heartbeats else ""}
                (state, completed_on, start_after, keep_until) = (
                    SELECT CASE WHEN is_retried THEN 'retry' ELSE greatest(state, 'failed') END,
                           CASE WHEN NOT is_retried THEN now() END,
                           CASE WHEN is_retried THEN due ELSE start_after END, {kept}
                    FROM (SELECT {is_retried} AS is_retried, {due} AS due OFFSET 0) AS next)
            WHERE {which} RETURNING *)
        INSERT INTO {jobs} ({", ".join(letter)}) SELECT {", ".join(letter.values())}
        FROM lost JOIN {layout.name_of("queue")} AS box ON box.name = lost.dead_letter WHERE state = 'failed'
    """


def set_paused(layout: Layout, queue: str, *, paused: bool) -> str:
    now, before = ("now()", "NULL") if paused else ("NULL", "NOT NULL")
    return f"UPDATE {layout.name_of('queue')} SET paused_on = {now} WHERE name = {queue} AND paused_on IS {before}"


def unschedule(layout: Layout, which: str) -> str:
    return f"DELETE FROM {layout.name_of('schedule')} WHERE {which}"


def is_still_spare(layout: Layout, removal: Unschedule) -> list[str]:
    """The conditions under which a schedule is still the one that a finding would have removed."""
    others = f"SELECT FROM {layout.name_of('schedule')} WHERE name = {literal(removal.queue)}"
    tests = [f"EXISTS ({others} AND {is_one_of('key', [key])})" for key in removal.in_favour_of]
    return tests if removal.expression is None else [*tests, f"cron = {literal(removal.expression)}"]


def delete_queue(layout: Layout, queue: str) -> str:
    """pg-boss's function fails on a queue that is gone, so it is called for the queue's row, if there is one."""
    return f"SELECT {layout.name_of('delete_queue')}(name)::text FROM {layout.name_of('queue')} WHERE name = {queue}"


def is_awaited(layout: Layout, and_also: str = "") -> str:
    """Whether a job is still blocked by `job`. pg-boss clears `blocking` once it has passed a completion on."""
    if not layout.has_flows:
        return "false"
    # Each subquery can only be a probe of a key. As joins, they go quadratic on statistics from before a storm.
    return (
        f"(job.blocking AND EXISTS (SELECT FROM {layout.name_of('job_dependency')} AS link\n"
        f"  WHERE (parent_name, parent_id) = (job.name, job.id){and_also} AND (SELECT blocked AND state < 'active'\n"
        f"  FROM {layout.name_of('job')} AS waiting WHERE (name, id) = (child_name, child_id)) OFFSET 0))"
    )


def _assignments(layout: Layout, action: Action) -> str:
    if action is Action.CANCEL:
        if layout.can_pause:
            return "state = 'cancelled', completed_on = now()"
        if layout.has_archive:
            # resume() leaves keep_until, and a waiting job that is past it is archived unrun.
            return "state = 'cancelled', completed_on = now(), keep_until = greatest(keep_until, now() + '14 days')"
        # Before 12.40, resume() leaves keep_until, so it must outlast the time for which the job can be resumed.
        return (
            "state = 'cancelled', completed_on = now(), keep_until = CASE deletion_seconds WHEN 0 THEN 'infinity'\n"
            f"  ELSE greatest(keep_until, now() + (deletion_seconds + {2 * CLEAN_UP_SECONDS}.0) * interval '1s') END"
        )
    if action is Action.PROMOTE:
        return f"start_after = now(), {_kept_from(layout, 'now()')}"
    # Before 12.40, which is also the first to pause, retry() leaves a job its place in the order. It leaves
    # keep_until too, and in 11 completed_on. We move those two, or maintenance would delete an old job unrun.
    due = "greatest(start_after, now())"
    start = f" start_after = {due}," if layout.can_pause else ""
    return f"state = 'retry', retry_limit = retry_limit + 1, completed_on = NULL,{start}\n  {_kept_from(layout, due)}"


def _kept_from(layout: Layout, due: str) -> str:
    """Starts the job's own retention again. Where backoff has used all of that up, the queue's applies."""
    return (
        "keep_until = CASE WHEN keep_until = 'infinity' THEN keep_until\n"
        f"  WHEN keep_until > start_after AND isfinite(start_after) THEN {due} + (keep_until - start_after)\n"
        f"  ELSE {due} + interval '1s' * (SELECT retention_seconds FROM {layout.name_of('queue')} "
        "WHERE name = job.name) END"
    )


def _key_is_free(layout: Layout) -> str:
    """Each half repeats the condition of one of pg-boss's unique indexes, so that it is one probe."""
    return "\nAND ".join(
        f"(job.policy IS DISTINCT FROM '{policy}' OR NOT EXISTS (SELECT FROM {layout.name_of('job')} AS rival\n"
        f"  WHERE name = job.name AND policy = '{policy}' AND state IN ('created', 'retry', 'active')\n"
        "  AND coalesce(singleton_key, '') = coalesce(job.singleton_key, '')))"
        for policy in ONE_PER_KEY
    )


def _was_not_redriven(layout: Layout) -> str | None:
    jobs = layout.name_of("job")
    if layout.schema.has("job", "source_root_id"):
        return (
            f"(job.dead_letter IS NULL OR NOT EXISTS (SELECT FROM {jobs} AS redriven WHERE source_id IS NULL\n"
            "  AND source_root_id = coalesce(job.source_root_id, job.id) AND created_on > job.created_on))"
        )
    if not layout.links_dead_letters:
        return None
    # Here redrive() leaves no link. It deletes the letter, and makes a job that lacks its queue's dead_letter.
    return (
        f"(job.dead_letter IS NULL OR job.id IN ({_letters(layout)})\n"
        f"  OR (job.name, md5(concat(job.data))) NOT IN (SELECT name, md5(concat(data)) FROM {jobs} AS redriven\n"
        f"  WHERE dead_letter IS NULL AND name IN (SELECT name FROM {layout.name_of('queue')} "
        "WHERE dead_letter IS NOT NULL)\n"
        f"  AND created_on > (SELECT min(completed_on) FROM {jobs} AS lettered\n"
        "  WHERE state = 'failed' AND dead_letter IS NOT NULL)))"
    )


def _holds_up_its_key(layout: Layout) -> str:
    return (
        f"{_IS_FAILED_HOLDER} AND EXISTS (SELECT FROM {layout.name_of('job')} AS behind\n"
        "  WHERE name = job.name AND singleton_key = job.singleton_key AND state < 'active')"
    )


def _settles_a_letter(layout: Layout) -> str:
    waiting = f"{_letters(layout)} AND state < 'active'"
    return f"job.state = 'completed' AND job.retry_count > 0 AND job.id IN ({waiting})"


def _letters(layout: Layout) -> str:
    """The ids of the jobs that have a dead letter. It does not name `job`, so that it is run only once."""
    return (
        f"SELECT source_id FROM {layout.name_of('job')} AS letter\n"
        f"  WHERE name = ANY (ARRAY(SELECT dead_letter FROM {layout.name_of('queue')})) AND source_id IS NOT NULL"
    )


def as_configured(layout: Layout) -> str:
    """pg-boss hashes its `schema` option, with the quotes if the name needs them.

    An option with capitals and no quotes hashes differently from the folded name that we see. Those workers get no
    notification from us, and wait for their next poll.
    """
    name = layout.schema.name
    return name if re.fullmatch(r"[a-z_][a-z0-9_]*", name) else f'"{name}"'


def notification(layout: Layout, queue: str) -> str | None:
    """The statement that wakes a queue's listening workers, in the versions that have any. `queue` is SQL."""
    if not layout.schema.has("queue", "notify"):
        return None
    channel = f"pgboss_{hashlib.sha224(as_configured(layout).encode()).hexdigest()[:24]}"
    return f"SELECT pg_notify('{channel}', name)::text FROM {layout.name_of('queue')} WHERE name = {queue} AND notify"


def take_lock(layout: Layout, key: str) -> str:
    """The advisory lock by which pg-boss's processes take turns."""
    name = bound(f".pgboss.{as_configured(layout)}{key}")
    digest = f"encode(sha224(convert_to(current_database() || {name}, 'UTF8')), 'hex')"
    return f"SELECT pg_advisory_xact_lock(('x' || {digest})::bit(64)::bigint)::text"
