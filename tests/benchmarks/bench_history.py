"""The size of a full history of 1,000 queues, and what it adds to a refresh."""

import asyncio
import random
import sqlite3
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

import psutil

from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.diagnosis.history import events, hours
from queue_doctor.diagnosis.history.store import Store
from queue_doctor.model.events import Event, EventKind
from queue_doctor.model.snapshot import DEFAULT_WINDOW
from queue_doctor.model.usual import Hour
from queue_doctor.settings.load import load_settings
from queue_doctor.signs.hours import hour_of
from queue_doctor.tools.timeline import timeline
from queue_doctor.tools.tool import Context
from tests.benchmarks.fill_pgboss import fill
from tests.benchmarks.meter import peak_megabytes, settle
from tests.support.servers import fresh_lab

_QUEUES = 1000
_ROUNDS = 9
_REFRESHES_AN_HOUR = 60
_SLOW_READS_AN_HOUR = 4


def fill_history(db):
    """Every queue is busy in every hour, no figure is a whole number, and every event has the longest summary."""
    now, chance = datetime.now(UTC), random.Random(1)
    ids = hours.queue_ids(db, "pgboss", [f"queue-{number}" for number in range(_QUEUES)])
    span = timedelta(hours=hours.KEPT)
    db.execute("INSERT INTO sources VALUES ('pgboss', ?, ?)", [(now - span).timestamp(), now.timestamp() - 60])
    for hour in range(hour_of((now - span).timestamp()), hour_of(now.timestamp())):
        # A row starts small and grows, which leaves pages less full than one write would.
        db.executemany(hours._ADD, [(hour, queue, *Hour()) for queue in ids.values()])
        db.executemany(hours._ADD, [(hour, queue, *_busy_hour(chance)) for queue in ids.values()])
    summary, kind = "x" * events.LONGEST_SUMMARY, EventKind.FINDING_BEGAN
    times = (now - span * (1 - number / events.MOST_EVENTS) for number in range(events.MOST_EVENTS))
    finding = "queue-not-draining-0a1b2c3d"
    events.add_events(db, (Event(at, "pgboss", kind, summary, "queue-999", finding_id=finding) for at in times))


def _busy_hour(chance):
    typical = Hour(500, 500, 5, 10, 500, 750, 200, 20, 10, 5, 60, 1)
    return [value * chance.uniform(0.8, 1.2) for value in typical]


def _timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _hour_of_refreshes(lab, path):
    """The seconds that an hour's refreshes take, and how many of them are spent in the history."""
    with asyncio.Runner() as runner:
        doctor, spent = Doctor(load_settings(lab.environment(history=path))), []

        def metered(method):
            def call(*arguments, **options):
                started = time.perf_counter()
                result = method(*arguments, **options)
                spent.append(time.perf_counter() - started)
                return result

            return call

        for name in ("open_storms", "with_usuals", "follow"):
            setattr(doctor.history, name, metered(getattr(doctor.history, name)))

        def refresh(*forgotten):
            for kept in (spent, *forgotten):
                kept.clear()
            return _timed(lambda: runner.run(doctor.examine(DEFAULT_WINDOW, in_background=True))), sum(spent)

        def typical(label, rounds, *forgotten):
            whole, history = map(median, zip(*(refresh(*forgotten) for _ in range(rounds)), strict=True))
            print(f"    {label}: {whole * 1000:,.0f} ms, of which the history {history * 1000:,.0f} ms", flush=True)
            return whole, history

        typical("the first refresh, which checks the file", 1)
        steady = typical("a steady refresh", _ROUNDS)
        slow = typical("one that reads the slow facts", 3, doctor.costs.slow_facts)
        hourly = typical("one that works out every usual", 3, doctor.history._usuals)
        seconds = _timed(lambda: runner.run(timeline.call(Context(doctor, is_audited=False), {})))
        print(f"    a timeline of 24 hours: {seconds * 1000:,.0f} ms", flush=True)
        runner.run(doctor.__aexit__())
    counts = (_REFRESHES_AN_HOUR - _SLOW_READS_AN_HOUR - 1, _SLOW_READS_AN_HOUR, 1)
    return [
        sum(count * each for count, each in zip(counts, times, strict=True))
        for times in zip(steady, slow, hourly, strict=True)
    ]


def run(server_url, node, verdicts):
    with tempfile.TemporaryDirectory() as directory, fresh_lab(server_url, node) as lab:
        path = Path(directory) / "history.db"
        Store(path).run(fill_history)
        verdicts.check("MB in the file", path.stat().st_size / 1e6, 200)
        before = psutil.Process().memory_info().rss
        with closing(sqlite3.connect(path)) as file, closing(sqlite3.connect(":memory:")) as memory:
            file.backup(memory)
            held = (psutil.Process().memory_info().rss - before) / 1e6
        fill(lab, queues=_QUEUES)
        settle(lab)
        whole, history = _hour_of_refreshes(lab, path)
        verdicts.check("added to an hour of refreshes", history / (whole - history), 0.1)
        peak, _ = peak_megabytes(lab, history=path)
        print(f"    the service's peak with the file: {peak:.0f} MB. In memory, the history takes {held:.0f} MB more")
