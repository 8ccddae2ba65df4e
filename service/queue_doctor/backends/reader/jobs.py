"""Turns a declaration into relations of jobs whose columns have the same names in every queue system."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace

from queue_doctor.backends.declaration import SAMPLED, Columns, Phase, Rows, System
from queue_doctor.db.sql import bound, epoch

UNFINISHED = (Phase.WAITING, Phase.RETRYING, Phase.RUNNING, Phase.STRAY, Phase.ARCHIVED_STRAY)
TRIED = (Phase.RETRYING, Phase.RUNNING, Phase.FAILED)
"""The phases in which a job can have a failure behind it."""
IS_DUE = "coalesce(due_at <= now(), true) AND is_blocked IS NOT TRUE"
"""A condition on a waiting job."""
LARGE_BYTES = 4000
"""Compression seldom does better than a hundred to one, so a value stored in less is not large."""

FLAGS = {
    "is_waiting": (Phase.WAITING, Phase.RETRYING),
    "is_running": (Phase.RUNNING,),
    "is_failed": (Phase.FAILED, Phase.DELETED),
    "is_deleted": (Phase.DELETED,),
    "is_completed": (Phase.COMPLETED,),
    "is_cancelled": (Phase.CANCELLED,),
    "is_stray": (Phase.STRAY, Phase.ARCHIVED_STRAY),
}
"""The columns that tell a job's phase."""
_DEFAULTS = {
    "arrived_at": "greatest({created_at}, {due_at})",
    "waiting_since": "{arrived_at}",
    "waited_seconds": f"{epoch('{started_at}')} - {epoch('{arrived_at}')}",
    "whole_error": "{error}",
    "has_error": "({is_failed} OR ({is_waiting} OR {is_running}) AND {has_failed})",
    "will_run_again": "NOT {is_failed}",
    "restarting_since": "{created_at}",
    "is_scheduled": "{schedule} IS NOT NULL",
    "payload_bytes": "pg_column_size({payload})",
    "may_be_large": f"greatest({{payload_bytes}}, {{error_bytes}}) >= {LARGE_BYTES}",
}
_NAMES = {*(each.name for each in fields(Columns)), *_DEFAULTS, *FLAGS, "home"} - {"more"}
_NUMBER = re.compile(r"priority|serial|.*(attempts|starts|seconds|bytes)")


def jobs_in(
    system: System,
    phases: Phase | Sequence[Phase] | None,
    columns: str,
    *,
    queues: Collection[str] | None = None,
    since: str | Mapping[Phase, str] | None = None,
    where: str | None = None,
    native: str | None = None,
    latest: int | None = None,
    sample: float = 1,
) -> str:
    """A SELECT, in brackets, of the jobs in some phases, or with None of every row in the system's own source.

    `columns` has names of `Columns` and `FLAGS`, with spaces between. `home` is the queue in which a job counts.
    `queues` has their names, or is the SQL for one name.
    `since` is the SQL for a time, and keeps to the finished jobs from then on; `latest` keeps to that many of them.
    `where` is a condition on those names, and `native` one on the system's own. `sample` is a share of the pages.
    """
    shown = dict.fromkeys(columns.split())
    names = list(dict.fromkeys([*shown, *names_in(system, where or "")]))
    branches = []
    for group in _groups(system, phases):
        times = {phase: since if isinstance(since, str) else (since or {}).get(phase) for phase in group}
        branch = _Branch(system, {phase: None if phase in UNFINISHED else at for phase, at in times.items()})
        branches.append(branch.select(names, queues, native, latest, sample))
    jobs = branches[0] if len(branches) == 1 else "(" + "\nUNION ALL ".join(branches) + ")"
    return f"(SELECT {', '.join(shown)} FROM {jobs} AS job\nWHERE {where})" if where else jobs


def of_job(system: System, columns: str, job_id: str, queue: str | None = None) -> str:
    """A SELECT, in brackets, of one job. The SQL for its id and queue must not use the alias `job`."""
    in_queue = f" AND {system.columns.queue} = {queue}" if queue and system.queue_names else ""
    return jobs_in(system, None, columns, native=f"{system.columns.id} = {job_id}{in_queue}")


def without_shortcuts(system: System) -> System:
    """The system with its phases read in one plain pass, and not through the indexes that lead to recent jobs."""
    rows = {
        phase: rows
        if phase is Phase.DELETED
        else Rows(rows.where, source=rows.source, columns=rows.columns if rows.source else None)
        for phase, rows in system.rows.items()
    }
    return replace(system, rows=rows, is_indexed=False)


def names_in(system: System, sql: str) -> list[str]:
    """The columns that a condition refers to."""
    words = re.findall(r"'[^']*'|\w+", sql)
    return [word for word in words if word in _NAMES or word in system.columns.more]


def null_for(column: str) -> str:
    is_time = column.endswith(("_at", "_since"))
    return f"NULL::{'timestamptz' if is_time else 'int' if _NUMBER.fullmatch(column) else 'text'}"


def is_in(column: str, queues: Collection[str]) -> str:
    if isinstance(queues, str):
        return f"{column} = {queues}"
    names = sorted(queues)
    return f"{column} = {bound(names[0])}" if len(names) == 1 else f"{column} = ANY ({bound(names)})"


def rows_of(system: System, phase: Phase) -> Rows | None:
    return system.rows.get(phase, system.rows[Phase.WAITING] if phase is Phase.RETRYING else None)


def _groups(system: System, phases: Phase | Sequence[Phase] | None) -> list[list[Phase]]:
    """The phases that each branch of a UNION reads. Those with no index of their own are read in one scan."""
    if phases is None:
        return [[]]
    wanted = [phases] if isinstance(phases, Phase) else list(dict.fromkeys(phases))
    groups: dict[Phase | None, list[Phase]] = defaultdict(list)
    for phase in wanted:
        if (rows := rows_of(system, phase)) and not (phase is Phase.RETRYING and Phase.WAITING in wanted):
            is_apart = rows.source or rows.columns or (system.is_indexed and phase not in UNFINISHED)
            groups[phase if is_apart else None].append(phase)
    return list(groups.values())


class _Branch:
    """One SELECT from one source. `since` has each of its phases, with the SQL for a time or with None."""

    def __init__(self, system: System, since: Mapping[Phase, str | None]) -> None:
        self._system, self._since = system, since
        self._rows = {phase: rows for phase in since if (rows := rows_of(system, phase))}
        self._source, self._columns, self._order = system.source, system.columns, None
        self._is_indexed_by_queue = False
        if len(since) == 1:
            [(phase, rows)] = self._rows.items()
            self._source, self._columns = rows.source or system.source, rows.columns or system.columns
            self._is_indexed_by_queue = rows.is_indexed_by_queue
            if rows.recent and (time := since[phase]):
                self._source = rows.recent.source(time) if rows.recent.source else self._source
                self._order = rows.recent.sort_key
                if at := rows.recent.finished_at:
                    self._columns = replace(self._columns, finished_at=at, failed_at=at)

    def select(
        self, names: Sequence[str], queues: Collection[str] | None, native: str | None, latest: int | None, share: float
    ) -> str:
        in_phases = "\n  OR ".join(map(self._test, self._rows)) or self._system.only.removeprefix("true")
        tests = [in_phases, self._in_queues(queues), native]
        tests = [f"({test})" if " OR " in test and sum(map(bool, tests)) > 1 else test for test in tests if test]
        listed = ",\n  ".join(_named(self._expression(name), name) for name in names)
        condition = "\nAND ".join(filter(None, tests)) or "true"
        mentions = listed + condition
        joins = "".join(f"\n{join}" for alias, join in self._system.joins.items() if f"{alias}." in _aliases(mentions))
        sample = f" TABLESAMPLE SYSTEM ({100 * share!r}) REPEATABLE (0)" if share < 1 else ""
        limit = f" ORDER BY {self._order} DESC LIMIT {latest}" if latest and self._order else ""
        source = self._source.replace(SAMPLED, sample) if SAMPLED in self._source else self._source + sample
        return f"(SELECT {listed}\nFROM {source}{joins}\nWHERE {condition}{limit})"

    def _test(self, phase: Phase) -> str:
        rows, since = self._rows[phase], self._since[phase]
        if since is None:
            return rows.where
        return (
            f"{rows.where} AND {rows.recent.where(since) if rows.recent else f'{self._columns.finished_at} >= {since}'}"
        )

    def _in_queues(self, queues: Collection[str] | None) -> str | None:
        queue, origin = self._expression("queue"), self._columns.origin_queue
        if queues is None:
            return f"{queue} = ANY (ARRAY({self._system.queue_names}))" if self._is_indexed_by_queue else None
        is_moved = origin and (not self._rows or Phase.FAILED in self._rows)
        return is_in(queue, queues) + (f" OR {is_in(origin, queues)}" if origin and is_moved else "")

    def _expression(self, name: str) -> str:
        columns = self._columns
        if name in FLAGS:
            return self._flag(FLAGS[name])
        if name == "home":
            return f"coalesce({columns.origin_queue}, {columns.queue})" if columns.origin_queue else f"{columns.queue}"
        is_unfinished = name == "finished_at" and self._rows and self._rows.keys() <= {*UNFINISHED}
        if (declared := columns.more.get(name) or getattr(columns, name, None)) and not is_unfinished:
            return str(declared)
        if name in _DEFAULTS:
            return re.sub(r"\{(\w+)\}", lambda part: _enclosed(self._expression(part[1])), _DEFAULTS[name])
        return null_for(name)

    def _flag(self, phases: Sequence[Phase]) -> str:
        if len(self._rows) == 1:
            return str(not self._rows.keys().isdisjoint(phases)).lower()
        rows = self._rows or {phase: rows for phase, rows in self._system.rows.items() if not rows.source}
        return next((rows[phase].where for phase in phases if phase in rows), "false")


def _aliases(sql: str) -> list[str]:
    return re.findall(r"\b\w+\.", sql)


def _named(expression: str, name: str) -> str:
    return expression if expression in (name, f"job.{name}") else f"{expression} AS {name}"


def _enclosed(expression: str) -> str:
    return expression if re.fullmatch(r"[\w.:]+", expression) else f"({expression})"
