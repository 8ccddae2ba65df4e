import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from queue_doctor.model import remedies
from queue_doctor.model.effects import Effect
from queue_doctor.model.failures import ErrorGroup, Failures
from queue_doctor.model.server import ConnectionLimit, Connections
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import Advice, BlindSpot, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.rule import rule
from queue_doctor.text import prose
from queue_doctor.text.untrusted import excerpt

_NEARLY_FULL = 0.9
_LAST_SHARE = 0.03
_LAST_FEW = 2
_RECENT = timedelta(minutes=10)
_FEWEST_ERRORS = 5
_LONGEST_NAME = 63
_REFUSED = re.compile(r"too many (?:clients|connections for)|connection slots are reserved", re.I)
_POOL_RAN_DRY = re.compile(
    r"timeout exceeded when trying to connect|fetching a new connection from the connection pool|QueuePool limit"
    r"|Knex: Timeout acquiring|SequelizeConnectionAcquireTimeout|no more connections allowed|query_wait_timeout",
    re.I,
)

_Errors = Mapping[str, Sequence[ErrorGroup]]


@rule(
    "connection-exhaustion",
    needs=[Connections],
    uses=[Failures],
    causes=[Effect.STOPS_WORKERS, Effect.REFUSES_CONNECTIONS],
    explained_by=[Effect.TIES_UP_CONNECTIONS],
    tolerated_lag_seconds=0,
)
def connection_exhaustion(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem | BlindSpot]:
    """PostgreSQL has no connection left for a worker, or the application's own pool has none.

    ## Example
    Workers are scaled up to clear a backlog. Each brings a pool of ten, the server runs out, and now the workers that
    were fine cannot reconnect either.

    ## When it fires
    The limit of the server, of the database, or of a role that can write to the queue is reached. It is critical if
    jobs have been refused a connection in the last 10 minutes, or if it was also reached a minute ago. From 90% of a
    limit it is a note. It is then a warning if jobs are being refused, or if at most two connections or 3% are left.
    The server's limit is `max_connections`, less the slots that PostgreSQL and RDS reserve.

    Five jobs that timed out waiting for their own pool in that time, while the server has room, are a warning with
    the opposite advice.

    ## When it stays quiet
    Pools under 90% of the limit, however idle, and the server's own background processes.
    """
    connections = snapshot[Connections]
    if gap := connections.unread_limits:
        reason = f"The limit of the database or of a role could not be checked. {gap.reason}"
        yield BlindSpot(None, gap.cause, reason, is_optional=True)
    tightest = max(connections.limits, key=lambda limit: limit.used / max(1, limit.allowed))
    if tightest.used >= _NEARLY_FULL * tightest.allowed:
        yield _full(tightest, connections, snapshot)
    elif _count(starved := _recent(_POOL_RAN_DRY, snapshot)) >= _FEWEST_ERRORS:
        yield _pool_too_small(tightest, starved, snapshot)


def _recent(pattern: re.Pattern[str], snapshot: Snapshot) -> _Errors:
    failures = snapshot.get(Failures)
    found = {
        queue: [
            group
            for group in groups
            if group.key and snapshot.now - group.last_at <= _RECENT and pattern.search(group.sample.message)
        ]
        for queue, groups in (failures.by_queue.items() if failures else ())
    }
    return {queue: groups for queue, groups in found.items() if groups}


def _count(errors: _Errors) -> int:
    return sum(group.count for groups in errors.values() for group in groups)


def _marks(errors: _Errors, snapshot: Snapshot) -> set[str]:
    return {mark for queue, groups in errors.items() for mark in shared_keys.errors(snapshot, queue, groups)}


def _full(limit: ConnectionLimit, connections: Connections, snapshot: Snapshot) -> Problem:
    refused, is_full = _recent(_REFUSED, snapshot), limit.used >= limit.allowed
    earlier = snapshot.get_earlier(Connections)
    was_full = any(
        (each.scope, each.name) == (limit.scope, limit.name) and each.used >= each.allowed
        for each in (earlier.limits if earlier else ())
    )
    is_about_to_fill = limit.allowed - limit.used <= max(_LAST_FEW, _LAST_SHARE * limit.allowed)
    severity = Severity.WARNING if is_about_to_fill or refused else Severity.INFO
    whose = f'{limit.scope} "{prose.name(limit.name)}"' if limit.name else "server"
    explanation = "New connections are refused." if is_full else "A deploy or a scale-up could use up the rest."
    explanation += " Jobs have failed for lack of one in the last 10 minutes." if refused else ""
    return Problem(
        subject=[limit.scope, limit.name or ""],
        severity=Severity.CRITICAL if is_full and (refused or was_full) else severity,
        queues=[],
        since=min((group.first_at for groups in refused.values() for group in groups), default=None),
        ongoing=True,
        summary=f"The {whose} has {limit.used:,} connections open, of the {limit.allowed:,} that it allows.",
        explanation=explanation,
        evidence={
            "limit": limit.scope,
            "used": limit.used,
            "allowed": limit.allowed,
            "largestClients": [
                {
                    "role": prose.name(each.role),
                    "application": excerpt(each.application, _LONGEST_NAME),
                    "state": each.state,
                    "connections": each.count,
                }
                for each in connections.largest_clients
            ],
        },
        advice=[
            Advice(Risk.NONE, "Look at the largest client: many that are idle in transaction mean a leak."),
            Advice(Risk.NONE, "Make processes times pool size fit the limit, with room for a deploy, or add a pooler."),
            Advice(Risk.NONE, "Raise the limit last: each connection costs memory, and the server's needs a restart."),
        ],
        avoid=["Do not add workers or enlarge their pools."],
        proof=remedies.ServerProof(remedies.ServerTopic.CONNECTIONS),
        hints=CauseHints(
            clause=f"the {whose} has {'no' if is_full else 'few'} connections left",
            rules_out=() if refused else [Effect.STOPS_WORKERS],
            shared_keys={shared_keys.CONNECTIONS_WAITING, *_marks(refused, snapshot)},
        ),
        private_words=[
            excerpt(each.application, _LONGEST_NAME) for each in connections.largest_clients if each.application
        ],
        is_of_database=True,
    )


def _pool_too_small(limit: ConnectionLimit, starved: _Errors, snapshot: Snapshot) -> Problem:
    return Problem(
        subject=["pool"],
        severity=Severity.WARNING,
        queues=sorted(starved),
        since=min(group.first_at for groups in starved.values() for group in groups),
        ongoing=True,
        summary=f"{prose.plural(_count(starved), 'job')} timed out waiting for a connection from their own pool.",
        explanation=f"This server has room, with {limit.used:,} of {limit.allowed:,} in use. If it is the one that "
        "they connect to, the pool or the pooler is too small for the jobs that run at once, or leaks connections.",
        evidence={"limit": "pool", "used": limit.used, "allowed": limit.allowed, "jobs": _count(starved)},
        advice=[
            Advice(Risk.NONE, "Check that every job gives its connection back, on errors too."),
            Advice(Risk.NONE, "Make the pool larger than the workers' concurrency, or lower that."),
        ],
        avoid=["Do not raise max_connections: the server is not the limit."],
        proof=remedies.ServerProof(remedies.ServerTopic.CONNECTIONS),
        jobs_affected=_count(starved),
        hints=CauseHints(
            clause="the application's connection pool ran dry",
            rules_out=[Effect.STOPS_WORKERS],
            shared_keys=_marks(starved, snapshot),
        ),
    )
