"""No printed step, alone or beside another of the same report, loses a pg-boss job, strands one or repeats one."""

from itertools import permutations

import pytest

from queue_doctor.model.errors import RefusedError
from tests.support.lab import eventually
from tests.support.reports import commands, report_of, story, tree
from tests.systems.pgboss_scenes import drain, jobs, send, supervised, ticks, waiting

FROM_12 = pytest.mark.parametrize("each_lab", ["12.27.0", "12.40.0"], indirect=True)


def by_rule(lab, **settings):
    return {finding["rule"]: finding for finding in report_of(lab, **settings)}


def in_bulk(statement):
    return statement.replace("LIMIT 1)", "LIMIT 50)").replace("LIMIT 1 ", "LIMIT 50 ")


def dead_letters(lab, boss, count, queue="mail", **options):
    boss.createQueue("morgue")
    ids = boss.fail_jobs(queue, count, "new Error('HTTP 429')", deadLetter="morgue", **options)
    for name in (queue, "morgue"):
        lab.backdate(name, "3 hours")
    return ids


def failed_flows(boss, count, **options):
    """The ids of jobs that have failed for good, and of the jobs that wait for them."""
    boss.createQueue("parts", {"retryLimit": 0, **options})
    boss.createQueue("invoice")
    flow = [{"ref": "a", "name": "parts"}, {"ref": "b", "name": "invoice", "dependsOn": ["a"]}]
    made = [boss.flow(flow) for _ in range(count)]
    boss.fail("parts", [job["id"] for job in boss.fetch("parts", {"batchSize": count})])
    return {each["a"] for each in made}, {each["b"] for each in made}


@FROM_12
def test_old_failures_are_deleted_except_those_that_other_jobs_wait_for(each_lab):
    boss = each_lab.start()
    parts, invoices = failed_flows(boss, 6)
    plain = boss.fail_jobs("parts", 2)
    boss.createQueue("ordered", {"policy": "key_strict_fifo", "retryLimit": 0})
    holders = [boss.send("ordered", {}, {"singletonKey": str(key)}) for key in range(6)]
    boss.fail("ordered", [job["id"] for job in boss.fetch("ordered", {"batchSize": 6})])
    send(boss, "ordered", singletonKey="0")
    for queue in ("parts", "ordered"):
        each_lab.backdate(queue, "3 days")
    found, before = report_of(each_lab), jobs(each_lab)
    each_lab.allow_writes()
    previews = [each_lab.act("clean_queue", queue=name, status="failed", dryRun=True) for name in ("parts", "ordered")]
    for finding in (each for each in found if each["rule"] == "retention-window"):
        each_lab.follow(finding, boss)
    deleted = before.keys() - jobs(each_lab).keys()
    assert deleted == {*plain, *holders[1:]} == {job for preview in previews for job in preview["succeeded"]}
    each_lab.follow(next(each for each in found if each["rule"] == "blocked-flow"), boss)
    assert set(drain(each_lab, boss, "parts")) == parts
    boss.resolveFlow()
    assert set(drain(each_lab, boss, "invoice")) == invoices


@FROM_12
def test_a_job_that_waits_for_a_deleted_one_is_reported_even_once_the_link_is_gone(each_lab):
    boss = each_lab.start()
    parts, invoices = failed_flows(boss, 2)
    boss.flow([{"ref": "a", "name": "parts"}, {"ref": "b", "name": "invoice", "dependsOn": ["a"]}])
    boss.complete("parts", boss.fetch("parts")[0]["id"])
    boss.deleteJob("parts", list(parts))
    for links in (3, 1):
        assert len(each_lab.sql("SELECT 1 FROM pgboss.job_dependency")) == links
        blocked = each_lab.only_finding("blocked-flow")
        assert (set(blocked["evidence"]["sampleJobIds"]), commands(blocked)) == (invoices, [])
        assert len(each_lab.verified_rows) == 2
        boss.supervise()


@FROM_12
def test_letters_whose_jobs_have_since_run_are_cleared_and_only_the_others_are_sent_back(each_lab):
    boss = each_lab.start()
    each_lab.follow_by_actions()
    ids = dead_letters(each_lab, boss, 30)
    boss.retry("mail", ids[:27])
    drain(each_lab, boss, "mail")
    _, box = story(each_lab, "retry-storm", "dead-letter-unattended")
    assert (box["evidence"]["deadLetters"], box["evidence"]["alreadyDealtWith"]) == (3, 27)
    send_back, clear = commands(box)
    for _ in range(2):
        each_lab.sql(in_bulk(send_back))
    assert sorted(drain(each_lab, boss, "mail")) == sorted(ids[27:])
    settled = each_lab.only_finding("dead-letter-unattended")
    assert (settled["severity"], settled["summary"]) == ("info", "morgue holds 27 dead letters, already dealt with.")
    assert [step["risk"] for step in settled["recovery"]] == ["destructive"]
    assert (each_lab.sql(clear), each_lab.count("mail", "completed"), report_of(each_lab)) == (27, 30, [])


@FROM_12
@pytest.mark.parametrize("order", list(permutations(["retry-storm", "dead-letter-unattended"])), ids=" then ".join)
def test_retrying_a_storm_and_sending_back_its_letters_runs_each_job_once(each_lab, order):
    boss = each_lab.start()
    ids = dead_letters(each_lab, boss, 25)
    found, ran = by_rule(each_lab), []
    for rule in order:
        each_lab.sql(in_bulk(commands(found[rule])[-1]))
        ran += drain(each_lab, boss, "mail")
    assert sorted(ran) == sorted(ids)


@FROM_12
def test_a_job_whose_letter_was_redriven_by_hand_is_not_retried(each_lab):
    boss = each_lab.start()
    ids = dead_letters(each_lab, boss, 25)
    storm = by_rule(each_lab)["retry-storm"]
    boss.redrive("morgue", {"limit": 5})
    each_lab.allow_writes()
    preview = each_lab.act("retry_jobs", queue="mail", jobIds=ids, dryRun=True)
    assert (preview["count"], {"run twice" in error["error"] for error in preview["errors"]}) == (20, {True})
    each_lab.sql(in_bulk(commands(storm)[-1]))
    ran = drain(each_lab, boss, "mail")
    assert (len(ran), set(ran) & set(ids)) == (25, set(preview["succeeded"]))


@FROM_12
@pytest.mark.parametrize("is_original_gone", [False, True])
def test_a_letter_stays_until_its_job_has_a_place_and_is_made_again_if_that_fails(each_lab, is_original_gone):
    boss = each_lab.start()
    each_lab.follow_by_actions()
    [job] = dead_letters(each_lab, boss, 1, policy="stately")
    if is_original_gone:
        boss.deleteJob("mail", job)
    box = each_lab.only_finding("dead-letter-unattended")
    [rival] = send(boss, "mail")
    each_lab.follow(box, boss)
    assert (each_lab.count("morgue", "created"), drain(each_lab, boss, "mail")) == (1, [rival])
    for _ in range(2):
        each_lab.follow(box, boss)
    assert (each_lab.count("morgue", "created"), [each["id"] for each in boss.fetch("mail")]) == (0, [job])
    boss.fail("mail", job)
    assert each_lab.count("morgue", "created") == 1


@FROM_12
def test_a_letter_without_its_original_is_sent_only_by_its_id_however_late(each_lab):
    boss = each_lab.start()
    gone, *others = dead_letters(each_lab, boss, 5)
    boss.deleteJob("mail", gone)
    box = each_lab.only_finding("dead-letter-unattended")
    boss.retry("mail", others)
    drain(each_lab, boss, "mail")
    boss.deleteJob("mail", others)
    for statement in commands(box) * 2:
        each_lab.sql(in_bulk(statement))
    assert drain(each_lab, boss, "mail") == [gone]


@FROM_12
def test_a_letter_that_names_no_original_is_not_said_to_have_lost_it(each_lab):
    dead_letters(each_lab, each_lab.start(), 3)
    each_lab.sql("UPDATE pgboss.job SET source_id = NULL, source_name = NULL")
    box = each_lab.only_finding("dead-letter-unattended")
    assert (commands(box), "Retry the failed originals" in box["recovery"][-1]["step"]) == ([], True)


def test_an_older_job_with_the_same_payload_is_not_taken_for_a_redriven_one(lab):
    boss = lab.start("12.27.0")
    boss.complete_jobs("mail", 1)
    boss.createQueue("morgue")
    boss.updateQueue("mail", {"deadLetter": "morgue", "retryLimit": 0})
    boss.fail_jobs("mail", 25, "new Error('HTTP 429')")
    boss.deleteQueuedJobs("morgue")
    assert lab.sql(in_bulk(commands(lab.only_finding("retry-storm"))[-1])) == 25


def test_failed_flows_are_retried_in_few_reads_on_statistics_from_before_they_failed(lab):
    boss = lab.start()
    boss.complete_jobs("parts", 500)
    lab.sql("ALTER TABLE pgboss.job_common SET (autovacuum_enabled = false); ANALYZE")
    boss.updateQueue("parts", {"retryLimit": 0})
    failed_flows(boss, 400)
    [retry] = commands(by_rule(lab)["blocked-flow"])
    [[plan]] = lab.sql(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {retry}")[0].values()
    assert (lab.count("parts", "retry"), plan["Plan"]["Shared Hit Blocks"] < 60 * 400) == (400, True)


@FROM_12
def test_a_letter_that_is_sent_back_releases_its_flow(each_lab):
    boss = each_lab.start()
    boss.createQueue("morgue")
    parts, invoices = failed_flows(boss, 1, deadLetter="morgue")
    each_lab.backdate("morgue", "1 hour")
    each_lab.follow(by_rule(each_lab)["dead-letter-unattended"], boss)
    assert set(drain(each_lab, boss, "parts")) == parts
    boss.resolveFlow()
    assert set(drain(each_lab, boss, "invoice")) == invoices


@FROM_12
def test_restarting_the_supervisor_deletes_nothing_that_is_still_wanted(each_lab):
    boss = each_lab.start()
    parts, _ = failed_flows(boss, 1)
    boss.createQueue("unrun")
    unrun = waiting(each_lab, boss, "unrun", 2, "15 days")
    each_lab.sql("UPDATE pgboss.job SET keep_until = now() - interval '1 day' WHERE name = 'unrun'")
    boss.complete_jobs("done", 3)
    lately = boss.fail_jobs("brief", 1, deleteAfterSeconds=60)
    boss.take_jobs("slow", 1)
    for queue, age in (("parts", "10 days"), ("done", "10 days"), ("brief", "1 hour"), ("slow", "1 hour")):
        each_lab.backdate(queue, age)
    each_lab.follow(by_rule(each_lab)["maintenance-stalled"], boss)
    assert jobs(each_lab).keys() >= {*parts, *unrun, *lately}
    assert (each_lab.count("done", "completed"), each_lab.count("slow", "retry")) == (0, 1)


def test_an_old_job_that_is_cancelled_and_resumed_outlives_maintenance(each_lab):
    boss = each_lab.start()
    boss.createQueue("pdf")
    [job] = waiting(each_lab, boss, "pdf", 1, "15 days")
    each_lab.sql("UPDATE pgboss.job SET keep_until = now() - interval '1 day'")
    each_lab.allow_writes()
    each_lab.act("cancel_job", queue="pdf", jobId=job)
    boss.resume("pdf", job)
    boss.supervise()
    assert drain(each_lab, boss, "pdf") == [job]


def test_the_pasted_retry_and_the_action_leave_the_same_row(each_lab):
    boss = each_lab.start()
    boss.fail_jobs("tasks", 3, "new Error('No handler registered for resize')", retentionSeconds=30 * 86400)
    each_lab.allow_writes()
    step = each_lab.act("diagnose")["findings"][0]["recovery"][-1]
    assert each_lab.act(step["tool"]["name"], **step["tool"]["arguments"] | {"limit": 1})["count"] == 1
    assert each_lab.sql(step["sql"]) == 2
    rows = "SELECT DISTINCT state::text, retry_limit, extract(day FROM keep_until + '1h' - now())::int AS days"
    assert each_lab.sql(f"{rows} FROM pgboss.job") == [{"state": "retry", "retry_limit": 1, "days": 30}]


@FROM_12
def test_a_failed_holder_is_given_up_alike_by_the_step_and_its_action(each_lab):
    boss = each_lab.start()
    boss.createQueue("mail", {"policy": "key_strict_fifo", "retryLimit": 0})
    boss.createQueue("invoice")
    first = {"ref": "a", "name": "mail", "options": {"singletonKey": "42"}}
    flow = boss.flow([first, {"ref": "b", "name": "invoice", "dependsOn": ["a"]}])
    behind = send(boss, "mail", singletonKey="42")
    boss.fail("mail", boss.fetch("mail")[0]["id"])
    each_lab.allow_writes()
    [blocked] = [each for each in each_lab.act("diagnose")["findings"] if each["rule"] == "blocked-key"]
    step = blocked["recovery"][-1]
    assert each_lab.sql(step["sql"]) == 0
    with pytest.raises(RefusedError, match="wait for it"):
        each_lab.act(step["tool"]["name"], **step["tool"]["arguments"])
    boss.cancel("invoice", flow["b"])
    each_lab.act(step["tool"]["name"], **step["tool"]["arguments"])
    assert (each_lab.count("mail", "cancelled"), drain(each_lab, boss, "mail")) == (1, behind)


def test_the_pasted_resume_wakes_listening_workers(lab):
    boss = lab.start(useListenNotify=True)
    boss.createQueue("mail", {"notify": True})
    boss.pauseQueue("mail")
    waiting(lab, boss, "mail", 1, "1 hour")
    boss.js("""await boss.work('mail', { pollingIntervalSeconds: 60, notifyPollingIntervalSeconds: 60 }, () => {})
               await sleep(300)""")
    lab.follow(lab.only_finding("queue-not-draining"), boss)
    eventually(lambda: lab.count("mail", "completed") == 1, seconds=20)


def test_a_dead_queue_is_deleted_unless_it_has_been_given_a_schedule(each_lab):
    boss = each_lab.start()
    boss.createQueue("fax")
    each_lab.sql("UPDATE pgboss.queue SET created_on = now() - interval '40 days'")
    each_lab.allow_writes()
    [dead] = each_lab.act("diagnose")["findings"]
    assert not any("tool" in step for step in dead["recovery"])
    boss.schedule("fax", "0 3 * * *")
    each_lab.follow(dead, boss)
    assert len(boss.getSchedules()) == 1
    boss.unschedule("fax")
    each_lab.follow(dead, boss)
    assert each_lab.sql("SELECT 1 FROM pgboss.queue WHERE name = 'fax'") == []


def test_a_schedule_that_was_corrected_or_is_the_last_one_is_not_removed(lab):
    ticks(lab, "sync", ["a", "b", "c"], 3)
    boss = lab.start()
    lab.sql("""UPDATE pgboss.schedule SET data = '{}', cron = CASE key WHEN 'a' THEN '*/2 * * * *' ELSE cron END""")
    lab.sql("UPDATE pgboss.job SET data = '{}' WHERE name = 'sync'")
    boss.createQueue("report")
    boss.schedule("report", "0 3 * * *")
    lab.sql("UPDATE pgboss.schedule SET cron = '61 3 * * *' WHERE name = 'report'")
    found = report_of(lab)
    [doubled] = [each for each in found if each["rule"] == "duplicate-registration"]
    [invalid] = [each for each in found if each["queues"] == ["report"]]

    def keys_after(finding):
        lab.follow(finding, boss)
        return {each["key"] for each in boss.getSchedules()}

    boss.schedule("report", "1 3 * * *")
    assert keys_after(invalid) == {"", "a", "b", "c"}
    boss.unschedule("sync", "c")
    assert keys_after(doubled) == {"", "a", "b"}
    boss.schedule("sync", "* * * * *", {}, {"key": "c"})
    assert keys_after(doubled) == {"", "a", "c"}


@FROM_12
def test_a_job_within_the_heartbeats_that_the_user_allows_is_running_for_every_rule(each_lab):
    boss = each_lab.start()
    boss.take_jobs("video", 1, heartbeatSeconds=60, expireInSeconds=20_000)
    send(boss, "video", 3)
    each_lab.backdate("video", "2 hours")
    each_lab.sql("UPDATE pgboss.job SET heartbeat_on = now() - interval '5 min' WHERE state = 'active'")
    supervised(each_lab)
    assert tree(report_of(each_lab)) == [("stuck-jobs",), ("queue-not-draining", "stuck-jobs")]
    [note] = report_of(each_lab, thresholds={"heartbeatMissedMultiplier": 10})
    assert (note["severity"], note["evidence"]["running"]) == ("info", 1)


def test_a_job_that_has_only_just_expired_does_not_make_its_queue_critical(lab):
    boss = lab.start()
    boss.take_jobs("video", 1, expireInSeconds=7200)
    send(boss, "video", 3)
    lab.backdate("video", "121 minutes")
    supervised(lab)
    assert [(each["rule"], each["severity"]) for each in report_of(lab)] == [("queue-not-draining", "warning")]
