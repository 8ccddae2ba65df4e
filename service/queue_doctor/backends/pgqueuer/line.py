"""Tells an entrypoint that waits its turn behind another from one that no worker serves.

A worker takes all of its entrypoints' jobs in one order, by priority and then by id. By default it takes all that are
due, so an entrypoint is held up only by workers that are full, which shows as jobs that wait beside running ones.
"""

from dataclasses import replace

from queue_doctor.backends.pgqueuer.columns import IS_ALIVE
from queue_doctor.backends.pgqueuer.tables import Tables
from queue_doctor.backends.reader.backlog import queues_behind
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question
from queue_doctor.db.sql import bound
from queue_doctor.model.backlog import Backlogs, QueueBacklog
from queue_doctor.model.queues import JobCounts
from queue_doctor.model.snapshot import Sections

_PLACE = "ARRAY[-job.priority::int8, job.id]"


def _ask(tables: Tables, question: Question) -> Ask | None:
    behind, counts = queues_behind(question), question.found[JobCounts].by_queue
    if len(behind) < 2 or not any(counts[name].active for name in behind):
        return None
    # A job with a slot runs under its entrypoint's own limit, which leaves the worker free for others.
    fills_a_worker = "job.status = 'picked'" + f" AND {IS_ALIVE}" * tables.is_current
    fills_a_worker += " AND job.slot IS NULL" * tables.jobs_have("slot")
    # A retry keeps its place, so one that has only just come due would seem to have been overtaken.
    has_waited = f"status = 'queued' AND execute_after < {bound(question.plan.now - question.plan.short_wait)}"
    select = f"""
        SELECT entrypoint AS queue, min({_PLACE}) FILTER (WHERE {has_waited}) AS first_due,
               max({_PLACE}) FILTER (WHERE {fills_a_worker}) AS furthest_taken
        FROM {tables.jobs} AS job WHERE entrypoint = ANY ({bound(behind)}) GROUP BY 1
    """
    return Ask({"places": select})


def _parse(question: Question, answers: Answers) -> Sections:
    backlogs = question.found[Backlogs]
    first_due = {row["queue"]: row["first_due"] for row in answers["places"]}
    served = {row["queue"]: row["furthest_taken"] for row in answers["places"] if row["furthest_taken"]}
    idle = [each for each in backlogs.entries if first_due.get(each.queue) and not each.running]
    in_line = {each.queue for each in idle if served and max(served.values()) < first_due[each.queue]}
    if not in_line:
        return {Backlogs: backlogs}
    takes = (each.last_taken_at for each in backlogs.entries if each.queue in served and each.last_taken_at)
    line_moved_at = max(takes, default=None)

    def placed(backlog: QueueBacklog) -> QueueBacklog:
        if backlog.queue not in in_line:
            return replace(backlog, is_passed_over=backlog in idle and not backlog.last_taken_at)
        last_taken_at = max(filter(None, (backlog.last_taken_at, line_moved_at)), default=None)
        return replace(backlog, last_taken_at=last_taken_at, taken_no_later_than=None)

    return {Backlogs: replace(backlogs, entries=[placed(each) for each in backlogs.entries], shares_workers=True)}


def fact(tables: Tables) -> Fact:
    return Fact(
        "the order of the entrypoints",
        [Backlogs],
        lambda question: _ask(tables, question),
        _parse,
        after=[JobCounts],
        uses=[Backlogs],
    )
