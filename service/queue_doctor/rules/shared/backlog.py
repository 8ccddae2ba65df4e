"""Says why the due work of one queue, or of one consumer group, is waiting."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property

from queue_doctor.model.backlog import Backlogs, Hold, QueueBacklog
from queue_doctor.model.keys import HeldKey
from queue_doctor.model.maintenance import LogRetention
from queue_doctor.model.queues import ActiveCohort, ActiveJobs
from queue_doctor.model.runs import Runs
from queue_doctor.model.slices import DueJobs
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.usual import HOUR, moment_of
from queue_doctor.model.verdict import Severity
from queue_doctor.rules.shared.crowding import find_crowding
from queue_doctor.rules.shared.keys import find_blocked_keys, is_certain
from queue_doctor.rules.shared.outlook import Change, Outlook, outlook_of
from queue_doctor.rules.shared.pace import has_moved_on, trend_of, was_just_resumed
from queue_doctor.rules.shared.slots import SlotUse, end_of_stop, slot_use
from queue_doctor.rules.shared.stuck import find_stuck
from queue_doctor.rules.shared.usual import BEYOND_THE_USUAL, NO_USUAL, find_long_runs, usual_for
from queue_doctor.signs.now import finished_since
from queue_doctor.signs.usual import may_be_the_weekend
from queue_doctor.text import prose

LONG = 4
"""In multiples of `notDrainingAfterSeconds`: when a stop is critical, and when a moving queue counts as behind."""
_HOURS_OF_WORK = 8
"""In the same multiples: when a wait with no usual and no known reason is a warning."""
_SOON = 2
_FEW = 10
_FORGOTTEN_PAUSE_SECONDS = 86_400
_ABANDONED_SECONDS = 7 * 86_400
_IF_UNWANTED = "Nothing needs doing, unless this wait has never been intended."
_SAME_MOMENT = timedelta(minutes=1)


class Kind(StrEnum):
    NO_CONSUMER = "no_consumer"
    STOPPED = "stopped"
    BLOCKED = "blocked"
    OVERLOADED = "overloaded"
    BEHIND = "behind"
    RECOVERING = "recovering"
    USUAL = "usual"
    PAUSED = "paused"
    RATE_LIMITED = "rate_limited"
    AT_CONCURRENCY = "at_concurrency"


@dataclass(frozen=True)
class BacklogState:
    kind: Kind
    severity: Severity
    state: str
    explanation: str
    first_step: str
    outlook: Outlook | None = None
    """For a queue that is moving."""
    may_be_stopped: bool = False

    @property
    def is_stop(self) -> bool:
        return self.kind in (Kind.NO_CONSUMER, Kind.STOPPED)


def label(backlog: QueueBacklog) -> str:
    return prose.name(backlog.queue) + (f' (group "{prose.name(backlog.group)}")' if backlog.group else "")


def waits_in_words(backlog: QueueBacklog, now: datetime, usual: float | None) -> str:
    usually = (
        "" if usual is None else f", usually up to {prose.duration(max(1, usual))}{' by this time' * (usual >= HOUR)}"
    )
    return f"{backlog.due:,} due, the oldest for {prose.duration(now - backlog.oldest_due_at)}{usually}."


def stopped_at(backlog: QueueBacklog) -> datetime:
    """The first moment at which work was due and none was being taken."""
    return max(backlog.oldest_due_at, backlog.last_taken_at or backlog.oldest_due_at)


class BacklogReader:
    def __init__(self, snapshot: Snapshot, tuning: Tuning) -> None:
        self._snapshot, self._tuning, self._now = snapshot, tuning, snapshot.now
        active = snapshot.get(ActiveJobs)
        self._stuck = find_stuck(snapshot, tuning) if active else {}
        self._active: dict[str, int] = {}
        for cohort in active.cohorts if active else ():
            self._active[cohort.queue] = self._active.get(cohort.queue, 0) + cohort.count
        self._blocked = find_blocked_keys(snapshot, tuning)

    @cached_property
    def anything_runs(self) -> bool:
        alive = (self._active[queue] - _jobs(self._stuck.get(queue, ())) for queue in self._active)
        return any(alive) or any(map(self.running, self._snapshot[Backlogs].entries))

    def running(self, backlog: QueueBacklog) -> int:
        stuck = _jobs(self._stuck.get(backlog.queue, ()))
        return min(backlog.running, self._active[backlog.queue] - stuck) if stuck else backlog.running

    def is_moving(self, backlog: QueueBacklog) -> bool:
        idle = self._idle_seconds(backlog)
        was_just_served = idle is not None and idle <= self._patience(backlog)
        return (
            self.running(backlog) > 0
            or was_just_served
            or has_moved_on(backlog, self._snapshot)
            or self._is_between_polls(backlog)
        )

    def _slot_use(self, backlog: QueueBacklog) -> SlotUse | None:
        backlogs = self._snapshot[Backlogs]
        # Its slots would seem idle while they serve the other queues.
        if backlogs.shares_workers and any(each.running and each.queue != backlog.queue for each in backlogs.entries):
            return None
        return slot_use(backlog, self._snapshot, self._patience(backlog))

    def _is_between_polls(self, backlog: QueueBacklog) -> bool:
        """Whether its workers have rested as long before, again and again, while this work was due."""
        use, idle = self._slot_use(backlog), self._idle_seconds(backlog)
        return bool(use and idle and use.is_idle and idle <= BEYOND_THE_USUAL * sorted(use.idle_gaps)[-2])

    def _is_slower_than_usual(self, backlog: QueueBacklog) -> bool:
        """Whether its workers get through less than half of what they usually do at this time."""
        usual, use = usual_for(self._snapshot, backlog.queue), self._slot_use(backlog)
        if not usual or not use or use.seconds < self._patience(backlog):
            return False
        return 2 * HOUR * use.finished / use.seconds < usual.completed_per_hour and self.outlook(backlog).blames_workers

    def seems_abandoned(self, backlog: QueueBacklog) -> bool:
        """Whether a group has left its work for a week, which an outage seldom lasts, while another reads on."""
        if not backlog.group or (self._idle_seconds(backlog) or 0) < _ABANDONED_SECONDS or self.is_moving(backlog):
            return False
        logs = self._snapshot.get(LogRetention)
        log = next((log for log in logs.logs if log.queue == backlog.queue), None) if logs else None
        if not log:
            return False
        # No wait can grow beyond the retention.
        limit = min(_ABANDONED_SECONDS, log.keep_any_seconds / 2) if log.keep_any_seconds else _ABANDONED_SECONDS
        behind = [
            each
            for each in self._snapshot[Backlogs].of_queue(backlog.queue)
            if each.group and (self._now - each.oldest_due_at).total_seconds() >= limit
        ]
        return backlog in behind and len(behind) < log.groups

    def last_worker_died(self, backlog: QueueBacklog) -> bool:
        """Whether nothing has been taken since the last sign of life from the worker of its stuck jobs."""
        signs = (
            cohort.lease_ends_at or cohort.last_heartbeat_at or cohort.last_started_at
            for cohort in self._stuck.get(backlog.queue, ())
        )
        return any(sign and sign + _SAME_MOMENT >= (backlog.last_taken_at or sign) for sign in signs)

    def usual_wait(self, backlog: QueueBacklog) -> float | None:
        usual = usual_for(self._snapshot, backlog.queue)
        if usual is None or backlog.group:
            return None
        if usual.days or self.is_usual(backlog):
            return usual.longest_delay
        # A short record of long waits may be of nothing but this backlog.
        return usual.wait if LONG * usual.wait < (self._now - backlog.oldest_due_at).total_seconds() else None

    def is_usual(self, backlog: QueueBacklog) -> bool:
        """Whether the queue often waits as long and, if nothing is being taken, is often left alone as long."""
        usual, thresholds = usual_for(self._snapshot, backlog.queue), self._tuning.for_queue(backlog.queue)
        if usual is None or backlog.group or thresholds.is_set("not_draining_after_seconds"):
            return False
        waited, stopped = ((self._now - at).total_seconds() for at in (backlog.oldest_due_at, stopped_at(backlog)))
        if self.is_moving(backlog):
            is_as_long = waited <= BEYOND_THE_USUAL * usual.longest_delay
            arrivals = max(usual.most_arrivals_per_hour, (usual.arrivals_per_hour or 0) * waited / HOUR)
            is_as_deep = usual.arrivals_per_hour is None or backlog.due <= thresholds.unusual_factor * arrivals
            return is_as_long and is_as_deep and not self._is_slower_than_usual(backlog)
        return stopped <= BEYOND_THE_USUAL * usual.longest_stop and (
            usual.days > 0 or waited - stopped <= self._patience(backlog)
        )

    def outlook(self, backlog: QueueBacklog) -> Outlook:
        running = replace(backlog, running=self.running(backlog))
        return outlook_of(
            running,
            self._snapshot,
            trend_of(running, self._snapshot),
            self._slot_use(running),
            long_runs=self._long_runs[backlog.queue],
            is_crowded=backlog.queue in self._crowded,
        )

    @cached_property
    def _long_runs(self) -> Counter[str]:
        found = find_long_runs(self._snapshot, self._tuning)
        return sum((Counter({each.running.queue: each.count}) for each in found), Counter())

    @cached_property
    def _crowded(self) -> set[str]:
        found = list(find_crowding(self._snapshot, self._tuning))
        return {each.queue for each in found if each.task} | {
            other.task for each in found if not each.task for other in each.held_up
        }

    def read(self, backlog: QueueBacklog) -> BacklogState | None:
        waited, patience = (self._now - backlog.oldest_due_at).total_seconds(), self._patience(backlog)
        if held := self._held(backlog, waited, patience):
            return held
        if waited > patience and _explain_all(self._blocked.get(backlog.queue, ()), backlog):
            why = "Its due jobs wait behind a key that is blocked, so more workers would not help."
            is_sure = any(map(is_certain, self._blocked[backlog.queue]))
            severity = Severity.CRITICAL if is_sure and waited >= LONG * patience else Severity.WARNING
            return BacklogState(
                Kind.BLOCKED, severity, "is not draining", why, "Free the key: see its blocked-key finding."
            )
        if waited <= patience:
            return None
        if self.is_usual(backlog):
            why = "It has waited as long at this time on earlier days, or does so every day or two."
            usual = BacklogState(Kind.USUAL, Severity.INFO, "is waiting, as it usually does", why, _IF_UNWANTED)
            return usual if waited > LONG * patience else None
        if self.is_moving(backlog):
            return self._behind(backlog, waited, patience)
        if self._snapshot[Backlogs].shares_workers and self.anything_runs and not backlog.is_passed_over:
            why = "None of its jobs is running, but others are, and the workers may have no free slot for it."
            step = "Check that a worker has this task, and how long the running jobs will take."
            if waited <= LONG * patience:
                return BacklogState(Kind.BEHIND, Severity.INFO, "is waiting", why, step, may_be_stopped=True)
        return None if was_just_resumed(backlog, self._snapshot) else self._stopped(backlog, waited, patience)

    def _patience(self, backlog: QueueBacklog) -> float:
        return self._tuning.for_queue(backlog.queue).not_draining_after_seconds

    def _idle_seconds(self, backlog: QueueBacklog) -> float | None:
        taken_at = backlog.taken_no_later_than or backlog.last_taken_at
        return (self._now - taken_at).total_seconds() if taken_at and backlog.last_taken_at else None

    def _held(self, backlog: QueueBacklog, waited: float, patience: float) -> BacklogState | None:
        if backlog.hold is Hold.PAUSED:
            held_for = (
                self._now - max(backlog.held_since or backlog.oldest_due_at, backlog.oldest_due_at)
            ).total_seconds()
            severity = Severity.WARNING if held_for > _FORGOTTEN_PAUSE_SECONDS else Severity.INFO
            why = "Someone paused it, and sending to it still succeeds."
            step = "Find out who paused it, and whether the reason stands."
            return BacklogState(Kind.PAUSED, severity, "is paused", why, step)
        if backlog.hold is Hold.RATE_LIMITED:
            left = (backlog.held_until - self._now).total_seconds() if backlog.held_until else 0
            if max(left, waited) > min(patience, 60):
                why = f"Workers are waiting for its rate limit, which frees up in {prose.duration(left)}."
                step = "Check that the limit is still wanted."
                return BacklogState(Kind.RATE_LIMITED, Severity.INFO, "is rate limited", why, step)
        if backlog.hold is Hold.AT_CONCURRENCY and self.running(backlog) and waited > patience:
            why = "As many jobs are running as its concurrency limit allows."
            step = "Check that the running jobs make progress."
            return BacklogState(Kind.AT_CONCURRENCY, Severity.INFO, "is at its limit", why, step)
        return None

    def _behind(self, backlog: QueueBacklog, waited: float, patience: float) -> BacklogState | None:
        trend, outlook = trend_of(backlog, self._snapshot), self.outlook(backlog)
        idle, seconds = self._idle_seconds(backlog) or 0, outlook.seconds_to_drain
        is_held_up = idle > patience and self.running(backlog) > 0 and not has_moved_on(backlog, self._snapshot)
        kind, state, why = Kind.BEHIND, "is behind", "Work is being taken, but the oldest has not been reached."
        excuse = self._excuse(backlog, waited, patience)
        if is_held_up:
            why = (
                f"Something is running, but nothing new has been taken for {prose.duration(idle)}. Either every worker "
                "is busy with a long job, or fetches come back empty, as behind a key that is in use."
            )
        elif trend and trend.is_growing:
            kind, state, why = (
                Kind.OVERLOADED,
                "is overloaded",
                "Work is being taken, but it arrives faster than it finishes.",
            )
        elif (
            seconds is not None
            and (ended_at := end_of_stop(backlog, self._snapshot, patience))
            and not self._is_slower_than_usual(backlog)
        ):
            kind, state, excuse = Kind.RECOVERING, "is recovering", "More workers would clear it sooner."
            why = f"It is working off what gathered while nothing was taken, until {prose.moment(moment_of(ended_at))}."
            outlook = replace(
                outlook, changed=Change.UNKNOWN, reason="", evidence={**outlook.evidence, "changed": Change.UNKNOWN}
            )
        usual, thresholds = usual_for(self._snapshot, backlog.queue), self._tuning.for_queue(backlog.queue)
        has_usual = usual is not None and usual.days > 0
        # One job that waits for another to end is no backlog.
        far = max(thresholds.unusual_factor * (self.usual_wait(backlog) or 0), 2 * ((usual and usual.longest_run) or 0))
        is_alarm = not excuse and _has_waited_too_long(
            waited / patience,
            math.inf if seconds is None or is_held_up else seconds / patience,
            is_fault=outlook.blames_workers,
            is_unusual=has_usual and waited >= far,
            delays_new_jobs=bool(trend and trend.recent and trend.recent.arrived),
        )
        if kind is Kind.OVERLOADED and (
            backlog.due >= thresholds.backlog_min_jobs or thresholds.is_set("backlog_min_jobs")
        ):
            # backlog-growing gives the warning, and says why.
            is_alarm, outlook = False, replace(outlook, reason="", clearing="")
        if waited <= LONG * patience and not is_alarm and (kind is not Kind.RECOVERING or backlog.due < _FEW):
            return None
        severity = Severity.WARNING if is_alarm or (backlog.is_ordered and waited > LONG * patience) else Severity.INFO
        if is_alarm and is_held_up and outlook.changed is Change.LONG_JOBS and min(idle, waited) >= LONG * patience:
            severity = Severity.CRITICAL
        remark = excuse or (NO_USUAL if is_alarm and not outlook.blames_workers and not has_usual else "")
        return BacklogState(kind, severity, state, f"{why} {remark}".strip(), "Check that it keeps this pace.", outlook)

    def _excuse(self, backlog: QueueBacklog, waited: float, patience: float) -> str:
        """Why a long wait seems to be planned, if it does."""
        is_held_up = self.running(backlog) and (self._idle_seconds(backlog) or math.inf) > patience
        if is_held_up and self._tuning.for_queue(backlog.queue).is_set(
            "stuck_after_seconds", "heartbeat_missed_multiplier"
        ):
            return "The running jobs are within the limits that have been set for them."
        tasks, runs = self._snapshot.get(DueJobs), self._snapshot.get(Runs)
        due = tasks.by_queue.get(backlog.queue, ()) if tasks else ()
        late = [each for each in due if (self._now - each.oldest_due_at).total_seconds() > patience]
        lately = finished_since(runs.by_queue.get(backlog.queue, ()), self._now.timestamp() - patience) if runs else ()
        waits = [run.waited for run in lately if run.waited is not None]
        is_overtaken = bool(waits) and min(waits) < patience / LONG
        # Low priority means later, and not never.
        if waits and max(waits) < waited / 2 and waited > _HOURS_OF_WORK * patience:
            return ""
        if late and all(each.is_low_priority for each in late):
            return "The jobs that wait have a low priority."
        return "Newer jobs go first, so those that wait seem to have a lower priority." if is_overtaken else ""

    def _what_decided(self, backlog: QueueBacklog) -> str:
        if self._tuning.for_queue(backlog.queue).is_set("not_draining_after_seconds"):
            return " The notDrainingAfterSeconds that has been set decides, whatever is usual."
        return f" {NO_USUAL}" if self.usual_wait(backlog) is None else ""

    def _stopped(self, backlog: QueueBacklog, waited: float, patience: float) -> BacklogState:
        idle = self._idle_seconds(backlog)
        lead = "Only stuck jobs are marked as running" if backlog.queue in self._stuck else "Nothing is running"
        if idle is None:
            why = f"{lead}, and there is no record of anything else having been taken."
            why = why if backlog.queue in self._stuck else why.replace(" else", "")
        else:
            over = "over " if backlog.taken_no_later_than else ""
            why = f"{lead}, and nothing has been taken for {over}{prose.duration(idle)}."
        is_emergency = idle is not None and min(idle, waited) >= LONG * patience
        if self.seems_abandoned(backlog):
            is_emergency, why = False, f"{why} Another group has read on, so this one may have been abandoned."
        usual = usual_for(self._snapshot, backlog.queue)
        if usual and usual.longest_stop > patience and may_be_the_weekend(usual, stopped_at(backlog), self._now):
            is_emergency, why = False, f"{why} Its workers may rest at weekends: there is none on record."
        consumer = {True: " A consumer is connected, so it may be hung.", False: " No consumer is attached.", None: ""}
        return BacklogState(
            Kind.NO_CONSUMER if backlog.has_consumer is False else Kind.STOPPED,
            Severity.CRITICAL if is_emergency else Severity.WARNING,
            "is not draining",
            why + consumer[backlog.has_consumer] + self._what_decided(backlog),
            "Check that a live process consumes exactly this name, and decide whether the old work is still wanted.",
        )


def _has_waited_too_long(
    waited: float, to_clear: float, *, is_fault: bool, is_unusual: bool, delays_new_jobs: bool
) -> bool:
    """For a queue that moves, with its times in multiples of `notDrainingAfterSeconds`. A burst that the workers are
    getting through is given longer than a fault in the workers."""
    if is_fault:
        return to_clear > _SOON or waited > LONG
    if is_unusual:
        return waited > _SOON and (waited + to_clear > _HOURS_OF_WORK or (waited > LONG and delays_new_jobs))
    return waited > _HOURS_OF_WORK and to_clear > LONG


def _jobs(cohorts: Sequence[ActiveCohort]) -> int:
    return sum(cohort.count for cohort in cohorts)


def _explain_all(keys: Sequence[HeldKey], backlog: QueueBacklog) -> bool:
    return any(key.stalls_queue for key in keys) or sum(key.waiting for key in keys) >= backlog.due
