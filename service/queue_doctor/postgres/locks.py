"""Follows lock waits to the transaction at the head of each chain."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from queue_doctor.db.sql import Row, optional_time
from queue_doctor.model.server import LockChain, LockWait, Session

_PREPARED = 0
"""What pg_blocking_pids calls a prepared transaction."""
_BY_STRENGTH = (
    "AccessShareLock",
    "RowShareLock",
    "RowExclusiveLock",
    "ShareUpdateExclusiveLock",
    "ShareLock",
    "ShareRowExclusiveLock",
    "ExclusiveLock",
    "AccessExclusiveLock",
)
_STOPS_WRITERS = _BY_STRENGTH[_BY_STRENGTH.index("ShareLock") :]
_NEVER = datetime.max.replace(tzinfo=UTC)


def lock_chains(
    vitals: Row, sessions: Mapping[int, Session], is_ours: Callable[[Row], bool], job_table: str
) -> list[LockChain]:
    held = sorted(
        filter(is_ours, vitals["held"]), key=lambda row: (-_strength(row), not fnmatchcase(row["root"], job_table))
    )
    blockers = {row["pid"]: row["blockers"] for row in vitals["waits"]}
    asked_at = {row["pid"]: row["asked"] for row in vitals["sessions"]}
    behind: dict[int, list[Row]] = defaultdict(list)
    for row in vitals["waits"]:
        place = row if row["is_placed"] else _table_written_by(row, held)
        head = _head_of(row["pid"], blockers, sessions)
        if place and is_ours(place) and head is not None and not _is_patient(row):
            since = row["since"] or asked_at.get(row["pid"])
            behind[head].append({**row, "name": place["name"], "root": place["root"], "since": since})
    for row in held:
        if row["mode"] == "AccessExclusiveLock":
            head = _head_of(row["pid"] or _PREPARED, blockers, sessions)
            behind.setdefault(row["pid"] or _PREPARED if head is None else head, [])
    chains = (_chain(head, rows, held, sessions, job_table) for head, rows in behind.items())
    return list(filter(None, chains))


def _strength(row: Row) -> int:
    return _BY_STRENGTH.index(row["mode"]) if row["mode"] in _BY_STRENGTH else 0


def _is_patient(wait: Row) -> bool:
    """Vacuums and concurrent index builds wait for each other by design, and hold up no worker while they do."""
    return bool(wait["mode"] == "ShareUpdateExclusiveLock" and wait["locktype"] == "relation")


def _table_written_by(wait: Row, held: Sequence[Row]) -> Row | None:
    """An insert that waits on a unique key locks no tuple, and neither does a wait for an advisory lock."""
    if wait["locktype"] not in ("transactionid", "spectoken"):
        return None
    return next((row for row in held if row["pid"] == wait["pid"] and row["mode"] == "RowExclusiveLock"), None)


def _head_of(pid: int, blockers: Mapping[int, Sequence[int]], sessions: Mapping[int, Session]) -> int | None:
    """None in a deadlock, which PostgreSQL breaks by itself."""

    def began(candidate: int) -> tuple[datetime, int]:
        return (sessions[candidate].transaction_started_at if candidate in sessions else None) or _NEVER, candidate

    seen, frontier = set(), {pid}
    while frontier:
        if heads := [each for each in frontier if each not in blockers]:
            return min(heads, key=began)
        seen |= frontier
        frontier = {blocker for each in frontier for blocker in blockers[each]} - seen
    return None


def _chain(
    head: int, rows: Sequence[Row], held: Sequence[Row], sessions: Mapping[int, Session], job_table: str
) -> LockChain | None:
    own = [row for row in held if (row["pid"] or _PREPARED) == head]
    ordered = sorted(rows, key=lambda row: row["since"] or float("inf"))
    on_tables = [{**row, "is_root": row["name"] == row["root"]} for row in ordered if row["locktype"] == "relation"]
    barriers = [row for row in (*own, *on_tables) if row["mode"] in _STOPS_WRITERS]
    job_barriers = sorted(
        (row for row in barriers if fnmatchcase(row["root"], job_table)), key=lambda row: not row["is_root"]
    )
    place = next(iter((*job_barriers, *barriers, *ordered)), None)
    if place is None:
        return None
    waits = [
        LockWait(
            sessions.get(row["pid"], Session(row["pid"])),
            row["name"],
            row["mode"] if row["locktype"] == "relation" else None,
            optional_time(row["since"]),
            row["locktype"] == "relation" and row["mode"] in _STOPS_WRITERS,
        )
        for row in ordered
    ]
    is_root = place.get("is_root", place["name"] == place["root"])
    return LockChain(
        head=sessions.get(head, Session(head)),
        prepared_name=next((row["gid"] for row in own if row["gid"]), None) if head == _PREPARED else None,
        table=place["root"] if is_root else place["name"],
        held_mode=next((row["mode"] for row in own if row["root"] == place["root"]), None),
        waits=waits,
        stops_jobs=bool(job_barriers),
        is_partition=not is_root,
    )
