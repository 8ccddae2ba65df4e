"""A command for each tool, made from `tools.json`. That is generated from the registry, which takes long to import."""

import json
import re
import shlex
from collections.abc import Mapping
from functools import cache
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer

_OWN_COMMANDS = ("diagnose",)
_ID_ARGUMENTS = ("jobId", "jobIds")
"""Their values may also stand alone on the command line."""
_TYPES: Mapping[str, Any] = {"boolean": bool, "integer": int | None, "number": float | None, "array": list[str] | None}


@cache
def manifest() -> list[dict[str, Any]]:
    tools: list[dict[str, Any]] = json.loads(Path(__file__).with_name("tools.json").read_bytes())
    return tools


def command_name(tool: str) -> str:
    return tool.replace("_", "-")


def flag(argument: str) -> str:
    return "--" + re.sub("[A-Z]", lambda capital: f"-{capital[0].lower()}", argument)


def with_flags(text: str, tool: Mapping[str, Any]) -> str:
    """A tool's own words, with its arguments spelt as they are typed."""
    # One that is also a plain word counts only after "pass".
    names = "|".join(f"(?<=[Pp]ass ){name}" if name.islower() else name for name in tool["arguments"])
    return re.sub(rf'(?<![\w"-])({names})\b(?!=)', lambda found: flag(found[1]), text) if names else text


def command_line(tool: str, arguments: Mapping[str, Any], width: int) -> str:
    """What to type to make a call, in a POSIX shell."""
    lines = [f"queue-doctor {command_name(tool)}"]
    for name, value in arguments.items():
        if value is None or value is False:
            continue
        is_plain_list = isinstance(value, list) and all(re.fullmatch(r"[\w.:~-]+", str(each)) for each in value)
        text = ",".join(map(str, value)) if is_plain_list else value if isinstance(value, str) else json.dumps(value)
        word = flag(name) if value is True else f"{flag(name)} {_quoted(text)}"
        if len(lines[-1]) + len(word) + 3 > width:
            lines.append(" ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)


def _quoted(text: str) -> str:
    """A character that a terminal cannot show is spelt out, in the form that bash and zsh read."""
    if text.isprintable():
        return shlex.quote(text)
    spelt = (char if char.isalnum() else "".join(f"\\x{byte:02x}" for byte in char.encode()) for char in text)
    return f"$'{''.join(spelt)}'"


def add_tool_commands(app: typer.Typer) -> None:
    for tool in (tool for tool in manifest() if tool["name"] not in _OWN_COMMANDS):
        takes_ids = any(name in tool["arguments"] for name in _ID_ARGUMENTS)
        app.command(
            command_name(tool["name"]),
            help=with_flags(tool["description"], tool),
            short_help=tool["title"] + (" (action)." if tool["isAction"] else "."),
            context_settings={"allow_extra_args": takes_ids},
        )(_command(tool))


def _command(tool: Mapping[str, Any]) -> Any:
    def run(context: typer.Context, as_json: bool, yes: bool = False, form: str | None = None, **given: Any) -> int:
        from queue_doctor.cli.run_tool import run_tool

        for name in (name for name in _ID_ARGUMENTS if name in given and context.args):
            if name == "jobId" and (given[name] or context.args[1:]):
                raise typer.BadParameter("this command takes one job.")
            given[name] = context.args[0] if name == "jobId" else [*(given[name] or ()), *context.args]
        arguments = {name: _value(name, value, tool) for name, value in given.items() if value not in (None, [])}
        if missing := [flag(name) for name in tool["required"] if name not in arguments]:
            raise typer.BadParameter(f"give {' and '.join(missing)}.")
        arguments = {name: value for name, value in arguments.items() if value is not False}
        return run_tool(tool, arguments, as_json=as_json, form=form, is_confirmed=yes)

    def option(name: str, kind: Any, *flags: str, text: str, metavar: str | None = None) -> Parameter:
        annotation = Annotated[kind, typer.Option(*flags, help=text, metavar=metavar, show_default=False)]
        return Parameter(name, Parameter.KEYWORD_ONLY, default=False if kind is bool else None, annotation=annotation)

    parameters = [Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    for name, argument in tool["arguments"].items():
        text = with_flags(argument["help"], tool) + " Required." * (name in tool["required"])
        metavar = {"json": "JSON", "array": "A,B"}.get(argument["type"])
        parameters.append(
            option(name, _TYPES.get(argument["type"], str | None), flag(name), text=text, metavar=metavar)
        )
    parameters.append(option("as_json", bool, "--json", text="Print JSON."))
    if tool["isAction"]:
        parameters.append(option("yes", bool, "--yes", "-y", text="Act without showing the dry run and asking first."))
    if tool["name"] == "timeline":
        parameters.append(option("form", str | None, "--format", text="text, json, or markdown for a postmortem."))
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _value(name: str, value: Any, tool: Mapping[str, Any]) -> Any:
    """A list has commas between its items, or is given as JSON where an item has one or is empty."""
    kind = tool["arguments"][name]["type"]
    try:
        if kind == "array":
            lists = (json.loads(each) if each[:1] == "[" else filter(None, each.split(",")) for each in value)
            return [item for items in lists for item in items]
        return json.loads(value) if kind == "json" else value
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"{flag(name)} is not valid JSON: {error}.") from None
