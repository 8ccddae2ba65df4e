"""The declaration for some of PGMQ's queues. A message has no state: that follows from `vt` and `read_ct`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from queue_doctor.backends.contract import Capability
from queue_doctor.backends.declaration import (
    NONE_KEPT,
    Columns,
    Listing,
    OldJobs,
    Phase,
    Recent,
    Rows,
    System,
    long_before,
)
from queue_doctor.backends.pgmq import facts, remedies
from queue_doctor.backends.pgmq.tables import ARCHIVE, COLUMNS, LIVE, QueueTables, archive_pages, union
from queue_doctor.backends.reader.fact import seconds_between
from queue_doctor.backends.reader.jobs import LARGE_BYTES
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import bound
from queue_doctor.model.runs import RunningTasks
from queue_doctor.model.snapshot import Cause, Unavailable
from queue_doctor.model.storage import BulkyJobs

_GRACE_SECONDS = 900
"""Nothing takes a message back but the next read, and consumers may be busy or be started every few minutes."""
_LATEST_ARCHIVED = 200
_NO_START = Unavailable(Cause.UNSUPPORTED, "This version of PGMQ does not record when a message was read.")
_NO_PAYLOAD = Unavailable(Cause.DENIED, "The role may not read the messages, so cannot measure them.", is_optional=True)


def declare(schema: Schema, queues: Sequence[QueueTables], optional_columns: Sequence[str]) -> System:
    stored = " ".join([COLUMNS, *optional_columns])
    is_dated, has_payload = "last_read_at" in optional_columns, "message" in optional_columns
    # read() hides a message for whole seconds, so a fraction shows that set_vt() has been called since.
    hidden_for = seconds_between("last_read_at", "vt")
    is_as_read = f"abs({hidden_for} - round({hidden_for})) < 0.0001" if is_dated else "vt < now() + interval '1 day'"
    # A consumer renews its claim by a little at a time, and puts a message off by more.
    in_flight = f"read_ct > 0 AND vt > now() AND (vt < now() + interval '15 min' OR {is_as_read}) IS TRUE"
    common = Columns(
        id="msg_id",
        queue="queue",
        serial="msg_id",
        attempts="read_ct",
        created_at="enqueued_at",
        started_at="last_read_at" if is_dated else None,
        payload="message" if has_payload else None,
        # Given a range, the planner expects few rows. Otherwise it may spend seconds compiling a look-up for each.
        may_be_large=f"pg_column_size(message) BETWEEN {LARGE_BYTES} AND {2**30}" if has_payload else None,
        options="headers" if "headers" in optional_columns else None,
        has_error="false",
    )
    live = replace(
        common,
        state=f"CASE WHEN {in_flight} THEN 'in_flight' WHEN vt > now() THEN 'delayed'\n"
        "  WHEN read_ct > 0 THEN 'unacknowledged' ELSE 'ready' END",
        due_at="vt",
        # The first read overwrites the time for which a message was sent.
        arrived_at="CASE read_ct WHEN 0 THEN greatest(enqueued_at, vt) ELSE enqueued_at END",
        waiting_since="greatest(enqueued_at, vt)",
        finished_at="NULL::timestamptz",
        has_failed="read_ct > 0",
        lease_ends_at="vt",
        lease_grace_seconds=str(_GRACE_SECONDS),
        # One that is hidden for over a month has been put aside.
        silent_starts=f"CASE WHEN vt < now() + interval '30 days' THEN read_ct - ({in_flight})::int END",
        more={"is_as_read": is_as_read},
    )
    archived = replace(
        common,
        state="'archived'",
        arrived_at="enqueued_at",
        finished_at="archived_at",
        has_failed="false",
        silent_starts="read_ct - 1",
        more={"is_as_read": "false"},
    )
    names = f"SELECT unnest({bound([queue.name for queue in queues])}) AS name"
    return System(
        dialect="PGMQ",
        capabilities=[
            Capability.of("read times", is_dated, "Waits and run times are known.", _NO_START.reason),
        ],
        gaps={
            **dict.fromkeys(facts.NO_FAILURES, Unavailable(Cause.UNSUPPORTED, facts.WHY_NO_FAILURES)),
            RunningTasks: None if is_dated else _NO_START,
            BulkyJobs: None if has_payload else _NO_PAYLOAD,
        },
        source=union(schema, queues, LIVE, stored),
        columns=live,
        rows={
            Phase.WAITING: Rows(f"NOT ({in_flight})"),
            Phase.RUNNING: Rows(in_flight),
            Phase.FAILED: NONE_KEPT,
            Phase.COMPLETED: Rows(
                "true",
                Recent(lambda since: f"archived_at >= {since}", "archived_at"),
                source=union(schema, queues, ARCHIVE, f"{stored} archived_at", is_sampled=True),
                columns=archived,
            ),
        },
        states={
            "ready": Listing(Phase.WAITING, "read_ct = 0 AND vt <= now()"),
            "in_flight": Listing(Phase.RUNNING),
            "unacknowledged": Listing(Phase.WAITING, "read_ct > 0 AND vt <= now()"),
            "archived": Listing(Phase.COMPLETED),
            "prioritized": Listing(Phase.WAITING, "false"),
        },
        is_indexed=False,
        finished_pages=sum(archive_pages(schema, queue) for queue in queues),
        queues=names,
        queue_names=names,
        kept_since=partial(_kept_since, union(schema, queues, ARCHIVE, "msg_id read_ct archived_at")),
        old_jobs=OldJobs(lambda now: f"archived_at < {long_before(now)}", Phase.COMPLETED),
        failures_show_workers=False,
        may_delete_successes=True,
        why_no_payload=None if has_payload else "the role may not read the column message",
        throughput_notes=(
            "Completed means archived, as a consumer may also do when it gives up. Deleted messages are not counted.",
            "A wait includes the delay with which a message was sent.",
        ),
        levers=remedies.LEVERS,
        extras=facts.facts_for([queue.name for queue in queues], is_dated=is_dated),
        proofs=remedies.query_for,
        commands=partial(remedies.commands_for, {queue.name: queue.stem for queue in queues}),
    )


def _kept_since(archives: str, queue: str) -> str:
    """Many consumers delete what succeeds, and archive only what they give up on. So an archive counts as a record of
    its queue's work if its latest ids lie close together, unless it is just a few that were put aside."""
    quartiles = [f"percentile_disc({share}) WITHIN GROUP (ORDER BY msg_id)" for share in (0.75, 0.25)]
    return f"""(
        SELECT CASE WHEN count(*) < {_LATEST_ARCHIVED} THEN min(archived_at) ELSE '-infinity' END
        FROM (SELECT * FROM {archives} WHERE job.queue = {queue} ORDER BY archived_at DESC LIMIT {_LATEST_ARCHIVED}) job
        HAVING {" - ".join(quartiles)} <= 2 * count(*)
           AND (bool_or(read_ct = 1) OR count(*) >= {facts.FEWEST_IN_A_STREAK}))"""
