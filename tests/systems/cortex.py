from types import MappingProxyType

from queue_doctor.backends.cortex import Cortex
from queue_doctor.demo.scenes.cortex_bus import Bus
from queue_doctor.model.verdict import Risk
from tests.support.lab import findings
from tests.systems.driver import RATE_LIMIT, Driver

VERSIONS = ("fixture",)

DEMO_FAULTS = {
    ("maintenance-stalled", ("inbox_indexer",)),
    ("stuck-jobs", ("inbox_indexer",)),
    ("stuck-jobs", ("inbox_builder",)),
    ("poison-job", ("inbox_translator_dlq",)),
    ("dead-letter-unattended", ("inbox_translator_dlq",)),
    ("dead-letter-unattended", ("inbox_notifier_dlq",)),
}
DEMO_HEALTHY = {"inbox_planner", "inbox_reviewer", "inbox_reviewer_dlq"}


class CortexDriver(Driver):
    backend = Cortex()
    abilities = frozenset({"errors", "completions", "rescues"})
    stuck = ("lease", "critical")
    select_jobs = """SELECT msg_id AS id, CASE WHEN queue_name <> name THEN 'dead' ELSE state END AS state
                     FROM (SELECT msg_id, queue_name, state FROM messages
                           UNION ALL SELECT msg_id, queue_name, 'archived' FROM archives) AS message
                     JOIN (SELECT %s::text AS name) AS own ON queue_name IN (name, name || '_dlq')"""
    phases = MappingProxyType(
        {"pending": "waiting", "processing": "running", "dead": "failed", "archived": "completed"}
    )
    fresh_columns = MappingProxyType({"msg_id": "gen_random_uuid()"})
    payload_columns = (("messages", "body", "msg_id"), ("archives", "body", "msg_id"))
    date_runs = """
        UPDATE archives SET enqueued_at = arrived, visible_after = arrived, timeout_at = finished + interval '1 min',
            archived_at = finished, retry_count = starts - 1 FROM run WHERE msg_id::text = run.job;
        UPDATE messages SET enqueued_at = arrived, visible_after = finished FROM run WHERE msg_id::text = run.job"""

    def install(self, is_new):
        self.bus, self._added = Bus(self.connection, self.schema), []
        if is_new:
            self.bus.install()

    def add(self, queue, count=1, *, attempts=1, delay=0, task=None):
        ids = self.bus.send(queue, count, max_retries=attempts)
        # No function defers a message.
        self.move_times("messages", "visible_after", ids, f"{-delay} s", key="msg_id")
        self._added += ids
        return ids

    def _ready(self, queue):
        """Once none is, read() would hand out the dead letters."""
        ready = "SELECT 1 FROM messages WHERE queue_name = %s AND state = 'pending' AND visible_after <= now()"
        return len(self.sql(ready, queue))

    def take(self, queue, count):
        ids = self.bus.take(queue, min(count, self._ready(queue)))
        return sorted(ids, key=[*self._added, *ids].index)

    def work(self, queue):
        ids = self.take(queue, self._ready(queue))
        for each in ids:
            self.bus.call("archive", queue, each, "consumer")
        return ids

    def fail_due(self, queue, message=RATE_LIMIT):
        failed = {}
        while ids := self.take(queue, self._ready(queue)):
            for n, each in enumerate(ids):
                failed[each] = self.bus.call("requeue", queue, each, message.format(n=n))
        return [*failed]

    def shift(self, ids, interval):
        self.move_times("messages", "enqueued_at visible_after timeout_at", ids, interval, key="msg_id")
        self.move_times("archives", "enqueued_at visible_after timeout_at archived_at", ids, interval, key="msg_id")

    def set_payloads(self, queue, expression):
        self.sql(f"UPDATE messages SET body = {expression} WHERE queue_name = %s", queue)

    def dead_letter(self, queue, count):
        ids = self.fail(queue, count)
        self.shift(ids, "1 h")
        return ids

    def steps_to_follow(self, finding):
        """Some steps are alternatives. These take the way that keeps the work."""
        steps = super().steps_to_follow(finding)
        return [step for step in steps if step["risk"] == "reruns"] or steps


def install(lab, version, schema):
    bus = Bus(lab.connect(), schema)
    bus.install()
    lab.grant(schema, Cortex())
    return bus


def fill(lab, bus, schema):
    ids = bus.dead_letter("mail", "HTTP 429 for request {n}", 30)
    bus.send("slow", 2)
    bus.backdate(bus.take("slow", 2), "5 hours")
    bus.backdate(bus.send("idle", 5), "2 hours")
    bus.send("calm", 3)
    bus.complete("calm", 3)
    # No function defers a message.
    bus.backdate(bus.send("calm"), "-1 day")
    return ids[0]


def found(lab, rule):
    """The one finding of a rule, once its proof has run as the role and its steps are seen to be safest first."""
    report = lab.diagnose()
    assert report["complete"], report["summary"]
    [finding] = findings(report, rule)
    proof = lab.connect(lab.url).execute(finding["verify"]).fetchall()
    assert proof
    assert "Nightly build" not in str(proof)
    risks = [list(Risk).index(step["risk"]) for step in finding["recovery"]]
    assert risks == sorted(risks)
    return finding


def run(lab, finding, words):
    [step] = [step for step in finding["recovery"] if words in step["step"]]
    return lab.sql(step["sql"])


def rows(lab, table="messages"):
    text = f"SELECT queue_name, state, count(*) FROM bus.{table} GROUP BY 1, 2"
    return {(row["queue_name"], row["state"]): row["count"] for row in lab.sql(text)}


def abandon(bus, queue, count=1, ago="30 minutes"):
    bus.send(queue, count)
    ids = bus.take(queue, count)
    bus.backdate(ids, ago)
    return ids


def with_empty_dead_letter_queue(bus, queue):
    bus.dead_letter(queue, "boom")
    bus.complete(queue)


def on_its_last_attempt(bus, queue):
    bus.send(queue)
    bus.time_out(queue, 3)
    return bus.take(queue, seconds=600)


def archive_long_ago(lab, queue, count, ago, by="consumer"):
    lab.sql(
        """INSERT INTO bus.archives (queue_name, body, state, archived_at, archived_by)
           SELECT %s, '{}', 'processing', now() - %s::interval, %s FROM generate_series(1, %s)""",
        *(queue, ago, by, count),
    )


DRIVERS = {"cortex": CortexDriver}
