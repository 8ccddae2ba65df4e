"""The fixture of River, with its cleaner set to keep a week, and its rescuer set to outlast the queue's runs."""

from tests.accuracy.systems.system import System
from tests.systems import river

# The neighbour's client leads, and so makes every queue's retries available. An error is dated by its run's start.
_ROWS = f"""
    INSERT INTO river_job (id, queue, kind, args, state, attempt, max_attempts, metadata, errors, attempted_by,
                           created_at, scheduled_at, attempted_at, finalized_at)
    SELECT n, queue, task, payload::jsonb,
           CASE state WHEN 'waiting' THEN CASE WHEN due > 0 THEN 'retryable' ELSE 'available' END
                WHEN 'failed' THEN 'discarded' ELSE state END::river_job_state,
           starts, attempts, CASE losses WHEN 0 THEN '{{}}' ELSE jsonb_build_object('river:rescue_count', losses) END,
           errors, CASE WHEN starts > 0 THEN ARRAY['worker-' || worker] END,
           pg_temp.at(created), pg_temp.at(due), pg_temp.at(started),
           CASE WHEN state IN ('completed', 'failed') THEN pg_temp.at(ended) END
    FROM jobs JOIN queues USING (queue) LEFT JOIN (
        SELECT n, array_agg(jsonb_build_object(
                   'at', pg_temp.at(CASE outcome WHEN 'lost' THEN ended ELSE started END), 'attempt', attempt,
                   'error', CASE outcome WHEN 'lost' THEN '{river.RESCUED}' ELSE error END, 'trace', ''
               ) ORDER BY attempt) AS errors
        FROM runs WHERE outcome IN ('failed', 'lost') GROUP BY n) AS failed USING (n)
    ORDER BY coalesce(ended, started, created);

    INSERT INTO river_queue (name, created_at, updated_at)
    SELECT queue, now() - interval '90 days', pg_temp.at(max(greatest(started, coalesce(stopped, 0) - 300)))
    FROM workers GROUP BY 1 HAVING max(coalesce(stopped, 0)) > -86400;
    INSERT INTO river_leader SELECT 'default', host, pg_temp.at(started), pg_temp.at(12) FROM workers
    ORDER BY id DESC LIMIT 1
"""


class River(System):
    tables = "river_job, river_queue, river_leader"
    rows = _ROWS

    def install(self):
        river.install(self.lab, river.VERSIONS[-1], "public")
