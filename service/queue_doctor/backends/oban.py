"""Oban, for Elixir and for Python. Both use the table `oban_jobs`, and differ in the type of its `errors`."""

import json
from collections.abc import Sequence
from functools import partial
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import heartbeats
from queue_doctor.backends.declaration import Columns, Listing, OldJobs, Phase, Recent, Rows, System, long_before
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader import probes
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.pasted import chosen_by
from queue_doctor.backends.reader.stack_traces import python_message
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import epoch
from queue_doctor.model import remedies as do
from queue_doctor.model.failures import Ending, LongFailures, NearExpiries
from queue_doctor.model.maintenance import Drifts
from queue_doctor.model.queues import EmptyQueues
from queue_doctor.model.report import Code, Command
from queue_doctor.model.schedules import Duplicates, Schedules

_JOBS, _PRODUCERS = "oban_jobs", "oban_producers"
_LEADERS = ("oban_leaders", "oban_peers")
"""Python's table, and Elixir's."""
_STATES = ("available", "scheduled", "executing", "retryable", "completed", "discarded", "cancelled")
_FINAL_TIMES = {"completed": "completed_at", "discarded": "discarded_at", "cancelled": "cancelled_at"}
_HEARTBEAT_SECONDS = 15
"""The library's default. It is set in the application's code, so the tables do not show it."""
_NO_ERROR = "no error was recorded: its worker died, or it ran for so long that it was rescued"
_NOW = "timezone('UTC', now())"
_LEVERS = {
    do.Lever.SLOTS: "Raise the "
    "queue's limit with scale_queue, or run it on more nodes, if what its jobs call has room.",
    do.Lever.POLLING: "Check that the nodes receive Oban's notifications, and that a leader stages jobs.",
    do.Lever.TIME_LIMIT: "Give the handler's calls a timeout. In Elixir, define the worker's timeout/1.",
    do.Lever.OWN_WORKERS: "Give the large worker a queue of its own, or insert its jobs with a higher priority number.",
}


def _utc(time: str) -> str:
    """Converts either way between a timestamptz and Oban's times, which are in UTC and have no zone."""
    return f"timezone('UTC', {time})"


def _elixir_message(report: str) -> str:
    """What comes before the first indented line."""
    return rf"rtrim(split_part({report}, E'\n    ', 1), E'\n')"


class Oban(Backend):
    name = "oban"
    title = "Oban"
    usual_schema = "public"
    required_columns = MappingProxyType(
        {
            _JOBS: "id state queue worker attempt max_attempts priority args meta tags errors attempted_by "
            "inserted_at scheduled_at attempted_at completed_at discarded_at cancelled_at"
        }
    )
    optional_columns = MappingProxyType(
        {_PRODUCERS: "uuid node queue meta updated_at", **dict.fromkeys(_LEADERS, "expires_at")}
    )
    job_table = _JOBS
    payload_columns = ("args", "meta")
    gaps = MappingProxyType(
        {
            LongFailures: "A job's timeout is in its worker's code, so the tables do not show it.",
            NearExpiries: "A job's timeout is in its worker's code, so the tables do not show it.",
            Schedules: "Oban's crontab is in the code, so a schedule that has stopped looks like one that was removed.",
            Duplicates: "Only Oban's leader fires a schedule. Two entries with the same arguments are not compared.",
            EmptyQueues: "Oban does not record when a queue was first used.",
            Drifts: "Oban's tables are not compared with its migrations.",
        }
    )
    limitations = (
        "Failures are counted once per job, by its latest error. A job that then succeeded is not counted.",
        "Oban rescues a job by its age alone, so one that ran too long looks like one whose worker died.",
        "Finished jobs, discarded ones too, are pruned: after a day in Python, and as configured in Elixir.",
        "Elixir's schema records no workers, pauses or rescues, and a standby cannot read Python's workers. There a "
        "stuck job goes by age, and a paused queue looks stopped.",
    )
    verified_against = "Oban 0.7.0 for Python, and a fixture of Elixir's schema"

    def describe(self, schema: Schema) -> System:
        layout = SchemaLayout(schema)
        jobs, producers = layout.name_of(_JOBS), layout.name_of(_PRODUCERS)
        is_elixir = layout.schema.tables[_JOBS].types.get("errors") == "jsonb[]"
        has_producers = not is_elixir and layout.can_read(_PRODUCERS, "updated_at")
        last_error = "job.errors[cardinality(job.errors)]" if is_elixir else "(job.errors->-1)"
        # A rescue adds no error, so a job that it discards still shows an earlier one, or none.
        was_cut_off = f"job.state = 'discarded' AND {last_error}->>'attempt' IS DISTINCT FROM job.attempt::text"
        message = python_message(f"{last_error}->>'error'")
        if is_elixir:
            # Python's nodes can work on Elixir's table too.
            message = _elixir_message(message)
        # An error is dated by its worker's clock, and the retry is never due before it.
        error_at = f"least(({last_error}->>'at')::timestamptz, {_utc('job.scheduled_at')})"
        rescues = "CASE jsonb_typeof(job.meta->'rescued') WHEN 'number' THEN (job.meta->'rescued')::int ELSE 0 END"
        # A scheduled job that has been started has since snoozed, or been parked.
        silent_starts = f"CASE WHEN job.attempt > 1 AND job.state <> 'scheduled'\n  THEN {rescues}\n"
        silent_starts += f"  + ({was_cut_off})::int END"

        def finished(state: str) -> Rows:
            time = f"job.{_FINAL_TIMES[state]}"
            return Rows(f"job.state = '{state}'", Recent(lambda since: f"{time} >= {_utc(since)}", time))

        names = f"""
            SELECT name FROM unnest(enum_range(NULL::{layout.name_of("oban_job_state")})) AS phase,
            LATERAL ({probes.distinct_values(jobs, "queue", "state = phase")}) AS found
        """
        queues = f"SELECT DISTINCT name, false AS is_paused, NULL AS has_consumer FROM ({names}) AS queue"
        if has_producers:
            # A producer that is shutting down marks itself as paused.
            queues = f"""
                SELECT name, bool_and(is_paused) IS TRUE AS is_paused, count(is_paused) > 0 AS has_consumer
                FROM (SELECT name, NULL AS is_paused FROM ({names}) AS queue UNION ALL
                      SELECT queue, meta @> '{{"paused": true}}' FROM {producers}
                      WHERE updated_at > {_NOW} - interval '2 min' AND NOT meta ? 'shutdown_started_at'
                ) AS queue GROUP BY 1
            """
        workers = f"""
            SELECT concat(node, ' ', left(uuid::text, 8)) AS name, ARRAY[queue] AS queues, NULL AS started_at,
                   {epoch(_utc("updated_at"))} AS last_seen_at, updated_at > {_NOW} - interval '2 min' AS is_alive
            FROM {producers}
        """
        return System(
            dialect=f"Oban for {'Elixir' if is_elixir else 'Python'}",
            source=f"{jobs} AS job",
            joins={"producer": f"LEFT JOIN {producers} AS producer ON producer.uuid::text = job.attempted_by[2]"},
            columns=Columns(
                id="job.id",
                queue="job.queue",
                task="job.worker",
                state="job.state",
                priority="job.priority",
                is_low_priority="job.priority > 0",
                serial="job.id",
                is_scheduled="job.meta ? 'cron'",
                payload="job.args",
                options="json_build_object('meta', job.meta, 'tags', job.tags)",
                attempts="job.attempt",
                max_attempts="job.max_attempts",
                created_at=_utc("job.inserted_at"),
                due_at=_utc("job.scheduled_at"),
                started_at=_utc("job.attempted_at"),
                finished_at=_utc("greatest(job.completed_at, job.discarded_at, job.cancelled_at)"),
                # A job that snoozes is scheduled again, and keeps its earlier errors.
                has_failed=f"(job.attempt > 0 AND job.state <> 'scheduled' AND {last_error} IS NOT NULL)",
                failed_at=f"CASE job.state WHEN 'discarded' THEN {_utc('job.discarded_at')}\n  ELSE {error_at} END",
                error=f"CASE WHEN {was_cut_off}\n  THEN '{_NO_ERROR}'\n  ELSE {message} END",
                worker="job.attempted_by[1]",
                # The row of a dead producer is deleted after a minute.
                heartbeat_at=_utc("coalesce(producer.updated_at, job.attempted_at)") if has_producers else None,
                heartbeat_seconds=str(_HEARTBEAT_SECONDS) if has_producers else None,
                schedule="CASE WHEN job.meta ? 'cron' THEN concat_ws(' ', job.worker, job.meta->>'cron_expr', "
                "left(md5(nullif(job.args, '{}')::text), 8)) END",
                silent_starts=None if is_elixir else silent_starts,
            ),
            rows={
                Phase.WAITING: Rows("job.state IN ('available', 'scheduled', 'retryable')"),
                Phase.RUNNING: Rows("job.state = 'executing'"),
                Phase.FAILED: finished("discarded"),
                Phase.COMPLETED: finished("completed"),
                Phase.CANCELLED: finished("cancelled"),
            },
            states={word: Listing(None, f"job.state = '{word}'") for word in _STATES},
            capabilities=[heartbeats(has_producers)],
            queues=queues,
            kept_since=lambda _: f"(SELECT {_utc('min(completed_at)')} FROM {jobs} WHERE state = 'completed')",
            old_jobs=OldJobs(
                lambda time: " OR ".join(
                    f"job.state = '{state}' AND job.{column} < {_utc(long_before(time))}"
                    for state, column in _FINAL_TIMES.items()
                )
            ),
            sweeps=_leadership(layout, is_elixir),
            workers=workers if has_producers else None,
            levers=_LEVERS,
            endings={_NO_ERROR: Ending.RECLAIMED},
            has_hidden_heartbeats=not is_elixir and _PRODUCERS in layout.schema.tables and not has_producers,
            commands=partial(_commands, is_elixir),
        )


def _leadership(layout: SchemaLayout, is_elixir: bool) -> str | None:
    """A leader that stops cleanly deletes its row, so only a lease that has run out shows that there is none."""
    table = _LEADERS[is_elixir]
    if not layout.can_read(table, "expires_at"):
        return None
    purpose = "fires cron jobs, prunes old jobs, or rescues those of dead workers"
    if is_elixir:
        # Its leader rescues jobs only with the Lifeline plugin, which is optional and leaves no trace.
        purpose = "makes scheduled jobs and retries available, or runs plugins such as Cron and Pruner"
    return (
        f"SELECT 'leader' AS name, {epoch(_utc('max(expires_at)'))} AS last_ran_at,\n"
        f"  NULL::float8 AS overdue_since, 30 AS period_seconds, {not is_elixir} AS takes_back_jobs,\n"
        f"  '{purpose}' AS purpose\nFROM {layout.name_of(table)}"
    )


def _signal(verb: str, queue: str, prefix: str, is_elixir: bool) -> Code:
    if is_elixir:
        name = json.dumps(queue, ensure_ascii=not queue.isprintable())
        # Elixir would run what follows #{ in a string.
        call = f"Oban.{verb}_queue(queue: {name})".replace("#", "\\#")
        return Code(language="elixir", text=f"# Run on any live node, in its remote shell: bin/APP remote\n{call}")
    text = (
        "# Save as fix.py, and run with your application's Python: DATABASE_URL=postgres://... python fix.py\n"
        "import asyncio, os\nfrom oban import Oban\n\nasync def main():\n"
        '    async with await Oban.create_pool(os.environ["DATABASE_URL"], min_size=1) as pool:\n'
        f"        await Oban(pool=pool, prefix={prefix!r}).{verb}_queue({queue!r})\n\n"
        "asyncio.run(main())"
    )
    return Code(language="python", text=text)


def _commands(is_elixir: bool, installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    layout, system = installed.layout, installed.system
    jobs = f"{layout.name_of(_JOBS)} AS job"
    make_available = f"UPDATE {jobs} SET state = 'available', max_attempts = greatest(max_attempts, attempt + 1)"
    match remedy:
        case do.PauseQueue(queue) | do.ResumeQueue(queue):
            verb = "pause" if isinstance(remedy, do.PauseQueue) else "resume"
            code = _signal(verb, queue, layout.schema.name, is_elixir)
            return [Command(code=code, avoid=("Do not restart the workers meanwhile: that ends a pause.",))]
        case do.RetryFailed():
            # As retry_job does it. In Python it also gives up the job's uniqueness, which another may have by now.
            unique = "" if is_elixir else """,\n  meta = meta || '{"uniq_bmp": []}'"""
            sql = (
                f"{make_available},\n"
                f"  scheduled_at = {_NOW}, completed_at = NULL, cancelled_at = NULL, discarded_at = NULL{unique}\n"
            )
            return [Command(sql=f"{sql}WHERE {chosen_by(system, remedy)};")]
        case do.ReleaseStuck() | do.TakeBack():
            step = "Once it is gone, make its jobs available again. One that was on its last attempt gets one more."
            sql = f"{make_available}\nWHERE {chosen_by(system, remedy)};"
            return [Command(step=step, sql=sql, avoid=("Do not call retry_job for this: it skips executing jobs.",))]
        case do.ParkJobs():
            # The pruner would delete a cancelled job.
            step = (
                "Put these jobs off for ten years, which keeps their rows. retry_job brings one back. A run that is "
                "under way goes on, but its result is not recorded."
            )
            sql = f"UPDATE {jobs} SET state = 'scheduled', scheduled_at = {_NOW} + interval '10 years'\n"
            return [Command(step=step, sql=f"{sql}WHERE {chosen_by(system, remedy)};")]
        case do.DropOldTicks():
            sql = f"UPDATE {jobs} SET state = 'cancelled', cancelled_at = {_NOW}\n"
            return [Command(sql=f"{sql}WHERE {chosen_by(system, remedy)};")]
        case do.DeleteFailed() | do.DeleteLeftovers():
            return [Command(sql=f"DELETE FROM {jobs}\nWHERE {chosen_by(system, remedy)};")]
        case do.RestartSweep():
            step = (
                "Start one node that may be leader. Where pruning is on, it deletes the finished jobs that are past "
                "their age, so first retry any discarded jobs that are still wanted."
            )
            if is_elixir:
                step += " It rescues the jobs of dead nodes only if the Lifeline plugin is configured."
            return [Command(step=step)]
    return []
