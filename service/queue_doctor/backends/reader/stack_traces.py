"""SQL that takes the message out of an error that was stored with its stack trace."""

from queue_doctor.db.sql import regex

_FIRST_FRAME = r"\n(?:\s+(?:at|from) |\t|\s*Stack trace:|#0 |\S+:\d+:in |goroutine \d).*"
"""As JavaScript, Java, .NET, PHP, Ruby and Go begin theirs."""


def python_message(traceback: str) -> str:
    """What follows the last frame. Of a group of exceptions, whose lines have a margin, that is its last member."""
    plain = rf"replace({traceback}, E'\n    | ', E'\n')"
    from_last_frame = rf"""reverse(split_part(reverse({plain}), reverse(E'\n  File "'), 1))"""
    frame = r"""'^[^\n]*", line [^\n]*\n(?: [^\n]*\n)*|\n +[+]-+\n$'"""
    return f"rtrim(regexp_replace(\n    {from_last_frame},\n    {frame}, '', 'g'), E'\\n')"


def without_stack_trace(error: str) -> str:
    """For an error in any language. Python puts the message last, and the others put it first."""
    return (
        f"CASE WHEN strpos({error}, E'\\n') = 0 THEN {error}\n"
        f"  WHEN strpos({error}, 'Traceback (most recent call last)') > 0 THEN {python_message(error)}\n"
        f"  ELSE regexp_replace({error}, {regex(_FIRST_FRAME)}, '') END"
    )
