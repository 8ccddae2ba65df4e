"""The statement for each recovery. Each re-checks the job's state, so running one late or twice does no extra harm."""

from datetime import datetime

from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.job_change import JobChange, has_id, require_arguments
from queue_doctor.backends.pgboss import dead_letters, orphans, schedules, statements, unwedge
from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.db.sql import is_one_of, literal
from queue_doctor.model import recoveries as to
from queue_doctor.model.changes import Action
from queue_doctor.model.errors import BadArgumentError
from queue_doctor.model.keys import Holder

HOLDER_STATES = {Holder.RUNNING: "active", Holder.FAILED: "failed", Holder.PARKED: "retry"}
DELETE_BATCH = 10_000
KEEP_LONGER = "keep_until = greatest(keep_until, greatest(start_after, now()) + interval '14 days')"
_IS_NOT_KEPT = "keep_until < greatest(start_after, now()) + interval '13 days 23 hours'"


def change_for(layout: Layout, queue: str, recovery: to.Recovery) -> JobChange:
    own, jobs = f"name = {literal(queue)}", statements.changed_jobs(layout)
    match recovery:
        case to.ReleaseJobs():
            where = f"{own} AND state = 'active' AND {_is_lost(layout, recovery)}"
            return JobChange(jobs, where, lambda also: statements.time_out(layout, where + also))
        case to.FreeKey(holder_state=Holder.CACHED):
            require_arguments(recovery)
            return unwedge.correct_cache(layout, queue)
        case to.FreeKey(holder_state=Holder.BUSY, holder_id=holder):
            require_arguments(recovery, needs="holder_id")
            return unwedge.overtake(layout, queue, holder or "")
        case to.FreeKey(holder_state=Holder.FAILED):
            return _retry(layout, _still_holds(layout, queue, recovery), may_share_keys=False)
        case to.FreeKey(holder_state=Holder.PARKED):
            others = f"{own} AND state < 'active' AND id <> job.id"
            highest = f"(SELECT max(priority) FROM {layout.name_of('job')} AS other WHERE {others})"
            is_behind = f"{_still_holds(layout, queue, recovery)}\nAND priority <= {highest}"
            return _update(layout, f"priority = 1 + {highest}", is_behind)
        case to.SkipHolder(holder_state=state) if state in HOLDER_STATES:
            return guarded(layout, Action.CANCEL, _still_holds(layout, queue, recovery), HOLDER_STATES[state])
        case to.ParkJobs(job_ids=ids):
            return guarded(layout, Action.CANCEL, f"{own} AND state < 'completed' AND {has_id(IdType.UUID, ids)}")
        case to.DropOldTicks(scheduler_id=key, sent_before=sent_before):
            ticks = schedules.waiting_ticks(layout, f"ARRAY[{literal(queue)}]")
            is_old_tick = (
                f"{own} AND state = 'created' AND start_after < {literal(sent_before)} "
                f"AND id IN (SELECT id FROM (\n{ticks}) AS tick\nWHERE {is_one_of('schedule', [key])})"
            )
            return guarded(layout, Action.CANCEL, is_old_tick)
        case to.KeepJobs(added_before=as_of, only_at_risk=only_at_risk):
            waits = job.is_lapsing(_time(as_of)) if only_at_risk else f"state < 'active' AND {_IS_NOT_KEPT}"
            return _update(layout, KEEP_LONGER, f"{own} AND created_on <= {literal(as_of)}\nAND {waits}")
        case to.DeleteLeftovers():
            require_arguments(recovery, takes="past_retention")
            return _delete_leftovers(layout, own, recovery)
        case to.RetryChildren(failed_before=end):
            awaited = statements.is_awaited(layout, f" AND child_name = {literal(queue)}")
            return _retry(layout, f"completed_on <= {literal(end)} AND {awaited}")
        case to.RedriveDeadLetters(letter_ids=list() as ids):
            require_arguments(recovery, needs="letter_ids")
            return dead_letters.send_as_new(layout, queue, ids)
        case to.RedriveDeadLetters(added_before=added_before, limit=limit):
            return dead_letters.send_back(layout, queue, added_before, limit)
        case to.ClearDeadLetters(added_before=as_of):
            return dead_letters.clear(layout, queue, as_of)
    raise BadArgumentError(
        "In pg-boss, free_key takes a holder that is failed, parked, busy or cached, and skip_holder one that is "
        "running, failed or parked. To free a running one, use release_jobs."
    )


def guarded(layout: Layout, action: Action, which: str, state: str | None = None) -> JobChange:
    """`state` is the only one that `which` selects."""
    where = "\nAND ".join([which, *(guard.allows for guard in statements.guards(layout, action, state=state))])
    return JobChange(
        statements.changed_jobs(layout), where, lambda also: statements.change(layout, action, where + also)
    )


def _update(layout: Layout, changes: str, where: str) -> JobChange:
    jobs = statements.changed_jobs(layout)
    return JobChange(jobs, where, lambda also: f"UPDATE {jobs.table} SET {changes}\nWHERE {where}{also}")


def _retry(layout: Layout, which: str, *, may_share_keys: bool = True) -> JobChange:
    return JobChange(
        statements.changed_jobs(layout),
        f"{which}\nAND {statements.allowed(layout, Action.RETRY, may_share_keys=may_share_keys)}",
        lambda also: statements.retry_some(layout, which + also, may_share_keys=may_share_keys),
        order="completed_on",
        slot=statements.SLOT,
    )


def _delete_leftovers(layout: Layout, own: str, delete: to.DeleteLeftovers) -> JobChange:
    jobs = statements.changed_jobs(layout)
    where = (
        f"{own} AND deletion_seconds {'>' if delete.past_retention else '='} 0\n"
        f"AND {job.is_leftover(_time(delete.as_of))}\nAND {statements.allowed(layout, Action.CLEAN)}"
    )

    def statement(also: str) -> str:
        batch = f"SELECT id FROM {jobs.table} WHERE {where}{also} LIMIT {DELETE_BATCH}"
        return statements.change(layout, Action.CLEAN, f"{own} AND state > 'active' AND id IN (\n{batch})")

    return JobChange(jobs, where, statement)


def _is_lost(layout: Layout, release: to.ReleaseJobs) -> str:
    these = "" if release.job_ids is None else f"{has_id(IdType.UUID, release.job_ids)} AND "
    if release.taken_before:
        # Age alone proves nothing here, so the caller must vouch for each job.
        require_arguments(release, needs="job_ids taken_before")
        return f"{these}started_on <= {literal(release.taken_before)}"
    require_arguments(release, takes="job_ids stuck_at missed_heartbeats grace_seconds of_dead_processes")
    now = literal(release.stuck_at) if release.stuck_at else "now()"
    is_stuck = job.is_stuck(layout, now, f"{release.missed_heartbeats:g}", f"{release.grace_seconds:g}")
    return these + (_or_orphan(layout, is_stuck, now) if release.of_dead_processes else is_stuck)


def _or_orphan(layout: Layout, is_stuck: str, now: str) -> str:
    if not layout.schema.has("instance", "workers"):
        raise BadArgumentError("Leave out ofDeadProcesses: this version of pg-boss keeps no record of its processes.")
    return (
        f"({is_stuck} OR started_on <= {now} AND EXISTS ({' '.join(orphans.dead_process_of(layout, 'job').split())}))"
    )


def _still_holds(layout: Layout, queue: str, hold: to.FreeKey | to.SkipHolder) -> str:
    require_arguments(hold, needs="holder_id", takes="held_since of_dead_processes")
    state = HOLDER_STATES[hold.holder_state]
    column = {"active": "started_on", "failed": "completed_on", "retry": "start_after"}[state]
    tests = [f"name = {literal(queue)} AND {has_id(IdType.UUID, [hold.holder_id or ''])}\nAND state = '{state}'"]
    tests += [f"{column} <= {literal(hold.held_since)}"] if hold.held_since else []
    if isinstance(hold, to.SkipHolder) and state == "active":
        is_stuck = job.is_stuck(layout, "now()", "1", "0")
        tests.append(_or_orphan(layout, is_stuck, "now()") if hold.of_dead_processes else is_stuck)
    return " AND ".join(tests)


def _time(time: datetime) -> str:
    return f"{literal(time)}::timestamptz"
