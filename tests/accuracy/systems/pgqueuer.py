"""PgQueuer, with an entrypoint for each task, retries in the database, and its default of deleting failed jobs."""

from tests.accuracy.model import Library
from tests.accuracy.systems.system import System
from tests.systems import pgqueuer

# A lost run leaves its job picked until another worker picks it, and adds nothing to its attempts.
_ROWS = r"""
    INSERT INTO pgqueuer (id, entrypoint, priority, payload, status, attempts, created, execute_after, updated,
                          heartbeat, queue_manager_id)
    SELECT n, task, 0, convert_to(payload, 'UTF8'),
           CASE WHEN is_picked THEN 'picked' ELSE 'queued' END::pgqueuer_status, failures, pg_temp.at(created),
           pg_temp.at(coalesce((SELECT max(next_due) FROM runs WHERE n = jobs.n AND outcome = 'failed'), created)),
           pg_temp.at(CASE WHEN is_picked THEN started ELSE coalesce(ended, created) END),
           pg_temp.at(CASE WHEN state = 'running' AND outcome <> 'lost' THEN greatest(started, -5)
                           ELSE coalesce(started, created) END),
           CASE WHEN is_picked THEN md5(worker::text)::uuid END
    FROM jobs, LATERAL (SELECT state = 'running' OR outcome = 'lost' AS is_picked) AS held
    WHERE state IN ('waiting', 'running') ORDER BY n;

    INSERT INTO pgqueuer_log (created, job_id, status, priority, entrypoint, traceback)
    SELECT pg_temp.at(at), n, status::pgqueuer_status, 0, task, CASE WHEN said IS NOT NULL THEN jsonb_build_object(
               'exception_type', CASE status WHEN 'queued' THEN 'RetryRequested' ELSE 'RuntimeError' END,
               'exception_message', said,
               'traceback', E'Traceback (most recent call last):\nRuntimeError: ' || said || E'\n\nThe above',
               'additional_context', jsonb_build_object('reason', CASE status WHEN 'queued' THEN said END)) END
    FROM (SELECT n, 'queued' AS status, created AS at, NULL AS said FROM jobs
          UNION ALL SELECT n, 'picked', started, NULL FROM runs
          UNION ALL SELECT n, CASE WHEN outcome = 'succeeded' THEN 'successful' WHEN next_due IS NULL THEN 'exception'
                                   ELSE 'queued' END, ended, error
          FROM runs WHERE outcome <> 'lost') AS logged JOIN jobs USING (n)
    ORDER BY at
"""


class PgQueuer(System):
    library = Library(takes_back_after=30, retries_keep_their_place=True)
    tables = "pgqueuer, pgqueuer_log"
    rows = _ROWS

    def install(self):
        pgqueuer.install(self.lab, pgqueuer.VERSIONS[-1], "public")

    def queues(self, scene):
        return scene.tasks
