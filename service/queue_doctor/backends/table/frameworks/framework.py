"""What the built-in mappings share: how a table is recognised, and how serialized payloads are kept out of answers."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from queue_doctor.backends.declaration import Columns, System
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.table.mapped import MappedTable
from queue_doctor.backends.table.mapping import TableMapping, TableName
from queue_doctor.db.catalog import Schema, Table
from queue_doctor.db.sql import literal
from queue_doctor.model.remedies import Remedy
from queue_doctor.model.report import Command

Shape = Mapping[tuple[str, ...], str]
"""For each set of types, the columns that must have one of them, with spaces between."""
Block = dict[str, object]
NO_QUEUE = "(no queue)"


def fits(table: Table, shape: Shape) -> bool:
    """The type of a column that the role cannot read is unknown, so its name must do."""
    return not table.is_view and all(
        name in table.columns and table.types.get(name) in (*types, None)
        for types, names in shape.items()
        for name in names.split()
    )


def between(text: str, before: str, after: str) -> str:
    """SQL for what follows the first `before`, up to `after`. It is far cheaper than a regular expression."""
    return f"nullif(split_part(split_part({text}, {literal(before)}, 2), {literal(after)}, 1), '')"


def printing(step: str, select: str, *avoid: str) -> list[Command]:
    """A framework's own commands take ids, which only the database has."""
    return [Command(step=f"{step} This query changes nothing: run what it prints.", sql=f"{select};", avoid=avoid)]


class Framework(MappedTable):
    is_named_after_its_schema = True
    short_name: ClassVar[str]
    usual_table: ClassVar[str]
    """A table whose name only ends in this is looked at too, since applications give their tables a prefix."""
    shape: ClassVar[Shape]
    side_tables: ClassVar[Sequence[str]] = ()
    """Those that its SQL reads, where they exist, and that its mapping does not name."""
    stored_payloads: ClassVar[Sequence[str]]
    serialized_as: ClassVar[str | None] = None

    def __init__(self, schema: Schema, name: str) -> None:
        self.schema, self.table = schema, schema.tables[name]
        mapping = TableMapping.model_validate({"table": TableName(schema.name, name), **self.block(name)})
        # Validating a zone lists every zone on disk, and this runs for each answer.
        super().__init__(mapping.model_copy(update={"zone": "UTC"}))
        self.tables = self.known_tables = (*self.tables, *(each for each in self.side_tables if each in schema.tables))
        self.payload_columns = self.stored_payloads

    @classmethod
    def tables_in(cls, schema: Schema) -> list[str]:
        return sorted(
            name for name, table in schema.tables.items() if name.endswith(cls.usual_table) and cls.is_own(table)
        )

    @classmethod
    def is_own(cls, table: Table) -> bool:
        return fits(table, cls.shape)

    @property
    def label(self) -> str:
        return self.short_name if self.job_table == self.usual_table else self.job_table

    @abstractmethod
    def block(self, name: str) -> Block:
        """What a block of the config file would say about the table of this name."""

    def present(self, **columns: str) -> Block:
        """Those of some keys whose column this version has."""
        return {key: name for key, name in columns.items() if name in self.table.columns}

    def adjusted(self, system: System) -> System:
        return system

    def commands(self, system: System, remedy: Remedy) -> Sequence[Command] | None:
        """None leaves a remedy to the SQL that follows from the mapping."""
        return None

    def describe(self, schema: Schema) -> System:
        system = self.adjusted(super().describe(schema))
        if self.serialized_as:
            why = f"it is stored as {self.serialized_as}, whose fields cannot be masked"
            system = replace(system, why_no_payload=why, payload_is_unchecked=False, read_payload=str)
        return replace(system, commands=partial(self._commands, system))

    def _commands(self, system: System, installed: Installed, remedy: Remedy) -> Sequence[Command]:
        if (own := self.commands(system, remedy)) is not None:
            return own
        # A user's block may be wrong about the application, which is all that those commands warn of.
        return [each.model_copy(update={"avoid": ()}) for each in system.commands(installed, remedy)]


def without_payload(columns: Columns) -> Columns:
    """Its size is still measured."""
    return replace(columns, payload=columns.payload and "NULL::jsonb")
