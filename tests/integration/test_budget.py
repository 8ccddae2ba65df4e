"""Callers who are past the database's budget."""

import asyncio
import math
from datetime import UTC, datetime, timedelta

import pytest
from fastapi.testclient import TestClient

from queue_doctor.api.app import create_app
from queue_doctor.diagnosis import budget
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.callers import PERMISSIONS, Caller
from queue_doctor.model.errors import ForbiddenError, OverBudgetError, UnreachableError
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.model.snapshot import DEFAULT_WINDOW
from queue_doctor.settings.load import load_settings
from queue_doctor.tools import TOOLS, call_by_name
from queue_doctor.tools.tool import Context
from tests.support.commands import AUTHORIZED, TOKEN
from tests.support.lab import eventually, required_arguments
from tests.support.servers import fresh_lab

OPERATOR = Caller("operator", PERMISSIONS)


@pytest.fixture(scope="module")
def lab(server_url, node):
    with fresh_lab(server_url, node) as lab:
        boss = lab.start()
        boss.fail_jobs("payroll", 120)
        lab.job_id = boss.fail_jobs("mail", 25)[0]
        lab.allow_writes()
        yield lab


@pytest.fixture(autouse=True)
def no_refill(monkeypatch):
    monkeypatch.setattr(budget, "SHARE_OF_A_CORE", 1e-6)


class Desk:
    def __init__(self, runner, doctor):
        self.run, self.doctor, self.reads = runner.run, doctor, []
        doctor.observe_read = lambda *read: self.reads.append(read)

    def call(self, name, caller=OPERATOR, **arguments):
        return self.run(call_by_name(Context(self.doctor, caller), name, arguments))

    def spend(self, seconds=math.inf):
        self.doctor.budgets["default"].charge(seconds)
        self.reads.clear()


@pytest.fixture
def desk(lab):
    with asyncio.Runner() as runner:
        doctor = Doctor(load_settings(lab.environment()))
        yield Desk(runner, doctor)
        runner.run(doctor.__aexit__())


def test_the_last_report_is_given_with_its_age_and_within_the_callers_scope(desk):
    fresh = desk.call("diagnose")
    assert (fresh.age_seconds, "ageSeconds" in fresh.model_dump()) == (None, False)
    desk.spend()
    reused = desk.call("diagnose")
    assert (reused.findings, reused.status, reused.checked_at) == (fresh.findings, "critical", fresh.checked_at)
    assert reused.age_seconds >= 1
    assert reused.summary.startswith("NOT FRESH: this report is ")
    assert fresh.summary in reused.summary
    for narrow in (
        desk.call("diagnose", Caller("mail-team", scope=QueuePatterns(("mail",)))),
        desk.call("diagnose", queue="mail", rule="retry-storm"),
    ):
        assert (narrow.status, "payroll" in narrow.model_dump_json()) == ("warning", False)
    with pytest.raises(ForbiddenError):
        desk.call("diagnose", Caller("retrier", ("retry",)))
    assert desk.reads == []


def test_no_other_window_source_or_tool_gets_a_read_or_a_borrowed_report(desk, lab):
    desk.call("diagnose")
    desk.spend()
    others = [tool for tool in TOOLS if tool.name not in ("diagnose", "get_permissions")]
    calls = [(tool.name, required_arguments(tool, "mail", lab.job_id)) for tool in others]
    for name, arguments in [*calls, ("diagnose", {"windowHours": 23.9}), ("diagnose", {"source": "pgboss"})]:
        with pytest.raises(OverBudgetError, match="Ask again in"):
            desk.call(name, Caller(name), **arguments)
    assert desk.call("get_permissions").name == "operator"
    assert desk.reads == []


def test_actions_and_the_refresh_go_ahead_and_the_refresh_renews_the_last_report(desk):
    desk.spend()
    assert desk.call("retry_all_failed", queue="mail", dryRun=True).count == 25
    refreshed = desk.run(desk.doctor.examine(DEFAULT_WINDOW, in_background=True))
    assert desk.call("diagnose").checked_at == refreshed.now


def test_a_poller_leaves_the_reserve_to_others_and_to_whoever_has_just_acted(desk, lab):
    desk.call("diagnose")
    desk.doctor.budgets.clear()
    desk.spend(budget.BURST_SECONDS - budget.RESERVE_SECONDS + 0.01)
    assert desk.call("diagnose").age_seconds
    assert desk.call("diagnose", Caller("on-call")).age_seconds is None
    desk.call("retry_job", queue="mail", jobId=lab.job_id, dryRun=True)
    assert desk.call("diagnose").age_seconds is None


def test_a_reused_report_follows_the_silences_and_not_past_other_changes(desk, lab, tmp_path):
    def configure(text):
        (tmp_path / "config.toml").write_text(text)
        desk.doctor.reconfigure(load_settings(lab.environment(config=tmp_path / "config.toml")))

    silence = '[[silences]]\nrule = "retry-storm"\nreason = "Known."\nuntil = '
    desk.call("diagnose")
    desk.spend()
    configure(silence + "2999-01-01")
    assert desk.call("diagnose").status == "healthy"
    configure(silence + (datetime.now(UTC) + timedelta(seconds=0.5)).isoformat())
    eventually(lambda: desk.call("diagnose").status == "critical")
    configure('[[thresholds]]\nqueues = ["*"]\nstormMinFailures = 5')
    with pytest.raises(OverBudgetError):
        desk.call("diagnose")


def test_a_report_is_not_reused_once_the_database_is_known_to_be_gone(desk, lab):
    desk.call("diagnose")
    lab.sql(f"ALTER ROLE {lab.role} NOLOGIN")
    try:
        lab.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", lab.role)
        eventually(lambda: not lab.sql("SELECT 1 FROM pg_stat_activity WHERE usename = %s", lab.role))
        with pytest.raises(UnreachableError):
            desk.call("diagnose")
    finally:
        lab.sql(f"ALTER ROLE {lab.role} LOGIN")
    desk.spend()
    with pytest.raises(OverBudgetError):
        desk.call("diagnose")


def test_real_reads_use_up_one_budget_for_rest_and_mcp(lab, monkeypatch):
    monkeypatch.setattr(budget, "BURST_SECONDS", 0.001)
    monkeypatch.setattr(budget, "RESERVE_SECONDS", 0)
    settings = load_settings(lab.environment(token=TOKEN))
    with TestClient(create_app(settings, lambda: settings, None), headers=AUTHORIZED) as client:
        eventually(lambda: "queue_doctor_findings{" in client.get("/metrics").text)
        assert client.get("/api/v1/diagnose").json()["ageSeconds"] >= 1
        refused = client.get("/api/v1/queues")
        assert (refused.status_code, refused.json()["code"]) == (429, "over-budget")
        assert int(refused.headers["Retry-After"]) > 0
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "diagnose", "arguments": {}}}
        answer = client.post("/mcp", json=call, headers={"Accept": "application/json, text/event-stream"}).json()
        assert answer["result"]["structuredContent"]["summary"].startswith("NOT FRESH")


def test_looking_at_job_after_job_is_not_polling(desk, lab):
    desk.call("diagnose")
    desk.doctor.budgets.clear()
    desk.spend(budget.BURST_SECONDS - budget.RESERVE_SECONDS + 0.01)
    for _ in range(20):
        desk.call("job_detail", queue="mail", jobId=lab.job_id)
    with pytest.raises(OverBudgetError):
        desk.call("job_detail", queue="mail", jobId=lab.job_id)
