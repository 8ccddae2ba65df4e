"""Notices the queue settings that have changed, and the workers that have come and gone."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from sqlite3 import Connection

from queue_doctor.db.sql import time_of
from queue_doctor.diagnosis.history.events import add_events, by_queue
from queue_doctor.model.events import Event, EventKind
from queue_doctor.model.queues import Queue, Queues
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.workers import Worker, Workers
from queue_doctor.text import prose

_SETTINGS = {
    "is_paused": "paused",
    "policy": "policy",
    "expiry_seconds": "expiry in seconds",
    "heartbeat_seconds": "heartbeat in seconds",
    "retry_limit": "retry limit",
    "retry_delay_seconds": "retry delay in seconds",
    "retry_backoff": "backoff",
    "keep_waiting_seconds": "seconds that waiting jobs are kept",
    "keep_finished_seconds": "seconds that finished jobs are kept",
}
_MOST_QUEUES_TOLD = 20
"""A worker that serves more is told of only to callers who see every queue."""


def note_settings(db: Connection, source: str, snapshot: Snapshot) -> None:
    queues = snapshot.get(Queues)
    stored = db.execute("SELECT name, id, settings FROM queues WHERE source = ?", [source]).fetchall()
    for name, queue_id, before in stored if queues else ():
        if not (queue := queues and queues.by_name.get(name)):
            continue
        # A dead-letter queue's name is left out, since a caller may not be allowed to see it.
        settings = {**{each: getattr(queue, each) for each in _SETTINGS}, "dead_letter": bool(queue.dead_letter)}
        if (text := json.dumps(settings)) != before:
            db.execute("UPDATE queues SET settings = ? WHERE id = ?", [text, queue_id])
            earlier = (
                json.loads(before) if before else settings | {"is_paused": queue.is_paused and not queue.paused_at}
            )
            add_events(db, _setting_events(source, queue, earlier, settings, snapshot.now))


def _setting_events(
    source: str, queue: Queue, before: Mapping[str, object], after: Mapping[str, object], now: datetime
) -> Iterator[Event]:
    name = prose.name(queue.name)
    if before["is_paused"] != queue.is_paused:
        at, verb = (queue.paused_at or now, "paused") if queue.is_paused else (now, "resumed")
        yield Event(at, source, EventKind.SETTINGS_CHANGED, f"{name} was {verb}.", queue.name)
    changes = [
        f"{_SETTINGS.get(key, 'has a dead-letter queue')} from {json.dumps(before[key])} to {json.dumps(value)}"
        for key, value in after.items()
        if key != "is_paused" and before.get(key, value) != value
    ]
    if changes:
        yield Event(now, source, EventKind.SETTINGS_CHANGED, f"{name} changed: {'; '.join(changes)}.", queue.name)


def note_workers(db: Connection, source: str, snapshot: Snapshot, *, is_first_reading: bool) -> None:
    if (workers := snapshot.get(Workers)) is None:
        return
    rows = db.execute("SELECT name, queues, seen_at, is_alive FROM workers WHERE source = ?", [source])
    known = {name: Worker(name, json.loads(queues), None, time_of(at), bool(alive)) for name, queues, at, alive in rows}
    present, events = {prose.key(each.name): each for each in workers.entries}, list[Event]()

    def tell(kind: EventKind, at: datetime, summary: str, queues: Sequence[str]) -> None:
        told = queues if len(queues) <= _MOST_QUEUES_TOLD else ()
        events.extend(by_queue(Event(min(at, snapshot.now), source, kind, summary), dict.fromkeys(told, summary)))

    for name, worker in present.items():
        before = known.get(name)
        # With no start on record, a worker that was there before we first looked has not just come.
        if (before is None and (worker.started_at or not is_first_reading)) or (
            before and worker.is_alive > before.is_alive
        ):
            at = worker.started_at if before is None and worker.started_at else snapshot.now
            tell(EventKind.WORKER_CAME, at, f"Worker {name} {'came back' if before else 'started'}.", worker.queues)
        if not worker.is_alive and (before is None or before.is_alive):
            how = "stopped" if worker.stopped_cleanly else "went silent, with no record of a clean stop"
            tell(
                EventKind.WORKER_WENT,
                worker.last_seen_at,
                f"Worker {name} {how}.",
                worker.queues or (before.queues if before else ()),
            )
    for name, before in known.items():
        if name not in present and before.is_alive:
            tell(EventKind.WORKER_WENT, before.last_seen_at, f"Worker {name} was last seen.", before.queues)
    db.execute("DELETE FROM workers WHERE source = ?", [source])
    db.executemany(
        "INSERT INTO workers VALUES (?, ?, ?, ?, ?)",
        [
            (source, name, json.dumps(each.queues), each.last_seen_at.timestamp(), each.is_alive)
            for name, each in present.items()
        ],
    )
    add_events(db, events)
