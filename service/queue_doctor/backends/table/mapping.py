"""A `[[tables]]` block of the config file, which says what the columns of a home-made job table mean."""

import re
from collections.abc import Iterator
from datetime import date, datetime
from functools import cache
from typing import Annotated, Literal, NamedTuple, Self
from zoneinfo import available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictInt, model_validator

from queue_doctor.model.wire import Input
from queue_doctor.text import prose

STATES = ("cancelled", "failed", "completed", "running", "parked", "retrying", "waiting")
"""A row is in the first of these that it matches, so the order of the keys in the file means nothing."""
THE_STATE_COLUMN = ""
"""In a condition, it stands for the column that the block's `state` names."""
PER_SECOND = {"seconds": 1, "milliseconds": 1000, "microseconds": 1_000_000}
_PART = r"""\s*(?:"((?:[^"]|"")+)"|([^".]+?))\s*"""


class TableName(NamedTuple):
    schema: str
    name: str

    def __str__(self) -> str:
        return ".".join(part if re.fullmatch(r"[\w$]+", part) else '"' + part.replace('"', '""') + '"' for part in self)


def parse_table_name(text: object) -> TableName:
    """Letters keep their case, with or without quotes. A name with no schema is in `public`."""
    if isinstance(text, TableName):
        return text
    found = re.fullmatch(rf"(?:{_PART}\.)?{_PART}", text) if isinstance(text, str) and text.isprintable() else None
    if not found or not str(text).strip():
        raise ValueError("write a table as SCHEMA.TABLE, with double quotes around a part that has a dot in it")
    schema, name = ((found[first] or found[first + 1] or "public").replace('""', '"') for first in (1, 3))
    return TableName(schema, name)


@cache
def _zone(name: str) -> str:
    zones = available_timezones()
    if not (found := next((zone for zone in zones if zone.lower() == name.strip().lower()), None)):
        raise ValueError(f'there is no time zone "{prose.name(name)}".{prose.did_you_mean(name, zones)}')
    return found


def _value(given: object) -> "Value":
    if isinstance(given, date | datetime):
        return given.isoformat()
    if not isinstance(given, bool | int | str) or "\0" in str(given):
        raise ValueError("give a text, a whole number, true or false")
    return given


def _listed(given: object) -> object:
    return given if isinstance(given, list) else [given]


def _conditions(given: object) -> object:
    """Plain values are one condition on the state column."""
    items = given if isinstance(given, list) else [given]
    values = [each for each in items if not isinstance(each, dict)]
    return [*([{THE_STATE_COLUMN: values}] if values else []), *(each for each in items if isinstance(each, dict))]


Value = bool | int | str
GivenValue = Annotated[Value, PlainValidator(_value)]
Values = Annotated[list[GivenValue], BeforeValidator(_listed), Field(min_length=1, max_length=100)]
Zone = Annotated[str, AfterValidator(_zone)]
Name = Annotated[str, Field(min_length=1, max_length=63, pattern=r"^[^\x00]*$")]
Seconds = Annotated[int, Field(gt=0, le=366 * 86_400)]


class Column(Input):
    """A column and how to read it. Its name alone will do, where nothing else is needed."""

    column: Name
    path: Annotated[list[Name], BeforeValidator(_listed)] = Field(default=[])
    """The keys that lead to the value, in a column of JSON."""
    unit: Literal["seconds", "milliseconds", "microseconds"] | None = None
    """For a time that is stored as a number since 1970."""
    zone: Zone | None = None
    none: GivenValue | None = None
    """A value that means the same as NULL."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: object) -> object:
        return given if isinstance(given, dict | Column) else {"column": given}


class Comparison(Input):
    """What one column must hold. A plain value, or a list of them, is short for `is`."""

    is_: Values | None = None
    is_not: Values | None = None
    is_null: bool | None = None
    at_least: StrictInt | Name | None = None
    below: StrictInt | Name | None = None
    """Each is a number, or the name of another column."""
    in_future: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_values(cls, given: object) -> object:
        if given == {}:
            raise ValueError("give a value, or one of is, isNot, isNull, atLeast, below and inFuture")
        return given if isinstance(given, dict) else {"is": given}


Condition = dict[str, Comparison]
"""All of its comparisons must hold, so an empty one matches every row."""
AnyOf = Annotated[list[Condition], BeforeValidator(_conditions), Field(max_length=20)]


class States(Input):
    cancelled: AnyOf = Field(default=[])
    failed: AnyOf = Field(default=[])
    completed: AnyOf = Field(default=[])
    running: AnyOf = Field(default=[])
    parked: AnyOf = Field(default=[])
    retrying: AnyOf = Field(default=[])
    waiting: AnyOf = Field(default=[])

    def given(self) -> dict[str, list[Condition]]:
        return {state: conditions for state in STATES if (conditions := getattr(self, state))}


class Part(Input):
    """One table or view that holds jobs."""

    table: Annotated[TableName, PlainValidator(parse_table_name)]
    only: Condition = Field(default={})
    """Which of its rows are jobs."""
    id: Annotated[list[Name], BeforeValidator(_listed), Field(max_length=8)] = Field(default=[])
    queue: Column | None = None
    task: Column | None = None
    payload: Name | None = None
    priority: Name | None = None
    state: Name | None = None
    states: States = States()

    zone: Zone | None = None
    """The zone of every time that has none of its own."""
    created_at: Column | None = None
    due_at: Column | None = None
    retry_at: Column | None = None
    started_at: Column | None = None
    finished_at: Column | None = None
    failed_at: Column | None = None
    updated_at: Column | None = None
    heartbeat_at: Column | None = None
    lease_ends_at: Column | None = None

    attempts: Name | None = None
    attempts_count: Literal["starts", "failures"] = "starts"
    max_attempts: StrictInt | Name | None = None
    resets: Name | None = None
    """It counts the times that the job was taken back from a dead worker."""
    error: Column | None = None
    worker: Column | None = None

    def times(self) -> Iterator[Column]:
        return (column for name, column in self if name.endswith("_at") and column)


class TableMapping(Part):
    database: str | None = None
    queue_name: Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00]*$")] | None = None
    """The queue of the jobs that name none. By default, the name of the table."""
    heartbeat_seconds: Seconds | None = None
    lease_seconds: Seconds | None = None
    failures: Part | None = None
    """The table that jobs move to when they fail for good."""
    archive: Part | None = None
    """The table that jobs move to when they finish."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.heartbeat_at and not self.heartbeat_seconds:
            raise ValueError("with heartbeatAt, give heartbeatSeconds: how often a worker writes it")
        if self.heartbeat_seconds and not self.heartbeat_at:
            raise ValueError("with heartbeatSeconds, give heartbeatAt: the column that a worker writes")
        if self.lease_seconds and (self.lease_ends_at or not (self.started_at or self.updated_at)):
            raise ValueError("leaseSeconds counts from startedAt or updatedAt. Give one of those, and no leaseEndsAt")
        homes: dict[str, Part] = {}
        for part, states in self.parts():
            if part.table.schema != self.table.schema:
                raise ValueError(
                    f"{prose.name(str(part.table))} must be in the job table's schema. A view there will do"
                )
            if part is not self and not states.keys() <= {"failed", "completed", "cancelled"}:
                raise ValueError("a second table holds only failed, completed and cancelled jobs")
            for state in states:
                if homes.setdefault(state, part) is not part:
                    raise ValueError(f"two tables hold the {state} jobs. Keep one, or join them in a view")
        return self

    def parts(self) -> list[tuple[Part, dict[str, list[Condition]]]]:
        """Each table with its states. One that lists none, and has no state column, holds only its usual kind."""
        usual = ((self, "waiting"), (self.failures, "failed"), (self.archive, "completed"))
        return [(part, part.states.given() or ({} if part.state else {state: [{}]})) for part, state in usual if part]
