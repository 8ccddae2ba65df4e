"""What `tests/conformance` needs of each queue system: a way to add jobs, to work on them, and to let time pass."""

import json
from collections import Counter
from types import MappingProxyType
from typing import NamedTuple

from queue_doctor.backends.reader.read_budget import JOBS
from queue_doctor.db.sql import identifier

RATE_LIMIT = "HTTP 429 for request {n}"


class Run(NamedTuple):
    """How a finished job went. Times are in seconds."""

    ago: float
    """Since it finished."""
    ran: float = 1
    waited: float = 0
    starts: int = 1
    fails: bool = False


class Driver:
    """One installation of the real library, or of its fixture. Ids are returned in the order of their jobs.

    A subclass gives `install`, `add`, `take`, `work`, `fail_due` and `shift`, and `select_jobs`, a SELECT of the `id`
    and `state` of one queue's jobs. The scene of each further rule that its system claims calls one more method.
    For `record` it gives `date_runs`, which writes the times of the table `run` into its jobs, and for `set_payload`
    it gives `payload_columns`: each a table, its payload and its id.
    """

    abilities = frozenset()
    """What the scenes may count on: errors, backoff, heartbeats, completions, start_times, leader, rescues, cursors."""
    has_job_rows = True
    """False for a log, in which a message has no state of its own to count or to change."""
    queues_are_tasks = False
    storm_rule, stuck_rule = "retry-storm", "stuck-jobs"
    """The rules that report jobs which have failed for good, and those of a dead worker."""
    dead_letter_suffix = "_dlq"
    largest_read = JOBS
    """The purpose of the read that finds the backlogs."""
    stuck = ("age", "warning")
    """The basis and the severity of a dead worker's jobs."""
    missing_actions = ()
    """Those that only later versions of the system have."""
    accompanying = MappingProxyType({})
    """For the name of a finding, those that rightly come with it in this system."""

    def __init__(self, lab, schema, app=None):
        """`app` is a process with a Python library, which serves one database after another."""
        self.lab, self.schema, self.app = lab, schema, app
        self.connection = lab.connect()
        self.sql(f"SET search_path = {identifier(schema)}")
        self.install(is_new=not self.sql("SELECT to_regclass(%s) AS id", self.backend.job_table)[0]["id"])
        lab.grant(schema, self.backend)

    def sql(self, text, *values):
        cursor = self.connection.execute(text, values or None)
        return cursor.fetchall() if cursor.description else cursor.rowcount

    def hold(self, queue, count):
        """A worker that stays alive takes this many jobs, and never finishes them."""
        self.take(queue, count)

    def fail(self, queue, count, message=RATE_LIMIT, **options):
        ids = self.add(queue, count, **options)
        self.fail_due(queue, message)
        return ids

    def complete(self, queue, count):
        self.add(queue, count)
        return self.work(queue)

    def record(self, queue, runs, message=RATE_LIMIT):
        """Has the library finish a job for each `Run`, and dates it so. Returns the ids of those that failed."""
        runs = sorted(runs, reverse=True)
        done, lost = ([run for run in runs if run.fails is fails] for fails in (False, True))
        completed = self.complete(queue, len(done)) if done else []
        failed = self.fail(queue, len(lost), message) if lost else []
        jobs = [{"job": str(job), **run._asdict()} for job, run in zip(completed + failed, done + lost, strict=True)]
        self.sql(
            """CREATE TEMPORARY TABLE run AS
               SELECT job, starts, now() - ago * interval '1 s' AS finished,
                      now() - (ago + ran) * interval '1 s' AS started,
                      now() - (ago + ran + waited) * interval '1 s' AS arrived
               FROM json_to_recordset(%s) AS run (job text, starts int, ago float8, ran float8, waited float8)""",
            json.dumps(jobs),
        )
        self.sql(f"{self.date_runs}; DROP TABLE run")
        return failed

    def clear(self):
        self.sql(f"TRUNCATE {', '.join(table for table, _, _ in self.payload_columns)} CASCADE")

    def set_payload(self, ids, json_text):
        for table, column, key in self.payload_columns:
            self.sql(f"UPDATE {table} SET {column} = %s WHERE {key}::text = ANY (%s)", json_text, [*map(str, ids)])

    def die_with(self, queue, count, ago):
        """A worker took this many jobs that long ago, and has not been heard of since."""
        ids = self.take(queue, count)
        self.backdate(queue, ago)
        self.silence(queue, ago)
        return ids

    def run_for(self, queue, interval):
        """Adds a job, which a worker that still gives signs of life took that long ago. Returns a list of its id."""
        ids = self.add(queue, attempts=5)
        self.take(queue, 1)
        self.shift(ids, interval)
        return ids

    def backdate(self, queue, interval):
        self.shift([row["id"] for row in self.sql(self.select_jobs, queue)], interval)

    def silence(self, queue, interval):
        """Only for a system whose workers leave a record apart from their jobs."""

    def move_times(self, table, columns, ids, interval, key="id"):
        shifts = ", ".join(f"{column} = {column} - interval '{interval}'" for column in columns.split())
        self.sql(f"UPDATE {table} SET {shifts} WHERE {key}::text = ANY (%s)", [*map(str, ids)])

    def multiply(self, queue, times):
        """Copies each of the queue's jobs that many times, faster than the library could make them."""
        table, fresh = self.backend.job_table, self.fresh_columns
        stored = "SELECT attname FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0 AND attgenerated = ''"
        names = [row["attname"] for row in self.sql(f"{stored} AND NOT attisdropped", table)]
        self.sql(
            f"""INSERT INTO {table} ({", ".join(map(identifier, names))}) OVERRIDING SYSTEM VALUE
                SELECT {", ".join(fresh.get(name, identifier(name)) for name in names)}
                FROM {table}, generate_series(1, {times}) AS copy
                WHERE {next(iter(fresh))} IN (SELECT id FROM ({self.select_jobs}) AS job)""",
            queue,
        )

    def states(self, queue):
        return Counter(self.phases[row["state"]] for row in self.sql(self.select_jobs, queue))

    def steps_to_follow(self, finding):
        return [step for step in finding["recovery"] if "sql" in step or "code" in step]

    def retry_of(self, finding):
        """The printed retry, with its limit raised as its step says."""
        [sql] = [step["sql"] for step in finding["recovery"] if "LIMIT 1" in step.get("sql", "")]
        return sql.replace("LIMIT 1", "LIMIT 50")

    def paste(self, finding):
        """Runs a finding's commands as printed, in a session with the default search path."""
        steps = self.steps_to_follow(finding)
        assert steps
        self.lab.follow({"recovery": steps}, getattr(self, "node", None))


class PythonDriver(Driver):
    def install(self, is_new):
        self.sql(f"CREATE SCHEMA IF NOT EXISTS {identifier(self.schema)}")
        self.app.call("connect", self.lab.admin_url, self.schema, install=is_new)
        self.lab.callback(self.app.call, "disconnect")

    def add(self, queue, count=1, **options):
        return self.app.call("add", queue, count, **options)

    def work(self, queue, handler="pass", **options):
        """A worker runs every job of the queue that it can take. Returns their ids, once for each start."""
        return sorted(self.app.call("work", queue, handler, **options))

    def fail_due(self, queue, message=RATE_LIMIT):
        return self.work(queue, f"raise RuntimeError(f{message!r})")

    def hold(self, queue, count, **options):
        self.app.call("hold", queue, count, **options)

    def backdate(self, queue, interval):
        self.scene.backdate(self.connection, queue, interval)

    def silence(self, queue, interval):
        self.scene.silence_workers(self.connection, queue, interval)

    def steps_to_follow(self, finding):
        return [step for step in finding["recovery"] if "sql" in step]

    def pile_up(self, queue):
        ticks = [self.tick(queue, number) for number in range(4)]
        for age, tick in zip((10, 8, 6, 4), ticks, strict=True):
            self.shift([tick], f"{age} min")
        return ticks


def fill(lab, app, schema):
    ids = app.fail("mail", 30)
    app.add("slow", 2)
    app.die_with("slow", 2, "5h")
    app.add("idle", 5)
    app.backdate("idle", "2h")
    app.complete("calm", 3)
    app.add("calm", delay=86_400)
    return str(ids[0])
