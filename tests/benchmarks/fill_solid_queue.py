"""A week of Solid Queue's jobs in 100 queues, written in bulk into the fixture's schema."""

from tests.benchmarks.bulk import FAILURE, payload, without_indexes
from tests.benchmarks.fill_declared import plan
from tests.benchmarks.meter import settle
from tests.systems import solid_queue

_BACKTRACE = "to_json(array_fill('/rails/app/jobs/shop_job.rb:57:in ShopJob#perform'::text, ARRAY[10]))"


def fill(lab, jobs):
    system = solid_queue.install(lab, solid_queue.VERSIONS[-1], "public")
    system.sql(plan(jobs))
    worker = system.start("Worker", queues="*")
    with without_indexes(lab, "solid_queue_jobs"):
        system.sql(f"""
            INSERT INTO solid_queue_jobs (id, queue_name, class_name, active_job_id, arguments, scheduled_at,
                                          finished_at, created_at, updated_at)
            SELECT n, queue, 'ShopJob', md5(n::text)::uuid,
                   concat('{{"job_class":"ShopJob","arguments":[', {payload("json")},
                          '],"executions":0,"exception_executions":{{}},"locale":"en","timezone":"UTC"}}'),
                   at, CASE fate WHEN 'completed' THEN at + interval '2s' END, least(at, now()), least(at, now())
            FROM plan ORDER BY n""")
        system.sql(f"""
            INSERT INTO solid_queue_scheduled_executions (job_id, queue_name, scheduled_at, created_at)
            SELECT n, queue, at, now() FROM plan WHERE at > now();
            INSERT INTO solid_queue_ready_executions (job_id, queue_name, created_at)
            SELECT n, queue, at FROM plan WHERE fate = 'waiting' AND at <= now();
            INSERT INTO solid_queue_claimed_executions (job_id, process_id, created_at)
            SELECT n, CASE fate WHEN 'running' THEN {worker} ELSE 0 END, at FROM plan
            WHERE fate IN ('running', 'stuck');
            INSERT INTO solid_queue_failed_executions (job_id, error, created_at)
            SELECT n, concat('{{"exception_class":"RuntimeError","message":',
                             to_json(CASE fate WHEN 'storm' THEN 'HTTP 429 for request ' || n ELSE {FAILURE} END),
                             ',"backtrace":', {_BACKTRACE}, '}}'), at + interval '2s'
            FROM plan WHERE fate IN ('failed', 'storm') ORDER BY n""")
    # No worker runs, so its heartbeat is dated past the end of the benchmark.
    system.sql("UPDATE solid_queue_processes SET last_heartbeat_at = now() + interval '1 day'")
    settle(lab)
