"""The parts of a report that read the same in a terminal and in Markdown."""

import math
import re
from collections.abc import Mapping
from datetime import datetime

from pydantic import JsonValue

from queue_doctor.cli.tool_commands import command_name, manifest
from queue_doctor.cli.values import in_words, is_known, label, phrase
from queue_doctor.model.report import Chart, Logs, LogStatus, Report
from queue_doctor.model.verdict import Risk
from queue_doctor.model.wire import rfc3339
from queue_doctor.text import prose

RISKS = {Risk.REVERSIBLE: "reversible", Risk.RERUNS: "may run work twice", Risk.DESTRUCTIVE: "DESTRUCTIVE"}
BARS, PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.-=+*%#"


def omitted(report: Report) -> str:
    return f"{prose.plural(report.omitted, 'more finding')} not shown. Raise --limit, or pass --queue or --rule."


def with_commands(step: str) -> str:
    """A step names tools as Claude knows them, and a person knows them as commands."""
    tools = "|".join(tool["name"] for tool in manifest() if not tool["isAction"] and "_" in tool["name"])
    return re.sub(rf"(?<![\w.`\"])({tools})\b(?![(\"])", lambda found: f"`queue-doctor {command_name(found[1])}`", step)


def unchecked_lines(report: Report) -> list[str]:
    rules_by_reason: dict[tuple[str | None, str], list[str]] = {}
    for entry in report.unchecked:
        rules_by_reason.setdefault((entry.source, entry.reason), []).extend([entry.rule, *entry.also_rules])
    return [
        f"{', '.join(dict.fromkeys(rules))}{f' in {source}' if source else ''}: {reason}"
        for (source, reason), rules in rules_by_reason.items()
    ]


def log_lines(logs: Logs) -> list[str]:
    if logs.status is LogStatus.NOTHING_FOUND:
        return ["Searched, and found no line from this queue at that time.", *filter(None, [logs.reason])]
    if logs.status is LogStatus.NOT_SEARCHED:
        return []
    return [*(f"{rfc3339(line.time)} {line.line}" for line in logs.lines), *filter(None, [logs.reason])]


def evidence_lines(evidence: Mapping[str, JsonValue], now: datetime, width: int) -> list[str]:
    """Short facts share a line. Long ones, and each member of a list of objects, get their own."""
    lines: list[str] = []
    own_lines: list[str] = []
    for key, value in ((key, value) for key, value in evidence.items() if is_known(value)):
        fact = phrase(key, value, now)
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            own_lines += [f"{label(key).removesuffix('s')} ({in_words(key, item, now)})" for item in value]
        elif len(fact) > 2 * width / 3:
            own_lines.append(fact)
        elif lines and len(lines[-1]) + len(fact) + 2 <= width:
            lines[-1] += f"; {fact}"
        else:
            lines.append(fact)
    return lines + own_lines


def chart_lines(chart: Chart, bars: str = BARS) -> list[str]:
    """The sign and, to the same scale, its usual. A space is a time of which nothing is known."""
    known = [point for point in chart.points if point is not None]
    top = max(*known, chart.usual or 0) or 1

    def bar(value: float | None) -> str:
        return " " if value is None else bars[math.ceil((len(bars) - 1) * min(1, max(0, round(value / top, 2))))]

    def figure(value: float) -> str:
        if chart.unit == "seconds":
            return prose.run_time(value) if value else "0s"
        return (prose.rate(value / 60) if value else "none") if chart.unit == "per minute" else prose.figure(value)

    latest = chart.points[-1]
    states = [f"latest {figure(latest)}"] if latest is not None else []
    states += [f"at most {figure(max(known))}"] * (latest != max(known))
    usually = (
        f"{bar(chart.usual) * len(chart.points)}  usually {figure(chart.usual)}" if chart.usual is not None else ""
    )
    return [
        f"{chart.title} in {prose.name(chart.queue)} over the last {prose.duration(chart.span_seconds)}"
        + (":" if usually else " (no usual is on record):"),
        f"{''.join(map(bar, chart.points))}  {', '.join(states)}",
        *filter(None, [usually]),
    ]
