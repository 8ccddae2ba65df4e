"""Changes jobs through graphile-worker's own SQL functions."""

import json
from collections.abc import Sequence
from types import MappingProxyType

from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.graphile import expressions as job
from queue_doctor.backends.graphile import recoveries, statements
from queue_doctor.backends.graphile.expressions import NAMED_QUEUES, PAYLOADS
from queue_doctor.backends.graphile.privileges import PRIVILEGES, policy_grants
from queue_doctor.backends.job_change import JobChange
from queue_doctor.backends.operator import (
    DELETION_BATCH,
    SAMPLE_JOBS,
    Change,
    Operator,
    Progress,
    is_selected,
    require_all,
    walk_by_index,
)
from queue_doctor.backends.reader.fact import error_of
from queue_doctor.db.sql import Row, bound, rows_as_json
from queue_doctor.db.transaction import Transaction, for_update
from queue_doctor.model.changes import Action, JobSelection, NewJob, Target
from queue_doctor.model.errors import BadArgumentError, RefusedError
from queue_doctor.model.recoveries import Recovery
from queue_doctor.text import prose

_LARGEST_PRIORITY = 32_767
# A named queue's lock makes no difference to any action, so a blocked job is shown as waiting.
_COLUMNS = f"""
    id::text AS job_id, {job.state("false")} AS state, run_at > now() AS is_ahead,
    CASE WHEN last_error IS NOT NULL OR {job.IS_DEAD} THEN {job.MESSAGE} END AS error
"""
_IS_RUNNING = "A worker holds it. Wait for it to end, or if the worker is dead, release it as diagnose describes."
_WAS_CANCELLED = "It was cancelled. To bring it back, name it in retry_jobs."
_WAS_REPLACED = "A newer job seems to have taken over its job key. To run it all the same, name it in retry_jobs."
_BOTH_RUN = "a newer job seems to have taken over its job key. If so, both will have run."
_TASK_STAYS = "The task's name stays on record, since running workers know it by its id. A crontab can add jobs again."
_LOCKS_FREED = "The named queues of the active jobs are unlocked, so their next jobs can start while those still run."


class GraphileOperator(Operator):
    privileges = PRIVILEGES
    more_grants = staticmethod(policy_grants)
    cannot = MappingProxyType(
        {
            Action.ARCHIVE: "It has no archive. cancel_job stops a job and keeps its row.",
            Action.PAUSE: "It cannot pause a task. Stop its workers, or take the task out of their task list.",
            Action.UNSCHEDULE: "Its schedules are not in the database. Take the line out of the workers' crontab.",
        }
    )

    id_type = IdType.INTEGER

    def _of_task(self, task: str) -> str:
        return f"FROM {statements.of_task(self.layout.table, bound(task))}"

    async def selected(self, transaction: Transaction, queue: str, selection: JobSelection) -> tuple[str, str]:
        if selection.status == "completed":
            raise BadArgumentError(
                "graphile-worker deletes a job when it succeeds, so only failed ones can be cleaned."
            )
        return "id", f"{self._of_task(queue)} AND {_is_selected(selection)}"

    async def inspect(
        self,
        transaction: Transaction,
        action: Action,
        queue: str,
        ids: Sequence[str],
        only: JobSelection | None,
        force: bool,
    ) -> Sequence[Target]:
        spelt, fits = self.spellings(ids), _is_selected(only) if only else "true"
        if only and action is Action.CLEAN:
            fits += f" AND {statements.is_unchanged_from(bound(only.finished_before))}"
        text = f"""
            SELECT {_COLUMNS},
                   {statements.was_replaced(self.layout) if action is Action.RETRY else "false"} AS was_replaced
            {self._of_task(queue)} AND id = ANY ({self.id_array(spelt)}) AND {fits}
            ORDER BY id {for_update(transaction)}
        """
        return [
            Target(
                spelt[row["job_id"]],
                row["state"],
                error=error_of(row),
                refusal=_refusal(action, row, only),
                note=_note(action, row),
            )
            for row in await transaction.rows("lock the jobs", text)
        ]

    async def apply(self, transaction: Transaction, action: Action, queue: str, targets: Sequence[Target]) -> None:
        text = statements.change(self.layout, action, self.id_array(target.id for target in targets))
        require_all(len(await transaction.rows(f"{action} the jobs", text)), targets)

    def change_for(self, queue: str, recovery: Recovery) -> JobChange:
        return recoveries.change_for(self.layout, queue, recovery)

    async def plan_add(self, transaction: Transaction, queue: str, job: NewJob) -> Change:
        if (job.priority or 0) > _LARGEST_PRIORITY:
            raise BadArgumentError(f"graphile-worker's priorities go up to {_LARGEST_PRIORITY:,}.")
        # addJob() sends an empty object in place of null.
        payload = json.dumps({} if job.data is None else job.data, ensure_ascii=False, separators=(",", ":"))
        priority, attempts = ("NULL" if value is None else value for value in (job.priority, job.attempts))
        text = f"""
            SELECT id::text FROM {self.layout.name_of("add_job")}(
                identifier => {bound(queue)}, payload => {bound(payload)}::json, priority => {priority}::int,
                run_at => now() + {job.delay_ms} * interval '1 millisecond', max_attempts => {attempts}::int)
        """

        async def add(transaction: Transaction) -> Progress:
            [row] = await transaction.rows("add the job", text)
            return Progress(1, job_id=row["id"])

        return Change(1, add, notes=["The name was ignored: a job is known by its task."] if job.name else [])

    async def plan_obliterate(self, transaction: Transaction, queue: str, *, force: bool) -> Change:
        layout, own, jobs = self.layout, self._of_task(queue), self.layout.table("jobs")
        held = f"SELECT queue_name FROM {jobs} WHERE task_identifier = {bound(queue)} AND locked_at IS NOT NULL"
        text = f"""
            SELECT count(*)::float8 AS jobs, count(locked_at)::float8 AS active, coalesce(max(id), 0)::text AS last_id,
                   bool_or(locked_at IS NOT NULL AND job_queue_id IS NOT NULL) AS holds_locks,
                   {rows_as_json(f"SELECT {_COLUMNS} {own} ORDER BY id LIMIT {SAMPLE_JOBS}")} AS sample,
                   to_json(ARRAY(SELECT DISTINCT task_identifier FROM {jobs}
                                 WHERE task_identifier <> {bound(queue)} AND queue_name IN ({held}))) AS held_up
            {own}
        """
        [found], after = await transaction.rows("count the jobs", text), None

        def refuse(active: int) -> None:
            if active and not force:
                raise RefusedError(
                    f"Workers hold {prose.plural(active, 'active job')} of this task. Stop them, or pass force."
                )

        async def delete_batch(transaction: Transaction) -> Progress:
            nonlocal after
            await walk_by_index(transaction)
            # Jobs that are added later stay, or a busy producer would keep this going for ever.
            text = f"""
                SELECT id::text AS job_id, locked_at IS NOT NULL AS is_active {own} AND {self.is_after("id", after)}
                AND id <= {int(found["last_id"])} ORDER BY id LIMIT {DELETION_BATCH} FOR UPDATE
            """
            rows = await transaction.rows("lock the jobs", text)
            refuse(sum(row["is_active"] for row in rows))
            # complete_jobs passes over active jobs. And a worker frees a named queue only if it finds its job's row.
            text = f"""
                WITH gone AS (
                    DELETE FROM {layout.table(PAYLOADS)} WHERE id = ANY ({self.id_array(row["job_id"] for row in rows)})
                    RETURNING job_queue_id, locked_by)
                UPDATE {layout.table(NAMED_QUEUES)} AS named SET locked_at = NULL, locked_by = NULL
                FROM gone WHERE named.id = gone.job_queue_id AND named.locked_by = gone.locked_by
            """
            await transaction.rows("delete the jobs", text)
            after = rows[-1]["job_id"] if rows else after
            return Progress(len(rows), is_finished=len(rows) < DELETION_BATCH)

        refuse(int(found["active"]))
        return Change(
            int(found["jobs"]),
            delete_batch,
            sample=[Target(row["job_id"], row["state"], error=error_of(row)) for row in found["sample"]],
            other_queues=found["held_up"],
            erases={"jobs": int(found["jobs"]), "active": int(found["active"])},
            notes=[_TASK_STAYS, *([_LOCKS_FREED] if found["holds_locks"] else [])],
        )


def _is_selected(selection: JobSelection) -> str:
    return f"{job.IS_DEAD} AND {is_selected(selection, job.failed_at('attempts'), statements.WHOLE_ERROR)}"


def _refusal(action: Action, row: Row, only: JobSelection | None) -> str | None:
    state = row["state"]
    match action:
        # The library would go ahead once a lock is 4 hours old, and leave the job's named queue locked.
        case _ if state == "active":
            return _IS_RUNNING
        case Action.RETRY if state != "failed":
            return f"It is {state}, not failed.{' promote_job runs it now.' if row['is_ahead'] else ''}"
        case Action.RETRY if only and not only.reason_contains and row["error"] == job.FAILED_BY_HAND:
            return _WAS_CANCELLED
        case Action.RETRY if only and row["was_replaced"]:
            return _WAS_REPLACED
        case Action.CANCEL if state == "failed":
            return "It has already failed for good, and will not run. remove_job deletes it."
        case Action.PROMOTE if state == "failed":
            return "It has no attempts left. retry_job runs it again."
        case Action.PROMOTE if not row["is_ahead"]:
            return "It is already due. If it does not start, diagnose the queue."
    return None


def _note(action: Action, row: Row) -> str | None:
    if action is Action.CANCEL:
        return f'now counts as failed, with the error "{job.FAILED_BY_HAND}". retry_job brings it back.'
    return _BOTH_RUN if row["was_replaced"] else None
