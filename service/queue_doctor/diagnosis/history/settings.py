"""Notices the queue settings that have changed."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from operator import attrgetter
from sqlite3 import Connection

from queue_doctor.diagnosis.history.events import add_events, has_acted
from queue_doctor.diagnosis.history.lives import when_unwatched
from queue_doctor.model.events import Event, EventKind
from queue_doctor.model.queues import Queue, Queues
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.text import prose

_WORDS = {
    "policy": "policy",
    "expiry_seconds": "expiry",
    "heartbeat_seconds": "heartbeat",
    "retry_limit": "retry limit",
    "retry_delay_seconds": "retry delay",
    "retry_backoff": "backoff",
    "keep_waiting_seconds": "retention of waiting jobs",
    "keep_finished_seconds": "retention of finished jobs",
    "dead_letter": "dead-lettering",
}
_FIELDS = ("is_paused", *_WORDS)
_values_of = attrgetter(*_FIELDS[:-1])


@lru_cache(maxsize=1000)
def _as_json(values: tuple[object, ...]) -> str:
    return json.dumps(dict(zip(_FIELDS, values, strict=True)))


def note_settings(db: Connection, source: str, snapshot: Snapshot, seen_at: float) -> None:
    """`seen_at` is the time of the reading before."""
    if (queues := snapshot.get(Queues)) is None:
        return
    stored = db.execute("SELECT name, id, settings FROM queues WHERE source = ?", [source]).fetchall()
    for name, queue_id, before in stored:
        queue = queues.by_name.get(name)
        # A dead-letter queue's name is left out, since a caller may not be allowed to see it.
        if queue is None or (text := _as_json((*_values_of(queue), bool(queue.dead_letter)))) == before:
            continue
        db.execute("UPDATE queues SET settings = ? WHERE id = ?", [text, queue_id])
        after = json.loads(text)
        earlier = json.loads(before) if before else after | {"is_paused": queue.is_paused and not queue.paused_at}
        if has_acted(db, source, name, "pause_queue" if queue.is_paused else "resume_queue", seen_at - 1):
            earlier["is_paused"] = queue.is_paused
        changes = _changes(queue, earlier, after, snapshot.now, seen_at)
        add_events(db, [Event(at, source, EventKind.SETTINGS_CHANGED, summary, name) for at, summary in changes])


def _changes(
    queue: Queue, before: Mapping[str, object], after: Mapping[str, object], now: datetime, seen_at: float
) -> Iterator[tuple[datetime, str]]:
    name = prose.name(queue.name)
    when = when_unwatched(seen_at, now.timestamp())
    if before["is_paused"] != queue.is_paused:
        at, verb = (queue.paused_at, "paused") if queue.is_paused else (queue.resumed_at, "resumed")
        yield min(at or now, now), f"{name} was {verb}{'' if at else when}."
    changes = [
        f"{words} from {_in_words(key, before[key])} to {_in_words(key, after[key])}"
        for key, words in _WORDS.items()
        if before.get(key, after[key]) != after[key]
    ]
    if changes:
        yield now, f"The settings of {name} changed{when}: {'; '.join(changes)}."


def _in_words(key: str, value: object) -> str:
    if value is None:
        return "unlimited" if key == "keep_finished_seconds" else "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    return prose.duration(value) if isinstance(value, int) and key.endswith("_seconds") else prose.name(str(value))
