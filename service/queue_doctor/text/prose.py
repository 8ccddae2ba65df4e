"""Small pieces of English."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from itertools import pairwise

from queue_doctor.text.identifiers import shown_id
from queue_doctor.text.untrusted import printable, shorten

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_LONGEST_NAME = 120


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(span: timedelta | float) -> str:
    """The two largest units: `45s`, `4m`, `3h 20m`."""
    left = max(0, round(span.total_seconds() if isinstance(span, timedelta) else span))
    for (unit, length), (smaller_unit, smaller_length) in pairwise(_UNITS):
        if left >= length:
            rest = left % length // smaller_length
            return f"{left // length}{unit}" + (f" {rest}{smaller_unit}" if rest else "")
    return f"{left}s"


def percent(share: float) -> str:
    """Rounded, but never up to 100%, which would claim that there is no exception."""
    return f"{min(round(share * 100), 100 if share >= 1 else 99)}%"


def moment(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%d %H:%M UTC")


def name(text: str) -> str:
    """A queue or schema name, fit to stand in a sentence."""
    return shorten(printable(text), _LONGEST_NAME)


def key(text: str) -> str:
    """A job's id, key or name, or a worker's name, masked and fit to stand in a sentence."""
    return name(shown_id(text))


def listing(items: Iterable[str]) -> str:
    *leading, last = items
    return f"{', '.join(leading)} and {last}" if leading else last


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest match, led by a space; nothing if no name is known."""
    nearest = get_close_matches(wrong[:_LONGEST_NAME], list(known), n=1, cutoff=0)
    return f' The nearest is "{name(nearest[0])}".' if nearest else ""


def size(size_bytes: float) -> str:
    """In the decimal units that thresholds use: `65 kB`, `1.2 MB`."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= factor:
            return f"{size_bytes / factor:.{1 if size_bytes < 10 * factor else 0}f} {unit}"
    return f"{size_bytes:.0f} bytes"


def sentence(clause: str) -> str:
    return clause[:1].upper() + clause[1:]


def run_time(seconds: float) -> str:
    """As `duration`, but exact enough for a job that takes a moment: `30 ms`, `2.5s`."""
    if seconds >= 10:
        return duration(seconds)
    return f"{seconds:.2g}s" if seconds >= 1 else f"{max(1, round(seconds * 1000))} ms"


def figure(number: float) -> str:
    """Whole if it is large, and otherwise with two significant digits."""
    return f"{number:,.0f}" if number >= 10 else f"{round(number, 4):.2g}"


def rate(per_second: float) -> str:
    """`12 a minute`, or `40 an hour` where that would be under one."""
    return f"{figure(60 * per_second)} a minute" if 60 * per_second >= 1 else f"{figure(3600 * per_second)} an hour"


def fine_percent(share: float) -> str:
    """As `percent`, but a small share is not rounded to nothing."""
    return f"{figure(100 * share)}%" if 0 < share < 0.01 else percent(share)
