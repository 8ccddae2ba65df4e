"""The database privileges that actions need, as data. `grants --write` prints them, and every action checks its own."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import Row, bound
from queue_doctor.db.transaction import Transaction
from queue_doctor.model.changes import Action
from queue_doctor.model.errors import WriteError
from queue_doctor.text import prose

Right = Literal["SELECT", "INSERT", "UPDATE", "DELETE", "LOCK", "USAGE", "EXECUTE"]
"""LOCK stands for locking rows, which takes UPDATE on any one column. USAGE is of a sequence."""
IS_THE_FUNCTION = "starts_with(proname || '(' || oidvectortypes(proargtypes), {})"
"""A condition on pg_proc, with a place for a privilege's `signature_start`."""


@dataclass(frozen=True)
class Privilege:
    """One that an action may use, in its own statements or in the library's functions, which run as their caller."""

    right: Right
    on: str
    """A table, sequence or function. A function with an everyday name also has its first types: `pause(text)`."""
    actions: Collection[Action]
    columns: str = ""
    """With spaces between them. None means all. For LOCK, the one to grant."""
    is_granted_whole: bool = False
    """Whether `grants --write` gives it on the whole table, though these columns are enough."""
    is_optional: bool = False
    """Whether some installations lack the table or a column, and so do not need it."""
    is_built_in: bool = False
    """Whether it is on one of PostgreSQL's own functions. Those are checked, but only a superuser can grant them."""
    is_needed_in: Callable[[Schema], bool] = lambda _schema: True

    @property
    def signature_start(self) -> str:
        return self.on.removesuffix(")") if "(" in self.on else f"{self.on}("


(
    RETRY, CANCEL, PROMOTE, REMOVE, ARCHIVE, CLEAN, ADD, PAUSE, UNSCHEDULE, OBLITERATE,
    RELEASE_JOBS, FREE_KEY, SKIP_HOLDER, PARK_JOBS, RETRY_CHILDREN, FORGET_CHILDREN, REDRIVE_DEAD_LETTERS,
    CLEAR_DEAD_LETTERS, KEEP_JOBS, DROP_OLD_TICKS, DELETE_LEFTOVERS, RUN_HOLDERS, RELEASE_HOLDERS,
) = ({action} for action in Action)  # fmt: skip
"""Each action as a set of one, so that a privilege can name several with |."""


def _is_true(expression: str) -> str:
    """Given a table, pg_get_expr would wait for its lock. A constant needs none."""
    return f"CASE WHEN {expression}::text LIKE '{{CONST %' THEN pg_get_expr({expression}, 0) = 'true' ELSE false END"


# Without a policy for updating, FOR UPDATE finds no row and gives no error. So a policy must admit every row.
_POLICIES_ADMIT_ALL = f"""
    SELECT bool_and(polpermissive) AND bool_or(
               (kind = 'INSERT' OR {_is_true("polqual")})
               AND (kind NOT IN ('INSERT', 'UPDATE') OR {_is_true("coalesce(polwithcheck, polqual)")}))
    FROM pg_catalog.pg_policy
    WHERE polrelid = class.oid
      AND polcmd IN ('*', CASE kind WHEN 'SELECT' THEN 'r' WHEN 'INSERT' THEN 'a' WHEN 'DELETE' THEN 'd'
                                    ELSE 'w' END::"char")
      AND EXISTS (SELECT FROM unnest(polroles) AS role
                  WHERE CASE WHEN role = 0 THEN true ELSE pg_has_role(role, 'USAGE') END)
"""


def _verdicts(schema: str, needs: str) -> str:
    """What this version of the library does not have matches no row here, and is not needed."""
    return f"""
    WITH need AS (
        SELECT need.*, space.oid AS space
        FROM json_to_recordset({needs}::json) AS need (place int, kind text, schema text, name text, columns text[])
        JOIN pg_catalog.pg_namespace AS space ON nspname = schema)
    SELECT place, CASE kind
               WHEN 'USAGE' THEN has_sequence_privilege(class.oid, 'USAGE, UPDATE')
               WHEN 'DELETE' THEN has_table_privilege(class.oid, 'DELETE')
               WHEN 'LOCK' THEN has_any_column_privilege(class.oid, 'UPDATE')
               ELSE (SELECT bool_and(has_column_privilege(class.oid, attnum, kind)) IS NOT FALSE
                     FROM pg_catalog.pg_attribute WHERE attrelid = class.oid AND attnum > 0 AND NOT attisdropped
                       AND (columns = '{{}}' OR attname = ANY (columns))) END AS is_granted,
           row_security_active(class.oid) AND ({_POLICIES_ADMIT_ALL}) IS NOT TRUE AS hides_rows
    FROM need JOIN pg_catalog.pg_class AS class ON relnamespace = space AND relname = name AND kind <> 'EXECUTE'
    UNION
    SELECT place, has_function_privilege(pg_proc.oid, 'EXECUTE'), false
    FROM need JOIN pg_catalog.pg_proc ON pronamespace = space AND kind = 'EXECUTE' AND {IS_THE_FUNCTION.format("name")}
    UNION
    SELECT NULL, has_schema_privilege({schema}, 'USAGE'), false
    ORDER BY place NULLS FIRST
"""


async def require_privileges(
    transaction: Transaction, schema: Schema, action: Action, privileges: Iterable[Privilege]
) -> None:
    """Asks the catalog whether the role may do all that the action might, since a dry run cannot find out by trying."""
    needed = [each for each in privileges if action in each.actions and each.is_needed_in(schema)]
    needs = [
        {
            "place": place,
            "kind": each.right,
            "schema": "pg_catalog" if each.is_built_in else schema.name,
            "name": each.signature_start if each.right == "EXECUTE" else each.on,
            "columns": each.columns.split(),
        }
        for place, each in enumerate(needed)
    ]
    rows = await transaction.rows(
        "check the role's privileges", _verdicts(bound(schema.name), bound(json.dumps(needs)))
    )

    def describe(row: Row) -> str:
        return "USAGE on the schema" if row["place"] is None else _describe(needed[row["place"]])

    problems = []
    if missing := dict.fromkeys(describe(row) for row in rows if not row["is_granted"]):
        problems.append(f"The write role lacks {'; '.join(missing)}.")
    if hidden := dict.fromkeys(needed[row["place"]].on for row in rows if row["hides_rows"]):
        problems.append(
            f"In {', '.join(hidden)}, row-level security keeps the write role from some rows. It needs a policy FOR "
            "ALL with USING (true)."
        )
    if problems:
        raise WriteError(
            f"Nothing was changed in the schema {prose.name(schema.name)}. {' '.join(problems)} "
            "`queue-doctor grants --write` prints the grants that are needed."
        )


def _describe(privilege: Privilege) -> str:
    if privilege.is_built_in:
        return f"EXECUTE on pg_catalog.{privilege.on}, which a superuser must grant"
    if privilege.right == "LOCK":
        return f"UPDATE on some column of {privilege.on}, to lock its rows"
    columns = f" ({', '.join(privilege.columns.split())})" if privilege.columns else ""
    return f"{privilege.right}{columns} on {privilege.on}"
