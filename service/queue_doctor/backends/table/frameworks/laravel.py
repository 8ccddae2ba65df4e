"""Laravel's database queue. A success deletes the row, a retry is a new row, and a failure moves to `failed_jobs`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from queue_doctor.backends.declaration import Columns, IdType, Phase, System
from queue_doctor.backends.reader.pasted import chosen_by
from queue_doctor.backends.table.columns import INTEGERS, TEXTS, TIMES
from queue_doctor.backends.table.frameworks.framework import (
    Block,
    Framework,
    Shape,
    between,
    fits,
    printing,
    without_payload,
)
from queue_doctor.backends.table.jobs import TableJobs
from queue_doctor.backends.table.mapping import TableName
from queue_doctor.db.catalog import Table
from queue_doctor.db.sql import literal, regex
from queue_doctor.model import remedies as do
from queue_doctor.model.failures import NO_ERROR_STORED, Ending
from queue_doctor.model.report import Command

_PAYLOAD_TYPES = (*TEXTS, "json")
_FAILED = {INTEGERS: "id", TEXTS: "connection queue exception", _PAYLOAD_TYPES: "payload", TIMES: "failed_at"}
_A_STATE_OF_ITS_OWN = re.compile(r".*(status|state)|(finish|complet|process|fail|done|cancel).*")
_OUT_OF_ATTEMPTS = "Illuminate\\Queue\\MaxAttemptsExceededException"
_OTHER_DRIVERS = "('redis', 'sqs', 'beanstalkd', 'rabbitmq', 'sync')"
_HEAD = "left(job.payload::text, 600)"
"""A job's name and settings come before its serialized object."""


def _setting(name: str) -> str:
    return between(_HEAD, f'"{name}":', ',"')


_NAME = between("left(job.payload::text, 250)", '"displayName":"', '"')
_TASK = f"replace({_NAME}, repeat(chr(92), 2), chr(92))"
_HAS_DEADLINE = f"coalesce({_setting('retryUntil')}, {_setting('timeoutAt')}, 'null') <> 'null'"
# Middleware puts a job back just as an exception does. A job that expects that has a deadline or a limit on exceptions,
# and then only a delay that is one of its own backoffs shows a failure. The clock may tick between the two times.
# The first two cases only spare the usual payloads the cost of the last.
_WAS_PUT_BACK_BY_AN_ERROR = f"""CASE WHEN {_HEAD} LIKE '%"maxExceptions":null,%"retryUntil":null%' THEN true
  WHEN {_HEAD} LIKE '%"backoff":null,%"retryUntil":%' THEN false
  ELSE NOT {_HAS_DEADLINE} AND coalesce({_setting("maxExceptions")}, 'null') = 'null'
    OR string_to_array(btrim({_setting("backoff")}, '"'), ',')
       && ARRAY[(job.available_at - job.created_at)::text, (job.available_at - job.created_at + 1)::text] END"""


def _number(name: str) -> str:
    return f"substring({_setting(name)} FROM '^[1-9][0-9]{{0,8}}$')::int"


class Laravel(Framework):
    title, short_name, usual_table = "Laravel", "laravel", "jobs"
    shape: ClassVar[Shape] = {
        INTEGERS: "id attempts reserved_at available_at created_at",
        TEXTS: "queue",
        _PAYLOAD_TYPES: "payload",
    }
    stored_payloads, serialized_as = ("payload",), "serialized PHP"
    verified_against = "illuminate/queue 8.83"
    limitations = (
        "Only a job's last failure has an error. A job that awaits a retry is counted by its class.",
        "A job that middleware released looks like one that failed, unless it has retryUntil or maxExceptions.",
        "failed_at has no zone, and is read as UTC. If the application has another, describe the tables in a block.",
        "Pauses and maintenance mode are not in the database, so a paused queue looks stopped.",
    )

    @classmethod
    def is_own(cls, table: Table) -> bool:
        return super().is_own(table) and not any(map(_A_STATE_OF_ITS_OWN.fullmatch, table.columns))

    def block(self, name: str) -> Block:
        times = {"createdAt": "created_at", "dueAt": "available_at", "startedAt": "reserved_at"}
        shared: Block = {"queue": "queue", "task": "payload", "payload": "payload"}
        block = shared | {key: {"column": column, "unit": "seconds"} for key, column in times.items()}
        block |= {"attempts": "attempts", "states": {"running": {"reserved_at": {"isNull": False}}, "waiting": {}}}
        names = [name.removesuffix("jobs") + "failed_jobs", *["failed_jobs"] * (self.tables_in(self.schema) == [name])]
        if failed := [each for each in names if each in self.schema.tables and fits(self.schema.tables[each], _FAILED)]:
            # The two tables number their rows apart, so a number alone could name two jobs.
            own = {"id": ["connection", "id"], "failedAt": "failed_at", "error": "exception"}
            block["failures"] = {"table": TableName(self.schema.name, failed[0]), **shared, **own}
        return block

    def columns_of(self, jobs: TableJobs, id_type: IdType) -> Columns:
        columns = without_payload(jobs.columns(id_type))
        is_live = jobs.read.part is jobs.mapping
        if not is_live:
            columns = self._of_failures(jobs, columns)
        if not columns.payload:
            hidden = replace(columns, task=None, has_failed="false", error_label="''")
            return replace(hidden, error="NULL::text") if is_live else hidden
        columns = replace(columns, task=_TASK, max_attempts=_number("maxTries"))
        if not is_live:
            # It is also what ends a job that was released until its deadline, and no worker has died then.
            is_late = f"starts_with(job.exception, {literal(_OUT_OF_ATTEMPTS)}) AND {_HAS_DEADLINE}"
            return replace(
                columns, error=f"CASE WHEN {is_late} THEN 'Past retryUntil. ' ELSE '' END || {columns.error}"
            )
        return replace(
            columns,
            has_failed=f"(job.attempts > 0 AND job.reserved_at IS NULL AND {_WAS_PUT_BACK_BY_AN_ERROR} IS TRUE)",
            failed_at=columns.created_at,
            error=f"""'{NO_ERROR_STORED}"' || coalesce({_TASK}, '') || '".'""",
            error_label=f"coalesce({_TASK}, '')",
            # A worker kills itself at the job's own timeout. The worker's default, and retry_after, are in config.
            lease_ends_at="CASE WHEN job.reserved_at IS NOT NULL THEN "
            f"to_timestamp(job.reserved_at::float8 + {_number('timeout')}) END",
            lease_grace_seconds="180",
        )

    def _of_failures(self, jobs: TableJobs, columns: Columns) -> Columns:
        return replace(
            columns,
            id=f"coalesce(job.uuid::text, {columns.id})" if self._has_uuids else columns.id,
            # Every connection logs its failures here, and another's say nothing about this table's workers.
            queue=f"CASE WHEN job.connection IN {_OTHER_DRIVERS} THEN job.connection || ':' ELSE '' END || job.queue",
            error=f"regexp_replace({columns.error}, {regex(r' in [^ ]+:[0-9]+$')}, '')",
            error_label="''",
            # Only so that a zone which is ahead of UTC is reported.
            created_at=f"CASE WHEN {columns.failed_at} > now() THEN {columns.failed_at} END",
        )

    @property
    def _has_uuids(self) -> bool:
        return bool(self.mapping.failures and self.schema.has(self.mapping.failures.table.name, "uuid"))

    def adjusted(self, system: System) -> System:
        return replace(system, endings={_OUT_OF_ATTEMPTS: Ending.WORKER_SILENT})

    def commands(self, system: System, remedy: do.Remedy) -> Sequence[Command] | None:
        failed = system.rows[Phase.FAILED]
        of_failed = replace(system, columns=failed.columns or system.columns)
        match remedy:
            case do.RetryFailed() if failed.source:
                key = "coalesce(job.uuid::text, job.id::text)" if self._has_uuids else "job.id::text"
                return printing(
                    "Once the cause is fixed, retry a batch of these jobs.",
                    f"SELECT 'php artisan queue:retry ' || string_agg({key}, ' ') AS command\nFROM {failed.source}\n"
                    f"WHERE {key} ~ '^[0-9a-f][0-9a-f-]*$' AND {chosen_by(of_failed, remedy)}",
                    "Do not run queue:retry all: it also retries every older failure, whatever its cause.",
                )
            case do.DeleteFailed() | do.DeleteLeftovers() if failed.source:
                only = replace(of_failed, source=failed.source, rows={Phase.FAILED: replace(failed, source=None)})
                return [Command(sql=f"DELETE FROM {failed.source}\nWHERE {chosen_by(only, remedy)};")]
            case do.ReleaseStuck() | do.TakeBack():
                step = (
                    "Once it is gone, start a worker, which takes the jobs when retry_after has passed. To run them "
                    "sooner, and without losing an attempt, release them."
                )
                change = f"UPDATE {system.source} SET reserved_at = NULL, attempts = greatest(attempts - 1, 0)"
                return [Command(step=step, sql=f"{change}\nWHERE {chosen_by(system, remedy)};")]
        return None
