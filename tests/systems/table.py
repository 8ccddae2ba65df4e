"""Two job tables as people write them by hand, each with the SQL that its workers would run."""

import tempfile
import tomllib
from pathlib import Path
from types import MappingProxyType

from queue_doctor.backends.table.mapped import MappedTable
from queue_doctor.backends.table.mapping import TableMapping
from queue_doctor.db.sql import identifier
from tests.systems.driver import RATE_LIMIT, Driver
from tests.systems.driver import fill as fill

VERSIONS = ("status",)


def mapped(block, schema="work_queue"):
    return MappedTable(TableMapping.model_validate(tomllib.loads(block.replace("SCHEMA", schema))["tables"][0]))


def configure(lab, text):
    """From here on, the lab's tools are called with this config file."""
    path = Path(lab.enter_context(tempfile.TemporaryDirectory())) / "config.toml"
    path.write_text(text)
    lab.settings["config"] = path


class StatusTable(Driver):
    """It has a status column, and keeps its finished jobs. A retry waits in the same row."""

    block = """
        [[tables]]
        table = "SCHEMA.jobs"
        queue = "queue"
        task = "kind"
        payload = "payload"
        createdAt = "created_at"
        dueAt = "run_at"
        startedAt = "started_at"
        finishedAt = "finished_at"
        updatedAt = "updated_at"
        attempts = "attempts"
        maxAttempts = "max_attempts"
        resets = "resets"
        error = "last_error"
        worker = "worker"
        state = "status"
        states = { waiting = "pending", running = "running", completed = "done", failed = "failed" }
    """
    definition = """
        CREATE TYPE job_status AS ENUM ('pending', 'running', 'done', 'failed');
        CREATE TABLE jobs (
            id bigserial PRIMARY KEY, queue text NOT NULL, kind text NOT NULL, payload jsonb,
            status job_status NOT NULL DEFAULT 'pending', attempts int NOT NULL DEFAULT 0, max_attempts int NOT NULL,
            resets int NOT NULL DEFAULT 0, last_error text, worker text, created_at timestamptz NOT NULL DEFAULT now(),
            run_at timestamptz NOT NULL DEFAULT now(), updated_at timestamptz NOT NULL DEFAULT now(),
            started_at timestamptz, finished_at timestamptz)
    """
    backend = mapped(block)
    abilities = frozenset({"errors", "backoff", "completions", "start_times", "rescues"})
    fresh_columns = MappingProxyType({"id": "id + copy * 1000"})
    payload_columns = (("jobs", "payload", "id"),)
    date_runs = """UPDATE jobs SET created_at = arrived, run_at = arrived, started_at = started, finished_at = finished,
                       updated_at = finished, attempts = starts FROM run WHERE id::text = run.job"""
    select_jobs = "SELECT id, status::text AS state FROM jobs WHERE queue = %s"
    phases = MappingProxyType({"pending": "waiting", "running": "running", "done": "completed", "failed": "failed"})

    def __init__(self, lab, schema, app=None):
        self.backend = mapped(self.block, schema)
        configure(lab, self.block.replace("SCHEMA", schema))
        super().__init__(lab, schema, app)

    def install(self, is_new):
        if is_new:
            self.sql(f"CREATE SCHEMA IF NOT EXISTS {identifier(self.schema)}; {self.definition}")

    def ids(self, text, *values):
        return sorted(row["id"] for row in self.sql(f"{text} RETURNING id", *values) or ())

    def add(self, queue, count=1, *, task="", attempts=1, delay=0):
        return self.ids(
            """INSERT INTO jobs (queue, kind, payload, max_attempts, run_at)
               SELECT %s, %s, jsonb_build_object('n', n), %s, now() + %s * interval '1 s'
               FROM generate_series(0, %s::int - 1) AS n""",
            *(queue, task or "shop.Task", attempts, delay, count),
        )

    def take(self, queue, count=None):
        return self.ids(
            """UPDATE jobs SET status = 'running', attempts = attempts + 1, worker = 'web-2', started_at = now(),
                               updated_at = now()
               WHERE id IN (SELECT id FROM jobs WHERE queue = %s AND status = 'pending' AND run_at <= now()
                            ORDER BY id LIMIT %s FOR UPDATE SKIP LOCKED)""",
            *(queue, count),
        )

    def work(self, queue):
        done = "UPDATE jobs SET status = 'done', finished_at = now(), updated_at = now() WHERE id = ANY (%s)"
        return self.ids(done, self.take(queue))

    def fail_due(self, queue, message=RATE_LIMIT):
        return self.ids(
            """UPDATE jobs SET updated_at = now(), last_error = replace(%s, '{n}', coalesce(payload->>'n', '')),
                   status = CASE WHEN attempts < max_attempts THEN 'pending' ELSE 'failed' END::job_status,
                   run_at = CASE WHEN attempts < max_attempts THEN now() + interval '1 h' ELSE run_at END,
                   finished_at = CASE WHEN attempts >= max_attempts THEN now() END
               WHERE id = ANY (%s)""",
            *(f"Error: {message}\n    at run (/app/worker.js:12:9)", self.take(queue)),
        )

    def crash(self, queue, times):
        for _ in range(times):
            self.take(queue, 1)
            self.sql("UPDATE jobs SET status = 'pending', resets = resets + 1 WHERE status = 'running'")

    def set_payloads(self, queue, expression):
        self.sql(f"UPDATE jobs SET payload = {expression} WHERE queue = %s", queue)

    def shift(self, ids, interval):
        self.move_times("jobs", "created_at run_at updated_at started_at finished_at", ids, interval)


class BareTable(StatusTable):
    """It has no status, deletes a job that succeeds, mixes its times' encodings, and has names that need quotes."""

    block = """
        [[tables]]
        table = "SCHEMA.jobs"
        queue = "Queue Name"
        task = { column = "payload", path = "kind" }
        payload = "payload"
        zone = "America/New_York"
        createdAt = "createdAt"
        dueAt = { column = "runAt", unit = "milliseconds", none = 0 }
        startedAt = { column = "lockedAt", unit = "seconds" }
        updatedAt = "updatedAt"
        attempts = "failures"
        attemptsCount = "failures"
        error = "error"
        states.waiting = {}
        states.running = { lockedAt = { isNull = false } }
        states.failed = { failures = { atLeast = "limit" } }
    """
    definition = """
        CREATE TABLE jobs (
            id uuid PRIMARY KEY DEFAULT gen_random_uuid(), "Queue Name" text NOT NULL, payload json, n int,
            failures int NOT NULL DEFAULT 0, "limit" int NOT NULL, error text NOT NULL DEFAULT '', "lockedAt" int,
            "runAt" bigint NOT NULL, "createdAt" timestamp NOT NULL DEFAULT timezone('America/New_York', now()),
            "updatedAt" timestamp NOT NULL DEFAULT timezone('America/New_York', now()))
    """
    backend = mapped(block)
    abilities = frozenset({"errors", "backoff", "start_times"})
    accompanying = MappingProxyType({"table-growth log": ["retention-window log"]})
    fresh_columns = MappingProxyType({"id": "gen_random_uuid()"})
    date_runs = """UPDATE jobs SET "createdAt" = timezone('America/New_York', arrived),
                       "updatedAt" = timezone('America/New_York', finished) FROM run WHERE id::text = run.job"""
    select_jobs = """
        SELECT id, CASE WHEN failures >= "limit" THEN 'failed' WHEN "lockedAt" IS NULL THEN 'pending' ELSE 'running' END
               AS state FROM jobs WHERE "Queue Name" = %s"""

    def add(self, queue, count=1, *, task="", attempts=1, delay=0):
        return self.ids(
            """INSERT INTO jobs ("Queue Name", payload, n, "limit", "runAt")
               SELECT %s, json_build_object('kind', %s::text), n, %s,
                      coalesce(1000 * (extract(epoch FROM now()) + nullif(%s::int, 0)), 0)
               FROM generate_series(0, %s::int - 1) AS n""",
            *(queue, task or "shop.Task", attempts, delay, count),
        )

    def take(self, queue, count=None):
        return self.ids(
            """UPDATE jobs SET "lockedAt" = floor(extract(epoch FROM now())) WHERE id IN (
                   SELECT id FROM jobs WHERE "Queue Name" = %s AND "lockedAt" IS NULL AND failures < "limit"
                   AND "runAt" <= 1000 * extract(epoch FROM now())
                       AND "createdAt" <= timezone('America/New_York', now())
                   ORDER BY id LIMIT %s FOR UPDATE SKIP LOCKED)""",
            *(queue, count),
        )

    def work(self, queue):
        return self.ids("DELETE FROM jobs WHERE id = ANY (%s)", self.take(queue))

    def fail_due(self, queue, message=RATE_LIMIT):
        trace = f'Traceback (most recent call last):\n  File "/work.py", line 3, in run\n    go()\nOSError: {message}\n'
        return self.ids(
            """UPDATE jobs SET "lockedAt" = NULL, failures = failures + 1, error = replace(%s, '{n}', n::text),
                   "updatedAt" = DEFAULT, "runAt" = 1000 * (extract(epoch FROM now()) + 3600) WHERE id = ANY (%s)""",
            *(trace, self.take(queue)),
        )

    def set_payloads(self, queue, expression):
        self.sql(f"""UPDATE jobs SET payload = {expression} WHERE "Queue Name" = %s""", queue)

    def shift(self, ids, interval):
        seconds = f"extract(epoch FROM interval '{interval}')"
        self.move_times("jobs", '"createdAt" "updatedAt"', ids, interval)
        self.sql(
            f"""UPDATE jobs SET "runAt" = coalesce(nullif("runAt", 0) - 1000 * {seconds}, 0),
                    "lockedAt" = "lockedAt" - {seconds} WHERE id = ANY (%s::uuid[])""",
            ids,
        )


def install(lab, version, schema):
    return StatusTable(lab, schema)


DRIVERS = {"table": StatusTable, "bare_table": BareTable}
