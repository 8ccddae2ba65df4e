"""Healthy queues that look like incidents, rebuilt on the real libraries."""

import pytest

from queue_doctor.model.usual import HOUR
from tests.support.reports import report_of
from tests.support.servers import fresh_lab
from tests.systems.bullmq import BullMqDriver
from tests.systems.driver import Run
from tests.systems.pgboss_lab import boss as boss
from tests.systems.pgboss_lab import installed as installed
from tests.systems.pgboss_lab import send_due

DAY = 24 * HOUR


def alarms(system, **settings):
    return [(each["rule"], *each["queues"]) for each in report_of(system.lab, **settings) if each["severity"] != "info"]


def work_by_day(boss, queue, off_for):
    """A job comes every ten minutes. For a week the worker has run for ten hours a day."""
    runs = []
    for since_off in range(600, 7 * DAY, 600):
        waited = max(0, since_off % DAY - 10 * HOUR)
        runs.append(Run(off_for + since_off - waited, waited=waited))
    boss.record(queue, runs)
    send_due(boss, queue, off_for // 600, f"{off_for} s")


def test_a_worker_that_rests_every_day_is_healthy_until_it_is_late(boss):
    work_by_day(boss, "office", 6 * HOUR)
    assert alarms(boss) == []
    boss.backdate("office", "17h")
    assert alarms(boss) == [("queue-not-draining", "office")]


def test_a_threshold_that_a_user_has_set_holds_against_the_usual(boss):
    work_by_day(boss, "strict", 6 * HOUR)
    assert alarms(boss, thresholds={"notDrainingAfterSeconds": HOUR}) == [("queue-not-draining", "strict")]
    assert alarms(boss, thresholds={"notDrainingAfterSeconds": 7 * HOUR}) == []


def test_jobs_that_always_fail_a_few_times_before_they_succeed_are_healthy(boss):
    boss.record("exports", [Run(ago, waited=300, starts=6) for ago in range(5, DAY, 20)])
    retrying = boss.fail("exports", 25, "not ready yet", attempts=2)
    boss.sql("UPDATE job SET start_after = now() + interval '1 min' WHERE id = ANY (%s::uuid[])", retrying)
    assert alarms(boss) == []
    assert alarms(boss, thresholds={"stormMinFailures": 20}) == [("retry-storm", "exports")]


def test_a_queue_that_works_off_a_pause_is_recovering(boss):
    before = [Run(ago) for ago in range(3 * HOUR, 30 * HOUR, 120)]
    since = [Run(300 - n, waited=3 * HOUR - 300 - 9 * n) for n in range(300)]
    boss.record("resumed", before + since)
    send_due(boss, "resumed", 780, "130 min")
    [note] = report_of(boss.lab)
    assert (note["severity"], note["evidence"]["kind"]) == ("info", "recovering")
    assert ("resumed is recovering" in note["summary"], "it clears in about" in note["summary"]) == (True, True)


@pytest.fixture(scope="module")
def bull(server_url, node):
    with fresh_lab(server_url, node) as lab:
        yield BullMqDriver(lab, "bullmq")


@pytest.mark.parametrize(
    ("on_job", "on_worker"),
    [(True, None), (3, None), (None, {"count": 0}), (None, {"count": 3})],
    ids=["true", "a count", "none kept by the worker", "a count on the worker"],
)
def test_a_queue_whose_successes_bullmq_deletes_is_not_one_in_which_nothing_succeeds(bull, on_job, on_worker):
    bull.clear()
    # Each failure is one job in twenty, and the successes between them have gone.
    failed = bull.record("views", [Run(minutes * 60, fails=True) for minutes in (70, 95, 160, 170, 260, 330)])
    for place, job in enumerate(failed):
        bull.sql("UPDATE job SET id = %s WHERE id = %s", str(20 * place + 1), job)
    # A limit on the count keeps only the latest, which are all of the other task.
    for task in ("task", "other"):
        bull.node.add("views", 3, task, **({"removeOnComplete": on_job} if on_job else {}))
    bull.node.work("views", 6, **({"removeOnComplete": on_worker} if on_worker else {}))
    assert alarms(bull) == []


@pytest.mark.parametrize("is_on_worker", [False, True])
def test_a_queue_that_has_begun_to_delete_its_successes_has_not_lost_its_producer(bull, is_on_worker):
    bull.clear()
    bull.record("feed", [Run(hours * HOUR) for hours in range(5, 21)])
    assert alarms(bull) == [("arrivals-changed", "feed")]
    bull.node.add("feed", **({} if is_on_worker else {"removeOnComplete": True}))
    bull.node.work("feed", 1, **({"removeOnComplete": {"count": 0}} if is_on_worker else {}))
    assert alarms(bull) == []
