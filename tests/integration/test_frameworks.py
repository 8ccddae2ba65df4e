"""The built-in mappings, each on its real framework and with no configuration."""

import json
import time

import pytest

from tests.support.commands import run
from tests.support.framework_apps import App
from tests.systems.table import configure

REFUSED = 'Connection refused by "payments"'
LARAVEL_JOBS = "(id bigint, queue text, payload text, attempts int2, reserved_at int, available_at int, created_at int)"


def grant(lab):
    """The role that asks has no grant yet, and so sees no column's type."""
    lab.sql(f"DO $$ BEGIN CREATE ROLE {lab.role} LOGIN; EXCEPTION WHEN duplicate_object THEN END $$")
    lab.set_password()
    lab.sql(run("grants", "--role", lab.role, environment=lab.environment()).stdout)


def age(lab, table, columns, by, where):
    lab.sql(f"UPDATE {table} SET {', '.join(f'{each} = {each} - {by}' for each in columns.split())} WHERE {where}")


def found(lab):
    """The findings by rule and queue. Each proof is run as the role, and no read may have failed."""
    report = lab.diagnose()
    failed_reads = [each for each in report["unchecked"] if each["cause"] != "unsupported"]
    assert (report["complete"], failed_reads) == (True, []), report["summary"]
    reader = lab.connect(lab.url)
    assert all(reader.execute(each["verify"]).fetchall() for each in report["findings"])
    return {(each["rule"], *each["queues"]): each for each in report["findings"]}


def follow(lab, finding):
    """Runs the SQL of a recovery, and returns the commands that it printed."""
    results = [lab.sql(step["sql"]) for step in finding["recovery"] if "sql" in step]
    assert results, finding["recovery"]
    return [row["command"] for rows in results if isinstance(rows, list) for row in rows if row["command"]]


def detail(lab, queue, state):
    job = lab.call("list_jobs", {"queue": queue, "state": state, "limit": 1})["jobs"][0]
    shown = lab.call("job_detail", {"jobId": job["id"]})
    assert "hunter2" not in str(shown)
    return shown


def counts(lab, queue):
    [own] = [each["counts"] for each in lab.call("queue_overview")["queues"] if each["queue"] == queue]
    return {state: count for state, count in own.items() if count}


def test_laravel(lab):
    app = App(lab, "laravel.php", PREFIX="shop_")
    app.play(
        ["migrate"],
        *(["add", "mail", 30, REFUSED], ["work", "mail", 30]),
        *(["add", "backoff", 30, "boom", {"tries": 5, "backoff": 60}], ["work", "backoff", 30]),
        *(["add", "limited", 30, "release", {"retryUntil": int(time.time()) + 3600}], ["work", "limited", 30]),
        ["add", "stopped", 3, "succeed"],
        *(["add", "dead", 1, "die", {"timeout": 60}], ["work", "dead", 1]),
    )
    app.play(["add", "long", 1, "die", {"timeout": 86_400}], ["work", "long", 1])
    grant(lab)
    age(lab, "shop_jobs", "created_at available_at reserved_at", 10_800, "queue IN ('stopped', 'dead', 'long')")
    findings = found(lab)
    storms = {("retry-storm", "mail"), ("retry-storm", "backoff")}
    assert findings.keys() == {*storms, ("queue-not-draining", "stopped"), ("stuck-jobs", "dead")}
    assert (counts(lab, "limited"), counts(lab, "backoff")) == ({"deferred": 30}, {"retrying": 30})
    failed = detail(lab, "mail", "failed")
    assert (failed["name"], failed["message"]) == ("App\\Jobs\\Charge", f"RuntimeException: {REFUSED}")
    assert "serialized PHP" in failed["payload"]

    [command] = follow(lab, findings["retry-storm", "mail"])
    app.shell(command)
    assert counts(lab, "mail")["waiting"] == len(command.split()) - 3
    follow(lab, findings["stuck-jobs", "dead"])
    assert counts(lab, "dead") == {"waiting": 1}

    # The next worker takes the long job once retry_after has passed, and finds it out of attempts.
    app.play(["work", "long", 1])
    assert found(lab)["stuck-jobs", "long"]["evidence"]["failedAfterReclaim"] == 1

    lab.sql(
        "ALTER TABLE shop_failed_jobs DROP uuid, ALTER failed_at TYPE timestamptz USING failed_at AT TIME ZONE 'UTC'"
    )
    assert detail(lab, "long", "failed")["id"].startswith("database/")
    lab.sql("UPDATE shop_failed_jobs SET failed_at = now() + interval '9 h'")
    assert ("mapping-mismatch", "long") in found(lab)
    lab.sql("DROP TABLE shop_failed_jobs")
    assert ("retry-storm", "backoff") in found(lab)


def test_symfony_messenger(lab):
    app = App(lab, "messenger.php", FAILURE_QUEUE="failed_default")
    app.play(
        *(["add", "mail", 30, REFUSED], ["work", "mail", 60, 1]),
        *(["add", "backoff", 30, "Undefined index"], ["work", "backoff", 30, 3, 60_000]),
        ["add", "failed_payments", 3, "succeed"],
        *(["add", "dead", 1, "die"], ["work", "dead", 1]),
    )
    grant(lab)
    times = ("messenger_messages", "created_at available_at delivered_at", "interval '3 h'")
    age(lab, *times, "queue_name IN ('failed_payments', 'dead')")
    findings = found(lab)
    storms = {("retry-storm", "failed_default"), ("retry-storm", "backoff")}
    assert findings.keys() == {*storms, ("queue-not-draining", "failed_payments"), ("stuck-jobs", "dead")}
    failed = detail(lab, "failed_default", "failed")
    assert (failed["name"], failed["message"], failed["attempts"]) == ("App\\Message\\Charge", REFUSED, 2)

    [command] = follow(lab, findings["retry-storm", "failed_default"])
    App(lab, "messenger.php", FAILURE_QUEUE="failed_default", FIXED="yes").shell(command)
    left = lab.sql("SELECT id FROM messenger_messages WHERE queue_name = 'failed_default'")
    assert len(left) == 30 - len(command.split()[4:]) < 30
    follow(lab, findings["stuck-jobs", "dead"])
    assert counts(lab, "dead") == {"waiting": 1}


def test_messenger_reads_stamps_in_the_headers_and_takes_old_failures_for_no_backlog(lab):
    lab.sql("""CREATE TABLE messenger_messages (id bigint, body text, headers text, queue_name text,
               created_at timestamptz, available_at timestamptz, delivered_at timestamptz)""")
    stamp = {"exceptionClass": "RuntimeException", "exceptionCode": 0, "exceptionMessage": REFUSED, "flatten": None}
    compact = {"separators": (",", ":")}
    headers = {"type": "App\\Charge", "X-Message-Stamp-ErrorDetailsStamp": json.dumps([stamp], **compact)}
    insert = "INSERT INTO messenger_messages VALUES (1, '{}', %s, 'failed', now() - interval '5 h', '2020-01-01')"
    lab.sql(insert, json.dumps(headers, **compact))
    grant(lab)
    failed = detail(lab, "failed", "failed")
    assert (failed["name"], failed["message"], found(lab)) == ("App\\Charge", REFUSED, {})


def test_django_tasks(lab):
    App(lab, "django_app.py").play(
        ["migrate"],
        *(["add", "mail", 30, REFUSED], ["work", "mail"], ["add", "calm", 3, "succeed"], ["work", "calm"]),
        *(["add", "stopped", 3, "succeed"], ["add", "later", 3, "succeed", 24]),
        *(["add", "dead", 1, "die"], ["work", "dead"]),
    )
    grant(lab)
    table = "django_tasks_database_dbtaskresult"
    age(lab, table, "enqueued_at started_at", "interval '3 h'", "queue_name IN ('stopped', 'dead', 'later')")
    findings = found(lab)
    assert findings.keys() == {("retry-storm", "mail"), ("queue-not-draining", "stopped"), ("stuck-jobs", "dead")}
    failed = detail(lab, "mail", "failed")
    assert (failed["message"], failed["attempts"]) == (f"ConnectionError: {REFUSED}", 1)
    assert failed["payload"]["args"] == [REFUSED]

    follow(lab, findings["retry-storm", "mail"])
    follow(lab, findings["stuck-jobs", "dead"])
    App(lab, "django_app.py", FIXED="yes").play(["work", "mail,dead"])
    assert (counts(lab, "dead"), counts(lab, "mail")["completed"] > 0) == ({"completed": 1}, True)

    lab.sql(f"ALTER TABLE {table} DROP worker_ids, DROP traceback, DROP started_at")
    lab.sql(f"UPDATE {table} SET status = 'NEW' WHERE status = 'READY'")
    assert ("queue-not-draining", "stopped") in found(lab)


def test_dbos(lab, tmp_path):
    app = App(lab, "dbos_app.py")
    app.play()
    grant(lab)
    hours, unfinished = 10_800_000, "workflow_uuid !~ '^charge|portable'"
    age(lab, "dbos.workflow_status", "created_at updated_at started_at_epoch_ms", hours, unfinished)
    assert ("stuck-jobs", "(no queue)") not in found(lab), "its last step has only just ended"
    age(lab, "dbos.operation_outputs", "started_at_epoch_ms completed_at_epoch_ms", hours, unfinished)
    lab.sql("UPDATE dbos.workflow_status SET recovery_attempts = 9 WHERE workflow_uuid = 'sleeper'")
    findings = found(lab)
    storm, stuck = ("retry-storm", "(no queue)"), ("stuck-jobs", "(no queue)")
    assert findings.keys() == {storm, stuck, ("queue-not-draining", "unserved")}
    assert (findings[stuck]["evidence"]["stuck"], '"charge"' in findings[storm]["summary"]) == (1, True)
    assert (counts(lab, "(no queue)"), counts(lab, "later")) == (
        {"blocked": 4, "active": 1, "failed": 31},
        {"deferred": 1},
    )
    assert lab.call("job_detail", {"jobId": "portable"})["message"] == "HTTP 429 Too Many Requests"
    assert "pickle" in detail(lab, "unserved", "waiting")["payload"]

    lab.sql(
        "UPDATE dbos.workflow_status SET recovery_attempts = 9, updated_at = updated_at + 60000 WHERE name = 'receiver'"
    )
    assert found(lab)["poison-job", "(no queue)"]["evidence"]["jobs"] == 1

    (tmp_path / "dbos-config.yaml").write_text(
        f"name: shop\nsystem_database_url: {lab.admin_uri.replace('postgres://', 'postgresql://')}"
    )
    [resume], [fork, *_] = follow(lab, findings[stuck]), follow(lab, findings[storm])
    app.shell(f"{resume} && {fork}", tmp_path)
    enqueued = lab.sql(
        "SELECT workflow_uuid FROM dbos.workflow_status WHERE queue_name = '_dbos_internal_queue' ORDER BY 1"
    )
    assert [row["workflow_uuid"] for row in enqueued] == ["charge 0-retry", "it's $(hung)"]
    assert lab.sql("SELECT error FROM dbos.operation_outputs WHERE workflow_uuid = 'charge 0-retry'") == [
        {"error": None}
    ]
    assert fork not in follow(lab, findings[storm])

    lab.sql("""
        DROP TABLE dbos.workflow_output, dbos.workflow_input CASCADE;
        ALTER TABLE dbos.operation_outputs DROP completed_at_epoch_ms CASCADE;
        ALTER TABLE dbos.workflow_status DROP completed_at CASCADE, DROP delay_until_epoch_ms CASCADE,
            DROP started_at_epoch_ms CASCADE, DROP priority CASCADE, DROP inputs CASCADE""")
    assert found(lab).keys() >= {storm, ("queue-not-draining", "unserved")}


def test_delayed_job(lab):
    App(lab, "delayed.rb").play(
        ["migrate"],
        *(["add", "mail", 30, REFUSED, 1], ["work", "mail", 30]),
        *(["add", "backoff", 30, "Undefined method"], ["work", "backoff", 30]),
        ["add_method", None],
        *(["add", "dead", 1, "die"], ["work", "dead", 1]),
    )
    grant(lab)
    age(lab, "delayed_jobs", "created_at updated_at run_at locked_at", "interval '3 h'", "attempts = 0")
    findings = found(lab)
    storms = {("retry-storm", "mail"), ("retry-storm", "backoff")}
    assert findings.keys() == {*storms, ("queue-not-draining", "(no queue)"), ("stuck-jobs", "dead")}
    failed = detail(lab, "mail", "failed")
    assert (failed["name"], failed["message"], "YAML" in failed["payload"]) == ("Billing::Charge", REFUSED, True)
    assert detail(lab, "(no queue)", "waiting")["name"] == "Billing::Report#build"

    follow(lab, findings["retry-storm", "mail"])
    follow(lab, findings["stuck-jobs", "dead"])
    retried = counts(lab, "mail")["waiting"]
    App(lab, "delayed.rb", FIXED="yes").play(["work", "mail", 30])
    assert (len(lab.sql("SELECT id FROM delayed_jobs WHERE queue = 'mail'")), counts(lab, "dead")) == (
        30 - retried,
        {"waiting": 1},
    )


@pytest.mark.parametrize(
    "table",
    [
        "jobs (id bigint, queue text, payload text, attempts int, created_at timestamptz)",
        f"jobs {LARAVEL_JOBS.replace('_at int', '_at timestamptz')}",
        f"jobs {LARAVEL_JOBS.replace('(', '(status text, ')}",
        "workflow_status (id int, name text, status text)",
    ],
)
def test_an_applications_own_table_is_neither_claimed_nor_refused(lab, table):
    lab.sql(f"CREATE TABLE {table}")
    assert "No job queue was found" in lab.diagnose(database_url=lab.admin_url)["summary"]


def test_laravels_old_failures_are_deleted_from_their_own_table(lab):
    lab.sql(f"""CREATE TABLE jobs {LARAVEL_JOBS};
        CREATE TABLE failed_jobs AS SELECT n AS id, 'redis' AS connection, 'mail' AS queue, '{{}}' AS payload,
            'boom' AS exception, now() - interval '100 days' AS failed_at FROM generate_series(1, 20000) AS n""")
    grant(lab)
    for finding in found(lab).values():
        assert finding["queues"] == ["redis:mail"]
        follow(lab, finding)
    assert len(lab.sql("SELECT id FROM failed_jobs")) < 20_000


def test_a_block_wins_over_the_built_in_mapping(lab):
    lab.sql(f"CREATE TABLE jobs {LARAVEL_JOBS}; INSERT INTO jobs VALUES (1, 'mail')")
    configure(lab, '[[tables]]\ntable = "jobs"\nqueueName = "mine"')
    grant(lab)
    assert [each["queue"] for each in lab.call("queue_overview")["queues"]] == ["mine"]


def test_a_withheld_payload_is_still_measured_and_a_hidden_one_is_not_needed(lab):
    lab.sql(f"""CREATE TABLE jobs {LARAVEL_JOBS};
        INSERT INTO jobs SELECT 1, 'mail', string_agg(md5(n::text), ''), 0, NULL, at, at
        FROM generate_series(1, 40000) AS n, CAST(extract(epoch FROM now()) - 7200 AS int) AS at GROUP BY at;
        INSERT INTO jobs SELECT n, queue, payload, 0, NULL, available_at, created_at
        FROM jobs, generate_series(2, 3) n""")
    grant(lab)
    assert ("oversized-payload", "mail") in found(lab)
    lab.sql(f"REVOKE SELECT ON jobs FROM {lab.role}")
    lab.sql(f"GRANT SELECT (id, queue, attempts, reserved_at, available_at, created_at) ON jobs TO {lab.role}")
    assert found(lab).keys() == {("queue-not-draining", "mail")}
