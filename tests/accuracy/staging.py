"""Copies a scene into temporary tables, from which each system's SQL writes its own rows.

Their times are seconds from now, so the past is negative. `pg_temp.at` and `pg_temp.ms` put them on the real clock.
"""

import json
import math
from typing import NamedTuple

from tests.accuracy.model import FAILED, KEPT, LOST, ONSET
from tests.accuracy.scenes import NEIGHBOUR, QUEUE

TABLES = """
    CREATE TEMP TABLE queues (queue text, attempts int, backoff int, expiry int, poll float8);
    CREATE TEMP TABLE tasks (task text);
    CREATE TEMP TABLE workers (id int, queue text, host text, slots int, started float8, stopped float8);
    -- The times, the outcome and the worker are those of the latest run, and the error is the latest of any.
    CREATE TEMP TABLE jobs (n int, queue text, task text, payload text, state text, created float8, due float8,
                            starts int, failures int, losses int, started float8, ended float8, outcome text,
                            error text, worker int);
    -- A run that is still going has no end and no outcome.
    CREATE TEMP TABLE runs (n int, attempt int, started float8, ended float8, outcome text, error text,
                            next_due float8);
    CREATE FUNCTION pg_temp.at(float8) RETURNS timestamptz LANGUAGE sql STABLE
        AS $$ SELECT now() + $1 * interval '1s' $$;
    CREATE FUNCTION pg_temp.ms(float8) RETURNS bigint LANGUAGE sql STABLE
        AS $$ SELECT ((date_part('epoch', now()) + $1) * 1000)::bigint $$;
    SET synchronous_commit = off; SET jit = off; SET default_statistics_target = 10; SET work_mem = '64MB';
    SET session_replication_role = replica
"""
_SLOTS_IN_A_PROCESS = 4


class Worker(NamedTuple):
    id: int
    queue: str
    host: str
    slots: int
    started: float
    stopped: float | None


def _worker_id(queue, slot):
    return 1 + slot // _SLOTS_IN_A_PROCESS + 10 * (queue == NEIGHBOUR)


def _workers(queue, scene):
    """The processes of the latest shift. One that is leaving stays until its jobs are done."""
    now, fault, slots = scene.history.now, scene.fault, scene.workload.slots
    shifts = [shift for shift in scene.history.shifts if fault.slots != 0 or shift[0] < ONSET]
    began, ends = shifts[-1]
    left = slots if fault.slots is None or fault.is_wedged else fault.slots
    running = [job.runs[-1] for job in scene.history.jobs if job.state == "running"]
    busy = {_worker_id(queue, run.slot) for run in running if run.outcome != LOST}
    for first in range(0, slots, _SLOTS_IN_A_PROCESS):
        number, is_gone = _worker_id(queue, first), first >= left
        leaves = math.inf if fault.is_wedged and ends > ONSET else min(ends, ONSET) if is_gone else ends
        size = min(_SLOTS_IN_A_PROCESS, (slots if is_gone else left) - first)
        stopped = None if leaves > now or number in busy else leaves - now
        yield Worker(number, queue, f"worker-{number}", size, began - now, stopped)


def _job_rows(n, queue, job, now):
    arrival, order = job.arrival, 100_000 + job.arrival.luck % 900_000
    runs, error, failures, losses = [], None, 0, 0
    for attempt, run in enumerate(job.runs, 1):
        if run.ended > now:
            runs.append((n, attempt, run.started - now, None, None, None, None))
            break
        said = run.error and run.error.format(n=order)
        error, failures, losses = said or error, failures + (run.outcome == FAILED), losses + (run.outcome == LOST)
        due = job.runs[attempt].due if attempt < len(job.runs) else job.due if job.state == "waiting" else None
        runs.append((n, attempt, run.started - now, run.ended - now, run.outcome, said, due and due - now))
    latest = (None, None, None, None, None)
    if runs:
        run = job.runs[-1]
        latest = (runs[-1][2], runs[-1][3], run.outcome, error, _worker_id(queue, run.slot))
    locale = ("en-GB", "en-GB", "de-DE", "fr-FR")[arrival.luck >> 20 & 3]
    payload = json.dumps({"orderId": order, "shop": arrival.shop, "locale": locale})
    times = (arrival.at - now, job.due - now)
    return (n, queue, arrival.task, payload, job.state, *times, len(runs), failures, losses, *latest), runs


def stage(connection, scene, keeps_completed=True):
    """Returns the workers."""
    scenes, now = {QUEUE: scene, NEIGHBOUR: scene.neighbour()}, scene.history.now
    rows = {"queues": [], "tasks": [], "workers": [], "jobs": [], "runs": []}
    for queue, each in scenes.items():
        rows["queues"].append(
            (queue, each.workload.attempts, each.workload.backoff, each.history.expiry, each.fault.poll)
        )
        rows["tasks"] += [(task,) for task in sorted(each.tasks)]
        rows["workers"] += _workers(queue, each)
    jobs = sorted(((queue, job) for queue, each in scenes.items() for job in each.history.jobs), key=_sent_at)
    for n, (queue, job) in enumerate(jobs, 1):
        is_finished = job.state in ("completed", "failed")
        if (is_finished and job.runs[-1].ended < now - KEPT) or (job.state == "completed" and not keeps_completed):
            continue
        row, runs = _job_rows(n, queue, job, now)
        rows["jobs"].append(row)
        rows["runs"] += runs
    connection.execute(f"TRUNCATE {', '.join(f'pg_temp.{table}' for table in rows)}")
    for table, its_rows in rows.items():
        with connection.cursor().copy(f"COPY pg_temp.{table} FROM STDIN") as copy:
            for row in its_rows:
                copy.write_row(row)
    return rows["workers"]


def _sent_at(pair):
    return pair[1].arrival.at
