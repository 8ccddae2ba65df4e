"""A write role that can be cut down to the privileges that one action lists."""

import asyncio

import pytest
from psycopg import RawCursor

from queue_doctor.backends.privileges import require_privileges
from queue_doctor.db.catalog import catalog_query, parse_catalog
from queue_doctor.db.sql import query
from queue_doctor.diagnosis.sources import tables_of
from queue_doctor.model.changes import Action
from queue_doctor.model.errors import WriteError


class Writer:
    """The write role of a database in which PUBLIC may call none of the library's functions."""

    def __init__(self, lab, backend, version_table=None, schema=None):
        self.lab, self.backend, self.version_table = lab, backend, version_table
        self.schema, self.role = schema or backend.usual_schema, f"{lab.role}_writer"
        lab.sql(f"REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA {self.schema} FROM PUBLIC")
        lab.allow_writes(self.schema, backend)
        self._connection = lab.connect(lab.environment()["QUEUE_DOCTOR_WRITE_DATABASE_URL"])
        self._connection.execute("SET jit = off")
        [row] = self._run(catalog_query(tables_of([backend])))
        self._tables = parse_catalog(row | {"refused": {}}).schemas[self.schema]
        for action in Action:
            self.check(action)

    async def rows(self, purpose, text):
        return self._run(query(purpose, text))

    def _run(self, statement):
        return RawCursor(self._connection).execute(statement.text, statement.params).fetchall()

    def check(self, action):
        asyncio.run(require_privileges(self, self._tables, action, self.backend.operator.privileges))

    def keep_only(self, grants):
        lab = self.lab
        for kind in ("TABLES", "SEQUENCES", "FUNCTIONS"):
            lab.sql(f"REVOKE ALL ON ALL {kind} IN SCHEMA {self.schema} FROM {self.role}")
        if self.version_table:
            lab.sql(f"GRANT SELECT ON {self.schema}.{self.version_table} TO {self.role}")
        lab.sql("; ".join(f"GRANT {grant} TO {self.role}" for grant in grants))

    def does(self, action, tool, queue, **arguments):
        lab, grants = self.lab, self.grants_for(action)
        self.keep_only(())
        with pytest.raises(WriteError, match="The write role lacks"):
            lab.act(tool, queue=queue, dryRun=True, **arguments)
        self.keep_only(grants)
        for grant, name in grants.items():
            lab.sql(f"REVOKE {grant} FROM {self.role}")
            with pytest.raises(WriteError, match=f"lacks .*{name}"):
                self.check(action)
            lab.sql(f"GRANT {grant} TO {self.role}")
        result = lab.act(tool, queue=queue, **arguments)
        assert (result["complete"], result["errorCount"], result["count"] > 0) == (True, 0, True), result
        return result

    def grants_for(self, action):
        """The smallest ones, column by column, each with the name of what it is on."""
        grants = {}
        for each in self.backend.operator.privileges:
            if action not in each.actions or each.is_built_in or not each.is_needed_in(self._tables):
                continue
            name = each.on.partition("(")[0]
            on = f"{self.schema}.{name}"
            if each.right == "EXECUTE":
                grants[f"EXECUTE ON FUNCTION {on}"] = name
            elif present := self._columns_of(on):
                right = "UPDATE" if each.right == "LOCK" else each.right
                rights = [f"{right} ({column})" for column in each.columns.split() if column in present] or [right]
                is_covered = each.right == "LOCK" and any(
                    other.right == "UPDATE" and other.on == name and action in other.actions
                    for other in self.backend.operator.privileges
                )
                grants |= {f"{right} ON {on}": name for right in rights if not is_covered}
        return grants

    def _columns_of(self, table):
        rows = self.lab.sql("SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(%s)", table)
        return {row["attname"] for row in rows}
