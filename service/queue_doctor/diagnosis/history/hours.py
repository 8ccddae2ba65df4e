"""Adds what each diagnosis saw to its queues' hours, and reads them back."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from sqlite3 import Connection

from queue_doctor.diagnosis.history.store import Store
from queue_doctor.model.backlog import Backlogs
from queue_doctor.model.queues import JobCounts
from queue_doctor.model.runs import RunningTasks, Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.usual import SUMMED, Hour
from queue_doctor.rules.shared.backlog import stopped_at
from queue_doctor.signs.hours import hour_of, hours_of
from queue_doctor.signs.now import finished_since
from queue_doctor.signs.usual import WEEK, WEEKS_KEPT

KEPT = WEEKS_KEPT * WEEK + 3
"""The usual looks a little to either side of this time five weeks ago."""
_QUEUES_AT_A_TIME = 25
_MERGE = ", ".join(
    f"{name} = {name} + excluded.{name}" if name in SUMMED else f"{name} = max({name}, excluded.{name})"
    for name in Hour._fields
)
_ADD = f"INSERT INTO hours VALUES (?, ?{', ?' * len(Hour._fields)}) ON CONFLICT (hour, queue) DO UPDATE SET {_MERGE}"


def queue_ids(db: Connection, source: str, names: Iterable[str]) -> Mapping[str, int]:
    known = dict(db.execute("SELECT name, id FROM queues WHERE source = ?", [source]))
    for name in set(names) - known.keys():
        known[name] = db.execute("INSERT INTO queues (source, name) VALUES (?, ?)", [source, name]).lastrowid
    return known


def add_hours(db: Connection, ids: Mapping[str, int], names: Sequence[str], snapshot: Snapshot, since: float) -> None:
    """`since` is the time up to which finished jobs have been added already."""
    counts, backlogs, runs = snapshot.get(JobCounts), snapshot.get(Backlogs), snapshot.get(Runs)
    # An hour with a row passes for one in which the queue was watched.
    if counts is None or backlogs is None:
        return
    now, running, ages = snapshot.now.timestamp(), snapshot.get(RunningTasks), defaultdict[str, float](float)
    for task in running.tasks if running else ():
        ages[task.queue] = max(ages[task.queue], now - task.started_at[0])
    rows, arrivals, first = [], [], hour_of(since)
    for name in names:
        finished = runs.by_queue.get(name, ()) if runs else ()
        # Where only failures stay, their times say nothing of when jobs arrive.
        is_whole = runs is not None and name not in runs.without_completions
        if new := [run for run in finished_since(finished, since) if run.finished_at < now]:
            for hour, each in hours_of(new).items():
                if hour >= first:
                    rows.append((hour, ids[name], *(each if is_whole else Hour(failed=each.failed))))
                elif each.arrived and is_whole:
                    arrivals.append((each.arrived, hour, ids[name]))
        due = [each for each in backlogs.of_queue(name) if not each.group]
        # A pause or a limit is a decision of the moment, and no part of the queue's habits.
        seen = Hour(
            longest_run=round(ages[name]),
            longest_wait=max((round(now - each.oldest_due_at.timestamp()) for each in due if not each.hold), default=0),
            longest_stop=max(
                (round(now - stopped_at(each).timestamp()) for each in due if not (each.hold or each.running)),
                default=0,
            ),
            longest_silence=round(now - finished[-1].finished_at) if finished and is_whole and not due else 0,
            retrying=counts.by_queue[name].retrying if name in counts.by_queue else 0,
        )
        rows.append((hour_of(now), ids[name], *seen))
    db.executemany(_ADD, rows)
    db.executemany("UPDATE hours SET arrived = arrived + ? WHERE hour = ? AND queue = ?", arrivals)


def each_record(
    store: Store,
    source: str,
    runs: Runs | None,
    hours: Sequence[int],
    is_wanted: Callable[[str], bool] = lambda _queue: True,
) -> Iterator[tuple[str, Mapping[int, Hour]]]:
    """For each queue that is remembered or has finished jobs, those of the hours that its tables do not show."""
    ids = store.run(lambda db: queue_ids(db, source, ()))
    names = [name for name in ids if is_wanted(name)]

    def missing(name: str) -> str:
        own = runs.by_queue.get(name, ()) if runs and name not in runs.without_completions else ()
        shown = range(hour_of(own[0].finished_at) + 1, hour_of(own[-1].finished_at) + 1) if own else ()
        return json.dumps([hour for hour in hours if hour not in shown])

    # A few at a time: all together take much memory, and would keep other processes from the file.
    for first in range(0, len(names), _QUEUES_AT_A_TIME):
        wanted = {name: missing(name) for name in names[first : first + _QUEUES_AT_A_TIME]}
        yield from store.run(partial(_read, source, wanted))
    yield from ((name, {}) for name in sorted(runs.by_task if runs else ()) if name not in ids and is_wanted(name))


def _read(source: str, wanted: Mapping[str, str], db: Connection) -> list[tuple[str, dict[int, Hour]]]:
    select = """
        SELECT hours.* FROM queues CROSS JOIN json_each(?) CROSS JOIN hours
        WHERE source = ? AND name = ? AND hour = value AND queue = queues.id
    """
    return [
        (name, {row[0]: Hour._make(row[2:]) for row in db.execute(select, [hours, source, name])})
        for name, hours in wanted.items()
    ]
