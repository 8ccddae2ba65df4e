from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime

from pydantic import Field

from queue_doctor.backends.backend import Records
from queue_doctor.model.errors import ReadError
from queue_doctor.model.job import Job
from queue_doctor.model.queues import JobCounts, Queues, StuckLimits
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.wire import Output, ShownId, Time
from queue_doctor.rules.shared.stuck import stuck_limits
from queue_doctor.text import prose
from queue_doctor.tools.arguments import Limit, QueueArguments
from queue_doctor.tools.fitting import largest_that_fits, left_out
from queue_doctor.tools.listing import Listing, SourceReads, gather, headline
from queue_doctor.tools.tool import Context, tool

_MOST_NOTES = 20


class StuckJobsArguments(QueueArguments):
    older_than_seconds: float | None = Field(default=None, ge=0)
    """List every job that has been running for longer than this, healthy or not. By default, only those that
    the stuck-jobs rule calls stuck."""
    limit: Limit = 20


class RunningJob(Output):
    source: str
    queue: str
    id: ShownId
    attempts: int | None
    started_at: Time | None
    age_seconds: int | None
    expiry_seconds: int | None
    heartbeat_seconds: int | None
    """Null where the job sends no heartbeats."""
    heartbeat_age_seconds: int | None
    lease_ends_at: Time | None
    """The end of its lock or visibility timeout, in systems that have one."""
    worker: str | None
    headline: dict[str, str] | None


class StuckJobs(Listing):
    jobs: list[RunningJob]
    """Oldest first."""
    notes: list[str]


@tool("Stuck jobs", route="stuck-jobs", needs_records=Records.JOBS)
async def stuck_jobs(context: Context, arguments: StuckJobsArguments) -> StuckJobs:
    """Jobs that are marked as running but have missed their heartbeats or outlived their lock or expiry, with the age,
    expiry and heartbeat staleness of each."""
    tuning, limit = context.doctor.tuning, context.cap(arguments.limit)
    gathering = await gather(context, arguments, (Queues, JobCounts) if tuning.overrides else ())
    jobs: list[RunningJob] = []
    notes: list[str] = []
    total = 0
    for source, snapshot in gathering.snapshots:
        with gathering.reading(source):
            for stuck, queues in _queues_by_test(gathering, snapshot, tuning, arguments.older_than_seconds).items():
                page = await source.installation.read_stuck_jobs(source.reader, queues, stuck, limit)
                total += page.total
                jobs += [_running_job(context, source.name, job, snapshot.now) for job in page.jobs]
            notes += [
                f"{source.name}: {capability.detail}"
                for capability in source.installation.system.capabilities
                if capability.name == "heartbeats" and not capability.available
            ]
    jobs.sort(key=lambda job: -(job.age_seconds or 0))

    def answer_of(count: int) -> StuckJobs:
        note = left_out(
            {"jobs": total - len(jobs[:count]), "notes": len(notes) - _MOST_NOTES},
            "Pass queue, source or a higher limit to see them.",
        )
        return StuckJobs(**dict(gathering.listing(total, count, note)), jobs=jobs[:count], notes=notes[:_MOST_NOTES])

    return largest_that_fits(answer_of, limit, context.budget_for(arguments))


def _queues_by_test(
    gathering: SourceReads, snapshot: Snapshot, tuning: Tuning, older_than: float | None
) -> Mapping[StuckLimits | float, list[str] | None]:
    if older_than is not None or not tuning.overrides:
        return {stuck_limits(tuning.base) if older_than is None else older_than: gathering.queue_filter(snapshot)}
    if snapshot.failed_reads:
        raise ReadError(snapshot.failed_reads[0])
    grouped: dict[StuckLimits | float, list[str]] = defaultdict(list)
    for queue in gathering.view.queues_in(snapshot):
        grouped[stuck_limits(tuning.for_queue(queue))].append(queue)
    return grouped


def _running_job(context: Context, source: str, job: Job, now: datetime) -> RunningJob:
    def seconds_since(time: datetime | None) -> int | None:
        return max(0, round((now - time).total_seconds())) if time else None

    return RunningJob(
        source=source,
        queue=job.queue,
        id=job.id,
        attempts=job.attempts,
        started_at=job.started_at,
        age_seconds=seconds_since(job.started_at),
        expiry_seconds=job.expiry_seconds,
        heartbeat_seconds=job.heartbeat_seconds,
        heartbeat_age_seconds=seconds_since(job.heartbeat_at),
        lease_ends_at=job.lease_ends_at,
        worker=job.worker and prose.key(job.worker),
        headline=headline(job, context),
    )
