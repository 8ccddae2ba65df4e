"""How many jobs each queue has in each state, and how long the first of them has been due."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.reader.fact import UNSORTABLE, Answers, Ask, Fact, Pool, Question, Size, by_queue
from queue_doctor.backends.reader.jobs import jobs_in, of_job
from queue_doctor.backends.reader.queues import QueueRows
from queue_doctor.db.sql import Row, bound, epoch, optional_time, time_of
from queue_doctor.model.queues import Counts, JobCounts, Retention
from queue_doctor.model.snapshot import Section, Sections


@dataclass(frozen=True)
class Counted(Section):
    """The groups that the jobs were counted in, each with the columns of `System.counted_by`."""

    title = "job counts"
    waiting: Sequence[Row]

    @cached_property
    def dead_letter_queues(self) -> Collection[str]:
        """The queues in which nothing waits for a worker."""
        return {queue for queue, rows in by_queue(self.waiting).items() if all(row["is_dead_letter"] for row in rows)}


def _ask(question: Question) -> Ask:
    system, plan = question.system, question.plan
    # No job was due before it was added. Where a date takes a look-up, only the first of each group gets one.
    since, first_at, first = "waiting_since", "min(at)", ""
    if system.dates_are_looked_up:
        since, first = "due_at", "id"
        first_at = (
            f"greatest(min(at), CASE WHEN kind <> 'active' THEN {of_job(system, 'created_at', 'min(counted.id)')} END)"
        )
    more = "".join(f", {name}" for name in system.counted_by.split())
    columns = (
        f"queue home is_waiting is_running is_failed due_at {since} finished_at has_failed is_blocked is_dead_letter"
    )
    start = question.as_of(OLD_FAILURES) - plan.window
    pool = Pool(
        "counted_jobs",
        [Phase.WAITING, Phase.RUNNING, *system.failed_phases],
        f"{columns} {first} {system.counted_by}",
        # Only a job that is kept can be an old failure.
        f"NOT is_deleted OR finished_at >= {bound(plan.window_start)}" if system.failed_phases[1:] else "true",
        since=start,
        size=Size.BACKLOG,
    )
    # A dead letter is also waiting, which brings it here however long ago it failed.
    select = f"""
        SELECT queue, kind, CASE WHEN at >= {bound(start)} THEN failed_in END AS failed_in, is_due,
               at < CASE WHEN failed_in IS NULL THEN {bound(plan.now - plan.long_wait)}
                         ELSE {bound(plan.window_start)} END AS is_old,
               is_dead_letter{more}, count(*) AS jobs,
               {epoch(first_at)} AS first_at, {epoch("max(at)")} AS last_at, {epoch("min(due_at)")} AS due_at
        FROM (
            SELECT queue, due_at, is_due, is_dead_letter{more}{first and ", id"}, {UNSORTABLE} AS hashed,
                   CASE WHEN is_waiting AND NOT is_failed THEN {since} ELSE finished_at END AS at,
                   CASE WHEN is_failed THEN home END AS failed_in,
                   CASE WHEN is_running THEN 'active' WHEN NOT is_waiting THEN NULL WHEN is_blocked THEN 'blocked'
                        WHEN has_failed THEN 'retrying' WHEN is_due THEN 'waiting' ELSE 'deferred' END AS kind
            FROM counted_jobs, LATERAL (SELECT due_at <= (SELECT now()) IS NOT FALSE AS is_due) AS timing OFFSET 0
        ) AS counted GROUP BY 1, 2, 3, 4, 5, 6{more}, hashed
    """
    return Ask({"groups": select}, [pool])


def counts_of(own: Sequence[Row], failed: Sequence[Row]) -> Counts:
    jobs: Counter[str] = Counter()
    for row in own:
        jobs[row["kind"]] += row["jobs"]
    due = [row for row in own if row["is_due"] and row["kind"] in ("waiting", "retrying")]
    return Counts(
        waiting=jobs["waiting"],
        deferred=jobs["deferred"],
        blocked=jobs["blocked"],
        retrying=jobs["retrying"],
        active=jobs["active"],
        failed=sum(row["jobs"] for row in failed),
        failed_in_window=sum(row["jobs"] for row in failed if not row["is_old"]),
        due_retries=sum(row["jobs"] for row in due if row["kind"] == "retrying"),
        oldest_due_at=min((time_of(row["first_at"]) for row in due if row["first_at"]), default=None),
        oldest_failed_at=min((time_of(row["first_at"]) for row in failed), default=None),
        latest_failed_at=max((time_of(row["last_at"]) for row in failed), default=None),
    )


def _parse(_question: Question, answers: Answers) -> Sections:
    own = by_queue(row for row in answers["groups"] if row["kind"])
    failed = by_queue(row | {"queue": row["failed_in"]} for row in answers["groups"] if row["failed_in"] is not None)
    counts = {queue: counts_of(own[queue], failed[queue]) for queue in sorted({*own, *failed})}
    waiting = [row for row in answers["groups"] if row["kind"] not in (None, "active")]
    # The failures from before the window are a fact of their own, and the total is unknown without them.
    return {JobCounts: JobCounts(counts, unknown=["failed"]), Counted: Counted(waiting)}


def _ask_old_failures(question: Question) -> Ask:
    system, start = question.system, bound(question.plan.window_start)
    if not system.dates_are_looked_up:
        pool = Pool(
            "old_failures", [Phase.FAILED], "home finished_at", f"finished_at >= {start} IS NOT TRUE", size=Size.BACKLOG
        )
        select = f"""
            SELECT home AS queue, count(*) AS jobs, {epoch("min(finished_at)")} AS first_at,
                   {epoch("max(finished_at)")} AS last_at FROM old_failures GROUP BY 1
        """
        return Ask({"old": select}, [pool])
    select = f"""
        SELECT queue, jobs, {epoch(of_job(system, "finished_at", "first_id"))} AS first_at,
               {epoch(of_job(system, "finished_at", "last_id"))} AS last_at
        FROM (SELECT queue, count(*) AS jobs, min(id) AS first_id, max(id) AS last_id
              FROM ({jobs_in(system, Phase.FAILED, "queue id")}
                    EXCEPT {jobs_in(system, Phase.FAILED, "queue id", since=start)}) AS failed GROUP BY 1) AS counted
    """
    return Ask({"old": select})


def _add_old_failures(question: Question, answers: Answers) -> Sections:
    counts = dict(question.found[JobCounts].by_queue)
    for row in answers["old"]:
        recent = counts.get(row["queue"], Counts())
        counts[row["queue"]] = replace(
            recent,
            failed=recent.failed + row["jobs"],
            oldest_failed_at=optional_time(row["first_at"]) or recent.oldest_failed_at,
            latest_failed_at=recent.latest_failed_at or optional_time(row["last_at"]),
        )
    queues = question.found.get(QueueRows)
    rows = queues.by_name.values() if queues else ()
    kept = {row["name"]: row["keep_finished_seconds"] for row in rows if "keep_finished_seconds" in row}
    return {JobCounts: JobCounts(counts), Retention: Retention(kept)}


COUNTS = Fact("the job counts", [JobCounts, Counted], _ask, _parse)
OLD_FAILURES = Fact(
    "the old failed jobs",
    [Retention],
    _ask_old_failures,
    _add_old_failures,
    uses=[JobCounts],
    improves=[JobCounts],
    is_slow_moving=True,
)
