"""Runs the statement that a recovery step prints, on one locked and recorded batch of its rows at a time."""

from collections import defaultdict
from collections.abc import Sequence

from pydantic import JsonValue

from queue_doctor.actions import on_jobs
from queue_doctor.actions.outcome import Outcome
from queue_doctor.actions.session import Session
from queue_doctor.backends.job_change import JobChange
from queue_doctor.backends.reader.fact import error_of
from queue_doctor.db.sql import bound
from queue_doctor.db.transaction import Transaction, for_update
from queue_doctor.model.changes import JobRef, JobSelection, Target
from queue_doctor.model.errors import BatchError, ForbiddenError

MOST_ROWS = 10_000
_PASSED_OVER = "The database passed it over. Another job may have its place under the queue's policy, or a trigger."


class RecoveryRun(on_jobs.JobRun):
    def __init__(self, session: Session, change: JobChange) -> None:
        super().__init__(session)
        self._change, self._is_indivisible = change, change.is_indivisible
        self._queue = session.request.queue
        """That of the batch in hand. A child, or a dead letter's original, is in a queue of its own."""

    async def run(self) -> Outcome:
        change, changed = self._change, self._change.changed
        most = None if change.is_indivisible else change.limit or MOST_ROWS + 1
        text = f"""
            SELECT {changed.queue} AS queue_name, {changed.id}::text AS row_id FROM {changed.table}
            WHERE {change.where} ORDER BY {change.order or changed.id} LIMIT {most or "ALL"}
        """
        async with self._session.connection.transaction(is_dry_run=True) as transaction:
            rows = await transaction.rows("find the jobs", text)
        by_queue: dict[str, list[str]] = defaultdict(list)
        for row in rows[: most and MOST_ROWS]:
            by_queue[row["queue_name"]].append(row["row_id"])
        if not all(map(self._request.caller.scope.match, by_queue)):
            raise ForbiddenError("It would change a job in a queue that this token may not touch.")
        for queue, ids in by_queue.items():
            self._queue, size = queue, len(ids) if change.is_indivisible else on_jobs.BATCH
            for start in range(0, len(ids), size):
                await self._batch(list(dict.fromkeys(ids[start : start + size])), None)
        # The caller named none of these: one that has moved on since it was found is simply no longer meant.
        self.outcome.not_found.clear()
        if most and len(rows) > MOST_ROWS:
            self.outcome.stopped_because = self.outcome.stopped_because or f"One call takes {MOST_ROWS:,} at most."
        return self.outcome

    def _and_among(self, ids: Sequence[str]) -> str:
        changed = self._change.changed
        listed = f"ARRAY(SELECT unnest({bound(list(ids))})::{changed.id_type.sql})"
        return f"\nAND {changed.queue} = {bound(self._queue)} AND {changed.id} = ANY ({listed})"

    async def _inspect(
        self, transaction: Transaction, ids: Sequence[str], only: JobSelection | None
    ) -> Sequence[Target]:
        change, changed = self._change, self._change.changed
        text = f"""
            SELECT {changed.id}::text AS row_id, ({changed.state})::text AS row_state, ({changed.error})::text AS error,
                   ({change.slot})::text AS slot, to_json({change.also_changes}) AS other
            FROM {changed.table} WHERE {change.where}{self._and_among(ids)}
            ORDER BY {changed.id} {for_update(transaction)}
        """
        return [
            Target(
                row["row_id"],
                row["row_state"],
                error=error_of(row),
                slot=None if row["slot"] is None else f"{self._queue}\0{row['slot']}",
                also_changes=[JobRef(*row["other"])] if row["other"] else (),
            )
            for row in await transaction.rows("lock the jobs", text)
        ]

    async def _apply(self, transaction: Transaction, targets: Sequence[Target]) -> None:
        change, among = self._change, self._and_among([target.id for target in targets])
        await transaction.rows("change the jobs", change.statement(among))
        unchanged = f"SELECT true FROM {change.changed.table} WHERE {change.where}{among} LIMIT 1"
        if await transaction.rows("check the jobs", unchanged):
            raise BatchError(_PASSED_OVER)

    def _intent(self, targets: Sequence[Target]) -> dict[str, JsonValue]:
        return {**super()._intent(targets), "queue": self._queue}
