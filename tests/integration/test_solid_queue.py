"""What is particular to Solid Queue, on a fixture of its schema and rows."""

import pytest

from queue_doctor.backends.rails import ruby
from tests.conformance.checks import evidence, proves, seen
from tests.support.lab import gaps
from tests.support.servers import fresh_lab
from tests.systems.driver import fill
from tests.systems.rails import active_job
from tests.systems.solid_queue import SolidQueueFixture


@pytest.fixture(scope="module")
def kept(server_url, node):
    with fresh_lab(server_url, node) as lab:
        lab.sql(f"ALTER DATABASE {lab.role} SET timezone = 'America/Los_Angeles'")
        yield SolidQueueFixture(lab, "public")


@pytest.fixture
def system(kept):
    others = ("processes", "pauses", "semaphores", "recurring_tasks")
    kept.sql("; ".join(f"DELETE FROM solid_queue_{table}" for table in ("jobs", *others)))
    kept.dispatches = True
    return kept


def pause(system, queue):
    system.sql("INSERT INTO solid_queue_pauses (queue_name, created_at) VALUES (%s, now() - interval '3 h')", queue)


def test_times_with_a_zone_are_read_and_written_as_they_are(lab):
    lab.sql(f"ALTER DATABASE {lab.role} SET timezone = 'Asia/Tokyo'")
    system = SolidQueueFixture(lab, "public", time_type="timestamptz(6)")
    fill(lab, system, "public")
    _, stuck, idle = seen(system, "retry-storm mail", "stuck-jobs slow", "queue-not-draining idle")
    assert (stuck["evidence"]["silentSeconds"] // 3600, idle["evidence"]["oldestWaitSeconds"] // 3600) == (5, 2)
    system.paste(stuck)
    seen(system, "retry-storm mail", "queue-not-draining idle")


def test_retried_runs_are_a_storm_and_no_successes(system):
    system.complete("mail", 1)
    system.add("mail", 25, attempts=5)
    [first, *_] = system.fail_due("mail", error="Net::ReadTimeout")
    resumed = active_job("ImportJob", "import", [{"executions": 7}], executions=1) | {"resumptions": 1}
    system.enqueue([resumed] * 25 + [active_job("ImportJob", "import", [{"executions": 7}])] * 25)
    [storm] = seen(system, "retry-storm mail")
    assert evidence(storm, "failures", "stillRetrying", "errorClass") == (25, 25, "timeout")
    [counts] = (each["counts"] for each in system.lab.call("queue_overview", {"queue": "mail"})["queues"])
    assert (counts["completed"], counts["retrying"]) == (1, 25)
    assert system.lab.call("job_detail", {"jobId": str(first)})["state"] == "retried"


def test_overdue_scheduled_jobs_are_blamed_on_the_dispatcher(system):
    system.dispatches = False
    system.start("Worker", queues="*")
    system.shift(system.add("just-due", 3, delay=60), "2 min")
    assert seen(system) == []
    system.shift(system.add("reminders", 7, delay=60), "2 h")
    [stalled] = seen(system, "maintenance-stalled")
    assert stalled["summary"] == "The dispatcher sweep has not run for at least 1h 59m."
    assert (stalled["severity"], proves(stalled, "dispatcher")) == ("warning", True)
    assert "10 overdue. No dispatcher is alive." in stalled["explanation"]
    system.start("Dispatcher", batch_size=500)
    assert "A dispatcher is alive" in seen(system, "maintenance-stalled")[0]["explanation"]
    system.dispatches = True
    assert (len(system.work("reminders")), seen(system)) == (7, [])


def test_the_jobs_of_pruned_workers_are_lost_and_no_storm_and_a_retry_respects_their_keys(system):
    system.complete("video", 1)
    ids = system.add("video", 24) + system.add("video", lock="Video/1")
    for job in system.take("video"):
        message = f"Process was found dead and pruned (last heartbeat at: 2026-01-05 09:30:{job % 60:02} UTC)"
        system.give_up(job, "SolidQueue::Processes::ProcessPrunedError", message)
    # Its worker was only silent, and finished it after all.
    system.finish(ids[:1])
    [lost] = seen(system, "stuck-jobs video")
    assert (lost["ongoing"], lost["evidence"]["failedAfterReclaim"]) == (False, 24)
    [holder] = system.add("video", lock="Video/1")
    system.paste(lost)
    system.paste(lost)
    assert system.take("video") == [*ids[1:-1], holder]


def test_a_claim_without_a_process_is_stuck_and_a_long_job_with_one_is_not(system):
    system.run_for("lost", "20 min")
    system.sql("DELETE FROM solid_queue_processes")
    system.run_for("long", "50 min")
    [stuck] = seen(system, "stuck-jobs lost")
    assert stuck["evidence"]["basis"] == "heartbeat"


def test_a_queue_that_no_live_worker_serves_is_told_from_a_hung_worker_and_a_pause(system):
    system.start("Worker", queues="default,mail_*")
    system.start("Worker", queues="reports")
    system.silence("reports", "1 h")
    pause(system, "default")
    for queue in ("mail_eu", "reports", "default"):
        system.shift(system.add(queue, 3), "30 min")
    *backlogs, unknown = seen(
        system,
        *(f"queue-not-draining {queue}" for queue in ("mail_eu", "default", "reports")),
        "unknown-handler reports",
    )
    assert [each["evidence"]["kind"] for each in backlogs] == ["stopped", "paused", "no_consumer"]
    assert (backlogs[1]["severity"], backlogs[2]["causedBy"]) == ("info", [unknown["id"]])
    assert 'SolidQueue::Queue.new("default").resume' in (
        step["code"]["text"].splitlines()[-1] for step in backlogs[1]["recovery"] if "code" in step
    )


def test_a_name_stays_text_in_ruby():
    assert ruby("f({})", 'a"#{b}\\\n{}').text.splitlines()[1:] == [r'f("a\"\#{b}\\\u{a}{}")']


def test_a_key_that_no_job_holds_is_released_once(system):
    holder, *behind = system.add("ledger", 3, lock="Account/1")
    system.sql("DELETE FROM solid_queue_jobs WHERE id = %s", holder)
    handing_over, *busy = system.add("busy", 3, lock="Account/2")
    system.sql("DELETE FROM solid_queue_ready_executions")
    system.finish([handing_over])
    assert seen(system) == []
    system.shift(behind + busy, "40 min")
    [key] = seen(system, "blocked-key ledger")
    assert (evidence(key, "key", "holderState", "waiting"), proves(key, "Account/1", 2)) == (
        ("Account/1", "gone", 2),
        True,
    )
    system.paste(key)
    system.paste(key)
    assert system.take("ledger") == behind[:1]
    system.paste(key)
    assert (system.take("ledger"), seen(system)) == ([], [])


def test_a_key_whose_holder_waits_in_a_paused_queue_is_blocked(system):
    pause(system, "held")
    system.shift(system.add("held", lock="Account/1") + system.add("ledger", 2, lock="Account/1"), "40 min")
    system.shift(system.add("running", lock="Account/2") + system.add("other", 2, lock="Account/2"), "40 min")
    system.take("running")
    key, _ = seen(system, "blocked-key ledger", "queue-not-draining held")
    assert evidence(key, "holderState", "waiting") == ("parked", 2)


def test_text_that_is_no_json_or_holds_a_nul_fails_no_read(system):
    ids = system.fail("mail", 22, 'HTTP 429 for <"é">\0 {n}')
    system.set_payload(ids[:1], '{"note":"\\u0000 \\ud83d"}')
    system.sql("UPDATE solid_queue_jobs SET arguments = '{\"executions\":99999999999' WHERE id = %s", ids[1])
    system.sql('UPDATE solid_queue_failed_executions SET error = \'"message":"\\\' WHERE job_id = %s', ids[1])
    system.sql("UPDATE solid_queue_failed_executions SET error = NULL WHERE job_id = %s", ids[2])
    system.start("Worker")
    system.sql("UPDATE solid_queue_processes SET metadata = '{\"queues\":'")
    [storm] = seen(system, "retry-storm mail")
    assert storm["evidence"]["dominantError"] == 'RuntimeError: HTTP 429 for <"é">'
    assert len(system.lab.call("list_jobs", {"sliceBy": "payload.n", "sliceValue": "5"})["jobs"]) == 1
    assert all(system.lab.call("job_detail", {"jobId": str(job)})["state"] == "failed" for job in ids[:2])


def test_recurring_tasks_are_judged_in_their_zone_by_their_spacing_or_not_at_all(system):
    [now] = system.sql("SELECT to_char(timezone('Asia/Tokyo', now() - interval '3 h'), 'HH24:MI') AS clock")
    tasks = {
        "on-time": (f"every day at {now['clock']}", [180]),
        "daily": (f"every day at {now['clock']}", [180 + 1440]),
        "frequent": ("*/30 * * * * *", [91, 90]),
        "spaced": ("every minute from 0 to 24", [92, 91, 90]),
        "held": ("every minute", [10]),
        "random": ("~ * * * *", [300, 240, 180]),
    }
    system.start("Scheduler", recurring_schedule=[*tasks])
    for key, (schedule, ages) in tasks.items():
        system.register(key, schedule, key)
        for age in ages:
            system.tick(key, key, f"{age} min", lock=key if key == "held" else None)
        system.finish(system.take(key) if key != "held" else [])
    system.sql("""UPDATE solid_queue_recurring_executions SET run_at = date_trunc('minute', run_at);
                  UPDATE solid_queue_jobs SET finished_at = created_at WHERE finished_at IS NOT NULL""")
    report = system.lab.call("diagnose", {"rule": "missed-schedule"})
    assert sorted(queue for each in report["findings"] for queue in each["queues"]) == ["daily", "frequent", "spaced"]
    assert [gap["queue"] for gap in gaps(report)] == ["random"]

    # The clean-up takes the ticks with it.
    system.sql("DELETE FROM solid_queue_jobs WHERE finished_at IS NOT NULL")
    report = system.lab.call("diagnose", {"rule": "missed-schedule"})
    assert (report["findings"], len(gaps(report))) == ([], 5)


def test_the_applications_own_database_says_where_else_to_look(lab):
    lab.sql(f"CREATE ROLE {lab.role} LOGIN")
    lab.set_password()
    report = lab.diagnose()
    assert (report["status"], "config/database.yml" in report["summary"]) == ("unknown", True)
