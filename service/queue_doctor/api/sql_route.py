"""`POST /api/admin/sql`. It keeps the contract of the JavaScript endpoint that it stands in for."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from queue_doctor.admin_sql.execution import execute
from queue_doctor.admin_sql.refusals import RefusalError, timed_out
from queue_doctor.admin_sql.review import sql_address
from queue_doctor.admin_sql.role import hidden_columns
from queue_doctor.admin_sql.statement import parse_statement
from queue_doctor.api.auth import SQL_PATH, offers
from queue_doctor.api.bodies import read_json
from queue_doctor.api.limits import FixedWindow
from queue_doctor.db import endpoint_contract as contract
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.callers import digest
from queue_doctor.text.untrusted import excerpt

logger = logging.getLogger(__name__)

_CONNECTIONS = 2
_CHUNK_BYTES = 65_536
_LOGGED_CHARACTERS = 1000
_BODY = {
    "type": "object",
    "required": ["query"],
    "properties": {"query": {"type": "string"}, "params": {"type": ["array", "null"]}},
}


def sql_route(doctor: Doctor) -> APIRouter:
    router = APIRouter()
    rate = FixedWindow(contract.REQUESTS_PER_WINDOW, contract.WINDOW_SECONDS)
    turns = asyncio.Semaphore(_CONNECTIONS)

    async def take_turn(until_sent: ExitStack) -> None:
        """A turn lasts from reading the body until the answer is sent, so that few of either are in memory at once."""
        try:
            async with asyncio.timeout(contract.TIMEOUT_MS / 1000):
                await turns.acquire()
        except TimeoutError:
            raise timed_out() from None
        until_sent.callback(turns.release)

    @router.post(
        SQL_PATH,
        operation_id="admin_sql",
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": _BODY}}}},
    )
    async def admin_sql(request: Request, until_sent: Annotated[ExitStack, Depends(_until_sent)]) -> Response:
        """Runs one read-only statement. It takes the SQL token, and no other."""
        token, address = doctor.settings.sql_token, sql_address(doctor.settings)
        if not (token and address and offers(request.scope, digest(token))):
            return JSONResponse({"error": "unauthorized"}, 401)
        if rate.seconds_to_wait(SQL_PATH):
            return JSONResponse({"error": "rate_limited"}, 429, {"Retry-After": str(contract.WINDOW_SECONDS)})
        started_at, text = time.monotonic(), None
        try:
            await take_turn(until_sent)
            body = await read_json(request, contract.LARGEST_BODY_BYTES)
            text = _query_to_log(body)
            statement = parse_statement(body)
            # Parsed, a body can be fifty times its size.
            del body
            result = await execute(address, statement, hidden_columns(doctor.settings))
        except HTTPException as error:
            return JSONResponse({"error": "bad_request", "details": error.detail}, error.status_code)
        except RefusalError as refusal:
            _log(text, refusal.status, started_at, error=refusal.body["error"])
            return JSONResponse(refusal.body, refusal.status)
        facts = {"rowCount": len(result.rows), "truncated": result.truncated}
        _log(text, 200, started_at, **facts)
        rest = json.dumps({**facts, "elapsedMs": _elapsed_ms(started_at)}).removeprefix("{")
        answer = b'{"rows":[%b],%b' % (b",".join(result.rows), rest.encode())
        return StreamingResponse(_chunks(answer), 200, {"Content-Length": str(len(answer))}, "application/json")

    return router


async def _until_sent() -> AsyncIterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


async def _chunks(answer: bytes) -> AsyncIterator[bytes]:
    """Sending waits for the client between chunks. In one piece, the answer would pile up in the transport."""
    for start in range(0, len(answer), _CHUNK_BYTES):
        yield answer[start : start + _CHUNK_BYTES]


def _query_to_log(body: object) -> str | None:
    query = body.get("query") if isinstance(body, dict) else None
    return excerpt(query, _LOGGED_CHARACTERS) if isinstance(query, str) else None


def _elapsed_ms(started_at: float) -> int:
    return round((time.monotonic() - started_at) * 1000)


def _log(text: str | None, status: int, started_at: float, **facts: object) -> None:
    """Parameters and rows are never logged."""
    logger.info(
        "admin-sql %s", json.dumps({"status": status, "elapsedMs": _elapsed_ms(started_at), **facts, "query": text})
    )
