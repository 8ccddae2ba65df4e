"""The service's tools, over HTTPS."""

import asyncio
import json
import logging
import re
from importlib.resources import files
from typing import Any

import httpx2

from queue_doctor_bridge.addresses import may_use_proxy
from queue_doctor_bridge.errors import ToolError
from queue_doctor_bridge.settings import Settings

logger = logging.getLogger(__name__)

_LIST_SECONDS = 3
_CONNECT_SECONDS = 10
_CALL_SECONDS = 130
"""Longer than the longest deadline that a service can be given, so that its own account of a delay arrives."""


class _NoAnswerError(ToolError):
    """The request may have arrived."""


def built_in_tools() -> list[dict[str, Any]]:
    """The read tools of this release, for when the service cannot be asked."""
    built_in: list[dict[str, Any]] = json.loads(files(__package__).joinpath("read_tools.json").read_bytes())
    return built_in


class RemoteTools:
    def __init__(self, settings: Settings) -> None:
        self._url = settings.url
        self._client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {settings.token}"},
            verify=settings.private_ca or True,
            follow_redirects=False,
            trust_env=may_use_proxy(settings.url),
            timeout=httpx2.Timeout(_CALL_SECONDS, connect=_CONNECT_SECONDS),
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def list_tools(self) -> list[dict[str, Any]]:
        """The service's own list, so that an older bridge offers newer tools. Failing that, the read tools."""
        try:
            tools = (await self._request("GET", "tools", None, _LIST_SECONDS)).get("tools")
            if isinstance(tools, list):
                return tools
        except ToolError as error:
            logger.warning("Listing the built-in tools. %s", error)
        return built_in_tools()

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        # The name becomes part of a URL.
        if not re.fullmatch(r"[\w-]{1,128}", name, re.A):
            raise ToolError("There is no tool of that name. Start with diagnose.")
        try:
            return await self._request("POST", f"tools/{name}", json.dumps(arguments), _CALL_SECONDS)
        except _NoAnswerError as error:
            if any(tool["name"] == name for tool in built_in_tools()):
                raise
            raise ToolError(
                f"{error} The call was sent once and is not repeated. If it changes something, that may or may not "
                "have happened: look at the queue before calling it again."
            ) from None

    async def _request(self, method: str, path: str, body: str | None, seconds: float) -> dict[str, Any]:
        service = f"The queue-doctor service at {self._url}"
        try:
            async with asyncio.timeout(seconds):
                response = await self._client.request(
                    method, f"{self._url}/api/v1/{path}", content=body, headers={"Content-Type": "application/json"}
                )
        except (TimeoutError, httpx2.TimeoutException):
            raise _NoAnswerError(
                f"{service} did not answer in time. Check the network, and the service's log."
            ) from None
        except httpx2.HTTPError as error:
            if re.search(r"certificate|SSL", str(error), re.I):
                raise ToolError(
                    f"{service} failed the TLS check ({error}). Check the host name in QUEUE_DOCTOR_URL; "
                    "for a private CA, set QUEUE_DOCTOR_CA_FILE."
                ) from None
            raise (ToolError if isinstance(error, httpx2.ConnectError) else _NoAnswerError)(
                f"{service} cannot be reached ({str(error) or type(error).__name__}). Check that it is running, "
                "QUEUE_DOCTOR_URL, and any VPN or tunnel. This says nothing about the queue's health."
            ) from None
        return _read_answer(service, response)


def _read_answer(service: str, response: httpx2.Response) -> dict[str, Any]:
    status = response.status_code
    if 300 <= status < 400:
        raise ToolError(
            f"{service} answered with a redirect ({status}), which is never followed, to protect the token. "
            "Set QUEUE_DOCTOR_URL to the final address, and check for a login proxy."
        )
    try:
        answer = response.json()
    except ValueError:
        answer = None
    if status == 200 and isinstance(answer, dict):
        return answer
    is_problem = "problem+json" in response.headers.get("content-type", "") and isinstance(answer, dict)
    problem = answer if is_problem and "detail" in answer else None
    if status == 401:
        raise ToolError(f"{service} refused the token. Set QUEUE_DOCTOR_TOKEN to one of the service's tokens.", problem)
    if problem:
        raise ToolError(str(problem["detail"]), problem)
    raise _NoAnswerError(
        f"{service} answered {status}, and not as queue-doctor does. Check QUEUE_DOCTOR_URL, and any proxy in "
        "front of the service."
    )
