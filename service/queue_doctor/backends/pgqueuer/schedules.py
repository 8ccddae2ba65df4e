"""PgQueuer's schedules. Each row stores its next tick, so no expression has to be parsed."""

from queue_doctor.backends.pgqueuer.tables import Tables
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question
from queue_doctor.db.sql import bound, epoch, optional_time, time_of
from queue_doctor.model.remedies import Proof
from queue_doctor.model.schedules import Schedule, Schedules
from queue_doctor.model.snapshot import Sections

_TAKEN_OVER_AFTER = "interval '30 s'"
"""The silence after which the library starts a scheduled run again."""
_LONGEST_OVERRUN = "interval '1 h'"
"""For this long, a tick may wait for the run before it."""


def _select(table: str) -> str:
    # An edited expression gets a new row, and the old one stays. One entrypoint may also have several on purpose,
    # but then they go on firing beside each other.
    is_replaced = f"""next_run < now() AND EXISTS (
        SELECT FROM {table} AS other WHERE other.entrypoint = own.entrypoint AND other.id <> own.id
        AND (other.created > own.updated OR other.updated > greatest(own.next_run, own.updated) + interval '2 min'))"""
    due = f"""CASE WHEN status <> 'picked' THEN next_run
        WHEN heartbeat < now() - {_TAKEN_OVER_AFTER} THEN least(next_run, heartbeat + {_TAKEN_OVER_AFTER})
        WHEN next_run > now() - {_LONGEST_OVERRUN} THEN greatest(next_run, now()) ELSE next_run END"""
    return f"""
        SELECT id::text, entrypoint, expression, status = 'picked' AS is_running, {is_replaced} AS is_replaced,
               {epoch("created")} AS created_at, {epoch("last_run")} AS last_run_at, {epoch(due)} AS due_at,
               {epoch("updated")} AS updated_at
        FROM {table} AS own ORDER BY entrypoint, own.id
    """


def _parse(_question: Question, answers: Answers) -> Sections:
    entries = [
        Schedule(
            queue=row["entrypoint"],
            key=row["id"],
            expression=row["expression"],
            zone="UTC",
            registered_at=time_of(row["created_at"]),
            next_due_at=time_of(row["due_at"]),
            is_finished=row["is_replaced"],
            has_fired=bool(row["last_run_at"] or row["is_running"]),
            last_fired_at=optional_time(row["last_run_at"]),
        )
        for row in answers["schedules"]
    ]
    last_seen_at = max((time_of(row["updated_at"]) for row in answers["schedules"]), default=None)
    return {Schedules: Schedules(entries, last_seen_at, has_scheduler=False, run_in_their_own_processes=True)}


def fact(tables: Tables) -> Fact:
    return Fact("the schedules", [Schedules], lambda _: Ask({"schedules": _select(tables.schedules)}), _parse)


def query_for(tables: Tables, proof: Proof) -> str:
    where = f" WHERE entrypoint = {bound(proof.queue)}" if proof.queue else ""
    return (
        "SELECT id, entrypoint, expression, status, last_run, next_run, heartbeat\n"
        f"FROM {tables.schedules}{where} ORDER BY next_run;"
    )
