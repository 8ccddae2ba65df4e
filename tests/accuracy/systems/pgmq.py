"""PGMQ, with consumers that archive what succeeds, back off with set_vt, and archive what they give up on too."""

from tests.accuracy.model import Library
from tests.accuracy.scenes import NEIGHBOUR, QUEUE
from tests.accuracy.systems.system import System
from tests.systems import pgmq

_COLUMNS = "msg_id, read_ct, enqueued_at, last_read_at, vt, message"


def _rows(queue):
    values = f"""
        SELECT row_number() OVER (ORDER BY n) AS msg_id, starts AS read_ct, pg_temp.at(created) AS enqueued_at,
               pg_temp.at(started) AS last_read_at, pg_temp.at(ended) AS archived_at, state,
               pg_temp.at(CASE state WHEN 'waiting' THEN due ELSE started + expiry END) AS vt,
               payload::jsonb || jsonb_build_object('type', task) AS message
        FROM jobs JOIN queues USING (queue) WHERE queue = '{queue}'"""
    return f"""
        WITH sent AS ({values}), live AS (
            INSERT INTO pgmq."q_{queue}" ({_COLUMNS}) OVERRIDING SYSTEM VALUE
            SELECT {_COLUMNS} FROM sent WHERE state IN ('waiting', 'running'))
        INSERT INTO pgmq."a_{queue}" ({_COLUMNS}, archived_at)
        SELECT {_COLUMNS}, archived_at FROM sent WHERE state IN ('completed', 'failed') ORDER BY archived_at"""


class Pgmq(System):
    library = Library(retries_keep_their_place=True)
    tables = ", ".join(f'pgmq."{kind}_{queue}"' for kind in "qa" for queue in (QUEUE, NEIGHBOUR))
    rows = f"{_rows(QUEUE)}; {_rows(NEIGHBOUR)}"

    def install(self):
        driver = pgmq.install(self.lab, pgmq.VERSIONS[-1])
        for queue in (QUEUE, NEIGHBOUR):
            driver.create(queue)
