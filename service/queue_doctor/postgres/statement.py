"""One statement that reads only catalogs and statistics, so that no lock on a queue table can hold it up."""

from collections.abc import Collection, Mapping
from functools import partial

from queue_doctor.db.catalog import SETTING_READERS, is_named
from queue_doctor.db.fallbacks import QueryWithFallbacks, with_fallbacks
from queue_doctor.db.sql import Query, epoch, query, rows_as_json

_MOST_WAITS = 200
_MOST_RELATIONS = 200
_LARGE_INDEX_PAGES = 1000
_HERE = "current_database()"
_NO_ROWS = "SELECT WHERE false"
_NO_LIMIT = "SELECT '', '', 0, 0 WHERE false"
_RESERVED = (
    "superuser_reserved_connections",
    "reserved_connections",
    "rds.rds_superuser_reserved_connections",
    "rds.rds_reserved_connections",
)


def _locks(database_oid: str) -> str:
    return f"""
        -- waitstart came in PostgreSQL 14.
        SELECT *, CASE WHEN NOT granted THEN (to_jsonb(l)->>'waitstart')::timestamptz END AS since FROM pg_locks l
        WHERE database IS NULL OR database = (SELECT {database_oid} WHERE datname = {_HERE})"""


def _server_limit(setting: str) -> str:
    return f"""
        SELECT 'server', NULL, (SELECT count(*) FROM client), {setting.format("'max_connections'")}::int
               - sum({setting.format("reserved")}::int) FROM unnest('{{{",".join(_RESERVED)}}}'::text[]) reserved"""


def _indexes(live_rows: str, is_not_vacuum: str) -> str:
    return f"""
        SELECT schema, name AS owner, root, c.relname AS name, amname, indisvalid, indisunique, c.relpages,
               {live_rows} AS live,
               -- The progress view hides another role's table, and does not list a concurrent drop.
               rel.oid IN (SELECT relation FROM lk WHERE mode = 'ShareUpdateExclusiveLock' AND {is_not_vacuum}) is_busy
        FROM rel JOIN pg_index ON indrelid = rel.oid JOIN pg_class c ON c.oid = indexrelid JOIN pg_am a ON a.oid = relam
        WHERE relkind = 'i' AND (NOT indisvalid OR c.relpages > {_LARGE_INDEX_PAGES})
        ORDER BY indisvalid, c.relpages DESC LIMIT {_MOST_RELATIONS}"""


_IS_NOT_VACUUM = "pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)"

# Sizes come from relpages, and partitions from pg_inherits: the functions for both would wait for a lock.
# A part in its last form reads nothing, and sections.py says what is then unchecked.
_PARTS = {
    "partitions": ("UNION ALL SELECT inhrelid FROM pg_inherits WHERE inhparent = r.oid", ""),
    "activity": (
        "pg_stat_activity",
        """json_to_recordset('[]') a (pid int, usename name, datname name, application_name text, state text,
           query text, backend_type text, xact_start date, query_start date, backend_xmin xid, backend_xid xid)""",
    ),
    "locks": (
        _locks("oid FROM pg_database"),
        _locks("datid FROM pg_stat_database"),
        """SELECT * FROM json_to_recordset('[]') l (pid int, locktype text, relation oid, transactionid xid,
           virtualtransaction text, mode text, granted bool, since date)""",
    ),
    "blockers": ("(pg_blocking_pids(pid))[1:10]", "'{}'::int[]"),
    "prepared_name": (
        """SELECT min(gid) FROM pg_prepared_xacts JOIN lk ON transactionid = transaction
           WHERE virtualtransaction = vxid AND granted""",
        "SELECT NULL",
    ),
    "keepers": (
        f"""
        -- A new snapshot inherits its xmin from the oldest writer, even one in another database. That writer is first.
        SELECT pid, datname IS NULL AS is_standby, coalesce(backend_xmin, backend_xid)::text AS xmin,
               greatest(age(backend_xmin), age(backend_xid)) AS age,
               backend_xid::text IN (SELECT backend_xmin::text FROM act) AS is_writer
        FROM act WHERE pid <> pg_backend_pid() AND {_IS_NOT_VACUUM}
          AND (here IS NOT false OR backend_xid::text IN (
               SELECT backend_xmin::text FROM act WHERE here AND pid <> pg_backend_pid()))
        ORDER BY 4 DESC NULLS LAST, 5 DESC NULLS LAST, xact_start LIMIT 3""",
        "SELECT 0 AS pid, 0 AS age WHERE false",
    ),
    "prepared": (
        f"""
        SELECT gid, transaction::text AS xmin, age(transaction), {epoch("prepared")} AS since
        FROM pg_prepared_xacts WHERE database = {_HERE} ORDER BY 3 DESC LIMIT 3""",
        _NO_ROWS,
    ),
    "slots": (
        """
        SELECT slot_name, xmin::text, age(xmin), active FROM pg_replication_slots WHERE xmin IS NOT NULL
        ORDER BY 3 DESC LIMIT 3""",
        _NO_ROWS,
    ),
    "tables": (
        f"""
        SELECT schema, name, root, relpages, reloptions, pg_stat_get_live_tuples(oid) AS live,
               pg_stat_get_dead_tuples(oid) AS dead, pg_stat_get_ins_since_vacuum(oid) AS inserted,
               pg_stat_get_mod_since_analyze(oid) AS changed,
               {epoch("greatest(pg_stat_get_last_vacuum_time(oid), pg_stat_get_last_autovacuum_time(oid))")}
                   AS vacuumed,
               oid IN (SELECT relation FROM lk WHERE mode = 'ShareUpdateExclusiveLock') AS is_busy
        FROM rel ORDER BY pg_stat_get_dead_tuples(oid) + relpages DESC LIMIT {_MOST_RELATIONS}""",
        _NO_ROWS,
    ),
    "indexes": (
        _indexes("greatest(rel.reltuples, nullif(pg_stat_get_live_tuples(rel.oid), 0))", _IS_NOT_VACUUM),
        _indexes("rel.reltuples", "true"),
        _NO_ROWS,
    ),
    "sequences": (
        """
        SELECT schema, root, c.relname AS name, attname, atttypid::regtype::text AS type, seqmax::text, ok,
               CASE WHEN ok AND c.relpersistence = 'p' AND seqrelid NOT IN (
                        SELECT relation FROM lk WHERE mode IN ('ShareRowExclusiveLock', 'AccessExclusiveLock')
                        AND relation IS NOT NULL)
                    THEN coalesce(pg_sequence_last_value(seqrelid), 0)::text END AS value
        FROM rel JOIN pg_depend ON refobjid = rel.oid AND classid = 'pg_class'::regclass
        JOIN pg_sequence ON seqrelid = objid JOIN pg_class c ON c.oid = objid
        JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid),
        has_sequence_privilege(seqrelid, 'SELECT, USAGE') ok WHERE NOT seqcycle AND seqincrement > 0""",
        _NO_ROWS,
    ),
    "server_limit": (*map(_server_limit, SETTING_READERS[:-1]), _NO_LIMIT),
    "database_limit": (
        f"""
        SELECT 'database', datname, (SELECT count(*) FROM client WHERE here), datconnlimit
        FROM pg_database WHERE datname = {_HERE} AND datconnlimit > 0""",
        _NO_LIMIT,
    ),
    "role_limits": (
        """
        SELECT 'role', rolname, (SELECT count(*) FROM client WHERE usename = rolname), rolconnlimit
        FROM pg_roles r WHERE rolconnlimit > 0 AND NOT rolsuper
          AND EXISTS (SELECT FROM rel WHERE has_table_privilege(r.oid, rel.oid, 'INSERT, UPDATE'))""",
        _NO_LIMIT,
    ),
    "setting": SETTING_READERS,
}


def vitals_query(table_names: Collection[str]) -> QueryWithFallbacks:
    return with_fallbacks(_PARTS, partial(_statement, is_named("r", table_names)))


def _statement(is_wanted: str, part: Mapping[str, str]) -> Query:
    lists = {
        "sessions": f"""
            SELECT pid, usename AS role, application_name AS app, state, {epoch("xact_start")} AS began,
                   {epoch("query_start")} AS asked, CASE WHEN state IS NOT NULL THEN left(query, 300) END AS query,
                   (SELECT min(virtualtransaction) FROM lk WHERE lk.pid = s.pid) AS vxid
            FROM (SELECT unnest(blockers || pid) FROM wait UNION SELECT pid FROM held
                  UNION SELECT pid FROM keep) s (pid) LEFT JOIN act USING (pid) WHERE pid > 0""",
        # A wait for a row is a wait for a transaction. The waiter's lock on the tuple says which table it is in.
        "waits": f"""
            SELECT pid, locktype, mode, {epoch("since")} AS since, blockers, schema, name, root,
                   id IS NOT NULL AS is_placed
            FROM wait, LATERAL (SELECT coalesce(relation, (SELECT min(t.relation) FROM lk t
                                WHERE t.pid = wait.pid AND t.locktype = 'tuple'))) x (id)
            LEFT JOIN rel ON rel.oid = id""",
        "held": f"SELECT *, ({part['prepared_name']}) AS gid FROM held",
        "keepers": "SELECT * FROM keep WHERE age > 0",
        **{name: part[name] for name in ("prepared", "slots", "tables", "indexes", "sequences")},
        "limits": f"""
            SELECT * FROM ({part["server_limit"]} UNION ALL {part["database_limit"]} UNION ALL {part["role_limits"]})
            l (scope, name, used, allowed)""",
        "clients": """
            SELECT usename AS role, application_name AS app, state, count(*) FROM client
            GROUP BY 1, 2, 3 ORDER BY 4 DESC, 1, 2 LIMIT 5""",
    }
    setting = part["setting"].format
    text = f"""
        WITH rel AS MATERIALIZED (
            SELECT c.oid, nspname AS schema, c.relname AS name, r.relname AS root, c.relpages, c.reltuples, c.reloptions
            FROM pg_class r JOIN pg_namespace n ON n.oid = r.relnamespace,
                 LATERAL (SELECT r.oid {part["partitions"]}) m (id)
            JOIN pg_class c ON c.oid = m.id
            WHERE {is_wanted} AND r.relkind IN ('r', 'p') AND c.relnamespace = n.oid
        ), act AS MATERIALIZED (
            SELECT *, datname = {_HERE} AS here FROM {part["activity"]} WHERE usename IS NOT NULL
        ), lk AS MATERIALIZED ({part["locks"]}
        ), wait AS MATERIALIZED (
            SELECT *, {part["blockers"]} AS blockers
            FROM (SELECT * FROM lk WHERE NOT granted ORDER BY since LIMIT {_MOST_WAITS}) w
        ), held AS MATERIALIZED (
            SELECT pid, virtualtransaction AS vxid, schema, root, mode, min(name) AS name,
                   bool_or(name = root) AS is_root
            FROM lk JOIN rel ON rel.oid = relation
            WHERE granted AND locktype = 'relation' AND (mode = 'AccessExclusiveLock' OR pid IS NULL
                  OR pid IN (SELECT unnest(blockers || pid) FROM wait))
            GROUP BY 1, 2, 3, 4, 5
        ), keep AS MATERIALIZED ({part["keepers"]}
        ), client AS MATERIALIZED (
            SELECT * FROM act WHERE datname IS NOT NULL AND coalesce(backend_type, 'client backend') = 'client backend'
        )
        SELECT {", ".join(f"{rows_as_json(select)} AS {name}" for name, select in lists.items())},
               {setting("'autovacuum'")} = 'on' AS autovacuum, {setting("'block_size'")}::float8 AS block_size
    """
    return query("the server's vital signs", text)
