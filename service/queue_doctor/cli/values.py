"""Puts the fields of an answer into words and units, going by how their names end."""

import re
from datetime import UTC, datetime, timedelta

from pydantic import JsonValue

from queue_doctor.text import prose

_UNITS = re.compile("Seconds$|^seconds(?=[A-Z])|Bytes$|(?<=[a-z])At$")
_LABELS = {
    "dominantError": "main error",
    "dominantShare": "share with that error",
    "failureShare": "share of jobs that failed",
    "failedShare": "share of jobs that failed",
    "usualFailedShare": "usual share",
    "sampleJobIds": "some of the jobs",
    "basis": "judged by",
    "errorClass": "kind of error",
    "secondsToDrain": "clears in",
    "secondsToDrainIfArrivalsStop": "if arrivals stop, clears in",
    "perMinuteToClearInAnHour": "rate that clears it in an hour",
    "silentSeconds": "silent for",
    "lateSeconds": "late by",
    "changed": "what changed",
}
_OUR_WORDS = ("kind", "errorClass", "basis", "changed", "holderState", "cause")
_RATES = {"Minute": "a minute", "Hour": "an hour", "Day": "a day"}
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")
_JUST_BEFORE_MIDNIGHT = timedelta(hours=6)


def label(key: str) -> str:
    bare = _UNITS.sub("", re.sub("Per(Minute|Hour|Day)$", "", key)) or key
    return _LABELS.get(key) or re.sub("[A-Z]", lambda capital: f" {capital[0].lower()}", bare).strip()


def clock(time: datetime, now: datetime, *, with_seconds: bool = False) -> str:
    """In UTC, with the date only if it is not plain."""
    is_near = time.date() == now.date() or timedelta() <= now - time < _JUST_BEFORE_MIDNIGHT
    return time.astimezone(UTC).strftime(f"{'' if is_near else '%Y-%m-%d '}%H:%M{':%S' * (with_seconds and is_near)}")


def in_words(key: str, value: JsonValue, now: datetime) -> str:
    if isinstance(value, dict):
        return ", ".join(phrase(name, each, now) for name, each in value.items() if is_known(each))
    if isinstance(value, list):
        return ("; " if any(isinstance(each, dict) for each in value) else ", ").join(
            in_words(key, each, now) for each in value
        )
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return _number(key, value)
    if isinstance(value, str) and _TIME.fullmatch(value):
        return f"{clock(datetime.fromisoformat(value), now, with_seconds=key != 'minute')} UTC"
    return "unknown" if value is None else value.replace("_", " ") if key in _OUR_WORDS else value or '""'


def phrase(key: str, value: JsonValue, now: datetime) -> str:
    """Brackets show where an object inside another one ends."""
    words = in_words(key, value, now)
    return f"{label(key)} ({words})" if isinstance(value, dict) else f"{label(key)}: {words}"


def is_known(value: JsonValue) -> bool:
    return value not in (None, "", [], {})


def _number(key: str, number: float) -> str:
    if "seconds" in key.lower() or re.fullmatch(r"p\d\d", key):
        return prose.run_time(number) if number else "0s"
    if key.lower().endswith("bytes"):
        return prose.size(number)
    if "share" in key.lower():
        return prose.fine_percent(number)
    if key.lower().endswith(("id", "offset")):
        return str(number)
    rate = re.search("[pP]er(Minute|Hour|Day)", key)
    figure = f"{number:,}" if isinstance(number, int) else prose.figure(number)
    return f"{figure} {_RATES[rate[1]]}" if rate else figure
