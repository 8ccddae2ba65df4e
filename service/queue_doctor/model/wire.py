"""How values look on the wire: camelCase names, and times in UTC."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, WithJsonSchema
from pydantic.alias_generators import to_camel

from queue_doctor.text.identifiers import shown_id


def _wire_name(name: str) -> str:
    # A trailing underscore only keeps a field clear of pydantic's own names, such as `schema`.
    return to_camel(name.rstrip("_"))


def rfc3339(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("it cannot contain a NUL character")
    return text


def id_as_text(value: object) -> object:
    """Models send a numeric id as a number."""
    return str(value) if type(value) is int else value


Time = Annotated[
    datetime, PlainSerializer(rfc3339, when_used="json"), WithJsonSchema({"type": "string", "format": "date-time"})
]

ShownId = Annotated[str, AfterValidator(shown_id)]
"""A job's id or a schedule's key in an answer. Tools take it back as it is shown, masked or not."""


class Output(BaseModel):
    """Something that we send."""

    model_config = ConfigDict(
        alias_generator=_wire_name,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        frozen=True,
    )


class Input(BaseModel):
    """Something that a user typed. An unknown key is a mistake, not something to skip."""

    model_config = ConfigDict(
        alias_generator=_wire_name,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        extra="forbid",
        allow_inf_nan=False,
        frozen=True,
    )


LeftOut = Annotated[
    str | None,
    Field(exclude_if=lambda note: note is None, description="What the answer leaves out, and how to ask for it."),
]
