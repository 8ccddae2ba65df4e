"""Writes the rows that a Queen broker would, for the demo and the tests. Ages are PostgreSQL intervals."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

import psycopg
from psycopg.rows import tuple_row
from psycopg.types.json import Jsonb

from queue_doctor.backends.queen.layout import Address
from queue_doctor.db.sql import identifier

_SCHEMA = Path(__file__).with_name("queen_schema.sql")


class QueenFixture:
    """Queues go by the names that a diagnosis gives them, and are made on first use, as a push makes them."""

    def __init__(self, connection: psycopg.Connection[Any], schema: str, *, is_new: bool = True) -> None:
        """Takes over the connection's search path."""
        self._cursor = connection.cursor(row_factory=tuple_row)
        self.sql(f"SET search_path = {identifier(schema)}")
        if is_new:
            self.sql(f"CREATE SCHEMA {identifier(schema)}; {_SCHEMA.read_text()}")

    def sql(self, text: str, *values: object) -> Any:
        """Returns the first value of the result, if it has one."""
        self._cursor.execute(text.encode(), values or None)
        row = self._cursor.fetchone() if self._cursor.description else None
        return row[0] if row else None

    def insert(self, table: str, row: Mapping[str, object]) -> None:
        columns, marks = ", ".join(map(identifier, row)), ", ".join(["%s"] * len(row))
        self.sql(f"INSERT INTO {table} ({columns}) VALUES ({marks})", *row.values())

    def ago(self, age: str | None) -> Any:
        return self.sql("SELECT now() - %s::interval", age)

    def queue(self, queue: str, **columns: object) -> Any:
        address = Address.of(queue)
        self.sql("INSERT INTO queues (tenant_id, name) VALUES (%s, %s) ON CONFLICT DO NOTHING", *address)
        queue_id = self.sql("SELECT id FROM queues WHERE tenant_id = %s AND name = %s", *address)
        for column, value in columns.items():
            self.sql(f"UPDATE queues SET {identifier(column)} = %s WHERE id = %s", value, queue_id)
        return queue_id

    def partition(self, queue: str, name: str = "Default") -> Any:
        key = (self.queue(queue), name)
        self.sql("INSERT INTO log_partitions (queue_id, name) VALUES (%s, %s) ON CONFLICT DO NOTHING", *key)
        return self.sql("SELECT id FROM log_partitions WHERE queue_id = %s AND name = %s", *key)

    def push(self, queue: str, count: int, age: str = "0", partition: str = "Default") -> None:
        """Appends one segment."""
        self.sql(
            """WITH grown AS (
                   UPDATE log_partitions SET last_offset = last_offset + %s, last_write_at = now() - %s::interval
                   WHERE id = %s RETURNING *)
               INSERT INTO log_segments SELECT id, last_offset + 1 - %s, last_offset, last_write_at, '' FROM grown""",
            count,
            age,
            self.partition(queue, partition),
            count,
        )

    def consume(self, queue: str, group: str, age: str | None = "0", partition: str = "Default") -> None:
        """The group takes and acknowledges all that has been pushed so far. With no age, it takes no lease."""
        self.sql(
            """INSERT INTO log_consumers (partition_id, consumer_group, committed, lease_acquired_at)
               SELECT id, %s, last_offset, now() - %s::interval FROM log_partitions WHERE id = %s
               ON CONFLICT (partition_id, consumer_group) DO UPDATE
               SET committed = excluded.committed, lease_acquired_at = excluded.lease_acquired_at,
                   batch_end = NULL, worker_id = NULL, lease_expires_at = NULL""",
            group,
            age,
            self.partition(queue, partition),
        )

    def lease(self, queue: str, group: str, count: int, age: str = "0", partition: str = "Default") -> None:
        """The group takes its next messages, for the queue's lease time. Taking the same ones again is counted."""
        key = (self.partition(queue, partition), group)
        self.sql(
            "INSERT INTO log_consumers (partition_id, consumer_group) VALUES (%s, %s) ON CONFLICT DO NOTHING", *key
        )
        self.sql(
            """UPDATE log_consumers SET batch_end = committed + %s, worker_id = 'worker-1', lease_acquired_at = at,
                   lease_expires_at = at + lease_time * interval '1 second', attempt_offset = committed + 1,
                   attempt_count = CASE attempt_offset WHEN committed + 1 THEN attempt_count + 1 ELSE 1 END
               FROM queues, (SELECT now() - %s::interval AS at) AS taken
               WHERE queues.id = %s AND partition_id = %s AND consumer_group = %s""",
            count,
            age,
            self.queue(queue),
            *key,
        )

    def dead_letter(self, queue: str, group: str, count: int, error: str, age: str = "0") -> None:
        """`{n}` in the error counts up."""
        self.sql(
            """INSERT INTO log_dlq (partition_id, consumer_group, "offset", transaction_id, payload, error, failed_at)
               SELECT %s, %s, n, gen_random_uuid(), jsonb_build_object('n', n), replace(%s, '{n}', n::text),
                      now() - %s::interval
               FROM generate_series(0, %s - 1) AS n""",
            self.partition(queue),
            group,
            error,
            age,
            count,
        )

    def timer(self, queue: str, late_by: str, **columns: object) -> None:
        tenant, name = Address.of(queue)
        row = {"tenant_id": tenant, "queue": name, "timer_key": str(uuid4()), "deliver_at": self.ago(late_by)}
        self.insert("log_timers", {**row, "payload": b"{}", **columns})

    def switch(self, key: str, *, enabled: bool, age: str = "0") -> None:
        self.sql("DELETE FROM system_state WHERE key = %s", key)
        self.insert("system_state", {"key": key, "value": Jsonb({"enabled": enabled}), "updated_at": self.ago(age)})

    def sweep(self, age: str) -> None:
        """When the retention sweep last finished."""
        self.sql(
            """UPDATE maintenance_leases SET runs = runs + 1, last_start_at = at, last_end_at = at,
                   next_due_at = at + period_ms * interval '1 ms'
               FROM (SELECT now() - %s::interval AS at) AS ran WHERE task = 'retention'""",
            age,
        )
