"""What is particular to Procrastinate or to Oban, and what happens when they share a schema."""

import asyncio
import subprocess

import pytest
from psycopg.conninfo import make_conninfo

from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.callers import Caller
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.settings.load import load_settings
from queue_doctor.tools import TOOLS, find_tool
from queue_doctor.tools.tool import Context
from tests.conformance.checks import evidence, found, proof, systems
from tests.support.javascript_endpoint import MOST_REQUESTS, javascript_endpoint, over
from tests.support.lab import Lab, call_tool, eventually, required_arguments
from tests.support.servers import Standby

NAMES = ("procrastinate", "oban", "elixir")


@pytest.fixture
def procrastinate(lab, install):
    return install("procrastinate", lab)


@pytest.fixture
def oban(lab, install):
    return install("oban", lab)


def counts(lab, queue):
    [shown] = lab.call("queue_overview", {"queue": queue})["queues"]
    return {state: count for state, count in shown["counts"].items() if count}


def test_a_job_stays_stuck_when_the_next_worker_deletes_its_workers_row(lab, procrastinate):
    ids = procrastinate.add("slow", 2)
    procrastinate.die_with("slow", 2, "10 min")
    procrastinate.complete("other", 1)
    assert procrastinate.sql("SELECT id FROM procrastinate_workers") == []
    [stuck] = found(lab, "stuck-jobs slow")
    assert evidence(stuck, "stuck", "basis") == (2, "heartbeat")
    procrastinate.app.call("app.job_manager.cancel_job_by_id_async", ids[1], abort=True)
    procrastinate.paste(stuck)
    assert (procrastinate.work("slow"), procrastinate.states("slow")) == (ids[:1], {"completed": 1, "failed": 1})


def test_jobs_behind_one_that_is_not_yet_due_name_it_and_can_go_first(lab, procrastinate):
    [holder] = procrastinate.add("sync", lock="account", delay=86_400)
    ids = procrastinate.add("sync", 2, lock="account")
    procrastinate.fail("backoff", 1, lock="other", attempts=2)
    procrastinate.add("backoff", 2, lock="other")
    procrastinate.backdate("backoff", "30 min")
    assert (procrastinate.work("sync"), found(lab)) == ([], [])
    procrastinate.backdate("sync", "2h")
    [key] = found(lab, "blocked-key sync")
    assert (key["severity"], evidence(key, "holderId", "holderState")) == ("warning", (str(holder), "deferred"))
    assert proof(key, "key", "holder", "waiting") == [("account", holder, 2)]
    assert counts(lab, "sync") == {"blocked": 2, "deferred": 1}
    procrastinate.paste(key)
    procrastinate.paste(key)
    assert procrastinate.work("sync") == ids
    procrastinate.paste(key)
    assert procrastinate.sql("SELECT priority FROM procrastinate_jobs WHERE id = %s", holder) == [{"priority": -1}]


@pytest.mark.parametrize("is_dead", [False, True])
def test_a_lock_held_from_another_queue_is_a_fault_only_if_its_holder_is_dead(lab, procrastinate, is_dead):
    [holder] = procrastinate.add("import", lock="account")
    ids = procrastinate.add("report", 2, lock="account")
    procrastinate.backdate("report", "30 min")
    if not is_dead:
        procrastinate.hold("import", 1)
        assert (found(lab), counts(lab, "report")) == ([], {"blocked": 2})
        return
    procrastinate.die_with("import", 1, "40 min")
    stuck, key = found(lab, "stuck-jobs import", "blocked-key report")
    assert (key["causedBy"], key["evidence"]["holder"]) == ([stuck["id"]], [{"queue": "import", "id": str(holder)}])
    scoped = call_tool(lab.environment(), "diagnose", caller=Caller(scope=QueuePatterns(("report",))))
    assert [evidence(each, "holderId", "holder") for each in scoped["findings"]] == [(None, [])]
    procrastinate.paste(key)
    assert (procrastinate.work("import"), procrastinate.work("report")) == ([holder], ids)


def test_a_queueing_lock_that_is_in_use_again_neither_breaks_a_recovery_nor_strands_its_job(lab, procrastinate):
    locks = {"lock": "nightly", "queueing_lock": "nightly"}
    stuck_ids = procrastinate.add("sync", **locks)
    procrastinate.die_with("sync", 1, "5 min")
    stuck_ids += procrastinate.add("sync", **locks)
    failed_ids = [procrastinate.fail("mail", 1, queueing_lock="digest")[0] for _ in range(2)]
    failed_ids += procrastinate.add("mail", queueing_lock="digest")
    thresholds = {"stormMinFailures": 2, "stormPeakPerMinute": 1}
    storm, stuck, _ = found(lab, "retry-storm mail", "stuck-jobs sync", "blocked-key sync", thresholds=thresholds)
    for finding in (storm, storm, stuck):
        procrastinate.paste(finding)
    assert (procrastinate.work("sync"), procrastinate.work("mail")) == (stuck_ids, failed_ids)


def test_a_scheduled_event_in_the_future_is_no_sign_of_life(lab, procrastinate):
    procrastinate.complete("idle", 1)
    procrastinate.add("idle", 3)
    [later] = procrastinate.add("idle", delay=86_400)
    procrastinate.backdate("idle", "2h")
    [stopped] = found(lab, "queue-not-draining idle")
    assert (stopped["evidence"]["due"], stopped["severity"]) == (3, "critical")
    assert lab.call("job_detail", {"jobId": str(later)})["finishedAt"] is None


def test_where_workers_delete_finished_jobs_completions_are_unknown_and_not_zero(lab, procrastinate):
    procrastinate.add("mail", 30)
    procrastinate.work("mail", delete_jobs="successful")
    procrastinate.fail("mail", 20)
    [storm] = found(lab, "retry-storm mail")
    assert storm["evidence"].get("failureShare") is None
    assert lab.call("get_queue_metrics", {"queue": "mail"})["completed"] is None


def test_a_task_that_is_named_like_an_error_is_not_taken_for_one(lab, procrastinate):
    procrastinate.fail("mail", 20, task="billing.rate_limit_exceeded.ConnectionTimeout.TaskNotFound")
    procrastinate.fail("crm", 3, task="procrastinate.exceptions.TaskNotFound")
    [storm] = found(lab, "retry-storm mail")
    assert storm["evidence"]["errorClass"] == "unknown"
    assert 'in one task, "billing.rate_limit_exceeded' in storm["summary"]


def test_tasks_with_like_names_are_told_apart_and_many_that_fail_at_once_are_a_storm(lab, procrastinate):
    long = "shop.notifications.customers.transactional.mail.tasks.send_order_confirmation"
    others = procrastinate.fail("mail", 5, task=f"{long}_v1")
    ids = procrastinate.fail("mail", 20, task=f"{long}_v2")
    spread = [job for name in "abcde" for job in procrastinate.fail("default", 5, task=f"shop.tasks.{name}")]
    one, many = found(lab, "retry-storm mail", "retry-storm default")
    assert one["summary"].endswith(f'80% of them in one task, "{long}_v2".')
    assert (proof(one, "count"), many["evidence"]["failures"], proof(many, "count")) == ([(20,), (5,)], 25, [(25,)])
    assert many["summary"].endswith("and other tasks.")
    for finding in (one, many):
        lab.sql(finding["recovery"][-1]["sql"].replace("LIMIT 1)", "LIMIT 50)"))
    assert (procrastinate.work("mail"), procrastinate.work("default")) == (ids, spread)
    assert procrastinate.states("mail")["failed"] == len(others)


def test_events_are_found_by_time_in_a_long_log_whose_ids_are_out_of_order(lab, procrastinate, monkeypatch):
    monkeypatch.setattr("queue_doctor.backends.reader.probes._MARGIN_ROWS", 500)
    [old] = procrastinate.complete("old", 1)
    log = "INSERT INTO procrastinate_events (job_id, type, at) SELECT %s, %s, now() - %s::interval "
    log += "FROM generate_series(1, %s::int)"
    procrastinate.sql(log, old, "started", "3 days", 5000)
    procrastinate.sql(log, old, "scheduled", "-3 days", 2000)
    procrastinate.fail("mail", 20)
    procrastinate.sql(log, old, "started", "0", 3000)
    procrastinate.fail("mail", 5)
    procrastinate.shift(procrastinate.complete("backdated", 30), "3 days")
    [storm] = found(lab, "retry-storm mail")
    assert storm["evidence"]["failures"] == 25


TRACEBACKS = {
    "raise ValueError('first line\\n  second line')": "ValueError: first line",
    "try: {}['key']\nexcept KeyError as cause: raise TimeoutError('no answer') from cause": "TimeoutError: no answer",
    "raise TimeoutError('no answer') from KeyError('never raised')": "TimeoutError: no answer",
    "async def fail(): raise OSError('disk full')\n"
    "async with asyncio.TaskGroup() as group: group.create_task(fail())": "OSError: disk full",
    "result = ValueError('returned')": "ValueError('returned')",
}


def test_the_message_is_taken_from_the_end_of_a_traceback(lab, oban):
    expected = {}
    for handler, message in TRACEBACKS.items():
        [job] = oban.add("mail")
        oban.work("mail", handler)
        expected[str(job)] = message
    shown = {job["id"]: job["message"] for job in lab.call("failed_jobs")["jobs"]}
    multi_line = min(expected)
    assert shown.pop(multi_line).split() == [*expected.pop(multi_line).split(), "second", "line"]
    assert shown == expected


def test_a_python_traceback_in_elixirs_table_is_read_too(lab, oban, install):
    oban.fail("mail", 1, "disk full")
    elixir = install("elixir", lab, "elixir")
    elixir.fail("mail", 2, "timed out")
    elixir.sql("UPDATE oban_jobs SET errors[1] = (SELECT errors->0 FROM work_queue.oban_jobs) WHERE id = 1")
    shown = {job["id"]: job["message"] for job in lab.call("failed_jobs", {"source": "elixir"})["jobs"]}
    assert shown == {"1": "RuntimeError: disk full", "2": "** (RuntimeError) timed out"}


@pytest.mark.parametrize("name", ["oban", "elixir"])
def test_a_job_that_a_rescue_discards_is_not_blamed_on_its_earlier_error(lab, install, name):
    system = install(name, lab)
    ids = system.fail("video", 1, attempts=2) + system.add("video")
    system.backdate("video", "1h")
    system.sql("UPDATE oban_jobs SET state = 'available'")
    system.die_with("video", 2, "10 min")
    system.rescue()
    [lost] = found(lab, "stuck-jobs video")
    assert (lost["ongoing"], lost["evidence"]["failedAfterReclaim"], proof(lost, "count")) == (False, 2, [(2,)])
    system.paste(lost)
    system.paste(lost)
    assert system.work("video") == ids


def test_snoozing_and_cancelling_are_not_failures(lab, oban):
    oban.fail("poll", 25, attempts=5)
    oban.backdate("poll", "3 days")
    oban.work("poll", "from oban import Snooze; result = Snooze(3600)")
    oban.add("news", 25)
    oban.work("news", "from oban import Cancel; result = Cancel('HTTP 429')")
    assert (counts(lab, "poll"), counts(lab, "news")) == ({"deferred": 25}, {"cancelled": 25})
    # Awake again, they still carry the errors of three days ago.
    oban.backdate("poll", "1h")
    oban.sql("UPDATE oban_jobs SET state = 'available' WHERE queue = 'poll'")
    oban.sql("""UPDATE oban_jobs SET errors = jsonb_set(errors, '{0,at}', to_jsonb(now() - interval '3 days'))""")
    assert (found(lab), lab.call("failed_jobs")["total"]) == ([], 0)


def test_the_printed_pause_and_resume_reach_a_real_node(lab, oban, tmp_path):
    oban.fail("mail", 20)
    oban.hold("mail", 0)
    [storm] = found(lab, "retry-storm mail")
    pause, resume = (step["code"]["text"] for step in storm["recovery"] if "code" in step)

    def run(script):
        (tmp_path / "fix.py").write_text(script)
        python = oban.app.evaluate("__import__('sys').executable")
        subprocess.run([python, "fix.py"], cwd=tmp_path, env={"DATABASE_URL": lab.admin_uri}, check=True, timeout=60)

    run(pause)
    eventually(lambda: oban.sql("""SELECT FROM oban_producers WHERE meta @> '{"paused": true}'"""))
    oban.shift(oban.add("mail"), "2h")
    _, paused = found(lab, "retry-storm mail", "queue-not-draining mail")
    assert (paused["evidence"]["kind"], paused["severity"]) == ("paused", "info")
    assert [step["code"]["text"] for step in paused["recovery"] if "code" in step] == [resume]
    oban.sql("""UPDATE oban_producers SET meta = meta || '{"shutdown_started_at": "now"}'""")
    assert lab.call("queue_overview")["queues"][0]["paused"] is False
    run(resume)
    eventually(lambda: oban.states("mail")["running"])


def test_elixirs_pause_keeps_a_queues_name_as_text(lab, install):
    install("elixir", lab).fail('a"#{System.halt}', 20)
    [storm] = lab.diagnose()["findings"]
    assert [step["code"]["text"].splitlines()[-1] for step in storm["recovery"] if "code" in step] == [
        rf'Oban.{verb}_queue(queue: "a\"\#{{System.halt}}")' for verb in ("pause", "resume")
    ]


def test_two_systems_in_one_schema_each_keep_their_name(lab, install):
    async def watch():
        async with Doctor(load_settings(lab.environment())) as doctor:

            async def sources(**arguments):
                overview = await find_tool("queue_overview").call(Context(doctor, Caller()), arguments)
                return {queue.queue: queue.source for queue in overview.queues}

            assert await sources() == {"first": "public"}
            install("procrastinate", lab, "public").add("second")
            assert await sources() == {"first": "public", "second": "public:procrastinate"}
            assert await sources(source="public:procrastinate") == {"second": "public:procrastinate"}
            lab.sql("DROP TABLE oban_jobs")
            assert await sources() == {"second": "public:procrastinate"}
            report = await find_tool("diagnose").call(Context(doctor, Caller()), {})
            assert [(each.rule, each.source, each.backend) for each in report.findings] == [
                ("source-removed", "public", "oban")
            ]

    install("oban", lab, "public").add("first")
    asyncio.run(watch())


@systems("leader")
def test_a_lost_leader_is_told_from_a_lease_that_only_looks_expired(lab, system):
    system.elect()
    system.sql(f"UPDATE {system.leaders} SET expires_at = timezone('UTC', now()) - interval '15 s'")
    assert found(lab) == []
    system.sql(f"UPDATE {system.leaders} SET expires_at = expires_at - interval '4 h'")
    system.add("slow")
    system.die_with("slow", 1, "3h")
    leader, stuck = found(lab, "maintenance-stalled", "stuck-jobs slow")
    assert leader["summary"].startswith("The leader sweep has not run for 4h")
    assert [f"{at.timestamp():.0f}" for [at] in proof(leader, "last_ran_at")] == [
        f"{row['at']:.0f}" for row in system.sql(f"SELECT date_part('epoch', expires_at) AS at FROM {system.leaders}")
    ]
    # Elixir's leader rescues nothing without a plugin.
    will_rescue = "rescues" in system.abilities
    assert (stuck["causedBy"] == [leader["id"]], "rescues" in leader["explanation"]) == (will_rescue, will_rescue)
    assert ("only if the Lifeline" in leader["recovery"][-1]["step"]) != will_rescue
    system.elect()
    found(lab, "stuck-jobs slow")


@pytest.mark.parametrize("system", NAMES, indirect=True)
def test_without_the_optional_grants_stuck_jobs_go_by_age_and_the_rest_is_unchecked(lab, system):
    for queue, ago in {"slow": "3h", "unsure": "10 min"}.items():
        system.add(queue)
        system.die_with(queue, 1, ago)
    for table in system.backend.optional_tables:
        if system.sql("SELECT to_regclass(%s) AS id", table)[0]["id"]:
            system.sql(f"REVOKE SELECT ON {table} FROM {lab.role}")
    [stuck] = found(lab, "stuck-jobs slow")
    assert (stuck["evidence"]["basis"], len(stuck["proof"])) == ("age", 1)
    lost = "maintenance-stalled" if "leader" in system.abilities else "cron-pileup"
    unchecked = {(entry["rule"], entry.get("queue")) for entry in lab.diagnose()["unchecked"]}
    assert (lost, None) in unchecked
    is_hidden = "heartbeats" in system.abilities
    assert (("stuck-jobs", "unsure") in unchecked, "cannot be read" in stuck["explanation"]) == (is_hidden, is_hidden)


def test_a_standby_is_read_without_the_unlogged_tables(own_server, node, install):
    with Lab(own_server.url(), node, role="queue_doctor") as lab:
        for name in NAMES:
            system = install(name, lab, name)
            system.add(name)
            system.die_with(name, 1, "3h")
        with Standby(own_server) as standby:
            report = lab.diagnose(database_url=make_conninfo(lab.url, port=standby.port))
    bases = {each["source"]: each["evidence"]["basis"] for each in report["findings"]}
    assert bases == {"procrastinate": "heartbeat", "oban": "age", "elixir": "age"}
    assert "failed" not in {entry["cause"] for entry in report["unchecked"]}
    assert {"oban", "elixir"} <= {
        each["source"] for each in report["unchecked"] if each["rule"] == "maintenance-stalled"
    }


@pytest.mark.parametrize("name", NAMES)
def test_every_fact_at_once_fits_an_http_endpoint_with_the_longest_schema_name(lab, install, name):
    # Oban for Python puts the schema into the names of its channels.
    system = install(name, lab, "q" * (40 if name == "oban" else 63))
    [job, *_] = system.fail("mail", 25)
    system.add("slow", 2, **{"lock": "a"} if name == "procrastinate" else {})
    system.die_with("slow", 1, "3h")
    if name == "procrastinate":
        system.add("other", lock="a")
    with javascript_endpoint(lab) as (url, received):
        report = call_tool(over(url), "diagnose")
        assert (report["complete"], len(received) <= MOST_REQUESTS) == (True, True), report["summary"]
        assert [each["id"] for each in report["findings"]] == [each["id"] for each in lab.diagnose()["findings"]]
        for tool in (tool for tool in TOOLS if tool.is_served_by(system.backend) and tool.name != "get_job_logs"):
            assert call_tool(over(url), tool.name, required_arguments(tool, "mail", str(job))).get("complete", True)


def test_a_task_that_no_worker_has_is_named_only_where_errors_are_stored(lab, install):
    oban, procrastinate = install("oban", lab, "oban"), install("procrastinate", lab, "procrastinate")
    for system in (oban, procrastinate):
        system.add("crm", 0)
        system.add("crm", 4, task="gone.Sync")
    procrastinate.app.evaluate("app.tasks.pop('gone.Sync')")
    assert (procrastinate.work("crm"), procrastinate.states("crm"), found(lab)) == ([], {"failed": 4}, [])
    oban.fail_due("crm")
    oban.fail("rolling-deploy", 4, task="gone.Sync", attempts=5)
    [unknown] = found(lab, "unknown-handler crm")
    assert (unknown["source"], "gone.Sync" in unknown["evidence"]["error"]) == ("oban", True)


def test_a_long_job_with_a_live_worker_is_not_stuck_where_there_are_heartbeats(lab, install):
    for name in ("oban", "procrastinate"):
        system = install(name, lab, name)
        system.add("long")
        system.hold("long", 1)
        system.backdate("long", "5h")
    assert found(lab) == []
