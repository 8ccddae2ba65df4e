"""Keys whose holder may be unable to move, or that a backlog waits for, where a policy allows one job for each."""

from collections.abc import Collection
from datetime import datetime, timedelta

from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss import orphans, skipped_keys
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question
from queue_doctor.db.sql import Row, bound, epoch, optional_time
from queue_doctor.model.failures import RawError
from queue_doctor.model.keys import HeldKey, HeldKeys, Holder
from queue_doctor.model.queues import ActiveCohort, ActiveJobs, JobCounts, Queues
from queue_doctor.model.snapshot import Sections

_FIFO = "key_strict_fifo"
_POLICIES = ("singleton", "stately", "exclusive", _FIFO)
_KEYS_PER_QUEUE = 200
_HOLDERS = {"active": Holder.RUNNING, "failed": Holder.FAILED, "retry": Holder.PARKED}


def _ask(question: Question) -> Ask | None:
    layout, found = Layout(question.schema), question.found
    queues, counts = found[Queues].by_name, found[JobCounts].by_queue
    late = {cohort.queue for cohort in found[ActiveJobs].cohorts if _is_late(cohort, found.now)}
    keyed = {name: own for name, own in counts.items() if name in queues and queues[name].policy in _POLICIES}
    bereaved = orphans.suspects(found) & keyed.keys()
    waited = question.plan.now - question.plan.short_wait
    behind = {name for name, own in keyed.items() if (own.oldest_due_at or waited) < waited}
    behind -= {name for name in behind if queues[name].is_paused or queues[name].policy == "exclusive"}
    colliding = set() if layout.fetches_around_held_keys else behind
    suspects = [
        name
        for name, own in keyed.items()
        if name in late
        or name in bereaved
        or (name in behind and own.active)
        or (queues[name].policy == _FIFO and own.waiting and own.failed + own.due_retries)
    ]
    selects = {"keys": _holders(layout, suspects, behind, may_have_died=bool(bereaved))} if suspects else {}
    if colliding and layout.schema.has("queue", "singletons_active"):
        selects["cached"] = skipped_keys.cached(layout, colliding)
    if idle := {name for name in behind if not keyed[name].active}:
        selects["twins"] = skipped_keys.twins(layout, idle)
    return Ask(selects) if selects else None


def _holders(layout: Layout, suspects: Collection[str], behind: Collection[str], *, may_have_died: bool) -> str:
    # Older fetches take the first job in line whatever its key, and come back empty when that breaks the index.
    # A supervisor tells them which keys to pass over, but not under key_strict_fifo.
    is_first = "false" if layout.fetches_around_held_keys else "due.is_first"
    passed_over = layout.optional("queue", "singletons_active", "text[]")
    names, jobs = bound(sorted(suspects)), layout.name_of("job")
    died_at = "NULL::timestamptz"
    if may_have_died:
        died_at = f"(SELECT died_at FROM ({orphans.dead_process_of(layout, 'holder')}) AS dead WHERE state = 'active')"
    is_behind = f"holder.name = ANY ({bound(sorted(behind))})" if behind else "false"
    # Each arm of the WHERE matches one policy's unique index.
    return f"""
        SELECT name, key, id, state, policy, waiting, expire_seconds, beat, {epoch("since")} AS since,
               {epoch("beat_at")} AS beat_at, CASE WHEN state = 'failed' THEN {job.ERROR} END AS error,
               {epoch("died_at")} AS died_at, others, {epoch("others_since")} AS others_since,
               is_first AND NOT EXISTS (SELECT FROM {layout.name_of("queue")} AS queue, unnest({passed_over}) AS skip
                                        WHERE queue.name = held.name AND coalesce(skip, '') = key) AS stalls
        FROM (
            SELECT holder.name, {job.KEY} AS key, id, state, policy, output, {layout.expiry_seconds} AS expire_seconds,
                   {layout.optional("job", "heartbeat_seconds", "int")} AS beat,
                   coalesce({layout.optional("job", "heartbeat_on", "timestamptz")}, started_on) AS beat_at,
                   CASE state WHEN 'active' THEN started_on WHEN 'failed' THEN completed_on ELSE start_after END
                       AS since,
                   coalesce(jobs, 0) - (state = 'retry')::int AS waiting, died_at,
                   {is_first} AND is_suspect AS is_first,
                   all_jobs - jobs AS others, others_since,
                   row_number() OVER (PARTITION BY holder.name ORDER BY NOT is_suspect, started_on, id) AS rank
            FROM {jobs} AS holder LEFT JOIN (
                SELECT name, key, count(*) AS jobs, bool_or(id = first) AS is_first, first,
                       (sum(count(*)) OVER (PARTITION BY name))::int8 AS all_jobs,
                       min(min(start_after) FILTER (WHERE key <> first_key)) OVER (PARTITION BY name) AS others_since
                FROM (
                    SELECT name, id, {job.KEY} AS key, start_after,
                           first_value(id) OVER turn AS first, first_value({job.KEY}) OVER turn AS first_key
                    FROM {jobs} WHERE name = ANY ({names}) AND {job.is_ready(layout)} AND start_after <= now()
                    WINDOW turn AS (PARTITION BY name ORDER BY priority DESC, created_on, id)
                ) AS line GROUP BY name, key, first
            ) AS due ON due.name = holder.name AND due.key = {job.KEY},
            LATERAL (SELECT {died_at} AS died_at OFFSET 0) AS fate,
            LATERAL (SELECT CASE state WHEN 'active' THEN {job.is_stuck(layout, "now()", "1", "0")}
                                OR died_at IS NOT NULL OR {is_first} AND all_jobs > jobs
                            WHEN 'retry' THEN {is_first} AND id <> first AND start_after <= now() ELSE true
                            END IS TRUE AS is_suspect) AS judged
            WHERE holder.name = ANY ({names}) AND (
                    state = 'active' AND policy = 'singleton' OR state = 'active' AND policy = 'stately'
                    OR state = 'active' AND policy = 'exclusive'
                    OR state IN ('active', 'retry', 'failed') AND policy = '{_FIFO}')
              AND (jobs > 0 OR policy = 'exclusive')
              AND (is_suspect OR state = 'active' AND {is_behind})
        ) AS held WHERE rank <= {_KEYS_PER_QUEUE}
    """


def _is_late(cohort: ActiveCohort, now: datetime) -> bool:
    if cohort.heartbeat_seconds and cohort.last_heartbeat_at:
        return now - cohort.last_heartbeat_at > timedelta(seconds=cohort.heartbeat_seconds)
    return now - (cohort.first_started_at or now) > timedelta(seconds=cohort.expiry_seconds or 0)


def _key(row: Row) -> HeldKey:
    since, holder = optional_time(row["since"]), _HOLDERS[row["state"]]
    run = ActiveCohort(
        queue=row["name"],
        count=1,
        first_started_at=since,
        last_started_at=since,
        sample_ids=[row["id"]],
        expiry_seconds=row["expire_seconds"],
        heartbeat_seconds=row["beat"] or None,
        last_heartbeat_at=optional_time(row["beat_at"]) if row["beat"] else None,
        worker_died_at=optional_time(row["died_at"]),
    )
    return HeldKey(
        queue=row["name"],
        key=row["key"],
        holder=holder,
        holder_id=row["id"],
        held_since=since,
        waiting=row["waiting"],
        run=run if holder is Holder.RUNNING else None,
        error=RawError(*row["error"]) if row["error"] and any(row["error"]) else None,
        stalls_queue=bool(row["stalls"]),
        others_waiting=row["others"] if row["stalls"] else 0,
        others_since=optional_time(row["others_since"]) if row["stalls"] else None,
        drops_new_jobs=row["policy"] in ("exclusive", "stately"),
    )


def _parse(_question: Question, answers: Answers) -> Sections:
    held = [_key(row) for row in answers["keys"]]
    known = {(key.queue, key.key) for key in held}
    skipped = [key for key in skipped_keys.keys_in(answers) if (key.queue, key.key) not in known]
    return {HeldKeys: HeldKeys([*held, *skipped])}


HELD_KEYS = Fact("the held keys", [HeldKeys], _ask, _parse, after=[Queues, JobCounts, ActiveJobs])
