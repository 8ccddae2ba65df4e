"""The fixture of GoodJob, set to keep finished jobs for a week."""

from tests.accuracy.systems.system import System
from tests.systems import good_job

_INTERRUPTED = "'GoodJob::InterruptedError: Interrupted after starting perform at ' || pg_temp.at(started)"

# A retry resets a job's creation time, whereas a run that was cut off changes neither that nor its due time.
_ROWS = f"""
    SET LOCAL timezone = 'UTC';
    INSERT INTO good_jobs (id, active_job_id, queue_name, job_class, priority, serialized_params, scheduled_at,
                           performed_at, finished_at, error, error_event, executions_count, locked_by_id, created_at,
                           updated_at)
    SELECT id, id, queue, task, 0,
           jsonb_build_object('arguments', ARRAY[payload::jsonb], 'executions', coalesce(retries, 0)),
           pg_temp.at(coalesce(retry_due, created)), CASE WHEN state <> 'waiting' THEN pg_temp.at(started) END,
           CASE WHEN state IN ('completed', 'failed') THEN pg_temp.at(ended) END,
           CASE WHEN state = 'completed' THEN NULL WHEN outcome = 'lost' THEN {_INTERRUPTED}
                ELSE 'RuntimeError: ' || error END,
           CASE WHEN state = 'completed' THEN NULL WHEN outcome = 'lost' THEN 0 WHEN state = 'failed' THEN 4
                WHEN error IS NOT NULL THEN 3 END,
           nullif(starts, 0),
           CASE WHEN state = 'running' AND outcome <> 'lost' THEN md5(worker::text)::uuid END,
           pg_temp.at(coalesce(retried, created)), pg_temp.at(coalesce(ended, started, created))
    FROM jobs CROSS JOIN uuid(md5(n::text)) AS id LEFT JOIN (
        SELECT n, count(*) AS retries, max(ended) AS retried, max(next_due) AS retry_due
        FROM runs WHERE outcome = 'failed' AND next_due IS NOT NULL GROUP BY n) AS failed USING (n)
    ORDER BY coalesce(ended, started, created);

    INSERT INTO good_job_executions (active_job_id, finished_at, error, error_event, created_at, updated_at)
    SELECT md5(n::text)::uuid, pg_temp.at(ended),
           CASE outcome WHEN 'lost' THEN {_INTERRUPTED} ELSE 'RuntimeError: ' || error END,
           CASE outcome WHEN 'lost' THEN 0 WHEN 'failed' THEN CASE WHEN next_due IS NULL THEN 4 ELSE 3 END END,
           pg_temp.at(started), pg_temp.at(coalesce(ended, started))
    FROM runs;

    INSERT INTO good_job_processes (id, state, created_at, updated_at)
    SELECT md5(id::text)::uuid,
           jsonb_build_object('hostname', host, 'pid', 7,
                              'schedulers', ARRAY[jsonb_build_object('queues', queue, 'max_threads', slots)]),
           pg_temp.at(started), pg_temp.at(greatest(started, -15))
    FROM workers WHERE stopped IS NULL
"""


class GoodJob(System):
    tables = "good_jobs, good_job_executions, good_job_processes"
    rows = _ROWS

    def install(self):
        good_job.install(self.lab, good_job.VERSIONS[-1], "public")
