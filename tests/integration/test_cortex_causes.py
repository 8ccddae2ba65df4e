"""Root causes on the Cortex bus, their healthy look-alikes, and the chains that they form."""

import json
import secrets

import pytest

from queue_doctor.model.callers import Caller
from queue_doctor.model.patterns import QueuePatterns
from tests.support.javascript_endpoint import javascript_endpoint, over
from tests.support.lab import call_tool
from tests.support.readings import remember
from tests.systems import cortex
from tests.systems.cortex import abandon, archive_long_ago, found, on_its_last_attempt


@pytest.fixture
def bus(lab):
    return cortex.install(lab, "fixture", "bus")


def serve(lab, arrivals, per_minute):
    """Leaves what a consumer would, after so many arrivals in each of the last minutes. It takes them in order."""
    archived, waiting, free_at = [], [], -len(arrivals)
    for minute, count in enumerate(arrivals, start=-len(arrivals)):
        for sent_at in (minute + number / count for number in range(count)):
            free_at = max(free_at, sent_at) + 1 / per_minute
            (archived if free_at < 0 else waiting).append([float(sent_at), free_at])
    times = """(SELECT now() + (item->>0)::float * interval '1 minute' AS sent,
                       now() + (item->>1)::float * interval '1 minute' AS done
                FROM json_array_elements(%s) AS item) AS times"""
    columns = "queue_name, body, enqueued_at, visible_after"
    lab.sql("INSERT INTO bus.queues (name) VALUES ('work')")
    lab.sql(f"INSERT INTO bus.messages ({columns}) SELECT 'work', '1', sent, sent FROM {times}", json.dumps(waiting))
    lab.sql(
        f"""INSERT INTO bus.archives ({columns}, archived_at, timeout_at)
            SELECT 'work', '1', sent, sent, done, done + interval '1 minute' FROM {times}""",
        json.dumps(archived),
    )


def story(report):
    """The rules of a report that holds one root, and its symptoms straight under it."""
    root, *symptoms = report["findings"]
    assert [each["causedBy"] for each in report["findings"]] == [[], *[[root["id"]]] * len(symptoms)]
    return [each["rule"] for each in report["findings"]]


def test_a_backlog_grows_when_arrivals_rise_past_the_consumers_pace(lab, bus):
    serve(lab, [8] * 90 + [30] * 30, per_minute=10)
    evidence = lab.only_finding("backlog-growing")["evidence"]
    assert (evidence["changed"], round(evidence["arrivedPerMinute"]), round(evidence["finishedPerMinute"])) == (
        "arrivals",
        30,
        10,
    )


@pytest.mark.parametrize(
    "arrivals",
    [[5] * 60 + [500] + [5] * 20, [200] + [10] * 90, [5] * 60 + [60] * 8],
    ids=["a bulk load", "a steady depth", "a burst"],
)
def test_a_backlog_that_is_not_losing_ground_for_long_is_not_growing(lab, bus, arrivals):
    serve(lab, arrivals, per_minute=10)
    assert lab.diagnose()["findings"] == []


def test_a_backlog_as_long_as_yesterdays_is_usual(lab, bus):
    serve(lab, [30] * 30, per_minute=10)
    lab.sql("""INSERT INTO bus.archives (queue_name, body, visible_after, archived_at, timeout_at)
               SELECT 'work', '1', now() - interval '25h', now() - interval '24h', now() - interval '23h'
               FROM generate_series(1, 600)""")
    assert lab.diagnose()["findings"] == []


def test_a_consumer_that_deletes_is_judged_by_two_readings_and_not_by_the_empty_archives(lab, bus, monkeypatch):
    serve(lab, [200] + [10] * 90, per_minute=10)
    lab.sql("TRUNCATE bus.archives")
    remember(lab, monkeypatch)
    lab.sql("DELETE FROM bus.messages WHERE msg_id IN (SELECT msg_id FROM bus.messages ORDER BY enqueued_at LIMIT 30)")
    assert lab.diagnose()["findings"] == []


def test_queues_have_not_stopped_together_while_another_is_served(lab, bus):
    bus.backdate(bus.send("one") + bus.send("two"), "1 hour")
    assert found(lab, "queue-not-draining")["queues"] == ["one", "two"]
    bus.send("served")
    bus.complete("served")
    assert sorted(each["queues"] for each in lab.diagnose()["findings"]) == [["one"], ["two"]]


def test_only_old_archives_are_leftovers_and_a_large_table_is_sampled(lab, bus):
    archive_long_ago(lab, "recent", 60_000, "29 days")
    archive_long_ago(lab, "few", 100, "1 year")
    assert lab.diagnose()["findings"] == []
    archive_long_ago(lab, "work", 70_000, "90 days")
    lab.sql("ANALYZE bus.archives")
    finding = lab.only_finding("table-growth")
    assert (finding["queues"], finding["severity"], finding["evidence"]["isEstimate"]) == (["work"], "info", True)
    assert (finding["evidence"]["jobs"], lab.verified_rows[0]["jobs"]) == (pytest.approx(70_000, rel=0.2), 70_000)


@pytest.mark.parametrize("body", [secrets.token_hex(300_000), "x" * 600_000], ids=["random", "compresses well"])
def test_large_bodies_are_found_once_they_are_a_habit(lab, bus, body):
    bus.send("ordinary", 20, "x" * 100_000)
    bus.send("work", 2, body)
    assert lab.diagnose()["findings"] == []
    bus.send("work", 8, body)
    finding = lab.only_finding("oversized-payload")
    assert (finding["severity"], finding["evidence"]["jobs"], finding["evidence"]["part"]) == ("warning", 10, "payload")
    assert lab.verified_rows[0]["unpacked_bytes"] == 600_002


def test_large_errors_are_found_in_dead_letters(lab, bus):
    bus.dead_letter("work", secrets.token_hex(300_000), 3)
    assert lab.only_finding("oversized-payload")["evidence"]["part"] == "error"


def test_missing_conveniences_rows_marked_completed_and_a_copy_of_the_tables_are_no_drift(lab, bus):
    bus.send("work")
    lab.sql("UPDATE bus.messages SET state = 'completed'; DROP FUNCTION bus.list_queues, bus.depth, bus.delete")
    assert lab.diagnose()["findings"] == []
    lab.sql("DROP FUNCTION bus.send, bus.read, bus.archive, bus.requeue, bus.recover_timeouts")
    assert lab.diagnose()["findings"] == []


def test_a_missing_read_function_is_why_nothing_drains(lab, bus):
    bus.backdate(bus.send("work", 3), "1 hour")
    lab.sql("DROP FUNCTION bus.read")
    report = lab.diagnose()
    assert story(report) == ["schema-drift", "queue-not-draining"]
    assert report["findings"][0]["story"] == "work is not draining, because the bus's function read() is missing."
    assert {"what": "read()", "found": 0} in lab.connect(lab.url).execute(report["findings"][0]["verify"]).fetchall()


def test_a_rate_limit_is_the_cause_of_its_dead_letters_and_of_no_others(lab, bus):
    bus.backdate(bus.dead_letter("work", "HTTP 429 Too Many Requests for {n}", 25), "20 minutes")
    report = lab.diagnose()
    assert story(report) == ["retry-storm", "dead-letter-unattended"]
    assert (
        report["findings"][0]["story"]
        == "dead letters are piling up in work_dlq, because work ran into an upstream rate limit."
    )
    bus.backdate(bus.dead_letter("other", "KeyError: 'to'", 3), "20 minutes")
    assert [each["causedBy"] for each in lab.diagnose()["findings"] if each["queues"] == ["other_dlq"]] == [[]]


def test_a_missing_dead_letter_queue_is_the_cause_of_what_got_stuck_since_the_last_recovery(lab, bus):
    bus.backdate(on_its_last_attempt(bus, "work"), "70 minutes")
    abandon(bus, "other", ago="64 minutes")
    assert story(lab.diagnose()) == ["maintenance-stalled", "stuck-jobs", "stuck-jobs"]
    abandon(bus, "earlier", ago="3 hours")
    assert [each["causedBy"] for each in lab.diagnose()["findings"] if each["queues"] == ["earlier"]] == [[]]


def test_a_token_for_another_queue_learns_that_recovery_is_broken_but_not_by_whom(lab, bus):
    [message] = on_its_last_attempt(bus, "merger-talks")
    bus.backdate([message], "1 hour")
    abandon(bus, "mine")
    report = call_tool(lab.environment(), "diagnose", caller=Caller(scope=QueuePatterns(("mine",))))
    assert story(report) == ["maintenance-stalled", "stuck-jobs"]
    [proof] = lab.connect(lab.url).execute(report["findings"][0]["verify"]).fetchall()
    assert (proof["messages_blocking_recovery"], bool(proof["blocked_since"])) == (1, True)
    assert not [secret for secret in ("merger", message) if secret in f"{report}{proof}"]


def test_every_read_together_fits_an_http_endpoint(lab, bus):
    serve(lab, [8] * 90 + [30] * 30, per_minute=10)
    bus.dead_letter("mail", "HTTP 429", 25)
    bus.send("large", 3, "x" * 600_000)
    archive_long_ago(lab, "work", 10, "90 days")
    with javascript_endpoint(lab) as (url, received):
        report = call_tool(over(url), "diagnose")
    assert (report["complete"], len(received)) == (True, 5)
    assert {each["rule"] for each in report["findings"]} == {"backlog-growing", "retry-storm", "oversized-payload"}
    assert [each["id"] for each in report["findings"]] == [each["id"] for each in lab.diagnose()["findings"]]
