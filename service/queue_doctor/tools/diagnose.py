import math
from dataclasses import replace
from functools import partial

from queue_doctor.diagnosis.charts import chart_of
from queue_doctor.diagnosis.doctor import Examination
from queue_doctor.diagnosis.report import Draft, draft_report
from queue_doctor.diagnosis.sources import Source
from queue_doctor.diagnosis.view import View
from queue_doctor.model.errors import OverBudgetError
from queue_doctor.model.report import Examined, Report
from queue_doctor.rules import RULES, find_rule
from queue_doctor.text import prose
from queue_doctor.tools.actions import ACTIONS
from queue_doctor.tools.arguments import Limit, Name, WindowArguments
from queue_doctor.tools.fit_report import fit_report
from queue_doctor.tools.tool import Context, tool


class DiagnoseArguments(WindowArguments):
    rule: Name | None = None
    """Only this rule's findings, such as retry-storm."""
    limit: Limit = 20
    for_terminal: bool = False
    """Adds what only a terminal draws. Leave it out."""


@tool("Diagnose the job queues", route="diagnose", takes_own_turn=True)
async def diagnose(context: Context, arguments: DiagnoseArguments) -> Report:
    """Start here for any question about the health of a job queue. Runs every rule and returns the findings:
    what is wrong, why, the evidence, the recovery steps from safest to riskiest, and what not to do. The most
    urgent root cause comes first, followed by its symptoms, which name it in `causedBy`. Lead with the roots and
    their `story`: treating a symptom leaves its cause in place. Whatever is listed under `unchecked` was not
    looked at, and is not known to be healthy."""
    rule = find_rule(arguments.rule).name if arguments.rule else None
    examination, refusal = await _fresh_or_last(context, arguments)
    # Whoever reads a terminal may hold another token, or ask someone who does.
    view = View(context.scope, arguments.queue, _can_take if arguments.for_terminal else partial(_may_take, context))
    draft = await draft_report(context.doctor, examination, view, rule=rule, limit=arguments.limit)
    if refusal:
        draft = _marked_as_reused(draft, math.ceil(examination.age_seconds), refusal)
    if arguments.for_terminal:
        return _for_terminal(draft, examination, view)
    return fit_report(draft, context.budget, keep_findings=arguments.has_limit)


async def _fresh_or_last(context: Context, arguments: DiagnoseArguments) -> tuple[Examination, OverBudgetError | None]:
    doctor, window, source = context.doctor, arguments.window, arguments.source
    if not context.is_audited:
        return await doctor.examine(window, source), None
    try:
        return await doctor.examine_in_turn(window, source, is_polling=context.is_polling), None
    except OverBudgetError as refusal:
        if last := await doctor.last_examination(window, source):
            return last, refusal
        raise


def _marked_as_reused(draft: Draft, age_seconds: int, refusal: OverBudgetError) -> Draft:
    summary = (
        f"NOT FRESH: this report is {prose.duration(age_seconds)} old, and shows nothing that has changed since. "
        f"{draft.frame.summary} {refusal}"
    )
    return replace(draft, frame=draft.frame.model_copy(update={"summary": summary, "age_seconds": age_seconds}))


def _for_terminal(draft: Draft, examination: Examination, view: View) -> Report:
    snapshots = {each.source.name: each.snapshot for each in examination.judgements}
    findings = [
        each.model_copy(update={"chart": chart_of(each.rule, each.queues[0], each.since, snapshots[each.source])})
        if each.queues
        else each
        for each in draft.findings
    ]
    examined = [
        Examined(
            source=each.source.name,
            system=each.source.backend.title,
            queues=len(view.queues_in(each.snapshot)),
            rules=len(RULES) - len(each.not_run),
        )
        for each in examination.judgements
    ]
    return draft.report(findings).model_copy(update={"examined": examined})


def _can_take(name: str, source: Source) -> bool:
    action, operator = next(each.action for each in ACTIONS if each.name == name), source.operator
    return bool(action and operator and not operator.why_not(action))


def _may_take(context: Context, name: str, source: Source) -> bool:
    is_writable = source.database in context.doctor.settings.write_urls
    return is_writable and context.caller.may_take(name) and _can_take(name, source)
