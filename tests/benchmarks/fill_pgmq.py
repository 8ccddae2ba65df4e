"""A week of PGMQ's messages, written in bulk into queues that its own functions made."""

from tests.benchmarks.bulk import payload
from tests.benchmarks.meter import settle
from tests.systems import pgmq

QUEUES = 20
STORM_QUEUE, STUCK_QUEUE = "queue-7", "queue-11"
_TABLES = [f'pgmq."{kind}_queue-{number}"' for kind in "qa" for number in range(QUEUES)]
EVERY_MESSAGE = f"({' UNION ALL '.join(f'SELECT message FROM {table}' for table in _TABLES)}) AS stored"


def fill(lab, jobs, queues=QUEUES):
    """In each queue 1% wait, and the rest are archived. One keeps failing, and one's consumer has died."""
    pgmq.install(lab, pgmq.VERSIONS[-1])
    each = jobs // queues
    for number in range(queues):
        lab.sql(f"""
            SELECT pgmq.create('queue-{number}');
            INSERT INTO pgmq."a_queue-{number}" (msg_id, read_ct, enqueued_at, last_read_at, archived_at, vt, message)
            SELECT n - {each}, 1 + (n % 51 = 0)::int, at - interval '2s', at - interval '1s', at, at + interval '29s',
                   {payload("jsonb")}
            FROM generate_series(1, {each}) AS n,
                 LATERAL (SELECT now() - interval '7 days' * (1 - n::float8 / {each}) AS at) AS finished;
            SELECT pgmq.send('queue-{number}', {payload("jsonb")}, 86400 * (n % 2))
            FROM generate_series(1, {max(2, each // 100)}) AS n""")
    lab.sql(f"""
        SELECT pgmq.send('{STORM_QUEUE}', {payload("jsonb")}) FROM generate_series(1, 2000) AS n;
        UPDATE pgmq."q_{STORM_QUEUE}" SET read_ct = 9, last_read_at = now() - interval '30s'
        WHERE vt < clock_timestamp();
        SELECT pgmq.read('{STUCK_QUEUE}', -7200, 5)""")
    settle(lab)
