"""Narrows a database's vital signs to the tables of one queue system."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from queue_doctor.db.sql import Row, optional_time, time_of
from queue_doctor.model import server
from queue_doctor.model.errors import ReadError
from queue_doctor.model.snapshot import Cause, Section, Sections, Unavailable
from queue_doctor.postgres.locks import lock_chains
from queue_doctor.text.untrusted import excerpt

_COLUMN_LIMITS = {"smallint": 2**15 - 1, "integer": 2**31 - 1}
_COMMENT = re.compile(r"/\*.*?(?:\*/|$)|--[^\n]*", re.S)
_BEFORE_ANY_LITERAL = re.compile(r"[^'$]*")
_LONGEST_STATEMENT = 100
_OFF = re.compile(r"autovacuum_enabled=(?:f|of|n|0)", re.I)
_ON_A_STANDBY = "This server is a standby, with sessions and statistics of its own. Connect to the primary."
_NEEDED_PARTS: Mapping[type[Section], Collection[str]] = {
    server.Tables: ("partitions", "activity", "locks", "keepers", "prepared", "slots", "tables", "setting"),
    server.Indexes: ("partitions", "indexes", "setting"),
    server.Locks: ("partitions", "locks", "blockers"),
    server.Connections: ("activity", "server_limit"),
    server.Sequences: ("sequences",),
}
"""The parts of the statement without which a section would pass for healthy, or blame the wrong thing."""


def server_sections(
    vitals: Row | ReadError, schema: str, tables: Collection[str], job_table: str, *, is_standby: bool
) -> Sections:
    if isinstance(vitals, ReadError):
        return dict.fromkeys(server.VITAL_SIGNS, _gap(vitals))

    def is_ours(row: Row) -> bool:
        return row["schema"] == schema and row["root"] in tables

    def refusal(*parts: str) -> Unavailable | None:
        return next((_gap(vitals["refused"][part]) for part in parts if part in vitals["refused"]), None)

    def indexes() -> server.Indexes | Unavailable:
        found = [_index(row, vitals) for row in filter(is_ours, vitals["indexes"])]
        # Only its lock tells an index that is being built from one whose build failed.
        gap = None if all(index.is_valid for index in found) else refusal("locks")
        return gap or server.Indexes(found)

    sessions = {row["pid"]: _session(row) for row in vitals["sessions"]}
    builders: Mapping[type[Section], Callable[[], Section | Unavailable]] = {
        server.Sequences: lambda: server.Sequences(
            [_counter(row, job_table) for row in filter(is_ours, vitals["sequences"])]
        ),
        server.Tables: lambda: server.Tables(
            [_table(row, vitals, job_table) for row in filter(is_ours, vitals["tables"])],
            sorted(_horizons(vitals, sessions), key=lambda horizon: -horizon.age),
        ),
        server.Indexes: indexes,
        server.Locks: lambda: server.Locks(lock_chains(vitals, sessions, is_ours, job_table)),
        server.Connections: lambda: server.Connections(
            [server.ConnectionLimit(**row) for row in vitals["limits"]],
            [server.Clients(row["role"], row["app"] or "", row["state"], row["count"]) for row in vitals["clients"]],
            refusal("database_limit", "role_limits"),
        ),
    }
    return {
        kind: Unavailable(Cause.UNSUPPORTED, _ON_A_STANDBY)
        if is_standby and kind is not server.Sequences
        else refusal(*_NEEDED_PARTS[kind]) or build()
        for kind, build in builders.items()
    }


def _gap(error: ReadError) -> Unavailable:
    """A gap for a refused system view. Those are not the queue's own tables, so the report is still complete."""
    return replace(Unavailable.because_of(error), is_optional=True)


def _session(row: Row) -> server.Session:
    # Literals and comments may hold secrets, or the names of queues that a caller may not see.
    opening = _BEFORE_ANY_LITERAL.findall(_COMMENT.sub(" ", row["query"] or ""))[0]
    return server.Session(
        pid=row["pid"],
        role=row["role"],
        application=row["app"] or None,
        state=row["state"],
        transaction_started_at=optional_time(row["began"]),
        statement=excerpt(" ".join(opening.split()), _LONGEST_STATEMENT) or None,
        transaction=row["vxid"],
    )


def _horizons(vitals: Row, sessions: Mapping[int, server.Session]) -> Iterator[server.Horizon]:
    """Where ages are equal, the first is the one that the others took theirs from."""
    for row in vitals["prepared"]:
        yield server.Horizon(server.Keeper.PREPARED, row["gid"], row["xmin"], row["age"], time_of(row["since"]))
    for row in vitals["slots"]:
        yield server.Horizon(
            server.Keeper.SLOT, row["slot_name"], row["xmin"], row["age"], is_idle_slot=not row["active"]
        )
    for row in vitals["keepers"]:
        session = sessions[row["pid"]]
        keeper = server.Keeper.STANDBY if row["is_standby"] else server.Keeper.TRANSACTION
        since = None if row["is_standby"] else session.transaction_started_at
        yield server.Horizon(keeper, str(row["pid"]), row["xmin"], row["age"], since, session)


def _table(row: Row, vitals: Row, job_table: str) -> server.TableStats:
    return server.TableStats(
        name=row["name"],
        live_rows=row["live"],
        dead_rows=row["dead"],
        inserted_since_vacuum=row["inserted"],
        changed_since_analyze=row["changed"],
        vacuumed_at=optional_time(row["vacuumed"]),
        autovacuum_is_on=vitals["autovacuum"],
        is_opted_out=any(map(_OFF.match, row["reloptions"] or ())),
        is_being_vacuumed=row["is_busy"],
        holds_jobs=fnmatchcase(row["root"], job_table),
        bytes=int(max(0, row["relpages"]) * vitals["block_size"]),
    )


def _index(row: Row, vitals: Row) -> server.Index:
    return server.Index(
        name=row["name"],
        table=row["owner"],
        method=row["amname"],
        is_valid=row["indisvalid"],
        is_unique=row["indisunique"],
        is_being_built=row["is_busy"],
        bytes=int(row["relpages"] * vitals["block_size"]),
        table_rows=int(row["live"]) if row["live"] >= 0 else None,
    )


def _counter(row: Row, job_table: str) -> server.Counter:
    return server.Counter(
        name=row["name"],
        table=row["root"],
        column=row["attname"],
        limit=min(int(row["seqmax"]), _COLUMN_LIMITS.get(row["type"], 2**63 - 1)),
        value=None if row["value"] is None else int(row["value"]),
        is_readable=row["ok"],
        numbers_jobs=fnmatchcase(row["root"], job_table),
    )
