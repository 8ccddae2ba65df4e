import json
from datetime import UTC, datetime
from pathlib import Path
from types import MappingProxyType
from uuid import uuid4

from queue_doctor.backends.oban import Oban
from queue_doctor.db.sql import identifier
from queue_doctor.demo.python import run_app
from queue_doctor.demo.scenes import oban as scene
from tests.systems.driver import RATE_LIMIT, PythonDriver
from tests.systems.driver import fill as fill

VERSIONS = ("elixir-fixture", "0.7.0")
RULES_LACKING = {"elixir-fixture": {"poison-job"}}
DEMO_FAULTS = {
    ("retry-storm", ("geocoding",)),
    ("queue-not-draining", ("shipping",)),
    ("unknown-handler", ("contacts",)),
    ("stuck-jobs", ("imports",)),
}
DEMO_HEALTHY = {"polling", "newsletters", "backups"}
NOW = "timezone('UTC', now())"


class ObanApp(PythonDriver):
    backend, scene = Oban(), scene
    abilities = frozenset({"errors", "backoff", "heartbeats", "completions", "start_times", "leader", "rescues"})
    stuck = ("heartbeat", "critical")
    fresh_columns = MappingProxyType({"id": "id + copy * 1000"})
    payload_columns = (("oban_jobs", "args", "id"),)
    date_runs = """UPDATE oban_jobs SET inserted_at = timezone('UTC', arrived), scheduled_at = timezone('UTC', arrived),
                       attempted_at = timezone('UTC', started), attempt = starts, max_attempts = starts,
                       completed_at = CASE state WHEN 'completed' THEN timezone('UTC', finished) END,
                       discarded_at = CASE state WHEN 'discarded' THEN timezone('UTC', finished) END
                   FROM run WHERE id::text = run.job"""
    leaders = "oban_leaders"
    select_jobs = "SELECT id, state::text FROM oban_jobs WHERE queue = %s"
    phases = MappingProxyType(
        dict.fromkeys(("available", "scheduled", "retryable"), "waiting")
        | {"executing": "running", "completed": "completed", "discarded": "failed", "cancelled": "cancelled"}
    )

    def take(self, queue, count):
        """With the calls that a producer makes, but nothing runs the jobs or sends a heartbeat."""
        uuid = str(uuid4())
        self.app.call("oban._query.insert_producer", uuid, "Oban", "web-2", queue, {"paused": False})
        fetch = f"await oban._query.fetch_jobs({count}, {queue!r}, 'web-2', {uuid!r})"
        return sorted(self.app.evaluate(f"[job.id for job in {fetch}]"))

    def rescue(self):
        self.app.call("oban._query.rescue_jobs", 300)

    def crash(self, queue, times):
        for _ in range(times):
            self.die_with(queue, 1, "6 min")
            self.rescue()
        self.sql(f"UPDATE oban_jobs SET scheduled_at = {NOW}")

    def stall_maintenance(self):
        self.elect()
        self.sql(f"UPDATE {self.leaders} SET expires_at = expires_at - interval '6 h'")

    def resume_maintenance(self, finding):
        self.elect()

    def elect(self):
        self.app.call("oban._query.attempt_leadership", "Oban", "web-1", 30)

    def tick(self, queue, number):
        return self.add(queue, meta={"cron": True, "cron_expr": "* * * * *", "cron_at": number})[0]

    def set_payloads(self, queue, expression):
        self.sql(f"UPDATE oban_jobs SET args = {expression} WHERE queue = %s", queue)

    def shift(self, ids, interval):
        self.move_times("oban_jobs", "inserted_at scheduled_at attempted_at completed_at discarded_at", ids, interval)


class ElixirFixture(ObanApp):
    """Writes the rows that Oban's basic engine does."""

    abilities = frozenset({"errors", "backoff", "completions", "start_times", "leader"})
    stuck = ("age", "warning")
    leaders = "oban_peers"

    def install(self, is_new):
        if is_new:
            self.sql(f"CREATE SCHEMA IF NOT EXISTS {identifier(self.schema)}")
            self.sql((Path(__file__).parent / "oban_elixir.sql").read_text())

    def add(self, queue, count=1, *, task="", attempts=1, delay=0, meta=None):
        rows = self.sql(
            f"""INSERT INTO oban_jobs (queue, worker, args, max_attempts, state, scheduled_at, meta)
                SELECT %s, %s, jsonb_build_object('n', n), %s, %s, {NOW} + %s * interval '1 s', %s
                FROM generate_series(0, %s::int - 1) AS n RETURNING id""",
            *(queue, task or "Shop.Worker", attempts, "scheduled" if delay else "available", delay),
            *(json.dumps(meta or {}), count),
        )
        return [row["id"] for row in rows]

    def take(self, queue, count=None):
        rows = self.sql(
            f"""UPDATE oban_jobs SET state = 'executing', attempt = attempt + 1, attempted_at = {NOW},
                                     attempted_by = ARRAY['shop@web-2', %s]
                WHERE id IN (SELECT id FROM oban_jobs WHERE queue = %s AND attempt < max_attempts AND (
                    state = 'available' OR state IN ('scheduled', 'retryable') AND scheduled_at <= {NOW}
                ) ORDER BY id LIMIT %s) RETURNING id""",
            *(str(uuid4()), queue, count),
        )
        return sorted(row["id"] for row in rows)

    hold = take

    def work(self, queue):
        ids = self.take(queue)
        self.sql(f"UPDATE oban_jobs SET state = 'completed', completed_at = {NOW} WHERE id = ANY (%s)", ids)
        return ids

    def fail_due(self, queue, message=RATE_LIMIT):
        ids = self.take(queue)
        for job in self.sql("SELECT * FROM oban_jobs WHERE id = ANY (%s)", ids):
            said = message if job["worker"] == "Shop.Worker" else f"unknown worker: {job['worker']}"
            report = (
                f"** (RuntimeError) {said.format(**job['args'])}\n"
                "    (shop 1.0.0) lib/shop/worker.ex:12: Shop.Worker.perform/1\n"
                "    (oban 2.23.0) lib/oban/queue/executor.ex:145: Oban.Queue.Executor.perform/1\n"
            )
            error = {"attempt": job["attempt"], "at": f"{datetime.now(UTC):%FT%T.%fZ}", "error": report}
            outcome = f"state = 'retryable', scheduled_at = {NOW} + interval '1 h'"
            if job["attempt"] >= job["max_attempts"]:
                outcome = f"state = 'discarded', discarded_at = {NOW}"
            self.sql(
                f"UPDATE oban_jobs SET {outcome}, errors = errors || %s::jsonb WHERE id = %s",
                *(json.dumps(error), job["id"]),
            )
        return ids

    def silence(self, queue, interval):
        """Its nodes leave no heartbeats to change."""

    def rescue(self):
        old = f"state = 'executing' AND attempted_at < {NOW} - interval '5 min'"
        self.sql(f"UPDATE oban_jobs SET state = 'available' WHERE {old} AND attempt < max_attempts")
        self.sql(f"UPDATE oban_jobs SET state = 'discarded', discarded_at = {NOW} WHERE {old}")

    def elect(self):
        self.sql("DELETE FROM oban_peers")
        self.sql(f"INSERT INTO oban_peers VALUES ('Oban', 'shop@web-1', {NOW}, {NOW} + interval '30 s')")


def install(lab, version, schema):
    if version == "elixir-fixture":
        return ElixirFixture(lab, schema)
    return ObanApp(lab, schema, lab.enter_context(run_app("oban", print)))


DRIVERS = {"oban": ObanApp, "elixir": ElixirFixture}
