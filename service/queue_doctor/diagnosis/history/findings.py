"""Keeps the findings that have not ended, and the jobs that storms left failed, from one diagnosis to the next.

A storm's finding keeps its id however few of its jobs remain. But a storm of several queues gets a new one if its first
queue is dealt with while another still has enough failures to be a storm by itself.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from sqlite3 import Connection

from queue_doctor.db.sql import time_of
from queue_doctor.diagnosis.history.events import add_events
from queue_doctor.diagnosis.history.lives import Life, Stage, events_between, life_of
from queue_doctor.diagnosis.judgement import RuleResults, SourcedProblem
from queue_doctor.model.events import Event
from queue_doctor.model.snapshot import Cause
from queue_doctor.model.usual import HOUR, FailedWork
from queue_doctor.model.verdict import Severity
from queue_doctor.rules import RULES

_NOTES_RENEWED_SECONDS = 900
_YIELDS_TO = {rule.name: rule.yields_to for rule in RULES}


def open_findings(db: Connection, source: str) -> dict[str, Life]:
    lives = {}
    for key, rule, seen_at, told in db.execute(
        "SELECT id, rule, seen_at, told FROM findings WHERE source = ?", [source]
    ):
        whole, parts = json.loads(told)
        lives[key] = Life(key, source, rule, seen_at, Stage(*whole), {name: Stage(*parts[name]) for name in parts})
    return lives


def _earlier(known: Mapping[str, Life], sourced: SourcedProblem, now: datetime) -> Life | None:
    """After a long time unwatched, a finding with the same id may be another fault."""
    before, since = known.get(sourced.id), sourced.problem.since or now
    is_same = before and (now.timestamp() - before.seen_at <= HOUR or since.timestamp() <= before.seen_at)
    return before if is_same else None


def with_starts(known: Mapping[str, Life], judgement: RuleResults) -> RuleResults:
    def started(sourced: SourcedProblem) -> SourcedProblem:
        if (before := _earlier(known, sourced, judgement.snapshot.now)) is None:
            return sourced
        problem = sourced.problem
        parts = [replace(part, since=_first(part.since, before.by_queue.get(part.queues[0]))) for part in problem.parts]
        if (since := _first(problem.since, before.whole)) == problem.since and not parts:
            return sourced
        return replace(sourced, problem=replace(problem, since=since, parts=parts))

    return replace(judgement, problems=[*map(started, judgement.problems)])


def _first(since: datetime | None, before: Stage | None) -> datetime | None:
    return since if before is None or (since and since.timestamp() <= before.since) else time_of(before.since)


def _unsure_rules(judgement: RuleResults) -> set[str]:
    """Those that may have missed a fault for want of a read. What could not be looked at has not ended."""
    lacking = {
        rule.name
        for rule in RULES
        for gap in map(judgement.snapshot.gap, rule.uses)
        if gap and (gap.is_failure or gap.cause is Cause.FAILED)
    }
    blind = {
        rule
        for rule, spot in judgement.blind_spots
        if spot.cause is Cause.FAILED
        or (spot.cause is Cause.DENIED and not spot.is_optional)
        or (spot.cause is Cause.PENDING and judgement.snapshot.earlier is None)
    }
    return {*judgement.not_run, *lacking, *blind}


def _ending(life: Life, judgement: RuleResults) -> str:
    """A finding also goes when one that says more takes its place."""
    for sourced in judgement.problems:
        problem = sourced.problem
        is_heir = sourced.rule in _YIELDS_TO.get(life.rule, ()) or (sourced.rule == life.rule and problem.parts)
        is_alarm = problem.ongoing and problem.severity is not Severity.INFO
        if is_heir and is_alarm and life.whole.ongoing and life.by_queue and life.by_queue.keys() <= {*problem.queues}:
            return f"became part of {'another' if sourced.rule == life.rule else 'a'} {sourced.rule} finding"
    return "ended"


def note_findings(db: Connection, known: Mapping[str, Life], judgement: RuleResults) -> None:
    now, events, lives = judgement.snapshot.now, list[Event](), {}
    present = {sourced.id: sourced for sourced in judgement.problems}
    for sourced in present.values():
        before = _earlier(known, sourced, now)
        # There can be a note for every queue, and of a note only the start is needed.
        is_note = before and before.whole.worst_severity == sourced.problem.severity == Severity.INFO
        if before and is_note and 0 <= now.timestamp() - before.seen_at < _NOTES_RENEWED_SECONDS:
            continue
        lives[sourced.id] = life = life_of(sourced, now, before)
        if before is None and sourced.id in known:
            events += events_between(known[sourced.id], None, time_of(life.whole.since))
        events += events_between(before, life, now)
    unsure = _unsure_rules(judgement)
    for before in known.values():
        if before.id not in present and before.rule not in unsure:
            db.execute("DELETE FROM findings WHERE id = ?", [before.id])
            events += events_between(before, None, now, _ending(before, judgement))
    rows = [(*life[:4], json.dumps([life.whole, life.by_queue])) for life in lives.values()]
    db.executemany("REPLACE INTO findings VALUES (?, ?, ?, ?, ?)", rows)
    add_events(db, events)


def open_storms(db: Connection, source: str) -> list[FailedWork]:
    rows = db.execute("SELECT queue, error, since, until, jobs, subject FROM failed_work WHERE source = ?", [source])
    return [
        FailedWork(queue, error, time_of(since), time_of(until), jobs, json.loads(subject))
        for queue, error, since, until, jobs, subject in rows
    ]


def note_failed_work(db: Connection, judgement: RuleResults) -> None:
    source = judgement.source.name
    known = {(each.queue, each.error): each for each in open_storms(db, source)}
    if "retry-storm" not in _unsure_rules(judgement):
        db.execute("DELETE FROM failed_work WHERE source = ?", [source])
    for sourced in judgement.problems:
        for work in sourced.problem.failed_work:
            before = known.get((work.queue, work.error), work)
            times = min(work.since, before.since).timestamp(), max(work.until, before.until).timestamp()
            row = [
                source,
                work.queue,
                work.error,
                *times,
                max(work.jobs, before.jobs),
                json.dumps(sourced.problem.subject),
            ]
            db.execute("REPLACE INTO failed_work VALUES (?, ?, ?, ?, ?, ?, ?)", row)
