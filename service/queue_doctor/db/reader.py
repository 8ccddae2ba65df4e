"""What the layers above know of a database."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol
from weakref import WeakKeyDictionary

from queue_doctor.db.endpoint_contract import LONGEST_QUERY
from queue_doctor.db.fallbacks import QueryWithFallbacks, Refusals, read_what_is_allowed
from queue_doctor.db.raw_text import fetch_as_bytes
from queue_doctor.db.sql import Query, Row, compact
from queue_doctor.model.errors import RateLimitedError, ReadError, TooSlowError, UnreachableError

_BACKGROUND_RETRIES = 2
_MOST_ATTEMPTS = 60
_MOST_RATIONED_ATTEMPTS = 10
"""At finding what a server refuses. The reads of the queue itself need the rest of the minute's requests."""


class Transport(Protocol):
    kind: str
    address: str
    """Where it connects to, with no secret in it."""
    limitations: Sequence[str]
    is_rate_limited: bool
    statement_seconds: float
    """How long one read may take."""

    async def fetch(self, query: Query, within_seconds: float) -> list[Row]:
        """Runs one statement in its own read-only transaction, or raises a `ReadError`."""
        ...

    async def wait_for_background_turn(self) -> None:
        """Where requests are rationed, keeps half of the ration for people."""
        ...

    async def close(self) -> None: ...


_refusals: WeakKeyDictionary[Transport, dict[str, Refusals]] = WeakKeyDictionary()
"""By the purpose of the statement."""


@dataclass(frozen=True)
class Spent:
    """A statement that the database worked on. One that was refused, or only waited for a lock, cost it nothing."""

    purpose: str
    seconds: float
    timed_out: bool = False


@dataclass
class Reader:
    """A transport with one deadline for all of the reads behind one answer."""

    transport: Transport
    deadline: float
    in_background: bool = False
    observe: Callable[[str, float], None] = lambda _purpose, _seconds: None
    charge: Callable[[float], None] = lambda _seconds: None
    """Told of the most processor time that each read can have cost the database."""
    spent: list[Spent] = field(default_factory=list)
    holds_raw_bytes: bool = False
    """Set once the catalog has shown a SQL_ASCII database."""

    async def rows(self, query: Query) -> list[Row]:
        return await (fetch_as_bytes(self._read, query) if self.holds_raw_bytes else self._read(query))

    async def _read(self, query: Query) -> list[Row]:
        # Nobody is waiting for the background, so it outwaits callers who have used up an endpoint's requests.
        for _ in range(_BACKGROUND_RETRIES if self.in_background else 0):
            with suppress(RateLimitedError):
                return await self._read_once(query)
        return await self._read_once(query)

    async def _read_once(self, query: Query) -> list[Row]:
        if self.in_background:
            waiting_since = time.monotonic()
            await self.transport.wait_for_background_turn()
            self.deadline += time.monotonic() - waiting_since
        started_at = time.monotonic()
        if started_at >= self.deadline:
            raise ReadError(
                f"Could not read {query.purpose}: earlier reads used up the time for this answer. "
                "Check the database's load, or raise QUEUE_DOCTOR_DEADLINE_SECONDS."
            )
        was_answered = True
        try:
            rows = await self.transport.fetch(query, self.deadline - started_at)
        except (UnreachableError, RateLimitedError):
            was_answered = False
            raise
        except TooSlowError:
            self.spent.append(Spent(query.purpose, time.monotonic() - started_at, timed_out=True))
            raise
        finally:
            seconds = time.monotonic() - started_at
            self.observe(query.purpose, seconds)
            # Time beyond the statement timeout went on waiting for a connection, or for an endpoint's rate limit.
            self.charge(min(seconds, self.transport.statement_seconds) if was_answered else 0)
        self.spent.append(Spent(query.purpose, time.monotonic() - started_at))
        return rows

    async def row(self, query: Query) -> Row:
        if isinstance(query, QueryWithFallbacks):
            most_attempts = _MOST_RATIONED_ATTEMPTS if self.transport.is_rate_limited else _MOST_ATTEMPTS
            return await read_what_is_allowed(self._recall(query), self.row_or_refusal, self._remember, most_attempts)
        [row] = await self.rows(query)
        return row

    async def row_and_extra(self, query: QueryWithFallbacks, extra: QueryWithFallbacks) -> tuple[Row, Row | ReadError]:
        """Two queries with the same parameters, sent as one where requests are rationed. Only the first must work."""
        if self.transport.is_rate_limited and (rows := await self._in_one_request(query, extra)):
            return rows
        row = await self.row(query)
        try:
            return row, await self.row(extra)
        except ReadError as error:
            return row, error

    async def _in_one_request(
        self, query: QueryWithFallbacks, extra: QueryWithFallbacks
    ) -> tuple[Row, Row | ReadError] | None:
        """None where the two queries together are too long for an endpoint, or are refused."""
        of_query, of_extra = self._recall(query), self._recall(extra)
        a, b = of_query.allowed_query().text, of_extra.allowed_query().text
        both = f"SELECT (SELECT to_json(a) FROM ({a}) a) a, (SELECT to_json(b) FROM ({b}) b) b"
        if len(compact(both)) > LONGEST_QUERY:
            return None
        try:
            found = await self.row_or_refusal(Query(f"{query.purpose} and {extra.purpose}", both, query.params))
        except TooSlowError as error:
            return await self.row(query), error
        return None if isinstance(found, ReadError) else (of_query.annotate(found["a"]), of_extra.annotate(found["b"]))

    def _recall(self, query: QueryWithFallbacks) -> Refusals:
        known = _refusals.get(self.transport, {}).get(query.purpose)
        return replace(known, query=query) if known and time.monotonic() < known.expires_at else Refusals(query)

    def _remember(self, refusals: Refusals) -> None:
        _refusals.setdefault(self.transport, {})[refusals.query.purpose] = refusals

    async def row_or_refusal(self, query: Query) -> Row | ReadError:
        try:
            return await self.row(query)
        except ReadError as error:
            is_out_of_time = time.monotonic() >= self.deadline
            if is_out_of_time or isinstance(error, RateLimitedError | TooSlowError | UnreachableError):
                raise
            return error
