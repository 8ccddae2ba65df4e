"""What a diagnosis reads, and still finds, when the job table is too large or too slow to read it all."""

import json

from queue_doctor.backends.reader import running
from queue_doctor.backends.reader.read_budget import CLOSER_LOOK, JOBS, URGENT_JOBS
from queue_doctor.diagnosis.cost import Costs
from tests.conformance.checks import WAYS_OF_READING, evidence, seen, systems
from tests.support.javascript_endpoint import MOST_REQUESTS, over, postgres_js
from tests.support.lab import call_tool, gaps
from tests.support.stand_in import stand_in
from tests.support.timeouts import claim_size, record_reads, remember_timeouts, time_out
from tests.systems.driver import fill


def rules(entries):
    return {entry["rule"] for entry in entries}


def as_one_service(monkeypatch):
    """Each later diagnosis may reuse what the earlier ones have read."""
    costs = Costs()
    monkeypatch.setattr("queue_doctor.diagnosis.doctor.Costs", lambda: costs)


def claim_pages(system, pages):
    tables = [getattr(system, "largest_table", system.backend.job_table)]
    if system.backend.name == "pgmq":
        tables = [system.table("q", queue) for queue in system.queues]
    for table in tables:
        system.sql(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
        claim_size(system.lab, f"{system.schema}.{table}", pages=pages, rows=50)


@systems()
def test_a_timeout_hides_no_storm_or_stuck_job_and_its_read_is_not_sent_again(lab, system, monkeypatch):
    fill(lab, system, system.schema)
    if system.storm_rule == "dead-letter-unattended":
        # Fresh dead letters are not reported.
        system.backdate("mail", "1 h")
    claim_pages(system, 50_000)
    sent, largest = record_reads(monkeypatch), system.largest_read
    spared = {system.storm_rule, system.stuck_rule} - {"queue-not-draining"}

    def diagnose():
        sent.clear()
        report = lab.diagnose()
        return rules(report["findings"]) & spared, rules(gaps(report)), [query.purpose for query in sent]

    assert diagnose()[:2] == (spared, set())
    time_out(monkeypatch, largest)
    urgent, unchecked, reads = diagnose()
    assert (urgent, "queue-not-draining" in unchecked, reads.count(largest)) == (spared, True, 1)

    remember_timeouts(monkeypatch, largest)
    urgent, unchecked, reads = diagnose()
    assert (urgent, "queue-not-draining" in unchecked, {largest, CLOSER_LOOK} & {*reads}) == (spared, True, set())


@systems(rule="retry-storm", needs_job_rows=True, among=WAYS_OF_READING)
def test_when_even_the_urgent_jobs_time_out_a_storm_is_unchecked(lab, system, monkeypatch):
    fill(lab, system, system.schema)
    claim_pages(system, 50_000)
    sent = record_reads(monkeypatch)
    remember_timeouts(monkeypatch, JOBS, URGENT_JOBS)
    report = lab.diagnose()
    assert "retry-storm" in rules(gaps(report)) - rules(report["findings"])
    assert {JOBS, URGENT_JOBS}.isdisjoint(query.purpose for query in sent)


@systems(among=WAYS_OF_READING)
def test_a_timeout_on_a_small_table_is_not_held_against_it(lab, system, monkeypatch):
    fill(lab, system, system.schema)
    remember_timeouts(monkeypatch, system.largest_read, CLOSER_LOOK, URGENT_JOBS)
    assert lab.diagnose()["complete"]

    def answer(request):
        body = json.loads(request.body)
        if "by_text" in body["query"] or "restarted_jobs" in body["query"]:
            return 504, {}, json.dumps({"error": "timeout"})
        return 200, {}, json.dumps({"rows": rows(body["query"], body["params"])})

    with postgres_js(lab) as rows, stand_in(answer) as (url, received):
        report = call_tool(over(url, **lab.settings), "diagnose")
    assert (
        system.storm_rule in rules(gaps(report)),
        report["status"] != "healthy",
        len(received) <= MOST_REQUESTS,
    ) == (True,) * 3


@systems(rule="retention-window", among=WAYS_OF_READING)
def test_facts_that_move_slowly_are_read_again_only_from_a_small_table(system, monkeypatch):
    as_one_service(monkeypatch)
    system.shift(system.fail("mail", 5), "3 days")
    seen(system, "retention-window mail")
    system.shift(system.fail("mail", 1), "3 days")
    [small] = seen(system, "retention-window mail")
    system.shift(system.fail("mail", 1), "3 days")
    system.fail("mail", 2)
    claim_pages(system, 5000)
    [large] = seen(system, "retention-window mail")
    assert [evidence(each, "failedBeforeWindow", "failedInWindow") for each in (small, large)] == [(6, 0), (6, 2)]


@systems(rule="schema-drift", but=["cortex"])
def test_a_running_service_sees_drift_at_once(system, monkeypatch):
    as_one_service(monkeypatch)
    system.add("mail")
    claim_pages(system, 5000)
    assert seen(system) == []
    system.sql(f"DROP INDEX {system.index}")
    seen(system, "schema-drift")


@systems(rule="dead-queue")
def test_a_running_service_sees_at_once_that_a_dead_queue_is_gone(system, monkeypatch):
    as_one_service(monkeypatch)
    system.add("fax", 0)
    system.sql("UPDATE queue SET created_on = now() - interval '90 days'")
    claim_pages(system, 5000)
    [dead] = seen(system, "dead-queue fax")
    assert dead["proof"] == [{"jobs": 0}]
    system.paste(dead)
    assert seen(system) == []


@systems("completions", rule="queue-not-draining", among=WAYS_OF_READING)
def test_a_running_service_looks_closer_at_the_queues_that_are_behind_now(system, monkeypatch):
    as_one_service(monkeypatch)
    claim_pages(system, 5000)
    system.shift(system.add("first"), "2h")
    for _ in range(2):
        seen(system, "queue-not-draining first")
    system.work("first")
    system.add("second", 2)
    system.backdate("second", "2h")
    seen(system, "queue-not-draining second")


@systems(among=["oban"])
def test_a_bug_in_reading_one_fact_costs_only_the_rules_that_need_it(lab, system, monkeypatch):
    fill(lab, system, system.schema)
    monkeypatch.setattr(running, "cohort_of", lambda row: row["no such column"])
    report = lab.diagnose()
    assert (report["complete"], "retry-storm" in rules(report["findings"])) == (False, True)
    assert "KeyError" in next(entry["reason"] for entry in gaps(report) if entry["rule"] == "stuck-jobs")
