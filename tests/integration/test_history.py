"""What the service remembers, and an incident's life, on the real libraries."""

import json
from datetime import datetime

import pytest

from queue_doctor.backends.reader import read_budget
from queue_doctor.diagnosis.history import hours
from tests.support.commands import run, service
from tests.support.history import backdate, contents, query
from tests.support.lab import eventually
from tests.support.watching import Watcher
from tests.systems.graphile import GraphileDriver
from tests.systems.pgboss import PgBossDriver


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.db"


@pytest.fixture(params=[PgBossDriver, GraphileDriver], ids=["pgboss", "graphile"])
def system(request, lab):
    return request.param(lab, "jobs")


def delete(system, ids):
    system.sql(f"DELETE FROM {system.backend.job_table} WHERE id::text = ANY (%s)", [*map(str, ids)])


def test_a_finding_keeps_its_start_through_a_restart_and_a_failed_read(lab, system, path):
    first, second = system.add("mail", 2)
    system.shift([first], "3h")
    system.shift([second], "1h")
    [before] = Watcher(lab, history=path).findings("queue-not-draining")
    delete(system, [first])

    watcher = Watcher(lab, history=path)
    lab.sql(f"REVOKE SELECT ON ALL TABLES IN SCHEMA jobs FROM {lab.role}")
    answer = watcher.call("timeline")
    kinds = [event["kind"] for event in answer["events"] if "findingId" in event]
    assert (answer["complete"], kinds) == (False, ["finding_began"])
    lab.grant("jobs", system.backend)
    [after] = watcher.findings("queue-not-draining")
    assert (after["id"], after["since"]) == (before["id"], before["since"])
    assert after["evidence"]["oldestWaitSeconds"] < 2 * 3600

    system.work("mail")
    began, ended = watcher.events("finding")
    assert (began["at"], ended["kind"], ended["findingId"]) == (before["since"], "finding_ended", before["id"])


def test_a_storm_stays_until_its_last_job_is_dealt_with(lab, system, path):
    ids = system.fail("mail", 25)
    watcher = Watcher(lab, history=path, thresholds={"stormCriticalFailures": 20})
    [storm] = watcher.findings("retry-storm")
    assert (storm["severity"], storm["ongoing"]) == ("critical", True)

    def after(hours):
        system.backdate("mail", f"{hours}h")
        backdate(path, hours)
        [finding] = watcher.findings("retry-storm")
        assert (finding["id"], finding["ongoing"]) == (storm["id"], False)
        return finding

    over = after(2)
    assert over["severity"] == "warning"
    assert "It ended 2h" in over["explanation"]
    delete(system, ids[2:])
    few = after(0)
    assert (few["severity"], few["since"]) == ("warning", over["since"])
    assert few["summary"].startswith("mail has 2 failed jobs left from a storm of 25")
    old = after(48)
    assert (old["severity"], old["evidence"]["failures"]) == ("info", 2)

    system.paste(old)
    assert after(0)["evidence"]["failures"] == 1
    system.paste(old)
    assert len(system.work("mail")) == 2
    assert watcher.findings("retry-storm") == []
    kinds = [event["kind"] for event in watcher.events("finding", windowHours=72)]
    assert kinds == ["finding_began", "finding_eased", "finding_ended"]
    assert contents(path)["failed_work"] == []


def test_a_storm_is_not_lost_as_its_jobs_leave_the_window(lab, path, monkeypatch):
    monkeypatch.setattr(read_budget, "_SLOW_TIER_PAGES", 0)
    ids = lab.start().fail_jobs("mail", 25)
    watcher = Watcher(lab, history=path)
    [storm] = watcher.findings("retry-storm")
    lab.sql("DELETE FROM pgboss.job WHERE id != %s", ids[0])
    backdate(path, 24)
    query(path, "UPDATE failed_work SET since = since - 300, until = until + 300")
    for step in ("23h 58min", "3min"):
        lab.backdate("mail", step)
        assert [finding["id"] for finding in watcher.findings("retry-storm")] == [storm["id"]]


def test_a_storm_of_several_errors_or_queues_keeps_its_id(lab):
    boss, watcher = lab.start(), Watcher(lab)
    kept = boss.fail_jobs("mail", 30, "new Error(['HTTP 503', 'HTTP 502', 'read ECONNRESET'][n % 3])")[:2]
    kept += [boss.fail_jobs(queue, 25, "new Error('disk is full')")[0] for queue in ("fax", "sms")]
    before = {finding["id"]: finding["queues"] for finding in watcher.findings("retry-storm")}
    assert sorted(before.values()) == [["fax", "sms"], ["mail"]]
    lab.sql("DELETE FROM pgboss.job WHERE id != ALL (%s::uuid[])", kept)
    left = {each["id"]: (each["queues"], each["evidence"]["failures"]) for each in watcher.findings("retry-storm")}
    assert left == {key: (queues, 2) for key, queues in before.items()}
    lab.sql("DELETE FROM pgboss.job WHERE id = ANY (%s::uuid[])", kept[1:3])
    assert {finding["id"] for finding in watcher.findings("retry-storm")} == before.keys()


def test_with_no_history_the_tables_show_what_is_left_of_a_storm(lab):
    boss = lab.start()
    ids = boss.fail_jobs("mail", 25)
    lab.backdate("mail", "2h")
    [storm] = lab.diagnose()["findings"]
    boss.retry("mail", ids[3:])
    boss.complete("mail", [job["id"] for job in boss.fetch("mail", {"batchSize": 25})])
    [left] = lab.call("diagnose", {"rule": "retry-storm"})["findings"]
    assert (left["id"], left["evidence"]["failures"], left["evidence"]["failuresAtItsHeight"]) == (storm["id"], 3, 25)


def test_a_nightly_worker_is_no_alarm_once_its_nights_are_known_and_is_one_when_it_is_late(lab, path):
    graphile, watcher = GraphileDriver(lab, "jobs"), Watcher(lab, history=path)

    def later(hours):
        graphile.backdate("export", f"{hours}h")
        backdate(path, hours)
        return watcher.call("diagnose")["status"]

    graphile.add("export", 3)
    watcher.call("diagnose")
    assert [later(7) for _ in range(3)][-1] != "healthy"
    graphile.work("export")
    for _ in range(3):
        later(1)
    # Over a week of such days, so that a weekend is no excuse. Then the next, up to the hour of the worker.
    day = query(path, "SELECT * FROM hours")
    for days, (hour, *values) in ((days, row) for days in range(1, 9) for row in day):
        query(path, f"REPLACE INTO hours VALUES (?{', ?' * len(values)})", hour - 24 * days, *values)
    query(path, "UPDATE sources SET first_seen_at = first_seen_at - 8 * 86400")
    graphile.add("export", 3)
    watcher = Watcher(lab, history=path)
    assert later(21) == "healthy"
    # A usual is kept for an hour of the real clock.
    watcher = Watcher(lab, history=path)
    assert later(4) != "healthy"


def test_diagnosis_goes_on_without_its_file_and_says_so_everywhere(lab, path):
    lab.start().fail_jobs("mail", 25)
    path.write_text("not a database")
    checked = run("check", environment=lab.environment(history=path))
    assert checked.returncode == 0
    assert "PROBLEM  The history file" in checked.stdout
    with service(lab.environment(history=path)) as running:
        report = running.get("/api/v1/diagnose").json()
        assert (report["status"], report["complete"]) == ("warning", True)
        problem = running.get("/api/v1/info").json()["history"]["problem"]
        assert "is damaged" in problem
        assert report["summary"].endswith(problem)
        assert [each["reason"] for each in running.get("/api/v1/timeline").json()["unchecked"]] == [problem]
        assert running.metrics()["history_ok"] == {(): 0}
        assert path.read_text() == "not a database"
        path.unlink()
        assert running.get("/api/v1/timeline").json()["complete"]
        assert running.metrics()["history_ok"] == {(): 1}
        assert contents(path)["findings"]
        assert running.log.count("is not in use") == 1


def test_commands_and_a_service_share_a_file_and_tell_each_thing_once(lab, path):
    boss, watcher = lab.start(), Watcher(lab, history=path)
    ids = boss.fail_jobs("mail", 25)

    def command():
        [finding] = json.loads(run("diagnose", "--format=json", environment=lab.environment(history=path)).stdout)[
            "findings"
        ]
        return finding

    storm = command()
    assert [finding["id"] for finding in watcher.findings("retry-storm")] == [storm["id"]]
    lab.sql("DELETE FROM pgboss.job WHERE id != %s", ids[0])
    assert command()["id"] == storm["id"]
    assert [event["kind"] for event in watcher.events("finding")] == ["finding_began", "finding_eased"]

    # What changes between two distant commands is not dated by the second.
    backdate(path, 5)
    lab.sql("DELETE FROM pgboss.job")
    boss.updateQueue("mail", {"retryLimit": 5})
    assert ["at some time after" in summary for summary in watcher.told("finding_ended", "settings")] == [True, True]


def test_no_payload_or_secret_is_stored(lab, path):
    boss = lab.start()
    lab.allow_writes()
    watcher = Watcher(lab, history=path, payloads="full")
    boss.createQueue("mail", {"retryLimit": 0})
    boss.insert("mail", [{"data": {"body": f"dear-reader-{n}", "password": "hunter2-hunter2"}} for n in range(25)])
    for job in boss.fetch("mail", {"batchSize": 25}):
        boss.fail("mail", job["id"], {"message": "no luck for ann@example.com at https://bob:s3cr3t-pass@mail.test/"})
    [storm] = watcher.findings("retry-storm")
    assert "no luck" in storm["summary"]
    watcher.call("add_job", queue="mail", data={"body": "dear-reader-added"})
    stored = path.read_bytes()
    assert b"no luck" in stored
    assert b"add_job" in stored
    assert [word for word in (b"dear-reader", b"hunter2", b"ann@", b"s3cr3t", b"reader-pass") if word in stored] == []


def test_five_weeks_are_kept(lab, path):
    boss, watcher = lab.start(), Watcher(lab, history=path)
    boss.fail_jobs("gone", 25)
    watcher.call("diagnose")
    boss.deleteQueue("gone")
    boss.createQueue("mail")

    def queues_after(later):
        backdate(path, later)
        # As a service that has run all along would have it.
        query(path, "UPDATE sources SET seen_at = strftime('%s') - 3600")
        watcher.call("diagnose")
        kept = query(path, "SELECT name FROM hours JOIN queues ON id = queue UNION SELECT queue FROM events")
        return {name for [name] in kept} - {None}, len(query(path, "SELECT * FROM events WHERE kind = 'finding_began'"))

    assert queues_after(5 * 7 * 24) == ({"gone", "mail"}, 1)
    assert queues_after(hours.KEPT + 3) == ({"mail"}, 0)
    answer = watcher.call("timeline")
    assert (datetime.fromisoformat(answer["checkedAt"]) - datetime.fromisoformat(answer["watchedSince"])).days == 35


def test_the_signs_and_their_usuals_are_metrics(lab):
    boss = lab.start()
    boss.createQueue("mail")
    lab.sql("""
        INSERT INTO pgboss.job (name, state, retry_count, created_on, start_after, started_on, completed_on)
        SELECT 'mail', CASE WHEN n < 30 AND n % 4 = 0 THEN 'failed' ELSE 'completed' END::pgboss.job_state,
               (n < 30)::int, at, at, at + '2s', at + '2s' + interval '1s' * CASE WHEN n < 30 THEN 9 ELSE 3 END
        FROM generate_series(0, 3 * 24 * 60) AS n,
             LATERAL (SELECT now() - interval '30s' - n * interval '1min' AS at) AS t
    """)
    boss.createQueue("new")
    with service(lab.environment()) as running:
        metrics = eventually(lambda: (metrics := running.metrics())["sign_wait_seconds"] and metrics)
    signs = {name[5:]: values for name, values in metrics.items() if name.startswith("sign_")}
    expected = {
        "arrivals_per_minute": (1, 1),
        "wait_seconds": (0, 2),
        "run_seconds": (9, 3),
        "failed_share": (0.25, 0),
        "starts_per_job": (2, 1),
    }
    assert {name: (each["mail", "now", "pgboss"], each["mail", "usual", "pgboss"]) for name, each in signs.items()} == {
        name: pytest.approx(pair, rel=0.15) for name, pair in expected.items()
    }
    of_new = {(name, labels[1]) for name, each in signs.items() for labels in each if labels[0] == "new"}
    assert of_new == {("arrivals_per_minute", "now"), ("wait_seconds", "now")}
    assert metrics["history_ok"] == {(): 1}
