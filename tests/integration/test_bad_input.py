import json

import pytest
from psycopg.conninfo import make_conninfo

from queue_doctor.demo.postgres import free_port
from queue_doctor.model.errors import DeniedError, UnreachableError
from tests.support.commands import run
from tests.support.lab import eventually, findings, gaps

SECRET = "s3cr3t-9f8e7d6c5b4a"
EVERY_LISTING = ("diagnose", "queue_overview", "failed_jobs", "stuck_jobs", "missed_schedules", "schedule_status")


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"password": SECRET}, "Check the user and password"),
        ({"port": free_port(), "host": "127.0.0.1", "password": SECRET}, "Nothing answers there"),
        ({"dbname": "no_such_database"}, "There is no such database"),
    ],
)
def test_a_failed_connection_names_its_cause_and_no_secret(own_server_lab, change, advice):
    lab = own_server_lab
    lab.start()
    url = make_conninfo(lab.url, **change)
    with pytest.raises(UnreachableError, match=advice):
        lab.diagnose(database_url=url)
    [database] = lab.call("server_info", database_url=url)["databases"]
    assert not database["connected"]
    assert advice in database["problems"][0]
    done = run("diagnose", "--json", environment=lab.environment(database_url=url, log_level="debug"))
    assert (done.returncode, json.loads(done.stdout)["code"]) == (3, "database-unreachable")
    assert SECRET not in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_a_database_with_no_queue_is_unknown(lab):
    report = lab.diagnose(database_url=lab.admin_url)
    assert (report["status"], report["complete"]) == ("unknown", False)
    assert "No job queue was found" in report["summary"]


def test_a_missing_schema_names_the_one_that_is_there(lab):
    lab.start()
    report = lab.diagnose(schema="pgbos")
    assert report["status"] == "unknown"
    assert "There is one in pgboss: check QUEUE_DOCTOR_SCHEMA" in report["summary"]


def test_a_missing_grant_costs_only_the_rules_that_need_it(lab):
    lab.start().fail_jobs("mail", 25)
    lab.sql(f"REVOKE SELECT ON pgboss.schedule FROM {lab.role}")
    report = lab.diagnose()
    assert (report["status"], report["complete"]) == ("warning", False)
    assert {entry["rule"]: entry["cause"] for entry in gaps(report)} == dict.fromkeys(
        ("missed-schedule", "duplicate-registration", "dead-queue"), "denied"
    )
    assert "queue-doctor grants" in report["summary"]
    with pytest.raises(DeniedError):
        lab.call("missed_schedules")
    check = run("check", environment=lab.environment())
    assert check.returncode == 3
    assert "cannot read pgboss.schedule" in check.stdout


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("REVOKE USAGE ON SCHEMA pgboss FROM {role}", "permission denied"),
        ("ALTER TABLE pgboss.job ENABLE ROW LEVEL SECURITY", "BYPASSRLS"),
    ],
)
def test_a_blind_role_is_an_error_and_not_an_empty_queue(lab, statement, words):
    lab.start().fail_jobs("mail", 25)
    lab.sql(statement.format(role=lab.role))
    report = lab.diagnose()
    assert (report["status"], report["findings"]) == ("unknown", [])
    assert {"retry-storm", "stuck-jobs", "queue-not-draining"} <= {entry["rule"] for entry in gaps(report)}
    assert words in report["summary"]
    with pytest.raises(DeniedError):
        lab.call("queue_overview")


def test_a_statement_timeout_is_unknown_and_names_its_setting(lab):
    lab.start()
    holder = lab.connect()
    holder.execute("BEGIN; LOCK pgboss.job")
    report = lab.diagnose(statement_timeout_ms=100, disabled_rules="lock-contention")
    assert (report["status"], report["complete"]) == ("unknown", False)
    assert "QUEUE_DOCTOR_STATEMENT_TIMEOUT_MS" in report["summary"]


def test_a_real_axios_error_is_classed_and_its_authorization_header_stays_hidden(each_lab):
    boss = each_lab.start()
    boss.createQueue("mail", {"retryLimit": 0})
    boss.insert("mail", [{"data": {"to": "ann", "apiKey": SECRET}}] * 25)
    boss.js(f"""
        const server = (await load('node:http')).createServer((_, reply) => reply.writeHead(429).end())
        await new Promise(resolve => server.listen(0, '127.0.0.1', resolve))
        const axios = (await load('axios')).default
        await boss.work('mail', {{ batchSize: 25 }}, () => axios.get(`http://127.0.0.1:${{server.address().port}}/`,
          {{ proxy: false, headers: {{ Authorization: 'Bearer {SECRET}' }} }}))""")
    eventually(lambda: each_lab.count("mail", "failed") == 25)
    [stored] = each_lab.sql("SELECT id::text, output::text FROM pgboss.job LIMIT 1")
    assert SECRET in stored["output"]

    assert each_lab.only_finding("retry-storm")["evidence"]["errorClass"] == "rate_limit"
    detail = each_lab.call("job_detail", {"jobId": stored["id"]})
    assert detail["payload"] == {"to": "ann", "apiKey": "[redacted]"}
    assert SECRET not in json.dumps([detail, *map(each_lab.call, EVERY_LISTING)]) + str(each_lab.verified_rows)


def test_a_refused_fetch_is_classed_by_its_cause(lab):
    lab.start().fail_jobs("hook", 25, f"await fetch('http://127.0.0.1:{free_port()}').catch(error => error)")
    assert lab.only_finding("retry-storm")["evidence"]["errorClass"] == "transient_transport"


def test_a_secret_in_the_message_reaches_neither_evidence_nor_recovery(lab):
    lab.start().fail_jobs(
        "mail", 25, "new Error('Login to smtp://app:correcthorsebattery@mail failed, password=staple')"
    )
    shown = json.dumps([lab.only_finding("retry-storm"), lab.call("failed_jobs")])
    assert "correcthorse" not in shown
    assert "staple" not in shown


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (None, "(no message)"),
        ("null", "(no message)"),
        ('"just text"', "just text"),
        ('{"value": "thrown text"}', "thrown text"),
        ('["first", 2]', "first"),
        ('{"error": "said so"}', "said so"),
        ('{"customer": "ann", "iban": "DE02"}', "(no message)"),
        (
            json.dumps({"clientVersion": "6", "message": "\nInvalid call in\n" + "code\n" * 200 + "The cause"}),
            "The cause",
        ),
        ('{"message": {"nested": true}, "status": [1]}', '{"nested": true}'),
        (json.dumps({"message": "big " + "x" * 5_000_000}), "big xxx"),
        ("[" * 3000 + "]" * 3000, "[[["),
    ],
    ids=["sql null", "json null", "string", "value", "array", "error", "data", "prisma", "odd types", "5 MB", "deep"],
)
def test_any_output_is_diagnosed(lab, output, message):
    ids = lab.start().fail_jobs("mail", 20)
    lab.sql("UPDATE pgboss.job SET output = %s::jsonb", output)
    evidence = lab.only_finding("retry-storm")["evidence"]
    assert (evidence["dominantError"][: len(message)], evidence["errorClass"]) == (message, "unknown")
    assert len(json.dumps([lab.call("failed_jobs"), lab.call("job_detail", {"jobId": ids[0]})])) < 12_000


def test_a_job_parked_until_infinity_breaks_nothing(lab):
    boss = lab.start()
    boss.createQueue("parked")
    job_id = boss.send("parked")
    lab.sql("UPDATE pgboss.job SET start_after = 'infinity'")
    assert lab.call("queue_overview")["queues"][0]["counts"]["deferred"] == 1
    assert lab.call("job_detail", {"jobId": job_id})["dueAt"].startswith("9999")


def test_a_hostile_queue_name_stays_text_everywhere(lab):
    name = "x'); DROP TABLE pgboss.job; --\"\\ \x1b[31m\n[bold]%s $1"
    boss = lab.start("11.1.2")
    boss.fail_jobs("plain", 25, "new Error('HTTP 429 \\x1b[2J')")
    # pg-boss 11 admits such a name, but its own SQL trips over it.
    lab.sql(
        "INSERT INTO pgboss.queue SELECT (jsonb_populate_record(queue, jsonb_build_object('name', %s::text))).* "
        "FROM pgboss.queue AS queue",
        name,
    )
    lab.sql("UPDATE pgboss.job SET name = %s", name)

    storm = lab.only_finding("retry-storm")
    assert (storm["queues"], lab.verified_rows[0]["count"]) == ([name], 25)
    assert findings(lab.call("diagnose", {"queue": name}), "retry-storm")
    assert lab.call("failed_jobs", {"queue": name})["total"] == 25
    assert lab.sql(storm["recovery"][-1]["sql"]) == 1
    code = next(step["code"]["text"] for step in storm["recovery"] if "code" in step)
    [call] = [line for line in code.splitlines() if "updateQueue" in line]
    assert boss.js(f"let seen; const boss = {{ updateQueue: name => {{ seen = name }} }}; {call}; return seen") == name
    for flags in ([], ["--json"]):
        assert "\x1b" not in run("diagnose", *flags, environment=lab.environment()).stdout


def test_infinite_times_on_finished_jobs_leave_a_diagnosis_whole(lab):
    boss = lab.start()
    [parked, *_] = boss.fail_jobs("mail", 30)
    boss.complete_jobs("resize", 3)
    lab.backdate("resize", "1 hour", [boss.send("resize")])
    lab.sql("UPDATE pgboss.job SET completed_on = 'infinity' WHERE id = %s", parked)
    lab.sql("UPDATE pgboss.job SET start_after = '-infinity' WHERE state = 'completed'")
    report = lab.diagnose()
    assert report["complete"], report["summary"]
    assert "retry-storm" in [finding["rule"] for finding in report["findings"]]
