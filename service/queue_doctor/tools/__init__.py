"""One registry of tools, from which the REST routes, the MCP servers and the CLI are all served."""

from collections.abc import Sequence

from queue_doctor.model.errors import NotFoundError
from queue_doctor.model.wire import Output
from queue_doctor.text import prose
from queue_doctor.tools.actions import ACTIONS
from queue_doctor.tools.diagnose import diagnose
from queue_doctor.tools.failed_jobs import failed_jobs
from queue_doctor.tools.get_flow import get_flow
from queue_doctor.tools.get_job_logs import get_job_logs
from queue_doctor.tools.get_permissions import get_permissions
from queue_doctor.tools.get_queue_metrics import get_queue_metrics
from queue_doctor.tools.job_detail import job_detail
from queue_doctor.tools.list_jobs import list_jobs
from queue_doctor.tools.queue_overview import queue_overview
from queue_doctor.tools.recording import record_failure
from queue_doctor.tools.schedules import missed_schedules, schedule_status
from queue_doctor.tools.server_info import server_info
from queue_doctor.tools.stuck_jobs import stuck_jobs
from queue_doctor.tools.timeline import timeline
from queue_doctor.tools.tool import AnyTool, Context

TOOLS: tuple[AnyTool, ...] = (
    diagnose,
    queue_overview,
    failed_jobs,
    stuck_jobs,
    missed_schedules,
    schedule_status,
    job_detail,
    server_info,
    list_jobs,
    get_queue_metrics,
    get_job_logs,
    get_flow,
    get_permissions,
    timeline,
)
"""The tools that only read."""


def tools_for(context: Context) -> list[AnyTool]:
    offered = (*TOOLS, *(ACTIONS if context.doctor.settings.can_write else ()))
    return [tool for tool in offered if tool.is_open_to(context.caller)]


def find_tool(name: str, suggest: Sequence[AnyTool] = TOOLS) -> AnyTool:
    by_name = {tool.name: tool for tool in (*TOOLS, *ACTIONS)}
    if name not in by_name:
        nearest = prose.did_you_mean(name, (tool.name for tool in suggest))
        raise NotFoundError(f'There is no tool "{prose.name(name)}".{nearest}')
    return by_name[name]


async def call_by_name(context: Context, name: str, arguments: object) -> Output:
    try:
        tool = find_tool(name, tools_for(context))
    except NotFoundError as error:
        await record_failure(context.new_record(name, arguments), error)
        raise
    answer: Output = await tool.call(context, arguments)
    return answer
