"""The TOML file, for what does not fit in a variable."""

import re
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from queue_doctor.backends.table.mapping import TableMapping
from queue_doctor.model.callers import PERMISSIONS
from queue_doctor.model.errors import describe_mistakes
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.model.thresholds import Thresholds
from queue_doctor.model.wire import Input
from queue_doctor.settings.values import BackendName, DatabaseUrl, RuleName, SchemaName
from queue_doctor.text import prose
from queue_doctor_bridge.secret_file import SecretFileError, decode_text, read_secret

LARGEST_BYTES = 1_048_576
_LONGEST_NAME = 64


def _permission(name: str) -> str:
    if name not in PERMISSIONS:
        raise ValueError(f'there is no permission "{prose.name(name)}".{prose.did_you_mean(name, PERMISSIONS)}')
    return name


def _token_name(name: str) -> str:
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise ValueError(f"a name has 1 to {_LONGEST_NAME} printable characters")
    return name


def _digest(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise ValueError("give the token's SHA-256 as 64 hex digits, as `queue-doctor token` prints it, not the token")
    return text.strip().lower()


def _moment(value: object) -> datetime:
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            value = None
    if not isinstance(value, date):
        raise ValueError("give a date such as 2026-04-01, or a time such as 2026-04-01T09:00:00Z")
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError("give a time before the year 9999 ends") from None


Patterns = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]


class DatabaseEntry(Input):
    url: DatabaseUrl = Field(repr=False)
    url_env: str | None = None
    url_file: str | None = None
    write_url: DatabaseUrl | None = Field(default=None, repr=False)
    write_url_env: str | None = None
    write_url_file: str | None = None
    backend: BackendName | None = None
    schema_: SchemaName | None = None

    @model_validator(mode="before")
    @classmethod
    def _find_urls(cls, entry: object, info: ValidationInfo) -> object:
        if not isinstance(entry, dict):
            return entry
        # A missing one is left to the field checks, which also name the nearest key to a misspelt one.
        return entry | {key: url for key in ("url", "writeUrl") if (url := _url_in(entry, key, info)) is not None}


def _url_in(entry: Mapping[str, object], key: str, info: ValidationInfo) -> str | None:
    """The URL that a block gives under this key, or in the variable or file that it names."""
    given = [form for form in (key, f"{key}Env", f"{key}File") if form in entry]
    if not given:
        return None
    if len(given) > 1 or not isinstance(value := entry[given[0]], str):
        raise ValueError(f"give exactly one of {key}, {key}Env and {key}File, as a string")
    assert info.context is not None
    if given == [f"{key}Env"]:
        if not (url := str(info.context["environ"].get(value, "")).strip()):
            # Anything but a name may be the URL itself, put here by mistake.
            named = f" {value}" if re.fullmatch(r"\w+", value) else ""
            raise ValueError(f"the variable{named} that {key}Env names is not set")
        return url
    if given == [f"{key}File"]:
        try:
            return read_secret(info.context["directory"] / value)
        except SecretFileError as error:
            raise ValueError(f"{key}File: {error}") from None
    return value


class TokenEntry(Input):
    name: Annotated[str, AfterValidator(_token_name)]
    sha256: Annotated[str, AfterValidator(_digest)] = Field(alias="sha256", repr=False)
    permissions: list[Annotated[str, AfterValidator(_permission)]] = Field(default=["read"])
    queues: Patterns = Field(default=["*"])


class ThresholdsEntry(Thresholds):
    queues: Patterns

    def __eq__(self, other: object) -> bool:
        # Setting a key to its default still overrides the base, which a comparison of values would miss.
        return isinstance(other, ThresholdsEntry) and (self.queues, self.changes) == (other.queues, other.changes)

    @property
    def changes(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in self.model_fields_set - {"queues"}}


class Silence(Input):
    rule: RuleName | None = None
    source: str | None = None
    queues: Patterns = Field(default=["*"])
    until: Annotated[datetime, BeforeValidator(_moment)]
    reason: str = Field(pattern=r"\S", max_length=500)

    def covers(self, rule: str, source: str, queues: Sequence[str], now: datetime) -> bool:
        """A fault of several queues is silenced only if all of them are."""
        patterns = QueuePatterns(tuple(self.queues))
        in_scope = all(map(patterns.match, queues)) if queues else patterns.is_everything
        return now < self.until and self.rule in (None, rule) and self.source in (None, source) and in_scope


class Config(Input):
    databases: Mapping[Annotated[str, Field(pattern=r"^[\w-]{1,64}$")], DatabaseEntry] = {}
    tables: list[TableMapping] = Field(default=[], max_length=100)
    tokens: list[TokenEntry] = Field(default=[])
    thresholds: list[ThresholdsEntry] = Field(default=[])
    silences: list[Silence] = Field(default=[])

    @model_validator(mode="after")
    def _tables_differ(self) -> Self:
        for (_, table), count in Counter((block.database, block.table) for block in self.tables).items():
            if count > 1:
                raise ValueError(f"two blocks describe the table {prose.name(str(table))}. Keep one")
        return self

    @model_validator(mode="after")
    def _tokens_differ(self) -> Self:
        for key in ("name", "sha256"):
            if any(count > 1 for count in Counter(getattr(token, key) for token in self.tokens).values()):
                raise ValueError(f"two tokens have the same {key}. Give each its own")
        return self


def read_config(path: str, info: ValidationInfo) -> Config:
    assert info.context is not None
    try:
        with Path(path).open("rb") as file:
            raw = file.read(LARGEST_BYTES + 1)
        if len(raw) > LARGEST_BYTES:
            raise ValueError(f"the file is over the limit of {LARGEST_BYTES:,} bytes")
        document = tomllib.loads(decode_text(raw))
    except OSError as error:
        raise ValueError(f"it must be the path of a file that can be read ({error.strerror})") from None
    except UnicodeError:
        raise ValueError("the file is not UTF-8. Save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"the file is not valid TOML: {error}") from None
    try:
        return Config.model_validate(document, context={**info.context, "directory": Path(path).parent})
    except ValidationError as error:
        raise ValueError("".join(f"\n      {line}" for line in describe_mistakes(error, Config, "key"))) from None
