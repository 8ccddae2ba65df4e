"""Each task's place in the one line that all tasks share, and who holds the named queues that its jobs wait for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.graphile import expressions as job
from queue_doctor.backends.graphile.expressions import NAMED_QUEUES
from queue_doctor.backends.reader.counts import Counted
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Pool, Question, Size, by_queue, no_read
from queue_doctor.db.sql import Row, bound, epoch, time_of
from queue_doctor.model.failures import Failures
from queue_doctor.model.keys import HeldKey, HeldKeys, Holder
from queue_doctor.model.maintenance import Maintenance, Sweep
from queue_doctor.model.queues import ActiveCohort, ActiveJobs, JobCounts, Queue, Queues
from queue_doctor.model.slices import DueJobs, DueTask, DueTasks
from queue_doctor.model.snapshot import Section, Sections

_KEYS_PER_TASK = 100
_LOCK_SECONDS = 4 * 3600

Place = tuple[float, float]
"""A job's priority and due time. Workers take the lowest first, whatever the task."""


@dataclass(frozen=True)
class DueWork:
    task: str
    due: int
    oldest_due_at: datetime
    place: Place | None
    """The place in line of the task's next job. None if all of its jobs wait behind locks."""
    long_overdue: int
    """How many of the task's jobs have waited for longer than the plan's long wait, blocked or not."""
    running: int
    recently_taken_at: datetime | None
    """Only within the long wait. An older sign says nothing, as any number of jobs may have succeeded since."""
    is_untouched: bool
    """Whether no job of it shows an attempt, though one that nothing holds back is long overdue."""
    is_serial: bool
    """Whether a long overdue job of it is in a named queue that is not locked."""


@dataclass(frozen=True)
class Signs:
    """What workers have done within the long wait, in any task."""

    furthest_taken: Place | None
    furthest_failed: Place | None
    last_taken_at: datetime | None


@dataclass(frozen=True)
class Line(Section):
    title = "what is waiting for a worker"
    work: Sequence[DueWork]
    signs: Signs


@dataclass(frozen=True)
class _Locks(Section):
    title = "the locks of named queues"
    since: Mapping[str, datetime]
    """Empty where the role cannot see them."""


def _ask_locks(question: Question) -> Ask | None:
    named = question.layout.name_of(NAMED_QUEUES)
    select = f"SELECT queue_name, {epoch('locked_at')} AS since FROM {named} WHERE locked_at IS NOT NULL"
    return Ask({"locks": select}) if job.sees_locks(question.layout) else None


def _parse_locks(question: Question, answers: Answers) -> Sections:
    since = {row["queue_name"]: time_of(row["since"]) for row in answers["locks"]}
    oldest = min(
        filter(None, [*since.values(), *(each.first_started_at for each in question.found[ActiveJobs].cohorts)]),
        default=None,
    )
    is_overdue = oldest and (question.plan.now - oldest).total_seconds() > _LOCK_SECONDS
    sweep = Sweep(
        "stale-lock",
        "frees the jobs and named queues that have been locked for 4 hours",
        last_ran_at=None,
        overdue_since=oldest + timedelta(seconds=_LOCK_SECONDS) if oldest and is_overdue else None,
        takes_back_jobs=True,
        is_recorded=False,
    )
    return {_Locks: _Locks(since), Maintenance: Maintenance([sweep])}


def _ask_line(question: Question) -> Ask:
    start = question.plan.now - question.plan.long_wait
    columns = "queue id priority named_queue created_at due_at started_at failed_at will_run_again"
    # A failure has moved `run_at`, but a job is seldom due before it is added.
    furthest = f"""
        SELECT max(ARRAY[priority, {epoch("due_at")}]) FILTER (WHERE started_at >= {bound(start)}) AS taken,
               max(ARRAY[priority, {epoch("created_at")}]) FILTER (WHERE failed_at >= {bound(start)}
                   AND will_run_again) AS failed
        FROM just_tried
    """
    holders = f"""
        SELECT DISTINCT ON (named_queue) named_queue, queue, id::text, {epoch("started_at")} AS since FROM just_tried
        WHERE started_at IS NOT NULL AND named_queue IS NOT NULL ORDER BY named_queue, started_at DESC
    """
    pool = Pool(
        "just_tried",
        [Phase.RETRYING, Phase.RUNNING],
        columns,
        f"is_running OR failed_at >= {bound(start)}",
        size=Size.STORM,
    )
    return Ask({"furthest": furthest, "holders": holders}, [pool])


def _parse_line(question: Question, answers: Answers) -> Sections:
    found, plan, [furthest] = question.found, question.plan, answers["furthest"]
    holders, counts = {row["named_queue"]: row for row in answers["holders"]}, dict(found[JobCounts].by_queue)
    signs = [(cohort.queue, cohort.last_started_at) for cohort in found[ActiveJobs].cohorts if cohort.last_started_at]
    signs += [(task, group.last_at) for task, groups in found[Failures].by_queue.items() for group in groups]
    taken_at = {task: at for task, at in sorted(signs) if at >= plan.now - plan.long_wait_of(task)}
    work, keys = [], []
    for task, due in by_queue(row for row in found[Counted].waiting if row["is_due"]).items():
        own, free = counts[task], [row for row in due if row["held_queue"] is None]
        neglected = [row for row in free if row["is_old"]]
        held = _held_keys(task, due, holders, found[_Locks])
        keys += held[:_KEYS_PER_TASK]
        work.append(
            DueWork(
                task=task,
                due=sum(row["jobs"] for row in due),
                oldest_due_at=min(time_of(row["first_at"]) for row in due),
                place=min((_place([row["priority"], row["due_at"]]) for row in free), default=None),
                long_overdue=sum(row["jobs"] for row in due if row["is_old"]),
                # Another task's job excuses the wait of those behind it, but not of jobs that any worker could take.
                running=own.active + (0 if neglected else sum(bool(key.run and key.run.queue != task) for key in held)),
                recently_taken_at=taken_at.get(task),
                is_untouched=any(row["is_plain"] for row in neglected) and not own.active + own.retrying + own.failed,
                is_serial=any(row["is_named"] for row in neglected),
            )
        )
        # A job behind a running one is not overdue, but one behind a lock that was left over is.
        unexcused = [row for row in due if row["held_queue"] not in holders]
        counts[task] = replace(
            own,
            due_retries=sum(row["jobs"] for row in unexcused if row["kind"] == "retrying"),
            oldest_due_at=min((time_of(row["first_at"]) for row in unexcused), default=None),
        )
    taken, failed = (furthest[name] and _place(furthest[name]) for name in ("taken", "failed"))
    due_jobs = {
        each.task: [DueTask("", each.due, each.oldest_due_at, bool(each.place and each.place[0] > 0))] for each in work
    }
    return {
        Line: Line(work, Signs(taken, failed, max(taken_at.values(), default=None))),
        HeldKeys: HeldKeys(keys),
        DueJobs: DueJobs(due_jobs),
        DueTasks: DueTasks(due_jobs),
        JobCounts: replace(found[JobCounts], by_queue=counts),
    }


def _place(pair: list[float | str]) -> Place:
    """JSON has an infinite time as text."""
    return float(pair[0]), float(pair[1])


def _held_keys(task: str, due: Sequence[Row], holders: Mapping[str, Row], locks: _Locks) -> list[HeldKey]:
    """Those held longest first. A lock that has gone since the jobs were counted is left out."""
    waiting: Counter[str] = Counter()
    for row in due:
        waiting[row["held_queue"]] += row["jobs"]
    keys = []
    for key, jobs in waiting.items():
        if holder := holders.get(key):
            since = time_of(holder["since"])
            run = ActiveCohort(holder["queue"], 1, since, since, [holder["id"]])
            keys.append((since, key, HeldKey(task, key, Holder.RUNNING, holder["id"], since, jobs, run)))
        elif key in locks.since:
            keys.append((locks.since[key], key, HeldKey(task, key, Holder.GONE, None, locks.since[key], jobs)))
    return [held for _, _, held in sorted(keys)]


def _names(question: Question, _answers: Answers) -> Sections:
    return {Queues: Queues({name: Queue(name, retry_backoff=True) for name in question.found[JobCounts].by_queue})}


NAMES = Fact("the tasks", [Queues], no_read, _names, uses=[JobCounts])
"""Where the list of tasks is hidden from the role, they are those that have a job."""
FACTS = (
    Fact("the named queues", [_Locks, Maintenance], _ask_locks, _parse_locks, uses=[ActiveJobs]),
    Fact(
        "the jobs that were just taken",
        [Line, HeldKeys, DueJobs, DueTasks],
        _ask_line,
        _parse_line,
        uses=[JobCounts, ActiveJobs, Failures, _Locks],
        improves=[JobCounts],
    ),
)
