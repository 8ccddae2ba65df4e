"""The action that carries out a recovery step, where it is the same one in every queue system."""

from datetime import timedelta

from pydantic import JsonValue

from queue_doctor.model import remedies as do
from queue_doctor.model.keys import Holder
from queue_doctor.model.report import ToolCall

_ROUNDING = timedelta(milliseconds=1)


def call_for(remedy: do.Remedy) -> ToolCall | None:
    match remedy:
        case do.PauseQueue(queue):
            return ToolCall(name="pause_queue", arguments={"queue": queue})
        case do.ResumeQueue(queue):
            return ToolCall(name="resume_queue", arguments={"queue": queue})
        case do.RetryFailed(queue, error, start, end, batch, only=only) if error.phrase or error.keys:
            return ToolCall(
                name="retry_all_failed",
                arguments={
                    "queue": queue,
                    **_with_error(error),
                    **({"sliceBy": only.by, "sliceValue": only.value} if only else {}),
                    "failedFrom": start.isoformat(),
                    "failedBefore": end.isoformat(),
                    "limit": batch,
                },
            )
        case do.DeleteFailed(queue, before):
            return ToolCall(
                name="clean_queue", arguments={"queue": queue, "status": "failed", "finishedBefore": before.isoformat()}
            )
        case do.FreeKey(held) | do.SkipHolder(held) if held.holder is Holder.FAILED and held.holder_id:
            name = "retry_job" if isinstance(remedy, do.FreeKey) else "cancel_job"
            same_failure = {"failedBefore": (held.held_since + _ROUNDING).isoformat()} if held.held_since else {}
            return ToolCall(name=name, arguments={"queue": held.queue, "jobId": held.holder_id, **same_failure})
        case do.Unschedule(queue, [key], kept, expression):
            guards: dict[str, JsonValue] = {"keptIds": [*kept]} if kept else {}
            guards |= {} if expression is None else {"ifCron": expression}
            return ToolCall(name="remove_job_scheduler", arguments={"queue": queue, "schedulerId": key, **guards})
    return None


def _with_error(error: do.ErrorSelector) -> dict[str, JsonValue]:
    return {"reasonFilter": error.phrase} if error.phrase else {"errorGroups": [*error.keys]}
