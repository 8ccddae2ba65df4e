"""Reads PGMQ a batch of queues at a time, each through the shared reader and in transactions of its own."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from hashlib import sha256

from queue_doctor.backends.contract import ReadPlan
from queue_doctor.backends.declaration import Phase, Rows, System
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.pgmq import tables
from queue_doctor.backends.pgmq.merging import merged
from queue_doctor.backends.pgmq.messages import declare
from queue_doctor.backends.pgmq.tables import LIVE, META, QueueTables
from queue_doctor.backends.reader.installation import Installation
from queue_doctor.db.catalog import Schema
from queue_doctor.db.endpoint_contract import LONGEST_QUERY
from queue_doctor.db.reader import Reader
from queue_doctor.db.sql import bound, epoch
from queue_doctor.model.errors import ReadError
from queue_doctor.model.job import Job, JobFilter, JobPage, JobRecord, Throughput
from queue_doctor.model.queues import Finished, Queue, Queues, StuckLimits, UnreadQueues
from queue_doctor.model.remedies import Proof, Remedy, Topic
from queue_doctor.model.report import Command
from queue_doctor.model.snapshot import Cause, Section, Sections, Unavailable
from queue_doctor.text import prose

_RATIONED_BATCHES = 2
_RATIONED_GLANCES = 8
_TOO_MANY_FOR_HTTP = (
    "Every PGMQ queue has tables of its own, and the SQL endpoint's limits on a query's length and on requests leave "
    "room for only a few dozen."
)
_LEFT_OUT = Unavailable(
    Cause.FAILED,
    f"Did not read every queue. {_TOO_MANY_FOR_HTTP} Those with old or reread messages came first. "
    "Use a direct connection.",
)


class _Checked(Installation):
    def _gap_in(self, sql: str) -> Unavailable | None:
        """Tables are checked before any SQL names them. Searching it for each of a thousand would take long."""
        return None


class _Batch(_Checked):
    """Queues that are read together."""

    def __init__(self, schema: Schema, queues: Sequence[QueueTables], sections: Collection[type[Section]]) -> None:
        found = {table: schema.tables[table] for queue in queues for table in queue.found_in(schema)}
        own = replace(schema, tables={META: schema.tables[META], **found})
        columns = queues[0].optional_columns(schema) if queues else tables.OPTIONAL_COLUMNS.split()
        super().__init__(own, declare(own, queues, columns), (), sections)
        self.queues, self.names = queues, [queue.name for queue in queues]

    def with_lapsed_claims(self) -> "_Batch":
        """From here on, a message that was read and has become visible again counts as running, as stuck ones must."""
        rows = self.system.rows
        claimed = Rows(f"({rows[Phase.RUNNING].where} OR read_ct > 0 AND vt <= now())")
        self.system = replace(self.system, rows={**rows, Phase.RUNNING: claimed})
        return self

    async def read_sections(self, reader: Reader, plan: ReadPlan) -> Sections:
        """Keeps its slow-moving facts apart from those of other batches."""
        mark = f"{sha256(repr(self.names).encode()).hexdigest()} "
        keys = [key for key in plan.slow_facts if key[0].startswith(mark)]
        own = {(purpose.removeprefix(mark), window): plan.slow_facts[purpose, window] for purpose, window in keys}
        sections = await super().read_sections(reader, replace(plan, slow_facts=own))
        plan.slow_facts.update({(mark + purpose, window): kept for (purpose, window), kept in own.items()})
        return sections

    async def read_job(
        self, reader: Reader, job_id: str, queue: str | None, *, with_documents: bool
    ) -> Sequence[JobRecord]:
        # Given the queues' names, the reader would not look in the archives.
        self.system = replace(self.system, queue_names=None)
        return await super().read_job(reader, job_id, queue, with_documents=with_documents)


class PgmqInstallation(_Checked):
    """Its own `system` declares no queue. It serves what is the same for all."""

    def __init__(
        self, schema: Schema, system: System, required_tables: Collection[str], sections: Collection[type[Section]]
    ) -> None:
        super().__init__(schema, system, required_tables, sections)
        self._queues: Mapping[str, QueueTables] | None = None

    async def read_sections(self, reader: Reader, plan: ReadPlan) -> Sections:
        try:
            queues = await self._list(reader)
        except ReadError as error:
            return dict.fromkeys(self._sections, Unavailable.because_of(error))
        unread = {name: gap for name, queue in queues.items() if (gap := queue.obstacle(self.schema))}
        reads: list[tuple[Sequence[str], Sections]] = []
        if plan.sections - {Queues}:
            readable = [queue for name, queue in queues.items() if name not in unread]
            batches = await self._affordable(reader, plan, readable)
            chosen = {name for batch in batches for name in batch.names}
            unread |= {queue.name: _LEFT_OUT for queue in readable if queue.name not in chosen}
            for batch in batches:
                batch.system = replace(batch.system, share_of_runs=min(1, 2 / len(batches)))
                reads += await self._read_batch(reader, plan, batch, unread)
            plan.forget_old_facts()
        sections, gaps = merged(reads)
        gaps |= {name: dict.fromkeys(self._sections, gap) for name, gap in unread.items()}
        known = Queues({name: Queue(name) for name in sorted(queues)})
        return {**sections, Queues: known, UnreadQueues: UnreadQueues(gaps)}

    async def _read_batch(
        self, reader: Reader, plan: ReadPlan, batch: _Batch, unread: dict[str, Unavailable]
    ) -> list[tuple[Sequence[str], Sections]]:
        """A queue that is locked, or has just been dropped, fails every statement that names it. The others are then
        read again without it."""
        sections = await batch.read_sections(reader, plan)
        if batch.queues and any(isinstance(each, Unavailable) and each.is_failure for each in sections.values()):
            with suppress(ReadError):
                select = tables.locked_or_not(SchemaLayout(self.schema), [*batch.schema.tables])
                locked = {row["name"]: row["is_locked"] for row in await self.rows(reader, "the locks", select)}
                rest = []
                for queue in batch.queues:
                    if any(locked.get(table) for table in queue.found_in(self.schema)):
                        unread[queue.name] = _locked(queue.name)
                    elif LIVE + queue.stem in locked:
                        rest.append(queue)
                if len(rest) < len(batch.queues):
                    return await self._read_batch(reader, plan, self._batch(rest), unread)
        return [(batch.names, sections)]

    async def _affordable(self, reader: Reader, plan: ReadPlan, queues: Sequence[QueueTables]) -> list[_Batch]:
        """Where requests are rationed and the queues are too many, a glance at each decides which are read."""
        batches = self._batches(reader, queues)
        if not reader.transport.is_rate_limited or len(batches) <= _RATIONED_BATCHES:
            return batches or [self._batch([])]
        columns = "read_ct vt"
        since: dict[str, float] = {}
        groups = tables.filled(self.schema, queues, columns, LONGEST_QUERY - 500, 2 * tables.TABLES_AT_ONCE)
        for group in list(groups)[:_RATIONED_GLANCES]:
            select = f"""
                SELECT queue, min(CASE WHEN read_ct > 2 THEN 0 ELSE {epoch("vt")} END) AS since
                FROM {tables.union(self.schema, group, LIVE, columns)}
                WHERE read_ct > 1 OR vt < {bound(plan.now - plan.short_wait)} GROUP BY 1
            """
            with suppress(ReadError):
                since |= {row["queue"]: float(row["since"]) for row in await self.rows(reader, "the queues", select)}
        urgent = sorted(queues, key=lambda queue: since.get(queue.name, float("inf")))
        ranks = {queue.name: rank for rank, queue in enumerate(urgent)}
        return sorted(self._batches(reader, urgent), key=lambda batch: ranks[batch.names[0]])[:1]

    async def _list(self, reader: Reader) -> Mapping[str, QueueTables]:
        if self._queues is None:
            self.schema.require_access(META)
            rows = await self.rows(reader, "the list of queues", tables.listing(SchemaLayout(self.schema)))
            # One that was created a moment ago is not in the catalog as it was read.
            self._queues = {row["name"]: QueueTables(**row) for row in rows if LIVE + row["stem"] in self.schema.tables}
        return self._queues

    def _batch(self, queues: Sequence[QueueTables]) -> _Batch:
        return _Batch(self.schema, queues, self._sections)

    def _batches(self, reader: Reader, queues: Sequence[QueueTables]) -> list[_Batch]:
        return [*map(self._batch, tables.batches(self.schema, queues, is_short=reader.transport.is_rate_limited))]

    async def _for_tool(self, reader: Reader, names: Collection[str] | None) -> list[_Batch]:
        """Passes over the queues that cannot be read, which a tool learns of from `UnreadQueues`, unless all are."""
        wanted = [queue for name, queue in (await self._list(reader)).items() if names is None or name in names]
        gaps = [queue.obstacle(self.schema) for queue in wanted]
        if gaps and gaps[0] and all(gaps):
            raise gaps[0].as_error()
        batches = self._batches(reader, [queue for queue, gap in zip(wanted, gaps, strict=True) if not gap])
        if reader.transport.is_rate_limited and len(batches) > _RATIONED_GLANCES:
            raise ReadError(f"{_TOO_MANY_FOR_HTTP} Name a queue, or use a direct connection.")
        return batches or [self._batch([])]

    def _alone(self, queue: str | None) -> _Batch:
        """What a person pastes names only the tables of the queue that it is about."""
        return self._batch([each for name, each in (self._queues or {}).items() if name == queue])

    def commands_for(self, remedy: Remedy) -> Sequence[Command]:
        return self._alone(getattr(remedy, "queue", None)).commands_for(remedy)

    def query_for(self, proof: Proof) -> str:
        batch = self._alone(proof.queue)
        return (batch.with_lapsed_claims() if proof.topic is Topic.ACTIVE else batch).query_for(proof)

    async def read_problems(self, reader: Reader) -> list[str]:
        gaps = [gap for queue in (await self._list(reader)).values() if (gap := queue.obstacle(self.schema))]
        return [f"{prose.plural(len(gaps), 'queue')} cannot be read. {gaps[0].reason}"] if gaps else []

    async def read_finished(self, reader: Reader, queues: Sequence[str], since: datetime) -> Mapping[str, Finished]:
        finished: dict[str, Finished] = {}
        for batch in await self._for_tool(reader, queues):
            finished |= await batch.read_finished(reader, batch.names, since)
        return finished

    async def read_throughput(self, reader: Reader, queue: str, since: datetime, bucket_seconds: int) -> Throughput:
        [batch] = await self._for_tool(reader, [queue])
        return await batch.read_throughput(reader, queue, since, bucket_seconds)

    async def read_stuck_jobs(
        self, reader: Reader, queues: Sequence[str] | None, stuck: StuckLimits | float, limit: int
    ) -> JobPage:
        batches = await self._for_tool(reader, queues)
        pages = [await batch.with_lapsed_claims().read_stuck_jobs(reader, None, stuck, limit) for batch in batches]
        jobs = [job for page in pages for job in page.jobs]
        jobs.sort(key=lambda job: at.timestamp() if (at := job.started_at or job.lease_ends_at) else 0)
        return JobPage(jobs[:limit], sum(page.total for page in pages))

    async def read_job(
        self, reader: Reader, job_id: str, queue: str | None, *, with_documents: bool
    ) -> Sequence[JobRecord]:
        records: list[JobRecord] = []
        for batch in await self._for_tool(reader, None if queue is None else [queue]):
            records += await batch.read_job(reader, job_id, None, with_documents=with_documents and not records)
        return records

    async def list_jobs(self, reader: Reader, wanted: JobFilter) -> Sequence[Job]:
        """One batch's messages follow another's."""
        batches, end = await self._for_tool(reader, wanted.queues), wanted.offset + wanted.limit
        if len(batches) == 1:
            return await batches[0].list_jobs(reader, replace(wanted, queues=None))
        jobs: list[Job] = []
        for batch in batches:
            if len(jobs) < end:
                jobs += await batch.list_jobs(reader, replace(wanted, queues=None, offset=0, limit=end - len(jobs)))
        return jobs[wanted.offset :]


def _locked(queue: str) -> Unavailable:
    why = "another session holds or awaits an exclusive lock on one of its tables. Its consumers wait for it too."
    return Unavailable(Cause.FAILED, f"Could not read {prose.name(queue)}: {why}")
