"""Verdicts and recoveries on each revision of the Cortex bus, with its own sweep run after every recovery."""

from itertools import permutations, product

import psycopg
import pytest

from queue_doctor.backends.cortex import Cortex
from tests.support.lab import findings
from tests.support.servers import fresh_lab
from tests.systems import cortex
from tests.systems.cortex import abandon, found, on_its_last_attempt, rows, run

GIVING_UP = ("no longer wanted", "Or archive them all", "Archive the messages listed", "all that are looping")
HIDE_THE_SWEEP = """ALTER FUNCTION bus.recover_timeouts RENAME TO sweep;
    CREATE FUNCTION bus.recover_timeouts() RETURNS int LANGUAGE sql AS 'SELECT bus.sweep()'"""


def on(*revisions):
    return pytest.mark.parametrize("revision", revisions, indirect=True)


@pytest.fixture(scope="module")
def shared(server_url, node):
    with fresh_lab(server_url, node) as lab:
        yield lab


@pytest.fixture
def lab(shared):
    shared.sql("DROP SCHEMA IF EXISTS bus CASCADE")
    return shared


@pytest.fixture(params=["older", "newer"])
def revision(request):
    return request.param


@pytest.fixture
def bus(lab, revision):
    bus = cortex.install(lab, "fixture", "bus")
    if "newer" in revision:
        bus.upgrade()
    if "hidden" in revision:
        lab.sql(HIDE_THE_SWEEP)
    yield bus
    bus.connection.close()


def ids_in(lab, table="messages"):
    return {row["msg_id"] for row in lab.sql(f"SELECT msg_id::text FROM bus.{table}")}


def out_of_retries(bus, queue, error=None):
    """A pending message whose retries were used up by timeouts, after one failure if there is an error."""
    ids = bus.send(queue)
    if error:
        bus.fail(queue, error)
    bus.time_out(queue, 2 if error else 3)
    return ids


def rescue(lab, finding):
    """Pastes every step but those that give the work up, each twice."""
    for step in finding["recovery"]:
        if "sql" in step and not any(words in step["step"] for words in GIVING_UP):
            lab.sql(step["sql"])
            lab.sql(step["sql"])


@on("older", "newer", "hidden newer")
def test_the_preview_counts_what_the_sweep_deletes_and_the_next_step_keeps_it_all(lab, bus, revision):
    ids = []
    for queue, state, retries, age in product(("work", "work_dlq"), ("pending", "held", "late"), (1, 2, 3), (0, 2, 7)):
        home = f"{state}-{retries}-{age}-{len(ids)}-work"
        lab.sql("INSERT INTO bus.queues (name, is_dlq) VALUES (%s, false), (%s, true)", home, f"{home}_dlq")
        ids += bus.send(home + queue.removeprefix("work"))
        lab.sql(
            """UPDATE bus.messages SET retry_count = %s, enqueued_at = now() - %s * interval '1 hour', state = %s,
                                       timeout_at = now() + %s::interval WHERE msg_id = %s""",
            *(retries, age, "pending" if state == "pending" else "processing"),
            *({"held": "1 hour", "late": "-1 hour"}.get(state), ids[-1]),
        )
    finding = lab.call("diagnose", {"rule": "stuck-jobs", "limit": 1})["findings"][0]
    homes = {row["msg_id"]: row["queue_name"] for row in lab.sql("SELECT msg_id::text, queue_name FROM bus.messages")}
    listed = {row["queue_name"] for row in run(lab, finding, "what it would delete")}
    with bus.connection.transaction(force_rollback=True):
        bus.call("recover_timeouts")
        left = {row["queue_name"].removesuffix("_dlq") for row in bus.connection.execute("TABLE bus.messages")}
    assert listed == {queue for queue in homes.values() if queue.removesuffix("_dlq") not in left} != set()

    run(lab, finding, "more hours")
    bus.call("recover_timeouts")
    assert ids_in(lab) == set(ids)


@pytest.mark.parametrize("where", ["last attempt", "first attempt", "dead letter", "stranded"])
def test_a_message_that_is_forced_back_outlives_the_sweep_and_another_round_of_failures(lab, bus, where):
    if where == "dead letter":
        bus.dead_letter("work", "boom")
    ids = {
        "first attempt": lambda: abandon(bus, "work"),
        "dead letter": lambda: bus.take("work"),
    }.get(where, lambda: on_its_last_attempt(bus, "work"))()
    bus.backdate(ids, "7 hours")
    if where == "stranded":
        lab.sql("UPDATE bus.messages SET state = 'failed'")
        assert run(lab, found(lab, "schema-drift"), "force them back") == 1
    else:
        assert run(lab, found(lab, "stuck-jobs"), "force them all") == 1
    bus.call("recover_timeouts")
    assert rows(lab) == {("work", "pending"): 1}
    for _ in range(3):
        bus.fail("work", "boom")
    bus.call("recover_timeouts")
    assert ids_in(lab) == set(ids)


@on("older", "newer", "hidden older", "hidden newer")
def test_the_findings_of_one_report_in_any_order_deliver_each_message_once(lab, bus):
    ids = on_its_last_attempt(bus, "work") + out_of_retries(bus, "idle") + bus.dead_letter("mail", "boom", 2)
    bus.fail("mail", "boom")
    bus.backdate(ids, "7 hours")
    report = [each for each in lab.call("diagnose", {"limit": 20})["findings"] if each["rule"] != "queue-not-draining"]
    assert {"stuck-jobs", "poison-job", "dead-letter-unattended"} <= {each["rule"] for each in report}
    lab.sql(
        "CREATE TABLE bus.messages_before AS TABLE bus.messages; CREATE TABLE bus.queues_before AS TABLE bus.queues"
    )
    for order in permutations(report):
        lab.sql("""TRUNCATE bus.queues, bus.messages, bus.archives;
                   INSERT INTO bus.queues TABLE bus.queues_before;
                   INSERT INTO bus.messages TABLE bus.messages_before""")
        for finding in order:
            rescue(lab, finding)
        bus.call("recover_timeouts")
        delivered = []
        for _ in range(2):
            for queue in ("work", "idle", "mail"):
                while message := bus.call("read", queue):
                    delivered.append(message["msg_id"])
                    assert bus.call("archive", message["queue"], message["msg_id"], "consumer")
            for finding in order:
                rescue(lab, finding)
        assert sorted(delivered) == sorted(ids), [each["rule"] for each in order]


@on("older")
def test_mending_the_sweep_deletes_nothing_that_grew_old_while_it_failed(lab, bus):
    ids = on_its_last_attempt(bus, "work") + bus.dead_letter("mail", "boom", 2)
    bus.take("mail")
    bus.backdate(ids, "7 hours")
    run(lab, found(lab, "maintenance-stalled"), "Create its dead-letter queue")
    bus.call("recover_timeouts")
    assert ids_in(lab) == set(ids)


def test_putting_back_a_missing_sweep_deletes_nothing(lab, bus):
    ids = out_of_retries(bus, "work") + bus.dead_letter("mail", "boom")
    bus.backdate(ids, "7 hours")
    lab.sql("ALTER FUNCTION bus.recover_timeouts RENAME TO sweep")
    lab.follow(found(lab, "schema-drift"), None)
    bus.call("sweep")
    assert ids_in(lab) == set(ids)


def test_saving_dead_letters_neither_loses_nor_takes_away_one_that_a_consumer_holds(lab, bus):
    ids = bus.dead_letter("work", "boom", 2)
    bus.backdate(ids, "7 hours")
    finding = found(lab, "dead-letter-unattended")
    [held] = bus.take("work")
    run(lab, finding, "move them to archives")
    bus.call("recover_timeouts")
    assert (ids_in(lab), ids_in(lab, "archives")) == ({held}, set(ids) - {held})


def test_poison_that_a_mended_consumer_has_taken_is_finished_once(lab, bus):
    [message] = bus.dead_letter("work", "boom")
    bus.fail("work", "boom")
    finding = found(lab, "poison-job")
    bus.take("work")
    assert run(lab, finding, "Instead of archiving") == 0
    assert bus.call("archive", "work_dlq", message, "consumer")
    assert bus.call("read", "work") is None


def test_a_message_that_was_finished_but_left_behind_by_a_race_is_not_run_again(lab, bus):
    ids = bus.dead_letter("mail", "boom") + abandon(bus, "work")
    bus.backdate(ids, "1 hour")
    lab.sql("INSERT INTO bus.archives SELECT *, now(), 'consumer' FROM bus.messages")
    before = rows(lab)
    for finding in lab.diagnose()["findings"]:
        rescue(lab, finding)
    assert rows(lab) == before


def test_a_retry_by_the_action_is_the_pasted_one_and_outlives_the_sweep(lab, bus):
    lab.allow_writes("bus", Cortex())
    bus.backdate(bus.dead_letter("work", "boom", 2), "7 hours")
    [finding] = findings(lab.act("diagnose"), "dead-letter-unattended")
    [trial] = [step for step in finding["recovery"] if "tool" in step]
    assert (lab.sql(trial["sql"]), lab.act(trial["tool"]["name"], **trial["tool"]["arguments"])["count"]) == (1, 1)
    bus.call("recover_timeouts")
    columns = "queue_name, state, retry_count, error, timeout_at, enqueued_at = visible_after"
    assert [row["count"] for row in lab.sql(f"SELECT count(*) FROM bus.messages GROUP BY {columns}")] == [2]


@on("newer", "hidden newer")
@pytest.mark.parametrize("error", [None, "boom"])
def test_the_sweep_moving_old_messages_is_no_sign_of_a_consumer(lab, bus, error):
    ids = out_of_retries(bus, "work", error)
    bus.backdate(ids, "2 hours")
    bus.backdate(bus.send("work", 21), "40 minutes")
    assert bus.call("recover_timeouts") == 1
    assert found(lab, "queue-not-draining")["evidence"]["due"] == 21


def test_a_consumer_that_fails_old_messages_is_still_seen_to_be_reading(lab, bus):
    bus.backdate(bus.send("work", 5), "2 hours")
    for _ in range(6):
        bus.fail("work", "boom")
    assert [each["evidence"]["kind"] for each in findings(lab.diagnose(), "queue-not-draining")] == ["behind"]


@on("older", "newer", "hidden older", "hidden newer")
def test_a_missing_dead_letter_queue_is_critical_only_where_the_sweep_is_known_to_fail(lab, bus, revision):
    bus.backdate(on_its_last_attempt(bus, "work"), "630 seconds")
    severities = [each["severity"] for each in findings(lab.diagnose(), "maintenance-stalled")]
    assert severities == {"older": ["critical"], "newer": []}.get(revision, ["info"])
    if "older" in revision:
        with pytest.raises(psycopg.errors.ForeignKeyViolation):
            bus.call("recover_timeouts")
    else:
        assert bus.call("recover_timeouts") == 1
