"""Jobs that fail, in every system that claims the rule."""

from tests.conformance.checks import WAYS_OF_READING, evidence, proof, proves, seen, systems, texts


@systems(rule="retry-storm")
def test_a_storm_is_counted_and_its_retry_runs_each_job_once(lab, system):
    has_errors, retrying = "errors" in system.abilities, 3 * ("backoff" in system.abilities)
    ids = system.fail("mail", 22)
    system.fail("mail", retrying, attempts=2)
    system.fail("mail", 2, "no such mailbox", task="" if has_errors else "shop.tasks.other")
    system.fail("few", 19, "disk is full")
    [storm] = seen(system, "retry-storm mail")
    kind, error = "rate_limit" if has_errors else "unknown", storm["evidence"]["dominantError"]
    assert evidence(storm, "failures", "stillRetrying", "errorClass") == (24 + retrying, retrying, kind)
    assert proof(storm, "error", "count") == [(error, 22), *[(error, 3)] * bool(retrying), ("(other or none)", 2)]

    system.paste(storm)
    system.add("mail", 0, attempts=1)
    [failed_again] = system.fail_due("mail")
    system.paste(storm)
    [trial] = system.work("mail")
    [sql] = [
        step["sql"].replace("LIMIT 1", "LIMIT 50") for step in storm["recovery"] if "LIMIT 1" in step.get("sql", "")
    ]
    lab.sql(sql)
    lab.sql(sql)
    assert texts([failed_again, trial, *system.work("mail")]) == texts(ids)
    lab.sql(sql)
    assert (system.work("mail"), system.states("mail")["failed"], system.states("few")) == ([], 3, {"failed": 19})


@systems("completions", rule="retry-storm")
def test_failures_among_many_more_successes_are_no_storm(system):
    system.shift(system.complete("busy", 1), "1h")
    # Close together, since a minute may turn at any time.
    system.add("busy", 60)
    system.shift(system.work("busy") + system.fail("busy", 20), "3 min")
    patient = {"stormPeakPerMinute": 10}
    assert seen(system, thresholds={**patient, "stormMinFailureShare": 0.3}) == []
    [storm] = seen(system, "retry-storm busy", thresholds=patient)
    assert storm["evidence"]["failureShare"] == 0.25


@systems(rule="retry-storm", among=[*WAYS_OF_READING, "bullmq"])
def test_a_huge_storm_is_counted_exactly_from_a_sample_of_its_errors(system):
    system.fail("mail", 10)
    system.multiply("mail", 2499)
    [storm] = seen(system, "retry-storm mail", statement_timeout_ms=60_000, deadline_seconds=120)
    assert evidence(storm, "failures", "dominantShare", "sharesAreEstimates") == (25_000, 1, True)


@systems("errors", rule="unknown-handler")
def test_jobs_that_no_worker_has_a_handler_for_are_named_and_only_they_are_retried(system):
    ids = system.fail("crm", 4, "No handler registered for invoice.v2")
    system.fail("crm", 1, "no such user")
    [unknown] = seen(system, "unknown-handler crm")
    assert (evidence(unknown, "jobs", "failedForGood"), proof(unknown, "count")) == ((4, 4), [(4,), (1,)])
    assert "invoice.v2" in unknown["evidence"]["error"]
    system.paste(unknown)
    system.paste(unknown)
    assert (texts(system.work("crm")), system.states("crm")["failed"]) == (texts(ids), 1)


@systems("rescues", rule="poison-job", but=["cortex"])
def test_a_job_that_kills_its_workers_is_parked(system):
    [poison], deployed = system.add("video", attempts=20), system.add("deployed", attempts=20)
    system.crash("deployed", 1)
    assert system.work("deployed") == deployed
    system.crash("video", 3)
    [finding] = seen(system, "poison-job video")
    assert evidence(finding, "mostStarts", "sampleJobIds") == (3, [str(poison)])
    assert [(str(job_id), starts) for job_id, starts in proof(finding, "id", "silent_starts")] == [(str(poison), 3)]
    system.paste(finding)
    system.paste(finding)
    assert (system.work("video"), seen(system), system.states("video").total()) == ([], [], 1)


@systems(rule="blocked-flow")
def test_a_job_that_waits_for_a_failed_one_runs_once_that_is_retried(system):
    parent, child = system.add_flow("orders", "parts")
    assert seen(system) == []
    system.fail_due("parts")
    system.fail("parts", 1)
    [blocked] = seen(system, "blocked-flow orders")
    assert evidence(blocked, "sampleJobIds", "children") == ([parent], [{"queue": "parts", "id": child}])
    assert proves(blocked, parent, "parts", "failed")
    system.paste(blocked)
    system.paste(blocked)
    assert (system.work("orders"), system.work("parts")) == ([], [child])
    system.settle_flows()
    assert (system.work("orders"), seen(system)) == ([parent], [])


# In pg-boss 10 a letter does not name its original.
@systems(rule="dead-letter-unattended", but=["pgboss-10.4.2"])
def test_dead_letters_are_sent_back_one_at_a_time(system):
    ids = system.dead_letter("pay", 3)
    [box] = seen(system, f"dead-letter-unattended pay{system.dead_letter_suffix}")
    assert evidence(box, "deadLetters", "errorClass") == (3, "rate_limit")
    assert proves(box, 3) or texts(row["msg_id"] for row in box["proof"]) == texts(ids)
    ran = []
    for expected in (1, 1, 1, 0):
        system.paste(box)
        ran += (now := system.work("pay"))
        assert len(now) == expected
    assert (texts(ran), seen(system)) == (texts(ids), [])
