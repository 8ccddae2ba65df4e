"""Adds what each diagnosis saw to its queues' hours, and reads them back."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from sqlite3 import Connection

from queue_doctor.model.backlog import Backlogs
from queue_doctor.model.queues import JobCounts
from queue_doctor.model.runs import RunningTasks, Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.usual import SUMMED, Hour
from queue_doctor.rules.shared.backlog import stopped_at
from queue_doctor.signs.hours import hour_of, hours_of
from queue_doctor.signs.now import finished_since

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
    rows = []
    for name in names:
        finished = runs.by_queue.get(name, ()) if runs else ()
        if new := [run for run in finished_since(finished, since) if run.finished_at < now]:
            rows += [(hour, ids[name], *each) for hour, each in hours_of(new).items() if hour >= hour_of(since)]
        due = [each for each in backlogs.of_queue(name) if not each.group]
        # A pause or a limit is a decision of the moment, and no part of the queue's habits.
        seen = Hour(
            longest_run=round(ages[name]),
            longest_wait=max((round(now - each.oldest_due_at.timestamp()) for each in due if not each.hold), default=0),
            longest_stop=max(
                (round(now - stopped_at(each).timestamp()) for each in due if not (each.hold or each.running)),
                default=0,
            ),
            longest_silence=round(now - finished[-1].finished_at) if finished and not due else 0,
            retrying=counts.by_queue[name].retrying if name in counts.by_queue else 0,
        )
        rows.append((hour_of(now), ids[name], *seen))
    db.executemany(_ADD, rows)


def read_hours(db: Connection, source: str, hours: Sequence[int]) -> Iterator[tuple[str, dict[int, Hour]]]:
    """One queue at a time, since all of them together take much memory."""
    queues = db.execute("SELECT id, name FROM queues WHERE source = ?", [source]).fetchall()
    select = "SELECT hours.* FROM json_each(?) CROSS JOIN hours WHERE hour = value AND queue = ?"
    for queue, name in queues:
        yield name, {row[0]: Hour._make(row[2:]) for row in db.execute(select, [json.dumps(hours), queue])}
