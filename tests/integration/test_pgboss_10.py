"""What is particular to pg-boss 10: its archive, its own calls, and that it is only read."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from queue_doctor.backends.pgboss import schedules
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.db.catalog import Schema, Table
from queue_doctor.schedules.cron import Cron
from tests.conformance.checks import evidence, found, texts
from tests.support.acting import refused
from tests.support.commands import run
from tests.support.servers import fresh_lab
from tests.systems.pgboss import ARCHIVING, PgBoss10Driver


@pytest.fixture(scope="module")
def installed(server_url, node):
    with fresh_lab(server_url, node, ARCHIVING) as lab:
        yield PgBoss10Driver(lab, "pgboss")


@pytest.fixture
def boss(installed):
    installed.clear()
    installed.sql("DELETE FROM schedule; UPDATE version SET maintained_on = NULL, cron_on = NULL")
    return installed


def archived(boss):
    return boss.sql("SELECT count(*) FROM archive")[0]["count"]


def test_a_storm_in_the_archive_is_seen_and_its_retry_brings_each_job_back_once(boss):
    ids = boss.fail("mail", 25)
    boss.shift(ids, "13 h")
    assert archived(boss) == 25
    [storm] = boss.lab.call("diagnose", {"rule": "retry-storm"})["findings"]
    assert (storm["evidence"]["failures"], boss.lab.call("failed_jobs")["total"]) == (25, 25)
    detail = boss.lab.call("job_detail", {"jobId": ids[0]})
    assert (detail["state"], detail["errorClass"]) == ("failed", "rate_limit")
    assert "pg-boss 12" not in json.dumps(storm["recovery"])

    for _ in range(2):
        boss.lab.sql(boss.retry_of(storm))
    boss.node.maintain()
    assert (archived(boss), texts(boss.work("mail"))) == (0, texts(ids))


def test_a_stately_queue_gets_one_retry_for_each_key_from_either_table(boss):
    boss.node.createQueue("sync", {"policy": "stately", "retryLimit": 0})
    ids = []
    for _ in range(4):
        ids.append(boss.node.send("sync", {}, {"singletonKey": "account"}))
        boss.fail_due("sync", "No handler registered for sync.v2")
    boss.shift(ids[:2], "13 h")
    [finding] = boss.lab.call("diagnose", {"rule": "unknown-handler"})["findings"]
    ran = []
    for expected in (1, 1, 1, 1, 0):
        boss.paste(finding)
        boss.paste(finding)
        ran += (now := boss.work("sync"))
        assert len(now) == expected
    assert texts(ran) == texts(ids)


def test_the_printed_expiry_keeps_the_queues_policy(boss):
    boss.node.createQueue("sweep", {"policy": "singleton", "retryLimit": 0, "expireInSeconds": 600})
    for days in (2, 1, 0):
        job = boss.node.send("sweep", {})
        boss.take("sweep", 1)
        boss.shift([job], "10 min")
        boss.node.fail("sweep", job, {"message": "handler execution exceeded 600000ms"})
        boss.shift([job], f"{days} days")
    [overrun] = boss.lab.call("diagnose", {"rule": "expiry-overrun"})["findings"]
    boss.paste(overrun)
    queue = boss.node.getQueue("sweep")
    assert (archived(boss), queue["policy"], queue["expireInSeconds"] > 600) == (2, "singleton", True)


def test_a_job_that_was_archived_unrun_has_lapsed_and_one_at_risk_is_kept(boss):
    lapsed, at_risk = boss.add("export", 2)
    boss.sql("UPDATE job SET keep_until = now() + CASE id WHEN %s THEN interval '-1 s' ELSE '10 min' END", lapsed)
    boss.shift([lapsed, at_risk], "14 days")
    assert boss.lab.call("job_detail", {"jobId": lapsed})["state"] == "lapsed"
    for state, job in {"lapsed": lapsed, "waiting": at_risk}.items():
        assert [each["id"] for each in boss.lab.call("list_jobs", {"state": state})["jobs"]] == [job]
    [loss] = boss.lab.call("diagnose", {"rule": "retention-loss"})["findings"]
    assert evidence(loss, "jobs", "sampleJobIds") == (1, [at_risk])
    boss.paste(loss)
    assert boss.lab.call("diagnose", {"rule": "retention-loss"})["findings"] == []


def test_an_id_that_is_used_again_means_the_newer_job(boss):
    [job] = boss.fail("reused", 1)
    boss.shift([job], "13 h")
    boss.node.send("reused", {}, {"id": job})
    assert boss.lab.call("job_detail", {"jobId": job})["state"] == "created"


def test_the_archived_jobs_of_a_deleted_queue_are_passed_over_and_keep_another_alive(boss):
    boss.shift(boss.fail("gone", 25) + boss.complete("weekly", 1), "13 h")
    boss.node.deleteQueue("gone")
    boss.sql("UPDATE queue SET created_on = now() - interval '90 days' WHERE name = 'weekly'")
    assert (archived(boss), found(boss.lab)) == (26, [])
    boss.sql("UPDATE queue SET created_on = now()")


def test_dead_letters_are_reported(boss):
    boss.dead_letter("pay", 3)
    [box] = found(boss.lab, "dead-letter-unattended pay_dlq")
    assert evidence(box, "deadLetters", "errorClass") == (3, "rate_limit")


def test_an_archived_firing_counts_and_a_deleted_one_is_not_taken_for_a_miss(boss):
    tick = (datetime.now(UTC) - timedelta(hours=14)).replace(minute=0, second=0, microsecond=0)
    boss.node.createQueue("report")
    boss.node.schedule("report", f"0 {tick.hour} * * *")
    boss.move_times("schedule", "created_on updated_on", ["report"], "30 days", key="name")
    boss.complete("__pgboss__send-it", 1)
    boss.sql(
        """UPDATE job SET data = '{"name": "report"}', singleton_key = 'report', singleton_on = timezone('UTC', at),
               created_on = at, start_after = at, started_on = at, completed_on = at
           FROM (SELECT %s::timestamptz AS at) AS tick""",
        tick,
    )
    boss.node.archive()
    boss.sql("UPDATE version SET maintained_on = now(), cron_on = now()")
    report = boss.lab.call("diagnose", {"rule": "missed-schedule"})
    assert (archived(boss), report["findings"], report["unchecked"]) == (1, [], [])

    boss.sql("DELETE FROM archive")
    report = boss.lab.call("diagnose", {"rule": "missed-schedule"})
    assert (report["findings"], [each["queue"] for each in report["unchecked"]]) == ([], ["report"])


@pytest.mark.parametrize(
    "typed", ["0 0 1-31 * 1", "0 0 */1 * 1", "0 0 5 * 0-7", "0 0 5 * 1-7", "0 0 5 * 0-6", "0 0 5 * 1"]
)
def test_the_day_fields_combine_as_in_its_own_cron_parser(boss, typed):
    layout = Layout(Schema("pgboss", {"job": Table(frozenset({"expire_in"}))}))
    [row] = boss.sql(f"SELECT {schedules.cron(layout)} AS cron FROM (SELECT %s::text AS cron) AS schedule", typed)
    moment = datetime(2026, 3, 13, 12, tzinfo=UTC)
    theirs = boss.node.js(f"""
        const options = {{ tz: 'UTC', currentDate: new Date({moment.timestamp() * 1000}) }}
        return loadAsPgBoss('cron-parser').parseExpression({json.dumps(typed)}, options).prev().getTime() / 1000""")
    assert Cron(row["cron"], UTC).at_or_before(moment).timestamp() == theirs


def test_actions_are_refused_and_no_right_to_write_is_printed(boss):
    [job] = boss.fail("mail", 1)
    printed = run("grants", "--write", environment=boss.lab.environment()).stdout
    assert "pg-boss 10 is read-only" in printed
    assert not any(right in printed for right in ("UPDATE", "INSERT", "DELETE", "EXECUTE"))
    boss.lab.allow_writes()
    refused(boss.lab, "pg-boss 10 is read-only", "retry_job", queue="mail", jobId=job)


def test_without_a_grant_on_the_archive_it_is_never_healthy(boss):
    boss.sql(f"REVOKE SELECT ON archive FROM {boss.lab.role}")
    report = boss.lab.diagnose()
    boss.lab.grant("pgboss")
    assert (report["status"], "archive" in report["summary"]) == ("unknown", True)


def test_a_held_key_at_the_front_stops_the_other_keys_until_they_are_put_first(boss):
    ids = boss.add("ledger", 2, lock="account", attempts=5) + boss.add("ledger", 1, lock="other")
    boss.take("ledger", 1)
    boss.sql("UPDATE job SET expire_in = '23 h'")
    boss.backdate("ledger", "2h")
    assert boss.take("ledger", 1) == []
    [key] = boss.lab.call("diagnose", {"rule": "blocked-key"})["findings"]
    assert "supervisor" not in json.dumps(key["recovery"])
    boss.paste(key)
    assert boss.take("ledger", 1) == ids[2:]
