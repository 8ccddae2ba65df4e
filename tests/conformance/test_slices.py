"""The part of a queue's work that holds its failures, in every system with job rows."""

import json
from types import SimpleNamespace

import pytest

from queue_doctor.model.errors import BadArgumentError, UnsupportedError
from tests.conformance.checks import systems, texts
from tests.conformance.kept_system import system as system

# PgQueuer's payloads are bytes, and are deleted with the jobs that succeed.
every_system = systems(rule="retry-storm", needs_job_rows=True, but=["pgboss-12.27.0", "elixir", "pgqueuer"])
one_system = pytest.mark.parametrize("system", ["pgboss"], indirect=True)
# Its column is json, which takes text that jsonb refuses.
plain_json = pytest.mark.parametrize("system", ["graphile"], indirect=True)
SHOP = {"sliceBy": "payload.shop", "sliceValue": "shop-77"}
AWKWARD = 'o\'brien "&" \\ $1 %s;\n-- é'


@pytest.fixture
def mail(system):
    """One storm serves every test, each of which gives its jobs other payloads."""
    if not hasattr(system, "storm"):
        system.storm = add_storm(system, "mail")
    return system.storm


def add_storm(system, queue):
    # Where successes are deleted, the jobs that are yet to be tried stand in for them.
    sound = system.complete(queue, 12) if "completions" in system.abilities else system.add(queue, 12, delay=86_400)
    failed = system.fail(queue, 22)
    return SimpleNamespace(tenant=failed[:20], strays=failed[20:], sound=sound)


def give(system, jobs, tenant, others):
    system.set_payload(jobs.tenant, json.dumps(tenant))
    system.set_payload(jobs.strays + jobs.sound, json.dumps(others))


def storm_in(system, queue="mail", **settings):
    """The finding, and the whole answer as text."""
    report = system.lab.call("diagnose", {"queue": queue}, **settings)
    assert report["complete"], report["summary"]
    [storm] = [each for each in report["findings"] if each["rule"] == "retry-storm"]
    return storm, json.dumps(report)


def listed(system, tool, arguments, queue="mail"):
    answer = system.lab.call(tool, {"limit": 50, "queue": queue, **arguments})
    assert answer["complete"], answer["unchecked"]
    return texts(job["id"] for job in answer["jobs"])


def filter_of(finding):
    return {"sliceBy": finding["evidence"]["slice"]["by"], "sliceValue": finding["evidence"]["slice"]["value"]}


@every_system
def test_a_tenant_is_named_and_both_listings_keep_to_it(system, mail):
    give(system, mail, {"shop": "shop-77", "plan": "pro"}, {"shop": "shop-2", "plan": "pro"})
    storm, _ = storm_in(system)
    assert "20 of 22 have shop = shop-77, against 0% of the other jobs." in storm["summary"]
    shares = {"share": 0.91, "shareOfSoundJobs": 0}
    assert storm["evidence"]["slice"] == {"by": "payload.shop", "value": "shop-77", **shares}
    assert listed(system, "failed_jobs", SHOP) == listed(system, "list_jobs", SHOP) == texts(mail.tenant)


@every_system
def test_an_awkward_field_stays_text_and_the_retry_keeps_to_it(system):
    jobs = add_storm(system, "orders")
    give(system, jobs, {AWKWARD: AWKWARD, "path": "C:\\u0000"}, {AWKWARD: "other", "path": "C:\\u0000"})
    for job, payload in zip(jobs.sound, ("[1]", '"text"', "7", "null"), strict=False):
        system.set_payload([job], payload)
    storm, _ = storm_in(system, "orders")
    assert (storm["summary"].isprintable(), filter_of(storm)["sliceBy"].isprintable()) == (True, True)
    for arguments in (filter_of(storm), {"sliceBy": f"payload.{AWKWARD}", "sliceValue": AWKWARD}):
        assert listed(system, "list_jobs", arguments, "orders") == texts(jobs.tenant)
    # The action cannot keep to a slice, and would take the strays too.
    assert "retry_all_failed" not in json.dumps(storm)
    for _ in range(2):
        system.lab.sql(system.retry_of(storm))
    assert (texts(system.work("orders")), system.states("orders")["failed"]) == (texts(jobs.tenant), 2)


@every_system
def test_an_address_is_masked_and_left_out_of_the_retry(system, mail):
    give(system, mail, {"to": "ada.lovelace@example.com"}, {"to": "someone.else@example.org"})
    storm, answer = storm_in(system)
    assert (storm["evidence"]["slice"]["by"], "lovelace" in answer) == ("payload.to", False)
    assert "'to'" not in system.retry_of(storm)


@one_system
@pytest.mark.parametrize(
    "payload",
    [{"apiToken": "hunter2"}, {"password": 12345678}, {"url": "https://a:hunter2@db/x"}, {"hunter2@example.com": "x"}],
    ids=["name", "number", "inside", "as a name"],
)
def test_a_secret_is_masked_and_a_filter_by_the_mask_is_refused(system, mail, payload):
    give(system, mail, payload, {})
    storm, answer = storm_in(system)
    assert ("hunter2" in answer, "12345678" in answer, "20 of 22 have" in storm["summary"]) == (False, False, True)
    with pytest.raises(BadArgumentError, match="masked"):
        system.lab.call("failed_jobs", filter_of(storm))


@every_system
def test_hidden_payloads_are_neither_read_nor_filtered_by(system, mail, monkeypatch):
    give(system, mail, {"shop": "shop-77"}, {"shop": "shop-2"})
    read = []
    monkeypatch.setattr("queue_doctor.backends.reader.slices._values", lambda row: read.append(row) or ())
    storm, answer = storm_in(system, payloads="hidden")
    assert ("slice" in storm["evidence"], "shop-77" in answer + str(read)) == (False, False)
    for tool in ("failed_jobs", "list_jobs"):
        with pytest.raises(BadArgumentError, match="QUEUE_DOCTOR_PAYLOADS is hidden"):
            system.lab.call(tool, SHOP, payloads="hidden")


@every_system
def test_failures_that_are_spread_like_the_successes_have_no_slice(system, mail):
    jobs = mail.tenant + mail.strays + mail.sound
    system.set_payload(jobs, '{"shop": "shop-77"}')
    system.set_payload(jobs[::8], '{"shop": "shop-2"}')
    storm, answer = storm_in(system)
    assert ("slice" in storm["evidence"], "shop-77" in answer) == (False, False)


@one_system
@pytest.mark.parametrize("value", [77, 1.5, True, "", " shop  77 ", "C:\\new"])
def test_the_value_in_the_evidence_finds_the_jobs_again(system, mail, value):
    give(system, mail, {"shop": value}, {"shop": None})
    storm, _ = storm_in(system)
    assert listed(system, "failed_jobs", filter_of(storm)) == texts(mail.tenant)


@plain_json
@pytest.mark.parametrize("odd", ["a\0b", "cut \ud83d"], ids=["NUL", "half an emoji"])
def test_text_that_postgres_cannot_decode_fails_no_read_and_hides_no_job(system, mail, odd):
    give(system, mail, {"shop": "shop-77", "note": odd, "whole": "\\ud83d 😀"}, {"shop": "shop-2", "note": odd})
    storm, _ = storm_in(system)
    assert (filter_of(storm), listed(system, "failed_jobs", SHOP)) == (SHOP, texts(mail.tenant))

    give(system, mail, {"shop": odd, odd: "x"}, {"shop": "shop-2"})
    storm, _ = storm_in(system)
    assert "slice" not in storm["evidence"]


@one_system
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sliceBy": "task"}, "Give both sliceBy and sliceValue"),
        ({"sliceValue": "x"}, "Give both sliceBy and sliceValue"),
        ({"sliceBy": "shop", "sliceValue": "x"}, "must be task, worker, key, group, or payload. and the name"),
        ({"sliceBy": "payload.", "sliceValue": "x"}, "and the name of a field"),
        ({"sliceBy": "payload.a", "sliceValue": "a\0"}, "cannot contain a NUL"),
    ],
)
def test_a_bad_slice_is_refused_with_the_reason(system, arguments, message):
    for tool in ("failed_jobs", "list_jobs"):
        with pytest.raises(BadArgumentError, match=message):
            system.lab.call(tool, arguments)


@one_system
def test_a_trait_that_the_system_does_not_record_is_said_to_be_missing(system):
    with pytest.raises(UnsupportedError, match="cannot be told apart by task: it records none"):
        system.lab.call("list_jobs", {"sliceBy": "task", "sliceValue": "x"})
