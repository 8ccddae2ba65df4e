"""Running jobs whose process is on record as dead. A job does not name its process, so the others are ruled out."""

from dataclasses import dataclass, replace

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.backends.pgboss.workers import IS_BEATING, Processes
from queue_doctor.backends.reader import running
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question, seconds_between
from queue_doctor.backends.reader.jobs import jobs_in
from queue_doctor.db.sql import epoch, optional_time
from queue_doctor.model.queues import ActiveJobs
from queue_doctor.model.snapshot import Section, Sections, Snapshot

_CLOCK_SLACK = "interval '1min'"
"""A worker's own times are by its host's clock."""


@dataclass(frozen=True)
class _LookedFor(Section):
    title = "the jobs of dead processes"


def dead_process(layout: Layout, queue: str, started: str, last_sign: str) -> str:
    """From the SQL for a running job, a SELECT of `died_at` and `process`. It has no row if the job may be running.

    A process that lists no worker for the queue could have called fetch(). It is ruled out only where the dead one
    had a worker that can have held the job.
    """
    is_alive = IS_BEATING
    if layout.schema.shows_sessions:
        # A blocked event loop sends no heartbeat, but keeps its connections. Only their default name is unique.
        is_alive += (
            " OR application_name = 'pgboss:' || left(instance.id::text, 8)\n"
            "  AND application_name IN (SELECT application_name FROM pg_catalog.pg_stat_activity)"
        )
    return f"""SELECT max(heartbeat_on) FILTER (WHERE is_suspect) AS died_at,
  (array_agg(host || ':' || pid ORDER BY serves DESC, heartbeat_on DESC) FILTER (WHERE is_suspect))[1] AS process
FROM {layout.name_of("instance")} AS instance,
LATERAL (SELECT count(*) > 0 AS serves, bool_or(is_busy) AS is_busy,
  bool_or(is_busy AND fetched > {started} - {_CLOCK_SLACK}) AS took_it
  FROM jsonb_array_elements(workers) AS work, LATERAL (SELECT (work->>'lastFetchedOn')::timestamptz AS fetched) AS last,
  LATERAL (SELECT work->'active' > '0'
  AND (work->'localConcurrency' = '1' AND fetched > {started} + {_CLOCK_SLACK}) IS NOT TRUE AS is_busy) AS busy
  WHERE work->>'queue' = {queue}) AS listed,
LATERAL (SELECT ({is_alive}) IS TRUE AS is_alive,
  heartbeat_on > {started} + interval '1s' AS has_reported) AS life,
LATERAL (SELECT NOT is_alive AND {last_sign} < heartbeat_on + (heartbeat_seconds + 1) * interval '1s'
  AND (took_it OR NOT has_reported OR NOT serves) AS is_suspect) AS verdict
WHERE stopped_on IS NULL AND instance.started_on <= {started}
HAVING bool_or(is_suspect) AND (NOT bool_or(is_alive) OR bool_or(is_suspect AND serves)
  AND NOT bool_or(is_alive AND (is_busy IS TRUE OR NOT has_reported)))"""


def dead_process_of(layout: Layout, row: str) -> str:
    """The same, for a row of `job` by its alias."""
    started = f"{row}.started_on"
    return dead_process(layout, f"{row}.name", started, f"greatest({started}, {row}.heartbeat_on)")


def suspects(found: Snapshot) -> set[str]:
    """The queues with a running job that was taken before some process died."""
    processes = found.get(Processes)
    if not processes or not (died_by := processes.last_death_by):
        return set()
    return {cohort.queue for cohort in found[ActiveJobs].cohorts if (cohort.first_started_at or died_by) < died_by}


def _ask(question: Question) -> Ask | None:
    """These queues' cohorts are read again, since one may hold the jobs of both live and dead processes."""
    if not (queues := suspects(question.found)):
        return None
    system = question.system
    jobs = jobs_in(system, Phase.RUNNING, " ".join(running.declared(system, running.COLUMNS)), queues=sorted(queues))
    dead = dead_process(Layout(question.schema), "job.queue", "job.started_at", "greatest(started_at, heartbeat_at)")
    due = "coalesce(heartbeat_at, started_at + expiry_seconds * interval '1s')"
    select = f"""
        SELECT {running.cohort_columns(system)}, {epoch("died_at")} AS died_at, process
        FROM {jobs} AS job LEFT JOIN LATERAL ({dead}) AS dead ON true WHERE started_at IS NOT NULL
        GROUP BY queue, heartbeat_seconds, expiry_seconds, dead.died_at, process,
                 floor(20 * ln(greatest(1, {seconds_between(due, "now()")})))
    """
    return Ask({"cohorts": select})


def _parse(question: Question, answers: Answers) -> Sections:
    active, queues = question.found[ActiveJobs], {row["queue"] for row in answers["cohorts"] if row["died_at"]}
    cohorts = [cohort for cohort in active.cohorts if cohort.queue not in queues]
    cohorts += [
        replace(
            running.cohort_of(row),
            worker_died_at=optional_time(row["died_at"]),
            workers=[row["process"]] if row["died_at"] else (),
        )
        for row in answers["cohorts"]
        if row["queue"] in queues
    ]
    return {ActiveJobs: replace(active, cohorts=cohorts), _LookedFor: _LookedFor()}


ORPHANS = Fact(
    "the jobs of dead processes", [_LookedFor], _ask, _parse, after=[ActiveJobs, Processes], improves=[ActiveJobs]
)
