from pydantic import Field

from queue_doctor.backends.backend import Records
from queue_doctor.model.errors import BadArgumentError
from queue_doctor.model.failures import ErrorClass
from queue_doctor.model.job import Job, JobFilter
from queue_doctor.model.report import Unread
from queue_doctor.model.wire import LeftOut, Output, ShownId, Time
from queue_doctor.text import prose
from queue_doctor.tools.arguments import Name, QueueArguments, SliceArguments
from queue_doctor.tools.fitting import largest_that_fits
from queue_doctor.tools.listing import gather, headline
from queue_doctor.tools.tool import Context, tool
from queue_doctor.triage.classify import classify
from queue_doctor.triage.fingerprint import display

_DEEPEST_OFFSET = 100_000
_DEEPEST_OFFSET_ACROSS_SOURCES = 1000


class ListJobsArguments(SliceArguments, QueueArguments):
    state: Name | None = None
    """waiting (due), prioritized, delayed, blocked (waits for another job), retrying, active (running), completed,
    failed (for good), cancelled, or the queue system's own word. By default, any."""
    name_filter: Name | None = None
    """Text that the job's name contains, in any case. Where jobs have no name of their own, it is their queue's."""
    reason_filter: Name | None = None
    """Text that the job's error contains, in any case."""
    limit: int = Field(default=10, ge=1, le=50)
    """The size of a page."""
    offset: int = Field(default=0, ge=0, le=_DEEPEST_OFFSET)
    """How many to skip: the last page's nextOffset."""


class ListedJob(Output):
    source: str
    queue: str
    id: ShownId
    name: str | None
    state: str
    """The queue system's own word."""
    attempts: int | None
    created_at: Time | None
    due_at: Time | None
    finished_at: Time | None
    message: str | None
    error_class: ErrorClass | None
    headline: dict[str, str] | None


class JobList(Output):
    checked_at: Time
    jobs: list[ListedJob]
    next_offset: int | None
    """Null on the last page."""
    complete: bool
    unchecked: list[Unread]
    left_out: LeftOut = None


@tool("List jobs", route="jobs", needs_records=Records.JOBS)
async def list_jobs(context: Context, arguments: ListJobsArguments) -> JobList:
    """A page of jobs, filtered in the database by state, name, error and slice. To find the jobs of one customer or
    order, use sliceBy with key or payload.FIELD: nameFilter does not search those. A field that jobs lack matches
    none, so first see one job's payload with job_detail. For totals, use queue_overview or failed_jobs."""
    only = arguments.wanted_slice(hides_payloads=context.doctor.settings.payloads == "hidden")
    gathering = await gather(context, arguments)
    limit, to_skip = context.cap(arguments.limit), arguments.offset
    # A page runs on from one source into the next, so each must show how much of the offset it uses up.
    is_alone = len(gathering.snapshots) == 1
    if not is_alone and to_skip > _DEEPEST_OFFSET_ACROSS_SOURCES:
        raise BadArgumentError(f"Beyond an offset of {_DEEPEST_OFFSET_ACROSS_SOURCES:,}, name one source.")
    jobs: list[ListedJob] = []
    mistakes: list[BadArgumentError] = []
    for source, snapshot in gathering.snapshots:
        skipped_there = to_skip if is_alone else 0
        try:
            with gathering.reading(source):
                wanted = JobFilter(
                    queues=gathering.queue_filter(snapshot),
                    state=arguments.state and arguments.state.lower(),
                    name_contains=arguments.name_filter,
                    reason_contains=arguments.reason_filter,
                    limit=to_skip - skipped_there + max(1, limit + 1 - len(jobs)),
                    offset=skipped_there,
                    with_headlines=context.doctor.settings.payloads != "hidden",
                    only=only,
                )
                found = await source.installation.list_jobs(source.reader, wanted)
                jobs += [_listed(context, source.name, job) for job in found[to_skip - skipped_there :]]
                to_skip = max(0, to_skip - len(found))
        except BadArgumentError as mistake:
            # One system's own word for a state means nothing to another.
            mistakes.append(mistake)
    if mistakes and not gathering.has_read:
        raise mistakes[0]

    def answer_of(count: int) -> JobList:
        listing, end = gathering.listing(len(jobs), count), arguments.offset + count
        return JobList(
            checked_at=listing.checked_at,
            jobs=jobs[:count],
            next_offset=end if listing.truncated else None,
            complete=listing.complete,
            unchecked=listing.unchecked,
            left_out=f"There are more jobs. Pass offset={end} for the next page." if listing.truncated else None,
        )

    return largest_that_fits(answer_of, limit, context.budget_for(arguments))


def _listed(context: Context, source: str, job: Job) -> ListedJob:
    return ListedJob(
        source=source,
        queue=job.queue,
        id=job.id,
        name=job.name and prose.key(job.name),
        state=job.state,
        attempts=job.attempts,
        created_at=job.created_at,
        due_at=job.due_at,
        finished_at=job.finished_at,
        message=display(job.error) if job.error else None,
        error_class=classify(job.error) if job.error else None,
        headline=headline(job, context),
    )
