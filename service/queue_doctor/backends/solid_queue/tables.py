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


def _after(field: str) -> str:
    """What follows the name of one of Active Job's fields. The job's own arguments come first, and may have it too."""
    return f"""ltrim(reverse(split_part(reverse(job.arguments), reverse('"{field}":'), 1)))"""


# This spares most jobs the rest.
_IS_FIRST_RUN = """job.arguments LIKE '%"executions":0,"exception_executions":{}%'"""
_RUNS = f"coalesce(substring({_after('executions')} FROM '^[0-9]{{1,9}}')::int, 0)"
EARLIER_RUNS = f"CASE WHEN {_IS_FIRST_RUN} THEN 0\n  ELSE {_RUNS} END"
IS_RETRY = (
    f"(NOT {_IS_FIRST_RUN} AND {_RUNS} > 0\n"
    """  AND NOT job.arguments LIKE '%"exception_executions":{}%"resumptions":%')"""
)
"""A job that only goes on from where a deploy interrupted it has no failure behind it."""

_COUNTS = regex(r'^\{|"\[|\]": ?\d+')
RETRIED_ERROR = (
    f"coalesce(nullif(regexp_replace(substring({_after('exception_executions')} FROM '^[{{][^}}]*'),\n"
    f"  {_COUNTS}, '', 'g'), ''), 'An error') || ' (retried, so no message is stored)'"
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


_LONE_HASH = regex(rf"^\[{_hash(3)}\]$")
PAYLOAD = (
    f"(SELECT CASE WHEN list ~ {_LONE_HASH} THEN btrim(list, '[]')\n"
    "  WHEN list LIKE '[%]' THEN list ELSE to_json(job.arguments)::text END\n"
    """  FROM left(job.arguments, -12 - strpos(reverse(job.arguments), reverse('"executions":'))) AS head,\n"""
    """  btrim(substr(head, 12 + strpos(head, '"arguments":')), ', ') AS list)"""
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
