"""The `mcp-queue-doctor` command: the bridge's tools, with the engine in this process and no service."""

import argparse
import asyncio
from contextlib import suppress

from queue_doctor import __version__
from queue_doctor.cli import COULD_NOT_RUN
from queue_doctor.cli.startup import local_caller, start
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.errors import DoctorError
from queue_doctor.settings.variables import Settings
from queue_doctor.tools.local import LocalTools
from queue_doctor.tools.tool import Context
from queue_doctor_bridge.stdio import serve_stdio


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="mcp-queue-doctor",
        description="Serves queue-doctor's tools as MCP over stdio. Set QUEUE_DOCTOR_DATABASE_URL.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.parse_args()
    try:
        settings = start()
    except DoctorError as error:
        parser.exit(COULD_NOT_RUN, f"{error}\n")
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    async with Doctor(settings) as doctor:
        await serve_stdio(LocalTools(Context(doctor, local_caller(settings))))
