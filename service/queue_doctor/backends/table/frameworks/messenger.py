"""Symfony Messenger's Doctrine transport. A retry is a new row, and so is a failure, in a queue of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from queue_doctor.backends.declaration import Columns, IdType, Phase, Rows, System
from queue_doctor.backends.reader.pasted import chosen_by
from queue_doctor.backends.table.columns import INTEGERS, TEXTS, TIMES
from queue_doctor.backends.table.frameworks.framework import Block, Framework, Shape, between, printing, without_payload
from queue_doctor.backends.table.jobs import TableJobs
from queue_doctor.db.sql import literal, regex
from queue_doctor.model import remedies as do
from queue_doctor.model.failures import NO_ERROR_STORED
from queue_doctor.model.report import Command

# PHP's serializer puts the stamps at the start of the body, and Symfony's own puts them in the headers, as nested
# JSON. In both, each quote and backslash has a backslash before it.
_STAMPS = "(job.headers || job.body)"
_FIRST_STAMPS = "(job.headers || left(job.body, 4000))"
_CLASSES = (
    between("job.headers", '"type":"', '"'),
    "split_part(" + between("job.body", r"Envelope\0message\";O:", r"\":") + ", '\"', 2)",
)
_TASK = f"replace(coalesce({', '.join(_CLASSES)}), repeat(chr(92), 2), chr(92))"
_ERROR_MARKS = {r"exceptionMessage\";s:": r'^[0-9]+:\\"|\\";[s}].*', r"exceptionMessage\":\"": r'\\"(,\\"|}).*'}
"""For each serializer, what comes before an error's message, and what to cut from the text that follows."""


def _latest_error() -> str:
    cases = (
        f"WHEN strpos({_STAMPS}, {literal(mark)}) > 0 THEN regexp_replace(\n"
        f"  left(reverse(split_part(reverse({_STAMPS}), {literal(mark[::-1])}, 1)), 4000), {regex(cut)}, '', 'g')"
        for mark, cut in _ERROR_MARKS.items()
    )
    escape = regex(r"""\\+(["'/])|(\\)\\+""")
    return rf"regexp_replace(CASE {' '.join(cases)} END, {escape}, E'\\1\\2', 'g')"


class Messenger(Framework):
    title, short_name, usual_table = "Symfony Messenger", "messenger", "messenger_messages"
    shape: ClassVar[Shape] = {
        INTEGERS: "id",
        TEXTS: "body headers queue_name",
        TIMES: "created_at available_at delivered_at",
    }
    stored_payloads, serialized_as = ("body",), "a serialized envelope"
    verified_against = "symfony/doctrine-messenger 5.4"
    limitations = (
        "A message that has failed for good is counted in the failure transport's queue. With none, it is deleted.",
        "A message that kills its worker is handed out again with no count, so it shows only as stuck.",
        "Times are read as UTC. Before Symfony 6.3 they are in PHP's zone: if that is another, use a block.",
    )

    def block(self, name: str) -> Block:
        states = {"failed": {"queue_name": "failed"}, "running": {"delivered_at": {"isNull": False}}, "waiting": {}}
        times = {"createdAt": "created_at", "dueAt": "available_at", "startedAt": "delivered_at"}
        return {"queue": "queue_name", "task": "body", "payload": "body", "states": states, **times}

    @property
    def _sees_stamps(self) -> bool:
        return self.table.hidden_columns.isdisjoint(("body", "headers"))

    @property
    def _is_failed(self) -> str:
        """The name only spares us the bodies of the other queues: `failed_payments` may well be ordinary work."""
        if not self._sees_stamps:
            return "job.queue_name = 'failed'"
        return (
            "(job.queue_name = 'failed' OR CASE WHEN job.queue_name ~* 'fail|dead|dlq|error'\n"
            f"  THEN strpos({_STAMPS}, 'SentToFailureTransportStamp') > 0 ELSE false END)"
        )

    def columns_of(self, jobs: TableJobs, id_type: IdType) -> Columns:
        columns = without_payload(jobs.columns(id_type))
        columns = replace(
            columns,
            state=f"CASE WHEN {self._is_failed} THEN 'failed' WHEN job.delivered_at IS NULL THEN 'waiting' "
            "ELSE 'running' END",
            failed_at=columns.created_at,
            finished_at=f"CASE WHEN {self._is_failed} THEN {columns.created_at} END",
        )
        if not self._sees_stamps:
            return replace(columns, task=None, error=f"""'{NO_ERROR_STORED}"unknown".'""", error_label=None)
        failures = f"(cardinality(string_to_array({_STAMPS}, 'retryCount')) - 1)"
        return replace(
            columns,
            task=_TASK,
            attempts=f"({failures} + (job.delivered_at IS NOT NULL)::int)",
            has_failed=f"({_FIRST_STAMPS} LIKE ANY (ARRAY['%ErrorDetailsStamp%', '%RedeliveryStamp%']))",
            error=f"""coalesce({_latest_error()}, '{NO_ERROR_STORED}"' || coalesce({_TASK}, 'unknown') || '".')""",
            error_label=None,
        )

    def adjusted(self, system: System) -> System:
        rows = {
            Phase.WAITING: Rows(f"job.delivered_at IS NULL AND NOT {self._is_failed}"),
            Phase.RUNNING: Rows(f"job.delivered_at IS NOT NULL AND NOT {self._is_failed}"),
            Phase.FAILED: Rows(self._is_failed),
        }
        return replace(system, rows=rows)

    def commands(self, system: System, remedy: do.Remedy) -> Sequence[Command] | None:
        if not isinstance(remedy, do.RetryFailed):
            return None
        return printing(
            "Once the cause is fixed, retry a batch of these messages. With several failure transports, add "
            "--transport.",
            "SELECT 'php bin/console messenger:failed:retry --force ' || string_agg(job.id::text, ' ') AS command\n"
            f"FROM {system.source}\nWHERE {chosen_by(system, remedy)}",
            "messenger:failed:retry handles the messages itself, and deletes one that has failed there too often.",
        )
