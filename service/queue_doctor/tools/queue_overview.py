from collections.abc import Mapping
from dataclasses import dataclass

from queue_doctor.diagnosis.sources import Source
from queue_doctor.model.errors import ReadError
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.model.queues import ActiveJobs, Counts, Finished, JobCounts, Queue, Queues, queues_missing_from
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.wire import Output, Time
from queue_doctor.rules.shared.stuck import find_stuck
from queue_doctor.tools.arguments import Limit, Offset, WindowArguments
from queue_doctor.tools.fitting import largest_that_fits, left_out
from queue_doctor.tools.listing import Listing, gather
from queue_doctor.tools.tool import Context, tool


class OverviewArguments(WindowArguments):
    limit: Limit = 50
    offset: Offset = 0


class StateCounts(Output):
    """Retained jobs by state. Null means that it could not be counted."""

    waiting: int | None
    """Due, and never tried. In a log, what its slowest consumer group has not read."""
    deferred: int | None
    blocked: int | None
    """Waiting for another job."""
    retrying: int | None
    active: int | None
    failed: int | None
    completed: int | None
    cancelled: int | None


class QueueSettings(Output):
    policy: str | None
    expiry_seconds: int | None
    heartbeat_seconds: int | None
    retry_limit: int | None
    retry_delay_seconds: int | None
    retry_backoff: bool | None
    waiting_retention_seconds: int | None
    finished_retention_seconds: int | None
    """Null where there is no such limit."""
    dead_letter: str | None
    paused_at: Time | None


class QueueSummary(Output):
    source: str
    queue: str
    counts: StateCounts
    completed_is_estimate: bool
    """If so, the completed and cancelled counts come from a sample of a large table. The rest are exact."""
    delayed: int | None
    """Not yet due: the deferred jobs, and the retries that are still in backoff."""
    paused: bool | None
    failed_in_window: int | None
    completed_in_window: int | None
    stuck: int | None
    oldest_wait_seconds: int | None
    """Since the longest-waiting job became due. Null where none is due."""
    settings: QueueSettings | None


class Overview(Listing):
    queues: list[QueueSummary]
    next_offset: int | None
    """Null on the last page."""


@dataclass(frozen=True)
class _Entry:
    source: Source
    snapshot: Snapshot
    queue: str
    counts: Counts
    stuck: int | None


@tool("Queue overview", route="queues")
async def queue_overview(context: Context, arguments: OverviewArguments) -> Overview:
    """Every queue's exact name, with its jobs by state, stuck jobs, the longest wait, and its expiry, retention and
    retry settings. `counts` covers all the jobs that are still kept, whatever the window. Queues with stuck jobs or
    recent failures come first."""
    gathering = await gather(context, arguments, (Queues, JobCounts, ActiveJobs), arguments.window)
    entries: list[_Entry] = []
    for source, snapshot in gathering.snapshots:
        with gathering.reading(source):
            counts = snapshot[JobCounts].by_queue
            stuck = find_stuck(snapshot, context.doctor.tuning) if snapshot.get(ActiveJobs) else None
            unread = queues_missing_from(snapshot, JobCounts, ActiveJobs)
            for name in (name for name in gathering.view.queues_in(snapshot) if name not in unread):
                stuck_jobs = None if stuck is None else sum(cohort.count for cohort in stuck.get(name, ()))
                entries.append(_Entry(source, snapshot, name, counts.get(name, Counts()), stuck_jobs))
    gathering.require_a_read()
    entries.sort(
        key=lambda entry: (-(entry.stuck or 0), -entry.counts.failed_in_window, entry.source.name, entry.queue)
    )
    page = entries[arguments.offset :][: context.cap(arguments.limit)]

    finished: dict[str, Mapping[str, Finished]] = {}
    for source, snapshot in gathering.snapshots:
        with gathering.reading(source):
            if names := [entry.queue for entry in page if entry.source is source]:
                finished[source.name] = await source.installation.read_finished(
                    source.reader, names, snapshot.window_start
                )
            if snapshot.get(JobCounts) and snapshot.failed_reads:
                # Queues, settings or stuck jobs are then missing from the list, which must say so.
                raise ReadError(snapshot.failed_reads[0])
    queues = [_summary(entry, context.scope, finished.get(entry.source.name, {}).get(entry.queue)) for entry in page]

    def answer_of(count: int) -> Overview:
        end = arguments.offset + count
        note = left_out({"queues": len(entries) - end}, f"Pass offset={end} for the next page, or queue for one.")
        listing = gathering.listing(len(entries), end, note)
        return Overview(**dict(listing), queues=queues[:count], next_offset=end if note else None)

    return largest_that_fits(answer_of, len(queues), context.budget_for(arguments))


def _summary(entry: _Entry, scope: QueuePatterns, finished: Finished | None) -> QueueSummary:
    counts, queues = entry.counts, entry.snapshot.get(Queues)
    queue = queues.by_name.get(entry.queue) if queues else None
    wait = entry.snapshot.now - counts.oldest_due_at if counts.oldest_due_at else None
    unknown = entry.snapshot[JobCounts].unknown

    def known(name: str) -> int | None:
        return None if name in unknown else getattr(counts, name)

    return QueueSummary(
        source=entry.source.name,
        queue=entry.queue,
        counts=StateCounts(
            waiting=known("waiting"),
            deferred=known("deferred"),
            blocked=known("blocked"),
            retrying=known("retrying"),
            active=known("active"),
            failed=known("failed"),
            completed=finished.completed if finished else None,
            cancelled=finished.cancelled if finished else None,
        ),
        completed_is_estimate=bool(finished and finished.is_estimate),
        delayed=None
        if {"deferred", "retrying"} & set(unknown)
        else counts.deferred + counts.retrying - counts.due_retries,
        paused=queue.is_paused if queue else None,
        failed_in_window=None if "failed" in unknown else known("failed_in_window"),
        completed_in_window=finished.completed_in_window if finished else None,
        stuck=entry.stuck,
        oldest_wait_seconds=None if wait is None else max(0, round(wait.total_seconds())),
        settings=_settings(queue, scope) if queue else None,
    )


def _settings(queue: Queue, scope: QueuePatterns) -> QueueSettings:
    return QueueSettings(
        policy=queue.policy,
        expiry_seconds=queue.expiry_seconds,
        heartbeat_seconds=queue.heartbeat_seconds,
        retry_limit=queue.retry_limit,
        retry_delay_seconds=queue.retry_delay_seconds,
        retry_backoff=queue.retry_backoff,
        waiting_retention_seconds=queue.keep_waiting_seconds,
        finished_retention_seconds=queue.keep_finished_seconds,
        dead_letter=queue.dead_letter if scope.match(queue.dead_letter or "") else None,
        paused_at=queue.paused_at,
    )
