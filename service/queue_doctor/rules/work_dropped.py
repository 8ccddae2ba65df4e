from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from queue_doctor.model import remedies
from queue_doctor.model.backlog import Backlogs
from queue_doctor.model.dropped import AddPeriod, DroppedWork, Holders, HolderState, ReplacedJobs, Timing
from queue_doctor.model.effects import Effect
from queue_doctor.model.keys import HeldKeys
from queue_doctor.model.queues import ActiveJobs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared.backlog import LONG, BacklogReader
from queue_doctor.rules.shared.drop_shares import Shift, find_shift
from queue_doctor.rules.shared.rule import rule
from queue_doctor.text import prose

_FEWEST_DROPS = 3
"""A producer that is unsure of its add repeats it once or twice, right away."""
_STATES = {
    HolderState.FAILED: "failed for good",
    HolderState.COMPLETED: "completed",
    HolderState.DELAYED: "never came due",
}


@rule(
    "work-dropped",
    needs=[DroppedWork],
    uses=[Backlogs, ActiveJobs, HeldKeys],
    explained_by=[Effect.STOPS_WORKERS],
    tolerated_lag_seconds=60,
)
def work_dropped(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """New jobs are silently dropped or replaced, because another job has their id or key.

    ## Example
    Each account's sync is added under the account's id. A deploy starts keeping completed jobs, and from then on every
    add is ignored. Nothing fails and nothing waits, and no account is synced.

    ## When it fires
    The evidence gives the `kind`. "A while" is `notDrainingAfterSeconds`, and "long" is four times that.

    | Kind | Meaning |
    | --- | --- |
    | `never_taken` | Due jobs have been replaced for a while, or for long if others are taken, and none has run |
    | `never_due` | For long, each add has put a job off again before it came due |
    | `failed_holder` | A job that failed for good keeps its id or key: three adds were dropped, or one a while later |
    | `unusual_share` | For a while, a queue or one task has dropped 90% of its adds, and it used to drop at most 60% |

    Each is a warning. The last is critical once it has gone on for long.

    ## When it stays quiet
    A debounce that comes due, a throttle, a reminder over an hour ahead, and a job that waits for the run before it.
    Adds that are dropped for a job which is waiting or running, or at their usual rate, or while new work is stored at
    its usual rate. With no earlier adds on record, repeats of a completed job are taken to be meant. What
    queue-not-draining or blocked-key reports is left to them. A timer that is renewed so that it never fires looks like
    `never_due`: silence the rule for that queue.
    """
    found = snapshot[DroppedWork]
    replaced: dict[str, dict[Timing, ReplacedJobs]] = defaultdict(dict)
    holders: dict[str, list[Holders]] = defaultdict(list)
    periods: dict[str, list[AddPeriod]] = defaultdict(list)
    for jobs in found.replaced:
        replaced[jobs.queue][jobs.timing] = jobs
    for each in sorted(found.holders, key=lambda each: (-each.dropped, each.sample_id)):
        holders[each.queue].append(each)
    for period in found.periods:
        periods[period.queue].append(period)
    for queue in sorted({*replaced, *holders}):
        patience = tuning.for_queue(queue).not_draining_after_seconds
        problems = (
            _never_run(replaced[queue], snapshot, tuning, patience),
            _unusual_share(holders[queue], periods[queue], snapshot.now, patience)
            or _failed_holder(holders[queue], snapshot, patience),
        )
        yield from filter(None, problems)


def _never_run(
    by_timing: dict[Timing, ReplacedJobs], snapshot: Snapshot, tuning: Tuning, patience: float
) -> Problem | None:
    def age(jobs: ReplacedJobs) -> float:
        return (snapshot.now - jobs.first_added_at).total_seconds()

    due, put_off, planned = (by_timing.get(timing) for timing in (Timing.DUE, Timing.PUT_OFF, Timing.PLANNED))
    if due and age(due) > patience and not _is_excused(due, snapshot, tuning, is_long=age(due) >= LONG * patience):
        return _never_taken(due, snapshot.now)
    # Among many reminders, a few are always close to their time.
    if not put_off or age(put_off) < LONG * patience or put_off.jobs <= (planned.jobs if planned else 0):
        return None
    if put_off.delay_seconds >= put_off.gap_seconds:
        return _never_due(put_off, snapshot.now, snapshot.now - timedelta(seconds=LONG * patience))
    return None if _is_excused(put_off, snapshot, tuning, is_long=True) else _never_taken(put_off, snapshot.now)


def _is_excused(jobs: ReplacedJobs, snapshot: Snapshot, tuning: Tuning, *, is_long: bool) -> bool:
    """Whether the wait is another rule's to report, or workers are on the queue and may yet get to these jobs."""
    active, backlogs = snapshot.get(ActiveJobs), snapshot.get(Backlogs)
    starts = [each.first_started_at for each in (active.cohorts if active else ()) if each.queue == jobs.queue]
    patience = timedelta(seconds=tuning.for_queue(jobs.queue).not_draining_after_seconds)
    if any(start and start < min(jobs.first_added_at + patience, snapshot.now - patience) for start in starts):
        return True
    reader = BacklogReader(snapshot, tuning)
    for backlog in backlogs.of_queue(jobs.queue) if backlogs else ():
        state = reader.read(backlog)
        if (state and state.severity is not Severity.INFO) or (reader.is_moving(backlog) and not is_long):
            return True
    return False


def _never_taken(jobs: ReplacedJobs, now: datetime) -> Problem:
    return _replaced(
        jobs,
        now,
        "never_taken",
        "never taken",
        "Replacing a job renews its times, so it never looks old, and goes to the back of the line. Either no worker "
        "has this task, or the jobs are replaced again before a worker reaches them.",
        [
            Advice(Risk.NONE, "Check that a live worker has this task, and that it keeps up."),
            Advice(Risk.REVERSIBLE, "If none has, start one.", remedies.RestoreConsumer(jobs.queue, None)),
        ],
    )


def _never_due(jobs: ReplacedJobs, now: datetime, added_before: datetime) -> Problem:
    delay = prose.duration(jobs.delay_seconds)
    return _replaced(
        jobs,
        now,
        "never_due",
        f"never due, as each add puts the run off by {delay}",
        "A debounce runs only once its adds pause for longer than its delay, and these do not. More workers would not "
        "help.",
        [Advice(Risk.RERUNS, "If the work should not wait, run it now.", remedies.RunPutOff(jobs.queue, added_before))],
    )


def _replaced(jobs: ReplacedJobs, now: datetime, kind: str, fate: str, why: str, advice: Sequence[Advice]) -> Problem:
    name, count = prose.name(jobs.queue), prose.plural(jobs.jobs, "keyed job")
    times = prose.plural(round(jobs.replacements / jobs.jobs), "time") + " each" * (jobs.jobs > 1)
    return Problem(
        subject=[jobs.queue, "replaced"],
        severity=Severity.WARNING,
        queues=[jobs.queue],
        since=jobs.first_added_at,
        ongoing=True,
        summary=f"{name} has {count} replaced {times} in {prose.duration(now - jobs.first_added_at)}, and {fate}.",
        explanation=why,
        evidence={
            "kind": kind,
            "jobs": jobs.jobs,
            "replacements": jobs.replacements,
            "secondsBetweenAdds": round(jobs.gap_seconds, 1),
            "key": prose.key(jobs.sample_key),
            "sampleJobIds": list(jobs.sample_ids),
        },
        advice=[
            *advice,
            Advice(Risk.NONE, "Have a replaced job keep its time to run.", remedies.StopDropping(is_replaced=True)),
        ],
        proof=remedies.Proof(remedies.Topic.DROPS, jobs.queue),
        jobs_affected=jobs.jobs,
        hints=CauseHints(
            clause=f"the keyed jobs of {name} are replaced and never run",
            rules_out=() if kind == "never_taken" else [Effect.STOPS_WORKERS],
        ),
    )


def _unusual_share(
    holders: Sequence[Holders], periods: Sequence[AddPeriod], now: datetime, patience: float
) -> Problem | None:
    """Of the whole queue if it can, and otherwise of the task that drops the most."""
    for task in dict.fromkeys([None, *(each.task for each in holders)]) if holders and periods else ():
        shift = find_shift((each for each in periods if task in (None, each.task)), patience)
        if not shift:
            continue
        groups = _merged(
            [each for each in holders if task in (None, each.task) and each.last_dropped_at >= shift.now.first_at]
        )
        if groups and (groups[0].state is not HolderState.DELAYED or shift.now.seconds >= LONG * patience):
            return _shifted(shift, task, groups, now, patience)
    return None


def _shifted(shift: Shift, task: str | None, groups: Sequence[Holders], now: datetime, patience: float) -> Problem:
    recent, main = shift.now, groups[0]
    silence = (now - recent.last_at).total_seconds()
    is_ongoing = silence <= max(LONG * patience, 2 * recent.seconds / recent.dropped)
    adds = "its adds" if task is None else f'its "{prose.key(task)}" adds'
    problem = _dropped([replace(each, since=max(each.since, recent.first_at)) for each in groups], now)
    return replace(
        problem,
        severity=Severity.CRITICAL if is_ongoing and recent.seconds >= LONG * patience else Severity.WARNING,
        since=recent.first_at,
        ongoing=is_ongoing,
        summary=f"{prose.name(main.queue)} {'drops' if is_ongoing else 'dropped'} {prose.percent(recent.share)} of "
        f"{adds}, usually {prose.percent(shift.usual.share)}: {recent.dropped:,} in {prose.duration(recent.seconds)}, "
        f"because {_cause(main)}.",
        evidence={
            **problem.evidence,
            "kind": "unusual_share",
            **({} if task is None else {"name": task}),
            "dropped": recent.dropped,
            "stored": recent.stored,
            "share": round(recent.share, 3),
            "usualShare": round(shift.usual.share, 3),
        },
        jobs_affected=recent.dropped,
    )


def _failed_holder(holders: Sequence[Holders], snapshot: Snapshot, patience: float) -> Problem | None:
    failed = [
        each for each in holders if each.state is HolderState.FAILED and each.last_dropped_at >= snapshot.window_start
    ]
    # Where drops are on record one by one, a key is a throttle, which is meant to outlast its job for a moment.
    groups = [
        each
        for each in _merged(failed)
        if each.outlived_seconds >= patience
        or (each.dropped >= _FEWEST_DROPS * each.jobs and (each.is_upper_bound or not each.by_key))
    ]
    return _dropped(groups, snapshot.now) if groups else None


def _merged(holders: Sequence[Holders]) -> list[Holders]:
    """One for each way of holding, whatever the task. Those with the most drops come first."""
    merged: dict[tuple[HolderState, bool], Holders] = {}
    for each in holders:
        first = merged.setdefault((each.state, each.by_key), each)
        if first is not each:
            merged[each.state, each.by_key] = replace(
                first,
                task=None,
                jobs=first.jobs + each.jobs,
                dropped=first.dropped + each.dropped,
                since=min(first.since, each.since),
                last_dropped_at=max(first.last_dropped_at, each.last_dropped_at),
                outlived_seconds=max(first.outlived_seconds, each.outlived_seconds),
            )
    return sorted(merged.values(), key=lambda each: -each.dropped)


def _dropped(groups: Sequence[Holders], now: datetime) -> Problem:
    main = groups[0]
    name = prose.name(main.queue)
    count = "up to " * (main.is_upper_bound and main.dropped > 1) + prose.plural(main.dropped, "add")
    return Problem(
        subject=[main.queue, "dropped"],
        severity=Severity.WARNING,
        queues=[main.queue],
        since=main.since,
        ongoing=True,
        summary=f"{name} has dropped {count} in {prose.duration(now - main.since)}, because {_cause(main)}.",
        explanation="An add is ignored while another job has its id or key, and the producer is told that it "
        "succeeded. Nothing fails or waits, and the work is not done.",
        evidence={
            "kind": "failed_holder",
            "dropped": main.dropped,
            "lastDroppedAt": main.last_dropped_at,
            "holders": main.jobs,
            "holderState": main.state,
            "holderId": main.sample_id,
            **({} if main.sample_key is None else {"key": prose.key(main.sample_key)}),
        },
        advice=[
            *(step for each in groups for step in _advice(each, now)),
            Advice(Risk.NONE, "Give new work an id or key of its own.", remedies.StopDropping(is_replaced=False)),
        ],
        avoid=["Do not wait for the dropped jobs: they were never stored, and their producer must add them again."],
        proof=remedies.Proof(remedies.Topic.DROPS, main.queue),
        jobs_affected=main.dropped,
        hints=CauseHints(clause=f"{name} drops new jobs", rules_out=[Effect.STOPS_WORKERS]),
    )


def _cause(holders: Holders) -> str:
    state = _STATES[holders.state]
    if holders.jobs > 1:
        return f"{holders.jobs:,} jobs that {state} still hold their {'keys' if holders.by_key else 'ids'}"
    held = "that id" if holders.sample_key is None else f'key "{prose.key(holders.sample_key)}"'
    return f"job {prose.key(holders.sample_id)} {state} and still holds {held}"


def _advice(holders: Holders, now: datetime) -> Iterator[Advice]:
    holding = remedies.Holding(holders.queue, holders.task, holders.state, holders.by_key, holders.since, now)
    if holders.state is HolderState.DELAYED:
        yield Advice(Risk.RERUNS, "If the work should not wait, run the holders now.", remedies.RunHolders(holding))
        return
    if holders.state is HolderState.FAILED:
        yield Advice(Risk.NONE, "Read a holder's error with job_detail, and fix the cause.")
        yield Advice(Risk.RERUNS, "Retry the failed holders, with their old payloads.", remedies.RunHolders(holding))
    else:
        yield Advice(Risk.NONE, "Check that the dropped adds were new work, and not repeats of what has been done.")
    yield Advice(Risk.RERUNS, "Free what they hold, so that the next add is stored.", remedies.ReleaseHolders(holding))
