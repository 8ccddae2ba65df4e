from datetime import timedelta

from pydantic import Field

from queue_doctor.backends.backend import Records
from queue_doctor.logs.contract import Search
from queue_doctor.model.errors import ReadError, UnsupportedError
from queue_doctor.model.report import LogStatus
from queue_doctor.model.snapshot import DEFAULT_WINDOW
from queue_doctor.model.wire import LeftOut, Output, ShownId, Time
from queue_doctor.text.untrusted import excerpt
from queue_doctor.tools.fitting import largest_that_fits, left_out
from queue_doctor.tools.job_lookup import JobArguments, find_job
from queue_doctor.tools.tool import Context, tool

_LONGEST_LINE = 300
_MARGIN = timedelta(minutes=1)
_BY_ID = "These lines contain the job's id. A short id can match other text too."
_SET_UP = "Set up Axiom or Loki to have the workers' logs searched."


class LogsArguments(JobArguments):
    limit: int = Field(default=50, ge=1, le=100)
    """The most lines, counted from the end."""


class Line(Output):
    time: Time | None
    line: str


class JobLogs(Output):
    source: str
    queue: str
    id: ShownId
    origin: str
    """`queue` for lines that the queue system stored, or the log service's name."""
    lines: list[Line]
    """Oldest first."""
    truncated: bool
    note: str | None = None
    left_out: LeftOut = None


@tool("Job logs", route="jobs/{jobId}/logs", needs_records=Records.JOBS)
async def get_job_logs(context: Context, arguments: LogsArguments) -> JobLogs:
    """The log lines that the queue stored for one job. Where it has none, the lines from the log service that
    mention the job's id, in its queue and during its life. Most queue systems store none, so skip this if a finding's
    `logs.status` is not_configured, except on BullMQ. A job's error is in job_detail."""
    whole = await _read(context, arguments)

    def answer_of(count: int) -> JobLogs:
        dropped = len(whole.lines) - count
        note = left_out({"lines": dropped}, "They are earlier ones. Pass limit to see them.")
        return (
            whole.model_copy(update={"lines": whole.lines[dropped:], "truncated": True, "left_out": note})
            if note
            else whole
        )

    return largest_that_fits(answer_of, len(whole.lines), context.budget_for(arguments))


async def _read(context: Context, arguments: LogsArguments) -> JobLogs:
    source, record = await find_job(context, arguments, with_documents=False)
    job, limit, lookup = record.job, context.cap(arguments.limit), context.doctor.logs
    about = {"source": source.name, "queue": job.queue, "id": job.id}
    try:
        stored, total = await source.installation.read_job_logs(source.reader, job.queue, job.id, limit)
    except UnsupportedError as error:
        if lookup is None:
            raise UnsupportedError(f"{error} {_SET_UP}") from None
    else:
        if stored or lookup is None:
            lines = [Line(time=None, line=excerpt(text, _LONGEST_LINE)) for text in stored]
            note = None if stored else f"The queue holds no lines for this job. {_SET_UP}"
            return JobLogs(**about, origin="queue", lines=lines, truncated=total > len(lines), note=note)

    now = source.catalog.now
    start, end = job.created_at or now - DEFAULT_WINDOW, job.finished_at or now
    logs = await lookup.quote(Search(job.queue, start - _MARGIN, end + _MARGIN, limit, job.id), limit, context.scope)
    if logs.status in (LogStatus.FAILED, LogStatus.NOT_SEARCHED):
        raise ReadError(logs.reason)
    return JobLogs(
        **about,
        origin=lookup.service.name,
        lines=[Line(time=line.time, line=line.line) for line in logs.lines],
        truncated=len(logs.lines) >= limit,
        note=" ".join(filter(None, [logs.reason, _BY_ID])),
    )
