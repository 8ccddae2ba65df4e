"""Shell commands for a person to paste. Each stops, and says so, if a variable that it needs is not set."""

import json
import shlex
from collections.abc import Mapping

from queue_doctor.backends.queen.layout import DEFAULT_TENANT
from queue_doctor.model.report import Code

_BROKER = '"${QUEEN_URL:?set it to the address of a broker}"'
_DATABASE = '"${QUEEN_DATABASE_URL:?set it to the URL of the database}"'
# curl leaves out a header with no value, so this also suits a broker that asks for no token.
_TOKEN = '-H "Authorization: ${QUEEN_TOKEN:+Bearer $QUEEN_TOKEN}"'
FOUND = '"$found"'
"""The shell word for what `if_found` looked up."""


def code(text: str) -> Code:
    database = ", and QUEEN_DATABASE_URL to the URL of its database" if _DATABASE in text else ""
    return Code(
        language="shell", text=f"# Run in a shell, with QUEEN_URL set to the address of a broker{database}.\n{text}"
    )


def json_word(body: Mapping[str, object]) -> str:
    return shlex.quote(json.dumps(body))


def request(method: str, path_word: str, *, body_word: str | None = None, tenant: str = DEFAULT_TENANT) -> str:
    """The path and the body come quoted. `--path-as-is` keeps a name such as `..` from changing the route."""
    options = [_TOKEN]
    if tenant != DEFAULT_TENANT:
        options.append(f"-H {shlex.quote(f'x-queen-tenant: {tenant}')}")
    if body_word:
        options.append(f"-H 'Content-Type: application/json' -d {body_word}")
    return " \\\n  ".join([f"curl -sS --fail-with-body --path-as-is -X {method} {_BROKER}{path_word}", *options])


def if_found(select: str, then: str) -> str:
    """Looks one value up when it is pasted, so that the command acts on the present state, or not at all."""
    return f"found=$({_psql(select)}) &&\n[ -n {FOUND} ] && {then}"


def if_unchanged(select: str, seconds: int, then: str) -> str:
    """Like `if_found`, but the value must also be the same that much later."""
    return (
        f"look() {{ {_psql(select)}; }}\n"
        f'found=$(look) && [ -n {FOUND} ] && sleep {seconds} && [ "$(look)" = {FOUND} ] &&\n{then}'
    )


def value_of(before: str, word: str, after: str) -> str:
    """Runs a query with a shell word in its middle. The word's value must be safe to put into SQL as it is."""
    return f"$({_psql(before)}{word}{shlex.quote(after)})"


def _psql(select: str) -> str:
    return f"psql -XAt -d {_DATABASE} -c {shlex.quote(select)}"
