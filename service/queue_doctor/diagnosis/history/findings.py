"""Follows each finding from one diagnosis to the next: when it began, grew worse, eased and ended."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from sqlite3 import Connection

from queue_doctor.db.sql import time_of
from queue_doctor.diagnosis.history.events import add_events, by_queue
from queue_doctor.diagnosis.judgement import RuleResults, SourcedProblem
from queue_doctor.diagnosis.stories import without_private_words
from queue_doctor.model.events import Event, EventKind
from queue_doctor.model.usual import HOUR, FailedWork
from queue_doctor.model.verdict import Severity


@dataclass(frozen=True)
class _Open:
    """A row of the table `findings`."""

    id: str
    source: str
    rule: str
    since: float
    seen_at: float
    severity: str
    worst_severity: str
    ongoing: bool
    told: str


def _open_findings(db: Connection, source: str) -> dict[str, _Open]:
    return {row[0]: _Open(*row) for row in db.execute("SELECT * FROM findings WHERE source = ?", [source])}


def _earlier(known: Mapping[str, _Open], sourced: SourcedProblem, now: datetime) -> _Open | None:
    """After a long time unwatched, a finding with the same id may be another fault."""
    before, since = known.get(sourced.id), sourced.problem.since or now
    is_same = before and (now.timestamp() - before.seen_at <= HOUR or since.timestamp() <= before.seen_at)
    return before if is_same else None


def with_starts(db: Connection, judgement: RuleResults) -> RuleResults:
    known = _open_findings(db, judgement.source.name)

    def started(sourced: SourcedProblem) -> SourcedProblem:
        before, since = _earlier(known, sourced, judgement.snapshot.now), sourced.problem.since
        if before is None or (since and since.timestamp() <= before.since):
            return sourced
        return replace(sourced, problem=replace(sourced.problem, since=time_of(before.since)))

    return replace(judgement, problems=[*map(started, judgement.problems)])


def _as_row(sourced: SourcedProblem, now: datetime, before: _Open | None = None) -> _Open:
    problem = without_private_words(sourced.problem)
    parts = {part.queues[0]: part.summary for part in problem.parts} or dict.fromkeys(problem.queues, problem.summary)
    worst = min(
        problem.severity, Severity(before.worst_severity) if before else Severity.INFO, key=lambda each: each.rank
    )
    since, told = min(problem.since or now, now).timestamp(), json.dumps([problem.summary, parts])
    return _Open(
        sourced.id,
        sourced.source.name,
        sourced.rule,
        since,
        now.timestamp(),
        problem.severity,
        worst,
        problem.ongoing,
        told,
    )


def _events(row: _Open, kind: EventKind, at: datetime, lead: str) -> Iterator[Event]:
    summary, parts = json.loads(row.told)
    whole = Event(at, row.source, kind, f"{lead} {summary}", finding_id=row.id)
    return by_queue(whole, {queue: f"{lead} {each}" for queue, each in parts.items()})


def beginning(sourced: SourcedProblem, now: datetime) -> Iterator[Event]:
    row = _as_row(sourced, now)
    lead = f"{row.rule} began ({row.severity}). As seen at {now:%m-%d %H:%M} UTC:"
    return _events(row, EventKind.FINDING_BEGAN, time_of(row.since), lead)


def _changes(sourced: SourcedProblem, row: _Open, before: _Open | None, now: datetime) -> Iterator[Event]:
    """A note is no incident, so a finding's story begins when it is first a warning."""
    if row.worst_severity == Severity.INFO:
        return
    is_new = before is None or before.worst_severity == Severity.INFO
    if before is None or is_new:
        yield from beginning(sourced, now)
    elif Severity(row.severity).rank < Severity(before.severity).rank or row.ongoing > before.ongoing:
        yield from _events(row, EventKind.FINDING_WORSENED, now, f"{row.rule} grew worse ({row.severity}):")
    if not row.ongoing and (is_new or (before and before.ongoing)):
        at = min(max(sourced.problem.last_sign_at or now, time_of(row.since)), now)
        yield from _events(row, EventKind.FINDING_EASED, at, f"{row.rule} stopped happening, but is not dealt with:")


def note_findings(db: Connection, judgement: RuleResults) -> None:
    source, now = judgement.source.name, judgement.snapshot.now
    known, events, rows = _open_findings(db, source), list[Event](), {}
    for sourced in judgement.problems:
        before = _earlier(known, sourced, now)
        rows[sourced.id] = row = _as_row(sourced, now, before)
        events += _changes(sourced, row, before, now)
    for before in known.values():
        # What could not be looked at has not ended.
        if before.id not in rows and before.rule not in judgement.not_run and not judgement.snapshot.failed_reads:
            db.execute("DELETE FROM findings WHERE id = ?", [before.id])
            if before.worst_severity != Severity.INFO:
                lead = f"{before.rule} ended. As last seen at {time_of(before.seen_at):%m-%d %H:%M} UTC:"
                events += _events(before, EventKind.FINDING_ENDED, now, lead)
    db.executemany("REPLACE INTO findings VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", [*map(astuple, rows.values())])
    add_events(db, events)


def open_storms(db: Connection, source: str) -> list[FailedWork]:
    rows = db.execute("SELECT queue, error, since, until, jobs FROM failed_work WHERE source = ?", [source])
    return [FailedWork(queue, error, time_of(since), time_of(until), jobs) for queue, error, since, until, jobs in rows]


def note_failed_work(db: Connection, judgement: RuleResults) -> None:
    source = judgement.source.name
    if "retry-storm" in judgement.not_run or judgement.snapshot.failed_reads:
        return
    known = {(each.queue, each.error): each for each in open_storms(db, source)}
    db.execute("DELETE FROM failed_work WHERE source = ?", [source])
    for sourced in judgement.problems:
        for work in sourced.problem.failed_work:
            before = known.get((work.queue, work.error), work)
            times = min(work.since, before.since).timestamp(), max(work.until, before.until).timestamp()
            row = [source, work.queue, work.error, *times, max(work.jobs, before.jobs)]
            db.execute("REPLACE INTO failed_work VALUES (?, ?, ?, ?, ?, ?)", row)
