"""The running, the failing and the due jobs by task, since one task's usual says nothing about another's."""

from queue_doctor.backends.declaration import Phase, System
from queue_doctor.backends.reader.backlog import deepest_backlogs
from queue_doctor.backends.reader.errors import failed_since
from queue_doctor.backends.reader.fact import (
    UNSORTABLE,
    Answers,
    Ask,
    Fact,
    Pool,
    Question,
    Size,
    by_queue,
    no_read,
    sample_ids,
)
from queue_doctor.backends.reader.jobs import IS_DUE, TRIED, of_job
from queue_doctor.db.sql import bound, epoch, optional_time, time_of
from queue_doctor.model.queues import JobCounts
from queue_doctor.model.runs import DEEP_RETRY, NO_TASK, FailingTask, FailingTasks, RunningTask, RunningTasks
from queue_doctor.model.slices import DueJobs, DueTask, DueTasks
from queue_doctor.model.snapshot import Sections

_TASK = f"coalesce(task, '{NO_TASK}')"
_MOST_TASKS = 2000
_LISTED = 30
_MOST_BACKLOGS = 20


def _ask_running(_question: Question) -> Ask:
    select = f"""
        SELECT queue, {_TASK} AS task, count(*) AS jobs, {sample_ids("started_at, id", _LISTED)} AS ids,
               (array_agg({epoch("started_at")} ORDER BY started_at, id))[1:{_LISTED}] AS starts
        FROM running_tasks WHERE isfinite(started_at) GROUP BY 1, 2 ORDER BY min(started_at) LIMIT {_MOST_TASKS}
    """
    return Ask({"running": select}, [Pool("running_tasks", [Phase.RUNNING], "queue task id started_at")])


def _parse_running(_question: Question, answers: Answers) -> Sections:
    tasks = [
        RunningTask(*(row[name] for name in ("queue", "task", "jobs", "starts", "ids"))) for row in answers["running"]
    ]
    return {RunningTasks: RunningTasks(tasks)}


def _added_at(system: System) -> str:
    return "failed_at" if system.dates_are_looked_up else "created_at"


def _ask_failing(question: Question) -> Ask:
    start, added_at = question.plan.window_start, _added_at(question.system)
    select = f"""
        SELECT home AS queue, {_TASK} AS task, count(*) AS jobs, count(*) FILTER (WHERE is_failed) AS failed,
               (array_agg({epoch(added_at)}))[1:{_LISTED}] AS added, max(serial) - min(serial) + 1 AS numbered,
               {epoch("max(failed_at)")} AS last_at,
               {epoch("max(failed_at) FILTER (WHERE is_failed AND is_scheduled)")} AS scheduled_at
        FROM (SELECT *, {UNSORTABLE} AS hashed FROM failing_tasks OFFSET 0) AS job
        GROUP BY 1, 2, hashed ORDER BY 3 DESC LIMIT {_MOST_TASKS}
    """
    columns = f"home task is_failed is_scheduled serial failed_at {added_at}"
    where = f"(is_failed OR attempts >= {DEEP_RETRY}) AND {failed_since(bound(start))}"
    phases = list(dict.fromkeys([*TRIED, *question.system.failed_phases]))
    return Ask({"failing": select}, [Pool("failing_tasks", phases, columns, where, start, size=Size.STORM)])


def _parse_failing(_question: Question, answers: Answers) -> Sections:
    tasks = [
        FailingTask(
            queue=row["queue"],
            task=row["task"],
            count=row["jobs"],
            failed_for_good=row["failed"],
            added_at=sorted(time_of(at).timestamp() for at in row["added"] if at is not None),
            last_failed_at=time_of(row["last_at"]),
            added_meanwhile=row["numbered"],
            scheduled_failed_at=optional_time(row["scheduled_at"]),
        )
        for row in answers["failing"]
    ]
    return {FailingTasks: FailingTasks(tasks)}


def _ask_due(question: Question) -> Ask | None:
    if not (queues := deepest_backlogs(question, _MOST_BACKLOGS)):
        return None
    looks_up = question.system.dates_are_looked_up
    columns = f"queue task is_low_priority {'id' if looks_up else 'waiting_since'}"
    first = of_job(question.system, "waiting_since", "min(due.id)") if looks_up else "min(waiting_since)"
    select = f"""
        SELECT * FROM (
            SELECT queue, {_TASK} AS task, is_low_priority, count(*) AS jobs, {epoch(first)} AS first_at,
                   row_number() OVER (PARTITION BY queue ORDER BY count(*) DESC) AS rank
            FROM (SELECT *, {UNSORTABLE} AS hashed FROM due_tasks OFFSET 0) AS due GROUP BY 1, 2, 3, hashed
        ) AS counted WHERE rank <= {_LISTED}
    """
    pool = Pool("due_tasks", [Phase.WAITING], columns, IS_DUE, queues=queues, size=Size.BACKLOG)
    return Ask({"due": select}, [pool], subjects=queues)


def _parse_due(_question: Question, answers: Answers) -> Sections:
    due = {
        queue: [
            DueTask(row["task"], row["jobs"], time_of(row["first_at"]), bool(row["is_low_priority"]))
            for row in rows
            if row["first_at"]
        ]
        for queue, rows in by_queue(answers["due"]).items()
    }
    return {DueJobs: DueJobs(due)}


RUNNING_TASKS = Fact(
    "the running tasks",
    [RunningTasks],
    _ask_running,
    _parse_running,
    needs=lambda system: system.columns.started_at,
)
FAILING_TASKS = Fact("the failing tasks", [FailingTasks], _ask_failing, _parse_failing)
DUE_JOBS = Fact("the due jobs", [DueJobs], _ask_due, _parse_due, after=[JobCounts], is_slow_moving=True)
DUE_TASKS = Fact(
    "the due tasks",
    [DueTasks],
    no_read,
    lambda question, _answers: {DueTasks: DueTasks(question.found[DueJobs].by_queue)},
    after=[JobCounts],
    uses=[DueJobs],
    needs=lambda system: system.columns.task,
)
