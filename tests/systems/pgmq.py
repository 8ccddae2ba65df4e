import re
from collections import Counter

from pgmq.install import get_embedded_install_sql

from queue_doctor.backends.pgmq import Pgmq
from queue_doctor.db.sql import identifier
from tests.systems.driver import Driver
from tests.systems.driver import fill as fill

VERSIONS = ("without-read-times", "1.13.0")
RULES_LACKING = {"without-read-times": {"run-time-changed"}}
MAIL_ERROR = {}
"""It records no failures."""
IDS_PER_QUEUE = 1_000_000


def install_script(schema="pgmq", *, has_read_times=True):
    script = re.sub(r"\bpgmq\b", schema, get_embedded_install_sql())
    return script if has_read_times else re.sub(r"(\w+\.)?last_read_at[^,\n]*,", "", script)


class PgmqDriver(Driver):
    """Calls PGMQ's own functions. Each queue's ids begin elsewhere, as the shared scenes name a job by its id alone."""

    backend = Pgmq()
    abilities = frozenset({"completions", "start_times", "rescues", "fixed_leases"})
    storm_rule = "poison-job"
    stuck = ("lease", "critical")
    times = "enqueued_at last_read_at vt"
    has_read_times = True

    def install(self, is_new):
        self.queues = []
        if not self.sql("SELECT to_regclass('meta') AS id")[0]["id"]:
            self.sql(install_script(self.schema, has_read_times=self.has_read_times))

    def call(self, function, *values):
        return self.sql(f"SELECT * FROM {self.schema}.{function}({', '.join(['%s'] * len(values))})", *values)

    def table(self, kind, queue):
        return identifier(f"{kind}_{queue.lower()}").replace("%", "%%")

    def create(self, queue, how="create"):
        if queue not in self.queues:
            self.call(how, queue)
            sequence = "pg_get_serial_sequence(quote_ident(%s), 'msg_id')"
            first = 1 + IDS_PER_QUEUE * len(self.queues)
            self.sql(f"SELECT setval({sequence}, %s, false)", f"q_{queue.lower()}", first)
            self.queues.append(queue)

    def add(self, queue, count=1, *, delay=0, attempts=None):
        self.create(queue)
        send = f"SELECT {self.schema}.send(%s, jsonb_build_object('n', n), %s::int) AS id FROM generate_series(1, %s) n"
        return [row["id"] for row in self.sql(send, queue, delay, count)]

    def take(self, queue, count, seconds=30):
        return sorted(row["msg_id"] for row in self.call("read", queue, seconds, count))

    def work(self, queue, ending="archive"):
        ids = self.take(queue, 100_000)
        self.sql(f"SELECT {self.schema}.{ending}(%s, %s::int8[])", queue, ids)
        return ids

    def fail_due(self, queue, message=None, times=3):
        """A consumer that fails just does not acknowledge its messages."""
        return [self.take(queue, 100_000, 0) for _ in range(times)][-1]

    def crash(self, queue, times):
        self.fail_due(queue, times=times)

    def run_for(self, queue, interval):
        ids = self.add(queue)
        self.take(queue, 1, 4 * 3600)
        self.shift(ids, interval)
        return ids

    def record(self, queue, runs):
        runs = sorted(runs, reverse=True)
        for job, run in zip(self.complete(queue, len(runs)), runs, strict=True):
            ago = "now() - %s * interval '1 s'"
            self.sql(
                f"UPDATE {self.table('a', queue)} SET read_ct = %s, archived_at = {ago}, last_read_at = {ago}, "
                f"enqueued_at = {ago} WHERE msg_id = %s",
                *(run.starts, run.ago, run.ago + run.ran, run.ago + run.ran + run.waited, job),
            )

    def clear(self):
        """drop_queue passes over a queue whose tables' names were cut short."""
        tables = [self.table(kind, queue).replace("%%", "%") for queue in self.queues for kind in "qa"]
        self.sql("".join(f"DROP TABLE IF EXISTS {table}; " for table in tables) + "DELETE FROM meta")
        self.queues.clear()

    def set_payloads(self, queue, expression):
        self.sql(f"UPDATE {self.table('q', queue)} SET message = {expression}")

    def shift(self, ids, interval):
        for queue in {self.queues[job // IDS_PER_QUEUE] for job in ids}:
            self.move_times(self.table("q", queue), self.times, ids, interval, "msg_id")
            self.move_times(self.table("a", queue), f"{self.times} archived_at", ids, interval, "msg_id")

    def _jobs(self, queue):
        return self.sql(
            f"""SELECT msg_id, CASE WHEN read_ct > 0 AND vt > now() THEN 'running' ELSE %s END AS state
                FROM {self.table("q", queue)} UNION ALL SELECT msg_id, 'completed' FROM {self.table("a", queue)}""",
            "waiting",
        )

    def backdate(self, queue, interval):
        self.shift([row["msg_id"] for row in self._jobs(queue)], interval)

    def states(self, queue):
        return Counter(row["state"] for row in self._jobs(queue))


class WithoutReadTimes(PgmqDriver):
    """The same script less `last_read_at`, which older versions lack."""

    times = "enqueued_at vt"
    has_read_times = False


def install(lab, version, schema="pgmq"):
    return (PgmqDriver if version == VERSIONS[-1] else WithoutReadTimes)(lab, schema)


DRIVERS = {"pgmq": PgmqDriver}
