"""The tools in this process, in the form that the MCP server takes."""

from dataclasses import dataclass
from typing import Any

from queue_doctor.model.errors import DoctorError
from queue_doctor.tools import call_by_name, tools_for
from queue_doctor.tools.tool import Context
from queue_doctor_bridge.errors import ToolError


@dataclass(frozen=True)
class LocalTools:
    context: Context

    async def list_tools(self) -> list[dict[str, Any]]:
        return [tool.wire_form for tool in tools_for(self.context)]

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            result: dict[str, Any] = (await call_by_name(self.context, name, arguments)).model_dump(mode="json")
        except DoctorError as error:
            raise ToolError(str(error)) from None
        return result
