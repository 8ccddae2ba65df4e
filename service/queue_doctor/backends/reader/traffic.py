"""How fast jobs arrive and finish in the queues that are behind."""

import math
from itertools import pairwise

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.reader.backlog import queues_behind
from queue_doctor.backends.reader.completions import kept_since, whole_from
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Pool, Question, Size, by_queue, seconds_between
from queue_doctor.backends.reader.runs import FINISHED, PAST_RUNS
from queue_doctor.db.sql import bound, epoch
from queue_doctor.model.queues import JobCounts
from queue_doctor.model.snapshot import Sections
from queue_doctor.model.traffic import Pace, Period, Traffic, period_edges


def _timed_queues(question: Question) -> list[str]:
    """Where each job's dates take a look-up, the deepest backlogs are left to two readings of the service."""
    if not question.system.dates_are_looked_up:
        return queues_behind(question)
    counts, room, chosen = question.found[JobCounts].by_queue, question.system.most_dated_jobs, []
    depths = {name: counts[name].waiting + counts[name].retrying + counts[name].active for name in counts}
    for name in sorted(queues_behind(question), key=lambda name: (depths[name], name)):
        room -= depths[name]
        chosen += [name] * (room >= 0)
    return chosen


def _ask(question: Question) -> Ask | None:
    system, plan = question.system, question.plan
    if not (queues := _timed_queues(question)):
        return None
    edges = period_edges(plan.now, plan.long_wait)
    is_open = f"arrived_at BETWEEN {bound(edges[0])} AND now() AND (is_blocked OR is_dead_letter) IS NOT TRUE"
    pool = Pool(
        "paced_jobs",
        [Phase.WAITING, Phase.RUNNING, Phase.COMPLETED, *system.failed_phases],
        "home is_completed arrived_at started_at finished_at",
        f"is_completed OR is_failed OR {is_open}",
        edges[0],
        queues,
        system.most_dated_jobs,
        Size.BACKLOG,
    )
    select = f"""
        SELECT home AS queue, is_completed, width_bucket(arrived_at, {bound(edges)}) AS came,
               width_bucket(finished_at, {bound(edges)}) AS went, count(*) AS jobs,
               sum(greatest(0, {seconds_between("started_at", "finished_at")})) AS busy,
               {epoch("min(finished_at)")} AS first_at
        FROM (TABLE paced_jobs OFFSET 0) AS job GROUP BY 1, 2, 3, 4
    """
    return Ask({"counts": select, "kept": kept_since(system, queues)}, [pool])


def _parse(question: Question, answers: Answers) -> Sections:
    system, kept = question.system, whole_from(answers["kept"])
    cut_at = -math.inf
    for phase in FINISHED:
        read = [
            row for row in answers["counts"] if row["first_at"] and row["is_completed"] == (phase is Phase.COMPLETED)
        ]
        if system.rows[phase].recent and sum(row["jobs"] for row in read) >= system.most_dated_jobs:
            cut_at = max(cut_at, min(float(row["first_at"]) for row in read))
    spans = list(enumerate(pairwise(period_edges(question.plan.now, question.plan.long_wait)), start=1))
    counts, paces = by_queue(answers["counts"]), {}
    for queue in _timed_queues(question):
        periods = []
        for place, (start, end) in spans:
            if start.timestamp() >= max(kept[queue], cut_at):
                arrived = sum(row["jobs"] for row in counts[queue] if row["came"] == place)
                ended = [row for row in counts[queue] if row["went"] == place]
                finished, busy = (sum(float(row[figure] or 0) for row in ended) for figure in ("jobs", "busy"))
                periods.append(Period(start, end, arrived, int(finished), busy or None))
        if periods:
            paces[queue] = Pace(periods)
    return {Traffic: Traffic(paces)}


TRAFFIC = Fact(
    "the pace of the queues that are behind",
    [Traffic],
    _ask,
    _parse,
    after=[JobCounts],
    needs=PAST_RUNS.needs,
)
