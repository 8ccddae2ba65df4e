from pydantic import Field

from queue_doctor.backends.backend import Records
from queue_doctor.model.failures import ErrorClass, Failures, RawError
from queue_doctor.model.wire import Output, ShownId, Time
from queue_doctor.tools.arguments import SliceArguments, WindowArguments
from queue_doctor.tools.fitting import largest_that_fits, left_out
from queue_doctor.tools.listing import Listing, gather
from queue_doctor.tools.tool import Context, tool
from queue_doctor.triage.classify import classify
from queue_doctor.triage.fingerprint import display, distinct_errors

_MOST_ERRORS = 100


class FailedJobsArguments(SliceArguments, WindowArguments):
    limit: int = Field(default=10, ge=1, le=50)
    """The most jobs to list. Errors are counted over the whole window, and beyond any slice, regardless."""


class FailedJob(Output):
    source: str
    queue: str
    id: ShownId
    state: str
    attempts: int | None
    failed_at: Time | None
    """For a job that will be retried, it may be an estimate."""
    message: str
    error_class: ErrorClass


class ErrorFrequency(Output):
    source: str
    queue: str
    message: str
    """One example. The others differ from it only in ids, times, counts and what is masked."""
    error_class: ErrorClass
    count: int
    count_is_estimate: bool
    """In a queue with tens of thousands of failures, only a sample of the errors is read."""
    first_seen: Time
    last_seen: Time


class FailedJobs(Listing):
    jobs: list[FailedJob]
    """Latest first."""
    errors: list[ErrorFrequency]
    """Most frequent first."""
    errors_omitted: int


@tool("Failed jobs", route="failed-jobs", needs_records=Records.JOBS, needs_section=Failures)
async def failed_jobs(context: Context, arguments: FailedJobsArguments) -> FailedJobs:
    """The latest failed jobs with their messages, and how often each error occurred in each queue over the
    whole window. Jobs that failed and will be retried are included. Failures from before the window are not: widen
    windowHours, or use list_jobs. For the error counts alone, pass limit=1."""
    only = arguments.wanted_slice(hides_payloads=context.doctor.settings.payloads == "hidden")
    gathering = await gather(context, arguments, (Failures,), arguments.window)
    limit = context.cap(arguments.limit)
    jobs: list[FailedJob] = []
    errors: list[ErrorFrequency] = []
    total = 0
    for source, snapshot in gathering.snapshots:
        with gathering.reading(source):
            by_queue = snapshot[Failures].by_queue
            queues = gathering.queue_filter(snapshot)
            page = await source.installation.read_failed_jobs(source.reader, queues, snapshot.window_start, limit, only)
            total += page.total
            jobs += [
                FailedJob(
                    source=source.name,
                    queue=job.queue,
                    id=job.id,
                    state=job.state,
                    attempts=job.attempts,
                    failed_at=job.failed_at or job.finished_at or job.started_at,
                    message=display(job.error or RawError("")),
                    error_class=classify(job.error or RawError("")),
                )
                for job in page.jobs
            ]
            errors += [
                ErrorFrequency(
                    source=source.name,
                    queue=queue,
                    message=error.message,
                    error_class=error.error_class,
                    count=error.count,
                    count_is_estimate=error.is_estimate,
                    first_seen=error.first_at,
                    last_seen=error.last_at,
                )
                for queue in sorted(filter(gathering.view.shows, by_queue))
                for error in distinct_errors(by_queue[queue])
            ]
    jobs.sort(key=lambda job: job.failed_at or gathering.now, reverse=True)
    errors.sort(key=lambda error: -error.count)

    def answer_of(count: int) -> FailedJobs:
        listed_jobs = jobs[: limit if arguments.has_limit else min(count, limit)]
        omitted = len(errors[count:])
        note = left_out(
            {"jobs": total - len(listed_jobs), "errors": omitted},
            "Raise limit, or page through the jobs with list_jobs.",
        )
        listing = gathering.listing(total, len(listed_jobs), note)
        return FailedJobs(**dict(listing), jobs=listed_jobs, errors=errors[:count], errors_omitted=omitted)

    least = limit if arguments.has_limit else 1
    return largest_that_fits(answer_of, context.cap(_MOST_ERRORS), context.budget, least=least)
