"""What happened last night."""

import json
import re
from datetime import datetime, timedelta

import pytest

from queue_doctor.demo.python import run_app
from queue_doctor.model.errors import NotFoundError
from tests.support.commands import service
from tests.support.watching import Watcher
from tests.systems.oban import ObanApp
from tests.systems.procrastinate import ProcrastinateApp


def fill_days(lab, queue, *, waited="'1s'", ran="'3s'", failed="false", retries="0", keep="true"):
    """A job every two minutes for two days. In the SQL, `bad` is true from 10 to 8 hours ago."""
    lab.sql(f"""
        INSERT INTO pgboss.job (name, state, retry_count, created_on, start_after, started_on, completed_on)
        SELECT '{queue}', CASE WHEN {failed} THEN 'failed' ELSE 'completed' END::pgboss.job_state, {retries},
               at, at, at + {waited}, at + {waited} + {ran}
        FROM generate_series(1, 2 * 720) AS n,
             LATERAL (SELECT now() - n * interval '2min' AS at, n BETWEEN 240 AND 300 AS bad) AS times WHERE {keep}""")


def hours_ago(answer, event):
    return (datetime.fromisoformat(answer["checkedAt"]) - datetime.fromisoformat(event["at"])) / timedelta(hours=1)


def test_the_tables_tell_of_the_night_before_the_service_ran(lab):
    boss = lab.start()
    faults = {
        "calm": {},
        "late": {"waited": "CASE WHEN bad THEN (n - 239) * interval '2min' ELSE '1s' END"},
        "slow": {"ran": "CASE WHEN bad THEN interval '90s' ELSE '3s' END"},
        "silent": {"keep": "NOT bad"},
        "failing": {"failed": "bad"},
        "restarting": {"retries": "2 * bad::int"},
    }
    for queue, fault in faults.items():
        boss.createQueue(queue)
        fill_days(lab, queue, **fault)
    watcher = Watcher(lab, disabled_rules="failure-rate,run-time-changed,restarts-rising,arrivals-changed")
    answer = watcher.call("timeline")
    signs = [event for event in answer["events"] if event["kind"] == "sign_changed"]
    assert [hours_ago(answer, event) for event in signs] == pytest.approx([10] * 5, abs=0.2)
    assert sorted(re.sub(r", until about .* UTC\.$", "", event["summary"]) for event in signs) == [
        "In failing, 100% of the jobs (61) failed for good, usually 0%",
        "In late, jobs waited up to 2h 2m, usually up to 1s",
        "In restarting, a job took 3.0 starts, usually 1.0",
        "In silent, nothing arrived for 2h 4m",
        "In slow, a job took 1m 30s, usually 3s",
    ]
    assert watcher.told("sign", windowHours=7) == []
    [underway] = watcher.told("sign", windowHours=9, queue="late")
    assert "from about" in underway


def test_a_storm_from_before_the_service_ran_is_told_once(lab):
    boss, watcher = lab.start(), Watcher(lab)
    for queue, error, ago in (("mail", "HTTP 429", "9h"), ("fax", "disk is full", "30h")):
        boss.fail_jobs(queue, 25, f"new Error('{error}')")
        lab.backdate(queue, ago)

    def told(**arguments):
        return [(event["queue"], event["kind"]) for event in watcher.events("finding", "sign", **arguments)]

    mail, fax = ([(queue, "finding_began"), (queue, "finding_eased")] for queue in ("mail", "fax"))
    assert [told(windowHours=48), told(), told(windowHours=8)] == [fax + mail, mail, []]


def test_a_finding_begins_worsens_eases_and_ends_beside_settings_and_actions(lab):
    boss = lab.start()
    lab.allow_writes()
    watcher = Watcher(lab, thresholds={"stormCriticalFailures": 30})
    for _ in range(2):
        ids = boss.fail_jobs("mail", 25)
        watcher.call("diagnose")
    watcher.call("pause_queue", queue="mail", dryRun=True)
    watcher.call("pause_queue", queue="mail")
    boss.updateQueue("mail", {"retryLimit": 5, "expireInSeconds": 60, "retryBackoff": True})
    watcher.call("diagnose")
    lab.sql("DELETE FROM pgboss.job WHERE id != %s", ids[0])
    watcher.call("diagnose")
    boss.resumeQueue("mail")
    watcher.call("retry_jobs", queue="mail", jobIds=ids[:1])

    assert [summary.partition(":")[0].partition(" As ")[0] for summary in watcher.told("finding")] == [
        "retry-storm began (warning).",
        "retry-storm stopped happening",
        "retry-storm grew worse (critical)",
        "retry-storm ended.",
    ]
    assert [summary.partition(":")[0] for summary in watcher.told("action")] == [
        'pause_queue by "ana"',
        'retry_jobs by "ana"',
    ]
    assert watcher.told("settings") == [
        "The settings of mail changed: expiry from 15m to 1m; retry limit from 0 to 5; backoff from off to on.",
        "mail was resumed.",
    ]
    everything, short = watcher.events(), watcher.call("timeline", limit=4)
    assert [event["at"] for event in everything] == sorted(event["at"] for event in everything)
    assert short["events"] == watcher.events("finding", "action")[-4:]
    assert short["leftOut"].startswith(f"Not listed: {len(everything) - 4} more events.")


def test_a_finding_that_joins_another_has_not_ended(lab):
    boss, watcher = lab.start(), Watcher(lab)
    for queue, ago in (("mail", "50min"), ("fax", "55min")):
        boss.createQueue(queue)
        lab.backdate(queue, ago, [boss.send(queue)])
        watcher.call("diagnose")
    [ending] = watcher.told("finding_ended")
    assert ending.startswith("queue-not-draining became part of another queue-not-draining finding.")


def test_a_token_for_some_queues_learns_nothing_of_the_others(lab):
    boss = lab.start()
    lab.allow_writes()
    watcher = Watcher(lab, thresholds={"stormCriticalFailures": 60})
    boss.createQueue("secret-letters")
    fill_days(lab, "secret-letters", keep="NOT bad")
    boss.fail_jobs("secret-pay", 25)
    watcher.call("diagnose")
    boss.fail_jobs("mail", 22)
    watcher.call("diagnose")
    boss.fail_jobs("secret-pay", 50)
    boss.updateQueue("mail", {"deadLetter": "secret-letters"})
    boss.updateQueue("secret-pay", {"retryLimit": 9})
    watcher.call("pause_queue", queue="secret-pay")
    assert [event["kind"] for event in watcher.events("finding") if event["queue"] is None] == ["finding_worsened"] * 2

    answer = watcher.call("timeline", sees="mail")
    assert "secret" not in json.dumps(answer)
    assert [(event["queue"], event["kind"]) for event in answer["events"]] == [
        ("mail", "finding_began"),
        ("mail", "settings_changed"),
    ]
    assert "22 jobs" in answer["events"][0]["summary"]
    assert watcher.call("timeline", sees="mail", limit=1)["leftOut"].startswith("Not listed: 1 more")
    with pytest.raises(NotFoundError, match='The nearest is "mail"'):
        watcher.call("timeline", sees="mail", queue="secret-pay")


def test_pg_boss_workers_come_and_go(lab):
    boss, watcher = lab.start(), Watcher(lab)
    boss.createQueue("mail")
    watcher.call("diagnose")
    # What its next heartbeat would write.
    lab.sql("""UPDATE pgboss.instance SET workers = '[{"queue": "mail"}]'""")
    watcher.call("diagnose")
    boss.stop()
    lab.start().kill()
    lab.sql("""UPDATE pgboss.instance SET heartbeat_seconds = -1000 WHERE stopped_on IS NULL""")

    def told(**arguments):
        return [re.sub(r" \S+ \w{4} ", " X ", each, count=1) for each in watcher.told("worker", **arguments)]

    assert told() == [
        "Process X started.",
        "Worker X of mail stopped.",
        "Process X started.",
        "Process X went silent, with no record of a clean stop.",
    ]
    assert told(sees="mail") == ["Worker X of mail started.", "Worker X of mail stopped."]


@pytest.mark.parametrize(("name", "driver"), [("oban", ObanApp), ("procrastinate", ProcrastinateApp)])
def test_workers_with_no_start_on_record_come_and_go(lab, name, driver):
    system, watcher = driver(lab, "jobs", lab.enter_context(run_app(name, print))), Watcher(lab)
    system.add("mail", 2)
    system.take("mail", 1)
    assert watcher.told("worker") == []
    system.take("mail", 1)
    [came] = watcher.events("worker")
    assert (came["kind"], came["queue"]) == ("worker_came", "mail" if name == "oban" else None)
    system.silence("mail", "10 min")
    assert ["went silent" in each for each in watcher.told("worker_went")] == [True, True]
    assert len(watcher.told("worker", sees="mail")) == (3 if name == "oban" else 0)


def test_the_route_answers_for_one_source(lab):
    lab.start().fail_jobs("mail", 25)
    lab.start(schema="other").fail_jobs("fax", 25)
    with service(lab.environment()) as running:
        both = running.get("/api/v1/timeline").json()["events"]
        answer = running.get("/api/v1/timeline", source="other", queue="fax", windowHours=2, limit=1).json()
        mistakes = [{"source": "nowhere"}, {"queue": "fux"}, {"windowHours": 0}, {"limit": 0}]
        assert [running.get("/api/v1/timeline", **each).status_code for each in mistakes] == [404, 404, 422, 422]
    assert {event["source"] for event in both} == {"pgboss", "other"}
    assert [(event["queue"], event["kind"]) for event in answer["events"]] == [("fax", "finding_began")]
