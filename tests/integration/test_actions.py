"""What holds for every action, whatever the queue system: permission, the record, and stopping safely."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager, suppress

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from queue_doctor.actions import on_jobs, on_recovery
from queue_doctor.backends.bullmq import BullMq
from queue_doctor.backends.cortex import Cortex
from queue_doctor.backends.queen import Queen
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.callers import PERMISSION_BY_ACTION, PERMISSIONS, Caller, digest
from queue_doctor.model.errors import (
    AuditError,
    BadArgumentError,
    ForbiddenError,
    NotFoundError,
    RefusedError,
    SettingsError,
    TooSlowError,
    UnreachableError,
    UnsupportedError,
    WriteError,
)
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.settings.load import load_settings
from queue_doctor.tools import TOOLS, find_tool
from queue_doctor.tools.actions import ACTIONS
from queue_doctor.tools.tool import Context
from tests.support.commands import SQL_TOKEN, TOKEN, run, service, with_client
from tests.support.javascript_endpoint import javascript_endpoint, over
from tests.support.lab import call_tool, eventually, findings, required_arguments, variables
from tests.support.servers import fresh_lab
from tests.support.stand_in import stand_in
from tests.systems import bullmq, cortex, queen

OPERATOR = Caller("operator", PERMISSIONS)
PASSING, LASTING = "connect ECONNREFUSED smtp.example.com:587", "550 5.1.1 no such mailbox"
SEND = f"""if (globalThis.smtpIsDown && job.data.n < 3) throw new Error('{PASSING}')
           if (job.data.n >= 3) throw new Error('{LASTING}')"""


def arguments_for(tool, queue, job_id):
    values = {"queue": queue, "jobId": job_id, "jobIds": [job_id], "status": "failed", "schedulerId": ""}
    values |= dict.fromkeys(("failedBefore", "addedBefore", "sentBefore", "asOf", "since"), "2020-01-01T00:00:00Z")
    values |= {"holderState": "cached", "state": "failed", "parentIds": [job_id]}
    return {name: values[name] for name in tool.wire_form["inputSchema"]["required"]}


def secret_of(name):
    return f"token-of-{name}-0123456789"


def tokens_file(directory, tokens):
    path = directory / "config.toml"
    path.write_text(
        "".join(
            f'[[tokens]]\nname = "{name}"\nsha256 = "{digest(secret_of(name))}"\n'
            f"permissions = {json.dumps(permissions)}\nqueues = {json.dumps(queues)}\n"
            for name, (permissions, queues) in tokens.items()
        )
    )
    return path


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def failed(lab):
    boss = lab.start()
    ids = boss.fail_jobs("mail", 5, "new Error('boom password=hunter2')")
    # Its heartbeats would change the database.
    boss.kill()
    lab.allow_writes()
    return ids


def five_mails_on_pgboss(lab):
    boss = lab.start()
    boss.createQueue("mail", {"retryLimit": 0})
    boss.insert("mail", [{"data": {"n": n}} for n in range(5)])
    boss.js(f"""globalThis.smtpIsDown = true
        await boss.work('mail', {{ pollingIntervalSeconds: 0.5, localConcurrency: 3 }}, ([job]) => {{ {SEND} }})""")
    eventually(lambda: lab.count("mail", "failed") == 5)
    boss.js("globalThis.smtpIsDown = false")
    lab.allow_writes()


def five_mails_on_bullmq(lab):
    bull = bullmq.install(lab, None, "bullmq")
    bull.add("mail", 5)
    bull.js(f"globalThis.smtpIsDown = true; globalThis.live = worker('mail', async job => {{ {SEND} }}, {{}})")
    eventually(lambda: bull.on("mail", "queue.getFailedCount()") == 5)
    bull.js("globalThis.smtpIsDown = false")
    lab.allow_writes("bullmq", BullMq())


@pytest.mark.parametrize("stage", [five_mails_on_pgboss, five_mails_on_bullmq])
def test_an_agent_retries_just_the_mails_that_can_succeed_through_the_bridge(lab, stage, tmp_path):
    stage(lab)
    audit, config = tmp_path / "audit.jsonl", tokens_file(tmp_path, {"agent": (["read", "retry"], ["mail"])})

    async def triage(client):
        async def call(name, **arguments):
            result = await client.call_tool(name, {"queue": "mail", **arguments})
            assert not result.is_error, result.content
            return result.structured_content

        actions = [tool for tool in (await client.list_tools()).tools if not tool.annotations.read_only_hint]
        assert [tool.name for tool in actions] == ["retry_job", "retry_jobs"]
        safe = [job["id"] for job in (await call("failed_jobs"))["jobs"] if job["errorClass"] == "transient_transport"]
        assert (await call("retry_jobs", jobIds=safe, dryRun=True))["summary"].startswith("Would retry 3 jobs in mail.")
        assert (await call("retry_jobs", jobIds=safe))["succeeded"] == safe
        assert (await client.call_tool("remove_job", {"queue": "mail", "jobId": safe[0]})).is_error
        await asyncio.to_thread(eventually, lambda: len(lab.call("list_jobs", {"state": "completed"})["jobs"]) == 3)
        assert sorted(job["id"] for job in (await call("list_jobs", state="completed"))["jobs"]) == sorted(safe)
        return safe, (await call("list_jobs", state="failed"))["jobs"]

    with service(lab.environment(config=config, audit_log=audit)) as running:
        safe, left = with_client("queue-doctor-bridge", variables(url=running.url, token=secret_of("agent")), triage)
    assert [job["message"] for job in left] == [LASTING, LASTING]
    lines = lines_of(audit)
    assert [(line["token"], line["tool"], line.get("outcome", line["event"])) for line in lines[:5]] == [
        ("agent", "failed_jobs", "ok"),
        ("agent", "retry_jobs", "dry_run"),
        ("agent", "retry_jobs", "intent"),
        ("agent", "retry_jobs", "ok"),
        ("agent", "remove_job", "refused"),
    ]
    assert lines[2]["erases"] == [{"state": "failed", "error": PASSING, "jobIds": safe}]
    assert (lines[2]["id"], lines[3]["result"]["count"], audit.stat().st_mode & 0o777) == (lines[3]["id"], 3, 0o600)


def test_every_action_against_every_kind_of_token(lab, failed, tmp_path):
    tokens = {name: ([name], ["*"]) for name in PERMISSIONS}
    tokens |= {"elsewhere": (list(PERMISSIONS), ["sms/*"]), "all": (list(PERMISSIONS), ["ma*"]), "none": ([], ["*"])}
    before = lab.contents()
    with service(lab.environment(config=tokens_file(tmp_path, tokens), sql_token=SQL_TOKEN)) as running:
        for name, secret in {
            **{name: secret_of(name) for name in tokens},
            "TOKEN": TOKEN,
            "sql": SQL_TOKEN,
            "": "x",
        }.items():
            headers = {"Authorization": f"Bearer {secret}"}
            held = tokens[name][0] if name in tokens else ()
            listed = running.client.get("/api/v1/tools", headers=headers).json().get("tools", ())
            assert {tool["name"] for tool in listed if not tool["annotations"]["readOnlyHint"]} == {
                action for action, permission in PERMISSION_BY_ACTION.items() if permission in held
            }
            for tool in ACTIONS:
                is_allowed = tool.permission in held and name != "elsewhere"
                arguments = {**arguments_for(tool, "mail", failed[0]), "dryRun": is_allowed}
                answer = running.client.post(f"/api/v1/tools/{tool.name}", json=arguments, headers=headers)
                if is_allowed:
                    assert answer.is_success or answer.json()["code"] in (
                        "refused",
                        "unsupported",
                        "not-found",
                        "bad-argument",
                    )
                    assert "There is no queue" not in answer.text
                    continue
                assert answer.status_code == {"sql": 401, "": 401, "elsewhere": 404}.get(name, 403), (name, tool.name)
                call = {
                    "jsonrpc": "2.0",
                    "id": 1,
                    "method": "tools/call",
                    "params": {"name": tool.name, "arguments": arguments},
                }
                over_mcp = running.client.post("/mcp", json=call, headers={**headers, "Accept": "application/json"})
                assert over_mcp.status_code == 401 or over_mcp.json()["result"]["isError"]
        assert running.client.get("/api/v1/tools/retry_job").status_code == 405
        assert running.sql("SELECT current_user").json()["rows"] == [{"current_user": lab.role}]
    assert lab.contents() == before


@pytest.mark.parametrize("switched_off", [{"allow_writes": False}, {"allow_writes": "", "write_database_url": ""}])
def test_with_writes_off_nothing_is_listed_routed_or_changed(lab, failed, switched_off, tmp_path):
    config, before = tokens_file(tmp_path, {"all": (list(PERMISSIONS), ["*"])}), lab.contents()
    with service(lab.environment(config=config, sql_token=SQL_TOKEN, **switched_off)) as running:
        running.client.headers["Authorization"] = f"Bearer {secret_of('all')}"
        assert [tool["name"] for tool in running.get("/api/v1/tools").json()["tools"]] == [each.name for each in TOOLS]
        assert running.get("/api/v1/permissions").json()["actions"] == []
        for tool in ACTIONS:
            answer = running.client.post(f"/api/v1/tools/{tool.name}", json=arguments_for(tool, "mail", failed[0]))
            assert (answer.status_code, "writes are off" in answer.text) == (404, True)
        for tool in TOOLS:
            answer = running.client.post(f"/api/v1/tools/{tool.name}", json=required_arguments(tool, "mail", failed[0]))
            assert answer.status_code in (200, 501)
        paths = running.get("/openapi.json").json()["paths"]
        assert not {f"/api/v1/tools/{tool.name}" for tool in ACTIONS} & set(paths)
        for path, methods in paths.items():
            for method in methods:
                running.client.request(
                    method, path.format(jobId=failed[0], rule="retry-storm"), params={"queue": "mail"}
                )
        assert not running.sql("WITH gone AS (DELETE FROM pgboss.job RETURNING 1) SELECT * FROM gone").is_success
        assert not lab.sql("SELECT 1 FROM pg_stat_activity WHERE usename = %s", f"{lab.role}_writer")
    assert lab.contents() == before


def test_half_of_the_settings_stop_start_up(lab):
    with pytest.raises(SettingsError, match="WRITE_DATABASE_URL must be too"):
        load_settings(lab.environment(allow_writes=True))
    with pytest.raises(SettingsError, match=r'(?s)nearest is "retry_jobs".*AUDIT_LOG'):
        load_settings(lab.environment(actions="retryjobs", audit_log="/no/such/place/audit"))


def test_the_laptop_server_has_only_the_actions_that_a_setting_names(lab, failed):
    async def actions(client):
        refused = await client.call_tool("retry_job", {"queue": "mail", "jobId": failed[0]})
        assert refused.is_error
        return [tool.name for tool in (await client.list_tools()).tools if not tool.annotations.read_only_hint]

    assert with_client("mcp-queue-doctor", lab.environment(), actions) == []
    named = with_client("mcp-queue-doctor", lab.environment(actions="retry_jobs, pause"), actions)
    assert named == ["retry_jobs", "pause_queue", "resume_queue"]


def test_the_printed_role_can_write_and_is_not_the_readers(lab, failed):
    printed = run("grants", "--write", environment=lab.environment()).stdout
    assert ('CREATE ROLE "queue_doctor_writer"' in printed, "UPDATE" in printed) == (True, True)
    assert "UPDATE" not in run("grants", environment=lab.environment()).stdout


def test_a_write_that_cannot_be_recorded_does_not_happen_but_a_read_does(lab, failed):
    environment, before = lab.environment(audit_log="/dev/full"), lab.contents()
    for name, arguments in (("retry_jobs", {"jobIds": failed}), ("add_job", {})):
        with pytest.raises(AuditError, match="No space left"):
            call_tool(environment, name, {"queue": "mail", **arguments}, OPERATOR)
    assert call_tool(environment, "failed_jobs")["total"] == 5
    assert lab.contents() == before


def test_every_call_is_recorded_on_stderr_with_its_secrets_masked(lab, failed, tmp_path):
    config = tokens_file(tmp_path, {"all": (list(PERMISSIONS), ["*"])})
    with service(lab.environment(config=config, log_level="silent")) as running:
        running.client.headers["Authorization"] = f"Bearer {secret_of('all')}"
        data = {"apiKey": "sk-hunter2", "note": "line\n\x1b[2Jbreak"}
        running.client.post("/api/v1/tools/add_job", json={"queue": "mail", "data": data}).raise_for_status()
        running.client.post("/api/v1/tools/remove_job", json={"queue": "mail", "jobId": failed[0]}).raise_for_status()
        running.client.post("/api/v1/tools/no_such_tool", json={})
        running.client.post("/api/v1/tools/retry_job", content="{")
        running.get("/api/v1/queues", limit=0)
        running.client.post("/api/v1/tools/remove_job?dryRun=true", json={"queue": "mail", "jobId": failed[1]})
        running.client.post("/api/v1/tools/add_job", content='{"queue": "mail", "data": 1e999}')
        running.client.post("/api/v1/tools/retry_jobs", json={"queue": "mail", "jobIds": ["password=hunter2"]})
        log = running.log
    lines = [json.loads(line, parse_constant=pytest.fail) for line in log.splitlines()]
    assert [line.get("outcome", "intent") for line in lines] == ["intent", "ok", "intent", "ok", *["refused"] * 5, "ok"]
    assert ("hunter2" in log, "\x1b" in log, secret_of("all") in log) == (False, False, False)
    assert lines[2]["erases"][0]["error"].startswith("boom password=")


def test_retrying_everything_waits_for_a_rate_limit_storm_to_end(lab):
    boss = lab.start()
    boss.fail_jobs("mail", 30, "new Error(`Too many requests, number ${n}`)")
    boss.fail_jobs("mail", 2, "new Error('no such mailbox')")
    [unseen] = findings(lab.act("diagnose"), "retry-storm")
    lab.allow_writes()
    [storm] = findings(lab.act("diagnose"), "retry-storm")
    assert not any(
        "tool" in step for each in (unseen, *findings(lab.diagnose(), "retry-storm")) for step in each["recovery"]
    )
    calls = [step["tool"] for step in storm["recovery"] if "tool" in step]
    assert [call["name"] for call in calls] == ["pause_queue", "resume_queue", "retry_all_failed"]
    for dry_run in (True, False):
        with pytest.raises(RefusedError, match=storm["id"]):
            lab.act("retry_all_failed", queue="mail", dryRun=dry_run)
    assert lab.act("retry_all_failed", **calls[-1]["arguments"], force=True)["count"] == 1
    lab.backdate("mail", "1 hour")
    assert lab.act("retry_all_failed", queue="mail", errorClass="rate_limit")["count"] == 29
    assert lab.count("mail", "failed") == 2


def test_retrying_everything_waits_for_a_mail_server_to_stop_refusing(lab):
    boss = lab.start()
    lab.allow_writes()
    for queue, reply in {"deferred": "451 4.7.1 Greylisted", "rejected": LASTING}.items():
        boss.fail_jobs(queue, 30, f"new Error('{reply}')")
        with pytest.raises(RefusedError, match="storm is still going"):
            lab.act("retry_all_failed", queue=queue)


def test_a_server_may_refuse_its_identity_in_any_words_but_not_be_slow_to_give_it(lab, failed):
    lab.sql("ALTER FUNCTION pg_control_system RENAME TO hidden_by_the_host")

    def answer_with(body):
        lab.sql(f"""
            CREATE OR REPLACE FUNCTION pg_catalog.pg_control_system(OUT system_identifier bigint)
            LANGUAGE plpgsql AS 'BEGIN {body}; END'""")

    answer_with("RAISE query_canceled")
    with pytest.raises(TooSlowError):
        lab.act("retry_jobs", queue="mail", jobIds=failed)
    answer_with("PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(1)")
    with pytest.raises(UnreachableError):
        lab.act("retry_jobs", queue="mail", jobIds=failed)
    answer_with("RAISE feature_not_supported")
    assert lab.act("retry_jobs", queue="mail", jobIds=failed)["count"] == len(failed)


def test_actions_never_travel_over_the_sql_endpoint(lab, failed):
    with javascript_endpoint(lab) as (url, received):
        result = call_tool(
            {**lab.environment(), **over(url)}, "retry_jobs", {"queue": "mail", "jobIds": failed}, OPERATOR
        )
    assert (result["count"], any(job_id in str(each.body) for each in received for job_id in failed)) == (5, False)


def test_another_database_a_newer_schema_and_a_broker_are_refused(lab, failed, server_url, node):
    before = lab.contents()
    with fresh_lab(server_url, node) as other:
        other.start().createQueue("mail")
        with pytest.raises(RefusedError, match="not the database"):
            call_tool(lab.environment(write_database_url=other.admin_url), "add_job", {"queue": "mail"}, OPERATOR)
    assert lab.contents() == before
    lab.sql("UPDATE pgboss.version SET version = 99")
    with pytest.raises(RefusedError, match="version 99"):
        lab.act("retry_job", queue="mail", jobId=failed[0])
    queen.fill(lab, queen.install(lab, queen.VERSIONS[0], "queen"), "queen")
    lab.allow_writes("queen", Queen())
    with pytest.raises(BadArgumentError, match="Give source"):
        lab.act("pause_queue", queue="mail")
    with pytest.raises(UnsupportedError, match="through its broker"):
        lab.act("pause_queue", queue="mail", source="queen")


def test_each_database_is_changed_through_its_own_write_url_or_not_at_all(lab, failed, server_url, node, tmp_path):
    config = tmp_path / "config.toml"
    with fresh_lab(server_url, node) as other:
        bullmq.install(other, None, "bullmq").add("mail")
        other.allow_writes("bullmq", BullMq())
        own = other.environment()["QUEUE_DOCTOR_WRITE_DATABASE_URL"]

        def add(source, write_url="", **settings):
            config.write_text(f"[databases.billing]\nurl = {json.dumps(other.url)}\n{write_url}")
            environment = lab.environment(config=config, **settings) | {"OWN": own, "READER": lab.url}
            return call_tool(environment, "add_job", {"queue": "mail", "source": source}, OPERATOR)["count"]

        with pytest.raises(RefusedError, match=r"no write URL.*In \[databases.billing\]"):
            add("billing.bullmq")
        with pytest.raises(RefusedError, match=r"URL of \[databases.billing\] is not the database"):
            add("billing.bullmq", 'writeUrlEnv = "READER"')
        with pytest.raises(RefusedError, match=r"no write URL.*Set QUEUE_DOCTOR_WRITE"):
            add("pgboss", 'writeUrlEnv = "OWN"', write_database_url="")
        with pytest.raises(NotFoundError, match="writes are off"):
            add("billing.bullmq", 'writeUrlEnv = "OWN"', allow_writes=False)
        with pytest.raises(SettingsError, match="Keep one"):
            add("billing.bullmq", 'writeUrlEnv = "OWN"', write_database_url=own)
        assert [add(source, 'writeUrlEnv = "OWN"') for source in ("pgboss", "billing.bullmq")] == [1, 1]
        assert add("billing.bullmq", write_database_url=own) == 1
        assert (lab.count("mail", "created"), other.sql("SELECT FROM bullmq.job")) == (1, 3)


def test_two_equal_calls_at_once_are_two_writes_and_outlive_their_caller(lab, failed):
    async def add_twice():
        async with Doctor(load_settings(lab.environment())) as doctor:
            left, stayed = (
                asyncio.create_task(find_tool("add_job").call(Context(doctor, OPERATOR), {"queue": "mail"}))
                for _ in range(2)
            )
            await asyncio.sleep(0)
            left.cancel()
            await stayed
            await asyncio.to_thread(eventually, lambda: lab.count("mail", "created") == 2)

    asyncio.run(add_twice())


@contextmanager
def line_that_drops(url, at_write_commit):
    """A relay to the database that hangs up just after it has passed on that COMMIT."""
    address = conninfo_to_dict(url)
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def relay():
            with listener.accept()[0] as client, socket.create_connection((address["host"], address["port"])) as server:
                is_last = threading.Event()

                def answers():
                    with suppress(OSError):
                        while (data := server.recv(65536)) and not is_last.is_set():
                            client.sendall(data)
                        client.shutdown(socket.SHUT_RDWR)

                threading.Thread(target=answers, daemon=True).start()
                commits = 0
                while data := client.recv(65536):
                    commits += b"COMMIT\0" in data
                    if commits == at_write_commit:
                        is_last.set()
                    server.sendall(data)

        threading.Thread(target=relay, daemon=True).start()
        yield make_conninfo(url, host="127.0.0.1", port=listener.getsockname()[1], sslmode="disable")


def test_a_lost_connection_says_how_far_it_got_and_what_is_in_doubt(lab, failed, monkeypatch, tmp_path):
    monkeypatch.setattr(on_jobs, "BATCH", 2)
    audit = tmp_path / "audit.jsonl"
    with line_that_drops(lab.environment()["QUEUE_DOCTOR_WRITE_DATABASE_URL"], at_write_commit=2) as url:
        environment = lab.environment(write_database_url=url, audit_log=audit)
        result = call_tool(environment, "retry_all_failed", {"queue": "mail"}, OPERATOR)
    assert (result["complete"], result["count"], len(result["unknown"])) == (False, 2, 2)
    assert "connection to the database was lost" in result["summary"]
    assert [line.get("outcome", "intent") for line in lines_of(audit)] == ["intent", "intent", "partial"]
    assert lab.act("retry_all_failed", queue="mail")["count"] == 1


def test_the_bridge_sends_a_write_once_and_says_that_it_may_have_happened():
    with stand_in(lambda _request: (502, {}, "Bad Gateway")) as (url, received):
        result = with_client(
            "queue-doctor-bridge",
            variables(url=url, token=TOKEN),
            lambda client: client.call_tool("add_job", {"queue": "mail"}),
        )
    assert "may or may not" in result.content[0].text
    assert sum("add_job" in request.path for request in received) == 1


def test_a_policy_that_only_lets_the_writer_read_is_an_error_and_not_a_missing_job(lab, failed):
    lab.sql("ALTER TABLE pgboss.job ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON pgboss.job FOR SELECT USING (true)")
    with pytest.raises(WriteError, match="row-level security"):
        lab.act("retry_jobs", queue="mail", jobIds=failed)


def test_one_row_that_cannot_be_changed_costs_only_that_job(lab, failed):
    lab.sql("UPDATE pgboss.job SET retry_limit = 2147483647 WHERE id = %s", failed[2])
    result = lab.act("retry_all_failed", queue="mail", failedFrom="2020-01-01T00:00:00+23:00")
    assert (result["count"], [error["jobId"] for error in result["errors"]]) == (4, [failed[2]])


def test_obliterating_a_queue_records_why_its_jobs_had_failed(lab, failed, tmp_path):
    call_tool(lab.environment(audit_log=tmp_path / "audit"), "obliterate_queue", {"queue": "mail"}, OPERATOR)
    [group] = lines_of(tmp_path / "audit")[0]["failedJobs"]
    assert (group["error"][:4], sorted(group["jobIds"])) == ("boom", sorted(failed))


def test_a_flow_is_previewed_whole_and_is_not_changed_from_outside_a_scope(lab):
    bull = bullmq.install(lab, None, "bullmq")
    children = [{"name": "step", "queueName": "steps", "opts": {"jobId": job_id}} for job_id in "abc"]
    bull.add_flow({"name": "whole", "queueName": "orders", "opts": {"jobId": "parent"}, "children": children})
    lab.allow_writes("bullmq", BullMq())
    before, scoped = lab.contents(), Caller("steps", PERMISSIONS, QueuePatterns(("steps",)))
    preview = lab.act("remove_job", queue="orders", jobId="parent", dryRun=True)
    assert (preview["count"], preview["alsoChangedCount"], "3 other jobs" in preview["summary"]) == (1, 3, True)
    result = call_tool(lab.environment(), "remove_jobs", {"queue": "steps", "jobIds": list("abc")}, scoped)
    assert (result["count"], result["errorCount"], "orders" in json.dumps(result)) == (0, 3, False)
    with pytest.raises(RefusedError, match="wait for ever"):
        lab.act("obliterate_queue", queue="steps")
    with pytest.raises(ForbiddenError):
        call_tool(lab.environment(), "obliterate_queue", {"queue": "steps", "force": True}, scoped)
    assert lab.contents() == before


def test_a_recovery_keeps_to_its_scope_its_arguments_and_its_size(lab, monkeypatch, tmp_path):
    bull = bullmq.install(lab, None, "bullmq")
    children = [{"name": "step", "queueName": "steps", "opts": {"jobId": job_id}} for job_id in "abcd"]
    bull.add_flow({"name": "whole", "queueName": "orders", "children": children})
    bull.work("steps", 4, "throw new Error('boom')")
    bull.add("busy")
    bull.take("busy")
    lab.allow_writes("bullmq", BullMq())
    environment, later = lab.environment(audit_log=tmp_path / "audit"), "2999-01-01T00:00:00Z"
    assert lab.act("release_jobs", queue="busy", stuckAt=later)["count"] == 0
    with pytest.raises(BadArgumentError, match="Leave out takenBefore"):
        lab.act("release_jobs", queue="busy", takenBefore=later)
    with pytest.raises(UnsupportedError, match="no such action"):
        lab.act("redrive_dead_letters", queue="busy")

    def retry(caller=OPERATOR):
        return call_tool(environment, "retry_children", {"queue": "orders", "failedBefore": later}, caller)

    with pytest.raises(ForbiddenError, match="may not touch"):
        retry(Caller("orders", PERMISSIONS, QueuePatterns(("orders",))))
    monkeypatch.setattr(on_recovery, "MOST_ROWS", 3)
    monkeypatch.setattr(on_jobs, "BATCH", 2)
    assert [(each["count"], each["complete"]) for each in (retry(), retry())] == [(3, False), (1, True)]
    intents = [line for line in lines_of(tmp_path / "audit") if line["event"] == "intent"]
    assert [(line["queue"], line["count"]) for line in intents] == [("steps", 2), ("steps", 1), ("steps", 1)]


def test_a_retry_keeps_to_a_slice_and_to_an_error_that_has_no_phrase(lab):
    boss = lab.start()
    boss.complete_jobs("mail", 12)
    lab.sql("UPDATE pgboss.queue SET retry_limit = 0")
    ids = boss.fail_jobs("mail", 32, "new Error(n < 30 ? `no ${n}` : 'other')")
    lab.sql("UPDATE pgboss.job SET data = jsonb_build_object('shop', id <> ALL (%s::uuid[]))", ids[2:])
    lab.allow_writes()
    [storm] = findings(lab.act("diagnose"), "retry-storm")
    arguments = storm["recovery"][-1]["tool"]["arguments"] | {"limit": 50}
    assert {"errorGroups", "sliceBy"} <= arguments.keys()
    with pytest.raises(ForbiddenError, match='"read" too'):
        call_tool(lab.environment(), "retry_all_failed", arguments, Caller("blind", ("retry-all",)))
    assert sorted(lab.act("retry_all_failed", **arguments)["succeeded"]) == sorted(ids[2:30])


def test_a_storm_is_not_retried_through_its_dead_letter_queue(lab):
    cortex.fill(lab, cortex.install(lab, cortex.VERSIONS[0], "bus"), "bus")
    lab.allow_writes("bus", Cortex())
    with pytest.raises(RefusedError, match="storm is still going"):
        lab.act("retry_all_failed", queue="mail_dlq")
