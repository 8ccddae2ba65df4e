"""What a queue system must provide in order to be changed. The library must not be able to tell the difference."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from pydantic import JsonValue

from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.job_change import JobChange
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.privileges import Privilege
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import bound, digest_of
from queue_doctor.db.transaction import Transaction
from queue_doctor.model.changes import Action, JobRef, JobSelection, NewJob, Target
from queue_doctor.model.errors import WriteError
from queue_doctor.model.recoveries import RECOVERIES, Recovery
from queue_doctor.model.remedies import Unschedule
from queue_doctor.text.identifiers import digest_in

SAMPLE_JOBS = 5
"""How many of a queue's jobs a `Change` shows."""
DELETION_BATCH = 2000
_NO_SUCH_STEP = "It has no such action. Follow the steps that diagnose gives for it."


@dataclass(frozen=True)
class Progress:
    count: int
    is_finished: bool = True
    """If not, the change is carried out again, in a new transaction, so that no lock is held for long."""
    job_id: str | None = None
    """The id of a job that was added."""
    note: str | None = None


@dataclass(frozen=True)
class Change:
    """A change to a queue as a whole, worked out and not yet made."""

    count: int
    """The jobs or schedules that it affects. For a pause, 1, or 0 if the queue is already so."""
    carry_out: Callable[[Transaction], Awaitable[Progress]]
    """First called in the transaction that planned it."""
    sample: Sequence[Target] = ()
    released_parents: Sequence[JobRef] = ()
    other_queues: Sequence[str] = ()
    """The other queues in which the action changes or removes something too."""
    erases: Mapping[str, JsonValue] = field(default_factory=dict)
    """For the audit log: what will be gone afterwards. No payloads."""
    notes: Sequence[str] = ()


class Operator:
    """One queue system in one schema. Nothing but `apply` and a `Change`'s `carry_out` writes.

    Every method may raise `WriteError`. The plans also raise `NotFoundError`, `RefusedError` and `BadArgumentError`.
    In statements, a query's purpose completes "Could not ...".
    """

    privileges: ClassVar[Sequence[Privilege]] = ()
    """All that its actions need of the write role. Every call checks them first, so a dry run does too."""
    cannot: ClassVar[Mapping[Action, str]] = {}
    """Why this system has no such action, and what to do instead. It implements all others."""
    id_type: ClassVar[IdType]

    def __init_subclass__(cls) -> None:
        """A system has only the recoveries that it lists privileges for."""
        has = {action for privilege in cls.privileges for action in privilege.actions}
        cls.cannot = {**{action: _NO_SUCH_STEP for action in RECOVERIES if action not in has}, **cls.cannot}

    def __init__(self, schema: Schema) -> None:
        self.layout = SchemaLayout(schema)

    @staticmethod
    def more_grants(schema: str, role: str) -> Sequence[str]:
        """What the write role gets beyond `privileges`. Both names come quoted. They must be safe to run again."""
        return ()

    def why_not(self, action: Action) -> str | None:
        """To be extended where it depends on the installed version."""
        return self.cannot.get(action)

    async def selected(self, transaction: Transaction, queue: str, selection: JobSelection) -> tuple[str, str]:
        """The column of a job's id, and a FROM and WHERE for the jobs of a selection."""
        raise NotImplementedError

    async def select(
        self, transaction: Transaction, queue: str, selection: JobSelection, after: str | None, limit: int
    ) -> Sequence[str]:
        """The ids of the next jobs, in an order that `after`, the last id of the batch before, continues."""
        column, jobs = await self.selected(transaction, queue, selection)
        await walk_by_index(transaction)
        text = (
            f"SELECT {column}::text AS job_id {jobs} AND {self.is_after(column, after)} ORDER BY {column} LIMIT {limit}"
        )
        return [row["job_id"] for row in await transaction.rows("find the jobs", text)]

    def is_after(self, column: str, job_id: str | None) -> str:
        return "true" if job_id is None else f"{column} > {bound(job_id)}::{self.id_type.sql}"

    def id_array(self, ids: Iterable[str]) -> str:
        """As a subquery, it is cast once and not for every row, and the planner goes by the primary key."""
        return f"ARRAY(SELECT unnest({bound(list(ids))})::{self.id_type.sql})"

    def spellings(self, ids: Iterable[str]) -> dict[str, str]:
        """By each id as PostgreSQL prints it, the caller's first spelling. What cannot be an id is left out."""
        spelt: dict[str, str] = {}
        for each in ids:
            if (stored := self.id_type.stored(each)) is not None:
                spelt.setdefault(stored, each)
        return spelt

    async def true_ids(self, transaction: Transaction, queue: str, ids: Sequence[str]) -> Sequence[str]:
        """To be overridden where applications choose their jobs' ids, which are then sometimes shown masked."""
        return ids

    async def inspect(
        self,
        transaction: Transaction,
        action: Action,
        queue: str,
        ids: Sequence[str],
        only: JobSelection | None,
        force: bool,
    ) -> Sequence[Target]:
        """Locks the jobs, in a fixed order, unless it is a dry run.

        Leaves out a job that does not exist, whatever its id looks like, or that no longer belongs to `only`.
        A target's id is spelt as the caller spelt it.
        """
        raise NotImplementedError

    async def apply(self, transaction: Transaction, action: Action, queue: str, targets: Sequence[Target]) -> None:
        """Given jobs that `inspect` has locked and not refused. It does all of them, or raises."""
        raise NotImplementedError

    def change_for(self, queue: str, recovery: Recovery) -> JobChange:
        """The statement that a finding prints for this recovery."""
        raise NotImplementedError

    async def plan_add(self, transaction: Transaction, queue: str, job: NewJob) -> Change:
        raise NotImplementedError

    async def plan_pause(self, transaction: Transaction, queue: str, *, paused: bool) -> Change:
        raise NotImplementedError

    async def plan_unschedule(self, transaction: Transaction, removal: Unschedule) -> Change:
        """Given one key."""
        raise NotImplementedError

    async def plan_obliterate(self, transaction: Transaction, queue: str, *, force: bool) -> Change:
        """Refuses while jobs are active, unless forced."""
        raise NotImplementedError


def is_selected(selection: JobSelection, finished_at: str, error: str) -> str:
    """A condition for the selection's times and its phrase."""
    tests = [f"{finished_at} < {bound(selection.finished_before)}"]
    if selection.finished_from:
        tests.append(f"{finished_at} >= {bound(selection.finished_from)}")
    if selection.reason_contains is not None:
        tests.append(f"strpos(lower({error}), lower({bound(selection.reason_contains)})) > 0")
    return " AND ".join(tests)


def require_all(changed: int, targets: Sequence[Target]) -> None:
    if changed != len(targets):
        raise WriteError(
            "The database passed over some of the jobs, so the batch was undone. Look for a trigger on the table, or "
            "a change to the library's functions."
        )


async def walk_by_index(transaction: Transaction) -> None:
    """A planner that expects few matches would scan and sort the whole table again for every batch."""
    await transaction.rows("prefer the index", "SET LOCAL enable_sort = off")


async def unmasked(transaction: Transaction, column: str, rows: str, given: Sequence[str]) -> list[str]:
    """Finds the real ids, in a FROM and WHERE, for those that a caller gives masked. Others stay as given."""
    if not (digests := [digest for digest in map(digest_in, given) if digest]):
        return list(given)
    digest = digest_of(column)
    text = f"SELECT {column} AS id, {digest} AS digest {rows} AND {digest} = ANY ({bound(digests)})"
    by_digest = {row["digest"]: row["id"] for row in await transaction.rows("find the masked ids", text)}
    return [by_digest.get(digest_in(each), each) for each in given]
