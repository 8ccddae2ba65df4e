import math
from dataclasses import replace
from functools import partial

from queue_doctor.diagnosis.doctor import Examination
from queue_doctor.diagnosis.report import Draft, draft_report
from queue_doctor.diagnosis.sources import Source
from queue_doctor.diagnosis.view import View
from queue_doctor.model.errors import OverBudgetError
from queue_doctor.model.report import Report
from queue_doctor.rules import find_rule
from queue_doctor.text import prose
from queue_doctor.tools.actions import ACTIONS
from queue_doctor.tools.arguments import Limit, Name, WindowArguments
from queue_doctor.tools.fit_report import fit_report
from queue_doctor.tools.tool import Context, tool


class DiagnoseArguments(WindowArguments):
    rule: Name | None = None
    """Only this rule's findings, such as retry-storm."""
    limit: Limit = 20


@tool("Diagnose the job queues", route="diagnose", takes_own_turn=True)
async def diagnose(context: Context, arguments: DiagnoseArguments) -> Report:
    """Start here for any question about the health of a job queue. Runs every rule and returns the findings:
    what is wrong, why, the evidence, the recovery steps from safest to riskiest, and what not to do. The most
    urgent root cause comes first, followed by its symptoms, which name it in `causedBy`. Lead with the roots and
    their `story`: treating a symptom leaves its cause in place. Whatever is listed under `unchecked` was not
    looked at, and is not known to be healthy."""
    rule = find_rule(arguments.rule).name if arguments.rule else None
    examination, refusal = await _fresh_or_last(context, arguments)
    view = View(context.scope, arguments.queue, partial(_may_take, context))
    draft = await draft_report(context.doctor, examination, view, rule=rule, limit=arguments.limit)
    if refusal:
        draft = _marked_as_reused(draft, math.ceil(examination.age_seconds), refusal)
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


def _may_take(context: Context, name: str, source: Source) -> bool:
    action, operator = next(each.action for each in ACTIONS if each.name == name), source.operator
    is_allowed = source.database in context.doctor.settings.write_urls and context.caller.may_take(name)
    return bool(is_allowed and action and operator and not operator.why_not(action))
