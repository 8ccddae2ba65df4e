"""No text in a job can fail a read, in any encoding of the database."""

import pytest

from queue_doctor.backends import BACKENDS
from queue_doctor.rules import find_rule
from queue_doctor.tools import TOOLS
from tests.conformance.test_tools import SCHEMA, SYSTEMS
from tests.support.javascript_endpoint import javascript_endpoint, over
from tests.support.lab import call_tool, findings, required_arguments
from tests.support.servers import fresh_lab

# As SQL: long text that a cut by bytes would split, bytes that are no UTF-8, and what regular expressions trip over.
AWKWARD = {
    "SQL_ASCII": "'x' || repeat(convert_from('\\xe38182', 'SQL_ASCII'), 5000) || convert_from('\\xe9ff', 'SQL_ASCII')",
    "LATIN1": "repeat(chr(233), 5000)",
    "UTF8": "repeat(chr(128512) || chr(1) || '\\u0000 ((([', 2000)",
}
ERRORS = {
    "pgboss": "job SET output = jsonb_build_object('message', {0}), data = to_jsonb({0}) WHERE id::text = %s",
    "graphile": "_private_jobs SET last_error = {0}, payload = to_json({0}) WHERE id::text = %s",
    "bullmq": "job SET failed_reason = {0}, data = to_jsonb({0}) WHERE queue = 'mail' AND id = %s",
    "cortex": "messages SET error = {0}, body = to_jsonb({0}) WHERE msg_id::text = %s",
    "queen": "log_dlq SET error = {0} WHERE ctid = (SELECT min(ctid) FROM work_queue.log_dlq) AND %s <> ''",
    "procrastinate": "procrastinate_jobs SET lock = left({0}, 100), args = jsonb_build_object('text', {0}) "
    "WHERE id::text = %s",
    "oban": "oban_jobs SET errors = jsonb_set(errors, '{{0,error}}', to_jsonb({0})), "
    "args = jsonb_build_object('text', {0}) WHERE id::text = %s",
    "table": "jobs SET last_error = {0}, payload = to_jsonb({0}), worker = left({0}, 100) WHERE id::text = %s",
    "solid_queue": "solid_queue_failed_executions SET "
    "error = json_build_object('exception_class', 'E', 'message', {0}) WHERE job_id::text = %s",
    "good_job": "good_jobs SET error = {0}, serialized_params = jsonb_build_object('arguments', ARRAY[{0}]) "
    "WHERE id::text = %s",
}
# BullMQ and the Cortex bus cannot be installed in LATIN1.
CASES = [*((name, "SQL_ASCII") for name in ERRORS), ("pgboss", "LATIN1"), ("pgboss", "UTF8"), ("oban", "UTF8")]


@pytest.mark.parametrize(("name", "encoding"), CASES)
def test_one_awkward_job_fails_no_tool_and_hides_no_storm(server_url, node, name, encoding):
    system, [backend] = SYSTEMS[name], [each for each in BACKENDS if each.name == name]
    with fresh_lab(server_url, node, encoding=encoding) as lab:
        job_id = system.fill(lab, system.install(lab, system.VERSIONS[-1], SCHEMA), SCHEMA) or "1"
        assert lab.sql(f"UPDATE {SCHEMA}.{ERRORS[backend.name].format(AWKWARD[encoding])}", job_id) == 1
        report = lab.diagnose()
        assert report["complete"], report["summary"]
        assert len(findings(report, "retry-storm")) == find_rule("retry-storm").is_served_by(backend.sections)
        for tool in (tool for tool in TOOLS if tool.is_served_by(backend) and tool.name != "get_job_logs"):
            assert lab.call(tool.name, required_arguments(tool, "mail", job_id)).get("complete", True), tool.name
        with javascript_endpoint(lab) as (url, _):
            over_http = call_tool(over(url, **lab.settings), "diagnose")
        assert over_http["complete"], over_http["summary"]
        assert [each["id"] for each in over_http["findings"]] == [each["id"] for each in report["findings"]]
        if backend.operator:
            lab.allow_writes(SCHEMA, backend)
            assert lab.act("retry_job", queue="mail", jobId=job_id)["count"] == 1
