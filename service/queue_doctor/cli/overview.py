"""The first screen of a report: the status, and an entry for each root cause, shorter the more there are."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from queue_doctor.cli import wording
from queue_doctor.cli.outline import Entry, outline
from queue_doctor.cli.terminal import Terminal
from queue_doctor.cli.values import clock
from queue_doctor.model.report import Finding, Report, error_in
from queue_doctor.model.verdict import Severity
from queue_doctor.text import prose
from queue_doctor.text.untrusted import printable

SCREEN_LINES = 24
COLOURS = {"critical": "red", "warning": "yellow", "info": "blue", "healthy": "green", "unknown": "magenta"}
_BODY = 3
_ALWAYS_TOLD = 3
"""However many root causes there are, these first ones get their next step."""
_MOST_SOURCES = 4


class _Room(NamedTuple):
    """How many lines each part of an entry may take. One with no error gives a line of that to its summary."""

    summary: int
    error: int
    step: int
    symptoms: int = 0


_ROOMS = (
    *(_Room(0, 0, 0), _Room(0, 1, 1), _Room(1, 1, 1), _Room(2, 1, 1)),
    *(_Room(2, 1, 1, 1), _Room(2, 1, 2, 1), _Room(3, 2, 3, 2)),
)
_ALL_PARTS = 2
"""The first of those with a summary, an error and a step."""


def status_lines(report: Report, terminal: Terminal, most: int = 5) -> list[Text]:
    summary = report.summary + f" Checked at {prose.moment(report.checked_at)}." * (
        not any(map(is_alarm, report.findings))
    )
    style = f"bold {COLOURS[report.status]}"
    return terminal.paragraph(summary, lead=f"{report.status.upper()}  ", lead_style=style, style="bold", most=most)


def is_alarm(finding: Finding) -> bool:
    return finding.severity is not Severity.INFO and not finding.silenced


def overview(report: Report, terminal: Terminal, height: int = SCREEN_LINES) -> list[Text]:
    lines, entries = status_lines(report, terminal), list(outline(report.findings))
    families = [[each for each in entries if each.path[0] == root.path[0]] for root in entries if not root.depth]
    loud = [family for family in families if any(is_alarm(each.finding) for each in family)]
    quiet = [family[0].finding for family in families if family not in loud]
    if not loud:
        lines += _looked_at(report, terminal)
    notes = _notes(quiet, terminal, 1 if loud else height - len(lines))
    shown = _fitted(loud, report, terminal, height - len(lines) - len(notes))
    gap = [Text()] * (bool(shown) and len(lines) + len(shown) + len(notes) < height)
    return [*lines, *gap, *shown, *notes]


def _fitted(families: Sequence[Sequence[Entry]], report: Report, terminal: Terminal, height: int) -> list[Text]:
    """Each entry in turn is given more room, for as long as all of them fit."""
    drawn = [[_entry(family, room, report, terminal) for room in _ROOMS] for family in families[:height]]
    levels = [int(place < _ALWAYS_TOLD) for place in range(len(drawn))]

    def lines() -> list[Text]:
        rest = len(families) - len(levels) + report.omitted
        more = terminal.paragraph(f"And {rest:,} more: --full lists them.", style="dim", most=1) if rest else []
        return [*(line for place, level in enumerate(levels) for line in drawn[place][level]), *more]

    while levels and len(lines()) > height:
        levels.pop()
    turns = [(level, place) for level in range(1, len(_ROOMS)) for place in range(len(levels))]
    # Once each has all of its parts, the worst one gets them whole.
    for level, place in sorted(turns, key=lambda turn: (min(turn[0], _ALL_PARTS + 1), turn[1] > 0, *turn)):
        if levels[place] == level - 1:
            levels[place] += 1
            levels[place] -= len(lines()) > height
    return lines()


def _entry(family: Sequence[Entry], room: _Room, report: Report, terminal: Terminal) -> list[Text]:
    finding, error = family[0].finding, error_in(family[0].finding.evidence)
    symptoms = [
        each.finding.rule + f" in {queues_of(each.finding)}" * (each.finding.queues != finding.queues)
        for each in family[1:]
    ]
    step = wording.with_commands(finding.recovery[0].step) if finding.recovery else ""
    parts = (
        (finding.summary, "", room.summary if error else max(room.summary, room.error)),
        (error, "Error: ", room.error),
        (prose.listing(symptoms) if symptoms else "", "Leads to: ", room.symptoms),
        (step, "Next: ", room.step),
    )
    lines = [heading(family[0], report, terminal)]
    for text, lead, most in parts:
        lines += terminal.paragraph(text, lead=lead, indent=_BODY, lead_style="dim", most=most) if text and most else []
    return lines


def queues_of(finding: Finding) -> str:
    others = len(finding.queues) + finding.queues_omitted - 1
    return prose.name(finding.queues[0] if finding.queues else finding.source) + f" and {others:,} more" * (others > 0)


def heading(entry: Entry, report: Report, terminal: Terminal) -> Text:
    """One line: how bad, where, since when, and the id by which to ask for more."""
    finding, now = entry.finding, report.checked_at
    lead = f"{entry.number} {finding.severity.upper()}  "
    has_twins = len({each.source for each in report.findings}) > 1 and finding.queues
    places = [queues_of(finding) + f" ({prose.name(finding.source)})" * bool(has_twins), queues_of(finding)]
    times = [""]
    if finding.since:
        since = f", {'since' if finding.ongoing else 'ended, from'} {clock(finding.since, now)} UTC"
        brief = f", {'for' if finding.ongoing else 'ended, age'} {prose.duration(now - finding.since)}"
        times = [f"{since} ({prose.duration(now - finding.since)})", since, brief]
    room = terminal.width - len(lead) - len(finding.id) - 2
    place, time = next(
        ((place, time) for place in places for time in times if cell_len(place + time) <= room), (places[-1], times[-1])
    )
    where = Text(place, style="bold")
    where.truncate(max(8, room - len(time)), overflow="ellipsis")
    padding = " " * max(2, room + 2 - where.cell_len - len(time))
    return Text.assemble(
        (lead, f"bold {COLOURS[finding.severity]}"), where, time, padding, (printable(finding.id), "dim")
    )


def _notes(findings: Sequence[Finding], terminal: Terminal, height: int) -> list[Text]:
    """A line or two for each while there is room, and one for all the rest."""
    lines: list[Text] = []
    for place, each in enumerate(findings):
        if height - len(lines) < 3 and (findings[place + 1 :] or height - len(lines) < 2):
            rest = ", ".join(f"{each.rule} in {queues_of(each)}" for each in findings[place:])
            return lines + terminal.paragraph(rest, lead="Also noted: ", lead_style="blue", most=1)
        lead = "Silenced: " if each.silenced else "Note: "
        lines += terminal.paragraph(each.summary, lead=lead, lead_style="blue", most=2)
    return lines


def _looked_at(report: Report, terminal: Terminal) -> list[Text]:
    sources = [
        f"{each.system} in {prose.name(each.source)} ({prose.plural(each.queues, 'queue')}, {each.rules} rules)"
        for each in report.examined[:_MOST_SOURCES]
    ]
    if more := len(report.examined[_MOST_SOURCES:]):
        sources.append(prose.plural(more, "more source"))
    lines = terminal.paragraph(prose.listing(sources), lead="Looked at: ", lead_style="dim", most=3) if sources else []
    return lines + not_checked(report, terminal)


def not_checked(report: Report, terminal: Terminal) -> list[Text]:
    rules = list(dict.fromkeys(each.rule for each in report.unchecked))
    text = (
        f"{', '.join(rules)}. --full says why."
        if len(rules) <= 6
        else f"{len(rules)} rules. --full says which, and why."
    )
    return terminal.paragraph(text, lead="Not checked: ", lead_style="magenta", most=2) if rules else []
