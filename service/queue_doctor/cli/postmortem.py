"""Writes a timeline up in Markdown: each incident's start, end, cause and cost, and what was done."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from queue_doctor.cli.markdown import bullets, fenced, inline
from queue_doctor.model.events import EventKind, Timeline, TimelineEvent
from queue_doctor.text import prose

_JUST_BEFORE = timedelta(minutes=30)
_CHANGES = (EventKind.SETTINGS_CHANGED, EventKind.WORKER_CAME, EventKind.WORKER_WENT)
_MOST_CHANGES = 5


@dataclass
class _Fault:
    """One finding from its start to its end, or one stretch in which a sign was off and no finding was made."""

    events: list[TimelineEvent]

    @property
    def first(self) -> TimelineEvent:
        return self.events[0]

    @property
    def name(self) -> str:
        what = self.first.finding_id.rpartition("-")[0] if self.first.finding_id else "an unusual sign"
        queue = next(filter(None, (each.queue for each in self.events)), None)
        return f"{what} in {prose.name(queue or self.first.source)}"

    @property
    def ended_at(self) -> datetime | None:
        return self.events[-1].at if self.events[-1].kind is EventKind.FINDING_ENDED else None

    @property
    def is_open(self) -> bool:
        return bool(self.first.finding_id) and not self.ended_at

    @property
    def cause_id(self) -> str | None:
        return next(filter(None, (each.cause_id for each in self.events)), None)

    @property
    def account(self) -> str:
        """Its fullest summary, without the words that say what became of it."""
        told = [each for each in self.events if ": " in each.summary and each.finding_id]
        return (
            max(reversed(told), key=lambda each: each.jobs or 0).summary.split(": ", 1)[1]
            if told
            else self.first.summary
        )

    @property
    def cost(self) -> str:
        jobs, wait = (max(getattr(each, name) or 0 for each in self.events) for name in ("jobs", "wait_seconds"))
        costs = [f"{prose.plural(jobs, 'job')} at its worst"] * bool(jobs) + [
            f"a wait of up to {prose.duration(wait)}"
        ] * bool(wait)
        return f"{self.name}: {', with '.join(costs)}." if costs else self.account


@dataclass
class _Incident:
    faults: list[_Fault] = field(default_factory=list)

    @property
    def began_at(self) -> datetime:
        findings = [fault for fault in self.faults if fault.first.finding_id]
        return min(fault.first.at for fault in findings or self.faults)

    def end(self, now: datetime) -> datetime:
        findings = [fault for fault in self.faults if fault.first.finding_id]
        # A sign may be dated by the start of its hour.
        ends = (now if fault.is_open else fault.events[-1].at for fault in findings)
        return max(ends, default=self.faults[-1].first.at + timedelta(hours=1))

    def touches(self, event: TimelineEvent) -> bool:
        places = {(each.source, each.queue) for fault in self.faults for each in fault.events}
        return any(
            source == event.source and (None in (queue, event.queue) or queue == event.queue)
            for source, queue in places
        )

    def includes(self, fault: _Fault, now: datetime) -> bool:
        """Faults belong together if one causes the other, or if they are in one queue at one time."""
        if fault.first.at > self.end(now) + _JUST_BEFORE:
            return False
        return any(
            (fault.cause_id and fault.cause_id == own.first.finding_id)
            or (own.cause_id and own.cause_id == fault.first.finding_id)
            or (fault.first.queue and (fault.first.source, fault.first.queue) == (own.first.source, own.first.queue))
            for own in self.faults
        )


def render_postmortem(timeline: Timeline) -> str:
    incidents, now = _incidents(timeline), timeline.checked_at
    since = f"History has been kept since {prose.moment(timeline.watched_since)}." if timeline.watched_since else ""
    found = prose.plural(len(incidents), "incident") if incidents else "No incident"
    blocks = [
        "# Job queues: postmortem",
        f"{found} on record, as of {prose.moment(now)}. {since} For any time that queue-doctor was not watching, "
        "only what the queues' tables still show is known.",
    ]
    if gaps := [*(each.reason for each in timeline.unchecked), *filter(None, [timeline.left_out])]:
        blocks += ["**This account is incomplete.**", bullets(gaps)]
    for number, incident in enumerate(incidents, 1):
        blocks += _written_up(number, incident, timeline.events, now)
    if timeline.events:
        blocks += ["## Timeline", bullets([_told(each) for each in timeline.events])]
    return "\n\n".join(blocks)


def _told(event: TimelineEvent) -> str:
    return f"{prose.moment(event.at)}, {prose.name(event.queue or event.source)}: {event.summary}"


def _incidents(timeline: Timeline) -> list[_Incident]:
    lives: dict[object, list[_Fault]] = defaultdict(list)
    for place, event in enumerate(timeline.events):
        if event.finding_id or event.kind is EventKind.SIGN_CHANGED:
            own = lives[event.finding_id or place]
            own += [_Fault([])] * (not own or own[-1].ended_at is not None)
            own[-1].events.append(event)
    incidents: list[_Incident] = []
    for fault in sorted((fault for own in lives.values() for fault in own), key=lambda fault: fault.first.at):
        joined = [each for each in incidents if each.includes(fault, timeline.checked_at)]
        faults = [*(own for each in joined for own in each.faults), fault]
        incidents = [*(each for each in incidents if each not in joined), _Incident(faults)]
    return sorted(incidents, key=lambda each: (not any(fault.first.finding_id for fault in each.faults), each.began_at))


def _written_up(number: int, incident: _Incident, events: Sequence[TimelineEvent], now: datetime) -> Iterator[str]:
    faults, began, end = incident.faults, incident.began_at, incident.end(now)
    findings = [fault for fault in faults if fault.first.finding_id]
    roots = [fault for fault in findings if not fault.cause_id]
    yield f"## {number}. {inline((roots or faults)[0].name)}"
    first = min(findings or faults, key=lambda fault: fault.first.at).first
    is_cut = first.finding_id and first.kind is not EventKind.FINDING_BEGAN
    yield f"**Began:** {'before this timeline starts. It is first on record at ' * bool(is_cut)}{prose.moment(began)}."
    if any(fault.is_open for fault in faults):
        eased = [fault.events[-1] for fault in faults if fault.is_open]
        has_stopped = all("stopped happening" in each.summary.partition(":")[0] for each in eased)
        stopped = f"it stopped happening at {prose.moment(max(each.at for each in eased))}, but is not cleared up."
        yield f"**Ended:** {stopped if has_stopped else f'not yet, after {prose.duration(now - began)}.'}"
    elif findings:
        is_vague = any("at some time after" in fault.events[-1].summary.partition(". ")[0] for fault in findings)
        by, at_most = ("by ", "at most ") if is_vague else ("", "")
        yield f"**Ended:** {by}{prose.moment(end)}, after {at_most}{prose.duration(end - began)}."
    else:
        yield "**Ended:** no finding followed it. The cost gives what the tables show of its length."
    yield "**Cause**"
    if not roots:
        yield "None was diagnosed at the time."
    for fault in roots:
        symptoms = [each.name for each in findings if each.cause_id] if fault is roots[0] and not roots[1:] else []
        yield inline(fault.account + (f" It led to {prose.listing(symptoms)}." if symptoms else ""))
        yield from (fenced(error) for error in [*filter(None, (each.error for each in fault.events))][:1])
    near = [each for each in events if incident.touches(each) and began - _JUST_BEFORE <= each.at <= end + _JUST_BEFORE]
    if changes := [each for each in near if each.kind in _CHANGES and each.at <= began + timedelta(minutes=1)]:
        yield "Just before it, which may be chance:"
        yield bullets([_told(each) for each in changes[-_MOST_CHANGES:]])
    yield "**Cost**"
    yield bullets([fault.cost for fault in faults])
    yield "**What was done**"
    done = [each for each in near if each.at >= began and each.kind in (EventKind.ACTION, EventKind.SETTINGS_CHANGED)]
    yield (
        bullets([_told(each) for each in done]) if done else "Nothing through queue-doctor. Add what was done by hand."
    )
