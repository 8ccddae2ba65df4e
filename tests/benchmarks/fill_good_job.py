"""A week of GoodJob's jobs in 100 queues, written in bulk into the fixture's schema."""

from tests.benchmarks.bulk import FAILURE, payload, without_indexes
from tests.benchmarks.fill_declared import plan
from tests.benchmarks.meter import settle
from tests.systems import good_job


def fill(lab, jobs):
    system = good_job.install(lab, good_job.VERSIONS[-1], "public")
    system.sql(plan(jobs))
    process = system.start("*")
    with without_indexes(lab, "good_jobs"), without_indexes(lab, "good_job_executions"):
        system.sql(f"""
            INSERT INTO good_jobs (id, active_job_id, queue_name, job_class, priority, serialized_params, scheduled_at,
                                   performed_at, finished_at, error, error_event, executions_count, locked_by_id,
                                   created_at, updated_at)
            SELECT id, id, queue, 'ShopJob', 0,
                   jsonb_build_object('job_class', 'ShopJob', 'executions', 0, 'arguments', ARRAY[{payload("jsonb")}]),
                   at, CASE WHEN fate <> 'waiting' THEN at + interval '1s' END,
                   CASE WHEN fate IN ('completed', 'failed', 'storm') THEN at + interval '2s' END,
                   'RuntimeError: ' || CASE fate WHEN 'storm' THEN 'HTTP 429 for request ' || n
                                                 WHEN 'failed' THEN {FAILURE} END,
                   CASE WHEN fate IN ('failed', 'storm') THEN {good_job.UNHANDLED} END,
                   CASE WHEN fate <> 'waiting' THEN 1 END, CASE fate WHEN 'running' THEN '{process}'::uuid END,
                   least(at, now()), least(at, now())
            FROM plan, uuid(md5(n::text)) AS id ORDER BY n""")
        system.sql("""
            INSERT INTO good_job_executions (id, active_job_id, finished_at, error, error_event, process_id, created_at,
                                             updated_at)
            SELECT id, id, finished_at, error, error_event, locked_by_id, performed_at, performed_at
            FROM good_jobs WHERE performed_at IS NOT NULL""")
    # No worker runs, so its heartbeat is dated past the end of the benchmark.
    system.sql("UPDATE good_job_processes SET updated_at = now() + interval '1 day'")
    settle(lab)
