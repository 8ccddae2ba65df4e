"""Finds a batch that is delivered again and again. An expired lease uses no retry, so Queen never gives up on it."""

from collections.abc import Sequence

from queue_doctor.backends.contract import ReadPlan
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.queen.layout import Address, queue_of
from queue_doctor.db.sql import Row, epoch, optional_time
from queue_doctor.model.queues import Redelivered, Redeliveries
from queue_doctor.model.snapshot import Cause, Unavailable

_COLUMNS = ("attempt_offset", "attempt_count", "batch_retry_count")
_SAMPLE_IDS = 10
_BATCH_ID = "p.id || ':' || c.attempt_offset"

# Neither a delivery that the consumer reported as failed, nor one that is still under way, ended without a result.
_UNANSWERED = "c.attempt_count - c.batch_retry_count - (c.lease_expires_at > now() IS TRUE)::int"


def _looping(layout: SchemaLayout) -> str:
    """For FROM, with its WHERE. Most acknowledgements leave the count as it was, so the offset must still be unread."""
    table = layout.name_of
    return (
        f"{table('log_consumers')} c JOIN {table('log_partitions')} p ON p.id = c.partition_id\n"
        f"JOIN {table('queues')} q ON q.id = p.queue_id\n"
        "WHERE c.attempt_count > 1\n"
        "  AND c.attempt_offset BETWEEN greatest(c.committed + 1, p.log_start) AND p.last_offset"
    )


def _is_counted(layout: SchemaLayout) -> bool:
    return all(layout.schema.has("log_consumers", column) for column in _COLUMNS)


def select(layout: SchemaLayout) -> str:
    if not _is_counted(layout):
        return "SELECT WHERE false"
    return f"""
        SELECT tenant, name, consumer_group, starts, was_handed_back, count(*) AS batches,
               {epoch("min(since)")} AS since, (array_agg(id ORDER BY since, id))[1:{_SAMPLE_IDS}] AS ids
        FROM (SELECT q.tenant_id::text AS tenant, q.name, c.consumer_group, {_UNANSWERED} AS starts,
                     c.lease_expires_at IS NULL AS was_handed_back, {_BATCH_ID} AS id,
                     (SELECT created_at FROM {layout.name_of("log_segments")}
                      WHERE partition_id = p.id AND base_offset <= c.attempt_offset
                      ORDER BY base_offset DESC LIMIT 1) AS since
              FROM {_looping(layout)} AND {_UNANSWERED} > 1) AS looping
        GROUP BY 1, 2, 3, 4, 5 ORDER BY starts DESC"""


def parse(layout: SchemaLayout, rows: Sequence[Row], plan: ReadPlan) -> Redeliveries | Unavailable:
    if not _is_counted(layout):
        return Unavailable(Cause.UNSUPPORTED, "This release of Queen does not count the deliveries of a batch.")
    groups = []
    for row in rows:
        since = optional_time(row["since"])
        # A consumer may hand a batch back for later, which uses no retry either. That is a fault only if it goes on.
        if row["was_handed_back"] and since and plan.now - since <= plan.long_wait:
            continue
        groups.append(
            Redelivered(
                queue=queue_of(row),
                count=row["batches"],
                most_starts=row["starts"],
                is_past_limit=False,
                is_still_queued=True,
                since=since,
                sample_ids=row["ids"],
                consumer_group=row["consumer_group"],
            )
        )
    return Redeliveries(groups)


def proof(layout: SchemaLayout, address: Address) -> str:
    return (
        f"SELECT c.consumer_group, {_BATCH_ID} AS id, c.attempt_count AS deliveries,\n"
        f"  {_UNANSWERED} AS silent_starts,\n"
        f"  c.batch_retry_count AS reported_failures, c.batch_end, c.lease_expires_at\nFROM {_looping(layout)}\n"
        f"  AND {address.matches('q')} ORDER BY deliveries DESC LIMIT 20;"
    )
