from queue_doctor.backends.backend import Records
from queue_doctor.model.job import Child
from queue_doctor.model.wire import LeftOut, Output, ShownId
from queue_doctor.tools.arguments import Limit
from queue_doctor.tools.fitting import largest_that_fits, left_out
from queue_doctor.tools.job_lookup import JobArguments, find_job
from queue_doctor.tools.tool import Context, tool
from queue_doctor.triage.fingerprint import display


class FlowArguments(JobArguments):
    limit: Limit = 50


class FlowJob(Output):
    queue: str
    id: ShownId
    state: str | None
    """Null where its row is gone."""
    message: str | None


class JobFlow(Output):
    source: str
    parent: FlowJob
    unfinished_count: int
    finished_count: int
    unfinished: list[FlowJob]
    """The children that the parent still waits for, failed ones included."""
    finished: list[FlowJob]
    truncated: bool
    """Whether children are left out: there are too many, or this token cannot see their queue."""
    left_out: LeftOut = None


@tool("Job flow", route="jobs/{jobId}/flow", needs_records=Records.FLOWS)
async def get_flow(context: Context, arguments: FlowArguments) -> JobFlow:
    """A parent job with its finished and unfinished children, which are the jobs that it waits for: BullMQ flows,
    and pg-boss dependencies."""
    source, record = await find_job(context, arguments, with_documents=False)
    job = record.job
    flow = await source.installation.read_flow(source.reader, job.queue, job.id, context.cap(arguments.limit))
    children = [child for child in flow.children if context.scope.match(child.queue)]
    children.sort(key=lambda child: child.is_finished)

    def answer_of(count: int) -> JobFlow:
        unfinished = [_shown(child) for child in children[:count] if not child.is_finished]
        finished = [_shown(child) for child in children[:count] if child.is_finished]
        note = left_out(
            {"unfinished": flow.unfinished - len(unfinished), "finished": flow.finished - len(finished)},
            "Pass a higher limit for those in queues that this token can see.",
        )
        return JobFlow(
            source=source.name,
            parent=_shown(Child(job.queue, job.id, job.state, False, job.error)),
            unfinished_count=flow.unfinished,
            finished_count=flow.finished,
            unfinished=unfinished,
            finished=finished,
            truncated=note is not None,
            left_out=note,
        )

    return largest_that_fits(answer_of, len(children), context.budget_for(arguments))


def _shown(job: Child) -> FlowJob:
    return FlowJob(queue=job.queue, id=job.id, state=job.state, message=display(job.error) if job.error else None)
