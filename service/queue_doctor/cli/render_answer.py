"""Any tool's answer for a person: its plain fields as lines, and its lists as tables."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from queue_doctor.cli.terminal import Terminal
from queue_doctor.cli.tool_commands import with_flags
from queue_doctor.cli.values import in_words, is_known, label
from queue_doctor.cli.wording import with_commands
from queue_doctor.text.untrusted import printable

_DOCUMENTS = ("payload", "output", "options", "progress")
"""They hold a job's own JSON, which is shown as it is."""
_SAID_ELSEWHERE = (
    "checkedAt",
    "truncated",
    "complete",
    "unchecked",
    "leftOut",
    "nextOffset",
    "confirmWith",
    "summary",
    "notes",
    "total",
)
_IN_THE_SUMMARY = ("source", "queue", "dryRun", "count", "errorCount", "releasedParentCount", "alsoChangedCount")
_FOR_PROGRAMS = ("findingId", "causeId", "delayed")
_SENTENCES = ("settings", "headline", "note", "message", "error", "summary", "line")
"""The columns that are first to get a line of their own under the row."""
_FIRST = ("at", "time", "source", "queue", "id", "key", "state", "stuck", "oldestWaitSeconds", "ageSeconds")
_FEW = 5
_GAP = "  "


def render_answer(answer: Mapping[str, Any], tool: Mapping[str, Any], terminal: Terminal) -> None:
    now = datetime.fromisoformat(answer["checkedAt"]) if "checkedAt" in answer else datetime.now(UTC)
    for gap in answer.get("unchecked", ()):
        terminal.say(
            ": ".join(filter(None, [gap["source"], gap["reason"]])), lead="Not checked: ", lead_style="magenta"
        )
    if "summary" in answer:
        terminal.say(answer["summary"], style="bold")
    skipped = [*_SAID_ELSEWHERE, *_IN_THE_SUMMARY * tool["isAction"]]
    if tool["isAction"]:
        # A sample helps to decide. Afterwards, a few ids say which jobs to watch.
        skipped += ["succeeded"] if answer["dryRun"] else ["sample", *["succeeded"] * (answer["count"] > _FEW)]
    fields = {key: value for key, value in answer.items() if key not in skipped}
    tables = {key: rows for key, rows in fields.items() if key not in _DOCUMENTS and _is_table(rows)}
    plain = {key: value for key, value in fields.items() if key not in tables and is_known(value)}
    plain = {key: value for key, value in plain.items() if value or not key.endswith("Omitted")}
    width = max((len(label(key)) for key in plain), default=0) + len(_GAP)
    for key, value in plain.items():
        lead = label(key).ljust(width)
        if key in _DOCUMENTS and isinstance(value, dict | list):
            terminal.show(
                [Text(lead, style="dim"), *terminal.verbatim(json.dumps(value, indent=2, ensure_ascii=False))]
            )
        else:
            terminal.say(in_words(key, value, now), lead=lead, lead_style="dim")
    for place, (key, rows) in enumerate(tables.items()):
        terminal.show([Text()] * bool(place or plain))
        of_total = f", {len(rows):,} of {answer['total']:,}" if not place and "total" in answer else ""
        terminal.show(_table(label(key).capitalize() + of_total, rows, now, terminal))
    if not tables and not tool["isAction"] and (empty := [key for key, value in fields.items() if value == []]):
        terminal.say(f"No {label(empty[0])}{'' if answer.get('complete', True) else ' in what could be read'}.")
    for note in (*answer.get("notes", ()), *filter(None, [answer.get("leftOut")])):
        terminal.say(with_commands(with_flags(note, tool)), style="dim")
    if answer.get("nextOffset") and not answer.get("leftOut"):
        terminal.say(f"There are more: pass --offset {answer['nextOffset']}.", style="dim")


def _is_table(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def _table(title: str, answers: Sequence[Mapping[str, Any]], now: datetime, terminal: Terminal) -> Iterator[Text]:
    """In a pipe each row is one line. In a terminal, the columns that do not fit go under their row."""
    rows = [_cells(row, now) for row in answers]
    keys = [key for key in dict.fromkeys(key for row in rows for key in row) if any(row.get(key) for row in rows)]
    # With several queues, their settings would crowd out their counts.
    keys = [key for key in keys if key != "settings" or not rows[1:]]
    alike = [key for key in keys if len({row.get(key) for row in rows}) == 1]
    shared = [
        key for key in alike if key == "source" or (rows[1:] and key not in _SENTENCES and key not in ("id", "at"))
    ]
    said_once = "; ".join(f"{label(key)}: {rows[0][key]}" for key in shared)
    yield from terminal.paragraph(title + f" ({said_once})" * bool(shared), style="bold")
    columns = sorted(
        (key for key in keys if key not in shared),
        key=lambda key: (key in _SENTENCES, _FIRST.index(key) if key in _FIRST else len(_FIRST)),
    )
    widths = {key: max(cell_len(label(key)), *(cell_len(row.get(key, "")) for row in rows)) for key in columns}
    under: list[str] = []
    room = terminal.console.width + len(_GAP) if terminal.console.is_terminal else float("inf")
    while columns[1:] and sum(widths[key] + len(_GAP) for key in columns) > room:
        under.insert(0, columns.pop())

    def line(cells: Mapping[str, str], style: str = "") -> Text:
        texts = [cells.get(key) or "-" for key in columns]
        padded = (text + " " * (widths[key] - cell_len(text)) for key, text in zip(columns, texts, strict=True))
        return Text(_GAP.join(padded).rstrip(), style=style)

    yield line({key: label(key).upper() for key in columns}, "dim")
    for row in rows:
        yield line(row)
        if rest := "; ".join(
            row[key] if key in _SENTENCES else f"{label(key)}: {row[key]}" for key in under if row.get(key)
        ):
            yield from terminal.paragraph(rest, indent=4, style="dim")


def _cells(row: Mapping[str, Any], now: datetime) -> dict[str, str]:
    flat = {
        key: each
        for name, value in row.items()
        for key, each in (value.items() if name == "counts" else [(name, value)])
    }
    return {
        key: printable(in_words(key, value, now)) if is_known(value) and value is not False else ""
        for key, value in flat.items()
        if key not in _FOR_PROGRAMS
    }
