"""Keeps a queue's finished jobs from misleading, where completed ones are deleted and failed ones stay."""

import math
from dataclasses import replace

from queue_doctor.backends.bullmq import expressions as job
from queue_doctor.backends.bullmq.outcomes import deletion_signs, rows_whole_from
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question
from queue_doctor.db.sql import bound
from queue_doctor.model.runs import FailingTasks, Runs
from queue_doctor.model.snapshot import Sections

_EVERYDAY_SHARE = 0.05
_LATEST_EVENTS = 20


def _ask(question: Question) -> Ask | None:
    runs, plan, selects = question.found[Runs], question.plan, {}
    failing = {each.queue for each in question.found[FailingTasks].tasks if each.count > 2 or each.scheduled_failed_at}
    start, last = plan.window_start.timestamp(), runs.last_completed_at

    def has_many_failures(queue: str) -> bool:
        lately = [run.has_failed for run in runs.by_queue.get(queue, ()) if run.finished_at >= start]
        return all(lately[-2:]) or sum(lately) >= _EVERYDAY_SHARE * len(lately)

    if doubtful := sorted(queue for queue in failing if queue not in last or has_many_failures(queue)):
        signs = deletion_signs(question.layout, "wanted.queue", "completed")
        selects["signs"] = f"SELECT queue, {signs} FROM unnest({bound(doubtful)}) AS wanted (queue)"
    # Jobs that began to be deleted as they complete would look like jobs that no longer arrive.
    if silent := sorted(queue for queue, at in last.items() if plan.now - at > plan.long_wait):
        selects["gone"] = f"""
            SELECT queue, (SELECT {job.seconds("max(created_at_ms)")} FROM (
                SELECT queue, created_at_ms, event, data->>'jobId' AS id FROM {question.layout.name_of("event")}
                WHERE event.queue = wanted.queue ORDER BY event.id DESC LIMIT {_LATEST_EVENTS}) AS latest
                WHERE event = 'completed' AND {job.is_gone(question.layout.name_of, "latest.queue", "latest.id")}) AS at
            FROM unnest({bound(silent)}) AS wanted (queue)
        """
    return (
        Ask(selects, subjects=[*(f"failing {name}" for name in doubtful), *(f"silent {name}" for name in silent)])
        if selects
        else None
    )


def _parse(question: Question, answers: Answers) -> Sections:
    runs = question.found[Runs]
    gone = {row["queue"] for row in answers["gone"] if row["at"]}
    starts = {row["queue"]: 60 * rows_whole_from(row) for row in answers["signs"]}
    limited = {queue: start for queue, start in starts.items() if math.isfinite(start)}
    # Before its start, a queue's failures have outlived the successes between them.
    whole = {
        queue: {
            task: [run for run in own if run.finished_at >= start or not run.has_failed]
            for task, own in runs.by_task[queue].items()
        }
        for queue, start in limited.items()
        if queue in runs.by_task
    }
    without_completions = {*gone, *(queue for queue, start in starts.items() if start == math.inf)}
    failing = [
        replace(each, added_at=[at for at in each.added_at if at >= limited[each.queue]])
        if each.queue in limited.keys() - without_completions
        else each
        for each in question.found[FailingTasks].tasks
    ]
    return {
        Runs: replace(runs, by_task={**runs.by_task, **whole}, without_completions=without_completions),
        FailingTasks: FailingTasks(failing),
    }


DELETED_RUNS = Fact(
    "which completed jobs are deleted",
    [Runs, FailingTasks],
    _ask,
    _parse,
    after=[Runs, FailingTasks],
    is_slow_moving=True,
)
