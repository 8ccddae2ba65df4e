import json
import os
import re
import shlex
import subprocess
import textwrap
from types import MappingProxyType
from urllib.parse import unquote

from queue_doctor.backends.queen import Queen
from queue_doctor.backends.queen.log import LOG
from queue_doctor.demo.programs import postgres_bin
from queue_doctor.demo.scenes.queen_fixture import QueenFixture
from tests.support.stand_in import stand_in
from tests.systems.driver import RATE_LIMIT, Driver

VERSIONS = ("fixture",)
DAY = 86_400
GROUP = "workers"
SWITCH_KEYS = {"maintenance": "maintenance_mode", "pop": "pop_maintenance_mode", "kv-timers": "timers_fire_enabled"}

DEMO_FAULTS = {
    ("queue-not-draining", ("orders",)),
    ("queue-not-draining", ("signups",)),
    ("queue-not-draining", ("audit",)),
    ("retention-pinned", ("audit",)),
    ("retention-off", ("clickstream",)),
    ("dead-letter-unattended", ("payments",)),
    ("timers-overdue", ("reminders",)),
    ("maintenance-mode", ()),
    ("maintenance-stalled", ()),
}
DEMO_HEALTHY = {"page-views", "follow-ups", "renders"}


class QueenDriver(Driver):
    """One group reads one partition of each queue. A message has a segment to itself, so that it can be dated."""

    backend = Queen()
    abilities = frozenset({"cursors", "rescues"})
    has_job_rows = False
    storm_rule, stuck_rule = "dead-letter-unattended", "queue-not-draining"
    dead_letter_suffix = ""
    largest_read = LOG.purpose
    select_jobs = """
        SELECT p.id || ':' || base_offset AS id, base_offset,
               s.created_at + delayed_processing * interval '1 s' <= now() AS is_due,
               CASE WHEN EXISTS (SELECT FROM log_dlq WHERE partition_id = p.id AND "offset" = base_offset) THEN 'failed'
                    WHEN base_offset <= committed THEN 'completed'
                    WHEN base_offset <= batch_end AND lease_expires_at > now() THEN 'running'
                    ELSE 'waiting' END AS state
        FROM queues q JOIN log_partitions p ON queue_id = q.id JOIN log_segments s ON s.partition_id = p.id
        LEFT JOIN log_consumers c ON c.partition_id = p.id WHERE q.name = %s ORDER BY base_offset"""
    phases = MappingProxyType({state: state for state in ("waiting", "running", "failed", "completed")})

    def install(self, is_new):
        self.log = QueenFixture(self.connection, self.schema, is_new=is_new)
        # A replayed message gets a new offset, and the scenes know it by its first.
        self._first_ids = {}

    def add(self, queue, count=1, *, attempts=1, delay=0):
        """A delay is the whole queue's."""
        self.log.queue(queue, retry_limit=attempts - 1, delayed_processing=delay)
        for _ in range(count):
            self.log.push(queue, 1)
        return [row["id"] for row in self.sql(self.select_jobs, queue)[-count:]]

    def _due(self, queue):
        rows = self.sql(self.select_jobs, queue)
        return [row for row in rows if row["state"] == "waiting" and row["is_due"]]

    def _ids(self, rows):
        return [self._first_ids.get(row["id"], row["id"]) for row in rows]

    def take(self, queue, count):
        rows = self._due(queue)[:count]
        self.log.lease(queue, GROUP, len(rows))
        return self._ids(rows)

    def _acknowledge(self, queue, rows):
        if rows:
            self.log.consume(queue, GROUP)
            cursor = (rows[-1]["base_offset"], self.log.partition(queue))
            self.sql("UPDATE log_consumers SET committed = %s WHERE partition_id = %s", *cursor)
        return self._ids(rows)

    def _give_up(self, queue, rows, message):
        for n, row in enumerate(rows):
            letter = {"offset": row["base_offset"], "transaction_id": row["id"], "error": message.format(n=n)}
            self.log.insert("log_dlq", {**letter, "partition_id": self.log.partition(queue), "consumer_group": GROUP})
        return self._acknowledge(queue, rows)

    def work(self, queue):
        return self._acknowledge(queue, self._due(queue))

    def fail_due(self, queue, message=RATE_LIMIT):
        return self._give_up(queue, self._due(queue), message)

    def dead_letter(self, queue, count):
        ids = self.fail(queue, count)
        self.backdate(queue, "1 h")
        return ids

    def crash(self, queue, times):
        for _ in range(times):
            self.log.lease(queue, GROUP, 1, "2 min")

    def shift(self, ids, interval):
        self.move_times("log_segments", "created_at", ids, interval, key="partition_id || ':' || base_offset")
        self.move_times("log_dlq", "failed_at", ids, interval, key="transaction_id")
        latest = "SELECT max(created_at) FROM log_segments WHERE partition_id = id"
        self.sql(f"UPDATE log_partitions SET last_write_at = coalesce(({latest}), last_write_at)")

    def backdate(self, queue, interval):
        super().backdate(queue, interval)
        times, partition = "lease_acquired_at lease_expires_at", self.log.partition(queue)
        self.move_times("log_consumers", times, [partition], interval, key="partition_id")

    def stall_maintenance(self):
        self.sql("UPDATE maintenance_leases SET enabled = false")

    def resume_maintenance(self, finding):
        self.paste(finding)

    def paste(self, finding):
        if finding["rule"] == "poison-job":
            self._park(finding)
        else:
            assert self.steps_to_follow(finding)
            paste(self.lab, finding, broker=self._answer)

    def _park(self, finding):
        """No command can do this, so the step tells the consumer what to do."""
        assert 'with the status "dlq"' in finding["recovery"][-1]["step"]
        [queue], ids = finding["queues"], finding["evidence"]["sampleJobIds"]
        self._give_up(queue, [row for row in self._due(queue) if row["id"] in ids], "parked")

    def _answer(self, request):
        act(self.log, request)
        if request.path.endswith("/retry"):
            partition, first_id = map(unquote, request.path.split("/")[-3:-1])
            offset = self.log.sql("SELECT last_offset FROM log_partitions WHERE id = %s", partition)
            self._first_ids[f"{partition}:{offset}"] = first_id


def install(lab, version, schema):
    queen = QueenFixture(lab.connect(), schema)
    lab.grant(schema, Queen())
    return queen


def fill(lab, queen, schema):
    """A log has no job ids, and no stuck jobs: what a dead worker held is simply unread again."""
    queen.push("mail", 30)
    queen.consume("mail", "senders")
    queen.dead_letter("mail", "senders", 30, "HTTP 429 for request {n}")
    queen.push("slow", 2, "5 hours")
    queen.lease("slow", "workers", 2, "5 hours")
    queen.push("idle", 5, "2 hours")
    queen.push("calm", 3)
    queen.consume("calm", "workers")
    queen.timer("calm", "-1 day")


def fill_in_bulk(lab, segments):
    """A week of work in 20 queues of 5 partitions. queue-7 has dead letters, and queue-11's group has stopped."""
    queen = install(lab, "fixture", "queen")
    each = segments // 100
    queen.sql(f"""
        INSERT INTO queues (name, retention_enabled, retention_seconds)
        SELECT 'queue-' || n, true, {30 * DAY} FROM generate_series(0, 19) AS n;
        INSERT INTO log_partitions (queue_id, name, last_offset)
        SELECT id, n, {each - 1} FROM queues, generate_series(1, 5) AS n;
        INSERT INTO log_segments
        SELECT id, n, n, now() - interval '7 days' * (last_offset - n) / {each}, repeat('x', 200)::bytea
        FROM generate_series(0, {each - 1}) AS n, log_partitions ORDER BY n;
        INSERT INTO log_consumers (partition_id, consumer_group, committed, lease_acquired_at)
        SELECT id, '{GROUP}', last_offset - 1, now() FROM log_partitions;
        UPDATE log_consumers SET committed = committed / 2, lease_acquired_at = now() - interval '3 days'
        FROM log_partitions p JOIN queues q ON q.id = queue_id WHERE p.id = partition_id AND q.name = 'queue-11'""")
    queen.dead_letter("queue-7", GROUP, 2000, RATE_LIMIT, "1 hour")
    queen.sql("VACUUM ANALYZE")


def paste(lab, finding, meanwhile="SELECT", broker=lambda _: None, *, may_fail=False):
    """Runs a finding's recovery as printed, and returns what the broker was asked. A pause runs `meanwhile` instead."""
    pause = f"sleep() {{ psql -Xq -d {shlex.quote(lab.admin_url)} -c {shlex.quote(meanwhile)} >/dev/null; }}\n"
    with stand_in(lambda request: broker(request) or (200, {}, "{}")) as (url, received):
        variables = {"QUEEN_URL": url, "QUEEN_DATABASE_URL": lab.url, "QUEEN_TOKEN": "operator-token"}
        path = f"{postgres_bin(print)}{os.pathsep}{os.environ['PATH']}"
        for step in finding["recovery"]:
            if "sql" in step:
                lab.sql(step["sql"])
            if "code" in step:
                assert step["code"]["language"] == "shell"
                # Indented, as it is when copied from the terminal's report.
                command = ["sh", "-c", pause + textwrap.indent(step["code"]["text"], "    ")]
                run = subprocess.run(command, env={**variables, "PATH": path}, capture_output=True, text=True)
                assert bool(run.stderr) <= may_fail, run.stderr
    return received


def act(queen, request, release="1.5"):
    """Does to the tables what a broker is said to do for this request."""
    match list(map(unquote, request.path.split("/")[3:])):
        case ["configure"]:
            body = json.loads(request.body)
            columns = {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in body["options"].items()}
            columns["max_queue_size"] = columns.pop("max_size")
            # An option that is left out goes back to its default.
            options = queen.sql("SELECT array_agg(key) FROM queues, json_object_keys(to_json(queues)) AS key")
            for column in set(options) - {"id", "tenant_id", "name", "created_at"}:
                queen.sql(f"UPDATE queues SET {column} = DEFAULT WHERE name = %s", body["queue"])
            queen.queue(body["queue"], **columns)
        case ["consumer-groups", group, "queues", queue]:
            cursor = (group, queen.partition(queue))
            queen.sql("DELETE FROM log_consumers WHERE consumer_group = %s AND partition_id = %s", *cursor)
        case ["messages", partition, transaction, "retry"]:
            removed = "SELECT id FROM log_dlq WHERE partition_id = %s AND transaction_id = %s ORDER BY failed_at DESC"
            limit = " LIMIT 1" if release == "1.6" else ""
            queen.sql(f"DELETE FROM log_dlq WHERE id IN ({removed}{limit})", partition, transaction)
            name = "SELECT q.name FROM queues q JOIN log_partitions p ON queue_id = q.id WHERE p.id = %s"
            queen.push(queen.sql(name, partition), 1)
        case ["messages", partition, transaction]:
            assert request.method == "DELETE"
            queen.sql("DELETE FROM log_dlq WHERE partition_id = %s AND transaction_id = %s", partition, transaction)
        case ["system", *_, switch]:
            [enabled] = json.loads(request.body).values()
            queen.switch(SWITCH_KEYS[switch], enabled=enabled)
            if switch == "kv-timers":
                queen.sql("DELETE FROM log_timers WHERE deliver_at < now()")


def abandon(queen, queue="audit", group="backfill", **options):
    queen.queue(queue, retention_enabled=True, completed_retention_seconds=DAY, **options)
    queen.consume(queue, group, "9 days")
    queen.push(queue, 500, "8 days")
    queen.consume(queue, "archiver")


DRIVERS = {"queen": QueenDriver}
