"""GoodJob's cron entries. They are in the application's code, so they are known only by the jobs that they sent."""

from datetime import datetime, timedelta

from queue_doctor.backends.good_job import tables as t
from queue_doctor.backends.rails import past_tick_columns, past_ticks
from queue_doctor.backends.reader import probes
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Installed, Question
from queue_doctor.db.sql import Row, as_shown, bound, epoch, optional_time, time_of
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.schedules import Schedule, Schedules
from queue_doctor.model.snapshot import Sections
from queue_doctor.schedules.spacing import FEWEST_TICKS, next_tick
from queue_doctor.text import prose

_DEPLOY = timedelta(minutes=10)
_FORGOTTEN_AFTER = timedelta(days=1)
_TOO_FEW = f"Its expression is in the code, and fewer than {FEWEST_TICKS} of its ticks are on record."
_REMOVED = (
    "It has stopped, but others fire and cron has been restarted since, so it may have been taken out of the code."
)


def _entries(tables: t.Tables) -> str:
    """A FROM for the keys, each with its latest job. A job that is enqueued from the dashboard has no tick."""
    jobs = tables.name_of(t.JOBS)
    return (
        f"({probes.distinct_values(jobs, 'cron_key', 'cron_key IS NOT NULL', 'key')}) AS entry, LATERAL (\n"
        f"  SELECT queue_name, cron_at, concurrency_key, finished_at FROM {jobs}\n"
        "  WHERE cron_key = entry.key AND cron_at IS NOT NULL ORDER BY cron_at DESC LIMIT 1) AS latest"
    )


def _ask(question: Question) -> Ask:
    tables = t.Tables(question.schema)

    def listed_at(setting: str) -> str:
        settings = f"{tables.name_of(t.SETTINGS)} AS setting WHERE setting.key = '{setting}'"
        return f"(SELECT {epoch('max(updated_at)')} FROM {settings} AND value ? entry.key)"

    # Over its enqueue limit, a tick leaves no row while the job of an earlier one is unfinished.
    entries = f"""
        SELECT queue_name AS queue, key, {listed_at("cron_keys_disabled")} AS disabled_at,
               {listed_at("cron_keys_enabled")} AS enabled_at,
               CASE WHEN concurrency_key IS NOT NULL
                    THEN coalesce({epoch("finished_at")}, {epoch("now()")}) END AS held_until,
               {past_tick_columns(f"{tables.name_of(t.JOBS)} WHERE cron_key = entry.key", "cron_at")}
        FROM {_entries(tables)} WHERE queue_name IS NOT NULL ORDER BY 1, 2
    """
    cron = f"""
        SELECT {epoch("max(updated_at)")} AS seen_at, {epoch("min(created_at)")} AS started_at
        FROM {tables.live_processes} AND state @> '{{"cron_enabled": true}}'
    """
    return Ask({"entries": entries, "cron": cron})


def _parse(question: Question, answers: Answers) -> Sections:
    [cron], rows = answers["cron"], answers["entries"]
    fired_at = max((time_of(row["ticks"][0]) for row in rows), default=None)
    last_pass_at = max(filter(None, (optional_time(cron["seen_at"]), fired_at)), default=None)
    started_at = optional_time(cron["started_at"])
    entries = [_schedule(row, question.plan.now, last_pass_at, started_at, fired_at) for row in rows]
    return {Schedules: Schedules(entries, last_pass_at)}


def _schedule(
    row: Row, now: datetime, last_pass_at: datetime | None, started_at: datetime | None, any_fired_at: datetime | None
) -> Schedule:
    past, held_until = past_ticks(row), optional_time(row["held_until"])
    last_at, due_at, why_unknown = past.latest[0], next_tick(past), None
    expression = "unknown" if due_at is None else f"about every {prose.duration(last_at - past.latest[1])}"
    if due_at is None:
        why_unknown = _TOO_FEW
    else:
        excuses = (optional_time(row["enabled_at"]), held_until and last_pass_at and min(held_until, last_pass_at))
        if (excused_until := max(filter(None, excuses), default=last_at)) >= due_at:
            due_at = excused_until + (due_at - last_at)
        if started_at and any_fired_at and any_fired_at > max(started_at, due_at) and started_at > last_at - _DEPLOY:
            # It stopped with a deploy, or so long ago that later ones would hide that.
            why_unknown = _REMOVED if started_at < due_at + _DEPLOY or now - due_at > _FORGOTTEN_AFTER else None
    return Schedule(
        queue=row["queue"],
        key=row["key"],
        expression=expression,
        zone="the application's own",
        registered_at=None,
        kind="every",
        to_the_second=True,
        next_due_at=due_at,
        is_finished=row["disabled_at"] is not None,
        has_fired=True,
        last_fired_at=last_at,
        why_unknown=why_unknown,
    )


def proofs(installed: Installed, proof: Proof) -> str | None:
    if proof.topic is not Topic.SCHEDULES:
        return None
    tables = t.Tables(installed.schema)
    return (
        f"SELECT queue_name AS queue, {as_shown('key', proof.shown_ids)}, cron_at AS last_tick,\n"
        f"  (SELECT count(*) FROM {tables.live_processes}\n"
        f"""  AND state @> '{{"cron_enabled": true}}') AS processes_with_cron\nFROM {_entries(tables)}\n"""
        + (f"WHERE queue_name = {bound(proof.queue)} " if proof.queue else "")
        + "ORDER BY cron_at;"
    )


SCHEDULES = Fact("the ticks of cron entries", [Schedules], _ask, _parse)
