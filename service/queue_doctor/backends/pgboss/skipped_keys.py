"""Keys that no job holds, and whose jobs still cannot be fetched: because of a cache, or of what a batch takes."""

from collections.abc import Collection, Iterator

from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.backends.reader.fact import Answers
from queue_doctor.backends.reader.jobs import is_in
from queue_doctor.db.sql import epoch, optional_time
from queue_doctor.model.keys import HeldKey, Holder

_KEYS = 200
_RECENT_JOBS = 500
_LARGEST_BATCH = 1000


def cached(layout: Layout, queues: Collection[str]) -> str:
    """Before 12.40, a fetch passes over the keys that were active at the supervisor's last pass."""
    # In 11 the test is NOT IN, which no job without a key passes, whatever the list holds.
    keyless = "" if layout.has_heartbeats else " UNION SELECT NULL WHERE singletons_active <> '{}'"
    is_due = f"{job.is_ready(layout)} AND start_after <= now()"
    ended = "CASE WHEN state = 'retry' THEN least(start_after, now()) ELSE completed_on END"
    last_run = f"coalesce(max({ended}) FILTER (WHERE started_on IS NOT NULL), monitor_on)"
    since = epoch(f"greatest(min(start_after) FILTER (WHERE {is_due}), {last_run})")
    return f"""
        SELECT name, key, count(*) FILTER (WHERE {is_due}) AS waiting, {since} AS since
        FROM (SELECT DISTINCT name, coalesce(skip, '') AS key, monitor_on FROM {layout.name_of("queue")},
              LATERAL (SELECT unnest(singletons_active[1:{_KEYS}]){keyless}) AS cache (skip)
              WHERE {is_in("name", queues)}) AS listed
        JOIN {layout.name_of("job")} USING (name) WHERE {is_in("name", queues)} AND {job.KEY} = key
        GROUP BY name, key, monitor_on HAVING NOT bool_or(state = 'active') AND bool_or({is_due})
    """


def twins(layout: Layout, queues: Collection[str]) -> str:
    """A batch that takes two jobs with one key breaks the policy's index, and so takes nothing.

    Batches are thinned to one job for each key, but they tell a missing key from an empty one, as the index does not.
    Before 12.40 they are not thinned under key_strict_fifo. Jobs that started together show how large batches are.
    """
    jobs = layout.name_of("job")
    unthinned = "false" if layout.fetches_around_held_keys else "queue.policy = 'key_strict_fifo'"
    return f"""
        SELECT name, key, id, waiting, {epoch("greatest(since, last_taken)")} AS since
        FROM {layout.name_of("queue")} AS queue, LATERAL (
            SELECT key, (array_agg(id ORDER BY place))[1], count(*), (array_agg(start_after ORDER BY place))[2],
                   CASE WHEN {unthinned} THEN (array_agg(place ORDER BY place))[2]
                        ELSE greatest(min(place) FILTER (WHERE has_key), min(place) FILTER (WHERE NOT has_key)) END
            FROM (SELECT id, {job.KEY} AS key, singleton_key IS NOT NULL AS has_key, start_after,
                         row_number() OVER (ORDER BY priority DESC, created_on, id) AS place
                  FROM (SELECT id, singleton_key, start_after, priority, created_on FROM {jobs}
                        WHERE name = queue.name AND {job.is_ready(layout)} AND start_after <= now()
                        ORDER BY priority DESC, created_on, id LIMIT {_LARGEST_BATCH}) AS front) AS line
            GROUP BY key HAVING count(*) > 1 AND ({unthinned} OR count(DISTINCT has_key) > 1) ORDER BY 5 LIMIT 1
        ) AS twin (key, id, waiting, since, second), LATERAL (
            SELECT max(size) AS batch, max(started_on) AS last_taken FROM (
                SELECT started_on, count(*) AS size FROM (
                    SELECT started_on FROM {jobs} WHERE name = queue.name AND state = 'completed' AND second > 0
                    ORDER BY completed_on DESC LIMIT {_RECENT_JOBS}) AS recent
                WHERE started_on IS NOT NULL GROUP BY 1) AS batches
        ) AS past
        WHERE {is_in("name", queues)} AND second <= batch
    """


def keys_in(answers: Answers) -> Iterator[HeldKey]:
    for row in answers["cached"]:
        yield HeldKey(row["name"], row["key"], Holder.CACHED, None, optional_time(row["since"]), row["waiting"])
    for row in answers["twins"]:
        since = optional_time(row["since"])
        yield HeldKey(row["name"], row["key"], Holder.BATCHED, row["id"], since, row["waiting"], stalls_queue=True)
