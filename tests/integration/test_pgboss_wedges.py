"""Faults in which pg-boss's own machinery wedges a queue, with their healthy look-alikes and their recovery."""

import json
import time

import pytest

from tests.support.javascript_endpoint import javascript_endpoint, over
from tests.support.lab import call_tool, eventually, findings
from tests.support.servers import fresh_lab
from tests.systems.pgboss_scenes import send, ticks

EAGER = {"monitorIntervalSeconds": 1, "maintenanceIntervalSeconds": 1, "queueCacheIntervalSeconds": 1}
BEATING = {"instanceHeartbeatSeconds": 1}


@pytest.fixture(params=["11.1.2", "12.27.0"])
def older_lab(request, server_url, node):
    with fresh_lab(server_url, node, request.param) as lab:
        yield lab


def found(lab, rule):
    """The rule's findings, once every `verify` query of the report has run."""
    report = lab.diagnose()
    assert report["complete"], report["summary"]
    for finding in report["findings"]:
        lab.connect(lab.url).execute(finding["verify"]).fetchall()
    return findings(report, rule)


def alarms(lab):
    return [(each["rule"], each["summary"]) for each in lab.diagnose()["findings"] if each["severity"] != "info"]


def keys_fetched(boss, queue, **options):
    return [job["singletonKey"] for job in boss.fetch(queue, {"includeMetadata": True, **options})]


def long_job_with_another_behind_it(lab, boss, policy, others):
    boss.createQueue("sync", {"policy": policy, "expireInSeconds": 7200})
    send(boss, "sync", singletonKey="a")
    boss.fetch("sync")
    for key in ["a", *others]:
        send(boss, "sync", singletonKey=key)
    lab.backdate("sync", "30 minutes")


@pytest.mark.parametrize("policy", ["stately", "singleton"])
def test_a_fetch_that_collides_with_a_running_key_starves_the_others(older_lab, policy):
    lab, boss = older_lab, older_lab.start()
    lab.follow_by_actions()
    long_job_with_another_behind_it(lab, boss, policy, "bc")
    assert boss.fetch("sync") == []
    [wedge] = found(lab, "blocked-key")
    assert 'collide with its unique index on key "a"' in wedge["summary"]
    assert (wedge["severity"], wedge["evidence"]["waitingWithOtherKeys"]) == ("warning", 2)
    assert [each["id"] for each in lab.diagnose()["findings"] if not each["causedBy"]] == [wedge["id"]]
    lab.follow(wedge, boss)
    lab.follow(wedge, boss)
    assert found(lab, "blocked-key") == []
    assert keys_fetched(boss, "sync") + keys_fetched(boss, "sync") == ["b", "c"]
    assert lab.count("sync", "active") == 3


def test_a_long_job_that_starves_no_other_key_is_quiet(each_lab):
    boss = each_lab.start(**EAGER)
    long_job_with_another_behind_it(each_lab, boss, "stately", "")
    assert alarms(each_lab) == []
    send(boss, "sync", singletonKey="b")
    each_lab.backdate("sync", "20 minutes")
    boss.supervise()
    assert alarms(each_lab) == []
    assert eventually(lambda: keys_fetched(boss, "sync")) == ["b"]


def batches_then(lab, boss, policy, keys, size):
    boss.createQueue("sync", {"policy": policy})
    for key in "xyz":
        send(boss, "sync", singletonKey=key)
    while jobs := boss.fetch("sync", {"batchSize": size}):
        boss.complete("sync", [job["id"] for job in jobs])
    for key in keys:
        boss.insert("sync", [{"data": {}, "singletonKey": key}])
    lab.backdate("sync", "30 minutes")


def test_a_batch_with_a_missing_and_an_empty_key_collides(each_lab):
    boss = each_lab.start()
    batches_then(each_lab, boss, "singleton", [None, "", "b"], 3)
    assert boss.fetch("sync", {"batchSize": 3}) == []
    boss.complete_jobs("mail", 1)
    [wedge] = found(each_lab, "blocked-key")
    assert wedge["severity"] == "warning"
    assert "each batch holds two jobs with that key" in wedge["summary"]
    assert "batchSize: 1" in wedge["recovery"][1]["step"]
    while jobs := boss.fetch("sync", {"batchSize": 1}):
        boss.complete("sync", jobs[0]["id"])
    assert (each_lab.count("sync", "completed"), alarms(each_lab)) == (6, [])


@pytest.mark.parametrize(
    ("version", "size", "collides"), [("12.27.0", 3, True), ("12.27.0", 1, False), ("12.40.0", 3, False)]
)
def test_a_batch_of_one_ordered_key_collides_only_where_it_is_not_thinned(server_url, node, version, size, collides):
    with fresh_lab(server_url, node, version) as lab:
        boss = lab.start()
        batches_then(lab, boss, "key_strict_fifo", "aab", size)
        assert [each["evidence"]["holderState"] for each in found(lab, "blocked-key")] == ["batched"] * collides
        assert (boss.fetch("sync", {"batchSize": size}) == []) is collides


@pytest.mark.parametrize("key", ["a", None])
def test_a_stale_cache_keeps_a_key_from_being_fetched(each_lab, key):
    lab, boss = each_lab, each_lab.start(**EAGER)
    each_lab.follow_by_actions()
    boss.createQueue("sync", {"policy": "singleton"})
    boss.insert("sync", [{"data": {}, "singletonKey": key}] * 3)
    lab.backdate("sync", "30 minutes")
    [running] = boss.fetch("sync")
    boss.supervise()
    boss.complete("sync", running["id"])
    assert found(lab, "blocked-key") == []
    lab.backdate("sync", "20 minutes")
    if lab.version == "12.40.0":
        assert (found(lab, "blocked-key"), keys_fetched(boss, "sync")) == ([], [key])
        return
    time.sleep(1.2)
    assert boss.fetch("sync") == []
    lab.sql("UPDATE pgboss.queue SET monitor_on = monitor_on - interval '20 minutes'")
    assert [each["severity"] for each in found(lab, "blocked-key")] == ["info"]
    boss.complete_jobs("mail", 1)
    [stale] = found(lab, "blocked-key")
    assert [each["causedBy"] for each in found(lab, "queue-not-draining")] == [[stale["id"]]]
    assert (stale["evidence"]["holderState"], stale["evidence"]["waiting"]) == ("cached", 2)
    assert stale["summary"].startswith("A stale cache of running keys")
    assert [row["cached_as_active"] for row in lab.connect(lab.url).execute(stale["verify"])] == [True]
    lab.follow(stale, boss)
    assert eventually(lambda: keys_fetched(boss, "sync")) == [key]
    assert alarms(lab) == []


def failed_pass(boss):
    return boss.js("return await boss.supervise().then(() => null, error => error.message)")


def expired_job(lab, boss):
    boss.take_jobs("mail", 1, expireInSeconds=60)
    lab.backdate("mail", "30 minutes")


REFUSE = "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';"
OBSTACLES = {
    "the foreign key pinned of outbox": (
        "CREATE TABLE outbox AS SELECT name, id FROM pgboss.job; ALTER TABLE outbox ADD CONSTRAINT pinned "
        "FOREIGN KEY (name, id) REFERENCES pgboss.job ON DELETE RESTRICT",
        "DROP TABLE outbox",
    ),
    "the trigger audit": (
        f"{REFUSE} CREATE TRIGGER audit BEFORE DELETE ON pgboss.job FOR EACH ROW EXECUTE FUNCTION refuse()",
        "DROP TRIGGER audit ON pgboss.job",
    ),
    None: (
        "ALTER TABLE pgboss.job ADD CONSTRAINT odd CHECK (state <> 'retry')",
        "ALTER TABLE pgboss.job DROP CONSTRAINT odd",
    ),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_a_pass_that_aborts_leaves_expired_jobs_behind_fresh_stamps(each_lab, cause):
    lab, boss = each_lab, each_lab.start()
    expired_job(lab, boss)
    lab.sql(OBSTACLES[cause][0])
    assert failed_pass(boss)
    [failing], [stuck] = found(lab, "maintenance-stalled"), found(lab, "stuck-jobs")
    assert "starts but does not finish" in failing["summary"]
    assert cause in failing["summary"] if cause else failing["evidence"]["likelyCause"] is None
    assert stuck["causedBy"] == [failing["id"]]
    lab.sql(OBSTACLES[cause][1])
    lab.follow(failing, boss)
    assert (lab.count("mail", "retry"), alarms(lab)) == (1, [])


def test_a_pass_that_cannot_delete_old_jobs_names_the_foreign_key(each_lab):
    lab, boss = each_lab, each_lab.start()
    boss.complete_jobs("mail", 120)
    lab.backdate("mail", "10 days")
    lab.sql(OBSTACLES["the foreign key pinned of outbox"][0].removesuffix(" ON DELETE RESTRICT"))
    assert failed_pass(boss)
    [failing] = found(lab, "maintenance-stalled")
    assert "pinned of outbox forbids deleting jobs: old jobs are not deleted" in failing["summary"]
    lab.sql("DROP TABLE outbox")
    lab.follow(failing, boss)
    assert (lab.count("mail", "completed"), alarms(lab)) == (0, [])


def test_a_pass_that_ends_at_a_missing_table_never_reaches_later_queues(older_lab):
    lab, boss = older_lab, older_lab.start()
    boss.createQueue("gone", {"partition": True})
    expired_job(lab, boss)
    lab.sql(f"DROP TABLE pgboss.{boss.getQueue('gone')['table']}")
    assert boss.js("return await boss.supervise('gone').then(() => null, error => error.message)")
    [failing] = found(lab, "maintenance-stalled")
    assert failing["evidence"]["likelyCause"].endswith("is missing")
    lab.sql("DELETE FROM pgboss.queue WHERE name = 'gone'")
    lab.follow(failing, boss)
    assert lab.count("mail", "retry") == 1


def test_a_pass_that_cannot_count_the_jobs_says_so(lab):
    boss = lab.start()
    expired_job(lab, boss)
    lab.sql("UPDATE pgboss.queue SET monitor_on = now() - interval '1 hour'")
    lab.sql("ALTER TABLE pgboss.queue ADD CHECK (active_count = 0)")
    assert failed_pass(boss)
    [failing] = found(lab, "maintenance-stalled")
    assert "counting the jobs" in failing["summary"]


def test_a_job_that_expired_since_the_last_pass_is_no_sign_of_a_failed_one(each_lab):
    boss = each_lab.start()
    boss.take_jobs("mail", 1, expireInSeconds=60)
    boss.supervise()
    each_lab.backdate("mail", "8 minutes")
    for stamp in ["monitor_on", *["monitor_claim_on"] * (each_lab.version == "12.40.0")]:
        each_lab.sql(f"UPDATE pgboss.queue SET {stamp} = {stamp} - interval '8 minutes'")
    assert found(each_lab, "maintenance-stalled") == []


def test_ticks_that_gather_in_a_pause_are_left_to_its_note(lab):
    boss = lab.start()
    boss.createQueue("sync")
    ticks(lab, "sync", [""], 4)
    assert found(lab, "cron-pileup")
    boss.pauseQueue("sync")
    [pause] = found(lab, "queue-not-draining")
    assert (pause["severity"], found(lab, "cron-pileup")) == ("info", [])


def worker(lab, queue, handler="await new Promise(() => {})"):
    process = lab.start(**BEATING)
    process.js(f"await boss.work({json.dumps(queue)}, {{ pollingIntervalSeconds: 0.5 }}, async () => {{ {handler} }})")
    return process


def until_reported(lab, jobs):
    """Waits until every process has sent a heartbeat well after these jobs were taken."""
    eventually(lambda: lab.sql("SELECT count(*) FROM pgboss.job WHERE state = 'active'")[0]["count"] == jobs)
    early = (
        "SELECT FROM pgboss.instance WHERE heartbeat_on < (SELECT max(started_on) FROM pgboss.job) + interval '1.1s'"
    )
    eventually(lambda: not lab.sql(early))


def until_one_is_silent(lab):
    eventually(lambda: lab.sql("SELECT 1 FROM pgboss.instance WHERE heartbeat_on < now() - interval '3.1s'"))
    # The live ones must not pass for dead on a busy machine.
    lab.sql("UPDATE pgboss.instance SET heartbeat_seconds = 30 WHERE heartbeat_on > now() - interval '3s'")


@pytest.mark.parametrize("rule", ["stuck-jobs", "blocked-key"])
def test_the_job_of_a_killed_process_is_stuck_within_its_expiry(lab, rule):
    boss = lab.start(**BEATING)
    boss.createQueue("sync", {"policy": "singleton", "expireInSeconds": 7200})
    send(boss, "sync", 3)
    doomed = worker(lab, "sync")
    eventually(lambda: lab.count("sync", "active"))
    worker(lab, "sync", handler="")
    until_reported(lab, 1)
    assert alarms(lab) == []
    doomed.kill()
    until_one_is_silent(lab)
    [stuck], [blocked] = found(lab, "stuck-jobs"), found(lab, "blocked-key")
    assert "left by a process that died" in stuck["summary"]
    assert stuck["evidence"]["workers"][0].endswith(f":{doomed.process.pid}")
    assert (stuck["evidence"]["basis"], blocked["causedBy"]) == ("process", [stuck["id"]])
    with javascript_endpoint(lab) as (url, _):
        assert {each["id"] for each in call_tool(over(url), "diagnose")["findings"]} == {stuck["id"], blocked["id"]}
    for _ in range(2):
        lab.follow(stuck if rule == "stuck-jobs" else blocked, boss)
    eventually(lambda: lab.count("sync", "completed") == 3)
    assert alarms(lab) == []


def test_only_the_dead_processes_job_is_taken_back(lab):
    boss = lab.start(**BEATING)
    boss.createQueue("sync")
    lost = boss.send("sync", {})
    doomed = worker(lab, "sync")
    until_reported(lab, 1)
    worker(lab, "sync")
    kept = boss.send("sync", {})
    until_reported(lab, 2)
    doomed.kill()
    until_one_is_silent(lab)
    [stuck] = found(lab, "stuck-jobs")
    assert stuck["evidence"]["sampleJobIds"] == [lost]
    lab.follow(stuck, boss)
    assert [boss.getJobById("sync", each)["state"] for each in (lost, kept)] == ["retry", "active"]


@pytest.mark.parametrize("taker", ["worker", "fetch"])
def test_a_death_is_no_sign_while_a_live_process_may_have_the_job(lab, taker):
    boss, doomed = lab.start(**BEATING), lab.start(**BEATING)
    boss.createQueue("sync")
    send(boss, "sync")
    worker(lab, "sync") if taker == "worker" else boss.fetch("sync")
    until_reported(lab, 1)
    doomed.kill()
    until_one_is_silent(lab)
    assert alarms(lab) == []


def test_a_process_with_a_blocked_event_loop_is_not_dead(lab):
    boss = lab.start(**BEATING)
    boss.createQueue("sync")
    block = "await sleep(2500); Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 60_000)"
    blocked = worker(lab, "sync", block)
    send(boss, "sync")
    until_one_is_silent(lab)
    assert alarms(lab) == []
    blocked.kill()
    assert eventually(lambda: found(lab, "stuck-jobs"))
