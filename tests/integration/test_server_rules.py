"""Faults in PostgreSQL itself, under a real pg-boss, with each recovery run as printed."""

import json
import threading
from contextlib import ExitStack, suppress

import psycopg
import pytest

from queue_doctor.demo.postgres import ThrowawayPostgres
from queue_doctor.demo.programs import postgres_bin
from queue_doctor.model.callers import Caller
from queue_doctor.model.patterns import QueuePatterns
from tests.support.commands import SQL_TOKEN, run, service
from tests.support.javascript_endpoint import javascript_endpoint, over
from tests.support.lab import Lab, call_tool, eventually, findings, gaps
from tests.support.servers import Standby, fresh_lab

QUICK = {"lockWaitSeconds": 0.1, "vacuumMinDeadRows": 1000}


@pytest.fixture(scope="module")
def server():
    """Its own, as these faults reach every database on it. Autovacuum never wakes, so that tests decide when."""
    settings = {"max_connections": "30", "max_prepared_transactions": "2", "autovacuum_naptime": "1d"}
    with ThrowawayPostgres(postgres_bin(print), **settings) as postgres:
        yield postgres


@pytest.fixture
def lab(server, node):
    with fresh_lab(server.url(), node) as lab:
        yield lab


@pytest.fixture
def boss(lab):
    boss = lab.start()
    boss.createQueue("mail")
    return boss


def churn(lab, rows=3000, *, then="VACUUM ANALYZE pgboss.job"):
    with psycopg.connect(lab.admin_url, autocommit=True) as writer:
        writer.execute(
            f"INSERT INTO pgboss.job (name, state) SELECT 'mail', 'completed' FROM generate_series(1, {rows})"
        )
        writer.execute("DELETE FROM pgboss.job WHERE state = 'completed'")
    # A session reports its counts as it ends.
    eventually(lambda: lab.sql(f"SELECT 1 FROM pg_stat_user_tables WHERE n_dead_tup >= {rows}"))
    if then:
        lab.sql(then)
        # Before PostgreSQL 15, statistics arrive through a collector, a moment later.
        eventually(
            lambda: lab.sql("SELECT 1 FROM pg_stat_user_tables WHERE relname = 'job_common' AND analyze_count > 0")
        )


def open_transaction(lab, *statements):
    holder = lab.connect()
    holder.execute("SET application_name = 'console'; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    for statement in statements:
        holder.execute(statement)
    return holder


def wait_in_line(lab, statement):
    """Returns the pid of a session that is left waiting for a lock."""
    if lab.postgres_version < 14:
        # There, a wait can be timed only by the start of its statement.
        lab.grant("pgboss", with_stats=True)
    waiter = lab.connect()

    def wait():
        with suppress(psycopg.Error):
            waiter.execute(statement)

    pid = waiter.info.backend_pid
    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    lab.callback(lambda: (lab.sql("SELECT pg_terminate_backend(%s)", pid), thread.join()))
    long_enough = (
        "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query_start < now() - interval '0.2s'"
    )
    eventually(lambda: {"pid": pid} in lab.sql(long_enough))
    return pid


def recovers(lab, boss, finding, steps=None, **settings):
    """The finding clears, no job changes, and a real worker then finishes one."""
    lab.follow({"recovery": finding["recovery"][:steps]}, boss)
    eventually(lambda: not findings(lab.diagnose(**settings), finding["rule"]))
    assert lab.sql("SELECT id::text, state::text FROM pgboss.job") == [{"id": lab.job, "state": "created"}]
    boss.js("await boss.work('mail', { pollingIntervalSeconds: 0.5 }, () => {})")
    eventually(lambda: lab.count("mail", "completed") == 1)


@pytest.fixture(autouse=True)
def bystander(lab, boss):
    lab.job = boss.send("mail", {})


def test_an_old_transaction_is_named_and_ending_it_lets_vacuum_work(lab, boss):
    lab.grant("pgboss", with_stats=True)
    holder = open_transaction(lab, "SELECT count(*), 'hunter2' FROM pg_class /* queue=secret */")
    churn(lab)
    assert lab.only_finding("vacuum-blocked", thresholds=QUICK)["severity"] == "info"
    blocked = lab.only_finding("vacuum-blocked", thresholds={**QUICK, "vacuumBlockedAfterSeconds": 0})
    evidence = blocked["evidence"]
    assert (blocked["severity"], evidence["pid"], evidence["application"]) == (
        "warning",
        holder.info.backend_pid,
        "console",
    )
    assert (evidence["state"], evidence["statement"]) == ("idle in transaction", "SELECT count(*),")
    assert lab.verified_rows[0]["holder"] == f"pid {holder.info.backend_pid}"
    lab.sql(blocked["recovery"][1]["sql"])
    eventually(lambda: not lab.sql("SELECT 1 FROM pg_stat_activity WHERE application_name = 'console'"))
    recovers(lab, boss, blocked, thresholds=QUICK)


def test_ending_a_session_spares_one_that_has_gone_on_to_another_transaction(lab):
    holder = open_transaction(lab)
    churn(lab)
    blocked = lab.only_finding("vacuum-blocked", thresholds=QUICK)
    assert "grants --stats" in blocked["explanation"]
    holder.execute("COMMIT; BEGIN; SELECT 1")
    assert lab.sql(blocked["recovery"][1]["sql"]) == []
    assert holder.execute("SELECT 1").fetchone()


def test_a_hidden_age_is_unchecked_with_the_grant_that_shows_it(lab):
    lab.sql("VACUUM ANALYZE pgboss.job")
    open_transaction(lab)
    churn(lab, then=None)
    report = lab.diagnose(thresholds=QUICK)
    [gap] = gaps(report)
    assert (report["status"], report["complete"], gap["rule"], gap["cause"]) == (
        "healthy",
        True,
        "vacuum-blocked",
        "denied",
    )
    assert "grants --stats" in gap["reason"]
    printed = run("grants", "--stats", "--role", lab.role, environment=lab.environment()).stdout
    assert "It also reveals" in printed
    lab.sql(printed)
    report = lab.diagnose(thresholds=QUICK)
    assert (report["findings"], gaps(report)) == ([], [])


def test_dead_rows_that_nothing_holds_are_quiet_until_autovacuum_is_off(lab, boss, server):
    lab.connect()
    lab.connect(server.url()).execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    churn(lab, then=None)
    report = lab.diagnose(thresholds={**QUICK, "vacuumBlockedAfterSeconds": 0})
    assert (report["findings"], gaps(report)) == ([], [])
    lab.sql("ALTER TABLE pgboss.job_common SET (autovacuum_enabled = off)")
    off = lab.only_finding("vacuum-blocked", thresholds=QUICK)
    assert "autovacuum is off" in off["summary"]
    recovers(lab, boss, off, thresholds=QUICK)
    assert "autovacuum_enabled" not in str(lab.sql("SELECT reloptions FROM pg_class WHERE relname = 'job_common'"))


def test_a_prepared_transaction_is_named_and_not_the_readers_that_inherit_its_age(lab, boss):
    lab.connect().execute("BEGIN; CREATE TABLE scratch (); PREPARE TRANSACTION 'order''s 7'")
    churn(lab)
    reader = open_transaction(lab)
    thresholds = {**QUICK, "vacuumBlockedAfterSeconds": 0}
    blocked = lab.only_finding("vacuum-blocked", thresholds=thresholds)
    assert (blocked["evidence"]["holder"], blocked["evidence"]["name"]) == ("prepared_transaction", "order's 7")
    reader.execute("COMMIT")
    recovers(lab, boss, blocked, thresholds=thresholds)


def test_a_standbys_feedback_and_then_its_abandoned_slot_are_named(lab, boss, server):
    def holder():
        return [each["evidence"]["holder"] for each in findings(lab.diagnose(thresholds=QUICK), "vacuum-blocked")]

    with Standby(server) as standby:
        replica = lab.connect(standby.url())
        for setting in ("hot_standby_feedback = on", "wal_receiver_status_interval = 1"):
            replica.execute(f"ALTER SYSTEM SET {setting}")
        replica.execute("SELECT pg_reload_conf()")
        lab.connect(standby.url()).execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        eventually(lambda: lab.sql("SELECT 1 FROM pg_stat_replication WHERE backend_xmin IS NOT NULL"))
        churn(lab)
        assert holder() == ["standby"]
        lab.sql("SELECT pg_create_physical_replication_slot('replica')")
        replica.execute("ALTER SYSTEM SET primary_slot_name = 'replica'")
        replica.execute("SELECT pg_reload_conf()")
        eventually(lambda: lab.sql("SELECT 1 FROM pg_replication_slots WHERE xmin IS NOT NULL"))
    eventually(lambda: lab.sql("SELECT 1 FROM pg_replication_slots WHERE NOT active"))
    assert holder() == ["replication_slot"]
    recovers(lab, boss, lab.only_finding("vacuum-blocked", thresholds=QUICK), thresholds=QUICK)


def test_a_migration_behind_an_old_reader_is_named_while_the_job_table_cannot_be_read(lab, boss):
    lab.grant("pgboss", with_stats=True)
    reader = open_transaction(lab, "SELECT count(*) FROM pgboss.job")
    migration = wait_in_line(lab, "ALTER TABLE pgboss.job ADD COLUMN tenant text DEFAULT 'secret'")
    wait_in_line(lab, "SELECT count(*) FROM pgboss.job")
    report = lab.diagnose(thresholds=QUICK)
    [lock] = report["findings"]
    assert (report["status"], report["complete"], lock["evidence"]["waiting"]) == (lock["severity"], False, 2)
    assert (lock["evidence"]["head"]["pid"], lock["evidence"]["waitingInBetween"]["pid"]) == (
        reader.info.backend_pid,
        migration,
    )
    assert lock["evidence"]["waitingInBetween"]["statement"] == "ALTER TABLE pgboss.job ADD COLUMN tenant text DEFAULT"
    assert migration in [row["pid"] for row in lab.connect(lab.url).execute(lock["verify"])]
    recovers(lab, boss, lock, steps=2, thresholds=QUICK)
    assert reader.execute("SELECT 1").fetchone()


def test_a_lock_is_seen_through_an_http_endpoint_in_the_request_for_the_catalog(lab):
    holder = open_transaction(lab, "LOCK pgboss.job IN SHARE MODE")
    wait_in_line(lab, "DELETE FROM pgboss.job WHERE false")
    with javascript_endpoint(lab) as (url, received):
        report = call_tool({**lab.environment(thresholds=QUICK), **over(url)}, "diagnose")
    assert report["findings"][0]["evidence"]["head"]["pid"] == holder.info.backend_pid
    assert len(received) <= 5


def test_a_migration_lock_is_the_root_of_every_stalled_queue(lab, boss):
    thresholds = {**QUICK, "notDrainingAfterSeconds": 1}
    lab.grant("pgboss", with_stats=lab.postgres_version < 14)
    boss.createQueue("sms")
    boss.send("sms", {})
    open_transaction(lab, "CREATE INDEX ON pgboss.job (created_on)")
    boss.js("for (const name of ['mail', 'sms']) await boss.work(name, { pollingIntervalSeconds: 0.5 }, () => {})")
    eventually(lambda: len(lab.diagnose(thresholds=thresholds)["findings"]) == 2)
    eventually(lambda: lab.diagnose(thresholds=thresholds)["findings"][1]["queues"] == ["mail", "sms"])
    lock, stalled = lab.diagnose(thresholds=thresholds)["findings"]
    assert (lock["rule"], lock["severity"], stalled["causedBy"]) == ("lock-contention", "critical", [lock["id"]])
    assert lock["story"].startswith("2 queues are not draining, because session ")
    with service(lab.environment(thresholds=thresholds)) as running:
        info = eventually(lambda: running.metrics()["finding_info"])
    assert {(rule, root) for _, _, root, rule, _, _ in info} == {(lock["rule"], "true"), (stalled["rule"], "false")}
    lab.follow(lock, boss)
    eventually(lambda: lab.count("mail", "completed") == lab.count("sms", "completed") == 1)
    assert lab.diagnose(thresholds=thresholds)["findings"] == []


def test_a_queue_that_stopped_before_the_lock_is_a_fault_of_its_own(lab):
    lab.backdate("mail", "2 hours")
    open_transaction(lab, "LOCK pgboss.job IN SHARE MODE")
    wait_in_line(lab, "DELETE FROM pgboss.job WHERE false")
    found = lab.diagnose(thresholds=QUICK)["findings"]
    assert {each["rule"]: each["causedBy"] for each in found} == {"lock-contention": [], "queue-not-draining": []}


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE pgboss.queue SET retry_limit = 3",
        "INSERT INTO pgboss.job (id, name) VALUES ('00000000-0000-0000-0000-000000000001', 'mail')",
    ],
)
def test_a_wait_for_a_row_or_a_unique_key_is_followed_to_its_holder(lab, statement):
    holder = open_transaction(lab, statement)
    wait_in_line(lab, statement)
    assert lab.diagnose()["findings"] == []
    lock = lab.only_finding("lock-contention", thresholds=QUICK)
    assert (lock["severity"], lock["evidence"]["head"]["pid"]) == ("warning", holder.info.backend_pid)
    assert "has locked rows of" in lock["summary"]


def test_waits_that_are_not_the_queues_business_are_quiet(lab):
    lab.sql("CREATE TABLE orders AS SELECT 1 AS id")
    open_transaction(
        lab, "UPDATE orders SET id = 2", "SELECT pg_advisory_lock(1)", "DELETE FROM pgboss.job WHERE false"
    )
    wait_in_line(lab, "BEGIN; INSERT INTO pgboss.job (name) VALUES ('mail'); UPDATE orders SET id = 3")
    wait_in_line(lab, "SELECT pg_advisory_lock(1)")
    wait_in_line(lab, "CREATE INDEX CONCURRENTLY building ON pgboss.job_common (created_on)")
    assert lab.sql("SELECT 1 FROM pg_index WHERE NOT indisvalid")
    assert lab.diagnose(thresholds=QUICK)["findings"] == []


def test_a_full_server_is_one_finding_for_all_sources_and_the_root_of_the_storm(lab, boss):
    other = lab.start(schema="second")
    with service(lab.environment()) as running, ExitStack() as hogs:
        assert running.get("/api/v1/diagnose").json()["findings"] == []
        other.fail_jobs("report", 25, "new Error('sorry, too many clients already')")
        with suppress(psycopg.OperationalError):
            while True:
                hogs.enter_context(psycopg.connect(lab.admin_url, application_name="api"))
        full, storm = running.get("/api/v1/diagnose").json()["findings"]
    assert (full["rule"], full["severity"], storm["causedBy"]) == ("connection-exhaustion", "critical", [full["id"]])
    assert (full["evidence"]["allowed"], full["evidence"]["largestClients"][0]["application"]) == (27, "api")
    assert lab.connect(lab.url).execute(full["verify"]).fetchall()


def test_the_limit_of_a_role_counts_only_if_it_can_write_to_the_queue(lab):
    worker = f"{lab.role}_worker"
    lab.sql(f"CREATE ROLE {worker} LOGIN PASSWORD 'x' CONNECTION LIMIT 2")
    for _ in range(2):
        lab.connect(psycopg.conninfo.make_conninfo(lab.url, user=worker, password="x"))
    assert lab.diagnose()["findings"] == []
    lab.sql(f"GRANT UPDATE ON pgboss.job TO {worker}")
    full = lab.only_finding("connection-exhaustion")
    assert (full["severity"], full["evidence"]["limit"], full["evidence"]["used"]) == ("warning", "role", 2)


@pytest.mark.parametrize(("used", "severity"), [(185, "info"), (195, "warning")])
def test_the_last_few_connections_are_a_warning_and_a_large_pool_is_a_note(node, used, severity):
    with ThrowawayPostgres(postgres_bin(print), max_connections="200") as server, Lab(server.url(), node, "qd") as lab:
        lab.start().stop()
        # The diagnosis takes the last one.
        while lab.sql("SELECT count(*) FROM pg_stat_activity WHERE client_port IS NOT NULL")[0]["count"] < used - 1:
            lab.connect()
        full = lab.only_finding("connection-exhaustion")
        assert (full["severity"], full["evidence"]["allowed"]) == (severity, 197)


def test_a_pool_that_is_too_small_gets_the_opposite_advice(lab, boss):
    boss.js(f"""
        const pool = new (loadAsPgBoss('pg').Pool)({{ connectionString: '{lab.admin_uri}', max: 1 }})
        const leaked = await pool.connect()
        pool.options.connectionTimeoutMillis = 10
        globalThis.dry = await pool.connect().catch(error => error)
        leaked.release()
        await pool.end()""")
    boss.fail_jobs("report", 6, "dry")
    pool = lab.only_finding("connection-exhaustion")
    assert (pool["queues"], pool["evidence"]["limit"]) == (["report"], "pool")
    assert "Do not raise max_connections" in pool["avoid"][0]


@pytest.mark.parametrize(
    "build",
    [
        "REINDEX INDEX CONCURRENTLY pgboss.job_common_pkey",
        "CREATE INDEX CONCURRENTLY by_age ON pgboss.job_common (created_on)",
    ],
)
def test_an_index_build_that_timed_out_is_cleared_up(lab, boss, build):
    holder, builder = open_transaction(lab), lab.connect()
    builder.execute("SET statement_timeout = '500ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        builder.execute(build)
    holder.execute("COMMIT")
    invalid = lab.only_finding("index-unhealthy")
    assert [row["indisvalid"] for row in lab.verified_rows] == [False]
    recovers(lab, boss, invalid)
    assert lab.sql("SELECT 1 FROM pg_index WHERE NOT indisvalid") == []


def test_a_bloated_index_is_rebuilt_and_a_partitioned_parent_is_not_a_fault(lab, boss):
    lab.sql(
        "CREATE INDEX parent ON ONLY pgboss.job (created_on); CREATE INDEX wide ON pgboss.job_common (singleton_key)"
    )
    lab.sql("""
        INSERT INTO pgboss.job (name, state, singleton_key)
        SELECT 'mail', 'completed', (SELECT string_agg(md5(n || ' ' || part), '') FROM generate_series(1, 30) part)
        FROM generate_series(1, 15000) AS n""")
    lab.sql("ANALYZE pgboss.job")
    assert lab.diagnose()["findings"] == []
    lab.sql("DELETE FROM pgboss.job WHERE state = 'completed'")

    def vacuumed():
        lab.sql("VACUUM ANALYZE pgboss.job")
        return findings(lab.diagnose(), "index-unhealthy")

    [bloated] = eventually(vacuumed)
    assert (bloated["evidence"]["index"], bloated["severity"]) == ("wide", "info")
    recovers(lab, boss, bloated)


def test_a_narrow_column_runs_out_before_its_sequence_does(lab):
    lab.sql("ALTER TABLE pgboss.version ADD n smallint; CREATE SEQUENCE pgboss.n OWNED BY pgboss.version.n")
    lab.sql("SELECT setval('pgboss.n', 30000); CREATE SEQUENCE pgboss.wide OWNED BY pgboss.version.version CYCLE")
    report = lab.diagnose()
    assert ([(gap["rule"], gap["cause"]) for gap in gaps(report)], report["complete"]) == (
        [("sequence-exhaustion", "denied")],
        True,
    )
    lab.grant("pgboss", with_stats=True)
    low = lab.only_finding("sequence-exhaustion")
    assert (low["severity"], low["evidence"]["left"], lab.verified_rows[0]["last_value"]) == ("warning", 2767, 30000)
    open_transaction(lab, "ALTER SEQUENCE pgboss.n CACHE 2")
    assert [gap["cause"] for gap in gaps(lab.diagnose())] == ["failed"]


def test_hidden_statistics_cost_only_the_rules_that_need_them(lab):
    lab.sql("REVOKE SELECT ON pg_stat_activity FROM PUBLIC")
    with service(lab.environment(sql_token=SQL_TOKEN)) as running:
        reports = [lab.diagnose(), call_tool(over(f"{running.url}/api/admin/sql"), "diagnose")]
    for report in reports:
        assert (report["status"], report["complete"]) == ("healthy", True)
        assert {gap["rule"] for gap in gaps(report)} == {"vacuum-blocked", "connection-exhaustion"}


def test_a_token_with_a_scope_is_not_shown_what_other_sessions_are_called(lab):
    lab.grant("pgboss", with_stats=True)
    open_transaction(lab, "LOCK pgboss.job IN SHARE MODE", "SELECT 1 AS payroll")
    wait_in_line(lab, "DELETE FROM pgboss.job WHERE false")
    environment = lab.environment(thresholds=QUICK)
    seen = [
        json.dumps(call_tool(environment, "diagnose", caller=Caller(scope=QueuePatterns((scope,))))["findings"])
        for scope in ("*", "mail")
    ]
    assert [("lock-contention" in text, "console" in text, "payroll" in text) for text in seen] == [
        (True, True, True),
        (True, False, False),
    ]
