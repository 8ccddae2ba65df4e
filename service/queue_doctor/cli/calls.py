"""How a command reaches the tools: in this process, or in a running service."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from queue_doctor.model.errors import DoctorError

if TYPE_CHECKING:
    from queue_doctor.settings.variables import Settings

Answer = dict[str, Any]
Call = Callable[[str, dict[str, Any]], Awaitable[Answer]]
_DATABASE_VARIABLES = ("DATABASE_URL", "DATABASE_URL_FILE", "HTTP_SQL_URL")


class ServiceError(DoctorError):
    """The service refused a call, or could not be asked."""

    code = "service-unreachable"
    problem: Answer | None = None


def _is_set(name: str) -> bool:
    return bool(os.environ.get(f"QUEUE_DOCTOR_{name}", "").strip())


def asks_a_service() -> bool:
    """The unprefixed DATABASE_URL does not count: on a laptop it is the application's, and no production queue."""
    if not _is_set("URL") or any(map(_is_set, _DATABASE_VARIABLES)):
        return False
    if not _is_set("CONFIG"):
        return True
    from queue_doctor.settings.load import load_settings

    return not load_settings(needs_database=False).config.databases


@asynccontextmanager
async def connected(settings: "Settings | None" = None, *, for_a_program: bool = False) -> AsyncIterator[Call]:
    """An answer for a program is kept to the size that the service would give it."""
    async with _remote() if settings is None and asks_a_service() else _local(settings, for_a_program) as call:
        yield call


@asynccontextmanager
async def _remote() -> AsyncIterator[Call]:
    from queue_doctor_bridge.errors import ToolError
    from queue_doctor_bridge.remote import RemoteTools
    from queue_doctor_bridge.settings import SettingsError, load_settings

    try:
        tools = RemoteTools(load_settings(os.environ))
    except SettingsError as error:
        raise ServiceError(str(error)) from None

    async def call(name: str, arguments: dict[str, Any]) -> Answer:
        try:
            return await tools.call_tool(name, arguments)
        except ToolError as error:
            failure = ServiceError(str(error))
            failure.problem = error.problem
            failure.code = (failure.problem or {}).get("code", failure.code)
            raise failure from None

    try:
        yield call
    finally:
        await tools.close()


@asynccontextmanager
async def _local(given: "Settings | None", for_a_program: bool) -> AsyncIterator[Call]:
    from queue_doctor.cli.startup import local_caller, start
    from queue_doctor.diagnosis.doctor import Doctor
    from queue_doctor.tools import call_by_name
    from queue_doctor.tools.fitting import ANSWER_BYTES
    from queue_doctor.tools.tool import Context

    settings = given or start()
    async with Doctor(settings) as doctor:
        context = Context(doctor, local_caller(settings), ANSWER_BYTES if for_a_program else None, is_audited=False)

        async def call(name: str, arguments: dict[str, Any]) -> Answer:
            return (await call_by_name(context, name, arguments)).model_dump(mode="json")

        yield call


def call_once(
    name: str, arguments: dict[str, Any], settings: "Settings | None" = None, *, for_a_program: bool = False
) -> Answer:
    async def once() -> Answer:
        async with connected(settings, for_a_program=for_a_program) as call:
            return await call(name, arguments)

    return asyncio.run(once())


def print_json(answer: Answer) -> None:
    # ASCII, so that no character from a job can act on a terminal.
    print(json.dumps(answer, indent=2), flush=True)


def print_problem(error: DoctorError) -> None:
    """For a program that expects JSON whatever happens."""
    from queue_doctor.api.problems import Problem

    print_json(
        (error.problem if isinstance(error, ServiceError) else None) or Problem.of(error).model_dump(mode="json")
    )
