from datetime import UTC, datetime, timedelta
from types import MappingProxyType

from queue_doctor.backends.pgboss import PgBoss
from queue_doctor.backends.pgboss.version10 import PgBoss10
from tests.support.lab import JOB_TIMES, LATEST, SUPPORTED
from tests.systems import pgboss_scenes
from tests.systems.driver import RATE_LIMIT, Driver

ARCHIVING = "10.4.2"
VERSIONS = (ARCHIVING, *SUPPORTED)
DEMO_FAULTS = {
    ("retry-storm", ("mail/send",)),
    ("expiry-overrun", ("catalog/sweep",)),
    ("stuck-jobs", ("images/resize",)),
    ("blocked-key", ("images/resize",)),
    ("queue-not-draining", ("images/resize",)),
    ("missed-schedule", ("reports/daily",)),
    ("duplicate-registration", ("billing/sync",)),
    ("retention-window", ("crm/export",)),
    ("dead-queue", ("legacy/fax",)),
}
DEMO_HEALTHY = {"orders/confirm", "orders/dead-letter", "video/transcode", "trials/remind", "invoices/monthly"}


class PgBossDriver(Driver):
    backend = PgBoss()
    abilities = frozenset({"errors", "backoff", "completions", "start_times", "rescues"})
    largest_table = "job_common"
    stuck = ("age", "critical")
    # A job outlives its expiry by hours only if the supervisor is not doing its work.
    accompanying = MappingProxyType(dict.fromkeys(("stuck-jobs slow", "stuck-jobs ledger"), ("maintenance-stalled",)))
    select_jobs = "SELECT id, state::text FROM job WHERE name = %s ORDER BY data->'n'"
    phases = MappingProxyType(
        {"created": "waiting", "retry": "waiting", "active": "running"}
        | {state: state for state in ("completed", "failed", "cancelled")}
    )
    fresh_columns = MappingProxyType({"id": "gen_random_uuid()"})
    payload_columns = (("job", "data", "id"),)
    date_runs = """UPDATE job SET created_on = arrived, start_after = arrived, started_on = started,
                   completed_on = finished, retry_count = starts - 1 FROM run WHERE id::text = run.job"""

    def install(self, is_new):
        self.node, self._added = self.lab.start(schema=self.schema), []
        self.missing_actions = () if self.lab.version == LATEST else ("pause_queue", "resume_queue")
        self.index = "job_common_i11" if self.lab.version == LATEST else "job_common_i5"

    def add(self, queue, count=1, *, attempts=1, delay=0, lock=None, task=None, **queue_options):
        # Finished jobs are kept for ever, as in the other systems.
        self.node.createQueue(
            queue, {"deleteAfterSeconds": 0, "policy": "singleton" if lock else "standard", **queue_options}
        )
        # A released job needs a retry to run again.
        options = {"retryLimit": attempts - 1, "retryDelay": 3600 * (attempts == 2), "startAfter": delay}
        ids = [
            self.node.send(queue, {"n": n}, options | ({"singletonKey": lock} if lock else {})) for n in range(count)
        ]
        self._added += ids
        return ids

    def complete(self, queue, count):
        self.add(queue, 0)
        self.node.insert(queue, [{"data": {"n": n}} for n in range(count)])
        return self.work(queue)

    def take(self, queue, count):
        ids = [job["id"] for job in self.node.fetch(queue, {"batchSize": count})] if count else []
        return sorted(ids, key=[*self._added, *ids].index)

    def work(self, queue):
        ran = []
        while ids := self.take(queue, 1 if self.node.getQueue(queue)["policy"] == "singleton" else 1000):
            self.node.complete(queue, ids)
            ran += ids
        return ran

    def fail_due(self, queue, message=RATE_LIMIT):
        ids = self.take(queue, 1000)
        for n, job_id in enumerate(ids):
            self.node.fail(queue, job_id, {"name": "Error", "message": message.format(n=n)})
        return ids

    def shift(self, ids, interval):
        self.move_times("job", " ".join(JOB_TIMES), ids, interval)

    def run_for(self, queue, interval):
        ids = super().run_for(queue, interval)
        self.sql("UPDATE job SET expire_seconds = 23 * 3600 WHERE id = ANY (%s::uuid[])", ids)
        pgboss_scenes.supervised(self.lab)
        return ids

    def silence(self, queue, interval):
        pgboss_scenes.supervised(self.lab)

    def set_payloads(self, queue, expression):
        self.sql(f"UPDATE job SET data = {expression} WHERE name = %s", queue)

    def crash(self, queue, times):
        pgboss_scenes.lose_worker(self.lab, self.node, queue, times)

    def pile_up(self, queue):
        pgboss_scenes.ticks(self.lab, queue, [""], 4)
        ticks = [row["id"] for row in self.sql("SELECT id::text FROM job WHERE name = %s ORDER BY created_on", queue)]
        self._added += ticks
        return ticks

    def miss_schedule(self, queue):
        self.node.createQueue(queue)
        self.node.schedule(queue, f"0 {(datetime.now(UTC) - timedelta(hours=6)).hour} * * *")
        times = "created_on updated_on" + " sent_on" * (self.lab.version == LATEST)
        self.move_times("schedule", times, [queue], "30 days", key="name")

    def add_flow(self, queue, child_queue):
        self.add(queue, 0)
        self.node.createQueue(child_queue, {"retryLimit": 0})
        ids = self.node.flow([{"ref": "a", "name": child_queue}, {"ref": "b", "name": queue, "dependsOn": ["a"]}])
        return ids["b"], ids["a"]

    def settle_flows(self):
        self.node.resolveFlow()

    def dead_letter(self, queue, count):
        self.node.createQueue(f"{queue}_dlq")
        ids = self.fail(queue, count, deadLetter=f"{queue}_dlq")
        self.backdate(f"{queue}_dlq", "2 days")
        return ids

    def stall_maintenance(self):
        self.sql("UPDATE queue SET monitor_on = now() - interval '6 h'")

    def resume_maintenance(self, finding):
        self.paste(finding)


class PgBoss10Driver(PgBossDriver):
    """Whenever time is moved, the library archives what has then been finished for 12 hours."""

    backend = PgBoss10()
    largest_table = "archive"
    select_jobs = """SELECT id, state::text FROM (SELECT id, name, state, data FROM job
                     UNION ALL SELECT id, name, state, data FROM archive) AS job WHERE name = %s ORDER BY data->'n'"""
    payload_columns = (("job", "data", "id"), ("archive", "data", "id"))

    def install(self, is_new):
        self.node, self._added = install(self.lab, ARCHIVING, self.schema), []

    @property
    def index(self):
        return self.sql("SELECT partition_name || '_i5' AS name FROM queue WHERE name = 'mail'")[0]["name"]

    def record(self, queue, runs, message=RATE_LIMIT):
        failed = super().record(queue, runs, message)
        self.node.archive()
        return failed

    def shift(self, ids, interval):
        super().shift(ids, interval)
        self.move_times("archive", " ".join([*JOB_TIMES, "archived_on"]), ids, interval)
        self.node.archive()

    def run_for(self, queue, interval):
        ids = Driver.run_for(self, queue, interval)
        self.sql("UPDATE job SET expire_in = '23 h' WHERE id = ANY (%s::uuid[])", ids)
        self.silence(queue, interval)
        return ids

    def silence(self, queue, interval):
        self.sql("UPDATE version SET maintained_on = now()")

    def crash(self, queue, times):
        for _ in range(times):
            self.shift(self.take(queue, 1), "20 min")
            self.node.expire()

    def stall_maintenance(self):
        self.sql("UPDATE version SET maintained_on = now() - interval '6 h'")


def install(lab, version, schema):
    """Makes the schema with the real library, grants `lab.role` its rights, and returns anything `fill` needs."""
    boss = lab.start(version, schema=schema)
    if version == ARCHIVING:
        lab.grant(schema)
        # Later versions take the queue first, and the scenes are written for them.
        boss.js("""const insert = boss.insert
                   boss.insert = (name, jobs) => insert(jobs.map(job => ({ name, ...job })))""")
    return boss


def fill(lab, boss, schema):
    """As far as the system has the notions. Returns the id of a failed job in "mail", or None if there are no ids.

    - mail: 30 jobs that have just failed for good, with "HTTP 429 for request <n>"
    - slow: 2 jobs that a worker took 5 hours ago, and died with
    - idle: 5 jobs that have been due for 2 hours, with no consumer
    - calm: 3 jobs that have completed, and 1 that is due tomorrow
    """
    ids = boss.fail_jobs("mail", 30, "new Error(`HTTP 429 for request ${n}`)")
    boss.take_jobs("slow", 2)
    boss.createQueue("idle")
    boss.insert("idle", [{"data": {}}] * 5)
    boss.complete_jobs("calm", 3)
    boss.sendAfter("calm", {}, None, 86400)
    lab.sql(f"""UPDATE "{schema}".job SET started_on = now() - interval '5h' WHERE name = 'slow'""")
    lab.sql(f"""UPDATE "{schema}".job SET start_after = now() - interval '2h' WHERE name = 'idle'""")
    return ids[0]


DRIVERS = {"pgboss": PgBossDriver, "pgboss-12.27.0": PgBossDriver, f"pgboss-{ARCHIVING}": PgBoss10Driver}
