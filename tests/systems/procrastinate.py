from types import MappingProxyType

from queue_doctor.backends.procrastinate import Procrastinate
from queue_doctor.demo.python import run_app
from queue_doctor.demo.scenes import procrastinate as scene
from tests.systems.driver import PythonDriver
from tests.systems.driver import fill as fill

VERSIONS = ("3.10.0",)
MAIL_ERROR = {"class": "unknown", "phrase": "shop.tasks.mail"}
DEMO_FAULTS = {
    ("retry-storm", ("receipts",)),
    ("queue-not-draining", ("webhooks",)),
    ("stuck-jobs", ("ledgers",)),
    ("blocked-key", ("ledgers",)),
    ("queue-not-draining", ("ledgers",)),
}
DEMO_HEALTHY = {"thumbnails", "reminders", "transcoding"}


class ProcrastinateApp(PythonDriver):
    backend, scene = Procrastinate(), scene
    abilities = frozenset({"backoff", "heartbeats", "completions", "start_times"})
    stuck = ("heartbeat", "critical")
    fresh_columns = MappingProxyType({"id": "id + copy * 1000"})
    payload_columns = (("procrastinate_jobs", "args", "id"),)
    date_runs = """
        UPDATE procrastinate_jobs SET attempts = starts FROM run WHERE id::text = run.job;
        UPDATE procrastinate_events
        SET at = CASE type WHEN 'deferred' THEN arrived WHEN 'started' THEN started ELSE finished END
        FROM run WHERE job_id::text = run.job"""
    select_jobs = "SELECT id, status::text AS state FROM procrastinate_jobs WHERE queue_name = %s"
    phases = MappingProxyType(
        {"todo": "waiting", "doing": "running", "succeeded": "completed", "failed": "failed", "cancelled": "cancelled"}
    )

    def take(self, queue, count):
        """With the calls that a worker makes, but nothing runs the jobs or sends a heartbeat."""
        worker = self.app.evaluate("await app.job_manager.register_worker()")
        fetch = f"(await app.job_manager.fetch_job([{queue!r}], {worker})).id"
        return [self.app.evaluate(fetch) for _ in range(count)]

    def tick(self, queue, number):
        self.add(queue, 0)
        job = f"app.configure_task('shop.tasks.{queue}', queue={queue!r}).make_new_job(timestamp={number})"
        return self.app.evaluate(f"await app.job_manager.defer_periodic_job({job}, '', {number})")

    def set_payloads(self, queue, expression):
        self.sql(f"UPDATE procrastinate_jobs SET args = {expression} WHERE queue_name = %s", queue)

    def shift(self, ids, interval):
        self.move_times("procrastinate_events", "at", ids, interval, key="job_id")

    def multiply(self, queue, times):
        self.sql("SET session_replication_role = replica")
        super().multiply(queue, times)
        self.sql(f"""INSERT INTO procrastinate_events (job_id, type, at)
                     SELECT job_id + copy * 1000, type, at
                     FROM procrastinate_events, generate_series(1, {times}) AS copy
                     WHERE job_id + 1000 IN (SELECT id FROM procrastinate_jobs) ORDER BY at""")
        self.sql("RESET session_replication_role")


def install(lab, version, schema):
    return ProcrastinateApp(lab, schema, lab.enter_context(run_app("procrastinate", print)))


DRIVERS = {"procrastinate": ProcrastinateApp}
