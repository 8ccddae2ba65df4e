"""Queen MQ 1.x: a partitioned log, read by consumer groups through a broker. It has no row for each message."""

import asyncio
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import Capability, ReadPlan, Refusal
from queue_doctor.backends.declaration import System
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.queen import dead_letters, proofs, remedies, settings
from queue_doctor.backends.queen.layout import OPTIONAL_COLUMNS, gap_in
from queue_doctor.backends.queen.log import LOG
from queue_doctor.backends.queen.settings import TIMERS
from queue_doctor.backends.queen.spools import read_spools
from queue_doctor.backends.reader.installation import Installation
from queue_doctor.db.catalog import Schema
from queue_doctor.db.reader import Reader
from queue_doctor.model.backlog import Timers
from queue_doctor.model.failures import Failures
from queue_doctor.model.keys import HeldKeys
from queue_doctor.model.maintenance import Drifts, Maintenance, Spools
from queue_doctor.model.queues import ActiveJobs
from queue_doctor.model.snapshot import Sections
from queue_doctor.model.storage import BulkyJobs, Leftovers
from queue_doctor.model.traffic import Traffic
from queue_doctor.text import prose

_ROW_TABLES = ("messages", "partition_consumers")
_DEVELOPMENT_TABLES = ("log_queues", "seg_queues", "seg_partitions", "seg_segments", "seg_consumers")
_SIGNATURES = {
    "queues": ("lease_time", "delayed_processing", "completed_retention_seconds"),
    "log_partitions": ("queue_id", "last_offset", "log_start"),
    "partition_consumers": ("consumer_group", "last_consumed_id", "lease_expires_at"),
}
_CUTOVER = "Move to 1.x by a cutover to a fresh database: Queen does not migrate a schema."


class QueenInstallation(Installation):
    async def read_sections(self, reader: Reader, plan: ReadPlan) -> Sections:
        if not plan.wants(Spools):
            return await super().read_sections(reader, plan)
        sections, spools = await asyncio.gather(super().read_sections(reader, plan), read_spools(plan.broker_urls))
        return {**sections, Spools: spools}


class Queen(Backend):
    name = "queen"
    title = "Queen MQ"
    usual_schema = "queen"
    installation = QueenInstallation
    required_columns = MappingProxyType(
        {
            "queues": "id tenant_id name namespace task lease_time retry_limit delayed_processing window_buffer "
            "retention_enabled retention_seconds completed_retention_seconds max_wait_time_seconds",
            "log_partitions": "id queue_id last_offset log_start last_write_at",
            "log_segments": "partition_id base_offset created_at",
            "log_consumers": "partition_id consumer_group committed batch_end lease_expires_at lease_acquired_at",
            "log_dlq": "id partition_id consumer_group offset transaction_id error failed_at",
            "system_state": "key value updated_at",
        }
    )
    optional_columns = OPTIONAL_COLUMNS
    ungranted_columns = MappingProxyType(dict.fromkeys((*_ROW_TABLES, *_DEVELOPMENT_TABLES), ""))
    job_table = "log_consumers"
    payload_columns = ("blob", "payload")
    gaps = MappingProxyType(
        {
            Failures: "Queen stores no error until a message is dead-lettered, which dead-letter-unattended covers.",
            ActiveJobs: "Queen leases partitions, not jobs, and the next pop takes over an expired lease. "
            "A group that has stopped is found by queue-not-draining.",
            HeldKeys: "A partition that is held up shows only as its group's lag, which queue-not-draining covers.",
            Traffic: "Queen keeps no time of an acknowledgement, so two readings of the lag are compared instead.",
            BulkyJobs: "Queen compresses many messages into one segment, so no single one can be measured.",
            Leftovers: "Consuming deletes nothing in a log. retention-off and retention-pinned cover its growth.",
            Drifts: "Queen records no version or migrations to hold its schema against.",
        }
    )
    limitations = (
        "Not verified against a broker: the tables, the metrics and the recovery calls follow Queen's source.",
        "Messages are compressed and have no state. Waiting means unread by the slowest group, and failed means "
        "dead-lettered, once per group.",
        "A group's lag leaves out partitions that it has never polled, unless they were made after it subscribed to "
        "the whole queue. Others that no group has polled count apart.",
        "No time of the last acknowledgement is kept, so a group that takes no leases (autoAck) and is behind looks "
        "stopped until a service has two readings of it.",
        "With delayedProcessing, a partition's unread messages all count as due once the first of them is.",
    )
    why_no_actions = "Queen is changed through its broker, not its tables. A finding's recovery gives the call to make."
    verified_against = "a fixture written from a description of the 1.x tables; not verified against a broker"

    def __init__(self) -> None:
        super().__init__()
        self.sections.append(Spools)

    def looks_like(self, schema: Schema) -> bool:
        """Strict enough to pass over an application's own `queues` and `messages`."""
        return any(all(schema.has(table, column) for column in columns) for table, columns in _SIGNATURES.items())

    def old_layout(self, schema: Schema) -> Refusal | None:
        """No release records its version, so only the shape tells them apart."""
        # These builds kept the tables of 0.15 beside their own, so they are looked for first.
        if found := [table for table in _DEVELOPMENT_TABLES if table in schema.tables]:
            what = f"a pre-1.0 development build of Queen (it has {prose.listing(found)})"
            return Refusal("Queen pre-1.0 development build", f"{what}, which is not supported. {_CUTOVER}")
        if all(table in schema.tables for table in _ROW_TABLES):
            what = "Queen 0.15, or another release that keeps a row per message"
            return Refusal("Queen 0.15", f"{what}, which is not supported. {_CUTOVER}")
        return None

    def describe(self, schema: Schema) -> System:
        layout = SchemaLayout(schema)

        def capability(name: str, table: str, if_so: str) -> Capability:
            gap = gap_in(layout, table)
            return Capability(name, gap is None, gap.reason if gap else if_so)

        return System(
            dialect="Queen 1.x",
            capabilities=(
                capability("timers", "log_timers", "Overdue timers are found."),
                capability("sweepTracking", "maintenance_leases", "A retention sweep that has stopped is found."),
                capability(
                    "retainedBytes", "stats", "Findings about retention give the size that the broker measured."
                ),
            ),
            gaps={Timers: gap_in(layout, "log_timers"), Maintenance: gap_in(layout, "maintenance_leases")},
            # The cheap reads go first, so that a huge log cannot use up the time of a switch that was left on.
            extras=(*settings.FACTS, LOG, *dead_letters.FACTS, TIMERS),
            commands=remedies.commands_for,
            proofs=proofs.query_for,
        )
