"""What each schema version should have, and the steps that put back what is missing."""

from dataclasses import dataclass

from queue_doctor.backends.pgboss.expressions import KEY, is_ready
from queue_doctor.backends.pgboss.layout import SHARED_TABLE, VERIFIED_VERSIONS, Layout
from queue_doctor.db.sql import identifier
from queue_doctor.model.maintenance import Drift
from queue_doctor.model.report import Command

NEWEST = max(VERIFIED_VERSIONS)
_LAST_WITHOUT_BAM = 26

COLUMNS_SINCE = {
    "job.group_id": 27,
    "bam.status": 27,
    "warning.type": 29,
    "job.heartbeat_on": 30,
    "job.heartbeat_seconds": 30,
    "queue.heartbeat_seconds": 30,
    "job.blocked": 31,
    "job.blocking": 31,
    "job.pending_dependencies": 31,
    "job_dependency.parent_id": 31,
    "queue.notify": 32,
    "version.flow_on": 33,
    "job.source_name": 34,
    "queue.ready_history": 35,
    "version.reindex_on": 39,
    "queue.monitor_claim_on": 40,
    "schedule.kind": 41,
    "job.source_output": 43,
    "job.trace_context": 44,
    "instance.workers": 44,
    "job.upsert_by_key": 45,
    "queue.retained_count": 46,
    "schedule.sent_on": 47,
    "queue.paused_on": 48,
}
FUNCTIONS_SINCE = {"create_queue": 0, "delete_queue": 0, "job_table_format": 27, "job_table_run": 27, "job_now": 42}


@dataclass(frozen=True)
class JobIndex:
    definition: str
    since: int = 0
    until: int = NEWEST
    policy: str | None = None
    """A queue with a table of its own has only its own policy's indexes."""
    guards: str | None = None
    """For a unique index, what it enforces."""

    @property
    def is_built_in_background(self) -> bool:
        return self.since > _LAST_WITHOUT_BAM or not self.guards


_FIFO = "key_strict_fifo"


def _of_policy(policy: str, columns: str, states: str, since: int = 0) -> JobIndex:
    definition = f"(name, {columns}) WHERE {states} AND policy = '{policy}'"
    return JobIndex(definition, since, policy=policy, guards=f"the {policy} policy")


def job_indexes(layout: Layout) -> dict[str, JobIndex]:
    """By the end of the index's name."""
    ready = is_ready(layout)
    covering = "" if layout.schema.has("version", "flow_on") else " INCLUDE (priority, created_on, id)"
    return {
        "i1": _of_policy("short", KEY, "state = 'created'"),
        "i2": _of_policy("singleton", KEY, "state = 'active'"),
        "i3": _of_policy("stately", f"state, {KEY}", "state <= 'active'"),
        "i4": JobIndex(
            f"(name, singleton_on, {KEY}) WHERE state <> 'cancelled' AND singleton_on IS NOT NULL",
            guards="throttling (which schedules rely on)",
        ),
        "i5": JobIndex(f"(name, start_after){covering} WHERE {ready}", until=39),
        "i6": _of_policy("exclusive", KEY, "state <= 'active'", 26),
        "i7": JobIndex("(name, group_id) WHERE state = 'active' AND group_id IS NOT NULL", 27),
        "i8": _of_policy(_FIFO, "singleton_key", "state IN ('active', 'retry', 'failed')", 28),
        "i9": JobIndex("(name, id) WHERE blocking AND state = 'completed'", 33),
        "i10": JobIndex(
            f"(name, singleton_key, state DESC, created_on, id) INCLUDE (start_after) WHERE {ready} "
            f"AND policy = '{_FIFO}'",
            38,
            policy=_FIFO,
        ),
        "i11": JobIndex(f"(name, priority DESC, created_on, start_after) WHERE {ready}", 40),
        "i12": JobIndex("(source_root_id) WHERE source_root_id IS NOT NULL", 43),
        "i13": JobIndex("(name, singleton_key) WHERE state = 'created' AND upsert_by_key", 45, guards="upsert by key"),
        "i14": JobIndex(
            "(name, state, blocked, start_after) WHERE state IN ('created', 'retry', 'active', 'failed')", 46
        ),
        "i15": JobIndex("(name, created_on)", 46),
        "i16": JobIndex("(name, completed_on) WHERE completed_on IS NOT NULL", 46),
        "i17": JobIndex("(name, singleton_key, created_on) WHERE state < 'active' AND singleton_key IS NOT NULL", 46),
    }


def index_name(layout: Layout, table: str, suffix: str) -> str:
    return f"{'job' if table == SHARED_TABLE and _has_short_names(layout) else table}_{suffix}"


def split_index_name(layout: Layout, name: str) -> tuple[str, str]:
    table, _, suffix = name.rpartition("_")
    return SHARED_TABLE if table == "job" and _has_short_names(layout) else table, suffix


def _has_short_names(layout: Layout) -> bool:
    return not layout.schema.has("version", "bam_on")


_REPAIRS = {
    "migration_failed": "Remove the cause of the error, such as duplicate rows or a full disk. A process with "
    "`migrate` on then tries the migration again by itself.",
    "migration_pending": "Keep one process running with `migrate` on, and end any old transaction that it waits for.",
    "stranded_jobs": "Take a backup. Then make queue.table_name name the partition that holds the queue's jobs.",
    "missing": "Take a backup. Then create it as getConstructionPlans() of the pg-boss that you run prints it.",
    "version": "Take a backup. Then apply the steps that are missing, as pg-boss's getMigrationPlans() prints them.",
}


def repairs(layout: Layout, drift: Drift) -> list[Command]:
    indexes, commands = job_indexes(layout), []
    for name in drift.subject.split(", ") if drift.kind == "missing" else ():
        table, suffix = split_index_name(layout, name)
        if table.isidentifier() and (index := indexes.get(suffix)):
            duplicates = " If duplicates make it fail, cancel them, drop the invalid index and repeat."
            commands.append(
                Command(
                    step=f"Build {name} again, outside a transaction.{duplicates if index.guards else ''}",
                    sql=f"CREATE {'UNIQUE ' if index.guards else ''}INDEX CONCURRENTLY IF NOT EXISTS "
                    f"{identifier(name)} ON {layout.name_of(table)} {index.definition};",
                )
            )
    return commands or [Command(step=_REPAIRS[drift.kind])]
