from datetime import timedelta
from graphlib import TopologicalSorter
from types import SimpleNamespace

import pytest

from queue_doctor.diagnosis.causes import link_causes
from queue_doctor.diagnosis.judgement import RuleResults, SourcedProblem
from queue_doctor.diagnosis.stories import order_by_cause
from queue_doctor.diagnosis.view import View
from queue_doctor.model.backlog import Backlogs
from queue_doctor.model.effects import Effect
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.verdict import CauseHints, Problem, Severity
from queue_doctor.rules import RULES
from tests.unit.snapshots import NOW, ago

SOURCE = SimpleNamespace(name="pgboss", removed_at=None)


def sourced(rule, queues, hours, severity="warning", *, ongoing=True, silence=None, jobs=1, **hints):
    problem = Problem(
        subject=queues,
        severity=Severity(severity),
        queues=queues,
        since=hours and ago(hours=hours),
        ongoing=ongoing,
        summary="",
        explanation="",
        evidence={},
        advice=[],
        proof=None,
        jobs_affected=jobs,
        hints=CauseHints(clause=rule, **hints),
    )
    return SourcedProblem(rule, SOURCE, problem, silence)


def told(*problems, view=None):
    [judgement] = link_causes(
        [RuleResults(SOURCE, Snapshot(NOW, timedelta(), {Backlogs: Backlogs([], ago(hours=2.5))}), problems, {}, [])]
    )
    return order_by_cause(judgement.problems, view or View())


def test_every_effect_has_a_cause_and_a_symptom_and_no_rule_can_explain_itself():
    assert {effect for rule in RULES for effect in rule.causes} == set(Effect)
    assert {effect for rule in RULES for effect in rule.explained_by} == set(Effect)
    graph = {rule.name: {each.name for each in RULES if {*each.causes} & {*rule.explained_by}} for rule in RULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(RULES)


def test_a_root_leads_its_story_and_is_as_severe_as_its_worst_symptom():
    found = told(
        sourced("queue-not-draining", ["mail"], 2, "critical", shared_keys={"key"}),
        sourced("retry-storm", ["sms"], 1, jobs=99),
        sourced("blocked-key", ["mail"], 2, shared_keys={"key", "stuck"}),
        sourced("stuck-jobs", ["mail"], 2, shared_keys={"stuck"}),
    )
    assert [each.rule for each in found] == ["stuck-jobs", "blocked-key", "queue-not-draining", "retry-storm"]
    assert [each.cause_id for each in found] == [None, found[0].id, found[1].id, None]
    assert (found[0].problem.severity, found[0].story) == (
        "critical",
        "queue-not-draining, because blocked-key, because stuck-jobs.",
    )


@pytest.mark.parametrize(
    ("cause", "is_linked"),
    [
        (sourced("lock-contention", [], 3), True),
        (sourced("lock-contention", [], 3, reaches={"mail"}), True),
        (sourced("lock-contention", [], 1), False),
        (sourced("lock-contention", [], None), False),
        (sourced("lock-contention", [], 3, rules_out=[Effect.STOPS_WORKERS]), False),
        (sourced("lock-contention", [], 3, reaches={"sms"}), False),
        (sourced("lock-contention", [], 3, reaches=set()), False),
        (sourced("lock-contention", [], 3, silence=object()), False),
        (sourced("poison-job", ["sms"], 3), False),
        (sourced("poison-job", ["mail"], 3, ongoing=False), False),
        (sourced("stuck-jobs", ["mail"], 3, rules_out=[Effect.TAKES_SLOTS]), False),
    ],
)
def test_a_cause_must_reach_the_queue_and_be_known_to_have_begun_first(cause, is_linked):
    found = told(cause, sourced("queue-not-draining", ["mail"], 2))
    assert any(each.cause_id for each in found) is is_linked


@pytest.mark.parametrize(("letters", "is_linked"), [(150, True), (5000, False)])
def test_a_storm_that_has_ended_explains_dead_letters_only_if_most_are_its_own(letters, is_linked):
    storm = sourced("retry-storm", ["mail"], 3, ongoing=False, jobs=140, shared_keys={"429"})
    found = told(
        storm,
        sourced("dead-letter-unattended", ["morgue"], 3, jobs=letters, shared_keys={"429"}, needs_main_cause=True),
    )
    assert any(each.cause_id for each in found) is is_linked


def test_a_cause_in_another_queue_is_brought_in_by_a_filter_but_not_past_a_scope():
    problems = (
        sourced("retry-storm", ["mail"], 3, shared_keys={"e"}),
        sourced("dead-letter-unattended", ["morgue"], 3, shared_keys={"e"}),
    )
    assert [each.rule for each in told(*problems, view=View(queue="morgue"))] == [each.rule for each in problems]
    [alone] = told(*problems, view=View(QueuePatterns(("morgue",))))
    assert (alone.rule, alone.cause_id) == ("dead-letter-unattended", None)
    [root] = told(*problems, view=View(QueuePatterns(("mail",))))
    assert root.story is None


@pytest.mark.parametrize(("stopped_hours_ago", "is_linked"), [(2, True), (240, False)])
def test_an_undated_cause_began_after_the_last_job_was_taken_anywhere(stopped_hours_ago, is_linked):
    spent = sourced("sequence-exhaustion", [], None, is_undated=True)
    found = told(spent, sourced("queue-not-draining", ["mail"], stopped_hours_ago))
    assert any(each.cause_id for each in found) is is_linked
