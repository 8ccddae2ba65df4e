"""Says why a queue that is moving has fallen behind, and when it will have caught up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from queue_doctor.model.backlog import QueueBacklog
from queue_doctor.model.effects import Effect
from queue_doctor.model.keys import HeldKeys
from queue_doctor.model.remedies import Lever, Tune
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.traffic import RECENT_PERIODS, Period, Traffic
from queue_doctor.model.usual import HOUR
from queue_doctor.model.verdict import Advice, Risk
from queue_doctor.rules.shared.pace import Trend, joined
from queue_doctor.rules.shared.slots import SlotUse
from queue_doctor.rules.shared.usual import BEYOND_THE_USUAL, usual_for
from queue_doctor.text import prose

_REAL_CHANGE = 1.3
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
    def blames_workers(self) -> bool:
        """As opposed to the work that they are given."""
        return self.changed not in (Change.ARRIVALS, Change.UNKNOWN, Change.KEYS)

    @property
    def advice(self) -> list[Advice]:
        first, second = _WAYS_OUT[self.changed]
        return [Advice(Risk.NONE, first), second]

    @property
    def rules_out(self) -> Sequence[Effect]:
        return _NOT_BEHIND.get(self.changed, ())


def outlook_of(
    backlog: QueueBacklog,
    snapshot: Snapshot,
    trend: Trend | None,
    use: SlotUse | None,
    *,
    long_runs: int,
    is_crowded: bool,
) -> Outlook:
    """`long_runs` is how many of its running jobs have run for far longer than usual."""
    held, pace = snapshot.get(HeldKeys), _steady_pace(backlog, snapshot, trend)
    keys = [key for key in (held.keys if held else ()) if key.queue == backlog.queue and key.waiting]
    if 2 * long_runs >= backlog.running > 0:
        jobs = (
            "Its running job has"
            if backlog.running == 1
            else f"{long_runs:,} of its running jobs {'has' if long_runs == 1 else 'have'}"
        )
        changed, reason = Change.LONG_JOBS, f"{jobs} run far longer than usual."
    elif (behind_keys := sum(key.waiting for key in keys)) >= _MOST * backlog.due:
        which = f'the key "{prose.key(keys[0].key)}"' if len(keys) == 1 else f"{len(keys):,} keys"
        changed, reason = Change.KEYS, f"{behind_keys:,} of them run one at a time, behind {which}."
    elif is_crowded:
        changed, reason = Change.CROWDING, "One task's jobs fill the workers."
    else:
        changed, reason = _what_moved(backlog, snapshot, trend, pace, use)
    seconds = trend.seconds_to_drain(backlog.due) if trend else None
    if pace and trend and pace is not trend.recent:
        net = (pace.finished - pace.arrived) / pace.seconds
        seconds = backlog.due / net if net > 0 else seconds if pace.arrived >= backlog.due else None
    # Work that is waiting its turn has no pace of its own.
    has_pace = trend and (seconds is not None or (pace.finished if pace else trend.is_growing))
    clearing, evidence = _clearing(backlog, pace, seconds, changed) if has_pace else ("", {})
    return Outlook(changed, f" {reason}" * bool(reason), clearing, seconds, {"changed": changed, **evidence})


def _steady_pace(backlog: QueueBacklog, snapshot: Snapshot, trend: Trend | None) -> Period | None:
    """The trend's recent period or, in a slow queue, as much more of the backlog's life as holds a few runs."""
    if trend is None or trend.recent is None or trend.recent.finished >= _FEWEST_FINISHED:
        return trend.recent if trend else None
    periods, pace = snapshot[Traffic].by_queue[backlog.queue].periods, trend.recent
    for period in reversed(periods[:-RECENT_PERIODS]):
        if pace.finished < _FEWEST_FINISHED and period.start >= backlog.oldest_due_at:
            pace = joined([period, pace])
    return pace


def _what_moved(
    backlog: QueueBacklog, snapshot: Snapshot, trend: Trend | None, pace: Period | None, use: SlotUse | None
) -> tuple[Change, str]:
    """A queue's load on its slots is arrivals times run time over slots. This gives the one that moved most."""
    usual, before = usual_for(snapshot, backlog.queue), trend.before if trend else None
    rate, run, mean_run, most, then = None, None, None, 0, "usually"
    if usual and usual.arrivals_per_hour is not None and (usual.days or not before):
        rate = max(usual.arrivals_per_hour, usual.mean_arrivals_per_hour) / HOUR
        run, mean_run, most = usual.run, usual.mean_run, usual.most_at_once
    elif before:
        rate, then = before.arrived / before.seconds, "before that"
        run = mean_run = before.busy_seconds and before.busy_seconds / before.finished
    elif usual:
        run, mean_run = usual.run, usual.mean_run
    changes = []
    if rate and backlog.due >= _FEWEST_FINISHED / 2:
        # A load that came at once has left no trace in the latest arrivals.
        waited = max((snapshot.now - backlog.oldest_due_at).total_seconds(), pace.seconds if pace else 1)
        arrivals = max(pace.arrived / pace.seconds if pace else 0, backlog.due / waited)
        is_batch = (
            usual is not None
            and usual.days > 0
            and backlog.due <= BEYOND_THE_USUAL * usual.most_arrivals_per_hour
            and usual.has_daily_silence
        )
        rose = f"Arrivals rose to {prose.rate(arrivals)}, {then} {prose.rate(rate)}."
        if pace and 2 * pace.arrived / pace.seconds < arrivals:
            rose = f"They came in a burst that is over; {then} {prose.rate(rate)} arrive."
        changes += [] if is_batch and not (pace and pace.arrived) else [(arrivals / rate, Change.ARRIVALS, rose)]
    if use is None:
        return _largest(changes)
    if use.is_idle:
        idle = (
            f"Its workers idle between polls: a job takes {prose.run_time(use.run)}, but only one starts every "
            f"{prose.run_time(use.seconds / use.finished)}."
        )
        factor, _, rose = max(changes, default=(0, "", ""))
        return Change.POLLING, f"{idle} {rose}" if factor >= 2 * _REAL_CHANGE else idle
    if run and mean_run:
        slower = f"A job now takes {prose.run_time(use.run)}, {then} {prose.run_time(run)}."
        changes.append((min(use.run / run, use.mean_run / mean_run), Change.RUN_TIME, slower))
    if rate and mean_run:
        fewer = f"Fewer jobs run at once: {prose.figure(use.busy_slots)}, {then} {prose.figure(rate * mean_run)}."
        changes.append((rate * mean_run / max(use.busy_slots, 0.001), Change.CONCURRENCY, fewer))
    # A queue that is behind fills every slot that it has.
    if use.most_at_once and most >= 2 * use.most_at_once:
        fewer = f"Fewer jobs run at once: {use.most_at_once:,}, usually up to {most:,}."
        changes.append((most / use.most_at_once, Change.CONCURRENCY, fewer))
    return _largest(changes)


def _largest(changes: Sequence[tuple[float, Change, str]]) -> tuple[Change, str]:
    factor, changed, reason = max(changes, default=(0.0, Change.UNKNOWN, ""))
    return (changed, reason) if factor >= _REAL_CHANGE else (Change.UNKNOWN, "")


def _clearing(
    backlog: QueueBacklog, pace: Period | None, seconds: float | None, changed: Change
) -> tuple[str, dict[str, object]]:
    when = "never clears" if seconds is None else f"clears in about {prose.duration(seconds)}"
    evidence: dict[str, object] = {} if seconds is None else {"secondsToDrain": round(seconds)}
    if not pace or not pace.finished or (seconds is not None and seconds <= HOUR):
        return f" At this pace it {when}.", evidence
    needed = pace.arrived / pace.seconds + backlog.due / HOUR
    times, capacity = needed / (pace.finished / pace.seconds), prose.rate(needed)
    if pace.busy_seconds and changed not in (Change.POLLING, Change.KEYS):
        slots = math.ceil(needed * pace.busy_seconds / pace.finished)
        capacity += f", {slots:,} at once" * (slots > 1)
    return (
        f" At this pace it {when}. To clear in an hour, it needs {prose.figure(times)} times the pace ({capacity}).",
        evidence | {"perMinuteToClearInAnHour": round(60 * needed, 1)},
    )
