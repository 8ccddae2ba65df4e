"""One statement that changes jobs, which a finding prints and an action runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from queue_doctor.backends.declaration import IdType
from queue_doctor.db.sql import is_one_of, literal
from queue_doctor.model import recoveries
from queue_doctor.model import remedies as do
from queue_doctor.model.errors import BadArgumentError
from queue_doctor.model.report import Command
from queue_doctor.model.verdict import Risk


@dataclass(frozen=True)
class Changed:
    """A table whose rows a recovery changes, with SQL for what an answer and the audit log say of each."""

    table: str
    id_type: IdType
    queue: str
    state: str
    error: str = "NULL"
    id: str = "id"
    noun: str = "job"


@dataclass(frozen=True)
class JobChange:
    changed: Changed
    where: str
    """A condition for exactly the rows that the statement changes. Once changed, a row must no longer meet it."""
    statement: Callable[[str], str]
    """Given more of its condition, from the AND on: nothing in a finding, and one batch of ids in an action."""
    order: str | None = None
    limit: int | None = None
    is_indivisible: bool = False
    """Whether changing only some of the rows would do something else."""
    slot: str = "NULL"
    """SQL for `Target.slot`."""
    also_changes: str = "NULL::text[]"
    """SQL for the queue and id of a job that is changed with the row."""


def step_for(
    change: JobChange,
    queue: str,
    recovery: recoveries.Recovery,
    *avoid: str,
    step: str | None = None,
    risk: Risk | None = None,
) -> Command:
    return Command(sql=f"{change.statement('')};", tool=recovery.call_on(queue), step=step, risk=risk, avoid=avoid)


def has_id(id_type: IdType, ids: Iterable[str]) -> str:
    """What cannot be an id matches no job."""
    if id_type is IdType.TEXT:
        return is_one_of("id", ids)
    stored = [each for each in map(id_type.stored, ids) if each is not None]
    return f"id IN ({', '.join(stored if id_type is IdType.INTEGER else map(literal, stored))})" if stored else "false"


def require_arguments(recovery: recoveries.Recovery, needs: str = "", takes: str = "") -> None:
    """Refuses an optional argument that this case would ignore, since it may be meant to narrow the change."""
    for name, field in type(recovery).model_fields.items():
        if field.is_required():
            continue
        value = getattr(recovery, name)
        if name in needs.split() and value is None:
            raise BadArgumentError(f"Give {field.alias}: this queue system needs it here.")
        if name not in f"{needs} {takes}".split() and value != field.default:
            raise BadArgumentError(f"Leave out {field.alias}: this queue system has no use for it here.")


def holders_of(
    kind: type[recoveries.RunHolders | recoveries.ReleaseHolders], holding: do.Holding
) -> recoveries.Recovery:
    return kind(state=holding.state, since=holding.since, until=holding.as_of, name=holding.task, by_key=holding.by_key)
