"""A week of River's jobs in 100 queues, written in bulk into the fixture's schema."""

from tests.benchmarks.bulk import FAILURE, payload, without_indexes
from tests.benchmarks.fill_declared import _STAYS_ALIVE, plan
from tests.benchmarks.meter import settle
from tests.systems import river


def fill(lab, jobs):
    river.install(lab, river.VERSIONS[-1], "public")
    lab.sql(plan(jobs))
    message = f"CASE fate WHEN 'storm' THEN 'HTTP 429 for request ' || n ELSE {FAILURE} END"
    with without_indexes(lab, "river_job"):
        lab.sql(f"""
            INSERT INTO river_job (queue, kind, args, state, attempt, max_attempts, errors, attempted_by, created_at,
                                   scheduled_at, attempted_at, finalized_at)
            SELECT queue, 'work_' || queue, {payload("jsonb")},
                   CASE WHEN fate = 'completed' THEN fate WHEN has_failed THEN 'discarded' WHEN at > now()
                        THEN 'scheduled' WHEN fate = 'waiting' THEN 'available' ELSE 'running' END::river_job_state,
                   (fate <> 'waiting')::int, 1,
                   CASE WHEN has_failed THEN ARRAY[
                       jsonb_build_object('at', at, 'attempt', 1, 'error', {message}, 'trace', '')] END,
                   CASE WHEN fate <> 'waiting' THEN ARRAY['web-1_2026_01_05T09_30_00_123456'] END,
                   least(at, now()), at, CASE WHEN fate <> 'waiting' THEN at + interval '1s' END,
                   CASE WHEN has_failed OR fate = 'completed' THEN at + interval '2s' END
            FROM plan, LATERAL (SELECT fate IN ('failed', 'storm') AS has_failed) AS ending ORDER BY n""")
    lab.sql(f"INSERT INTO river_queue (name, updated_at) SELECT DISTINCT queue, {_STAYS_ALIVE} FROM plan")
    lab.sql(f"INSERT INTO river_leader VALUES ('default', 'web-1', now(), {_STAYS_ALIVE})")
    settle(lab)
