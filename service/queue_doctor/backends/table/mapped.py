"""A job table that a mapping describes, as a queue system of its own."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import Capability, HelpfulIndex, Refusal, Trial
from queue_doctor.backends.declaration import NONE_KEPT, Columns, IdType, Listing, OldJobs, Phase, Rows, System
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.installation import Installation
from queue_doctor.backends.reader.jobs import null_for
from queue_doctor.backends.table import misfits
from queue_doctor.backends.table.columns import JSONS, TEXTS, MappingError, TableColumns, candidates
from queue_doctor.backends.table.jobs import WAITING, TableJobs
from queue_doctor.backends.table.mapping import TableMapping
from queue_doctor.backends.table.remedies import commands_for
from queue_doctor.backends.table.states import TableStates
from queue_doctor.db.catalog import Schema, Table
from queue_doctor.db.sql import Row, identifier
from queue_doctor.model.failures import Failures
from queue_doctor.model.queues import Redeliveries, Retention
from queue_doctor.model.runs import Runs
from queue_doctor.model.slices import DueTasks
from queue_doctor.model.snapshot import Cause, Section, Unavailable
from queue_doctor.model.storage import BulkyJobs, Leftovers
from queue_doctor.model.traffic import Traffic
from queue_doctor.text import prose

_SAMPLE_PAGES = 200
_PAGES_PER_SECOND = 40_000
_WORTH_AN_INDEX_PAGES = 1000
_INDEX_SUFFIX = "_queue_doctor"


class MappedTable(Backend):
    name = "table"
    title = "Home-made table"
    usual_schema = ""
    verified_against = "tables of many shapes, with workers that the tests write"
    limitations: Sequence[str] = (
        "Only a job's latest error is read. Failures are counted once per job, and one that then succeeded is not.",
        "Schedules, pauses and workers are not read, so a queue that is paused in the application looks stopped.",
    )
    is_named_after_its_schema = False

    def __init__(self, mapping: TableMapping) -> None:
        self.mapping, self.job_table = mapping, mapping.table.name
        parts = [part for part, _ in mapping.parts()]
        # The block's own messages name a missing column better.
        self.required_columns = {part.table.name: "" for part in parts}
        self.payload_columns = [part.payload for part in parts if part.payload]
        self.gaps = _gaps(mapping)
        super().__init__()

    @property
    def label(self) -> str:
        return self.job_table

    def looks_like(self, schema: Schema) -> bool:
        return schema.name == self.mapping.table.schema and all(name in schema.tables for name in self.tables)

    def recognise(self, schema: Schema) -> Installation | Refusal | None:
        try:
            return super().recognise(schema)
        except MappingError as error:
            return Refusal(self.title, str(error))

    def describe(self, schema: Schema) -> System:
        try:
            return self._system(schema)
        except MappingError:
            # Before any database is seen, a block is asked only which sections it could fill.
            if schema.tables[self.job_table].columns:
                raise
            return self._system(schema, TableMapping.model_validate({"table": self.mapping.table}))

    def columns_of(self, jobs: TableJobs, id_type: IdType) -> Columns:
        """A built-in mapping adds here what no block can say."""
        return jobs.columns(id_type)

    def _system(self, schema: Schema, stand_in: TableMapping | None = None) -> System:
        live, *others = tables = _tables(stand_in or self.mapping, schema)
        if live.states.conditions.keys().isdisjoint(WAITING):
            raise live.read.mistake("states", "it does not say which rows are waiting.")
        # Two tables number their rows apart, unless both ids are of one type and so are taken to be carried over.
        id_type = live.id_type if all(each.id_type is live.id_type for each in others) else IdType.TEXT
        columns, *elsewhere = _alike([self.columns_of(each, id_type) for each in tables])
        rows = {Phase.FAILED: NONE_KEPT, **live.rows()}
        if live.states.unmatched:
            rows[Phase.STRAY] = Rows(live.states.unmatched)
        for each, own in zip(others, elsewhere, strict=True):
            strays = {Phase.ARCHIVED_STRAY: Rows(each.states.unmatched)} if each.states.unmatched else {}
            rows |= {
                phase: replace(some, source=each.source, columns=own) for phase, some in (each.rows() | strays).items()
            }
        finished = next((each for each in tables if each.dates_completions), None)
        table, kept = live.read.table, [phase for phase in (Phase.COMPLETED, Phase.FAILED) if phase in rows]
        index = _helpful_index(live, SchemaLayout(schema)) if finished is live else None
        payload_type = live.read.type_of(live.read.part.payload or "")
        values = [str(value) for each in tables for value in each.states.values()]
        return System(
            dialect=self.title,
            capabilities=[_liveness(columns, live)],
            gaps={kind: Unavailable(Cause.UNSUPPORTED, reason) for kind, reason in self.gaps.items()},
            source=live.source,
            only=live.states.only,
            columns=columns,
            id_type=id_type,
            rows=rows,
            states=_listings(live),
            is_indexed=False,
            scan_seconds=0 if _has_helpful_index(table) else table.pages / _PAGES_PER_SECOND,
            scans_finished_jobs=finished is live and not _has_helpful_index(table),
            finished_pages=finished.read.table.pages if finished else 0,
            helpful_index=index,
            # A queue whose jobs have all finished may have no row left in the job table.
            queues=" UNION ".join(
                _sampled(each, str(own.queue)) if each.read.part.queue else f"SELECT {own.queue} AS name"
                for each, own in zip(tables, [columns, *elsewhere], strict=True)
            ),
            trial=_trial(live),
            shares_workers=self.mapping.queue is not None and self.mapping.queue == self.mapping.task,
            may_delete_successes=True,
            may_clear_starts=True,
            kept_since=lambda _queue: _kept_since(finished),
            old_jobs=OldJobs(phase=kept[0]),
            why_no_payload=None if payload_type in (*JSONS, *TEXTS) and columns.payload else _why_no_payload(live),
            payload_is_unchecked=payload_type == "json" or bool(others),
            read_payload=_unquoted if payload_type in TEXTS else str,
            extras=[misfits.TIMES, misfits.strays(values, has_state_column=bool(self.mapping.state))],
            commands=partial(commands_for, live),
            proofs=misfits.query_for,
        )


def _tables(mapping: TableMapping, schema: Schema) -> list[TableJobs]:
    tables = []
    for part, states in mapping.parts():
        table = schema.tables[part.table.name]
        read = TableColumns(part, table, part.zone or mapping.zone)
        sees_locks = schema.shows_sessions and not table.is_view and not table.hidden_columns
        is_locked = part is mapping and "running" not in states and sees_locks
        source = f"{SchemaLayout(schema).name_of(part.table.name)} AS job"
        tables.append(TableJobs(mapping, source, read, TableStates(read, states), is_locked))
    return tables


def _alike(columns: list[Columns]) -> list[Columns]:
    """The reader goes by the job table's columns, so they must name whatever a second table records."""
    live, *others = columns
    missing: dict[str, Any] = {
        each.name: null_for(each.name)
        for each in fields(Columns)
        if getattr(live, each.name) is None and any(getattr(other, each.name) for other in others)
    }
    alike = [replace(live, **missing), *others]
    if others and alike[0].payload:
        # Their payloads meet in one UNION.
        return [replace(each, payload=f"to_json({each.payload or 'NULL::text'})") for each in alike]
    return alike


def _gaps(mapping: TableMapping) -> Mapping[type[Section], str]:
    """Why each section is missing that a fuller block would give."""
    parts = mapping.parts()
    keeps_failed = any("failed" in states for _, states in parts)
    retries = mapping.attempts or mapping.error or mapping.failed_at or mapping.states.retrying
    dates_completed = any(
        "completed" in states and (part.finished_at or part.updated_at or part.started_at) for part, states in parts
    )
    is_dated = any(any(part.times()) for part, _ in parts)
    no_completions = "Its completed jobs are not kept, or have no time of their own, so"
    reasons: dict[type[Section], str | bool] = {
        Failures: "It keeps no failed jobs, errors or attempts, so a failure leaves no trace."
        if not (keeps_failed or retries)
        else not is_dated and "It has no times, so a failure of today looks like one of last year.",
        Retention: not keeps_failed and "It keeps no failed jobs.",
        Runs: not dates_completed and f"{no_completions} arrivals and starts per job are unknown.",
        Traffic: not dates_completed and f"{no_completions} a backlog's growth takes two readings.",
        Leftovers: not (dates_completed or (keeps_failed and is_dated)) and "It keeps no finished jobs with a time.",
        Redeliveries: not mapping.resets and "It does not count how often a job was taken back from a dead worker.",
        BulkyJobs: not mapping.payload and "Its block names no payload.",
        DueTasks: not mapping.task and "Its block names no task.",
    }
    return {kind: reason for kind, reason in reasons.items() if isinstance(reason, str)}


def _listings(live: TableJobs) -> dict[str, Listing]:
    """The table's own words for states. One that is also a common word keeps its common meaning."""
    name, states = live.read.part.state or "", live.states
    column = live.read.column("state", name) if name else ""
    own = {str(value).lower(): f"{column} = {live.read.value('state', name, value)}" for value in states.values()}
    common = ("waiting", "delayed", "blocked", "retrying", "active", "failed", "completed", "cancelled", "prioritized")
    tests = {word: test for word, test in own.items() if word not in common}
    if "completed" in states.conditions and not live.dates_completions:
        tests["completed"] = states.where("completed")
    return {word: Listing(None, test) for word, test in (tests | {"stray": states.unmatched or "false"}).items()}


def _sampled(live: TableJobs, column: str, where: str = "true") -> str:
    """A SELECT of the values that a column has in a small sample of the jobs, as `name`."""
    table, jobs = live.read.table, live.source
    if table.pages > _SAMPLE_PAGES:
        jobs += f" TABLESAMPLE SYSTEM ({100 * _SAMPLE_PAGES / table.pages!r}) REPEATABLE (0)"
    some = (
        f"SELECT {column} AS name, {where} AS is_wanted FROM {jobs} "
        f"WHERE {live.states.only} LIMIT {100 * _SAMPLE_PAGES}"
    )
    return f"SELECT DISTINCT name FROM ({some}) AS job WHERE is_wanted"


def _trial(live: TableJobs) -> Trial | None:
    """Looks for rows that match no state, since a value that is misspelt in a block leaves no other trace."""
    known = [str(value) for value in live.states.values()]

    def problem(row: Row) -> str:
        if not live.read.part.state:
            return str(live.read.mistake("states", "some rows match none of them."))
        value = prose.key(row["name"])
        return str(live.read.mistake("states", f'rows with "{value}" match none of them.{candidates(value, known)}'))

    strays = live.states.unmatched and _sampled(live, live.states.word, live.states.unmatched)
    return Trial(f"{strays} ORDER BY 1 LIMIT 5", problem) if strays else None


def _kept_since(finished: TableJobs | None) -> str:
    """Goes by the first completed jobs in the order of their ids, since no index may lead to the earliest."""
    if not finished:
        return "NULL::timestamptz"
    ids = ", ".join(finished.read.column("id", name) for name in finished.id_columns)
    first = (
        f"SELECT {finished.times[finished.end].sql} AS at FROM {finished.source} "
        f"WHERE {finished.states.where('completed')}{f' ORDER BY {ids}' * bool(ids)} LIMIT 200"
    )
    return f"(SELECT min(at) FROM ({first}) AS first)"


def _liveness(columns: Columns, live: TableJobs) -> Capability:
    if_not = "Workers leave no heartbeat or lease, so stuck jobs go by age."
    if "running" not in live.states.conditions:
        if_not = (
            "No state is running, so a job counts as running only while a transaction on the primary locks its row."
        )
    is_known = bool(columns.heartbeat_at or columns.lease_ends_at)
    return Capability.of("heartbeats", is_known, "A dead worker is told by its heartbeat or its lease.", if_not)


def _has_helpful_index(table: Table) -> bool:
    return any(name.endswith(_INDEX_SUFFIX) for name in table.indexes)


def _helpful_index(live: TableJobs, layout: SchemaLayout) -> HelpfulIndex | None:
    table, part = live.read.table, live.read.part
    if table.is_view or table.pages < _WORTH_AN_INDEX_PAGES or _has_helpful_index(table):
        return None
    telling = (name for condition in live.states.conditions["completed"] for name in condition)
    keys = ", ".join(map(identifier, dict.fromkeys([*telling, getattr(part, live.end).column])))
    name = identifier(part.table.name.encode()[:48].decode(errors="ignore") + _INDEX_SUFFIX)
    return HelpfulIndex(
        f"CREATE INDEX CONCURRENTLY {name} ON {layout.name_of(part.table.name)} ({keys});",
        "Each diagnosis scans the job table, unless an index of yours begins with these columns. With this one, it "
        "reads only the unfinished and the recent jobs. The workers then have one more index to write.",
    )


def _why_no_payload(live: TableJobs) -> str:
    name = live.read.part.payload
    if not name:
        return "the table's block names no payload"
    return "the role may not read it" if name in live.read.table.hidden_columns else "it is not stored as JSON or text"


def _unquoted(quoted: str) -> str:
    """JSON that was stored as text is shown as JSON, so that its fields are masked by their names."""
    text = json.loads(quoted)
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), dict | list):
            return str(text)
    return quoted
