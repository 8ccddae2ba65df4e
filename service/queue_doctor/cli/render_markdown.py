"""A report for a ticket or a mail."""

import textwrap
from collections.abc import Iterator

from queue_doctor.cli import wording
from queue_doctor.cli.markdown import bullets, fenced, inline
from queue_doctor.cli.outline import Entry, outline
from queue_doctor.cli.sql_layout import laid_out
from queue_doctor.cli.tool_commands import command_line
from queue_doctor.model.report import Report, Step
from queue_doctor.text import prose

_DEEPEST_HEADING = 6
_WIDTH = 100


def render_markdown(report: Report) -> str:
    blocks = [
        f"# Job queues: {report.status.upper()}",
        inline(report.summary),
        f"Checked at {prose.moment(report.checked_at)}.",
        *(block for entry in outline(report.findings) for block in _finding(entry, report)),
    ]
    if report.omitted:
        blocks += ["## Not shown", inline(wording.omitted(report))]
    if unchecked := wording.unchecked_lines(report):
        blocks += ["## Not checked", bullets(unchecked)]
    return "\n\n".join(blocks)


def render_failure(reason: str) -> str:
    """A mail that says nothing would read as good news."""
    return f"# Job queues: UNKNOWN\n\nThe diagnosis could not run.\n\n{fenced(reason)}"


def _finding(entry: Entry, report: Report) -> Iterator[str]:
    finding = entry.finding
    heading = "#" * min(2 + entry.depth, _DEEPEST_HEADING)
    yield f"{heading} {entry.number} {finding.severity.upper()}: {inline(entry.title)}"
    yield inline(finding.summary)
    if finding.story:
        yield f"> **Story:** {inline(finding.story)}"
    if finding.silenced:
        yield f"**Silenced** until {prose.moment(finding.silenced.until)}: {inline(finding.silenced.reason)}"
        return
    yield inline(finding.explanation)
    for label, lines in (
        ("Trend", wording.chart_lines(finding.chart) if finding.chart else []),
        ("Evidence", wording.evidence_lines(finding.evidence, report.checked_at, _WIDTH)),
        ("Logs", wording.log_lines(finding.logs)),
    ):
        if lines:
            yield f"**{label}**"
            yield fenced("\n".join(lines))
    if finding.recovery:
        yield "**Do**, safest first"
        yield from (_step(number, step) for number, step in enumerate(finding.recovery, 1))
    if finding.avoid:
        yield "**Avoid**"
        yield bullets(finding.avoid)
    yield "**Verify**"
    yield fenced(laid_out(finding.verify, _WIDTH), "sql")


def _step(number: int, step: Step) -> str:
    marker, risk = f"{number}. ", wording.RISKS.get(step.risk)
    commands = [
        *([fenced(command_line(step.tool.name, step.tool.arguments, _WIDTH), "sh")] if step.tool else []),
        *([fenced(laid_out(step.sql, _WIDTH), "sql")] if step.sql else []),
        *([fenced(step.code.text, step.code.language)] if step.code else []),
    ]
    words = marker + inline(wording.with_commands(step.step)) + (f" **({risk})**" if risk else "")
    return "\n\n".join([words, *(textwrap.indent(command, " " * len(marker)) for command in commands)])
