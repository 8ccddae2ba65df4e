"""Puts untrusted text into Markdown so that it stays text.

A backslash does not stop a tracker from linking an address or notifying an @name, but a code span does. So every
word that is not plainly a word goes into one.
"""

import re

from queue_doctor.text.untrusted import printable

_PIECE = re.compile(r"`(?P<quoted>[^`]+)`(?P<after>[.,;:]?)(?!\S)|\S+")
_PLAIN_WORD = re.compile(
    r"""(?!.*\bGH-\d)["'(]*[^\W_]+(?:(?:[-/'_,]|(?<=\d)[.:](?=\d+(?![.\d])))[^\W_]+)*%?["').,;:?!]*""", re.IGNORECASE
)
_LIST_MARKER = re.compile(r"^(\d+)([.)])(?!\S)")


def inline(text: str) -> str:
    """One line, which can start a paragraph or a list item."""

    def shown(piece: re.Match[str]) -> str:
        if piece["quoted"]:
            return _span(piece["quoted"]) + piece["after"]
        if _PLAIN_WORD.fullmatch(piece[0]):
            return piece[0]
        word = piece[0].rstrip(".,;:") or piece[0]
        return _span(word) + piece[0][len(word) :]

    return _LIST_MARKER.sub(r"\1\\\2", " ".join(map(shown, _PIECE.finditer(printable(text)))))


def fenced(text: str, language: str = "text") -> str:
    fence = _backticks(text, least=3)
    return "\n".join([fence + language, *map(printable, text.split("\n")), fence])


def _span(text: str) -> str:
    ticks, margin = _backticks(text, least=1), " " if "`" in text else ""
    return f"{ticks}{margin}{text}{margin}{ticks}"


def _backticks(text: str, *, least: int) -> str:
    """More than the text has in a row, so that it cannot close them."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def bullets(lines: list[str]) -> str:
    return "\n".join(f"- {inline(line)}" for line in lines)
