"""Ranks an examination's findings, and says how far they can be trusted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from queue_doctor.diagnosis.correlation import correlate
from queue_doctor.diagnosis.doctor import Doctor, Examination
from queue_doctor.diagnosis.findings import to_finding
from queue_doctor.diagnosis.judgement import RuleResults, SourcedProblem
from queue_doctor.diagnosis.stories import by_priority, order_by_cause
from queue_doctor.diagnosis.view import View
from queue_doctor.model.queues import JobCounts, Queues
from queue_doctor.model.report import Finding, Report, Status, Unchecked
from queue_doctor.model.snapshot import Unavailable
from queue_doctor.model.verdict import Severity
from queue_doctor.rules import RULES
from queue_doctor.text import prose

_MOST_BLIND_SPOTS = 10
_NOUNS = {Severity.CRITICAL: "critical finding", Severity.WARNING: "warning", Severity.INFO: "note"}


@dataclass(frozen=True)
class Draft:
    """A report before it is settled how many findings there is room for."""

    frame: Report
    """All but the findings."""
    problems: Sequence[SourcedProblem]
    """Listed or not, in the order of the stories."""
    findings: Sequence[Finding]
    """Up to the limit. The last is the first to give way."""

    def report(self, findings: Sequence[Finding]) -> Report:
        by_id = {finding.id: finding for finding in findings}
        omitted = [sourced for sourced in self.problems if sourced.id not in by_id]
        symptoms = Counter(sourced.cause_id for sourced in omitted)
        listed = [
            by_id[sourced.id].model_copy(update={"symptoms_omitted": symptoms[sourced.id]})
            for sourced in self.problems
            if sourced.id in by_id
        ]
        return self.frame.model_copy(
            update={"findings": listed, "omitted": len(omitted), "left_out": _left_out(omitted) if omitted else None}
        )


def _left_out(problems: Sequence[SourcedProblem]) -> str:
    by_rule = ", ".join(f"{count:,} {rule}" for rule, count in Counter(sourced.rule for sourced in problems).items())
    roots = sum(not sourced.cause_id for sourced in problems)
    return (
        f"Not listed: {prose.plural(roots, 'root cause')} and {prose.plural(len(problems) - roots, 'symptom')} "
        f"({by_rule}). Pass rule, queue, source or a higher limit to see them."
    )


async def draft_report(doctor: Doctor, examination: Examination, view: View, *, rule: str | None, limit: int) -> Draft:
    max_rows = doctor.settings.max_rows
    judgements = examination.judgements
    view.require_queue((judgement.snapshot for judgement in judgements), saw_every_source=not examination.obstacles)
    rules = [each.name for each in RULES if rule in (None, each.name)]
    ordered = order_by_cause((sourced for judgement in judgements for sourced in judgement.problems), view)
    problems = [sourced for sourced in ordered if sourced.rule in rules]
    unchecked = [
        Unchecked(
            rule=name,
            source=obstacle.source,
            cause=Unavailable.because_of(obstacle.error).cause,
            reason=str(obstacle.error),
        )
        for obstacle in examination.obstacles
        for name in rules
    ] + [entry for judgement in judgements for entry in _unchecked(judgement, rules, view) if entry.applies or rule]

    gaps = [gap for judgement in judgements for name, gap in judgement.not_run.items() if name in rules] + [
        Unavailable(spot.cause, spot.reason, spot.is_optional)
        for judgement in judgements
        for name, spot in judgement.blind_spots
        if name in rules and (spot.queue is None or view.shows(spot.queue))
    ]
    failures = [
        *(str(obstacle.error) for obstacle in examination.obstacles),
        *(gap.reason for gap in gaps if gap.is_failure),
        *(reason for judgement in judgements for reason in judgement.snapshot.failed_reads),
    ]
    shown = [sourced for sourced in by_priority(ordered) if sourced.rule in rules][: min(limit, max_rows)]
    logs = await correlate(doctor.logs, shown, doctor.tuning, examination.now, view.scope)
    frame = Report(
        status=_status(problems, complete=not failures),
        complete=not failures,
        summary=" ".join(
            filter(None, [_summary(judgements, problems, view, failures, gaps, rule), doctor.history.store.problem])
        ),
        checked_at=examination.now,
        findings=[],
        omitted=len(problems),
        unchecked=unchecked,
    )
    findings = [to_finding(sourced, view, max_rows, quoted) for sourced, quoted in zip(shown, logs, strict=True)]
    return Draft(frame, problems, findings)


def _status(problems: Sequence[SourcedProblem], *, complete: bool) -> Status:
    heard = {sourced.problem.severity for sourced in problems if not sourced.silence}
    for severity in (Severity.CRITICAL, Severity.WARNING):
        if severity in heard:
            return Status(severity)
    return Status.HEALTHY if complete else Status.UNKNOWN


def _unchecked(judgement: RuleResults, rules: Sequence[str], view: View) -> Iterator[Unchecked]:
    source = judgement.source.name
    for rule in rules:
        if gap := judgement.not_run.get(rule):
            yield Unchecked(rule=rule, source=source, cause=gap.cause, reason=gap.reason, applies=gap.applies)
        spots = [
            spot
            for name, spot in judgement.blind_spots
            if name == rule and (spot.queue is None or view.shows(spot.queue))
        ]
        for spot in spots[:_MOST_BLIND_SPOTS]:
            yield Unchecked(rule=rule, source=source, cause=spot.cause, reason=spot.reason, queue=spot.queue)
        if more := spots[_MOST_BLIND_SPOTS:]:
            reason = f"{len(more):,} more could not be judged. Diagnose one queue to see its own."
            yield Unchecked(rule=rule, source=source, cause=more[0].cause, reason=reason)


def _summary(
    judgements: Sequence[RuleResults],
    problems: Sequence[SourcedProblem],
    view: View,
    failures: Sequence[str],
    gaps: Sequence[Unavailable],
    rule: str | None,
) -> str:
    severities = Counter(sourced.problem.severity for sourced in problems if not sourced.silence)
    found = [prose.plural(severities[severity], noun) for severity, noun in _NOUNS.items() if severities[severity]]
    if silenced := len(problems) - severities.total():
        found.append(prose.plural(silenced, "silenced finding"))
    if failures:
        lead = f"{prose.listing(found)}, but the diagnosis is incomplete." if found else "The diagnosis is incomplete."
        return f"{lead} {failures[0]}"

    queues = [(judgement.snapshot, name) for judgement in judgements for name in view.queues_in(judgement.snapshot)]
    counted = all(each.snapshot.get(Queues) or each.snapshot.get(JobCounts) for each in judgements)
    place = f" in {prose.plural(len(queues), 'queue')}" if counted else ""
    summary = f"{prose.listing(found) if found else 'No findings'}{f' of {rule}' if rule else ''}{place}."
    if symptoms := sum(bool(sourced.cause_id) for sourced in problems if not sourced.silence and not rule):
        summary += f" {symptoms:,} of them {'is a symptom' if symptoms == 1 else 'are symptoms'} of another."
    failed = sum(
        counts.by_queue[name].failed_in_window
        for snapshot, name in queues
        if (counts := snapshot.get(JobCounts)) and name in counts.by_queue
    )
    if failed and not rule and not silenced and _status(problems, complete=True) is Status.HEALTHY:
        summary += f" {prose.plural(failed, 'job')} failed in the window, which no rule counts as a fault."
    if _status(problems, complete=True) is Status.HEALTHY and (blind := sum(gap.applies for gap in gaps)):
        summary += f" {prose.plural(blind, 'check')} could not be made."
    return summary
