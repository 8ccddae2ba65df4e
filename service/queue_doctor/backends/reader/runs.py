"""The times of single finished jobs, from the last two weeks. Of a busy queue or a large table they are a sample."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from queue_doctor.backends.declaration import Phase, System
from queue_doctor.backends.reader.fact import UNSORTABLE, Answers, Ask, Fact, Pool, Question, Size, seconds_between
from queue_doctor.backends.reader.jobs import jobs_in, of_job, without_shortcuts
from queue_doctor.db.sql import Row, bound, epoch, rows_as_json, time_of
from queue_doctor.model.runs import NO_TASK, Run, Runs
from queue_doctor.model.snapshot import Section, Sections

FINISHED = (Phase.COMPLETED, Phase.FAILED)
_RECORD = timedelta(days=15)
"""Enough to hold this day of the week twice."""
_RECENT = timedelta(minutes=20)
"""At least this much is read afresh every time."""
_SAMPLE_PAGES = 2500
_MOST_PAST, _MOST_RECENT = 30_000, 4000
_LOOKED_UP_IS_DEARER = 6
_FEWEST_PER_TASK = 10
_TASKS_PER_QUEUE = 20
_RARE = 1000
"""A sample of pages would miss too much of a queue with about this many jobs, so it is read through its index."""
_MOST_RARE = 20
_MOST_SCANNED_PAGES = 20_000
"""With no such index they are read by a scan, and from a larger table not at all."""
_OUTCOMES = {"t": True, "f": False}


@dataclass(frozen=True)
class _Past(Section):
    title = "the finished jobs of the last two weeks"
    answers: Answers


def finished_phases(system: System) -> list[Phase]:
    return [Phase.COMPLETED, *system.failed_phases]


def _has_dear_dates(system: System) -> bool:
    return system.dates_are_looked_up or system.finished_jobs_are_logged


def was_run(system: System) -> str:
    """A condition on a completed job. One that was completed by hand, without a start, is no sign of a worker."""
    keeps_starts = system.columns.started_at and not (_has_dear_dates(system) or system.may_clear_starts)
    return "started_at IS NOT NULL" if keeps_starts else "true"


def _is_timed(system: System) -> bool:
    """Whether a finished job's wait and run time come from its start. If not, it has only `waited_seconds`."""
    return bool(system.columns.started_at) and not (system.may_clear_starts and system.columns.waited_seconds)


def _dates(system: System) -> str:
    return f"created_at arrived_at {'started_at' if _is_timed(system) else 'waited_seconds'}"


def _columns(system: System) -> str:
    return "home task id is_failed attempts finished_at " + _dates(system) * (not system.dates_are_looked_up)


def _thinned(system: System, jobs: str, most: int, when: str = "true", fewest: int = 1) -> str:
    """A SELECT of one row, in which `tasks` has the runs of each task of a relation, packed as text, and `queues` has
    each queue's count. Only the largest tasks are thinned, so that a rare one is whole beside a busy one. A
    task with under `fewest` jobs is not kept apart."""
    most = int(most * system.share_of_runs) // (_LOOKED_UP_IS_DEARER if _has_dear_dates(system) else 1)
    task = "task" if system.columns.task else f"'{NO_TASK}'::text"
    # Where each date takes a look-up, only the jobs that are kept get one.
    is_counted, last_at = when, epoch(f"max(finished_at) FILTER (WHERE NOT is_failed AND {was_run(system)})")
    if system.dates_are_looked_up:
        is_counted, last_at = "true", "NULL::float8"
    wait, ran = "waited_seconds", "NULL::float8"
    if _is_timed(system):
        wait, ran = seconds_between("arrived_at", "started_at"), seconds_between("started_at", "finished_at")
    packed = f"""concat(round({epoch("finished_at")} * 1000), ',',
        round({seconds_between("CASE WHEN attempts > 1 THEN created_at ELSE arrived_at END", "finished_at")}), ',',
        CASE WHEN attempts > 1 IS NOT TRUE THEN round({wait}) END, ',', round(({ran}) * 1000), ',', attempts, ',',
            is_failed)"""
    own = f"(TABLE strides)->home->{task}"
    dates = f", LATERAL {of_job(system, _dates(system), 'kept.id')} AS dated" * system.dates_are_looked_up
    runs = f"""
        SELECT home AS queue, series AS task, stride, string_agg({packed}, ' ') AS runs FROM (
            SELECT *, CASE WHEN {own} IS NULL THEN '{NO_TASK}' ELSE {task} END AS series, {UNSORTABLE} AS hashed
            FROM {jobs} AS job, LATERAL (
                SELECT coalesce({own}, (TABLE strides)->home->'{NO_TASK}', '1')::int AS stride) AS thinned
            WHERE {system.id_type.hash_function}(id) % stride = 0 AND {when} OFFSET 0
        ) AS kept{dates}
        WHERE finished_at BETWEEN 'epoch' AND now() + interval '1 h' AND (is_failed OR {was_run(system)})
        GROUP BY 1, 2, 3, hashed
    """
    return f"""
        WITH sizes AS (
            SELECT home, CASE WHEN rank <= {_TASKS_PER_QUEUE} AND jobs >= {fewest} THEN task ELSE '{NO_TASK}' END
                   AS task, sum(jobs) AS jobs, max(last_at) AS last_at
            FROM (SELECT home, {task} AS task, count(*) FILTER (WHERE {is_counted}) AS jobs, {last_at} AS last_at,
                         row_number() OVER (PARTITION BY home ORDER BY count(*) DESC, {task}) AS rank
                  FROM {jobs} AS job GROUP BY 1, 2) AS counted GROUP BY 1, 2),
        strides AS (
            SELECT jsonb_object_agg(home, tasks) FROM (
                SELECT home, jsonb_object_agg(task, greatest(1, ceil(jobs / room))) AS tasks
                FROM sizes, (
                    SELECT greatest({_FEWEST_PER_TASK}, ({most} - coalesce(sum(jobs) FILTER (WHERE jobs <= even), 0))
                                    / greatest(1, count(*) FILTER (WHERE jobs > even)), max(even)) AS room
                    FROM (SELECT jobs, {most} / count(*) OVER () AS even FROM sizes) AS sized) AS shared_out
                GROUP BY 1) AS queue)
        SELECT {rows_as_json(runs)} AS tasks,
               {rows_as_json("SELECT home AS queue, sum(jobs) AS jobs, max(last_at) AS last_at FROM sizes GROUP BY 1")}
               AS queues
    """


def _past_phases(system: System) -> list[Phase]:
    """Those in the table of completed jobs, and all of them where a log has the deleted ones."""
    if system.failed_phases[1:]:
        return finished_phases(system)
    return [phase for phase in FINISHED if system.rows[phase].source == system.rows[Phase.COMPLETED].source]


def _page_share(question: Question) -> float:
    system = question.system
    if (system.rows[Phase.COMPLETED].source or not system.is_indexed) and not system.finished_pages:
        # A view has no pages to sample.
        return 1
    pages = system.finished_pages or max(table.pages for table in question.schema.tables.values())
    return min(1, _SAMPLE_PAGES / max(1, pages))


def _past(question: Question, most: int, share: float = 1, queues: Sequence[str] | None = None) -> str:
    system, now = without_shortcuts(question.system), question.plan.now
    jobs = jobs_in(system, _past_phases(system), _columns(system), queues=queues, sample=share)
    when = f"finished_at >= {bound(now - _RECORD)} AND finished_at < {bound(now - _RECENT)}"
    thinned = _thinned(system, "past", most, when, fewest=2)
    return f"WITH past AS NOT MATERIALIZED {jobs} SELECT * FROM ({thinned}) AS thinned"


def _ask_past(question: Question) -> Ask:
    system, share = question.system, _page_share(question)
    kept = f"SELECT name, {system.kept_since('known.name')} IS NOT NULL AS keeps FROM ({system.queues}) AS known"

    def rare_queues(answers: Answers) -> Ask | None:
        if system.finished_jobs_are_logged and system.finished_pages > _MOST_SCANNED_PAGES:
            return None
        met = {row["queue"]: row["jobs"] for row in answers["past"][0]["queues"]}
        sizes = sorted((met.get(row["name"], 0) / share, row["name"]) for row in answers["known"])
        rare = [name for jobs, name in sizes[:_MOST_RARE] if jobs < _RARE / 2]
        return Ask({"rare": _past(question, _MOST_PAST // 3, queues=rare)}) if rare and share < 1 else None

    return Ask({"past": _past(question, _MOST_PAST, share), "known": kept}, then=rare_queues)


def _ask_recent(question: Question) -> Ask:
    system, since = question.system, question.as_of(PAST_RUNS) - _RECENT
    pool = Pool("just_finished", finished_phases(system), _columns(system), since=since, size=Size.BACKLOG)
    return Ask({"recent": _thinned(system, "just_finished", _MOST_RECENT)}, [pool])


def _unpacked(row: Row, share: float) -> list[Run]:
    """The result takes the place of the text, so that an answer which is kept is unpacked only once."""
    if isinstance(row["runs"], str):
        runs, weight = [], row["stride"] / share
        for finished, took, waited, ran, attempts, failed in (each.split(",") for each in row["runs"].split()):
            finished_at, age = float(finished) / 1000, _seconds(took) or 0
            times = finished_at - age, _seconds(waited), _seconds(ran, 1000)
            runs.append(Run(finished_at, *times, int(attempts or 1), _OUTCOMES[failed], weight))
        row["runs"] = sorted(runs, key=lambda run: run.finished_at)
    unpacked: list[Run] = row["runs"]
    return unpacked


def _seconds(text: str, per_second: int = 1) -> float | None:
    """Times come from several clocks, and may have been set by hand to anything."""
    return min(max(0, float(text) / per_second), _RECORD.total_seconds()) if text else None


def _parse(question: Question, answers: Answers) -> Sections:
    system, past, page_share = question.system, question.found[_Past].answers, _page_share(question)
    whole = {row["queue"] for answer in past["rare"] for row in answer["queues"]}
    by_task: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    completed: dict[str, float] = {}
    sampled = {row["name"] for row in past["known"] if page_share < 1} - whole
    for parts, share in ((past["past"], page_share), (past["rare"], 1), (answers["recent"], 1)):
        for part in parts:
            for row in part["tasks"]:
                if share == 1 or row["queue"] not in whole:
                    tasks, own = by_task[row["queue"]], _unpacked(row, share)
                    # A job that just finished belongs with its task's older ones, but alone it makes no series.
                    is_lone = parts is answers["recent"] and len(own) == 1 and row["task"] not in tasks
                    tasks[NO_TASK if is_lone else row["task"]] += own
                    sampled |= {row["queue"]} if row["stride"] > 1 and system.dates_are_looked_up else set()
            for row in part["queues"]:
                completed[row["queue"]] = max(float(row["last_at"] or 0), completed.get(row["queue"], 0))
    for queue, tasks in by_task.items():
        tasks.get(NO_TASK, []).sort(key=lambda run: run.finished_at)
        lasts = (next((run.finished_at for run in reversed(runs) if not run.has_failed), 0) for runs in tasks.values())
        completed[queue] = max(completed.get(queue, 0), *lasts)
        _drop_older_failures(tasks, question.plan.window_start.timestamp())
    prefix = system.internal_prefix
    runs = Runs(
        by_task={queue: dict(tasks) for queue, tasks in by_task.items() if not (prefix and queue.startswith(prefix))},
        read_at=question.as_of(PAST_RUNS),
        last_completed_at=_as_times(completed),
        sampled=sampled,
        without_completions={row["name"] for row in past["known"] if not row["keeps"]},
        has_old_failures=Phase.FAILED in _past_phases(system),
    )
    return {Runs: runs}


def _drop_older_failures(tasks: dict[str, list[Run]], window_start: float) -> None:
    """Failed jobs are often kept for longer than completed ones, and would make it seem that all once failed."""
    firsts = (next((run.finished_at for run in runs if not run.has_failed), math.inf) for runs in tasks.values())
    first, oldest = min(firsts), min((runs[0].finished_at for runs in tasks.values() if runs), default=math.inf)
    # Failures that all lie within the window may simply have come before the first success.
    if first < math.inf and oldest < window_start:
        tasks |= {task: [run for run in runs if run.finished_at >= first] for task, runs in tasks.items()}


def _as_times(seconds: dict[str, float]) -> dict[str, datetime]:
    return {queue: time_of(at) for queue, at in seconds.items() if at}


PAST_RUNS = Fact(
    "the finished jobs of the last two weeks",
    [_Past],
    _ask_past,
    lambda _question, answers: {_Past: _Past(answers)},
    needs=lambda system: Phase.COMPLETED in system.rows,
    is_slow_moving=True,
)
RUNS = Fact("the jobs that just finished", [Runs], _ask_recent, _parse, uses=[_Past], needs=PAST_RUNS.needs)
