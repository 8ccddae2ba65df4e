"""Breaks the long lines of an SQL statement where a person would. It changes nothing but the spaces between words."""

import re
from collections.abc import Iterator

_PIECE = re.compile(
    r"""(?P<kept>E'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"|\$re\$.*?\$re\$|--.*)
      | (?P<open>[(\[]|\bCASE\b) | (?P<close>[)\]]|\bEND\b) | (?P<comma>,[ ])
      | [ ](?P<clause>(?=(?:FROM|WHERE|SET|GROUP[ ]BY|HAVING|ORDER[ ]BY|LIMIT|UNION|SELECT|(?:LEFT[ ])?JOIN)\b))
      | [ ](?P<logic>(?=(?:OR|AND|WHEN|ELSE|ON)\b))
      | [ ](?P<other>(?=THEN\b|AS\b|FILTER\b|IN\b|\|\|[ ]|[-+*=<>]+[ ]))""",
    re.VERBOSE,
)
_ORDER = ("clause", "comma", "logic", "other", "open")
"""At one depth, the places to break, best first."""
_STEP = 2


def laid_out(sql: str, width: int) -> str:
    """A text constant is never broken, so one that is longer than the width still sticks out."""
    return "\n".join(each for line in sql.split("\n") for each in _broken(line, width))


def _broken(line: str, width: int) -> list[str]:
    own = len(line) - len(line.lstrip(" "))
    places = list(_places(line))
    if len(line) <= width or not places:
        return [line]
    best = min(rank for rank, _ in places)
    cuts = [at for rank, at in places if rank == best]
    hanging = " " * (own if _ORDER[best[1]] == "clause" and best[0] == 0 else own + _STEP)
    lines = [line[: cuts[0]].rstrip()]
    for start, end in zip(cuts, [*cuts[1:], len(line)], strict=True):
        piece = line[start:end].strip()
        if len(lines[-1]) + 1 + len(piece) <= width and _ORDER[best[1]] != "open":
            lines[-1] += f" {piece}"
        else:
            lines.append(hanging + piece)
    return [each for some in lines for each in _broken(some, width)]


def _places(line: str) -> Iterator[tuple[tuple[int, int], int]]:
    """Each place where the line could be broken, after its rank: how deep in brackets it is, and of which kind."""
    depth, start = 0, len(line) - len(line.lstrip(" "))
    for found in _PIECE.finditer(line, start):
        kind = str(found.lastgroup)
        depth += {"open": 1, "close": -1}.get(kind, 0)
        is_between = line[start : found.start()].strip("( ") and line[found.end() :].strip()
        if kind in _ORDER and is_between and found[0] != "CASE" and line[found.end()] not in ")*":
            yield (depth, _ORDER.index(kind)), found.end()
