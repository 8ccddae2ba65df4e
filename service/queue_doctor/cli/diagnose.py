"""The `diagnose` and `watch` commands."""

import asyncio
import time
from typing import Any

from rich.text import Text

from queue_doctor.cli import COULD_NOT_RUN
from queue_doctor.cli.calls import call_once, connected, print_json, print_problem
from queue_doctor.cli.outline import outline
from queue_doctor.cli.overview import SCREEN_LINES, overview
from queue_doctor.cli.render_markdown import render_failure, render_markdown
from queue_doctor.cli.render_report import brief_report, full_report, one_finding
from queue_doctor.cli.terminal import Terminal
from queue_doctor.model.errors import BadArgumentError, DoctorError, NotFoundError
from queue_doctor.model.report import Report, Status
from queue_doctor.text import prose

_EXIT_CODES = {Status.HEALTHY: 0, Status.WARNING: 1, Status.CRITICAL: 2, Status.UNKNOWN: COULD_NOT_RUN}
_EVERY_FINDING = 500
_REST = 9
"""After a diagnosis, `watch` rests for at least this many times as long as it took."""


def run_diagnose(arguments: dict[str, Any], form: str, finding_id: str | None, *, is_full: bool) -> int:
    if finding_id and form != "text":
        raise BadArgumentError("A finding's id goes only with text. With --format, narrow by --rule and --queue.")
    if form != "json":
        limit = arguments["limit"] or (_EVERY_FINDING if form == "text" else None)
        arguments = arguments | {"forTerminal": True, "limit": limit}
    try:
        answer = call_once("diagnose", arguments, for_a_program=form == "json")
    except DoctorError as error:
        if form == "json":
            print_problem(error)
        elif form == "markdown":
            print(render_failure(str(error)))
        raise
    report, terminal = Report.model_validate(answer), Terminal()
    if form == "json":
        print_json(answer)
    elif form == "markdown":
        print(render_markdown(report))
    elif finding_id:
        terminal.show(_asked_for(finding_id.strip(), report, terminal))
    else:
        terminal.show((full_report if is_full else brief_report)(report, terminal))
    return _EXIT_CODES[report.status]


def _asked_for(wanted: str, report: Report, terminal: Terminal) -> list[Text]:
    """By its id, or by the rule that the id begins with."""
    entries = [entry for entry in outline(report.findings) if wanted in (entry.finding.id, entry.finding.rule)]
    if not entries:
        nearest = prose.did_you_mean(wanted, (each.id for each in report.findings))
        raise NotFoundError(f'No finding has the id "{prose.name(wanted)}" now.{nearest} {report.summary}')
    return [line for entry in entries for line in one_finding(entry, report, terminal)]


async def watch(arguments: dict[str, Any], seconds: float) -> None:
    """It keeps one session, so that rules which compare two readings can run. In a pipe it prints each overview."""
    has_answered = False
    async with connected() as call:
        while True:
            started_at, terminal = time.monotonic(), Terminal()
            try:
                report = Report.model_validate(
                    await call("diagnose", arguments | {"forTerminal": True, "limit": _EVERY_FINDING})
                )
                height = terminal.console.height - 2 if terminal.console.is_terminal else SCREEN_LINES
                lines, has_answered = overview(report, terminal, max(8, height)), True
            except DoctorError as error:
                if error.code in ("bad-argument", "not-found") and not has_answered:
                    raise
                # The last overview must not stay up, as if it were still true.
                lines = terminal.paragraph(str(error), lead="UNKNOWN  ", lead_style="bold magenta")
            rest = max(seconds, _REST * (time.monotonic() - started_at))
            footer = (
                f"At {time.strftime('%H:%M:%S', time.gmtime())} UTC. Again in {prose.duration(rest)}; Ctrl-C stops it."
            )
            terminal.console.clear()
            terminal.show(
                [*lines, *terminal.paragraph(footer, style="dim"), *[Text()] * (not terminal.console.is_terminal)]
            )
            await asyncio.sleep(rest)
