"""A week of Procrastinate's or Oban's jobs in 100 queues, written in bulk into a schema that the library made."""

from tests.benchmarks.bulk import FAILURE, payload, without_indexes
from tests.benchmarks.meter import settle
from tests.systems import oban, procrastinate

STORM_QUEUE, STUCK_QUEUE = "queue-7", "queue-11"
_WORKER = "00000000-0000-0000-0000-000000000001"
_STAYS_ALIVE = "now() + interval '1 day'"
"""No worker runs, so its heartbeat is dated past the end of the benchmark."""


def plan(jobs):
    """Each job's queue, fate and times, oldest first: 2% failed, 1% waiting, a storm, and running and stuck jobs."""
    return f"""
        CREATE TEMP TABLE plan AS SELECT row_number() OVER (ORDER BY at) AS n, * FROM (
            SELECT 'queue-' || n % 100 AS queue, CASE WHEN n % 51 = 0 THEN 'failed' ELSE 'completed' END AS fate,
                   now() - interval '7 days' * (1 - n::float8 / {jobs}) - interval '5s' AS at
            FROM generate_series(1, {jobs * 99 // 100}) AS n
            UNION ALL SELECT 'queue-' || n % 100, 'waiting', now() + interval '1 day' * (n % 2)
            FROM generate_series(1, {jobs // 100}) AS n
            UNION ALL SELECT '{STORM_QUEUE}', 'storm', now() - interval '100 ms' * n - interval '5s'
            FROM generate_series(1, 2000) AS n
            UNION ALL SELECT 'queue-' || n, 'running', now() - interval '5s' FROM generate_series(1, 40) AS n
            UNION ALL SELECT '{STUCK_QUEUE}', 'stuck', now() - interval '3h' FROM generate_series(1, 5)) AS job
    """


def procrastinate_jobs(lab, jobs):
    procrastinate.install(lab, procrastinate.VERSIONS[-1], "public")
    lab.sql(plan(jobs))
    lab.sql("SET session_replication_role = replica; INSERT INTO procrastinate_workers DEFAULT VALUES")
    lab.sql(f"""
        INSERT INTO procrastinate_jobs (id, queue_name, task_name, args, status, scheduled_at, attempts, worker_id)
        SELECT n, queue, 'app.tasks.' || queue, {payload("jsonb")},
               CASE WHEN fate = 'completed' THEN 'succeeded' WHEN fate = 'waiting' THEN 'todo'
                    WHEN fate IN ('failed', 'storm') THEN 'failed' ELSE 'doing' END::procrastinate_job_status,
               CASE WHEN at > now() THEN at END, (fate IN ('completed', 'failed', 'storm'))::int,
               CASE WHEN fate = 'running' THEN (SELECT max(id) FROM procrastinate_workers) END
        FROM plan ORDER BY n""")
    lab.sql("""
        INSERT INTO procrastinate_events (job_id, type, at)
        SELECT n, type::procrastinate_job_event_type, least(at, now()) + step * interval '1s' AS at
        FROM plan, LATERAL (VALUES
            (0, 'deferred'), (1, CASE WHEN fate <> 'waiting' THEN 'started' END),
            (2, CASE WHEN fate = 'completed' THEN 'succeeded' WHEN fate IN ('failed', 'storm') THEN 'failed' END)
        ) AS event (step, type) WHERE type IS NOT NULL ORDER BY 3""")
    lab.sql(f"UPDATE procrastinate_workers SET last_heartbeat = {_STAYS_ALIVE}")
    settle(lab)


def oban_jobs(lab, jobs):
    oban.install(lab, oban.VERSIONS[-1], "public")
    lab.sql(plan(jobs))
    message = f"CASE fate WHEN 'storm' THEN 'HTTP 429 for request ' || n ELSE {FAILURE} END"
    frames = r"""repeat(E'\n  File "/app/workers.py", line 57, in process\n    await handle(job)', 4)"""
    with without_indexes(lab, "oban_jobs"):
        lab.sql(f"""
            INSERT INTO oban_jobs (queue, worker, args, state, attempt, errors, attempted_by, inserted_at, scheduled_at,
                                   attempted_at, completed_at, discarded_at)
            SELECT queue, 'app.workers.' || queue, {payload("jsonb")},
                   CASE WHEN fate = 'completed' THEN fate WHEN has_failed THEN 'discarded' WHEN at > now()
                        THEN 'scheduled' WHEN fate = 'waiting' THEN 'available' ELSE 'executing' END::oban_job_state,
                   (fate <> 'waiting')::int,
                   CASE WHEN has_failed THEN jsonb_build_array(jsonb_build_object('attempt', 1, 'at', at, 'error',
                        'Traceback (most recent call last):' || {frames} || E'\\nRuntimeError: ' || {message}))
                   ELSE '[]' END,
                   ARRAY['web-1', CASE fate WHEN 'running' THEN '{_WORKER}' ELSE md5(queue) END],
                   least(utc, timezone('UTC', now())), utc, CASE WHEN fate <> 'waiting' THEN utc + interval '1s' END,
                   CASE fate WHEN 'completed' THEN utc + interval '2s' END,
                   CASE WHEN has_failed THEN utc + interval '2s' END
            FROM plan, timezone('UTC', at) AS utc, LATERAL (SELECT fate IN ('failed', 'storm') AS has_failed) AS ending
            ORDER BY n""")
    lab.sql(f"INSERT INTO oban_producers (uuid, node, queue) VALUES ('{_WORKER}', 'web-1', 'queue-1')")
    lab.sql(f"UPDATE oban_producers SET updated_at = {_STAYS_ALIVE}")
    settle(lab)
