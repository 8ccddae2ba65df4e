"""Finds the one job that a caller means."""

from queue_doctor.diagnosis.sources import Source
from queue_doctor.model.errors import BadArgumentError, NotFoundError
from queue_doctor.model.job import JobRecord
from queue_doctor.text import prose
from queue_doctor.tools.arguments import Name, QueueArguments
from queue_doctor.tools.listing import gather
from queue_doctor.tools.tool import Context

_MOST_PLACES = 20


class JobArguments(QueueArguments):
    job_id: Name
    """The job's id. Where ids are unique only within a queue, give the queue too."""


async def find_job(context: Context, arguments: JobArguments, *, with_documents: bool) -> tuple[Source, JobRecord]:
    gathering = await gather(context, arguments)
    found: list[tuple[Source, JobRecord]] = []
    for source, _ in gathering.snapshots:
        with gathering.reading(source):
            records = await source.installation.read_job(
                source.reader, arguments.job_id, arguments.queue, with_documents=with_documents
            )
            found += [(source, record) for record in records if gathering.view.shows(record.job.queue)]
    if not found:
        gathering.require_a_read(every_source=True)
        raise NotFoundError(
            f'There is no job "{prose.key(arguments.job_id)}". Check the id; a job that has finished may have '
            "been deleted."
        )
    if len(found) > 1:
        named = [f"{prose.name(record.job.queue)} in {source.name}" for source, record in found[:_MOST_PLACES]]
        places = prose.listing(named + [f"{len(found) - _MOST_PLACES:,} more"] * (len(found) > _MOST_PLACES))
        raise BadArgumentError(f"Several jobs have this id: {places}. Say which, with queue or source.")
    return found[0]
