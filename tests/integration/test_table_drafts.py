"""`queue-doctor map` on tables as people write them. Each draft is used as it is printed."""

import tomllib

import pytest

from tests.support.commands import run
from tests.systems.table import configure

ORDINARY = {
    "public.job_queue": (
        """CREATE TABLE job_queue (id bigserial PRIMARY KEY, queue text, payload jsonb, status text DEFAULT 'pending',
               attempts int DEFAULT 0, run_at timestamptz DEFAULT now(), claimed_at timestamptz, worker_id text,
               last_error text, created_at timestamptz DEFAULT now())""",
        "INSERT INTO job_queue (queue, status, created_at, run_at, claimed_at, last_error) VALUES "
        "(%(queue)s, %(state)s, %(at)s, %(at)s, %(started)s, %(error)s)",
        ("pending", "processing", "done", "failed"),
    ),
    "Shop.BackgroundJob": (
        """CREATE SCHEMA "Shop"; CREATE TYPE "Shop"."JobStatus" AS ENUM ('QUEUED', 'IN_PROGRESS', 'SUCCEEDED', 'DEAD');
           CREATE TABLE "Shop"."BackgroundJob" (id text PRIMARY KEY DEFAULT md5(random()::text), type text,
               status "Shop"."JobStatus" DEFAULT 'QUEUED', "createdAt" timestamp(3) DEFAULT CURRENT_TIMESTAMP,
               "updatedAt" timestamp(3), "lockedAt" timestamp(3), "errorMessage" text)""",
        """INSERT INTO "Shop"."BackgroundJob" (type, status, "createdAt", "updatedAt", "lockedAt", "errorMessage")
           VALUES (%(queue)s, %(state)s, timezone('UTC', %(at)s), timezone('UTC', %(at)s),
                   timezone('UTC', %(running)s::timestamptz), %(error)s)""",
        ("QUEUED", "IN_PROGRESS", "SUCCEEDED", "DEAD"),
    ),
    "tasks": (
        """CREATE TABLE tasks (task_id uuid PRIMARY KEY DEFAULT gen_random_uuid(), queue_name varchar(20), data bytea,
               state varchar(10) CHECK (state IN ('new', 'active', 'complete', 'error')), enqueued_at_ms bigint,
               started_at_ms bigint, finished_at_ms bigint, error jsonb)""",
        """INSERT INTO tasks (queue_name, state, enqueued_at_ms, started_at_ms, finished_at_ms, error)
           SELECT %(queue)s, %(state)s, ms, CASE WHEN %(started)s::text IS NOT NULL THEN ms END,
                  CASE WHEN %(state)s::varchar IN ('complete', 'error') THEN ms END,
                  nullif(jsonb_build_object('message', %(error)s::text), '{"message": null}')
           FROM int8(1000 * extract(epoch FROM %(at)s)) AS ms""",
        ("new", "active", "complete", "error"),
    ),
    "public.local_jobs": (
        """CREATE TABLE local_jobs (id serial PRIMARY KEY, queue text, status text DEFAULT 'queued', error text,
               created timestamp DEFAULT now(), updated timestamp DEFAULT now())""",
        "INSERT INTO local_jobs (queue, status, created, updated, error) VALUES "
        "(%(queue)s, %(state)s, %(at)s, %(at)s, %(error)s)",
        ("queued", "running", "finished", "failed"),
    ),
    "public.outbox": (
        """CREATE DOMAIN moment AS timestamptz;
           CREATE TABLE outbox (id bigserial PRIMARY KEY, topic text, body text, created_at moment,
               locked_at timestamptz, processed_at timestamptz, failed_at timestamptz, error text)""",
        """INSERT INTO outbox (topic, created_at, locked_at, processed_at, failed_at, error) VALUES (
               %(queue)s, %(at)s, %(running)s, CASE WHEN %(state)s = 'done' THEN %(at)s END,
               CASE WHEN %(state)s = 'failed' THEN %(at)s END, %(error)s)""",
        ("waiting", "running", "done", "failed"),
    ),
    "public.without_nulls": (
        """CREATE TABLE without_nulls (id serial, topic text, created_at timestamptz, started_at timestamptz,
               worker text NOT NULL, finished_at int NOT NULL DEFAULT 0, error text NOT NULL)""",
        """INSERT INTO without_nulls (topic, created_at, started_at, worker, finished_at, error) VALUES (
               %(queue)s, %(at)s, %(at)s, coalesce(%(running)s::text, ''),
               (%(state)s IN ('done', 'failed'))::int * extract(epoch FROM %(at)s), coalesce(%(error)s, ''))""",
        ("waiting", "running", "done", "failed"),
    ),
}


def draft(lab, table):
    """Drafts as the owner, as a new user would, and then gives the role what `grants` prints for the block."""
    done = run("map", table, environment=lab.environment(database_url=lab.admin_url))
    assert done.returncode == 0, done.stderr
    configure(lab, done.stdout)
    lab.sql(run("grants", "--role", lab.role, environment=lab.environment(database_url=lab.admin_url)).stdout)
    lab.set_password()
    return done


def block(done):
    return tomllib.loads(done.stdout)["tables"][0]


def faults(report):
    assert report["complete"], report["summary"]
    return {(each["rule"], *each["queues"]): each for each in report["findings"]}


@pytest.mark.parametrize("table", ORDINARY)
def test_a_draft_made_in_good_health_finds_later_faults_unedited(lab, table):
    definition, insert, (waiting, running, done, failed) = ORDINARY[table]
    lab.sql(f"ALTER DATABASE {lab.role} SET timezone = 'Asia/Tokyo'; SET timezone = 'Asia/Tokyo'; {definition}")

    def add(queue, state, ago, count=1, error=None):
        [now] = lab.sql("SELECT now() - %s::interval AS at", ago)
        started = None if state == waiting else now["at"]
        row = {"queue": queue, "state": state, "started": started, "running": started if state == running else None}
        with lab.connect() as connection:
            rows = [{**row, **now, "error": error and error.format(n)} for n in range(count)]
            connection.cursor().executemany(insert, rows)

    add("calm", done, "3 min", 5)
    add("calm", waiting, "1 s")
    assert "To do" not in draft(lab, table).stderr
    assert (lab.call("server_info")["ready"], lab.diagnose()["status"]) == (True, "healthy")

    add("mail", failed, "10 s", 40, "HTTP 429 for request {}")
    add("slow", running, "3 h", 2)
    add("idle", waiting, "2 h", 5)
    found = faults(lab.diagnose())
    assert found.keys() == {("retry-storm", "mail"), ("stuck-jobs", "slow"), ("queue-not-draining", "idle")}
    assert found["retry-storm", "mail"]["evidence"]["errorClass"] == "rate_limit"
    assert found["queue-not-draining", "idle"]["evidence"]["oldestWaitSeconds"] // 60 == 120

    lab.follow(found["stuck-jobs", "slow"], None)
    lab.follow(found["retry-storm", "mail"], None)
    counts = {each["queue"]: each["counts"] for each in lab.call("queue_overview")["queues"]}
    assert (counts["slow"]["waiting"], counts["mail"]["failed"], counts["calm"]["completed"]) == (2, 39, 5)


def test_numbered_states_are_asked_for_by_name_and_never_guessed(lab):
    lab.sql("CREATE TABLE work (id int, status int DEFAULT 0, scheduled_for timestamptz, failed_attempts int)")
    lab.sql("INSERT INTO work SELECT n, n % 3, now() FROM generate_series(1, 6) AS n")
    done = draft(lab, "public.work")
    assert "What does status mean by 1 (2 rows) and 2 (2 rows)?" in done.stderr
    assert (block(done)["states"], block(done)["attemptsCount"]) == ({"waiting": ["0"]}, "failures")
    assert list(faults(lab.diagnose())) == [("mapping-mismatch", "work")]


def test_one_word_for_retries_and_for_final_failures_is_split_by_the_attempts(lab):
    lab.sql("""CREATE TABLE jobs (id int, status text, attempts int, max_attempts int, created_at timestamptz,
                                  next_attempt_at timestamptz, updated_at timestamptz)""")
    lab.sql("INSERT INTO jobs SELECT n, 'failed', n, 3, now(), now() + '1 min', now() FROM generate_series(1, 3) AS n")
    draft(lab, "jobs")
    [queue] = lab.call("queue_overview")["queues"]
    assert (queue["counts"]["retrying"], queue["counts"]["failed"]) == (2, 1)


def test_a_backoff_in_a_second_column_and_a_deleted_row_are_no_backlog(lab):
    lab.sql("""
        CREATE DOMAIN step AS text CHECK (VALUE IN ('ready', 'leased', 'sent'));
        CREATE TABLE mails (id int, name text, status int, aasm_state step, scheduled_at timestamptz,
                            next_retry_at timestamptz, deleted_at timestamptz);
        INSERT INTO mails VALUES (1, 'Ann', 429, 'ready', now() - interval '3 h', now() + '1 h', NULL),
                                 (2, 'Bob', 200, 'ready', now() - interval '3 h', NULL, now())""")
    drafted = block(draft(lab, "mails"))
    assert (drafted["states"]["running"], "queue" in drafted, lab.diagnose()["status"]) == (
        ["leased"],
        False,
        "healthy",
    )


def test_a_column_that_may_mark_finished_or_deferred_jobs_is_asked_about(lab):
    lab.sql("CREATE TABLE jobs (created_at timestamptz, wake_at timestamptz, locked_at timestamptz NOT NULL)")
    asked = run("map", "jobs", environment=lab.environment(database_url=lab.admin_url)).stderr
    assert all(each in asked for each in ("give states.completed", "wake_at? If so", "What does locked_at hold")), asked


def test_a_name_works_as_typed_and_a_wrong_one_gets_the_nearest(lab):
    lab.sql(
        'CREATE TABLE "Mail.Queue é" (id int, created_at timestamptz); CREATE TABLE mail_jobs (LIKE "Mail.Queue é")'
    )
    assert block(draft(lab, 'public."Mail.Queue é"'))["table"] == 'public."Mail.Queue é"'
    assert lab.diagnose()["status"] == "healthy"
    assert block(draft(lab, " PUBLIC.Mail_Jobs"))["table"] == "public.mail_jobs"
    wrong = run("map", "public.mail_job", environment=lab.environment())
    assert (wrong.returncode, wrong.stdout) == (3, "")
    assert wrong.stderr == 'There is no table or view public.mail_job. The nearest is "public.mail_jobs".\n'


def test_a_role_that_cannot_read_the_table_gets_a_draft_that_says_so(lab):
    lab.sql(ORDINARY["public.job_queue"][0] + f"; CREATE ROLE {lab.role} LOGIN")
    lab.set_password()
    done = run("map", "job_queue", environment=lab.environment())
    assert (block(done)["dueAt"], "Draft it again once rows can be read" in done.stderr) == ("run_at", True)


def test_a_large_table_is_sampled_and_its_newest_rows_are_read(lab):
    lab.sql(ORDINARY["public.job_queue"][0])
    lab.sql("INSERT INTO job_queue (status) SELECT 'sent' FROM generate_series(1, 30000)")
    lab.sql("INSERT INTO job_queue (status) VALUES ('sending'); ANALYZE job_queue")
    done = draft(lab, "job_queue")
    rows = int(done.stdout.split(" and ")[1].split()[0].replace(",", ""))
    assert (1000 < rows <= 5000, block(done)["states"]["running"]) == (True, ["sending"])


def test_check_names_the_tables_that_look_like_queues_and_no_others(lab):
    lab.start()
    lab.sql("; ".join(definition for definition, _, _ in ORDINARY.values()))
    lab.sql("""
        CREATE TABLE orders (id int, status text, created_at timestamptz, scheduled_for timestamptz, type text);
        CREATE TABLE users (id int, failed_attempts int, locked_at timestamptz, state text, created_at timestamptz);
        CREATE TABLE job_postings (id int, status text, body text, created_at timestamptz)""")
    draft(lab, "public.outbox")
    done = run("check", environment=lab.environment())
    commands = {line.strip() for line in done.stdout.splitlines() if "queue-doctor map" in line}
    named = ("public.job_queue", "Shop.BackgroundJob", "public.tasks", "public.local_jobs", "public.without_nulls")
    assert (done.returncode, commands) == (
        0,
        {f"queue-doctor map {each}" for each in named},
    )
    assert lab.diagnose()["status"] == "healthy"
