"""How to read meaning out of a row of `messages`. Shared by the reads and by the SQL that we hand to users."""

from dataclasses import replace

from queue_doctor.backends.cortex import payloads
from queue_doctor.backends.declaration import Columns
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.fact import seconds_between
from queue_doctor.model.snapshot import HISTORY
from queue_doctor.triage.fingerprint import READ_CHARACTERS

DLQ_SUFFIX = "_dlq"
"""The functions find a queue's dead-letter queue by this alone. `is_dlq` decides only what recovery deletes."""
DEAD_LETTER_HOURS = 6
"""Counted from when a message was first sent."""
PENDING_HOURS = 1
"""After this long since it was sent, newer revisions dead-letter a pending message that has no retries left."""
RECOVERY_GRACE_SECONDS = 360
"""A job outside the database is meant to call `recover_timeouts()` every 5 minutes."""
PARKED_BY = "queue-doctor"
SAVED_BY = "queue-doctor:saved"
"""What our recovery commands put in `archived_by`, so that their rows never pass for completed work."""

# The check constraint allows four more states, which no function writes or reads.
IS_LIVE = "state IN ('pending', 'processing')"
# A row that someone set to completed is owed to nobody.
IS_STRANDED = "state IN ('visible', 'failed', 'dlq')"
IS_HELD = "(state = 'processing' AND timeout_at >= now())"
IS_TIMED_OUT = "state = 'processing' AND timeout_at < now()"
IS_EXHAUSTED = "retry_count >= max_retries"
IS_OUT_OF_RETRIES = f"{IS_LIVE} AND {IS_EXHAUSTED}"
IS_TOO_OLD_TO_KEEP = f"enqueued_at < now() - interval '{DEAD_LETTER_HOURS} hours'"
IS_COMPLETED = f"coalesce(archived_by, '') NOT IN ('{PARKED_BY}', '{SAVED_BY}')"

# Recovery never releases a row that was set to processing by hand, with no timeout.
LEASE_ENDS_AT = "coalesce(timeout_at, visible_after, enqueued_at, '-infinity')"
TIMES_OUT_AT = "coalesce(timeout_at, visible_after)"

# Every release sets visible_after to the time of the failure.
FAILED_AT = "coalesce(visible_after, enqueued_at, '-infinity')"

# A retry is not a new arrival.
ARRIVED_AT = "CASE WHEN retry_count > 0 THEN enqueued_at ELSE visible_after END"

# A requeue inside a dead-letter queue appends the bus's own words to the consumer's.
MESSAGE = f"left(regexp_replace(coalesce(error, ''), '. max retries .+ DLQ end-of-line$', ''), {READ_CHARACTERS})"

# What the bus writes when no consumer gave a reason: that the message was "moved", or "promoted", to its DLQ.
HAS_NO_REASON = "error LIKE '%max retries%ed to DLQ'"
HAS_FAILED_AS_DEAD_LETTER = "error LIKE '%DLQ end-of-line'"

_IS_NAMED_DLQ = f"right(queue_name, {len(DLQ_SUFFIX)}) = '{DLQ_SUFFIX}'"

# A normal life ends at max_retries + 1: timeouts use up the retries, and the last attempt is requeued. A dead letter
# that is being read proves nothing either, unless it never got an answer from a consumer, or has timed out again.
IS_LOOPING = (
    f"{IS_LIVE} AND {IS_EXHAUSTED}\n"
    f"    AND (retry_count - 1 > max_retries OR {HAS_FAILED_AS_DEAD_LETTER} OR state = 'processing' AND CASE\n"
    f"      WHEN {_IS_NAMED_DLQ} THEN timeout_at < now() OR retry_count > 0 AND {HAS_NO_REASON}\n"
    "      ELSE retry_count > max_retries END)"
)


def has_copy(layout: SchemaLayout) -> str:
    """Whether the message `m` is in archives too: its consumer finished it, and `archive()` then lost a race."""
    return f"EXISTS (SELECT FROM {layout.name_of('archives')} WHERE msg_id = m.msg_id)"


def with_queues(layout: SchemaLayout) -> str:
    """The messages, for FROM. Adds `is_dlq`, `is_dead`, and for a dead letter the queue that it `came_from`."""
    queues = layout.name_of("queues")
    return f"""{layout.name_of("messages")} AS job LEFT JOIN (
  SELECT own.name AS queue_name, own.is_dlq, source.name AS came_from,
    own.is_dlq IS TRUE OR right(own.name, {len(DLQ_SUFFIX)}) = '{DLQ_SUFFIX}' AS is_dead
  FROM {queues} AS own LEFT JOIN {queues} AS source ON source.name || '{DLQ_SUFFIX}' = own.name
) AS queue USING (queue_name)"""


def columns(layout: SchemaLayout, sees_bodies: bool) -> tuple[Columns, Columns]:
    """Those of `with_queues`, and those of `archives`."""
    own_dlq = f"(SELECT name FROM {layout.name_of('queues')} WHERE name = job.queue_name || '{DLQ_SUFFIX}')"
    common = Columns(
        id="msg_id",
        queue="queue_name",
        priority="priority",
        is_low_priority="priority < 0",
        attempts="coalesce(retry_count, 0) + (state = 'processing')::int",
        max_attempts="max_retries + 1::int8",
        created_at="enqueued_at",
        due_at="visible_after",
        arrived_at=ARRIVED_AT,
        failed_at="CASE WHEN visible_after <= now() THEN visible_after END",
        error=MESSAGE,
        whole_error="error",
        has_error="error IS NOT NULL",
        payload="body" if sees_bodies else None,
        headline=payloads.HEADLINE if sees_bodies else None,
    )
    live = replace(
        common,
        origin_queue=f"CASE WHEN {IS_LIVE} THEN came_from END",
        # The stored state misleads: a dead letter is `pending`, and an archived row stays `processing`.
        state=f"CASE WHEN NOT {IS_LIVE} THEN 'stray (' || state || ')' WHEN is_dead THEN 'dead_letter' ELSE state END",
        # read() never hands out a message without this time.
        due_at="coalesce(visible_after, 'infinity')",
        waiting_since="visible_after",
        finished_at=f"CASE WHEN is_dead THEN {FAILED_AT} END",
        is_dead_letter="is_dead",
        has_failed="retry_count > 0 AND NOT is_dead",
        error_bytes="pg_column_size(error)",
        lease_ends_at=LEASE_ENDS_AT,
        lease_grace_seconds=str(RECOVERY_GRACE_SECONDS),
        # A start that is still within its timeout has not ended, so it is not counted.
        silent_starts=f"CASE WHEN {IS_LOOPING}\n  THEN greatest(1, retry_count + (({IS_TIMED_OUT}) IS TRUE)::int) END",
        is_past_limit="true",
        will_run_again="true",
        dead_letter=f"CASE WHEN is_dead THEN queue_name ELSE {own_dlq} END",
        more={
            "deleted_at": f"""CASE WHEN is_dlq THEN least(enqueued_at + interval '{DEAD_LETTER_HOURS} hours',
                                   CASE WHEN {IS_TIMED_OUT} AND {IS_EXHAUSTED} THEN timeout_at END) END""",
            "blocks_at": f"CASE WHEN {IS_EXHAUSTED} AND is_dlq IS NOT TRUE AND {own_dlq} IS NULL THEN timeout_at END",
        },
    )
    archived = replace(
        common,
        state="'archived'",
        finished_at="archived_at",
        has_failed="false",
        # Only a message that was archived before its timeout shows a usual wait. Others may have been cleaned up.
        waited_seconds=f"CASE WHEN archived_at BETWEEN now() - interval '{HISTORY.days} days' AND timeout_at "
        f"THEN {seconds_between('visible_after', 'archived_at')} END",
        dead_letter=own_dlq,
    )
    return live, archived
