"""Changes messages through the bus's own functions, where it has one."""

import json
from collections.abc import Sequence
from types import MappingProxyType

from queue_doctor.backends.cortex import expressions as message
from queue_doctor.backends.cortex import statements, targets
from queue_doctor.backends.cortex.privileges import PRIVILEGES
from queue_doctor.backends.cortex.targets import ARCHIVED, pair_of
from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.operator import (
    DELETION_BATCH,
    SAMPLE_JOBS,
    Change,
    Operator,
    Progress,
    require_all,
    walk_by_index,
)
from queue_doctor.backends.reader.fact import error_of
from queue_doctor.backends.reader.jobs import is_in
from queue_doctor.db.sql import bound, rows_as_json
from queue_doctor.db.transaction import Transaction, for_update
from queue_doctor.model.changes import Action, JobRef, JobSelection, NewJob, Target
from queue_doctor.model.errors import BadArgumentError, RefusedError
from queue_doctor.text import prose

_DLQ_STAYS = "The dead-letter queue is emptied but stays: without it, an older recover_timeouts() can fail everywhere."
_DLQ_GOES = "Its dead-letter queue goes with it."


class CortexOperator(Operator):
    privileges = PRIVILEGES
    cannot = MappingProxyType(
        {
            Action.CANCEL: "It has no cancelled state. archive_jobs stops a message and keeps its body.",
            Action.PROMOTE: "It never delays a message: each is due once it is sent or requeued.",
            Action.PAUSE: "It cannot pause a queue. Stop the queue's consumers.",
            Action.UNSCHEDULE: "It has no schedules. Stop whatever sends the messages.",
        }
    )

    id_type = IdType.UUID

    async def selected(self, transaction: Transaction, queue: str, selection: JobSelection) -> tuple[str, str]:
        table, where = targets.selected(await pair_of(transaction, self.layout, queue), selection)
        return "msg_id", f"FROM {self.layout.table(table)} WHERE {where}"

    async def inspect(
        self,
        transaction: Transaction,
        action: Action,
        queue: str,
        ids: Sequence[str],
        only: JobSelection | None,
        force: bool,
    ) -> Sequence[Target]:
        pair, left, found = await pair_of(transaction, self.layout, queue), self.spellings(ids), []
        goes_to = pair.home if action is Action.RETRY and pair.is_dlq else None
        # In this order, a message that is archived meanwhile is found in its new place.
        everywhere = [(table, is_in("queue_name", pair.names)) for table in ("messages", "archives")]
        for table, where in [targets.selected(pair, only)] if only else everywhere:
            text = f"""
                SELECT {targets.COLUMNS}, {message.IS_HELD} AS is_held, {message.has_copy(self.layout)} AS has_copy
                FROM {self.layout.table(table)} AS m WHERE msg_id = ANY ({self.id_array(left)}) AND {where}
                ORDER BY msg_id {for_update(transaction)}
            """
            for row in await transaction.rows("lock the messages", text):
                state, job_id = targets.state_of(row, table, pair), left.pop(row["id"])
                refusal = targets.refusal(action, pair, state, row, force=force)
                moved = [JobRef(goes_to, job_id)] if goes_to else []
                found.append(Target(job_id, state, error=error_of(row), refusal=refusal, also_changes=moved))
        return found

    async def apply(self, transaction: Transaction, action: Action, queue: str, targets: Sequence[Target]) -> None:
        """Retrying and archiving run the very statements that a finding prints."""
        layout, rows = self.layout, []
        live, archived = ([each.id for each in targets if (each.state == ARCHIVED) is flag] for flag in (False, True))
        is_listed = f"msg_id = ANY ({self.id_array(self.spellings(live))})"
        if action is Action.RETRY:
            dlq = (await pair_of(transaction, layout, queue)).dead_letters
            text = f"{statements.retry_listed(layout, dlq, is_listed).removesuffix(';')} RETURNING true AS done"
        elif action is Action.ARCHIVE:
            text = f"SELECT archive AS done FROM ({statements.archive(layout, is_listed).removesuffix(';')}) AS moved"
        else:
            # The function needs the row's own queue, which for a dead letter may not be the one that was asked for.
            text = (
                f"SELECT {layout.name_of('delete')}(queue_name, msg_id) AS done FROM {layout.table('messages')} "
                f"WHERE {is_listed}"
            )
        if live:
            rows += await transaction.rows(f"{action} the messages", text)
        if archived:
            is_listed = f"msg_id = ANY ({self.id_array(self.spellings(archived))})"
            text = f"DELETE FROM {layout.table('archives')} WHERE {is_listed} RETURNING true AS done"
            rows += await transaction.rows("delete the archived messages", text)
        require_all(sum(row["done"] is True for row in rows), targets)

    async def plan_add(self, transaction: Transaction, queue: str, job: NewJob) -> Change:
        if job.delay_ms:
            raise BadArgumentError("The Cortex bus cannot delay a message. Leave out delay, or add it when it is due.")
        if (await pair_of(transaction, self.layout, queue)).is_dlq:
            raise BadArgumentError("That is a dead-letter queue, which recovery empties. Add it to the main queue.")
        # The bus runs the highest priority first.
        text = f"""
            SELECT {self.layout.name_of("send")}({bound(queue)},
                   {bound(json.dumps(job.data, ensure_ascii=False))}::jsonb,
                   {-(job.priority or 0)}, NULL::text,
                       {"NULL" if job.attempts is None else job.attempts}::int)::text AS id
        """

        async def send(transaction: Transaction) -> Progress:
            [row] = await transaction.rows("send the message", text)
            return Progress(1, job_id=row["id"])

        notes = {
            "The name was ignored: messages have none.": job.name,
            f"The bus runs the highest priority first, so it is stored as -{job.priority}.": job.priority,
            "If its attempts end in timeouts, the bus may allow one more than was asked for.": job.attempts,
        }
        return Change(1, send, notes=[note for note, applies in notes.items() if applies])

    async def plan_obliterate(self, transaction: Transaction, queue: str, *, force: bool) -> Change:
        """Deletes a queue with its dead letters and archives, in batches. The bus has no function for it."""
        pair, table = await pair_of(transaction, self.layout, queue), self.layout.table
        queues, in_queues, is_named = table("queues"), is_in("queue_name", pair.names), is_in("name", pair.names)
        sample = (
            f"SELECT {targets.COLUMNS} FROM {table('messages')} WHERE {in_queues} ORDER BY msg_id LIMIT {SAMPLE_JOBS}"
        )
        text = f"""
            SELECT count(*)::float8 AS messages, (count(*) FILTER (WHERE state = 'processing'))::float8 AS active,
                   (SELECT count(*)::float8 FROM {table("archives")} WHERE {in_queues}) AS archived,
                   to_json(ARRAY(SELECT name FROM {queues} WHERE {is_named} ORDER BY name)) AS queues,
                   EXISTS (SELECT FROM {queues} WHERE {is_in("parent_queue", pair.names)}
                       AND NOT {is_named}) AS is_parent,
                   {rows_as_json(sample)} AS sample
            FROM {table("messages")} WHERE {in_queues}
        """
        [found] = await transaction.rows("count the messages", text)
        counts = {key: int(found[key]) for key in ("messages", "active", "archived")}
        stays, others = pair.is_dlq and pair.home is not None, [name for name in found["queues"] if name != queue]
        after: dict[str, str] = {}

        def refuse(active: int) -> None:
            if active and not force:
                raise RefusedError(
                    f"Consumers hold {prose.plural(active, 'active message')} here. Stop them, or pass force."
                )

        async def delete(transaction: Transaction, name: str, limit: int) -> int:
            text = f"""
                DELETE FROM {table(name)} WHERE msg_id = ANY (ARRAY(
                    SELECT msg_id FROM {table(name)} WHERE {in_queues} AND {self.is_after("msg_id", after.get(name))}
                    ORDER BY msg_id LIMIT {limit} FOR UPDATE))
                RETURNING msg_id::text AS id, state
            """
            rows = await transaction.rows("delete the messages", text)
            refuse(sum(row["state"] == "processing" for row in rows if name == "messages"))
            after.update({name: max(row["id"] for row in rows)} if rows else {})
            return len(rows)

        async def delete_batch(transaction: Transaction) -> Progress:
            await walk_by_index(transaction)
            count = await delete(transaction, "messages", DELETION_BATCH)
            if count < DELETION_BATCH:
                count += await delete(transaction, "archives", DELETION_BATCH - count)
            if count == DELETION_BATCH or stays:
                return Progress(count, is_finished=count < DELETION_BATCH)
            # Deleting a queue takes its messages along unseen. So hold off senders, and look for any that came since.
            await transaction.rows(
                "lock the queue", f"SELECT name FROM {queues} WHERE {is_named} ORDER BY name FOR UPDATE"
            )
            after.clear()
            late = sum([await delete(transaction, name, DELETION_BATCH) for name in ("messages", "archives")])
            if late < DELETION_BATCH:
                await transaction.rows("delete the queue", f"DELETE FROM {queues} WHERE {is_named}")
            return Progress(count + late, is_finished=late < DELETION_BATCH)

        refuse(counts["active"])
        if found["is_parent"] and not stays:
            raise RefusedError("Another queue has this one as its parent_queue. Change that by hand first.")
        return Change(
            counts["messages"] + counts["archived"],
            delete_batch,
            sample=[
                Target(row["id"], targets.state_of(row, "messages", pair), error=error_of(row))
                for row in found["sample"]
            ],
            other_queues=others,
            erases={**counts, "queues": [] if stays else found["queues"]},
            notes=[_DLQ_STAYS if stays else _DLQ_GOES] if stays or others else [],
        )
