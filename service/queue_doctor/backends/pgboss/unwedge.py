"""Recovery commands for a queue whose fetches fail, or pass a key over, although no job is stuck."""

from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.job_change import Changed, JobChange, has_id, step_for
from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss import statements
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.db.sql import literal
from queue_doctor.model.keys import HeldKey, Holder
from queue_doctor.model.recoveries import FreeKey
from queue_doctor.model.report import Command

_UPGRADE = "or upgrade to pg-boss 12.40, whose fetches look at the jobs themselves."


def command_for(layout: Layout, held: HeldKey) -> Command:
    if held.holder is Holder.CACHED:
        step = (
            "Correct queue.singletons_active. Workers read it again within a minute, by default. Only a supervisor "
            f"renews it, so keep one process running with `supervise` on, {_UPGRADE}"
        )
        return step_for(correct_cache(layout, held.queue), held.queue, FreeKey(holder_state=held.holder), step=step)
    if held.holder is Holder.BATCHED:
        return Command(
            step="Restart the queue's workers with `batchSize: 1`: no batch then holds two jobs. Larger batches are "
            "safe if no job is sent with an empty `singletonKey`, and under key_strict_fifo only from pg-boss 12.40."
        )
    cure = "run a supervisor, which tells workers of the singleton and stately keys in use,"
    if layout.has_archive:
        cure = "send busy keys to a queue of their own,"
    step = (
        "Raise the priority of the jobs with other keys, and have workers fetch one job at a time. To keep it from "
        f"happening again, {cure} {_UPGRADE}"
    )
    free = FreeKey(holder_state=Holder.BUSY, holder_id=held.holder_id)
    return step_for(overtake(layout, held.queue, held.holder_id or ""), held.queue, free, step=step)


def correct_cache(layout: Layout, queue: str) -> JobChange:
    in_use = (
        f"(\n  SELECT array_agg(singleton_key ORDER BY singleton_key) FROM {layout.name_of('job')}\n"
        f"  WHERE name = {literal(queue)} AND state = 'active' AND policy IN ('singleton', 'stately'))"
    )
    caches = Changed(layout.name_of("queue"), IdType.TEXT, "name", "'stale'", id="name", noun="cache of keys")
    where = f"name = {literal(queue)} AND singletons_active IS DISTINCT FROM {in_use}"
    return JobChange(
        caches, where, lambda also: f"UPDATE {caches.table} SET singletons_active = {in_use}\nWHERE {where}{also}"
    )


def overtake(layout: Layout, queue: str, holder_id: str) -> JobChange:
    """Puts the jobs with other keys ahead of those that wait for this running one."""
    jobs, waiting = layout.name_of("job"), f"name = {literal(queue)} AND state < 'active'"
    holder = f"name = {literal(queue)} AND {has_id(IdType.UUID, [holder_id])} AND state = 'active'"
    key = f"(SELECT {job.KEY} FROM {jobs} WHERE {holder})"
    # All of the others rise by the same amount, so that each key keeps its order.
    lead = (
        f"SELECT max(priority) FILTER (WHERE {job.KEY} = {key})\n"
        f"  - min(priority) FILTER (WHERE {job.KEY} <> {key}) + 1 AS lead FROM {jobs} WHERE {waiting}"
    )
    others = f"{waiting} AND {job.KEY} <> {key}"
    return JobChange(
        statements.changed_jobs(layout),
        f"{others} AND ({lead}) > 0",
        lambda also: (
            f"UPDATE {jobs} SET priority = priority + lead FROM ({lead}) AS gap\nWHERE {others} AND lead > 0{also}"
        ),
        is_indivisible=True,
    )
