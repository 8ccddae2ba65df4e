"""A deliberate pause is one note, and the moment after it is no alarm."""

from tests.systems import bullmq_lab
from tests.systems.bullmq import HOUR

installed, bull, lab = bullmq_lab.installed, bullmq_lab.bull, bullmq_lab.lab

MINUTE = HOUR // 60


def verdicts(lab):
    return [(each["rule"], each["severity"]) for each in lab.diagnose()["findings"]]


def scheduled(bull):
    bull.on("sync", f"queue.upsertJobScheduler('tick', {{ every: {5 * MINUTE} }}).then(() => null)")
    bull.work("sync", 1)


def let_pass(bull, minutes):
    bull.backdate("sync", minutes * MINUTE)
    bull.lab.sql("UPDATE bullmq.scheduler SET next_run_ms = next_run_ms - %s", minutes * MINUTE)


def test_a_paused_queue_with_a_scheduler_is_one_note(lab, bull):
    scheduled(bull)
    bull.on("sync", "queue.pause()")
    let_pass(bull, 40)
    pause = bullmq_lab.only(lab, "queue-not-draining")
    assert (pause["severity"], pause["evidence"]["kind"]) == ("info", "paused")


def test_a_tick_that_was_late_before_the_pause_is_still_missed(lab, bull):
    scheduled(bull)
    let_pass(bull, 40)
    bull.on("sync", "queue.pause()")
    assert ("missed-schedule", "warning") in verdicts(lab)


def test_a_resumed_queue_has_two_minutes_to_start_moving(lab, bull):
    scheduled(bull)
    bull.on("sync", "queue.pause()")
    bull.add("sync", 5)
    let_pass(bull, 40)
    bull.on("sync", "queue.resume()")
    let_pass(bull, 1)
    assert verdicts(lab) == []
    let_pass(bull, 2)
    assert {"queue-not-draining", "missed-schedule"} == {rule for rule, _ in verdicts(lab)}
