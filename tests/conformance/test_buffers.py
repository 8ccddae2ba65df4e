"""A ceiling on what the service's refresh reads, so that a statement which loses its index fails here."""

import asyncio
from datetime import timedelta

import psycopg
import pytest

from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.settings.load import load_settings
from tests.benchmarks.filled import FILLED, Filled
from tests.support.servers import fresh_lab
from tests.support.timeouts import record_reads
from tests.systems import pgmq, queen
from tests.systems.driver import Driver

JOBS = 100_000
# In scans of the job table, or of a log's segments.
# At this size the storm's 2,000 jobs and the catalog weigh far more than at a million.
CEILINGS = {
    "pg-boss 12.40": 1.2,
    "pg-boss 12.27": 1.8,
    "pg-boss 10": 0.8,
    "BullMQ": 2.2,
    "Procrastinate": 5.3,
    "Oban": 0.6,
    "River": 0.7,
    "PgQueuer": 6,
    "graphile-worker": 3,
    "Queen": 0.5,
    "PGMQ": 1.2,
    "A table with only its primary key": 1.5,
    "A table with the index that check prints": 1,
    "Solid Queue": 1.8,
    "GoodJob": 0.4,
}
LOGS = {"Queen": Filled(queen.fill_in_bulk, "queen.log_segments", "blob", has_indexes=True)}


def buffers(connection, text, params=()):
    explain = f"EXPLAIN (ANALYZE, BUFFERS, TIMING OFF, FORMAT JSON) {text}"
    [[plan]] = psycopg.RawCursor(connection).execute(explain.encode(), params).fetchone().values()
    return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]


@pytest.mark.parametrize("name", CEILINGS)
def test_a_steady_refresh_stays_under_its_ceiling_and_finds_what_the_first_did(server_url, node, monkeypatch, name):
    system, sent = (FILLED | LOGS)[name], record_reads(monkeypatch)
    driver = {"Queen": queen.QueenDriver, "PGMQ": pgmq.PgmqDriver}.get(name, Driver)

    async def refresh_twice():
        async with Doctor(load_settings(lab.environment(statement_timeout_ms=60_000, deadline_seconds=120))) as doctor:
            results = []
            for _ in range(2):
                sent.clear()
                [judged] = (await doctor.examine(timedelta(hours=24), in_background=True)).judgements
                assert judged.snapshot.failed_reads == []
                results.append({(sourced.rule, *sourced.problem.queues) for sourced in judged.problems})
            return results

    with fresh_lab(server_url, node, system.pgboss) as lab:
        system.fill(lab, JOBS)
        first, steady = asyncio.run(refresh_twice())
        owner, reader = lab.connect(), lab.connect(lab.url)
        reader.execute("SET jit = off; SET max_parallel_workers_per_gather = 0")
        scan = buffers(owner, f"SELECT count({system.column}) FROM {system.table}")
        reads = {query.purpose: 0 for query in sent}
        for query in sent:
            reads[query.purpose] += buffers(reader, query.text, query.params)
    assert steady == first >= {(driver.storm_rule, system.storm_queue), (driver.stuck_rule, system.stuck_queue)}
    assert sum(reads.values()) / scan <= CEILINGS[name], reads
