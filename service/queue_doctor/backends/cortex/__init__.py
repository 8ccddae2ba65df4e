"""The message bus of Hermes Cortex: three tables and some functions, unrelated to the pgmq extension."""

from functools import partial
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.cortex import expressions as message
from queue_doctor.backends.cortex import facts, payloads, remedies
from queue_doctor.backends.cortex.expressions import DLQ_SUFFIX
from queue_doctor.backends.cortex.operator import CortexOperator
from queue_doctor.backends.declaration import IdType, Listing, OldJobs, Phase, Rows, System
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.db.catalog import Schema
from queue_doctor.model.failures import LongFailures, NearExpiries
from queue_doctor.model.queues import Retention
from queue_doctor.model.snapshot import Cause, Unavailable
from queue_doctor.model.storage import BulkyJobs

_MESSAGE_COLUMNS = (
    "msg_id queue_name body priority state enqueued_at visible_after timeout_at retry_count max_retries error "
    "correlation_id version"
)
_NO_BODIES = Unavailable(Cause.DENIED, "The role may not read messages.body, so cannot measure it.", is_optional=True)


class Cortex(Backend):
    name = "cortex"
    title = "Cortex bus"
    usual_schema = "bus"
    operator = CortexOperator
    required_columns = MappingProxyType(
        {
            "queues": "name max_retries vt_default is_dlq parent_queue",
            "messages": _MESSAGE_COLUMNS,
            "archives": f"{_MESSAGE_COLUMNS} archived_at archived_by",
        }
    )
    job_table = "messages"
    payload_columns = ("body",)
    gaps = MappingProxyType(
        {
            LongFailures: "The bus does not record when a message was taken, so no run can be timed.",
            NearExpiries: "The bus does not record when a message was taken, so no run can be timed.",
            Retention: "The bus keeps failed messages only as dead letters, which dead-letter-unattended covers.",
        }
    )
    limitations = (
        "The bus records neither who took a message nor when. A message is stuck once it is 6 minutes past its "
        "timeout, since recover_timeouts() is meant to run every 5. Its runs are not recorded either.",
        "A message keeps only its latest error, and a timeout records none. Failures are counted once per message.",
        "A timeout and a requeue with no reason look the same.",
        "Attempts are a minimum: the timeout that sends a message to its dead-letter queue is not counted. Older "
        "revisions also release a timed-out dead letter uncounted, so that loop shows only while it is processing.",
        "A dead letter counts as failed in the queue that it came from, and as waiting in the one that holds it.",
        "Archived messages count as completed, though a clean-up by hand looks the same. Deleted ones leave no trace.",
        "Rows in a state that no function writes are never delivered, and are in no count. "
        'list_jobs shows them with the state "stray".',
        "Arrivals and completions are counted from archives, so a message that its consumer deletes is in neither.",
    )
    verified_against = "a fixture only, written from a description of the schema; not a running Cortex"

    def looks_like(self, schema: Schema) -> bool:
        """Strict enough to pass over an application's own `messages` and `queues`."""
        has = SchemaLayout(schema).has
        return has("queues", "vt_default is_dlq") or has("messages", "msg_id queue_name visible_after timeout_at")

    def describe(self, schema: Schema) -> System:
        layout = SchemaLayout(schema)
        queues, archives = layout.name_of("queues"), schema.tables["archives"]
        sees_bodies = not any("body" in table.hidden_columns for table in schema.tables.values())
        live, archived = message.columns(layout, sees_bodies)
        in_archives = partial(Rows, source=f"{layout.name_of('archives')} AS job", columns=archived)
        return System(
            dialect="Cortex bus",
            gaps={BulkyJobs: layout.refused("has_column_privilege") if sees_bodies else _NO_BODIES},
            source=message.with_queues(layout),
            columns=live,
            id_type=IdType.UUID,
            rows={
                Phase.WAITING: Rows("state = 'pending'"),
                Phase.RUNNING: Rows("state = 'processing'"),
                Phase.FAILED: Rows(f"is_dead AND {message.IS_LIVE}"),
                Phase.COMPLETED: in_archives(message.IS_COMPLETED),
                Phase.CANCELLED: in_archives(f"NOT {message.IS_COMPLETED}"),
            },
            states={
                "pending": Listing(Phase.WAITING),
                "prioritized": Listing(Phase.WAITING, "visible_after <= now() AND priority > 0"),
                "processing": Listing(Phase.RUNNING),
                "dead_letter": Listing(Phase.FAILED),
                "stray": Listing(None, f"NOT {message.IS_LIVE}"),
                "archived": Listing([Phase.COMPLETED, Phase.CANCELLED]),
            },
            is_indexed=False,
            finished_pages=0 if archives.is_view else archives.pages,
            queues=f"""
                SELECT name, vt_default AS expiry_seconds, max_retries AS retry_limit, 0 AS retry_delay_seconds,
                       false AS retry_backoff, false AS copies_dead_letters, is_dlq,
                       (SELECT name FROM {queues} WHERE name = own.name || '{DLQ_SUFFIX}') AS dead_letter
                FROM {queues} AS own
            """,
            kept_since=lambda _queue: "timestamptz '-infinity'",
            old_jobs=OldJobs(phase=Phase.COMPLETED),
            # A requeue with no reason and a timeout leave the same row.
            failures_show_workers=False,
            why_no_payload=None if sees_bodies else "the role may not read messages.body",
            read_payload=payloads.unwrapped,
            read_headline=payloads.headline,
            throughput_notes=(
                "Completed means archived, which a clean-up by hand also does.",
                "Failed counts the dead letters that are still there. Recovery deletes them 6 hours after they "
                "were first sent.",
                "The bus does not record when a message was taken, so waits and run times are unknown.",
            ),
            extras=facts.FACTS,
            commands=remedies.commands_for,
            proofs=remedies.query_for,
        )
