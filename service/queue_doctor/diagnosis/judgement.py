"""Runs the rules over one snapshot."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

from queue_doctor.diagnosis.sources import Source
from queue_doctor.model.maintenance import LibraryWarnings
from queue_doctor.model.queues import queues_missing_from
from queue_doctor.model.snapshot import Cause, Snapshot, Unavailable
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import BlindSpot, Problem, Severity
from queue_doctor.rules import RULES
from queue_doctor.settings.config_file import Silence
from queue_doctor.settings.variables import Settings

logger = logging.getLogger(__name__)

_SAME_EPISODE = timedelta(minutes=30)


@dataclass(frozen=True)
class SourcedProblem:
    """A fault, with the rule that found it and the source that has it."""

    rule: str
    source: Source
    problem: Problem
    silence: Silence | None = None
    cause_id: str | None = None
    story: str | None = None

    @cached_property
    def id(self) -> str:
        subject = json.dumps([self.source.name, *self.problem.subject])
        return f"{self.rule}-{hashlib.sha256(subject.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class RuleResults:
    source: Source
    snapshot: Snapshot
    problems: Sequence[SourcedProblem]
    not_run: Mapping[str, Unavailable]
    blind_spots: Sequence[tuple[str, BlindSpot]]


def judge(source: Source, snapshot: Snapshot, tuning: Tuning, settings: Settings) -> RuleResults:
    def with_source(rule: str, problem: Problem) -> SourcedProblem:
        silences = settings.config.silences
        covering = (each for each in silences if each.covers(rule, source.name, problem.queues, snapshot.now))
        silence = max(covering, key=lambda silence: silence.until, default=None)
        return SourcedProblem(rule, source, _with_library_warnings(rule, _eased(problem), snapshot), silence)

    problems: list[SourcedProblem] = []
    not_run: dict[str, Unavailable] = {}
    blind_spots: list[tuple[str, BlindSpot]] = []
    for rule in RULES:
        if rule.name in settings.disabled_rules:
            not_run[rule.name] = Unavailable(Cause.DISABLED, "Turned off by QUEUE_DOCTOR_DISABLED_RULES.")
        elif obstacle := rule.obstacle(snapshot):
            not_run[rule.name] = obstacle
        else:
            try:
                results = list(rule.check(snapshot, tuning))
            except Exception as error:
                # The other rules still have something to say.
                logger.exception("Rule %s failed", rule.name)
                reason = f"The rule hit a bug in queue-doctor ({type(error).__name__}). Its log has the details."
                not_run[rule.name] = Unavailable(Cause.FAILED, reason)
                continue
            # A queue that is missing from a section is not an empty one.
            unseen = queues_missing_from(snapshot, *rule.needs)
            problems += [
                with_source(rule.name, result)
                for result in results
                if isinstance(result, Problem) and not (result.queues and unseen.keys() >= {*result.queues})
            ]
            if not rule.is_served_by(()):
                in_part = queues_missing_from(snapshot, *rule.uses)
                unseen = {queue: gap for queue, gap in in_part.items() if gap.is_failure} | unseen
            results += [BlindSpot(queue, gap.cause, gap.reason, gap.is_optional) for queue, gap in unseen.items()]
            blind_spots += [(rule.name, result) for result in results if isinstance(result, BlindSpot)]
    return RuleResults(source, snapshot, _without_repeats(problems), not_run, blind_spots)


def _without_repeats(problems: Sequence[SourcedProblem]) -> list[SourcedProblem]:
    """One fault is one finding, so a sign that is off is left out where a rule has said why."""
    yields_to, warned = {rule.name: rule.yields_to for rule in RULES}, defaultdict(list)
    for sourced in problems:
        for queue in sourced.problem.queues if sourced.problem.severity is not Severity.INFO else ():
            warned[sourced.rule, queue].append(sourced.problem)

    def is_explained(sourced: SourcedProblem, queue: str) -> bool:
        others = (other for rule in yields_to[sourced.rule] for other in warned[rule, queue])
        return any(other.ongoing or _ends_with(other, sourced.problem) for other in others)

    return [
        each
        for each in problems
        if not (each.problem.queues and all(is_explained(each, queue) for queue in each.problem.queues))
    ]


def _ends_with(cause: Problem, sign: Problem) -> bool:
    """Whether a sign has not outlasted a fault that has ended."""
    return bool(cause.last_sign_at and sign.last_sign_at and sign.last_sign_at <= cause.last_sign_at + _SAME_EPISODE)


def _eased(problem: Problem) -> Problem:
    """A fault that has stopped happening wakes nobody. Where work is still being lost, a symptom says so."""
    is_over = not problem.ongoing and problem.severity is Severity.CRITICAL
    eased = replace(problem, parts=[*map(_eased, problem.parts)]) if problem.parts else problem
    return replace(eased, severity=Severity.WARNING) if is_over else eased


def _with_library_warnings(rule: str, problem: Problem, snapshot: Snapshot) -> Problem:
    """What the queue library said of itself is evidence, and never a finding by itself."""
    stored = snapshot.get(LibraryWarnings)
    bearing = [
        {
            "type": each.type,
            "count": each.count,
            "lastAt": each.last_at,
            **({"queue": each.queue} if each.queue else {}),
        }
        for each in (stored.found if stored else ())
        if rule in each.rules and each.queue in (None, *problem.queues)
    ]
    return replace(problem, evidence={**problem.evidence, "libraryWarnings": bearing}) if bearing else problem
