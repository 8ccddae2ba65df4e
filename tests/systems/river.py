"""A fixture of River: its schema, and the rows that its client writes. No Go code is run."""

import json
from pathlib import Path
from types import MappingProxyType

from queue_doctor.backends.river import River
from queue_doctor.db.sql import identifier
from tests.systems.driver import RATE_LIMIT, Driver
from tests.systems.driver import fill as fill

VERSIONS = ("migration-3-fixture", "fixture")
RESCUED = "Stuck job rescued by JobRescuer"
_BEFORE_MIGRATION_4 = """
    DROP TABLE river_queue;
    ALTER TABLE river_job DROP unique_key, DROP unique_states, ALTER args DROP NOT NULL;
    ALTER TABLE river_migration DROP line;
    DELETE FROM river_migration WHERE version > 3
"""


class RiverFixture(Driver):
    backend = River()
    abilities = frozenset({"errors", "backoff", "completions", "start_times", "rescues"})
    # The queue has no row in river_queue, while another is being served.
    accompanying = MappingProxyType({"queue-not-draining second": ("unknown-handler second",)})
    index = "river_job_unique_idx"
    fresh_columns = MappingProxyType({"id": "id + copy * 1000"})
    payload_columns = (("river_job", "args", "id"),)
    date_runs = """UPDATE river_job SET created_at = arrived, scheduled_at = arrived, attempted_at = started,
                       finalized_at = finished, attempt = starts, max_attempts = starts
                   FROM run WHERE id::text = run.job"""
    select_jobs = "SELECT id, state::text FROM river_job WHERE queue = %s"
    phases = MappingProxyType(
        dict.fromkeys(("available", "scheduled", "retryable", "pending"), "waiting")
        | {"running": "running", "completed": "completed", "discarded": "failed", "cancelled": "cancelled"}
    )
    is_paused = "EXISTS (SELECT FROM river_queue WHERE name = queue AND paused_at IS NOT NULL)"

    def install(self, is_new):
        if is_new:
            self.sql(f"CREATE SCHEMA IF NOT EXISTS {identifier(self.schema)}")
            self.sql(self.schema_sql())

    def schema_sql(self):
        return (Path(__file__).parent / "river.sql").read_text()

    def add(self, queue, count=1, *, task="", attempts=1, delay=0, metadata=None):
        rows = self.sql(
            """INSERT INTO river_job (queue, kind, args, max_attempts, state, scheduled_at, metadata)
               SELECT %s, %s, jsonb_build_object('n', n), %s, %s, now() + %s * interval '1 s', %s
               FROM generate_series(0, %s::int - 1) AS n RETURNING id""",
            *(queue, task or "send_order", attempts, "scheduled" if delay else "available", delay),
            *(json.dumps(metadata or {}), count),
        )
        return [row["id"] for row in rows]

    def serve(self, queue):
        """What a client does when it starts, and every ten minutes."""
        self.sql(
            "INSERT INTO river_queue (name) VALUES (%s) ON CONFLICT (name) DO UPDATE SET updated_at = now()", queue
        )

    def take(self, queue, count=None):
        """The leader's scheduler, and then a client's fetch."""
        self.serve(queue)
        self.sql(
            """UPDATE river_job SET state = 'available'
               WHERE queue = %s AND state IN ('scheduled', 'retryable') AND scheduled_at <= now()""",
            queue,
        )
        rows = self.sql(
            f"""UPDATE river_job SET state = 'running', attempt = attempt + 1, attempted_at = now(),
                                     attempted_by = attempted_by || 'web-2_2026_01_05T09_30_00_123456'::text
                WHERE id IN (SELECT id FROM river_job WHERE queue = %s AND state = 'available' AND scheduled_at <= now()
                             AND NOT {self.is_paused} ORDER BY priority, scheduled_at, id LIMIT %s) RETURNING id""",
            *(queue, count),
        )
        return sorted(row["id"] for row in rows)

    def work(self, queue):
        ids = self.take(queue)
        self.sql("UPDATE river_job SET state = 'completed', finalized_at = now() WHERE id = ANY (%s)", ids)
        return ids

    def fail_due(self, queue, message=RATE_LIMIT):
        ids = self.take(queue)
        self._record_error(ids, message, "attempted_at", "1 h")
        return ids

    def _record_error(self, ids, message, at, backoff):
        self.sql(
            f"""UPDATE river_job SET
                    errors = errors || jsonb_build_object('at', {at}, 'attempt', attempt, 'trace', '',
                                                          'error', replace(%s, '{{n}}', coalesce(args->>'n', ''))),
                    state = CASE WHEN attempt < max_attempts THEN 'retryable' ELSE 'discarded' END::river_job_state,
                    scheduled_at = CASE WHEN attempt < max_attempts THEN now() + %s::interval ELSE scheduled_at END,
                    finalized_at = CASE WHEN attempt >= max_attempts THEN now() END
                WHERE id = ANY (%s)""",
            *(message, backoff, ids),
        )

    def crash(self, queue, times):
        for _ in range(times):
            self._record_error(self.die_with(queue, 1, "61 min"), RESCUED, "now()", "0 s")

    def silence(self, queue, interval):
        self.move_times("river_queue", "created_at updated_at", [queue], interval, key="name")

    def elect(self):
        self.sql("DELETE FROM river_leader")
        self.sql("INSERT INTO river_leader VALUES ('default', 'web-1', now(), now() + interval '15 s')")

    def stall_maintenance(self):
        self.elect()
        self.move_times("river_leader", "elected_at expires_at", ["default"], "6 h", key="name")

    def resume_maintenance(self, finding):
        self.elect()

    def pile_up(self, queue):
        ticks = [self.add(queue, metadata={"periodic": True})[0] for _ in range(4)]
        for age, tick in zip((10, 8, 6, 4), ticks, strict=True):
            self.shift([tick], f"{age} min")
        return ticks

    def set_payloads(self, queue, expression):
        self.sql(f"UPDATE river_job SET args = {expression} WHERE queue = %s", queue)

    def shift(self, ids, interval):
        self.move_times("river_job", "created_at scheduled_at attempted_at finalized_at", ids, interval)
        self.sql(
            """UPDATE river_job SET errors = ARRAY(
                   SELECT error || jsonb_build_object('at', (error->>'at')::timestamptz - %s::interval)
                   FROM unnest(errors) AS error)
               WHERE id = ANY (%s) AND errors IS NOT NULL""",
            *(interval, [*ids]),
        )


class EarlyRiverFixture(RiverFixture):
    """Before 0.5: no pending state, no table of queues, and no unique keys."""

    is_paused = "false"

    def schema_sql(self):
        return super().schema_sql().replace("'pending', ", "") + _BEFORE_MIGRATION_4

    def serve(self, queue):
        """Its clients leave no record."""

    def silence(self, queue, interval):
        """Its clients leave no record."""


def install(lab, version, schema):
    return (RiverFixture if version == "fixture" else EarlyRiverFixture)(lab, schema)


DRIVERS = {"river": RiverFixture}
