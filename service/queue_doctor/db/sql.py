"""Queries, and quoting for the few things that cannot be bound."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from queue_doctor.text.identifiers import DIGEST_CHARACTERS, digest_in, shown_id

Row = dict[str, Any]

_COMMENT_LINE = re.compile(r"^\s*--.*$", re.M)

_QUOTED_OR_REGEX = re.compile(r"""'[^']*'|"[^"]*"|\$re\$(.+?)\$re\$""")
_QUOTED_OR_BOUND = re.compile(r"""'[^']*'|"[^"]*"|\$re\$.+?\$re\$|\$(text|time|texts|times)\$([0-9a-f]+)\$""")
_NO_KEYWORD = r"(?:[a-z]+_|jobs\b|ids\b|messages\b)"
"""An alias that needs no AS before it."""
_QUOTED_OR_SPARE_SPACE = re.compile(
    rf"""(^\w+[ ] | '[^']*' | "[^"]*")
      | (?<=\)) [ ] AS [ ] (?={_NO_KEYWORD}) | [ ] AS (?=[ ]{_NO_KEYWORD})
      | (?<=[,()]) [ ] | [ ] (?=[()])
      | (?<=[\w')]) [ ] (?=[-+*/%<>=]+ [ ] [\w'($]) | (?<=[-+*/%<>=]) [ ] (?=[\w'($])""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Query:
    """One statement that means the same over a connection and over an HTTP SQL endpoint.

    Values are put in with `bound`, and travel as text. Results are text, float8,
    boolean or JSON, with times as seconds since the epoch: drivers disagree about every other type.
    """

    purpose: str
    """Completes "Could not read ..."."""
    text: str
    params: Sequence[str | None] = ()


def query(purpose: str, text: str) -> Query:
    """Strips whole-line comments and indentation, and makes a parameter of each `bound` value and `regex`."""
    lines = (line.strip() for line in _COMMENT_LINE.sub("", text).split("\n"))
    placeholders: dict[str, str] = {}

    def parameter(value: str) -> str:
        return placeholders.setdefault(value, f"${len(placeholders) + 1}::text")

    def untyped(pattern: str) -> str:
        return parameter(pattern).removesuffix("::text")

    # A cast from text to an array or a time is run again for every row. These forms are worked out once.
    def bind(kind: str, items: list[str]) -> str:
        if kind == "text":
            return parameter(items[0])
        if kind == "time":
            return f"to_timestamp({parameter(str(datetime.fromisoformat(items[0]).timestamp()))}::float8)"
        if kind == "times":
            return f"(SELECT {bind('texts', items)}::timestamptz[])"
        separator = ","
        while any(separator in item for item in items):
            separator = chr(ord(separator) + 1)
        return f"string_to_array({parameter(separator.join(items))}, {parameter(separator)})"

    text = _replace_bound(" ".join(filter(None, lines)), bind)
    text = _QUOTED_OR_REGEX.sub(lambda found: untyped(found[1]) if found[1] else found[0], text)
    return Query(purpose, text, [*placeholders])


def bound(value: str | datetime | Sequence[str] | Sequence[datetime]) -> str:
    """Stands for a value in SQL. `query` makes a parameter of it, and `with_literals` quotes it for pasting."""
    is_one = isinstance(value, str | datetime)
    items: list[str | datetime] = [value] if isinstance(value, str | datetime) else [*value]
    kind = "time" if items and isinstance(items[0], datetime) else "text"
    return f"${kind}{'' if is_one else 's'}${json.dumps([*map(str, items)]).encode().hex()}$"


def with_literals(text: str) -> str:
    """For SQL that a person will paste: each `bound` value is written out."""

    def quote(kind: str, items: list[str]) -> str:
        is_time = kind.startswith("time")
        quoted = [
            f"timestamptz {literal(datetime.fromisoformat(each))}" if is_time else literal(each) for each in items
        ]
        return f"ARRAY[{', '.join(quoted)}]" if kind.endswith("s") else quoted[0]

    return _replace_bound(text, quote)


def _replace_bound(text: str, replace: Callable[[str, list[str]], str]) -> str:
    return _QUOTED_OR_BOUND.sub(
        lambda found: replace(found[1], json.loads(bytes.fromhex(found[2]))) if found[1] else found[0], text
    )


def regex(pattern: str) -> str:
    """Quotes one of our own regular expressions. In a `query` it becomes a parameter, to keep the statement short."""
    return f"$re${pattern}$re$"


def compact(text: str) -> str:
    """Without the spaces and ASes that SQL does not need. Endpoints check for the space after the first word."""
    return _QUOTED_OR_SPARE_SPACE.sub(r"\1", text)


def identifier(name: str) -> str:
    """Always quoted. Escapes keep line breaks and semicolons, which endpoints refuse, out of the statement."""
    quoted = name.replace('"', '""')
    if name.isprintable() and ";" not in name:
        return f'"{quoted}"'
    return 'U&"' + "".join(_escaped(char, "\\+{:06X}") for char in quoted) + '"'


def after_dot(name: str) -> str:
    """The name of a table or column, quoted only if it must be. After a dot, a keyword needs no quotes."""
    return name if re.fullmatch("[a-z_][a-z0-9_]*", name) else identifier(name)


def literal(value: str | datetime) -> str:
    """For SQL that a person will paste: one printable line, whatever `standard_conforming_strings` is."""
    if isinstance(value, datetime):
        return f"'{value.astimezone(UTC).isoformat().replace('+00:00', 'Z')}'"
    quoted = value.replace("'", "''")
    if value.isprintable() and "\\" not in value and ";" not in value:
        return f"'{quoted}'"
    return "E'" + "".join(_escaped(char, "\\U{:08X}") for char in quoted) + "'"


def _escaped(char: str, form: str) -> str:
    if char == "\\":
        return "\\\\"
    return char if char.isprintable() and char != ";" else form.format(ord(char))


def digest_of(column: str) -> str:
    """The digest that `shown_id` puts at the end of a masked id."""
    return f"left(md5(convert_to({column}, 'UTF8')), {DIGEST_CHARACTERS})"


def is_one_of(column: str, values: Iterable[str]) -> str:
    """A condition for SQL that a person will paste. An id or key that would be masked is matched by its digest.

    No index serves a digest, so use it beside a condition on the queue.
    """
    digests = {value: digest_in(shown_id(value)) for value in values}
    sides = {
        column: [value for value, digest in digests.items() if not digest],
        digest_of(column): [digest for digest in digests.values() if digest],
    }
    tests = [
        f"{side} = {literal(wanted[0])}" if len(wanted) == 1 else f"{side} IN ({', '.join(map(literal, wanted))})"
        for side, wanted in sides.items()
        if wanted
    ]
    return f"({' OR '.join(tests)})" if len(tests) > 1 else "".join(tests) or "false"


def as_shown(column: str, harmless: Iterable[str]) -> str:
    """A column of ids or keys for a pasted query to print: those known to be harmless, and digests of the others."""
    listed = ", ".join(literal(value) for value in dict.fromkeys(harmless) if not digest_in(shown_id(value)))
    is_harmless = f"{column} ~ '^[0-9]{{0,8}}$'" + (f" OR {column} IN ({listed})" if listed else "")
    name = column.rpartition(".")[2]
    return f"CASE WHEN {is_harmless} THEN {column} ELSE '~' || {digest_of(column)} END AS {name}"


def epoch(expression: str) -> str:
    return f"date_part('epoch', {expression})"


def rows_as_json(select: str) -> str:
    """A whole result as one value, so that no row cap can decide which queues get diagnosed."""
    return f"to_json(ARRAY(SELECT _ FROM (\n{select}\n) _))"


@lru_cache(maxsize=4096)
def time_of(seconds: float | str) -> datetime:
    """Clamps what Python cannot hold, such as the `infinity` that parks a job for ever."""
    first, last = -62135510400.0, 253402214400.0
    return datetime.fromtimestamp(min(max(float(seconds), first), last), UTC)


def optional_time(seconds: float | str | None) -> datetime | None:
    return None if seconds is None else time_of(seconds)


def check_name(name: str) -> str:
    """For a schema or role name that a user typed. It is quoted wherever it is used, as a second guard."""
    if len(name) > 2 and name[0] == name[-1] == '"':
        name = name[1:-1]
    if not name.isprintable() or not re.fullmatch(r"""[^"';\\]+""", name) or len(name.encode()) > 63:
        raise ValueError("a name has 1 to 63 bytes, and no quote, semicolon, backslash or control character")
    return name
