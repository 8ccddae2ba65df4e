"""A week of PgQueuer's jobs in 100 entrypoints, written in bulk into a schema that the library made."""

from tests.benchmarks.bulk import FAILURE, payload, without_indexes
from tests.benchmarks.fill_declared import plan
from tests.benchmarks.meter import settle
from tests.systems import pgqueuer


def fill(lab, jobs):
    """The storm's entrypoint holds its failed jobs, and the others delete theirs. Live heartbeats are dated ahead."""
    pgqueuer.install(lab, pgqueuer.VERSIONS[-1], "public")
    lab.sql(plan(jobs))
    lab.sql(f"""
        INSERT INTO pgqueuer (id, entrypoint, priority, payload, status, created, execute_after, updated, heartbeat,
                              queue_manager_id)
        SELECT n, queue, 0, convert_to({payload("text")}, 'UTF8'), status::pgqueuer_status, added, at,
               added + interval '1s' * CASE status WHEN 'queued' THEN 0 WHEN 'picked' THEN 1 ELSE 2 END,
               CASE fate WHEN 'running' THEN now() + interval '1 day' ELSE added END,
               CASE status WHEN 'picked' THEN md5(fate)::uuid END
        FROM plan, LATERAL (
            SELECT CASE fate WHEN 'waiting' THEN 'queued' WHEN 'storm' THEN 'failed' ELSE 'picked' END AS status,
                   least(at, now()) AS added) AS job
        WHERE fate NOT IN ('completed', 'failed') ORDER BY n""")
    message = f"CASE fate WHEN 'storm' THEN 'HTTP 429 for request ' || n ELSE {FAILURE} END"
    frames = r"""repeat(E'\n  File "/app/workers.py", line 57, in process\n    await handle(job)', 4)"""
    with without_indexes(lab, "pgqueuer_log"):
        lab.sql(f"""
            INSERT INTO pgqueuer_log (created, job_id, status, priority, entrypoint, aggregated, traceback)
            SELECT least(at, now()) + step * interval '1s', n, status::pgqueuer_status, 0, queue, true,
                   CASE WHEN status IN ('exception', 'failed') THEN jsonb_build_object(
                       'exception_type', 'RuntimeError', 'exception_message', {message},
                       'traceback', 'Traceback (most recent call last):' || {frames}) END
            FROM plan, LATERAL (VALUES
                (0, 'queued'), (1, CASE WHEN fate <> 'waiting' THEN 'picked' END),
                (2, CASE fate WHEN 'completed' THEN 'successful' WHEN 'failed' THEN 'exception'
                              WHEN 'storm' THEN 'failed' END)
            ) AS event (step, status) WHERE status IS NOT NULL ORDER BY 1""")
    settle(lab)
