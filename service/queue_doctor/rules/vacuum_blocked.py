from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from queue_doctor.model import remedies
from queue_doctor.model.effects import Effect
from queue_doctor.model.server import Horizon, Keeper, Tables, TableStats
from queue_doctor.model.snapshot import Cause, Snapshot
from queue_doctor.model.thresholds import Thresholds, Tuning
from queue_doctor.model.verdict import Advice, BlindSpot, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared.rule import rule
from queue_doctor.rules.shared.sessions import STATS_GRANT, describe, name_of, private_words
from queue_doctor.text import prose

_DUE_FOR_VACUUM = 0.2
"""Autovacuum's own default: below this share of the live rows, dead rows are left to gather."""
_SWAMPED = 5
"""In multiples of the threshold."""
_DEAD_ROWS_PER_JOB = 5
_LATELY = timedelta(minutes=5)
_LONG_HOLD = timedelta(hours=1)
_SLOWS = "Every fetch has to step over them, so the queue slows down, and more workers make it worse."


@rule("vacuum-blocked", needs=[Tables], causes=[Effect.SLOWS_JOBS, Effect.SLOWS_DATABASE], tolerated_lag_seconds=0)
def vacuum_blocked(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem | BlindSpot]:
    """Dead rows are piling up in the queue's tables, because vacuum may not remove them.

    ## Example
    Someone leaves a transaction open in a SQL console and goes to lunch. Every job since leaves dead rows that cannot
    be removed, fetches get slower, and a backlog builds with no error anywhere.

    ## When it fires
    A table has `vacuumMinDeadRows` dead rows, and more than a fifth of its live ones. The finding names what holds
    the horizon: a transaction, a prepared transaction, a replication slot or a standby. It must have held it for
    `vacuumBlockedAfterSeconds`, or a vacuum must just have left the rows behind. That is only a note for a transaction
    known to be younger, until the dead rows are five times the threshold and outnumber the live. It is critical if that
    has lasted an hour. With nothing holding the horizon, it fires if autovacuum is off, or is not getting to the table.

    Without `grants --stats`, another role's transaction has no visible age, and may be listed as unchecked.

    ## When it stays quiet
    Dead rows between two vacuums, idle sessions, readers of another database, and slots that hold only the catalog.
    """
    tables, thresholds = snapshot[Tables], tuning.base
    piled = sorted((each for each in tables.tables if _is_piled(each, thresholds)), key=lambda each: -each.dead_rows)
    if not piled:
        return
    horizon = tables.horizons[0] if tables.horizons else None
    held = _held(horizon, piled, snapshot, thresholds) if horizon else None
    if held:
        yield held
    elif neglected := [table for table in piled if _is_neglected(table, snapshot, thresholds)]:
        yield _not_vacuumed(neglected)
    elif horizon and horizon.since is None:
        reason = f"{prose.name(piled[0].name)} has many dead rows, and we cannot see for how long"
        if horizon.keeper is Keeper.TRANSACTION:
            reason += f" session {horizon.name} has held the horizon. {STATS_GRANT}"
            yield BlindSpot(None, Cause.DENIED, reason, is_optional=True)
        else:
            yield BlindSpot(None, Cause.PENDING, f"{reason} a standby has held the horizon. The next vacuum will show.")


def _is_piled(table: TableStats, thresholds: Thresholds) -> bool:
    return table.dead_rows >= max(thresholds.vacuum_min_dead_rows, _DUE_FOR_VACUUM * table.live_rows)


def _is_swamped(table: TableStats, thresholds: Thresholds) -> bool:
    return table.dead_rows >= max(_SWAMPED * thresholds.vacuum_min_dead_rows, table.live_rows)


def _is_neglected(table: TableStats, snapshot: Snapshot, thresholds: Thresholds) -> bool:
    if table.is_being_vacuumed or (table.vacuumed_at and snapshot.now - table.vacuumed_at < _LONG_HOLD):
        return False
    if table.is_opted_out or not table.autovacuum_is_on:
        return True
    # Autovacuum looks once a minute, so one reading cannot tell a table that is starved from one that has just filled.
    earlier = snapshot.get_earlier(Tables)
    before = [each for each in earlier.tables if each.name == table.name] if earlier else []
    return any(_is_swamped(each, thresholds) for each in before) and _is_swamped(table, thresholds)


def _first_seen(horizon: Horizon, snapshot: Snapshot) -> datetime | None:
    earlier = snapshot.get_earlier(Tables)
    same = [
        each for each in (earlier.horizons if earlier else ()) if (each.name, each.xmin) == (horizon.name, horizon.xmin)
    ]
    return snapshot.earlier.now if same and snapshot.earlier else None


def _outlived_a_vacuum(table: TableStats, since: datetime | None, now: datetime) -> bool:
    if table.vacuumed_at is None or table.dead_rows <= _DEAD_ROWS_PER_JOB * table.inserted_since_vacuum:
        return False
    if since:
        return table.vacuumed_at >= since
    # Rows that a purge killed just after the vacuum would still count as changes since the last analyze.
    return now - table.vacuumed_at <= _LATELY and table.dead_rows > _DEAD_ROWS_PER_JOB * table.changed_since_analyze


def _held(horizon: Horizon, piled: Sequence[TableStats], snapshot: Snapshot, thresholds: Thresholds) -> Problem | None:
    now, since = snapshot.now, horizon.since or _first_seen(horizon, snapshot)
    is_old = horizon.is_idle_slot or bool(
        since and (now - since).total_seconds() >= thresholds.vacuum_blocked_after_seconds
    )
    is_proven = any(_outlived_a_vacuum(table, since, now) for table in piled)
    if not is_old and not is_proven:
        return None
    is_swamped = any(_is_swamped(table, thresholds) for table in piled)
    severity = Severity.WARNING if is_old or is_swamped or horizon.since is None else Severity.INFO
    if is_swamped and horizon.since and now - horizon.since >= _LONG_HOLD:
        severity = Severity.CRITICAL
    dead, keeper = sum(table.dead_rows for table in piled), _keeper(horizon)
    held_for = f" for {prose.duration(now - horizon.since)}" if horizon.since else ""
    is_hidden = horizon.keeper is Keeper.TRANSACTION and horizon.since is None
    return Problem(
        subject=[horizon.keeper, horizon.name],
        severity=severity,
        queues=[],
        since=since,
        ongoing=True,
        summary=f"Vacuum cannot clear {_where(piled)} of about {prose.plural(dead, 'dead row')}: {keeper} has held "
        f"the horizon{held_for}.",
        explanation=f"Rows that died since it began must be kept for it. {_SLOWS}"
        + (f" {STATS_GRANT}" if is_hidden else ""),
        evidence={
            "holder": horizon.keeper,
            **(describe(horizon.session) if horizon.session else {"name": prose.key(horizon.name)}),
            "ageInTransactions": horizon.age,
            **_figures(piled),
        },
        advice=[
            *_release(horizon),
            Advice(Risk.NONE, "Then vacuum, or wait for autovacuum.", remedies.Vacuum([each.name for each in piled])),
        ],
        avoid=["Do not run VACUUM FULL: it cannot remove these rows either, and stops the queue while it tries."],
        proof=remedies.ServerProof(remedies.ServerTopic.HORIZONS),
        jobs_affected=dead,
        private_words=private_words(horizon.session),
        hints=CauseHints(clause=f"{keeper} keeps vacuum from removing dead rows", rules_out=_ruled_out(piled)),
    )


def _keeper(horizon: Horizon) -> str:
    if horizon.session:
        lead = "a standby's feedback through" if horizon.keeper is Keeper.STANDBY else "a transaction in"
        return f"{lead} {name_of(horizon.session)}"
    noun = "replication slot" if horizon.keeper is Keeper.SLOT else "prepared transaction"
    return f'the {noun} "{prose.key(horizon.name)}"'


def _release(horizon: Horizon) -> Iterator[Advice]:
    if horizon.keeper is Keeper.TRANSACTION and horizon.session:
        yield Advice(Risk.NONE, "Find out whose transaction it is, and have it finished. It may be a backup.")
        end = remedies.EndSession(horizon.session)
        yield Advice(Risk.DESTRUCTIVE, "Otherwise end the session, which rolls its transaction back.", end)
    elif horizon.keeper is Keeper.PREPARED:
        yield Advice(Risk.NONE, "Ask the transaction manager that prepared it whether it should commit.")
        roll_back = remedies.RollBackPrepared(horizon.name)
        yield Advice(Risk.DESTRUCTIVE, "If it is orphaned and was not meant to commit, roll it back.", roll_back)
    elif horizon.is_idle_slot:
        yield Advice(Risk.NONE, "Nothing is connected to the slot. Bring its standby back, if it is still needed.")
        drop = remedies.DropSlot(horizon)
        yield Advice(Risk.DESTRUCTIVE, "Otherwise drop the slot. Its standby will have to be rebuilt.", drop)
    else:
        yield Advice(Risk.NONE, "On that standby, end the oldest query, or turn hot_standby_feedback off.")


def _not_vacuumed(tables: Sequence[TableStats]) -> Problem:
    dead, opted_out = sum(table.dead_rows for table in tables), [table for table in tables if table.is_opted_out]
    is_off = bool(opted_out) or not tables[0].autovacuum_is_on
    cause = "autovacuum is off" if is_off else "autovacuum is not getting to it"
    fix = "Turn autovacuum on for the server." if is_off else "See what the autovacuum workers are busy with."
    return Problem(
        subject=["autovacuum"],
        severity=Severity.WARNING,
        queues=[],
        since=tables[0].vacuumed_at,
        ongoing=True,
        summary=f"About {prose.plural(dead, 'dead row')} have gathered in {_where(tables)}, and {cause}.",
        explanation=f"No old transaction is in the way. {_SLOWS}",
        evidence={"holder": None, **_figures(tables)},
        advice=[
            Advice(Risk.NONE, "Vacuum now.", remedies.Vacuum([table.name for table in tables])),
            *(
                Advice(Risk.REVERSIBLE, "Turn autovacuum back on for the table.", remedies.EnableAutovacuum(table.name))
                for table in opted_out
            ),
            *([] if opted_out and tables[0].autovacuum_is_on else [Advice(Risk.NONE, fix)]),
        ],
        proof=remedies.ServerProof(remedies.ServerTopic.TABLES, [table.name for table in tables]),
        jobs_affected=dead,
        hints=CauseHints(
            clause=f"dead rows are not being vacuumed from {_where(tables)}", rules_out=_ruled_out(tables)
        ),
    )


def _where(tables: Sequence[TableStats]) -> str:
    return prose.name(tables[0].name) + (f" and {prose.plural(len(tables) - 1, 'other table')}" if tables[1:] else "")


def _ruled_out(tables: Sequence[TableStats]) -> list[Effect]:
    return [] if any(table.holds_jobs for table in tables) else [Effect.SLOWS_JOBS]


def _figures(tables: Sequence[TableStats]) -> dict[str, object]:
    worst = tables[0]
    return {
        "table": worst.name,
        "deadRows": worst.dead_rows,
        "liveRows": worst.live_rows,
        "lastVacuumAt": worst.vacuumed_at,
    }
