"""PGMQ, as an extension or as plain SQL. Each queue is a pair of tables: `q_NAME`, and the archive `a_NAME`."""

from collections.abc import Sequence
from types import MappingProxyType

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.declaration import System
from queue_doctor.backends.grants import unless
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.pgmq.facts import NO_FAILURES, WHY_NO_FAILURES
from queue_doctor.backends.pgmq.installation import PgmqInstallation
from queue_doctor.backends.pgmq.messages import declare
from queue_doctor.backends.pgmq.tables import ARCHIVE, COLUMNS, LIVE, META, OPTIONAL_COLUMNS
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import literal
from queue_doctor.model.failures import LongFailures, NearExpiries
from queue_doctor.model.maintenance import Drifts

_NO_TIMEOUT = "A consumer chooses its timeout at each read, and a read that outlasts it leaves only a higher read_ct."


class Pgmq(Backend):
    name = "pgmq"
    title = "PGMQ"
    usual_schema = "pgmq"
    installation = PgmqInstallation
    required_columns = MappingProxyType({META: "queue_name is_partitioned is_unlogged created_at"})
    ungranted_columns = MappingProxyType(
        {f"{LIVE}*": f"{COLUMNS} {OPTIONAL_COLUMNS}", f"{ARCHIVE}*": f"{COLUMNS} {OPTIONAL_COLUMNS} archived_at"}
    )
    landmark = f"{META}.is_unlogged"
    job_table = f"{LIVE}*"
    payload_columns = ("message", "headers")
    gaps = MappingProxyType(
        {
            **dict.fromkeys(NO_FAILURES, WHY_NO_FAILURES),
            LongFailures: _NO_TIMEOUT,
            NearExpiries: _NO_TIMEOUT,
            Drifts: "PGMQ's tables are not compared with its install script.",
        }
    )
    limitations = (
        "PGMQ records no errors, consumers or pauses. A high read_ct is the only sign of failure.",
        "Archived messages count as completed, though a consumer may also archive one that it gives up on.",
        "A message that is deleted or popped leaves no trace. Such a queue has no usual until the service has "
        "watched it, and one reading cannot tell a slow consumer that pops from none.",
        "The first read overwrites a message's delay, so an archived message's wait includes it.",
        "Over an HTTP SQL endpoint about 36 queues can be read. Of more, the 18 or so most urgent are, and the rest "
        "are unchecked.",
    )
    verified_against = "PGMQ 1.13.0, as plain SQL and as an extension"

    def looks_like(self, schema: Schema) -> bool:
        """Strict enough to pass over an application's own `meta`."""
        return SchemaLayout(schema).has(META, "queue_name is_partitioned is_unlogged")

    def describe(self, schema: Schema) -> System:
        live = [table for name, table in schema.tables.items() if name.startswith(LIVE)]
        columns = [name for name in OPTIONAL_COLUMNS.split() if all(name in table.columns for table in live)]
        return declare(schema, [], columns)

    def extra_grants(self, schema: str, role: str) -> Sequence[str]:
        """A queue's tables belong to whoever created it, and default privileges are set for each such role."""
        space, reader = f"{literal(schema)}::regnamespace", literal(role)
        on_tables = (
            "DECLARE found_name text; BEGIN FOR found_name IN SELECT oid::regclass::text FROM pg_class "
            f"WHERE relnamespace = {space} AND relkind IN ('r', 'p') AND left(relname, 2) IN ('{LIVE}', '{ARCHIVE}') "
            f"LOOP EXECUTE format('GRANT SELECT ON %s TO %s', found_name, {reader}); END LOOP; END"
        )
        on_later_tables = (
            "DECLARE creator text; BEGIN FOR creator IN SELECT oid::regrole::text FROM pg_roles "
            "WHERE pg_has_role(oid, 'MEMBER') AND (rolname = current_user "
            f"OR oid IN (SELECT relowner FROM pg_class WHERE relnamespace = {space}) "
            "OR oid IN (SELECT grantee FROM pg_namespace AS space, aclexplode(nspacl) "
            f"WHERE space.oid = {space} AND privilege_type = 'CREATE')) "
            "LOOP EXECUTE format('ALTER DEFAULT PRIVILEGES FOR ROLE %s IN SCHEMA %s GRANT SELECT ON TABLES TO %s', "
            f"creator, {literal(schema)}, {reader}); END LOOP; END"
        )
        return [
            "-- Each queue has two tables of its own.",
            unless("undefined_table", on_tables),
            "-- This covers later queues, if a role that can create one today does so. Otherwise run it again.",
            unless("undefined_object", on_later_tables),
        ]
