"""Tells an entrypoint that waits its turn behind another from one that no worker serves.

A worker takes all of its entrypoints' jobs in one order, by priority and then by id. By default it takes all that are
due, so an entrypoint is held up only where a backlog stands ahead of it in workers that are full.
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
    select = f"""
        SELECT entrypoint AS queue, min({_PLACE}) FILTER (WHERE status = 'queued') AS first_due,
               max({_PLACE}) FILTER (WHERE {fills_a_worker}) AS furthest_taken
        FROM {tables.jobs} AS job WHERE entrypoint = ANY ({bound(behind)}) AND execute_after <= now() GROUP BY 1
    """
    return Ask({"places": select})


def _parse(question: Question, answers: Answers) -> Sections:
    backlogs = question.found[Backlogs]
    places = {row["queue"]: row for row in answers["places"] if row["first_due"]}

    def ahead_of(own: QueueBacklog) -> QueueBacklog | None:
        for other in backlogs.entries if own.queue in places and not own.running else ():
            row = places.get(other.queue)
            reached = row and row["furthest_taken"] and max(row["first_due"], row["furthest_taken"])
            if reached and reached < places[own.queue]["first_due"]:
                return other
        return None

    waits_for = {each.queue: other for each in backlogs.entries if (other := ahead_of(each))}
    if not waits_for:
        return {Backlogs: backlogs}
    entries = [
        replace(each, last_taken_at=waits_for[each.queue].last_taken_at, taken_no_later_than=None)
        if each.queue in waits_for
        else replace(each, is_passed_over=each.queue in places and not each.running)
        for each in backlogs.entries
    ]
    return {Backlogs: replace(backlogs, entries=entries, shares_workers=True)}


def fact(tables: Tables) -> Fact:
    return Fact(
        "the order of the entrypoints",
        [Backlogs],
        lambda question: _ask(tables, question),
        _parse,
        after=[JobCounts],
        uses=[Backlogs],
    )
