"""The commands as a person uses them, with the database's URL or with only a service's."""

import json
import re
import shlex
import tempfile
from importlib.resources import files
from types import SimpleNamespace

import pytest

from queue_doctor.cli.run_tool import run_tool
from queue_doctor.model.callers import digest
from tests.support.commands import TOKEN, clean_environment, run, service
from tests.support.forked import Forked
from tests.support.lab import eventually, variables
from tests.support.servers import fresh_lab

OPERATOR = "operator-token-0123456789abcdef"


@pytest.fixture(scope="module")
def lab(server_url, node, tmp_path_factory):
    with fresh_lab(server_url, node) as lab:
        boss, directory = lab.start(), tmp_path_factory.mktemp("terminal")
        boss.complete_jobs("calm", 3)
        lab.failed = boss.fail_jobs("mail", 25, "new Error('no such mailbox ' + n)")
        lab.allow_writes()
        config, lab.audit = directory / "config.toml", directory / "audit.log"
        config.write_text(f'[[tokens]]\nname = "ana"\nsha256 = "{digest(OPERATOR)}"\npermissions = ["read", "retry"]')
        with service(lab.environment(config=config, audit_log=lab.audit)) as running:
            lab.remote = variables(url=running.url, token=TOKEN) | {"DATABASE_URL": "postgres://laptop.invalid/dev"}
            yield lab


@pytest.fixture(params=["direct", "remote"])
def environment(request, lab):
    return lab.remote if request.param == "remote" else lab.environment()


def test_the_report_is_brief_and_names_the_way_to_the_rest(environment):
    brief = run("diagnose", environment=environment)
    assert (brief.returncode, len(brief.stdout.splitlines()) <= 60) == (1, True)
    assert re.search(r"Error: no such mailbox \d+\n   Next: ", brief.stdout)
    assert re.search("▁{28}[▁-█]{2}  latest ", brief.stdout)
    one = run(*shlex.split(brief.stdout.splitlines()[-1])[1:], environment=environment).stdout
    assert ("\nqueue-doctor retry-all-failed --queue mail " in one, "\nUPDATE " in one, "Verify" in one) == (True,) * 3
    gone = run("diagnose", "retry-storm-0", environment=environment)
    assert (gone.returncode, "No finding has the id" in gone.stderr) == (3, True)
    healthy = run("diagnose", "--queue", "calm", environment=environment)
    assert (healthy.returncode, "Looked at: pg-boss in pgboss (1 queue, " in healthy.stdout) == (0, True)
    assert len(healthy.stdout.splitlines()) <= 6


def test_a_tool_prints_a_table_or_its_json(lab, environment):
    table = run("failed-jobs", "--queue", "mail", "--limit", "3", environment=environment).stdout
    answer = json.loads(run("failed-jobs", "--queue", "mail", "--limit", "3", "--json", environment=environment).stdout)
    assert re.findall(r"^([0-9a-f-]{36})  ", table, re.M) == [job["id"] for job in answer["jobs"]]
    assert "no such mailbox" in run("job-detail", lab.failed[-1], environment=environment).stdout
    wrong = run("failed-jobs", "--window-hours", "0", "--json", environment=environment)
    assert (wrong.returncode, json.loads(wrong.stdout)["code"], "--window-hours" in wrong.stderr) == (
        3,
        "bad-argument",
        True,
    )


def test_an_action_shows_its_dry_run_and_asks(lab):
    operator, (first, second, third) = lab.remote | variables(token=OPERATOR), lab.failed[:3]
    retry = ("retry-jobs", "--queue", "mail")
    refused = run(*retry, first, "--yes", environment=lab.remote)
    assert (refused.returncode, 'lacks the permission "retry"' in refused.stderr) == (3, True)
    assert "QUEUE_DOCTOR_ACTIONS lacks" in run(*retry, first, "--yes", environment=lab.environment()).stderr
    unasked = run(*retry, "--job-ids", f"{first},{second}", environment=operator)
    assert (unasked.returncode, "Would retry 2 jobs" in unasked.stdout, "--yes" in unasked.stderr) == (3, True, True)
    assert run(*retry, first, environment=operator, typed="n\n").returncode == 3
    assert (run(*retry, first, "--dry-run", environment=operator).returncode, lab.count("mail", "failed")) == (0, 25)

    assert "Retried 2 jobs" in run(*retry, first, second, environment=operator, typed="y\n").stdout
    direct = run(*retry, first, third, "--yes", "--json", environment=lab.environment(actions="retry"))
    assert (direct.returncode, json.loads(direct.stdout)["succeeded"], lab.count("mail", "failed")) == (1, [third], 22)
    assert ('"token":"ana"' in lab.audit.read_text(), '"event":"intent"' in direct.stderr) == (True, True)
    postmortem = run("timeline", "--format", "markdown", environment=lab.remote).stdout
    assert re.search(r"Began:.*Ended:.*no such mailbox.*25 jobs at its worst.*Retried 2 jobs", postmortem, re.S)


@pytest.mark.parametrize("name", ["retry_all_failed", "clean_queue"])
def test_a_yes_spares_the_jobs_that_fail_while_it_is_awaited(server_url, node, monkeypatch, name):
    [tool] = (
        each
        for each in json.loads(files("queue_doctor.cli").joinpath("tools.json").read_bytes())
        if each["name"] == name
    )
    arguments = {"queue": "mail"} | ({"status": "failed"} if name == "clean_queue" else {})
    with fresh_lab(server_url, node) as lab:
        _, _, late = lab.start().fail_jobs("mail", 3)
        lab.allow_writes()
        lab.sql("UPDATE pgboss.job SET completed_on = now() - interval '1 minute'")
        lab.sql("UPDATE pgboss.job SET state = 'active' WHERE id = %s", late)

        def fail_one_more_and_agree():
            # Cleaning spares the last 10 seconds by itself.
            lab.sql(
                "UPDATE pgboss.job SET state = 'failed', completed_on = now() - %s::interval WHERE id = %s",
                "10 seconds" if name == "clean_queue" else "0",
                late,
            )
            return "y\n"

        for variable, value in lab.environment(actions="retry-all,clean").items():
            monkeypatch.setenv(variable, value)
        monkeypatch.setattr("sys.stdin", SimpleNamespace(readline=fail_one_more_and_agree))
        assert run_tool(tool, arguments, as_json=False, form=None, is_confirmed=False) == 0
        assert lab.count("mail", "failed") == 1


def test_watch_follows_the_queues(lab):
    with tempfile.NamedTemporaryFile("r") as screen:
        arguments = ["watch", "--interval", "1", "--queue", "calm"]
        with Forked(arguments, clean_environment(lab.remote), screen.name, screen.name) as watching:
            try:
                eventually(lambda: "HEALTHY" in screen.read())
                lab.sql("INSERT INTO pgboss.job (name) VALUES ('calm')")
                lab.backdate("calm", "2h")
                eventually(lambda: "calm is " in screen.read())
            finally:
                watching.terminate()
