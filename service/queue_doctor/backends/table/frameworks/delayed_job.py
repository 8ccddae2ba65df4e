"""delayed_job on Active Record. A success deletes the row, and by default so does the last failure."""

from dataclasses import replace
from typing import ClassVar

from queue_doctor.backends.declaration import Columns, IdType
from queue_doctor.backends.table.columns import INTEGERS, TEXTS, TIMES
from queue_doctor.backends.table.frameworks.framework import NO_QUEUE, Block, Framework, Shape, between, without_payload
from queue_doctor.backends.table.jobs import TableJobs
from queue_doctor.db.sql import regex

_HEAD = "left(job.handler, 400)"
_CLASS = r"!ruby/\w+[: ]'?([\w:]+)"
_ACTIVE_JOB = between(_HEAD, "\n  job_class: ", "\n")
_RECEIVER = f"substring({_HEAD} FROM {regex(rf'^--- [^ ]+Performable[A-Za-z]+.object: (?:&[0-9]+ )?{_CLASS}')})"
_METHOD = between("job.handler", "\nmethod_name: :", "\n")
_TASK = f"""coalesce({_ACTIVE_JOB}, CASE WHEN job.handler LIKE '--- !ruby/object:Delayed::Performable%'
  THEN {_RECEIVER} || '#' || {_METHOD} END, substring({_HEAD} FROM {regex(f"^--- (?:&[0-9]+ )?{_CLASS}")}))"""
"""Active Job's class, or the method that was delayed, or else the class of the job itself."""


class DelayedJob(Framework):
    title, short_name, usual_table = "delayed_job", "delayed_job", "delayed_jobs"
    shape: ClassVar[Shape] = {
        (*INTEGERS, "uuid"): "id",
        INTEGERS: "priority attempts",
        TEXTS: "handler last_error locked_by",
        TIMES: "run_at locked_at failed_at",
    }
    stored_payloads, serialized_as = ("handler",), "YAML"
    verified_against = "delayed_job 4.1.9 on Active Record 6.1"
    limitations = (
        "A job that has used up its attempts is deleted, and so not counted, unless destroy_failed_jobs is false.",
        "Active Job's retry_on adds a new job with no error, so those failures are not seen.",
        "Times are read as UTC. With Active Record's default_timezone set to local, describe the table in a block.",
    )

    def block(self, name: str) -> Block:
        is_set = {"isNull": False}
        return {
            "states": {"failed": {"failed_at": is_set}, "running": {"locked_at": is_set}, "waiting": {}},
            # A worker for the queue "default" does not take the jobs that have none.
            "queueName": NO_QUEUE,
            "attemptsCount": "failures",
            **self.present(queue="queue", task="handler", payload="handler", priority="priority", worker="locked_by"),
            **self.present(createdAt="created_at", dueAt="run_at", startedAt="locked_at", updatedAt="updated_at"),
            **self.present(failedAt="failed_at", attempts="attempts", error="last_error"),
        }

    def columns_of(self, jobs: TableJobs, id_type: IdType) -> Columns:
        columns = without_payload(jobs.columns(id_type))
        return replace(columns, task=columns.payload and _TASK, is_low_priority="job.priority > 0")
