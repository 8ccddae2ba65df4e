"""Answers one client's MCP requests in its revision of the protocol, whose shapes `mcp_types` checks."""

from typing import Any

import mcp_types as types
from mcp_types import methods
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION
from pydantic import ValidationError

from queue_doctor_bridge import __version__, mcp_server, prompts
from queue_doctor_bridge.errors import ProtocolError

_PER_REQUEST_REVISIONS = ["2026-07-28"]
"""Those that have no handshake. They are named here, since a newer `mcp_types` may know one that needs new code."""
_IDENTITY = types.Implementation(name=mcp_server.NAME, version=__version__)
_CAPABILITIES = types.ServerCapabilities(tools=types.ToolsCapability(), prompts=types.PromptsCapability())


class Session:
    def __init__(self, tools: mcp_server.Tools) -> None:
        self._tools = tools
        self._agreed_revision = LATEST_HANDSHAKE_VERSION

    async def answer(self, method: str, params: dict[str, Any] | None) -> dict[str, Any]:
        revision = (method != "initialize" and _revision_in(params)) or self._agreed_revision
        try:
            request = methods.parse_client_request(method, revision, params)
        except KeyError:
            raise _no_such_method(method) from None
        except ValidationError as error:
            mistake = error.errors()[0]
            where = ".".join(map(str, mistake["loc"]))
            raise ProtocolError(types.INVALID_PARAMS, f"{where}: {mistake['msg']}.") from None
        result = await self._result(request)
        if revision in _PER_REQUEST_REVISIONS:
            result.meta = {types.SERVER_INFO_META_KEY: _IDENTITY.model_dump(exclude_none=True)}
        fields = result.model_dump(mode="json", by_alias=True, exclude_none=True)
        return methods.serialize_server_result(method, revision, fields)

    async def _result(self, request: types.Request[Any, Any]) -> types.Result:
        match request:
            case types.InitializeRequest():
                wanted = request.params.protocol_version
                self._agreed_revision = wanted if wanted in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
                return types.InitializeResult(
                    protocol_version=self._agreed_revision,
                    capabilities=_CAPABILITIES,
                    server_info=_IDENTITY,
                    instructions=mcp_server.INSTRUCTIONS,
                )
            case types.DiscoverRequest():
                return types.DiscoverResult(
                    supported_versions=_PER_REQUEST_REVISIONS,
                    capabilities=_CAPABILITIES,
                    instructions=mcp_server.INSTRUCTIONS,
                )
            case types.PingRequest():
                return types.EmptyResult()
            case types.ListToolsRequest():
                return await mcp_server.list_tools(self._tools)
            case types.CallToolRequest():
                return await mcp_server.call_tool(self._tools, request.params)
            case types.ListPromptsRequest():
                return types.ListPromptsResult(prompts=prompts.list_prompts())
            case types.GetPromptRequest():
                return prompts.get_prompt(request.params.name, request.params.arguments or {})
        raise _no_such_method(request.method)


def _revision_in(params: dict[str, Any] | None) -> str | None:
    """The revision that a request names for itself, if it does."""
    match params:
        case {"_meta": {types.PROTOCOL_VERSION_META_KEY: str(revision)}}:
            if revision in _PER_REQUEST_REVISIONS:
                return revision
            choices = {"supported": _PER_REQUEST_REVISIONS, "requested": revision}
            raise ProtocolError(types.UNSUPPORTED_PROTOCOL_VERSION, "Unsupported protocol version", choices)
    return None


def _no_such_method(method: str) -> ProtocolError:
    return ProtocolError(types.METHOD_NOT_FOUND, "Method not found", method)
