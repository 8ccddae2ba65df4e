"""Finds the values of secret and personal fields inside text: in dumps of objects, query strings and commands.

The dumps are those of JSON, XML, Node, Python, Ruby, PHP and Go.
"""

import re
from collections.abc import Iterator

from queue_doctor.text.field_names import Kind, is_host, is_like_a_name, kind_of

Span = tuple[int, int]

_FIELD = re.compile(
    r"""(?<![\w-])(?:
        (?P<option>--[\w-]++) (?: [ ]++ | ["'],\s*+ ) (?!-)             # --password x, also as a list of arguments
      | (?:(?<=[\[(]["'])|(?<=\[[ ]["'])) (?P<pair>[\w-]++) ["'],\s*+ (?=b?["'])    # ["surname", "x"]
      | (?:name|key)["']?:[ ]?["'] (?P<entry>[\w-]++) ["'],\s*+["']?value["']?:[ ]?
      | (?<=<) (?P<tag>[\w:-]{1,60}+) >
      | (?P<name>[\w-]++) ["'`\]]{0,2} [ ]{0,3} (?P<sign>=>|:(?!:|//)|={1,3}) \s{0,20}+
    )""",
    re.VERBOSE | re.ASCII,
)
_LEADING_WORDS = re.compile(r"(?:[A-Za-z']+ ){1,2}$")
# A value that has lost its closing mark was cut short, and runs to the end.
_QUOTED = re.compile(r"""[bu]?(["'`])((?:\\.|''(?=\w)|(?<=\w)'(?=\w)|(?!\1).)*+)""", re.S)
_OPENING = re.compile(r"(?:#<|%?[A-Za-z_][\w.]{0,40}+(?=\()|%?[A-Z][\w.]{0,40}+ ?(?=\{)|%(?=\{))?[\[{(]|#<")
_BRACKET_OR_STRING = re.compile(r"""\\.|[\[{(\]})]|#<|(?<!=)>|"(?:\\.|[^"\\])*+"|(?<!\w)'(?:\\.|[^'\\])*+'""", re.S)
_TAG_TEXT = re.compile(r"[^<]*+")
_HEADER_VALUE = re.compile(r"""[^\r\n"'\\]*+""")
_SECRET_VALUE = re.compile(r"""(?:[^\s&,;"'\\}]|[,;&](?=[^\s"'=:]{1,40}+(?!\S)))*+""")
_WORD = r"""(?:[^\s&,;"'\\(){}\[\]<>|]|(?<=\w)'(?=\w))++"""
_PERSONAL_VALUE = re.compile(
    rf"{_WORD}(?: (?![\w-]{{1,40}}+[:=])(?:(?:van|von|de|der|la|da) ){{0,2}}(?![a-z]){_WORD})*+"
)

_NOTHING = re.compile(r"(?:null|nil|none|undefined|true|false|\[(?:redacted|filtered|object|array)\]|\*+)(?!\w)", re.I)
# The next clause of "cannot refresh token: connection refused", or the rest of a name such as "password:reset".
_PROSE = re.compile(
    r"(?:(?i:a|an|the|no|not|is|must|cannot|can't|could|unable|failed|error|invalid|missing|required|expected"
    r"|unexpected|expired|revoked|unauthorized|forbidden|permission|access|bad|connection|context|dial|timeout|timed"
    r"|request|status|http|post|get|oauth2|reset|refresh|rotate|cleanup)|invalid_[a-z]+|E[A-Z]{4,12}|\d{1,3})"
    r"(?![^\s:,.)])(?![:,.)]\w{13})"
)
_IN_A_SENTENCE = re.compile(r"(?<=[A-Za-z] )[A-Za-z]+:")
_COMPLAINT = re.compile(r"(?<=[A-Za-z] )(?:token|signature|credentials): [a-z]{1,12}(?![^\s:,.;])")
_ERROR_NAME = re.compile(
    r"(?:[A-Z]\w{2,60}(?:Error|Exception)|[A-Z]{2,8}\d{4,8}(?=:)|(?:[A-Z][a-z]{1,15}){2,6}(?=:))(?!\w)"
)
_STREET = re.compile(r"\d{1,5}\w?(?: [^\W\d]{1,20}){1,4}")
PRIVATE = (Kind.SECRET, Kind.PERSONAL, Kind.CONTACT, Kind.ADDRESS)


def find_fields(text: str) -> Iterator[Span]:
    names: list[Span] = []
    is_about_a_person = False
    position = 0
    while field := _FIELD.search(text, position):
        position = field.end()
        kind = _kind_of(field)
        is_about_a_person |= kind in (Kind.PERSONAL, Kind.CONTACT, Kind.PERSON)
        if kind in PRIVATE and (span := _private_value(field, kind)):
            position = span[1]
            yield span
        elif kind in (Kind.NAME, Kind.PERSON):
            quoted = _QUOTED.match(text, position, position + 100)
            start, end = quoted.span(2) if quoted else _span(_PERSONAL_VALUE, text, position, position + 100)
            is_value = quoted or field["sign"] == "="
            if is_value and is_like_a_name(text[start:end], fewest_words=1 if kind is Kind.NAME else 2):
                names.append((start, end))
    if is_about_a_person:
        yield from names


def _kind_of(field: re.Match[str]) -> Kind | None:
    name = field["option"] or field["pair"] or field["entry"] or field["tag"] or field["name"]
    kind = kind_of(name)
    if kind in (None, Kind.NAME, Kind.ADDRESS, Kind.ID):
        # A name may be several words, as in "date of birth".
        leading = _LEADING_WORDS.search(field.string[max(0, field.start() - 30) : field.start()])
        if leading and (longer := kind_of(leading[0] + name)) in PRIVATE:
            return longer
    return kind


def _private_value(field: re.Match[str], kind: Kind) -> Span | None:
    text, start = field.string, field.end()
    if _NOTHING.match(text, start):
        return None
    # In "cannot send email: [Errno 111]", what follows the colon is the cause.
    ends_a_clause = field["sign"] == ":" and bool(_IN_A_SENTENCE.match(text, field.start()))
    if field["tag"]:
        span = _span(_TAG_TEXT, text, start)
    elif quoted := _QUOTED.match(text, start):
        if field["pair"] and re.fullmatch("[a-z][A-Za-z_]*", quoted[2]) and kind_of(quoted[2]):
            return None  # A list of the names of fields.
        span = quoted.span(2)
    elif (opening := _OPENING.match(text, start)) and not (kind is Kind.SECRET and opening[0].endswith("(")):
        if ends_a_clause and kind is not Kind.PERSONAL and not field["name"].lower().startswith(("pass", "address")):
            return None
        span = opening.end(), closing_bracket(text, opening.end())
        if text[span[0] : span[1]].isdecimal() and (rest := _PERSONAL_VALUE.match(text, span[1] + len(") "))):
            span = start, rest.end()  # An area code in brackets.
    else:
        span = _bare_value(field, kind)
    value = text[span[0] : span[1]]
    is_a_complaint = kind is Kind.CONTACT and " " in value and not re.search(r"[\d@:=]", value)
    if not value.strip() or value == "[redacted]" or is_a_complaint or (kind is Kind.ADDRESS and is_host(value)):
        return None
    return span


def _bare_value(field: re.Match[str], kind: Kind) -> Span:
    """A value with no quotes or brackets. It is empty where the field's name was only a word in a sentence."""
    text, start, name = field.string, field.end(), (field["name"] or "").lower()
    if kind is Kind.SECRET:
        # Go puts the name of a package, such as auth, before its errors.
        names_the_error = _IN_A_SENTENCE.match(text, field.start()) and _ERROR_NAME.match(text, start)
        is_prose = _PROSE.match(text, start) or _COMPLAINT.match(text, field.start()) or names_the_error
        if field["sign"] == ":" and (is_prose or name in ("auth", "jwt")):
            return start, start
        return _span(_HEADER_VALUE if name.endswith(("authorization", "cookie")) else _SECRET_VALUE, text, start)
    if kind is Kind.ADDRESS and field["sign"] == "=" and (street := _STREET.match(text, start)):
        return street.span()
    # Bounded, because a value that is passed over is read again as part of the next.
    span = _span(_PERSONAL_VALUE, text, start, start + 200)
    return span if field["sign"] != ":" or _is_data(text[start : span[1]], kind) else (start, start)


def _is_data(value: str, kind: Kind) -> bool:
    """Whether what follows a colon, with no quotes, is the field's value and not the rest of a sentence.

    E-mail addresses and numbers are left to be found by their format, which spares the status in "send email: 550".
    """
    if kind is Kind.PERSONAL:
        return value[:1].isdigit() or not _PROSE.match(value)
    return kind is Kind.ADDRESS and bool(re.match(r"\d{1,5}\w? [A-Z]\w+ [A-Z]", value))


def _span(pattern: re.Pattern[str], text: str, start: int, end: int | None = None) -> Span:
    found = pattern.match(text, start, end or len(text))
    return found.span() if found else (start, start)


def closing_bracket(text: str, start: int) -> int:
    """Where the bracket that is open at `start` closes."""
    depth = 1
    for mark in _BRACKET_OR_STRING.finditer(text, start):
        depth += (mark[0] in ("[", "{", "(", "#<")) - (mark[0] in ("]", "}", ")", ">"))
        if not depth:
            return mark.start()
    return len(text)
