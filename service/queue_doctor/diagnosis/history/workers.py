"""Notices the workers that have come and gone."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from sqlite3 import Connection

from queue_doctor.db.sql import time_of
from queue_doctor.diagnosis.history.events import add_events
from queue_doctor.model.events import Event, EventKind
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.workers import Worker, Workers
from queue_doctor.text import prose

_MOST_QUEUES_TOLD = 20
"""A worker that serves more is told of only to callers who see every queue."""


def note_workers(db: Connection, source: str, snapshot: Snapshot, *, is_first_reading: bool) -> None:
    if (workers := snapshot.get(Workers)) is None:
        return
    rows = db.execute("SELECT name, queues, seen_at, is_alive FROM workers WHERE source = ?", [source])
    known = {name: Worker(name, json.loads(queues), None, time_of(at), bool(alive)) for name, queues, at, alive in rows}
    present, events, now = dict[str, Worker](), list[Event](), snapshot.now
    for entry in workers.entries:
        before = known.get(name := prose.key(entry.name))
        # A worker that shuts down gives up its queues first.
        queues = entry.queues or (before.queues if before else ())
        present.setdefault(name, replace(entry, name=name, queues=queues))
    for name, worker in present.items():
        events += _changes(source, known.get(name), worker, now, is_first_reading=is_first_reading)
    for name, before in known.items():
        if name not in present and before.is_alive:
            events += _told(source, before, EventKind.WORKER_WENT, min(before.last_seen_at, now), "was last seen")
    db.execute("DELETE FROM workers WHERE source = ?", [source])
    db.executemany(
        "INSERT INTO workers VALUES (?, ?, ?, ?, ?)",
        [
            (source, name, json.dumps(each.queues), each.last_seen_at.timestamp(), each.is_alive)
            for name, each in present.items()
        ],
    )
    add_events(db, events)


def _changes(
    source: str, before: Worker | None, worker: Worker, now: datetime, *, is_first_reading: bool
) -> Iterator[Event]:
    came, last_seen_at = EventKind.WORKER_CAME, min(worker.last_seen_at, now)
    if before is None and worker.started_at:
        yield from _told(source, worker, came, min(worker.started_at, now), "started")
    # With no start on record, a worker that was there before we first looked has not just come.
    elif before is None and not is_first_reading:
        yield from _told(source, worker, came, last_seen_at, "was first seen")
    elif before and worker.is_alive and not before.is_alive:
        yield from _told(source, worker, came, last_seen_at, "came back")
    elif before and worker.queues and not before.queues:
        # Its start was told before it had said which queues it serves.
        start = _told(source, worker, came, min(worker.started_at or now, now), "started")
        yield from (replace(event, is_part=True) for event in start if event.queue)
    if not worker.is_alive and (before is None or before.is_alive):
        how = "stopped" if worker.stopped_cleanly else "went silent, with no record of a clean stop"
        yield from _told(source, worker, EventKind.WORKER_WENT, last_seen_at, how)


def _told(source: str, worker: Worker, kind: EventKind, at: datetime, what: str) -> Iterator[Event]:
    def of(queue: str) -> Event:
        return Event(at, source, kind, f"Worker {worker.name} of {prose.name(queue)} {what}.", queue)

    if len(worker.queues) == 1:
        yield of(worker.queues[0])
        return
    parts = worker.queues if len(worker.queues) <= _MOST_QUEUES_TOLD else ()
    # One that records its start and no queue may only send jobs.
    noun = "Process" if worker.started_at and not worker.queues else "Worker"
    serving = f" of {len(worker.queues):,} queues" * bool(worker.queues)
    yield Event(at, source, kind, f"{noun} {worker.name}{serving} {what}.", has_parts=bool(parts))
    yield from (replace(of(queue), is_part=True) for queue in parts)
