"""Sends the facts' SQL, under one policy for shared scans, timeouts and facts that move slowly.

Facts that read jobs share one scan. Over a connection any other fact is a statement of its own, so a failed read costs
only the rules that need it. An HTTP endpoint allows few requests, so there they share statements too.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from queue_doctor.backends.contract import KeptAnswer, ReadPlan
from queue_doctor.backends.declaration import Phase, System
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Installed, Pool, Question
from queue_doctor.backends.reader.scan import can_share, separate, shared
from queue_doctor.db.endpoint_contract import LONGEST_QUERY, MOST_PARAMS
from queue_doctor.db.reader import Reader
from queue_doctor.db.sql import Query, compact, query, rows_as_json
from queue_doctor.model.errors import ReadError, TooSlowError
from queue_doctor.model.snapshot import Cause, Section, Sections, Snapshot, Unavailable

logger = logging.getLogger(__name__)

_SLOW_TIER_PAGES = 1000
"""A smaller table is read whole every time."""
LARGE_PAGES = 20_000
"""On a smaller table, a timeout says more about the moment than about the read, and is not held against it."""
_FEWEST_SET_ASIDE = 50_000
"""A shared scan may keep this many rows, and one more for each page of the table."""
_ROOM_FOR_A_WRAPPER = 100
_KEPT_FOR_A_CLOSER_LOOK = 0.4
"""A share of the time that is left. A read that begins just before may still take some of it."""

JOBS, URGENT_JOBS = "the jobs", "the running and failed jobs"
CLOSER_LOOK, URGENT_CLOSER_LOOK = "the queues that need a closer look", "the queues that have a burst of failures"
"""The purposes of the shared scans in each round: with everything, and with only what is urgent."""


@dataclass(frozen=True)
class _Read:
    """One fact, or several that share a scan."""

    purpose: str
    asks: Sequence[tuple[Fact, Ask]]
    is_light: bool = False
    so_far: Answers = field(default_factory=dict)
    """The answers that called for this read."""

    @property
    def pools(self) -> list[Pool]:
        return [pool for _, ask in self.asks for pool in ask.pools]

    @property
    def is_shared(self) -> bool:
        return len(self.asks) > 1


async def read_facts(
    reader: Reader,
    installed: Installed,
    plan: ReadPlan,
    facts: Sequence[Fact],
    gap_in: Callable[[str], Unavailable | None],
) -> Sections:
    """`gap_in` says why the role cannot run some SQL, if it cannot."""
    pages = max(installed.system.finished_pages, *(table.pages for table in installed.schema.tables.values()))
    plan.forget_old_facts()
    kept = {
        purpose: each
        for (purpose, window), each in plan.slow_facts.items()
        if window == plan.window and plan.now - each.at < plan.slow_tier and pages >= _SLOW_TIER_PAGES
    }
    sections: dict[type[Section], Section | Unavailable] = {}
    question = Question(
        installed.schema, installed.system, Snapshot(plan.now, plan.window, sections), plan, kept, set()
    )
    wanted = _wanted(facts, plan)
    first = [fact for fact in wanted if not fact.after]
    # What corrects a section of the first round comes before all that builds on it.
    second = sorted((fact for fact in wanted if fact.after), key=lambda fact: not fact.improves)
    guesses = [] if reader.transport.is_rate_limited or plan.too_slow else _guesses(question, second)
    answers: Mapping[str, Answers | Unavailable] = {}
    for some, purposes in ((first, (JOBS, URGENT_JOBS)), (second, (CLOSER_LOOK, URGENT_CLOSER_LOOK))):
        answers = await _Round(reader, question, pages, *purposes).answer(some, gap_in, guesses, answers)
        for fact in some:
            answer = _gap(question, *fact.after, *fact.uses) or answers[fact.purpose]
            if isinstance(answer, Unavailable):
                sections |= dict.fromkeys(fact.fills, answer)
            else:
                sections |= _parsed(fact, question, answer)
    return sections


def _parsed(fact: Fact, question: Question, answer: Answers) -> Sections:
    try:
        return fact.parse(question, defaultdict(list, answer))
    except Exception as error:
        # A row that nobody foresaw must cost only the rules that need this fact.
        logger.exception("Could not read %s", fact.purpose)
        reason = f"Reading {fact.purpose} hit a bug in queue-doctor ({type(error).__name__}). Its log has the details."
        return dict.fromkeys(fact.fills, Unavailable(Cause.FAILED, reason))


def _wanted(facts: Sequence[Fact], plan: ReadPlan) -> list[Fact]:
    kinds = set(plan.sections)
    while True:
        asked = [fact for fact in facts if not kinds.isdisjoint((*fact.fills, *fact.improves))]
        if (needed := {kind for fact in asked for kind in (*fact.after, *fact.uses)}) <= kinds:
            return asked
        kinds |= needed


def _guesses(question: Question, closer_looks: Sequence[Fact]) -> list[tuple[Fact, Ask]]:
    """Without indexes, a closer look is most of another scan. So the first one also reads what the last refresh would
    call for now. That answer is used only if the fresh sections call for exactly the same."""
    if not question.system.scans_finished_jobs or not question.kept:
        return []
    last = replace(question, found=Snapshot(question.plan.now, question.plan.window, question.plan.last_read))
    repeated = (fact for fact in closer_looks if not fact.is_slow_moving)
    asks = ((fact, fact.ask(last)) for fact in repeated if not _gap(last, *fact.after, *fact.fills))
    return [(fact, ask) for fact, ask in asks if ask and ask.pools]


def _gap(question: Question, *kinds: type[Section]) -> Unavailable | None:
    return next(filter(None, map(question.found.gap, kinds)), None)


class _Round:
    """Reads some facts that do not depend on each other."""

    def __init__(self, reader: Reader, question: Question, pages: int, purpose: str, urgent_purpose: str) -> None:
        self._reader, self._question, self._pages = reader, question, pages
        self._purpose, self._urgent_purpose = purpose, urgent_purpose
        self._answers: dict[str, Answers | Unavailable] = {}
        self._has_overflowed = False
        remembered = question.plan.too_slow if pages >= LARGE_PAGES else ()
        self._too_slow = {purpose for batch in remembered for purpose in batch.split(", ")}
        if question.system.scan_seconds > question.plan.statement_seconds:
            self._too_slow.add(purpose)

    async def answer(
        self,
        facts: Sequence[Fact],
        gap_in: Callable[[str], Unavailable | None],
        guesses: Sequence[tuple[Fact, Ask]],
        first_answers: Mapping[str, Answers | Unavailable],
    ) -> Mapping[str, Answers | Unavailable]:
        question, system, asks = self._question, self._question.system, []

        def gap_for(fact: Fact, ask: Ask) -> Unavailable | None:
            return gap_in(self._statement([_Read(fact.purpose, [(fact, ask)])]).text)

        for fact in facts:
            gaps = (
                *map(system.gaps.get, fact.fills),
                question.layout.refused(*fact.calls),
                _gap(question, *fact.after),
            )
            kept = question.kept.get(fact.purpose)
            if gap := next(filter(None, gaps), None):
                self._answers[fact.purpose] = gap
            elif not (ask := fact.ask(question)):
                self._answers[fact.purpose] = {}
            elif kept and {*ask.subjects} <= {*kept.subjects}:
                self._answers[fact.purpose] = kept.rows
            elif gap := gap_for(fact, ask):
                self._answers[fact.purpose] = gap
            elif (fact, ask) in guesses and isinstance(first_answers.get(fact.purpose), dict):
                self._answers[fact.purpose] = first_answers[fact.purpose]
            else:
                asks.append((fact, ask))
        sharing = [each for each in asks if self._shares(*each)]
        apart = [read for each in asks if each not in sharing for read in self._plan([each])]
        scans = self._plan(sharing)
        if not first_answers and len(scans) == 1 and scans[0].purpose == JOBS:
            scans = self._plan([*sharing, *(each for each in guesses if self._shares(*each) and not gap_for(*each))])
        # The last are the ones that a deadline cuts off.
        order = [*facts, *(fact for fact, _ in guesses)]
        pending = sorted([*scans, *apart], key=lambda read: min(order.index(each) for each, _ in read.asks))
        last_call = self._reader.deadline - _KEPT_FOR_A_CLOSER_LOOK * (self._reader.deadline - time.monotonic())
        while pending:
            batch = [pending.pop(0)]
            # A storm is judged by a closer look, which a pass over each of its many jobs must not crowd out.
            is_late = not first_answers and self._has_overflowed and time.monotonic() > last_call
            if is_late and not any(fact.is_urgent for fact, _ in batch[0].asks):
                self._answers |= {fact.purpose: _out_of_time(fact.purpose) for fact, _ in batch[0].asks}
                continue
            for read in list(pending) if self._reader.transport.is_rate_limited else ():
                if not (read.is_shared and any(each.is_shared for each in batch)) and self._fits([*batch, read]):
                    batch.append(read)
                    pending.remove(read)
            pending[:0] = await self._send(batch)
        return self._answers

    def _shares(self, fact: Fact, ask: Ask) -> bool:
        """With indexes, a closer look is cheaper by itself, and no storm or backlog may hide the running jobs."""
        system = self._question.system
        is_apart = system.is_indexed and (fact.after or all(pool.phases == [Phase.RUNNING] for pool in ask.pools))
        return bool(ask.pools) and not is_apart and all(can_share(system, pool) for pool in ask.pools)

    def _plan(self, asks: Sequence[tuple[Fact, Ask]], *, is_light: bool = False) -> list[_Read]:
        """The reads for facts that could share a scan. Those that are known not to fit are answered with why."""
        if not asks:
            return []
        purpose = self._urgent_purpose if is_light else self._purpose if asks[1:] else asks[0][0].purpose
        read = _Read(purpose, asks, is_light)
        if purpose in self._too_slow:
            return self._lighter(read, _left_out(self._question.system, purpose))
        if read.is_shared and _overflow_key(read) in self._question.kept:
            return self._split(read)
        if read.is_shared and self._reader.transport.is_rate_limited and not self._fits([read]):
            fast, slow = ([each for each in asks if each[0].is_slow_moving is flag] for flag in (False, True))
            halves = (fast, slow) if fast and slow else (asks[:-1], asks[-1:])
            return [each for half in halves for each in self._plan(half, is_light=is_light)]
        return [read]

    def _lighter(self, read: _Read, gap: Unavailable) -> list[_Read]:
        """In place of a read that is too slow, its urgent part, if that is any less."""
        self._answers |= {fact.purpose: gap for fact, _ in read.asks}
        urgent = [(fact, ask) for fact, ask in read.asks if fact.is_urgent]
        is_less = len(urgent) < len(read.asks) or _lightened(self._question.system) != self._question.system
        return self._plan(urgent, is_light=True) if is_less and not read.is_light and not read.so_far else []

    def _further(self, read: _Read) -> list[_Read]:
        is_too_slow = read.purpose in self._too_slow
        return self._lighter(read, _left_out(self._question.system, read.purpose)) if is_too_slow else [read]

    def _split(self, read: _Read) -> list[_Read]:
        """In place of a scan that finds too many rows to set aside, the facts with the most rows are read apart."""
        self._has_overflowed = True
        largest = max(pool.size for pool in read.pools)
        apart = [each for each in read.asks if any(pool.size is largest for pool in each[1].pools)]
        apart = [each for each in apart if not each[0].is_slow_moving] or apart
        groups = [[each for each in read.asks if each not in apart], *([each] for each in apart)]
        groups.sort(key=lambda group: not any(fact.is_urgent for fact, _ in group))
        return [each for group in groups for each in self._plan(group, is_light=read.is_light)]

    def _fits(self, batch: Sequence[_Read]) -> bool:
        statement = self._statement(batch)
        is_short = len(compact(statement.text)) <= LONGEST_QUERY - _ROOM_FOR_A_WRAPPER
        return is_short and len(statement.params) <= MOST_PARAMS

    def _statement(self, batch: Sequence[_Read]) -> Query:
        relations, columns = [], []
        for read in batch:
            system = _lightened(self._question.system) if read.is_light else self._question.system
            if read.is_shared:
                relations.append(shared(system, read.pools, _FEWEST_SET_ASIDE + self._pages))
                columns.append("(TABLE overflow) AS overflow")
            else:
                relations += [separate(system, pool) for pool in read.pools]
        selects = [select for read in batch for _, ask in read.asks for select in ask.selects.values()]
        columns += [f"{rows_as_json(select)} AS part_{place}" for place, select in enumerate(selects)]
        text = f"{'WITH ' * bool(relations)}{', '.join(relations)} SELECT {', '.join(columns)}"
        return query(", ".join(dict.fromkeys(read.purpose for read in batch)), text)

    async def _send(self, batch: Sequence[_Read]) -> list[_Read]:
        """Returns the reads that must follow in its place."""
        plan, reader = self._question.plan, self._reader
        pause = max(ask.pause_seconds for read in batch for _, ask in read.asks)
        await asyncio.sleep(max(0, min(pause, (reader.deadline - time.monotonic()) / 2)))
        try:
            row = await reader.row(self._statement(batch))
        except ReadError as error:
            gap = Unavailable.because_of(error)
            if isinstance(error, TooSlowError) and self._pages >= LARGE_PAGES and not reader.transport.is_rate_limited:
                return self._lighter(batch[0], gap)
            self._answers |= {fact.purpose: gap for read in batch for fact, _ in read.asks}
            return []
        parts, instead = (row[f"part_{place}"] for place in range(len(row))), []
        for read in batch:
            for fact, ask in read.asks:
                answer = {name: next(parts) for name in ask.selects}
                self._answers[fact.purpose] = answer = {**read.so_far, **answer}
                if ask.then and (more := ask.then(answer)):
                    instead += self._further(_Read(f"more of {fact.purpose}", [(fact, more)], read.is_light, answer))
                if fact.is_slow_moving and not (read.is_shared and row["overflow"]):
                    plan.slow_facts[fact.purpose, plan.window] = KeptAnswer(plan.now, answer, ask.subjects)
                if read.is_light and any(rows.lighter for rows in self._question.system.rows.values()):
                    self._question.estimated.add(fact.purpose)
            if read.is_shared and row["overflow"]:
                plan.slow_facts[_overflow_key(read), plan.window] = KeptAnswer(plan.now, {})
                instead += self._split(read)
        return instead


def _overflow_key(read: _Read) -> str:
    """Under this name it is remembered that a scan found too many rows, so that it is not begun every time."""
    return " ".join(pool.name for pool in read.pools)


def _lightened(system: System) -> System:
    rows = {phase: replace(rows, where=rows.lighter or rows.where) for phase, rows in system.rows.items()}
    return replace(system, rows=rows)


def _left_out(system: System, purpose: str) -> Unavailable:
    index = ", or build the index that `queue-doctor check` prints" if system.helpful_index else ""
    return Unavailable(
        Cause.FAILED,
        f"Did not read {purpose}: on a table this large, that does not fit in the statement timeout. Check the "
        f"database's load, or raise QUEUE_DOCTOR_STATEMENT_TIMEOUT_MS and QUEUE_DOCTOR_DEADLINE_SECONDS{index}.",
    )


def _out_of_time(purpose: str) -> Unavailable:
    advice = "Check the database's load, or raise QUEUE_DOCTOR_DEADLINE_SECONDS."
    return Unavailable(Cause.FAILED, f"Did not read {purpose}: with so many jobs, there was no time left. {advice}")
