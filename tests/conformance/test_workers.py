"""Workers that died, stopped or fell behind, in every system that claims the rule."""

from tests.conformance.checks import DRIVERS, evidence, proves, seen, systems, texts
from tests.support.readings import remember


@systems(rule="stuck-jobs", but=["pgmq"])
def test_a_dead_workers_jobs_are_stuck_and_released_once(system):
    system.add("slow", 2, attempts=5)
    ids = system.die_with("slow", 2, "3h")
    system.add("slow", 1, attempts=5)
    system.hold("slow", 1)
    [stuck] = seen(system, "stuck-jobs slow")
    assert (stuck["evidence"]["stuck"], texts(stuck["evidence"]["sampleJobIds"])) == (2, texts(ids))
    assert (stuck["evidence"]["basis"], stuck["severity"]) == system.stuck
    assert (texts(row["id"] for row in stuck["proof"][:2]), len(stuck["proof"])) == (texts(ids), 3)

    system.paste(stuck)
    system.paste(stuck)
    assert system.states("slow") == {"waiting": 2, "running": 1}
    taken = system.take("slow", 1)
    system.paste(stuck)
    assert texts(taken + system.work("slow")) == texts(ids)
    system.paste(stuck)
    assert (system.work("slow"), system.states("slow")["running"]) == ([], 2)


@systems(rule="queue-not-draining")
def test_a_stopped_queue_is_told_from_work_that_is_deferred_or_fresh(system):
    system.complete("stopped", 2)
    ids = system.add("stopped", 5)
    system.backdate("stopped", "2h")
    system.add("deferred", 5, delay=86_400)
    system.backdate("deferred", "2h")
    system.add("just-due", 5, delay=7200)
    system.backdate("just-due", "121 min")
    [stopped] = seen(system, "queue-not-draining stopped")
    assert (stopped["evidence"]["due"], stopped["evidence"]["oldestWaitSeconds"] // 600) == (5, 12)
    # With neither completions nor a cursor on record, nothing shows that the queue was ever served sooner.
    assert (stopped["severity"], proves(stopped, 5)) == (
        "critical" if system.abilities & {"completions", "cursors"} else "warning",
        True,
    )
    assert (system.work("stopped"), seen(system)) == (ids, [])


@systems("completions", "start_times", rule="queue-not-draining")
def test_a_queue_that_is_served_only_at_night_has_not_stopped(system):
    for hours, job_id in zip(range(20, 0, -1), system.add("nightly", 20), strict=True):
        system.shift([job_id], f"{hours} h")
    system.work("nightly")
    system.backdate("nightly", "5h")
    system.shift(system.add("nightly", 5), "4h")
    [note] = seen(system, "queue-not-draining nightly")
    assert (note["severity"], note["evidence"]["kind"]) == ("info", "usual")


@systems("completions", rule="backlog-growing")
def test_a_growing_backlog_is_told_from_one_that_is_worked_off(system):
    for queue in ("growing", "shrinking"):
        system.shift(system.complete(queue, 1), "2h")
        done = system.complete(queue, 15)
        for period, minutes in enumerate((12, 7, 2)):
            system.shift(done[period::3], f"{minutes} min")
    for minutes in (17, 12, 7, 2):
        system.shift(system.add("growing", 20), f"{minutes} min")
    system.shift(system.add("shrinking", 80), "17 min")
    [growing] = seen(system, "backlog-growing growing")
    assert evidence(growing, "due", "arrivedPerMinute", "finishedPerMinute") == (80, 5, 1)
    assert proves(growing, 80)


@systems(rule="backlog-growing", but=[name for name, driver in DRIVERS.items() if "completions" in driver.abilities])
def test_without_completions_a_growing_backlog_is_told_by_two_readings(lab, system, monkeypatch):
    behind = []
    for queue in ("growing", "shrinking"):
        system.complete(queue, 1)
        system.shift(system.add(queue, 5), "21 min")
        behind += system.add(queue, 60)
    system.shift(behind, "20 min")
    remember(lab, monkeypatch, minutes_ago=5)
    # Out of reach for a moment, since a worker takes all that is due.
    system.shift(behind, "-1 day")
    assert [len(system.work(queue)) for queue in ("growing", "shrinking")] == [5, 5]
    system.shift(behind, "1 day")
    system.add("growing", 30)
    [growing] = seen(system, "backlog-growing growing")
    assert (evidence(growing, "due", "growthPerMinute"), proves(growing, 90)) == ((90, 5), True)


@systems(rule="blocked-key", but=["bullmq"])
def test_a_key_behind_a_dead_worker_is_freed_in_order(system):
    system.add("alive", 3, lock="in-use")
    system.hold("alive", 1)
    ids = system.add("ledger", 3, lock="account", attempts=5)
    system.die_with("ledger", 1, "3h")
    stuck, key, backlog = seen(system, "stuck-jobs ledger", "blocked-key ledger", "queue-not-draining ledger")
    assert (key["causedBy"], backlog["causedBy"]) == ([stuck["id"]], [key["id"]])
    assert evidence(key, "key", "holderId", "waiting") == ("account", str(ids[0]), 2)
    assert proves(key, "account", 2)

    key["recovery"] = [step for step in key["recovery"] if step["risk"] != "destructive"]
    system.paste(key)
    system.paste(key)
    assert system.take("ledger", 1) == ids[:1]
    system.paste(key)
    assert system.states("ledger") == {"running": 1, "waiting": 2}


@systems(rule="maintenance-stalled", but=["cortex", "solid_queue"])
def test_a_sweep_that_has_stopped_is_reported_until_it_runs_again(lab, system):
    system.add("slow", attempts=5)
    system.die_with("slow", 1, "5h")
    system.stall_maintenance()
    sweep, stuck = seen(system, "maintenance-stalled", f"{system.stuck_rule} slow")
    assert (sweep["severity"], len(sweep["proof"]), any(sweep["proof"][0].values())) == (system.stuck[1], 1, True)
    # In a log it is the next consumer that takes over, and not the sweep.
    assert stuck["causedBy"] == [sweep["id"]] * ("rescues" in system.abilities and system.has_job_rows)
    system.resume_maintenance(sweep)
    assert lab.call("diagnose", {"rule": "maintenance-stalled"})["findings"] == []


@systems(rule="missed-schedule", but=["good_job"])
def test_a_schedule_that_never_fired_is_named(system):
    system.miss_schedule("report")
    [missed] = seen(system, "missed-schedule report")
    assert [each["state"] for each in missed["evidence"]["schedules"]] == ["never_fired"]
    assert proves(missed, "report")


@systems(rule="cron-pileup")
def test_piled_up_ticks_are_dropped_but_for_the_newest(lab, system):
    ticks = system.pile_up("sync")
    by_hand = system.add("sync", 3)
    system.shift(by_hand, "10 min")
    [pile] = lab.call("diagnose", {"rule": "cron-pileup"})["findings"]
    shown = lab.connect(lab.url).execute(pile["verify"]).fetchall()
    assert (pile["evidence"]["ticks"], [row["ticks"] for row in shown]) == (len(ticks), [len(ticks)])
    system.paste(pile)
    system.paste(pile)
    assert texts(system.work("sync")) == texts([ticks[-1], *by_hand])
