"""A report in a terminal: the overview, and then the details of one finding or of all."""

from enum import IntEnum, auto

from rich.text import Text

from queue_doctor.cli import wording
from queue_doctor.cli.outline import Entry, outline
from queue_doctor.cli.overview import COLOURS, heading, is_alarm, not_checked, overview, status_lines
from queue_doctor.cli.sql_layout import laid_out
from queue_doctor.cli.terminal import Terminal
from queue_doctor.cli.tool_commands import command_line
from queue_doctor.model.report import Report, Step
from queue_doctor.text import prose

MOST_LINES = 60
_LABEL_WIDTH = 10


class _Detail(IntEnum):
    """How much of a finding is shown. Each level leaves out something more."""

    EVERYTHING = auto()
    NO_PROOF = auto()
    NO_SCRIPTS = auto()
    LITTLE_EVIDENCE = auto()
    NO_COMMANDS = auto()
    FIRST_STEPS = auto()


def brief_report(report: Report, terminal: Terminal) -> list[Text]:
    """The overview and the worst finding, with as much of that as fits. A command is shown whole or not at all."""
    lines = overview(report, terminal)
    alarms = [entry for entry in outline(report.findings) if is_alarm(entry.finding)]
    if not alarms:
        return lines
    worst = next(entry for entry in outline(report.findings) if entry.path == alarms[0].path[:1])
    for detail in _Detail:
        hint = "For the rest of it, with every command:" if detail > _Detail.EVERYTHING else "For one finding:"
        end = [
            Text(),
            *not_checked(report, terminal),
            *terminal.paragraph(f"--full prints all findings. {hint}", style="dim"),
            *terminal.verbatim(f"queue-doctor diagnose {worst.finding.id}"),
        ]
        body = [Text(), *_finding(worst, report, terminal, detail)]
        if len(lines) + len(body) + len(end) <= MOST_LINES:
            break
    return [*lines, *body[: MOST_LINES - len(lines) - len(end)], *end]


def full_report(report: Report, terminal: Terminal) -> list[Text]:
    lines = overview(report, terminal) if report.findings else status_lines(report, terminal, most=100)
    for entry in outline(report.findings):
        lines += [Text(), *_finding(entry, report, terminal)]
    if report.omitted:
        lines += [Text(), *terminal.paragraph(wording.omitted(report))]
    if unchecked := wording.unchecked_lines(report):
        lines += [Text(), Text("Not checked", style="bold magenta")]
    return lines + [line for each in unchecked for line in terminal.paragraph(each, lead="- ")]


def one_finding(entry: Entry, report: Report, terminal: Terminal) -> list[Text]:
    is_doubtful = report.age_seconds is not None or not report.complete
    return status_lines(report, terminal) * is_doubtful + _finding(entry, report, terminal)


def _finding(entry: Entry, report: Report, terminal: Terminal, detail: _Detail = _Detail.EVERYTHING) -> list[Text]:
    finding, is_short = entry.finding, detail >= _Detail.LITTLE_EVIDENCE
    lines = [Text("-" * terminal.width, style=COLOURS[finding.severity]), heading(entry, report, terminal)]

    def labelled(label: str, texts: list[str], most: int = 1000) -> None:
        for index, text in enumerate(texts):
            lead = ("" if index else label).ljust(_LABEL_WIDTH)
            lines.extend(terminal.paragraph(text, lead=lead, lead_style="dim", most=most))

    is_in_the_overview = detail > _Detail.EVERYTHING and len(finding.summary) < 2 * terminal.width
    labelled("What", [] if is_short or is_in_the_overview else [finding.summary])
    labelled("Cause", [prose.sentence(f"{entry.role}.")] if finding.caused_by else [])
    labelled("Story", [finding.story] if finding.story else [], 3 if is_short else 1000)
    if finding.silenced:
        labelled("Silenced", [f"Until {prose.moment(finding.silenced.until)}: {finding.silenced.reason}"])
        return lines
    labelled("Why", [finding.explanation], 4 if is_short else 1000)
    if finding.chart:
        bars = wording.BARS if terminal.console.encoding.startswith("utf") else wording.PLAIN_BARS
        title, *rows = wording.chart_lines(finding.chart, bars)
        labelled("Trend", [title], 1)
        colours = (COLOURS[finding.severity], "dim")
        lines += [Text(" " * _LABEL_WIDTH + row, style=colour) for row, colour in zip(rows, colours, strict=False)]
    evidence = wording.evidence_lines(finding.evidence, report.checked_at, terminal.width - _LABEL_WIDTH)
    labelled("Evidence", evidence[: 3 if is_short else None], 1 if is_short else 1000)
    labelled("Logs", wording.log_lines(finding.logs)[-3 if is_short else 0 :], 1 if is_short else 1000)
    # Before the steps, since the end of a finding is what gives way.
    labelled("Avoid", finding.avoid[: 2 if detail is _Detail.FIRST_STEPS else None])
    for number, step in enumerate(finding.recovery[: 3 if detail is _Detail.FIRST_STEPS else None], 1):
        lead, risk = ("Do" * (number == 1)).ljust(_LABEL_WIDTH) + f"{number}. ", wording.RISKS.get(step.risk)
        words = wording.with_commands(step.step) + (f" [{risk}]" if risk else "")
        lines += terminal.paragraph(words, lead=lead, lead_style="dim") + _commands(step, terminal, detail)
    if detail is _Detail.EVERYTHING:
        labelled("Verify", ["This shows the evidence again:"])
        lines += terminal.verbatim(laid_out(finding.verify, terminal.width))
    return lines


def _commands(step: Step, terminal: Terminal, detail: _Detail) -> list[Text]:
    """They start at the margin, since an indented script does not always run as it is pasted."""
    own = [command_line(step.tool.name, step.tool.arguments, terminal.width)] if step.tool else []
    scripts = [*([laid_out(step.sql, terminal.width)] if step.sql else []), *([step.code.text] if step.code else [])]
    lines = [line for each in own * (detail < _Detail.NO_COMMANDS) for line in terminal.verbatim(each)]
    if scripts and detail < _Detail.NO_SCRIPTS:
        lines += terminal.paragraph("Or, by hand:", indent=_LABEL_WIDTH + 3, style="dim") if own else []
        lines += [line for each in scripts for line in terminal.verbatim(each)]
    return lines
