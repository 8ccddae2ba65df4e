"""BullMQ's recoveries, run as printed and some time after the diagnosis, among jobs that they must not touch."""

from contextlib import contextmanager

import pytest

from tests.support.lab import findings
from tests.support.reports import story
from tests.systems import bullmq_lab
from tests.systems.bullmq import HOUR
from tests.systems.bullmq_lab import ODD_NAME, RATE_LIMIT, flow, is_quiet, states

installed, bull, lab = bullmq_lab.installed, bullmq_lab.bull, bullmq_lab.lab

DAY = 24 * HOUR
FAILED = "SELECT id FROM bullmq.job WHERE state = 'failed'"
KEY = {"deduplication": {"id": "customer-42"}}


@pytest.fixture(autouse=True)
def _by_actions(lab):
    lab.follow_by_actions()


@contextmanager
def changing_only(bull, queue, ids):
    """Adds a bystander to this queue and one to another."""
    for name in (queue, "bystanders"):
        bull.add(name, delay=DAY)
    others = "SELECT * FROM bullmq.job WHERE NOT (queue = %s AND id = ANY (%s)) ORDER BY queue, id"
    before = bull.lab.sql(others, queue, ids)
    yield
    assert bull.lab.sql(others, queue, ids) == before


def follow(bull, finding, queue, ids):
    with changing_only(bull, queue, ids):
        bull.lab.follow(finding)


def test_a_dead_workers_job_blocks_its_deduplication_id_until_it_is_put_back(lab, bull):
    ids = bull.add(ODD_NAME, **KEY)
    bull.take(ODD_NAME)
    bull.backdate(ODD_NAME, HOUR)
    assert bull.add(ODD_NAME, **KEY) == ids
    _, blocked = story(lab, "stuck-jobs", "blocked-key")
    assert (blocked["evidence"]["key"], blocked["evidence"]["holderId"]) == ("customer-42", ids[0])
    follow(bull, blocked, ODD_NAME, ids)
    assert findings(lab.diagnose(), "blocked-key") == []
    bull.work(ODD_NAME, 1)
    assert is_quiet(lab)
    assert bull.add(ODD_NAME, **KEY) != ids


def test_a_holder_that_a_live_worker_has_since_taken_is_left_alone(lab, bull):
    bull.add("sync", **KEY)
    bull.take("sync")
    bull.backdate("sync", HOUR)
    bull.add("sync", **KEY)
    stuck, blocked = story(lab, "stuck-jobs", "blocked-key")
    follow(bull, stuck, "sync", ["1"])
    bull.take("sync")
    for finding in (stuck, blocked):
        follow(bull, finding, "sync", [])


def test_a_deduplication_id_that_a_finished_job_holds_is_released(lab, bull):
    bull.add("sync", jobId="first")
    bull.work("sync", 1)
    bull.backdate("sync", HOUR)
    bull.add("sync", jobId="first", **KEY)
    assert bull.add("sync", **KEY) == ["first"]
    [blocked] = story(lab, "blocked-key")
    bull.add("sync", deduplication={"id": "other"}, delay=DAY)
    follow(bull, blocked, "sync", [])
    assert is_quiet(lab)
    assert lab.sql("SELECT dedup_id FROM bullmq.dedup") == [{"dedup_id": "other"}]
    bull.add("sync", **KEY)
    bull.work("sync", 1)
    assert states(lab, "sync")["completed"] == 2


def test_parking_a_poison_job_lets_new_jobs_have_its_deduplication_id(lab, bull):
    ids = bull.add("resize", **KEY)
    bull.stall("resize", 3, limit=10)
    [poison] = story(lab, "poison-job")
    follow(bull, poison, "resize", ids)
    assert bull.add("resize", **KEY) != ids
    bull.work("resize", 1)
    assert is_quiet(lab)


def test_a_new_job_with_a_poison_jobs_id_is_not_parked(lab, bull):
    bull.add("resize", jobId="logo")
    bull.stall("resize", 3, limit=10)
    [poison] = story(lab, "poison-job")
    bull.on("resize", "queue.remove('logo')")
    bull.add("resize", jobId="logo")
    follow(bull, poison, "resize", [])


def test_a_storm_of_parents_that_failed_with_their_children_is_retried_only_after_those(lab, bull):
    child = {"name": "step", "queueName": "steps", "opts": {"failParentOnFailure": True}}
    ids = [bull.add_flow({"name": "invoice", "queueName": "orders", "children": [child]}) for _ in range(20)]
    bull.work("steps", 20, RATE_LIMIT)
    bull.work("orders", 20)
    [storm] = findings(lab.call("diagnose", {"queue": "orders"}), "retry-storm")
    [cause] = findings(lab.call("diagnose", {"queue": "steps"}), "retry-storm")
    follow(bull, storm, "orders", [])
    lab.follow(cause, bull)
    follow(bull, storm, "orders", [])
    bull.work("steps", 1)
    follow(bull, storm, "orders", ids)
    bull.work("orders", 1)
    assert states(lab, "orders")["completed"] == 1


def test_a_flow_that_was_blocked_after_the_diagnosis_is_left_alone(lab, bull):
    flow(bull)
    [blocked] = story(lab, "blocked-flow")
    ids = [child["id"] for child in blocked["evidence"]["children"]]
    flow(bull)
    pruned = flow(bull)
    lab.sql("DELETE FROM bullmq.job WHERE parent_id = %s", pruned)
    follow(bull, blocked, "steps", ids)
    bull.work("steps", 1)
    bull.work("orders", 1)
    assert states(lab, "orders") == {"completed": 1, "waiting-children": 2}


def test_a_parent_stops_waiting_for_a_child_whose_row_is_gone(lab, bull):
    children = [{"name": "step", "queueName": "steps"}]
    bull.add_flow({"name": "whole", "queueName": "orders", "opts": {"jobId": "parent"}, "children": children})
    lab.sql("DELETE FROM bullmq.job WHERE queue = 'steps'")
    [blocked] = story(lab, "blocked-flow")
    for _ in range(2):
        lab.follow(blocked)
    assert states(lab, "orders") == {"waiting": 1}


def test_old_failures_are_deleted_and_later_ones_are_not(lab, bull):
    ids = bull.add("mail", 5)
    bull.work("mail", 5, RATE_LIMIT)
    bull.backdate("mail", 2 * DAY)
    [old] = story(lab, "retention-window")
    bull.add("mail")
    bull.work("mail", 1, RATE_LIMIT)
    follow(bull, old, "mail", ids)
    assert is_quiet(lab)


def test_jobs_that_are_kept_for_ever_are_deleted_except_one_that_a_parent_waits_for(lab, bull):
    low = {"thresholds": {"tableGrowthMinRows": 2}}
    flow(bull)
    bull.add("steps", 20)
    bull.work("steps", 20, "await job.log('done')")
    bull.backdate("steps", 40 * DAY)
    ids = [row["id"] for row in lab.sql("SELECT id FROM bullmq.job WHERE state = 'completed'")]
    [kept] = findings(lab.diagnose(**low), "table-growth")
    assert (kept["severity"], kept["evidence"]["jobs"], kept["evidence"]["isEstimate"]) == ("warning", 22, False)
    bull.add("steps")
    bull.work("steps", 1)
    follow(bull, kept, "steps", ids)
    assert lab.sql("SELECT count(*) FROM bullmq.job_log") == [{"count": 0}]
    follow(bull, story(lab, "blocked-flow", **low)[0], "steps", [row["id"] for row in lab.sql(FAILED)])
    bull.work("steps", 1)
    bull.work("orders", 1)
    assert states(lab, "orders") == {"completed": 1}


def test_every_dropped_index_is_built_again_as_the_library_made_it(lab, bull):
    indexes = "SELECT indexname, indexdef FROM pg_indexes WHERE indexname LIKE 'job%idx' ORDER BY 1"
    made = lab.sql(indexes)
    lab.sql(f"DROP INDEX {', '.join('bullmq.' + index['indexname'] for index in made)}")
    bull.add("mail")
    for drift in findings(lab.diagnose(), "schema-drift"):
        follow(bull, drift, "mail", [])
    assert lab.sql(indexes) == made
    bull.work("mail", 1)
    assert is_quiet(lab)
