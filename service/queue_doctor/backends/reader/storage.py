"""What takes up room in the job table: large values, and finished jobs that are kept for long. Both move slowly."""

from collections.abc import Collection
from dataclasses import replace

from queue_doctor.backends.declaration import Phase, System, long_before
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Pool, Question, Size, sample_ids
from queue_doctor.backends.reader.jobs import LARGE_BYTES, jobs_in, of_job
from queue_doctor.db.sql import bound, epoch, optional_time, time_of
from queue_doctor.model.snapshot import Sections
from queue_doctor.model.storage import SMALLEST_BULKY_BYTES, BulkyJobs, LargeJobs, Leftover, Leftovers

STORED_PHASES = (Phase.WAITING, Phase.RUNNING, Phase.FAILED)
_UNPACKED_PER_QUEUE = 10
_UNPACKED_BYTES = 1_000_000
"""As stored, in all. These few payloads are unpacked, since one that compresses well is no smaller for a worker."""
_LARGEST_UNPACKED_BYTES = 250_000
_SAMPLE_PAGES = 2000


def _ask_sizes(question: Question) -> Ask:
    unpacked = (
        f"SELECT {question.system.unpacked_bytes} "
        f"FROM {of_job(question.system, 'payload', 'large.id', 'large.queue')} AS job"
    )
    # Queues take turns at the allowance.
    select = f"""
        SELECT queue, part, count(*) AS jobs, min(bytes), max(bytes), {sample_ids("bytes DESC, id")} AS ids
        FROM (
            SELECT queue, id, 'error' AS part, error_bytes AS bytes FROM large_jobs
            UNION ALL
            SELECT queue, id, 'payload', greatest(payload_bytes, CASE WHEN is_packed AND turn <= {_UNPACKED_PER_QUEUE}
                AND sum(payload_bytes) OVER (PARTITION BY is_packed ORDER BY turn, queue) <= {_UNPACKED_BYTES}
                THEN ({unpacked}) END)
            FROM (SELECT *, row_number() OVER (PARTITION BY queue, is_packed ORDER BY payload_bytes DESC, id) AS turn
                  FROM large_jobs, LATERAL (
                      SELECT payload_bytes BETWEEN {LARGE_BYTES}
                             AND {_LARGEST_UNPACKED_BYTES} AS is_packed) AS size) AS large
        ) AS sized WHERE bytes >= {SMALLEST_BULKY_BYTES} GROUP BY 1, 2, floor(log(2, bytes))
    """
    return Ask(
        {"sizes": select}, [Pool("large_jobs", STORED_PHASES, "queue id payload_bytes error_bytes", "may_be_large")]
    )


def _parse_sizes(_question: Question, answers: Answers) -> Sections:
    groups = [
        LargeJobs(*(row[name] for name in ("queue", "part", "jobs", "min", "max", "ids"))) for row in answers["sizes"]
    ]
    return {BulkyJobs: BulkyJobs(groups)}


def old_jobs(system: System, now: str, columns: str, queues: Collection[str] | None = None, sample: float = 1) -> str:
    """A SELECT, in brackets, of the system's `OldJobs`. They also have `overdue_since` and `is_deliberate`."""
    old = system.old_jobs
    assert old
    more = {"overdue_since": old.overdue_since, "is_deliberate": old.is_deliberate}
    rows = {
        phase: replace(rows, columns=rows.columns and replace(rows.columns, more=more))
        for phase, rows in system.rows.items()
    }
    system = replace(system, columns=replace(system.columns, more=more), rows=rows)
    native, where = (old.where(now), None) if old.where else (None, f"finished_at < {long_before(now)}")
    return jobs_in(system, old.phase, columns, queues=queues, native=native, where=where, sample=sample)


def sample_share(system: System, pages: int) -> float:
    """The share of the table of finished jobs that a sample of this many pages covers."""
    return min(1, pages / max(1, system.finished_pages))


def _ask_leftovers(question: Question) -> Ask:
    system, share = question.system, sample_share(question.system, _SAMPLE_PAGES)
    if (old := system.old_jobs) and old.phase and not old.where and share == 1:
        # No index and no sample helps, so these come from the scan that the other facts share.
        is_old = f"finished_at < {long_before(bound(question.plan.now))}"
        pool = Pool("old_jobs", [old.phase], "queue finished_at", is_old, size=Size.BACKLOG)
        select = f"SELECT queue, count(*) AS jobs, {epoch('min(finished_at)')} AS oldest_at FROM old_jobs GROUP BY 1"
        return Ask({"old": select}, [pool])
    first, oldest = "finished_at", "min(finished_at)"
    if system.dates_are_looked_up:
        first, oldest = "id", of_job(system, "finished_at", "min(old.id)")
    jobs = old_jobs(system, bound(question.plan.now), f"queue {first} overdue_since is_deliberate", sample=share)
    select = f"""
        SELECT queue, round(count(*) / {share!r}) AS jobs, {share < 1} AS is_estimate, {epoch(oldest)} AS oldest_at,
               {epoch("min(overdue_since)")} AS overdue_since, bool_and(is_deliberate) AS is_deliberate
        FROM {jobs} AS old GROUP BY 1, old.overdue_since IS NULL
    """
    return Ask({"old": select})


def _parse_leftovers(_question: Question, answers: Answers) -> Sections:
    groups = [
        Leftover(
            queue=row["queue"],
            jobs=row["jobs"],
            oldest_at=time_of(row["oldest_at"]),
            is_estimate=bool(row.get("is_estimate")),
            overdue_since=optional_time(row.get("overdue_since")),
            is_deliberate=bool(row.get("is_deliberate")),
        )
        for row in answers["old"]
        if row["oldest_at"]
    ]
    return {Leftovers: Leftovers(groups)}


SIZES = Fact(
    "the sizes of payloads",
    [BulkyJobs],
    _ask_sizes,
    _parse_sizes,
    needs=lambda system: system.columns.payload,
    calls=["pg_column_size"],
    is_slow_moving=True,
)
LEFTOVERS = Fact(
    "the old finished jobs",
    [Leftovers],
    _ask_leftovers,
    _parse_leftovers,
    needs=lambda system: system.old_jobs,
    is_slow_moving=True,
)
