"""What is particular to River, on its fixture."""

import json

import pytest

from tests.conformance.checks import evidence, found, texts
from tests.support.servers import fresh_lab
from tests.systems.river import RiverFixture

HOLDS_ITS_KEY = "11110101"
"""The default: a job keeps others with its key out unless it is cancelled or discarded."""


@pytest.fixture(scope="module")
def installed(server_url, node):
    with fresh_lab(server_url, node) as lab:
        yield RiverFixture(lab, "public")


@pytest.fixture
def river(installed):
    installed.sql("TRUNCATE river_job, river_queue, river_leader")
    return installed


def counts(river, queue):
    [found_queue] = river.lab.call("queue_overview", {"queue": queue})["queues"]
    return {state: jobs for state, jobs in found_queue["counts"].items() if jobs}


def test_snoozed_pending_cancelled_and_duplicate_jobs_are_neither_failures_nor_a_backlog(river):
    changes = (
        """state = 'scheduled', metadata = '{"snoozes": 1}'""",
        """state = 'available', metadata = '{"snoozes": 1}', scheduled_at = now() + '4 s', attempted_at = now()""",
        "state = 'pending', scheduled_at = now() - interval '3 days'",
        "state = 'cancelled', finalized_at = now()",
        """state = 'discarded', finalized_at = now(), metadata = '{"unique_key_conflict": "scheduler_discarded"}'""",
    )
    ids = river.fail("poll", 25 * len(changes), attempts=5)
    for place, change in enumerate(changes):
        river.sql(f"UPDATE river_job SET {change} WHERE id = ANY (%s)", ids[place :: len(changes)])
    assert (found(river.lab), river.lab.call("failed_jobs")["total"]) == ([], 0)
    assert {"blocked": 25, "cancelled": 50}.items() <= counts(river, "poll").items()


def test_a_pause_is_named_and_the_printed_resume_tells_the_clients(river):
    ids = river.add("o'mail", 5)
    river.backdate("o'mail", "2h")
    river.serve("o'mail")
    river.sql("UPDATE river_queue SET paused_at = now() - interval '3 h'")
    [paused] = found(river.lab, "queue-not-draining o'mail")
    assert (paused["evidence"]["kind"], river.work("o'mail")) == ("paused", [])
    river.sql('LISTEN "public.river_control"')
    river.paste(paused)
    river.paste(paused)
    assert river.work("o'mail") == ids
    heard = [json.loads(each.payload) for each in river.connection.notifies(timeout=0)]
    assert heard == [{"action": "resume", "queue": "o'mail"}]


@pytest.mark.parametrize(("touched", "kind"), [("1 min", "stopped"), ("2 h", "no_consumer")])
def test_a_client_that_is_gone_is_told_from_one_that_takes_nothing(river, touched, kind):
    river.complete("mail", 2)
    river.add("mail", 5)
    river.backdate("mail", "2h")
    river.silence("mail", touched)
    [stopped] = found(river.lab, "queue-not-draining mail")
    assert stopped["evidence"]["kind"] == kind


def test_a_leader_that_resigned_is_missed_only_while_clients_work(river):
    river.add("later", 3, delay=60)
    river.backdate("later", "1h")
    river.elect()
    river.sql("UPDATE river_leader SET expires_at = now() - interval '10 s'")

    def sweeps():
        return river.lab.call("diagnose", {"rule": "maintenance-stalled"})["findings"]

    assert sweeps() == []
    river.sql("DELETE FROM river_leader")
    assert sweeps() == []
    river.complete("mail", 1)
    [leader] = sweeps()
    assert (leader["severity"], "has not run for at least" in leader["summary"]) == ("warning", True)


def test_a_retry_neither_breaks_a_unique_key_nor_repeats_a_later_job(river):
    older, twin, superseded, *others = river.fail("mail", 25)
    [newer] = river.add("mail", delay=86_400)
    for key, ids in {"a": [older, twin], "b": [superseded, newer]}.items():
        river.sql(
            f"UPDATE river_job SET unique_key = '{key}', unique_states = B'{HOLDS_ITS_KEY}' WHERE id = ANY (%s)", ids
        )
    [storm] = found(river.lab, "retry-storm mail")
    for _ in range(2):
        river.lab.sql(river.retry_of(storm))
    assert river.work("mail") == [twin, *others]


def test_a_stuck_job_that_someone_tried_to_cancel_is_not_run_again(river):
    cancelled, wanted = river.add("slow", 2)
    river.die_with("slow", 2, "3h")
    river.sql(
        "UPDATE river_job SET metadata = jsonb_build_object('cancel_attempted_at', now()) WHERE id = %s", cancelled
    )
    [stuck] = found(river.lab, "stuck-jobs slow")
    river.paste(stuck)
    assert (river.work("slow"), river.states("slow")) == ([wanted], {"completed": 1, "cancelled": 1})


def test_a_storm_is_dated_by_its_jobs_first_errors(river):
    ids = river.fail("mail", 30, attempts=25)
    river.shift(ids, "10 min")
    river.sql("UPDATE river_job SET scheduled_at = now()")
    river.fail_due("mail")
    [storm] = found(river.lab, "retry-storm mail")
    [since] = river.sql("SELECT %s::timestamptz < now() - interval '9 min' AS is_early", storm["since"])
    assert (evidence(storm, "failures", "stillRetrying"), since["is_early"]) == ((30, 30), True)


@pytest.mark.parametrize("minutes_apart", [0, 1])
def test_an_outage_is_still_reported_once_backoff_has_spread_its_retries(river, minutes_apart):
    river.shift(river.complete("mail", 30), "5 h")
    ids = river.fail("mail", 30, attempts=25)
    for _ in range(8):
        river.sql("UPDATE river_job SET scheduled_at = now() WHERE state = 'retryable'")
        river.shift(ids, "30 min")
        river.fail_due("mail")
    for place, job in enumerate(ids):
        river.shift([job], f"{place} min")
        river.move_times("river_job", "created_at", [job], f"{place * (minutes_apart - 1)} min")
    [failing] = found(river.lab, "failure-rate mail")
    assert (evidence(failing, "kind", "failures"), failing["ongoing"]) == (("nothing_succeeds", 30), True)


def test_a_kind_that_no_client_has_is_named(river):
    ids = river.fail("crm", 4, "job kind is not registered in the client's Workers bundle: sync_v2")
    [unknown] = found(river.lab, "unknown-handler crm")
    river.paste(unknown)
    assert ("sync_v2" in unknown["evidence"]["error"], texts(river.work("crm"))) == (True, texts(ids))


def test_the_job_table_alone_is_enough_and_the_leader_is_then_unchecked(river):
    river.fail("mail", 25)
    river.sql(f"REVOKE SELECT ON river_queue, river_leader, river_migration FROM {river.lab.role}")
    report = river.lab.diagnose()
    river.lab.grant("public", river.backend)
    assert [each["rule"] for each in report["findings"]] == ["retry-storm"]
    assert "maintenance-stalled" in {each["rule"] for each in report["unchecked"]}
