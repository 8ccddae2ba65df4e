"""Defines the relations that facts read: each by itself, or all from one pass over the job table."""

from collections.abc import Mapping, Sequence

from queue_doctor.backends.declaration import Phase, System
from queue_doctor.backends.reader.fact import Pool, Size
from queue_doctor.backends.reader.jobs import FLAGS, UNFINISHED, is_in, jobs_in, names_in, rows_of
from queue_doctor.db.sql import bound

_UNPACKED = ("error", "error_label", "ending", "payload_bytes", "error_bytes")
"""The columns that take time to work out, so that a shared scan does so only for the pools that want them."""
_FLAG_OF = {phase: flag for flag, phases in FLAGS.items() for phase in phases}


def can_share(system: System, pool: Pool) -> bool:
    """A phase whose recent jobs come from a log cannot give its older ones in the same pass."""
    if system.finished_jobs_are_logged and Phase.COMPLETED in pool.phases:
        # A shared scan would look up the times of every job, where a fact keeps only a sample.
        return False
    recent = (rows.recent for phase in pool.phases if (rows := system.rows.get(phase)))
    return pool.since is not None or not any(each and each.source for each in recent)


def separate(system: System, pool: Pool) -> str:
    """The part of a WITH clause that defines one pool. It is read again wherever a SELECT names it."""
    since = bound(pool.since) if pool.since else None
    jobs = jobs_in(
        system, pool.phases, pool.columns, queues=pool.queues, since=since, where=pool.where, latest=pool.latest
    )
    return f"{pool.name} AS NOT MATERIALIZED {jobs}"


def shared(system: System, pools: Sequence[Pool], most_rows: int) -> str:
    """The part of a WITH clause that fills several pools in one scan.

    The scan stops if it finds too many rows to set aside. `overflow` is then true, and every pool is empty.
    """
    phases = list(dict.fromkeys(phase for pool in pools for phase in pool.phases))
    since = {}
    for phase in phases:
        times = [pool.since for pool in pools if phase in pool.phases]
        if all(times):
            since[phase] = bound(min(filter(None, times)))
    tests = ", ".join(f"{_test(system, pool, since)} AS in_{pool.name}" for pool in pools)
    columns = []
    for name in dict.fromkeys(name for pool in pools for name in pool.columns.split()):
        readers = [pool for pool in pools if name in pool.columns.split()]
        is_costly = name in _UNPACKED or "SELECT" in (getattr(system.columns, name, None) or "")
        is_spared = is_costly and len(readers) < len(pools) and all(pool.size < Size.BACKLOG for pool in readers)
        columns.append(f"CASE WHEN {_in_any(readers)} THEN {name} END AS {name}" if is_spared else name)
    named = dict.fromkeys([*names_in(system, tests), *(name for pool in pools for name in pool.columns.split())])
    each_pool = ", ".join(
        f"{pool.name} AS NOT MATERIALIZED (SELECT * FROM scanned WHERE in_{pool.name} AND NOT (TABLE overflow))"
        for pool in pools
    )
    return f"""
        scanned AS MATERIALIZED (
            SELECT pool.*, {", ".join(columns)}
            FROM {jobs_in(system, phases, " ".join(named), since=since)} AS job, LATERAL (SELECT {tests}) AS pool
            WHERE {_in_any(pools)} LIMIT {most_rows + 1}),
        overflow AS MATERIALIZED (SELECT count(*) > {most_rows} FROM scanned), {each_pool}
    """


def _in_any(pools: Sequence[Pool]) -> str:
    return " OR ".join(f"in_{pool.name}" for pool in pools)


def _test(system: System, pool: Pool, scanned_since: Mapping[Phase, str]) -> str:
    """Whether a row of the scan belongs to the pool."""

    def in_phase(phase: Phase) -> str:
        since = bound(pool.since) if pool.since and phase not in UNFINISHED else None
        recent = f" AND finished_at >= {since}" if since and since != scanned_since.get(phase) else ""
        has_deleted = phase is Phase.FAILED and Phase.DELETED in system.rows and Phase.DELETED not in pool.phases
        return _FLAG_OF[phase] + " AND NOT is_deleted" * has_deleted + recent

    tests = [" OR ".join(dict.fromkeys(in_phase(phase) for phase in pool.phases if rows_of(system, phase))), pool.where]
    tests += [is_in("home", pool.queues)] if pool.queues is not None else []
    return " AND ".join(f"({test})" for test in tests if test != "true")
