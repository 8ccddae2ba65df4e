"""For each queue with due work: when a worker last took a job from it, and how long its jobs usually wait."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from queue_doctor.backends.declaration import IdType, Phase, System
from queue_doctor.backends.reader.counts import Counted
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Pool, Question, Size
from queue_doctor.backends.reader.jobs import jobs_in, of_job
from queue_doctor.backends.reader.queues import QueueRows
from queue_doctor.db.sql import Row, bound, epoch, time_of
from queue_doctor.model.backlog import Backlogs, Hold, QueueBacklog
from queue_doctor.model.failures import Failures
from queue_doctor.model.queues import ActiveJobs, JobCounts, Queue, Queues
from queue_doctor.model.snapshot import HISTORY, Section, Sections
from queue_doctor.model.traffic import EARLIER_DAY

_LOOK_BACK = 4
"""In long waits: how far back the latest sign of a worker is known exactly."""
_BRIEF_SCAN_PAGES = 1500
_PAST_JOBS = 100
_PAST_POOL = 5000
_PROBES_PER_WEEK = 30_000
"""Where an index has the finish times, the queues share this many looks at them, at least half an hour apart."""
_SPREAD = 15
"""In a queue that is drained once a day, a fifth of the jobs wait under a fifth of the longest. This leaves room."""


@dataclass(frozen=True)
class PastJobs(Section):
    """What a sample of each queue's completed jobs shows, for the queues that are behind."""

    title = "how long jobs have waited before"
    by_queue: Mapping[str, Row]
    """`last_at`; `is_last`, if no job is later; `usual_wait`, which is 0 unless nearly all waits are long; and
    `earlier_wait`, the longest on earlier days."""


@dataclass(frozen=True)
class LastCompleted(Section):
    """Known only while some queue is behind, and only for the last few long waits."""

    title = "when jobs last completed"
    by_queue: Mapping[str, datetime]


def served_queues(question: Question) -> dict[str, datetime]:
    """The application's queues in which something is due for a worker, each with the time since which it is."""
    prefix, letters = question.system.internal_prefix, question.found[Counted].dead_letter_queues
    return {
        name: counts.oldest_due_at
        for name, counts in question.found[JobCounts].by_queue.items()
        if counts.oldest_due_at and name not in letters and not (prefix and name.startswith(prefix))
    }


def queues_behind(question: Question) -> list[str]:
    """The queues in which something has been due for long enough to be worth a closer look."""
    return [
        name
        for name, due_at in served_queues(question).items()
        if due_at < question.plan.now - question.plan.short_wait
    ]


def _was_run(system: System) -> str:
    """A condition on a completed job. One that was completed by hand, without a start, is no sign of a worker."""
    return "started_at IS NOT NULL" if system.columns.started_at and not system.dates_are_looked_up else "true"


def _past_sample(question: Question, queues: int) -> tuple[str, str]:
    """A SELECT of some completed jobs of the queue `behind`, and whether they include its last, for an aggregate."""
    system, now, rows = question.system, question.plan.now, question.system.rows[Phase.COMPLETED]
    columns, in_queue = (
        "started_at finished_at waited_seconds",
        f"{(rows.columns or system.columns).queue} = behind.queue",
    )
    if rows.is_indexed_by_queue:
        # Naming the one queue is all that the index needs.
        system = replace(system, rows={**system.rows, Phase.COMPLETED: replace(rows, is_indexed_by_queue=False)})
    last = jobs_in(system, Phase.COMPLETED, columns, native=in_queue, since=bound(time_of(0)), latest=1)
    if system.id_type is IdType.UUID:
        # Not only the completed ones, or this would walk through a whole backlog in search of them.
        first = jobs_in(system, Phase.COMPLETED if rows.source else None, f"id is_completed {columns}", native=in_queue)
        most = _PAST_POOL if rows.source else _PAST_JOBS
        sample = f"""(
            SELECT started_at, finished_at, waited_seconds FROM (SELECT * FROM {first} AS job
            ORDER BY id LIMIT {_PAST_POOL}) AS first
            WHERE is_completed LIMIT {most})"""
        return (f"{sample} UNION ALL {last}", "true") if rows.is_indexed_by_queue else (sample, f"count(*) < {most}")
    if rows.recent and rows.is_indexed_by_queue:
        step = f"interval '{max(1800, HISTORY.total_seconds() * queues // _PROBES_PER_WEEK):.0f} s'"
        before = f"{in_queue} AND NOT {rows.recent.where('mark')}"
        # The last job of a stretch has waited longest in a backlog that grew, but least in a nightly batch. So it
        # comes with enough of the first ones that it cannot decide what a short wait is.
        stretch = partial(jobs_in, system, Phase.COMPLETED, columns, native=before, since=f"mark - {step}")
        probe = f"({stretch(latest=-9)} UNION ALL {stretch(latest=1)})"
        marks = f"generate_series({bound(now)}, {bound(now - HISTORY)}, -{step}) AS mark"
        return f"SELECT job.* FROM {marks}, LATERAL {probe} AS job UNION ALL {last}", "true"
    # The last job of a pool, and a sample of the others.
    pool = jobs_in(system, Phase.COMPLETED, "id", native=in_queue)
    sample = f"""
        SELECT job.*, seen FROM (
            SELECT id AS picked, count(*) OVER () AS seen FROM (SELECT id FROM {pool} AS job LIMIT {_PAST_POOL}) AS ids
            ORDER BY id < max(id) OVER (), hashint8(id) LIMIT {_PAST_JOBS}) AS sample,
        LATERAL {of_job(system, columns, "picked")} AS job
    """
    return sample, f"max(seen) < {_PAST_POOL}"


def _ask_past(question: Question) -> Ask | None:
    if not (behind := queues_behind(question)):
        return None
    sample, is_last = _past_sample(question, len(behind))
    # Past bursts must not excuse a stop, so the longest wait is usual only if the short ones are not far from it.
    short, earlier_day = "percentile_disc(.2) WITHIN GROUP (ORDER BY waited_seconds)", question.plan.now - EARLIER_DAY
    select = f"""
        SELECT queue, {epoch("max(finished_at)")} AS last_at, {is_last} AS is_last,
               max(waited_seconds) * ({_SPREAD} * {short} >= max(waited_seconds))::int AS usual_wait,
               max(waited_seconds) FILTER (WHERE finished_at < {bound(earlier_day)}) AS earlier_wait
        FROM unnest({bound(behind)}) AS behind (queue), LATERAL ({sample}) AS past
        WHERE isfinite(finished_at) AND abs(waited_seconds) < 'infinity' IS NOT FALSE AND {_was_run(question.system)}
        GROUP BY 1
    """
    return Ask({"past": select}, subjects=behind)


def _exact_from(question: Question) -> datetime:
    return min(question.plan.now - _LOOK_BACK * question.plan.long_wait, question.as_of(PAST_JOBS))


def _ask(question: Question) -> Ask | None:
    if not (behind := queues_behind(question)):
        return None
    # Workers elsewhere matter once several queues have stopped. Without an index, finding them takes a scan.
    is_cheap = question.system.is_indexed or question.system.finished_pages < _BRIEF_SCAN_PAGES
    queues = None if behind[1:] or is_cheap else behind
    pool = Pool(
        "just_completed",
        [Phase.COMPLETED],
        "queue finished_at",
        _was_run(question.system),
        since=_exact_from(question),
        queues=queues,
        size=Size.BACKLOG,
    )
    pools, selects = (
        [pool],
        {"lately": f"SELECT queue, {epoch('max(finished_at)')} AS last_at FROM just_completed GROUP BY 1"},
    )
    # A retry whose failure is older than the window is in no other section.
    retrying = [name for name in behind if question.found[JobCounts].by_queue[name].retrying]
    if retrying and question.system.columns.started_at:
        is_retry = "has_failed AND started_at IS NOT NULL"
        pools.append(Pool("retries", [Phase.RETRYING], "queue started_at", is_retry, queues=retrying, size=Size.STORM))
        selects["retries"] = f"SELECT queue, {epoch('max(started_at)')} AS last_at FROM retries GROUP BY 1"
    return Ask(selects, pools)


def _last_taken(question: Question, answers: Answers) -> dict[str, datetime]:
    found, prefix = question.found, question.system.internal_prefix
    finished = (*answers["lately"], *answers["retries"], *found[PastJobs].by_queue.values())
    signs = [(row["queue"], time_of(row["last_at"])) for row in finished]
    signs += [(cohort.queue, cohort.last_started_at) for cohort in found[ActiveJobs].cohorts if cohort.last_started_at]
    if question.system.failures_show_workers:
        failures = (found.get(Failures) or Failures({})).by_queue
        signs += [(name, group.last_at) for name, groups in failures.items() for group in groups]
        signs += [(name, at) for name, counts in found[JobCounts].by_queue.items() if (at := counts.latest_failed_at)]
    return {name: at for name, at in sorted(signs) if not (prefix and name.startswith(prefix))}


def _parse(question: Question, answers: Answers) -> Sections:
    found, now = question.found, question.plan.now
    taken, past, behind = _last_taken(question, answers), found[PastJobs].by_queue, set(queues_behind(question))
    consumers = {name: row.get("has_consumer") for name, row in found[QueueRows].by_name.items()}
    running: Counter[str] = Counter()
    for cohort in found[ActiveJobs].cohorts:
        running[cohort.queue] += cohort.count * ((cohort.lease_ends_at or now) >= now)
    backlogs, exact_from = [], _exact_from(question)
    for name, due_at in served_queues(question).items():
        counts, queue = found[JobCounts].by_queue[name], found[Queues].by_name.get(name, Queue(name))
        is_sampled = name in past and not past[name]["is_last"] and taken.get(name, now) < exact_from
        is_untouched = name in behind and name not in taken and not counts.retrying + counts.failed
        backlogs.append(
            QueueBacklog(
                queue=name,
                due=counts.waiting + counts.due_retries,
                oldest_due_at=due_at,
                running=running[name],
                last_taken_at=taken.get(name),
                taken_no_later_than=exact_from if is_sampled else None,
                longest_past_wait_seconds=past.get(name, {}).get("usual_wait"),
                has_consumer=consumers.get(name),
                is_passed_over=is_untouched and consumers.get(name) is False and any(consumers.values()),
                hold=Hold.PAUSED if queue.is_paused else None,
                held_since=queue.paused_at,
            )
        )
    completed = LastCompleted({row["queue"]: time_of(row["last_at"]) for row in answers["lately"]})
    return {Backlogs: Backlogs(backlogs, max(taken.values(), default=None)), LastCompleted: completed}


PAST_JOBS = Fact(
    "the past waits",
    [PastJobs],
    _ask_past,
    lambda _question, answers: {PastJobs: PastJobs({row["queue"]: row for row in answers["past"]})},
    after=[JobCounts],
    needs=lambda system: Phase.COMPLETED in system.rows,
    is_slow_moving=True,
)
BACKLOG = Fact(
    "the backlog",
    [Backlogs, LastCompleted],
    _ask,
    _parse,
    after=[JobCounts],
    uses=[Queues, ActiveJobs, PastJobs],
    needs=PAST_JOBS.needs,
)
