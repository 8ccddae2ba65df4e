"""What is particular to PgQueuer: jobs that live on only in its log, table prefixes, and its schedules."""

import json
import pickle
import subprocess
import sys
from datetime import timedelta

import pytest
from pgqueuer.errors import RetryRequested

from queue_doctor.backends.pgqueuer.columns import payload_as_json
from queue_doctor.model.errors import UnsupportedError
from queue_doctor.tools import TOOLS
from tests.conformance.checks import evidence, found, proof, texts
from tests.support.javascript_endpoint import MOST_REQUESTS, javascript_endpoint, over
from tests.support.lab import call_tool, eventually, required_arguments
from tests.support.servers import fresh_lab
from tests.systems.driver import Run, fill
from tests.systems.pgqueuer import PgQueuerApp

HOUR = 3600
WORKER = """
import asyncio, sys, psycopg
from datetime import timedelta
from pgqueuer import PgQueuer

async def main():
    app = PgQueuer.from_psycopg_connection(await psycopg.AsyncConnection.connect(sys.argv[1], autocommit=True))

    @app.entrypoint("video")
    async def video(job):
        await asyncio.Event().wait()

    @app.schedule("sync", "* * * * * */1")
    async def sync(schedule):
        pass

    await app.run(heartbeat_timeout=timedelta(seconds=0.4))

asyncio.run(main())
"""


@pytest.fixture
def lab(server_url, node):
    with fresh_lab(server_url, node) as lab:
        yield lab


@pytest.fixture
def app(lab):
    app = PgQueuerApp(lab, "public")
    app.on_failure = "delete"
    return app


def raising(error):
    def handle(job):
        raise error

    return handle


def test_failures_that_deleted_their_jobs_are_counted_and_shown_but_not_retried(lab, app):
    app.complete("mail", 2)
    ids = app.fail("mail", 25)
    app.record("export", [Run(n * HOUR + 30, fails=True) for n in range(6)], "disk is full")
    app.shift(app.fail("old", 6), "3 days")
    assert app.sql("TABLE pgqueuer") == []
    storm, slow = found(lab, "retry-storm mail", "failure-rate export")
    assert (evidence(storm, "failures", "errorClass"), proof(storm, "count")) == ((25, "rate_limit"), [(25,)])
    assert (evidence(slow, "kind", "failures"), app.steps_to_follow(storm)) == (("nothing_succeeds", 6), [])
    assert "enqueue the lost work again" in json.dumps(storm["recovery"])
    [mail] = lab.call("queue_overview", {"queue": "mail"})["queues"]
    assert (mail["counts"]["failed"], mail["counts"]["completed"]) == (25, 2)
    assert lab.call("get_queue_metrics", {"queue": "mail"})["failed"] == 25
    listed = lab.call("list_jobs", {"queue": "mail", "state": "failed", "limit": 50})["jobs"]
    assert texts(job["id"] for job in listed) == texts(ids)
    detail = lab.call("job_detail", {"jobId": str(ids[0])})
    assert (detail["state"], detail["errorClass"], detail["payload"]) == ("exception", "rate_limit", None)


def test_a_retry_is_grouped_with_the_failure_that_caused_it(lab, app):
    errors = {"KeyError: 'sku'": KeyError("sku"), "TimeoutError": TimeoutError(), "OSError: a b": OSError("a\n\nb")}
    for queue, error in zip("abc", errors.values(), strict=True):
        for attempts in (1, 3):
            app.add(queue, 12, attempts=attempts)
            app.work(queue, raising(error))
    app.add("d", 24)
    app.work("d", raising(RetryRequested(timedelta(hours=1), "HTTP 429")))
    storms = found(lab, *(f"retry-storm {queue}" for queue in "abcd"))
    assert [evidence(storm, "failures", "stillRetrying", "dominantShare", "dominantError") for storm in storms] == [
        *((24, 12, 1, shown) for shown in errors),
        (24, 24, 1, "HTTP 429"),
    ]


def test_a_dedupe_key_that_is_in_use_again_does_not_break_a_retry(lab, app):
    app.on_failure = "hold"
    ids = [*app.fail("mail", 1, key="digest"), *app.fail("mail", 20), *app.add("mail", key="digest")]
    [storm] = found(lab, "retry-storm mail")
    lab.sql(app.retry_of(storm))
    assert app.run(app.queries.job_status(ids[:1])) == [(ids[0], "queued")]
    assert app.work("mail") == ids


def test_a_real_worker_that_is_killed_leaves_a_stuck_job_and_a_missed_schedule(lab, app):
    ids = app.add("video")
    with subprocess.Popen([sys.executable, "-c", WORKER, lab.admin_url]) as worker:
        try:
            eventually(lambda: app.sql("SELECT FROM pgqueuer WHERE heartbeat > updated"))
            eventually(lambda: app.sql("SELECT FROM pgqueuer_schedules WHERE last_run IS NOT NULL"))
            app.shift(ids, "10 min")
            assert found(lab) == []
        finally:
            worker.kill()
    app.silence("video", "5 min")
    app.move_times("pgqueuer_schedules", "created updated heartbeat next_run last_run", [1], "5 min")
    stuck, missed = found(lab, "stuck-jobs video", "missed-schedule sync")
    assert evidence(stuck, "basis", "sampleJobIds") == ("heartbeat", texts(ids))
    assert [each["state"] for each in missed["evidence"]["schedules"]] == ["stopped_firing"]
    assert app.work("video") == ids


def test_a_poison_job_is_found_while_its_latest_worker_still_looks_alive(lab, app):
    [job] = app.add("video")
    app.crash("video", 3)
    app.take("video", 1, timeout=timedelta(seconds=30))
    [poison] = found(lab, "poison-job video")
    assert evidence(poison, "mostStarts", "sampleJobIds") == (3, [str(job)])
    app.paste(poison)
    app.run(app.queries.requeue_jobs([job]))
    app.take("video", 1)
    assert found(lab) == []


def test_an_emptied_log_hides_no_held_or_stuck_job_and_leaves_completions_unknown(lab, app):
    app.on_failure = "hold"
    fill(lab, app, "public")
    app.run(app.queries.clear_queue_log())
    storm, *_ = found(lab, "retry-storm mail", "stuck-jobs slow", "queue-not-draining idle")
    assert storm["evidence"]["dominantError"].startswith("no error is on record")
    assert lab.call("get_queue_metrics", {"queue": "calm"})["completed"] is None


def test_without_the_log_a_stuck_job_is_still_found_and_a_storm_is_unchecked(lab, app):
    fill(lab, app, "public")
    app.sql(f"REVOKE SELECT ON pgqueuer_log FROM {lab.role}")
    report = lab.diagnose()
    assert ([each["rule"] for each in report["findings"]], report["complete"]) == (["stuck-jobs"], False)
    assert "retry-storm" in {each["rule"] for each in report["unchecked"]}


def test_the_delays_of_past_jobs_do_not_excuse_a_stopped_queue(lab, app):
    app.record("remind", [Run(hours * HOUR, waited=24 * HOUR) for hours in range(3, 75)])
    for hours in (26, 25, 12):
        app.shift(app.add("remind", delay=24 * HOUR), f"{hours} h")
    [stopped] = lab.call("diagnose", {"rule": "queue-not-draining"})["findings"]
    assert (stopped["severity"] != "info", stopped["evidence"]["due"]) == (True, 2)


def test_an_entrypoint_is_not_excused_by_a_backlog_that_has_a_limit_of_its_own(lab, app):
    app.shift(app.add("bulk", 61), "25 min")
    app.take("bulk", 1, limit=1)
    app.shift(app.add("unserved", 2), "20 min")
    findings = {(each["rule"], *each["queues"]): each["severity"] for each in lab.diagnose()["findings"]}
    assert (findings["queue-not-draining", "unserved"], ("crowded-out", "bulk") in findings) == ("warning", False)


def test_an_entrypoint_that_full_workers_have_overtaken_is_told_from_one_that_is_next(lab, app):
    app.shift(app.add("unserved"), "30 min")
    app.shift(app.add("video"), "25 min")
    app.shift(app.add("next") + app.add("video"), "20 min")
    app.take("video", 1)
    alarms = [each for each in lab.diagnose()["findings"] if each["severity"] != "info"]
    assert {(each["rule"], *each["queues"]) for each in alarms} == {
        ("unknown-handler", "unserved"),
        ("queue-not-draining", "unserved"),
    }


def test_an_edited_schedule_is_told_from_one_that_was_removed_and_from_a_long_run(lab, app):
    app.schedule("edited", "0 * * * *", "3 days")
    app.schedule("edited", "30 * * * *", "0")
    running = app.schedule("running", "* * * * *", "2 h")
    app.run(app.queries.fetch_schedule({running: timedelta(minutes=-10)}))
    assert found(lab) == []
    app.schedule("removed", "0 * * * *", "3 days")
    [removed] = found(lab, "missed-schedule removed")
    app.paste(removed)
    app.paste(removed)
    assert (found(lab), len(app.sql("TABLE pgqueuer_schedules"))) == ([], 3)
    app.sql("UPDATE pgqueuer_schedules SET heartbeat = now() - interval '5 min', next_run = now() + interval '1 day'")
    found(lab, "missed-schedule running")


def test_schedules_that_stop_together_are_one_finding(lab, app):
    for entrypoint in ("digest", "report"):
        app.miss_schedule(entrypoint)
    [missed] = found(lab, "missed-schedule digest report")
    assert (len(missed["proof"]), app.steps_to_follow(missed)) == (2, [])


def test_a_payload_may_be_any_bytes(lab, app):
    pickled = pickle.dumps({"to": "ada"})
    expected = {
        b'{"n": 1, "password": "hunter2"}': {"n": 1, "password": "[redacted]"},
        "plain \\ é".encode(): "plain \\ é",
        b"NaN": "NaN",
        pickled: f"[{len(pickled)} bytes that are not text]",
    }
    for payload, shown in expected.items():
        [job] = app.add("mail", payload=payload)
        assert lab.call("job_detail", {"jobId": str(job)})["payload"] == shown
    app.add("images", 3, payload=bytes(range(128, 256)) * 1500)
    assert found(lab) == []
    with pytest.raises(UnsupportedError, match="plain bytes"):
        lab.call("list_jobs", {"sliceBy": "payload.n", "sliceValue": "1"})
    app.sql("SET bytea_output = escape")
    [row] = app.sql("SELECT %s::bytea::text AS printed", "a\0\\ é".encode())
    assert json.loads(payload_as_json(row["printed"])) == "a\0\\ é"


def test_each_prefix_is_a_source_with_its_own_grants(lab):
    apps = {prefix: PgQueuerApp(lab, "jobs", prefix=prefix) for prefix in ("", "Shop_", "shop_eu")}
    for app, queue in zip(apps.values(), ("a", "b", "c"), strict=True):
        app.add(queue)
        app.die_with(queue, 1, "1 h")
    lab.sql("CREATE TABLE jobs.notes_on_pgqueuer (id int)")
    findings = found(lab, "stuck-jobs a", "stuck-jobs b", "stuck-jobs c")
    assert [each["source"] for each in findings] == ["jobs", "jobs:shop_pgqueuer", "jobs:shop_eupgqueuer"]
    apps["Shop_"].paste(findings[1])
    assert apps["Shop_"].work("b") == [1]

    lab.sql(f"DROP OWNED BY {lab.role}")
    command = [sys.executable, "-m", "queue_doctor", "grants", "--role", lab.role]
    lab.sql(subprocess.run(command, env=lab.environment(), check=True, capture_output=True, text=True).stdout)
    found(lab, "stuck-jobs a", "stuck-jobs c")
    granted = lab.sql("SELECT table_name FROM information_schema.table_privileges WHERE grantee = %s", lab.role)
    assert {row["table_name"] for row in granted} == {
        f"{prefix.lower()}pgqueuer{table}" for prefix in apps for table in ("", "_log", "_schedules")
    }


def test_every_tool_fits_an_http_endpoint_with_long_names(lab):
    app = PgQueuerApp(lab, "q" * 40, prefix="p" * 20)
    job = fill(lab, app, app.schema)
    with javascript_endpoint(lab) as (url, received):
        assert (call_tool(over(url), "diagnose")["complete"], len(received) <= MOST_REQUESTS) == (True, True)
        for tool in (tool for tool in TOOLS if tool.is_served_by(app.backend) and tool.name != "get_job_logs"):
            assert call_tool(over(url), tool.name, required_arguments(tool, "mail", job)).get("complete", True)


def test_a_release_without_heartbeats_goes_by_age_and_older_ones_are_refused(lab, app):
    for queue, ago in {"slow": "3 h", "working": "10 min"}.items():
        app.add(queue)
        app.die_with(queue, 1, ago)
    app.fail("mail", 20)
    app.sql("ALTER TABLE pgqueuer DROP attempts, DROP slot; ALTER TYPE pgqueuer_status RENAME VALUE 'failed' TO 'x'")
    stuck, _ = found(lab, "stuck-jobs slow", "retry-storm mail")
    assert stuck["evidence"]["basis"] == "age"
    for change, reason in {
        "DROP INDEX pgqueuer_log_job_id_status": "without the index",
        "DROP TABLE pgqueuer_log": "lacks the table pgqueuer_log",
        "ALTER TABLE pgqueuer DROP dedupe_key": "from before 0.20",
    }.items():
        app.sql(change)
        report = lab.diagnose()
        assert (report["status"], reason in report["summary"]) == ("unknown", True)
