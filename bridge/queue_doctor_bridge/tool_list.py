"""The tool list that a model is given. It reads this before every question, so each byte counts."""

from typing import Any


def for_model(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool without its output schema, which is twice the size of all the rest, or what only repeats itself."""
    schema = _without(tool["inputSchema"], "title")
    schema["properties"] = {name: _not_nullable(each) for name, each in schema.get("properties", {}).items()}
    return {**_without(tool, "outputSchema"), "inputSchema": schema}


def _not_nullable(argument: dict[str, Any]) -> dict[str, Any]:
    """Null is still accepted, but it means the same as leaving the argument out."""
    match argument:
        case {"anyOf": [dict(value), {"type": "null"}], "default": None, **rest}:
            return {**value, **rest}
    return argument


def _without(mapping: dict[str, Any], unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != unwanted}
