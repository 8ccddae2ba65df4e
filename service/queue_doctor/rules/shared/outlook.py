"""Says why a queue that is moving has fallen behind, and when it will have caught up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from itertools import pairwise

from queue_doctor.model.backlog import QueueBacklog
from queue_doctor.model.effects import Effect
from queue_doctor.model.keys import HeldKeys
from queue_doctor.model.remedies import Lever, Tune
from queue_doctor.model.runs import Runs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.traffic import RECENT_PERIODS, Period, Traffic
from queue_doctor.model.usual import HOUR
from queue_doctor.model.verdict import Advice, Risk
from queue_doctor.rules.shared.pace import Trend
from queue_doctor.rules.shared.usual import moment_of, usual_for
from queue_doctor.signs.now import finished_since
from queue_doctor.text import prose

_REAL_CHANGE = 1.3
_IDLE = 0.3
"""With fewer jobs than this running on average, while work is due, the workers are not what limits it."""
_FEWEST_FINISHED = 10
_MOST = 0.7


class Change(StrEnum):
    ARRIVALS = "arrivals"
    RUN_TIME = "run_time"
    CONCURRENCY = "concurrency"
    LONG_JOBS = "long_jobs"
    POLLING = "polling"
    KEYS = "keys"
    CROWDING = "crowding"
    UNKNOWN = "unknown"


_MORE_SLOTS = Advice(
    Risk.NONE, "Add workers a few at a time, and only if the database and what they call have room.", Tune(Lever.SLOTS)
)
_WAYS_OUT = {
    Change.ARRIVALS: ("Find the producer behind the extra jobs, and slow it if the work can wait.", _MORE_SLOTS),
    Change.RUN_TIME: ("Find what made the jobs slower: a deploy, a slow dependency, or the database.", _MORE_SLOTS),
    Change.CONCURRENCY: ("Check whether workers were lost or scaled down, or are slow to fetch jobs.", _MORE_SLOTS),
    Change.LONG_JOBS: (
        "Find out what the long jobs wait for: stuck_jobs lists them by age.",
        Advice(Risk.NONE, "Give the handler's calls a timeout.", Tune(Lever.TIME_LIMIT)),
    ),
    Change.POLLING: (
        "Check that the slow pace is not meant, as a limit on what the jobs call.",
        Advice(Risk.NONE, "Have the workers poll more often, or take more jobs at a time.", Tune(Lever.POLLING)),
    ),
    Change.KEYS: (
        "Check that these jobs have to run one at a time. More workers would not help.",
        Advice(Risk.NONE, "Send them with finer keys, or with none.", Tune(Lever.KEYS)),
    ),
    Change.CROWDING: (
        "Check that so many jobs of one task were meant to be sent.",
        Advice(Risk.NONE, "Give the large task workers of its own, or a lower priority.", Tune(Lever.OWN_WORKERS)),
    ),
    Change.UNKNOWN: (
        "Find out whether more work is being sent, jobs have become slower, or workers were lost.",
        _MORE_SLOTS,
    ),
}
_NOT_BEHIND: Mapping[Change, Sequence[Effect]] = {
    Change.ARRIVALS: [Effect.SLOWS_JOBS, Effect.TAKES_SLOTS, Effect.WASTES_RUNS],
    Change.RUN_TIME: [Effect.TAKES_SLOTS],
    Change.UNKNOWN: [Effect.TAKES_SLOTS],
}
"""By what changed in a queue's pace, the effects that cannot have done it."""


@dataclass(frozen=True)
class Outlook:
    """Its sentences are each led by a space, or empty."""

    changed: Change = Change.UNKNOWN
    reason: str = ""
    clearing: str = ""
    seconds_to_drain: float | None = None
    evidence: Mapping[str, object] = field(default_factory=dict)

    @property
    def advice(self) -> list[Advice]:
        first, second = _WAYS_OUT[self.changed]
        return [Advice(Risk.NONE, first), second]

    @property
    def rules_out(self) -> Sequence[Effect]:
        return _NOT_BEHIND.get(self.changed, ())


def outlook_of(
    backlog: QueueBacklog, snapshot: Snapshot, trend: Trend | None, *, long_runs: int, is_crowded: bool
) -> Outlook:
    """`long_runs` is how many of its running jobs have run for far longer than usual."""
    changed, reason = Change.UNKNOWN, ""
    held = snapshot.get(HeldKeys)
    keys = [key for key in (held.keys if held else ()) if key.queue == backlog.queue and key.waiting]
    if 2 * long_runs >= backlog.running > 0:
        changed = Change.LONG_JOBS
        reason = (
            f"{long_runs:,} of its {prose.plural(backlog.running, 'running job')} "
            f"{'has' if long_runs == 1 else 'have'} run far longer than usual."
        )
    elif (behind_keys := sum(key.waiting for key in keys)) >= _MOST * backlog.due:
        changed = Change.KEYS
        which = f'the key "{prose.key(keys[0].key)}"' if len(keys) == 1 else f"{len(keys):,} keys"
        reason = f"{behind_keys:,} of them run one at a time, behind {which}."
    elif is_crowded:
        changed, reason = Change.CROWDING, "One task's jobs fill the workers."
    elif trend and trend.recent and trend.recent.finished:
        changed, reason = _what_moved(backlog, snapshot, trend.recent, trend.before)
    seconds = trend.seconds_to_drain(backlog.due) if trend else None
    clearing, evidence = _clearing(backlog, trend, seconds, changed)
    return Outlook(changed, f" {reason}" * bool(reason), clearing, seconds, {"changed": changed, **evidence})


def end_of_stop(backlog: QueueBacklog, snapshot: Snapshot, patience: float) -> datetime | None:
    """When work was taken again, if most of the oldest job's wait was spent with nothing being taken."""
    runs, start = snapshot.get(Runs), backlog.oldest_due_at.timestamp()
    if runs is None or backlog.queue in runs.without_completions:
        return None
    own = runs.by_queue.get(backlog.queue, ())
    lately = finished_since(own, start)
    # The jobs that were taken first had been due before the one that is oldest now.
    first_due_at = min([start, *(run.arrived_at for run in lately)])
    began_at = max(first_due_at, own[-1 - len(lately)].finished_at) if len(own) > len(lately) else first_due_at
    marks = [began_at, *sorted(run.finished_at - (run.ran or 0) for run in lately)]
    stop, ended_at = max(((after - before, after) for before, after in pairwise(marks)), default=(0, 0))
    longest_run = max((run.ran or 0 for run in lately), default=0)
    is_stop = stop > max(patience, 2 * longest_run, (snapshot.now.timestamp() - start) / 2)
    return moment_of(ended_at) if is_stop else None


def _what_moved(backlog: QueueBacklog, snapshot: Snapshot, now: Period, before: Period | None) -> tuple[Change, str]:
    """A queue's load on its slots is arrivals times run time over slots. This gives the one that moved most."""
    usual, waited = usual_for(snapshot, backlog.queue), (snapshot.now - backlog.oldest_due_at).total_seconds()
    rate, run, verb = None, None, "usually"
    if usual and usual.days and usual.arrivals_per_hour is not None:
        rate, run = max(usual.arrivals_per_hour, usual.mean_arrivals_per_hour) / HOUR, usual.mean_run
    elif before:
        rate, run = before.arrived / before.seconds, before.busy_seconds and before.busy_seconds / before.finished
        verb = "before that"
    # A load that came at once has left no trace in the latest arrivals.
    arrivals = max(now.arrived / now.seconds, backlog.due / max(waited, now.seconds))
    changes = []
    if rate:
        rose = f"{prose.figure(60 * arrivals)} a minute have arrived, {verb} {prose.figure(60 * rate)}."
        changes.append((arrivals / rate, Change.ARRIVALS, rose))
    if not now.busy_seconds:
        return _largest(changes)
    run_now, slots = now.busy_seconds / now.finished, now.busy_seconds / now.seconds
    if rate and run:
        fewer = f"Fewer jobs run at once: {prose.figure(slots)}, {verb} {prose.figure(rate * run)}."
        slower = f"A job now takes {prose.run_time(run_now)}, {verb} {prose.run_time(run)}."
        changes += [(run_now / run, Change.RUN_TIME, slower), (rate * run / slots, Change.CONCURRENCY, fewer)]
    changed, reason = _largest(changes)
    periods = snapshot[Traffic].by_queue[backlog.queue].periods[-RECENT_PERIODS:]
    is_steady = all(period.finished for period in periods) and now.finished >= _FEWEST_FINISHED
    if (
        slots < _IDLE
        and is_steady
        and waited >= now.seconds
        and backlog.running * run_now < now.seconds / RECENT_PERIODS
    ):
        idle = (
            f"Its workers idle between polls: a job takes {prose.run_time(run_now)}, but only one starts every "
            f"{prose.run_time(now.seconds / now.finished)}."
        )
        return Change.POLLING, f"{idle} {reason}" if changed is Change.ARRIVALS else idle
    return changed, reason


def _largest(changes: Sequence[tuple[float, Change, str]]) -> tuple[Change, str]:
    factor, changed, reason = max(changes, default=(0.0, Change.UNKNOWN, ""))
    return (changed, reason) if factor >= _REAL_CHANGE else (Change.UNKNOWN, "")


def _clearing(
    backlog: QueueBacklog, trend: Trend | None, seconds: float | None, changed: Change
) -> tuple[str, dict[str, object]]:
    if trend is None:
        return "", {}
    when = "never clears" if seconds is None else f"clears in about {prose.duration(seconds)}"
    evidence: dict[str, object] = {} if seconds is None else {"secondsToDrain": round(seconds)}
    recent = trend.recent
    if not recent or not recent.finished or (seconds is not None and seconds <= HOUR):
        return f" At this pace it {when}.", evidence
    needed = 60 * (recent.arrived / recent.seconds + backlog.due / HOUR)
    times = needed / (60 * recent.finished / recent.seconds)
    capacity = f"finishing {prose.figure(needed)} a minute, {prose.figure(times)} times as many"
    if recent.busy_seconds and changed not in (Change.POLLING, Change.KEYS):
        slots = needed / 60 * recent.busy_seconds / recent.finished
        capacity += f" ({prose.figure(slots)} at once)" * (slots >= 2)
    return (
        f" At this pace it {when}; to clear in an hour takes {capacity}.",
        evidence | {"perMinuteToClearInAnHour": round(needed, 1)},
    )
