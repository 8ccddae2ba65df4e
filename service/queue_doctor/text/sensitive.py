"""Finds every secret and piece of personal data in a text, also under colour codes and escapes.

Errors that differ only in what is masked count as one. But the database groups them first, and knows only the commoner
field names, so a storm whose errors each quote another value under a rare name is reported as varied errors.
"""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import unquote

from queue_doctor.text.email_addresses import find_email_addresses
from queue_doctor.text.fields import Span, find_fields
from queue_doctor.text.personal_numbers import find_personal_numbers
from queue_doctor.text.secret_formats import find_secrets
from queue_doctor.text.stored_values import find_stored_values

_FINDERS = (find_secrets, find_fields, find_stored_values, find_email_addresses, find_personal_numbers)
_COLOUR_CODE = re.compile(r"(?:\x1b|\\{1,4}(?:u001[bB]|x1[bB]|033|e))\[[0-9;]{0,20}m")
_ESCAPE = re.compile(
    r"""%[c-fC-F][0-9a-fA-F](?:%[89abAB][0-9a-fA-F]){1,3} | %[0-7][0-9a-fA-F]
      | \\u[0-9a-fA-F]{4} | \\["'\\/nrt] | &(?:quot|amp|lt|gt|\#[0-9]{2,5}|\#x[0-9a-fA-F]{2,4});""",
    re.VERBOSE,
)
_MOST_LAYERS = 3


def sensitive_spans(text: str) -> list[Span]:
    """The stretches of the text that must not be shown, in order and not touching."""
    merged: list[Span] = []
    for start, end in sorted(_in_every_layer(text)):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _in_every_layer(text: str) -> Iterator[Span]:
    """Each layer is searched, not just the last: decoding the %26 in a password would seem to end it."""
    text, origins = _rewritten(text, range(len(text) + 1), _COLOUR_CODE, lambda _code: "")
    for layer in range(_MOST_LAYERS + 1):
        yield from ((origins[start], origins[end]) for find in _FINDERS for start, end in find(text) if start < end)
        if layer == _MOST_LAYERS or not _ESCAPE.search(text):
            return
        text, origins = _rewritten(text, origins, _ESCAPE, _unescaped)


def _rewritten(
    text: str, origins: Sequence[int], pattern: re.Pattern[str], replacement: Callable[[str], str]
) -> tuple[str, Sequence[int]]:
    """The text with each match replaced, and for each of its positions the position in the original."""
    pieces: list[str] = []
    moved: list[int] = []
    position = 0
    for found in pattern.finditer(text):
        new = replacement(found[0])
        pieces += text[position : found.start()], new
        moved += [*origins[position : found.start()], *[origins[found.start()]] * len(new)]
        position = found.end()
    return ("".join(pieces) + text[position:], [*moved, *origins[position:]]) if pieces else (text, origins)


def _unescaped(escape: str) -> str:
    if escape[0] == "%":
        return unquote(escape)
    if escape[0] == "&":
        return html.unescape(escape)
    if escape[1] == "u":
        return chr(int(escape[2:], 16))
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1])
