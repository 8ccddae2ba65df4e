import json
from functools import cache
from pathlib import Path
from types import MappingProxyType
from urllib.parse import urlencode

from psycopg.conninfo import conninfo_to_dict

from queue_doctor.backends.grants import grants_sql
from queue_doctor.backends.graphile import Graphile
from queue_doctor.db.sql import identifier
from queue_doctor.demo.node import NodeProject
from tests.support.lab import eventually
from tests.support.node_process import NodeProcess
from tests.systems.driver import RATE_LIMIT, Driver

SCHEMA = "graphile_worker"
VERSIONS = ("0.16.6", "0.17.3", "0.18.0")
DEMO_FAULTS = {
    ("retry-storm", ("send_receipt",)),
    ("stuck-jobs", ("export_ledger",)),
    ("blocked-key", ("export_ledger",)),
    ("queue-not-draining", ("export_ledger",)),
    ("unknown-handler", ("sync_contact_v2",)),
    ("queue-not-draining", ("sync_contact_v2",)),
}
DEMO_HEALTHY = {"resize_avatar", "expire_trial", "reindex_account", "sync_contacts"}


@cache
def project():
    return NodeProject.install(Path(__file__).parent / "graphile_node", print)


class Worker(NodeProcess):
    """A Node process with the real library in `library`, its options in `options` and its WorkerUtils in `utils`."""

    def __init__(self, lab, version, schema):
        self.lab, self.version, self.schema = lab, version, schema
        address = conninfo_to_dict(lab.admin_url)
        url = f"postgres:///{address.pop('dbname')}?{urlencode(address)}"
        settings = {"GRAPHILE_VERSION": version, "GRAPHILE_URL": url, "GRAPHILE_SCHEMA": schema}
        super().__init__(lab.enter_context(project().run("driver.mjs", settings)))
        self.js("await utils.migrate()")

    def add(self, task, count=1, **spec):
        return self.js(f"""
            const ids = []
            for (let n = 0; n < {count}; n++) {{
              ids.push((await utils.addJob({json.dumps(task)}, {{ n }}, {json.dumps(spec)})).id)
            }}
            return ids""")

    def run(self, task, handler="() => {}"):
        """Runs every job of the task that is due."""
        self.js(f"await library.runOnce(options, {{ [{json.dumps(task)}]: {handler} }})")
        # The library does not always wait for the last outcome to be written.
        locked = f"SELECT FROM {identifier(self.schema)}.jobs WHERE task_identifier = %s AND locked_at IS NOT NULL"
        eventually(lambda: not self.lab.sql(locked, task))

    def fail(self, task, count, message="`HTTP 429 for request ${n}`", **spec):
        """Adds jobs and fails each once, by default for good. In the JavaScript expression, `n` counts up."""
        ids = self.add(task, count, **{"maxAttempts": 1, **spec})
        self.run(task, f"({{ n }}) => {{ throw new Error({message}) }}")
        return ids

    def hold(self, count, *tasks):
        """Returns once workers have taken this many jobs, which they never finish.

        They come from runOnce(), because a runner would free their locks once a test had backdated them by 4 hours.
        """
        self.js(f"""
            let left = {count}
            await new Promise((resolve, reject) => {{
              const hang = () => new Promise(() => --left || resolve())
              const taskList = Object.fromEntries({json.dumps(tasks)}.map(task => [task, hang]))
              const events = new EventEmitter().once('pool:create', ({{ workerPool }}) => {{ pool = workerPool }})
              library.runOnce({{ ...options, concurrency: {count}, taskList, events }}).catch(reject)
            }})""")

    def die_with(self, count, *tasks):
        """Another process takes this many jobs, and is killed."""
        doomed = Worker(self.lab, self.version, self.schema)
        doomed.hold(count, *tasks)
        doomed.kill()

    def crash(self, task, times):
        """The task's next job is taken this many times and never answered, and unlocked again between two."""
        for start in range(times):
            if start:
                self.js(f"await utils.forceUnlockWorkers({json.dumps(self.holders(task))})")
            self.hold(1, task)

    def holders(self, task):
        locked = f"SELECT locked_by FROM {identifier(self.schema)}.jobs WHERE task_identifier = %s"
        return [row["locked_by"] for row in self.lab.sql(f"{locked} AND locked_by IS NOT NULL", task)]

    def add_ticks(self, task, minutes, suffix=""):
        """The real scheduler backfills one job a minute. Each is then dated at its tick."""
        lab, schema = self.lab, identifier(self.schema)
        count = f"SELECT count(*) FROM {schema}._private_jobs"
        lab.sql(f"INSERT INTO {schema}._private_known_crontabs VALUES (%s, now() - interval '1 day')", task + suffix)
        payload = f" {{ only: {suffix!r} }}" if suffix else ""
        crontab = json.dumps(f"* * * * * {task} ?fill={minutes}m&id={task}{suffix}{payload}")
        wanted = lab.sql(count)[0]["count"] + minutes - 1
        self.js(f"globalThis.cron = await library.run({{ ...options, crontab: {crontab}, taskList: {{ x () {{}} }} }})")
        eventually(lambda: lab.sql(count)[0]["count"] >= wanted)
        self.js("await cron.stop()")
        tick = "(payload->'_cron'->>'ts')::timestamptz"
        dated = f"run_at = {tick}, created_at = {tick}, updated_at = {tick} WHERE {tick} IS NOT NULL"
        lab.sql(f"UPDATE {schema}._private_jobs SET {dated}")

    def sweep(self):
        """Starts a runner that sweeps at once, and has no task that the tests use."""
        self.js("await library.run({ ...options, taskList: { unused () {} } })")

    def backdate(self, task, interval):
        schema = identifier(self.schema)
        times = ("created_at", "updated_at", "run_at", "locked_at")
        shifts = ", ".join(f"{column} = {column} - interval '{interval}'" for column in times)
        self.lab.sql(
            f"""WITH moved AS (
                    UPDATE {schema}._private_jobs SET {shifts}
                    WHERE id IN (SELECT id FROM {schema}.jobs WHERE task_identifier = %s) RETURNING *)
                UPDATE {schema}._private_job_queues AS queue SET locked_at = moved.locked_at
                FROM moved WHERE queue.id = moved.job_queue_id AND moved.locked_at IS NOT NULL""",
            task,
        )


class GraphileDriver(Driver):
    backend = Graphile()
    abilities = frozenset({"errors", "backoff", "start_times", "rescues"})
    queues_are_tasks = True
    select_jobs = """SELECT id, CASE WHEN locked_at IS NOT NULL THEN 'running' WHEN attempts < max_attempts
        THEN 'waiting'
                                     ELSE 'failed' END AS state FROM jobs WHERE task_identifier = %s ORDER BY id"""
    phases = MappingProxyType({state: state for state in ("waiting", "running", "failed")})
    fresh_columns = MappingProxyType({"id": "id + copy * 1000"})
    payload_columns = (("_private_jobs", "payload", "id"),)
    # A failure puts the job off by its backoff, even after the last attempt.
    date_runs = """UPDATE _private_jobs SET created_at = arrived, updated_at = arrived,
                   run_at = finished + exp(attempts) * interval '1 s' FROM run WHERE id::text = run.job"""
    index = "jobs_no_queue_index"

    def __init__(self, lab, schema, app=None):
        super().__init__(lab, schema)
        show_payloads(lab, schema)

    def install(self, is_new):
        self.node = Worker(self.lab, VERSIONS[-1], self.schema)

    def add(self, queue, count=1, *, attempts=1, delay=0, lock=None, task=None):
        ids = [*map(int, self.node.add(queue, count, maxAttempts=attempts, **({"queueName": lock} if lock else {})))]
        if delay:
            self.sql("UPDATE _private_jobs SET run_at = now() + %s * interval '1 s' WHERE id = ANY (%s)", delay, ids)
        if attempts == 2:
            # The first backoff is under three seconds. The ninth is over two hours.
            self.sql("UPDATE _private_jobs SET attempts = 8, max_attempts = 10 WHERE id = ANY (%s)", ids)
        return ids

    def _running(self, queue):
        return [row["id"] for row in self.sql(self.select_jobs, queue) if row["state"] == "running"]

    def take(self, queue, count):
        before = self._running(queue)
        if count:
            self.node.hold(count, queue)
        return [each for each in self._running(queue) if each not in before]

    def work(self, queue, handler=""):
        held, ran = self._running(queue), []
        while ids := self.node.js(f"""
                const ran = []
                await library.runOnce(options, {{
                  [{json.dumps(queue)}]: ({{ n }}, {{ job }}) => {{ ran.push(Number(job.id)); {handler} }} }})
                return ran"""):
            # The library does not always wait for the last outcome to be written.
            eventually(lambda: self._running(queue) == held)
            ran += ids
        return sorted(ran)

    def fail_due(self, queue, message=RATE_LIMIT):
        return self.work(queue, f"throw new Error(`{message.format(n='${n}')}`)")

    def shift(self, ids, interval):
        self.move_times("_private_jobs", "created_at updated_at run_at locked_at", ids, interval)

    def backdate(self, queue, interval):
        self.node.backdate(queue, interval)

    def set_payloads(self, queue, expression):
        self.sql(
            f"UPDATE _private_jobs SET payload = ({expression})::json WHERE id IN (SELECT id "
            f"FROM ({self.select_jobs}) AS job)",
            queue,
        )

    def crash(self, queue, times):
        for _ in range(times):
            self.take(queue, 1)
            self.node.js(f"await utils.forceUnlockWorkers({json.dumps(self.node.holders(queue))})")

    def pile_up(self, queue):
        self.node.add_ticks(queue, 20)
        self.sql("UPDATE _private_jobs SET payload = replace(payload::text, 'true', 'false')::json")
        return [row["id"] for row in self.sql("SELECT id FROM jobs ORDER BY run_at")]

    def stall_maintenance(self):
        """No worker runs, so nothing sweeps."""

    def resume_maintenance(self, finding):
        self.node.sweep()
        eventually(lambda: not self._running("slow"))


def install(lab, version, schema):
    worker = Worker(lab, version, schema)
    lab.grant(schema, Graphile())
    return worker


def show_payloads(lab, schema=SCHEMA):
    for line in grants_sql(lab.role, [(schema, Graphile())]).splitlines()[-2:]:
        lab.sql(line.removeprefix("-- "))


def drop_policies(lab):
    for table in Graphile().optional_tables:
        lab.sql(f"DROP POLICY {lab.role} ON {SCHEMA}.{table}")


def counts(lab, task):
    [queue] = lab.call("queue_overview", {"queue": task})["queues"]
    return {state: count for state, count in queue["counts"].items() if count}


def twin_rows(worker, task):
    """The task's jobs without their ids and keys, and with times to the nearest ten minutes from now."""
    return worker.lab.sql(
        f"""SELECT to_jsonb(job) - '{{id,key,task_id,run_at,created_at,updated_at}}'::text[] AS fields,
                   round(date_part('epoch', run_at - now()) / 600) AS due, run_at <= now() AS is_due,
                   updated_at > created_at AS was_changed
            FROM {SCHEMA}._private_jobs AS job
            WHERE id IN (SELECT id FROM {SCHEMA}.jobs WHERE task_identifier = %s) ORDER BY id""",
        task,
    )


def drains(lab, worker, task):
    """A single run can stop early, while a named queue is still being unlocked."""
    return eventually(lambda: worker.run(task) or not counts(lab, task), seconds=10)


def verdicts(lab, **settings):
    report = lab.diagnose(**settings)
    assert report["complete"], report["summary"]
    return {(finding["rule"], *finding["queues"], finding["severity"]) for finding in report["findings"]}


def fill(lab, worker, schema):
    ids = worker.fail("mail", 30)
    worker.add("slow", 2)
    worker.die_with(2, "slow")
    worker.add("idle", 5)
    worker.add("calm", 3)
    worker.run("calm")
    worker.js("await utils.addJob('calm', {}, { runAt: new Date(Date.now() + 86400_000) })")
    worker.backdate("slow", "5h")
    worker.backdate("idle", "2h")
    return ids[0]


DRIVERS = {"graphile": GraphileDriver}
