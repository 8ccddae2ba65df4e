"""Runs pg-boss's recovery commands as printed, and checks what they touched."""

import pytest

from tests.support.lab import eventually
from tests.support.reports import report_of, tree
from tests.systems.pgboss_scenes import changed_by, drain, lose_worker, orphan, send, supervised, ticks, waiting

TWELVE = ["12.27.0", "12.40.0"]


def of_rule(found, rule):
    return {finding["queues"][0]: finding for finding in found if finding["rule"] == rule}


def test_a_dead_workers_key_is_freed_under_each_policy(each_lab):
    boss = each_lab.start()
    behind = {"singleton": 3, "stately": 1, "exclusive": 0}
    behind |= {} if each_lab.version.startswith("11") else {"key_strict_fifo": 2}
    scenes = {policy: orphan(each_lab, boss, policy, policy, count) for policy, count in behind.items()}
    found = each_lab.call("diagnose", {"limit": 20})["findings"]
    chain = [("maintenance-stalled",), ("stuck-jobs", "maintenance-stalled")]
    chain += [("blocked-key", "stuck-jobs"), ("queue-not-draining", "blocked-key")]
    for policy, (holder, ids) in scenes.items():
        story = [finding for finding in found if finding["queues"] == [policy]]
        assert tree([found[0], *story]) == chain[: 4 if ids else 3]
        assert (story[1]["evidence"]["holderId"], story[1]["evidence"]["waiting"]) == (holder, len(ids))
        assert story[1]["causedBy"] == [story[0]["id"]]
        assert changed_by(each_lab, boss, story[1]) == {holder}
        assert {holder, *ids} <= set(drain(each_lab, boss, policy))
        assert changed_by(each_lab, boss, story[1]) == set()
    assert report_of(each_lab) == []


@pytest.mark.parametrize("version", TWELVE)
def test_a_failed_holder_is_retried_in_order_or_skipped(lab, version):
    boss = lab.start(version)
    lab.follow_by_actions()
    lines = {}
    for queue in ("retried", "skipped"):
        boss.createQueue(queue, {"policy": "key_strict_fifo", "retryLimit": 0})
        lines[queue] = send(boss, queue, 3, singletonKey="42")
        boss.fail(queue, boss.fetch(queue)[0]["id"], {"message": "no such account"})
    found = of_rule(report_of(lab), "blocked-key")
    assert found["retried"]["evidence"]["holderError"] == "no such account"
    assert ("other keys are held up" in found["retried"]["explanation"]) == (version == "12.27.0")
    assert changed_by(lab, boss, found["retried"]) == {lines["retried"][0]}
    assert changed_by(lab, boss, found["skipped"], risks=["destructive"]) == {lines["skipped"][0]}
    assert [job for job in drain(lab, boss, "retried") if job in lines["retried"]] == lines["retried"]
    assert [job for job in drain(lab, boss, "skipped") if job in lines["skipped"]] == lines["skipped"][1:]
    assert report_of(lab) == []


def test_a_holder_that_an_urgent_job_keeps_from_being_fetched_is_put_first(lab):
    boss = lab.start("12.27.0")
    lab.follow_by_actions()
    boss.createQueue("mail", {"policy": "key_strict_fifo"})
    [holder] = send(boss, "mail", singletonKey="42")
    boss.fail("mail", boss.fetch("mail")[0]["id"])
    [urgent] = send(boss, "mail", singletonKey="42", priority=5)
    lab.backdate("mail", "20 minutes")
    assert boss.fetch("mail") == []
    found = report_of(lab)
    assert tree(found) == [("blocked-key",), ("queue-not-draining", "blocked-key")]
    assert changed_by(lab, boss, found[0], risks=["reruns"]) == {holder}
    assert drain(lab, boss, "mail")[:2] == [holder, urgent]


def test_only_jobs_that_were_stuck_and_still_are_get_released(each_lab):
    boss = each_lab.start()
    dead, finished, later = boss.take_jobs("mail", 3)
    each_lab.backdate("mail", "19 minutes", [dead, finished])
    supervised(each_lab)
    [stuck] = report_of(each_lab)
    boss.complete("mail", finished)
    each_lab.backdate("mail", "16 minutes", [later])
    assert changed_by(each_lab, boss, stuck) == {dead}
    boss.complete("mail", later)
    assert dead in drain(each_lab, boss, "mail")
    assert report_of(each_lab) == []


def test_a_poison_job_is_parked(each_lab):
    boss = each_lab.start()
    boss.createQueue("pdf", {"retryLimit": 9})
    [poison] = send(boss, "pdf")
    lose_worker(each_lab, boss, "pdf", 2)
    assert report_of(each_lab) == []
    each_lab.backdate("pdf", "19 minutes", [boss.fetch("pdf")[0]["id"]])
    found = report_of(each_lab)
    assert tree(found) == [("poison-job",), ("stuck-jobs", "poison-job")]
    assert changed_by(each_lab, boss, found[0]) == {poison}
    assert poison not in drain(each_lab, boss, "pdf")
    assert report_of(each_lab) == []


def test_old_ticks_are_dropped_and_jobs_sent_by_hand_are_not(each_lab):
    fired = ticks(each_lab, "sync", ["a", "b"], 3)
    boss = each_lab.start()
    by_hand = [boss.send("sync", {"from": "a"}) for _ in range(3)]
    for minutes, job_id in enumerate(by_hand, start=13):
        each_lab.backdate("sync", f"{minutes} minutes", [job_id])
    found = report_of(each_lab)
    assert tree(found) == [("queue-not-draining",), *[("cron-pileup", "queue-not-draining")] * 2]
    assert [finding["evidence"]["ticks"] for finding in found[1:]] == [fired, fired]
    for pile in found[1:]:
        dropped = changed_by(each_lab, boss, pile)
        assert (len(dropped), dropped & set(by_hand)) == (fired - 1, set())
    assert tree(report_of(each_lab)) == [("queue-not-draining",)]
    assert len(drain(each_lab, boss, "sync")) == 7


def test_work_that_retention_would_delete_is_kept(each_lab):
    boss = each_lab.start()
    each_lab.follow_by_actions()
    boss.createQueue("mail")
    boss.createQueue("backoff", {"retentionSeconds": 3600, "retryDelay": 7200})
    old = waiting(each_lab, boss, "mail", 2, "13 days 23 hours")
    each_lab.sql("UPDATE pgboss.job SET keep_until = now() + interval '30min'")
    boss.sendAfter("mail", {}, None, 30 * 86400)
    [retry] = send(boss, "backoff")
    boss.fail("backoff", boss.fetch("backoff")[0]["id"])
    found = report_of(each_lab)
    assert ("retention-loss", "queue-not-draining") in tree(found)
    losses = of_rule(found, "retention-loss")
    assert changed_by(each_lab, boss, losses.pop("mail")) == set(old)
    if each_lab.version != "12.40.0":
        assert changed_by(each_lab, boss, losses.pop("backoff")) == {retry}
    assert (losses, tree(report_of(each_lab))) == ({}, [("queue-not-draining",)])
    boss.js("await boss.work('mail', { batchSize: 9 }, () => {})")
    eventually(lambda: each_lab.count("mail", "completed") == 3)


def test_with_no_supervisor_jobs_stay_stuck_and_the_table_grows(each_lab):
    boss, low = each_lab.start(), {"thresholds": {"tableGrowthMinRows": 100}}
    for queue in ("mail", "audit"):
        boss.complete_jobs(queue, 120)
        each_lab.backdate(queue, "10 days")
    boss.complete_jobs("lately", 120)
    each_lab.backdate("lately", "7 days 20 hours")
    boss.complete_jobs("mail", 2)
    [stuck] = boss.take_jobs("slow", 1)
    each_lab.backdate("slow", "1 hour")
    found = report_of(each_lab, **low)
    symptoms = [(rule, "maintenance-stalled") for rule in ("stuck-jobs", "table-growth", "table-growth")]
    assert (tree(found)[0], sorted(tree(found)[1:])) == (("maintenance-stalled",), symptoms)
    assert len(changed_by(each_lab, boss, of_rule(found, "table-growth")["mail"])) == 120
    assert each_lab.count("mail", "completed") == 2
    assert len(changed_by(each_lab, boss, found[0])) == 241
    assert drain(each_lab, boss, "slow") == [stuck]
    assert report_of(each_lab, **low) == []


def test_dropped_indexes_are_built_again_as_the_library_had_them(each_lab):
    boss = each_lab.start()
    boss.createQueue("mail", {"policy": "singleton", "partition": True})
    [job] = send(boss, "mail")
    listing = "SELECT indexname, indexdef FROM pg_indexes WHERE tablename ~ '^j' AND indexname ~ '_i\\d+$' ORDER BY 1"
    original = each_lab.sql(listing)
    each_lab.sql("DROP INDEX " + ", ".join(f"pgboss.{index['indexname']}" for index in original))
    found = report_of(each_lab)
    assert tree(found) == [("schema-drift",)] * 2
    for drift in found:
        assert changed_by(each_lab, boss, drift) == set()
    assert (each_lab.sql(listing), report_of(each_lab)) == (original, [])
    assert drain(each_lab, boss, "mail") == [job]


@pytest.mark.parametrize("version", TWELVE)
def test_a_rate_limit_fills_a_dead_letter_queue_which_is_saved_and_redriven(lab, version):
    boss = lab.start(version)
    boss.createQueue("morgue")
    boss.fail_jobs("mail", 25, "new Error('HTTP 429')", deadLetter="morgue")
    for queue in ("mail", "morgue"):
        lab.backdate(queue, "6 minutes")
    lab.sql("UPDATE pgboss.job SET keep_until = now() + interval '2 hours' WHERE name = 'morgue'")
    letters = {row["id"] for row in lab.sql("SELECT id::text FROM pgboss.job WHERE name = 'morgue'")}
    storm, box = found = report_of(lab)
    assert tree(found) == [("retry-storm",), ("dead-letter-unattended", "retry-storm")]
    assert storm["story"].startswith("dead letters are piling up in morgue, because mail")
    [original] = changed_by(lab, boss, box) - letters
    assert lab.sql("SELECT state::text FROM pgboss.job WHERE id = %s", original) == [{"state": "retry"}]
    for _ in range(24):
        lab.follow({"recovery": box["recovery"][-1:]}, boss)
    assert (len(drain(lab, boss, "mail")), report_of(lab)) == (25, [])


def test_failed_jobs_are_retried_but_not_one_that_failed_since(lab):
    boss = lab.start()
    storm_ids = boss.fail_jobs("mail", 20, "new Error('HTTP 429')")
    unknown_ids = boss.fail_jobs("tasks", 3, "new Error('No handler registered for resize')")
    found = {finding["rule"]: finding for finding in report_of(lab)}
    boss.fail_jobs("mail", 1, "new Error('HTTP 429')")
    boss.fail_jobs("tasks", 1, "new Error('No handler registered for resize')")
    assert changed_by(lab, boss, found["unknown-handler"]) == set(unknown_ids)
    assert {job for _ in range(21) for job in changed_by(lab, boss, found["retry-storm"])} == set(storm_ids)
    assert set(storm_ids + unknown_ids) <= {*drain(lab, boss, "mail"), *drain(lab, boss, "tasks")}
    left = {finding["rule"]: finding["summary"] for finding in report_of(lab) if finding["severity"] != "info"}
    assert left == {"retry-storm": "mail has 1 failed job left from a storm of 21: an upstream rate limit."}


def test_only_flows_that_were_blocked_at_the_diagnosis_are_retried(lab):
    boss = lab.start(supervise=True, flowIntervalSeconds=1)
    boss.createQueue("parts", {"retryLimit": 0})
    boss.createQueue("invoice")

    def blocked_flow():
        ids = boss.flow([{"ref": "a", "name": "parts"}, {"ref": "b", "name": "invoice", "dependsOn": ["a"]}])
        boss.fail("parts", boss.fetch("parts")[0]["id"])
        return ids

    first = blocked_flow()
    [blocked] = report_of(lab)
    second = blocked_flow()
    assert changed_by(lab, boss, blocked) == {first["a"]}
    boss.cancel("invoice", second["b"])
    assert first["a"] in drain(lab, boss, "parts")
    assert first["b"] in drain(lab, boss, "invoice")
    assert report_of(lab) == []


def test_a_dead_queue_is_not_deleted_once_it_has_a_job(lab):
    boss = lab.start()
    boss.createQueue("fax")
    lab.sql("UPDATE pgboss.queue SET created_on = now() - interval '40 days'")
    dead = lab.only_finding("dead-queue")
    assert (changed_by(lab, boss, dead), lab.count("fax", "created")) == (set(), 1)


def test_a_paused_queue_is_resumed_and_old_failures_are_deleted(lab):
    boss = lab.start()
    old = boss.fail_jobs("crm", 6)
    lab.backdate("crm", "3 days")
    boss.fail_jobs("crm", 1)
    boss.createQueue("mail")
    ids = waiting(lab, boss, "mail", 2, "1 hour")
    boss.pauseQueue("mail")
    found = {finding["rule"]: finding for finding in report_of(lab)}
    assert changed_by(lab, boss, found["retention-window"]) == set(old)
    assert changed_by(lab, boss, found["queue-not-draining"]) == set()
    assert set(ids) < set(drain(lab, boss, "mail"))
    assert report_of(lab) == []


def test_runs_that_only_just_make_it_get_a_longer_expiry(each_lab):
    boss = each_lab.start()
    for queue, seconds in (("sweep", 850), ("roomy", 600)):
        boss.complete_jobs(queue, 3)
        each_lab.sql(f"UPDATE pgboss.job SET started_on = completed_on - interval '{seconds}s' WHERE name = %s", queue)
    [close] = report_of(each_lab)
    assert (close["rule"], close["severity"], close["queues"]) == ("expiry-overrun", "warning", ["sweep"])
    assert changed_by(each_lab, boss, close) == set()
    assert [finding["severity"] for finding in report_of(each_lab)] == ["info"]
    assert drain(each_lab, boss, "sweep")
