import asyncio
import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import httpx2
import mcp
import psutil

from queue_doctor.demo import programs
from tests.support.commands import clean_environment, run, script
from tests.support.lab import eventually, gaps, variables
from tests.support.stand_in import stand_in
from tests.systems.pgboss import DEMO_FAULTS

ROOT = Path(__file__).parents[2]


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def demo(*flags, environment=None):
    with subprocess.Popen(
        [script("queue-doctor"), "demo", *flags],
        env=clean_environment(environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def read_through(process, start):
    lines = list(takewhile(lambda line: start not in line, process.stdout))
    assert process.poll() is None, "".join(lines)
    return "".join(lines)


async def through_bridge(config):
    async with mcp.Client(mcp.StdioServerParameters(**config)) as client:
        return (await client.call_tool("diagnose", {})).structured_content


def test_the_demo_shows_its_faults_and_one_chain_alike_through_cli_curl_and_bridge():
    with stand_in(lambda _: (500, {}, "")) as (trap, touched):
        users_own = f"postgres://{trap.removeprefix('http://')}/app"
        with demo("--serve", environment={"DATABASE_URL": users_own, **variables(database_url=users_own)}) as process:
            printed = read_through(process, "For `grants`")
            database_url = process.stdout.readline() and process.stdout.readline().split("'")[1]
            token, url = re.search(r'curl -H "Authorization: (.*)" (\S+)', printed).groups()
            config = json.loads(printed[printed.index('{\n  "mcpServers"') :])["mcpServers"]["queue-doctor"]
            reports = [
                httpx2.get(url, headers={"Authorization": token}, timeout=30, trust_env=False).json(),
                asyncio.run(through_bridge(config)),
                json.loads(run("diagnose", "--json", environment=variables(database_url=database_url)).stdout),
            ]
            started = descendants(process.pid)
            process.send_signal(signal.SIGINT)
            process.wait(60)

    roots = [each["id"] for each in reports[0]["findings"] if not each["causedBy"] and each["severity"] != "info"]
    assert re.findall(r"^\d+\. [A-Z]+  .* (\S+)$", printed, re.M) == [*roots, roots[0]]
    assert "backdated" in printed
    assert "\x1b" not in printed
    for report in reports:
        assert {(finding["rule"], tuple(finding["queues"])) for finding in report["findings"]} == DEMO_FAULTS
        assert (len(report["findings"]), report["complete"], gaps(report)) == (len(DEMO_FAULTS), True, [])
        stuck, key, lane = (finding for finding in report["findings"] if finding["queues"] == ["images/resize"])
        assert (stuck["causedBy"], key["causedBy"], lane["causedBy"]) == ([], [stuck["id"]], [key["id"]])
        assert stuck["story"].startswith('images/resize is not draining, because key "album-42"')
    assert len({frozenset(finding["id"] for finding in report["findings"]) for report in reports}) == 1
    assert len(json.dumps(reports[1], separators=(",", ":"))) < 22_000
    assert len(started) > 2
    assert not any(map(is_alive, started))
    assert not touched


def test_a_demo_that_is_killed_outright_leaves_no_process():
    with demo() as process:
        read_through(process, "Killed the worker")
        started = descendants(process.pid)
        process.kill()
        assert len(started) > 2
        eventually(lambda: not any(map(is_alive, started)))


def test_postgres_is_fetched_where_the_system_has_none(monkeypatch):
    monkeypatch.delenv("QUEUE_DOCTOR_POSTGRES_BIN", raising=False)
    monkeypatch.setattr(programs, "_OLDEST_POSTGRES", (99,))
    assert "17." in subprocess.check_output([programs.postgres_bin(print) / "postgres", "--version"], text=True)


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path, ROOT], check=True)
    wanted = (
        "queue_doctor_bridge/read_tools.json",
        "queue_doctor/demo/scenes/pgboss_workers/package-lock.json",
        "queue_doctor/demo/apps/requirements.txt",
        "bin/mcp-queue-doctor",
    )
    assert [name for name in wanted if not (tmp_path / name).exists()] == []
    probe = "import queue_doctor.cli.main as main; print(main.__file__)"
    assert subprocess.check_output([sys.executable, "-c", probe], cwd=tmp_path, text=True).startswith(str(tmp_path))
