"""Carries out a recovery step by its action, and holds that to what the printed step would have done."""

import re
from collections import Counter

from queue_doctor.tools import find_tool
from tests.support.writer import Writer

# For each system: the table of its version, and those in which it keeps its jobs, their links and their locks.
TABLES = {
    "pgboss": ("version", ["job"]),
    "graphile": ("migrations", ["_private_jobs", "_private_job_queues"]),
    "bullmq": ("migration", ["job", "job_dependency", "dedup"]),
}
_FROM_A_CLOCK = re.compile(r"_(at|on|until|after|ms)$|^seq$")


class Steps:
    """Follows steps in turns: by the action the first time that it meets one, and as printed after that."""

    def __init__(self, lab, schema, backend):
        self.lab, self.schema, self.backend = lab, schema, backend
        self._met, self._writer = [], None

    def follow(self, step, as_printed):
        before, call = self._rows(), step.get("tool")
        if call and call not in self._met:
            self._met.append(call)
            self._act(step, before, find_tool(call["name"]), call["arguments"])
            return
        as_printed()
        # A supervisor's pass is the library's own upkeep of every queue.
        if not call and "boss.supervise()" not in step.get("code", {}).get("text", ""):
            assert self._is_as(before), f"This step has no action: {step}"

    def _act(self, step, before, tool, arguments):
        lab = self.lab
        self._writer = self._writer or Writer(lab, self.backend, TABLES[self.backend.name][0], self.schema)
        self._writer.keep_only(self._writer.grants_for(tool.action))
        printed = self._changes_of(step["sql"], before) if "sql" in step else None
        if tool.name == "retry_all_failed":
            # Each picks its own job for a trial, so they are compared on all that they would go on to.
            arguments, printed = arguments | {"force": True}, None
            retried = self._changes_of(re.sub(r"LIMIT \d+", "LIMIT 999", step["sql"]), before) - self._changes(before)
            would_retry = lab.act(tool.name, **arguments | {"limit": 999}, dryRun=True)["count"]
            # A child's retry also changes its link, and its parent.
            assert would_retry == sum(not re.search("job_dependency|'state': 'failed'", row) for row in retried)
        preview = lab.act(tool.name, **arguments, dryRun=True)
        assert self._is_as(before)
        result = lab.act(tool.name, **arguments)
        assert (result["succeeded"], result["complete"]) == (preview["succeeded"], True)
        assert printed is None or printed == self._changes(before)

    def _changes_of(self, sql, before):
        self.lab.sql("BEGIN")
        self.lab.sql(sql)
        changes = self._changes(before)
        self.lab.sql("ROLLBACK")
        return changes

    def _rows(self):
        return [
            {"table": table, **row["job"], "locked_until_ms": None}
            for table in TABLES[self.backend.name][1]
            for row in self.lab.sql(f'SELECT to_json(job) AS job FROM "{self.schema}".{table} AS job')
        ]

    def _is_as(self, before):
        return Counter(map(str, self._rows())) == Counter(map(str, before))

    def _changes(self, before):
        """The rows, in which a time that was not there before is only known to be new."""
        old = {(name, value) for row in before for name, value in row.items() if _FROM_A_CLOCK.search(name)}
        return Counter(
            str(
                {
                    name: "new" if _FROM_A_CLOCK.search(name) and value and (name, value) not in old else value
                    for name, value in row.items()
                }
            )
            for row in self._rows()
        )
