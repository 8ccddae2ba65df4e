"""BullMQ's printed steps lose, strand and repeat no job, and leave the same rows as the actions that they name."""

from datetime import datetime

import pytest

from queue_doctor.backends.bullmq import BullMq
from tests.support.acting import reasons
from tests.support.lab import findings
from tests.support.reports import commands, story
from tests.systems import bullmq_lab
from tests.systems.bullmq import HOUR
from tests.systems.bullmq_lab import flow, states, twin_rows

installed, bull = bullmq_lab.installed, bullmq_lab.bull

DAY = 24 * HOUR
BOTH = ("pasted", "called")
RATE_LIMIT = "throw new Error('HTTP 429 Too Many Requests')"
SMALL_STORMS = {"thresholds": {"stormMinFailures": 1, "stormPeakPerMinute": 1}}


@pytest.fixture
def lab(bull):
    bull.lab.allow_writes("bullmq", BullMq())
    return bull.lab


def finding_of(lab, queue, rule, **settings):
    [finding] = findings(lab.call("diagnose", {"queue": queue}, **settings), rule)
    return finding


def add_flow(bull, queue, parent, **children):
    """The parent is in "<queue>-up", and each keyword is a child's id, with its options."""
    nodes = [{"name": "step", "queueName": queue, "opts": {"jobId": name, **opts}} for name, opts in children.items()]
    bull.add_flow({"name": "whole", "queueName": f"{queue}-up", "opts": {"jobId": parent}, "children": nodes})


def ids_in(lab, queue, state):
    return {row["id"] for row in lab.sql("SELECT id FROM bullmq.job WHERE queue = %s AND state = %s", queue, state)}


def test_a_pasted_retry_and_the_action_pass_over_the_same_jobs(lab, bull):
    key = {"deduplication": {"id": "customer-42"}}
    for queue in BOTH:
        bull.add(queue, jobId="plain")
        bull.add(queue, jobId="urgent", lifo=True)
        bull.add(queue, jobId="only-one", deduplication={"id": "customer-7"})
        bull.add(queue, jobId="stale", **key)
        add_flow(bull, queue, "busy", ignored={"ignoreDependencyOnFailure": True}, slow={"delay": DAY})
        add_flow(bull, queue, "other", unlinked={"removeDependencyOnFailure": True}, late={"delay": DAY})
        add_flow(bull, queue, "waits", awaited={})
        bull.work(queue, 7, RATE_LIMIT)
        bull.add(queue, jobId="fresh", **key)
        bull.work(queue, 1)
        bull.backdate(queue, HOUR)

    retry = commands(finding_of(lab, "pasted", "retry-storm", **SMALL_STORMS))[-1]
    for _ in range(2):
        lab.sql(retry.replace("LIMIT 1", "LIMIT 50"))
    result = lab.act("retry_all_failed", queue="called")
    assert reasons(result).keys() == ids_in(lab, "pasted", "failed") == {"stale", "ignored", "unlinked"}
    assert twin_rows(lab, "pasted") == twin_rows(lab, "called")

    bull.work("pasted", 4)
    assert ids_in(lab, "pasted-up", "waiting") == {"waits"}
    assert "may run twice" in lab.act("retry_job", queue="called", jobId="stale")["notes"][0]
    bull.on("pasted", "(await queue.getJob('ignored')).retry()")
    bull.work("pasted", 1)
    assert "busy" in ids_in(lab, "pasted-up", "waiting"), "the library no longer starts such a parent early"


def test_a_pasted_deletion_and_the_action_keep_what_a_parent_needs(lab, bull):
    for queue in BOTH:
        for n in range(5):
            bull.add(queue, jobId=f"old-{n}")
        add_flow(bull, queue, "waits", awaited={})
        add_flow(bull, queue, "fails", fatal={"failParentOnFailure": True})
        add_flow(bull, queue, "goes-on", ignored={"ignoreDependencyOnFailure": True})
        bull.work(queue, 8, RATE_LIMIT)
        bull.backdate(queue, 2 * DAY)

    [delete] = commands(finding_of(lab, "pasted", "retention-window"))
    assert [lab.sql(delete) for _ in range(2)] == [[{"deleted": 6}], [{"deleted": 0}]]
    result = lab.act("clean_queue", queue="called", status="failed")
    assert reasons(result).keys() == ids_in(lab, "pasted", "failed") == {"awaited", "fatal"}
    assert twin_rows(lab, "pasted") == twin_rows(lab, "called")
    ignored = bull.on("pasted-up", "(await queue.getJob('goes-on')).getIgnoredChildrenFailures()")
    assert (len(ignored), ids_in(lab, "pasted-up", "waiting-children")) == (1, {"waits"})


def test_pausing_or_resuming_twice_as_pasted_does_what_the_actions_do(lab, bull):
    for queue in BOTH:
        bull.add(queue, jobId="one")
        bull.work(queue, 1, RATE_LIMIT)
    pause, resume, _ = commands(finding_of(lab, "pasted", "retry-storm", **SMALL_STORMS))
    for pasted, tool in ((pause, "pause_queue"), (resume, "resume_queue")):
        for _ in range(2):
            lab.sql(pasted)
            lab.act(tool, queue="called")
        assert bull.on("pasted", "queue.isPaused()") == (pasted == pause)
        assert twin_rows(lab, "pasted") == twin_rows(lab, "called")


def test_a_flow_is_retried_from_the_job_that_really_failed(lab, bull):
    leaf = {"name": "leaf", "queueName": "leaves", "opts": {"failParentOnFailure": True}}
    middle = {"name": "middle", "queueName": "steps", "children": [leaf]}
    bull.add_flow({"name": "top", "queueName": "orders", "children": [middle]})
    bull.work("leaves", 1, "throw new Error('card declined')")
    bull.work("steps", 1)

    [blocked] = story(lab, "blocked-flow")
    for _ in range(2):
        lab.follow(blocked, bull)
    assert (states(lab, "leaves"), states(lab, "steps")) == ({"waiting": 1}, {"failed": 1})
    bull.work("leaves", 1)
    lab.follow(blocked, bull)
    bull.work("steps", 1)
    bull.work("orders", 1)
    assert states(lab, "orders") == {"completed": 1}


def test_a_parked_child_shows_as_a_blocked_flow_and_is_not_parked_again_once_promoted(lab, bull):
    add_flow(bull, "steps", "whole", poison={})
    bull.stall("steps", 3, limit=10)
    [poison] = story(lab, "poison-job")
    lab.follow(poison, bull)
    assert story(lab, "blocked-flow")[0]["evidence"]["children"] == [{"queue": "steps", "id": "poison"}]

    bull.on("steps", "(await queue.getJob('poison')).promote()")
    lab.follow(poison, bull)
    assert states(lab, "steps") == {"waiting": 1}


def test_a_poison_job_is_dated_from_when_it_was_due_and_not_from_its_latest_start(lab, bull):
    bull.add("resize")
    bull.stall("resize", 3, limit=10)
    [job] = lab.sql("SELECT added_at_ms FROM bullmq.job")
    since = datetime.fromisoformat(story(lab, "poison-job")[0]["since"])
    assert since.timestamp() == pytest.approx(job["added_at_ms"] / 1000, abs=1)


def test_parking_a_job_lets_the_one_that_was_stored_behind_it_run(lab, bull):
    lab.follow_by_actions()
    key = {"deduplication": {"id": "logo", "keepLastIfActive": True}}
    bull.add("resize", jobId="poison", **key)
    bull.stall("resize", 3, limit=10)
    bull.take("resize")
    bull.add("resize", jobId="next", **key)
    bull.backdate("resize", HOUR)
    lab.follow(finding_of(lab, "resize", "poison-job"), bull)
    assert (ids_in(lab, "resize", "delayed"), ids_in(lab, "resize", "waiting")) == ({"poison"}, {"next"})


def test_a_schedulers_job_is_not_parked_until_it_has_made_the_next(lab, bull):
    tick = bull.on("digest", f"(await queue.upsertJobScheduler('daily', {{ every: {DAY} }})).id")
    # As if each worker had died between taking the job and making the next.
    lab.sql("UPDATE bullmq.job SET stalled_count = 3, attempts_started = 3")
    poison = finding_of(lab, "digest", "poison-job")
    lab.follow(poison, bull)
    assert ids_in(lab, "digest", "waiting") == {tick}

    bull.take("digest")
    bull.backdate("digest", HOUR)
    lab.follow(poison, bull)
    assert (tick in ids_in(lab, "digest", "delayed"), states(lab, "digest")) == (True, {"delayed": 2})


def test_old_jobs_whose_ids_bar_a_repeat_are_deleted_only_by_a_step_of_their_own(lab, bull):
    flow(bull)
    bull.add("steps", jobId="invoice-7")
    bull.work("steps", 1)
    bull.backdate("steps", 40 * DAY)
    usual, own_ids = commands(finding_of(lab, "steps", "table-growth", thresholds={"tableGrowthMinRows": 2}))
    assert lab.sql(usual) == [{"deleted": 1}]
    bull.add("steps", jobId="invoice-7")
    assert states(lab, "steps") == {"completed": 1, "failed": 1}
    assert (lab.sql(own_ids), states(lab, "steps")) == ([{"deleted": 1}], {"failed": 1})


def test_of_failed_jobs_with_one_deduplication_id_the_newest_and_the_throttled_are_retried(lab, bull):
    for job_id in ("older", "newest"):
        bull.add("sync", jobId=job_id, deduplication={"id": "customer-42"})
        bull.work("sync", 1, RATE_LIMIT)
    # A `ttl` makes the id a throttle: a job that is added after it has run out is other work.
    for job_id in ("monday", "tuesday"):
        bull.add("sync", jobId=job_id, deduplication={"id": "digest", "ttl": 1})
        bull.work("sync", 1, RATE_LIMIT)
    assert reasons(lab.act("retry_all_failed", queue="sync")).keys() == {"older"}
    assert ids_in(lab, "sync", "waiting") == {"newest", "monday", "tuesday"}
