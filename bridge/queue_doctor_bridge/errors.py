"""The two ways in which MCP reports a failure."""

from typing import Any


class ToolError(Exception):
    """A failure that the model can read and act on. `problem` is the service's problem document, if it sent one."""

    def __init__(self, message: str, problem: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.problem = problem


class ProtocolError(Exception):
    """A request that is wrong in itself, which is answered with a JSON-RPC error."""

    def __init__(self, code: int, message: str, data: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data
