"""DBOS Transact. A workflow is PENDING from its start to its end, so its steps must tell whether it works or waits."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from queue_doctor.backends.declaration import Columns, IdType, Phase, Rows, System
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.pasted import chosen_by
from queue_doctor.backends.table.columns import INTEGERS, TEXTS, json_field
from queue_doctor.backends.table.frameworks.framework import (
    NO_QUEUE,
    Block,
    Framework,
    Shape,
    printing,
    without_payload,
)
from queue_doctor.backends.table.jobs import TableJobs
from queue_doctor.db.sql import literal, regex
from queue_doctor.model import remedies as do
from queue_doctor.model.failures import NO_ERROR_STORED
from queue_doctor.model.report import Command

_STEPS, _INPUTS, _OUTCOMES = "operation_outputs", "workflow_input", "workflow_output"
_IS_PENDING = "job.status = 'PENDING'"
_GAVE_UP = "('MAX_RECOVERY_ATTEMPTS_EXCEEDED', 'RETRIES_EXCEEDED')"
_UNFINISHED = "('ENQUEUED', 'DELAYED', 'SUSPENDED', 'PENDING')"
_A_TIME = r'^(?:\{"json":)?([0-9]{10}|[0-9]{13})(?:[.,}]|$)'
"""As JSON: in seconds from Python, and in milliseconds from TypeScript. A pickle never matches."""
_TIMES = {
    "createdAt": "created_at",
    "dueAt": "delay_until_epoch_ms",
    "startedAt": "started_at_epoch_ms",
    "finishedAt": "completed_at",
    "updatedAt": "updated_at",
}


def _for_a_shell(text: str) -> str:
    return f"""'''' || replace({text}, '''', '''"''"''') || ''''"""


class Dbos(Framework):
    title, short_name, usual_table = "DBOS", "dbos", "workflow_status"
    shape: ClassVar[Shape] = {
        TEXTS: "workflow_uuid status name executor_id error",
        INTEGERS: "created_at updated_at recovery_attempts",
    }
    side_tables = (_STEPS, _INPUTS, _OUTCOMES)
    stored_payloads, serialized_as = ("inputs", "output"), "a pickle or in another serializer's format"
    verified_against = "DBOS for Python 3.9"
    limitations = (
        "A pickled error is never opened, so such failures are grouped by the workflow's name.",
        "A step that is being retried leaves no trace until it ends.",
        "A workflow that sleeps, or waits for a message or a child, counts as blocked even if its process has died.",
        "Schedules and the limits of queues are not read.",
    )

    def block(self, name: str) -> Block:
        return {
            "id": "workflow_uuid",
            "queueName": NO_QUEUE,
            "state": "status",
            "states": {
                "waiting": ["ENQUEUED", "DELAYED"],
                "parked": "SUSPENDED",
                "running": "PENDING",
                "completed": "SUCCESS",
                "failed": ["ERROR", "MAX_RECOVERY_ATTEMPTS_EXCEEDED", "RETRIES_EXCEEDED"],
                "cancelled": "CANCELLED",
            },
            **{key: {"column": column, "unit": "milliseconds"} for key, column in self.present(**_TIMES).items()},
            **self.present(queue="queue_name", task="name", payload="inputs", priority="priority"),
            **self.present(attempts="recovery_attempts", resets="recovery_attempts", worker="executor_id"),
        }

    @property
    def _layout(self) -> SchemaLayout:
        return SchemaLayout(self.schema)

    def _steps(self, alias: str) -> str:
        return f"{self._layout.name_of(_STEPS)} AS {alias} WHERE {alias}.workflow_uuid = job.workflow_uuid"

    def _of_last_step(self, value: str) -> str:
        return f"(SELECT {value}\n  FROM {self._steps('step')} ORDER BY step.function_id DESC LIMIT 1)"

    @property
    def _names_its_steps(self) -> bool:
        return self._layout.has(_STEPS, "function_name child_workflow_id")

    @property
    def _wakes_at(self) -> str:
        """For a step that is a sleep still in force. The timeout of a recv is one too, until the recv is recorded."""
        output = "step.output" if self._layout.can_read(_STEPS, "output") else "NULL::text"
        seconds = f"left(substring({output} FROM {regex(_A_TIME)}), 10)::float8"
        is_over = (
            f"EXISTS (SELECT FROM {self._steps('wait')} AND wait.function_id = step.function_id - 1\n"
            "    AND wait.function_name IN ('DBOS.recv', 'DBOS.getEvent'))"
        )
        return (
            f"CASE WHEN step.function_name = 'DBOS.sleep' AND NOT {is_over}\n"
            f"  THEN coalesce(to_timestamp({seconds}), 'infinity') END"
        )

    @property
    def _is_idle(self) -> str:
        """Whether a pending workflow has nothing to do."""
        if not self._names_its_steps:
            return "false"
        child = f"SELECT status FROM {self._layout.name_of(self.mapping.table.name)} WHERE workflow_uuid"
        return (
            f"CASE WHEN {_IS_PENDING} THEN {self._of_last_step(self._wakes_at)} > now() IS TRUE\n"
            f"  OR EXISTS (SELECT FROM {self._steps('step')} AND step.child_workflow_id IS NOT NULL\n"
            f"    AND ({child} = step.child_workflow_id) IN {_UNFINISHED}) ELSE false END"
        )

    @property
    def _last_progress_at(self) -> str:
        times = [self._wakes_at] * self._names_its_steps
        if self.schema.has(_STEPS, "completed_at_epoch_ms"):
            times.append("to_timestamp(step.completed_at_epoch_ms::float8 / 1000)")
        return self._of_last_step(f"greatest({', '.join(times)})") if times else "NULL::timestamptz"

    def columns_of(self, jobs: TableJobs, id_type: IdType) -> Columns:
        columns, is_idle = without_payload(jobs.columns(id_type)), self._is_idle
        begun_at = f"greatest({jobs.first_time('started_at', 'created_at')}, {jobs.first_time('updated_at')})"
        stored = "coalesce(outcome.error, job.error)" if _OUTCOMES in self.schema.tables else "job.error"
        message = f"CASE WHEN left({stored}, 1) = '{{' THEN {json_field(stored, ['message'], is_checked=False)} END"
        lead = f"CASE WHEN job.status IN {_GAVE_UP} THEN 'Recovered too many times: ' ELSE '{NO_ERROR_STORED}' END"
        if columns.payload and self._layout.can_read(_INPUTS, "inputs"):
            columns = replace(columns, more={"payload_bytes": "pg_column_size(coalesce(input.inputs, job.inputs))"})
        unqueued = "job.queue_name IS NULL" if jobs.mapping.queue else "true"
        return replace(
            columns,
            # A workflow may last for days, so it is as old as the step that it is in.
            started_at=f"CASE WHEN {_IS_PENDING} AND NOT {is_idle}\n"
            f"  THEN greatest({begun_at}, {self._last_progress_at})\n"
            f"  ELSE coalesce({columns.started_at}, CASE WHEN {unqueued} THEN {columns.created_at} END) END",
            is_blocked=f"({columns.is_blocked} OR {is_idle})",
            is_low_priority=f"{columns.priority} > 0" if columns.priority else "false",
            has_failed="false",
            error=f"""coalesce({message}, {lead} || '"' || coalesce(job.name, '') || '".')""",
            error_label=f"CASE WHEN {message} IS NULL THEN coalesce(job.name, '') ELSE '' END",
            error_bytes=f"pg_column_size({stored})",
            # Each deploy restarts a long workflow, so its starts tell of poison only while it gets nowhere.
            silent_starts=f"""CASE WHEN job.status IN {_GAVE_UP} THEN job.recovery_attempts - 1
  WHEN job.recovery_attempts < 2 OR NOT {_IS_PENDING} THEN 0
  WHEN {is_idle} OR {self._last_progress_at} > {begun_at} THEN 0 ELSE job.recovery_attempts - 1 END""",
            is_past_limit=f"job.status IN {_GAVE_UP}",
        )

    def adjusted(self, system: System) -> System:
        rows = {
            Phase.WAITING: Rows(f"job.status IN {_UNFINISHED} AND (NOT {_IS_PENDING} OR {self._is_idle})"),
            Phase.RUNNING: Rows(f"{_IS_PENDING} AND NOT {self._is_idle}"),
        }
        joins = {
            alias: f"LEFT JOIN {self._layout.name_of(table)} AS {alias} ON {alias}.workflow_uuid = job.workflow_uuid"
            for alias, table in (("input", _INPUTS), ("outcome", _OUTCOMES))
        }
        return replace(system, rows={**system.rows, **rows}, joins=joins)

    def commands(self, system: System, remedy: do.Remedy) -> Sequence[Command]:
        def each(step: str, arguments: str, among: System = system) -> list[Command]:
            schema = literal(f" --schema={shlex.quote(self.schema.name)} -- ")
            command = f"'dbos workflow ' || {arguments}\n  || {schema} || {_for_a_shell('job.workflow_uuid')}"
            chosen = f"job.workflow_uuid !~ '[[:cntrl:]]' AND {chosen_by(among, remedy)}"
            return printing(step, f"SELECT {command} AS command\nFROM {system.source}\nWHERE {chosen}")

        match remedy:
            case do.RetryFailed() if _STEPS in self.schema.tables:
                # The original stays failed, so only the id of its copy shows that it has had its turn.
                copy = "job.workflow_uuid || '-retry'"
                copies = f"SELECT FROM {self._layout.name_of(self.job_table)} WHERE workflow_uuid = {copy}"
                left = Rows(f"{system.rows[Phase.FAILED].where} AND NOT EXISTS ({copies})")
                failed_step = "max(function_id) FILTER (WHERE error IS NOT NULL), max(function_id) + 1, 0"
                return each(
                    "Once the cause is fixed, fork a batch of the workflows from the step that failed. One that was "
                    "recovered too many times is resumed.",
                    f"CASE WHEN job.status IN {_GAVE_UP} THEN 'resume'\n"
                    f"  ELSE 'fork --step=' || (SELECT coalesce({failed_step}) FROM {self._steps('step')})\n"
                    f"  || ' --forked-workflow-id=' || {_for_a_shell(copy)} END",
                    replace(system, rows={**system.rows, Phase.FAILED: left}),
                )
            case do.ReleaseStuck() | do.TakeBack():
                return each(
                    "Once it is gone, start a process with its executor id and application version, which recovers "
                    "them. Or resume them, each from its last finished step.",
                    "'resume'",
                )
            case do.ParkJobs():
                return each(
                    "Cancel these workflows, which keeps them. dbos workflow resume brings one back.", "'cancel'"
                )
        # Deleting a row by hand would leave its steps, input and output behind.
        return []
