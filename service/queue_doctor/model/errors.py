"""Every failure that a user can meet. The message names the cause and the fix, and holds no secret."""

import math
from collections.abc import Sequence
from types import NoneType
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from queue_doctor.text import prose


class DoctorError(Exception):
    code = "error"


class SettingsError(DoctorError):
    code = "bad-settings"

    def __init__(self, *problems: str) -> None:
        self.problems = problems
        super().__init__("The settings need fixing:" + "".join(f"\n  - {problem}" for problem in problems))


class BadArgumentError(DoctorError):
    code = "bad-argument"


class NotFoundError(DoctorError):
    code = "not-found"


class ForbiddenError(DoctorError):
    code = "forbidden"


class RefusedError(DoctorError):
    """An action that is allowed, but not as things stand."""

    code = "refused"


class OverBudgetError(DoctorError):
    """The database has been read as much as it may be for now."""

    code = "over-budget"

    def __init__(self, cause: str, wait_seconds: float) -> None:
        self.wait_seconds = math.ceil(wait_seconds)
        super().__init__(f"{cause} Ask again in {prose.duration(self.wait_seconds)}.")


class WriteError(DoctorError):
    code = "write-failed"


class BatchError(WriteError):
    """A write failed because of some of a batch's jobs. The others may be fine."""


class ContentionError(BatchError):
    code = "write-contended"


class ConnectionLostError(WriteError):
    code = "write-interrupted"
    may_have_committed = False


class AuditError(DoctorError):
    code = "audit-failed"


class ReadError(DoctorError):
    """Something could not be looked at."""

    code = "read-failed"


class UnreachableError(ReadError):
    code = "database-unreachable"


class TooSlowError(ReadError):
    """The statement ran into its timeout. Sending it again would only load the database for as long again."""


class RateLimitedError(ReadError):
    code = "endpoint-rate-limited"


class DeniedError(ReadError):
    code = "read-denied"


class UnsupportedError(ReadError):
    code = "unsupported"


def describe_mistakes(error: ValidationError, model: type[BaseModel], noun: str) -> list[str]:
    """One sentence per mistake. Values are left out, as they may be secrets."""
    sentences = []
    for mistake in error.errors():
        path = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in mistake["loc"])
        key = prose.name(path.removeprefix("."))
        if mistake["type"] == "extra_forbidden":
            *parents, wrong = mistake["loc"]
            sentences.append(f'Unknown {noun} "{key}".{prose.did_you_mean(str(wrong), _fields_at(model, parents))}')
        else:
            reason = mistake["msg"].removeprefix("Value error, ").rstrip(".")
            sentences.append(f"{key}: {reason}." if key else f"{reason}.")
    return sentences


def _fields_at(model: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    """The keys that are allowed at a place inside nested models, lists and mappings."""
    node: Any = model
    for part in path:
        node = _required(get_args(node)[-1] if get_args(node) else _annotations(node)[str(part)])
    return list(_annotations(node))


def _required(annotation: Any) -> Any:
    return get_args(annotation)[0] if NoneType in get_args(annotation) else annotation


def _annotations(model: type[BaseModel]) -> dict[str, object]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}
