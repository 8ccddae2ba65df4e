"""Turns an examination into samples."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from queue_doctor.diagnosis.causes import effects_of
from queue_doctor.diagnosis.doctor import Examination
from queue_doctor.diagnosis.judgement import RuleResults, SourcedProblem
from queue_doctor.diagnosis.stories import order_by_cause
from queue_doctor.diagnosis.view import View
from queue_doctor.metrics import catalog
from queue_doctor.model.queues import Counts, JobCounts, queues_missing_from
from queue_doctor.model.server import VITAL_SIGNS
from queue_doctor.model.snapshot import Cause, Unavailable
from queue_doctor.model.verdict import Severity
from queue_doctor.rules import RULES
from queue_doctor.rules.shared.usual import usual_for
from queue_doctor.signs.now import present_signs, usual_signs

_STATES = ("waiting", "deferred", "blocked", "retrying", "active", "failed")
_COMPARE_VITAL_SIGNS = {
    rule.name for rule in RULES for kind in rule.needs if kind in VITAL_SIGNS and kind.is_remembered
}


class Sample(NamedTuple):
    metric: catalog.Metric
    labels: tuple[str, ...]
    value: float


def is_whole(judgement: RuleResults) -> bool:
    gaps = (*judgement.not_run.values(), *queues_missing_from(judgement.snapshot, JobCounts).values())
    return not judgement.snapshot.failed_reads and not any(gap.is_failure for gap in gaps)


def samples_of(examination: Examination) -> Iterator[Sample]:
    for obstacle, rule in product(examination.obstacles, RULES):
        cause = Unavailable.because_of(obstacle.error).cause
        yield Sample(catalog.RULE_UNCHECKED, (obstacle.source or "", rule.name, cause), 1)
    told = order_by_cause((sourced for each in examination.judgements for sourced in each.problems), View())
    problems = sorted(
        (sourced for sourced in told if not sourced.silence), key=lambda sourced: sourced.cause_id is not None
    )
    doubted = {each.source.name for each in examination.judgements if not is_whole(each) or _unsure_rules(each)}
    # A cause is as severe as its worst symptom, and a symptom that could not be read may be critical.
    understated = {
        (sourced.source.name, sourced.rule)
        for sourced in problems
        if effects_of(sourced)
        and sourced.problem.severity is not Severity.CRITICAL
        and (sourced.source.name in doubted or (sourced.problem.is_of_database and (doubted or examination.obstacles)))
    }
    # Some of PostgreSQL's own faults become critical only by comparison with an earlier reading.
    first_readings = {each.source.name for each in examination.judgements if each.snapshot.earlier is None}
    understated |= {
        (sourced.source.name, sourced.rule)
        for sourced in problems
        if sourced.rule in _COMPARE_VITAL_SIGNS
        and sourced.problem.severity is Severity.WARNING
        and sourced.source.name in first_readings
    }
    for judgement in examination.judgements:
        yield from _rule_samples(judgement, problems, understated)
    yield from _finding_samples(problems)
    yield from _queue_samples(examination.judgements)


def _unsure_rules(judgement: RuleResults) -> set[str]:
    """The rules that ran, but may have missed a fault for want of a read."""
    snapshot = judgement.snapshot
    failed = {
        rule.name
        for rule in RULES
        for gap in map(snapshot.gap, rule.uses)
        if gap and (gap.is_failure or gap.cause is Cause.FAILED)
    }
    return failed | {
        rule
        for rule, spot in judgement.blind_spots
        if spot.cause is Cause.FAILED
        or (spot.cause is Cause.DENIED and not spot.is_optional)
        or (spot.cause is Cause.PENDING and snapshot.earlier is None)
    }


def _rule_samples(
    judgement: RuleResults, problems: Sequence[SourcedProblem], understated: Collection[tuple[str, str]]
) -> Iterator[Sample]:
    source, unsure = judgement.source.name, _unsure_rules(judgement)
    found = Counter(
        (sourced.rule, sourced.problem.severity) for sourced in problems if sourced.source is judgement.source
    )
    for rule in RULES:
        gap = judgement.not_run.get(rule.name)
        causes = {gap.cause} if gap else {spot.cause for name, spot in judgement.blind_spots if name == rule.name}
        yield from (Sample(catalog.RULE_UNCHECKED, (source, rule.name, cause), 1) for cause in causes)
        # Any count resolves the rule's pages, so it takes a rule that ran on everything that its verdict rests on.
        is_unsure = gap or Cause.DENIED in causes or rule.name in unsure or (source, rule.name) in understated
        if judgement.source.removed_at or not is_unsure:
            for severity in Severity:
                yield Sample(catalog.FINDINGS, (source, rule.name, severity), found[rule.name, severity])


def _finding_samples(problems: Sequence[SourcedProblem]) -> Iterator[Sample]:
    def labels(sourced: SourcedProblem) -> tuple[str, ...]:
        problem = sourced.problem
        queue = problem.queues[0] if len(problem.queues) == 1 else ""
        is_root = sourced.cause_id is None
        return (
            sourced.source.name,
            sourced.rule,
            problem.severity,
            queue,
            str(is_root).lower(),
            str(problem.ongoing).lower(),
        )

    info = [Sample(catalog.FINDING_INFO, each, 1) for each in dict.fromkeys(map(labels, problems))]
    yield from _bounded(catalog.FINDING_INFO, info, catalog.MOST_FINDINGS)
    per_queue = Counter(
        (sourced.source.name, queue, sourced.problem.severity)
        for sourced in problems
        for queue in sourced.problem.queues
    )
    counts = [Sample(catalog.QUEUE_FINDINGS, *item) for item in per_queue.items()]
    yield from _bounded(catalog.QUEUE_FINDINGS, counts, catalog.MOST_QUEUES)


def _queue_samples(judgements: Sequence[RuleResults]) -> Iterator[Sample]:
    queues = [
        (judgement.source.name, name, counts.by_queue.get(name, Counts()), judgement.snapshot, counts.unknown)
        for judgement in judgements
        if (counts := judgement.snapshot.get(JobCounts)) and judgement.snapshot.is_current
        for name in sorted(
            {*View().queues_in(judgement.snapshot)} - {*queues_missing_from(judgement.snapshot, JobCounts)}
        )
    ]
    queues.sort(key=lambda queue: -sum(getattr(queue[2], state) for state in _STATES))
    jobs, waits = [], []
    for source, name, counted, snapshot, unknown in queues:
        known = (state for state in _STATES if state not in unknown)
        jobs += [Sample(catalog.QUEUE_JOBS, (source, name, state), getattr(counted, state)) for state in known]
        wait = (snapshot.now - (counted.oldest_due_at or snapshot.now)).total_seconds()
        waits.append(Sample(catalog.QUEUE_OLDEST_WAIT, (source, name), max(0, round(wait))))
    yield from _bounded(catalog.QUEUE_JOBS, jobs, catalog.MOST_QUEUES * len(_STATES))
    yield from _bounded(catalog.QUEUE_OLDEST_WAIT, waits, catalog.MOST_QUEUES)
    for source, name, _, snapshot, _ in queues[: catalog.MOST_QUEUES]:
        usual = usual_for(snapshot, name)
        for reading, signs in (
            ("now", present_signs(snapshot, name)),
            ("usual", usual_signs(usual) if usual else None),
        ):
            for sign, metric in catalog.SIGNS.items():
                if (value := getattr(signs, sign, None)) is not None:
                    yield Sample(metric, (source, name, reading), round(value, 4))


def _bounded(metric: catalog.Metric, samples: Sequence[Sample], most: int) -> Iterator[Sample]:
    yield from samples[:most]
    yield Sample(catalog.SERIES_OMITTED, (metric.name,), max(0, len(samples) - most))
