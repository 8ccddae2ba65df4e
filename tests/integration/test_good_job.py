"""What is particular to GoodJob, on a fixture of its schema and rows."""

import pytest

from tests.conformance.checks import evidence, proves, seen
from tests.support.lab import gaps
from tests.support.servers import fresh_lab
from tests.systems.driver import Run, fill
from tests.systems.good_job import DISCARDED, GoodJobFixture

CONCURRENCY = "GoodJob::ActiveJobExtensions::Concurrency::"


@pytest.fixture(scope="module")
def kept(server_url, node):
    with fresh_lab(server_url, node) as lab:
        lab.sql(f"ALTER DATABASE {lab.role} SET timezone = 'America/Los_Angeles'")
        yield GoodJobFixture(lab, "public")


@pytest.fixture
def system(kept):
    kept.clear()
    kept.sql("DELETE FROM good_job_settings")
    return kept


def kinds(system):
    findings = system.lab.call("diagnose", {"rule": "queue-not-draining"})["findings"]
    return {queue: each["evidence"]["kind"] for each in findings for queue in each["queues"]}


def fire(system, key, ages):
    """Finished jobs of a cron entry, for ticks that were so many hours ago."""
    system.sql(
        """INSERT INTO good_jobs (queue_name, job_class, cron_key, cron_at, scheduled_at, performed_at, finished_at,
                                  created_at, updated_at, executions_count)
           SELECT %s, 'ShopJob', %s, at, at, at, at, at, at, 1
           FROM (SELECT now() - unnest(%s::float8[]) * interval '1 h' AS at) AS tick""",
        *(key, key, [*ages]),
    )


def test_version_3_with_zoned_times_is_read_and_recovered_and_an_older_one_is_refused(lab):
    lab.sql(f"ALTER DATABASE {lab.role} SET timezone = 'Asia/Tokyo'")
    system = GoodJobFixture(lab, "public", time_type="timestamptz(6)")
    fill(lab, system, "public")
    system.fail("chained", 25)
    system.sql("UPDATE good_jobs SET retried_good_job_id = gen_random_uuid() WHERE queue_name = 'chained'")
    system.go_back_to_version_3()
    storm, stuck, idle = seen(system, "retry-storm mail", "stuck-jobs slow", "queue-not-draining idle")
    assert (stuck["evidence"]["basis"], idle["evidence"]["oldestWaitSeconds"] // 3600) == ("age", 2)
    system.paste(storm)
    system.paste(stuck)
    assert (system.states("mail"), system.states("slow")) == ({"failed": 29, "waiting": 1}, {"waiting": 2})
    assert "calm" in [each["queue"] for each in lab.call("queue_overview")["queues"]]

    system.sql("ALTER TABLE good_jobs DROP error_event; ALTER TABLE good_job_executions DROP error_event")
    assert lab.diagnose()["complete"]
    system.sql("ALTER TABLE good_jobs DROP executions_count")
    assert "before 3.15.4" in str(lab.call("server_info"))


def test_jobs_that_a_limit_puts_off_or_that_are_meant_to_be_dropped_have_not_failed(system):
    system.record("api", [Run(4000 + n * 20_000, ran=0.01) for n in range(8)])
    ids = system.add("api", 22)
    system.take("api")
    system.sql("UPDATE good_jobs SET executions_count = 9 WHERE id = ANY (%s)", ids)
    for job, name in zip(ids, ["ConcurrencyExceededError", "ThrottleExceededError"] * 11, strict=True):
        error = CONCURRENCY + name
        system.retry(job, error, error, rule=f"{CONCURRENCY}ConcurrencyExceededError")
    system.add("gone", 25)
    system.finish(system.take("gone"), "ActiveJob::DeserializationError: Couldn't find User", DISCARDED)
    assert seen(system) == []
    assert len(system.lab.call("list_jobs", {"state": "cancelled", "limit": 50})["jobs"]) == 25

    system.shift(ids, "1 h")
    for n, job in enumerate(system.work("api")):
        system.shift([job], f"{n} min")
    assert (seen(system), system.lab.call("job_detail", {"jobId": ids[0]})["attempts"]) == ([], 1)


def test_a_deploy_that_interrupts_many_jobs_is_no_storm(system):
    system.add("mail", 25)
    system.take("mail")
    system.sql("UPDATE good_jobs SET locked_by_id = NULL")
    assert (len(system.take("mail")), seen(system)) == (25, [])


def test_a_job_is_not_stuck_while_the_process_that_its_run_names_is_alive(system):
    system.run_for("long", "30 min")
    system.sql("UPDATE good_jobs SET locked_by_id = NULL")
    assert seen(system) == []
    system.sql("DELETE FROM good_job_processes")
    seen(system, "stuck-jobs long")


def test_the_queues_of_live_processes_say_which_have_a_worker(system):
    for queue in ("mail", "bulk", "video"):
        system.shift(system.add(queue), "30 min")
    system.start("-bulk, video", "+other,video")
    system.start()
    assert kinds(system) == {"mail": "stopped", "video": "stopped", "bulk": "no_consumer"}
    system.start("*")
    assert kinds(system)["bulk"] == "stopped"


def test_a_pause_holds_a_queue_unless_its_workers_ignore_it(system):
    system.start("*")
    system.set("pauses", {"queues": ["mail", "ignored"], "job_classes": ["ExportJob"], "labels": ["eu"]}, "3 h")
    system.shift(system.complete("ignored", 1), "1 h")
    for queue in ("mail", "ignored", "mixed", "labelled"):
        system.shift(system.add(queue), "30 min")
    for queue in ("export", "mixed"):
        system.shift(system.add(queue, task="ExportJob"), "30 min")
    system.sql("UPDATE good_jobs SET labels = '{eu}' WHERE queue_name = 'labelled'")
    paused, stopped = ("mail", "export", "labelled"), ("ignored", "mixed")
    assert kinds(system) == dict.fromkeys(paused, "paused") | dict.fromkeys(stopped, "stopped")


def test_cron_entries_are_judged_by_their_past_ticks(system):
    system.start("*", cron_enabled=True, ago="9 h")
    fire(system, "on-time", (n + 0.5 for n in range(30)))
    fire(system, "stopped", range(3, 30))
    fire(system, "office-hours", (3 + 24 * day + n / 12 for day in range(9) for n in range(96)))
    fire(system, "weekdays", (30 + 24 * day for day in range(12) if day % 7 < 5))
    fire(system, "disabled", range(3, 30))
    fire(system, "removed", (n + 0.5 for n in range(9, 30)))
    fire(system, "weekly", (100, 268))
    fire(system, "held", range(4, 30))
    system.tick("held", "held", "3 h", lock="held")
    system.set("cron_keys_disabled", ["disabled"])
    report = system.lab.call("diagnose", {"rule": "missed-schedule"})
    [missed] = report["findings"]
    [[entry]] = evidence(missed, "schedules")
    assert (entry["key"], entry["state"], entry["lateSeconds"] // 3600) == ("stopped", "stopped_firing", 2)
    assert sorted(gap["queue"] for gap in gaps(report)) == ["removed", "weekly"]
    assert proves({"proof": system.lab.connect(system.lab.url).execute(missed["verify"]).fetchall()}, "stopped")

    system.sql("DELETE FROM good_job_processes")
    system.sql("DELETE FROM good_jobs WHERE cron_at > now() - interval '2 h'")
    [missed] = system.lab.call("diagnose", {"rule": "missed-schedule"})["findings"]
    assert ("No scheduler has run" in missed["explanation"], "on-time" in missed["queues"]) == (True, True)
