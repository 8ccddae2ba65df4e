"""What the reader cannot know of Solid Queue: its recurring tasks, and keys that no running job holds."""

from datetime import datetime

from queue_doctor.backends.rails import past_tick_columns, past_ticks
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Installed, Question
from queue_doctor.backends.solid_queue import tables as t
from queue_doctor.db.sql import Row, as_shown, bound, epoch, optional_time, time_of
from queue_doctor.model.keys import HeldKey, HeldKeys, Holder
from queue_doctor.model.queues import JobCounts
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.schedules import Schedule, Schedules
from queue_doctor.model.snapshot import Sections
from queue_doctor.schedules import UnjudgeableScheduleError, timetable
from queue_doctor.schedules.fugit import split_zone
from queue_doctor.schedules.spacing import next_tick

_MOST_KEYS = 1000
_UPKEEP = "interval '15 min'"
"""By default a lost key expires after 3 minutes, and a dispatcher looks for such keys every 10."""


def _ask_keys(question: Question) -> Ask | None:
    if not any(counts.blocked for counts in question.found[JobCounts].by_queue.values()):
        return None
    tables = t.Tables(question.schema)
    jobs, failed = tables.name_of(t.JOBS), tables.name_of(t.FAILED)
    blocked_at, finished_at, failed_at = map(tables.clock, (t.BLOCKED, t.JOBS, t.FAILED))
    # For a moment after each job, its key has no holder.
    just_held = f"""
        SELECT concurrency_key FROM {jobs} WHERE finished_at > {finished_at.now} - {_UPKEEP} UNION ALL
        SELECT concurrency_key FROM {failed} AS failed JOIN {jobs} AS job ON job.id = job_id
        WHERE failed.created_at > {failed_at.now} - {_UPKEEP}
    """
    select = f"""
        SELECT behind.*, holder.id::text AS holder_id, holder.queue_name AS holder_queue,
               greatest(first_at, {epoch("ready_at")}) AS since
        FROM (SELECT queue_name AS queue, concurrency_key AS key, count(*) AS waiting,
                     {epoch("min(created_at)")} AS first_at
              FROM {tables.name_of(t.BLOCKED)} GROUP BY 1, 2
              HAVING min(created_at) < {blocked_at.now} - {_UPKEEP}) AS behind
        LEFT JOIN ({tables.holders}) AS holder ON holder.concurrency_key = key
        WHERE CASE WHEN holder.id IS NULL
            THEN key NOT IN (SELECT DISTINCT concurrency_key FROM ({just_held}) AS job WHERE concurrency_key > '')
            ELSE ready_at IS NOT NULL AND holder.queue_name <> queue AND (
                holder.queue_name IN (SELECT queue_name FROM {tables.name_of(t.PAUSES)})
                OR NOT {tables.is_served("holder.queue_name")}) END
        ORDER BY waiting DESC, key LIMIT {_MOST_KEYS}
    """
    return Ask({"keys": select})


def _parse_keys(question: Question, answers: Answers) -> Sections:
    idle = [
        HeldKey(
            queue=row["queue"],
            key=row["key"],
            holder=Holder.PARKED if row["holder_id"] else Holder.GONE,
            holder_id=row["holder_id"],
            held_since=time_of(row["since"]),
            waiting=row["waiting"],
            holder_queue=row["holder_queue"],
        )
        for row in answers["keys"]
    ]
    return {HeldKeys: HeldKeys([*question.found[HeldKeys].keys, *idle])}


def _tasks(tables: t.Tables) -> str:
    """A FROM for the tasks, each with its latest tick and its queue. One that a class sets is only on its jobs."""
    return (
        f"{tables.name_of(t.TASKS)} AS task LEFT JOIN LATERAL (\n"
        f"  SELECT run_at, job.* FROM {tables.name_of(t.TICKS)}\n"
        f"  JOIN {tables.name_of(t.JOBS)} AS job ON job.id = job_id\n"
        "  WHERE task_key = task.key ORDER BY run_at DESC LIMIT 1) AS latest ON true,\n"
        "LATERAL (SELECT coalesce(task.queue_name, latest.queue_name,\n"
        "  CASE WHEN task.class_name IS NULL THEN 'solid_queue_recurring' ELSE 'default' END) AS queue) AS sent_to"
    )


def _ask_schedules(question: Question) -> Ask:
    tables = t.Tables(question.schema)
    kept_since = f"(SELECT {epoch('min(finished_at)')} FROM {tables.name_of(t.JOBS)})"
    # With on_conflict: :discard, a tick leaves no row while the job of an earlier one holds the key.
    tasks = f"""
        SELECT queue, key, schedule, static, {epoch("task.created_at")} AS registered_at,
               {epoch("task.updated_at")} AS saved_at,
               CASE WHEN latest.concurrency_key IS NOT NULL
                     AND NOT EXISTS (SELECT FROM {tables.name_of(t.FAILED)} WHERE job_id = latest.id)
                    THEN coalesce({epoch("latest.finished_at")}, {epoch("now()")}) END AS held_until,
               {past_tick_columns(f"{tables.name_of(t.TICKS)} WHERE task_key = task.key", "run_at")}
        FROM {_tasks(tables)} ORDER BY 1, 2
    """
    scheduler = f"""
        SELECT {epoch("max(last_heartbeat_at)")} AS seen_at, {kept_since} AS kept_since
        FROM {tables.name_of(t.PROCESSES)} WHERE kind = 'Scheduler'
    """
    return Ask({"tasks": tasks, "scheduler": scheduler})


def _parse_schedules(question: Question, answers: Answers) -> Sections:
    [scheduler], tasks = answers["scheduler"], answers["tasks"]
    # A scheduler that stops cleanly deletes its row. It ran at each tick, and when it saved a static task.
    signs = [scheduler["seen_at"], *(tick for row in tasks for tick in row["ticks"][:1])]
    signs += [row["registered_at"] for row in tasks if row["static"]]
    last_pass_at = max(map(time_of, filter(None, signs)), default=None)
    kept_since = optional_time(scheduler["kept_since"]) or question.plan.now
    entries = [_schedule(row, last_pass_at, kept_since) for row in tasks]
    return {Schedules: Schedules(entries, last_pass_at, kept_since)}


def _schedule(row: Row, last_pass_at: datetime | None, kept_since: datetime) -> Schedule:
    past, saved_at, held_until = past_ticks(row), time_of(row["saved_at"]), optional_time(row["held_until"])
    last_at, previous_at, *_ = *past.latest, None, None
    # An old tick whose job failed outlives the later ones.
    is_current = last_at is not None and last_at >= max(saved_at, kept_since) and not held_until
    return Schedule(
        queue=row["queue"],
        key=row["key"],
        expression=row["schedule"],
        zone=split_zone(row["schedule"])[1] or "the application's own",
        registered_at=time_of(row["registered_at"]),
        kind="fugit",
        to_the_second=True,
        saved_at=saved_at,
        settled_until=held_until and last_pass_at and min(held_until, last_pass_at),
        next_due_at=next_tick(past) if is_current and _goes_by_spacing(row["schedule"]) else None,
        has_fired=bool(past.latest),
        last_fired_at=last_at,
        previous_fired_at=previous_at,
        past_ticks=tuple(tick for tick in past.latest if tick >= saved_at),
    )


def _goes_by_spacing(expression: str) -> bool:
    try:
        timetable("fugit", expression, "")
    except UnjudgeableScheduleError:
        # A random time is drawn again at each start, which breaks the spacing.
        return "~" not in expression
    return False


def proofs(installed: Installed, proof: Proof) -> str | None:
    tables = t.Tables(installed.schema)
    if proof.topic is Topic.SCHEDULES:
        return (
            f"SELECT queue, {as_shown('key', proof.shown_ids)}, schedule, run_at AS last_tick,\n"
            f"  (SELECT count(*) FROM {tables.live('Scheduler')}) AS live_schedulers\nFROM {_tasks(tables)}\n"
            + (f"WHERE queue = {bound(proof.queue)} " if proof.queue else "")
            + "ORDER BY run_at NULLS FIRST;"
        )
    if proof.topic is Topic.KEYS:
        return (
            f"SELECT {as_shown('key', proof.shown_ids)}, holder.id AS holder, waiting\n"
            f"FROM (SELECT concurrency_key AS key, count(*) AS waiting FROM {tables.name_of(t.BLOCKED)}\n"
            f"  WHERE queue_name = {bound(proof.queue or '')} GROUP BY 1) AS behind\n"
            f"LEFT JOIN ({tables.holders}) AS holder ON concurrency_key = key\nORDER BY 3 DESC LIMIT 20;"
        )
    return None


IDLE_KEYS = Fact("the keys of blocked jobs", [HeldKeys], _ask_keys, _parse_keys, after=[JobCounts], uses=[HeldKeys])
SCHEDULES = Fact("the recurring tasks", [Schedules], _ask_schedules, _parse_schedules)
