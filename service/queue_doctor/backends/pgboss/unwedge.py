"""Recovery commands for a queue whose fetches fail, or pass a key over, although no job is stuck."""

from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.db.sql import literal
from queue_doctor.model.keys import HeldKey, Holder
from queue_doctor.model.report import Command

_UPGRADE = "or upgrade to pg-boss 12.40, whose fetches look at the jobs themselves."


def command_for(layout: Layout, held: HeldKey) -> Command:
    jobs, queue = layout.name_of("job"), literal(held.queue)
    if held.holder is Holder.CACHED:
        return Command(
            step="Correct queue.singletons_active. Workers read it again within a minute, by default. Only a "
            f"supervisor renews it, so keep one process running with `supervise` on, {_UPGRADE}",
            sql=f"UPDATE {layout.name_of('queue')} SET singletons_active = (\n"
            f"  SELECT array_agg(singleton_key) FROM {jobs}\n"
            f"  WHERE name = {queue} AND state = 'active' AND policy IN ('singleton', 'stately'))\n"
            f"WHERE name = {queue};",
        )
    holder = f"FROM {jobs} WHERE name = {queue} AND id = {literal(held.holder_id or '')}"
    if held.holder is Holder.BATCHED:
        return Command(
            step="Restart the queue's workers with `batchSize: 1`: no batch then holds two jobs. Larger batches are "
            "safe if no job is sent with an empty `singletonKey`, and under key_strict_fifo only from pg-boss 12.40."
        )
    waiting, key = f"name = {queue} AND state < 'active'", f"(SELECT {job.KEY} {holder} AND state = 'active')"
    # All of the others rise by the same amount, so that each key keeps its order.
    lead = (
        f"SELECT max(priority) FILTER (WHERE {job.KEY} = {key})\n"
        f"  - min(priority) FILTER (WHERE {job.KEY} <> {key}) + 1 AS lead FROM {jobs} WHERE {waiting}"
    )
    cure = "run a supervisor, which tells workers of the singleton and stately keys in use,"
    if layout.has_archive:
        cure = "send busy keys to a queue of their own,"
    return Command(
        step="Raise the priority of the jobs with other keys, and have workers fetch one job at a time. To keep it "
        f"from happening again, {cure} {_UPGRADE}",
        sql=f"UPDATE {jobs} SET priority = priority + lead FROM ({lead}) AS gap\n"
        f"WHERE {waiting} AND {job.KEY} <> {key} AND lead > 0;",
    )
