"""Each system's job table filled in bulk, with a storm and some stuck jobs among a week of ordinary work."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.benchmarks import (
    fill_bullmq,
    fill_declared,
    fill_good_job,
    fill_graphile,
    fill_pgboss,
    fill_pgmq,
    fill_pgqueuer,
    fill_river,
    fill_solid_queue,
    fill_table,
)
from tests.support.lab import LATEST


@dataclass(frozen=True)
class Filled:
    fill: Callable
    """Takes a lab and a number of jobs."""
    table: str
    column: str
    """What a bare scan counts."""
    has_indexes: bool
    """Whether the library's own indexes find the unfinished and the recent jobs."""
    storm_queue: str = "queue-7"
    stuck_queue: str = "queue-11"
    pgboss: str = LATEST


def _pgboss(version):
    return Filled(fill_pgboss.fill, "pgboss.job", "output", version == LATEST, stuck_queue="queue-3", pgboss=version)


FILLED = {
    "pg-boss 12.40": _pgboss(LATEST),
    "BullMQ": Filled(fill_bullmq.fill, "bullmq.job", "return_value", True),
    "Procrastinate": Filled(fill_declared.procrastinate_jobs, "procrastinate_jobs", "args", True),
    "Oban": Filled(fill_declared.oban_jobs, "oban_jobs", "args", True),
    "River": Filled(fill_river.fill, "river_job", "args", True),
    "Solid Queue": Filled(fill_solid_queue.fill, "solid_queue_jobs", "arguments", True),
    "GoodJob": Filled(fill_good_job.fill, "good_jobs", "serialized_params", True),
    "PgQueuer": Filled(fill_pgqueuer.fill, "pgqueuer_log", "traceback", True),
    "PGMQ": Filled(fill_pgmq.fill, fill_pgmq.EVERY_MESSAGE, "message", True),
    "pg-boss 12.27": _pgboss("12.27.0"),
    "pg-boss 11": _pgboss("11.1.2"),
    "pg-boss 10": Filled(fill_pgboss.fill_with_archive, "pgboss.archive", "output", False, stuck_queue="queue-3"),
    "graphile-worker": Filled(fill_graphile.fill, fill_graphile.TABLE, "payload", False, "task-7", "task-11"),
    "A table with only its primary key": Filled(fill_table.with_primary_key, "jobs", "payload", False),
    "A table with a partial index": Filled(fill_table.with_partial_index, "jobs", "payload", False),
    "A table with the index that check prints": Filled(fill_table.with_helpful_index, "jobs", "payload", True),
}
