import json

import pytest

from queue_doctor.model.callers import Caller
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.tools import TOOLS
from tests.support.commands import SQL_TOKEN, service
from tests.support.javascript_endpoint import MOST_REQUESTS, javascript_endpoint, over, steady
from tests.support.lab import call_tool, gaps, required_arguments

QUEUE = "mail/send"


def make_faults(lab):
    boss = lab.start()
    job_id = boss.fail_jobs(QUEUE, 30, "new Error(`HTTP 429; café 😀 request ${n}`)")[0]
    boss.complete_jobs(QUEUE, 5)
    boss.take_jobs("slow", 2)
    boss.schedule("slow", "0 0 1 1 *")
    lab.backdate("slow", "5 hours")
    lab.sql("UPDATE pgboss.schedule SET created_on = '2020-01-01'")
    return job_id


def every_answer(environment, job_id, tools=TOOLS):
    return {
        tool.name: steady(call_tool(environment, tool.name, required_arguments(tool, QUEUE, job_id)))
        for tool in tools
        if tool.name not in ("get_job_logs", "get_flow", "get_queue_metrics")
    }


def test_every_tool_answers_alike_through_a_javascript_endpoint(each_lab):
    job_id = make_faults(each_lab)
    with javascript_endpoint(each_lab) as (url, received):
        assert call_tool(over(url), "diagnose")["findings"]
        assert len(received) <= MOST_REQUESTS
        assert every_answer(over(url), job_id) == every_answer(each_lab.environment(), job_id)
        assert call_tool(over(url), "failed_jobs", {"queue": QUEUE})["total"] == 30
        assert not any(text in json.loads(request.body)["query"] for request in received for text in (QUEUE, job_id))
        assert (
            "endpoint's own statement timeout" in call_tool(over(url), "server_info")["databases"][0]["limitations"][0]
        )


def test_every_tool_answers_alike_through_our_own_endpoint(lab):
    job_id = make_faults(lab)
    # All of the tools at once need more requests than the endpoint takes in a minute.
    for tools in (TOOLS[::2], TOOLS[1::2]):
        with service(lab.environment(sql_token=SQL_TOKEN)) as running:
            through = every_answer(over(f"{running.url}/api/admin/sql"), job_id, tools)
        assert through == every_answer(lab.environment(), job_id, tools)


def test_more_queues_than_its_row_and_parameter_limits(lab):
    boss = lab.start()
    boss.js("for (let n = 0; n < 1200; n++) await boss.createQueue(`tenant/queue-${n}`)")
    boss.fail_jobs("tenant/zzz", 25)
    tenant = Caller(scope=QueuePatterns(("tenant/*",)))
    with javascript_endpoint(lab) as (url, _):
        assert call_tool(over(url), "diagnose")["summary"] == "1 warning in 1,201 queues."
        assert call_tool(over(url), "failed_jobs", caller=tenant)["total"] == 25


@pytest.mark.parametrize(
    "statement", ["REVOKE SELECT ON pgboss.job FROM {}", "ALTER TABLE pgboss.job ENABLE ROW LEVEL SECURITY"]
)
def test_a_blind_role_is_denied_here_too(lab, statement):
    lab.start().fail_jobs(QUEUE, 25)
    lab.sql(statement.format(lab.role))
    with javascript_endpoint(lab) as (url, _):
        report = call_tool(over(url), "diagnose")
    assert (report["status"], {entry["cause"] for entry in gaps(report)}) == ("unknown", {"denied"})
