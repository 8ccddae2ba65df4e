"""Faults made with the real graphile-worker, their healthy look-alikes, and their recoveries run as printed."""

import asyncio
import json
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import pytest

from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.callers import Caller
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.settings.load import load_settings
from queue_doctor.tools import find_tool
from queue_doctor.tools.tool import Context
from tests.support.javascript_endpoint import javascript_endpoint, over, steady
from tests.support.lab import call_tool, eventually, findings, gaps
from tests.support.reports import commands, story
from tests.systems.graphile import SCHEMA, VERSIONS, counts, drains, drop_policies, install, show_payloads, verdicts

JOBS = f"{SCHEMA}._private_jobs"
NOISE = "(await import('node:crypto')).randomBytes(450_000).toString('base64')"


@pytest.fixture
def worker(lab):
    return install(lab, VERSIONS[-1], SCHEMA)


@contextmanager
def touching_only(lab, worker, task, ids, **spec):
    """Adds a bystander to the task and one to another, and checks that no job but these changes."""
    worker.add(task, **spec)
    worker.add("bystander")
    others = f"SELECT job::text FROM {JOBS} AS job WHERE id <> ALL (%s::bigint[]) ORDER BY id"
    before = lab.sql(others, ids)
    yield
    assert lab.sql(others, ids) == before


def run_in_order(worker, task):
    """The ids of the task's jobs, as a real worker finishes them."""
    worker.js("globalThis.ran = []")
    left = f"SELECT FROM {SCHEMA}.jobs WHERE task_identifier = %s AND attempts < max_attempts"
    eventually(lambda: worker.run(task, "(_, { job }) => { ran.push(job.id) }") or not worker.lab.sql(left, task))
    return worker.js("return ran")


def as_if_on_time(lab):
    lab.sql(f"UPDATE {JOBS} SET payload = replace(payload::text, 'true', 'false')::json")


def test_a_dead_worker_blocks_a_key_and_freeing_it_keeps_the_order(lab, worker):
    ids = worker.add("export", 3, queueName="it's 42")
    worker.die_with(1, "export")
    worker.backdate("export", "3h")
    stuck, key, backlog = story(lab, "stuck-jobs", "blocked-key", "queue-not-draining")
    assert stuck["story"].startswith(
        f'export is not draining, because key "it\'s 42" of export is held by job {ids[0]}, because a worker of export'
    )
    assert (key["evidence"]["waiting"], backlog["evidence"]["kind"], commands(backlog)) == (2, "blocked", [])

    with touching_only(lab, worker, "export", ids[:1], queueName="it's 42"):
        lab.follow(key, worker)
    assert not {"stuck-jobs", "blocked-key"} & {rule for rule, *_ in verdicts(lab)}
    assert run_in_order(worker, "export")[:3] == ids
    assert verdicts(lab) == set()


@pytest.mark.parametrize("sees_locks", [True, False])
def test_another_tasks_dead_holder_is_found_and_can_be_given_up(lab, worker, sees_locks):
    lab.follow_by_actions()
    lab.sql(f"ALTER TABLE {JOBS} ALTER id RESTART 987654321")
    [holder] = worker.add("first", queueName="account:1")
    worker.die_with(1, "first")
    ids = worker.add("second", 2, queueName="account:1")
    worker.backdate("first", "3h")
    worker.backdate("second", "2h")
    if not sees_locks:
        drop_policies(lab)
    found = story(lab, "stuck-jobs", "blocked-key", "queue-not-draining")
    assert [finding["queues"] for finding in found] == [["first"], ["second"], ["second"]]
    scoped = json.dumps(call_tool(lab.environment(), "diagnose", caller=Caller(scope=QueuePatterns(("second",)))))
    assert ("blocked-key" in scoped, holder in scoped, '"first"' in scoped) == (True, False, False)

    with touching_only(lab, worker, "second", [holder], queueName="account:1"):
        lab.follow({"recovery": found[1]["recovery"][-1:]})
    assert run_in_order(worker, "second")[:2] == ids
    assert (counts(lab, "first"), verdicts(lab)) == ({"failed": 1}, set())


def test_freeing_a_key_late_leaves_its_new_holder_alone(lab, worker):
    worker.add("export", 2, queueName="account:1")
    worker.die_with(1, "export")
    worker.backdate("export", "3h")
    [key] = findings(lab.diagnose(), "blocked-key")
    lab.follow(key, worker)
    worker.hold(1, "export")
    with touching_only(lab, worker, "export", []):
        lab.follow(key, worker)
    assert counts(lab, "export") == {"active": 1, "blocked": 1, "waiting": 1}


@pytest.mark.parametrize("sees_locks", [True, False])
def test_a_lock_whose_job_was_deleted_is_freed(lab, worker, sees_locks):
    lab.follow_by_actions()
    first, *rest = worker.add("export", 3, queueName="account:1")
    worker.die_with(1, "export")
    worker.backdate("export", "30 min")
    lab.sql(f"DELETE FROM {JOBS} WHERE id = {first}")
    worker.add("served")
    worker.hold(1, "served")
    if sees_locks:
        root, _ = story(lab, "blocked-key", "queue-not-draining")
        assert root["evidence"]["holderState"] == "gone"
    else:
        drop_policies(lab)
        [root] = story(lab, "queue-not-draining")

    with touching_only(lab, worker, "export", [], queueName="account:1"):
        lab.follow(root, worker)
    assert run_in_order(worker, "export")[:2] == rest
    assert verdicts(lab) == set()


def test_a_serial_queue_behind_a_long_job_is_no_warning(lab, worker):
    worker.add("export", 60, queueName="account:1")
    worker.add("notify", 3, queueName="account:1")
    worker.hold(1, "export")
    worker.backdate("export", "100 min")
    worker.backdate("notify", "90 min")
    worker.add("notify")
    assert lab.diagnose()["status"] == "healthy"


def test_a_job_that_keeps_killing_its_worker_is_parked_and_its_key_moves_on(lab, worker):
    poison, *rest = worker.add("render", 3, queueName="account:1")
    worker.crash("render", 3)
    assert verdicts(lab) == set(), "its third run may be about to succeed"

    worker.js(f"await utils.forceUnlockWorkers({worker.holders('render')})")
    worker.die_with(1, "render")
    worker.backdate("render", "3h")
    root, stuck, *_ = story(lab, "poison-job", "stuck-jobs", "blocked-key", "queue-not-draining")
    assert (root["evidence"]["sampleJobIds"], root["evidence"]["mostStarts"]) == ([poison], 3)

    with touching_only(lab, worker, "render", [poison], queueName="account:1"):
        lab.follow(root, worker)
        lab.follow(stuck, worker)
    assert run_in_order(worker, "render")[:2] == rest
    assert (verdicts(lab), lab.sql(f"SELECT payload FROM {JOBS} WHERE id = {poison}")) == (
        set(),
        [{"payload": {"n": 0}}],
    )


def test_a_poison_job_that_has_used_up_its_attempts_has_ended_and_is_not_offered_a_retry(lab, worker):
    worker.add("render", maxAttempts=3)
    worker.crash("render", 3)
    worker.js(f"await utils.forceUnlockWorkers({worker.holders('render')})")
    [poison] = story(lab, "poison-job")
    assert (poison["ongoing"], commands(poison)) == (False, [])


def test_attempts_that_rose_for_other_reasons_are_no_poison(lab, worker):
    worker.js(f"await utils.rescheduleJobs({worker.add('by_hand')}, {{ attempts: 9 }})")
    worker.add("keyed", jobKey="one")
    worker.hold(1, "keyed")
    worker.add("keyed", jobKey="one")
    worker.add("flaky")
    for _ in range(4):
        worker.run("flaky", "() => { throw new Error('boom') }")
        worker.backdate("flaky", "1 min")
    assert verdicts(lab) == set()


def test_a_task_that_live_workers_pass_over_has_no_handler(lab, worker):
    worker.add("sync_v2", 3)
    worker.backdate("sync_v2", "1h")
    story(lab, "queue-not-draining")

    worker.fail("sync", 1, maxAttempts=5)
    root, _ = story(lab, "unknown-handler", "queue-not-draining")
    assert root["story"] == "sync_v2 is not draining, because no running worker handles sync_v2."
    assert drains(lab, worker, "sync_v2")
    assert verdicts(lab) == set()


def test_jobs_with_a_flag_that_workers_may_forbid_are_not_said_to_lack_a_handler(lab, worker):
    worker.add("export", 3, flags=["heavy"])
    worker.backdate("export", "1h")
    worker.add("served")
    worker.hold(1, "served")
    story(lab, "queue-not-draining")


def test_a_lock_that_no_sweep_has_freed_clears_once_a_worker_keeps_running(lab, worker):
    worker.add("export")
    worker.die_with(1, "export")
    worker.backdate("export", "4h 12 min")
    story(lab, "stuck-jobs")

    worker.backdate("export", "48 min")
    worker.run("other")
    root, _ = story(lab, "maintenance-stalled", "stuck-jobs")
    assert root["summary"] == "The stale-lock sweep has not run for at least 1h."
    worker.sweep()
    eventually(lambda: not verdicts(lab))
    assert drains(lab, worker, "export")


def test_jobs_that_failed_over_a_month_ago_are_deleted(lab, worker):
    settings = {"thresholds": {"tableGrowthMinRows": 5}}
    old = worker.fail("mail", 6)
    worker.fail("other", 2)
    worker.backdate("other", "40 days")
    worker.backdate("mail", "20 days")
    assert verdicts(lab, **settings) == set()

    worker.backdate("mail", "20 days")
    worker.fail("mail", 2)
    finding = lab.only_finding("table-growth", **settings)
    assert (finding["evidence"]["jobs"], lab.verified_rows[0]["jobs"]) == (6, 6)
    lab.sql(f"SELECT {SCHEMA}.reschedule_jobs(ARRAY[{old[0]}], attempts => 0)")
    with touching_only(lab, worker, "mail", old[1:]):
        lab.follow(finding, worker)
    assert old[0] in run_in_order(worker, "mail")
    assert (verdicts(lab, **settings), counts(lab, "mail")) == (set(), {"failed": 2})


def test_ticks_pile_up_with_no_consumer_and_all_but_the_newest_are_dropped(lab, worker):
    show_payloads(lab)
    worker.add_ticks("sync", 20)
    worker.add_ticks("sync", 3, "_eu")
    lab.sql(f"""SELECT {SCHEMA}.add_job('sync', '{{"text": "\\u0000"}}')""")
    assert findings(lab.diagnose(), "cron-pileup") == [], "a backfill is deliberate"

    as_if_on_time(lab)
    _, pile = story(lab, "queue-not-draining", "cron-pileup")
    of_schedule = f"""SELECT id FROM {JOBS} WHERE payload::text LIKE '{{"_cron%' AND payload::text NOT LIKE '%only%'"""
    *old, newest = [row["id"] for row in lab.sql(f"{of_schedule} ORDER BY run_at")]
    assert pile["evidence"]["ticks"] == len(old) + 1
    with touching_only(lab, worker, "sync", old):
        lab.follow(pile, worker)
    assert (lab.sql(of_schedule), verdicts(lab)) == ([{"id": newest}], set())
    assert drains(lab, worker, "sync")


def test_large_payloads_are_unchecked_until_the_role_may_see_them(lab, worker):
    worker.js(f"for (const task of ['rare', 'pdf', 'pdf', 'pdf']) await utils.addJob(task, {{ data: {NOISE} }})")
    report = lab.diagnose()
    assert (report["status"], {gap["rule"] for gap in gaps(report)}) == (
        "healthy",
        {"oversized-payload", "cron-pileup"},
    )

    show_payloads(lab)
    [finding] = story(lab, "oversized-payload")
    assert (finding["queues"], finding["evidence"]["jobs"], gaps(lab.diagnose())) == (["pdf"], 3, [])


def test_indexes_that_were_dropped_are_made_again_as_they_were(lab, worker):
    worker.add("mail")
    shape = "regexp_replace(indexdef, 'INDEX [^ ]+', '')"
    shapes = f"SELECT {shape} FROM pg_indexes WHERE schemaname = '{SCHEMA}' ORDER BY 1"
    before = lab.sql(shapes)
    lab.sql(f"DROP INDEX {SCHEMA}.jobs_main_index, {SCHEMA}.jobs_no_queue_index")
    unique = f"FROM pg_constraint WHERE contype = 'u' AND connamespace = '{SCHEMA}'::regnamespace"
    for row in lab.sql(f"SELECT conrelid::regclass::text, conname {unique}"):
        lab.sql(f"ALTER TABLE {row['conrelid']} DROP CONSTRAINT {row['conname']}")
    with pytest.raises(AssertionError, match="ON CONFLICT"):
        worker.add("mail")

    found = lab.diagnose()["findings"]
    assert [finding["rule"] for finding in found] == ["schema-drift"] * 5
    for finding in found * 2:
        lab.follow(finding, worker)
    assert (lab.sql(shapes), verdicts(lab)) == (before, set())
    worker.add("mail")
    assert len(run_in_order(worker, "mail")) == 2


def test_renamed_and_extra_indexes_and_a_newer_schema_are_no_drift(lab, worker):
    lab.sql(f"ALTER INDEX {SCHEMA}.jobs_main_index RENAME TO rebuilt; CREATE INDEX ON {JOBS} (task_id)")
    assert verdicts(lab) == set()
    lab.sql(f"DROP FUNCTION {SCHEMA}.remove_job")
    assert story(lab, "schema-drift")[0]["summary"] == "The function remove_job is missing."
    lab.sql(f"INSERT INTO {SCHEMA}.migrations (id) VALUES (21)")
    assert verdicts(lab) == set()


@pytest.mark.parametrize("kept", [0, 16])
def test_a_record_of_migrations_that_was_lost_stops_new_workers(lab, worker, kept):
    worker.add("mail", 2)
    worker.backdate("mail", "1h")
    lab.sql(f"DELETE FROM {SCHEMA}.migrations WHERE id > {kept}")
    with pytest.raises(AssertionError, match="already exists"):
        worker.js("await library.runMigrations({ ...options })")
    root, _ = story(lab, "schema-drift", "queue-not-draining")
    assert root["severity"] == "critical"


@pytest.mark.parametrize("sequence", ["tasks_id_seq", "job_queues_id_seq"])
def test_a_sequence_that_add_job_has_spent_is_rewound(lab, sequence):
    worker = install(lab, "0.17.3", SCHEMA)
    worker.add("mail", queueName="account:1")
    lab.sql(f"SELECT setval('{SCHEMA}.{sequence}', 2147483640)")
    with pytest.raises(AssertionError, match="reached maximum value"):
        worker.add("mail", 10, queueName="account:1")

    [finding] = story(lab, "sequence-exhaustion")
    assert (finding["severity"], finding["summary"]) == ("critical", f"The sequence {sequence} has run out.")
    before = lab.sql(f"SELECT * FROM {SCHEMA}.jobs ORDER BY id")
    lab.follow(finding, worker)
    assert (verdicts(lab), lab.sql(f"SELECT * FROM {SCHEMA}.jobs ORDER BY id")) == (set(), before)
    worker.add("new_task", queueName="account:2")
    assert drains(lab, worker, "new_task")
    assert drains(lab, worker, "mail")


@pytest.mark.parametrize(
    ("queue_name", "arrivals", "is_growing"), [(None, 100, True), ("serial", 100, True), (None, 0, False)]
)
def test_two_readings_tell_a_growing_backlog_from_one_that_shrinks(lab, worker, queue_name, arrivals, is_growing):
    def add(count):
        lab.sql(f"SELECT {SCHEMA}.add_job('slow', queue_name => %s) FROM generate_series(1, {count})", queue_name)

    add(300)
    aged = "now() - interval '20 min' + id * interval '100 ms'"
    lab.sql(f"UPDATE {JOBS} SET run_at = {aged}, created_at = {aged}, updated_at = {aged}")
    worker.js("await library.run({ ...options, taskList: { slow: () => new Promise(done => setTimeout(done, 200)) } })")

    async def twice():
        async with Doctor(load_settings(lab.environment())) as doctor:
            first = await find_tool("diagnose").call(Context(doctor, Caller()), {})
            for readings in doctor._memory._readings.values():
                readings[:] = [replace(each, now=each.now - timedelta(minutes=2)) for each in readings]
            [front] = lab.sql(f"SELECT min(id) + 1 AS id FROM {JOBS}")
            eventually(lambda: not lab.sql(f"SELECT FROM {JOBS} WHERE id <= {front['id']}"))
            add(arrivals)
            second = await find_tool("diagnose").call(Context(doctor, Caller()), {})
            return [report.model_dump(mode="json") for report in (first, second)]

    first, second = asyncio.run(twice())
    assert (first["findings"], "backlog-growing" in {gap["rule"] for gap in gaps(first)}) == ([], True)
    assert [finding["rule"] for finding in second["findings"]] == (["backlog-growing"] if is_growing else [])


def test_with_every_grant_and_fault_it_takes_five_reads_and_answers_alike_over_http(lab, worker):
    show_payloads(lab)
    worker.add_ticks("sync", 20)
    as_if_on_time(lab)
    worker.js(f"for (let n = 0; n < 3; n++) await utils.addJob('pdf', {{ data: {NOISE} }}, {{ queueName: 'one' }})")
    worker.crash("pdf", 4)
    worker.backdate("pdf", "5h")
    lab.sql(f"DROP INDEX {SCHEMA}.jobs_main_index")
    with javascript_endpoint(lab) as (url, received):
        report = call_tool(over(url), "diagnose", {"limit": 20})
    assert (report["complete"], len(received)) == (True, 5)
    assert steady(report["findings"]) == steady(lab.call("diagnose", {"limit": 20})["findings"])
    rules = [finding["rule"] for finding in report["findings"] if finding["queues"] == ["pdf"]]
    assert rules == ["oversized-payload", "poison-job", "stuck-jobs", "blocked-key", "queue-not-draining"]
