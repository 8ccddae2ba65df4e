import json

from pydantic import JsonValue

from queue_doctor.backends.backend import Records
from queue_doctor.model.failures import ErrorClass
from queue_doctor.model.job import Document
from queue_doctor.model.wire import LeftOut, Output, ShownId, Time
from queue_doctor.text import prose
from queue_doctor.text.untrusted import excerpt_json
from queue_doctor.tools.fitting import largest_that_fits
from queue_doctor.tools.job_lookup import JobArguments, find_job
from queue_doctor.tools.listing import headline
from queue_doctor.tools.tool import Context, tool
from queue_doctor.triage.classify import classify
from queue_doctor.triage.fingerprint import display

_DOCUMENT_BUDGET_CHARACTERS = 4000
_LEAST_DOCUMENT_CHARACTERS = 40
_HIDDEN = "[hidden by QUEUE_DOCTOR_PAYLOADS]"


class JobDetail(Output):
    source: str
    queue: str
    id: ShownId
    name: str | None
    headline: dict[str, str] | None
    """What the payload says of itself, such as a sender and a subject."""
    state: str
    attempts: int | None
    retry_limit: int | None
    priority: int | None
    singleton_key: str | None
    dead_letter: str | None
    created_at: Time | None
    due_at: Time | None
    started_at: Time | None
    finished_at: Time | None
    run_seconds: float | None
    """Of the last attempt, once the job has finished."""
    expiry_seconds: int | None
    heartbeat_seconds: int | None
    heartbeat_at: Time | None
    lease_ends_at: Time | None
    worker: str | None
    message: str | None
    """Its latest error, if it has one."""
    error_class: ErrorClass | None
    payload: JsonValue
    output: JsonValue
    options: JsonValue
    progress: JsonValue
    left_out: LeftOut = None


@tool("Job detail", route="jobs/{jobId}", needs_records=Records.JOBS, usual_calls=20)
async def job_detail(context: Context, arguments: JobArguments) -> JobDetail:
    """One job: its state, timings, attempts, error, options, progress, payload and output. Long values are
    shortened, and secrets and personal data are masked, both visibly."""
    payloads = context.doctor.settings.payloads
    source, record = await find_job(context, arguments, with_documents=payloads != "hidden")
    job = record.job
    key = record.singleton_key
    detail = JobDetail(
        source=source.name,
        queue=job.queue,
        id=job.id,
        name=job.name and prose.key(job.name),
        headline=headline(job, context),
        state=job.state,
        attempts=job.attempts,
        retry_limit=job.retry_limit,
        priority=record.priority,
        singleton_key=key and (_HIDDEN if payloads == "hidden" else prose.key(key)),
        dead_letter=record.dead_letter if context.scope.match(record.dead_letter or "") else None,
        created_at=job.created_at,
        due_at=job.due_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
        run_seconds=round((job.finished_at - job.started_at).total_seconds(), 3)
        if job.finished_at and job.started_at
        else None,
        expiry_seconds=job.expiry_seconds,
        heartbeat_seconds=job.heartbeat_seconds,
        heartbeat_at=job.heartbeat_at,
        lease_ends_at=job.lease_ends_at,
        worker=job.worker and prose.key(job.worker),
        message=display(job.error) if job.error else None,
        error_class=classify(job.error) if job.error else None,
        payload=None,
        output=None,
        options=None,
        progress=None,
    )

    def answer_of(characters: int) -> JobDetail:
        note = f"Each document is cut to about {characters:,} characters. The rest is in the job's row in the database."
        return detail.model_copy(
            update={
                "payload": _shown(record.payload, characters, masked=payloads != "full"),
                "output": _shown(record.output, characters, masked=True),
                "options": _shown(record.options, characters, masked=True) if record.options else None,
                "progress": _shown(record.progress, characters, masked=True) if record.progress else None,
                "left_out": note if characters < _DOCUMENT_BUDGET_CHARACTERS else None,
            }
        )

    return largest_that_fits(answer_of, _DOCUMENT_BUDGET_CHARACTERS, context.budget, least=_LEAST_DOCUMENT_CHARACTERS)


def _shown(document: Document | None, characters: int, *, masked: bool) -> JsonValue:
    if document is None:
        return _HIDDEN
    if document.withheld:
        return f"[not read: {document.withheld}]"
    if document.json_text is None:
        return f"[too large to show: {document.characters:,} characters]" if document.characters else None
    try:
        value = json.loads(document.json_text)
    except (RecursionError, ValueError):
        return "[nested too deeply, or holds a number too long, to show]"
    return excerpt_json(value, budget=characters, masked=masked)
