import json
from itertools import count as count_from
from types import MappingProxyType
from uuid import UUID, uuid4

from queue_doctor.backends.good_job import GoodJob
from tests.systems.driver import fill as fill
from tests.systems.rails import TASK, RailsFixture, active_job

VERSIONS = ("4.19.2-fixture",)
UNHANDLED, RETRIED, DISCARDED = 1, 3, 5
_INTERRUPTED = "'GoodJob::InterruptedError: Interrupted after starting perform at ' || quote_literal(performed_at)"
_NUMBERS = count_from(1)
_BACK_TO_VERSION_3 = """
    ALTER TABLE good_jobs DROP labels, DROP locked_by_id, DROP locked_at, DROP lock_type;
    ALTER TABLE good_job_executions DROP error_backtrace, DROP process_id, DROP duration;
    ALTER TABLE good_job_processes DROP lock_type;
    DROP INDEX index_good_jobs_jobs_on_finished_at_only, index_good_jobs_on_queue_name, index_good_jobs_on_discarded;
    CREATE INDEX ON good_jobs (finished_at) WHERE retried_good_job_id IS NULL AND finished_at IS NOT NULL"""


class GoodJobFixture(RailsFixture):
    """With advisory locks, the default. A job's lock is taken to be held for as long as its process has a row."""

    backend = GoodJob()
    abilities = frozenset({"errors", "backoff", "heartbeats", "completions", "start_times", "rescues"})
    stuck = ("heartbeat", "critical")
    fresh_columns = MappingProxyType(dict.fromkeys(("id", "active_job_id"), "md5(id::text || copy)::uuid"))
    payload_columns = (("good_jobs", "serialized_params", "id"),)
    date_runs = """
        UPDATE good_jobs SET created_at = arrived, scheduled_at = arrived, performed_at = started,
               finished_at = finished, updated_at = finished, executions_count = starts,
               serialized_params = serialized_params || jsonb_build_object('executions', starts - 1)
        FROM run WHERE id::text = run.job"""
    select_jobs = """
        SELECT id, CASE WHEN finished_at IS NULL THEN CASE WHEN performed_at IS NULL THEN 'waiting' ELSE 'running' END
                        WHEN error IS NULL THEN 'completed' WHEN error_event = 5 THEN 'cancelled'
                        ELSE 'failed' END AS state
        FROM good_jobs WHERE queue_name = %s"""
    phases = MappingProxyType({state: state for state in ("waiting", "running", "completed", "failed", "cancelled")})

    def add(self, queue, count=1, *, task="", attempts=1, delay=0, lock=None):
        # They rise, so that the scenes can tell the order in which jobs were added.
        ids = [str(UUID(f"{next(_NUMBERS):08x}{uuid4().hex[8:]}")) for _ in range(count)]
        jobs = [active_job(task or TASK, queue, [{"n": n}]) | {"job_id": each} for n, each in enumerate(ids)]
        self.sql(
            """INSERT INTO good_jobs (id, active_job_id, queue_name, job_class, priority, serialized_params,
                                      concurrency_key, scheduled_at, created_at, updated_at)
               SELECT id, id, job->>'queue_name', job->>'job_class', 0, job, %s,
                      now() + %s * interval '1 s', now(), now()
               FROM jsonb_array_elements(%s) AS job, uuid(job->>'job_id') AS id""",
            *(lock, delay, json.dumps(jobs)),
        )
        self.attempts |= dict.fromkeys(ids, attempts)
        return ids

    def start(self, *pools, ago="0", **state):
        """A process with a pool of threads for each list of queues."""
        schedulers = [{"queues": queues, "max_threads": 5} for queues in pools]
        state = {"hostname": "jobs-2", "pid": 7, "cron_enabled": False, "schedulers": schedulers} | state
        [process] = self.ids(
            """INSERT INTO good_job_processes (state, created_at, updated_at)
               VALUES (%s, now() - %s::interval, now()) RETURNING id""",
            *(json.dumps(state), ago),
        )
        return process

    def take(self, queue, count=None):
        ids = self.ids(
            """SELECT id::text FROM good_jobs WHERE queue_name = %s AND finished_at IS NULL AND scheduled_at <= now()
               AND (performed_at IS NULL OR locked_by_id IS NULL) ORDER BY id LIMIT %s""",
            *(queue, count),
        )
        process = self.start(queue, proctitle="fixture")
        self.sql(
            f"""WITH cut_off AS (UPDATE good_jobs SET error = {_INTERRUPTED}, error_event = 0
                                 WHERE id = ANY (%s) AND performed_at IS NOT NULL RETURNING id, error)
                UPDATE good_job_executions SET finished_at = now(), error = cut_off.error, error_event = 0
                FROM cut_off WHERE active_job_id = cut_off.id AND finished_at IS NULL""",
            ids,
        )
        self.sql(
            """WITH taken AS (
                   UPDATE good_jobs SET performed_at = now(), updated_at = now(), locked_by_id = %s, locked_at = now(),
                          lock_type = 0, executions_count = coalesce(executions_count, 0) + 1
                   WHERE id = ANY (%s) RETURNING *)
               INSERT INTO good_job_executions (active_job_id, job_class, queue_name, serialized_params, scheduled_at,
                                                process_id, created_at, updated_at)
               SELECT id, job_class, queue_name, serialized_params, scheduled_at, locked_by_id, now(), now()
               FROM taken""",
            *(process, ids),
        )
        self._stop_idle_workers()
        return ids

    def _stop_idle_workers(self):
        self.sql("""DELETE FROM good_job_processes AS process WHERE state ? 'proctitle'
                    AND NOT EXISTS (SELECT FROM good_jobs WHERE locked_by_id = process.id)""")

    def finish(self, ids, error=None, event=None):
        self.sql(
            """WITH job AS (UPDATE good_jobs SET finished_at = now(), updated_at = now(), error = %s, error_event = %s,
                                   locked_by_id = NULL, locked_at = NULL, lock_type = NULL
                            WHERE id = ANY (%s) RETURNING id, error, error_event)
               UPDATE good_job_executions SET finished_at = now(), duration = now() - created_at, error = job.error,
                      error_event = job.error_event
               FROM job WHERE active_job_id = job.id AND finished_at IS NULL""",
            *(error, event, ids),
        )
        self._stop_idle_workers()

    def give_up(self, job, error, message):
        self.finish([job], f"{error}: {message}", UNHANDLED)

    def retry(self, job, error, message, *, rule=None, wait="1 h"):
        self.finish([job], f"{error}: {message}", RETRIED)
        self.sql(
            """UPDATE good_jobs SET performed_at = NULL, finished_at = NULL, created_at = now(),
                      scheduled_at = now() + %s::interval, serialized_params = serialized_params || jsonb_build_object(
                          'executions', executions_count,
                          'exception_executions', jsonb_build_object(%s::text, executions_count))
               WHERE id = %s""",
            *(wait, f"[{rule or error}]", job),
        )
        return job

    def crash(self, queue, times):
        """Each time, the next worker starts the job again. The last of them has only just died too."""
        for _ in range(times + 1):
            self.take(queue, 1)
            self.sql("UPDATE good_jobs SET locked_by_id = NULL, locked_at = NULL WHERE queue_name = %s", queue)
            self._stop_idle_workers()

    def shift(self, ids, interval):
        self.move_times(
            "good_jobs", "created_at updated_at scheduled_at performed_at finished_at cron_at", ids, interval
        )
        self.move_times("good_job_executions", "created_at scheduled_at finished_at", ids, interval, "active_job_id")

    def silence(self, queue, interval):
        self.sql(
            """UPDATE good_job_processes SET updated_at = now() - %s::interval
               WHERE state#>>'{schedulers,0,queues}' = %s""",
            *(interval, queue),
        )

    def clear(self):
        self.sql("TRUNCATE good_jobs, good_job_executions, good_job_processes")

    def _set_arguments(self, expression, where, *values):
        arguments = f"jsonb_set(serialized_params, '{{arguments}}', jsonb_build_array({expression}))"
        self.sql(f"UPDATE good_jobs SET serialized_params = {arguments} WHERE {where}", *values)

    def set_payload(self, ids, json_text):
        self._set_arguments("%s::jsonb", "id = ANY (%s)", json_text, ids)

    def set_payloads(self, queue, expression):
        self._set_arguments(expression, "queue_name = %s", queue)

    def set(self, key, value, ago="0"):
        self.sql(
            """INSERT INTO good_job_settings (key, value, created_at, updated_at)
               VALUES (%s, %s, now() - interval '30 days', now() - %s::interval)""",
            *(key, json.dumps(value), ago),
        )

    def tick(self, queue, key, ago, **options):
        ids = self.add(queue, **options)
        self.sql("UPDATE good_jobs SET cron_key = %s, cron_at = now() WHERE id = %s", key, ids[0])
        self.shift(ids, ago)
        return ids[0]

    def go_back_to_version_3(self):
        """The methods above write version 4's columns, so this comes after them."""
        self.sql(_BACK_TO_VERSION_3)


def install(lab, version, schema):
    return GoodJobFixture(lab, schema)


DRIVERS = {"good_job": GoodJobFixture}
