"""What is particular to PGMQ: tables for each queue, states that follow from a timeout, and no record of failure."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from queue_doctor.backends.pgmq.installation import PgmqInstallation
from queue_doctor.db.catalog import catalog_query
from queue_doctor.db.reader import Reader
from queue_doctor.demo.postgres import ThrowawayPostgres
from queue_doctor.demo.programs import postgres_bin
from queue_doctor.diagnosis.sources import tables_of
from queue_doctor.model.errors import BadArgumentError, DeniedError, UnsupportedError
from tests.conformance.checks import evidence, found, proof, texts
from tests.support.javascript_endpoint import MOST_REQUESTS, javascript_endpoint, over
from tests.support.lab import Lab, call_tool, gaps
from tests.support.servers import fresh_lab
from tests.support.timeouts import record_reads
from tests.systems import pgmq
from tests.systems.driver import Run

AWKWARD = ("Mail", 'a "b" %s {id} \\ .é', "select", "line\nbreak", "長" * 25)


@pytest.fixture(scope="module")
def installed(server_url, node):
    with fresh_lab(server_url, node) as lab:
        yield pgmq.install(lab, pgmq.VERSIONS[-1])


@pytest.fixture
def system(installed):
    installed.clear()
    return installed


def stop(system, queue):
    system.shift(system.add(queue, 2), "2h")


def faults(report):
    return {(each["rule"], *each["queues"]) for each in report["findings"]}


def unread(report):
    return {(each["queue"], each["cause"]) for each in gaps(report)}


def counts(lab, *states):
    queues = lab.call("queue_overview")["queues"]
    return {each["queue"]: tuple(each["counts"][state] for state in states) for each in queues}


def test_states_follow_from_the_timeout_and_the_read_count(system):
    _, backing_off, renewed, lapsed, *_ = system.add("mail", 6)
    system.take("mail", 4, 3600)
    for job, seconds in ((backing_off, 7200), (renewed, 60), (lapsed, 0)):
        system.call("set_vt", "mail", job, seconds)
    system.add("mail", delay=600)
    assert counts(system.lab, "waiting", "deferred", "active", "retrying", "failed") == {"mail": (2, 1, 2, 2, None)}
    listed = system.lab.call("list_jobs", {"state": "unacknowledged"})["jobs"]
    assert ([job["id"] for job in listed], found(system.lab)) == ([str(lapsed)], [])


def test_a_dead_consumers_messages_are_stuck_until_the_next_read(system):
    system.add("slow", 3)
    ids = system.die_with("slow", 2, "3h")
    system.add("just-lapsed")
    system.die_with("just-lapsed", 1, "2 min")
    system.run_for("long", "3h")
    stuck, stopped = found(system.lab, "stuck-jobs slow", "queue-not-draining slow")
    assert (evidence(stuck, "stuck", "basis"), stopped["causedBy"]) == ((2, "lease"), [stuck["id"]])
    assert (texts(row["id"] for row in stuck["proof"]), stopped["evidence"]["due"]) == (texts(ids), 3)
    assert (system.work("slow")[:2], found(system.lab)) == (ids, [])


def test_a_message_that_backs_off_is_no_long_run_and_hides_no_stop(system):
    system.record("mail", [Run(hours * 3600) for hours in (14, 26, 38, 50)])
    [job] = system.run_for("mail", "2h")
    system.call("set_vt", "mail", job, 6 * 3600)
    assert found(system.lab) == []
    stop(system, "mail")
    [stopped] = found(system.lab, "queue-not-draining mail")
    assert stopped["evidence"]["kind"] == "stopped"


def test_a_queue_in_which_everything_fails_is_never_healthy(system):
    for queue, count in (("early", 20), ("unlucky", 19)):
        system.add(queue, count)
        system.fail_due(queue, times=2)
    for queue in ("gives-up", "mended"):
        system.fail(queue, 10)
        system.work(queue)
    system.complete("mended", 1)
    system.add("gives-up-soon", 20)
    system.fail_due("gives-up-soon", times=2)
    system.work("gives-up-soon")
    early, given_up, _ = found(system.lab, "poison-job early", "poison-job gives-up", "poison-job gives-up-soon")
    assert (evidence(early, "jobs", "mostStarts"), early["ongoing"]) == ((20, 2), True)
    assert ("Nothing shows whether" in given_up["explanation"], system.steps_to_follow(given_up)) == (True, [])
    assert proof(given_up, "silent_starts") == [(3,)] * 10
    with pytest.raises(UnsupportedError, match="records no failures"):
        system.lab.call("failed_jobs")


def test_an_archive_of_only_the_messages_that_were_given_up_is_no_record_of_the_queue(system):
    for hours in range(20, 4, -1):
        system.add("feed", 20)
        system.work("feed", "delete")
        system.fail("feed", 1)
        system.shift(system.work("feed"), f"{hours} h")
    system.add("popped", 3)
    system.call("pop", "popped", 3)
    assert found(system.lab) == []
    assert [system.lab.call("get_queue_metrics", {"queue": each})["completed"] for each in system.queues] == [None] * 2


def test_a_consumer_that_pops_is_seen_at_a_second_look(system, monkeypatch):
    stop(system, "popped")
    rows = Reader.rows

    async def pop_meanwhile(reader, query):
        if "still_late" in query.text:
            system.call("pop", "popped")
        return await rows(reader, query)

    monkeypatch.setattr(Reader, "rows", pop_meanwhile)
    assert [each["evidence"]["kind"] for each in system.lab.diagnose()["findings"]] == ["behind"]


def test_names_keep_their_case_and_stay_text(system):
    for queue in AWKWARD:
        system.fail(queue, 1)
    system.call("create", "MAIL")
    report = system.lab.diagnose()
    assert (len(report["findings"]), report["complete"]) == (len(AWKWARD), True)
    assert ("poison-job", "Mail") in faults(report)
    with javascript_endpoint(system.lab) as (url, _):
        assert faults(call_tool(over(url), "diagnose")) == faults(report)
    for finding in report["findings"]:
        assert len(system.lab.connect(system.lab.url).execute(finding["verify"]).fetchall()) == 1
        system.paste(finding)
    assert [system.states(queue) for queue in AWKWARD] == [{"completed": 1}] * len(AWKWARD)


def test_an_id_names_a_message_only_with_its_queue(system):
    for queue in ("one", "two"):
        system.create(queue)
        system.sql(f"ALTER TABLE q_{queue} ALTER msg_id RESTART")
        system.sql("SELECT send(%s, jsonb_build_object('in', %s::text, 'pad', repeat('x', 600000)))", queue, queue)
    assert system.lab.diagnose()["complete"]
    system.work("two")
    with pytest.raises(BadArgumentError, match="Several jobs"):
        system.lab.call("job_detail", {"jobId": "1"})
    states = [system.lab.call("job_detail", {"jobId": "1", "queue": queue})["state"] for queue in ("one", "two")]
    assert states == ["ready", "archived"]


def test_unlogged_partitioned_and_upgraded_queues_are_read(system):
    system.create("unlogged", "create_unlogged")
    for queue in ("parted", "upgraded", "old"):
        system.create(queue)
    # The shape that create_partitioned makes with pg_partman.
    for kind in "qa":
        system.sql(f"""
            ALTER TABLE {kind}_parted RENAME TO plain;
            CREATE TABLE {kind}_parted (LIKE plain INCLUDING DEFAULTS INCLUDING IDENTITY) PARTITION BY RANGE (msg_id);
            DROP TABLE plain;
            CREATE TABLE {kind}_parted_p0 PARTITION OF {kind}_parted FOR VALUES FROM (0) TO (10000);
            CREATE TABLE {kind}_parted_default PARTITION OF {kind}_parted DEFAULT;
            ALTER TABLE {kind}_upgraded DROP last_read_at, ADD last_read_at timestamptz""")
    system.sql(f"ALTER TABLE q_parted ALTER msg_id RESTART {pgmq.IDS_PER_QUEUE + 1}")
    for queue in system.queues:
        stop(system, queue)
    system.sql("ALTER TABLE q_old DROP last_read_at, DROP headers; ALTER TABLE a_old DROP last_read_at, DROP headers")
    report = system.lab.diagnose()
    assert (faults(report), report["complete"]) == ({("queue-not-draining", *sorted(system.queues))}, True)
    assert [(each["rule"], each["queue"]) for each in gaps(report)] == [("run-time-changed", "old")]
    assert counts(system.lab, "waiting") == dict.fromkeys(system.queues, (2,))


def test_a_later_queue_is_granted_unless_a_new_role_made_it_and_then_hides_no_other(system):
    lab, creator = system.lab, f"{system.lab.role}_writer"
    stop(system, "later")
    system.sql(f"CREATE ROLE {creator}; GRANT ALL ON SCHEMA pgmq TO {creator}; GRANT ALL ON meta TO {creator}")
    system.sql(f"SET ROLE {creator}; SELECT pgmq.create('foreign'); RESET ROLE")
    system.queues.append("foreign")
    report = lab.diagnose()
    assert (faults(report), unread(report)) == ({("queue-not-draining", "later")}, {("foreign", "denied")})
    assert lab.call("diagnose", {"queue": "foreign"})["status"] == "unknown"
    assert (lab.call("diagnose", {"queue": "later"})["complete"], lab.call("server_info")["ready"]) == (True, False)
    for tool, key in (("queue_overview", "queues"), ("list_jobs", "jobs")):
        answer = lab.call(tool)
        assert ({each["queue"] for each in answer[key]}, answer["complete"]) == ({"later"}, False)
    with pytest.raises(DeniedError):
        lab.call("list_jobs", {"queue": "foreign"})
    lab.grant("pgmq", system.backend)
    system.sql(f"SET ROLE {creator}; SELECT pgmq.create('next'); RESET ROLE")
    system.queues.append("next")
    assert lab.diagnose()["complete"]


def test_a_role_that_may_not_read_payloads_still_finds_faults(system):
    stop(system, "private")
    system.sql(f"""REVOKE SELECT ON q_private FROM {system.lab.role};
                   GRANT SELECT (msg_id, read_ct, enqueued_at, last_read_at, vt) ON q_private TO {system.lab.role}""")
    found(system.lab, "queue-not-draining private")
    assert [each["rule"] for each in gaps(system.lab.diagnose())] == ["oversized-payload"]


def test_a_queue_that_is_locked_or_dropped_during_a_read_hides_no_other(system, monkeypatch):
    for queue in ("dropped", "locked", "stopped"):
        stop(system, queue)
    listed = PgmqInstallation._list

    async def list_and_drop(installation, reader):
        queues = await listed(installation, reader)
        system.call("drop_queue", "dropped")
        return queues

    monkeypatch.setattr(PgmqInstallation, "_list", list_and_drop)
    migration = system.lab.connect()
    with migration.transaction():
        migration.execute("LOCK pgmq.q_locked")
        report = system.lab.diagnose()
    assert {fault for fault in faults(report) if fault[1:]} == {("queue-not-draining", "stopped")}
    assert (unread(report), report["complete"]) == ({("locked", "failed")}, False)


def test_tables_with_like_names_in_another_schema_are_not_even_described(system):
    system.create("mail")
    system.sql("CREATE TABLE public.meta (key text); CREATE TABLE public.q_1 (); CREATE TABLE public.a_1 ()")
    catalog = catalog_query(tables_of([system.backend]))
    [row] = psycopg.RawCursor(system.connection).execute(catalog.text, catalog.params)
    assert sorted(table["name"] for table in row["tables"]) == ["a_mail", "meta", "meta", "q_mail"]
    assert [source["name"] for source in system.lab.call("server_info")["sources"]] == ["pgmq"]


def test_among_500_queues_each_fault_is_found_and_no_statement_takes_many_locks(lab, monkeypatch):
    system = pgmq.install(lab, pgmq.VERSIONS[-1])
    for first in range(0, 500, 100):
        system.sql(f"SELECT pgmq.create('queue_' || n) FROM generate_series({first}, {first + 99}) AS n")
    system.sql("SELECT send(queue_name, '{}') FROM meta")
    system.sql("UPDATE q_queue_499 SET vt = now() - interval '2h', enqueued_at = now() - interval '2h'")
    system.crash("queue_77", 3)
    expected, sent = {("queue-not-draining", "queue_499"), ("poison-job", "queue_77")}, record_reads(monkeypatch)
    report = lab.diagnose(deadline_seconds=120)
    assert (faults(report), report["complete"], "in 500 queues" in report["summary"]) == (expected, True, True)
    reader, longest = lab.connect(lab.url), max(sent, key=lambda query: len(query.text))
    with reader.transaction():
        reader.execute("SET LOCAL jit = off")
        psycopg.RawCursor(reader).execute(longest.text.encode(), longest.params)
        [held] = reader.execute("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'")
    assert 100 < held["count"] <= 310

    pages = [lab.call("list_jobs", {"limit": 40, "offset": offset})["jobs"] for offset in (0, 40)]
    assert len({job["queue"] for page in pages for job in page}) == 80
    with javascript_endpoint(lab) as (url, received):
        report = call_tool(over(url) | {"QUEUE_DOCTOR_DEADLINE_SECONDS": "120"}, "diagnose")
    assert (faults(report), report["complete"], len(received) <= 1.5 * MOST_REQUESTS) == (expected, False, True)
    assert {each["reason"] for each in gaps(report) if "queue" in each} == {report["summary"].partition("plete. ")[2]}
    assert "Use a direct connection" in report["summary"]


def with_pgmq_available(root):
    """A copy of PostgreSQL under another root, where it finds its files by their place relative to its programs."""
    programs = postgres_bin(print).resolve()
    asked = subprocess.run([programs / "pg_config", "--sharedir", "--pkglibdir"], capture_output=True, check=True)
    shared, libraries = map(Path, asked.stdout.decode().splitlines())
    own_programs, own_shared, own_libraries = (root / each.relative_to("/") for each in (programs, shared, libraries))
    own_programs.mkdir(parents=True)
    for name in ("initdb", "postgres"):
        shutil.copy(programs / name, own_programs)
    shutil.copytree(shared, own_shared, ignore_dangling_symlinks=True)
    own_libraries.parent.mkdir(parents=True, exist_ok=True)
    own_libraries.symlink_to(libraries)
    (own_shared / "extension/pgmq.control").write_text("default_version = '1.13.0'\nschema = 'pgmq'\n")
    (own_shared / "extension/pgmq--1.13.0.sql").write_text(pgmq.install_script())
    root.chmod(0o755)
    return own_programs


def test_the_extension_is_read_like_the_plain_script(node):
    with (
        tempfile.TemporaryDirectory() as root,
        ThrowawayPostgres(with_pgmq_available(Path(root))) as postgres,
        Lab(postgres.url(), node, role="queue_doctor") as lab,
    ):
        lab.sql("CREATE EXTENSION pgmq")
        system = pgmq.install(lab, pgmq.VERSIONS[-1])
        system.fail("Mail", 1)
        system.paste(*found(lab, "poison-job Mail"))
        assert (found(lab), system.states("Mail")) == ([], {"completed": 1})
