"""Single jobs, for the tools that list them or show one."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from queue_doctor.backends.declaration import NONE_KEPT, IdType, Listing, Phase, System
from queue_doctor.backends.reader.errors import FAILURE_PHASES, failed_since
from queue_doctor.backends.reader.fact import ReadRows, error_of, seconds_between
from queue_doctor.backends.reader.jobs import TRIED, jobs_in, names_in, rows_of
from queue_doctor.backends.reader.running import declared, is_stuck
from queue_doctor.backends.reader.slices import in_slice
from queue_doctor.db.sql import Row, bound, digest_of, epoch, optional_time, rows_as_json
from queue_doctor.model.errors import BadArgumentError, UnsupportedError
from queue_doctor.model.job import Document, Job, JobFilter, JobPage, JobRecord
from queue_doctor.model.queues import StuckLimits
from queue_doctor.model.slices import Slice
from queue_doctor.text import prose
from queue_doctor.text.identifiers import digest_in
from queue_doctor.triage.fingerprint import READ_CHARACTERS

_LARGEST_DOCUMENT_CHARACTERS = 100_000
_LONGEST_LOG_LINE = 4000
_MOST_HOMONYMS = 10
"""With more jobs of one id than this, their documents stay in the database."""
_AMBIGUOUS = "many queues have a job with this id, so give the queue too"
_PLAIN = (
    "origin_queue state task attempts max_attempts priority key dead_letter worker expiry_seconds heartbeat_seconds"
)
_TIMES = "created_at due_at started_at finished_at failed_at heartbeat_at lease_ends_at"
_DOCUMENTS = ("payload", "output", "options", "progress")
_ONLY_IF = {
    **dict.fromkeys(("heartbeat_at", "lease_ends_at"), "is_running"),
    **dict.fromkeys(("error", "error_label"), "has_error"),
    "failed_at": "has_error OR is_failed OR (is_waiting OR is_running) AND has_failed",
}


@dataclass(frozen=True)
class _Page:
    """Chooses jobs by their keys alone, so that only their own errors and payloads are unpacked."""

    system: System
    phases: Sequence[Phase] | None
    """None for every job that has a row."""
    order: str
    queues: Sequence[str] | None = None
    since: str | None = None
    where: str | None = None
    native: str | None = None

    @property
    def _apart(self) -> list[Phase]:
        return [phase for phase, rows in self.system.rows.items() if rows.source or phase is Phase.DELETED]

    def _sources(self) -> list[Sequence[Phase] | None]:
        """The phases to read from each source, the system's own first."""
        apart = self._apart
        if self.phases is None:
            return [None, *([phase] for phase in apart if self.system.rows[phase].source and not self.native)]
        own = [phase for phase in self.phases if phase not in apart and rows_of(self.system, phase)]
        return [some for some in (own, *([phase] for phase in self.phases if phase in apart)) if some]

    async def read(
        self, read: ReadRows, purpose: str, window: str, more: Sequence[str] = (), total: str = "0"
    ) -> list[Row]:
        """`window` is a LIMIT and an OFFSET. `more` names documents, or the headline."""
        system, keys = self.system, " ".join(dict.fromkeys(["queue", "id", *names_in(self.system, self.order)]))
        chosen, parts = [], []
        for number, phases in enumerate(self._sources()):
            jobs = jobs_in(
                system, phases, keys, queues=self.queues, since=self.since, where=self.where, native=self.native
            )
            chosen.append(f"SELECT {number} AS source, * FROM {jobs} AS job")
            own = phases if phases and phases[0] in self._apart else None
            parts.append(f"{rows_as_json(self._in_full(number, own, more))} AS part_{number}")
        order = f"{self.order}, queue, id"
        select = f"""
            WITH page AS MATERIALIZED (
                SELECT source, queue, id, total, row_number() OVER (ORDER BY {order}) AS place FROM (
                    SELECT *, {total} AS total FROM ({" UNION ALL ".join(chosen)}) AS job
                    ORDER BY {order} {window}) AS job)
            SELECT {", ".join(parts)}
        """
        [row] = await read(purpose, select)
        return sorted((job for part in row.values() for job in part), key=lambda job: job["place"])

    def _in_full(self, number: int, phases: Sequence[Phase] | None, more: Sequence[str]) -> str:
        names = declared(self.system, " ".join([_PLAIN, _TIMES, "error error_label", *more]))
        # A second source may record far less, and an HTTP endpoint takes only short statements.
        if own := phases and self.system.rows[phases[0]].columns:
            names = [name for name in names if getattr(own, name) or name in ("state", "attempts", "error")]
        columns = []
        for name in names:
            value = (
                epoch(name) if name.endswith("_at") else f"left(error, {READ_CHARACTERS})" if name == "error" else name
            )
            if name in _DOCUMENTS:
                is_few = f"(SELECT count(*) FROM page) <= {_MOST_HOMONYMS}"
                columns.append(f"CASE WHEN {is_few} THEN length({name}::text) END AS {name}_characters")
                value = (
                    f"CASE WHEN {is_few} AND length({name}::text) <= {_LARGEST_DOCUMENT_CHARACTERS} "
                    f"THEN {name}::text END"
                )
            columns.append(
                f"CASE WHEN {_ONLY_IF[name]} THEN {value} END AS {name}" if name in _ONLY_IF else f"{value} AS {name}"
            )
        jobs = jobs_in(
            self.system,
            phases,
            " ".join(["queue id is_waiting is_running is_failed has_error has_failed", *names]),
            since=self.since,
        )
        return f"""
            SELECT source, queue, id::text, total, place, is_failed, {", ".join(columns)}
            FROM page JOIN {jobs} AS job USING (queue, id) WHERE source = {number}
        """

    async def first(self, read: ReadRows, purpose: str, limit: int, more: Sequence[str] = ()) -> JobPage:
        rows = await self.read(read, purpose, f"LIMIT {limit}", more, "count(*) OVER ()")
        return JobPage([self.job_of(row) for row in rows], rows[0]["total"] if rows else 0)

    def job_of(self, row: Row) -> Job:
        times = {name: optional_time(row.get(name)) for name in _TIMES.split()}
        times["due_at"] = times["due_at"] or times["created_at"]
        # The last failure may move the due time ahead like any other, to a run that will never come.
        if row["is_failed"] and times["due_at"] and times["due_at"] > (times["finished_at"] or times["due_at"]):
            times["due_at"] = None
        limit = row.get("max_attempts")
        return Job(
            id=row["id"],
            # A dead letter is shown in the queue that holds it, unless only the one that it came from was asked for.
            queue=row["queue"] if self.queues is None or row["queue"] in self.queues else row["origin_queue"],
            state=row["state"],
            attempts=row.get("attempts"),
            retry_limit=None if limit is None else max(0, int(limit) - 1),
            expiry_seconds=row.get("expiry_seconds"),
            heartbeat_seconds=row.get("heartbeat_seconds")
            if row.get("heartbeat_at") or row.get("expiry_seconds")
            else None,
            worker=row.get("worker"),
            error=error_of(row),
            name=row.get("task"),
            headline=self.system.read_headline(row["headline"]) if row.get("headline") else None,
            **times,
        )


async def read_failed_jobs(
    read: ReadRows, system: System, queues: Sequence[str] | None, since: datetime, limit: int, only: Slice | None
) -> JobPage:
    # A job that has been deleted has left nothing to tell its slice by.
    phases, where = (TRIED, f" AND {in_slice(system, only)}") if only else (FAILURE_PHASES, "")
    page = _Page(system, phases, "failed_at DESC", queues, bound(since), failed_since(bound(since)) + where)
    return await page.first(read, "the failed jobs", limit)


async def read_stuck_jobs(
    read: ReadRows, system: System, queues: Sequence[str] | None, stuck: StuckLimits | float, limit: int
) -> JobPage:
    where = None
    if isinstance(stuck, StuckLimits):
        where = is_stuck(system, stuck, "now()")
    elif system.columns.started_at:
        where = f"{seconds_between('started_at', 'now()')} > {float(stuck)!r}"
    elif stuck > 0:
        raise UnsupportedError(
            f"{system.dialect} does not record when a job was taken. Leave out olderThanSeconds for those past their "
            "timeout, or pass 0 for all that are running."
        )
    page = _Page(system, [Phase.RUNNING], declared(system, "started_at lease_ends_at")[0], queues, where=where)
    return await page.first(read, "the running jobs", limit, ["headline"])


async def list_jobs(read: ReadRows, system: System, wanted: JobFilter) -> Sequence[Job]:
    listing, tests = _listing(system, wanted.state), []
    if wanted.name_contains is not None:
        tests.append(
            f"strpos(lower({'task' if system.columns.task else 'queue'}), lower({bound(wanted.name_contains)})) > 0"
        )
    if wanted.reason_contains is not None:
        tests.append(
            f"CASE WHEN has_error THEN strpos(lower(whole_error), lower({bound(wanted.reason_contains)})) > 0 END"
        )
    if wanted.only:
        tests.append(in_slice(system, wanted.only))
    if wanted.queues is None and system.internal_prefix:
        tests.append(f"NOT starts_with(queue, {bound(system.internal_prefix)})")
    newest = "id DESC" if system.id_type is IdType.INTEGER else "created_at DESC"
    is_split = listing.phases is None and any(rows.source for rows in system.rows.values())
    phases = [listing.phases] if isinstance(listing.phases, Phase) else listing.phases
    order = listing.order or f"{'source, ' * is_split}{newest}"
    page = _Page(system, phases, order, wanted.queues, where=" AND ".join(tests), native=listing.where)
    window = f"LIMIT {wanted.limit} OFFSET {wanted.offset}"
    return [page.job_of(row) for row in await page.read(read, "the jobs", window, ["headline"] * wanted.with_headlines)]


def _listing(system: System, state: str | None) -> Listing:
    job = system.columns
    is_due = f"coalesce({job.due_at} <= now(), true) AND ({job.is_blocked}) IS NOT TRUE"
    listings = {
        "waiting": Listing(Phase.WAITING, is_due),
        "prioritized": Listing(Phase.WAITING, f"{is_due} AND {job.priority or 0} <> 0"),
        "delayed": Listing(Phase.WAITING, f"{job.due_at} > now()"),
        "blocked": Listing(Phase.WAITING, job.is_blocked),
        "retrying": Listing(Phase.WAITING, job.has_failed),
        "active": Listing(Phase.RUNNING),
        **{
            str(each): Listing(each) for each in (Phase.COMPLETED, Phase.FAILED, Phase.CANCELLED) if each in system.rows
        },
        **system.states,
    }
    # The words that findings and queue_overview use for them.
    listings = {"running": listings["active"], "deferred": listings["delayed"], **listings}
    if (state == Phase.COMPLETED and state not in listings) or (
        state == Phase.FAILED and system.rows[Phase.FAILED] is NONE_KEPT
    ):
        raise cannot(f"keep {state} jobs")
    if state is not None and state not in listings:
        raise BadArgumentError(
            f'{system.dialect} has no state "{prose.name(state)}". It has {prose.listing(listings)}.'
        )
    return listings.get(state or "", Listing(None))


async def read_job(
    read: ReadRows, system: System, job_id: str, queue: str | None, *, with_documents: bool
) -> Sequence[JobRecord]:
    if (stored := system.id_type.stored(job_id)) is None:
        return []
    digest = digest_in(job_id) if system.id_type is IdType.TEXT else None
    where = f"{digest_of('id')} = {bound(digest)}" if digest else f"id = {bound(stored)}::{system.id_type.sql}"
    # Where the primary key begins with the queue, naming every queue turns a scan into one probe for each.
    named = f"{system.columns.queue} = ANY (ARRAY({system.queue_names}))" if system.queue_names and not queue else None
    page = _Page(system, None, "source", [queue] if queue else None, where=where, native=named)
    rows = await page.read(read, "the job", "", [*_DOCUMENTS, "headline"] if with_documents else [])
    withheld = _AMBIGUOUS if len(rows) > _MOST_HOMONYMS else None

    def document(row: Row, name: str) -> Document | None:
        if not with_documents or (name in ("options", "progress") and name not in row):
            return None
        text = system.read_payload(row[name]) if name == "payload" and row.get(name) else row.get(name)
        why = withheld or (system.why_no_payload if name == "payload" else None)
        return Document(text, row.get(f"{name}_characters") or 0, why)

    # A job that is in two sources, as after an archiving that lost a race, counts in the first. An id can also be used
    # again once its job has been archived, and then means the newer job.
    by_claim = sorted(rows, key=lambda row: (-row["source"], float(row.get("created_at") or 0)))
    meant = {row["queue"]: row for row in by_claim}
    return [
        JobRecord(
            job=page.job_of(row),
            priority=row.get("priority"),
            singleton_key=row.get("key"),
            dead_letter=row.get("dead_letter"),
            **{name: document(row, name) for name in _DOCUMENTS},
        )
        for row in rows
        if row is meant[row["queue"]]
    ]


async def read_job_logs(read: ReadRows, logs: str, queue: str, job_id: str, limit: int) -> tuple[Sequence[str], int]:
    select = f"""
        SELECT left(line, {_LONGEST_LOG_LINE}) AS line, number FROM ({logs}) AS log
        WHERE queue = {bound(queue)} AND id = {bound(job_id)} ORDER BY number DESC LIMIT {limit}
    """
    rows = await read("the job's log", select)
    # The oldest lines may have been deleted, which leaves the numbers of the rest.
    return [row["line"] for row in reversed(rows)], rows[0]["number"] + 1 if rows else 0


def cannot(what: str) -> UnsupportedError:
    return UnsupportedError(f"This queue system does not {what}.")
