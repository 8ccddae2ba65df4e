"""BullMQ on PostgreSQL, keeping its finished jobs. A live worker is a session that is named after its queue."""

from tests.accuracy.model import Library
from tests.accuracy.systems.system import System
from tests.benchmarks.bulk import stack
from tests.systems import bullmq

# Only a worker's fetch promotes a delayed job, so one that came due since the last fetch is still delayed.
_ROWS = f"""
    INSERT INTO bullmq.job (queue, id, seq, name, state, data, opts, max_attempts, attempts_made, attempts_started,
                            stalled_count, failed_reason, stacktrace, added_at_ms, process_at_ms, delay_ms,
                            processed_at_ms, finished_at_ms, lock_token, locked_until_ms)
    SELECT queue, n, n, task,
           CASE WHEN is_delayed THEN 'delayed' WHEN state = 'running' THEN 'active' ELSE state END::bullmq.job_state,
           payload::jsonb, options, attempts, failures + (state = 'completed')::int, starts, losses, error,
           CASE WHEN error IS NOT NULL THEN to_jsonb(array_fill({stack("error")}, ARRAY[failures])) END,
           pg_temp.ms(created), CASE WHEN failures > 0 AND due > created THEN pg_temp.ms(due) END,
           CASE WHEN is_delayed THEN (due - ended) * 1000 ELSE 0 END, pg_temp.ms(started),
           CASE WHEN state IN ('completed', 'failed') THEN pg_temp.ms(ended) END,
           CASE state WHEN 'running' THEN md5(worker::text) || ':' || n END,
           CASE state WHEN 'running' THEN pg_temp.ms(CASE outcome WHEN 'lost' THEN 0 ELSE 25 END) END
    FROM jobs JOIN (
        SELECT queue, attempts, (SELECT max(started) FROM jobs WHERE queue = queues.queue) AS fetched,
               jsonb_build_object('attempts', attempts, 'backoff',
                                  jsonb_build_object('type', 'exponential', 'delay', backoff * 1000)) AS options
        FROM queues OFFSET 0) AS settings USING (queue),
        LATERAL (SELECT state = 'waiting' AND outcome = 'failed' AND due > fetched AS is_delayed) AS phase
    ORDER BY coalesce(ended, started, created);

    INSERT INTO bullmq.event (queue, id, event, data, created_at_ms)
    SELECT queue, id, event, jsonb_strip_nulls(jsonb_build_object(
               'jobId', n::text, 'name', name, 'prev', prev, 'failedReason', reason, 'delay', pg_temp.ms(until),
               'returnvalue', CASE event WHEN 'completed' THEN 'null' END)),
           pg_temp.ms(at)
    FROM (SELECT *, row_number() OVER (ORDER BY at, n, step) AS id,
                 row_number() OVER (PARTITION BY queue ORDER BY at DESC, n DESC, step DESC) AS age
          FROM (SELECT queue, n, step, event, created AS at, name, NULL AS prev, NULL AS reason, NULL::float8 AS until
                FROM jobs, LATERAL (VALUES (1, 'added', task), (2, 'waiting', NULL)) AS steps (step, event, name)
                UNION ALL
                SELECT queue, n, step, event, at, NULL, prev, reason, until
                FROM runs JOIN (SELECT n, queue FROM jobs) AS job USING (n), LATERAL (VALUES
                    (3, 'active', started, 'waiting', NULL, NULL::float8),
                    (4, CASE outcome WHEN 'succeeded' THEN 'completed' WHEN 'lost' THEN 'stalled' END,
                     ended, 'active', NULL, NULL),
                    (4, CASE WHEN outcome = 'failed' AND next_due IS NULL THEN 'failed' END,
                     ended, 'active', error, NULL),
                    (4, CASE WHEN outcome = 'failed' AND next_due IS NOT NULL THEN 'delayed' END,
                     ended, NULL, NULL, next_due),
                    (5, CASE WHEN outcome = 'failed' AND next_due IS NULL THEN 'retries-exhausted' END,
                     ended, NULL, NULL, NULL),
                    (5, CASE WHEN next_due <= 0 THEN 'waiting' END, next_due,
                     CASE outcome WHEN 'lost' THEN 'active' ELSE 'delayed' END, NULL, NULL)
                ) AS steps (step, event, at, prev, reason, until) WHERE event IS NOT NULL) AS published) AS numbered
    WHERE age <= 10000 ORDER BY id;
    SELECT setval('bullmq.event_seq', max(id)) FROM bullmq.event;

    INSERT INTO bullmq.meta (queue, field, value)
    SELECT queue, field, value
    FROM (SELECT queue, max(coalesce(stopped, -10)) AS checked FROM workers GROUP BY 1) AS served, LATERAL (VALUES
        ('opts.maxLenEvents', '10000'), ('version', 'bullmq:6.9.0'), ('stalled-check', pg_temp.ms(checked)::text)
    ) AS fields (field, value)
"""


class BullMq(System):
    library = Library(takes_back_after=60, retries_keep_their_place=True)
    tables = "bullmq.job, bullmq.event, bullmq.meta"
    rows = _ROWS

    def install(self):
        bullmq.install(self.lab, bullmq.VERSIONS[-1], "bullmq")
        self._sessions = {}

    def write(self, scene):
        workers = super().write(scene)
        for worker in workers:
            if worker.queue not in self._sessions:
                self._sessions[worker.queue] = self.lab.connect()
        served = {worker.queue for worker in workers if worker.stopped is None}
        for queue, session in self._sessions.items():
            session.execute("SELECT set_config('application_name', %s, false)", [queue if queue in served else ""])
        return workers
