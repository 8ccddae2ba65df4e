"""A week of pg-boss's work, written in bulk into the schema that the library made."""

from contextlib import contextmanager

from tests.benchmarks.meter import settle
from tests.systems.pgboss import ARCHIVING, install

STORM_QUEUE, STORM = "queue-7", 2000
STUCK_QUEUE, STUCK = "queue-3", 5
BACKLOG_QUEUE = "queue-11"
_FIRINGS = "__pgboss__send-it"
_EVERY_MINUTES = {1: "* * * * *", 5: "*/5 * * * *", 15: "*/15 * * * *", 60: "0 * * * *", 1440: "0 0 * * *"}
_SCHEDULES = [1] + [5] * 4 + [15] * 5 + [60] * 10 + [1440] * 10

_INSERT = """
    INSERT INTO pgboss.job (name, state, policy, data, output, retry_count, created_on, start_after, started_on,
                            completed_on, keep_until)
"""
_PAYLOAD = """('{"userId": ' || n || ', "requestId": "' || md5(n::text) || '", "template": "order-confirmation", '
               || '"email": "customer' || n || '@example.com", "locale": "en-GB"}')::jsonb"""
_EVERYDAY_ERROR = """(ARRAY[
    'connect ECONNRESET 10.0.' || n % 250 || '.7:443', 'Order ' || n || ' not found',
    'Request failed with status code 503', 'Cannot read properties of undefined (reading ''address'')',
    'Validation failed for request ' || md5(n::text) || ': email is required',
    'duplicate key value violates unique constraint "invoices_pkey"', 'socket hang up'])[1 + n % 7]"""
_STACK = (
    "\n    at OrderService.load (/app/dist/services/orders.js:118:19)"
    "\n    at process.processTicksAndRejections (node:internal/process/task_queues:105:5)"
    "\n    at async handler (/app/dist/workers/confirmation.js:42:22)"
    "\n    at async resolveWithinSeconds (file:///app/node_modules/pg-boss/dist/tools.js:38:18)"
    "\n    at async Worker.onFetch (file:///app/node_modules/pg-boss/dist/manager.js:214:32)"
    "\n    at async Worker.start (file:///app/node_modules/pg-boss/dist/worker.js:61:21)"
)


def _error(message):
    return f"jsonb_build_object('name', 'Error', 'message', {message}, 'stack', 'Error: ' || {message} || '{_STACK}')"


def _queue(queues):
    """A few queues are busy, and most are quiet."""
    return f"'queue-' || floor({queues} * (abs(hashint4(n) % 100000) / 1e5::float8) ^ 2)"


def fill(lab, rows=1_000_000, queues=100, *, failed_percent=2, message=_EVERYDAY_ERROR, over="7 days"):
    """The queues are `queue-0` and up. 1% of the jobs are unfinished, and the schedules' firings come on top."""
    boss = lab.start()
    boss.js(f"for (let n = 0; n < {queues}; n++) await boss.createQueue('queue-' + n)")
    boss.createQueue(_FIRINGS)
    for number, minutes in enumerate(_SCHEDULES):
        boss.schedule(f"queue-{queues - 1 - number}", _EVERY_MINUTES[minutes], {"everyMinutes": minutes})
    boss.kill()
    # The running jobs below would pass for those of this dead process.
    lab.sql("DO $$ BEGIN DELETE FROM pgboss.instance; EXCEPTION WHEN undefined_table THEN NULL; END $$")
    with _without_indexes(lab):
        lab.sql(_history(rows - rows // 100, queues, failed_percent, message, over))
        _add_firings(lab)
    settle(lab)
    add_present(lab, rows // 100, queues)


def fill_with_archive(lab, rows=1_000_000, queues=20):
    """The same for pg-boss 10, without schedules. What finished over 12 hours ago is in the archive."""
    boss = install(lab, ARCHIVING, "pgboss")
    boss.js(f"for (let n = 0; n < {queues}; n++) await boss.createQueue('queue-' + n)")
    boss.kill()
    history = _history(rows - rows // 100, queues, 2, _EVERYDAY_ERROR, "7 days")
    lab.sql(
        f"CREATE TEMP TABLE history (LIKE pgboss.job INCLUDING DEFAULTS); {history.replace('pgboss.job ', 'history ')}"
    )
    lab.sql("""
        INSERT INTO pgboss.archive SELECT *, completed_on + '12 h' FROM history
        WHERE completed_on < now() - interval '12 h';
        INSERT INTO pgboss.job SELECT * FROM history WHERE completed_on >= now() - interval '12 h';
        DROP TABLE history""")
    add_present(lab, rows // 100, queues, "UPDATE pgboss.version SET maintained_on = now()")


@contextmanager
def _without_indexes(lab):
    indexes = lab.sql("""
        SELECT indexrelid::regclass::text AS name, pg_get_indexdef(indexrelid) AS definition FROM pg_index
        WHERE indrelid = 'pgboss.job_common'::regclass AND NOT indisprimary""")
    lab.sql("ALTER TABLE pgboss.job DROP CONSTRAINT job_pkey; SET session_replication_role = replica")
    for index in indexes:
        lab.sql(f"DROP INDEX {index['name']}")
    yield
    lab.sql("ALTER TABLE pgboss.job ADD PRIMARY KEY (name, id); RESET session_replication_role")
    for index in indexes:
        lab.sql(index["definition"])


def _history(rows, queues, failed_percent, message, over):
    return f"""
        {_INSERT}
        SELECT {_queue(queues)}, CASE WHEN failed THEN 'failed' ELSE 'completed' END::pgboss.job_state, 'standard',
               {_PAYLOAD}, CASE WHEN failed THEN {_error(message)} ELSE '{{"ok": true}}' END, 2 * failed::int,
               at, at, at + '0.5s', at + '2s', at + '14 days'
        FROM (SELECT n, now() - interval '3s' - interval '{over}' * (1 - n / {rows}::float8) AS at,
                     abs(hashint4(-n) % 100) < {failed_percent} AS failed
              FROM (SELECT generate_series(1, {rows}) AS n) AS numbers OFFSET 0) AS shape"""


def _add_firings(lab):
    lab.sql(f"""
        INSERT INTO pgboss.job (name, state, policy, data, singleton_key, singleton_on, created_on, start_after,
                                started_on, completed_on)
        SELECT '{_FIRINGS}', 'completed', 'standard',
               jsonb_build_object('name', name, 'key', key, 'data', data, 'options', options), name || '__' || key,
               at AT TIME ZONE 'UTC', at, at, at, at + '0.1s'
        FROM pgboss.schedule,
             generate_series(date_trunc('minute', now()) - interval '7 days', now(), '1 minute') AS at
        WHERE (date_part('epoch', at) / 60)::int % (data->>'everyMinutes')::int = 0 ORDER BY at""")


def add_present(lab, waiting, queues, supervised="UPDATE pgboss.queue SET monitor_on = now()"):
    """Waiting and running jobs, the storm and the stuck jobs. They come last, so that a slow fill does not age them."""
    # Of ten waiting jobs, seven came in the last minute, two are a backlog of two hours, and one is for tomorrow.
    lab.sql(f"""
        {_INSERT}
        SELECT CASE WHEN n % 10 < 2 THEN '{BACKLOG_QUEUE}' ELSE {_queue(queues)} END, 'created', 'standard',
               {_PAYLOAD}, NULL, 0, at, at + interval '1 day' * (n % 10 = 2)::int, NULL, NULL, at + '15 days'
        FROM generate_series(1, {waiting}) AS n, LATERAL (
            SELECT now() - CASE WHEN n % 10 < 2 THEN interval '2h' ELSE '1min' END * (1 - n / {waiting}.0) AS at
        ) AS shape""")
    lab.sql(f"""
        {_INSERT}
        SELECT CASE WHEN n <= {STUCK} THEN '{STUCK_QUEUE}' ELSE {_queue(queues)} END, 'active', 'standard',
               {_PAYLOAD}, NULL, 0, at, at, at, NULL, at + '14 days'
        FROM generate_series(1, 200) AS n, LATERAL (SELECT now() - interval '2h' * (n <= {STUCK})::int AS at) AS t""")
    lab.sql(f"""
        {_INSERT}
        SELECT '{STORM_QUEUE}', 'failed', 'standard', {_PAYLOAD},
               {_error("'HTTP 429 Too Many Requests for request ' || md5(n::text)")}, 2, at, at, at, at + '0.2s',
               at + '14 days'
        FROM generate_series(1, {STORM}) AS n,
             LATERAL (SELECT now() - interval '1s' - interval '10min' * (1 - n / {STORM}.0) AS at) AS shape""")
    lab.sql(f"{supervised}; UPDATE pgboss.version SET cron_on = now()")
    settle(lab)
