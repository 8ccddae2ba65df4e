"""GoodJob's queues and workers: which processes serve a queue, and whether a pause holds it."""

from queue_doctor.backends.good_job import tables as t
from queue_doctor.backends.rails import IS_ALIVE_FOR
from queue_doctor.backends.reader import probes
from queue_doctor.db.sql import epoch

_LATEST_JOBS = 2000
_POOLS = "jsonb_path_query(state, '$.schedulers[*]') AS pool"


def queues(tables: t.Tables) -> str:
    jobs, at, settings_at = tables.name_of(t.JOBS), tables.clock(t.JOBS), tables.clock(t.SETTINGS)
    latest = f"""(SELECT * FROM {jobs} AS job WHERE finished_at IS NOT NULL{tables.is_last_row}
                  ORDER BY finished_at DESC LIMIT {_LATEST_JOBS})"""
    names = probes.distinct_values(jobs, "queue_name")
    if "index_good_jobs_on_queue_name" not in tables.schema.tables[t.JOBS].indexes:
        names = f"""({probes.distinct_values(jobs, "queue_name", "finished_at IS NULL")})
                    UNION SELECT queue_name FROM {latest} AS job WHERE queue_name IS NOT NULL"""
    labels = tables.optional(t.JOBS, "labels", "text[]")
    is_held = f"(pause.value->'job_classes' ? job_class OR pause.value->'labels' ?| {labels}) IS TRUE"
    due = f"SELECT FROM {jobs} WHERE queue_name = name AND finished_at IS NULL AND performed_at IS NULL"
    # Workers ignore a pause unless enable_pauses is on. One of a class or label holds a queue with no other late job.
    started_since = f"""
        SELECT FROM {latest} AS job
        WHERE queue_name = name AND {at("performed_at")} > {settings_at("pause.updated_at")} + interval '1 min'"""
    is_paused = f"""CASE
        WHEN pause.value->'queues' ? name THEN NOT EXISTS ({started_since})
        WHEN pause.value @? '$.job_classes[0]' OR pause.value @? '$.labels[0]'
        THEN EXISTS ({due} AND scheduled_at < {at.now} AND {is_held})
             AND NOT EXISTS ({due} AND scheduled_at < {at.now} - interval '5 min' AND NOT {is_held})
             AND NOT EXISTS ({started_since} AND {is_held})
        ELSE false END"""
    # A list that begins with - names the queues to leave out. Where a process does not say, it may serve any.
    is_served = f"""EXISTS (
        SELECT FROM (SELECT state FROM {tables.live_processes}) AS process LEFT JOIN {_POOLS} ON true,
             btrim(coalesce(nullif(pool->>'queues', ''), '*')) AS typed,
             regexp_split_to_array(ltrim(typed, '+- '), ' *, *') AS listed
        WHERE state->'schedulers' IS DISTINCT FROM '[]'
          AND ('*' = ANY (listed) OR (name = ANY (listed)) <> starts_with(typed, '-')))"""
    return f"""
        SELECT name, is_paused, CASE WHEN is_paused THEN {epoch("pause.updated_at")} END AS paused_at,
               {is_served} AS has_consumer
        FROM ({names}) AS queue LEFT JOIN {tables.name_of(t.SETTINGS)} AS pause ON pause.key = 'pauses',
        LATERAL (SELECT {is_paused} AS is_paused OFFSET 0) AS held
    """


def workers(tables: t.Tables) -> str:
    """A process has its queues listed only if it names them all."""
    return f"""
        SELECT concat(state->>'hostname', ':', state->>'pid') AS name,
               ARRAY(SELECT DISTINCT regexp_split_to_table(btrim(pool->>'queues', '+ '), ' *, *') FROM {_POOLS}
                     WHERE NOT EXISTS (SELECT FROM {_POOLS} WHERE pool->>'queues' ~ '^ *-|[*]')) AS queues,
               {epoch("created_at")} AS started_at, {epoch("updated_at")} AS last_seen_at,
               updated_at > {tables.clock(t.PROCESSES).now} - {IS_ALIVE_FOR} AS is_alive
        FROM {tables.name_of(t.PROCESSES)}
    """
