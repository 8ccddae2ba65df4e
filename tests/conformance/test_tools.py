"""What every tool must answer, in every version of every system. A missing capability is asserted, never skipped."""

import json
from types import SimpleNamespace

import pytest

from queue_doctor.backends import BACKENDS
from queue_doctor.model.callers import Caller
from queue_doctor.model.errors import BadArgumentError, NotFoundError, UnsupportedError
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.rules import RULES, find_rule
from queue_doctor.tools import TOOLS, find_tool
from tests.conformance.checks import DRIVERS, SYSTEMS
from tests.support.javascript_endpoint import MOST_REQUESTS, javascript_endpoint, over, steady
from tests.support.lab import call_tool, findings, required_arguments
from tests.support.servers import fresh_lab

SCHEMA = "work_queue"
MAIL_ERROR = {"class": "rate_limit", "phrase": "http 429"}
INSTALLATIONS = [(backend, version) for backend in BACKENDS for version in SYSTEMS[backend.name].VERSIONS]


@pytest.fixture(scope="module", params=INSTALLATIONS, ids=lambda param: f"{param[0].name}-{param[1]}")
def system(request, server_url, node):
    backend, version = request.param
    with fresh_lab(server_url, node) as lab:
        handle = SYSTEMS[backend.name].install(lab, version, SCHEMA)
        when_empty = lab.diagnose()
        job_id = SYSTEMS[backend.name].fill(lab, handle, SCHEMA)
        yield SimpleNamespace(
            backend=backend,
            lab=lab,
            job_id=job_id,
            is_latest=version == SYSTEMS[backend.name].VERSIONS[-1],
            when_empty=when_empty,
            report=lab.diagnose(),
            mail_error=getattr(SYSTEMS[backend.name], "MAIL_ERROR", MAIL_ERROR),
            lacks=getattr(SYSTEMS[backend.name], "RULES_LACKING", {}).get(version, set()),
        )


def arguments_for(system, tool):
    return required_arguments(tool, "mail", system.job_id or "1")


def completions(system):
    """Some systems delete the jobs that succeed, and a log has offsets in place of jobs."""
    return 3 if "completions" in DRIVERS[system.backend.name].abilities else None


def answer(system, name, **arguments):
    """None where the backend declares that it cannot serve the tool, once the tool has said so too."""
    if find_tool(name).is_served_by(system.backend):
        return system.lab.call(name, arguments)
    with pytest.raises(UnsupportedError):
        system.lab.call(name, arguments)
    return None


def test_it_is_found_by_shape_and_is_healthy_when_empty(system):
    assert (system.when_empty["status"], system.when_empty["findings"]) == ("healthy", [])
    info = system.lab.call("server_info")
    [source] = info["sources"]
    assert (source["name"].removesuffix(":jobs"), source["backend"], info["ready"]) == (
        SCHEMA,
        system.backend.name,
        True,
    )
    assert source["verified"] is (True if system.backend.verified_versions else None)
    assert info["databases"][0]["readOnly"]["transaction"]


@pytest.mark.parametrize(
    ("rule", "queue", "figure"),
    [
        ("retry-storm", "mail", {"failures": 30}),
        ("stuck-jobs", "slow", {"stuck": 2}),
        ("queue-not-draining", "idle", {"due": 5}),
    ],
)
def test_a_fault_is_found_or_the_gap_is_declared(system, rule, queue, figure):
    found = [finding for finding in findings(system.report, rule) if finding["queues"] == [queue]]
    if find_rule(rule).is_served_by(system.backend.sections):
        assert figure.items() <= found[0]["evidence"].items()
    else:
        [entry] = system.lab.call("diagnose", {"rule": rule})["unchecked"]
        assert (found, entry["rule"], entry["cause"]) == ([], rule, "unsupported")


def test_exactly_the_rules_without_their_facts_are_unsupported(system):
    unsupported = {entry["rule"] for entry in system.report["unchecked"] if entry["cause"] == "unsupported"}
    declared = {rule.name for rule in RULES if not rule.is_served_by(system.backend.sections)}
    # Flows came to pg-boss in 12, and a spool can be seen only with a setting.
    assert unsupported <= declared | {"blocked-flow", "spool-degraded"} | system.lacks
    assert system.lacks <= unsupported
    assert all(entry.get("applies", True) for entry in system.report["unchecked"])
    for rule in sorted(declared - unsupported)[:1]:
        [entry] = system.lab.call("diagnose", {"rule": rule})["unchecked"]
        assert (entry["cause"], entry["applies"]) == ("unsupported", False)
    assert system.report["complete"]


def test_nothing_is_said_of_the_healthy_queue_and_every_proof_runs_as_the_role(system):
    assert "calm" not in json.dumps(system.report)
    reader = system.lab.connect(system.lab.url)
    assert all(reader.execute(finding["verify"]).fetchall() for finding in system.report["findings"])


def test_the_overview_agrees_with_the_scene(system):
    queues = {queue["queue"]: queue for queue in answer(system, "queue_overview")["queues"]}
    assert (queues["idle"]["counts"]["waiting"], queues["idle"]["oldestWaitSeconds"] // 3600) == (5, 2)
    assert queues["calm"]["counts"]["completed"] == completions(system)
    assert queues["slow"]["stuck"] == (None if system.backend.name == "queen" else 2)


def test_failed_and_stuck_jobs_are_listed(system):
    if failed := answer(system, "failed_jobs", limit=4):
        assert (failed["total"], len(failed["jobs"])) == (30, 4)
        assert failed["jobs"][0]["errorClass"] == system.mail_error["class"]
        assert [error["count"] for error in failed["errors"]] == [30]
    if stuck := answer(system, "stuck_jobs"):
        assert [job["queue"] for job in stuck["jobs"]] == ["slow", "slow"]


def test_a_job_is_shown_or_said_to_be_missing(system):
    if detail := answer(system, "job_detail", jobId=system.job_id or "1"):
        assert (detail["id"], detail["errorClass"]) == (system.job_id, system.mail_error.get("class"))
        assert "hidden" in system.lab.call("job_detail", {"jobId": system.job_id}, payloads="hidden")["payload"]
        for missing in ("987654321", "9" * 30, "x'; --"):
            with pytest.raises(NotFoundError):
                system.lab.call("job_detail", {"jobId": missing})


def test_pages_of_jobs_are_full_and_filtered_in_the_database(system):
    mail = {"state": "failed", "reasonFilter": system.mail_error["phrase"]} if system.mail_error else {"queue": "mail"}
    if first := answer(system, "list_jobs", **mail, limit=20):
        second = answer(system, "list_jobs", **mail, offset=first["nextOffset"], limit=10)
        assert (len({job["id"] for job in first["jobs"] + second["jobs"]}), second["nextOffset"]) == (30, None)
        assert answer(system, "list_jobs", reasonFilter="%")["jobs"] == []
        assert len(answer(system, "list_jobs", queue="idle", state="waiting")["jobs"]) == 5
        assert len(answer(system, "list_jobs", queue="calm", state="delayed")["jobs"]) == 1
        with pytest.raises(BadArgumentError, match="state"):
            system.lab.call("list_jobs", {"state": "wating"})


def test_throughput_is_counted_or_null(system):
    metrics = answer(system, "get_queue_metrics", queue="calm")
    assert metrics["completed"] == completions(system)
    assert (metrics["completed"] is None) == all(bucket["completed"] is None for bucket in metrics["buckets"])


def test_every_tool_answers_alike_over_http_within_the_stated_requests(system):
    def answers(environment):
        def attempt(tool):
            try:
                return steady(call_tool(environment, tool.name, arguments_for(system, tool)))
            except UnsupportedError as error:
                return str(error)

        # These two only repeat a diagnosis, and the reads of schedule_status.
        return {tool.name: attempt(tool) for tool in TOOLS if tool.name not in ("timeline", "missed_schedules")}

    with javascript_endpoint(system.lab) as (url, received):
        assert call_tool(over(url, **system.lab.settings), "diagnose")["complete"]
        assert len(received) <= MOST_REQUESTS
        if system.is_latest:
            assert answers(over(url, **system.lab.settings)) == answers(system.lab.environment())


def test_a_scoped_token_learns_nothing_of_other_queues(system):
    caller = Caller(scope=QueuePatterns(("slow",)))
    for tool in TOOLS:
        if tool.is_served_by(system.backend) and not arguments_for(system, tool):
            shown = json.dumps(call_tool(system.lab.environment(), tool.name, caller=caller))
            assert '"mail' not in shown, tool.name
            assert '"idle"' not in shown, tool.name


def test_a_role_without_grants_sees_unknown_and_never_healthy(system):
    system.lab.sql(f"REVOKE SELECT ON ALL TABLES IN SCHEMA {SCHEMA} FROM {system.lab.role}")
    try:
        report = system.lab.diagnose()
    finally:
        system.lab.grant(SCHEMA, system.backend)
    assert (report["status"], report["findings"]) == ("unknown", [])
    assert "queue-doctor grants" in report["summary"]
