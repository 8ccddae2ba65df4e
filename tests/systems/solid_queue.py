import json
from types import MappingProxyType

from queue_doctor.backends.solid_queue import SolidQueue
from tests.systems.driver import fill as fill
from tests.systems.rails import TASK, RailsFixture, active_job, to_json

VERSIONS = ("1.5.0-fixture",)
_TIMES = {
    "scheduled": "scheduled_at created_at",
    "ready": "created_at",
    "blocked": "expires_at created_at",
    "claimed": "created_at",
    "failed": "created_at",
    "recurring": "run_at created_at",
}
_BACKTRACE = ["/rails/app/jobs/shop_job.rb:12:in 'ShopJob#perform'", "activejob (8.0.2) lib/active_job/execution.rb:68"]


class SolidQueueFixture(RailsFixture):
    """A dispatcher is at work, unless `dispatches` is turned off. Each concurrency key has a limit of one."""

    backend = SolidQueue()
    # Not backoff: a retry has only the class of its error, and so is not grouped with the final failures.
    abilities = frozenset({"errors", "heartbeats", "completions"})
    stuck = ("heartbeat", "critical")
    dispatches = True
    payload_columns = (("solid_queue_jobs", "arguments", "id"),)
    date_runs = """
        UPDATE solid_queue_jobs SET created_at = arrived, scheduled_at = arrived,
               finished_at = CASE WHEN finished_at IS NOT NULL THEN finished END,
               arguments = replace(arguments, '"executions":0', '"executions":' || starts - 1)
        FROM run WHERE id::text = run.job;
        UPDATE solid_queue_failed_executions SET created_at = finished FROM run WHERE job_id::text = run.job"""
    select_jobs = """
        SELECT id, CASE WHEN finished_at IS NOT NULL THEN 'completed'
                        WHEN id IN (SELECT job_id FROM solid_queue_failed_executions) THEN 'failed'
                        WHEN id IN (SELECT job_id FROM solid_queue_claimed_executions) THEN 'running'
                        ELSE 'waiting' END AS state
        FROM solid_queue_jobs WHERE queue_name = %s"""
    phases = MappingProxyType({state: state for state in ("waiting", "running", "completed", "failed")})

    def add(self, queue, count=1, *, task="", attempts=1, delay=0, lock=None):
        ids = self.enqueue([active_job(task or TASK, queue, [{"n": n}]) for n in range(count)], delay, lock)
        self.attempts |= dict.fromkeys(ids, attempts)
        return ids

    def enqueue(self, jobs, delay=0, lock=None):
        ids = self.ids(
            """WITH job AS (
                   INSERT INTO solid_queue_jobs (queue_name, class_name, active_job_id, arguments, concurrency_key,
                                                 scheduled_at, created_at, updated_at)
                   SELECT *, %s, now() + %s * interval '1 s', now(), now()
                   FROM unnest(%s::text[], %s::text[], %s::text[], %s::text[]) RETURNING *)
               INSERT INTO solid_queue_scheduled_executions (job_id, queue_name, scheduled_at, created_at)
               SELECT id, queue_name, scheduled_at, now() FROM job RETURNING job_id AS id""",
            *(lock, delay),
            *([job[name] for job in jobs] for name in ("queue_name", "job_class", "job_id")),
            [to_json(job) for job in jobs],
        )
        # The producer itself dispatches a job that is due.
        self.dispatch(ids)
        return ids

    def dispatch(self, ids=None):
        due = self.sql(
            """DELETE FROM solid_queue_scheduled_executions AS due USING solid_queue_jobs AS job
               WHERE job.id = job_id AND due.scheduled_at <= now() AND (job.id = ANY (%s::int8[]) OR %s)
               RETURNING job.id, concurrency_key AS key""",
            *(ids or [], ids is None and self.dispatches),
        )
        due.sort(key=lambda job: job["id"])
        blocked = [job["id"] for job in due if job["key"] and not self._acquire(job["key"])]
        self._make_ready([job["id"] for job in due if job["id"] not in blocked], "scheduled_at")
        self.sql(
            """INSERT INTO solid_queue_blocked_executions (job_id, queue_name, concurrency_key, expires_at, created_at)
               SELECT id, queue_name, concurrency_key, now() + interval '3 min', now()
               FROM solid_queue_jobs WHERE id = ANY (%s)""",
            blocked,
        )

    def _acquire(self, key):
        return self.sql(
            """INSERT INTO solid_queue_semaphores AS held (key, value, expires_at, created_at, updated_at)
               VALUES (%s, 0, now() + interval '3 min', now(), now())
               ON CONFLICT (key) DO UPDATE SET value = 0, expires_at = excluded.expires_at WHERE held.value > 0""",
            key,
        )

    def _make_ready(self, ids, since="now()"):
        self.sql(
            f"""INSERT INTO solid_queue_ready_executions (job_id, queue_name, created_at)
                SELECT id, queue_name, {since} FROM solid_queue_jobs WHERE id = ANY (%s)""",
            ids,
        )

    def start(self, kind, **metadata):
        [process] = self.ids(
            """INSERT INTO solid_queue_processes (kind, name, pid, hostname, metadata, last_heartbeat_at, created_at)
               VALUES (%s, gen_random_uuid(), 7, 'jobs-2', %s, now(), now()) RETURNING id""",
            *(kind, to_json(metadata)),
        )
        return process

    def take(self, queue, count=None):
        self.dispatch()
        ids = self.ids(
            """WITH taken AS (DELETE FROM solid_queue_ready_executions WHERE id IN (
                   SELECT id FROM solid_queue_ready_executions WHERE queue_name = %s
                   AND queue_name NOT IN (SELECT queue_name FROM solid_queue_pauses) ORDER BY job_id LIMIT %s
               ) RETURNING job_id)
               INSERT INTO solid_queue_claimed_executions (job_id, process_id, created_at)
               SELECT job_id, %s, now() FROM taken RETURNING job_id AS id""",
            *(queue, count, self.start("Worker", polling_interval=0.1, queues=queue, thread_pool_size=3)),
        )
        self._stop_idle_workers()
        return sorted(ids)

    def _stop_idle_workers(self):
        self.sql("""DELETE FROM solid_queue_processes WHERE metadata LIKE '%thread_pool_size%'
                    AND id NOT IN (SELECT process_id FROM solid_queue_claimed_executions)""")

    def _end_runs(self, ids):
        keys = self.sql(
            """DELETE FROM solid_queue_claimed_executions USING solid_queue_jobs AS job
               WHERE job.id = job_id AND job.id = ANY (%s) RETURNING concurrency_key AS key""",
            ids,
        )
        self._stop_idle_workers()
        for key in filter(None, (row["key"] for row in keys)):
            first = "SELECT min(job_id) FROM solid_queue_blocked_executions WHERE concurrency_key = %s"
            freed = self.ids(
                f"DELETE FROM solid_queue_blocked_executions WHERE job_id = ({first}) RETURNING job_id AS id", key
            )
            self.sql("UPDATE solid_queue_semaphores SET value = %s WHERE key = %s", 1 - len(freed), key)
            self._make_ready(freed)

    def finish(self, ids):
        self.sql("UPDATE solid_queue_jobs SET finished_at = now(), updated_at = now() WHERE id = ANY (%s)", ids)
        self._end_runs(ids)

    def give_up(self, job, error, message):
        self.sql(
            "INSERT INTO solid_queue_failed_executions (job_id, error, created_at) VALUES (%s, %s, now())",
            *(job, to_json({"exception_class": error, "message": message, "backtrace": _BACKTRACE})),
        )
        self._end_runs([job])

    def retry(self, job, error, message):
        [row] = self.sql("SELECT * FROM solid_queue_jobs WHERE id = %s", job)
        stored = json.loads(row["arguments"])
        runs = stored["executions"] + 1
        again = stored | {"executions": runs, "exception_executions": {f"[{error}]": runs}}
        [new] = self.enqueue([again], 3600, row["concurrency_key"])
        self.finish([job])
        return new

    def shift(self, ids, interval):
        self.move_times("solid_queue_jobs", "scheduled_at finished_at created_at updated_at", ids, interval)
        for table, columns in _TIMES.items():
            self.move_times(f"solid_queue_{table}_executions", columns, ids, interval, "job_id")
        self.dispatch()

    def silence(self, queue, interval):
        self.sql(
            """UPDATE solid_queue_processes SET last_heartbeat_at = now() - %s::interval
               WHERE metadata::json->>'queues' = %s""",
            *(interval, queue),
        )

    def multiply(self, queue, times):
        self.sql(
            """WITH copied AS (
                   INSERT INTO solid_queue_jobs (id, queue_name, class_name, arguments, active_job_id, scheduled_at,
                                                 created_at, updated_at)
                   SELECT id + copy * 1000, queue_name, class_name, arguments, gen_random_uuid(), scheduled_at,
                          created_at, updated_at
                   FROM solid_queue_jobs, generate_series(1, %s) AS copy WHERE queue_name = %s RETURNING id)
               INSERT INTO solid_queue_failed_executions (job_id, error, created_at)
               SELECT copied.id, error, created_at
               FROM copied JOIN solid_queue_failed_executions ON job_id = mod(copied.id, 1000)""",
            *(times, queue),
        )

    def clear(self):
        super().clear()
        self._stop_idle_workers()

    def _set_arguments(self, expression, where, *values):
        around = """split_part(arguments, '"arguments":', 1) || '"arguments":[' || {} || ']'
                    || substring(arguments FROM '^.*(,"executions".*)')"""
        self.sql(f"UPDATE solid_queue_jobs SET arguments = {around.format(expression)} WHERE {where}", *values)

    def set_payload(self, ids, json_text):
        self._set_arguments("%s::text", "id = ANY (%s)", json_text, ids)

    def set_payloads(self, queue, expression):
        self._set_arguments(f"{expression}::text", "queue_name = %s", queue)

    def register(self, key, schedule, queue, ago="3 days"):
        self.sql(
            """INSERT INTO solid_queue_recurring_tasks (key, schedule, class_name, queue_name, created_at, updated_at)
               SELECT %s, %s, %s, %s, at, at FROM (SELECT now() - %s::interval AS at) AS saved""",
            *(key, schedule, TASK, queue, ago),
        )

    def miss_schedule(self, queue):
        """A task that was added at run time, where no scheduler has ever run."""
        self.register("nightly", "every day at 3am", queue)
        self.sql("UPDATE solid_queue_recurring_tasks SET static = false")

    def tick(self, queue, key, ago, **options):
        ids = self.add(queue, **options)
        self.sql(
            """INSERT INTO solid_queue_recurring_executions (job_id, task_key, run_at, created_at)
               VALUES (%s, %s, now(), now())""",
            *(ids[0], key),
        )
        self.shift(ids, ago)
        return ids[0]

    def pile_up(self, queue):
        self.register("sync", "every 2 minutes", queue)
        return super().pile_up(queue)


def install(lab, version, schema):
    return SolidQueueFixture(lab, schema)


DRIVERS = {"solid_queue": SolidQueueFixture}
