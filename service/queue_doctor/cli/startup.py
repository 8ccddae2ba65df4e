"""What every command does first."""

import logging
import time

from queue_doctor.model.callers import PERMISSIONS, READ, Caller
from queue_doctor.settings.load import load_settings, warn_of_unknown_variables
from queue_doctor.settings.variables import Settings
from queue_doctor.text.untrusted import mask

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
    "silent": logging.CRITICAL + 1,
}


class _MaskingFormatter(logging.Formatter):
    """Masks tracebacks and what libraries log, either of which may quote a job. Our own lines come masked."""

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        return line if record.name.startswith("queue_doctor") and not record.exc_info else mask(line)


def start(*, needs_database: bool = True, needs_token: bool = False) -> Settings:
    start_logging("warn")
    try:
        settings = load_settings(needs_database=needs_database, needs_token=needs_token)
        start_logging(settings.log_level)
    finally:
        # A misspelt name is the likeliest reason for a missing setting.
        warn_of_unknown_variables()
    read_urls = [settings.database_url, *(entry.url for entry in settings.config.databases.values())]
    if any(url.address in read_urls for url in settings.write_urls.values()):
        logging.getLogger(__name__).warning(
            "Diagnosis and actions share one role, so only read-only transactions keep diagnosis from writing. "
            "Give each its own: see `queue-doctor grants`."
        )
    return settings


def local_caller(settings: Settings) -> Caller:
    """Whoever holds the database's URL needs no token, and may take the actions that the settings list."""
    permissions = (name for name in settings.actions if name in PERMISSIONS)
    return Caller(permissions=tuple(dict.fromkeys((READ, *permissions))), single_actions=settings.actions)


def start_logging(level: str) -> None:
    logging.Formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(_MaskingFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"))
    # Libraries stay at warnings, as their debug output can hold headers.
    logging.basicConfig(level=max(_LEVELS[level], logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("queue_doctor").setLevel(_LEVELS[level])
