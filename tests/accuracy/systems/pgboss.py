"""pg-boss 12.40 and 10. It has no tasks, so a job's task is a field of its payload."""

from tests.accuracy.model import Library
from tests.accuracy.scenes import NEIGHBOUR, QUEUE
from tests.accuracy.systems.system import System
from tests.benchmarks.bulk import stack
from tests.systems.pgboss import ARCHIVING, install

_STATE = """CASE state WHEN 'running' THEN 'active'
    WHEN 'waiting' THEN CASE starts WHEN 0 THEN 'created' ELSE 'retry' END ELSE state END::pgboss.job_state"""


def _output(timed_out):
    return f"""CASE WHEN state = 'completed' THEN NULL
        WHEN outcome = 'lost' AND state <> 'running' OR error IS NULL AND losses > 0
        THEN '{{"value": {{"message": "{timed_out}"}}}}'
        WHEN error IS NOT NULL
        THEN jsonb_build_object('name', 'Error', 'message', error, 'stack', {stack("error")}) END"""


# The neighbour's worker is always up, and supervises every queue.
_ROWS = f"""
    INSERT INTO pgboss.job (name, data, state, policy, retry_limit, retry_count, retry_delay, retry_backoff,
                            expire_seconds, created_on, start_after, started_on, heartbeat_on, completed_on, keep_until,
                            output)
    SELECT queue, payload::jsonb || jsonb_build_object('type', task), {_STATE},
           'standard', attempts - 1, greatest(starts - 1, 0), backoff, true, expiry,
           pg_temp.at(created), pg_temp.at(due), pg_temp.at(started),
           CASE WHEN state IN ('running', 'completed') THEN pg_temp.at(started) END,
           CASE WHEN state IN ('completed', 'failed') THEN pg_temp.at(ended) END, pg_temp.at(due) + interval '14 days',
           {_output("job timed out")}
    FROM jobs JOIN queues USING (queue) ORDER BY coalesce(ended, started, created);

    UPDATE pgboss.queue SET retry_limit = attempts - 1, retry_delay = backoff, retry_backoff = true,
           expire_seconds = expiry, created_on = now() - interval '90 days', updated_on = now() - interval '90 days',
           monitor_on = pg_temp.at(-20), monitor_claim_on = pg_temp.at(-20), maintain_on = now() - interval '12 h',
           (queued_count, ready_count, deferred_count, active_count, failed_count, total_count) = (
               SELECT count(*) FILTER (WHERE state = 'waiting'), count(*) FILTER (WHERE state = 'waiting' AND due <= 0),
                      count(*) FILTER (WHERE due > 0), count(*) FILTER (WHERE state = 'running'),
                      count(*) FILTER (WHERE state = 'failed'), count(*) FROM jobs WHERE jobs.queue = name)
    FROM queues WHERE name = queues.queue;
    UPDATE pgboss.version SET cron_on = pg_temp.at(-10), bam_on = pg_temp.at(-10), flow_on = pg_temp.at(-2),
                              reindex_on = now() - interval '12 h';

    INSERT INTO pgboss.instance (id, host, pid, version, node_version, heartbeat_seconds, supervise, schedule, migrate,
                                 persist_queue_stats, persist_warnings, pool_max, pool_total, pool_idle, pool_waiting,
                                 config, workers, started_on, heartbeat_on, stopped_on)
    SELECT gen_random_uuid(), host, 1, '12.40.0', 'v24.0.0', 30, true, true, true, false, false, 10, 2, 2, 0,
           '{{"superviseIntervalSeconds": 60, "monitorIntervalSeconds": 60, "maintenanceIntervalSeconds": 86400}}',
           jsonb_build_array(jsonb_build_object(
               'id', gen_random_uuid(), 'queue', queue, 'localConcurrency', slots, 'batchSize', 1,
               'pollingIntervalSeconds', greatest(round(poll), 2), 'options', '{{}}'::jsonb,
               'active', (SELECT count(*) FROM jobs WHERE worker = id AND state = 'running' AND outcome <> 'lost'))),
           pg_temp.at(started), pg_temp.at(coalesce(stopped, greatest(started, -10))), pg_temp.at(stopped)
    FROM workers JOIN queues USING (queue)
"""

_ROWS_OF_10 = f"""
    INSERT INTO pgboss.job (name, data, state, policy, retry_limit, retry_count, retry_delay, retry_backoff, expire_in,
                            created_on, start_after, started_on, completed_on, keep_until, output)
    SELECT queue, payload::jsonb || jsonb_build_object('type', task), {_STATE},
           'standard', attempts - 1, greatest(starts - 1, 0), backoff, true, expiry * interval '1s',
           pg_temp.at(created), pg_temp.at(due), pg_temp.at(started),
           CASE WHEN state IN ('completed', 'failed') THEN pg_temp.at(ended) END,
           pg_temp.at(created) + interval '14 days', {_output("job failed by timeout in active state")}
    FROM jobs JOIN queues USING (queue) ORDER BY coalesce(ended, started, created);

    WITH old AS (DELETE FROM pgboss.job WHERE completed_on < now() - interval '12 h' RETURNING *)
    INSERT INTO pgboss.archive SELECT *, completed_on + interval '12 h' FROM old ORDER BY completed_on;

    UPDATE pgboss.queue SET retry_limit = attempts - 1, retry_delay = backoff, retry_backoff = true,
           expire_seconds = expiry, created_on = now() - interval '90 days', updated_on = now() - interval '90 days'
    FROM queues WHERE name = queues.queue;
    UPDATE pgboss.version SET cron_on = pg_temp.at(-10), maintained_on = pg_temp.at(-20)
"""


class PgBoss(System):
    library = Library(
        pickup=2,
        backoff=lambda first, attempt, chance: first * 2 ** (attempt - 1) * (1 + chance),
        retries_keep_their_place=True,
    )
    tables = "pgboss.job, pgboss.instance"
    rows = _ROWS
    version = None

    def install(self):
        boss = install(self.lab, self.version, "pgboss")
        for queue in (QUEUE, NEIGHBOUR):
            boss.createQueue(queue)
        boss.kill()


class PgBoss10(PgBoss):
    tables = "pgboss.job, pgboss.archive"
    rows = _ROWS_OF_10
    version = ARCHIVING
