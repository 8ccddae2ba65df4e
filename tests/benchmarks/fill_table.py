"""A week of jobs in a home-made table, with only its primary key, or with one more index."""

from tests.benchmarks.bulk import FAILURE, payload, without_indexes
from tests.benchmarks.fill_declared import plan
from tests.benchmarks.meter import settle
from tests.systems.table import StatusTable


def with_primary_key(lab, jobs):
    StatusTable(lab, "public")
    lab.sql(plan(jobs))
    with without_indexes(lab, "jobs"):
        lab.sql(f"""
            INSERT INTO jobs (id, queue, kind, payload, status, attempts, max_attempts, last_error, created_at, run_at,
                              updated_at, started_at, finished_at)
            SELECT n, queue, 'app.' || queue, {payload("jsonb")},
                   CASE WHEN fate = 'completed' THEN 'done' WHEN fate IN ('failed', 'storm') THEN 'failed'
                        WHEN fate = 'waiting' THEN 'pending' ELSE 'running' END::job_status,
                            (fate <> 'waiting')::int, 1,
                   CASE fate WHEN 'storm' THEN 'HTTP 429 for request ' || n WHEN 'failed' THEN {FAILURE} END,
                   least(at, now()), at, least(at + interval '2s', now()),
                   CASE WHEN fate <> 'waiting' THEN at END,
                   CASE WHEN fate IN ('completed', 'failed', 'storm') THEN at + interval '2s' END
            FROM plan ORDER BY n""")
    settle(lab)


def with_partial_index(lab, jobs):
    """The one that its workers need to take a job."""
    with_primary_key(lab, jobs)
    lab.sql("CREATE INDEX ON jobs (queue, run_at) WHERE status = 'pending'")


def with_helpful_index(lab, jobs):
    with_primary_key(lab, jobs)
    lab.sql(lab.call("server_info")["sources"][0]["helpfulIndex"]["sql"])
