import argparse
import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from queue_doctor_bridge import __version__
from queue_doctor_bridge.errors import ToolError
from queue_doctor_bridge.remote import RemoteTools, built_in_tools
from queue_doctor_bridge.settings import SettingsError, load_settings
from queue_doctor_bridge.stdio import serve_stdio

_COULD_NOT_RUN = 3


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="queue-doctor-bridge",
        description="Forwards MCP over stdio to a queue-doctor service. Set QUEUE_DOCTOR_URL and "
        "QUEUE_DOCTOR_TOKEN, and QUEUE_DOCTOR_CA_FILE for a private CA.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument(
        "--stay-up", action="store_true", help="if the settings are bad, say so in answer to each call, and do not exit"
    )
    stays_up = parser.parse_args(arguments).stay_up
    quiet = os.environ.get("QUEUE_DOCTOR_LOG_LEVEL", "").lower() in ("error", "silent")
    logging.basicConfig(level=logging.CRITICAL if quiet else logging.WARNING, format="%(levelname)s %(message)s")
    try:
        serving = _serve(RemoteTools(load_settings(os.environ)))
    except SettingsError as error:
        if not stays_up:
            parser.exit(_COULD_NOT_RUN, f"{error}\n")
        serving = serve_stdio(_Misconfigured(str(error)))
    with suppress(KeyboardInterrupt):
        asyncio.run(serving)


async def _serve(tools: RemoteTools) -> None:
    try:
        await serve_stdio(tools)
    finally:
        await tools.close()


@dataclass(frozen=True)
class _Misconfigured:
    """Brings bad settings to the user through the model. A desktop client says only that a server has exited."""

    mistakes: str

    async def list_tools(self) -> list[dict[str, Any]]:
        return built_in_tools()

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        raise ToolError(
            f"{self.mistakes}\nNo tool works until the user corrects them where this server is set up: for the Claude "
            "Desktop extension, under Settings > Extensions. This says nothing about the queue's health."
        )
