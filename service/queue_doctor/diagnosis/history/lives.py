"""Says how a finding has changed between two readings: it began, grew worse, eased or ended."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from queue_doctor.db.sql import time_of
from queue_doctor.diagnosis.judgement import SourcedProblem
from queue_doctor.diagnosis.stories import without_private_words
from queue_doctor.model.events import Event, EventKind
from queue_doctor.model.report import error_in
from queue_doctor.model.verdict import Problem, Severity
from queue_doctor.text import prose

_UNWATCHED_SECONDS = 1200
_RANKS: Mapping[str, int] = {severity: severity.rank for severity in Severity}


class Stage(NamedTuple):
    """A finding at one reading, as a whole or in one of its queues."""

    since: float
    severity: str
    worst_severity: str
    ongoing: bool
    last_sign_at: float
    summary: str
    jobs: int | None = None
    wait_seconds: int | None = None
    """These two are the most that it has reached."""
    error: str | None = None
    cause_id: str | None = None


class Life(NamedTuple):
    id: str
    source: str
    rule: str
    seen_at: float
    whole: Stage
    by_queue: Mapping[str, Stage]
    """Each is followed alone, so that a caller who sees one queue learns nothing of how the others fared."""


def life_of(sourced: SourcedProblem, now: datetime, before: Life | None = None) -> Life:
    seen_at = now.timestamp()

    def stage(problem: Problem, earlier: Stage | None) -> Stage:
        since = min((problem.since or now).timestamp(), earlier.since if earlier else seen_at)
        worst = min(problem.severity, earlier.worst_severity if earlier else Severity.INFO, key=_RANKS.__getitem__)
        last_sign_at = max(since, min(problem.last_sign_at or now, now).timestamp())
        shown = without_private_words(problem) if problem.private_words else problem
        now_at = Stage(since, problem.severity, worst, problem.ongoing, last_sign_at, shown.summary)
        wait, last = shown.evidence.get("oldestWaitSeconds"), earlier or now_at
        return now_at._replace(
            jobs=max(problem.jobs_affected, last.jobs or 0) or None,
            wait_seconds=max(wait if isinstance(wait, int) else 0, last.wait_seconds or 0) or None,
            error=error_in(shown.evidence) or last.error,
            cause_id=sourced.cause_id or last.cause_id,
        )

    whole = sourced.problem
    parts = {part.queues[0]: part for part in whole.parts} or dict.fromkeys(whole.queues, whole)
    by_queue = {queue: stage(part, before.by_queue.get(queue) if before else None) for queue, part in parts.items()}
    whole_stage = stage(whole, before.whole if before else None)
    return Life(sourced.id, sourced.source.name, sourced.rule, seen_at, whole_stage, by_queue)


def _with_stage(event: Event, stage: Stage | None) -> Event:
    if stage is None:
        return event
    return replace(event, jobs=stage.jobs, wait_seconds=stage.wait_seconds, error=stage.error, cause_id=stage.cause_id)


def with_toll(event: Event, life: Life) -> Event:
    """The start of a finding that has not ended, with what it has come to since."""
    stage = life.by_queue.get(event.queue or "") if event.is_part else life.whole
    is_its_start = event.kind is EventKind.FINDING_BEGAN and event.at.timestamp() >= life.whole.since - 1
    return _with_stage(event, stage if is_its_start else None)


def events_between(before: Life | None, after: Life | None, now: datetime, ending: str = "ended") -> Iterator[Event]:
    life = after or before
    assert life
    seen_at = before.seen_at if before else now.timestamp()

    def told(earlier: Stage | None, later: Stage | None) -> Iterator[Event]:
        for kind, at, words in _changes(earlier, later, seen_at, now.timestamp(), ending):
            event = Event(time_of(at), life.source, kind, f"{life.rule} {words}", finding_id=life.id)
            yield _with_stage(event, later or earlier)

    earlier, later = before.by_queue if before else {}, after.by_queue if after else {}
    queues = sorted({*earlier, *later})
    whole = told(before.whole if before else None, after.whole if after else None)
    if len(queues) <= 1:
        yield from (replace(event, queue=queues[0] if queues else None) for event in whole)
        return
    changes = list(whole)
    if before and after and not changes and after.whole.severity != Severity.INFO and later.keys() - earlier.keys():
        summary = f"{life.rule} spread ({after.whole.severity}): {after.whole.summary}"
        changes = [Event(now, life.source, EventKind.FINDING_WORSENED, summary, finding_id=life.id)]
    yield from (replace(event, has_parts=True) for event in changes)
    for queue in queues:
        yield from (replace(event, queue=queue, is_part=True) for event in told(earlier.get(queue), later.get(queue)))


def _changes(
    before: Stage | None, after: Stage | None, seen_at: float, now: float, ending: str
) -> Iterator[tuple[EventKind, float, str]]:
    """A note is no incident, so a finding's story begins when it is first a warning."""
    if before and before.worst_severity == Severity.INFO:
        before = None
    when = when_unwatched(seen_at, now)
    if after is None:
        if before:
            yield EventKind.FINDING_ENDED, now, f"{ending}{when}. As last seen: {before.summary}"
    elif before is None:
        if after.severity != Severity.INFO:
            seen = f"As seen at {prose.moment(time_of(now))}"
            yield EventKind.FINDING_BEGAN, after.since, f"began ({after.severity}). {seen}: {after.summary}"
            if not after.ongoing:
                yield EventKind.FINDING_EASED, after.last_sign_at, "stopped happening."
    elif before.ongoing and not after.ongoing:
        yield EventKind.FINDING_EASED, after.last_sign_at, f"stopped happening: {after.summary}"
    elif after.ongoing and not before.ongoing:
        yield EventKind.FINDING_WORSENED, now, f"started again{when} ({after.severity}): {after.summary}"
    elif _RANKS[after.severity] < _RANKS[before.severity]:
        yield EventKind.FINDING_WORSENED, now, f"grew worse{when} ({after.severity}): {after.summary}"
    elif after.ongoing and after.severity != before.severity:
        yield EventKind.FINDING_EASED, now, f"eased{when} ({after.severity}): {after.summary}"


def when_unwatched(seen_at: float, now: float) -> str:
    """Led by a space, or empty. After a long gap between two readings, a change cannot be dated by the second."""
    return f" at some time after {prose.moment(time_of(seen_at))}" if now - seen_at > _UNWATCHED_SECONDS else ""
