from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from queue_doctor.model import remedies
from queue_doctor.model.misfits import DoubtfulTimes, StrayRows, Strays
from queue_doctor.model.snapshot import Cause, Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import Advice, BlindSpot, Problem, Risk, Severity
from queue_doctor.rules.shared.rule import rule
from queue_doctor.text import prose
from queue_doctor.text.identifiers import shown_id

_NAMED = 3
_IF_BUILT_IN = "If the table has no block yet, `queue-doctor map` drafts one."


@rule("mapping-mismatch", needs=[StrayRows, DoubtfulTimes], tolerated_lag_seconds=3600)
def mapping_mismatch(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem | BlindSpot]:
    """A [home-made job table](table.md) has rows that its block does not account for, so the other rules may miss them.

    ## Example
    A release adds the status `dead`. The block does not list it, so those jobs would be in no count.

    ## When it fires
    The evidence gives the `kind`:

    - `no_state`: rows match none of the states. It is a warning, since they could be failed or stuck jobs.
    - `wrong_time`: a job seems to have been added or started over 20 minutes from now, or added before 2000. The zone
      or the unit of a time is wrong, and so is every wait that is worked out from it.

    Due jobs with no time at all, and running jobs with no start that may be old, are listed as unchecked. The report
    is then incomplete.

    ## When it stays quiet
    Rows that the block's `only` leaves out, and jobs that are due later.
    """
    strays, times, by_queue = snapshot[StrayRows], snapshot[DoubtfulTimes], defaultdict(list)
    for group in strays.groups:
        by_queue[group.queue].append(group)
    for queue, groups in sorted(by_queue.items()):
        yield _in_no_state(queue, groups, strays.known_values)
    for queue, at in sorted({**times.before_2000, **times.ahead}.items()):
        yield _wrong_time(queue, at, snapshot.now)
    for queue, jobs in sorted(times.undated_waiting.items()):
        why = "so a stopped queue cannot be told from a busy one. Give the block a createdAt or a dueAt."
        yield BlindSpot(
            queue, Cause.FAILED, f"{prose.name(queue)} has {prose.plural(jobs, 'due job')} with no time, {why}"
        )
    for queue, jobs in sorted(times.undated_running.items()):
        yield BlindSpot(
            queue,
            Cause.FAILED,
            f"{prose.name(queue)} has {prose.plural(jobs, 'running job')} with no start time, so a stuck one cannot be "
            "told. Give the block a startedAt. Where a row lock is the only claim, run `queue-doctor grants --stats`.",
        )


def _in_no_state(queue: str, groups: Sequence[Strays], known_values: Sequence[str]) -> Problem:
    rows, values = sum(each.count for each in groups), [each for each in groups if each.value is not None]
    named = (
        prose.listing(f'"{prose.key(str(each.value))}" ({each.count:,})' for each in values[:_NAMED]) if values else ""
    )
    listed = f" The block lists {prose.listing(map(prose.name, known_values))}." if values and known_values else ""
    return Problem(
        subject=[queue, "no_state"],
        severity=Severity.WARNING,
        queues=[queue],
        since=None,
        ongoing=True,
        summary=f"{prose.name(queue)} has {prose.plural(rows, 'row')} in no known "
        f"state{f': {named}' if named else ''}.",
        explanation=f"They are in no count, and no other rule sees them, whether they are waiting, "
        f"stuck or failed.{listed}",
        evidence={
            "kind": "no_state",
            "rows": rows,
            "values": [{"value": shown_id(str(each.value)), "rows": each.count} for each in values],
            "latestAt": max(filter(None, (each.latest_at for each in groups)), default=None),
        },
        advice=[
            Advice(
                Risk.NONE,
                "Find out what the application means by them, and add them to that state in the table's block. "
                f"Rows that wait on purpose are parked. {_IF_BUILT_IN}",
            )
        ],
        proof=remedies.Proof(remedies.Topic.STRAYS, queue),
        jobs_affected=rows,
    )


def _wrong_time(queue: str, at: datetime, now: datetime) -> Problem:
    when = f"{prose.duration(at - now)} from now" if at > now else f"in {at.year}"
    return Problem(
        subject=[queue, "wrong_time"],
        severity=Severity.WARNING,
        queues=[queue],
        since=None,
        ongoing=True,
        summary=f"{prose.name(queue)} has a job that seems to have been added or started {when}.",
        explanation="Its times are read in the wrong zone or unit, or a worker's clock is wrong. Until that is put "
        "right, a stopped queue or a stuck job may go unseen, and a sound one may be reported.",
        evidence={"kind": "wrong_time", "at": at},
        advice=[Advice(Risk.NONE, f"Correct the zone or the unit in the table's block. {_IF_BUILT_IN}")],
        proof=remedies.Proof(remedies.Topic.CLOCKS, queue),
    )
