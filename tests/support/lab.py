"""One test's own database, with a real pg-boss in it, watched through a least-privilege role."""

import asyncio
import json
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import dict_row

from queue_doctor.backends.grants import grants_sql
from queue_doctor.backends.pgboss import PgBoss
from queue_doctor.demo.programs import cache_path
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.callers import PERMISSIONS, Caller
from queue_doctor.settings.load import load_settings
from queue_doctor.tools import find_tool
from queue_doctor.tools.tool import Context
from tests.support.node_process import NodeProcess
from tests.support.steps import TABLES, Steps

SUPPORTED = ("11.1.2", "12.27.0", "12.40.0")
LATEST = SUPPORTED[-1]
ROLE_PASSWORD = "reader-password-7f3a"
JOB_TIMES = ("created_on", "start_after", "started_on", "completed_on", "singleton_on")


def eventually(probe, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result


def variables(**settings):
    return {
        f"QUEUE_DOCTOR_{name.upper()}": json.dumps(value) if isinstance(value, dict) else str(value)
        for name, value in settings.items()
    }


def call_tool(environment, name, arguments=None, caller=None):
    async def call():
        async with Doctor(load_settings(environment)) as doctor:
            return await find_tool(name).call(Context(doctor, caller or Caller()), arguments or {})

    return asyncio.run(call()).model_dump(mode="json")


def findings(report, rule):
    return [finding for finding in report["findings"] if finding["rule"] == rule]


class Boss(NodeProcess):
    """A Node process with a started pg-boss in the variable `boss`."""

    def __getattr__(self, method):
        return lambda *arguments: self.js(f"return await boss.{method}(...{json.dumps(arguments)})")

    def fail_jobs(self, queue, count, error="new Error('boom')", **options):
        """Sends jobs, fetches them and fails each with a JavaScript expression, in which `n` counts up."""
        self.createQueue(queue, {"retryLimit": 0, **options})
        return self.js(f"""
            const queue = {json.dumps(queue)}
            await boss.insert(queue, Array.from({{ length: {count} }}, () => ({{ data: {{}} }})))
            const jobs = await boss.fetch(queue, {{ batchSize: {count} }})
            for (const [n, job] of jobs.entries()) await boss.fail(queue, job.id, {error})
            return jobs.map(job => job.id)""")

    def complete_jobs(self, queue, count):
        self.createQueue(queue)
        self.insert(queue, [{"data": {}}] * count)
        self.complete(queue, [job["id"] for job in self.fetch(queue, {"batchSize": count})])

    def take_jobs(self, queue, count, **options):
        self.createQueue(queue, options)
        for _ in range(count):
            self.send(queue, {})
        return [job["id"] for job in self.fetch(queue, {"batchSize": count})]


class Lab(ExitStack):
    def __init__(self, admin_url, node, role, version=LATEST):
        super().__init__()
        self.admin_url, self.node, self.role, self.version = admin_url, node, role, version
        self.url = make_conninfo(admin_url, user=role, password=ROLE_PASSWORD)
        self._admin = None
        self._write_settings = {}
        self.settings = {}
        """Those without which the installed system would not be found."""
        self._steps = self._granted = None
        self._started = version

    @property
    def admin_uri(self):
        """In the one form that Node's drivers read."""
        parts = {key: quote(str(value), safe="") for key, value in conninfo_to_dict(self.admin_url).items()}
        login = f"{parts.get('user', '')}:{parts.get('password', '')}"
        return f"postgres://{login}@{parts.get('host', '')}:{parts.get('port', 5432)}/{parts['dbname']}"

    def start(self, version=None, schema="pgboss", **options):
        process = self.enter_context(self.node.run("driver.mjs", {"PGBOSS_VERSION": version or self.version}))
        address = conninfo_to_dict(self.admin_url)
        config = {
            **{key: address.get(key) for key in ("host", "port", "user", "password")},
            "database": address["dbname"],
            "schema": schema,
            "supervise": False,
            "schedule": False,
            "max": 4,
            **options,
        }
        boss, self._started = Boss(process), version or self.version
        boss.js(f"boss = new PgBoss({json.dumps(config)}); boss.on('error', () => {{}}); await boss.start()")
        if version is None or version in SUPPORTED:
            self.grant(schema.strip('"') if schema.startswith('"') else schema.lower())
        return boss

    def grant(self, schema, backend=None, *, with_stats=False):
        self.sql(grants_sql(self.role, [(schema, backend or PgBoss())], with_stats=with_stats))
        self.set_password()
        self._granted = schema, backend or PgBoss()

    def follow_by_actions(self):
        """From here on a diagnosis names each step's action, and `follow` holds it to the step."""
        schema, backend = self._granted
        if backend.operator and backend.name in TABLES and not self._started.startswith("10."):
            self._steps = Steps(self, schema, backend)
            self.write_as(f"{self.role}_writer")

    def allow_writes(self, schema="pgboss", backend=None):
        """From here on, tools are called with writes on, as the role that `grants --write` makes."""
        writer = f"{self.role}_writer"
        self.sql(grants_sql(writer, [(schema, backend or PgBoss())], to_write=True))
        self.sql(f"ALTER ROLE {writer} PASSWORD '{ROLE_PASSWORD}'")
        self.write_as(writer)

    def write_as(self, role):
        self._write_settings = {"allow_writes": True, "write_database_url": make_conninfo(self.url, user=role)}

    def act(self, name, /, **arguments):
        """Calls a tool as a caller that may do everything."""
        return call_tool(self.environment(), name, arguments, Caller("operator", PERMISSIONS))

    def contents(self):
        """Every row and sequence in the database, to show that nothing changed."""
        relations = self.sql("""
            SELECT oid::regclass::text AS name, relkind::text FROM pg_class WHERE relkind IN ('r', 'S')
            AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema')""")
        columns = {"r": "t::text", "S": "last_value, is_called"}
        return {
            each["name"]: self.sql(f"SELECT {columns[each['relkind']]} FROM {each['name']} t ORDER BY 1")
            for each in relations
        }

    @property
    def postgres_version(self):
        return int(self.sql("SHOW server_version_num")[0]["server_version_num"]) // 10_000

    def set_password(self):
        self.sql(f"ALTER ROLE {self.role} PASSWORD '{ROLE_PASSWORD}'")

    def connect(self, url=None):
        connection = psycopg.connect(url or self.admin_url, autocommit=True, row_factory=dict_row)
        self.callback(connection.close)
        return connection

    def sql(self, text, *values):
        if self._admin is None or self._admin.closed:
            self._admin = self.connect()
        cursor = self._admin.execute(text, values or None)
        return cursor.fetchall() if cursor.description else cursor.rowcount

    def disconnect(self):
        """Ends the session of `sql`, which opens another when it is next called."""
        self._admin.close()

    def backdate(self, queue, interval, ids=None):
        shifts = ", ".join(f"{column} = {column} - interval '{interval}'" for column in JOB_TIMES)
        text = f"UPDATE pgboss.job SET {shifts} WHERE name = %s AND (%s::uuid[] IS NULL OR id = ANY(%s::uuid[]))"
        self.sql(text, queue, ids, ids)

    def count(self, queue, state):
        return self.sql("SELECT count(*) FROM pgboss.job WHERE name = %s AND state = %s", queue, state)[0]["count"]

    def environment(self, **settings):
        return variables(**{"database_url": self.url, **self.settings, **self._write_settings, **settings})

    def call(self, name, arguments=None, **settings):
        caller = Caller("operator", PERMISSIONS) if self._steps and name == "diagnose" else None
        return call_tool(self.environment(**settings), name, arguments, caller)

    def diagnose(self, **settings):
        return self.call("diagnose", **settings)

    def only_finding(self, rule, **settings):
        """Also proves that the finding's `verify` query runs as the read-only role."""
        report = self.diagnose(**settings)
        assert report["complete"], report["summary"]
        assert [finding["rule"] for finding in report["findings"]] == [rule], report["findings"]
        self.verified_rows = self.connect(self.url).execute(report["findings"][0]["verify"]).fetchall()
        return report["findings"][0]

    def follow(self, finding, _process=None):
        """Runs every command of a finding's recovery, as pasted."""
        for step in finding["recovery"]:
            if "sql" in step or "code" in step:
                paste = partial(self.sql, step["sql"]) if "sql" in step else partial(self.run_script, step["code"])
                self._steps.follow(step, paste) if self._steps else paste()

    def run_script(self, code):
        """As its first line says: saved to a file, in an application that has the pg-boss which was last started."""
        with TemporaryDirectory() as name:
            (library := Path(name, "node_modules", "pg-boss")).parent.mkdir()
            library.symlink_to(self.node.directory / "node_modules" / f"pg-boss-{self._started}")
            Path(name, "fix.mjs").write_text(code["text"])
            environment = {"DATABASE_URL": self.admin_uri, "NODE_COMPILE_CACHE": str(cache_path("node-compiled"))}
            command = [self.node.bin_directory / "node", "fix.mjs"]
            done = subprocess.run(command, cwd=name, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr


def gaps(report):
    """What went unchecked this time, as opposed to what the queue system can never answer."""
    return [entry for entry in report["unchecked"] if entry["cause"] != "unsupported" or "queue" in entry]


def required_arguments(tool, queue, job_id):
    required = tool.wire_form["inputSchema"].get("required", ())
    return {name: {"queue": queue, "jobId": job_id}[name] for name in required}
