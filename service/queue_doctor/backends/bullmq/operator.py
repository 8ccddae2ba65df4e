"""Changes BullMQ's jobs and queues, through its own functions wherever there is one."""

import json
from collections.abc import Sequence
from types import MappingProxyType
from uuid import uuid4

from queue_doctor.backends.bullmq import obliterate, recoveries, statements, targets
from queue_doctor.backends.bullmq.expressions import NOW
from queue_doctor.backends.bullmq.privileges import PRIVILEGES, id_sequence_grants
from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.job_change import JobChange
from queue_doctor.backends.operator import Change, Operator, Progress, unmasked
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import Row, bound
from queue_doctor.db.transaction import Transaction, for_update
from queue_doctor.model.changes import Action, JobRef, JobSelection, NewJob, Target
from queue_doctor.model.errors import BadArgumentError, ContentionError, NotFoundError
from queue_doctor.model.recoveries import Recovery
from queue_doctor.model.remedies import Unschedule
from queue_doctor.text import prose

_OWN_ID = (
    "Its id is not a number, as this queue has no id sequence that the write role may use. If the queue numbers its "
    "jobs, run `queue-doctor grants --write` again."
)


class BullMqOperator(Operator):
    privileges = PRIVILEGES
    more_grants = staticmethod(id_sequence_grants)
    cannot = MappingProxyType(
        {
            Action.CANCEL: "BullMQ has no cancelled state. Use remove_job for a job that has not started.",
            Action.ARCHIVE: "BullMQ has no archive. Use remove_jobs or clean_queue.",
        }
    )

    id_type = IdType.TEXT

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        # By the time of the next batch, the last job's row has lost its finish time or is gone.
        self._finished_at: dict[str, int] = {}

    async def select(
        self, transaction: Transaction, queue: str, selection: JobSelection, after: str | None, limit: int
    ) -> Sequence[str]:
        """Follows the index of finish times, so a batch costs the same however many other jobs the queue has."""
        start = None if after is None else self._finished_at[after]
        is_later = "true" if after is None else f"(finished_at_ms > {start} OR id > {bound(after)})"
        text = f"""
            SELECT id, finished_at_ms::text AS finished_at FROM {self.layout.table("job")}
            WHERE queue = {bound(queue)} AND {targets.is_chosen(selection, start)} AND {is_later}
            ORDER BY finished_at_ms, id LIMIT {limit}
        """
        self._finished_at = {
            row["id"]: int(row["finished_at"]) for row in await transaction.rows("find the jobs", text)
        }
        return list(self._finished_at)

    async def true_ids(self, transaction: Transaction, queue: str, ids: Sequence[str]) -> Sequence[str]:
        return await unmasked(transaction, "id", f"FROM {self.layout.table('job')} WHERE queue = {bound(queue)}", ids)

    async def inspect(
        self,
        transaction: Transaction,
        action: Action,
        queue: str,
        ids: Sequence[str],
        only: JobSelection | None,
        force: bool,
    ) -> Sequence[Target]:
        return await targets.inspect(transaction, self.layout, action, queue, ids, only)

    async def apply(self, transaction: Transaction, action: Action, queue: str, targets: Sequence[Target]) -> None:
        """Goes through the jobs in the order given, which is the order in which they then run."""
        layout, below = self.layout, {other for target in targets for other in target.also_changes}
        ids = bound([target.id for target in targets if JobRef(queue, target.id) not in below])
        if action is Action.CLEAN:
            await transaction.rows("delete the jobs", statements.clean(layout, bound(queue), ids))
            return
        chosen = f"SELECT {bound(queue)} AS queue, unnest({ids}) AS id"
        text = {
            Action.RETRY: statements.retry(layout, chosen),
            Action.PROMOTE: f"SELECT {layout.name_of('promote')}(queue, id) = 0 AS is_done FROM ({chosen}) AS chosen",
            Action.REMOVE: f"SELECT {layout.name_of('remove')}(queue, id, true) > 0 AS is_done "
            f"FROM ({chosen}) AS chosen",
        }[action]
        if not all(row["is_done"] for row in await transaction.rows(f"{action} the jobs", text)):
            raise ContentionError(
                f"Could not {action} the jobs: BullMQ declined, as a job has just changed. Try again."
            )

    def change_for(self, queue: str, recovery: Recovery) -> JobChange:
        return recoveries.change_for(self.layout, queue, recovery)

    async def plan_add(self, transaction: Transaction, queue: str, job: NewJob) -> Change:
        # A sequence that this role made would be closed to the application, whose every add would then fail.
        own_id = None if (await self._id_sequence(transaction, queue))["can_use"] else f"queue-doctor-{uuid4()}"
        # Workers obey the options, not the columns. The library writes 0 attempts where none are asked for.
        given = {
            "attempts": job.attempts or 0,
            "delay": job.delay_ms or None,
            "priority": job.priority,
            "jobId": own_id,
        }
        options = json.dumps({key: value for key, value in given.items() if value is not None})
        text = f"""
            SELECT {self.layout.name_of("add_job")}({bound(queue)}, {bound(own_id or "")}, {bound(job.name or queue)},
                {bound(json.dumps(job.data))}::jsonb, {bound(options)}::jsonb, {job.priority or 0},
                    {job.delay_ms}::bigint,
                {NOW}, {job.attempts or 0}, NULL, NULL, NULL, NULL, NULL, false) AS id
        """

        async def carry_out(transaction: Transaction) -> Progress:
            [row] = await transaction.rows("add the job", text)
            return Progress(1, job_id=row["id"])

        notes = {
            "A BullMQ job must have a name, so it takes the queue's.": not job.name,
            _OWN_ID: own_id,
            "The queue is paused, so it waits for resume_queue.": await self._is_paused(transaction, queue),
        }
        return Change(1, carry_out, notes=[note for note, applies in notes.items() if applies])

    async def plan_pause(self, transaction: Transaction, queue: str, *, paused: bool) -> Change:
        count = int(await self._is_paused(transaction, queue) != paused)

        async def carry_out(transaction: Transaction) -> Progress:
            text = statements.set_paused(self.layout, bound(queue), paused=paused)
            await transaction.rows(f"{'pause' if paused else 'resume'} the queue", text)
            return Progress(count)

        return Change(count, carry_out)

    async def plan_unschedule(self, transaction: Transaction, removal: Unschedule) -> Change:
        if removal.in_favour_of or removal.expression is not None:
            raise BadArgumentError("Leave out ifCron and keptIds: they are for pg-boss.")
        queue, [scheduler_id] = removal.queue, removal.keys
        layout, lock = self.layout, for_update(transaction)
        in_queue = f"FROM {layout.table('scheduler')} WHERE queue = {bound(queue)}"
        [scheduler_id] = await unmasked(transaction, "scheduler_id", in_queue, [scheduler_id])
        text = f"""
            SELECT name, pattern, every_ms::float8 AS "everyMs", tz, next_run_ms::text AS next_run
            {in_queue} AND scheduler_id = {bound(scheduler_id)} {lock}
        """
        if not (found := await transaction.rows("lock the scheduler", text)):
            raise NotFoundError(
                f'{prose.name(queue)} has no scheduler "{prose.key(scheduler_id)}". schedule_status lists them.'
            )
        [scheduler] = found
        next_id = bound(f"repeat:{scheduler_id}:{scheduler.pop('next_run')}")
        text = (
            f"SELECT {targets.TARGET_COLUMNS} FROM {layout.table('job')} WHERE queue = {bound(queue)} "
            f"AND id = {next_id} {lock}"
        )
        upcoming = [targets.target_of(row) for row in await transaction.rows("lock its next job", text)]
        removed = [target for target in upcoming if target.state == "delayed"]

        async def carry_out(transaction: Transaction) -> Progress:
            text = f"SELECT {layout.name_of('remove_job_scheduler')}({bound(queue)}, {bound(scheduler_id)})::text"
            await transaction.rows("remove the scheduler", text)
            return Progress(1)

        notes = ["Its next job, which is delayed, is removed with it."] if removed else []
        notes += [
            "Its next job is already waiting, and will still run." for each in upcoming if each.state == "waiting"
        ]
        erases = {"schedulerId": scheduler_id, **scheduler, "jobIds": [target.id for target in removed]}
        return Change(1, carry_out, sample=removed, erases=erases, notes=notes)

    async def plan_obliterate(self, transaction: Transaction, queue: str, *, force: bool) -> Change:
        can_drop = (await self._id_sequence(transaction, queue))["can_drop"]
        return await obliterate.plan(transaction, self.layout, queue, force=force, can_drop_sequence=can_drop)

    async def _is_paused(self, transaction: Transaction, queue: str) -> bool:
        text = f"SELECT true WHERE {statements.is_paused(self.layout, bound(queue))}"
        return bool(await transaction.rows("the queue's settings", text))

    async def _id_sequence(self, transaction: Transaction, queue: str) -> Row:
        """BullMQ makes a queue's sequence of ids on first use, so it belongs to the application's role."""
        text = f"""
            SELECT has_sequence_privilege(pg_class.oid, 'USAGE') AS can_use,
                   pg_has_role(relowner, 'USAGE') OR pg_has_role(nspowner, 'USAGE') AS can_drop
            FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace ON pg_namespace.oid = relnamespace
            WHERE nspname = {bound(self.layout.schema.name)}
              AND relname = {self.layout.name_of("job_id_seq_name")}({bound(queue)})::name
        """
        return next(iter(await transaction.rows("the queue's id sequence", text)), {"can_use": False, "can_drop": True})
