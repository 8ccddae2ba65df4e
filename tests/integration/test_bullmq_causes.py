"""BullMQ's root causes and their healthy look-alikes, with the real library."""

import json

import pytest

from tests.support.javascript_endpoint import javascript_endpoint, over, steady
from tests.support.lab import call_tool, findings
from tests.support.reports import story, tree
from tests.support.servers import fresh_lab
from tests.systems import bullmq_lab
from tests.systems.bullmq import HOUR, install
from tests.systems.bullmq_lab import ODD_NAME, RATE_LIMIT, is_quiet

installed, bull, lab = bullmq_lab.installed, bullmq_lab.bull, bullmq_lab.lab

MINUTE, DAY = 60_000, 24 * HOUR
NOISE = "Buffer.from(Array.from({ length: 450_000 }, () => Math.random() * 256)).toString('base64')"


def replay(bull, queue, *, gaps, runs, **options):
    """One worker's last hour. The seconds between jobs, and those that each takes, changed 20 minutes ago."""

    def at(second, before, after):
        return after if second > -20 * 60 else before

    times, arrival, free = [], -3600, float("-inf")
    while arrival < 0:
        start = max(arrival, free)
        free = start + at(start, *runs)
        times.append((arrival, start, free))
        arrival += at(arrival, *gaps)
    done = sum(end <= 0 for _, _, end in times)
    ids = bull.add(queue, done, **options)
    bull.work(queue, done, concurrency=10)
    ids += bull.add(queue, len(times) - done, **options)
    bull.lab.sql(
        """UPDATE bullmq.job SET added_at_ms = now + 1000 * (times->id->>0)::float8, process_at_ms = NULL,
               processed_at_ms = processed_at_ms * 0 + now + 1000 * (times->id->>1)::float8,
               finished_at_ms = finished_at_ms * 0 + now + 1000 * (times->id->>2)::float8
           FROM (SELECT %s::jsonb AS times, extract(epoch FROM now()) * 1000 AS now) AS given
           WHERE queue = %s AND times ? id""",
        json.dumps(dict(zip(ids, times, strict=True))),
        queue,
    )


def send(bull, queue, count, payload):
    bull.on(queue, f"{{ for (let n = 0; n < {count}; n++) await queue.add('task', {{ body: {payload} }}) }}")


@pytest.mark.parametrize(
    ("changed", "gaps", "runs"), [("arrivals", (20, 5), (12, 12)), ("run_time", (10, 10), (6, 30))]
)
def test_a_growing_backlog_says_what_changed(lab, bull, changed, gaps, runs):
    replay(bull, ODD_NAME, gaps=gaps, runs=runs)
    causes = [("run-time-changed",), ("backlog-growing", "run-time-changed")]
    *_, growing = report = lab.diagnose()["findings"]
    assert tree(report) == (causes if changed == "run_time" else [("backlog-growing",)])
    assert growing["evidence"]["changed"] == changed
    assert growing["evidence"]["finishedPerMinute"] == pytest.approx(60 / runs[1], abs=0.2)


def test_a_bulk_load_that_is_shrinking_is_not_growing(lab, bull):
    replay(bull, "import", gaps=(3, 200), runs=(15, 15))
    assert is_quiet(lab)


def test_a_backlog_that_was_as_long_on_an_earlier_day_is_usual(lab, bull):
    replay(bull, "nightly", gaps=(20, 5), runs=(12, 12))
    bull.on("nightly", "queue.drain()")
    bull.backdate("nightly", DAY)
    replay(bull, "nightly", gaps=(20, 5), runs=(12, 12))
    assert is_quiet(lab)


@pytest.mark.parametrize("removal", [True, {"count": 10}], ids=["all", "all but a few"])
def test_where_completed_jobs_are_removed_the_pace_takes_two_readings(lab, bull, removal):
    replay(bull, "views", gaps=(5, 5), runs=(15, 15), removeOnComplete=removal)
    report = lab.diagnose()
    assert report["findings"] == []
    assert [entry["cause"] for entry in report["unchecked"] if entry["rule"] == "backlog-growing"] == ["pending"]


def test_a_deduplication_id_in_normal_use_blocks_nothing(lab, bull):
    for _ in range(2):
        bull.add("running", deduplication={"id": "a"})
        bull.add("waiting", deduplication={"id": "a"})
        bull.add("throttled", deduplication={"id": "a", "ttl": HOUR})
    bull.take("running", lockDuration=HOUR)
    bull.work("throttled", 1)
    bull.add("cleaned", deduplication={"id": "a"})
    bull.on("cleaned", "queue.drain()")
    for queue in ("running", "throttled"):
        assert bull.add(queue, deduplication={"id": "a"}) == ["1"]
    assert bull.add("cleaned", deduplication={"id": "a"}) == ["2"]
    assert is_quiet(lab)


def test_a_stuck_job_whose_id_nothing_is_sent_with_again_is_only_stuck(lab, bull):
    bull.add("sync", deduplication={"id": "a"})
    bull.take("sync")
    bull.backdate("sync", HOUR)
    story(lab, "stuck-jobs")


def test_a_role_from_before_the_dedup_grant_still_gets_a_complete_report(lab, bull):
    lab.sql(f"REVOKE SELECT ON bullmq.dedup FROM {lab.role}")
    try:
        report = lab.diagnose()
    finally:
        lab.sql(f"GRANT SELECT ON bullmq.dedup TO {lab.role}")
    assert report["complete"]
    assert [entry["cause"] for entry in report["unchecked"] if entry["rule"] == "blocked-key"] == ["denied"]


@pytest.mark.parametrize("payload", [NOISE, "'x'.repeat(600_000)"], ids=["noise", "compresses well"])
def test_large_payloads_are_found_unless_they_are_rare(lab, bull, payload):
    send(bull, "pdf", 2, payload)
    send(bull, "mail", 12, "'x'.repeat(400_000)")
    assert is_quiet(lab)
    send(bull, "pdf", 8, payload)
    [large] = story(lab, "oversized-payload")
    assert (large["severity"], large["evidence"]["jobs"]) == ("warning", 10)
    bull.work("pdf", 10)
    assert is_quiet(lab)


def test_large_errors_are_found(lab, bull):
    bull.add("crm", 3)
    bull.work("crm", 3, "throw new Error('The response was ' + 'x'.repeat(600_000))")
    assert story(lab, "oversized-payload")[0]["evidence"]["part"] == "error"


def test_a_huge_payload_is_the_root_of_the_job_that_keeps_killing_workers(lab, bull):
    send(bull, "pdf", 1, "'x'.repeat(12_000_000)")
    bull.stall("pdf", 3, limit=10)
    story(lab, "oversized-payload", "poison-job")


@pytest.mark.parametrize(
    ("age", "options"),
    [(20 * DAY, {}), (40 * DAY, {"removeOnComplete": {"age": 90 * 86_400}})],
    ids=["recent", "within their retention"],
)
def test_finished_jobs_that_are_recent_or_will_be_deleted_are_no_leftovers(lab, bull, age, options):
    bull.add("mail", 10, **options)
    bull.work("mail", 10)
    bull.backdate("mail", age)
    assert lab.diagnose(thresholds={"tableGrowthMinRows": 1})["findings"] == []


def test_many_leftovers_are_estimated_and_a_choice_to_keep_them_is_only_a_note(lab, bull):
    bull.add("audit", removeOnComplete=False)
    bull.work("audit", 1)
    bull.backdate("audit", 40 * DAY)
    lab.sql("""
        INSERT INTO bullmq.job (queue, id, seq, name, state, data, opts, added_at_ms, finished_at_ms)
        SELECT queue, 'copy-' || n, n, name, state, to_jsonb(repeat('x', 900)), opts, added_at_ms, finished_at_ms
        FROM bullmq.job, generate_series(1, 20000) AS n""")
    lab.sql("ANALYZE bullmq.job")
    [kept] = story(lab, "table-growth", thresholds={"tableGrowthMinRows": 100})
    assert (kept["severity"], kept["evidence"]["isEstimate"]) == ("info", True)
    assert kept["evidence"]["jobs"] == pytest.approx(20_000, rel=0.2)


def test_a_worker_without_the_handler_is_the_root_of_its_storm(lab, bull):
    bull.add("mail", 25, name="send-digest")
    bull.work("mail", 25, "throw new Error(`Unknown job name: ${job.name}`)")
    story(lab, "unknown-handler", "retry-storm")


def test_an_unknown_name_during_a_deploy_is_quiet_while_attempts_are_left(lab, bull):
    bull.add("mail", 5, attempts=3, backoff={"type": "fixed", "delay": MINUTE})
    bull.work("mail", 5, "throw new Error(`Unknown job name: ${job.name}`)")
    assert is_quiet(lab)


def test_a_queue_that_no_worker_has_ever_served_is_passed_over_while_others_are_served(lab, bull):
    bull.add("emails", 3)
    bull.backdate("emails", HOUR)
    story(lab, "queue-not-draining")
    bull.add("email")
    bull.work("email", 1)
    with lab.connect(f"{lab.admin_url} application_name=email"):
        story(lab, "unknown-handler", "queue-not-draining")


def test_queues_stopped_together_only_if_no_worker_has_been_seen_since(lab, bull):
    for queue in ("mail", "pdf"):
        bull.add(queue)
        bull.work(queue, 1)
        bull.add(queue, 3)
        bull.backdate(queue, HOUR)
    assert story(lab, "queue-not-draining")[0]["evidence"]["allAtOnce"]
    bull.add("other")
    bull.work("other", 1)
    assert len(findings(lab.diagnose(), "queue-not-draining")) == 2


def test_a_missing_function_is_the_root_of_the_queue_that_it_stops(lab, bull):
    bull.add("mail", 3)
    bull.backdate("mail", HOUR)
    lab.sql("ALTER FUNCTION bullmq.move_to_active RENAME TO mislaid")
    try:
        assert story(lab, "schema-drift", "queue-not-draining")[0]["severity"] == "critical"
    finally:
        lab.sql("ALTER FUNCTION bullmq.mislaid RENAME TO move_to_active")


def test_a_renamed_index_and_a_later_releases_changes_are_no_drift_but_a_lost_record_is(server_url, node):
    with fresh_lab(server_url, node) as lab:
        install(lab, "6.9.0", "bullmq")
        lab.sql("ALTER INDEX bullmq.job_ready_idx RENAME TO rebuilt; CREATE INDEX mine ON bullmq.job (lower(name))")
        assert is_quiet(lab)
        lab.sql("UPDATE bullmq.migration SET version = 99 WHERE version = 13; ALTER INDEX bullmq.rebuilt RENAME TO x")
        lab.sql("ALTER FUNCTION bullmq.retry_job RENAME TO replaced")
        assert is_quiet(lab)
        lab.sql("ALTER FUNCTION bullmq.replaced RENAME TO retry_job; DELETE FROM bullmq.migration")
        assert story(lab, "schema-drift")[0]["evidence"]["kind"] == "version"


def test_every_read_suits_an_endpoint_even_with_the_longest_schema_name(server_url, node):
    with fresh_lab(server_url, node) as lab:
        bull = install(lab, "6.9.0", "q" * 63)
        bull.add("mail", 25)
        bull.work("mail", 25, RATE_LIMIT)
        bull.add(ODD_NAME, 3)
        bull.backdate(ODD_NAME, HOUR)
        send(bull, "pdf", 3, "'x'.repeat(600_000)")
        with javascript_endpoint(lab) as (url, received):
            report = call_tool(over(url), "diagnose")
            assert (report["complete"], len(report["findings"]), len(received)) == (True, 3, 9)
        assert steady(report) == steady(lab.diagnose())
