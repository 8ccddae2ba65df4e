"""Writes the files that are derived from the source: `python3 run.py docs`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from queue_doctor.backends import BACKENDS
from queue_doctor.backends.backend import Backend
from queue_doctor.diagnosis.coverage import DOES_NOT_APPLY, why_not
from queue_doctor.metrics.catalog import METRICS
from queue_doctor.model.thresholds import Thresholds
from queue_doctor.rules import RULES
from queue_doctor.rules.shared.rule import Rule
from queue_doctor.settings.values import Listen
from queue_doctor.settings.variables import Settings
from queue_doctor.text import prose
from queue_doctor.tools import TOOLS
from queue_doctor.tools.actions import ACTIONS
from queue_doctor.tools.tool import AnyTool

ROOT = Path(__file__).resolve().parent.parent
_NOTICE = "<!-- Generated from the source by `python3 run.py docs`. -->\n\n"


def references() -> dict[Path, str]:
    return {
        ROOT / "docs/rules.md": _NOTICE + _rules(),
        ROOT / "docs/settings.md": _NOTICE + _settings(),
        ROOT / "docs/tools.md": _NOTICE + _tools(),
        ROOT / "docs/metrics.md": _NOTICE + _metrics(),
        ROOT / "docs/queue-systems.md": _NOTICE + _queue_systems(),
        ROOT / "bridge/queue_doctor_bridge/read_tools.json": _read_tools(),
        ROOT / "service/queue_doctor/cli/tools.json": _commands(),
    }


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(" ".join(cell.split()) for cell in line) + " |\n" for line in lines)


def _field_row(field: FieldInfo) -> list[str]:
    default = f"{field.default.host}:{field.default.port}" if isinstance(field.default, Listen) else field.default
    shown = f"`{json.dumps(default).strip(chr(34))}`" if isinstance(default, str | int | float) else ""
    return [f"`{field.alias}`" + ("" if field.repr else " (secret)"), shown, field.description or ""]


def _rules() -> str:
    pages = (re.sub(r"^#", "##", rule.page, flags=re.M) for rule in RULES)
    lead = "# Rules\n\n`queue-doctor explain RULE` prints these pages. See also the [thresholds](settings.md).\n"
    return "\n".join([lead, *pages])


def _settings() -> str:
    bridge = [
        ["`QUEUE_DOCTOR_URL`", "The service's address. Plain HTTP is refused, except to loopback."],
        ["`QUEUE_DOCTOR_TOKEN` (secret)", "The one token that the bridge sends."],
        ["`QUEUE_DOCTOR_CA_FILE`", "A PEM file, to trust a private CA in place of the system's."],
    ]
    return f"""# Settings

Settings are environment variables. An empty value is unset. Each secret can instead be read from a file: add `_FILE`
to its name. A bad value stops start-up with one message that lists every problem; an unknown variable only warns.

{_table(["Variable", "Default", "Meaning"], map(_field_row, Settings.model_fields.values()))}
## The bridge

{_table(["Variable", "Meaning"], bridge)}
## Thresholds

For example, `QUEUE_DOCTOR_THRESHOLDS='{{"stormMinFailures": 50}}'`.

{_table(["Threshold", "Default", "Meaning"], map(_field_row, Thresholds.model_fields.values()))}"""


def _tools() -> str:
    def argument_row(name: str, schema: dict[str, Any]) -> list[str]:
        default = schema.get("default")
        return [f"`{name}`", "" if default is None else f"`{default}`", schema.get("description", "")]

    def how_to_call(tool: AnyTool) -> str:
        kind = "A destructive [action](actions.md)" if tool.is_destructive else "An [action](actions.md)"
        return f"`GET /api/v1/{tool.route}`" if tool.route else f"{kind}, with the permission `{tool.permission}`."

    sections = [
        f"## {tool.name}\n\n{how_to_call(tool)}\n\n{tool.description}\n\n"
        + _table(
            ["Argument", "Default", "Meaning"],
            (argument_row(*item) for item in tool.wire_form["inputSchema"]["properties"].items()),
        )
        for tool in (*TOOLS, *ACTIONS)
    ]
    lead = (
        "# Tools\n\nEach is an MCP tool, and `POST /api/v1/tools/{name}` with its arguments as JSON. "
        "`/openapi.json`\ndescribes every field of the answers, and [the API page](api.md) says how to read them.\n"
    )
    return "\n".join([lead, *sections])


def _queue_systems() -> str:
    systems = (
        [f"[{each.title}](#{each.title.lower().replace(' ', '-')})", f"`{each.name}`", each.verified_against]
        for each in BACKENDS
    )
    with_actions = prose.listing(each.title for each in BACKENDS if each.operator)
    lead = f"""# Queue systems

Each is found by the shape of its tables, in any schema, and one database may hold several. A home-made table is
described in the config file. `queue-doctor check` says what holds for your installation.

{_table(["System", "Backend", "Verified against"], systems)}
## Rules

A system is checked by every [rule](rules.md), except those that its section rules out and those that only another
system has. A report lists its unchecked rules, and leaves out those that do not apply.

## Tools

A system serves every [tool](tools.md) that its section does not rule out. `get_job_logs` needs a [log service](logs.md)
if the queue stores no lines. Only {with_actions} have [actions](actions.md).
"""
    return "\n".join([lead, *map(_queue_system, BACKENDS)])


def _queue_system(backend: Backend) -> str:
    def named(things: Iterable[Rule | AnyTool]) -> str:
        names = [f"`{each.name}`" for each in things]
        return prose.listing(names) if names else ""

    own: list[Rule] = []
    by_reason: defaultdict[str | None, list[Rule]] = defaultdict(list)
    for rule in RULES:
        systems = [each for each in BACKENDS if why_not(rule, each) != DOES_NOT_APPLY]
        if len(systems) > 1:
            by_reason[why_not(rule, backend)].append(rule)
        elif backend in systems:
            own.append(rule)
    lacking = named(each for each in ACTIONS if not each.is_served_by(backend))
    facts = {
        "Rules that only it has": named(own),
        "Rules that do not apply": named(by_reason.pop(DOES_NOT_APPLY, [])),
        "Tools not served": named(each for each in TOOLS if not each.is_served_by(backend)),
        "Actions": ("all" + f" but {lacking}" * bool(lacking)) if backend.operator else "none",
    }
    lists = {
        f"See also [its page]({backend.name}.md).": [f"{label}: {words}." for label, words in facts.items() if words],
        "Unchecked rules:": [f"{named(rules)}: {reason}" for reason, rules in by_reason.items() if reason],
        "Limitations:": backend.limitations,
    }
    blocks = (lead + "\n\n" + "".join(f"- {item}\n" for item in items) for lead, items in lists.items() if items)
    return "\n".join([f"## {backend.title}\n", *blocks])


def _metrics() -> str:
    rows = ([f"`{metric.name}`", metric.kind, ", ".join(metric.labels), metric.meaning] for metric in METRICS)
    return f"""# Metrics

`GET /metrics` needs a token that may read every queue, unless `QUEUE_DOCTOR_METRICS_OPEN` is set. A background task
diagnoses the last 24 hours every `QUEUE_DOCTOR_REFRESH_SECONDS`, so a scrape makes no query. When a read fails, the
series that depend on it disappear: old figures are never served as current. [Deploying](deploying.md) has the alerts
and the dashboard.

{_table(["Metric", "Type", "Labels", "Meaning"], rows)}"""


def _commands() -> str:
    """What the terminal's commands are made from."""

    def argument(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, str]:
        own = schema.get("anyOf", [schema])[0]
        own = root["$defs"][own["$ref"].rpartition("/")[2]] if "$ref" in own else own
        words = " ".join(schema.get("description", "").split())
        words += f" One of: {', '.join(own['enum'])}." if "enum" in own and own["enum"][0] not in words else ""
        words += f" By default, {schema['default']}." if schema.get("default") else ""
        return {"type": "json" if own.get("type", "object") == "object" else own["type"], "help": words.strip()}

    def command(tool: AnyTool) -> dict[str, object]:
        schema = tool.arguments.model_json_schema()
        return {
            **{name: getattr(tool, name) for name in ("name", "title", "description")},
            "isAction": tool.action is not None,
            "required": schema.get("required", []),
            "arguments": {name: argument(each, schema) for name, each in schema["properties"].items()},
        }

    return "[\n" + ",\n".join(json.dumps(command(tool)) for tool in (*TOOLS, *ACTIONS)) + "\n]\n"


def _read_tools() -> str:
    """What the bridge lists while the service is down."""
    return "[\n" + ",\n".join(json.dumps(tool.wire_form) for tool in TOOLS) + "\n]\n"


if __name__ == "__main__":
    for path, text in references().items():
        path.write_text(text)
