"""The commands, as far as they go without a database."""

import hashlib
import subprocess
import sys
from importlib.metadata import version

import pytest

from queue_doctor import __version__
from queue_doctor.tools import ACTIONS, TOOLS
from tests.support.commands import run
from tests.support.lab import variables


@pytest.mark.parametrize("program", ["queue-doctor", "queue-doctor-bridge", "mcp-queue-doctor"])
def test_version(program):
    assert run("--version", program=program).stdout == f"{program} {__version__}\n"


@pytest.mark.parametrize("arguments", [[], ["diagnoze"], ["diagnose", "--jsn"], ["diagnose"], ["explain", "storm"]])
def test_a_usage_error_exits_3_and_not_as_a_verdict(arguments):
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr
    assert "Traceback" not in done.stderr


def test_the_service_refuses_to_start_without_a_token():
    done = run("serve", environment=variables(database_url="postgres://db/app"))
    assert done.returncode == 3
    assert "queue-doctor token" in done.stderr


def test_a_token_is_alone_on_stdout_and_never_repeats():
    first, second = run("token"), run("token")
    assert first.stdout != second.stdout
    assert hashlib.sha256(first.stdout.strip().encode()).hexdigest() in first.stderr


def test_explain_lists_the_rules_and_prints_a_page():
    assert "retention-window" in run("explain").stdout
    assert "875 jobs" in run("explain", "retry-storm").stdout


def test_grants_need_no_database():
    assert 'GRANT USAGE ON SCHEMA "jobs" TO "ops"' in run("grants", "--schema", "jobs", "--role", "ops").stdout
    assert '"bus".messages' in run("grants", "--backend", "cortex").stdout
    assert run("grants", "--role", 'x"; DROP').returncode == 3


def test_every_tool_is_a_command_and_help_loads_none_of_them():
    probe = "import sys, queue_doctor.cli.main as m; m.app(['--help'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    assert {tool.name.replace("_", "-") for tool in (*TOOLS, *ACTIONS)} <= {*words}
    assert {"pydantic", "psycopg", "asyncio", "rich"}.isdisjoint(words)


def test_the_shell_completes_commands_and_their_flags():
    def completed(line):
        asked = {"_QUEUE_DOCTOR_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return run(environment=asked, as_installed=True).stdout.split()

    assert (completed("queue-doctor fail"), completed("queue-doctor retry-jobs --dr")) == (
        ["failed-jobs"],
        ["--dry-run"],
    )


def test_the_version_is_the_distributions():
    assert __version__ == version("queue-doctor")
