"""Procrastinate, the Python library. A job's row has no times and no error: triggers log its times as events."""

from collections.abc import Sequence
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import heartbeats
from queue_doctor.backends.declaration import Columns, Listing, OldJobs, Phase, Recent, Rows, System, long_before
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader import probes
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.pasted import chosen_by
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import epoch, identifier
from queue_doctor.model import remedies as do
from queue_doctor.model.failures import NO_ERROR_STORED, LongFailures, NearExpiries
from queue_doctor.model.keys import Holder
from queue_doctor.model.maintenance import Drifts
from queue_doctor.model.queues import EmptyQueues, Redeliveries
from queue_doctor.model.report import Command
from queue_doctor.model.schedules import Duplicates, Schedules
from queue_doctor.model.verdict import Risk

_JOBS, _EVENTS, _WORKERS = "procrastinate_jobs", "procrastinate_events", "procrastinate_workers"
_TICKS = "procrastinate_periodic_defers"
_HEARTBEAT_SECONDS = 10
"""The library's default. It is set in the workers' code, so the tables do not show it."""
# A 'scheduled' event is dated when its job is due, which may be far ahead.
_IS_DATED = "type <> 'scheduled'"
_FAILURES = "'failed', 'deferred_for_retry'"
_ENDINGS = "'succeeded', 'failed', 'cancelled', 'aborted'"
_LEVERS = {
    do.Lever.SLOTS: "Raise the workers' concurrency, or start more of them, if what the jobs call has room.",
    do.Lever.POLLING: "Check that the workers run with listen_notify, and lower their fetch_job_polling_interval.",
    do.Lever.TIME_LIMIT: "Give the task's calls a timeout, as with asyncio.timeout: Procrastinate has none for a job.",
    do.Lever.OWN_WORKERS: "Give the large task a queue and a worker of its own, or defer it with a negative priority.",
    do.Lever.KEYS: "Defer the jobs with a finer lock, or with none.",
}


class Procrastinate(Backend):
    name = "procrastinate"
    title = "Procrastinate"
    usual_schema = "public"
    required_columns = MappingProxyType(
        {
            _JOBS: "id queue_name task_name priority lock queueing_lock args status scheduled_at attempts",
            _EVENTS: "id job_id type at",
        }
    )
    optional_columns = MappingProxyType({_JOBS: "worker_id", _WORKERS: "id last_heartbeat", _TICKS: "task_name"})
    job_table = _JOBS
    payload_columns = ("args",)
    gaps = MappingProxyType(
        {
            LongFailures: "Procrastinate jobs have no expiry to overrun.",
            NearExpiries: "Procrastinate jobs have no expiry to overrun.",
            Redeliveries: "Procrastinate logs a job that was taken back from a dead worker like any other retry.",
            Schedules: "Procrastinate's cron expressions are in the code, so its tables cannot say when a tick is due.",
            Duplicates: "A unique key keeps a Procrastinate schedule from firing a tick twice.",
            EmptyQueues: "Procrastinate has no table of queues, so one without jobs leaves no trace.",
            Drifts: "Procrastinate records no schema version to compare its tables with.",
        }
    )
    limitations = (
        "No error is stored, so failures are grouped by task. The workers' logs have the errors.",
        "A task that the workers do not know fails like any other, so it shows as a storm and not as unknown-handler.",
        "Failures are counted once per job, not per attempt. A job that then succeeded is not counted.",
        "A worker that deletes finished jobs deletes their events too, so those jobs leave no trace.",
        "Workers do not record their queues, so a queue is known to have no worker only when none is alive at all.",
        "Once a dead worker's row has been deleted, its jobs count as silent since they started.",
        "A worker that is shutting down sends no heartbeats, so a long job that it is finishing looks stuck.",
    )
    verified_against = "Procrastinate 3.10.0"

    def describe(self, schema: Schema) -> System:
        layout = SchemaLayout(schema)
        jobs, events, workers, ticks = (layout.name_of(table) for table in (_JOBS, _EVENTS, _WORKERS, _TICKS))
        has_workers = layout.schema.has(_JOBS, "worker_id") and layout.can_read(_WORKERS, "last_heartbeat")
        is_finished = "job.status NOT IN ('todo', 'doing')"

        def logged(kind: str, also: str = "") -> Recent:
            def where(since: str) -> str:
                ids = probes.ids_since(events, "at", _IS_DATED, since)
                return f"event.id BETWEEN {ids} AND event.type = '{kind}' AND event.at >= {since}{also}"

            source = f"{events} AS event JOIN {jobs} AS job ON job.id = event.job_id"
            return Recent(where, "event.id", lambda _: source, finished_at="event.at")

        def is_old(now: str) -> str:
            time = long_before(now)
            ids = probes.ids_before(events, "at", _IS_DATED, time)
            ended = f"SELECT job_id FROM {events} WHERE id BETWEEN {ids} AND type::text IN ({_ENDINGS}) AND at < {time}"
            return f"{is_finished} AND job.id IN ({ended})"

        # One look-up gives a job's times.
        kinds = {"created": "'deferred'", "started": "'started'", "ended": _ENDINGS}
        last_failure = f"SELECT max(at) FROM {events}\n  WHERE job_id = job.id AND type::text IN ({_FAILURES})"
        times = ",\n  ".join(f"max(at) FILTER (WHERE type::text IN ({each})) AS {name}" for name, each in kinds.items())
        # A job that was retried by hand and failed again has two such events.
        is_last_failure = (
            f" AND (job.attempts = 1 OR NOT EXISTS (SELECT FROM {events} "
            "WHERE job_id = job.id AND id > event.id AND type = 'failed' OFFSET 0))"
        )
        # The job that runs with a lock, or else the one that is next in line for it.
        heads = (
            f"SELECT DISTINCT ON (lock) lock, id, queue_name, scheduled_at FROM {jobs}\n"
            "  WHERE status IN ('todo', 'doing') AND lock IS NOT NULL\n"
            "  ORDER BY lock, status = 'todo', priority DESC, id"
        )
        # A job does not name its schedule, but two schedules of one task differ in their other arguments.
        schedule = (
            f"CASE WHEN job.args ? 'timestamp' AND job.task_name IN (SELECT task_name FROM {ticks})\n"
            "  THEN concat_ws(' ', job.task_name, left(md5(nullif(job.args - 'timestamp', '{}')::text), 8)) END"
        )
        is_any_alive = f"EXISTS (SELECT FROM {workers} WHERE last_heartbeat > now() - interval '2 min')"
        has_consumer = f"nullif({is_any_alive}, true)" if has_workers else "NULL"
        return System(
            dialect="Procrastinate" if layout.schema.has(_JOBS, "worker_id") else "Procrastinate without heartbeats",
            source=f"{jobs} AS job",
            joins={
                "logged": f"LEFT JOIN LATERAL (SELECT {times}\n  FROM {events} "
                f"WHERE job_id = job.id) AS logged ON true",
                "worker": f"LEFT JOIN {workers} AS worker ON worker.id = job.worker_id",
                "head": f"LEFT JOIN ({heads}) AS head ON head.lock = job.lock",
            },
            columns=Columns(
                id="job.id",
                queue="job.queue_name",
                task="job.task_name",
                state="job.status",
                priority="job.priority",
                is_low_priority="job.priority < 0",
                serial="job.id",
                key="job.lock",
                key_holder="head.id",
                payload="job.args",
                options="json_build_object('lock', job.lock, 'queueing_lock', job.queueing_lock)",
                # `attempts` rises when a run ends.
                attempts="job.attempts + (job.status = 'doing')::int",
                created_at="logged.created",
                due_at="job.scheduled_at",
                started_at="logged.started",
                finished_at=f"CASE WHEN {is_finished} THEN logged.ended END",
                has_failed="job.attempts > 0",
                failed_at=f"CASE WHEN job.attempts > 0 THEN ({last_failure}) END",
                error=f"""'{NO_ERROR_STORED}"' || job.task_name || '".'""",
                error_label="job.task_name",
                # A backlog behind a job of its own queue is that queue's to work off, and counts as waiting.
                is_blocked="(head.id <> job.id AND (head.queue_name <> job.queue_name OR head.scheduled_at > now())\n"
                "  AND coalesce(job.scheduled_at <= now(), true))",
                worker="job.worker_id::text" if has_workers else None,
                # A starting worker deletes the rows of dead workers, and leaves their jobs.
                heartbeat_at="coalesce(worker.last_heartbeat, logged.started)" if has_workers else None,
                heartbeat_seconds=str(_HEARTBEAT_SECONDS) if has_workers else None,
                schedule=schedule if layout.can_read(_TICKS, "task_name") else None,
            ),
            rows={
                Phase.WAITING: Rows("job.status = 'todo'"),
                Phase.RUNNING: Rows("job.status = 'doing'"),
                Phase.FAILED: Rows("job.status = 'failed'", logged("failed", is_last_failure)),
                Phase.COMPLETED: Rows("job.status = 'succeeded'", logged("succeeded")),
                Phase.CANCELLED: Rows("job.status::text IN ('cancelled', 'aborted')"),
            },
            states={
                word: Listing(None, f"job.status::text = '{word}'")
                for word in ("todo", "doing", "succeeded", "aborted")
            },
            capabilities=[heartbeats(has_workers)],
            queues=f"""
                SELECT name, false AS is_paused, {has_consumer} AS has_consumer
                FROM ({probes.distinct_values(jobs, "queue_name")}) AS queue
            """,
            kept_since=lambda _: (
                f"(SELECT min(at) FROM (SELECT at FROM {events} WHERE type = 'succeeded' "
                f"ORDER BY id LIMIT 1000) AS first)"
            ),
            old_jobs=OldJobs(is_old),
            has_hidden_heartbeats=_WORKERS in layout.schema.tables and not has_workers,
            workers=f"""
                SELECT id::text AS name, '{{}}'::text[] AS queues, NULL AS started_at,
                       {epoch("last_heartbeat")} AS last_seen_at, last_heartbeat > now() - interval '2 min' AS is_alive
                FROM {workers}
            """
            if has_workers
            else None,
            levers=_LEVERS,
            dates_are_looked_up=True,
            commands=_commands,
        )


def _commands(installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    layout, system = installed.layout, installed.system
    jobs = f"{layout.name_of(_JOBS)} AS job"
    # As procrastinate_retry_job does it, except that a unique index would refuse a queueing lock that is in use again.
    retry = f"UPDATE {jobs}\nSET attempts = attempts + 1, scheduled_at = now(), queueing_lock = NULL,\n  status = "

    def pasted(statement: str) -> str:
        """The library's triggers name its tables without their schema."""
        return f"BEGIN; SET LOCAL search_path = {identifier(layout.schema.name)};\n{statement};\nCOMMIT;"

    match remedy:
        case do.RetryFailed():
            return [Command(sql=pasted(f"{retry}'todo'\nWHERE {chosen_by(system, remedy)}"))]
        case do.FreeKey(held) if held.holder is Holder.DEFERRED:
            sql = (
                f"UPDATE {jobs} SET priority = least(priority, (\n"
                f"  SELECT min(priority) - 1 FROM {layout.name_of(_JOBS)}\n"
                "  WHERE lock = job.lock AND status = 'todo' AND coalesce(scheduled_at <= now(), true)))\n"
                "WHERE status = 'todo' AND attempts = 0 AND scheduled_at > now()\n"
                f"AND lock = (SELECT lock FROM {layout.name_of(_JOBS)} WHERE id = {int(held.holder_id or 0)})"
            )
            step = "If they need not, give the lock's jobs that are not yet due a lower priority than those that are."
            return [Command(step=step, sql=pasted(sql), risk=Risk.REVERSIBLE)]
        case do.ReleaseStuck() | do.TakeBack() | do.FreeKey():
            step = (
                "Once it is gone, put its jobs back in the queue: Procrastinate does not do so by itself. They start "
                "again from the top, and give up their queueing locks."
            )
            status = "'todo'"
            # The library fails a job that was asked to abort, and a constraint keeps such a job from waiting.
            if layout.schema.has(_JOBS, "abort_requested"):
                step += " One that was asked to abort fails instead."
                status = (
                    "CASE WHEN abort_requested THEN 'failed' ELSE 'todo' END::procrastinate_job_status,\n"
                    "  abort_requested = false"
                )
            sql = pasted(f"{retry}{status}\nWHERE {chosen_by(system, remedy)}")
            avoid = (
                "Do not take jobs from a worker that is shutting down: it sends no heartbeats while it finishes them.",
                "Do not use `procrastinate shell retry` for this: it does not check that the worker is dead.",
            )
            return [Command(step=step, sql=sql, avoid=avoid)]
        case do.DropOldTicks():
            return [Command(sql=pasted(f"UPDATE {jobs} SET status = 'cancelled'\nWHERE {chosen_by(system, remedy)}"))]
        case do.DeleteFailed() | do.DeleteLeftovers():
            return [Command(sql=pasted(f"DELETE FROM {jobs}\nWHERE {chosen_by(system, remedy)}"))]
    return []
