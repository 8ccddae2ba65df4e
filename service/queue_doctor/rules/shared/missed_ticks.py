"""Whether a schedule has fired when it should have, for the rule and for the schedule tools."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import StrEnum

from queue_doctor.model.schedules import Schedule, Schedules
from queue_doctor.schedules import timetable
from queue_doctor.schedules.base import InvalidScheduleError, Timetable, UnjudgeableScheduleError
from queue_doctor.text import prose

FIRING_GRACE = timedelta(minutes=2)
"""A scheduler looks every 30 seconds, and now and then skips a pass."""


class State(StrEnum):
    ON_TIME = "on_time"
    NOT_YET_DUE = "not_yet_due"
    NEVER_FIRED = "never_fired"
    STOPPED_FIRING = "stopped_firing"
    NO_FIRING_ON_RECORD = "no_firing_on_record"
    """Missed, and pruned history leaves open whether it ever fired."""
    FINISHED = "finished"
    INVALID = "invalid"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Punctuality:
    schedule: Schedule
    state: State
    note: str = ""
    last_expected_at: datetime | None = None
    next_expected_at: datetime | None = None
    first_missed_at: datetime | None = None
    """The earliest tick that is known to have been missed."""
    unknown_for_good: bool = False
    """For `unknown`: whether the next tick will leave it just as unknown."""


def scheduler_is_down(schedules: Schedules, now: datetime) -> bool:
    last_pass_at = schedules.last_pass_at
    return schedules.has_scheduler and (last_pass_at is None or now - last_pass_at > FIRING_GRACE)


def judge(schedule: Schedule, schedules: Schedules, now: datetime) -> Punctuality:
    if schedule.is_finished:
        return Punctuality(schedule, State.FINISHED)
    if schedule.why_unknown:
        return Punctuality(schedule, State.UNKNOWN, schedule.why_unknown, unknown_for_good=True)
    if schedule.next_due_at:
        return _judge_by_stored_tick(schedule, schedule.next_due_at, now)
    try:
        ticks = timetable(schedule.kind, schedule.expression, schedule.zone, schedule.past_ticks)
        verdict = _judge(schedule, schedules, ticks, ticks.at_or_before(now - FIRING_GRACE))
        return replace(verdict, last_expected_at=ticks.at_or_before(now), next_expected_at=ticks.after(now))
    except InvalidScheduleError as error:
        return Punctuality(schedule, State.INVALID, f"It cannot run, because {error}.")
    except UnjudgeableScheduleError as error:
        return Punctuality(schedule, State.UNKNOWN, f"It cannot be judged, because {error}.", unknown_for_good=True)


def _judge_by_stored_tick(schedule: Schedule, due: datetime, now: datetime) -> Punctuality:
    if now - due <= FIRING_GRACE:
        return Punctuality(schedule, State.ON_TIME if schedule.has_fired else State.NOT_YET_DUE, next_expected_at=due)
    state = State.STOPPED_FIRING if schedule.has_fired else State.NEVER_FIRED
    return Punctuality(schedule, state, last_expected_at=due, first_missed_at=due)


def _judge(schedule: Schedule, schedules: Schedules, ticks: Timetable, due: datetime | None) -> Punctuality:
    assert schedule.registered_at
    fired_at = schedule.last_fired_at
    has_fired = schedule.has_fired or fired_at is not None
    marks = [_end_of_slot(schedule, mark) for mark in (fired_at, schedule.settled_until) if mark]
    settled = max([schedule.registered_at, *marks])
    if due is None or due <= settled:
        return Punctuality(schedule, State.ON_TIME if has_fired else State.NOT_YET_DUE)

    note = ""
    scheduler_ran_since = schedules.last_pass_at is not None and schedules.last_pass_at >= due
    pruned_until = schedules.history_start if schedules.last_pass_at else None
    if schedule.settled_until is None:
        if pruned_until and due < pruned_until and scheduler_ran_since:
            why = f"Its last tick, at {prose.moment(due)}, is older than the record of firings."
            return Punctuality(schedule, State.UNKNOWN, why)
        if schedule.saved_at and schedule.saved_at > due and schedules.last_pass_at:
            if scheduler_ran_since and not _fired_to_this_timetable(schedule, ticks):
                why = f"It was saved again after the tick at {prose.moment(due)}, perhaps with another timetable."
                return Punctuality(schedule, State.UNKNOWN, why)
            note = "It was saved again since, as every start-up does. If that changed its timetable, this is no miss."
        elif schedule.saved_at and not _fired_to_this_timetable(schedule, ticks):
            settled = max(settled, schedule.saved_at)
        if pruned_until and not fired_at:
            settled = max(settled, pruned_until)

    if has_fired:
        state = State.STOPPED_FIRING
    elif pruned_until and schedule.registered_at < pruned_until and not _unsent_since_registration(schedule):
        state = State.NO_FIRING_ON_RECORD
    else:
        state = State.NEVER_FIRED
    return Punctuality(schedule, state, note, first_missed_at=min(ticks.after(settled) or due, due))


def _end_of_slot(schedule: Schedule, time: datetime) -> datetime:
    return time if schedule.to_the_second else time.replace(second=59, microsecond=0)


def _unsent_since_registration(schedule: Schedule) -> bool:
    settled, registered = schedule.settled_until, schedule.registered_at
    return settled is not None and registered is not None and settled - registered < FIRING_GRACE


def _fired_to_this_timetable(schedule: Schedule, ticks: Timetable) -> bool:
    """Whether its last two firings are neighbouring ticks of the expression that it has now."""
    if not (schedule.last_fired_at and schedule.previous_fired_at):
        return False
    tick: datetime | None = _end_of_slot(schedule, schedule.last_fired_at)
    for fired_at in (schedule.last_fired_at, schedule.previous_fired_at):
        tick = ticks.at_or_before(tick) if tick else None
        if tick is None or abs(fired_at - tick) > FIRING_GRACE:
            return False
        tick = tick.replace(second=0) - timedelta(seconds=1)
    return True
