"""Procrastinate, with a periodic task that retries stalled jobs, as its guide advises."""

from tests.accuracy.model import MINUTE, Library
from tests.accuracy.systems.system import System
from tests.systems import procrastinate

# A worker that leaves deletes its row, which clears it from its jobs. So does the pruning of a dead one.
_ROWS = """
    INSERT INTO procrastinate_workers (id, last_heartbeat) OVERRIDING SYSTEM VALUE
    SELECT id, pg_temp.at(-3) FROM workers WHERE stopped IS NULL;

    INSERT INTO procrastinate_jobs (id, queue_name, task_name, args, status, scheduled_at, attempts, worker_id)
    SELECT n, jobs.queue, 'app.tasks.' || task, payload::jsonb,
           CASE state WHEN 'waiting' THEN 'todo' WHEN 'running' THEN 'doing' WHEN 'completed' THEN 'succeeded'
                ELSE state END::procrastinate_job_status,
           CASE WHEN due > created THEN pg_temp.at(due) END, starts - (state = 'running')::int, workers.id
    FROM jobs LEFT JOIN workers
      ON workers.id = worker AND stopped IS NULL AND workers.started <= jobs.started AND outcome <> 'lost'
    ORDER BY coalesce(ended, jobs.started, created);

    INSERT INTO procrastinate_events (id, job_id, type, at)
    SELECT row_number() OVER (ORDER BY written, n, step), n, type::procrastinate_job_event_type, pg_temp.at(at)
    FROM (SELECT n, 0 AS step, 'deferred' AS type, created AS written, created AS at FROM jobs
          UNION ALL
          SELECT n, step, type, written, at FROM runs, LATERAL (VALUES
              (1, 'started', started, started),
              (2, 'scheduled', ended, next_due),
              (3, CASE WHEN next_due IS NOT NULL THEN 'deferred_for_retry' WHEN outcome = 'succeeded' THEN outcome
                       ELSE 'failed' END, ended, ended)
          ) AS steps (step, type, written, at) WHERE at IS NOT NULL) AS logged
    ORDER BY 1;
    SELECT setval('procrastinate_events_id_seq', max(id)) FROM procrastinate_events;
    SELECT setval('procrastinate_jobs_id_seq', max(id)) FROM procrastinate_jobs
"""


class Procrastinate(System):
    library = Library(takes_back_after=10 * MINUTE, retries_keep_their_place=True)
    tables = "procrastinate_jobs, procrastinate_events, procrastinate_workers"
    rows = _ROWS

    def install(self):
        procrastinate.install(self.lab, procrastinate.VERSIONS[-1], "public")
