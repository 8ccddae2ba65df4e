"""graphile-worker, run for real and watched through a least-privilege role."""

import json
from datetime import datetime, timedelta

import psycopg
import pytest

from queue_doctor.backends.grants import grants_sql
from queue_doctor.backends.graphile import Graphile
from queue_doctor.model.errors import DeniedError, NotFoundError, UnsupportedError
from tests.support.lab import eventually, findings
from tests.support.readings import remember
from tests.support.reports import story
from tests.support.timeouts import record_reads
from tests.systems.graphile import SCHEMA, VERSIONS, Worker, counts, drains, drop_policies, install, verdicts


@pytest.fixture
def worker(lab):
    return install(lab, VERSIONS[-1], SCHEMA)


@pytest.fixture(params=VERSIONS)
def each_worker(request, lab):
    return install(lab, request.param, SCHEMA)


def locked_tasks(lab):
    rows = lab.sql(f"SELECT task_identifier FROM {SCHEMA}.jobs WHERE locked_at IS NOT NULL ORDER BY 1")
    return [row["task_identifier"] for row in rows]


def test_a_storm_is_dated_by_its_backoff_and_one_of_its_jobs_is_retried_as_printed(lab, each_worker):
    each_worker.fail("mail", 2, "'Template is missing'")
    dead = each_worker.fail("mail", 25)
    each_worker.fail("other", 2)
    each_worker.backdate("mail", "3h")

    storm = lab.only_finding("retry-storm")
    assert (storm["evidence"]["failures"], storm["evidence"]["failureShare"], storm["ongoing"]) == (27, None, False)
    assert "It ended 3h ago" in storm["explanation"]
    assert [row["count"] for row in lab.verified_rows] == [25, 2]

    each_worker.js(f"await utils.rescheduleJobs({dead[1:]}, {{ attempts: 0 }})")
    assert counts(lab, "mail") == {"failed": 27}, "the warning against this call no longer holds"

    lab.follow(storm, each_worker)
    assert [job["id"] for job in lab.call("list_jobs", {"state": "waiting"})["jobs"]] == dead[:1]
    each_worker.run("mail")
    assert (counts(lab, "mail"), counts(lab, "other")) == ({"failed": 26}, {"failed": 2})


def test_a_storm_deep_in_backoff_is_going_on_now_and_is_no_backlog(lab, worker):
    ids = worker.add("mail", 22)
    worker.js(f"await utils.rescheduleJobs({ids}, {{ attempts: 12 }})")
    worker.run("mail", "() => { throw new Error('read ECONNRESET') }")

    storm = lab.only_finding("retry-storm")
    assert (storm["ongoing"], storm["evidence"]["stillRetrying"]) == (True, 22)
    assert not any("sql" in step for step in storm["recovery"])
    assert counts(lab, "mail") == {"retrying": 22}
    assert len(lab.call("list_jobs", {"state": "delayed", "limit": 50})["jobs"]) == 22


def test_a_storm_keeps_its_start_and_its_id_while_its_jobs_are_retried(lab, worker):
    outage, tasks = "() => { throw new Error('HTTP 503 from upstream') }", ("sms", "mail")
    passed = timedelta()

    def retry_after(seconds):
        """Moves every job into the past, which is as if that time had gone by, and runs those that are due."""
        nonlocal passed
        passed += timedelta(seconds=seconds)
        for task in reversed(tasks):
            worker.backdate(task, f"{seconds}s")
            worker.run(task, outage)

    for task in tasks:
        worker.add(task, 25)
        worker.run(task, outage)
    first = lab.only_finding("retry-storm")
    for backoff in (4, 9, 22, 56, 150):
        if backoff == 150:
            # This one has been failing for days, and says nothing about the storm.
            lab.sql(f"""INSERT INTO {SCHEMA}._private_jobs (task_id, attempts, created_at, updated_at)
                        SELECT task_id, 20, now() - interval '3 days', now() - interval '3 days'
                        FROM {SCHEMA}._private_jobs ORDER BY id LIMIT 1""")
        retry_after(backoff)
        storm = lab.only_finding("retry-storm")
        moved = datetime.fromisoformat(storm["since"]) + passed - datetime.fromisoformat(first["since"])
        # Beside the old job, the start is known only to the minute.
        assert (storm["id"], abs(moved) <= timedelta(seconds=60 if backoff == 150 else 1)) == (first["id"], True)
    assert (storm["evidence"]["stillRetrying"], "no later than" in storm["explanation"]) == (51, True)


def test_an_error_with_no_phrase_of_its_own_is_retried_by_its_key(lab, worker):
    worker.fail("mail", 1, "'HTTP 500'")
    ids = worker.fail("mail", 20, "`HTTP 429 ${n}`")
    lab.follow(lab.only_finding("retry-storm"), worker)
    assert [job["id"] for job in lab.call("list_jobs", {"state": "waiting"})["jobs"]] == ids[:1]


def test_old_dead_jobs_and_jobs_that_were_reset_or_failed_by_hand_are_no_storm(lab, worker):
    worker.fail("old", 20)
    worker.backdate("old", "3 days")
    lab.sql(f"SELECT {SCHEMA}.reschedule_jobs(%s::bigint[], attempts => 0)", worker.fail("reset", 20))
    worker.js(f"await utils.permanentlyFailJobs({worker.add('by_hand', 20)})")
    assert verdicts(lab) == set()
    assert {job["queue"] for job in lab.call("failed_jobs", {"limit": 50})["jobs"]} == {"by_hand"}


def test_a_dead_job_keeps_its_time_when_its_key_is_used_again(lab, worker):
    worker.fail("mail", 1, jobKey="digest")
    worker.backdate("mail", "3 days")
    worker.add("mail", jobKey="digest")
    assert lab.call("failed_jobs")["total"] == 0


def test_jobs_that_a_shutdown_interrupted_are_no_storm(lab, worker):
    worker.add("mail", 20)
    worker.hold(20, "mail")
    worker.js("pool.forcefulShutdown('Forced worker shutdown due to SIGTERM').catch(() => {})")
    eventually(lambda: lab.call("failed_jobs")["total"] == 20)
    assert verdicts(lab) == set()


def test_a_killed_workers_job_blocks_its_named_queue_until_it_is_released_as_printed(lab, each_worker):
    each_worker.add("export", 3, queueName="account:1")
    each_worker.die_with(1, "export")
    each_worker.backdate("export", "50 min")
    assert verdicts(lab) == set()

    each_worker.backdate("export", "2h")
    stuck, *_ = story(lab, "stuck-jobs", "blocked-key", "queue-not-draining")
    assert (stuck["severity"], stuck["evidence"]["basis"], len(stuck["evidence"]["workers"])) == ("warning", "age", 1)
    assert counts(lab, "export") == {"active": 1, "blocked": 2}

    [unlock] = [step["sql"] for step in stuck["recovery"] if "force_unlock_workers" in step.get("sql", "")]
    lab.sql(unlock)
    assert drains(lab, each_worker, "export")


def test_releasing_leaves_the_other_jobs_of_the_same_pool_alone(lab, worker):
    worker.add("export", 2, queueName="account:1")
    worker.add("render", 2, queueName="account:2")
    worker.hold(2, "export", "render")
    worker.backdate("export", "3h")
    worker.backdate("render", "10 min")

    lab.follow(findings(lab.diagnose(), "stuck-jobs")[0], worker)
    assert locked_tasks(lab) == ["render"]
    assert (counts(lab, "export"), counts(lab, "render")) == (
        {"waiting": 1, "retrying": 1},
        {"active": 1, "blocked": 1},
    )


def test_a_release_that_is_pasted_again_leaves_the_new_run_alone(lab, worker):
    worker.add("export")
    worker.die_with(1, "export")
    worker.backdate("export", "3h")
    stuck = lab.only_finding("stuck-jobs")
    lab.follow(stuck, worker)
    worker.hold(1, "export")
    lab.follow(stuck, worker)
    assert locked_tasks(lab) == ["export"]


def test_a_running_last_attempt_and_a_superseded_job_are_not_dead(lab, each_worker):
    each_worker.add("last", maxAttempts=1)
    each_worker.add("keyed", jobKey="one")
    each_worker.hold(2, "last", "keyed")
    each_worker.add("keyed", jobKey="one")
    assert (counts(lab, "last"), counts(lab, "keyed")) == ({"active": 1}, {"active": 1, "waiting": 1})
    assert (lab.call("failed_jobs")["total"], lab.call("list_jobs", {"state": "failed"})["jobs"]) == (0, [])


def test_a_crash_on_the_last_attempt_is_reported_after_the_sweep_and_retried_as_printed(lab, worker):
    worker.add("export", maxAttempts=1)
    worker.die_with(1, "export")
    worker.backdate("export", "5h")
    worker.sweep()
    eventually(lambda: not locked_tasks(lab))

    lost = lab.only_finding("stuck-jobs")
    assert (lost["ongoing"], lost["evidence"]["failedAfterReclaim"], len(lab.verified_rows)) == (False, 1, 1)
    lab.follow(lost, worker)
    assert counts(lab, "export") == {"waiting": 1}


def test_a_task_with_no_handler_is_not_draining_while_others_overtake_it(lab, worker):
    worker.fail("orphan", 1)
    worker.backdate("orphan", "3h")
    worker.add("orphan", 4)
    worker.backdate("orphan", "2h")
    worker.add("served", 2)
    worker.hold(1, "served")

    stopped = lab.only_finding("queue-not-draining")
    # An old failure does not show when a job was last taken: later ones may have succeeded.
    assert (stopped["severity"], stopped["evidence"]["due"], stopped["evidence"]["lastTakenAt"]) == ("warning", 4, None)
    lab.follow(stopped, worker)


def test_a_task_that_waits_its_turn_behind_another_is_not_said_to_have_stopped(lab, worker):
    worker.add("bulk", 3)
    worker.add("mail", 2)
    worker.backdate("bulk", "40 min")
    worker.backdate("mail", "30 min")
    worker.hold(1, "bulk", "mail")
    assert verdicts(lab) == set()


def test_a_task_still_waits_its_turn_while_the_last_jobs_ahead_of_it_run(lab, worker, monkeypatch):
    worker.add("bulk")
    worker.add("mail", 2)
    worker.backdate("bulk", "40 min")
    worker.backdate("mail", "30 min")
    worker.hold(1, "bulk", "mail")
    sent = record_reads(monkeypatch)
    assert verdicts(lab) == set()
    assert "the backlog" not in [query.purpose for query in sent]
    worker.add("bulk", 2)
    assert verdicts(lab) == set()


def test_a_batch_in_a_named_queue_is_not_said_to_have_stopped_between_two_polls(lab, worker, monkeypatch):
    lab.sql(f"SELECT {SCHEMA}.add_job('post', queue_name => 'ledger') FROM generate_series(1, 5)")
    worker.backdate("post", "30 min")
    remember(lab, monkeypatch, minutes_ago=1)
    assert verdicts(lab) == {("queue-not-draining", "post", "warning")}
    worker.js("""const post = () => { runner.stop() }
                 const runner = await library.run({ ...options, taskList: { post } })
                 await runner.promise""")
    eventually(lambda: counts(lab, "post").get("waiting") == 4)
    assert verdicts(lab) == set()


def test_one_diagnosis_waits_for_the_poll_that_serves_a_named_queue(lab, worker):
    lab.sql(f"SELECT {SCHEMA}.add_job('post', queue_name => 'ledger') FROM generate_series(1, 50)")
    worker.backdate("post", "30 min")
    worker.js("""const poll = async () => {
                   const post = () => { runner.stop() }
                   const runner = await library.run({ ...options, taskList: { post } })
                 }
                 pool = setInterval(poll, 1800)""")
    assert verdicts(lab) == set()
    worker.js("clearInterval(pool)")


def test_a_backlog_of_short_jobs_is_not_said_to_have_stopped_between_two_of_them(lab, worker):
    lab.sql(f"SELECT {SCHEMA}.add_job('quick') FROM generate_series(1, 2000)")
    worker.backdate("quick", "30 min")
    worker.js("""const step = () => library.runOnce({ ...options, forbiddenFlags: pause }, { quick () {} })
                 const pause = () => new Promise(resolve => setTimeout(resolve, 20, null))
                 step()""")
    eventually(lambda: counts(lab, "quick")["waiting"] < 2000)
    assert verdicts(lab) == set()


def test_a_job_just_added_with_a_past_time_or_just_reset_has_not_been_waiting(lab, worker):
    [dead] = worker.fail("revived", 1)
    worker.backdate("revived", "2 days")
    lab.sql(f"SELECT {SCHEMA}.reschedule_jobs(ARRAY[{dead}], attempts => 0)")
    worker.js("await utils.addJob('reminder', {}, { runAt: new Date(0) })")
    assert verdicts(lab) == set()

    worker.backdate("revived", "2h")
    worker.backdate("reminder", "2h")
    assert verdicts(lab) == {("queue-not-draining", "reminder", "revived", "warning")}


def test_a_lock_that_outlived_four_hours_does_not_pass_for_a_worker(lab, worker):
    worker.add("export", 3)
    worker.die_with(1, "export")
    worker.backdate("export", "5h")
    story(lab, "maintenance-stalled", "stuck-jobs", "queue-not-draining")


def test_a_job_within_a_raised_stuck_limit_counts_as_running_however_old_its_lock(lab, worker):
    worker.add("export", 3, queueName="account:1")
    worker.hold(1, "export")
    worker.add("notify", queueName="account:1")
    for task in ("export", "notify"):
        worker.backdate(task, "4h 5 min")
    assert verdicts(lab, thresholds={"stuckAfterSeconds": 8 * 3600}) == {
        ("queue-not-draining", "export", "info"),
        ("queue-not-draining", "notify", "info"),
    }


def test_one_tasks_short_patience_does_not_make_another_look_stopped(lab, worker, tmp_path):
    worker.fail("mail", 1)
    worker.backdate("mail", "5 min")
    worker.add("mail", 3)
    due = "now() - interval '20 min'"
    lab.sql(f"UPDATE {SCHEMA}._private_jobs SET created_at = {due}, run_at = {due} WHERE attempts = 0")
    config = tmp_path / "config.toml"
    config.write_text('[[thresholds]]\nqueues = ["urgent"]\nnotDrainingAfterSeconds = 60')
    assert verdicts(lab, config=config) == verdicts(lab) == set()


def test_a_stuck_job_does_not_hide_a_worker_that_is_between_two_short_jobs(lab, worker):
    lab.sql(f"SELECT {SCHEMA}.add_job('quick') FROM generate_series(1, 2000)")
    worker.hold(1, "quick")
    worker.backdate("quick", "30 min")
    worker.js("""const pause = () => new Promise(resolve => setTimeout(resolve, 20, null))
                 library.runOnce({ ...options, forbiddenFlags: pause }, { quick () {} })""")
    eventually(lambda: counts(lab, "quick")["waiting"] < 1999)
    assert verdicts(lab, thresholds={"stuckAfterSeconds": 600}) == {("stuck-jobs", "quick", "warning")}


def test_jobs_behind_another_tasks_running_job_are_blocked_with_or_without_the_policies(lab, worker):
    worker.add("first", queueName="account:1")
    worker.hold(1, "first")
    worker.add("second", 3, queueName="account:1")
    worker.backdate("second", "90 min")
    note = {("queue-not-draining", "second", "info")}
    assert (verdicts(lab), counts(lab, "second")) == (note, {"blocked": 3})
    drop_policies(lab)
    assert (verdicts(lab), counts(lab, "second")) == (note, {"blocked": 3})


def test_jobs_parked_at_infinity_are_read(lab, worker):
    for time in ("infinity", "-infinity"):
        lab.sql(f"SELECT {SCHEMA}.add_job('parked', run_at => '{time}')")
    worker.backdate("parked", "2h")
    assert verdicts(lab) == {("queue-not-draining", "parked", "warning")}
    assert len(lab.call("list_jobs")["jobs"]) == 2


def test_the_view_alone_shows_a_full_queue_where_the_tables_show_none(lab, worker):
    worker.fail("mail", 20)
    worker.run("idle")
    assert counts(lab, "idle") == {}

    drop_policies(lab)
    lab.sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA {SCHEMA} TO {lab.role}")
    assert lab.connect(lab.url).execute(f"SELECT FROM {SCHEMA}._private_jobs").fetchall() == []
    assert (verdicts(lab), counts(lab, "mail")) == ({("retry-storm", "mail", "warning")}, {"failed": 20})
    with pytest.raises(NotFoundError):
        counts(lab, "idle")
    [source] = lab.call("server_info")["sources"]
    assert (source["problems"], [each for each in source["capabilities"] if each["available"]]) == ([], [])


@pytest.fixture
def owner(lab, worker):
    """A role that owns the tables and the view, and is no superuser."""
    name = f"{lab.role}_owner"
    lab.sql(f"CREATE ROLE {name}")
    for table in ("jobs", "_private_jobs", "_private_tasks", "_private_job_queues"):
        lab.sql(f"ALTER TABLE {SCHEMA}.{table} OWNER TO {name}")
    yield name
    lab.sql(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


@pytest.mark.parametrize(
    "blinding",
    [
        "ALTER TABLE {schema}._private_jobs FORCE ROW LEVEL SECURITY",
        "ALTER TABLE {schema}._private_tasks OWNER TO CURRENT_USER; GRANT SELECT ON {schema}._private_tasks TO {owner}",
        "ALTER VIEW {schema}.jobs SET (security_invoker = on); GRANT SELECT ON {schema}._private_jobs TO {role}",
    ],
    ids=["forced", "another owner", "invoker"],
)
def test_a_view_that_row_security_blinds_is_unknown_and_never_empty(lab, worker, owner, blinding):
    if "security_invoker" in blinding and lab.postgres_version < 15:
        with pytest.raises(psycopg.errors.InvalidParameterValue):
            lab.sql(blinding.format(schema=SCHEMA, role=lab.role))
        return
    worker.add("mail", 3)
    assert counts(lab, "mail") == {"waiting": 3}

    lab.sql(blinding.format(schema=SCHEMA, owner=owner, role=lab.role))
    assert lab.connect(lab.url).execute(f"SELECT FROM {SCHEMA}.jobs").fetchall() == []
    report = lab.diagnose()
    assert (report["status"], "A view reads as its owner" in report["summary"]) == ("unknown", True)
    assert not lab.call("server_info")["ready"]
    for tool in ("queue_overview", "failed_jobs", "stuck_jobs", "list_jobs"):
        with pytest.raises(DeniedError, match="row-level security"):
            lab.call(tool)


def test_a_payload_is_withheld_until_the_optional_grant_is_run(lab, worker):
    [job_id] = worker.add("mail", queueName="account:1", jobKey="welcome", flags=["slow"], priority=3)
    detail = lab.call("job_detail", {"jobId": job_id})
    assert "queue-doctor grants" in detail["payload"]
    assert detail["options"] == {"queueName": "account:1", "maxAttempts": 25, "flags": ["slow"]}

    *_, grant, policy = grants_sql(lab.role, [(SCHEMA, Graphile())]).splitlines()
    lab.sql(grant.removeprefix("-- "))
    assert "queue-doctor grants" in lab.call("job_detail", {"jobId": job_id})["payload"]
    lab.sql(policy.removeprefix("-- "))
    assert lab.call("job_detail", {"jobId": job_id})["payload"] == {"n": 0}


def test_what_it_does_not_keep_is_null_or_unchecked_with_a_reason_of_its_own(lab, worker):
    worker.fail("mail", 2)
    rules = ("expiry-overrun", "missed-schedule", "duplicate-registration", "retention-window", "dead-queue")
    reasons = {entry["reason"] for entry in lab.diagnose()["unchecked"] if entry["rule"] in rules}
    assert len({reason for reason in reasons if reason.startswith("graphile-worker")}) == len(rules)

    [queue] = lab.call("queue_overview")["queues"]
    assert (queue["counts"]["completed"], queue["completedInWindow"]) == (None, None)
    metrics = lab.call("get_queue_metrics", {"queue": "mail"})
    assert (metrics["completed"], metrics["failed"]) == (None, 2)
    with pytest.raises(UnsupportedError, match="completed"):
        lab.call("list_jobs", {"state": "completed"})


def test_odd_names_are_quoted_in_every_command(lab):
    worker, task = install(lab, VERSIONS[-1], "Job Queue"), "it's; a \\ task"
    worker.fail(task, 20)
    worker.add(task, 2)
    worker.die_with(1, task)
    worker.backdate(task, "5h")
    found = lab.diagnose()["findings"]
    assert len(found) == 4
    for finding in found:
        assert lab.connect(lab.url).execute(finding["verify"]).fetchall()
        lab.follow(finding, worker)
    assert counts(lab, task) == {"failed": 19, "waiting": 2, "retrying": 1}


def test_old_and_broken_layouts_are_refused_by_name_and_an_applications_tables_are_passed_over(lab, worker):
    worker.fail("mail", 20)
    Worker(lab, "0.15.1", "old")
    Worker(lab, VERSIONS[-1], "broken")
    lab.sql("DROP VIEW broken.jobs")
    lab.sql("CREATE TABLE jobs (id int, attempts int, locked_by text, run_at date); CREATE TABLE migrations (id int)")

    report = lab.diagnose()
    assert (report["complete"], len(findings(report, "retry-storm"))) == (False, 1)
    problems = {source["name"]: json.dumps(source["problems"]) for source in lab.call("server_info")["sources"]}
    assert problems.keys() == {SCHEMA, "old", "broken"}
    assert "0.15 or earlier" in problems["old"]
    assert "lacks the view jobs" in problems["broken"]
