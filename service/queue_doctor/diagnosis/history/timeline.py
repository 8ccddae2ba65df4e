"""Puts a timeline together, from the stored events and from what the queues' tables and hours show."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from heapq import nsmallest
from itertools import chain
from sqlite3 import Connection

from queue_doctor.diagnosis.charts import RULES_BY_SIGN
from queue_doctor.diagnosis.history import events, findings, hours
from queue_doctor.diagnosis.history.lives import events_between, life_of, with_toll
from queue_doctor.diagnosis.history.store import Store
from queue_doctor.diagnosis.judgement import RuleResults
from queue_doctor.diagnosis.view import View
from queue_doctor.model.events import Event, EventKind
from queue_doctor.model.runs import Runs
from queue_doctor.model.thresholds import Tuning
from queue_doctor.signs.episodes import episodes_of
from queue_doctor.signs.hours import hour_of
from queue_doctor.signs.usual import DAY, WEEK

_KINDS = list(EventKind)
_SAME_TIME = timedelta(minutes=10)


@dataclass(frozen=True)
class Question:
    start: datetime
    source: str | None
    view: View
    most: int


def read_timeline(
    store: Store, judgements: Sequence[RuleResults], question: Question, tuning: Tuning
) -> tuple[list[Event], int]:
    """The events that matter most, in that order, and how many there are in all."""

    def stored(db: Connection) -> tuple[_Sieve, list[Event]]:
        sieve = _Sieve(question)
        best = sieve.best(chain(events.events_since(db, question.start), _unrecorded(db, judgements, sieve)))
        lives = {life.id: life for each in judgements for life in findings.open_findings(db, each.source.name).values()}
        return sieve, [with_toll(each, lives[each.finding_id]) if each.finding_id in lives else each for each in best]

    sieve, found = store.run(stored)
    signs = (event for judgement in judgements for event in _signs(store, judgement, sieve, tuning))
    return nsmallest(question.most, [*found, *sieve.best(signs)], key=_priority), sieve.count


class _Sieve:
    """Lets through what the caller asked for and may see, once each. It holds on to little, as there may be much."""

    def __init__(self, question: Question) -> None:
        self.question, self.count = question, 0
        self.finding_ids: set[str] = set()
        self.finding_times: dict[tuple[str, str, str], list[datetime]] = defaultdict(list)
        """By source, queue and rule."""
        self._seen: set[int] = set()

    def best(self, candidates: Iterable[Event]) -> list[Event]:
        return nsmallest(self.question.most, filter(self._admit, candidates), key=_priority)

    def _admit(self, event: Event) -> bool:
        if event.finding_id:
            self.finding_ids.add(event.finding_id)
            if event.queue:
                self.finding_times[event.source, event.queue, event.finding_id.rpartition("-")[0]].append(event.at)
        is_asked_for = event.at >= self.question.start and self.question.source in (None, event.source)
        mark = hash((event.at, event.source, event.summary))
        if not (is_asked_for and _is_shown(event, self.question.view)) or mark in self._seen:
            return False
        self._seen.add(mark)
        self.count += 1
        return True


def _is_shown(event: Event, view: View) -> bool:
    if view.is_everything:
        return not event.is_part
    if event.queue:
        return view.shows(event.queue)
    # A fault of the database harms every queue. A worker with no known queue may be somebody else's.
    return not event.has_parts and (view.scope.is_everything or event.finding_id is not None)


def _priority(event: Event) -> tuple[int, float]:
    kind = EventKind.WORKER_CAME if event.kind is EventKind.WORKER_WENT else event.kind
    return max(_KINDS.index(kind), _KINDS.index(EventKind.ACTION)), -event.at.timestamp()


def _unrecorded(db: Connection, judgements: Sequence[RuleResults], sieve: _Sieve) -> Iterator[Event]:
    """A longer window has findings from before the service ran."""
    for judgement in judgements:
        told, now = findings.open_findings(db, judgement.source.name), judgement.snapshot.now
        for sourced in judgement.problems:
            if sourced.id not in told and sourced.id not in sieve.finding_ids:
                yield from events_between(None, life_of(sourced, now), now)


def _signs(store: Store, judgement: RuleResults, sieve: _Sieve, tuning: Tuning) -> Iterator[Event]:
    source, now, question = judgement.source.name, judgement.snapshot.now, sieve.question
    runs, last = judgement.snapshot.get(Runs), hour_of(now.timestamp())
    wanted = range(max(hour_of(question.start.timestamp()) - WEEK - DAY, last - hours.KEPT), last + 1)
    for queue, remembered in hours.each_record(store, source, runs, wanted, question.view.shows):
        own = runs.by_queue.get(queue, ()) if runs and queue not in runs.without_completions else None
        for episode in episodes_of(queue, own, remembered, question.start, now, tuning.for_queue(queue)):
            # A sign is not told where a finding has told the same.
            times = sorted(
                at for rule in RULES_BY_SIGN[episode.sign] for at in sieve.finding_times.get((source, queue, rule), ())
            )
            place = bisect_left(times, episode.began - _SAME_TIME)
            if place == len(times) or times[place] > episode.ended + _SAME_TIME:
                yield Event(max(episode.began, question.start), source, EventKind.SIGN_CHANGED, episode.summary, queue)
