"""Signs that are far from their usual, each beside a healthy look-alike, in every system that claims the rule."""

import pytest

from queue_doctor.model.usual import HOUR, Hour
from tests.conformance.checks import DRIVERS, evidence, proof, proves, seen, systems, texts
from tests.conformance.kept_system import system as system
from tests.support.seeded_history import seed_history
from tests.systems.driver import Run

DAY = 24 * HOUR
OLDER = ["pgboss-12.27.0"]
"""It keeps finished jobs as the latest version does."""
FORGETFUL = [name for name, driver in DRIVERS.items() if "completions" not in driver.abilities]


@pytest.fixture(autouse=True)
def _without_jobs(system):
    system.clear()


def past(count=8, **how):
    """Runs on each of the last days, none of them recent enough to be taken for the incident."""
    return [Run(14 * HOUR + n * 2 * DAY / count, **how) for n in range(count)]


def lately(count, every, **how):
    return [Run(30 + n * every, **how) for n in range(count)]


def reported(system, rule, queue):
    """The rule's one finding with its proof, in a scene that rightly has findings of other rules too."""
    report = system.lab.call("diagnose", {"rule": rule})
    assert (report["complete"], [each["queues"] for each in report["findings"]]) == (True, [[queue]])
    with system.lab.connect(system.lab.url) as reader:
        return report["findings"][0] | {"proof": reader.execute(report["findings"][0]["verify"]).fetchall()}


def total(finding, column):
    return sum(row[column] for row in finding["proof"])


@systems(rule="arrivals-changed", but=OLDER)
def test_a_producer_that_stopped_is_told_from_one_that_is_between_two_jobs(system):
    system.record("feed", [Run(hours * HOUR) for hours in range(5, 21)])
    system.record("rare", [Run(hours * HOUR) for hours in range(5, 41, 6)])
    [stopped] = seen(system, "arrivals-changed feed")
    assert stopped["summary"] == (
        "A producer seems to have stopped: nothing has arrived in feed for 5h, and usually one comes every 1h."
    )
    assert evidence(stopped, "kind", "usualGapSeconds", "usualLongestGapSeconds") == ("stopped", HOUR, HOUR)
    assert (stopped["severity"], stopped["evidence"]["silentSeconds"] // 60) == ("warning", 300)
    assert (total(stopped, "finished"), total(stopped, "failed")) == (16, 0)
    system.add("feed")
    assert seen(system) == []


@systems("start_times", rule="run-time-changed", but=[*OLDER, *FORGETFUL])
def test_jobs_that_became_slow_or_instant_are_told_from_those_that_always_were(system):
    for queue, before, now in (("slower", 3, 60), ("faster", 30, 0.01), ("steady", 60, 70)):
        system.record(queue, past(ran=before) + lately(8, 100, ran=now))
    slower, faster = seen(system, "run-time-changed slower", "run-time-changed faster")
    assert (slower["summary"], slower["severity"]) == ("A job of slower takes 1m, usually 3s.", "warning")
    assert evidence(slower, "kind", "runSeconds", "usualRunSeconds") == ("slower", 60, 3)
    assert (faster["summary"], faster["severity"]) == ("A job of faster takes 10 ms, usually 30s.", "warning")
    assert evidence(faster, "kind", "runSeconds", "usualRunSeconds") == ("faster", 0.01, 30)
    assert (total(slower, "finished"), {ran.total_seconds() for [ran] in proof(slower, "run_time")}) == (8, {60})


@systems(rule="run-time-changed")
def test_a_job_that_has_run_far_longer_than_usual_is_taken_back_once(system, tmp_path):
    usuals, settings = {"quick": 2, "lengthy": 1800}, {}
    if "completions" in system.abilities:
        for queue, ran in usuals.items():
            system.record(queue, past(4, ran=ran))
    else:
        hours = {queue: Hour(longest_run=ran) for queue, ran in usuals.items()}
        settings = seed_history(system.lab, tmp_path / "history", **hours)
    [hung], _ = (system.run_for(queue, "70 min") for queue in usuals)
    system.run_for("quick", "1 min")
    [long] = seen(system, "run-time-changed quick", **settings)
    usually = "2s" if "completions" in system.abilities else "at most 2s"
    if "completions" in system.abilities and "start_times" not in system.abilities:
        # It goes by the time from a job's arrival to its finish, which is rounded up.
        usually = "at most 3s"
    assert long["summary"] == f"Job {hung} of quick has run for 1h 10m, usually {usually}."
    assert evidence(long, "kind", "jobs", "sampleJobIds") == ("still_running", 1, [str(hung)])
    assert (str(long["proof"][0]["id"]), len(long["proof"])) == (str(hung), 2)

    if system.stuck[0] == "lease" and "fixed_leases" not in system.abilities:
        # A job whose lock is no longer renewed is taken back by the library.
        assert system.steps_to_follow(long) == []
        return
    system.paste(long)
    system.paste(long)
    assert (system.states("quick")["running"], system.take("quick", 1)) == (1, [hung])
    system.paste(long)
    assert (system.states("quick")["running"], system.states("lengthy")["running"]) == (2, 1)


@systems(rule="failure-rate", but=OLDER)
def test_a_slow_run_of_failures_is_told_from_one_that_is_over_and_is_retried(system):
    failed = system.record("export", lately(6, HOUR, fails=True))
    mended = [Run(hours * HOUR, fails=True) for hours in (1, 2, 3)]
    if "completions" in system.abilities:
        mended += [*past(10), Run(10)]
    lost = system.record("mended", mended)
    failing = reported(system, "failure-rate", "export")
    if "completions" in system.abilities:
        kind, what = "nothing_succeeds", "export never succeeds: 6 jobs failed and none is known to have succeeded."
    else:
        kind, what = "piling_up", "export had 6 jobs fail for good in 5h."
    assert (what.removeprefix("export") in failing["summary"], failing["severity"], failing["ongoing"]) == (
        True,
        "warning",
        True,
    )
    assert (evidence(failing, "kind", "failures"), proof(failing, "count")) == ((kind, 6), [(6,)])
    for _ in range(2):
        system.lab.sql(system.retry_of(failing))
    assert (texts(system.work("export")), system.states("mended")["failed"]) == (texts(failed), len(lost))


# The bus deletes its dead letters within hours, so it has no usual share of them.
@systems("completions", rule="failure-rate", but=[*OLDER, "cortex"])
def test_a_share_of_failures_that_has_risen_is_told_from_an_everyday_one(system):
    today = [Run(30 + n * 600, fails=n % 3 != 1) for n in range(12)]
    system.record("risen", past(12) + today)
    system.record("flaky", [run._replace(fails=n % 3 != 0) for n, run in enumerate(reversed(past(12)))] + today)
    risen = reported(system, "failure-rate", "risen")
    assert risen["summary"].startswith("risen fails 67% of its jobs for good, usually 0%: 8 in 1h 50m.")
    assert evidence(risen, "kind", "failures", "failedShare", "usualFailedShare") == ("risen", 8, 0.667, 0)
    assert proof(risen, "count") == [(8,)]


@systems(rule="restarts-rising", but=OLDER)
def test_jobs_that_need_more_starts_are_told_from_those_that_always_do(system):
    system.record("mail", past(8) + lately(8, 180, starts=3))
    system.record("poll", past(8, starts=3) + lately(8, 180, starts=3))
    [restarts] = seen(system, "restarts-rising mail")
    assert restarts["summary"] == "A job of mail takes 3.0 starts to succeed, usually 1.0."
    assert evidence(restarts, "startsPerJob", "usualStartsPerJob", "restartedJobs") == (3, 1, 8)
    assert (total(restarts, "finished"), set(proof(restarts, "starts_per_job"))) == (8, {(3,)})


@systems(rule="crowded-out")
def test_a_task_that_fills_the_workers_is_reported_once_others_wait_behind_it(system):
    system.shift(system.add("bulk", 61), "25 min")
    system.take("bulk", 1)
    # Where a queue is a task, all queues share their workers.
    others = system.add("resets" if system.queues_are_tasks else "bulk", 2, task="shop.Reset")
    assert seen(system) == []
    system.shift(others, "20 min")
    crowded = reported(system, "crowded-out", "bulk")
    held_up = {"queue": "resets"} if system.queues_are_tasks else {"name": "shop.Reset"}
    assert evidence(crowded, "due", "heldUp") == (60, [held_up | {"due": 2}])
    assert "crowds out 1 other task: it has 60 due, and their 2 jobs have waited up to 20m" in crowded["summary"]
    assert (crowded["causedBy"], proves(crowded, 60 if system.queues_are_tasks else 62)) == ([], True)
