"""The action that carries out a recovery step, where one does exactly what the step says."""

from queue_doctor.model import remedies as do
from queue_doctor.model.keys import Holder
from queue_doctor.model.report import ToolCall


def call_for(remedy: do.Remedy) -> ToolCall | None:
    match remedy:
        case do.PauseQueue(queue):
            return ToolCall(name="pause_queue", arguments={"queue": queue})
        case do.ResumeQueue(queue):
            return ToolCall(name="resume_queue", arguments={"queue": queue})
        case do.RetryFailed(error=error, is_all_in_slice=True) if error.phrase or error.whole_class:
            return ToolCall(
                name="retry_all_failed",
                arguments={
                    "queue": remedy.queue,
                    **({"reasonFilter": error.phrase} if error.phrase else {"errorClass": error.whole_class}),
                    "failedFrom": remedy.start.isoformat(),
                    "failedBefore": remedy.end.isoformat(),
                    "limit": remedy.batch,
                },
            )
        case do.FreeKey(held) | do.SkipHolder(held) if held.holder is Holder.FAILED and held.holder_id:
            name = "retry_job" if isinstance(remedy, do.FreeKey) else "cancel_job"
            return ToolCall(name=name, arguments={"queue": held.queue, "jobId": held.holder_id})
        case do.Unschedule(queue, [key]):
            return ToolCall(name="remove_job_scheduler", arguments={"queue": queue, "schedulerId": key})
    return None
