"""Finds a table by the name that a user typed, or says which ones there are."""

from queue_doctor.backends.table.mapping import TableMapping, TableName
from queue_doctor.db.catalog import Catalog
from queue_doctor.db.reader import Reader
from queue_doctor.db.sql import bound, query, rows_as_json
from queue_doctor.model.errors import NotFoundError, ReadError
from queue_doctor.text import prose

_MOST_NAMES = 5000


async def find_table(reader: Reader, typed: TableName) -> TableName:
    """The table of exactly that name, or else the only one whose name differs in case alone."""
    names = await _tables_like(reader, typed)
    alike = [typed] if typed in names else [each for each in names if str(each).lower() == str(typed).lower()]
    if len(alike) != 1:
        raise NotFoundError(_missing(typed, names))
    return alike[0]


async def why_not_found(reader: Reader, catalog: Catalog, mapping: TableMapping) -> ReadError:
    tables = catalog.schemas[mapping.table.schema].tables if mapping.table.schema in catalog.schemas else {}
    missing = next((part.table for part, _ in mapping.parts() if part.table.name not in tables), None)
    if missing is None:
        return ReadError(f"Two blocks describe a table of {prose.name(str(mapping.table))}. Keep it in one.")
    try:
        return ReadError(
            f"{_missing(missing, await _tables_like(reader, missing))} Correct its block in the config file."
        )
    except ReadError as error:
        return error


def _missing(name: TableName, known: list[TableName]) -> str:
    alike = [each for each in known if each.name.lower() == name.name.lower()] or known
    return f"There is no table or view {prose.name(str(name))}.{prose.did_you_mean(str(name), map(str, alike))}"


async def _tables_like(reader: Reader, typed: TableName) -> list[TableName]:
    select = f"""
        SELECT nspname AS schema, relname AS name FROM pg_catalog.pg_class
        JOIN pg_catalog.pg_namespace AS space ON space.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'v') AND relpersistence <> 't'
            AND nspname NOT IN ('pg_catalog', 'information_schema')
        ORDER BY lower(relname) <> lower({bound(typed.name)}), left(relname, 3) <> left({bound(typed.name)}, 3),
                 nspname <> {bound(typed.schema)}
        LIMIT {_MOST_NAMES}
    """
    row = await reader.row(query("the names of the tables", f"SELECT {rows_as_json(select)} AS tables"))
    return [TableName(each["schema"], each["name"]) for each in row["tables"]]
