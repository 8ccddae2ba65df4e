"""The declaration's columns and rows for one mapped table. A missing time is taken from the nearest that it has."""

from dataclasses import dataclass
from functools import cached_property

from pydantic.alias_generators import to_camel

from queue_doctor.backends.declaration import Columns, IdType, Phase, Recent, Rows
from queue_doctor.backends.reader.stack_traces import without_stack_trace
from queue_doctor.backends.table.columns import INTEGERS, JSONS, NUMBERS, TEXTS, TableColumns, Time
from queue_doctor.backends.table.mapping import Column, TableMapping
from queue_doctor.backends.table.states import TableStates, all_of, any_of
from queue_doctor.db.sql import literal
from queue_doctor.model.failures import NO_ERROR_STORED

WAITING = ("parked", "retrying", "waiting")
NO_TIME = "NULL::timestamptz"
_LEASE_GRACE_SECONDS = 180
"""Whatever takes jobs back is taken to run about once a minute."""
_OWN_LOCKS = "FROM pg_stat_activity WHERE backend_xid"
_ENDS = ("finished_at", "updated_at", "started_at")
_ARRIVALS = ("due_at", "created_at")


@dataclass(frozen=True)
class TableJobs:
    mapping: TableMapping
    source: str
    read: TableColumns
    states: TableStates
    is_claimed_by_row_locks: bool = False
    """Whether a worker shows that it has a job only by keeping its row locked."""

    @cached_property
    def times(self) -> dict[str, Time]:
        given = ((name, column) for name, column in self.read.part if name.endswith("_at") and column)
        return {name: self.read.time(to_camel(name), column) for name, column in given}

    def first_time(self, *names: str) -> str | None:
        times = list(dict.fromkeys(self.times[name].sql for name in names if name in self.times))
        return f"coalesce({', '.join(times)})" if times[1:] else next(iter(times), None)

    @property
    def id_columns(self) -> list[str]:
        return self.read.part.id or ["id"] * ("id" in self.read.table.columns)

    @property
    def id_type(self) -> IdType:
        kind = self.read.type_of(self.id_columns[0]) if len(self.id_columns) == 1 else None
        return IdType.INTEGER if kind in INTEGERS else IdType.UUID if kind == "uuid" else IdType.TEXT

    @property
    def is_running(self) -> str:
        if self.is_claimed_by_row_locks:
            return f"{self.states.where(*WAITING)} AND {self._is_locked}"
        return self.states.where("running")

    @property
    def _is_locked(self) -> str:
        # A row's xmax outlives a rollback, so only an open transaction counts.
        return f"job.xmax = ANY (ARRAY(SELECT backend_xid {_OWN_LOCKS} IS NOT NULL))"

    @property
    def dates_completions(self) -> bool:
        return "completed" in self.states.conditions and self.first_time(*_ENDS) is not None

    @property
    def has_failed(self) -> str | None:
        """None where nothing shows that an unfinished job has failed before."""
        part, signs = self.read.part, []
        if part.error:
            signs.append(f"{self.read.text('error', part.error)} IS NOT NULL")
        elif part.failed_at:
            signs.append(f"{self.times['failed_at'].value} IS NOT NULL")
        if part.attempts:
            # A retry by hand often resets the count and leaves the error.
            under_way = f"(({self.is_running}) IS TRUE)::int" if part.attempts_count == "starts" else "0"
            signs.insert(0, f"{self.read.number('attempts', part.attempts)} > {under_way}")
        tests = [all_of(signs)] * bool(signs) + [self.states.where("retrying")] * ("retrying" in self.states.conditions)
        return f"({any_of(tests)})" if tests else None

    def columns(self, id_type: IdType) -> Columns:
        part, read, mapping = self.read.part, self.read, self.mapping
        name = literal(mapping.queue_name or mapping.table.name)
        queue = f"coalesce({read.text('queue', part.queue)}, {name})" if part.queue else f"{name}::text"
        task = read.text("task", part.task) if part.task else None
        ids = [read.column("id", each) for each in self.id_columns]
        job_id = f"concat_ws('/', {', '.join(ids)})" if ids[1:] else ids[0] if ids else "md5(job::text)"
        started_at, lease_ends_at = self._started_at(), self.first_time("lease_ends_at")
        if part is mapping and mapping.lease_seconds:
            lease_ends_at = f"({started_at} + interval '{mapping.lease_seconds} s')"
        ended_at = self.first_time(*_ENDS, *_ARRIVALS) or NO_TIME
        failed_at = self.first_time("failed_at", *_ENDS)
        # A retry is due after its failure, so a time that is still ahead says nothing of when that was.
        due_at, created_at = (self.first_time(each) or NO_TIME for each in _ARRIVALS)
        due_at = f"greatest({due_at}, {self.first_time('retry_at')})" if part.retry_at else due_at
        last_due_at = f"greatest({created_at}, CASE WHEN {due_at} <= now() THEN {due_at} END)"
        failed_at = f"coalesce({failed_at}, {last_due_at})" if failed_at else last_due_at
        payload, stored = self._payload()
        return Columns(
            id=f"{job_id}::text" if id_type is IdType.TEXT else job_id,
            serial=job_id if self.id_type is IdType.INTEGER and part is mapping else None,
            queue=queue,
            task=task,
            state=self.states.word,
            priority=read.number("priority", part.priority) if part.priority else None,
            attempts=self._attempts(),
            max_attempts=None if part.max_attempts is None else read.number("maxAttempts", part.max_attempts),
            # A job that has been put off for years was set aside, and will kill no more workers.
            silent_starts=f"CASE WHEN {due_at} > now() + interval '1 year' "
            f"THEN 0 ELSE {read.number('resets', part.resets)} END"
            if part.resets
            else None,
            created_at=created_at,
            due_at=due_at,
            started_at=started_at,
            finished_at=self._finished_at(ended_at, failed_at),
            failed_at=failed_at,
            is_blocked=f"({self.states.where('parked')})" if "parked" in self.states.conditions else "false",
            has_failed=self.has_failed or "false",
            error=self._error(part.error) if part.error else f"""'{NO_ERROR_STORED}"' || {task or queue} || '".'""",
            error_label=None if part.error else task or queue,
            whole_error=read.text("error", part.error) if part.error else None,
            error_bytes=f"pg_column_size({read.column('error', part.error.column)})" if part.error else None,
            worker=read.text("worker", part.worker) if part.worker else None,
            heartbeat_at=self.first_time("heartbeat_at", "started_at") if part.heartbeat_at else None,
            heartbeat_seconds=str(mapping.heartbeat_seconds) if part.heartbeat_at else None,
            lease_ends_at=lease_ends_at,
            lease_grace_seconds=str(_LEASE_GRACE_SECONDS) if lease_ends_at else None,
            payload=payload,
            more={"payload_bytes": f"pg_column_size({stored})"} if stored else {},
        )

    def rows(self) -> dict[Phase, Rows]:
        states, rows = self.states, {}
        if not states.conditions.keys().isdisjoint(WAITING):
            is_free = f" AND {self._is_locked} IS NOT TRUE" * self.is_claimed_by_row_locks
            rows = {Phase.WAITING: Rows(states.where(*WAITING) + is_free), Phase.RUNNING: Rows(self.is_running)}
        for phase in (Phase.FAILED, Phase.COMPLETED, Phase.CANCELLED):
            if phase in states.conditions and (phase is not Phase.COMPLETED or self.dates_completions):
                rows[phase] = Rows(states.where(phase), self._recent() if phase is Phase.COMPLETED else None)
        return rows

    @property
    def end(self) -> str:
        """The key of the time by which completed jobs are found."""
        return next(name for name in _ENDS if name in self.times)

    def _recent(self) -> Recent:
        time = self.times[self.end]
        # Some tables fill in their finish time only for a failure, or only for a success.
        return Recent(lambda since: f"({time.stored} >= {time.encoded(since)} OR {self._undated(since)})", time.stored)

    def _undated(self, since: str) -> str:
        others = self.first_time(*(name for name in (*_ENDS, *_ARRIVALS) if name != self.end))
        return f"{self.times[self.end].stored} IS NULL AND {others} >= {since}" if others else "false"

    def _finished_at(self, ended_at: str, failed_at: str) -> str:
        cases = {self.states.where("failed"): failed_at, self.states.where("completed", "cancelled"): ended_at}
        whens = " ".join(f"WHEN {test} THEN {time}" for test, time in cases.items() if test != "false")
        return f"CASE {whens} END" if whens else NO_TIME

    def _started_at(self) -> str:
        if self.is_claimed_by_row_locks:
            # Another role's transaction shows its start only to a member of pg_read_all_stats.
            starts = f"SELECT jsonb_object_agg(backend_xid::text, xact_start) {_OWN_LOCKS} IS NOT NULL"
            return f"(({starts})->>job.xmax::text)::timestamptz"
        start, sign = self.first_time("started_at"), self.first_time("updated_at", "heartbeat_at")
        if start and start == self.first_time("finished_at"):
            start, sign = None, start
        while_running = f"CASE WHEN {self.is_running} THEN {sign} END" if sign else None
        return f"coalesce({start}, {while_running})" if start and sign else start or while_running or NO_TIME

    def _attempts(self) -> str | None:
        part = self.read.part
        if not part.attempts:
            return None
        counted = f"coalesce({self.read.number('attempts', part.attempts)}, 0)"
        if part.attempts_count == "starts":
            return counted
        return f"({counted} + (({any_of([self.is_running, self.states.where('completed')])}) IS TRUE)::int)"

    def _error(self, given: Column) -> str:
        text = self.read.text("error", given)
        if not given.path and self.read.type_of(given.column) == "jsonb":
            stored = self.read.column("error", given.column)
            text = f"coalesce({stored}->>'message', {stored} #>> '{{}}')"
        return without_stack_trace(text)

    def _payload(self) -> tuple[str | None, str | None]:
        """The payload as JSON, and the column that stores it."""
        name = self.read.part.payload
        if not name:
            return None, None
        stored, kind = self.read.column("payload", name), self.read.type_of(name)
        if name in self.read.table.hidden_columns:
            return None, None
        if kind in JSONS:
            return stored, stored
        return f"to_jsonb({stored})" if kind in (*TEXTS, *NUMBERS) else "NULL::jsonb", stored
