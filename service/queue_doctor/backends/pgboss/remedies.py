"""Recovery commands. Each re-checks the job's state, so pasting one late or twice does no extra harm."""

import json
from collections.abc import Sequence
from datetime import datetime

from queue_doctor.backends.pgboss import dead_letters, orphans, schedules, statements, unwedge
from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss.expected_schema import repairs
from queue_doctor.backends.pgboss.layout import FIRINGS_QUEUE, Layout
from queue_doctor.backends.reader.error_groups import has_error
from queue_doctor.backends.reader.fact import Installed, seconds_between
from queue_doctor.backends.reader.pasted import of_slice
from queue_doctor.db.sql import as_shown, is_one_of, literal
from queue_doctor.model import remedies as do
from queue_doctor.model.changes import Action
from queue_doctor.model.keys import HeldKey, Holder
from queue_doctor.model.maintenance import Maintenance
from queue_doctor.model.queues import ActiveJobs
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.report import Code, Command

_NOT_BY_HAND = "Do not set a stuck job's state by hand: that skips retries and the dead-letter queue."
_HOLDER_STATES = {Holder.RUNNING: "active", Holder.FAILED: "failed", Holder.PARKED: "retry"}
_IS_UNUSED = "queue_doctor.is_unused"
DELETE_BATCH = 10_000
KEEP_LONGER = "keep_until = greatest(keep_until, greatest(start_after, now()) + interval '14 days')"
LEVERS = {
    do.Lever.SLOTS: "Call work() in more processes, or from version 12 raise its localConcurrency, "
    "if what the jobs call has room.",
    do.Lever.POLLING: "A worker fetches one batch in each pollingIntervalSeconds, 2 by default. In work(), "
    "raise batchSize, or lower the interval to as little as 0.5.",
    do.Lever.TIME_LIMIT: "Lower the queue's expireInSeconds with updateQueue(), and pass the job's signal to the "
    "calls that it makes.",
    do.Lever.OWN_WORKERS: "Send the large load to a queue of its own, or with a negative priority.",
    do.Lever.KEYS: "Send the jobs with a finer singletonKey: the queue's policy runs one job for each key.",
    do.Lever.BATCHES: "Find the job at fault: give work() batchSize: 1 for now, "
    "and it will fail alone. A handler that throws fails its whole batch, "
    "so catch each job's error and fail() that one.",
}


def commands_for(installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    layout = Layout(installed.schema)
    if isinstance(remedy, do.RepairSchema):
        return repairs(layout, remedy.drift)
    return list(filter(None, [_command_for(layout, remedy, installed)]))


def _command_for(layout: Layout, remedy: do.Remedy, installed: Installed) -> Command | None:
    jobs, found = layout.name_of("job"), installed.found
    match remedy:
        case do.PauseQueue(queue) if layout.can_pause:
            return _sql(statements.set_paused(layout, literal(queue), paused=True))
        case do.ResumeQueue(queue) if layout.can_pause:
            return _sql(
                statements.set_paused(layout, literal(queue), paused=False),
                statements.notification(layout, literal(queue)),
            )
        case do.AddBackoff(queue, delay):
            return javascript(f"await boss.updateQueue({js(queue)}, {{ retryDelay: {delay}, retryBackoff: true }})")
        case do.SetExpiry(queue, seconds):
            return javascript(f"await boss.updateQueue({js(queue)}, {{ expireInSeconds: {seconds} }})")
        case do.RetryFailed(queue, error, start, end, batch, policy):
            which = (
                f"name = {literal(queue)} AND completed_on >= {literal(start)} AND completed_on < {literal(end)}\n"
                f"AND {has_error(error, job.MESSAGE, job.LABELS)}{of_slice(installed.system, remedy)}"
            )
            may_share_keys = policy is None or policy in statements.ONE_PER_KEY
            return _sql(statements.retry_some(layout, which, batch, may_share_keys=may_share_keys))
        case do.ReleaseStuck(queue, as_of, limits):
            missed, past = f"{limits.missed_heartbeats:g}", f"{limits.seconds_past_expiry:g}"
            step = (
                "Once it is gone, fail the jobs as a supervisor would. Those with retries left start again from the "
                "top, and the rest fail for good."
            )
            is_stuck, active = job.is_stuck(layout, literal(as_of), missed, past), found.get(ActiveJobs)
            if active and any(cohort.worker_died_at for cohort in active.cohorts if cohort.queue == queue):
                is_stuck = f"({is_stuck} OR started_on <= {literal(as_of)} AND {_is_orphan(layout)})"
            return _take_back(layout, queue, is_stuck, step)
        case do.TakeBack(queue, ids, started_by):
            step = "Once the worker is gone, fail the job as a supervisor would. With a retry left, it runs again."
            is_same_run = f"id IN ({', '.join(map(literal, ids))}) AND started_on <= {literal(started_by)}"
            return _take_back(layout, queue, is_same_run, step)
        case do.FreeKey(held) if held.holder not in _HOLDER_STATES:
            return unwedge.command_for(layout, held)
        case do.FreeKey(held, as_of):
            return _free_key(layout, held, as_of)
        case do.SkipHolder(held) if held.holder in _HOLDER_STATES:
            return _sql(_guarded(layout, Action.CANCEL, _still_holds(layout, held), _HOLDER_STATES[held.holder]))
        case do.ParkJobs(queue, ids):
            which = f"name = {literal(queue)} AND state < 'completed' AND id IN ({', '.join(map(literal, ids))})"
            step = "Cancel these jobs. Their payloads stay for the queue's retention, and boss.resume() undoes it."
            return _sql(_guarded(layout, Action.CANCEL, which), step=step)
        case do.DropOldTicks(queue, key, newest_at):
            ticks = schedules.waiting_ticks(layout, f"ARRAY[{literal(queue)}]")
            which = (
                f"name = {literal(queue)} AND state = 'created' AND start_after < {literal(newest_at)} "
                f"AND id IN (SELECT id FROM (\n{ticks}) AS tick\nWHERE {is_one_of('schedule', [key])})"
            )
            return _sql(_guarded(layout, Action.CANCEL, which))
        case do.KeepLonger(queue, as_of):
            return _sql(
                f"UPDATE {jobs} SET {KEEP_LONGER}\n"
                f"WHERE name = {literal(queue)} AND created_on <= {literal(as_of)}\nAND {job.is_lapsing(_time(as_of))}"
            )
        case do.DeleteLeftovers(queue, as_of, is_overdue):
            old = (
                f"SELECT id FROM {jobs} AS job WHERE name = {literal(queue)} "
                f"AND deletion_seconds {'>' if is_overdue else '='} 0\nAND {job.is_leftover(_time(as_of))}\n"
                f"AND {statements.allowed(layout, Action.CLEAN)} LIMIT {DELETE_BATCH}"
            )
            which = f"name = {literal(queue)} AND state > 'active' AND id IN (\n{old})"
            return _sql(statements.change(layout, Action.CLEAN, which))
        case do.RestartSweep():
            upkeep = found.get(Maintenance)
            return _supervise(layout, is_failing=any(each.failed_passes for each in upkeep.sweeps) if upkeep else False)
        case do.RetryChildren(queue, as_of):
            awaited = statements.is_awaited(layout, f" AND child_name = {literal(queue)}")
            step = (
                "Retry the failed children. Each parent runs once all of its own have succeeded. A child that was "
                "cancelled needs boss.resume(). One that boss.redrive() has sent back as a new job is left alone, and "
                "cannot release its parent: send the rest of that flow again, and cancel the parent."
            )
            retry = statements.retry_some(layout, f"completed_on <= {literal(as_of)} AND {awaited}")
            return _sql(retry, step=step, avoid="Do not delete the failed job: what waits for it stays blocked.")
        case do.SaveDeadLetters(queue, as_of):
            which = f"name = {literal(queue)} AND state < 'active' AND created_on <= {literal(as_of)}"
            return _sql(f"UPDATE {jobs} SET {KEEP_LONGER}\nWHERE {which}", step="Put off their deletion by two weeks.")
        case do.RedriveDeadLetters(queue, as_of):
            return dead_letters.send_back(layout, queue, as_of)
        case do.ResendDeadLetters(queue, letter_id):
            return dead_letters.send_as_new(layout, queue, letter_id)
        case do.ClearDeadLetters(queue, as_of):
            return dead_letters.clear(layout, queue, as_of)
        case do.Unschedule(queue, keys, kept, expression):
            own = f"name = {literal(queue)} AND"
            tests = [f"{own} {is_one_of('key', keys)}"]
            tests += [
                f"EXISTS (SELECT FROM {layout.name_of('schedule')} WHERE {own} {is_one_of('key', [key])})"
                for key in kept
            ]
            tests += [f"cron = {literal(expression)}"] if expression is not None else []
            return _sql(statements.unschedule(layout, "\nAND ".join(tests)))
        case do.DeleteFailed(queue, before):
            which = f"name = {literal(queue)} AND state = 'failed' AND completed_on < {literal(before)}"
            return _sql(_guarded(layout, Action.CLEAN, which, "failed"))
        case do.DeleteQueue(queue):
            # The lock makes a send that is under way end first, so that its job is seen and the queue is kept.
            name = literal(queue)
            unused = "\nAND ".join(
                f"NOT EXISTS (SELECT FROM {layout.name_of(table)} WHERE name = {name})"
                for table in (*layout.job_tables, "schedule")
            )
            lock = f"SELECT name FROM {layout.name_of('queue')} WHERE name = {name} FOR UPDATE"
            # A statement that reads a queue's own partition cannot also drop it.
            check = f"SELECT set_config('{_IS_UNUSED}', ({unused})::text, true)"
            delete = f"{statements.delete_queue(layout, name)} AND current_setting('{_IS_UNUSED}')::bool"
            return _sql("BEGIN", lock, check, delete, "COMMIT")
    return None


def _guarded(layout: Layout, action: Action, which: str, state: str | None = None) -> str:
    """`state` is the only one that `which` selects."""
    guards = statements.guards(layout, action, state=state)
    return statements.change(layout, action, "\nAND ".join([which, *(guard.allows for guard in guards)]))


def _supervise(layout: Layout, *, is_failing: bool) -> Command:
    """A pass deletes all that is past its retention, so what is still wanted is first given more time."""
    jobs = f"{layout.name_of('job')} AS job"
    # A retention of under an hour means that stale work should lapse.
    unrun = (
        f"UPDATE {jobs} SET {KEEP_LONGER} WHERE state < 'active' AND keep_until < now() + interval '1 day' "
        "AND keep_until >= created_on + interval '1 hour'"
    )
    age = seconds_between("completed_on", "now()")
    needed = (
        f"UPDATE {jobs} SET deletion_seconds = {age} + 14 * 86400 WHERE deletion_seconds BETWEEN 1 AND {age} + 3600 "
        f"AND (state = 'failed' AND {age} < 86400 OR NOT ({statements.allowed(layout, Action.CLEAN)}))"
    )
    changes, lead = [unrun, needed], "Run this first, and then keep one process running with `supervise` on."
    if is_failing:
        # A pass leaves alone each queue that a failed one has stamped, for up to a day.
        stamps = [
            name for name in ("monitor_on", "monitor_claim_on", "maintain_on") if layout.schema.has("queue", name)
        ]
        earlier = ", ".join(f"{name} = now() - interval '25 hours'" for name in stamps)
        changes.append(f"UPDATE {layout.name_of('queue')} SET {earlier}")
        lead = "Run a pass now: if the cause is still there, this throws its error."
    calls = [f"await boss.getDb().executeSql({js(' '.join(sql.splitlines()))})" for sql in changes]
    step = (
        f"{lead} It gives two more weeks to jobs that "
        "failed in the last day, that others wait for, or that have not run, unless their retention of under an hour "
        "means them to lapse. Then one pass over every queue retries or fails expired jobs, and deletes the rest of "
        "what is past its retention."
    )
    return javascript("\n".join([*calls, "await boss.supervise()"])).model_copy(update={"step": step})


def _free_key(layout: Layout, held: HeldKey, as_of: datetime) -> Command:
    jobs = layout.name_of("job")
    if held.holder is Holder.RUNNING:
        step = "Once it is gone, fail the holder as a supervisor would. With a retry left, it runs again."
        if not layout.fetches_around_held_keys and not layout.has_archive:
            step += " In this version, workers may pass the key over until a supervisor's next pass."
        is_stuck = _is_overdue(layout, held, literal(as_of))
        return _take_back(layout, held.queue, f"id = {literal(held.holder_id or '')} AND {is_stuck}", step)
    if held.holder is Holder.FAILED:
        return _sql(
            statements.retry_some(layout, _still_holds(layout, held), may_share_keys=False),
            step="Retry the holder. The jobs behind it then run in order. If boss.redrive() has already sent it back "
            "as a new job, this changes nothing: give it up instead, and that job runs.",
            avoid="Do not call boss.cancel() on the holder: it does nothing to a failed job.",
        )
    highest = f"SELECT max(priority) FROM {jobs} WHERE name = {literal(held.queue)} AND state < 'active'"
    return _sql(
        f"UPDATE {jobs} SET priority = 1 + ({highest})\nWHERE {_still_holds(layout, held)}",
        step="Put the holder first in line. Workers keep trying a job that must wait for it.",
    )


def _is_orphan(layout: Layout) -> str:
    return f"EXISTS ({' '.join(orphans.dead_process_of(layout, 'job').split())})"


def _is_overdue(layout: Layout, held: HeldKey, now: str) -> str:
    if held.run and held.run.worker_died_at:
        return f"started_on <= {now} AND {_is_orphan(layout)}"
    if held.run and held.run.heartbeat_seconds:
        return f"coalesce(heartbeat_on, started_on) + heartbeat_seconds * interval '1s' < {now}"
    return f"started_on + {layout.expiry_seconds} * interval '1s' < {now}"


def _still_holds(layout: Layout, held: HeldKey) -> str:
    since = f"<= {literal(held.held_since)}" if held.held_since else "IS NULL"
    same_hold = {
        Holder.RUNNING: f"state = 'active' AND started_on {since} AND {_is_overdue(layout, held, 'now()')}",
        Holder.FAILED: f"state = 'failed' AND completed_on {since}",
        Holder.PARKED: f"state = 'retry' AND start_after {since}",
    }[held.holder]
    return f"name = {literal(held.queue)} AND id = {literal(held.holder_id or '')}\nAND {same_hold}"


def _take_back(layout: Layout, queue: str, is_stuck: str, step: str) -> Command:
    """Not boss.supervise(), which also takes back and deletes other jobs, and does nothing just after a pass."""
    ids = f"SELECT id FROM {layout.name_of('job')} WHERE name = {literal(queue)} AND state = 'active' AND {is_stuck}"
    verdict = f"{{ value: {{ message: '{job.timeout_message(layout)}' }} }}"
    text = f"var ids = {_select(ids)}.map(job => job.id)\nif (ids.length) await boss.fail({js(queue)}, ids, {verdict})"
    return javascript(text).model_copy(update={"step": step, "avoid": (_NOT_BY_HAND,)})


def _sql(*texts: str | None, step: str | None = None, avoid: str | None = None) -> Command:
    return Command(sql="\n".join(f"{text};" for text in texts if text), step=step, avoid=(avoid,) if avoid else ())


def javascript(text: str) -> Command:
    return Command(code=Code(language="javascript", text=text))


def _select(sql: str) -> str:
    return f"(await boss.getDb().executeSql({js(sql)})).rows"


def _time(time: datetime) -> str:
    return f"{literal(time)}::timestamptz"


def js(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def query_for(installed: Installed, proof: Proof) -> str | None:
    """The proofs of pg-boss's own facts. None prints a job's error, payload or key."""
    layout, queue = Layout(installed.schema), literal(proof.queue or "")
    jobs, versions = layout.name_of("job"), layout.name_of("version")
    in_queue, ids = f"FROM {jobs} WHERE name = {queue}", proof.shown_ids
    on_record = f"FROM {layout.all_jobs()} WHERE name = {queue}"
    cache = layout.optional("queue", "singletons_active", "text[]")
    last_firing = (
        "sent_on"
        if layout.tracks_schedules
        else f"(SELECT max(singleton_on) FROM {jobs} WHERE name = '{FIRINGS_QUEUE}' "
        "AND singleton_key = s.name || '__' || s.key) AS last_fired_utc"
    )
    indexes = f"SELECT indexname FROM pg_indexes WHERE schemaname = {literal(layout.schema.name)} AND tablename ~ '^j'"
    migrations = (
        f", ARRAY(SELECT name || ': ' || status FROM {layout.name_of('bam')} WHERE status <> 'completed') AS unfinished"
        if layout.can_read("bam", "status")
        else ""
    )
    return {
        Topic.SCHEDULES: f"SELECT name, {as_shown('key', ids)},\n"
        f"cron, timezone, {last_firing}, cron_on AS last_scheduler_pass FROM {layout.name_of('schedule')} s, {versions}"
        + (f" WHERE name = {queue};" if proof.queue else ";"),
        Topic.JOBS: f"SELECT count(*) AS jobs {on_record};",
        Topic.SENDS: f"SELECT created_on, md5(data::text) AS payload {on_record} ORDER BY 1 DESC LIMIT 20;",
        Topic.DEAD_LETTERS: "SELECT count(*), min(created_on) AS oldest, min(keep_until) AS first_deletion "
        f"{in_queue} AND state < 'active';",
        Topic.MAINTENANCE: f"SELECT max(monitor_on) AS last_supervised, (SELECT count(*) FROM {jobs}\n"
        f"  WHERE state = 'active' AND {job.is_stuck(layout, 'now()', '1', '0')}) AS expired_jobs,\n"
        f"(SELECT count(*) FROM (SELECT FROM {jobs} WHERE deletion_seconds > 0 AND {job.is_leftover('now()')}\n"
        f"  LIMIT 1000) AS old) AS undeleted_jobs_up_to_1000 FROM {layout.name_of('queue')};",
        Topic.KEYS: f"SELECT {as_shown('singleton_key', ids)},\n"
        "state, count(*), min(id::text) AS job, min(started_on) AS started_on,\n"
        f"bool_or({job.KEY} IN (SELECT coalesce(key, '') FROM {layout.name_of('queue')}, unnest({cache}) AS key "
        f"WHERE name = {queue})) AS cached_as_active\n"
        f"{in_queue} AND state NOT IN ('completed', 'cancelled') GROUP BY 1, 2 ORDER BY 5 LIMIT 50;",
        Topic.LAPSING: f"SELECT id, state, start_after, keep_until {in_queue} AND state < 'active' "
        "ORDER BY keep_until LIMIT 20;",
        Topic.MIGRATIONS: f"SELECT (SELECT max(version) FROM {versions}) AS version,\n"
        f"ARRAY({indexes} ORDER BY 1) AS indexes{migrations};",
    }.get(proof.topic)
