"""SQL for the columns of one mapped table. Each is checked against the catalog, so that a mistake is named."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from queue_doctor.backends.table.mapping import PER_SECOND, Column, Part, Value
from queue_doctor.db.catalog import Table
from queue_doctor.db.sql import after_dot, bound, epoch, literal
from queue_doctor.text import prose

INTEGERS = ("smallint", "integer", "bigint")
NUMBERS = (*INTEGERS, "numeric", "double precision", "real")
WITH_ZONE, WITHOUT_ZONE = "timestamp with time zone", "timestamp without time zone"
TIMES = (WITH_ZONE, WITHOUT_ZONE)
TEXTS = ("text", "character varying", "character")
JSONS = ("json", "jsonb")
_MOST_CANDIDATES = 12


class MappingError(Exception):
    """A block does not fit its table."""


def candidates(wrong: str, known: Collection[str]) -> str:
    """Sentences, led by a space, that name the nearest of the known names and list them."""
    listed = ", ".join(map(prose.name, sorted(known)[:_MOST_CANDIDATES])) + ", ..." * (len(known) > _MOST_CANDIDATES)
    same_letters = [name for name in known if name.lower() == wrong.lower()]
    return f"{prose.did_you_mean(wrong, same_letters or known)} The candidates are {listed}." if known else ""


@dataclass(frozen=True)
class Time:
    """A column of times, in its own encoding."""

    stored: str
    value: str
    """The same with NULL in place of the value that means none."""
    zone: str | None = None
    per_second: int | None = None

    @property
    def sql(self) -> str:
        if self.per_second:
            return f"to_timestamp({self.value}::float8{f' / {self.per_second}' * (self.per_second > 1)})"
        return self._in_zone(self.value)

    def encoded(self, time: str) -> str:
        """Another time as this column would store it. An index serves a comparison with that, and not with `sql`."""
        return f"floor({epoch(time)} * {self.per_second})::int8" if self.per_second else self._in_zone(time)

    def _in_zone(self, time: str) -> str:
        return f"timezone({literal(self.zone)}, {time})" if self.zone else time


@dataclass(frozen=True)
class TableColumns:
    """Every method takes the key of the block that names the column, for its message. The table's alias is `job`."""

    part: Part
    table: Table
    """One with no columns stands for any table, and nothing is checked."""
    zone: str | None

    def type_of(self, name: str) -> str | None:
        """None for a column that the role cannot read."""
        return self.table.types.get(name)

    def column(self, key: str, name: str, types: Sequence[str] = (), kind: str = "") -> str:
        fitting = [each for each in self.table.columns if not types or self.type_of(each) in (*types, None)]
        if self.table.columns and name not in self.table.columns:
            raise self.mistake(key, f'it has no column "{prose.name(name)}".{candidates(name, fitting)}')
        if self.table.columns and name not in fitting:
            raise self.mistake(key, f"{self._described(name)}, and {key} takes {kind}.{candidates(name, fitting)}")
        return f"job.{after_dot(name)}"

    def number(self, key: str, given: int | str) -> str:
        return str(given) if isinstance(given, int) else self.column(key, given, NUMBERS, "a number")

    def time(self, key: str, given: Column) -> Time:
        stored = self.column(key, given.column, (*TIMES, *NUMBERS), "a timestamp, or a number since 1970")
        kind, zone = self.type_of(given.column), given.zone or self.zone
        if kind in NUMBERS and not given.unit:
            how = f'{{ column = "{prose.name(given.column)}", unit = "seconds" }}'
            raise self.mistake(key, f"{self._described(given.column)}. Give its unit, as in {how}, or milliseconds.")
        if kind in TIMES and given.unit:
            raise self.mistake(key, f"{self._described(given.column)}, which has no unit.")
        if kind == WITHOUT_ZONE and not zone:
            raise self.mistake(key, f'{self._described(given.column)}. Give the zone of its times: zone = "UTC".')
        per_second = PER_SECOND[given.unit] if given.unit else None
        return Time(stored, self._or_null(key, given, stored), zone if kind == WITHOUT_ZONE else None, per_second)

    def text(self, key: str, given: Column) -> str:
        """NULL in place of an empty text."""
        if not given.path:
            text = self._or_null(key, given, self.column(key, given.column)) + "::text"
        else:
            stored = self.column(key, given.column, (*JSONS, *TEXTS), "JSON, as it has a path")
            text = json_field(stored, given.path, is_checked=self.type_of(given.column) == "jsonb")
        return f"nullif({text}, '')"

    def value(self, key: str, name: str, given: Value) -> str:
        """A constant of the column's own type, so that its indexes apply."""
        kind, labels = self.type_of(name), self.table.labels.get(name)
        text = str(given).lower() if isinstance(given, bool) else str(given)
        shown = f'{self._described(name)}, which cannot hold "{prose.name(text)}".'
        if labels and text not in labels:
            raise self.mistake(key, shown + candidates(text, labels))
        if kind == "boolean" and text not in ("true", "false"):
            raise self.mistake(key, f"{shown} Write true or false.")
        if kind in NUMBERS and not re.fullmatch("-?[0-9]{1,18}", text):
            raise self.mistake(key, f"{shown} Write a whole number.")
        if kind in TIMES and text not in ("infinity", "-infinity"):
            try:
                datetime.fromisoformat(text)
            except ValueError:
                raise self.mistake(key, f"{shown} Write a time such as 9999-01-01T00:00:00Z.") from None
        return text if kind in ("boolean", *NUMBERS) else literal(text)

    def none(self, key: str, name: str) -> str | None:
        """The constant that the block says means NULL in this column."""
        given = (
            each.none for _, each in self.part if isinstance(each, Column) and each.column == name and not each.path
        )
        return next((self.value(key, name, none) for none in given if none is not None), None)

    def mistake(self, key: str, problem: str) -> MappingError:
        return MappingError(f"The block for {prose.name(str(self.part.table))} has a mistake in {key}: {problem}")

    def _or_null(self, key: str, given: Column, stored: str) -> str:
        return stored if given.none is None else f"nullif({stored}, {self.value(key, given.column, given.none)})"

    def _described(self, name: str) -> str:
        return f'"{prose.name(name)}" is of type {prose.name(self.type_of(name) or "unknown")}'


def json_field(stored: str, path: Sequence[str], *, is_checked: bool) -> str:
    """The text at a path. Unless the column is jsonb, one bad row would fail a cast, so the keys are searched for."""
    if is_checked:
        return f"({stored} #>> ARRAY[{', '.join(map(literal, path))}])"
    keys = ".*".join('"' + re.sub(r"(\W)", r"\\\1", key) + r'"\s*:\s*' for key in path)
    found = f"substring({stored}::text FROM {bound(keys + _JSON_SCALAR)})"
    plain = rf"""replace(replace(replace({found}, E'\\\\', chr(1)), E'\\n', E'\n'), E'\\', '')"""
    return rf"""nullif(replace(btrim({plain}, '"'), chr(1), E'\\'), 'null')"""


_JSON_SCALAR = r"""("(?:[^"\\]|\\.)*"|[\w.-]+)"""
