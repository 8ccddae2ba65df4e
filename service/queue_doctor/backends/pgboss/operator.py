"""Changes pg-boss's jobs and queues as its own calls do."""

import json
from collections.abc import Iterable, Sequence
from types import MappingProxyType

from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.job_change import JobChange
from queue_doctor.backends.operator import Change, Operator, Progress, is_selected, require_all, unmasked
from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss import obliterate, recoveries, statements
from queue_doctor.backends.pgboss.layout import INTERNAL_PREFIX, Layout
from queue_doctor.backends.pgboss.privileges import PRIVILEGES
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import Row, bound
from queue_doctor.db.transaction import Transaction, for_update
from queue_doctor.model.changes import Action, JobSelection, NewJob, Target
from queue_doctor.model.errors import NotFoundError, RefusedError
from queue_doctor.model.failures import RawError
from queue_doctor.model.recoveries import Recovery
from queue_doctor.model.remedies import Unschedule
from queue_doctor.text import prose

# The states in which a job without a key keeps another out.
_RIVALS = {"short": "state = 'created'", "stately": "state = 'created'", "exclusive": "state <= 'active'"}
_DISCARDED = "The queue's policy discards it: another job without a singleton key has its place."


class PgBossOperator(Operator):
    privileges = PRIVILEGES
    cannot = MappingProxyType(
        {Action.ARCHIVE: "It has no archive. cancel_job keeps a job from running, and keeps its row."}
    )
    id_type = IdType.UUID

    def __init__(self, schema: Schema) -> None:
        self.layout: Layout = Layout(schema)

    @staticmethod
    def more_grants(schema: str, role: str) -> Sequence[str]:
        return [
            "-- These are for pg-boss 11 and later. On pg-boss 10 every action is refused, so do not grant them there."
        ]

    def why_not(self, action: Action) -> str | None:
        if action is Action.PAUSE and not self.layout.can_pause:
            return "This version cannot pause a queue. Stop its workers instead, or upgrade to pg-boss 12.40."
        if action in (Action.REDRIVE_DEAD_LETTERS, Action.CLEAR_DEAD_LETTERS) and not self.layout.links_dead_letters:
            return "In this version a dead letter does not name its job. Retry the failed originals in their own queue."
        if action is Action.RETRY_CHILDREN and not self.layout.has_flows:
            return "This version has no flows."
        return super().why_not(action)

    async def selected(self, transaction: Transaction, queue: str, selection: JobSelection) -> tuple[str, str]:
        return "id", f"FROM {self.layout.table('job')} WHERE name = {bound(queue)} AND {_is_selected(selection)}"

    def _these_jobs(self, queue: str, ids: Iterable[str]) -> str:
        # Given only hundreds of ids, a planner with no statistics yet scans the whole queue for each batch.
        listed = f"SELECT unnest({self.id_array(ids)})"
        between = f"({listed} ORDER BY 1 LIMIT 1) AND ({listed} ORDER BY 1 DESC LIMIT 1)"
        return f"name = {bound(queue)} AND id = ANY (ARRAY({listed})) AND id BETWEEN {between}"

    async def inspect(
        self,
        transaction: Transaction,
        action: Action,
        queue: str,
        ids: Sequence[str],
        only: JobSelection | None,
        force: bool,
    ) -> Sequence[Target]:
        layout, spellings, guards = self.layout, self.spellings(ids), statements.guards(self.layout, action)
        verdicts = ", ".join(f"coalesce({guard.allows}, false)" for guard in guards)
        if layout.has_flows and action not in (Action.RETRY, Action.PROMOTE):
            layout.schema.require_access("job_dependency")
        # coalesce() keeps the planner on the primary key, and off the indexes that cover every finished job.
        text = f"""
            SELECT id::text, state::text, {statements.SLOT} AS slot, policy,
                   array_position(ARRAY[{verdicts}]::boolean[], false) AS broken_guard,
                   dead_letter IS NOT NULL AS has_dead_letter,
                       {layout.optional("job", "blocked", "boolean")} AS blocked,
                   {statements.is_awaited(layout) if action is Action.CANCEL else "false"} AS is_awaited,
                   to_json(CASE WHEN {job.HAS_FAILED} THEN {job.ERROR} END) AS error
            FROM {layout.table("job")} AS job
            WHERE {self._these_jobs(queue, spellings)} AND coalesce({_is_selected(only) if only else "true"}, false)
            ORDER BY job.id {for_update(transaction, "job")}
        """
        return [
            Target(
                id=spellings[row["id"]],
                state=row["state"],
                error=RawError(*row["error"]) if row["error"] else None,
                refusal=_refusal(action, guards, row),
                slot=row["slot"] if action is Action.RETRY and row["policy"] in statements.ONE_PER_KEY else None,
                note=_note(action, row),
            )
            for row in await transaction.rows("take hold of the job", text)
        ]

    async def apply(self, transaction: Transaction, action: Action, queue: str, targets: Sequence[Target]) -> None:
        layout, these = self.layout, self._these_jobs(queue, self.spellings(target.id for target in targets))
        if action in (Action.REMOVE, Action.CLEAN) and layout.schema.has("queue", "retained_count"):
            # pg-boss caches a count of old finished jobs. As it does, we let a deletion stand if that is locked.
            queues = layout.table("queue")
            text = f"""
                WITH free AS (SELECT retained_on FROM {queues}
                WHERE name = {bound(queue)} FOR NO KEY UPDATE SKIP LOCKED),
                gone AS (SELECT count(*) AS jobs FROM {layout.table("job")}, free
                         WHERE {these} AND state IN ('completed', 'cancelled') AND completed_on <= retained_on)
                UPDATE {queues} SET retained_count = retained_count - least(jobs, retained_count),
                                    total_count = total_count - least(jobs, total_count)
                FROM gone WHERE name = {bound(queue)} AND jobs > 0
            """
            await transaction.rows("update the queue's counts", text)
        text = f"{statements.change(layout, action, these)} RETURNING true"
        require_all(len(await transaction.rows(f"{action} the jobs", text)), targets)
        if action is Action.PROMOTE:
            await self._wake_workers(transaction, queue)

    def change_for(self, queue: str, recovery: Recovery) -> JobChange:
        return recoveries.change_for(self.layout, queue, recovery)

    async def plan_add(self, transaction: Transaction, queue: str, job: NewJob) -> Change:
        layout, policy = self.layout, (await self._settings(transaction, queue))["policy"]
        if policy == "key_strict_fifo":
            raise RefusedError("Every job in a key_strict_fifo queue needs a singletonKey. Send it with boss.send().")
        text = f"""
            SELECT true FROM {layout.table("job")} WHERE name = {bound(queue)} AND policy = {bound(policy)}
            AND {_RIVALS.get(policy)} AND coalesce(singleton_key, '') = '' LIMIT 1
        """
        is_discarded = policy in _RIVALS and bool(await transaction.rows("the queue's jobs", text))
        notes = ["pg-boss's jobs have no name, so name is ignored."] * bool(job.name) + [_DISCARDED] * is_discarded
        inherited = statements.INHERITED + (", heartbeat_seconds" if layout.has_heartbeats else "")
        data = "NULL" if job.data is None else bound(json.dumps(job.data, ensure_ascii=False))
        # pg-boss runs the highest priority first, and does not count the first run.
        insert = f"""
            INSERT INTO {layout.table("job")} (name, data, priority, retry_limit, start_after, keep_until, {inherited})
            SELECT name, {data}::jsonb, {-(job.priority or 0)},
                   {"retry_limit" if job.attempts is None else job.attempts - 1},
                   due, due + retention_seconds * interval '1s', {inherited}
            FROM {layout.table("queue")}, (SELECT now() + {job.delay_ms} * interval '1ms' AS due) AS delay
            WHERE name = {bound(queue)} ON CONFLICT DO NOTHING RETURNING id::text
        """

        async def carry_out(transaction: Transaction) -> Progress:
            if is_discarded or not (added := await transaction.rows("add the job", insert)):
                await self._settings(transaction, queue)
                return Progress(0, note=_DISCARDED)
            if not job.delay_ms:
                await self._wake_workers(transaction, queue)
            return Progress(1, job_id=added[0]["id"])

        return Change(int(not is_discarded), carry_out, notes=notes)

    async def plan_pause(self, transaction: Transaction, queue: str, *, paused: bool) -> Change:
        paused_on = (await self._settings(transaction, queue))["paused_on"]
        text = statements.set_paused(self.layout, bound(queue), paused=paused) + " RETURNING true"

        async def carry_out(transaction: Transaction) -> Progress:
            changed = await transaction.rows(f"{'pause' if paused else 'resume'} the queue", text)
            if not paused:
                await self._wake_workers(transaction, queue)
            return Progress(len(changed))

        return Change(
            int(paused != bool(paused_on)),
            carry_out,
            erases={"pausedAt": paused_on} if paused_on and not paused else {},
        )

    async def plan_unschedule(self, transaction: Transaction, removal: Unschedule) -> Change:
        queue, [scheduler_id] = removal.queue, removal.keys
        table, in_queue = self.layout.table("schedule"), f"name = {bound(queue)}"
        [key] = await unmasked(transaction, "key", f"FROM {table} WHERE {in_queue}", [scheduler_id])
        which = f"{in_queue} AND key = {bound(key)}"
        missing = NotFoundError(f'{prose.name(queue)} has no schedule "{prose.key(key)}". schedule_status lists them.')
        if not (
            rows := await transaction.rows("the schedule", f"SELECT key, cron, timezone FROM {table} WHERE {which}")
        ):
            raise missing

        which = " AND ".join([which, *statements.is_still_spare(self.layout, removal)])
        if not await transaction.rows("the schedule", f"SELECT true FROM {table} WHERE {which}"):
            raise RefusedError("It has another timetable by now, or one that was to be kept is gone. Diagnose again.")

        async def carry_out(transaction: Transaction) -> Progress:
            if not await transaction.rows(
                "remove the schedule", f"{statements.unschedule(self.layout, which)} RETURNING true"
            ):
                raise missing
            return Progress(1)

        return Change(1, carry_out, erases=rows[0])

    async def plan_obliterate(self, transaction: Transaction, queue: str, *, force: bool) -> Change:
        return await obliterate.plan(transaction, self.layout, await self._settings(transaction, queue), force=force)

    async def _settings(self, transaction: Transaction, queue: str) -> Row:
        if queue.startswith(INTERNAL_PREFIX):
            raise RefusedError(f"{prose.name(queue)} is pg-boss's own queue. Act on one of the application's.")
        text = (
            f"SELECT to_json(queue) AS settings FROM {self.layout.table('queue')} AS queue WHERE name = {bound(queue)}"
        )
        if not (rows := await transaction.rows("the queue", text)):
            raise NotFoundError(f"There is no queue {prose.name(queue)}. It may have been deleted.")
        return dict(rows[0]["settings"])

    async def _wake_workers(self, transaction: Transaction, queue: str) -> None:
        if text := statements.notification(self.layout, bound(queue)):
            await transaction.rows("wake the workers", text)


def _is_selected(selection: JobSelection) -> str:
    return f"state = '{selection.status}' AND {is_selected(selection, 'completed_on', job.MESSAGE)}"


def _refusal(action: Action, guards: Sequence[statements.Guard], row: Row) -> str | None:
    if row["broken_guard"] is None:
        return None
    can_be_resumed = action is Action.RETRY and row["state"] == "cancelled"
    way_out = " The application can bring it back with boss.resume()." if can_be_resumed else ""
    return guards[int(row["broken_guard"]) - 1].refusal.format(state=row["state"]) + way_out


def _note(action: Action, row: Row) -> str | None:
    match action:
        case Action.RETRY if row["has_dead_letter"]:
            return "The failure was copied to a dead-letter queue. If that copy is handled too, the work runs twice."
        case Action.PROMOTE if row["blocked"]:
            return "It still waits for the jobs that it depends on."
        case Action.CANCEL:
            notes = ["A handler that is already running is not stopped."] if row["state"] == "active" else []
            if row["is_awaited"]:
                notes.append("The jobs that wait for it stay blocked until it is resumed and completes.")
            return " ".join(notes) or None
    return None
