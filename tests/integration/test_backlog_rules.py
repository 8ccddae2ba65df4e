"""queue-not-draining, dead-letter-unattended, blocked-flow and maintenance-stalled on real pg-boss."""

import pytest

from tests.support.lab import eventually, findings, gaps
from tests.support.readings import remember
from tests.support.timeouts import claim_size


def waiting(lab, boss, queue, count, interval, **options):
    boss.createQueue(queue, options)
    lab.backdate(queue, interval, [boss.send(queue, {}) for _ in range(count)])


def test_a_queue_whose_worker_stopped_is_not_draining_until_one_returns(each_lab):
    boss = each_lab.start()
    boss.complete_jobs("mail", 3)
    each_lab.backdate("mail", "3 hours")
    waiting(each_lab, boss, "mail", 4, "2 hours")
    stopped = each_lab.only_finding("queue-not-draining")
    assert (stopped["severity"], stopped["evidence"]["kind"], stopped["evidence"]["due"]) == ("critical", "stopped", 4)
    assert "nothing has been taken for 3h" in stopped["explanation"]
    boss.js("await boss.work('mail', { batchSize: 10 }, () => {})")
    eventually(lambda: each_lab.diagnose()["findings"] == [])


def test_waiting_that_is_normal_is_no_warning(each_lab):
    boss = each_lab.start()
    waiting(each_lab, boss, "burst", 3, "1 minute")
    waiting(each_lab, boss, "nightly", 1, "23 hours")
    boss.complete("nightly", boss.fetch("nightly")[0]["id"])
    each_lab.backdate("nightly", "20 hours")
    waiting(each_lab, boss, "nightly", 2, "19 hours")
    boss.complete_jobs("moving", 1)
    waiting(each_lab, boss, "moving", 2, "30 minutes")
    waiting(each_lab, boss, "bulk", 3, "90 minutes")
    boss.fetch("bulk")
    report = each_lab.diagnose()
    kinds = {(*finding["queues"], finding["evidence"]["kind"]) for finding in report["findings"]}
    assert (report["status"], kinds) == ("healthy", {("bulk", "behind"), ("nightly", "usual")})


def test_a_long_history_is_sampled_without_claiming_a_time(lab):
    boss = lab.start("12.27.0")
    boss.complete_jobs("mail", 300)
    lab.backdate("mail", "3 hours")
    waiting(lab, boss, "mail", 1, "2 hours")
    assert lab.only_finding("queue-not-draining")["evidence"]["lastTakenAt"]
    lab.sql(
        "INSERT INTO pgboss.job (name, state, started_on, completed_on) SELECT name, state, started_on, "
        "completed_on FROM pgboss.job, generate_series(1, 9) WHERE state = 'completed'"
    )
    claim_size(lab, "pgboss.job_common", pages=5000, rows=3000)
    stopped = lab.only_finding("queue-not-draining")
    assert ("for over 1h" in stopped["explanation"], stopped["evidence"]["lastTakenAt"]) == (True, None)


def test_a_pause_is_a_note_until_it_is_forgotten(lab):
    boss = lab.start()
    waiting(lab, boss, "mail", 2, "2 days")
    boss.pauseQueue("mail")
    assert lab.only_finding("queue-not-draining")["severity"] == "info"
    lab.sql("UPDATE pgboss.queue SET paused_on = now() - interval '2 days'")
    paused = lab.only_finding("queue-not-draining")
    assert (paused["severity"], lab.call("queue_overview")["queues"][0]["paused"]) == ("warning", True)
    lab.follow(paused, boss)
    assert boss.fetch("mail")


def test_a_queue_that_was_just_resumed_is_given_time_to_start_moving(lab, monkeypatch):
    boss = lab.start()
    waiting(lab, boss, "mail", 3, "4 hours")
    boss.pauseQueue("mail")
    with monkeypatch.context() as service:
        remember(lab, service, minutes_ago=1)
        boss.resumeQueue("mail")
        assert lab.diagnose()["findings"] == []
    with monkeypatch.context() as later:
        remember(lab, later, minutes_ago=1)
        assert lab.only_finding("queue-not-draining")["severity"] == "warning"


def test_what_arrived_during_a_pause_is_not_a_growing_backlog(lab, monkeypatch):
    boss = lab.start()
    for minutes in (2, 7, 12, 30):
        waiting(lab, boss, "mail", 15, f"{minutes} minutes")
    boss.pauseQueue("mail")
    remember(lab, monkeypatch, minutes_ago=1)
    boss.resumeQueue("mail")
    boss.complete("mail", boss.fetch("mail")[0]["id"])
    assert lab.diagnose()["findings"] == []


def test_dead_letters_are_a_note_until_they_are_about_to_be_deleted(each_lab):
    boss = each_lab.start()
    boss.createQueue("morgue")
    boss.fail_jobs("mail", 3, "new Error('HTTP 429')", deadLetter="morgue")
    assert each_lab.diagnose()["findings"] == []
    each_lab.backdate("morgue", "2 days")
    note = each_lab.only_finding("dead-letter-unattended")
    assert (note["severity"], note["evidence"]["errorClass"]) == ("info", "rate_limit")
    each_lab.sql("UPDATE pgboss.job SET keep_until = now() + interval '2 hours' WHERE name = 'morgue'")
    warning = each_lab.only_finding("dead-letter-unattended")
    assert warning["severity"] == "warning"
    each_lab.follow(warning, boss)
    assert each_lab.diagnose()["status"] == "healthy"
    assert each_lab.count("mail", "retry") == (0 if each_lab.version.startswith("11") else 1)


@pytest.mark.parametrize("version", ["12.27.0", "12.40.0"])
def test_a_job_that_waits_for_a_failed_one_is_blocked_until_that_is_retried(lab, version):
    boss = lab.start(version)
    boss.createQueue("parts", {"retryLimit": 0})
    boss.createQueue("invoice")
    parts = [{"ref": ref, "name": "parts"} for ref in "ab"]
    ids = boss.flow([*parts, {"ref": "invoice", "name": "invoice", "dependsOn": ["a", "b"]}])
    lab.backdate("invoice", "2 hours")
    assert lab.diagnose()["findings"] == []
    boss.fetch("parts", {"batchSize": 2})
    boss.complete("parts", ids["a"])
    boss.fail("parts", ids["b"], {"message": "no stock"})

    blocked = lab.only_finding("blocked-flow")
    assert blocked["evidence"]["children"] == [{"queue": "parts", "id": ids["b"]}]
    flow = lab.call("get_flow", {"jobId": ids["invoice"]})
    assert [(job["id"], job["message"]) for job in flow["finished"] + flow["unfinished"]] == [
        (ids["a"], None),
        (ids["b"], "no stock"),
    ]
    lab.follow(blocked, boss)
    assert [job["id"] for job in boss.fetch("parts")] == [ids["b"]]


def test_a_role_made_before_flows_were_read_keeps_a_complete_report(lab):
    boss = lab.start()
    boss.createQueue("mail")
    boss.flow([{"ref": "a", "name": "mail"}, {"ref": "b", "name": "mail", "dependsOn": ["a"]}])
    lab.sql(f"REVOKE SELECT ON pgboss.job_dependency FROM {lab.role}")
    report = lab.diagnose()
    assert (report["status"], report["complete"]) == ("healthy", True)
    assert [(entry["rule"], entry["cause"]) for entry in gaps(report)] == [("blocked-flow", "denied")]


def test_a_silent_supervisor_is_a_warning_once_it_leaves_work_undone(each_lab):
    boss = each_lab.start()
    boss.take_jobs("mail", 1)
    boss.supervise()
    assert each_lab.diagnose()["findings"] == []
    claims = ", monitor_claim_on = NULL" if each_lab.version == "12.40.0" else ""
    each_lab.sql(f"UPDATE pgboss.queue SET monitor_on = now() - interval '2 hours'{claims}")
    assert each_lab.only_finding("maintenance-stalled")["severity"] == "info"
    each_lab.backdate("mail", "1 hour")
    [stalled] = findings(each_lab.diagnose(), "maintenance-stalled")
    assert (stalled["severity"], stalled["queues"]) == ("warning", [])
    each_lab.follow(stalled, boss)
    assert each_lab.diagnose()["status"] == "healthy"


def test_queue_metrics_count_over_time_and_give_percentiles(each_lab):
    boss = each_lab.start()
    each_lab.backdate("mail", "3 hours", boss.fail_jobs("mail", 2))
    boss.complete_jobs("mail", 5)
    each_lab.sql(
        "UPDATE pgboss.job SET start_after = started_on - interval '40s', completed_on = started_on "
        "WHERE state = 'completed'"
    )
    metrics = each_lab.call("get_queue_metrics", {"queue": "mail"})
    assert (metrics["completed"], metrics["failed"], metrics["waitSeconds"]["p50"]) == (5, 2, 40)
    assert [
        (bucket["completed"], bucket["failed"]) for bucket in metrics["buckets"] if any(list(bucket.values())[1:])
    ] == [(0, 2), (5, 0)]


def test_a_page_of_jobs_runs_on_from_one_source_into_the_next(lab):
    ids = [job_id for schema in ("one", "two") for job_id in lab.start(schema=schema).fail_jobs("Mail", 7)]
    pages = [lab.call("list_jobs", {"nameFilter": "mai", "limit": 5, "offset": offset}) for offset in (0, 5, 10)]
    assert [page["nextOffset"] for page in pages] == [5, 10, None]
    assert sorted(job["id"] for page in pages for job in page["jobs"]) == sorted(ids)


def test_one_past_outage_does_not_excuse_the_next(lab):
    boss = lab.start()
    waiting(lab, boss, "mail", 15, "10 hours")
    boss.complete("mail", [job["id"] for job in boss.fetch("mail", {"batchSize": 15})])
    boss.complete_jobs("mail", 10)
    lab.backdate("mail", "2 days")
    waiting(lab, boss, "mail", 2, "6 hours")
    assert lab.only_finding("queue-not-draining")["severity"] == "critical"


def test_workers_that_fell_behind_and_then_died_are_not_a_nightly_batch(lab):
    boss = lab.start()
    waiting(lab, boss, "mail", 6, "3 hours")
    boss.complete("mail", [job["id"] for job in boss.fetch("mail", {"batchSize": 3})])
    lab.backdate("mail", "80 minutes")
    assert lab.only_finding("queue-not-draining")["severity"] == "critical"


def test_queues_that_stopped_a_day_apart_are_two_faults(lab):
    boss = lab.start()
    waiting(lab, boss, "fax", 1, "1 day")
    waiting(lab, boss, "mail", 1, "20 minutes")
    assert sorted(finding["queues"] for finding in lab.diagnose()["findings"]) == [["fax"], ["mail"]]


@pytest.mark.parametrize("version", ["12.27.0", "12.40.0"])
def test_a_job_that_was_completed_without_a_start_is_no_sign_of_a_worker(lab, version):
    waiting(lab, lab.start(version), "mail", 4, "41 minutes")
    lab.sql("INSERT INTO pgboss.job (name, state, completed_on) VALUES ('mail', 'completed', now())")
    assert lab.only_finding("queue-not-draining")["evidence"]["lastTakenAt"] is None


@pytest.mark.parametrize("version", ["12.27.0", "12.40.0"])
def test_a_retry_from_before_the_window_still_shows_when_a_worker_was_last_there(lab, version):
    lab.start(version).fail_jobs("mail", 1, retryLimit=1)
    lab.backdate("mail", "30 hours")
    stopped = lab.only_finding("queue-not-draining")
    assert (stopped["severity"], "1d 6h" in stopped["explanation"]) == ("critical", True)
