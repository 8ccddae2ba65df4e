"""django-tasks-db, and the database backend of django-tasks that it came from. Nothing there retries a task."""

from dataclasses import replace
from typing import ClassVar

from queue_doctor.backends.declaration import Columns, IdType
from queue_doctor.backends.table.columns import JSONS, TEXTS, TIMES
from queue_doctor.backends.table.frameworks.framework import Block, Framework, Shape
from queue_doctor.backends.table.jobs import TableJobs


class DjangoTasks(Framework):
    title, short_name, usual_table = "django-tasks-db", "django_tasks", "django_tasks_database_dbtaskresult"
    shape: ClassVar[Shape] = {
        ("uuid",): "id",
        TEXTS: "status task_path queue_name backend_name",
        TIMES: "enqueued_at run_after finished_at",
        JSONS: "args_kwargs",
    }
    stored_payloads = ("args_kwargs", "return_value")
    verified_against = "django-tasks-db 0.13"
    limitations = (
        "Workers send no heartbeat, and nothing takes back a dead worker's task, so stuck tasks go by age.",
        "Queues of one name in several task backends are counted as one.",
    )

    def block(self, name: str) -> Block:
        # Printed SQL sets the first word, and NEW became READY in the release that added worker_ids.
        waiting = ["READY", "NEW"] if "worker_ids" in self.table.columns else ["NEW", "READY"]
        completed = ["SUCCESSFUL", "SUCCEEDED", "COMPLETE"]
        return {
            "state": "status",
            "states": {"waiting": waiting, "running": "RUNNING", "completed": completed, "failed": "FAILED"},
            **self.present(queue="queue_name", task="task_path", payload="args_kwargs", priority="priority"),
            **self.present(createdAt="enqueued_at", dueAt="run_after", startedAt="started_at"),
            **self.present(finishedAt="finished_at", error="traceback"),
        }

    def columns_of(self, jobs: TableJobs, id_type: IdType) -> Columns:
        columns, readable = jobs.columns(id_type), self.table.types
        if readable.get("worker_ids") == "jsonb":
            starts = "CASE WHEN jsonb_typeof(job.worker_ids) = 'array' THEN jsonb_array_length(job.worker_ids) END"
            columns = replace(columns, attempts=starts, worker="(job.worker_ids->>-1)")
        return replace(
            columns,
            # The year 9999 means at once. Without USE_TZ, it begins in the application's zone.
            due_at=f"CASE WHEN job.run_after < '9998-01-01' THEN {columns.due_at} END",
            # A task that was made ready again by hand keeps its traceback.
            has_failed="false",
            is_low_priority=f"{columns.priority} < 0" if columns.priority else "false",
            output="job.return_value" if readable.get("return_value") in JSONS else None,
        )
