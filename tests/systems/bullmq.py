import json
from pathlib import Path
from types import MappingProxyType

from psycopg.conninfo import conninfo_to_dict

from queue_doctor.backends.bullmq import BullMq
from queue_doctor.demo.node import NodeProject
from tests.support.node_process import NodeProcess
from tests.systems.driver import RATE_LIMIT, Driver

VERSIONS = ("6.9.0",)
HOUR = 3_600_000

DEMO_FAULTS = {
    ("retry-storm", ("crm-sync",)),
    ("stuck-jobs", ("pdf-render",)),
    ("poison-job", ("image-resize",)),
    ("blocked-flow", ("order-invoices",)),
    ("missed-schedule", ("weekly-digest",)),
    ("queue-not-draining", ("weekly-digest",)),
    ("queue-not-draining", ("search-index",)),
    ("queue-not-draining", ("newsletter",)),
    ("queue-not-draining", ("geocode",)),
}
DEMO_HEALTHY = {"page-views", "push-alerts", "trial-reminders"}

_JOB_TIMES = ("added_at_ms", "process_at_ms", "processed_at_ms", "finished_at_ms", "locked_until_ms")


class Bull(NodeProcess):
    """A Node process with the real library, pointed at one schema. Handlers are JavaScript, with `job` in scope."""

    def __init__(self, lab, schema):
        address = conninfo_to_dict(lab.admin_url)
        connection = {key: address.get(key) for key in ("host", "port", "user", "password")}
        connection |= {"database": address["dbname"], "schema": schema}
        project = NodeProject.install(Path(__file__).with_name("bullmq_node"), print)
        self.lab, self.schema = lab, schema
        super().__init__(lab.enter_context(project.run("driver.mjs", {"CONNECTION": json.dumps(connection)})))

    def on(self, queue, expression):
        """Evaluates an expression in which `queue` is that Queue."""
        return self.js(f"return await withQueue({json.dumps(queue)}, async queue => {expression})")

    def add(self, queue, count=1, name="task", **options):
        """Each job's data holds its number, as `n`."""
        jobs = [{"name": name, "data": {"n": n}, "opts": options} for n in range(count)]
        return self.on(queue, f"(await queue.addBulk({json.dumps(jobs)})).map(job => job.id)")

    def add_flow(self, flow):
        return self.js(f"return (await addFlow({json.dumps(flow)})).job.id")

    def work(self, queue, runs, handler="", **options):
        """Runs a worker until that many attempts have ended."""
        self.js(f"await work({json.dumps(queue)}, {runs}, async job => {{ {handler} }}, {json.dumps(options)})")

    def take(self, queue, count=1, **options):
        """Locks jobs as a worker does, and is gone without finishing them."""
        self.js(f"""
            const taker = worker({json.dumps(queue)}, null, {json.dumps(options)})
            for (let n = 0; n < {count}; n++) await taker.getNextJob(`token-${{n}}`, {{ block: false }})
            await taker.close(true)""")

    def stall(self, queue, times, limit):
        """Has one worker after another die with the job, and the library's own check take it back."""
        for _ in range(times):
            self.take(queue)
            self.backdate(queue, 60_000)
            self.js(f"""
                const checker = worker({json.dumps(queue)}, null, {{ stalledInterval: 20, maxStalledCount: {limit} }})
                const stalled = new Promise(done => checker.on('stalled', done))
                await checker.startStalledCheckTimer()
                await stalled
                await checker.close()""")

    def backdate(self, queue, milliseconds):
        shifts = ", ".join(f"{column} = {column} - {milliseconds}" for column in _JOB_TIMES)
        for change in (f"job SET {shifts}", f"event SET created_at_ms = created_at_ms - {milliseconds}"):
            self.lab.sql(f'UPDATE "{self.schema}".{change} WHERE queue = %s', queue)
        self.lab.sql(f"""DELETE FROM "{self.schema}".meta WHERE queue = %s AND field = 'stalled-check'""", queue)


class BullMqDriver(Driver):
    backend = BullMq()
    abilities = frozenset({"errors", "backoff", "heartbeats", "completions", "start_times", "rescues"})
    stuck = ("lease", "critical")
    select_jobs = "SELECT id, state::text FROM job WHERE queue = %s ORDER BY seq"
    phases = MappingProxyType(
        dict.fromkeys(("waiting", "delayed", "waiting-children"), "waiting")
        | {"active": "running", "completed": "completed", "failed": "failed"}
    )
    fresh_columns = MappingProxyType({"id": "id || '-' || copy", "seq": "seq + copy * 1000"})
    payload_columns = (("job", "data", "id"),)
    date_runs = """
        UPDATE job SET added_at_ms = extract(epoch FROM arrived) * 1000,
            process_at_ms = process_at_ms - added_at_ms + extract(epoch FROM arrived) * 1000,
            processed_at_ms = extract(epoch FROM started) * 1000, finished_at_ms = extract(epoch FROM finished) * 1000,
            attempts_made = starts, attempts_started = starts FROM run WHERE id = run.job;
        UPDATE event SET created_at_ms = 1000 * extract(epoch FROM CASE
            WHEN event IN ('added', 'waiting') THEN arrived WHEN event = 'active' THEN started ELSE finished END)
        FROM run WHERE data->>'jobId' = run.job"""
    index = "job_ready_idx"
    accompanying = MappingProxyType({"missed-schedule report": ["queue-not-draining report"]})

    def install(self, is_new):
        self.node, self._queues = Bull(self.lab, self.schema), 0
        self.node.on("mail", "queue.waitUntilReady().then(() => null)")

    def add(self, queue, count=1, *, attempts=1, delay=0, lock=None, task=None):
        options = {"attempts": attempts, "delay": 1000 * delay, **({"backoff": HOUR} if attempts == 2 else {})}
        if not self.sql(self.select_jobs, queue):
            # Generated ids start at 1 in every queue. The scenes need each to be one job's.
            self._queues += 1
            self.node.on(queue, "(await queue.add('first', {})).remove()")
            self.sql("SELECT setval(job_id_seq_name(%s), %s)", queue, 1000 * self._queues)
        options |= {"deduplication": {"id": lock}} if lock else {}
        return self.node.add(queue, count, task or "task", **options)

    def _due(self, queue):
        is_due = "state = 'waiting' OR state = 'delayed' AND process_at_ms <= extract(epoch FROM now()) * 1000"
        paused = "SELECT FROM meta WHERE queue = job.queue AND field = 'paused' AND value = '1'"
        due = f"SELECT id FROM job WHERE queue = %s AND ({is_due}) AND NOT EXISTS ({paused}) ORDER BY seq"
        return [row["id"] for row in self.sql(due, queue)]

    def take(self, queue, count):
        before = self._due(queue)
        self.node.take(queue, count)
        return [each for each in before if each not in self._due(queue)]

    def work(self, queue, handler=""):
        if ids := self._due(queue):
            self.node.work(queue, len(ids), handler, skipStalledCheck=True)
        return ids

    def fail_due(self, queue, message=RATE_LIMIT):
        return self.work(queue, f"throw new Error(`{message.format(n='${job.data.n}')}`)")

    def shift(self, ids, interval):
        moved = f"- (extract(epoch FROM interval '{interval}') * 1000)::int8"
        self.sql(f"UPDATE job SET {', '.join(f'{at} = {at} {moved}' for at in _JOB_TIMES)} WHERE id = ANY (%s)", ids)
        self.sql(f"UPDATE event SET created_at_ms = created_at_ms {moved} WHERE data->>'jobId' = ANY (%s)", ids)

    def clear(self):
        self.sql("TRUNCATE job, event CASCADE")

    def run_for(self, queue, interval):
        ids = super().run_for(queue, interval)
        self.sql("UPDATE job SET locked_until_ms = extract(epoch FROM now()) * 1000 + 30000 WHERE id = ANY (%s)", ids)
        return ids

    def set_payloads(self, queue, expression):
        self.sql(f"UPDATE job SET data = {expression} WHERE queue = %s", queue)

    def crash(self, queue, times):
        self.node.stall(queue, times, limit=10)

    def miss_schedule(self, queue):
        self.node.on(queue, f"queue.upsertJobScheduler('daily', {{ every: {24 * HOUR} }}).then(() => null)")
        self.node.backdate(queue, 6 * HOUR)
        self.sql(f"UPDATE scheduler SET next_run_ms = next_run_ms - {6 * HOUR}")
        self.sql("UPDATE job SET id = 'repeat:daily:' || next_run_ms FROM scheduler")

    def add_flow(self, queue, child_queue):
        children = [{"name": "part", "queueName": child_queue, "data": {"n": 0}}]
        parent = self.node.add_flow({"name": "whole", "queueName": queue, "children": children})
        return parent, self._due(child_queue)[0]

    def settle_flows(self):
        """A child releases its parent as it completes."""


def install(lab, version, schema):
    bull = Bull(lab, schema)
    bull.on("mail", "queue.waitUntilReady().then(() => null)")
    lab.grant(schema, BullMq())
    return bull


def fill(lab, bull, schema):
    # Generated ids start at 1 in every queue, and the suite looks a job up by its id alone.
    jobs = [{"name": "send", "data": {"n": n}, "opts": {"jobId": f"mail-{n}"}} for n in range(30)]
    bull.on("mail", f"queue.addBulk({json.dumps(jobs)}).then(() => null)")
    bull.work("mail", 30, "throw new Error(`HTTP 429 for request ${job.data.n}`)")
    bull.add("slow", 2)
    bull.take("slow", 2)
    bull.backdate("slow", 5 * HOUR)
    bull.add("idle", 5)
    bull.backdate("idle", 2 * HOUR)
    bull.add("calm", 3)
    bull.work("calm", 3)
    bull.add("calm", delay=24 * HOUR)
    return "mail-0"


DRIVERS = {"bullmq": BullMqDriver}
