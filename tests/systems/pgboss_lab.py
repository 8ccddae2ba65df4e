"""One pg-boss for all the tests of a file, each of which uses queues of its own."""

import pytest

from tests.support.servers import fresh_lab
from tests.systems.pgboss import PgBossDriver


@pytest.fixture(scope="module")
def installed(server_url, node):
    with fresh_lab(server_url, node) as lab:
        yield PgBossDriver(lab, "pgboss")


@pytest.fixture
def boss(installed):
    installed.clear()
    return installed


def send_due(boss, queue, count, ago):
    boss.add(queue, 0)
    boss.node.insert(queue, [{"data": {}}] * count)
    waiting = boss.sql(
        "SELECT id FROM job WHERE name = %s AND state = 'created' AND start_after > now() - interval '1 min'", queue
    )
    boss.shift([row["id"] for row in waiting], ago)
