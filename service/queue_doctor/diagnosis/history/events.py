"""Stores the events of the timeline."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, replace
from datetime import datetime
from sqlite3 import Connection

from queue_doctor.db.sql import time_of
from queue_doctor.model.events import Event, EventKind
from queue_doctor.text.untrusted import shorten

MOST_EVENTS = 100_000
_LONGEST_SUMMARY = 500
_COLUMNS = "at, source, kind, summary, queue, is_part, has_parts, finding_id"


def by_queue(whole: Event, parts: Mapping[str, str]) -> Iterator[Event]:
    """An event as it is stored. `parts` has what each of its queues is told."""
    if len(parts) == 1:
        yield replace(whole, queue=next(iter(parts)))
        return
    yield replace(whole, has_parts=bool(parts))
    yield from (replace(whole, queue=queue, summary=summary, is_part=True) for queue, summary in parts.items())


def add_events(db: Connection, events: Iterable[Event]) -> None:
    shortened = (replace(event, summary=shorten(event.summary, _LONGEST_SUMMARY)) for event in events)
    rows = [(event.at.timestamp(), *astuple(event)[1:]) for event in shortened]
    db.executemany(f"INSERT INTO events ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)


def events_since(db: Connection, start: datetime) -> list[Event]:
    rows = db.execute(f"SELECT {_COLUMNS} FROM events WHERE at >= ? ORDER BY at, id", [start.timestamp()])
    return [
        Event(time_of(at), source, EventKind(kind), summary, queue, bool(is_part), bool(has_parts), finding_id)
        for at, source, kind, summary, queue, is_part, has_parts, finding_id in rows
    ]
