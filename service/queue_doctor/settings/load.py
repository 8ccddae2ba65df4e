"""Reads the settings, and reports every problem with them at once."""

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError

from queue_doctor.model.callers import digest
from queue_doctor.model.errors import SettingsError, describe_mistakes
from queue_doctor.settings.config_file import Config
from queue_doctor.settings.variables import PREFIX, Settings
from queue_doctor.text import prose
from queue_doctor_bridge.addresses import check_token_destination
from queue_doctor_bridge.secret_file import SecretFileError, read_secret

logger = logging.getLogger(__name__)

VARIABLES = [str(field.alias) for field in Settings.model_fields.values()]
SECRETS = [str(field.alias) for field in Settings.model_fields.values() if not field.repr]
# Once any variable with the prefix is set, these must be.
_GROUPS = {
    "TLS_": ("TLS_CERT", "TLS_KEY"),
    "HTTP_SQL_": ("HTTP_SQL_URL", "HTTP_SQL_TOKEN"),
    "SQL_": ("SQL_TOKEN",),
    "AXIOM_": ("AXIOM_TOKEN", "AXIOM_DATASET"),
    "LOKI_": ("LOKI_URL",),
}
_READ_ELSEWHERE = ("URL", "CA_FILE", "CACHE_DIR", "POSTGRES_BIN", "NODE_BIN", "TEST_DATABASE_URL")
# Kubernetes sets these for a Service that is called queue-doctor.
_INJECTED = (f"{PREFIX}PORT", f"{PREFIX}SERVICE_")


def load_settings(
    environ: Mapping[str, str] = os.environ, *, needs_database: bool = True, needs_token: bool = False
) -> Settings:
    given = {name: value.strip() for name, value in environ.items() if name.startswith(PREFIX) and value.strip()}
    problems = list(_read_secret_files(given))
    # The unprefixed URL is often the application's own, so anything more specific displaces it.
    is_displaced = any(_is_set(given, name) for name in ("DATABASE_URL", "HTTP_SQL_URL")) or _names_databases(
        given, environ
    )
    if not is_displaced and environ.get("DATABASE_URL", "").strip():
        given[f"{PREFIX}DATABASE_URL"] = environ["DATABASE_URL"]

    problems += _half_set(given)
    try:
        settings = Settings.model_validate(given, context={"environ": environ})
    except ValidationError as error:
        problems += describe_mistakes(error, Settings, "setting")
        # A config file may supply both, and its contents are not known.
        if not _is_set(given, "CONFIG"):
            problems[:0] = _missing(given, Config(), needs_database, needs_token)
        raise SettingsError(*problems) from None
    except Exception as error:
        # A sidecar must stay up, and a reload must carry on, whatever a value provokes.
        raise SettingsError(*problems, f"A setting could not be read ({type(error).__name__}).") from None
    problems += [*_missing(given, settings.config, needs_database, needs_token), *_conflicts(settings)]
    if problems:
        raise SettingsError(*problems)
    return settings


def _names_databases(given: Mapping[str, str], environ: Mapping[str, str]) -> bool:
    only_config = {name: value for name, value in given.items() if name == f"{PREFIX}CONFIG"}
    try:
        return bool(Settings.model_validate(only_config, context={"environ": environ}).config.databases)
    except ValidationError:
        return True


def _missing(given: Mapping[str, str], config: Config, needs_database: bool, needs_token: bool) -> Iterator[str]:
    if needs_database and not (_is_set(given, "DATABASE_URL") or _is_set(given, "HTTP_SQL_URL") or config.databases):
        yield f"{PREFIX}DATABASE_URL is not set. Set it to postgres://user:password@host:5432/database."
    if needs_token and not (_is_set(given, "TOKEN") or config.tokens):
        yield f"{PREFIX}TOKEN is not set, and the service never runs open. Make one with `queue-doctor token`."


def _half_set(given: Mapping[str, str]) -> Iterator[str]:
    for prefix, required in _GROUPS.items():
        members = [name.removeprefix(PREFIX) for name in VARIABLES if name.startswith(PREFIX + prefix)]
        present = [name for name in members if _is_set(given, name)]
        if present and (absent := [PREFIX + name for name in required if name not in present]):
            yield f"{PREFIX}{present[0]} is set, so {prose.listing(absent)} must be too."


def _conflicts(settings: Settings) -> Iterator[str]:
    if settings.sql_token:
        if not (settings.sql_database_url or settings.database_url):
            yield f"{PREFIX}SQL_TOKEN needs a direct connection. Set {PREFIX}SQL_DATABASE_URL."
        named = (token.sha256 for token in settings.config.tokens)
        if settings.sql_token in settings.token or digest(settings.sql_token) in named:
            yield f"{PREFIX}SQL_TOKEN is also a token for the tools. Give it one of its own."
    if {digest(token) for token in settings.token} & {token.sha256 for token in settings.config.tokens}:
        yield f"A named token is also in {PREFIX}TOKEN, which sees every queue. Keep it in one place."
    names = [*["default"] * bool(settings.database_url or settings.http_sql_url), *settings.config.databases]
    homes = {each.database for each in settings.config.tables if each.database and names}
    for wrong in sorted(homes - {*names}):
        nearest = prose.did_you_mean(wrong, names)
        yield f'The block of a table names the database "{prose.name(wrong)}", which is not set.{nearest}'
    if "default" in settings.config.databases and (settings.database_url or settings.http_sql_url):
        yield f"[databases.default] and {PREFIX}DATABASE_URL or {PREFIX}HTTP_SQL_URL name one database twice. Keep one."
    if settings.allow_writes:
        yield from _write_conflicts(settings)
    if settings.axiom_token and settings.loki_url:
        yield "Both Axiom and Loki are set. Keep one."
    if settings.loki_user and not settings.loki_token:
        yield f"{PREFIX}LOKI_USER is set, so {PREFIX}LOKI_TOKEN must be too."
    if settings.loki_url and settings.loki_token:
        try:
            check_token_destination(settings.loki_url)
        except ValueError as error:
            yield f"{PREFIX}LOKI_URL: {error}."


def _write_conflicts(settings: Settings) -> Iterator[str]:
    variable, name = f"{PREFIX}WRITE_DATABASE_URL", settings.database_of_write_variable
    if not settings.write_database_url:
        if not settings.can_write:
            yield f"{PREFIX}ALLOW_WRITES is set, so {variable} must be too, or a writeUrl in the config file."
    elif name is None:
        yield f"{variable} could be for any of several databases. Unset it, and give its database a writeUrlEnv."
    elif name in settings.config.databases and settings.config.databases[name].write_url:
        yield f"[databases.{name}] has a write URL, and {variable} is for that database too. Keep one."


def warn_of_unknown_variables(environ: Mapping[str, str] = os.environ) -> None:
    known = [*VARIABLES, *(f"{name}_FILE" for name in SECRETS), *(PREFIX + name for name in _READ_ELSEWHERE)]
    for name in sorted(environ):
        if name.startswith(PREFIX) and name not in known and not name.startswith(_INJECTED):
            logger.warning("%s is not a setting, and is ignored.%s", prose.name(name), prose.did_you_mean(name, known))


def _is_set(given: Mapping[str, str], name: str) -> bool:
    return bool(given.get(PREFIX + name, "").strip(", ")) or f"{PREFIX}{name}_FILE" in given


def _read_secret_files(given: dict[str, str]) -> Iterator[str]:
    for name in SECRETS:
        path = given.get(f"{name}_FILE")
        if path and name in given:
            yield f"{name} and {name}_FILE are both set. Keep one."
        elif path:
            try:
                given[name] = read_secret(Path(path))
            except SecretFileError as error:
                yield f"{name}_FILE: {error}"
