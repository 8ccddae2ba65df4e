"""Orders the faults that one caller may see into stories: each root cause, with its symptoms under it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from queue_doctor.diagnosis.judgement import SourcedProblem
from queue_doctor.diagnosis.view import View
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.model.verdict import Problem

_WITHHELD = "[withheld]"


def order_by_cause(problems: Iterable[SourcedProblem], view: View) -> list[SourcedProblem]:
    """The most urgent story first. Asking about one queue also brings in what its faults were caused by."""
    permitted = {sourced.id: seen for sourced in problems if (seen := _as_seen(sourced, view.scope))}
    shown = {key: narrowed for key, sourced in permitted.items() if (narrowed := _in_view(sourced, view))}
    for sourced in list(shown.values()):
        while sourced.cause_id in permitted and sourced.cause_id not in shown:
            sourced = shown.setdefault(sourced.cause_id, permitted[sourced.cause_id])
    symptoms: dict[str | None, list[SourcedProblem]] = defaultdict(list)
    for sourced in shown.values():
        cause_id = sourced.cause_id if sourced.cause_id in shown else None
        symptoms[cause_id].append(replace(sourced, cause_id=cause_id))
    stories = [list(_with_symptoms(root, symptoms)) for root in symptoms[None]]
    ordered = [[_as_root(story), *story[1:]] for story in stories]
    return [sourced for story in sorted(ordered, key=lambda story: _urgency(story[0])) for sourced in story]


def _urgency(sourced: SourcedProblem) -> tuple[bool, int, bool, int, str]:
    problem = sourced.problem
    return sourced.silence is not None, problem.severity.rank, not problem.ongoing, -problem.jobs_affected, sourced.id


def _as_seen(sourced: SourcedProblem, scope: QueuePatterns) -> SourcedProblem | None:
    if sourced.problem.queues and not any(map(scope.match, sourced.problem.queues)):
        return replace(sourced, problem=sourced.problem.for_outsiders) if sourced.problem.for_outsiders else None
    if sourced.problem.private_words and not scope.is_everything:
        sourced = replace(sourced, problem=without_private_words(sourced.problem))
    return _narrowed(sourced, View(scope))


def without_private_words(problem: Problem) -> Problem:
    def in_prose(text: str) -> str:
        for word in problem.private_words:
            text = text.replace(f'"{word}"', _WITHHELD)
        return text

    def in_evidence(value: object) -> object:
        if isinstance(value, Mapping):
            return {key: in_evidence(member) for key, member in value.items()}
        if isinstance(value, list):
            return [in_evidence(item) for item in value]
        return _WITHHELD if value in problem.private_words else value

    return replace(
        problem,
        summary=in_prose(problem.summary),
        evidence={key: in_evidence(value) for key, value in problem.evidence.items()},
        hints=replace(problem.hints, clause=in_prose(problem.hints.clause)),
    )


def _in_view(sourced: SourcedProblem, view: View) -> SourcedProblem | None:
    problem = sourced.problem
    is_shown = not problem.queues or problem.hints.reaches_all or any(map(view.shows, problem.queues))
    return _narrowed(sourced, view) if is_shown else None


def _narrowed(sourced: SourcedProblem, view: View) -> SourcedProblem:
    """A fault of several queues, cut down to those in view. Its advice is that of the worst of them."""
    problem = sourced.problem
    parts = [part for part in problem.parts if view.shows(part.queues[0])]
    if not parts:
        return sourced
    if len(parts) == 1:
        narrowed = replace(parts[0], explanation=f"{parts[0].explanation} Other queues have it too.")
        return replace(sourced, problem=replace(narrowed, subject=problem.subject))
    return replace(sourced, problem=_advised_by(problem, parts))


def _advised_by(problem: Problem, parts: Sequence[Problem]) -> Problem:
    worst = parts[0]
    error = {key: value for key, value in worst.evidence.items() if key == "dominantError"}
    return replace(
        problem,
        advice=worst.advice,
        avoid=worst.avoid,
        proof=worst.proof,
        parts=parts,
        evidence={**error, **problem.evidence},
    )


def _with_symptoms(
    sourced: SourcedProblem, symptoms: Mapping[str | None, Sequence[SourcedProblem]]
) -> Iterator[SourcedProblem]:
    yield sourced
    for symptom in sorted(symptoms.get(sourced.id, ()), key=_urgency):
        yield from _with_symptoms(symptom, symptoms)


def _as_root(story: Sequence[SourcedProblem]) -> SourcedProblem:
    """Only a root pages, so it is as severe as the worst thing that it causes."""
    root, by_id = story[0], {sourced.id: sourced for sourced in story}
    heard = [sourced for sourced in story[1:] if not sourced.silence]
    if not heard:
        return root

    def chain(sourced: SourcedProblem) -> list[SourcedProblem]:
        return [sourced, *(chain(by_id[sourced.cause_id]) if sourced.cause_id else ())]

    gists = [
        sourced.problem.hints.clause for sourced in max(map(chain, heard), key=len) if sourced.problem.hints.clause
    ]
    severity = min((sourced.problem.severity for sourced in (root, *heard)), key=lambda severity: severity.rank)
    return replace(
        root,
        problem=replace(root.problem, severity=severity),
        story=f"{', because '.join(gists)}." if gists[1:] else None,
    )


def by_priority(ordered: Sequence[SourcedProblem]) -> list[SourcedProblem]:
    """Every root cause before any symptom, and every symptom after its cause. `ordered` is in the order of the stories.

    Rules take turns among equally urgent findings, so that a thousand of one kind do not hide the one of another.
    """
    depths: dict[str | None, int] = {None: -1}
    turns: Counter[object] = Counter()
    ranks = {}
    for sourced in ordered:
        depths[sourced.id] = depths[sourced.cause_id] + 1
        urgency = (
            depths[sourced.id],
            sourced.silence is not None,
            sourced.problem.severity.rank,
            not sourced.problem.ongoing,
        )
        turns[urgency, sourced.rule] += 1
        ranks[sourced.id] = (urgency, turns[urgency, sourced.rule])
    return sorted(ordered, key=lambda sourced: ranks[sourced.id])
