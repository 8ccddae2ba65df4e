"""A home-made table with a status column, whose reaper resets the jobs of dead workers."""

from tests.accuracy.systems.system import System
from tests.systems.table import StatusTable

_ROWS = """
    INSERT INTO public.jobs (id, queue, kind, payload, status, attempts, max_attempts, resets, last_error, worker,
                             created_at, run_at, updated_at, started_at, finished_at)
    SELECT n, queue, task, payload::jsonb,
           CASE state WHEN 'waiting' THEN 'pending' WHEN 'completed' THEN 'done' ELSE state END::job_status,
           starts, attempts, losses, error, 'worker-' || worker, pg_temp.at(created), pg_temp.at(due),
           pg_temp.at(coalesce(ended, started, created)), pg_temp.at(started),
           CASE WHEN state IN ('completed', 'failed') THEN pg_temp.at(ended) END
    FROM pg_temp.jobs JOIN queues USING (queue) ORDER BY coalesce(ended, started, created)
"""


class Table(System):
    tables = "public.jobs"
    rows = _ROWS

    def install(self):
        StatusTable(self.lab, "public")
