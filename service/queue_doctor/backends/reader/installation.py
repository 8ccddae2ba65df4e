"""One queue system in one schema. What it can answer follows from its declaration."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

from queue_doctor.backends.contract import ReadPlan
from queue_doctor.backends.declaration import Phase, System
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader import finished, flows, pages, pasted
from queue_doctor.backends.reader.backlog import BACKLOG, BACKLOG_WITHOUT_COMPLETIONS
from queue_doctor.backends.reader.completions import COMPLETIONS
from queue_doctor.backends.reader.counts import COUNTS, OLD_FAILURES
from queue_doctor.backends.reader.errors import ERRORS, OLDER_ERRORS
from queue_doctor.backends.reader.expiry import LONG_FAILURES, NEAR_EXPIRY, OLDER_LONG_FAILURES
from queue_doctor.backends.reader.fact import Fact, Installed, ReadRows
from queue_doctor.backends.reader.flows import FLOWS
from queue_doctor.backends.reader.keys import KEYS
from queue_doctor.backends.reader.pileups import PILEUPS
from queue_doctor.backends.reader.queues import QUEUES, SWEEPS, WORKERS
from queue_doctor.backends.reader.read_budget import read_facts
from queue_doctor.backends.reader.running import REDELIVERIES, RUNNING
from queue_doctor.backends.reader.runs import PAST_RUNS, RUNS
from queue_doctor.backends.reader.slices import FAILING_SLICES, WAITING_SLICES
from queue_doctor.backends.reader.storage import LEFTOVERS, SIZES
from queue_doctor.backends.reader.tasks import DUE_JOBS, DUE_TASKS, FAILING_TASKS, RUNNING_TASKS
from queue_doctor.backends.reader.traffic import TRAFFIC
from queue_doctor.db.catalog import Schema
from queue_doctor.db.reader import Reader
from queue_doctor.db.sql import Row, query, rows_as_json, time_of, with_literals
from queue_doctor.model.backlog import BlockedFlows
from queue_doctor.model.errors import ReadError
from queue_doctor.model.failures import Failures
from queue_doctor.model.job import Flow, Job, JobFilter, JobPage, JobRecord, Throughput
from queue_doctor.model.queues import Finished, StuckLimits
from queue_doctor.model.remedies import Proof, Remedy, Tune
from queue_doctor.model.report import Command
from queue_doctor.model.slices import Slice
from queue_doctor.model.snapshot import Cause, Section, Sections, Snapshot, Unavailable

_FACTS = (
    *(RUNNING, QUEUES, ERRORS, REDELIVERIES, LONG_FAILURES, COUNTS, SWEEPS),
    *(RUNNING_TASKS, FAILING_TASKS, PAST_RUNS, RUNS, WORKERS),
    *(OLDER_LONG_FAILURES, OLD_FAILURES, OLDER_ERRORS, NEAR_EXPIRY, SIZES, LEFTOVERS),
    *(COMPLETIONS, BACKLOG, BACKLOG_WITHOUT_COMPLETIONS, TRAFFIC, KEYS, FLOWS, PILEUPS),
    *(DUE_JOBS, DUE_TASKS, FAILING_SLICES, WAITING_SLICES),
)
"""The most urgent first, since the last are the ones that a deadline cuts off."""
_NOT_RECORDED = Unavailable(Cause.UNSUPPORTED, "This installation does not record it, or the role cannot read it.")


def _facts_of(system: System) -> list[Fact]:
    replaced = {kind for fact in system.extras for kind in fact.fills if kind not in (*fact.uses, *fact.after)}
    return [*(fact for fact in _FACTS if fact.needs(system) and replaced.isdisjoint(fact.fills)), *system.extras]


def sections_of(system: System) -> list[type[Section]]:
    return list(dict.fromkeys(kind for fact in _facts_of(system) for kind in fact.fills))


class Installation:
    """Every read may raise `ReadError`, except `read_sections`. One that the system cannot serve says so."""

    def __init__(
        self, schema: Schema, system: System, required_tables: Collection[str], sections: Collection[type[Section]]
    ) -> None:
        """`sections` are those that the fullest installation of this system has."""
        self.schema, self.system = schema, system
        self._required_tables, self._sections = required_tables, sections
        self._found = Snapshot(time_of(0), timedelta(), {})

    async def read_sections(self, reader: Reader, plan: ReadPlan) -> Sections:
        facts, system = _facts_of(self.system), self.system
        found = await read_facts(reader, Installed(self.schema, system, self._found), plan, facts, self._gap_in)
        self._found = Snapshot(plan.now, plan.window, found)
        absent = {kind: system.gaps.get(kind) or _NOT_RECORDED for kind in {*self._sections} - {*sections_of(system)}}
        return {kind: each for kind, each in {**found, **absent}.items() if kind in self._sections}

    def commands_for(self, remedy: Remedy) -> Sequence[Command]:
        """Safest first. Empty where this system has no way to do it."""
        if isinstance(remedy, Tune):
            return [Command(step=step)] if (step := self.system.levers.get(remedy.lever)) else []
        return self.system.commands(Installed(self.schema, self.system, self._found), remedy)

    def query_for(self, proof: Proof) -> str:
        own = self.system.proofs(Installed(self.schema, self.system, self._found), proof)
        return with_literals(own or pasted.query_for(self.system, proof))

    async def read_version(self, reader: Reader) -> int | None:
        """None where the schema does not record one."""
        if not self.system.version:
            return None
        [row] = await self.rows(reader, "the schema version", f"SELECT ({self.system.version}) AS version")
        return None if row["version"] is None else int(row["version"])

    async def read_problems(self, reader: Reader) -> list[str]:
        trial = self.system.trial
        return [*map(trial.problem, await self.rows(reader, "a sample of the jobs", trial.select))] if trial else []

    async def read_finished(self, reader: Reader, queues: Sequence[str], since: datetime) -> Mapping[str, Finished]:
        """Empty where finished jobs are not kept."""
        if Phase.COMPLETED not in self.system.rows or not queues:
            return {}
        return await finished.read_finished(partial(self.rows, reader), self.system, queues, since)

    async def read_throughput(self, reader: Reader, queue: str, since: datetime, bucket_seconds: int) -> Throughput:
        read = self._for_jobs(reader, "tell what finished when")
        return await finished.read_throughput(read, self.system, queue, since, bucket_seconds)

    async def read_failed_jobs(
        self, reader: Reader, queues: Sequence[str] | None, since: datetime, limit: int, only: Slice | None = None
    ) -> JobPage:
        """Latest first, counting those that will be retried."""
        if gap := self.system.gaps.get(Failures):
            raise gap.as_error()
        return await pages.read_failed_jobs(
            self._for_jobs(reader, "list failed jobs"), self.system, queues, since, limit, only
        )

    async def read_stuck_jobs(
        self, reader: Reader, queues: Sequence[str] | None, stuck: StuckLimits | float, limit: int
    ) -> JobPage:
        """Oldest first. A plain number asks for every job that has run for more seconds than that."""
        return await pages.read_stuck_jobs(
            self._for_jobs(reader, "list running jobs"), self.system, queues, stuck, limit
        )

    async def read_job(
        self, reader: Reader, job_id: str, queue: str | None, *, with_documents: bool
    ) -> Sequence[JobRecord]:
        """More than one where several queues hold that id."""
        read = self._for_jobs(reader, "show a single job")
        return await pages.read_job(read, self.system, job_id, queue, with_documents=with_documents)

    async def list_jobs(self, reader: Reader, wanted: JobFilter) -> Sequence[Job]:
        """In a stable order. Raises `BadArgumentError` for a state that this system has no word for."""
        return await pages.list_jobs(self._for_jobs(reader, "list jobs"), self.system, wanted)

    async def read_job_logs(self, reader: Reader, queue: str, job_id: str, limit: int) -> tuple[Sequence[str], int]:
        """The latest lines, oldest first, and how many there are in all."""
        if not self.system.logs:
            raise pages.cannot("store log lines")
        return await pages.read_job_logs(partial(self.rows, reader), self.system.logs, queue, job_id, limit)

    async def read_flow(self, reader: Reader, queue: str, job_id: str, limit: int) -> Flow:
        """The children of a job that exists, unfinished ones first."""
        if not self.system.flows:
            gap = self.system.gaps.get(BlockedFlows)
            raise gap.as_error() if gap else pages.cannot("make one job wait for others")
        return await flows.read_flow(partial(self.rows, reader), self.system.flows, queue, job_id, limit)

    async def rows(self, reader: Reader, purpose: str, select: str) -> list[Row]:
        if gap := self._gap_in(select):
            raise gap.as_error()
        rows: list[Row] = (await reader.row(query(purpose, f"SELECT {rows_as_json(select)} AS rows")))["rows"]
        return rows

    def _for_jobs(self, reader: Reader, what: str) -> ReadRows:
        if not self.system.rows:
            raise pages.cannot(what)
        return partial(self.rows, reader)

    def _gap_in(self, sql: str) -> Unavailable | None:
        """Known before asking, since row-level security gives no error, and an HTTP endpoint no clear one."""
        layout = SchemaLayout(self.schema)
        for table in sorted(self.schema.tables, key=lambda table: table not in self._required_tables):
            try:
                if re.search(rf"{re.escape(layout.name_of(table))}(?!\w)", sql):
                    self.schema.require_access(table)
            except ReadError as error:
                return replace(Unavailable.because_of(error), is_optional=table not in self._required_tables)
        return None
