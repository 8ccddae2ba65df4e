"""retry-storm, expiry-overrun, stuck-jobs, retention-window and dead-queue, on what pg-boss really writes."""

import pytest

from tests.support.lab import eventually, findings, gaps

RATE_LIMIT = "new Error(`HTTP 429: quota exceeded for request ${crypto.randomUUID()} at ${new Date().toISOString()}`)"


def test_a_night_of_one_rate_limit_is_one_ended_finding(each_lab):
    each_lab.start().fail_jobs("mail", 875, RATE_LIMIT)
    each_lab.sql("""
        UPDATE pgboss.job SET completed_on = now() - interval '3 hours' - n * interval '10 seconds'
        FROM (SELECT id, row_number() OVER () AS n FROM pgboss.job) AS numbered WHERE numbered.id = job.id""")
    storm = each_lab.only_finding("retry-storm")
    assert (storm["severity"], storm["ongoing"], storm["queues"]) == ("warning", False, ["mail"])
    evidence = storm["evidence"]
    assert (evidence["failures"], evidence["dominantShare"], evidence["errorClass"]) == (875, 1, "rate_limit")
    assert [row["count"] for row in each_lab.verified_rows] == [875]


def test_jobs_that_are_still_retrying_count_and_the_id_holds_as_the_storm_grows(each_lab):
    boss = each_lab.start()
    boss.fail_jobs("mail", 30, RATE_LIMIT, retryLimit=5, retryDelay=600)
    before = each_lab.only_finding("retry-storm")
    assert (before["ongoing"], before["severity"], before["evidence"]["stillRetrying"]) == (True, "warning", 30)
    boss.fail_jobs("mail", 90, RATE_LIMIT)
    after = each_lab.only_finding("retry-storm")
    assert (after["id"], after["severity"], after["evidence"]["failures"]) == (before["id"], "critical", 120)


@pytest.mark.parametrize(
    "errors",
    [
        "n < 30 ? new Error(`It's rate limited; request ${n}`) : new Error('No such user')",
        "new Error(`Request failed with status code ${n < 30 ? 429 : 404}`)",
    ],
    ids=["told apart by a phrase", "told apart by the status alone"],
)
def test_the_recovery_retries_only_the_storms_jobs(each_lab, errors):
    boss = each_lab.start()
    ids = boss.fail_jobs("mail", 35, errors)
    storm = each_lab.only_finding("retry-storm")
    each_lab.follow(storm, boss)
    assert each_lab.count("mail", "retry") == 1
    each_lab.sql(storm["recovery"][-1]["sql"].replace("LIMIT 1)", "LIMIT 50)"))
    assert {job["id"] for job in boss.fetch("mail", {"batchSize": 50})} == set(ids[:30])
    assert boss.getQueue("mail")["retryBackoff"]


def test_a_small_share_of_a_busy_queue_is_no_storm(each_lab):
    boss = each_lab.start()
    boss.fail_jobs("mail", 30)
    boss.complete_jobs("mail", 1000)
    report = each_lab.diagnose()
    assert (report["status"], report["findings"]) == ("healthy", [])
    assert "30 jobs failed in the window" in report["summary"]


def test_dead_letter_copies_are_not_a_second_storm(each_lab):
    boss = each_lab.start()
    boss.createQueue("morgue")
    boss.fail_jobs("mail", 30, deadLetter="morgue")
    assert each_lab.count("morgue", "created") == 30
    storm = each_lab.only_finding("retry-storm")
    assert (storm["queues"], "redrive" in storm["avoid"][-1]) == (["mail"], True)


def test_jobs_interrupted_by_a_deploy_are_no_storm(each_lab):
    boss = each_lab.start()
    boss.createQueue("mail")
    boss.insert("mail", [{"data": {}}] * 30)
    boss.js("boss.work('mail', { batchSize: 30 }, () => sleep(60000))")
    eventually(lambda: each_lab.count("mail", "active") == 30)
    boss.js("boss.stop({ timeout: 1000, close: false })")
    eventually(lambda: each_lab.count("mail", "retry") == 30)
    assert each_lab.diagnose()["findings"] == []


def test_more_errors_than_the_cap_leave_an_exact_remainder(lab):
    lab.start().fail_jobs("mail", 100, "new Error('odd ' + 'x'.repeat(n))")
    errors = lab.call("failed_jobs")["errors"]
    assert (len(errors), errors[0]["count"], sum(error["count"] for error in errors)) == (31, 70, 100)
    report = lab.diagnose()
    assert report["findings"] == []
    assert "100 jobs failed in a burst, with errors too varied" in gaps(report)[0]["reason"]


def test_a_storm_in_the_last_of_2000_queues_is_found_with_its_exact_count(lab):
    boss = lab.start()
    boss.js("for (let n = 0; n < 1999; n++) await boss.createQueue(`queue-${n}`)")
    lab.sql("""
        INSERT INTO pgboss.job (name, state, started_on, completed_on, output)
        SELECT name, 'failed', now(), now(), jsonb_build_object('message', translate(name, '0123456789', 'abcdefghij'))
        FROM pgboss.queue WHERE name LIKE 'queue-%'""")
    boss.fail_jobs("zzz-last", 640, RATE_LIMIT)
    assert lab.only_finding("retry-storm", max_rows=500)["evidence"]["failures"] == 640
    overview = lab.call("queue_overview", {"limit": 2000}, max_rows=500)
    assert (overview["total"], len(overview["queues"]), overview["truncated"]) == (2000, 500, True)


def test_a_nightly_sweep_that_outgrew_its_expiry(each_lab):
    boss = each_lab.start()
    boss.createQueue("sweep", {"expireInSeconds": 1, "retryLimit": 0})
    ids = [boss.send("sweep") for _ in range(3)]
    boss.js("await boss.work('sweep', { batchSize: 3 }, () => sleep(3000))")
    eventually(lambda: each_lab.count("sweep", "failed") == 3)
    for days, job_id in enumerate(ids):
        each_lab.backdate("sweep", f"{days} days 8 hours", [job_id])

    overrun = each_lab.only_finding("expiry-overrun")
    assert (overrun["evidence"]["runs"], overrun["ongoing"], len(each_lab.verified_rows)) == (3, True, 3)
    each_lab.follow(overrun, boss)
    assert boss.getQueue("sweep")["expireInSeconds"] == 2

    each_lab.backdate("sweep", "1 day")
    assert each_lab.diagnose()["findings"] == []


def test_one_crash_is_a_lost_worker_and_not_an_overrun(each_lab):
    boss = each_lab.start()
    boss.take_jobs("resize", 25, retryLimit=0)
    each_lab.backdate("resize", "1 hour")
    boss.supervise("resize")
    lost = each_lab.only_finding("stuck-jobs")
    assert (lost["ongoing"], lost["evidence"]["failedAfterReclaim"]) == (False, 25)
    each_lab.follow(lost, boss)
    assert each_lab.count("resize", "retry") == 25


def test_a_job_that_loses_its_worker_night_after_night_is_an_overrun(lab):
    boss = lab.start()
    ids = boss.take_jobs("sweep", 3, retryLimit=0)
    lab.backdate("sweep", "16 minutes")
    boss.supervise("sweep")
    for days, job_id in enumerate(ids):
        lab.backdate("sweep", f"{days} days", [job_id])
    assert lab.only_finding("expiry-overrun")["evidence"]["neverReportedBack"] == 3


def test_a_killed_workers_jobs_are_stuck_once_past_their_expiry(each_lab):
    worker = each_lab.start()
    ids = worker.take_jobs("resize", 7)
    worker.kill()
    each_lab.backdate("resize", "16 minutes")
    assert each_lab.diagnose()["findings"] == []

    each_lab.backdate("resize", "3 hours", ids[:5])
    stuck = each_lab.only_finding("stuck-jobs", max_rows=2, disabled_rules="maintenance-stalled")
    assert (stuck["severity"], stuck["evidence"]["stuck"], stuck["evidence"]["basis"]) == ("critical", 5, "age")
    assert "no heartbeats, so this goes by age" in stuck["explanation"]
    listed = each_lab.call("stuck_jobs")
    assert {job["id"] for job in listed["jobs"]} == set(ids[:5])
    assert bool(listed["notes"]) == each_lab.version.startswith("11")
    assert each_lab.call("stuck_jobs", {"olderThanSeconds": 60, "limit": 1})["total"] == 7

    each_lab.follow(stuck, each_lab.start())
    assert each_lab.count("resize", "retry") == 5
    assert each_lab.diagnose()["findings"] == []


@pytest.mark.parametrize("version", ["12.27.0", "12.40.0"])
def test_heartbeats_tell_a_dead_worker_from_a_long_job(lab, version):
    dead, _alive = lab.start(version).take_jobs("video", 2, heartbeatSeconds=10, expireInSeconds=20 * 3600)
    lab.backdate("video", "5 hours")
    lab.sql("UPDATE pgboss.job SET heartbeat_on = now() - interval '40 seconds' WHERE id = %s", dead)
    evidence = lab.only_finding("stuck-jobs")["evidence"]
    assert (evidence["basis"], evidence["sampleJobIds"]) == ("heartbeat", [dead])
    [job] = lab.call("stuck_jobs")["jobs"]
    assert (job["id"], job["heartbeatSeconds"], job["heartbeatAgeSeconds"] >= 40) == (dead, 10, True)


def test_old_failures_are_a_note_and_their_cleanup_spares_new_ones(each_lab):
    boss = each_lab.start()
    ids = boss.fail_jobs("export", 32)
    each_lab.backdate("export", "3 days", ids[:30])
    note = each_lab.only_finding("retention-window")
    assert (note["evidence"]["failedBeforeWindow"], note["evidence"]["failedInWindow"]) == (30, 2)
    assert each_lab.diagnose()["status"] == "healthy"
    assert findings(each_lab.call("diagnose", {"windowHours": 100}), "retention-window") == []
    each_lab.follow(note, boss)
    assert each_lab.count("export", "failed") == 2


def test_only_the_queue_with_no_purpose_is_dead(each_lab):
    boss = each_lab.start(schedule=True)
    for name in ("dropped", "morgue", "yearly", "deferred"):
        boss.createQueue(name)
    boss.createQueue("forgetful", {"deleteAfterSeconds": 60, "deadLetter": "morgue"})
    boss.complete_jobs("busy", 1)
    boss.schedule("yearly", "0 0 29 2 *")
    boss.sendAfter("deferred", {}, None, 86400)
    each_lab.sql("UPDATE pgboss.queue SET created_on = now() - interval '40 days'")
    boss.createQueue("new")

    note = each_lab.only_finding("dead-queue")
    assert note["queues"] == ["dropped"]
    each_lab.follow(note, boss)
    assert each_lab.diagnose()["findings"] == []


@pytest.mark.parametrize(
    "error",
    [
        "new Error(`status code 429: GET https://api.test/repos/${'x'.repeat(n)}`)",
        "new Error(`getaddrinfo EAI_AGAIN ${'x'.repeat(n + 1)}.example.com`)",
        "new Error(['HTTP 502', 'HTTP 503', 'socket hang up'][n % 3])",
    ],
    ids=["paths", "hosts", "one outage, three errors"],
)
def test_varying_words_do_not_hide_a_storm(lab, error):
    lab.start().fail_jobs("mail", 90, error)
    assert lab.only_finding("retry-storm")["evidence"]["dominantShare"] == 1


def test_a_huge_storm_has_an_exact_total_and_shares_that_are_marked_as_estimates(lab):
    lab.start().createQueue("mail")
    lab.sql("""
        INSERT INTO pgboss.job (name, state, started_on, completed_on, output)
        SELECT 'mail', 'failed', at, at,
               jsonb_build_object('message', CASE WHEN n % 10 = 0 THEN 'boom' ELSE 'HTTP 429 ' || md5(n::text) END)
        FROM generate_series(1, 90000) AS n, LATERAL (SELECT now() - n * interval '10ms' AS at) AS shape""")
    evidence = lab.only_finding("retry-storm")["evidence"]
    assert (evidence["failures"], evidence["sharesAreEstimates"]) == (90_000, True)
    assert evidence["dominantShare"] == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("policy", ["stately", "exclusive"])
def test_the_retry_respects_a_policy_of_one_job_per_key(each_lab, policy):
    boss = each_lab.start()
    boss.createQueue("sync", {"policy": policy, "retryLimit": 0})
    for n in range(24):
        job_id = boss.send("sync", {}, {"singletonKey": f"key-{n % 3}"})
        boss.fetch("sync")
        boss.fail("sync", job_id, {"message": "it went wrong"})
    boss.send("sync", {}, {"singletonKey": "key-0"})
    retry = each_lab.only_finding("retry-storm")["recovery"][-1]["sql"].replace("LIMIT 1)", "LIMIT 50)")
    assert [each_lab.sql(retry), each_lab.sql(retry)] == [2, 0]


def test_failing_a_dead_workers_jobs_by_hand_is_no_overrun(lab):
    boss = lab.start()
    ids = boss.take_jobs("resize", 5, retryLimit=0)
    lab.backdate("resize", "1 hour")
    boss.fail("resize", ids)
    assert lab.diagnose()["findings"] == []
