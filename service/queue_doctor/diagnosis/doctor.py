"""The engine behind every tool."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import groupby
from typing import Any, Self

from queue_doctor.backends.contract import ReadPlan
from queue_doctor.backends.reader.errors import OLDER_ERRORS
from queue_doctor.db.reader import Reader, Transport
from queue_doctor.diagnosis.budget import POLLING_SECONDS, Budget, Polling, take_turn
from queue_doctor.diagnosis.causes import link_causes
from queue_doctor.diagnosis.correlation import log_lookup_for
from queue_doctor.diagnosis.cost import Cost, Costs
from queue_doctor.diagnosis.databases import DEFAULT_DATABASE, Database, Endpoint, databases_for
from queue_doctor.diagnosis.history.history import History
from queue_doctor.diagnosis.judgement import RuleResults, judge
from queue_doctor.diagnosis.last_examinations import LastExaminations
from queue_doctor.diagnosis.memory import Memory
from queue_doctor.diagnosis.selection import Selection, select
from queue_doctor.diagnosis.shared_work import SharedWork
from queue_doctor.diagnosis.sources import Discovery, Source, UnreadableSource, survey
from queue_doctor.logs.lookup import LogLookup
from queue_doctor.model.errors import DoctorError
from queue_doctor.model.maintenance import LibraryWarnings
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.model.server import VITAL_SIGNS
from queue_doctor.model.snapshot import DEFAULT_WINDOW, Cause, Section, Snapshot, Unavailable
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.usual import FailedWork
from queue_doctor.model.workers import Workers
from queue_doctor.rules import RULES
from queue_doctor.settings.config_file import Silence
from queue_doctor.settings.variables import Settings

_CLOSING_MARGIN_SECONDS = 5
_SLOW_TIER = timedelta(minutes=15)
"""How long the background refresh reuses what it has read of the facts that move slowly."""
_CALLERS_SLOW_TIER = timedelta(minutes=1)
"""A caller may have just put something right, and wants to see that."""


@dataclass(frozen=True)
class Examination:
    now: datetime
    judgements: Sequence[RuleResults]
    obstacles: Sequence[UnreadableSource]
    reachable: Mapping[str, bool]
    """By database."""
    costs: Sequence[Cost]
    silences: Sequence[Silence] = ()
    """The silences that were in force when the rules ran."""
    began_at: float = field(default_factory=time.monotonic)

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self.began_at


class Doctor:
    def __init__(self, settings: Settings) -> None:
        self.shared_work: SharedWork[Any] = SharedWork()
        self.observe_read: Callable[[str, str, float], None] = lambda _database, _purpose, _seconds: None
        self.logs = log_lookup_for(settings)
        self._memory = Memory()
        self.history = History(settings.history)
        self.costs = Costs()
        self.budgets: dict[str, Budget] = defaultdict(Budget)
        """By database."""
        self.polling = Polling()
        self._last = LastExaminations()
        self.databases: list[Database] = []
        self._adopt(settings)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shared_work.cancel()
        await asyncio.gather(*(part.close() for part in self._open_parts()))
        await asyncio.to_thread(self.history.store.close)

    def reconfigure(self, settings: Settings) -> None:
        before = self._open_parts()
        if _what_is_read(settings) != _what_is_read(self.settings):
            self._last = LastExaminations()
        self.logs = log_lookup_for(settings)
        self._adopt(settings)
        for part in before:
            if part not in self._open_parts():
                self.shared_work.start(id(part), partial(self._close_when_unused, part))

    def _adopt(self, settings: Settings) -> None:
        self.settings = settings
        overrides = [(QueuePatterns(tuple(entry.queues)), entry.changes) for entry in settings.config.thresholds]
        self.tuning = Tuning(settings.thresholds, overrides)
        self.databases = databases_for(settings, self.databases)

    def _open_parts(self) -> list[Transport | LogLookup]:
        return [*(database.transport for database in self.databases), *filter(None, [self.logs])]

    async def _close_when_unused(self, part: Transport | LogLookup) -> None:
        try:
            await asyncio.sleep(self.settings.deadline_seconds + _CLOSING_MARGIN_SECONDS)
        finally:
            await part.close()

    def turn(self, source: str | None, *, is_polling: bool) -> AbstractAsyncContextManager[None]:
        """Callers read inside this. The refresh and actions do not: their reads are charged, but never refused."""
        # In one order for everyone, so that two callers cannot each hold what the other waits for.
        budgets = [self.budgets[name] for name in sorted(database.name for database in self._homes_of(source))]
        return take_turn(budgets, self.settings.deadline_seconds / 2, is_polling=is_polling)

    async def survey(self, source: str | None = None) -> list[Discovery]:
        """Starts the clock: every read through the sources that it returns shares one deadline."""
        surveys = await asyncio.gather(*(self._survey(database, False) for database in self._homes_of(source)))
        if len(surveys) > 1:
            # Waiting for a dead database may have used up the others' time.
            for reader in (each.reader for found in surveys for each in found.sources):
                reader.deadline = max(reader.deadline, time.monotonic() + self.settings.deadline_seconds / 4)
        return surveys

    def _homes_of(self, source: str | None) -> list[Database]:
        """A question about one source does not wait for other databases."""
        named = [each for each in self.databases if source and source.startswith(f"{each.name}.")]
        return [each for each in named if each.name != DEFAULT_DATABASE] or self.databases

    def reader_for(self, database: Database, in_background: bool = False) -> Reader:
        deadline = time.monotonic() + self.settings.deadline_seconds
        observe, charge = partial(self.observe_read, database.name), self.budgets[database.name].charge
        return Reader(database.transport, deadline, in_background, observe, charge)

    async def _survey(self, database: Database, in_background: bool, *, with_vitals: bool = False) -> Discovery:
        reader = self.reader_for(database, in_background)
        return await survey(database, reader, self.settings.ignore_schemas, with_vitals=with_vitals)

    async def select(self, source: str | None) -> Selection:
        return select(await self.survey(source), source)

    async def snapshot(
        self,
        source: Source,
        window: timedelta,
        sections: Collection[type[Section]],
        slow_tier: timedelta = _CALLERS_SLOW_TIER,
        open_storms: Sequence[FailedWork] = (),
    ) -> Snapshot:
        if source.removed_at:
            return Snapshot(source.catalog.now, window, source.server_sections)
        plan = ReadPlan(
            now=source.catalog.now,
            window=window,
            sections=frozenset(sections),
            burst_failures=min(thresholds.storm_min_failures for thresholds in self.tuning.variants),
            burst_per_minute=min(thresholds.storm_peak_per_minute for thresholds in self.tuning.variants),
            burst_dominant_share=min(thresholds.storm_dominant_share for thresholds in self.tuning.variants),
            long_wait=timedelta(seconds=min(each.not_draining_after_seconds for each in self.tuning.variants)),
            patience=lambda queue: timedelta(seconds=self.tuning.for_queue(queue).not_draining_after_seconds),
            slow_facts=self.costs.slow_facts[source.name],
            slow_tier=slow_tier,
            last_read=self.costs.last_read.get(source.name, {}),
            missed_heartbeats=max(each.heartbeat_missed_multiplier for each in self.tuning.variants),
            broker_urls=self.settings.queen_metrics_urls,
            statement_seconds=source.reader.transport.statement_seconds,
            too_slow=self.costs.too_slow(source.name),
            reads_payloads=self.settings.payloads != "hidden",
            open_storms=open_storms,
        )
        # While a storm's jobs leave the window, an earlier answer would lack those that have just left it.
        if any(
            storm.until > plan.now - window - _SLOW_TIER for storm in open_storms if storm.since < plan.now - window
        ):
            plan.slow_facts.pop((OLDER_ERRORS.purpose, window), None)
        gaps = {kind: Unavailable(Cause.UNSUPPORTED, reason) for kind, reason in source.backend.gaps.items()}
        earlier_reads = len(source.reader.spent)
        read = await source.installation.read_sections(source.reader, plan)
        self.costs.last_read[source.name] = read
        self.costs.note_timeouts(source.name, source.reader.spent[earlier_reads:])
        return Snapshot(plan.now, window, {**gaps, **source.server_sections, **read}, source.catalog.replay_lag_seconds)

    async def examine(
        self, window: timedelta, source: str | None = None, *, in_background: bool = False
    ) -> Examination:
        # A rationed background read may pause for a minute, which no caller should be drawn into.
        is_rate_limited = in_background and any(isinstance(database.route, Endpoint) for database in self.databases)
        examine = partial(
            self._examine, window, source, is_rate_limited, _SLOW_TIER if in_background else _CALLERS_SLOW_TIER
        )
        last, subject = self._last, (window, source)
        try:
            examination: Examination = await self.shared_work.join(("examine", last, subject, is_rate_limited), examine)
        except DoctorError:
            # An earlier "healthy" must not outlive the news that the database is gone.
            last.forget(subject)
            raise
        last.keep(subject, examination, in_background=in_background)
        return examination

    async def examine_in_turn(self, window: timedelta, source: str | None, *, is_polling: bool) -> Examination:
        """Raises `OverBudgetError`. Callers who ask about the same window and source share one turn."""
        # A report that has grown old may be renewed from the reserve, so that other pollers cannot keep it old.
        if (last := self._last.get((window, source))) and last.age_seconds > POLLING_SECONDS:
            is_polling = False

        async def examine() -> Examination:
            async with self.turn(source, is_polling=is_polling):
                return await self.examine(window, source)

        examination: Examination = await self.shared_work.join(("turn", window, source, is_polling), examine)
        return examination

    async def last_examination(self, window: timedelta, source: str | None) -> Examination | None:
        """The latest of exactly this window and source, under the silences that hold now. It reads nothing."""
        kept = self._last
        if (last := kept.get((window, source))) is None:
            return None
        now = last.now + timedelta(seconds=last.age_seconds)
        silences = [silence for silence in self.settings.config.silences if now < silence.until]
        if silences != last.silences:
            key = ("judge again", kept, window, source)
            last = await self.shared_work.join(key, partial(asyncio.to_thread, self._judged_again, last, silences))
            kept.keep((window, source), last)
        return last

    def _judged_again(self, examination: Examination, silences: list[Silence]) -> Examination:
        config = self.settings.config.model_copy(update={"silences": silences})
        settings = self.settings.model_copy(update={"config": config})
        judged = (judge(each.source, each.snapshot, self.tuning, settings) for each in examination.judgements)
        # Causes are linked within a database, whose sources share one reader.
        by_database = groupby(judged, lambda each: id(each.source.reader))
        linked = [each for _, together in by_database for each in link_causes(list(together))]
        started = [self.history.follow(each, is_recorded=False) for each in linked]
        return replace(examination, judgements=started, silences=silences)

    async def _examine(
        self, window: timedelta, source_name: str | None, in_background: bool, slow_tier: timedelta
    ) -> Examination:
        began_at, silences = time.monotonic(), self.settings.config.silences
        disabled = self.settings.disabled_rules
        sections = {kind for rule in RULES if rule.name not in disabled for kind in (*rule.needs, *rule.uses)}
        sections |= {LibraryWarnings, Workers}
        self.history.store.try_again()
        judgements: dict[str, RuleResults] = {}
        costs: dict[str, Cost] = {}

        async def examine_database(database: Database) -> Discovery:
            found = await self._survey(database, in_background, with_vitals=not sections.isdisjoint(VITAL_SIGNS))
            found = found.with_removed()
            judged = []
            for source in found.sources:
                self.history.note_clock(source.name, source.catalog.now)
            for source in found.sources:
                if source_name in (None, source.name):
                    storms = await asyncio.to_thread(self.history.open_storms, source.name)
                    snapshot = await self.snapshot(source, window, sections, slow_tier, storms)
                    snapshot = self._memory.with_earlier(source.name, snapshot)
                    snapshot = await asyncio.to_thread(self.history.with_usuals, source.name, snapshot, storms)
                    judged.append(await asyncio.to_thread(judge, source, snapshot, self.tuning, self.settings))
            for each in link_causes(judged):
                # Another window has other findings, which would seem to come and go.
                follow = partial(self.history.follow, each, is_recorded=window == DEFAULT_WINDOW)
                judgements[each.source.name] = await asyncio.to_thread(follow)
            if judged:
                costs[database.name] = Cost(judged[0].snapshot.now, list(judged[0].source.reader.spent))
            return found

        surveys = await asyncio.gather(*map(examine_database, self._homes_of(source_name)))
        self.costs.last.update(costs)
        selection = select(surveys, source_name)
        return Examination(
            selection.now,
            [judgements[source.name] for source in selection.sources],
            selection.obstacles,
            {found.database.name: found.catalog is not None for found in surveys},
            list(costs.values()),
            silences,
            began_at,
        )


def _what_is_read(settings: Settings) -> object:
    """The settings that can be reloaded, and that change what a diagnosis reads."""
    return settings.database_url, settings.config.databases, settings.config.thresholds, settings.config.tables
