"""PgQueuer, run in the tests' own process."""

import asyncio
import json
from datetime import timedelta
from functools import partial
from types import MappingProxyType
from uuid import uuid4

import anyio
import psycopg
from pgqueuer.adapters.persistence import qb
from pgqueuer.core import buffers
from pgqueuer.db import PsycopgDriver
from pgqueuer.executors import DatabaseRetryEntrypointExecutor
from pgqueuer.models import Context, CronExpressionEntrypoint
from pgqueuer.ports.repository import EntrypointExecutionParameter
from pgqueuer.qm import QueueManager
from pgqueuer.queries import Queries

from queue_doctor.backends.pgqueuer import PgQueuer
from tests.systems.driver import RATE_LIMIT, Driver
from tests.systems.driver import fill as fill

VERSIONS = ("1.6.0",)
HEARTBEAT_TIMEOUT, NEVER = timedelta(seconds=30), timedelta(days=365)


class PgQueuerApp(Driver):
    """Its entrypoints hold their failed jobs, unless `on_failure` is set to the library's default."""

    backend = PgQueuer()
    abilities = frozenset({"errors", "backoff", "heartbeats", "completions", "start_times", "rescues"})
    queues_are_tasks = True
    stuck = ("heartbeat", "critical")
    accompanying = MappingProxyType({"poison-job video": {"stuck-jobs video"}})
    on_failure = "hold"
    fresh_columns = MappingProxyType({"id": "id + copy * 1000"})
    date_runs = """
        UPDATE pgqueuer SET created = arrived, execute_after = arrived, updated = finished, attempts = starts - 1
        FROM run WHERE id::text = run.job;
        INSERT INTO pgqueuer_log (job_id, status, priority, entrypoint)
        SELECT job_id, status, priority, entrypoint FROM pgqueuer_log JOIN run ON job_id::text = run.job,
        generate_series(2, starts) WHERE status = 'picked';
        UPDATE pgqueuer_log
        SET created = CASE status WHEN 'queued' THEN arrived WHEN 'picked' THEN started ELSE finished END
        FROM run WHERE job_id::text = run.job"""
    select_jobs = """
        SELECT id, status::text AS state FROM (
            SELECT id, status, entrypoint FROM pgqueuer
            UNION ALL SELECT job_id, status, entrypoint FROM pgqueuer_log WHERE status IN ('successful', 'exception')
        ) AS job WHERE entrypoint = %s"""
    phases = MappingProxyType(
        {
            "queued": "waiting",
            "picked": "running",
            "successful": "completed",
            "failed": "failed",
            "exception": "deleted",
        }
    )

    def __init__(self, lab, schema, app=None, **settings):
        self.settings, self._attempts = qb.DBSettings(db_schema=schema, **settings), {}
        self.backend = PgQueuer(self.settings.prefix.lower())
        super().__init__(lab, schema, app)

    def install(self, is_new):
        self.run = self.lab.enter_context(asyncio.Runner()).run
        connection = self.run(psycopg.AsyncConnection.connect(self.lab.admin_url, autocommit=True))
        self.lab.callback(lambda: self.run(connection.close()))
        builders = (qb.QueryBuilderEnvironment, qb.QueryQueueBuilder, qb.QuerySchedulerBuilder)
        self.queries = Queries(PsycopgDriver(connection), *(builder(self.settings) for builder in builders))
        if is_new:
            self.run(self.queries.install())

    def add(self, queue, count=1, *, task="", attempts=1, delay=0, payload=None, priority=0, key=None):
        """Like the library's executors, `attempts` holds for the whole entrypoint."""
        self._attempts[queue] = attempts
        payloads = [json.dumps({"n": n}).encode() if payload is None else payload for n in range(count)]
        columns = [queue] * count, payloads, [priority] * count, [timedelta(seconds=delay)] * count, [key] * count
        return self.run(self.queries.enqueue(*columns)) if count else []

    def take(self, queue, count, *, timeout=NEVER, limit=0):
        """With the call that a worker makes, but nothing runs the jobs or sends a heartbeat."""
        entrypoints = {queue: EntrypointExecutionParameter(concurrency_limit=limit)}
        return [job.id for job in self.run(self.queries.dequeue(count, entrypoints, uuid4(), None, timeout))]

    def work(self, queue, handle=lambda job: None):
        """The library's manager dispatches every job that it can take. Returns their ids, once for each start."""
        manager, started = QueueManager(self.queries), []
        executor = partial(
            DatabaseRetryEntrypointExecutor,
            max_attempts=self._attempts.get(queue, 1) - 1,
            initial_delay=timedelta(hours=1),
            max_delay=timedelta(hours=1),
        )

        @manager.entrypoint(queue, on_failure=self.on_failure, executor_factory=executor)
        async def handler(job):
            started.append(job.id)
            handle(job)

        # Its own loop would wait for the jobs that are not yet due.
        async def drain():
            async with (
                buffers.JobStatusLogBuffer(max_size=1000, repository=self.queries) as results,
                buffers.HeartbeatBuffer(max_size=1000, repository=self.queries) as heartbeats,
            ):
                async for job in manager.fetch_jobs(1000, None, HEARTBEAT_TIMEOUT):
                    manager.job_context[job.id] = Context(cancellation=anyio.CancelScope(), resources={})
                    await manager._dispatch(job, results, heartbeats, HEARTBEAT_TIMEOUT)

        self.run(drain())
        return sorted(started)

    def fail_due(self, queue, message=RATE_LIMIT):
        def fail(job):
            raise RuntimeError(message.format(n=job.id))

        return self.work(queue, fail)

    def crash(self, queue, times):
        for _ in range(times):
            self.take(queue, 1, timeout=HEARTBEAT_TIMEOUT)
            self.backdate(queue, "1 min")
            self.silence(queue, "1 min")

    def shift(self, ids, interval):
        jobs = self.backend.job_table
        self.move_times(jobs, "created updated execute_after", ids, interval)
        self.move_times(f"{jobs}_log", "created", ids, interval, key="job_id")

    def backdate(self, queue, interval):
        logged = self.sql(f"SELECT job_id FROM {self.backend.job_table}_log WHERE entrypoint = %s", queue)
        self.shift([row["job_id"] for row in logged], interval)

    def silence(self, queue, interval):
        self.move_times(self.backend.job_table, "heartbeat", [queue], interval, key="entrypoint")

    def schedule(self, entrypoint, expression, ago):
        """Registers it as a scheduler would have done that long ago, with its first tick an hour later."""
        key = CronExpressionEntrypoint(entrypoint=entrypoint, expression=expression)
        self.run(self.queries.insert_schedule({key: timedelta(hours=1)}))
        [row] = self.sql("SELECT max(id) AS id FROM pgqueuer_schedules")
        self.move_times("pgqueuer_schedules", "created updated heartbeat next_run", [row["id"]], ago)
        return key

    def miss_schedule(self, queue):
        self.schedule(queue, "0 * * * *", "6 h")

    def clear(self):
        self.sql("TRUNCATE pgqueuer, pgqueuer_log")

    def set_payloads(self, queue, expression):
        self.sql(f"UPDATE pgqueuer SET payload = convert_to({expression}::text, 'UTF8') WHERE entrypoint = %s", queue)

    def multiply(self, queue, times):
        copies = f"generate_series(1, {times}) AS copy WHERE entrypoint = %s"
        job, log = "priority, created, updated, execute_after, status, entrypoint", "created, status, priority"
        self.sql(f"INSERT INTO pgqueuer (id, {job}) SELECT id + copy * 1000, {job} FROM pgqueuer, {copies}", queue)
        self.sql(
            f"""INSERT INTO pgqueuer_log (job_id, {log}, entrypoint, traceback)
                SELECT job_id + copy * 1000, {log}, entrypoint, traceback - 'traceback' FROM pgqueuer_log, {copies}""",
            queue,
        )


def install(lab, version, schema):
    return PgQueuerApp(lab, schema)


DRIVERS = {"pgqueuer": PgQueuerApp}
