"""What is particular to a job table that a block describes."""

import threading
from datetime import timedelta

import pytest

from queue_doctor.admin_sql.role import hidden_columns
from queue_doctor.model.errors import SettingsError, UnsupportedError
from queue_doctor.settings.load import load_settings
from tests.support.commands import run
from tests.support.lab import gaps
from tests.systems.table import StatusTable, configure

BLOCK = StatusTable.block.replace("SCHEMA", "public")


def watch(lab, definition, block):
    lab.sql(definition)
    configure(lab, f"[[tables]]\n{block}")
    lab.sql(run("grants", "--role", lab.role, environment=lab.environment(database_url=lab.admin_url)).stdout)
    lab.set_password()


def counts(lab):
    return {each["queue"]: each["counts"] for each in lab.call("queue_overview")["queues"]}


def test_rows_in_no_state_are_reported_with_their_values(lab):
    table = StatusTable(lab, "public")
    table.add("mail", 3)
    table.complete("calm", 1)
    lab.sql("ALTER TABLE jobs ALTER status TYPE text, ALTER status DROP NOT NULL")
    lab.sql("UPDATE jobs SET status = CASE id WHEN 1 THEN NULL ELSE 'dead' END WHERE queue = 'mail'")
    finding = lab.only_finding("mapping-mismatch")
    assert finding["summary"] == 'mail has 3 rows in no known state: "dead" (2) and "NULL" (1).'
    assert {(row["state"], row["count"]) for row in lab.verified_rows} == {("dead", 2), ("NULL", 1)}
    assert len(lab.call("list_jobs", {"state": "stray"})["jobs"]) == 3


def test_a_misspelt_value_of_a_text_column_is_named_by_check(lab):
    StatusTable(lab, "public").add("mail")
    lab.sql("ALTER TABLE jobs ALTER status TYPE text")
    configure(lab, BLOCK.replace('"pending"', '"pendng"'))
    [problem] = lab.call("server_info")["sources"][0]["problems"]
    assert 'rows with "pending" match none of them. The nearest is "pendng"' in problem
    assert lab.diagnose()["status"] == "warning"


def test_a_mistake_in_a_block_is_named_with_the_candidates_and_is_never_healthy(lab):
    StatusTable(lab, "public")
    lab.sql("ALTER TABLE jobs ADD local timestamp")
    for right, wrong, message in (
        ('"run_at"', '"runs_at"', 'in dueAt: it has no column "runs_at". The nearest is "run_at". The candidates are'),
        ('"run_at"', '"kind"', '"kind" is of type text, and dueAt takes a timestamp, or a number since 1970'),
        ('"run_at"', '"resets"', '"resets" is of type integer. Give its unit'),
        ('"run_at"', '"local"', "Give the zone of its times"),
        ('"done"', '"Done"', 'cannot hold "Done". The nearest is "done". The candidates are done, failed, pending'),
        ('state = "status"', 'state = "resets"', "Write a whole number"),
        ('state = "status"', "", "it lists values, but not their column"),
        ('waiting = "pending",', "", "it does not say which rows are waiting"),
        ("public.jobs", "public.Jobs", 'There is no table or view public.Jobs. The nearest is "public.jobs"'),
    ):
        configure(lab, BLOCK.replace(right, wrong))
        report, info = lab.diagnose(), lab.call("server_info")
        assert (report["status"], message in report["summary"], info["ready"]) == ("unknown", True, False), report[
            "summary"
        ]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('startedAtt = "x"', 'Unknown key "tables[1].startedAtt". The nearest is "startedAt"'),
        ('states.runing = "x"', 'The nearest is "running"'),
        ("states.running = { x = { isnull = false } }", 'The nearest is "isNull"'),
        ('dueAt = { column = "x", units = "seconds" }', 'The nearest is "unit"'),
        ('zone = "Europe/Berln"', 'The nearest is "Europe/Berlin"'),
        ('heartbeatAt = "x"', "give heartbeatSeconds"),
        ('database = "billing"', 'names the database "billing", which is not set'),
        ('failures.table = "other.failed"', "must be in the job table's schema"),
        ('[[tables]]\ntable = "jobs"', "two blocks describe the table public.jobs"),
    ],
)
def test_a_block_that_cannot_be_right_is_refused_before_any_read(tmp_path, more, message):
    (path := tmp_path / "config.toml").write_text(f'[[tables]]\ntable = "public.jobs"\n{more}')
    with pytest.raises(SettingsError) as refused:
        load_settings({"QUEUE_DOCTOR_CONFIG": str(path), "QUEUE_DOCTOR_DATABASE_URL": "postgres://db.invalid/app"})
    assert message in str(refused.value)


def test_the_order_of_keys_and_the_way_the_file_is_saved_change_nothing(tmp_path):
    def read(content):
        (path := tmp_path / "config.toml").write_bytes(content)
        environ = {"QUEUE_DOCTOR_CONFIG": str(path), "QUEUE_DOCTOR_PAYLOADS": "hidden"}
        return load_settings(environ, needs_database=False)

    lines = ['table = "jobs"', 'payload = "blob"', "states.waiting = {}", "states.failed = { dead = true }"]
    plain = read("\n".join(["[[tables]]", *lines]).encode())
    for encoding in ("utf-8-sig", "utf-16"):
        saved = read("\r\n".join(["[[tables]]", *reversed(lines)]).encode(encoding))
        assert saved.config.tables[0].states.given() == plain.config.tables[0].states.given()
        assert list(saved.config.tables[0].states.given()) == ["failed", "waiting"]
    assert "blob" in hidden_columns(plain)


@pytest.mark.parametrize(
    ("column", "sign"), [("timezone('Asia/Tokyo', now())", "from now"), ("'1970-01-21'", "in 1970")]
)
def test_times_in_the_wrong_zone_or_unit_are_reported(lab, column, sign):
    watch(lab, "CREATE TABLE jobs (id int, at timestamp)", 'table = "jobs"\ncreatedAt = "at"\nzone = "utc"')
    lab.sql(f"INSERT INTO jobs VALUES (1, {column})")
    [finding] = lab.call("diagnose", {"rule": "mapping-mismatch"})["findings"]
    assert (sign in finding["summary"], len(lab.sql(finding["verify"]))) == (True, 1)


def test_a_table_with_no_time_at_all_is_counted_and_is_not_called_healthy_while_jobs_wait(lab):
    watch(lab, "CREATE TABLE deliveries (issue int, email text)", 'table = "deliveries"\nid = ["issue", "email"]')
    assert lab.diagnose()["status"] == "healthy"
    lab.sql("INSERT INTO deliveries VALUES (1, 'a'), (1, 'b')")
    report = lab.diagnose()
    assert (report["status"], "2 due jobs with no time" in report["summary"]) == ("unknown", True)
    assert [counts(lab)["deliveries"][state] for state in ("waiting", "failed", "completed")] == [2, None, None]
    assert lab.call("job_detail", {"jobId": "1/b"})["attempts"] is None
    assert lab.call("get_queue_metrics", {"queue": "deliveries"})["failed"] is None
    with pytest.raises(UnsupportedError, match="keeps no failed jobs"):
        lab.call("failed_jobs")


def test_a_job_whose_row_is_locked_is_running_until_its_transaction_ends(lab):
    watch(lab, "CREATE TABLE jobs (id int, at timestamptz)", 'table = "jobs"\ncreatedAt = "at"')
    lab.sql("INSERT INTO jobs VALUES (1, now() - interval '30 min')")
    with lab.connect() as worker, worker.transaction(force_rollback=True):
        worker.execute("SELECT FROM jobs FOR UPDATE SKIP LOCKED")
        report = lab.diagnose()
        assert (report["findings"], "grants --stats" in report["summary"]) == ([], True)
        lab.sql(f"GRANT pg_read_all_stats TO {lab.role}")
        assert (lab.diagnose()["status"], counts(lab)["jobs"]["active"]) == ("healthy", 1)
    assert lab.only_finding("queue-not-draining")["evidence"]["kind"] == "stopped"


def test_a_worker_that_leaves_no_trace_is_seen_by_a_second_look(lab):
    block = 'table = "jobs"\ncreatedAt = "at"\nstates = { waiting = {}, running = { busy = true } }'
    watch(lab, "CREATE TABLE jobs (id int, at timestamptz, busy bool)", block)
    lab.sql("INSERT INTO jobs SELECT n, now() - interval '30 min' FROM generate_series(1, 5000) AS n")
    stop, worker = threading.Event(), lab.connect()

    def work():
        while not stop.wait(0.02):
            worker.execute("DELETE FROM jobs WHERE id = (SELECT min(id) FROM jobs)")

    thread = threading.Thread(target=work)
    thread.start()
    try:
        assert lab.diagnose()["status"] == "healthy"
    finally:
        stop.set()
        thread.join()
    lab.only_finding("queue-not-draining")


def test_jobs_that_move_to_a_second_table_are_judged_there(lab):
    watch(
        lab,
        """CREATE TABLE queue (id uuid, tag text, args jsonb, scheduled_for timestamptz, started_at timestamptz,
                               running bool, suspend int, tenant text);
           CREATE TABLE done (id uuid, tag text, status text, completed_at timestamptz, result json)""",
        """table = "queue"
           queue = "tag"
           payload = "args"
           only = { tenant = "ours" }
           dueAt = "scheduled_for"
           startedAt = "started_at"
           leaseSeconds = 60
           states = { waiting = { running = false }, running = { running = true }, parked.suspend.atLeast = 1 }
           [tables.archive]
           table = "done"
           queue = "tag"
           finishedAt = "completed_at"
           error = { column = "result", path = ["error", "message"] }
           state = "status"
           states = { completed = "success", failed = "failure" }""",
    )
    lab.sql(r"""
        INSERT INTO queue SELECT gen_random_uuid(), tag, '{}', at, at, running, suspend, tenant
        FROM (VALUES ('slow', true, 0, 'ours'), ('asleep', false, 1, 'ours'), ('other', false, 0, 'theirs'))
             AS job (tag, running, suspend, tenant), (SELECT now() - interval '1 h' AS at) AS old;
        INSERT INTO done SELECT gen_random_uuid(), 'mail', 'failure', now(),
            ('{"error": {"name": "\u0000", "message": "HTTP 429 for \"' || n || '\""}}')::json
        FROM generate_series(1, 30) AS n;
        INSERT INTO done VALUES (gen_random_uuid(), 'calm', 'success', now()),
                                (gen_random_uuid(), 'odd', 'skipped', now())""")
    report = lab.diagnose()
    found = {(each["rule"], *each["queues"]): each for each in report["findings"]}
    assert found.keys() == {("retry-storm", "mail"), ("stuck-jobs", "slow"), ("mapping-mismatch", "odd")}
    assert (found["stuck-jobs", "slow"]["evidence"]["basis"], gaps(report)) == ("lease", [])
    assert all(lab.sql(each["verify"]) for each in found.values())
    assert (counts(lab)["asleep"]["blocked"], "other" in counts(lab)) == (1, False)
    assert counts(lab)["calm"]["completed"] == 1
    [job] = lab.call("failed_jobs", {"limit": 1})["jobs"]
    assert lab.call("job_detail", {"jobId": job["id"]})["message"].startswith('HTTP 429 for "')
    assert "other" not in {each["queue"] for each in lab.call("list_jobs")["jobs"]}


def test_a_view_with_a_heartbeat_from_another_table_is_read_and_gets_no_update(lab):
    watch(
        lab,
        """CREATE TABLE work (name text, at timestamptz); CREATE TABLE beats (name text, at timestamptz);
           CREATE VIEW "Work View" AS SELECT name, work.at, beats.at AS beat FROM work LEFT JOIN beats USING (name)""",
        """table = "public.Work View"
           queueName = "reports"
           createdAt = "at"
           heartbeatAt = "beat"
           heartbeatSeconds = 10
           states = { waiting = {}, running.beat.isNull = false }""",
    )
    lab.sql("INSERT INTO work VALUES ('a', now() - interval '5 h'), ('b', now() - interval '5 h')")
    lab.sql("INSERT INTO beats VALUES ('a', now()), ('b', now() - %s)", timedelta(minutes=5))
    stuck = lab.only_finding("stuck-jobs")
    assert (stuck["queues"], stuck["evidence"]["stuck"], stuck["evidence"]["basis"]) == (["reports"], 1, "heartbeat")
    assert not any("sql" in step for step in stuck["recovery"])


def test_json_in_a_text_column_is_masked_by_its_fields_and_bytes_are_withheld(lab):
    lab.sql("CREATE TABLE packed (id int, body bytea); INSERT INTO packed VALUES (2, 'hunter2')")
    block = 'table = "plain"\npayload = "body"\n[[tables]]\ntable = "packed"\npayload = "body"'
    watch(
        lab,
        """CREATE TABLE plain (id int, body text); INSERT INTO plain VALUES (1, '{"password": "hunter2", "n": 7}')""",
        block,
    )
    plain, packed = (lab.call("job_detail", {"jobId": job})["payload"] for job in ("1", "2"))
    assert (plain["n"], "hunter2" in str([plain, packed]), "not stored as JSON" in packed) == (7, False, True)
