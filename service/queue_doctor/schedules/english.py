"""The common forms of Fugit's English, such as "every weekday at 9am", as cron with the seconds first."""

import re

WEEKDAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_AND = r"(?:,? and |, ?)"
_WEEKDAY = "(?:" + "|".join(f"{name}|{name[:3]}" for name in WEEKDAYS) + ")"
_TIME = r"(?:noon|midnight|(?:2[0-3]|[01]?\d)(?::[0-5]\d)?(?: ?[ap]m)?)"
_TIMES = rf"{_TIME}(?:{_AND}{_TIME})*"
_DAYS = {"day": "* * *", "weekday": "* * 1-5", "week": "* * 0", "month": "1 * *", "year": "1 1 *"}
_INTERVALS = {"s": "*/{} * * * * *", "m": "*/{} * * * *", "h": "0 */{} * * *", "d": "0 0 */{} * *"}


def as_cron(text: str) -> str | None:
    """Takes lower case with single spaces, and no zone. None for any other form."""
    if found := re.fullmatch(r"every (\d\d?)? ?(seconds?|sec|minutes?|min|hours?|days?|(?<=\d)[shd])", text):
        return _INTERVALS[found[2][0]].format(found[1] or 1)
    if found := re.fullmatch(rf"every (?:(\d\d?) )?hours? at minutes? (\d\d?(?:{_AND}\d\d?)*)", text):
        return f"{re.sub(_AND, ',', found[2])} */{found[1] or 1} * * *"
    found = re.fullmatch(rf"every (?P<days>.+?)(?: at (?P<times>{_TIMES}))?", text)
    found = found or re.fullmatch(rf"at (?P<times>{_TIMES}) every (?P<days>.+)", text)
    if not found or not (days := _days(found["days"])):
        return None
    times = {_time(each) for each in re.split(_AND, found["times"] or "midnight")}
    hours, minutes = {hour for hour, _ in times}, {minute for _, minute in times}
    # One cron cannot hold 9:00 and 17:30.
    if len(times) != len(hours) * len(minutes):
        return None
    return f"{','.join(map(str, minutes))} {','.join(map(str, hours))} {days}"


def _days(text: str) -> str | None:
    """The last three fields of a cron."""
    if re.fullmatch(rf"{_WEEKDAY}(?:{_AND}{_WEEKDAY})*", text):
        return "* * " + ",".join(name[:3] for name in re.split(_AND, text))
    if span := re.fullmatch(rf"({_WEEKDAY})(?: to | through |-)({_WEEKDAY})", text):
        return f"* * {span[1][:3]}-{span[2][:3]}"
    if every := re.fullmatch(r"(\d\d?) days?", text):
        return f"*/{every[1]} * *"
    return _DAYS.get(text)


def _time(text: str) -> tuple[int, int]:
    clock = {"noon": "12", "midnight": "0"}.get(text, text).rstrip(" apm")
    hour, minute, *_ = map(int, [*clock.split(":"), "0"])
    if text.endswith(("am", "pm")) and hour <= 12:
        hour = hour % 12 + 12 * text.endswith("pm")
    return hour, minute
