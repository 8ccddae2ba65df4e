"""Runs one tool for a command. An action shows its dry run, and asks, before it changes anything."""

import sys
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from queue_doctor.cli import COULD_NOT_RUN
from queue_doctor.cli.calls import Answer, call_once, print_json, print_problem
from queue_doctor.cli.postmortem import render_postmortem
from queue_doctor.cli.render_answer import render_answer
from queue_doctor.cli.render_info import render_info
from queue_doctor.cli.terminal import Terminal
from queue_doctor.cli.tool_commands import with_flags
from queue_doctor.model.errors import BadArgumentError, DoctorError, RefusedError
from queue_doctor.model.events import Timeline
from queue_doctor.model.server_info import ServerInfo

_PARTLY_DONE = 1
_WHOLE_TIMELINE = 500


def run_tool(
    tool: Mapping[str, Any], arguments: dict[str, Any], *, as_json: bool, form: str | None, is_confirmed: bool
) -> int:
    if form not in (None, "text", "json", "markdown") or (as_json and form not in (None, "json")):
        raise BadArgumentError("--format takes text, json or markdown, and --json is the same as --format json.")
    as_json |= form == "json"
    try:
        if tool["isAction"] and not (is_confirmed or arguments.get("dryRun")):
            dry_run = call_once(tool["name"], {**arguments, "dryRun": True})
            _confirm(dry_run, tool, to_stderr=as_json)
            arguments = arguments | dry_run.get("confirmWith", {})
        answer = call_once(tool["name"], ({"limit": _WHOLE_TIMELINE} if form == "markdown" else {}) | arguments)
    except DoctorError as error:
        if as_json:
            print_problem(error)
        print(with_flags(str(error), tool), file=sys.stderr)
        return COULD_NOT_RUN
    if as_json:
        print_json(answer)
    elif form == "markdown":
        print(render_postmortem(Timeline.model_validate(answer)))
    elif tool["name"] == "server_info":
        render_info(ServerInfo.model_validate(answer), Terminal())
    else:
        render_answer(answer, tool, Terminal())
    if tool["isAction"]:
        return _PARTLY_DONE if answer["errorCount"] or answer["notFound"] or not answer["complete"] else 0
    return 0 if answer.get("complete", True) else COULD_NOT_RUN


def _confirm(dry_run: Answer, tool: Mapping[str, Any], *, to_stderr: bool) -> None:
    render_answer(dry_run, tool, Terminal(Console(stderr=to_stderr, highlight=False)))
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    reply = sys.stdin.readline()
    if reply.strip().lower() not in ("y", "yes"):
        raise RefusedError(
            "Nothing was changed." if reply else "\nNothing was changed. To act without asking, pass --yes."
        )
