"""The schedule table, and what the record of firings says about each schedule and about the jobs that wait."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss.layout import FIRINGS_QUEUE, Layout
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question, seconds_between
from queue_doctor.db.sql import Row, bound, epoch, optional_time, rows_as_json, time_of
from queue_doctor.model.schedules import DoubledTicks, Duplicates, Schedule, Schedules
from queue_doctor.model.snapshot import HISTORY, Section, Sections

_FIRING_KEY = "coalesce(data->>'key', data#>>'{options,key}', '')"
_HAS_SECONDS = "(cron ~ '^ *[^ ]*[^0 ][^ ]*( +[^ ]+){5} *$' OR cron = '@secondly')"
_BACK_TO_BACK_SAMPLE = 50
_DEFAULT_FIRING_RETENTION_SECONDS = 7 * 86400
_WAITING_PER_SCHEDULE = 20_000
_LATE_FIRINGS = timedelta(hours=1)
"""A firing counts once a worker has taken it, which may be this long after its tick."""


@dataclass(frozen=True)
class _Firings(Section):
    title = "schedule firings"
    by_schedule: Mapping[tuple[str, str], Row]


def _firing(layout: Layout) -> str:
    key = layout.schedule_key if layout.has_archive else _FIRING_KEY
    # singleton_on is a UTC time with no zone.
    return f"""data->>'name' COLLATE "C" AS name, {key} COLLATE "C" AS key,
    singleton_on AT TIME ZONE 'UTC' AS minute"""


def cron(layout: Layout) -> str:
    """The SQL for a schedule's cron. In 10, a day field that lists every day counts as `*`, so the other decides."""
    if not layout.has_archive:
        return "cron"
    any_day = r"regexp_replace(cron, ' (1-31|\*/1)( +\S+ +\S+ *)$', ' *\2')"
    return f"regexp_replace({any_day}, ' ([01]-7|[*]/1) *$', ' *')"


def _firings(layout: Layout) -> str:
    is_sent = "state IN ('active', 'completed') AND singleton_on IS NOT NULL"
    return f"{layout.all_jobs()} WHERE name = '{FIRINGS_QUEUE}' AND {is_sent}"


def _firing_retention(layout: Layout) -> str:
    if layout.has_archive:
        return f"nullif({seconds_between(job.kept_since(layout), 'now()')}, 'Infinity')"
    seconds = f"nullif(coalesce(max(deletion_seconds), {_DEFAULT_FIRING_RETENTION_SECONDS}), 0)"
    return f"(SELECT {seconds} FROM {layout.name_of('queue')} WHERE name = '{FIRINGS_QUEUE}')"


def _is_to_the_second(layout: Layout) -> str:
    wanted = f"options->>'precision' = 'second' AND {_HAS_SECONDS} AND sent_on IS NOT NULL"
    return f"coalesce({wanted}, false)" if layout.tracks_schedules else "false"


def _payload(data: str, options: str) -> str:
    """Null for sends that pg-boss throttles by itself, since those cannot double."""
    return f"""CASE WHEN {options}->>'singletonSeconds' IS NULL THEN md5(concat(
        nullif(nullif({data}, 'null'), '{{}}'), {options}->>'singletonKey', {options}->>'startAfter')) END"""


def _ask_history(question: Question) -> Ask:
    layout, plan = Layout(question.schema), question.plan
    jobs, queues, start = layout.name_of("job"), layout.name_of("queue"), bound(plan.now - max(HISTORY, plan.window))
    fired = f"""
        SELECT name, key, ARRAY(SELECT {epoch("unnest(minutes[:2])")}) AS minutes,
               CASE WHEN has_seconds AND sent_on IS NULL THEN ARRAY(
                   SELECT {epoch("minute")} FROM unnest(minutes, minutes[2:]) AS pair (minute, before)
                   WHERE minute - before = interval '1 minute' LIMIT {_BACK_TO_BACK_SAMPLE}) END AS back_to_back
        FROM entry JOIN fired USING (name, key)
    """
    # The other policies drop a second send, so a doubled firing there is no doubled job.
    doubled = f"""
        SELECT name, keys, count(*) AS ticks, max(copies) AS most_copies, {epoch("min(at)")} AS first_at,
               {epoch("max(at)")} AS last_at
        FROM doubled WHERE name NOT IN (SELECT name FROM {queues} WHERE policy IN ('short', 'stately', 'exclusive'))
        GROUP BY name, keys
    """
    # pg-boss 10 turns its scheduler off if jobs are archived that soon.
    is_pruned_at_once = "false" if layout.has_archive else f"{_firing_retention(layout)} < 60"
    select = f"""
        WITH entry AS MATERIALIZED (
            SELECT name, {layout.schedule_key} AS key, coalesce(data, 'null') AS data,
                   {_payload("data", "options")} AS payload,
                   {layout.optional("schedule", "sent_on", "timestamptz")} AS sent_on, {_HAS_SECONDS} AS has_seconds,
                   {_is_to_the_second(layout)} AS to_the_second
            FROM {layout.name_of("schedule")}
        ), fired AS MATERIALIZED (
            -- Sorting each schedule's times apart is far cheaper than sorting every firing by name.
            SELECT name, key, ARRAY(SELECT unnest(minutes) ORDER BY 1 DESC) AS minutes
            FROM (SELECT name, key, array_agg(minute) AS minutes
                  FROM (SELECT {_firing(layout)} FROM {_firings(layout)} OFFSET 0) AS firing
                  GROUP BY name, key) AS unsorted
        ), shared AS (
            SELECT name FROM fired GROUP BY name HAVING count(*) > 1
        ), rival AS (
            -- Before schedule tracking, the row held the whole send. EXISTS spares the read where nothing can double.
            SELECT {_firing(layout)}, CASE WHEN data->'options' IS NOT NULL OR data->'data' IS NOT NULL
                                   THEN {_payload("data->'data'", "data->'options'")} END AS payload
            FROM {_firings(layout)} AND EXISTS (TABLE shared) AND data->>'name' COLLATE "C" IN (TABLE shared) OFFSET 0
        ), unrecorded AS (
            -- Firings to the second leave no record, and neither do ones whose record is pruned at once.
            -- Only these few schedules are worth a look at the jobs themselves.
            SELECT name, data, array_agg(key ORDER BY key) AS keys,
                   CASE WHEN bool_or(to_the_second) THEN 1 ELSE 60 END AS seconds
            FROM entry WHERE payload IS NOT NULL GROUP BY name, data, payload
            HAVING sum(to_the_second::int) > 1 OR bool_and(sent_on IS NULL) AND {is_pruned_at_once}
        ), doubled AS (
            SELECT firing.name, array_agg(firing.key ORDER BY firing.key) AS keys, count(*) AS copies, minute AS at
            FROM rival AS firing LEFT JOIN entry ON entry.name = firing.name AND entry.key = firing.key
            WHERE minute >= {start} AND coalesce(firing.payload, entry.payload) IS NOT NULL
              AND firing.name NOT IN (SELECT name FROM unrecorded)
            GROUP BY firing.name, coalesce(firing.payload, entry.payload), minute HAVING count(*) > 1
            UNION ALL
            SELECT name, keys, copies, at FROM unrecorded, LATERAL (
                SELECT count(*) AS copies, min(created_on) AS at FROM {jobs} AS job
                WHERE job.name = unrecorded.name AND coalesce(job.data, 'null') = unrecorded.data
                  AND created_on >= {start}
                GROUP BY floor({epoch("created_on")} / seconds) HAVING count(*) > 1) AS sends
        )
        SELECT {rows_as_json(fired)} AS fired, {rows_as_json(doubled)} AS doubled
    """
    return Ask({"history": select})


def _parse_history(_question: Question, answers: Answers) -> Sections:
    [history] = answers["history"]
    return {
        _Firings: _Firings({(row["name"], row["key"]): row for row in history["fired"]}),
        Duplicates: Duplicates([_doubled(group) for group in history["doubled"]]),
    }


def _doubled(row: Row) -> DoubledTicks:
    first_at, last_at = time_of(row["first_at"]), time_of(row["last_at"])
    return DoubledTicks(row["name"], row["keys"], row["ticks"], row["most_copies"], first_at, last_at)


def _ask(question: Question) -> Ask:
    layout, since = Layout(question.schema), bound(question.as_of(_HISTORY) - _LATE_FIRINGS)
    entries = f"""
        SELECT name, {layout.schedule_key} AS key, {cron(layout)} AS cron, timezone,
               {layout.optional("schedule", "kind", "text")} AS kind,
               {layout.optional("schedule", "last_job_id", "uuid")} IS NOT NULL AS has_sent,
               {_is_to_the_second(layout)} AS to_the_second, {epoch("created_on")} AS registered_at,
               {epoch("updated_on")} AS saved_at,
                   {epoch(layout.optional("schedule", "sent_on", "timestamptz"))} AS sent_at
        FROM {layout.name_of("schedule")} ORDER BY name, key
    """
    latest = f"""
        SELECT name, key, (array_agg({epoch("minute")} ORDER BY minute DESC))[:2] AS minutes
        FROM (SELECT {_firing(layout)} FROM {_firings(layout)} AND singleton_on >= timezone('UTC', {since})
              {f"AND archived_on >= {since}" * layout.has_archive}) AS firing
        GROUP BY 1, 2
    """
    scheduler = f"""
        SELECT {epoch("max(cron_on)")} AS last_pass_at, {_firing_retention(layout)} AS retention_seconds
        FROM {layout.name_of("version")}
    """
    return Ask(
        {"entries": entries, "scheduler": scheduler} | ({"latest": latest} if _HISTORY.purpose in question.kept else {})
    )


def _parse(question: Question, answers: Answers) -> Sections:
    [scheduler], older = answers["scheduler"], question.found[_Firings].by_schedule
    latest = {(row["name"], row["key"]): row["minutes"] for row in answers["latest"]}
    entries = []
    for row in answers["entries"]:
        history = older.get((row["name"], row["key"]), {})
        minutes = sorted({*history.get("minutes", ()), *latest.get((row["name"], row["key"]), ())}, reverse=True)
        last_at, previous_at, *_ = *minutes, None, None
        entries.append(
            _schedule(
                row | {"last_at": last_at, "previous_at": previous_at, "back_to_back": history.get("back_to_back")}
            )
        )
    retention = scheduler["retention_seconds"]
    schedules = Schedules(
        entries=entries,
        last_pass_at=optional_time(scheduler["last_pass_at"]),
        history_start=question.plan.now - timedelta(seconds=retention) if retention else None,
        one_bad_schedule_stops_all=not Layout(question.schema).tracks_schedules,
    )
    return {Schedules: schedules}


def _schedule(row: Row) -> Schedule:
    last_fired_at = optional_time(row["last_at"])
    # sent_on outlives the record of firings, but it also jumps to the time of an edit. It is a tick
    # if it is later than the last edit, or falls on a whole second.
    if row["has_sent"] and row["sent_at"] and (row["to_the_second"] or last_fired_at is None):
        is_tick = row["sent_at"] > row["saved_at"] or float(row["sent_at"]).is_integer()
        last_fired_at = time_of(row["sent_at"]) if is_tick else last_fired_at
    return Schedule(
        queue=row["name"],
        key=row["key"],
        expression=row["cron"],
        zone=row["timezone"] or "UTC",
        registered_at=time_of(row["registered_at"]),
        kind="rrule" if row["kind"] == "rrule" else "cron",
        to_the_second=row["to_the_second"],
        saved_at=time_of(row["saved_at"]),
        settled_until=optional_time(row["sent_at"]),
        has_fired=row["has_sent"],
        last_fired_at=last_fired_at,
        previous_fired_at=optional_time(row["previous_at"]),
        back_to_back=[time_of(minute) for minute in row["back_to_back"] or ()],
    )


def waiting_ticks(layout: Layout, queues: str) -> str:
    """Tells the jobs that a schedule sent from those sent by hand. They carry no mark, so this goes by the moment."""
    jobs, is_waiting = layout.name_of("job"), f"{job.is_ready(layout)} AND state = 'created'"
    # The job is made together with its firing's row, or in older versions while that is active.
    sent, unrecorded = "started_on AS sent_from, coalesce(completed_on, now()) AS sent_to", ""
    if layout.tracks_schedules:
        sent = "created_on AS sent_from, created_on AS sent_to"
        unrecorded = (
            " OR schedule.options->>'precision' = 'second' AND tick.created_on >= schedule.created_on\n"
            "  AND schedule.cron ~ '^ *[^ ]+( +[^ ]+){5} *$|^@secondly|SECOND'"
        )
    entries = "*, ''::text AS key" if layout.has_archive else "*"
    first = f"SELECT timezone('UTC', min(created_on)) FROM {jobs} WHERE name = ANY ({queues}) AND {is_waiting}"
    # A full join is never a nested loop, which the planner would choose here: it expects almost no firings.
    return (
        "SELECT schedule.name AS queue, tick.id, schedule.key AS schedule, start_after AS sent_at,\n"
        "  coalesce(sent.minute, date_trunc('second', tick.created_on)) AS tick\n"
        f"FROM (SELECT {entries} FROM {layout.name_of('schedule')} WHERE name = ANY ({queues})) AS schedule "
        f"CROSS JOIN LATERAL (\n"
        f"  SELECT id, data, singleton_key, created_on, start_after FROM {jobs} WHERE name = schedule.name\n"
        f"  AND {is_waiting} AND start_after <= now() LIMIT {_WAITING_PER_SCHEDULE}) AS tick\n"
        f"FULL JOIN (SELECT {_firing(layout)}, {sent}\n  FROM {_firings(layout)}\n"
        f"  AND singleton_on >= ({first}) - interval '1 day') AS sent\n"
        "  ON sent.name = schedule.name AND sent.key = schedule.key\n"
        "  AND date_trunc('minute', sent_from) = date_trunc('minute', tick.created_on)\n"
        "  AND tick.created_on BETWEEN sent_from AND sent_to\n"
        f"WHERE CASE WHEN tick.id IS NULL THEN false WHEN sent.name IS NOT NULL{unrecorded}\n"
        "  THEN coalesce(tick.data, 'null') = coalesce(schedule.data, 'null')\n"
        "  AND tick.singleton_key IS NOT DISTINCT FROM schedule.options->>'singletonKey' END"
    )


_HISTORY = Fact("the schedules' firings", [_Firings, Duplicates], _ask_history, _parse_history, is_slow_moving=True)
FACTS = (_HISTORY, Fact("the schedules", [Schedules], _ask, _parse, uses=[_Firings]))
