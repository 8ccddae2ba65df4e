"""The steps of a recovery, and the proofs of findings."""

from collections.abc import Sequence
from datetime import datetime

from queue_doctor.backends.job_change import step_for
from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss import statements, unwedge
from queue_doctor.backends.pgboss.expected_schema import repairs
from queue_doctor.backends.pgboss.layout import FIRINGS_QUEUE, Layout
from queue_doctor.backends.pgboss.recoveries import HOLDER_STATES, KEEP_LONGER, change_for, guarded
from queue_doctor.backends.pgboss.scripts import js, run_sql, script
from queue_doctor.backends.reader.error_groups import has_error
from queue_doctor.backends.reader.fact import Installed, seconds_between
from queue_doctor.backends.reader.pasted import of_slice
from queue_doctor.db.sql import as_shown, is_one_of, literal
from queue_doctor.model import recoveries as to
from queue_doctor.model import remedies as do
from queue_doctor.model.changes import Action
from queue_doctor.model.keys import HeldKey, Holder
from queue_doctor.model.maintenance import Maintenance
from queue_doctor.model.queues import ActiveJobs
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.report import Command

_NOT_BY_HAND = "Do not set a stuck job's state by hand: that skips retries and the dead-letter queue."
_NOT_REDRIVE = "Do not call boss.redrive(): it also sends back letters whose jobs have since run, or been retried."
_IS_UNUSED = "queue_doctor.is_unused"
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
    found = installed.found
    match remedy:
        case do.PauseQueue(queue) if layout.can_pause:
            return _sql(statements.set_paused(layout, literal(queue), paused=True))
        case do.ResumeQueue(queue) if layout.can_pause:
            return _sql(
                statements.set_paused(layout, literal(queue), paused=False),
                statements.notification(layout, literal(queue)),
            )
        case do.AddBackoff(queue, delay):
            return update_queue(layout, queue, f"retryDelay: {delay}, retryBackoff: true")
        case do.SetExpiry(queue, seconds):
            return update_queue(layout, queue, f"expireInSeconds: {seconds}")
        case do.RetryFailed(queue, error, start, end, batch, policy):
            which = (
                f"name = {literal(queue)} AND completed_on >= {literal(start)} AND completed_on < {literal(end)}\n"
                f"AND {has_error(error, job.MESSAGE, job.LABELS)}{of_slice(installed.system, remedy)}"
            )
            may_share_keys = policy is None or policy in statements.ONE_PER_KEY
            return _sql(statements.retry_some(layout, which, batch, may_share_keys=may_share_keys))
        case do.ReleaseStuck(queue, as_of, limits):
            step = (
                "Once it is gone, fail the jobs as a supervisor would. Those with retries left start again from the "
                "top, and the rest fail for good."
            )
            cohorts = active.cohorts if (active := found.get(ActiveJobs)) else ()
            release = to.ReleaseJobs(
                stuck_at=as_of,
                missed_heartbeats=limits.missed_heartbeats,
                grace_seconds=limits.seconds_past_expiry,
                of_dead_processes=any(cohort.worker_died_at for cohort in cohorts if cohort.queue == queue),
            )
            return _take_back(layout, queue, release, step)
        case do.TakeBack(queue, ids, started_by):
            step = "Once the worker is gone, fail the job as a supervisor would. With a retry left, it runs again."
            return _take_back(layout, queue, to.ReleaseJobs(job_ids=list(ids), taken_before=started_by), step)
        case do.FreeKey(held) if held.holder not in HOLDER_STATES:
            return unwedge.command_for(layout, held)
        case do.FreeKey(held, as_of):
            return _free_key(layout, held, as_of)
        case do.SkipHolder(held) if held.holder in HOLDER_STATES:
            skip = to.SkipHolder(
                holder_state=held.holder,
                holder_id=held.holder_id or "",
                held_since=held.held_since,
                of_dead_processes=bool(held.run and held.run.worker_died_at),
            )
            return _on_holder(layout, held, skip)
        case do.ParkJobs(queue, ids):
            step = "Cancel these jobs. Their payloads stay for the queue's retention, and boss.resume() undoes it."
            return _step(layout, queue, to.ParkJobs(job_ids=list(ids)), step=step)
        case do.DropOldTicks(queue, key, newest_at):
            return _step(layout, queue, to.DropOldTicks(scheduler_id=key, sent_before=newest_at))
        case do.KeepLonger(queue, as_of):
            return _step(layout, queue, to.KeepJobs(added_before=as_of, only_at_risk=True))
        case do.DeleteLeftovers(queue, as_of, is_overdue):
            return _step(layout, queue, to.DeleteLeftovers(as_of=as_of, past_retention=is_overdue))
        case do.RestartSweep():
            upkeep = found.get(Maintenance)
            return _supervise(layout, is_failing=any(each.failed_passes for each in upkeep.sweeps) if upkeep else False)
        case do.RetryChildren(queue, as_of):
            step = (
                "Retry the failed children. Each parent runs once all of its own have succeeded. A child that was "
                "cancelled needs boss.resume(). One that boss.redrive() has sent back as a new job is left alone, and "
                "cannot release its parent: send the rest of that flow again, and cancel the parent."
            )
            avoid = "Do not delete the failed job: what waits for it stays blocked."
            return _step(layout, queue, to.RetryChildren(failed_before=as_of), avoid, step=step)
        case do.SaveDeadLetters(queue, as_of):
            return _step(layout, queue, to.KeepJobs(added_before=as_of), step="Put off their deletion by two weeks.")
        case do.RedriveDeadLetters(queue, as_of):
            step = (
                "Send one back as a trial: this retries its failed original, and removes the letter. If it succeeds, "
                "raise the LIMIT and repeat until none is left."
            )
            return _step(layout, queue, to.RedriveDeadLetters(added_before=as_of, limit=1), _NOT_REDRIVE, step=step)
        case do.ResendDeadLetters(queue, letter_id):
            return _step(layout, queue, to.RedriveDeadLetters(letter_ids=[letter_id]), _NOT_REDRIVE)
        case do.ClearDeadLetters(queue, as_of):
            return _step(layout, queue, to.ClearDeadLetters(added_before=as_of))
        case do.Unschedule(queue, keys):
            tests = [f"name = {literal(queue)} AND {is_one_of('key', keys)}"]
            return _sql(statements.unschedule(layout, "\nAND ".join(tests + statements.is_still_spare(layout, remedy))))
        case do.DeleteFailed(queue, before):
            which = f"name = {literal(queue)} AND state = 'failed' AND completed_on < {literal(before)}"
            return _sql(guarded(layout, Action.CLEAN, which, "failed").statement(""))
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


def _step(layout: Layout, queue: str, recovery: to.Recovery, *avoid: str, step: str | None = None) -> Command:
    return step_for(change_for(layout, queue, recovery), queue, recovery, *avoid, step=step)


def update_queue(layout: Layout, queue: str, options: str) -> Command:
    # Without a policy, updateQueue() in 10 sets the standard one.
    policy = f"policy: (await boss.getQueue({js(queue)})).policy, " if layout.has_archive else ""
    return Command(code=script(layout, f"await boss.updateQueue({js(queue)}, {{ {policy}{options} }})"))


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
    calls = [*map(run_sql, changes), "await boss.supervise()"]
    step = (
        f"{lead} It gives two more weeks to jobs that "
        "failed in the last day, that others wait for, or that have not run, unless their retention of under an hour "
        "means them to lapse. Then one pass over every queue retries or fails expired jobs, and deletes the rest of "
        "what is past its retention."
    )
    return Command(step=step, code=script(layout, "\n".join(calls)))


def _free_key(layout: Layout, held: HeldKey, as_of: datetime) -> Command:
    holder = held.holder_id or ""
    if held.holder is Holder.RUNNING:
        step = "Once it is gone, fail the holder as a supervisor would. With a retry left, it runs again."
        if not layout.fetches_around_held_keys and not layout.has_archive:
            step += " In this version, workers may pass the key over until a supervisor's next pass."
        has_died = bool(held.run and held.run.worker_died_at)
        release = to.ReleaseJobs(
            job_ids=[holder], stuck_at=as_of, missed_heartbeats=1, grace_seconds=0, of_dead_processes=has_died
        )
        return _take_back(layout, held.queue, release, step)
    free = to.FreeKey(holder_state=held.holder, holder_id=holder, held_since=held.held_since)
    if held.holder is Holder.FAILED:
        step = (
            "Retry the holder. The jobs behind it then run in order. If boss.redrive() has already sent it back as a "
            "new job, this changes nothing: give it up instead, and that job runs."
        )
        avoid = "Do not call boss.cancel() on the holder: it does nothing to a failed job."
        return _on_holder(layout, held, free, avoid, step=step)
    step = "Put the holder first in line. Workers keep trying a job that must wait for it."
    return _on_holder(layout, held, free, step=step)


def _on_holder(layout: Layout, held: HeldKey, recovery: to.Recovery, *avoid: str, step: str | None = None) -> Command:
    """A failed holder is left to retry_job and cancel_job, which say why where they refuse."""
    command = _step(layout, held.queue, recovery, *avoid, step=step)
    return command.model_copy(update={"tool": None}) if held.holder is Holder.FAILED else command


def _take_back(layout: Layout, queue: str, release: to.ReleaseJobs, step: str) -> Command:
    """Not boss.supervise(), which also takes back and deletes other jobs, and does nothing just after a pass.

    The script picks the jobs as the action does, and leaves the rest to the library, which suits any version.
    """
    lost = change_for(layout, queue, release)
    verdict = f"{{ value: {{ message: '{job.timeout_message(layout)}' }} }}"
    calls = (
        f"const {{ rows }} = {run_sql(f'SELECT id FROM {lost.changed.table} WHERE {lost.where}')}\n"
        f"if (rows.length) await boss.fail({js(queue)}, rows.map(job => job.id), {verdict})\n"
        "console.log('Jobs released:', rows.length)"
    )
    return Command(step=step, code=script(layout, calls), tool=release.call_on(queue), avoid=(_NOT_BY_HAND,))


def _sql(*texts: str | None) -> Command:
    return Command(sql="\n".join(f"{text};" for text in texts if text))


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
