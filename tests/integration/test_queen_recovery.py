"""Each recovery of Queen, run as printed, against a stand-in that does to the tables what a broker is said to."""

from contextlib import contextmanager
from urllib.parse import unquote

import pytest

from tests.support.lab import findings
from tests.systems.queen import DAY, abandon, act, install, paste


@pytest.fixture
def queen(lab):
    return install(lab, "fixture", "Queen MQ")


def diagnosed(lab, rule):
    [finding] = findings(lab.diagnose(), rule)
    assert lab.connect(lab.url).execute(finding["verify"]).fetchall()
    return finding


def follow(lab, queen, finding, release="1.5"):
    return paste(lab, finding, broker=lambda request: act(queen, request, release))


def give_up(queen, transaction, groups, offset=0):
    for number, group in enumerate(groups):
        row = {"consumer_group": group, "offset": offset, "transaction_id": transaction, "error": "boom"}
        failed_at = queen.ago(f"{60 - offset - number} minutes")
        queen.insert("log_dlq", {**row, "partition_id": queen.partition("payments"), "failed_at": failed_at})


def pushed(requests):
    return [unquote(request.path.split("/")[-2]) for request in requests if request.path.endswith("/retry")]


@contextmanager
def sparing(queen, select):
    look = f"SELECT json_agg(item ORDER BY item::text) FROM ({select}) AS item"
    before = queen.sql(look)
    yield
    assert before
    assert queen.sql(look) == before


@pytest.mark.parametrize(
    "limits",
    [
        {"retention_enabled": True, "retention_seconds": DAY},
        {"max_wait_time_seconds": DAY, "retention_seconds": 60},
        {"retention_enabled": True, "retention_seconds": DAY, "max_wait_time_seconds": 2 * DAY},
        {"max_wait_time_seconds": DAY, "delayed_processing": 30 * DAY},
    ],
)
def test_unread_messages_are_kept_longer_and_no_other_option_changes(lab, queen, limits):
    queen.queue("other", **limits)
    queen.queue("it's", lease_time=77, completed_retention_seconds=3 * DAY, **limits)
    queen.consume("it's", "billing", "21 hours")
    queen.push("it's", 5, "20 hours")
    finding = diagnosed(lab, "retention-loss")
    raised = "CASE WHEN name = 'other' THEN '{}' ELSE '{retention_seconds,max_wait_time_seconds}' END::text[]"
    with sparing(queen, f"SELECT to_jsonb(queues) - {raised} FROM queues"):
        assert len(follow(lab, queen, finding)) == 1
    assert (findings(lab.diagnose(), "retention-loss"), follow(lab, queen, finding)) == ([], [])
    queen.consume("it's", "billing")
    assert lab.diagnose()["findings"] == []


def test_nothing_is_kept_longer_once_the_group_has_read_it(lab, queen):
    queen.queue("orders", max_wait_time_seconds=DAY)
    queen.consume("orders", "billing")
    queen.push("orders", 5, "20 hours")
    finding = diagnosed(lab, "retention-loss")
    queen.consume("orders", "billing")
    queen.push("orders", 5)
    assert follow(lab, queen, finding) == []


def test_turning_retention_on_clears_the_finding(lab, queen):
    queen.push("clicks", 150_000)
    finding = diagnosed(lab, "retention-off")
    queen.push("other", 5)
    with sparing(queen, "SELECT * FROM queues WHERE name = 'other'"):
        follow(lab, queen, finding)
    assert lab.diagnose()["findings"] == []


def test_removing_an_abandoned_group_clears_its_whole_story(lab, queen):
    abandon(queen)
    queen.consume("other", "backfill")
    finding, audit = diagnosed(lab, "retention-pinned"), queen.partition("audit")
    with sparing(queen, f"SELECT * FROM log_consumers WHERE consumer_group = 'archiver' OR partition_id <> '{audit}'"):
        follow(lab, queen, finding)
    assert lab.diagnose()["findings"] == []


def test_only_the_dead_letters_that_were_diagnosed_are_replayed(lab, queen):
    queen.dead_letter("payments", "ledger", 2, "boom", "1 hour")
    finding = diagnosed(lab, "dead-letter-unattended")
    for queue in ("payments", "other"):
        queen.dead_letter(queue, "ledger", 1, "later")
    with sparing(queen, "SELECT * FROM log_dlq WHERE error = 'later'"):
        assert [len(follow(lab, queen, finding)) for _ in range(3)] == [1, 1, 0]


@pytest.mark.parametrize("release", ["1.5", "1.6"])
def test_a_message_is_pushed_once_and_to_groups_that_finished_it_only_by_a_step_of_its_own(lab, queen, release):
    groups = ["ledger", "mail", "audit"]
    queen.push("payments", 3)
    for group in groups:
        queen.consume("payments", group)
    give_up(queen, "some", groups[:2], 0)
    give_up(queen, "it's $(all) 1/2", groups, 1)
    give_up(queen, "all", groups, 2)
    finding = diagnosed(lab, "dead-letter-unattended")
    *safe, repeating = finding["recovery"]
    replays = [pushed(follow(lab, queen, {"recovery": safe}, release)) for _ in range(3)]
    assert replays == [["it's $(all) 1/2"], ["all"], []]
    assert [pushed(follow(lab, queen, {"recovery": [repeating]}, release)) for _ in range(2)] == [["some"], []]
    assert queen.sql("SELECT count(*) FROM log_dlq") == 0


@pytest.mark.parametrize("answer", [(200, {}, '{"result": "duplicate"}'), (503, {}, "{}")])
def test_a_replay_that_pushed_nothing_deletes_nothing(lab, queen, answer):
    give_up(queen, "one", ["ledger", "mail"])
    finding = diagnosed(lab, "dead-letter-unattended")
    requests = paste(lab, finding, broker=lambda _: answer, may_fail=answer[0] != 200)
    assert [request.method for request in requests] == ["POST"]


@pytest.mark.parametrize("offsets", [(0, 5), (-1, -1)], ids=["messages", "timers"])
def test_two_messages_with_one_transaction_id_are_not_replayed_as_one(lab, queen, offsets):
    for offset in offsets:
        give_up(queen, "reused", ["ledger"], offset)
    give_up(queen, "next", ["ledger"], 9)
    finding = diagnosed(lab, "dead-letter-unattended")
    with sparing(queen, "SELECT * FROM log_dlq WHERE transaction_id = 'reused'"):
        assert [pushed(follow(lab, queen, finding)) for _ in range(2)] == [["next"], []]


def test_the_sweep_is_not_switched_on_until_unread_messages_are_out_of_its_reach(lab, queen):
    queen.sql("UPDATE maintenance_leases SET enabled = false")
    queen.queue("orders", retention_enabled=True, retention_seconds=DAY)
    queen.consume("orders", "billing", "3 days")
    queen.push("orders", 5, "2 days")
    sweep, loss = diagnosed(lab, "maintenance-stalled"), diagnosed(lab, "retention-loss")
    for finding, is_on in ((sweep, False), (loss, False), (sweep, True)):
        follow(lab, queen, finding)
        assert queen.sql("SELECT enabled FROM maintenance_leases") is is_on


def test_retention_is_not_turned_on_over_what_a_stopped_subscriber_has_yet_to_open(lab, queen):
    then = queen.ago("30 days")
    subscription = {"consumer_group": "billing", "created_at": then, "subscription_timestamp": then}
    queen.insert("consumer_groups_metadata", {**subscription, "queue_id": queen.queue("clicks")})
    queen.push("clicks", 150_000)
    queen.consume("clicks", "analytics")
    queen.sql("UPDATE log_partitions SET created_at = now() - interval '9 days'")
    finding = diagnosed(lab, "retention-off")
    assert follow(lab, queen, finding) == []
    queen.lease("clicks", "billing", 1)
    assert len(follow(lab, queen, finding)) == 1


@pytest.mark.parametrize("has_caught_up", [True, False])
def test_a_group_that_came_back_since_is_not_removed_between_its_runs(lab, queen, has_caught_up):
    abandon(queen)
    finding = diagnosed(lab, "retention-pinned")
    if has_caught_up:
        queen.consume("audit", "backfill", None)
        queen.push("audit", 5, "1 hour")
    else:
        queen.lease("audit", "backfill", 10, "1 hour")
    assert follow(lab, queen, finding) == []


@pytest.mark.parametrize("key", ["maintenance_mode", "pop_maintenance_mode"])
def test_leaving_maintenance_mode_clears_the_finding(lab, queen, key):
    queen.switch(key, enabled=True, age="3 days")
    follow(lab, queen, diagnosed(lab, "maintenance-mode"))
    assert lab.diagnose()["findings"] == []


def test_switching_firing_on_clears_the_overdue_timers(lab, queen):
    queen.switch("timers_fire_enabled", enabled=False, age="1 hour")
    queen.timer("reminders", "30 minutes")
    follow(lab, queen, diagnosed(lab, "timers-overdue"))
    assert lab.diagnose()["findings"] == []
