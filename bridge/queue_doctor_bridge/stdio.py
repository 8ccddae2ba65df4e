"""MCP over stdio: one JSON-RPC message to a line. The SDK has this too, but installs a web framework with it."""

import asyncio
import json
import logging
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import redirect_stdout, suppress
from typing import Any, BinaryIO

import mcp_types as types
from pydantic import ValidationError

from queue_doctor_bridge.errors import ProtocolError
from queue_doctor_bridge.mcp_server import Tools
from queue_doctor_bridge.session import Session

logger = logging.getLogger(__name__)

_LAST_ANSWERS_SECONDS = 1.5
"""How long calls may still run once stdin has closed. Clients kill a server that lingers for two seconds."""


async def serve_stdio(tools: Tools) -> None:
    connection = _Connection(Session(tools), sys.stdout.buffer)
    # A stray print would corrupt the stream.
    with redirect_stdout(sys.stderr):
        await connection.serve(_stdin_lines())


async def _stdin_lines() -> AsyncIterator[bytes]:
    loop = asyncio.get_running_loop()
    lines = asyncio.Queue[bytes]()

    def read() -> None:
        # A file of its own, since Python aborts at exit if a thread is blocked in sys.stdin.
        with suppress(OSError), open(sys.stdin.fileno(), "rb", closefd=False) as stdin:
            for line in stdin:
                loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, b"")

    # On Windows, asyncio cannot wait on an inherited pipe.
    threading.Thread(target=read, daemon=True).start()
    while line := await lines.get():
        if line.strip():
            yield line


class _Connection:
    """Answers requests side by side, so that a slow call holds up no other and can be cancelled."""

    def __init__(self, session: Session, output: BinaryIO) -> None:
        self._session = session
        self._output = output
        self._writing = threading.Lock()
        self._running: dict[asyncio.Task[None], types.RequestId] = {}

    async def serve(self, lines: AsyncIterator[bytes]) -> None:
        async with asyncio.TaskGroup() as tasks:
            async for line in lines:
                match await self._parse(line):
                    case types.JSONRPCRequest() as request:
                        task = tasks.create_task(self._answer(request))
                        self._running[task] = request.id
                        task.add_done_callback(self._running.pop)
                    case types.JSONRPCNotification(method="notifications/cancelled", params={"requestId": cancelled}):
                        for task in [task for task, request_id in self._running.items() if request_id == cancelled]:
                            task.cancel()
            if self._running:
                await asyncio.wait(self._running, timeout=_LAST_ANSWERS_SECONDS)
            for task in self._running:
                task.cancel()

    async def _parse(self, line: bytes) -> types.JSONRPCMessage | None:
        """A line that is no message is answered here, since its sender would otherwise be left waiting."""
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            await self._refuse(None, ProtocolError(types.PARSE_ERROR, "The line is not valid JSON."))
            return None
        fields = message if isinstance(message, dict) else {}
        try:
            # A request with a bad id would otherwise pass for a notification.
            if fields.keys() >= {"id", "method"}:
                return types.JSONRPCRequest.model_validate(message)
            return types.jsonrpc_message_adapter.validate_python(message)
        except ValidationError:
            request_id = fields["id"] if type(fields.get("id")) in (int, str) else None
            await self._refuse(request_id, ProtocolError(types.INVALID_REQUEST, "The line is not a JSON-RPC request."))
            return None

    async def _answer(self, request: types.JSONRPCRequest) -> None:
        try:
            await self._send({"id": request.id, "result": await self._session.answer(request.method, request.params)})
        except ProtocolError as error:
            await self._refuse(request.id, error)
        except Exception:
            logger.exception("An MCP request failed.")
            bug = ProtocolError(types.INTERNAL_ERROR, "queue-doctor hit a bug. This server's stderr has the details.")
            await self._refuse(request.id, bug)

    async def _refuse(self, request_id: types.RequestId | None, error: ProtocolError) -> None:
        data = {} if error.data is None else {"data": error.data}
        await self._send({"id": request_id, "error": {"code": error.code, "message": str(error), **data}})

    async def _send(self, message: dict[str, Any]) -> None:
        line = json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":")) + "\n"
        # A client that has stopped reading must not freeze the event loop, which may have a transaction open.
        await asyncio.to_thread(self._write, line.encode())

    def _write(self, line: bytes) -> None:
        # The error means that the client has gone, and then stdin ends too.
        with self._writing, suppress(OSError):
            self._output.write(line)
            self._output.flush()
