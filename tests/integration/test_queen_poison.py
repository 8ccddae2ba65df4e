"""Crash loops in Queen, which never dead-letters a message whose lease keeps running out."""

import pytest

from tests.support.lab import findings
from tests.systems.queen import install


@pytest.fixture
def queen(lab):
    return install(lab, "fixture", "Queen MQ")


def crash(queen, times, last="0", queue="orders", group="billing"):
    """The group takes its next message that many times, and answers for none. `last` is the age of the last lease."""
    for age in ["2 hours"] * (times - 1) + [last]:
        queen.lease(queue, group, 1, age)


def change(queen, queue, assignments):
    queen.sql(f"UPDATE log_consumers SET {assignments} WHERE partition_id = %s", queen.partition(queue))


@pytest.mark.parametrize(("last", "starts"), [("0", 5), ("2 minutes", 6)], ids=["live lease", "expired lease"])
@pytest.mark.parametrize("behind", [0, 490])
def test_a_crash_loop_is_found_for_its_own_group(lab, queen, last, starts, behind):
    queen.push("orders", 1 + behind, "12 hours")
    queen.consume("orders", "shipping")
    crash(queen, 6, last)
    report = lab.diagnose()
    [finding] = findings(report, "poison-job")
    assert [each["rule"] for each in report["findings"] if not each["causedBy"]] == ["poison-job"]
    ids = [f"{queen.partition('orders')}:0"]
    assert finding["evidence"] == {"jobs": 1, "mostStarts": starts, "sampleJobIds": ids, "group": "billing"}
    assert (report["status"], finding["ongoing"], "job_detail" in str(finding["recovery"])) == ("warning", True, False)
    [shown] = lab.connect(lab.url).execute(finding["verify"])
    assert (shown["deliveries"], shown["silent_starts"]) == (6, starts)


def test_deliveries_that_ended_or_were_answered_are_no_crash_loop(lab, queen):
    deliveries = {"deployed": 3, "failing": 6, "postponed": 6, "finished": 6, "moved on": 6, "expired": 6}
    for queue, times in deliveries.items():
        queen.push(queue, 1)
        crash(queen, times, queue=queue)
    change(queen, "failing", "batch_retry_count = 5")
    change(queen, "postponed", "worker_id = NULL, lease_expires_at = NULL, batch_end = NULL")
    queen.consume("finished", "billing")
    queen.consume("moved on", "billing", None)
    queen.push("moved on", 5)
    queen.sql("UPDATE log_partitions SET log_start = 1 WHERE id = %s", queen.partition("expired"))
    assert lab.diagnose()["findings"] == []


def test_a_batch_that_is_handed_back_for_hours_is_a_loop_too(lab, queen):
    queen.push("orders", 1, "3 hours")
    crash(queen, 6)
    change(queen, "orders", "worker_id = NULL, lease_expires_at = NULL, batch_end = NULL")
    assert len(findings(lab.diagnose(), "poison-job")) == 1


def test_one_groups_loop_is_not_why_another_has_stopped(lab, queen):
    queen.consume("orders", "shipping", "3 hours")
    queen.push("orders", 1, "2 hours")
    crash(queen, 6)
    roots = {(each["rule"], each["evidence"]["group"]) for each in lab.diagnose()["findings"] if not each["causedBy"]}
    assert roots == {("poison-job", "billing"), ("queue-not-draining", "shipping")}


def test_a_release_that_counts_no_deliveries_leaves_the_rule_unchecked(lab, queen):
    queen.sql("ALTER TABLE log_consumers DROP attempt_count")
    report = lab.diagnose()
    assert report["complete"]
    assert [each["cause"] for each in report["unchecked"] if each["rule"] == "poison-job"] == ["unsupported"]
