"""For each queue with due work: when a worker last took a job from it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.reader.counts import Counted
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Pool, Question, Size
from queue_doctor.backends.reader.queues import QueueRows
from queue_doctor.backends.reader.runs import PAST_RUNS, was_run
from queue_doctor.db.sql import bound, epoch, time_of
from queue_doctor.model.backlog import Backlogs, Hold, QueueBacklog
from queue_doctor.model.failures import Failures
from queue_doctor.model.queues import ActiveJobs, JobCounts, Queue, Queues
from queue_doctor.model.runs import Runs
from queue_doctor.model.snapshot import Section, Sections

_LOOK_BACK = 4
"""In long waits: how far back the latest sign of a worker is known exactly."""
_BRIEF_SCAN_PAGES = 1500
_SECONDS_BETWEEN_LOOKS = 0.3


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


def deepest_backlogs(question: Question, most: int) -> list[str]:
    """Of the queues in which something has waited long, those with the most waiting."""
    counts, start = question.found[JobCounts].by_queue, question.plan.now - question.plan.long_wait
    late = (name for name, due_at in served_queues(question).items() if due_at < start)
    return sorted(late, key=lambda name: -counts[name].waiting)[:most]


def _exact_from(question: Question) -> datetime:
    return min(question.plan.now - _LOOK_BACK * question.plan.long_wait, question.as_of(PAST_RUNS))


def _seemingly_idle(question: Question) -> list[str]:
    """The late queues in which nothing runs, and whose workers may leave no trace of the jobs that they complete."""
    plan, runs, counts = question.plan, question.found.get(Runs), question.found[JobCounts].by_queue
    return [
        name
        for name, due_at in served_queues(question).items()
        if question.system.may_delete_successes
        and due_at < plan.now - plan.long_wait
        and not counts[name].active
        and not (runs and name in runs.last_completed_at)
    ]


def _ask(question: Question) -> Ask | None:
    if not (behind := queues_behind(question)):
        return None
    system, pools, selects = question.system, [], {}
    if Phase.COMPLETED in system.rows:
        # Workers elsewhere matter once several queues have stopped. Without an index, finding them takes a scan.
        is_cheap = system.is_indexed or system.finished_pages < _BRIEF_SCAN_PAGES
        queues, since = None if behind[1:] or is_cheap else behind, _exact_from(question)
        columns = "queue finished_at"
        pools.append(
            Pool("just_completed", [Phase.COMPLETED], columns, was_run(system), since, queues, size=Size.BACKLOG)
        )
        selects["lately"] = f"SELECT queue, {epoch('max(finished_at)')} AS last_at FROM just_completed GROUP BY 1"
    # A worker that is between two short jobs holds none, so one look cannot tell it from no worker.
    if idle := _seemingly_idle(question):
        is_late = f"waiting_since < {bound(question.plan.now - question.plan.long_wait)} AND is_blocked IS NOT TRUE"
        pools.append(Pool("still_late", [Phase.WAITING], "queue", is_late, queues=idle, size=Size.BACKLOG))
        selects["late"] = "SELECT queue, count(*) AS jobs FROM still_late GROUP BY 1"
    # A retry whose failure is older than the window is in no other section.
    retrying = [name for name in behind if question.found[JobCounts].by_queue[name].retrying]
    if retrying and question.system.columns.started_at:
        is_retry = "has_failed AND started_at IS NOT NULL"
        pools.append(Pool("retries", [Phase.RETRYING], "queue started_at", is_retry, queues=retrying, size=Size.STORM))
        selects["retries"] = f"SELECT queue, {epoch('max(started_at)')} AS last_at FROM retries GROUP BY 1"
    return Ask(selects, pools, pause_seconds=_SECONDS_BETWEEN_LOOKS if idle else 0) if selects else None


def _moved_meanwhile(question: Question, answers: Answers) -> list[str]:
    """The seemingly idle queues that had fewer late jobs at the second look."""
    left: Counter[str] = Counter({row["queue"]: -row["jobs"] for row in answers["late"]})
    for row in question.found[Counted].waiting:
        left[row["queue"]] += row["jobs"] * bool(row["is_old"] and row["kind"] != "blocked")
    return [name for name in _seemingly_idle(question) if left[name] > 0]


def _last_taken(question: Question, answers: Answers) -> dict[str, datetime]:
    found, prefix = question.found, question.system.internal_prefix
    signs = [(row["queue"], time_of(row["last_at"])) for row in (*answers["lately"], *answers["retries"])]
    signs += [(name, question.plan.now) for name in _moved_meanwhile(question, answers)]
    signs += runs.last_completed_at.items() if (runs := found.get(Runs)) else ()
    signs += [(cohort.queue, cohort.last_started_at) for cohort in found[ActiveJobs].cohorts if cohort.last_started_at]
    if question.system.failures_show_workers:
        failures = (found.get(Failures) or Failures({})).by_queue
        signs += [(name, group.last_at) for name, groups in failures.items() for group in groups]
        signs += [(name, at) for name, counts in found[JobCounts].by_queue.items() if (at := counts.latest_failed_at)]
    return {name: at for name, at in sorted(signs) if not (prefix and name.startswith(prefix))}


def _parse(question: Question, answers: Answers) -> Sections:
    found, now = question.found, question.plan.now
    taken, behind = _last_taken(question, answers), set(queues_behind(question))
    sampled = runs.sampled if (runs := found.get(Runs)) else ()
    consumers = {name: row.get("has_consumer") for name, row in found[QueueRows].by_name.items()}
    running: Counter[str] = Counter()
    for cohort in found[ActiveJobs].cohorts:
        running[cohort.queue] += cohort.count * ((cohort.lease_ends_at or now) >= now)
    backlogs, exact_from = [], _exact_from(question)
    for name, due_at in served_queues(question).items():
        counts, queue = found[JobCounts].by_queue[name], found[Queues].by_name.get(name, Queue(name))
        is_sampled = name in sampled and taken.get(name, now) < exact_from
        is_untouched = name in behind and name not in taken and not counts.retrying + counts.failed
        backlogs.append(
            QueueBacklog(
                queue=name,
                due=counts.waiting + counts.due_retries,
                oldest_due_at=due_at,
                running=running[name],
                last_taken_at=taken.get(name),
                taken_no_later_than=exact_from if is_sampled else None,
                has_consumer=consumers.get(name),
                is_passed_over=is_untouched and consumers.get(name) is False and any(consumers.values()),
                hold=Hold.PAUSED if queue.is_paused else None,
                held_since=queue.paused_at,
            )
        )
    completed = LastCompleted({row["queue"]: time_of(row["last_at"]) for row in answers["lately"]})
    last_taken_at = max(taken.values(), default=None)
    return {Backlogs: Backlogs(backlogs, last_taken_at, question.system.shares_workers), LastCompleted: completed}


BACKLOG = Fact(
    "the backlog",
    [Backlogs, LastCompleted],
    _ask,
    _parse,
    after=[JobCounts],
    uses=[Queues, ActiveJobs, Runs],
    needs=PAST_RUNS.needs,
)
BACKLOG_WITHOUT_COMPLETIONS = replace(
    BACKLOG, uses=[Queues, ActiveJobs], needs=lambda system: system.rows and not PAST_RUNS.needs(system)
)
