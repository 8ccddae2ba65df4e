"""Recovery SQL for a mapped table, worked out from what its block says about each state."""

from collections.abc import Sequence

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.pasted import chosen_by
from queue_doctor.backends.table.jobs import TableJobs
from queue_doctor.db.sql import identifier
from queue_doctor.model import remedies as do
from queue_doctor.model.report import Command
from queue_doctor.model.verdict import Risk

_CAVEAT = "This SQL follows from the table's block, so first check it against how the application does the same."
_ROW_LOCK = (
    "Stop the worker, or end its database session. Its transaction holds the job's row, and another worker can take "
    "the job as soon as that ends."
)


def commands_for(jobs: TableJobs, installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    system = installed.system

    def change(statement: str | None, *phases: Phase) -> list[Command]:
        is_elsewhere = any(system.rows[phase].source for phase in phases if phase in system.rows)
        if not statement or is_elsewhere or jobs.read.table.is_view:
            return []
        return [Command(sql=f"{statement}\nWHERE {chosen_by(system, remedy)};", avoid=(_CAVEAT,))]

    match remedy:
        case do.RetryFailed():
            return change(_make_waiting(jobs, "failed"), Phase.FAILED)
        case do.ReleaseStuck() | do.TakeBack() if jobs.is_claimed_by_row_locks:
            return [Command(step=_ROW_LOCK, risk=Risk.RERUNS)]
        case do.ReleaseStuck() | do.TakeBack():
            return change(_make_waiting(jobs, "running"))
        case do.ParkJobs() if due := jobs.read.part.due_at:
            later = jobs.times["due_at"].encoded("now() + interval '5 years'")
            return change(_make_waiting(jobs, "running", {due.column: later}))
        case do.DeleteFailed():
            return change(f"DELETE FROM {jobs.source}", Phase.FAILED)
        case do.DeleteLeftovers():
            return change(f"DELETE FROM {jobs.source}", Phase.FAILED, Phase.COMPLETED, Phase.CANCELLED)
    return []


def _make_waiting(jobs: TableJobs, state: str, more: dict[str, str] | None = None) -> str | None:
    """An UPDATE that takes a row out of a state and makes it wait. None if the block does not show how."""
    part, read, conditions = jobs.read.part, jobs.read, jobs.states.conditions

    def unset(name: str) -> str:
        return read.none("states", name) or "NULL"

    kept = {each.column for each in (part.created_at, part.due_at, part.updated_at) if each}
    marks = (part.started_at, part.finished_at, part.failed_at, part.heartbeat_at, part.lease_ends_at, part.worker)
    cleared = (each.column for each in marks if each and not each.path and each.column not in kept)
    values = {name: read.none("states", name) or "DEFAULT" for name in cleared}
    if state == "failed":
        values |= {part.attempts: "0"} if part.attempts else {}
        for key in ("due_at", "retry_at"):
            values |= {getattr(part, key).column: jobs.times[key].encoded("now()")} if key in jobs.times else {}
    waiting = (conditions.get("waiting") or conditions["retrying" if "retrying" in conditions else "parked"])[0]
    for name, test in waiting.items():
        if test.is_ or test.is_null:
            values[name] = read.value("states.waiting", name, test.is_[0]) if test.is_ else unset(name)
    for condition in conditions.get(state, ()):
        for name, test in condition.items():
            if name not in waiting and (test.is_null is False or test.in_future):
                values[name] = unset(name)
            elif name not in waiting and test.is_ in ([True], [False]) and read.type_of(name) == "boolean":
                values[name] = str(test.is_ == [False]).lower()
        if values.keys().isdisjoint(condition):
            return None
    settings = ",\n  ".join(f"{identifier(name)} = {value}" for name, value in (values | (more or {})).items())
    return f"UPDATE {jobs.source}\nSET {settings}" if settings else None
