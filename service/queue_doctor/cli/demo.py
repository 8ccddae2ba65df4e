"""The `demo` command. It ignores the user's settings, so it cannot reach a database that it did not create."""

import json
import os
import signal
import sys
import sysconfig
import time
from pathlib import Path

from queue_doctor.api import server
from queue_doctor.cli.calls import call_once, print_json
from queue_doctor.cli.render_report import brief_report
from queue_doctor.cli.startup import start_logging
from queue_doctor.cli.terminal import Terminal
from queue_doctor.demo.stage import STAGED, sick_queues
from queue_doctor.model.callers import new_token
from queue_doctor.model.errors import BadArgumentError, SettingsError
from queue_doctor.model.report import Report
from queue_doctor.settings.load import load_settings
from queue_doctor.settings.values import Listen
from queue_doctor.settings.variables import Settings


def run_demo(backend: str, *, as_json: bool, keep_serving: bool) -> None:
    names = [*(each.name for each in STAGED), "all"]
    if backend not in names:
        raise BadArgumentError(f"--backend takes one of: {', '.join(names)}.")
    started_at = time.monotonic()

    def progress(text: str) -> None:
        print(f"[{time.monotonic() - started_at:3.0f}s] {text}", file=sys.stderr, flush=True)

    start_logging("warn")
    for name in [name for name in os.environ if name.startswith("PG")]:
        # libpq would fill in a host address or a service from these.
        del os.environ[name]
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with sick_queues([each for each in STAGED if backend in (each.name, "all")], progress) as url:
        settings = load_settings({"QUEUE_DOCTOR_DATABASE_URL": url, "QUEUE_DOCTOR_TOKEN": new_token()})
        progress("Diagnosing\n")
        report = call_once("diagnose", {"limit": 50, "forTerminal": not as_json}, settings)
        if as_json:
            print_json(report)
        else:
            terminal = Terminal()
            terminal.show(brief_report(Report.model_validate(report), terminal))
        if keep_serving:
            _serve(settings, url, to_stderr=as_json)
        else:
            progress("The demo's database is gone now. With --serve it stays up, for the other commands.")


def _serve(settings: Settings, database_url: str, *, to_stderr: bool) -> None:
    try:
        listener = server.bind(settings.listen)
    except SettingsError:
        listener = server.bind(Listen(settings.listen.host, 0))
    with listener:
        url, token = f"http://{settings.listen.host}:{listener.getsockname()[1]}", settings.token[0]
        bridge = {
            "command": str(Path(sysconfig.get_path("scripts")) / "queue-doctor-bridge"),
            "env": {"QUEUE_DOCTOR_URL": url, "QUEUE_DOCTOR_TOKEN": token},
        }
        print(
            "\nThe demo is being served until you press Ctrl-C.",
            f'curl -H "Authorization: Bearer {token}" {url}/api/v1/diagnose',
            "For the other commands, such as `queue-doctor watch` or `failed-jobs`:",
            f"export QUEUE_DOCTOR_URL={url} QUEUE_DOCTOR_TOKEN={token}",
            "For Claude Desktop, give those two to the bundle, or put this in claude_desktop_config.json:",
            json.dumps({"mcpServers": {"queue-doctor": bridge}}, indent=2),
            "For `grants`, `map`, or the Verify queries in psql, this role can read the demo's database:",
            f"export QUEUE_DOCTOR_DATABASE_URL='{database_url}'",
            sep="\n\n",
            file=sys.stderr if to_stderr else sys.stdout,
            flush=True,
        )
        server.serve(settings, listener, lambda: settings)
