"""The kinds of value that settings take, each with its check."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, PlainValidator, ValidationError

from queue_doctor.backends import BACKENDS
from queue_doctor.db.address import Address, parse_address
from queue_doctor.db.sql import check_name
from queue_doctor.model.callers import PERMISSION_BY_ACTION, PERMISSIONS
from queue_doctor.model.errors import BadArgumentError, describe_mistakes
from queue_doctor.model.thresholds import Thresholds
from queue_doctor.rules import find_rule
from queue_doctor.text import prose
from queue_doctor_bridge.addresses import check_token_destination, check_url

_SWITCHES = ("true", "false", "yes", "no", "on", "off", "1", "0", "none", "null")
SHORTEST_TOKEN = 16
SHORTEST_SQL_TOKEN = 32


class Listen(NamedTuple):
    host: str
    port: int


def parse_listen(text: str) -> Listen:
    found = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", text)
    if not found or int(found[3]) > 65535:
        raise ValueError("write it as host:port, such as 127.0.0.1:8642 or 0.0.0.0:8642")
    return Listen(found[1] or found[2] or ("0.0.0.0" if text[0] == ":" else "127.0.0.1"), int(found[3]))


def _thresholds(text: str) -> Thresholds:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ValueError('write it as a JSON object, such as {"stormMinFailures": 50}')
    try:
        return Thresholds.model_validate(given)
    except ValidationError as error:
        raise ValueError(" ".join(describe_mistakes(error, Thresholds, "threshold"))) from None


def _backend(name: str) -> str:
    names = [backend.name for backend in BACKENDS]
    if name not in names:
        raise ValueError(f'there is no backend "{prose.name(name)}".{prose.did_you_mean(name, names)}')
    return name


def _rule(name: str) -> str:
    try:
        return find_rule(name).name
    except BadArgumentError as error:
        raise ValueError(str(error)) from None


def _token(token: str, shortest: int) -> str:
    if len(token) < shortest or not re.fullmatch(r"[!-~]+", token):
        raise ValueError(
            f"a token needs at least {shortest} characters, all of them visible ASCII. `queue-doctor token` makes one"
        )
    return token


def _header_value(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("it goes into a header, so it can hold only visible ASCII")
    return text


def _log_field(name: str) -> str:
    if not re.fullmatch(r"[\w .-]{1,200}", name, re.A):
        raise ValueError("it can hold only letters, digits, spaces, _, . and -")
    return name


def _stream_selector(selector: str) -> str:
    if not (selector.startswith("{") and selector.endswith("}") and selector.isprintable()):
        raise ValueError('write it as a LogQL stream selector, such as {app="worker"}')
    return selector


def _action_name(name: str) -> str:
    known = [*PERMISSION_BY_ACTION, *PERMISSIONS]
    if name not in known:
        raise ValueError(f'there is no action or permission "{prose.name(name)}".{prose.did_you_mean(name, known)}')
    return name


def _file_to_keep(value: object) -> Path | None:
    # An env file that Docker reads keeps its quotes.
    text = re.sub(r"""^(["'])(.*)\1$""", r"\2", str(value)).strip()
    if text.lower() in ("", ":memory:", "memory"):
        return None
    if text.lower() in _SWITCHES or re.match(r"(?i)file:|[a-z0-9+]+://", text):
        raise ValueError("must be the path of a file, such as /var/lib/queue-doctor/history.db, or unset for memory")
    if re.search(r"\s#|[\r\n]", text):
        raise ValueError("has a comment or a line break in it. Give only the path, such as /data/history.db")
    if text.endswith("/"):
        raise ValueError("names a directory. Add the name of a file, such as history.db")
    # Path.expanduser raises for a user that does not exist.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def _writable_file(name: str) -> str:
    path = Path(name).absolute()
    is_usable = not path.is_dir() if path.exists() else path.parent.is_dir()
    if not is_usable or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError("it must be a file that can be written, or made in a directory that exists")
    return str(path)


def _existing_file(path: Path) -> Path:
    # The value is left out, since a key is easily pasted in place of its path.
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a name that is too long)
        raise ValueError("it must be the path of a file that this user can reach")
    return path


def split_commas(text: str) -> list[str]:
    return [item.strip() for item in re.split(r"[,\n]", text) if item.strip()]


CommaSeparated = BeforeValidator(split_commas)
DatabaseUrl = Annotated[Address, PlainValidator(parse_address)]
BackendName = Annotated[str, AfterValidator(_backend)]
SchemaName = Annotated[str, AfterValidator(check_name)]
RuleName = Annotated[str, AfterValidator(_rule)]
Token = Annotated[str, AfterValidator(lambda token: _token(token, SHORTEST_TOKEN))]
ActionName = Annotated[str, AfterValidator(_action_name)]
WritableFile = Annotated[str, AfterValidator(_writable_file)]
SqlToken = Annotated[str, AfterValidator(lambda token: _token(token, SHORTEST_SQL_TOKEN))]
HeaderValue = Annotated[str, AfterValidator(_header_value)]
Url = Annotated[str, AfterValidator(check_url)]
UrlForTokens = Annotated[str, AfterValidator(check_token_destination)]
LogField = Annotated[str, AfterValidator(_log_field)]
StreamSelector = Annotated[str, AfterValidator(_stream_selector)]
ListenAddress = Annotated[Listen, PlainValidator(parse_listen)]
ThresholdsJson = Annotated[Thresholds, PlainValidator(_thresholds)]
ExistingFile = Annotated[Path, AfterValidator(_existing_file)]
FileToKeep = Annotated[Path | None, PlainValidator(_file_to_keep)]
