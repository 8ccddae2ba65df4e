"""Recovery steps, in the bus's own terms. None calls `recover_timeouts()`, which acts on every queue and deletes."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from pydantic import JsonValue

from queue_doctor.backends.cortex import expressions as message
from queue_doctor.backends.cortex import statements
from queue_doctor.backends.cortex.expressions import DEAD_LETTER_HOURS, DLQ_SUFFIX, RECOVERY_GRACE_SECONDS
from queue_doctor.backends.cortex.facts import FUNCTIONS, StrandedMessages
from queue_doctor.backends.cortex.revision import Revision
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.error_groups import has_error
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.pasted import of_slice
from queue_doctor.db.sql import literal
from queue_doctor.model import remedies as do
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.report import Command, ToolCall
from queue_doctor.model.storage import LONG_KEPT
from queue_doctor.model.verdict import Risk

_NOT_A_STATE = "Do not set state = 'archived': it is not a state. Only archive() archives."
_RECOVERY_DESTROYS = (
    "Do not call recover_timeouts() without looking: it can destroy dead letters, if they were first sent over 6 hours "
    "ago or have timed out again."
)
_CURRENT_QUEUE = "Do not give archive() the main queue's name for a dead letter: it needs the one that ends in _dlq."
_STILL_DELIVERED = (
    "Do not take a dead letter for parked: read() hands it to the main queue's consumers whenever they are idle."
)
_ARCHIVING_TRAPS = (_NOT_A_STATE, _RECOVERY_DESTROYS)
_DELETE_BATCH = 10_000
_USUAL_TIMEOUT = timedelta(seconds=60)


def commands_for(installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    layout, revision = installed.layout, installed.found.get(Revision) or Revision()
    match remedy:
        case do.ReleaseStuck():
            return _release_stuck(layout, revision, remedy)
        case do.ParkJobs(queue, job_ids, as_of):
            return _park(layout, queue, job_ids, as_of)
        case do.CreateDeadLetterQueue(queue):
            return _create_dead_letter_queue(layout, revision, queue)
        case do.SaveDeadLetters(queue, as_of):
            return [_save_dead_letters(layout, queue, as_of)]
        case do.RedriveDeadLetters(queue, as_of):
            return _redrive(layout, queue, as_of)
        case do.DeleteLeftovers(queue, as_of):
            step = "Delete them in batches, repeating this until it deletes none. It keeps what our own steps archived."
            return [Command(step=step, sql=statements.delete_archived(layout, queue, as_of - LONG_KEPT, _DELETE_BATCH))]
        case do.RepairSchema(StrandedMessages() as stranded):
            return _free_stranded(layout, stranded)
        case do.RepairSchema(drift):
            step = f"Take a backup. Then create {drift.subject} again, from the queue.sql of the Cortex that you run."
            return [_reprieve(layout), Command(step=step, avoid=(_RECOVERY_DESTROYS,))]
        case do.RetryFailed():
            return [_retry_failed(installed, remedy)]
        case do.AddBackoff(_, seconds):
            step = f"The bus has no backoff. Have the consumer wait, say {seconds}s, before it reads after a failure."
            return [Command(step=step)]
    return ()


def _check_the_consumer(layout: SchemaLayout, queue: str) -> Command:
    return Command(
        step="Make sure that the consumer is dead, or stop it. Run this twice, a minute apart: if either time moves, "
        "something is still reading. If not, check the process too.",
        risk=Risk.NONE,
        sql=statements.signs_of_life(layout, queue),
    )


def _reprieve(layout: SchemaLayout) -> Command:
    return Command(
        step=f"Give {statements.REPRIEVE_HOURS} more hours to all that recover_timeouts() could delete, in any queue.",
        risk=Risk.REVERSIBLE,
        sql=statements.reprieve(layout),
    )


def _with_ids(job_ids: Sequence[str]) -> str:
    return f"msg_id IN ({', '.join(map(literal, job_ids))})"


def _archive_call(queue: str, job_ids: Sequence[str], **guards: JsonValue) -> ToolCall | None:
    arguments: dict[str, JsonValue] = {"queue": queue, "jobIds": [*job_ids], **guards}
    return ToolCall(name="archive_jobs", arguments=arguments) if job_ids else None


def _release_stuck(layout: SchemaLayout, revision: Revision, stuck: do.ReleaseStuck) -> Sequence[Command]:
    cutoff = stuck.as_of - timedelta(seconds=RECOVERY_GRACE_SECONDS)
    every = (
        f"queue_name = {literal(stuck.queue)} AND state = 'processing'\n"
        f"    AND {message.TIMES_OUT_AT} < {literal(cutoff)}"
    )
    one = f"{_with_ids(stuck.sample_ids[:1])} AND {every}"
    return [
        _check_the_consumer(layout, stuck.queue),
        Command(
            step="recover_timeouts() has stopped, or is failing. Before you get it going, see what it would delete.",
            risk=Risk.NONE,
            sql=statements.what_recovery_deletes(layout, revision),
            avoid=_ARCHIVING_TRAPS,
        ),
        _reprieve(layout),
        Command(
            step="Only if the work was done, or is no longer wanted: archive the oldest, which keeps its body. If it "
            "must still be done, skip this step and the next.",
            risk=Risk.REVERSIBLE,
            sql=statements.archive(layout, one),
            tool=_archive_call(stuck.queue, stuck.sample_ids[:1], timedOutBefore=cutoff.isoformat()),
        ),
        Command(step="Or archive them all.", risk=Risk.REVERSIBLE, sql=statements.archive(layout, every)),
        Command(
            step="If the work must still be done: force the oldest back to pending. It starts afresh.",
            sql=statements.force_to_pending(layout, one, stuck.queue),
        ),
        Command(
            step="Once that one has succeeded, force them all.",
            sql=statements.force_to_pending(layout, every, stuck.queue),
        ),
    ]


def _park(layout: SchemaLayout, queue: str, job_ids: Sequence[str], as_of: datetime) -> Sequence[Command]:
    # By id alone: a message may move to its dead-letter queue before this is pasted.
    listed = f"{_with_ids(job_ids)}\n    AND {message.IS_OUT_OF_RETRIES}"
    # A fixed consumer may be finishing it. If it were moved, that consumer's archive() would miss, and it would rerun.
    taken_by = literal(as_of + _USUAL_TIMEOUT)
    not_taken_since = f"(timeout_at > greatest(now(), {taken_by})) IS NOT TRUE"
    looping = f"queue_name = {literal(queue)} AND enqueued_at <= {literal(as_of)}\n    AND {message.IS_LOOPING}"
    return [
        Command(
            step="Archive the messages listed here, which keeps their bodies and ends the loop.",
            sql=statements.archive(layout, listed),
            # A looping message is often within its timeout.
            tool=_archive_call(queue, job_ids, force=True, onlyExhausted=True),
            avoid=(_STILL_DELIVERED, _CURRENT_QUEUE, *_ARCHIVING_TRAPS),
        ),
        Command(
            step="If there are more, archive all that are looping in this queue.",
            sql=statements.archive(layout, looping),
        ),
        Command(
            step="Instead of archiving, and only once the consumer is fixed: force the listed messages back to "
            "pending in their main queue, with all their retries. This leaves any that a consumer may be working on.",
            risk=Risk.RERUNS,
            sql=statements.force_to_pending(layout, f"{listed}\n    AND {not_taken_since}"),
        ),
    ]


def _create_dead_letter_queue(layout: SchemaLayout, revision: Revision, queue: str) -> Sequence[Command]:
    doomed = (
        f"queue_name = {literal(queue)} AND {message.IS_TIMED_OUT}\n"
        f"    AND {message.IS_EXHAUSTED} AND {message.IS_TOO_OLD_TO_KEEP}"
    )
    return [
        Command(
            step="See what recover_timeouts() will delete once it works.",
            risk=Risk.NONE,
            sql=statements.what_recovery_deletes(layout, revision),
            avoid=(_RECOVERY_DESTROYS,),
        ),
        Command(
            step="If that lists this queue, and their work is no longer wanted, archive those messages.",
            sql=statements.archive(layout, doomed),
        ),
        Command(
            step="Create its dead-letter queue. recover_timeouts() works again once no other queue has this fault, so "
            f"this also gives {statements.REPRIEVE_HOURS} more hours to all that it could delete, in every queue.",
            sql=statements.create_dead_letter_queue(layout, queue),
            avoid=("Do not create it with send(): that makes an ordinary queue, with is_dlq false.",),
        ),
    ]


def _was_dead(as_of: datetime) -> str:
    """One that has failed again since, in its dead-letter queue, no longer shows when it got there."""
    return (
        f"\n    AND CASE WHEN {message.HAS_FAILED_AS_DEAD_LETTER} THEN enqueued_at ELSE {message.FAILED_AT} END"
        f"\n      <= {literal(as_of)}"
    )


def _save_dead_letters(layout: SchemaLayout, queue: str, as_of: datetime) -> Command:
    return Command(
        step="If that cannot be done in time, move them to archives, which nothing prunes. Any that a consumer "
        f"holds now stay, with at least {statements.REPRIEVE_HOURS} more hours.",
        sql=statements.save_dead_letters(layout, queue, _was_dead(as_of)),
        avoid=(_RECOVERY_DESTROYS,),
    )


def _redrive(layout: SchemaLayout, queue: str, as_of: datetime) -> Sequence[Command]:
    return [
        Command(
            step="Send one back as a trial, as a new message with all its retries. If it succeeds, raise the LIMIT "
            "and repeat.",
            sql=statements.retry_oldest(layout, queue, _was_dead(as_of), 1),
            tool=ToolCall(
                name="retry_all_failed", arguments={"queue": queue, "failedBefore": as_of.isoformat(), "limit": 1}
            ),
            avoid=(_STILL_DELIVERED,),
        ),
        Command(
            step="If you moved them to archives, use this instead.",
            sql=statements.retry_saved(layout, queue, as_of),
        ),
    ]


def _free_stranded(layout: SchemaLayout, stranded: StrandedMessages) -> Sequence[Command]:
    where = f"state = {literal(stranded.subject)} AND coalesce(enqueued_at, '-infinity') <= {literal(stranded.as_of)}"
    return [
        Command(
            step="Find what sets this state, and have it call requeue() or archive() instead. list_jobs shows the "
            'messages, with the state "stray". The next two steps act on them in every queue.',
            risk=Risk.NONE,
        ),
        Command(
            step="Only if the work is no longer wanted: archive them, which keeps their bodies.",
            sql=statements.archive(layout, where),
            avoid=(_NOT_A_STATE,),
        ),
        Command(
            step="If the work must still be done: force them back to pending, as new messages with all their retries.",
            risk=Risk.RERUNS,
            sql=statements.force_to_pending(layout, where),
        ),
    ]


def _retry_failed(installed: Installed, retry: do.RetryFailed) -> Command:
    layout = installed.layout
    matches = has_error(retry.error, message.MESSAGE, searched="error") + of_slice(installed.system, retry, "msg_id")
    where = f"\n    AND visible_after >= {literal(retry.start)} AND visible_after < {literal(retry.end)} AND {matches}"
    return Command(
        sql=statements.retry_oldest(layout, retry.queue + DLQ_SUFFIX, where, retry.batch),
        avoid=(_STILL_DELIVERED, _RECOVERY_DESTROYS),
    )


def query_for(installed: Installed, proof: Proof) -> str | None:
    """The proofs of the bus's own facts. None prints a message's error or body."""
    layout = installed.layout
    if proof.topic is Topic.MAINTENANCE and proof.queue is None:
        return _what_blocks_recovery(layout)
    messages = layout.name_of("messages")
    queue, dlq = literal(proof.queue or ""), literal((proof.queue or "") + DLQ_SUFFIX)
    in_queue = f"FROM {messages} WHERE queue_name = {queue}"
    return {
        Topic.DEAD_LETTERS: "SELECT msg_id, state, visible_after AS failed_at,\n"
        f"  CASE WHEN is_dlq THEN enqueued_at + interval '{DEAD_LETTER_HOURS} hours' - now() END AS time_left\n"
        f"FROM {messages} JOIN {layout.name_of('queues')} ON name = queue_name\n"
        f"WHERE queue_name = {queue} AND {message.IS_LIVE} ORDER BY enqueued_at LIMIT 20;",
        Topic.MAINTENANCE: f"SELECT msg_id, timeout_at, EXISTS (SELECT FROM {layout.name_of('queues')} "
        f"WHERE name = {dlq}) "
        f"AS has_dlq\n{in_queue} AND state = 'processing' AND {message.IS_EXHAUSTED} LIMIT 20;",
        Topic.MIGRATIONS: "SELECT name || '()' AS what, (SELECT count(*) FROM pg_proc p JOIN pg_namespace n "
        f"ON n.oid = pronamespace\n  WHERE nspname = {literal(layout.schema.name)} AND proname = name) AS found\n"
        f"FROM unnest(ARRAY[{', '.join(map(literal, FUNCTIONS))}]) name\n"
        f"UNION ALL SELECT 'state ' || state, count(*) FROM {messages} WHERE {message.IS_STRANDED} GROUP BY state;",
    }.get(proof.topic)


def _what_blocks_recovery(layout: SchemaLayout) -> str:
    """For a caller who may not see the queue, so neither it nor its answer names one."""
    queues = layout.name_of("queues")
    return (
        "SELECT count(*) AS messages_blocking_recovery, min(timeout_at) AS blocked_since\n"
        f"FROM {layout.name_of('messages')} m WHERE {message.IS_TIMED_OUT} AND {message.IS_EXHAUSTED}\n"
        f"  AND NOT EXISTS (SELECT FROM {queues}\n"
        f"    WHERE name = queue_name || '{DLQ_SUFFIX}' OR name = queue_name AND is_dlq);"
    )
