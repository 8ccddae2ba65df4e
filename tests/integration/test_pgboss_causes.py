"""Root causes on a real pg-boss: faults that have no command of their own, chains, and healthy look-alikes."""

import json

from tests.support.javascript_endpoint import MOST_REQUESTS, javascript_endpoint, over
from tests.support.lab import call_tool, eventually
from tests.support.reports import report_of, tree
from tests.systems.pgboss_scenes import flow_of_work, lose_worker, orphan, send, supervised, waiting

REFUSED = "Object.assign(new Error('connect ECONNREFUSED 10.0.0.7:6379'), { code: 'ECONNREFUSED' })"


def beaten(lab):
    eventually(lambda: not lab.sql("SELECT 1 FROM pgboss.instance WHERE heartbeat_on = started_on"))
    lab.sql("UPDATE pgboss.instance SET heartbeat_seconds = 30")


def test_awkward_but_healthy_queues_are_no_warning(each_lab):
    boss = each_lab.start()
    boss.createQueue("serial", {"policy": "singleton"})
    send(boss, "serial", 5, singletonKey="42")
    boss.fetch("serial")
    each_lab.backdate("serial", "12 minutes")
    if not each_lab.version.startswith("11"):
        boss.createQueue("backoff", {"policy": "key_strict_fifo", "retryDelay": 600})
        send(boss, "backoff", 3, singletonKey="42")
        boss.fail("backoff", boss.fetch("backoff")[0]["id"])
    boss.createQueue("flaky", {"retryLimit": 9})
    send(boss, "flaky")
    for _ in range(4):
        boss.fail("flaky", boss.fetch("flaky")[0]["id"], {"message": "try later"})
    lose_worker(each_lab, boss, "flaky", 1)
    flow_of_work(each_lab, boss, "steady", 30, arriving=20, finishing=20)
    boss.createQueue("bulk")
    boss.insert("bulk", [{"data": {}}] * 200)
    each_lab.backdate("bulk", "20 minutes")
    boss.complete("bulk", [job["id"] for job in boss.fetch("bulk", {"batchSize": 80})])
    boss.createQueue("fleeting", {"retentionSeconds": 60})
    send(boss, "fleeting")
    boss.sendAfter("fleeting", {}, None, 30 * 86400)
    boss.js("await boss.send('fleeting', { blob: 'x'.repeat(900_000) })")
    each_lab.sql("CREATE INDEX ours ON pgboss.job_common (created_on)")
    [note] = report_of(each_lab)
    assert (note["queues"], note["severity"], note["evidence"]["kind"]) == (["bulk"], "info", "recovering")


def test_an_old_transaction_blocks_vacuum_and_the_backlog_grows(lab):
    boss = lab.start()
    lab.grant("pgboss", with_stats=True)
    lab.connect().execute("BEGIN; SELECT txid_current()")
    flow_of_work(lab, boss, "mail", 1, arriving=600, finishing=300, run_seconds=0.1)
    lab.sql("VACUUM ANALYZE pgboss.job_common")
    eventually(lambda: lab.sql("SELECT 1 FROM pg_stat_user_tables WHERE n_dead_tup >= 100"))
    low = {"vacuumMinDeadRows": 100, "vacuumBlockedAfterSeconds": 0, "notDrainingAfterSeconds": 45}
    found = report_of(lab, thresholds=low)
    assert tree(found) == [("vacuum-blocked",), ("backlog-growing", "vacuum-blocked")]


def test_a_growing_backlog_gives_its_rates(lab):
    flow_of_work(lab, lab.start(), "mail", 30, arriving=20, finishing=10)
    [growing] = report_of(lab)
    rates = [round(growing["evidence"][rate]) for rate in ("arrivedPerMinute", "finishedPerMinute")]
    assert (growing["rule"], rates) == ("backlog-growing", [20, 10])


def test_queues_that_stop_together_are_one_finding_unless_workers_live_on(each_lab):
    boss = each_lab.start()
    for queue in ("a", "b", "c"):
        boss.complete_jobs(queue, 2)
        each_lab.backdate(queue, "41 minutes")
        waiting(each_lab, boss, queue, 2, "40 minutes")
    [stopped] = report_of(each_lab)
    assert (stopped["queues"], stopped["evidence"]["allAtOnce"]) == (["a", "b", "c"], True)
    boss.complete_jobs("served", 1)
    assert tree(report_of(each_lab)) == [("queue-not-draining",)] * 3


def test_one_error_across_queues_is_one_storm_unless_it_is_noise(lab):
    boss = lab.start()
    queues = [f"queue{n}" for n in range(5)]
    for queue in queues:
        boss.fail_jobs(queue, 8, REFUSED)
    [storm] = report_of(lab)
    assert (storm["rule"], sorted(storm["queues"])) == ("retry-storm", queues)
    for queue in queues:
        boss.complete_jobs(queue, 800)
    assert report_of(lab) == []


def test_two_unrelated_faults_stay_two(lab):
    boss = lab.start()
    orphan(lab, boss, "images", "standard", behind=0)
    boss.fail_jobs("mail", 25, "new Error('HTTP 429')")
    assert sorted(tree(report_of(lab))) == [
        ("maintenance-stalled",),
        ("retry-storm",),
        ("stuck-jobs", "maintenance-stalled"),
    ]


def test_a_poison_job_that_has_run_out_of_attempts_is_not_to_be_retried(lab):
    boss = lab.start()
    boss.createQueue("pdf")
    send(boss, "pdf")
    lose_worker(lab, boss, "pdf", 3)
    [poison] = report_of(lab)
    assert (poison["rule"], poison["ongoing"], poison["evidence"]["mostStarts"]) == ("poison-job", False, 3)


def test_large_payloads_and_errors_are_seen_even_if_they_compress(each_lab):
    boss = each_lab.start()
    noise = "(await load('node:crypto')).randomBytes(450_000).toString('base64')"
    for queue, blob in (("random", noise), ("repetitive", "'x'.repeat(900_000)")):
        boss.createQueue(queue)
        boss.js(f"for (const n of [1, 2, 3]) await boss.send('{queue}', {{ blob: {blob} }})")
    boss.fail_jobs("wordy", 3, f"{{ message: 'no', response: {noise} }}")
    found = {(finding["queues"][0], finding["evidence"]["part"]) for finding in report_of(each_lab)}
    assert found == {("random", "payload"), ("repetitive", "payload"), ("wordy", "error")}


def test_registered_processes_tell_a_missing_consumer_from_a_hung_one(lab):
    boss, doomed = (lab.start(instanceHeartbeatSeconds=1) for _ in range(2))
    for queue in ("fetched", "hung", "orphaned"):
        boss.complete_jobs(queue, 1)
        lab.backdate(queue, "2 hours")
    boss.createQueue("misspelt")
    boss.js("await boss.work('hung', { pollingIntervalSeconds: 600 }, () => {})")
    doomed.js("await boss.work('orphaned', () => {})")
    eventually(lambda: len(lab.sql("SELECT 1 FROM pgboss.instance WHERE workers <> '[]'")) == 2)
    doomed.kill()
    lab.sql("UPDATE pgboss.instance SET heartbeat_on = now() - interval '1h' WHERE workers::text ~ 'orphaned'")
    beaten(lab)
    for queue in ("fetched", "hung", "orphaned", "misspelt"):
        waiting(lab, boss, queue, 1, "30 minutes")
    boss.complete_jobs("served", 1)

    def kinds():
        return {(each["queues"][0], each["evidence"].get("kind", each["rule"])) for each in report_of(lab)}

    stops = {("fetched", "stopped"), ("hung", "stopped")}
    assert kinds() == {
        *stops,
        ("orphaned", "no_consumer"),
        ("misspelt", "no_consumer"),
        ("misspelt", "unknown-handler"),
    }
    lab.start()
    assert kinds() == {*stops, ("orphaned", "stopped"), ("misspelt", "stopped")}


def test_a_supervisor_is_held_to_its_own_interval(lab):
    boss = lab.start(supervise=True, superviseIntervalSeconds=3600)
    boss.createQueue("mail")
    supervised(lab, "50 minutes")
    assert report_of(lab) == []
    lab.sql("""UPDATE pgboss.instance SET config = config || '{"superviseIntervalSeconds": 60}'""")
    assert [finding["severity"] for finding in report_of(lab)] == ["info"]
    lab.sql("UPDATE pgboss.instance SET started_on = now() - interval '1 day'")
    [stalled] = report_of(lab)
    assert (stalled["severity"], stalled["evidence"]["periodSeconds"]) == ("warning", 60)


def test_stored_warnings_are_evidence_and_the_newer_tables_are_optional(lab):
    boss = lab.start(persistWarnings=True, warningQueueSize=1)
    boss.createQueue("mail")
    waiting(lab, boss, "mail", 3, "30 minutes")
    boss.supervise()
    [stopped] = report_of(lab)
    assert [(each["type"], each["queue"]) for each in stopped["evidence"]["libraryWarnings"]] == [
        ("queue_backlog", "mail")
    ]
    lab.sql(f"REVOKE SELECT ON pgboss.warning, pgboss.bam, pgboss.instance FROM {lab.role}")
    assert "libraryWarnings" not in report_of(lab)[0]["evidence"]


def test_an_upgrade_is_no_drift_until_its_index_builds_stall_or_fail(lab):
    old = lab.start("11.1.2")
    old.createQueue("mail", {"policy": "stately", "partition": True})
    old.kill()
    lab.start(__test__throw_bam="not now").kill()
    assert report_of(lab) == []
    lab.sql("UPDATE pgboss.bam SET created_on = created_on - interval '2 hours'")
    assert [finding["evidence"]["kind"] for finding in report_of(lab)] == ["migration_pending"]
    lab.sql(
        "UPDATE pgboss.bam SET status = 'failed', error = 'disk full' WHERE id IN (SELECT id FROM pgboss.bam LIMIT 1)"
    )
    assert [finding["evidence"]["error"] for finding in report_of(lab)] == ["disk full"]
    lab.start(bamIntervalSeconds=10, __test__bypass_bam_interval_check=True)

    def is_done():
        lab.sql("UPDATE pgboss.version SET bam_on = NULL")
        return not lab.sql("SELECT 1 FROM pgboss.bam WHERE status <> 'completed'")

    eventually(is_done)
    assert report_of(lab) == []


def test_a_schema_that_disagrees_with_its_version_has_drifted(lab):
    boss = lab.start()
    boss.createQueue("mail", {"partition": True})
    send(boss, "mail")

    def drift_after(change):
        lab.sql(change)
        return [(finding["evidence"]["kind"], finding["severity"]) for finding in report_of(lab)]

    assert drift_after("UPDATE pgboss.version SET version = 37") == [("version", "warning")]
    lab.sql("UPDATE pgboss.version SET version = 48")
    assert drift_after("UPDATE pgboss.queue SET table_name = 'job_common'") == [("stranded_jobs", "warning")]
    lab.sql("DELETE FROM pgboss.job")
    assert drift_after("ALTER FUNCTION pgboss.job_now RENAME TO gone") == [("missing", "critical")]
    assert drift_after("ALTER TABLE pgboss.job DROP COLUMN trace_context") == [("version", "critical")]


def test_every_closer_look_at_once_fits_an_endpoint(each_lab):
    boss = each_lab.start()
    boss.createQueue("morgue")
    boss.fail_jobs("storm", 25, deadLetter="morgue")
    for queue in ("one", "two"):
        orphan(each_lab, boss, queue, "singleton")
    each_lab.sql("UPDATE pgboss.job SET keep_until = now() WHERE name = 'one'")
    if not each_lab.version.startswith("11"):
        boss.flow([{"ref": "a", "name": "storm"}, {"ref": "b", "name": "storm", "dependsOn": ["a"]}])
    each_lab.sql(f"ALTER SCHEMA pgboss RENAME TO {'q' * 63}")
    with javascript_endpoint(each_lab) as (url, received):
        report = call_tool(over(url), "diagnose")
        lengths = [len(json.loads(request.body)["query"]) for request in received]
    assert (report["complete"], len(lengths) <= MOST_REQUESTS, max(lengths) < 10_000) == (True, True, True), lengths
    assert [each["id"] for each in report["findings"]] == [each["id"] for each in each_lab.diagnose()["findings"]]
