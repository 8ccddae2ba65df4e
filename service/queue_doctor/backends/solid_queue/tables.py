"""Solid Queue's tables, and how to read the JSON that they hold as text.

The text is never cast: one escaped NUL in it, or one row that is not JSON, would fail the whole read.
"""

from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.rails import IS_ALIVE_FOR, Clock
from queue_doctor.db.sql import regex

JOBS, PROCESSES, PAUSES, SEMAPHORES, TASKS = (
    f"solid_queue_{name}" for name in ("jobs", "processes", "pauses", "semaphores", "recurring_tasks")
)
SCHEDULED, READY, BLOCKED, CLAIMED, FAILED, TICKS = (
    f"solid_queue_{name}_executions" for name in ("scheduled", "ready", "blocked", "claimed", "failed", "recurring")
)

# A job's own arguments come before Active Job's counters, and may have the same names.
_IS_FIRST_RUN = """job.arguments LIKE '%"executions":0,"exception_executions":{}%'"""
_RUNS = regex(r'^.*"executions": ?(\d{1,9})')
EARLIER_RUNS = f"CASE WHEN {_IS_FIRST_RUN} THEN 0\n  ELSE coalesce(substring(job.arguments FROM {_RUNS})::int, 0) END"
_IS_RETRY = regex(r'"exception_executions": ?\{"|^(?!.*"resumptions").*"executions": ?[1-9](?!.*"executions")')
IS_RETRY = f"(NOT {_IS_FIRST_RUN} AND job.arguments ~ {_IS_RETRY})"
"""A job that only goes on from where a deploy interrupted it has no failure behind it."""

_RULES = regex(r'^.*"exception_executions": ?\{([^}]+)')
_PUNCTUATION = regex(r'"\[|\]": ?\d+')
RETRIED_ERROR = (
    f"coalesce(regexp_replace(substring(job.arguments FROM {_RULES}),\n"
    f"  {_PUNCTUATION}, '', 'g'), 'An error') || ' (retried, so no message is stored)'"
)
"""The classes that are named by the `retry_on` rules which caught its errors."""

_DECODABLE = regex(r'^ ?"(?:[^"\\[:cntrl:]]|\\["\\bfnrt/]|\\u00(?!00)[0-7][0-9a-f])*')
_MESSAGE = f"""substring(left(split_part(failed.error, '"message":', 2), 2000) FROM {_DECODABLE})"""
FINAL_ERROR = (
    """coalesce(split_part(split_part(failed.error, '"exception_class":', 2), '"', 2) || ': ' ||\n"""
    f"""  (({_MESSAGE} || '"')::json #>> '{{}}'),\n  failed.error, '')"""
)


def _hash(depth: int) -> str:
    """A pattern for a JSON object that is nested at most so deep."""
    return r'\{(?:[^{}"]|"(?:[^"\\]|\\.)*"' + (f"|{_hash(depth - 1)}" if depth > 1 else "") + r")*\}"


PAYLOAD = "coalesce({}, {}, to_json(job.arguments)::text)".format(
    *(
        f"""substring(job.arguments FROM {regex(f'"arguments": ?{form}, ?"executions"')})"""
        for form in (rf"\[({_hash(3)})\]", r"(\[.*\])")
    )
)
"""The job's arguments. A lone hash is unwrapped, so that its fields can tell the jobs apart."""

_QUEUES = regex(r'"queues": ?\[?"([^"]+)"[,}]')
QUEUE_PATTERNS = f"string_to_array(substring(metadata FROM {_QUEUES}), ',')"
"""Of a worker's row. Null stands for all queues."""


class Tables(SchemaLayout):
    def clock(self, table: str) -> Clock:
        return Clock.of(self.schema, table)

    def live(self, kind: str) -> str:
        """A FROM and a WHERE for the live processes of one kind."""
        since = f"{self.clock(PROCESSES).now} - {IS_ALIVE_FOR}"
        return f"{self.name_of(PROCESSES)} WHERE kind = '{kind}' AND last_heartbeat_at > {since}"

    def is_served(self, queue: str) -> str:
        patterns = f"SELECT btrim(unnest(coalesce({QUEUE_PATTERNS}, '{{*}}'))) AS pattern FROM {self.live('Worker')}"
        return f"""EXISTS (SELECT FROM ({patterns}) AS served WHERE pattern = {queue}
                           OR pattern LIKE '%*' AND starts_with({queue}, split_part(pattern, '*', 1)))"""

    @property
    def holders(self) -> str:
        """A SELECT of a job for each key that others wait for. A job takes its key when it becomes ready."""
        blocked = self.name_of(BLOCKED)
        return (
            "SELECT DISTINCT ON (concurrency_key) concurrency_key, id, queue_name, ready_at FROM (\n"
            f"  SELECT job_id AS id, NULL AS ready_at FROM {self.name_of(CLAIMED)}\n"
            f"  UNION ALL SELECT job_id, created_at FROM {self.name_of(READY)}) AS taken\n"
            f"  JOIN {self.name_of(JOBS)} USING (id) WHERE concurrency_key IS NOT NULL AND EXISTS (TABLE {blocked})\n"
            "  ORDER BY concurrency_key, ready_at NULLS FIRST, id"
        )
