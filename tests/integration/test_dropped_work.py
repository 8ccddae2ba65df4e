"""Work that real graphile-worker and BullMQ drop or replace, its healthy look-alikes, and its recoveries as printed."""

import json

import pytest

from tests.support.javascript_endpoint import javascript_endpoint, over
from tests.support.lab import call_tool
from tests.support.reports import commands, report_of, story
from tests.systems import bullmq, graphile
from tests.systems.bullmq import HOUR
from tests.systems.bullmq_lab import ODD_NAME, is_quiet, states
from tests.systems.graphile import SCHEMA, counts

JOBS = f"{SCHEMA}._private_jobs"
MINUTE = 60_000
PRIVATE = "zelda@example.com"
DEDUPE = {"jobKey": f"digest:{PRIVATE}", "jobKeyMode": "unsafe_dedupe"}


@pytest.fixture
def worker(lab):
    return graphile.install(lab, graphile.VERSIONS[-1], SCHEMA)


@pytest.fixture(params=graphile.VERSIONS)
def each_worker(request, lab):
    return graphile.install(lab, request.param, SCHEMA)


@pytest.fixture
def bull(lab):
    return bullmq.install(lab, bullmq.VERSIONS[-1], "bullmq")


def add_keyed(worker, task, keys=1, times=1, delay=None, mode="replace"):
    run_at = "undefined" if delay is None else f"new Date(Date.now() + {delay})"
    worker.js(f"""
        for (let n = 0; n < {keys * times}; n++) await utils.addJob('{task}', {{ n }},
          {{ jobKey: '{task}-' + n % {keys}, jobKeyMode: '{mode}', runAt: {run_at} }})""")


def renew(worker, task, ago, keys=1, times=180, **spec):
    """Adds keyed jobs some time ago, and again and again since."""
    add_keyed(worker, task, keys, **spec)
    worker.backdate(task, ago)
    add_keyed(worker, task, keys, times, **spec)


def changes(finding):
    return [step for step in finding["recovery"] if "sql" in step]


def shown(lab, finding):
    return json.dumps([finding, lab.connect(lab.url).execute(finding["verify"]).fetchall()], default=str)


def test_jobs_that_are_replaced_and_never_taken_are_found(lab, each_worker):
    renew(each_worker, "sync", "3h", keys=12)
    [found] = story(lab, "work-dropped")
    assert found["summary"] == "sync has 12 keyed jobs replaced 180 times each in 3h, and never taken."
    assert "preserve_run_at" in found["recovery"][-1]["step"]
    each_worker.run("sync")
    assert is_quiet(lab)


def test_a_short_debounce_that_no_worker_takes_is_not_blamed_on_its_delay(lab, worker):
    renew(worker, "sync", "3h", times=60, delay=20_000)
    assert story(lab, "work-dropped")[0]["evidence"]["kind"] == "never_taken"


def test_a_debounce_that_never_comes_due_is_run_as_printed(lab, each_worker):
    lab.follow_by_actions()
    renew(each_worker, "index", "3h", delay=5 * MINUTE)
    each_worker.js("await utils.addJob('index', {}, { jobKey: 'fresh', runAt: new Date(Date.now() + 300_000) })")
    [found] = story(lab, "work-dropped")
    assert found["summary"].endswith("replaced 180 times in 3h, and never due, as each add puts the run off by 5m.")
    lab.follow(found, each_worker)
    add_keyed(each_worker, "index", delay=5 * MINUTE, mode="preserve_run_at")
    each_worker.run("index")
    assert (counts(lab, "index"), is_quiet(lab)) == ({"deferred": 1}, True)


def test_debounces_reminders_and_throttles_are_quiet(lab, worker):
    renew(worker, "debounce", "25 min", times=50, delay=2 * MINUTE)
    renew(worker, "reminder", "3h", delay=72 * HOUR)
    renew(worker, "expiry", "30h 10min", delay=2 * HOUR)
    renew(worker, "moved", "20 days", times=15, delay=10 * MINUTE)
    add_keyed(worker, "digest", delay=6 * HOUR)
    worker.backdate("digest", "5h 57min")
    add_keyed(worker, "digest", times=200, delay=6 * HOUR, mode="preserve_run_at")
    for _ in range(3):
        add_keyed(worker, "throttle", times=20, mode="preserve_run_at")
        worker.backdate("throttle", "1h")
        worker.run("throttle")
    add_keyed(worker, "throttle", times=20, mode="preserve_run_at")
    add_keyed(worker, "export")
    worker.hold(1, "export")
    renew(worker, "export", "90 min", times=90)
    worker.js("await utils.addJob('parked', {}, { jobKey: 'parked' })")
    worker.backdate("parked", "3h")
    lab.sql(f"SELECT {SCHEMA}.add_job('parked', job_key => 'parked', run_at => 'infinity') FROM generate_series(1, 50)")
    assert is_quiet(lab)


def test_a_task_that_is_seen_not_to_drain_is_reported_once(lab, worker):
    renew(worker, "throttle", "3h", mode="preserve_run_at")
    story(lab, "queue-not-draining")
    worker.run("throttle")
    worker.add("mixed")
    renew(worker, "mixed", "3h")
    story(lab, "queue-not-draining")


@pytest.mark.parametrize(("step", "left"), [(0, {"waiting": 1}), (1, {"failed": 1, "waiting": 1})])
def test_a_dead_job_that_discards_new_ones_is_retried_or_loses_its_key(lab, each_worker, step, left):
    lab.follow_by_actions()
    [dead] = each_worker.fail("mail", 1, **DEDUPE)
    each_worker.backdate("mail", "2h")
    assert is_quiet(lab)
    assert set(each_worker.add("mail", 8, **DEDUPE)) == {dead}
    [found] = story(lab, "work-dropped")
    assert found["summary"].startswith(f"mail has dropped up to 8 adds in 2h, because job {dead} failed for good and")
    assert PRIVATE not in shown(lab, found)
    lab.follow({"recovery": [changes(found)[step]]})
    each_worker.add("mail", **DEDUPE)
    assert counts(lab, "mail") == left
    each_worker.run("mail")
    assert is_quiet(lab)


def test_a_dead_job_whose_key_was_reused_only_while_it_lived_is_quiet(lab, worker):
    worker.add("mail", 5, maxAttempts=1, **DEDUPE)
    worker.fail("mail", 1, **DEDUPE)
    add_keyed(worker, "cancelled", times=5)
    worker.backdate("cancelled", "5 min")
    worker.js(f"await utils.permanentlyFailJobs({worker.add('cancelled', jobKey='cancelled-0', maxAttempts=1)})")
    assert is_quiet(lab)


def add_each(bull, queue, options, name="task"):
    """One add() for each set of options. addBulk() records nothing when a jobId is taken."""
    bull.on(queue, f"{{ for (const each of {json.dumps(options)}) await queue.add({json.dumps(name)}, {{}}, each) }}")


def ids(numbers, prefix="account"):
    return [{"jobId": f"{prefix}-{n}"} for n in numbers]


def wait(bull, queue, minutes):
    bull.backdate(queue, minutes * MINUTE)
    bull.lab.sql("UPDATE bullmq.dedup SET expire_at_ms = expire_at_ms - %s WHERE queue = %s", minutes * MINUTE, queue)


def work_as_usual(bull, queue, name="task"):
    """Two hours in which 48 jobs complete, and one add is a repeat."""
    for turn in range(4):
        add_each(bull, queue, ids([*range(12 * turn, 12 * turn + 12), *[0] * (turn == 1)]), name)
        bull.work(queue, 12)
        wait(bull, queue, 30)


def keep_adding(bull, queue, options, name="task", turns=4):
    for turn in range(turns):
        wait(bull, queue, 25 * bool(turn))
        add_each(bull, queue, options, name)


def test_completed_jobs_that_swallow_new_adds_are_deleted_as_printed(lab, bull):
    work_as_usual(bull, ODD_NAME)
    keep_adding(bull, ODD_NAME, ids(range(10)))
    [found] = story(lab, "work-dropped")
    assert found["summary"].endswith(
        "drops 100% of its adds, usually 2%: 40 in 1h 15m, because 10 jobs that completed still hold their ids."
    )
    assert found["severity"] == "critical"
    with javascript_endpoint(lab) as (url, _):
        assert call_tool(over(url), "diagnose")["findings"][0]["evidence"] == found["evidence"]
    lab.follow(found, bull)
    assert is_quiet(lab)
    add_each(bull, ODD_NAME, ids(range(10)))
    assert (states(lab, ODD_NAME), is_quiet(lab)) == ({"completed": 38, "waiting": 10}, True)


def test_one_job_name_is_found_in_a_busy_queue_and_ends_with_new_ids(lab, bull):
    work_as_usual(bull, "sync", PRIVATE)
    for turn in range(3):
        wait(bull, "sync", 15 * bool(turn))
        add_each(bull, "sync", ids(range(5)), PRIVATE)
        bull.add("sync", 20, name="other")
        bull.work("sync", 20)
    [found] = story(lab, "work-dropped")
    assert (found["severity"], found["evidence"]["dropped"], "name" in found["evidence"]) == ("warning", 15, True)
    assert PRIVATE not in shown(lab, found)
    with lab.connect() as owner, owner.transaction(force_rollback=True):
        assert owner.execute(commands(found)[0]).fetchone() == {"deleted": 5}
    wait(bull, "sync", 2)
    add_each(bull, "sync", ids(range(5), "new"), PRIVATE)
    assert is_quiet(lab)


@pytest.mark.parametrize("step", [0, 1], ids=["retried", "deleted"])
def test_a_failed_job_that_keeps_its_id_needs_no_usual(lab, bull, step):
    lab.follow_by_actions()
    options = [{"jobId": PRIVATE}]
    add_each(bull, "mail", [*options, {"jobId": "bystander"}])
    bull.work("mail", 2, "throw new Error('no such user')")
    add_each(bull, "mail", options)
    assert is_quiet(lab)
    keep_adding(bull, "mail", options)
    [found] = story(lab, "work-dropped")
    assert "has dropped 5 adds in 1h 15m" in found["summary"]
    assert found["summary"].endswith("failed for good and still holds that id.")
    assert PRIVATE not in shown(lab, found)
    lab.follow({"recovery": [changes(found)[step]]})
    add_each(bull, "mail", options)
    bull.work("mail", 1)
    assert (states(lab, "mail"), is_quiet(lab)) == ({"completed": 1, "failed": 1}, True)


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_deduplication_id_that_swallows_everything_is_released_as_printed(lab, bull, is_removed):
    lab.follow_by_actions()
    options = [{"deduplication": {"id": "undefined", "ttl": 24 * HOUR}, "removeOnComplete": is_removed}]
    work_as_usual(bull, "sync")
    add_each(bull, "sync", options)
    bull.work("sync", 1)
    keep_adding(bull, "sync", options * 10)
    [found] = story(lab, "work-dropped")
    assert found["summary"].endswith('completed and still holds key "undefined".')
    lab.follow(found, bull)
    add_each(bull, "sync", options)
    assert (states(lab, "sync")["waiting"], is_quiet(lab)) == (1, True)


def test_a_debounce_that_has_begun_to_replace_every_job_is_promoted_as_printed(lab, bull):
    lab.follow_by_actions()
    debounce = {"id": "all", "ttl": HOUR, "extend": True, "replace": True}
    work_as_usual(bull, "index")
    keep_adding(bull, "index", [{"deduplication": debounce, "delay": HOUR}] * 10)
    [found] = story(lab, "work-dropped")
    assert found["summary"].endswith('never came due and still holds key "all".')
    lab.follow(found, bull)
    bull.work("index", 1)
    assert (states(lab, "index"), is_quiet(lab)) == ({"completed": 49}, True)


def test_idempotent_adds_replays_and_debounces_are_quiet(lab, bull):
    add_each(bull, "once", ids(range(10)))
    bull.work("once", 10)
    wait(bull, "once", 25)
    keep_adding(bull, "once", ids(range(10)))
    work_as_usual(bull, "replay")
    debounce = {"deduplication": {"id": "doc", "ttl": 5000, "extend": True, "replace": True}, "delay": 5000}
    for turn in range(4):
        add_each(bull, "replay", ids([*range(48), *range(48), *range(48)]) + ids(range(12), f"new{turn}"))
        bull.work("replay", 12)
        add_each(bull, "poller", ids([*range(turn + 1)] * 10))
        bull.work("poller", 1)
        add_each(bull, "debounce", [debounce] * 20)
        for queue in ("replay", "poller", "debounce"):
            wait(bull, queue, 25)
        bull.work("debounce", 1)
    keep_adding(bull, "poller", ids(range(4)) * 5)
    add_each(bull, "debounce", [debounce] * 20)
    assert is_quiet(lab)


def test_a_steady_trickle_of_repeats_is_quiet_when_new_work_pauses(lab, bull):
    for turn in range(4):
        add_each(bull, "shop", ids([*range(20 * turn, 20 * turn + 20), *range(5)]))
        bull.work("shop", 20)
        wait(bull, "shop", 25)
    keep_adding(bull, "shop", ids(range(5)))
    assert is_quiet(lab)


def test_what_other_rules_report_is_not_doubled(lab, bull):
    for queue in ("unserved", "blocked"):
        work_as_usual(bull, queue)
    keep_adding(bull, "unserved", ids([100] * 10))
    add_each(bull, "blocked", [{"jobId": "account-1", "deduplication": {"id": "one"}}])
    keep_adding(bull, "blocked", [{"deduplication": {"id": "one"}}] * 10)
    assert {each["rule"] for each in report_of(lab)} == {"queue-not-draining", "blocked-key"}
