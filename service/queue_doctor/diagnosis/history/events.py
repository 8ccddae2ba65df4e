"""Stores the events of the timeline."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from sqlite3 import Connection

from queue_doctor.db.sql import time_of
from queue_doctor.model.events import Event, EventKind
from queue_doctor.text.untrusted import shorten

MOST_EVENTS = 50_000
LONGEST_SUMMARY = 500
_COLUMNS = "at, source, kind, summary, queue, is_part, has_parts, finding_id, jobs, wait_seconds, error, cause_id"
_ADD = f"INSERT INTO events ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


def add_events(db: Connection, events: Iterable[Event]) -> None:
    rows = [
        (
            *(each.at.timestamp(), each.source, each.kind, shorten(each.summary, LONGEST_SUMMARY)),
            *(each.queue, each.is_part, each.has_parts, each.finding_id),
            *(each.jobs, each.wait_seconds, each.error, each.cause_id),
        )
        for each in events
    ]
    if rows:
        db.executemany(_ADD, rows)
        db.execute("DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", [MOST_EVENTS])


def copy_actions(origin: Connection, target: Connection) -> None:
    """Of all events, only these cannot be seen again in the queue's tables."""
    target.executemany(_ADD, origin.execute(f"SELECT {_COLUMNS} FROM events WHERE kind = ?", [EventKind.ACTION]))


def has_acted(db: Connection, source: str, queue: str, tool: str, since: float) -> bool:
    select = "SELECT 1 FROM events WHERE at >= ? AND kind = ? AND source = ? AND queue = ? AND summary GLOB ?"
    return bool(db.execute(select, [since, EventKind.ACTION, source, queue, f"{tool} *"]).fetchall())


def events_since(db: Connection, start: datetime) -> Iterator[Event]:
    rows = db.execute(f"SELECT {_COLUMNS} FROM events WHERE at >= ? ORDER BY at, id", [start.timestamp()])
    for at, source, kind, summary, queue, is_part, has_parts, *of_finding in rows:
        yield Event(time_of(at), source, EventKind(kind), summary, queue, bool(is_part), bool(has_parts), *of_finding)
