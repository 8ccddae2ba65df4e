"""MCP over Streamable HTTP, which is the SDK's. It is stateless, so any replica can answer any request."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.exceptions import MCPError
from starlette.types import Receive, Scope, Send

from queue_doctor import __version__
from queue_doctor.api.auth import caller_of
from queue_doctor.api.bodies import LARGEST_BODY_BYTES
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.tools.local import LocalTools
from queue_doctor.tools.tool import Context
from queue_doctor_bridge import mcp_server, prompts
from queue_doctor_bridge.errors import ProtocolError


class McpRoute:
    def __init__(self, doctor: Doctor) -> None:
        self.manager = StreamableHTTPSessionManager(
            _server(doctor),
            stateless=True,
            json_response=True,
            max_request_body_size=LARGEST_BODY_BYTES,
            # The service does not know its public name. A request from a web page is still refused, by its Origin.
            security_settings=TransportSecuritySettings(validate_host=False),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.manager.handle_request(scope, receive, send)


def _server(doctor: Doctor) -> Server[Any]:
    def tools_of(request: Any) -> LocalTools:
        return LocalTools(Context(doctor, caller_of(request)))

    async def list_tools(context: ServerRequestContext[Any], _params: object) -> types.ListToolsResult:
        return await mcp_server.list_tools(tools_of(context.request))

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        with _as_sdk_error():
            return await mcp_server.call_tool(tools_of(context.request), params)

    async def list_prompts(_context: object, _params: object) -> types.ListPromptsResult:
        return types.ListPromptsResult(prompts=prompts.list_prompts())

    async def get_prompt(_context: object, params: types.GetPromptRequestParams) -> types.GetPromptResult:
        with _as_sdk_error():
            return prompts.get_prompt(params.name, params.arguments or {})

    return Server(
        mcp_server.NAME,
        version=__version__,
        instructions=mcp_server.INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
    )


@contextmanager
def _as_sdk_error() -> Iterator[None]:
    try:
        yield
    except ProtocolError as error:
        raise MCPError(error.code, str(error), error.data) from None
