"""Queen MQ, on a fixture. Its broker is a stand-in that records what it is asked."""

import asyncio
import json
import threading
from urllib.parse import unquote

import pytest

from queue_doctor.backends.queen import Queen
from queue_doctor.backends.queen import spools as brokers
from queue_doctor.backends.queen.layout import DEFAULT_TENANT
from queue_doctor.demo.scenes import queen as scene
from tests.support.lab import findings
from tests.support.stand_in import stand_in
from tests.systems.queen import DAY, DEMO_FAULTS, DEMO_HEALTHY, abandon, install, paste

TENANT = "7d0c5f3e-1111-4222-8333-444455556666"
AWKWARD = "a b/'c\"; $(echo d) `e` \\ %2F)\nSQL\né"


@pytest.fixture
def queen(lab):
    return install(lab, "fixture", "Queen MQ")


def quiet(lab):
    report = lab.diagnose()
    return (report["status"], report["findings"]) == ("healthy", [])


def unchecked(report, rule):
    return [(entry["cause"], entry["reason"]) for entry in report["unchecked"] if entry["rule"] == rule]


def metrics(healthy=1, pending=0, failed=0):
    values = {"db_healthy": healthy, "pending": pending, "failed": failed}
    lines = [f"queen_file_buffer_{name} {value}\n" for name, value in values.items() if value is not None]
    page = "# TYPE queen_uptime_seconds gauge\nqueen_uptime_seconds 12\n" + "".join(lines)
    return lambda _: (200, {}, page)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("CREATE TABLE log_queues (id uuid)", "pre-1.0 development build of Queen (it has log_queues)"),
        ("CREATE TABLE seg_segments (id uuid)", "pre-1.0 development build"),
        ("ALTER TABLE log_consumers DROP committed", "lacks log_consumers.committed"),
        ("DROP TABLE log_dlq", "lacks the table log_dlq"),
        (
            """DROP TABLE log_partitions, log_segments, log_consumers, log_dlq; ALTER TABLE queues DROP tenant_id;
               CREATE TABLE messages (id uuid); CREATE TABLE partition_consumers (id uuid)""",
            "holds Queen 0.15",
        ),
    ],
)
def test_a_layout_that_would_be_misread_is_refused_by_name(lab, queen, change, said):
    queen.sql(change)
    report = lab.diagnose()
    assert (report["status"], said in report["summary"]) == ("unknown", True)


def test_an_applications_own_tables_are_passed_over(lab, queen):
    lab.sql("CREATE TABLE queues (id int, name text); CREATE TABLE messages (id int); CREATE TABLE stats (id int)")
    assert [source["name"] for source in lab.call("server_info")["sources"]] == ["Queen MQ"]
    assert "not verified against a broker" in json.dumps(lab.call("server_info"))


def test_a_release_without_the_optional_tables_loses_only_their_rules(lab, queen):
    queen.sql("DROP TABLE log_timers, maintenance_leases, stats; ALTER TABLE consumer_groups_metadata DROP conflation")
    lab.grant("Queen MQ", Queen())
    queen.push("orders", 5, "1 hour")
    lab.only_finding("queue-not-draining")
    report = lab.diagnose()
    assert [unchecked(report, rule)[0][0] for rule in ("timers-overdue", "maintenance-stalled")] == ["unsupported"] * 2


@pytest.mark.parametrize(
    ("table", "rules", "complete"),
    [
        ("log_timers", {"timers-overdue"}, True),
        ("maintenance_leases", {"maintenance-stalled"}, True),
        ("stats", set(), True),
        (
            "consumer_groups_metadata",
            {"queue-not-draining", "backlog-growing", "retention-pinned", "retention-loss"},
            True,
        ),
        ("log_dlq", {"dead-letter-unattended"}, False),
        ("system_state", {"maintenance-mode", "timers-overdue"}, False),
    ],
)
def test_a_missing_grant_costs_only_what_needs_it(lab, queen, table, rules, complete):
    queen.sql(f"REVOKE SELECT ON {table} FROM {lab.role}")
    report = lab.diagnose()
    denied = {entry["rule"] for entry in report["unchecked"] if entry["cause"] == "denied"}
    assert (denied, report["complete"]) == (rules, complete)


def test_a_stopped_group_is_named_with_its_lag_over_all_partitions(lab, queen):
    for partition in ("eu", "us"):
        queen.push("orders", 10, "9 hours", partition)
        queen.consume("orders", "billing", "8 hours", partition)
        queen.push("orders", 20, "3 hours", partition)
        queen.push("orders", 1, "1 minute", partition)
        queen.consume("orders", "shipping", partition=partition)
    finding = lab.only_finding("queue-not-draining")
    evidence = finding["evidence"]
    assert (evidence["group"], evidence["due"], evidence["oldestWaitSeconds"] // 3600) == ("billing", 42, 3)
    assert (finding["severity"], lab.verified_rows[0]["unread"]) == ("critical", 42)
    assert [(each.method, each.path) for each in paste(lab, finding)] == [("GET", "/health")]
    assert "503 from /health" in " ".join(finding["avoid"])


def test_a_queue_with_no_group_has_no_consumer_and_counts_only_what_is_retained(lab, queen):
    queen.push("signups", 70, "9 days")
    queen.push("signups", 5, "2 hours")
    queen.sql("DELETE FROM log_segments WHERE base_offset = 0; UPDATE log_partitions SET log_start = 70")
    evidence = lab.only_finding("queue-not-draining")["evidence"]
    assert (evidence["kind"], evidence["due"], evidence["oldestWaitSeconds"] // 3600) == ("no_consumer", 5, 2)


@pytest.mark.parametrize(("leased_ago", "kind", "due"), [("1 second", "behind", 90), ("1 hour", "stopped", 100)])
def test_only_a_live_lease_shows_that_a_group_is_working(lab, queen, leased_ago, kind, due):
    queen.push("orders", 100, "2 hours")
    queen.lease("orders", "billing", 10, leased_ago)
    evidence = lab.only_finding("queue-not-draining")["evidence"]
    assert (evidence["kind"], evidence["due"]) == (kind, due)


def test_a_partition_that_a_group_never_polled_is_not_its_lag(lab, queen):
    for partition in ("eu", "us"):
        queen.push("orders", 10, "3 hours", partition)
        queen.consume("orders", f"only-{partition}", partition=partition)
    assert quiet(lab)

    queen.push("orders", 7, "3 hours", "polled-by-none")
    finding = lab.only_finding("queue-not-draining")
    assert (finding["severity"], finding["evidence"]["due"], "group" in finding["evidence"]) == ("warning", 7, False)
    queen.sql("UPDATE log_consumers SET lease_acquired_at = now() - interval '3 hours'")
    assert lab.only_finding("queue-not-draining")["severity"] == "critical"


def test_a_stopped_subscriber_owes_the_partitions_that_were_made_since(lab, queen):
    queue_id, then = queen.queue("orders"), queen.ago("30 days")
    for group, partition in (("billing", ""), ("only-order-1", "order-1")):
        subscription = {"consumer_group": group, "partition_name": partition, "queue_id": queue_id}
        queen.insert("consumer_groups_metadata", {**subscription, "created_at": then, "subscription_timestamp": then})
    queen.push("orders", 1, "4 days", "order-1")
    queen.consume("orders", "billing", "4 days", "order-1")
    queen.push("orders", 7, "3 days", "order-2")
    for partition in ("order-1", "order-2"):
        queen.consume("orders", "shipping", partition=partition)
    evidence = lab.only_finding("queue-not-draining")["evidence"]
    assert (evidence["group"], evidence["kind"], evidence["due"]) == ("billing", "stopped", 7)
    assert (lab.verified_rows[0]["consumer_group"], lab.verified_rows[0]["unread"]) == ("billing", 7)

    queen.sql("UPDATE log_partitions SET created_at = last_write_at")
    queen.queue("orders", retention_enabled=True, completed_retention_seconds=DAY)
    assert findings(lab.diagnose(), "retention-pinned") == []
    queen.queue("orders", retention_enabled=False)
    queen.consume("orders", "billing", partition="order-2")
    assert quiet(lab)


def test_what_was_written_before_a_subscription_began_is_not_owed(lab, queen):
    queen.push("orders", 10, "3 hours")
    subscription = {"consumer_group": "live", "subscription_mode": "new", "subscription_timestamp": queen.ago("2h")}
    queen.insert("consumer_groups_metadata", {**subscription, "queue_id": queen.queue("orders")})
    assert quiet(lab)
    queen.push("orders", 1, "1 hour", "later")
    assert lab.only_finding("queue-not-draining")["evidence"]["due"] == 1


def test_a_wait_is_measured_from_the_end_of_the_queues_delay(lab, queen):
    queen.queue("follow-ups", delayed_processing=4 * 3600)
    queen.push("follow-ups", 5, "3 hours")
    assert quiet(lab)
    queen.queue("follow-ups", delayed_processing=2 * 3600)
    assert lab.only_finding("queue-not-draining")["evidence"]["oldestWaitSeconds"] // 3600 == 1


@pytest.mark.parametrize("by_namespace", [False, True])
def test_a_conflating_group_has_no_backlog_until_it_stops(lab, queen, by_namespace):
    queue_id = queen.queue("prices", namespace="market")
    target = {"namespace": "market"} if by_namespace else {"queue_id": queue_id}
    queen.insert("consumer_groups_metadata", {"consumer_group": "ticker", "conflation": True, **target})
    queen.consume("prices", "ticker")
    queen.push("prices", 900, "3 hours")
    assert quiet(lab)
    queen.sql("UPDATE log_consumers SET lease_acquired_at = now() - interval '3 hours'")
    assert lab.only_finding("queue-not-draining")["evidence"]["kind"] == "stopped"


def test_counts_follow_the_slowest_group_and_are_null_where_a_log_cannot_know(lab, queen):
    queen.push("orders", 10)
    queen.consume("orders", "fast")
    queen.lease("orders", "slow", 4)
    queen.dead_letter("orders", "fast", 2, "boom")
    queen.dead_letter("orders", "fast", 1, "boom", "3 days")
    [queue] = lab.call("queue_overview")["queues"]
    known = {state: count for state, count in queue["counts"].items() if count is not None}
    assert (known, queue["failedInWindow"]) == ({"waiting": 6, "active": 4, "failed": 3, "blocked": 0}, 2)


def test_tenants_that_share_a_queue_name_stay_apart(lab, queen):
    names = {"orders": 1, f"{TENANT}/orders": 2, f"{DEFAULT_TENANT}/{TENANT}/orders": 3}
    for name, count in names.items():
        queen.push(name, count, "1 hour")
    # Otherwise the three would be one finding, of workers that have all stopped.
    queen.consume("served", "workers")
    found = lab.diagnose()["findings"]
    reader = lab.connect(lab.url)
    assert {each["queues"][0]: each["evidence"]["due"] for each in found} == names
    assert {each["queues"][0]: reader.execute(each["verify"]).fetchone()["unread"] for each in found} == names


def test_retention_is_turned_on_with_the_whole_option_set_as_it_is_when_pasted(lab, queen):
    name = f"{TENANT}/{AWKWARD}"
    queue_id = queen.queue(name, retention_seconds=60, max_queue_size=9, encryption_enabled=True, namespace="web")
    queen.push(name, 150_000)
    queen.insert("stats", {"stat_type": "queue", "queue_id": queue_id, "retained_bytes": 4096})
    finding = lab.only_finding("retention-off")
    assert (finding["evidence"]["retainedMessages"], finding["evidence"]["retainedBytes"]) == (150_000, 4096)
    assert "do nothing while retention is off" in finding["explanation"]
    assert "replaces the whole option set" in " ".join(finding["avoid"])

    queen.queue(name, lease_time=77)
    [request] = paste(lab, finding)
    body = json.loads(request.body)
    assert (request.method, request.path, body["queue"]) == ("POST", "/api/v1/configure", AWKWARD)
    assert (request.headers["x-queen-tenant"], request.headers["Authorization"]) == (TENANT, "Bearer operator-token")
    kept = {"leaseTime": 77, "maxSize": 9, "encryptionEnabled": True, "namespace": "web", "dedupWindowSeconds": 3600}
    changed = {"retentionEnabled": True, "retentionSeconds": 0, "completedRetentionSeconds": 7 * DAY}
    assert {**kept, **changed}.items() <= body["options"].items()

    queen.queue(name, retention_enabled=True)
    assert paste(lab, finding) == []


def test_a_log_that_is_bounded_small_or_no_longer_written_needs_no_retention(lab, queen):
    queen.queue("aged", retention_enabled=True, retention_seconds=DAY)
    queen.queue("consumed", retention_enabled=True, completed_retention_seconds=DAY)
    queen.queue("evicted", max_wait_time_seconds=DAY)
    for name in ("aged", "consumed", "evicted"):
        queen.push(name, 150_000)
    queen.push("small", 50)
    queen.push("retired", 150_000, "3 days")
    queen.consume("retired", "readers", "3 days")
    assert quiet(lab)

    queen.queue("aged", retention_seconds=0)
    assert lab.only_finding("retention-off")["queues"] == ["aged"]


def test_an_abandoned_group_is_removed_from_its_one_queue_unless_it_comes_back(lab, queen):
    abandon(queen, AWKWARD, group=AWKWARD)
    [finding] = findings(lab.diagnose(), "retention-pinned")
    assert (finding["severity"], finding["evidence"]["unread"]) == ("warning", 500)
    assert "redelivers" in " ".join(finding["avoid"])
    [request] = paste(lab, finding)
    route = ["", "api", "v1", "consumer-groups", AWKWARD, "queues", AWKWARD]
    assert (request.method, list(map(unquote, request.path.split("/")))) == ("DELETE", route)
    assert "x-queen-tenant" not in request.headers

    queen.lease(AWKWARD, AWKWARD, 1)
    assert paste(lab, finding) == []


def test_a_group_that_reads_without_leases_is_not_removed(lab, queen):
    abandon(queen)
    queen.sql("UPDATE log_consumers SET lease_acquired_at = NULL")
    [finding] = findings(lab.diagnose(), "retention-pinned")
    assert "acknowledges automatically" in finding["explanation"]
    reads_one = """UPDATE "Queen MQ".log_consumers SET committed = committed + 1 WHERE consumer_group = 'backfill'"""
    assert paste(lab, finding, meanwhile=reads_one) == []
    assert [request.method for request in paste(lab, finding)] == ["DELETE"]


def test_a_group_that_is_working_or_no_worse_than_the_others_is_not_called_abandoned(lab, queen):
    abandon(queen, "leased")
    queen.lease("leased", "backfill", 1)
    abandon(queen, "between-batches")
    queen.lease("between-batches", "backfill", 1, "2 minutes")
    abandon(queen, "all-behind")
    queen.sql("UPDATE log_consumers SET committed = -1 WHERE partition_id = %s", queen.partition("all-behind"))
    queen.lease("all-behind", "archiver", 1)
    abandon(queen, "bounded", retention_seconds=30 * DAY)
    found = findings(lab.diagnose(), "retention-pinned")
    assert [(each["queues"], each["severity"]) for each in found] == [(["bounded"], "info")]


def test_a_sweep_that_has_stopped_is_found_unless_it_is_still_running(lab, queen):
    queen.sweep("10 seconds")
    assert quiet(lab)
    queen.sweep("2 hours")
    finding = lab.only_finding("maintenance-stalled")
    assert finding["summary"] == "The retention sweep has not run for 2h."
    assert "cutover to a fresh database" in " ".join(finding["avoid"])
    queen.sql("UPDATE maintenance_leases SET lease_until = now() + interval '1 minute'")
    assert quiet(lab)


def test_dead_letters_of_groups_and_timers_count_together_and_any_transaction_id_can_be_replayed(lab, queen):
    queen.dead_letter("payments", "ledger", 12, "HTTP 401 for charge {n}", "1 hour")
    queen.dead_letter("payments", "__timer__", 2, "no room", "1 hour")
    queen.dead_letter("payments", "ledger", 1, "no room", "2 hours")
    queen.sql("UPDATE log_dlq SET transaction_id = %s WHERE failed_at < now() - interval '90 minutes'", AWKWARD)
    queen.dead_letter("fresh", "ledger", 20, "boom")
    finding = lab.only_finding("dead-letter-unattended")
    evidence = finding["evidence"]
    assert (evidence["deadLetters"], evidence["errorClass"], evidence["firstDeletionAt"]) == (15, "auth", None)
    [request] = paste(lab, finding)
    route = ["", "api", "v1", "messages", str(queen.partition("payments")), AWKWARD, "retry"]
    assert (request.method, list(map(unquote, request.path.split("/")))) == ("POST", route)


@pytest.mark.parametrize(
    ("key", "thrown", "severity", "path", "body"),
    [
        ("maintenance_mode", True, "critical", "maintenance", {"enabled": False}),
        ("pop_maintenance_mode", True, "critical", "maintenance/pop", {"enabled": False}),
        ("timers_fire_enabled", False, "critical", "kv-timers", {"timersFire": True}),
        ("timers_schedule_enabled", False, "warning", "kv-timers", {"timersSchedule": True}),
        ("kv_enabled", False, "warning", "kv-timers", {"kv": True}),
    ],
)
def test_a_switch_that_was_left_thrown_is_put_back_through_the_broker(lab, queen, key, thrown, severity, path, body):
    queen.switch(key, enabled=thrown, age="3 days")
    finding = lab.only_finding("maintenance-mode")
    [request] = paste(lab, finding)
    assert (finding["severity"], request.path, json.loads(request.body)) == (severity, f"/api/v1/system/{path}", body)
    queen.switch(key, enabled=not thrown, age="3 days")
    assert quiet(lab)


def test_maintenance_mode_carries_the_traps_of_a_restore(lab, queen):
    queen.switch("maintenance_mode", enabled=True, age="3 days")
    avoid = " ".join(lab.only_finding("maintenance-mode")["avoid"])
    for trap in ("to hold timers", "both queen and queen_streams", "misses the spool", "a restore redelivers"):
        assert trap in avoid


def test_timers_that_are_future_slightly_late_or_being_fired_are_not_overdue(lab, queen):
    queen.timer("reminders", "-1 hour")
    queen.timer("reminders", "30 seconds")
    queen.timer("reminders", "1 hour", claimed_until=queen.ago("-1 minute"), claim_token=TENANT)
    assert quiet(lab)


def test_overdue_timers_say_whether_firing_is_absent_failing_or_off(lab, queen):
    queen.timer("reminders", "10 minutes", claimed_until=queen.ago("5 minutes"), claim_token=TENANT)
    assert "no broker seems to be firing" in lab.only_finding("timers-overdue")["explanation"]

    queen.timer("reminders", "9 minutes", claimed_until=queen.ago("-1 minute"), attempts=2, last_error="disk full")
    evidence = lab.only_finding("timers-overdue")["evidence"]
    assert evidence == {"overdue": 2, "backingOff": 1, "firingIsOff": False, "lastError": "disk full"}

    queen.switch("timers_fire_enabled", enabled=False)
    [finding] = findings(lab.diagnose(), "timers-overdue")
    assert finding["evidence"]["firingIsOff"]
    assert json.loads(paste(lab, finding)[-1].body) == {"timersFire": True}
    assert "to hold timers" in " ".join(finding["avoid"])
    assert "under a new key" in " ".join(finding["avoid"])


def test_without_the_brokers_addresses_the_spool_is_unchecked(lab, queen):
    [(cause, reason)] = unchecked(lab.diagnose(), "spool-degraded")
    assert (cause, "QUEUE_DOCTOR_QUEEN_METRICS_URLS" in reason) == ("unsupported", True)


@pytest.mark.parametrize(
    ("page", "severity", "said"),
    [
        (metrics(healthy=0, pending=40), "critical", "is spooling pushes to its disk, with 40"),
        (metrics(failed=3), "critical", "failed to spool 3"),
        (metrics(pending=40), "info", "has pushes on its disk"),
    ],
)
def test_a_degraded_spool_is_found_on_the_broker_that_has_it(lab, queen, page, severity, said):
    with stand_in(page) as (sick, asked), stand_in(metrics()) as (well, _):
        url = f"{sick}/metrics/prometheus"
        finding = lab.only_finding("spool-degraded", queen_metrics_urls=f"{well}/metrics/prometheus,{url}")
        paste(lab, finding)
    assert (finding["severity"], said in finding["summary"], finding["evidence"]["broker"]) == (severity, True, url)
    assert [request.path for request in asked] == ["/metrics/prometheus"] * 2
    assert "misses the spool" in " ".join(finding["avoid"])


@pytest.mark.parametrize("value", [None, "NaN"])
def test_a_missing_metric_is_unknown_and_never_zero(lab, queen, value):
    with stand_in(metrics(failed=value)) as (url, _):
        report = lab.diagnose(queen_metrics_urls=url)
    assert "lacks some of the spool's metrics" in unchecked(report, "spool-degraded")[0][1]


def test_a_spool_of_unknown_size_is_not_called_empty(lab, queen):
    with stand_in(metrics(healthy=0, pending=None)) as (url, _):
        [finding] = lab.diagnose(queen_metrics_urls=url)["findings"]
    assert finding["summary"].endswith("is spooling pushes to its disk, and does not say how many.")


def test_a_broker_that_cannot_be_asked_leaves_the_diagnosis_incomplete_and_hides_nothing(lab, queen):
    queen.push("orders", 5, "1 hour")
    with stand_in(lambda _: (503, {}, "")) as (url, _):
        report = lab.diagnose(queen_metrics_urls=url)
    assert (report["complete"], len(report["findings"]), "answered 503" in report["summary"]) == (False, 1, True)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((302, {"Location": "/elsewhere"}, ""), "a redirect, which is never followed"),
        ((200, {}, "<html>Sign in</html>"), "none of Queen's Prometheus metrics"),
        ((200, {}, "queen_file_buffer_pending many\n"), "cannot be parsed"),
        ((200, {}, "#" * (brokers.LARGEST_ANSWER_BYTES + 1)), "with over"),
    ],
    ids=["redirect", "web page", "garbled", "huge"],
)
def test_a_bad_answer_is_a_problem_and_not_an_empty_spool(answer, said):
    with stand_in(lambda _: answer) as (url, received):
        [spool] = asyncio.run(brokers.read_spools([url])).brokers
    assert (said in spool.problem, spool.pending, len(received)) == (True, None, 1)


def test_brokers_are_asked_side_by_side():
    both_asked = threading.Barrier(2, timeout=10)

    def answer(request):
        both_asked.wait()
        return metrics(pending=1)(request)

    with stand_in(answer) as (url, _):
        spools = asyncio.run(brokers.read_spools([f"{url}/a", f"{url}/b"]))
    assert [spool.pending for spool in spools.brokers] == [1, 1]


def test_a_silent_broker_is_given_up_on(monkeypatch):
    monkeypatch.setattr(brokers, "PATIENCE_SECONDS", 0.3)
    given_up = threading.Event()
    with stand_in(lambda _: (given_up.wait(10), (200, {}, ""))[1]) as (url, _):
        [spool] = asyncio.run(brokers.read_spools([url])).brokers
        given_up.set()
    assert "did not answer" in spool.problem


def test_the_demo_scene_holds_exactly_its_faults_with_the_safest_steps_first(lab):
    with scene.stage(lab.admin_url, print):
        lab.grant("queen", Queen())
        found = lab.call("diagnose", {"limit": 50})["findings"]
        queues = {queue["queue"] for queue in lab.call("queue_overview")["queues"]}
    assert {(each["rule"], tuple(each["queues"])) for each in found} == DEMO_FAULTS
    assert queues - {queue for each in found for queue in each["queues"]} == DEMO_HEALTHY
    for finding in found:
        risks = [step["risk"] for step in finding["recovery"]]
        assert risks == sorted(risks, key=["none", "reversible", "reruns", "destructive"].index)
