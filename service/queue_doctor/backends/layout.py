"""The names of things in a queue system's schema, and which of them the role can read."""

from dataclasses import dataclass, replace

from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import after_dot, bound, identifier
from queue_doctor.model.snapshot import Unavailable


@dataclass(frozen=True)
class SchemaLayout:
    schema: Schema

    def name_of(self, member: str) -> str:
        return f"{identifier(self.schema.name)}.{after_dot(member)}"

    def table(self, table: str) -> str:
        """The name to change a table by. It raises if the role cannot see every row of the table."""
        self.schema.require_access(table)
        return self.name_of(table)

    @property
    def oid(self) -> str:
        """The SQL for the schema's number in the catalog."""
        return f"(SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = {bound(self.schema.name)})"

    def refused(self, *names: str) -> Unavailable | None:
        """Why a fact that needs these system functions or catalogs is left out, if the server refuses any of them."""
        errors = [self.schema.refused[name] for name in names if name in self.schema.refused]
        return replace(Unavailable.because_of(errors[0]), is_optional=True) if errors else None

    def has(self, table: str, columns: str) -> bool:
        """Whether the table is there with all of these columns, which have spaces between them."""
        return all(self.schema.has(table, column) for column in columns.split())

    def can_read(self, table: str, columns: str) -> bool:
        """Whether the table is there with these columns, and the role sees them in every row."""
        if not self.has(table, columns):
            return False
        found = self.schema.tables[table]
        return found.readable and not found.row_security and found.hidden_columns.isdisjoint(columns.split())

    def optional(self, table: str, column: str, sql_type: str) -> str:
        """A column that only later versions have, or a null in its place."""
        return column if self.schema.has(table, column) else f"NULL::{sql_type}"
