"""The history as a diagnosis uses it. Every method that reads or writes may wait for a disk, so call it in a thread."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from sqlite3 import Connection

from queue_doctor.db.sql import time_of
from queue_doctor.diagnosis.history import events, findings, hours
from queue_doctor.diagnosis.history.lives import Life
from queue_doctor.diagnosis.history.settings import note_settings
from queue_doctor.diagnosis.history.store import Store
from queue_doctor.diagnosis.history.workers import note_workers
from queue_doctor.diagnosis.judgement import RuleResults
from queue_doctor.diagnosis.view import View
from queue_doctor.model.events import Event, EventKind
from queue_doctor.model.runs import Runs
from queue_doctor.model.snapshot import Cause, Snapshot, Unavailable
from queue_doctor.model.usual import HOUR, FailedWork, OpenStorms, Usual, Usuals
from queue_doctor.signs.hours import hour_of
from queue_doctor.signs.usual import DAY, hours_that_count, usual_of

logger = logging.getLogger(__name__)

_MOST_TASKS = 1000
"""Only the largest get a usual of their own, since each takes a few milliseconds."""


class History:
    def __init__(self, path: Path | None) -> None:
        self.store = Store(path)
        self._usuals: dict[str, tuple[object, Usuals]] = {}
        """By source, with what they were worked out from."""
        self._clock_offsets: dict[str, timedelta] = {}

    def open_storms(self, source: str) -> Sequence[FailedWork]:
        return self.store.run(lambda db: findings.open_storms(db, source))

    def with_usuals(self, source: str, snapshot: Snapshot, storms: Sequence[FailedWork]) -> Snapshot:
        gap = snapshot.gap(Runs)
        try:
            usuals = gap if gap and gap.is_failure else self._usuals_of(source, snapshot)
        except Exception as error:
            # The thresholds still have something to say.
            logger.exception("Could not work out the usuals")
            bug = f"Working out what is usual hit a bug in queue-doctor ({type(error).__name__})."
            usuals = Unavailable(Cause.FAILED, f"{bug} Its log has the details.")
        return replace(snapshot, sections={**snapshot.sections, Usuals: usuals, OpenStorms: OpenStorms(storms)})

    def _usuals_of(self, source: str, snapshot: Snapshot) -> Usuals:
        runs, now = snapshot.get(Runs) or Runs({}, time_of(0)), snapshot.now.timestamp()
        first_seen_at = self._first_seen_at(source)
        # A usual that rests on earlier days is the same throughout an hour, even if the file is lost meanwhile.
        settled = hour_of(now)
        is_settled = first_seen_at is not None and first_seen_at <= now - DAY * HOUR
        basis = settled if is_settled else (settled, self.store.problem, runs.read_at)
        if (kept := self._usuals.get(source)) and kept[0] in (settled, basis):
            return kept[1]
        found: dict[tuple[str, str | None], Usual] = {}
        sizes = sorted(len(own) for queue in runs.by_task for task, own in runs.series(queue) if task)
        too_few = sizes[-_MOST_TASKS - 1] if len(sizes) > _MOST_TASKS else 0
        for queue, remembered in hours.each_record(self.store, source, runs, hours_that_count(hour_of(now))):
            for task, own in (each for each in runs.series(queue) if each[0] is None or len(each[1]) > too_few):
                finished = () if queue in runs.without_completions else own
                if usual := usual_of(finished, {} if task else remembered, now):
                    found[queue, task] = usual
        self._usuals[source] = None if is_settled and self.store.problem else basis, Usuals(found)
        return Usuals(found)

    def follow(self, judgement: RuleResults, *, is_recorded: bool) -> RuleResults:
        """Gives each finding the start that it had before, and then remembers this diagnosis if it is to be."""

        def work(db: Connection) -> RuleResults:
            known = findings.open_findings(db, judgement.source.name)
            started = findings.with_starts(known, judgement)
            if is_recorded and judgement.snapshot.is_current:
                _record(db, known, started)
            return started

        return self.store.run(work)

    def _first_seen_at(self, source: str | None) -> float | None:
        select = "SELECT min(first_seen_at) FROM sources WHERE name = coalesce(?, name)"
        first: float | None = self.store.run(lambda db: db.execute(select, [source]).fetchone()[0])
        return first

    def watched_since(self, source: str | None, now: datetime) -> datetime | None:
        first = self._first_seen_at(source)
        return None if first is None else max(time_of(first), now - timedelta(hours=hours.KEPT))

    def note_clock(self, source: str, now: datetime) -> None:
        """Actions are dated by the database's clock, like all else."""
        self._clock_offsets[source] = now - datetime.now(UTC)

    def note_action(self, source: str, queue: str, summary: str) -> None:
        at = datetime.now(UTC) + self._clock_offsets.get(source, timedelta())
        self.store.run(lambda db: events.add_events(db, [Event(at, source, EventKind.ACTION, summary, queue)]))


def _record(db: Connection, known: Mapping[str, Life], judgement: RuleResults) -> None:
    source, snapshot, now = judgement.source.name, judgement.snapshot, judgement.snapshot.now.timestamp()
    [(seen_at,)] = db.execute("SELECT max(seen_at) FROM sources WHERE name = ?", [source])
    # Two diagnoses can overtake each other. A clock that has been set back by more is believed.
    if seen_at is not None and 0 <= seen_at - now < HOUR:
        return
    db.execute(
        "INSERT INTO sources VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE SET seen_at = excluded.seen_at",
        [source, now, now],
    )
    names = View().queues_in(snapshot)
    hours.add_hours(db, hours.queue_ids(db, source, names), names, snapshot, seen_at or now)
    findings.note_findings(db, known, judgement)
    findings.note_failed_work(db, judgement)
    note_settings(db, source, snapshot, seen_at or now)
    note_workers(db, source, snapshot, is_first_reading=seen_at is None)
    if seen_at is not None and hour_of(seen_at) != hour_of(now):
        # One reading by a clock that is far ahead must not wipe the record.
        _prune(db, min(now, seen_at) - hours.KEPT * HOUR, is_new_day=hour_of(seen_at) // DAY != hour_of(now) // DAY)


def _prune(db: Connection, before: float, *, is_new_day: bool) -> None:
    db.execute("DELETE FROM hours WHERE hour < ?", [hour_of(before)])
    for table, column in (("events", "at"), ("failed_work", "until")):
        db.execute(f"DELETE FROM {table} WHERE {column} < ?", [before])
    for table in ("findings", "workers", "sources"):
        db.execute(f"DELETE FROM {table} WHERE seen_at < ?", [before])
    if is_new_day:
        db.execute("DELETE FROM queues WHERE id NOT IN (SELECT queue FROM hours)")
