import uuid

import pytest

from queue_doctor.backends.reader import finished
from queue_doctor.model.errors import BadArgumentError, NotFoundError
from tests.support.commands import run
from tests.support.lab import eventually, gaps


def test_a_busy_healthy_queue_yields_no_finding(each_lab):
    boss = each_lab.start(supervise=True, schedule=True, cronMonitorIntervalSeconds=1)
    boss.createQueue("morgue")
    boss.complete_jobs("orders", 600)
    boss.fail_jobs("orders-retrying", 8, retryLimit=5, retryDelay=300, retryBackoff=True, deadLetter="morgue")
    boss.sendAfter("orders", {}, None, 30 * 86400)
    heartbeats = {} if each_lab.version.startswith("11") else {"heartbeatSeconds": 60}
    boss.take_jobs("video", 1, expireInSeconds=12 * 3600, **heartbeats)
    each_lab.backdate("video", "5 hours")
    for key, cron in {"monthly": "0 6 1 * *", "new": "*/5 * * * *", "dst": "30 2 * * *"}.items():
        boss.schedule("orders", cron, {"for": key}, {"key": key, "tz": "Europe/Berlin"})
    each_lab.sql("UPDATE pgboss.queue SET created_on = now() - interval '90 days'")
    eventually(lambda: each_lab.call("schedule_status")["schedulers"][0]["running"])

    report = each_lab.diagnose()
    assert (report["status"], report["findings"]) == ("healthy", [])
    assert [(entry["rule"], entry["queue"]) for entry in gaps(report)] == [("run-time-changed", "video")]
    assert report["summary"] == "No findings in 4 queues. 1 check could not be made."


def test_the_overview_counts_each_state(each_lab):
    boss = each_lab.start()
    boss.fail_jobs("mail", 2, expireInSeconds=120)
    boss.complete_jobs("mail", 3)
    each_lab.backdate("mail", "1 hour", boss.take_jobs("mail", 1))
    boss.send("mail", {}, {"retryLimit": 1, "retryDelay": 600})
    boss.fail("mail", boss.fetch("mail")[0]["id"])
    boss.cancel("mail", boss.send("mail"))
    boss.sendAfter("mail", {}, None, 3600)
    # Made long ago, but due only ten minutes ago.
    each_lab.backdate("mail", "70 minutes", [boss.sendAfter("mail", {}, None, 3600)])
    boss.createQueue("idle")

    mail, idle = each_lab.call("queue_overview")["queues"]
    expected = {"waiting": 1, "deferred": 1, "blocked": 0, "retrying": 1, "active": 1, "failed": 2, "completed": 3}
    assert mail["counts"] == {**expected, "cancelled": 1}
    assert (mail["stuck"], mail["completedIsEstimate"], mail["oldestWaitSeconds"] // 60) == (1, False, 10)
    assert (mail["settings"]["expirySeconds"], mail["settings"]["finishedRetentionSeconds"]) == (120, 604800)
    assert (idle["oldestWaitSeconds"], set(idle["counts"].values())) == (None, {0})
    page = each_lab.call("queue_overview", {"limit": 1, "offset": 1})
    assert ([queue["queue"] for queue in page["queues"]], page["total"], page["truncated"]) == (["idle"], 2, False)


def test_completed_counts_of_a_large_table_are_marked_as_estimates(lab, monkeypatch):
    lab.start().fail_jobs("mail", 3)
    lab.sql(
        "INSERT INTO pgboss.job (name, state, completed_on) "
        "SELECT 'mail', 'completed', now() FROM generate_series(1, 40000)"
    )
    lab.sql("ANALYZE pgboss.job")
    monkeypatch.setattr(finished, "_SAMPLE_PAGES", 256)
    [mail] = lab.call("queue_overview")["queues"]
    assert (mail["completedIsEstimate"], mail["counts"]["failed"]) == (True, 3)
    assert mail["counts"]["completed"] == pytest.approx(40_000, rel=0.25)


def test_failed_jobs_lists_a_few_and_counts_them_all(each_lab):
    boss = each_lab.start()
    ids = boss.fail_jobs("mail", 16, "new Error(n < 12 ? `User ${n} not found` : 'read ECONNRESET')")
    each_lab.backdate("mail", "2 days", ids[-1:])
    boss.fail_jobs("other", 1)
    result = each_lab.call("failed_jobs", {"queue": "mail", "limit": 2})
    assert (result["total"], result["truncated"]) == (15, True)
    assert [(job["id"], job["attempts"]) for job in result["jobs"]] == [(ids[14], 1), (ids[13], 1)]
    assert [(error["errorClass"], error["count"]) for error in result["errors"]] == [
        ("not_found", 12),
        ("transient_transport", 3),
    ]


def test_job_detail_follows_the_payload_setting(each_lab):
    boss = each_lab.start()
    boss.createQueue("mail")
    job_id = boss.send("mail", {"to": "ann", "password": "hunter2"}, {"priority": 3})
    boss.fetch("mail")
    boss.complete("mail", job_id, {"sent": True})

    def detail(**settings):
        return each_lab.call("job_detail", {"jobId": job_id}, **settings)

    shown = detail()
    assert (shown["state"], shown["attempts"], shown["priority"], shown["message"]) == ("completed", 1, 3, None)
    assert (shown["payload"]["password"], shown["output"]) == ("[redacted]", {"sent": True})
    assert detail(payloads="full")["payload"]["password"] == "hunter2"
    assert "hidden" in detail(payloads="hidden")["payload"]
    for missing in (str(uuid.uuid4()), "not-an-id"):
        with pytest.raises(NotFoundError, match="There is no job"):
            each_lab.call("job_detail", {"jobId": missing})


def test_an_unknown_queue_argument_or_rule_names_the_nearest(lab):
    lab.start().createQueue("mail/send")
    for tool in ("diagnose", "queue_overview", "failed_jobs", "stuck_jobs", "missed_schedules", "schedule_status"):
        with pytest.raises(NotFoundError, match='nearest is "mail/send"'):
            lab.call(tool, {"queue": "mail/sent"})
    with pytest.raises(BadArgumentError, match='nearest is "windowHours"'):
        lab.call("diagnose", {"window_hours": 1})
    with pytest.raises(BadArgumentError, match='nearest is "retry-storm"'):
        lab.call("diagnose", {"rule": "storm"})


def test_findings_are_ranked_limited_and_can_be_disabled(lab):
    boss = lab.start()
    boss.fail_jobs("small", 25, "new Error('bang')")
    boss.fail_jobs("large", 120)
    report = lab.call("diagnose", {"limit": 1})
    assert (report["findings"][0]["queues"], report["omitted"]) == (["large"], 1)
    assert lab.call("diagnose", {"queue": "small"})["status"] == "warning"
    disabled = lab.diagnose(disabled_rules="retry-storm")
    assert (disabled["status"], disabled["complete"], disabled["unchecked"][0]["cause"]) == (
        "healthy",
        True,
        "disabled",
    )


def test_server_info_says_which_thresholds_were_overridden(lab):
    lab.start()
    info = lab.call("server_info", thresholds={"stormMinFailures": 7})
    assert (info["thresholds"]["stormMinFailures"], info["thresholds"]["expiryMinJobs"]) == (7, 3)
    assert (info["overriddenThresholds"], info["ready"], info["sources"][0]["schema"]) == (
        ["stormMinFailures"],
        True,
        "pgboss",
    )


def test_the_exit_code_is_the_status(lab):
    boss = lab.start()
    codes = []
    for failures in (1, 25, 100):
        boss.fail_jobs("mail", failures)
        codes.append(run("diagnose", environment=lab.environment()).returncode)
    assert codes == [0, 1, 2]
    assert run("check", environment=lab.environment()).returncode == 0


def test_every_format_has_the_same_exit_code(lab):
    lab.start().fail_jobs("mail", 25)
    for flags, start in (
        ("--format=markdown", "# Job queues: WARNING"),
        ("--format=json", "{"),
        ("--format=text", "WARNING"),
    ):
        result = run("diagnose", flags, environment=lab.environment())
        assert (result.returncode, result.stdout.startswith(start)) == (1, True)
    failed = run("diagnose", "--format=markdown", "--queue=male", environment=lab.environment())
    assert (failed.returncode, failed.stdout.startswith("# Job queues: UNKNOWN")) == (3, True)
    assert run("diagnose", "--format=markdown", "--json", environment=lab.environment()).returncode == 3
