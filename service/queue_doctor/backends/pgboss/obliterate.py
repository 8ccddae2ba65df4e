"""Empties a queue in batches, and then has pg-boss's own function delete it."""

from queue_doctor.backends.operator import DELETION_BATCH, SAMPLE_JOBS, Change, Progress
from queue_doctor.backends.pgboss import statements
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.db.sql import Row, bound, rows_as_json
from queue_doctor.db.transaction import Transaction
from queue_doctor.model.changes import Target
from queue_doctor.model.errors import RefusedError
from queue_doctor.text import prose

_STRANDED = "Jobs in other queues wait for jobs in this one, and stay blocked for good once it is gone."


async def plan(transaction: Transaction, layout: Layout, settings: Row, *, force: bool) -> Change:
    queue, table, jobs = bound(settings["name"]), settings["table_name"], layout.table("job")
    own = f"{jobs} AS job WHERE job.name = {queue}"
    schedules = f"SELECT key, cron, timezone FROM {layout.table('schedule')} WHERE name = {queue}"
    text = f"""
        SELECT {rows_as_json(f"SELECT state, count(*) AS jobs FROM {own} GROUP BY state")} AS states,
               {rows_as_json(f"SELECT id, state FROM {own} ORDER BY id LIMIT {SAMPLE_JOBS}")} AS sample,
               {rows_as_json(schedules)} AS schedules,
               to_json(ARRAY(SELECT event FROM {layout.name_of("subscription")} WHERE name = {queue})) AS events,
               EXISTS (SELECT FROM {own} AND {statements.is_awaited(layout, f" AND child_name <> {queue}")}) AS
                   is_awaited,
               EXISTS (SELECT FROM {layout.table("queue")} WHERE dead_letter = {queue})
                   OR EXISTS (SELECT FROM {jobs} WHERE dead_letter = {queue} AND name <> {queue}) AS takes_dead_letters,
               (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class
                WHERE oid = to_regclass({bound(layout.name_of(table))})) AS owns_table
    """
    [facts] = await transaction.rows("the queue's jobs", text)
    states: dict[str, int] = {row["state"]: row["jobs"] for row in facts["states"]}
    # All that would stop the last step is checked first, while the jobs are still there.
    if facts["takes_dead_letters"]:
        raise RefusedError("Another queue, or a job in one, has it as its dead-letter queue. Change or delete that.")
    if settings["partition"] and not facts["owns_table"]:
        raise RefusedError(
            "The queue has a table of its own, which only that table's owner can drop. Call boss.deleteQueue() from "
            f"the application, or make the write role the owner of {prose.name(settings['table_name'])}."
        )
    if states.get("active") and not force:
        raise RefusedError(f"It has {prose.plural(states['active'], 'active job')}. Let them finish, or pass force.")
    if facts["is_awaited"] and not force:
        raise RefusedError(f"{_STRANDED} Cancel or remove those first, or pass force.")
    notes = [_STRANDED] if facts["is_awaited"] else []
    if "active" in states:
        notes.append("Running handlers are not stopped.")
    after = ""

    async def delete_batch(transaction: Transaction) -> Progress:
        nonlocal after
        text = f"""
            DELETE FROM {jobs} WHERE name = {queue} AND id = ANY (ARRAY(
                SELECT id FROM {own} {after} AND ({force} OR state <> 'active')
                ORDER BY id LIMIT {DELETION_BATCH} FOR UPDATE))
            RETURNING id::text
        """
        deleted = [row["id"] for row in await transaction.rows("delete the jobs", text)]
        if deleted or after:
            # At the end, once more from the start, for the jobs that were sent or taken meanwhile.
            after = f"AND id > {bound(max(deleted))}::uuid" if deleted else ""
            return Progress(len(deleted), is_finished=False)
        if not force and await transaction.rows(
            "the queue's jobs", f"SELECT true FROM {own} AND state = 'active' LIMIT 1"
        ):
            raise RefusedError("A worker has taken a job meanwhile. Let it finish, or pass force.")
        await transaction.rows("take pg-boss's lock", statements.take_lock(layout, "delete-queue"))
        await transaction.rows("delete the queue", statements.delete_queue(layout, queue))
        if settings["partition"] and "bam" in layout.schema.tables:
            text = f"DELETE FROM {layout.name_of('bam')} WHERE table_name = {bound(table)} AND status <> 'completed'"
            await transaction.rows("call off the table's index builds", text)
        return Progress(0)

    return Change(
        sum(states.values()),
        delete_batch,
        sample=[Target(row["id"], row["state"]) for row in facts["sample"]],
        erases={"jobs": dict(states), "schedules": facts["schedules"], "events": facts["events"], "queue": settings},
        notes=notes,
    )
