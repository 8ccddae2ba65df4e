"""River, for Go."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import Capability
from queue_doctor.backends.declaration import Columns, Listing, OldJobs, Phase, Recent, Rows, System, long_before
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader import probes
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.inventory import drift_fact
from queue_doctor.backends.reader.pasted import chosen_by
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import Row, epoch, literal
from queue_doctor.model import remedies as do
from queue_doctor.model.failures import Ending, LongFailures, NearExpiries
from queue_doctor.model.maintenance import Drift
from queue_doctor.model.queues import EmptyQueues
from queue_doctor.model.report import Command
from queue_doctor.model.schedules import Duplicates, Schedules

_JOBS, _QUEUES, _LEADER, _MIGRATIONS = "river_job", "river_queue", "river_leader", "river_migration"
_STATES = ("available", "scheduled", "pending", "running", "retryable", "completed", "discarded", "cancelled")
_LAST_ERROR = "job.errors[cardinality(job.errors)]"
_DIGITS = "'0123456789'"
_RESCUED = "Stuck job rescued by "
_IS_DUPLICATE = "job.metadata ? 'unique_key_conflict' AND job.attempt < job.max_attempts"
"""Of a discarded job: it did not fail, but came due while another job had its unique key."""
_FETCH_INDEX, _FINISHED_INDEX = "river_job_prioritized_fetching_index", "river_job_state_and_finalized_at_index"
_UNIQUE_INDEX = "river_job_unique_idx"
_INDEXED_COLUMNS = {
    _FETCH_INDEX: "state, queue, priority, scheduled_at, id",
    _FINISHED_INDEX: "state, finalized_at",
    _UNIQUE_INDEX: "unique_key",
}
_LEVERS = {
    do.Lever.SLOTS: "Raise the queue's MaxWorkers, or run it in more clients, if what its jobs call has room.",
    do.Lever.POLLING: "Check that the clients receive River's notifications, which a transaction pooler does not pass "
    "on, and lower FetchCooldown or FetchPollInterval.",
    do.Lever.TIME_LIMIT: "Lower the worker's Timeout() or the client's JobTimeout, and pass the job's context to the "
    "calls that it makes.",
    do.Lever.OWN_WORKERS: "Give the large kind a queue of its own, or insert its jobs with a higher Priority number.",
}


class River(Backend):
    name = "river"
    title = "River"
    usual_schema = "public"
    required_columns = MappingProxyType(
        {
            _JOBS: "id state queue kind attempt max_attempts priority args metadata tags errors attempted_by "
            "created_at scheduled_at attempted_at finalized_at"
        }
    )
    optional_columns = MappingProxyType(
        {_QUEUES: "name paused_at updated_at", _LEADER: "expires_at", _MIGRATIONS: "version"}
    )
    job_table = _JOBS
    payload_columns = ("args", "metadata")
    gaps = MappingProxyType(
        {
            LongFailures: "A job's timeout is in its worker's code, so the tables do not show it.",
            NearExpiries: "A job's timeout is in its worker's code, so the tables do not show it.",
            Schedules: "River's periodic jobs are in the code, so one that has stopped looks as if it was removed.",
            Duplicates: "Only River's leader fires periodic jobs. Two with the same arguments are not compared.",
            EmptyQueues: "River forgets a queue a day after its last client has stopped.",
        }
    )
    limitations = (
        "Failures are counted once per job, by its latest error. A job that then succeeded is not counted.",
        "A job that awaits a retry is dated by the start of the attempt that failed.",
        "River records no heartbeats, so a stuck job goes by age, and one that hangs looks like one whose worker died.",
        "The rescuer goes by age too, so a job reported as poison may only be slower than RescueStuckJobsAfter.",
        "By default, completed and cancelled jobs are deleted after a day, and discarded ones after a week.",
    )
    verified_against = "a fixture of River 0.43's schema and rows"

    def describe(self, schema: Schema) -> System:
        layout = SchemaLayout(schema)
        jobs, recent = layout.name_of(_JOBS), Recent(lambda since: f"job.finalized_at >= {since}", "job.finalized_at")
        # The state came in the same migration as the table.
        pending = ", 'pending'" if _QUEUES in schema.tables else ""
        error_at = f"({_LAST_ERROR}->>'at')::timestamptz"
        is_in_play = "job.state::text NOT IN ('scheduled', 'pending')"
        # A job that snoozes keeps its earlier errors. A short snooze leaves it available.
        has_snoozed = f"job.metadata ? 'snoozes' AND job.attempted_at > {error_at} AND job.state = 'available'"
        rescues = f"SELECT count(*) FROM unnest(job.errors) AS run WHERE starts_with(run->>'error', '{_RESCUED}')"
        first_alike = (
            "SELECT min((run->>'at')::timestamptz) FROM unnest(job.errors) AS run WHERE "
            f"translate(run->>'error', {_DIGITS}, '') = translate({_LAST_ERROR}->>'error', {_DIGITS}, '')"
        )
        is_periodic = """job.metadata @> '{"periodic": true}'"""
        return System(
            dialect="River" if pending else "River before 0.5",
            version=_version(layout),
            capabilities=[
                Capability.of(
                    "pause",
                    layout.can_read(_QUEUES, "paused_at"),
                    "A paused queue is told from one that has stopped.",
                    "There is no river_queue table, or no grant on it. Without the grant a paused queue looks stopped.",
                )
            ],
            source=f"{jobs} AS job",
            columns=Columns(
                id="job.id",
                queue="job.queue",
                task="job.kind",
                state="job.state",
                priority="job.priority",
                is_low_priority="job.priority > 1",
                serial="job.id",
                payload="job.args",
                options="json_build_object('metadata', job.metadata, 'tags', job.tags)",
                attempts="job.attempt",
                max_attempts="job.max_attempts",
                created_at="job.created_at",
                due_at="job.scheduled_at",
                started_at="job.attempted_at",
                finished_at="job.finalized_at",
                is_blocked="job.state = 'pending'" if pending else "false",
                has_failed=f"({_LAST_ERROR} IS NOT NULL AND {is_in_play}\n  AND ({has_snoozed}) IS NOT TRUE)",
                # An error is dated by its worker's clock, and the retry is never due before it.
                failed_at=f"coalesce(job.finalized_at, least({error_at}, job.scheduled_at))",
                first_failed_at=f"CASE WHEN cardinality(job.errors) > 1 THEN ({first_alike}) END",
                error=f"{_LAST_ERROR}->>'error'",
                worker="job.attempted_by[cardinality(job.attempted_by)]",
                # Only later versions count rescues in the metadata, but every one adds an error.
                silent_starts=f"CASE WHEN starts_with({_LAST_ERROR}->>'error', '{_RESCUED}') AND {is_in_play}\n"
                f"  THEN ({rescues}) END",
                is_scheduled=is_periodic,
                schedule=f"CASE WHEN {is_periodic} THEN coalesce(job.metadata->>'river:periodic_job_id',\n"
                "  concat_ws(' ', job.kind, left(md5(nullif(job.args, '{}')::text), 8))) END",
            ),
            rows={
                Phase.WAITING: Rows(f"job.state IN ('available', 'scheduled', 'retryable'{pending})"),
                Phase.RUNNING: Rows("job.state = 'running'"),
                Phase.FAILED: Rows(f"job.state = 'discarded' AND ({_IS_DUPLICATE}) IS NOT TRUE", recent),
                Phase.COMPLETED: Rows("job.state = 'completed'", recent),
                Phase.CANCELLED: Rows(
                    f"(job.state = 'cancelled' OR job.state = 'discarded' AND {_IS_DUPLICATE})", recent
                ),
            },
            states={
                **{word: Listing(None, f"job.state = '{word}'") for word in _STATES if pending or word != "pending"},
                "prioritized": Listing(
                    Phase.WAITING, "job.state = 'available' AND job.scheduled_at <= now() AND job.priority <> 1"
                ),
            },
            queues=_queues(layout),
            kept_since=lambda _: f"({_completed(layout, 'min')})",
            old_jobs=OldJobs(
                lambda now: (
                    f"job.state IN ('completed', 'discarded', 'cancelled') AND job.finalized_at < {long_before(now)}"
                )
            ),
            sweeps=_leadership(layout),
            levers=_LEVERS,
            endings={_RESCUED: Ending.RECLAIMED},
            extras=[drift_fact([_JOBS], _drifts)],
            commands=_commands,
            proofs=_proof,
        )


def _version(layout: SchemaLayout) -> str:
    """Applications that migrate with another tool may have no record of it."""
    if not layout.can_read(_MIGRATIONS, "version"):
        return "SELECT NULL::int"
    main_line = " WHERE line = 'main'" if layout.has(_MIGRATIONS, "line") else ""
    return f"SELECT max(version) FROM {layout.name_of(_MIGRATIONS)}{main_line}"


def _completed(layout: SchemaLayout, aggregate: str) -> str:
    return f"SELECT {aggregate}(finalized_at) FROM {layout.name_of(_JOBS)} WHERE state = 'completed'"


def _queues(layout: SchemaLayout) -> str:
    jobs = layout.name_of(_JOBS)
    names = f"""
        SELECT DISTINCT name FROM unnest(enum_range(NULL::{layout.name_of("river_job_state")})) AS phase,
        LATERAL ({probes.distinct_values(jobs, "queue", "state = phase")}) AS found
    """
    if not layout.can_read(_QUEUES, "name paused_at updated_at"):
        return names
    # Each client touches its queues' rows every ten minutes. One may have died since, so a touch shows a consumer only
    # if the job that is next in line was already waiting then.
    next_due_at = (
        f"SELECT scheduled_at FROM {jobs} WHERE state = 'available' AND queue = name ORDER BY priority, 1 LIMIT 1"
    )
    return f"""
        SELECT name, paused_at IS NOT NULL AS is_paused, {epoch("paused_at")} AS paused_at,
               CASE WHEN updated_at > now() - interval '25 min' IS NOT TRUE THEN false
                    WHEN updated_at > greatest(now() - interval '11 min', ({next_due_at})) THEN true END AS has_consumer
        FROM ({names}) AS used FULL JOIN {layout.name_of(_QUEUES)} USING (name)
    """


def _leadership(layout: SchemaLayout) -> str | None:
    """A leader that stops cleanly deletes its row, as when the application is off for the night. Then one is missing
    only if clients have gone on working past the time at which it should have made a job available."""
    if not layout.can_read(_LEADER, "expires_at"):
        return None
    last_sign = f"({_completed(layout, 'max')})"
    if layout.can_read(_QUEUES, "updated_at"):
        last_sign = f"greatest({last_sign}, (SELECT max(updated_at) FROM {layout.name_of(_QUEUES)}))"
    overdue = (
        f"SELECT {epoch('min(scheduled_at)')} FROM {layout.name_of(_JOBS)} WHERE state IN ('scheduled', 'retryable')\n"
        f"  AND scheduled_at < {last_sign} - interval '5 min'"
    )
    purpose = "makes scheduled jobs and retries available, fires periodic jobs, or rescues the jobs of dead workers"
    return (
        f"SELECT 'leader' AS name, {epoch('max(expires_at)')} AS last_ran_at, 5 AS period_seconds,\n"
        f"  CASE count(*) WHEN 0 THEN ({overdue}) END AS overdue_since,\n"
        f"  true AS takes_back_jobs, false AS is_recorded, '{purpose}' AS purpose\nFROM {layout.name_of(_LEADER)}"
    )


def _drifts(schema: Schema, found: Row) -> Iterator[Drift]:
    """Indexes go by their columns, since one that was rebuilt may have another name."""
    indexed = {index["columns"] for index in found["indexes"]}
    effects = {
        _FETCH_INDEX: "Each fetch scans the whole table, and slows down as it grows.",
        _FINISHED_INDEX: "Deleting old jobs scans the whole table, and slows down as it grows.",
    }
    if schema.has(_JOBS, "unique_states"):
        effects[_UNIQUE_INDEX] = "River's inserts name it in ON CONFLICT, so they fail."
    for name, effect in effects.items():
        if _INDEXED_COLUMNS[name] not in indexed:
            yield Drift("missing", name, f"River's schema lacks the index {name}", effect, name == _UNIQUE_INDEX)


def _proof(installed: Installed, proof: do.Proof) -> str | None:
    if proof.topic is not do.Topic.MIGRATIONS:
        return None
    return (
        f"SELECT indexname FROM pg_indexes WHERE schemaname = {literal(installed.schema.name)} "
        f"AND tablename = '{_JOBS}' ORDER BY 1;"
    )


def _commands(installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    layout, system = installed.layout, installed.system
    jobs = f"{layout.name_of(_JOBS)} AS job"
    one_more_run = "scheduled_at = now(), max_attempts = greatest(max_attempts, attempt + 1)"
    match remedy:
        case do.PauseQueue(queue) | do.ResumeQueue(queue) if _QUEUES in layout.schema.tables:
            return [Command(sql=_set_paused(layout, queue, paused=isinstance(remedy, do.PauseQueue)))]
        case do.RetryFailed():
            sql = f"UPDATE {jobs} SET state = 'available', finalized_at = NULL,\n  {one_more_run}\n"
            return [Command(sql=f"{sql}WHERE {chosen_by(_without_taken_keys(installed), remedy)};")]
        case do.ReleaseStuck() | do.TakeBack():
            step = (
                "Once it is gone, make its jobs available again. One that was on its last attempt gets one more, and "
                "one that someone has tried to cancel is cancelled."
            )
            which, was_cancelled = chosen_by(system, remedy), "metadata ? 'cancel_attempted_at'"
            sql = (
                f"UPDATE {jobs} SET {one_more_run},\n"
                f"  state = CASE WHEN {was_cancelled} THEN 'cancelled' ELSE 'available' END"
                f"::{layout.name_of('river_job_state')},\n"
                f"  finalized_at = CASE WHEN {was_cancelled} THEN now() END\nWHERE {which};"
            )
            return [Command(step=step, sql=sql, avoid=("Do not call JobRetry for this: it skips running jobs.",))]
        case do.ParkJobs():
            # The cleaner would delete a cancelled job.
            step = (
                "Put these jobs off for ten years, which keeps their rows. JobRetry brings one back. A run that is "
                "under way goes on, but its result is not recorded."
            )
            sql = f"UPDATE {jobs} SET state = 'scheduled', scheduled_at = now() + interval '10 years'\n"
            return [Command(step=step, sql=f"{sql}WHERE {chosen_by(system, remedy)};")]
        case do.DropOldTicks():
            sql = f"UPDATE {jobs} SET state = 'cancelled', finalized_at = now()\n"
            return [Command(sql=f"{sql}WHERE {chosen_by(system, remedy)};")]
        case do.DeleteFailed() | do.DeleteLeftovers():
            return [Command(sql=f"DELETE FROM {jobs}\nWHERE {chosen_by(system, remedy)};")]
        case do.RestartSweep():
            step = (
                "Start one client that works a queue, since a client that only inserts is never leader. It deletes the "
                "finished jobs that are past their retention, so first retry any discarded jobs that are still wanted."
            )
            return [Command(step=step)]
        case do.RepairSchema(drift):
            return [_build_index(layout, drift.subject)]
    return []


def _set_paused(layout: SchemaLayout, queue: str, *, paused: bool) -> str:
    """As QueuePause and QueueResume do it. A client that listens does not look at the row again until it restarts."""
    action, time, before = ("pause", "now()", "NULL") if paused else ("resume", "NULL", "NOT NULL")
    channel = literal(f"{layout.schema.name}.river_control")
    return (
        f"UPDATE {layout.name_of(_QUEUES)} SET paused_at = {time} WHERE name = {literal(queue)} "
        f"AND paused_at IS {before}\n"
        f"RETURNING pg_notify({channel}, json_build_object('action', '{action}', 'queue', name)::text);"
    )


def _without_taken_keys(installed: Installed) -> System:
    """The system, with only those failed jobs whose retry can neither break a unique key nor repeat a later job."""
    system, jobs = installed.system, installed.layout.name_of(_JOBS)
    if not installed.schema.has(_JOBS, "unique_key"):
        return system
    is_free = (
        f"(job.unique_key IS NULL OR job.id IN (SELECT max(id) FROM {jobs} WHERE unique_key IS NOT NULL\n"
        "  GROUP BY kind, unique_key HAVING bool_and(finalized_at IS NOT NULL)))"
    )
    return replace(
        system, rows={**system.rows, Phase.FAILED: Rows(f"{system.rows[Phase.FAILED].where}\nAND {is_free}")}
    )


def _build_index(layout: SchemaLayout, name: str) -> Command:
    is_in_force = f"{layout.name_of('river_job_state_in_bitmask')}(unique_states, state)"
    where = {
        _FINISHED_INDEX: " WHERE finalized_at IS NOT NULL",
        _UNIQUE_INDEX: f"\nWHERE unique_key IS NOT NULL AND unique_states IS NOT NULL AND {is_in_force}",
    }.get(name, "")
    return Command(
        step=f"Build {name} again, outside a transaction.",
        sql=f"CREATE {'UNIQUE ' * (name == _UNIQUE_INDEX)}INDEX CONCURRENTLY IF NOT EXISTS {name} "
        f"ON {layout.name_of(_JOBS)} ({_INDEXED_COLUMNS[name]}){where};",
    )
