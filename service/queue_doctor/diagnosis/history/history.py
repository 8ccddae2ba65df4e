"""The history as a diagnosis uses it. Every method may wait for a disk, so call it in a thread."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from queue_doctor.diagnosis.history import changes, events, findings, hours
from queue_doctor.diagnosis.history.store import Store
from queue_doctor.diagnosis.judgement import RuleResults
from queue_doctor.diagnosis.view import View
from queue_doctor.model.events import Event, EventKind
from queue_doctor.model.runs import Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.usual import HOUR, FailedWork, Hour, OpenStorms, Usual, Usuals
from queue_doctor.signs.episodes import episodes_of
from queue_doctor.signs.hours import hour_of
from queue_doctor.signs.usual import DAY, WEEK, WEEKS_KEPT, hours_that_count, usual_of

_KEPT_HOURS = WEEKS_KEPT * WEEK + 3


class History:
    def __init__(self, path: Path | None) -> None:
        self.store = Store(path)
        self._usuals: dict[str, tuple[object, Usuals]] = {}
        """By source, with what they were worked out from."""
        self._clock_offsets: dict[str, timedelta] = {}

    def open_storms(self, source: str) -> Sequence[FailedWork]:
        return self.store.run(lambda db: findings.open_storms(db, source))

    def with_usuals(self, source: str, snapshot: Snapshot, storms: Sequence[FailedWork]) -> Snapshot:
        if (gap := snapshot.gap(Runs)) and gap.is_failure:
            return snapshot
        usuals = self.store.run(partial(self._usuals_of, source=source, snapshot=snapshot))
        return replace(snapshot, sections={**snapshot.sections, Usuals: usuals, OpenStorms: OpenStorms(storms)})

    def _usuals_of(self, db: Connection, source: str, snapshot: Snapshot) -> Usuals:
        runs, now = snapshot.get(Runs) or Runs({}, snapshot.now), snapshot.now.timestamp()
        [(first_hour,)] = db.execute("SELECT min(hour) FROM hours")
        # A usual that rests on earlier days is the same throughout an hour.
        is_settled = first_hour is not None and first_hour <= hour_of(now) - DAY
        basis = (hour_of(now), self.store.problem, None if is_settled else runs.read_at)
        if (kept := self._usuals.get(source)) and kept[0] == basis:
            return kept[1]
        found: dict[tuple[str, str | None], Usual] = {}
        for queue, remembered in _each_record(db, source, runs, hours_that_count(hour_of(now))):
            for task, own in runs.series(queue):
                finished = () if queue in runs.without_completions else own
                if usual := usual_of(finished, {} if task else remembered, now):
                    found[queue, task] = usual
        self._usuals[source] = basis, Usuals(found)
        return Usuals(found)

    def follow(self, judgement: RuleResults, *, is_recorded: bool) -> RuleResults:
        """Gives each finding the start that it had before, and then remembers this diagnosis if it is to be."""
        if is_recorded:
            self._clock_offsets[judgement.source.name] = judgement.snapshot.now - datetime.now(UTC)

        def work(db: Connection) -> RuleResults:
            started = findings.with_starts(db, judgement)
            if is_recorded and judgement.snapshot.is_current:
                _record(db, started)
            return started

        return self.store.run(work)

    def watched_since(self) -> datetime | None:
        [(first,)] = self.store.run(lambda db: db.execute("SELECT min(first_seen_at) FROM sources").fetchall())
        oldest_kept = datetime.now(UTC) - timedelta(hours=_KEPT_HOURS)
        return None if first is None else max(datetime.fromtimestamp(first, UTC), oldest_kept)

    def note_action(self, source: str, queue: str, summary: str) -> None:
        at = datetime.now(UTC) + self._clock_offsets.get(source, timedelta())
        self.store.run(lambda db: events.add_events(db, [Event(at, source, EventKind.ACTION, summary, queue)]))

    def timeline(self, judgements: Sequence[RuleResults], start: datetime, view: View, tuning: Tuning) -> list[Event]:
        """The stored events of every queue, with those that the tables and hours of the queues in view show."""

        def work(db: Connection) -> list[Event]:
            found = events.events_since(db, start)
            told = {event.finding_id for event in found} | {row[0] for row in db.execute("SELECT id FROM findings")}
            for judgement in judgements:
                source, snapshot = judgement.source.name, judgement.snapshot
                for sourced in judgement.problems:
                    found += (
                        findings.beginning(sourced, snapshot.now)
                        if sourced.id not in told and sourced.problem.severity != "info"
                        else ()
                    )
                runs, last = snapshot.get(Runs) or Runs({}, snapshot.now), hour_of(snapshot.now.timestamp())
                wanted = range(max(hour_of(start.timestamp()) - WEEK - DAY, last - _KEPT_HOURS), last + 1)
                for queue, remembered in _each_record(db, source, runs, [*wanted]):
                    own = () if queue in runs.without_completions else runs.by_queue.get(queue, ())
                    episodes = (
                        episodes_of(queue, own, remembered, start, tuning.for_queue(queue)) if view.shows(queue) else ()
                    )
                    found += [
                        Event(min(at, snapshot.now), source, EventKind.SIGN_CHANGED, summary, queue)
                        for at, summary in episodes
                    ]
            return found

        return self.store.run(work)


def _each_record(
    db: Connection, source: str, runs: Runs, wanted: Sequence[int]
) -> Iterator[tuple[str, Mapping[int, Hour]]]:
    unseen = set(runs.by_task)
    for queue, remembered in hours.read_hours(db, source, wanted):
        unseen.discard(queue)
        yield queue, remembered
    yield from ((queue, {}) for queue in sorted(unseen))


def _record(db: Connection, judgement: RuleResults) -> None:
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
    findings.note_findings(db, judgement)
    findings.note_failed_work(db, judgement)
    changes.note_settings(db, source, snapshot)
    changes.note_workers(db, source, snapshot, is_first_reading=seen_at is None)
    if seen_at is not None and hour_of(seen_at) != hour_of(now):
        # One reading by a clock that is far ahead must not wipe the record.
        _prune(db, min(now, seen_at) - _KEPT_HOURS * HOUR)


def _prune(db: Connection, before: float) -> None:
    db.execute("DELETE FROM hours WHERE hour < ?", [hour_of(before)])
    db.execute(
        "DELETE FROM events WHERE at < ? OR id <= (SELECT max(id) FROM events) - ?", [before, events.MOST_EVENTS]
    )
    for table, column in (("findings", "seen_at"), ("workers", "seen_at"), ("failed_work", "until")):
        db.execute(f"DELETE FROM {table} WHERE {column} < ?", [before])
    if hour_of(before) % DAY == 0:
        db.execute("DELETE FROM queues WHERE id NOT IN (SELECT queue FROM hours)")
