"""The fixture of Solid Queue, set to keep finished jobs for a week."""

from tests.accuracy.model import Library
from tests.accuracy.systems.system import System
from tests.systems import solid_queue

_PRUNED = "Process was found dead and pruned (last heartbeat at: 2026-01-05 09:30:00 UTC)"

# Each run has a row of its own, and so has a job that waits for its next. The simulated application retries the jobs
# of a dead worker.
_ROWS = f"""
    SET LOCAL timezone = 'UTC';
    CREATE TEMP TABLE tries ON COMMIT DROP AS
    SELECT row_number() OVER (ORDER BY added, n, attempt) AS id, * FROM (
        SELECT n, queue, task, payload, worker, attempt, run.started, run.ended, run.outcome, run.error,
               CASE WHEN attempt = starts + (state = 'waiting')::int THEN state ELSE 'retried' END AS fate,
               coalesce(earlier.ended, created) AS added, coalesce(earlier.next_due, created) AS due
        FROM jobs CROSS JOIN generate_series(1, starts + (state = 'waiting')::int) AS attempt
        LEFT JOIN runs AS run USING (n, attempt)
        LEFT JOIN (SELECT n, attempt + 1 AS attempt, ended, next_due FROM runs) AS earlier USING (n, attempt)) AS try;

    INSERT INTO solid_queue_jobs (id, queue_name, class_name, active_job_id, arguments, scheduled_at, finished_at,
                                  created_at, updated_at)
    SELECT id, queue, task, md5(n::text)::uuid,
           format('{{"job_class":"%s","arguments":[%s],"executions":%s,"exception_executions":{{%s}},"locale":"en"}}',
                  task, payload, attempt - 1, '"[StandardError]":' || nullif(attempt - 1, 0)),
           pg_temp.at(due), CASE WHEN fate IN ('completed', 'retried') THEN pg_temp.at(ended) END,
           pg_temp.at(added), pg_temp.at(coalesce(ended, added))
    FROM tries ORDER BY id;
    INSERT INTO solid_queue_scheduled_executions (job_id, queue_name, scheduled_at, created_at)
    SELECT id, queue, pg_temp.at(due), pg_temp.at(added) FROM tries WHERE fate = 'waiting' AND due > 0;
    INSERT INTO solid_queue_ready_executions (job_id, queue_name, created_at)
    SELECT id, queue, pg_temp.at(due) FROM tries WHERE fate = 'waiting' AND due <= 0;
    INSERT INTO solid_queue_claimed_executions (job_id, process_id, created_at)
    SELECT id, CASE jobs.outcome WHEN 'lost' THEN 0 ELSE jobs.worker END, pg_temp.at(tries.started)
    FROM tries JOIN jobs USING (n) WHERE fate = 'running';
    INSERT INTO solid_queue_failed_executions (job_id, error, created_at)
    SELECT id, json_build_object('exception_class', CASE outcome WHEN 'lost'
                                 THEN 'SolidQueue::Processes::ProcessPrunedError' ELSE 'RuntimeError' END,
                                 'message', CASE outcome WHEN 'lost' THEN '{_PRUNED}' ELSE error END)::jsonb,
           pg_temp.at(ended)
    FROM tries WHERE fate = 'failed';

    INSERT INTO solid_queue_processes (id, kind, name, pid, hostname, metadata, created_at, last_heartbeat_at)
    SELECT id, 'Worker', host, 7, host, jsonb_build_object('queues', queue, 'thread_pool_size', slots),
           pg_temp.at(started), pg_temp.at(greatest(started, -30))
    FROM workers WHERE stopped IS NULL
"""


class SolidQueue(System):
    library = Library(pickup=0.1)
    tables = ", ".join(
        f"solid_queue_{name}"
        for name in (
            "jobs",
            "processes",
            *(f"{each}_executions" for each in ("scheduled", "ready", "claimed", "failed")),
        )
    )
    rows = _ROWS

    def install(self):
        solid_queue.install(self.lab, solid_queue.VERSIONS[-1], "public")
