"""Oban for Python, with its pruner set to keep a week, and its lifeline set to outlast the queue's runs."""

from tests.accuracy.systems.system import System
from tests.systems import oban

_TRACEBACK = r"""
    E'Traceback (most recent call last):\n  File "/app/workers.py", line 57, in process\n    await handle(job)\n'
"""


def _utc(seconds):
    return f"timezone('UTC', pg_temp.at({seconds}))"


# The neighbour's node leads, and so stages every queue's retries. A rescue leaves a job's due time as it was.
_ROWS = f"""
    INSERT INTO oban_jobs (id, queue, worker, args, state, attempt, max_attempts, meta, errors, attempted_by,
                           inserted_at, scheduled_at, attempted_at, completed_at, discarded_at) OVERRIDING SYSTEM VALUE
    SELECT n, queue, 'app.workers.' || task, payload::jsonb,
           CASE state WHEN 'waiting' THEN CASE WHEN due > 0 THEN 'retryable' ELSE 'available' END
                WHEN 'running' THEN 'executing' WHEN 'failed' THEN 'discarded' ELSE state END::oban_job_state,
           starts, attempts, CASE losses WHEN 0 THEN '{{}}' ELSE jsonb_build_object('rescued', losses) END,
           coalesce(errors, '[]'),
           CASE WHEN starts = 0 THEN '{{}}'
                ELSE ARRAY['worker-' || worker,
                           md5(CASE outcome WHEN 'lost' THEN -n ELSE worker END::text)::uuid::text] END,
           {_utc("created")}, {_utc("coalesce(retried, created)")}, {_utc("started")},
           CASE state WHEN 'completed' THEN {_utc("ended")} END, CASE state WHEN 'failed' THEN {_utc("ended")} END
    FROM jobs JOIN queues USING (queue) LEFT JOIN (
        SELECT n, max(next_due) AS retried, jsonb_agg(jsonb_build_object(
                   'attempt', attempt, 'at', pg_temp.at(ended), 'error', {_TRACEBACK} || 'RuntimeError: ' || error
               ) ORDER BY attempt) AS errors
        FROM runs WHERE outcome = 'failed' GROUP BY n) AS failed USING (n)
    ORDER BY coalesce(ended, started, created);

    INSERT INTO oban_producers (uuid, name, node, queue, meta, started_at, updated_at)
    SELECT md5(id::text)::uuid, 'Oban', host, queue, jsonb_build_object('local_limit', slots, 'paused', false),
           {_utc("started")}, {_utc("greatest(started, -5)")}
    FROM workers WHERE stopped IS NULL;
    INSERT INTO oban_leaders SELECT 'Oban', host, {_utc("started")}, {_utc("25")} FROM workers ORDER BY id DESC LIMIT 1
"""


class Oban(System):
    tables = "oban_jobs, oban_producers, oban_leaders"
    rows = _ROWS

    def install(self):
        oban.install(self.lab, oban.VERSIONS[-1], "public")
