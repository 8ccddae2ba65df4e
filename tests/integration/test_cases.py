"""Incidents that no fixed pattern names, rebuilt on the real libraries, and what the first finding says of each."""

from datetime import UTC, datetime, timedelta

from queue_doctor.model.usual import HOUR
from tests.support.lab import eventually
from tests.support.reports import report_of
from tests.support.servers import fresh_lab
from tests.systems import pgboss_scenes
from tests.systems.driver import Run
from tests.systems.graphile import GraphileDriver
from tests.systems.pgboss import PgBossDriver
from tests.systems.pgboss_lab import boss as boss
from tests.systems.pgboss_lab import installed as installed
from tests.systems.pgboss_lab import send_due

TYPE_ERROR = "Cannot read properties of undefined (reading 'id')"


def first_of(system):
    first, *_ = report_of(system.lab)
    assert (first["severity"] != "info", first["causedBy"]) == (True, [])
    return first


def steps(finding):
    return " ".join(step["step"] for step in finding["recovery"])


def test_a_producer_that_has_stopped_is_named_with_its_usual_gap(boss):
    boss.record("events", [Run(5 * HOUR + ago) for ago in range(0, 72 * HOUR, 30)])
    first = first_of(boss)
    assert first["summary"].endswith("nothing has arrived in events for 5h, and usually one comes every 30s.")
    assert first["explanation"].startswith("The last arrived at ")


def test_a_batch_that_fails_together_points_to_one_job_in_it(boss):
    boss.node.createQueue("batched", {"retryLimit": 1})
    boss.node.insert("batched", [{"data": {"n": n, "user": {"id": n} if n != 7 else None}} for n in range(50)])
    boss.node.js("""await boss.work('batched', { batchSize: 50, pollingIntervalSeconds: 0.5 },
                                    async jobs => jobs.map(job => job.data.user.id))""")
    eventually(lambda: boss.states("batched") == {"failed": 50})
    boss.node.offWork("batched")
    first = first_of(boss)
    assert "They fail in whole batches of up to 50, so one job in each may be the cause." in first["summary"]
    assert steps(first).startswith("Find the job at fault: give work() batchSize: 1")


def test_workers_that_idle_between_polls_are_given_the_setting(boss):
    boss.record("polled", [Run(ago, ran=0.03, waited=4200 - ago) for ago in range(1, 4200, 2)])
    send_due(boss, "polled", 3900, "70 min")
    first = first_of(boss)
    assert "Its workers idle between polls: a job takes 30 ms, but only one starts every 2s." in first["summary"]
    assert (first["evidence"]["changed"], "clears in about 2h 1" in first["summary"]) == ("polling", True)
    assert "pollingIntervalSeconds" in steps(first)


def test_one_long_job_in_the_only_slot_is_what_holds_up_the_queue(boss):
    boss.record("sync", [Run(9 * HOUR + ago) for ago in range(60, 48 * HOUR, 600)])
    [hung] = boss.run_for("sync", "9h")
    send_due(boss, "sync", 269, "8h")
    first, backlog = report_of(boss.lab)
    assert first["summary"] == f"Job {hung} of sync has run for 9h, usually 1s. 269 more are due."
    assert (backlog["causedBy"], backlog["evidence"]["changed"]) == ([first["id"]], "long_jobs")


def test_an_orphan_within_its_expiry_holds_its_key_where_no_workers_are_on_record(server_url, node):
    with fresh_lab(server_url, node, "12.27.0") as lab:
        boss = PgBossDriver(lab, "pgboss")
        boss.add("ledger", 0, lock="main", expireInSeconds=4 * HOUR)
        boss.record("ledger", [Run(hours * HOUR, ran=180) for hours in range(2, 48, 4)])
        orphan, *_ = boss.add("ledger", 4, lock="main", attempts=3)
        boss.die_with("ledger", 1, "100 min")
        assert first_of(boss)["summary"] == (
            f'Job {orphan} of ledger has run for 1h 40m, usually 3m. It holds the key "main", with 3 due behind it.'
        )


def test_a_storm_stays_until_its_last_job_is_retried(boss):
    boss.shift(boss.fail("render", 30, TYPE_ERROR), "20 min")
    storm = first_of(boss)
    boss.lab.sql(boss.retry_of(storm).replace("LIMIT 50", "LIMIT 11"))
    assert len(boss.work("render")) == 11
    rest = first_of(boss)
    assert (rest["id"], "19 failed jobs left from a storm of 30" in rest["summary"]) == (storm["id"], True)
    boss.lab.sql(boss.retry_of(rest))
    assert (len(boss.work("render")), report_of(boss.lab)) == (19, [])


def test_one_tenants_failures_among_many_successes_name_the_tenant(boss):
    runs = [Run(n * 0.9) for n in range(4000)] + [Run(n * 4, fails=True) for n in range(150)]
    failed = boss.record("orders", runs, "Request failed with status code 401")
    boss.set_payloads("orders", "jsonb_build_object('shop', 'shop-' || mod((data->>'n')::int, 50))")
    boss.set_payload(failed, '{"shop": "shop-77"}')
    first = first_of(boss)
    assert "All 150 have shop = shop-77, against 0% of the other jobs." in first["summary"]
    assert first["evidence"]["errorClass"] == "auth"


def test_an_hourly_job_that_fails_all_day_is_a_queue_in_which_nothing_succeeds(boss):
    boss.record("export", [Run(600 + hours * HOUR, fails=True) for hours in range(24)], TYPE_ERROR)
    assert first_of(boss)["summary"].startswith("export never succeeds: 24 jobs failed")


def test_work_that_runs_one_at_a_time_behind_a_few_keys_needs_no_more_workers(boss):
    boss.add("accounts", 0, lock="any")
    boss.record("accounts", [Run(ago, ran=200, waited=3 * HOUR - 200 - ago) for ago in range(30, 3 * HOUR - 200, 100)])
    for key in ("a", "b"):
        boss.node.insert("accounts", [{"data": {}, "singletonKey": key}] * 151)
    boss.sql("""UPDATE job SET created_on = now() - interval '3h', start_after = now() - interval '3h'
                WHERE state = 'created'""")
    assert len(boss.take("accounts", 1000)) == 2
    pgboss_scenes.supervised(boss.lab)
    first = first_of(boss)
    assert "300 of them run one at a time, behind 2 keys." in first["summary"]
    assert (first["evidence"]["changed"], "More workers would not help" in steps(first)) == ("keys", True)


def test_a_daily_cron_job_that_failed_for_good_is_a_scheduled_run(lab):
    worker, tick = GraphileDriver(lab, "graphile_worker"), datetime.now(UTC) - timedelta(hours=7)
    worker.sql("INSERT INTO _private_known_crontabs VALUES ('report', now() - interval '9 days')")
    worker.node.js(f"""globalThis.cron = await library.run({{
        ...options, crontab: '{tick.minute} {tick.hour} * * * report ?fill=8h&max=1',
        taskList: {{ report () {{ throw new Error('template is missing') }} }} }})""")
    eventually(lambda: worker.states("report") == {"failed": 1})
    worker.node.js("await cron.stop()")
    worker.backdate("report", "7h")
    assert first_of(worker)["summary"].startswith("report had its latest scheduled run fail for good, 7h ago.")


def test_a_bulk_load_of_one_task_crowds_out_two_quick_ones(lab):
    worker = GraphileDriver(lab, "graphile_worker")
    worker.sql("""SELECT count(*) FROM add_jobs(ARRAY(
        SELECT json_populate_record(NULL::job_spec, '{"identifier": "import"}') FROM generate_series(1, 15000)))""")
    worker.backdate("import", "80 min")
    worker.hold("import", 4)
    for task in ("reset", "receipt"):
        worker.shift(worker.add(task, 3), "70 min")
    first, *others = report_of(lab)
    assert first["summary"].startswith("import crowds out 2 other tasks: it has 14,996 due, and their 6 jobs have")
    assert [each["causedBy"] for each in others if each["severity"] != "info"] == [[first["id"]]] * 2
