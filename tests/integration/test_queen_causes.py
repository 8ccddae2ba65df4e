"""Root causes in Queen, their healthy look-alikes, and the chains that they form."""

import pytest

from tests.support.lab import findings
from tests.support.readings import remember
from tests.systems.queen import DAY, abandon, install


@pytest.fixture
def queen(lab):
    return install(lab, "fixture", "queen")


def read_without_a_lease(queen, group, count):
    moved = "committed = committed + %s, lease_acquired_at = NULL"
    queen.sql(f"UPDATE log_consumers SET {moved} WHERE consumer_group = %s", count, group)


def lag(queen, *ages, **options):
    """A group that takes no leases, and has 100 unread messages of each age."""
    queen.queue("orders", **options)
    queen.consume("orders", "billing", None)
    for age in ages:
        queen.push("orders", 100, age)


def told(lab):
    found = lab.diagnose()["findings"]
    rules = {each["id"]: each["rule"] for each in found}
    return [(each["rule"], each["severity"], *map(rules.get, each["causedBy"])) for each in found]


def test_an_abandoned_group_is_one_story_and_no_emergency(lab, queen):
    abandon(queen)
    assert told(lab) == [("queue-not-draining", "warning"), ("retention-pinned", "warning", "queue-not-draining")]
    root = lab.diagnose()["findings"][0]
    assert root["story"] == 'audit cannot drop old messages, because audit (group "backfill") is not draining.'
    assert "may have been abandoned" in root["explanation"]


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE log_consumers SET lease_acquired_at = now() - interval '3 days' WHERE consumer_group = 'backfill'",
        "UPDATE log_segments SET created_at = now() - interval '2 hours'",
        "DELETE FROM log_consumers WHERE consumer_group = 'archiver'",
    ],
    ids=["a weekend's outage", "idle for want of work", "the only group"],
)
def test_a_stopped_group_that_may_be_needed_is_still_critical(lab, queen, change):
    abandon(queen)
    queen.sql(change)
    assert told(lab)[0] == ("queue-not-draining", "critical")


def test_what_only_an_abandoned_group_loses_is_no_emergency(lab, queen):
    abandon(queen, retention_seconds=8 * DAY)
    assert {severity for _, severity, *_ in told(lab)} == {"warning", "info"}
    queen.consume("audit", "third")
    queen.sql("UPDATE log_consumers SET committed = -1 WHERE consumer_group = 'third'")
    assert [each["severity"] for each in findings(lab.diagnose(), "retention-loss")] == ["critical"]


@pytest.mark.parametrize(
    "limit", [{"retention_enabled": True, "retention_seconds": DAY}, {"max_wait_time_seconds": DAY}]
)
@pytest.mark.parametrize(("age", "severity"), [("20 hours", "warning"), ("23 hours 30 minutes", "critical")])
def test_a_stopped_group_is_why_its_messages_will_be_deleted_unread(lab, queen, limit, age, severity):
    lag(queen, age, **limit)
    assert told(lab) == [("queue-not-draining", severity), ("retention-loss", severity, "queue-not-draining")]


def test_a_limit_that_is_off_far_away_or_on_read_messages_loses_nothing(lab, queen):
    for name, options in {
        "off": {"retention_seconds": DAY},
        "far": {"retention_enabled": True, "retention_seconds": 7 * DAY},
        "consumed": {"retention_enabled": True, "completed_retention_seconds": 3600},
        "delayed": {"max_wait_time_seconds": DAY, "delayed_processing": 23 * 3600 - 60},
    }.items():
        queen.queue(name, **options)
        queen.consume(name, "billing")
        queen.push(name, 5, "23 hours")
    for name in ("read", "unclaimed"):
        queen.queue(name, max_wait_time_seconds=DAY)
        queen.push(name, 5, "23 hours")
    queen.consume("read", "billing")
    assert findings(lab.diagnose(), "retention-loss") == []


def test_a_delay_longer_than_the_retention_loses_everything(lab, queen):
    lag(queen, "1 minute", delayed_processing=3 * DAY, max_wait_time_seconds=2 * DAY)
    assert lab.only_finding("retention-loss")["evidence"]["deletedBeforeDue"]


def test_a_steady_lag_is_not_overtaken_by_retention(lab, queen, monkeypatch):
    lag(queen, "15 hours", "14 hours 55 minutes", max_wait_time_seconds=DAY)
    remember(lab, monkeypatch)
    read_without_a_lease(queen, "billing", 100)
    queen.push("orders", 100)
    assert lab.only_finding("queue-not-draining")["evidence"]["kind"] == "behind"


def test_a_group_that_takes_no_leases_looks_stopped_until_its_growing_backlog_explains_its_lag(lab, queen, monkeypatch):
    lag(queen, "120 minutes", "118 minutes")
    remember(lab, monkeypatch)
    queen.push("orders", 300)
    assert lab.only_finding("queue-not-draining")["evidence"]["kind"] == "stopped"
    read_without_a_lease(queen, "billing", 100)
    assert told(lab) == [("backlog-growing", "critical"), ("queue-not-draining", "warning", "backlog-growing")]


@pytest.mark.parametrize("count", [10, 100], ids=["within a segment", "past one"])
def test_a_group_that_takes_no_leases_is_moving_and_pins_nothing_once_it_has_moved_on(lab, queen, monkeypatch, count):
    lag(queen, "3 days", "2 days", retention_enabled=True, completed_retention_seconds=DAY)
    queen.consume("orders", "archiver")
    remember(lab, monkeypatch)
    read_without_a_lease(queen, "billing", count)
    assert lab.only_finding("queue-not-draining")["evidence"]["kind"] == "behind"


@pytest.mark.parametrize("delay", [0, 3600])
def test_what_retention_deleted_is_not_taken_for_progress(lab, queen, monkeypatch, delay):
    lag(queen, "24 hours 1 minute", "23 hours 59 minutes", max_wait_time_seconds=DAY, delayed_processing=delay)
    remember(lab, monkeypatch)
    queen.sql("DELETE FROM log_segments WHERE base_offset = 0; UPDATE log_partitions SET log_start = 100")
    queen.push("orders", 300, "2 hours")
    assert told(lab) == [("queue-not-draining", "critical"), ("retention-loss", "critical", "queue-not-draining")]
    assert lab.diagnose()["findings"][0]["evidence"]["kind"] == "stopped"
