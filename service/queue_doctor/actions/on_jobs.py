"""Does one thing to many jobs: a batch to a transaction, and one job's trouble never stops the others."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from pydantic import JsonValue

from queue_doctor.actions.outcome import Outcome
from queue_doctor.actions.session import OUT_OF_TIME, Session
from queue_doctor.db.transaction import Transaction
from queue_doctor.model.changes import JobRef, JobSelection, Target
from queue_doctor.model.errors import AuditError, BatchError, ConnectionLostError, WriteError
from queue_doctor.text.identifiers import digest_in, shown_id
from queue_doctor.triage.fingerprint import display

BATCH = 500
_OUT_OF_SCOPE = "It would also change a job in a queue that this token may not touch."
_SLOT_TAKEN = "Another job in this call takes its place under the queue's policy. Do it once that one has run."


class JobRun:
    def __init__(
        self, session: Session, *, force: bool = False, wanted: Callable[[Target], bool] = lambda _target: True
    ) -> None:
        self.outcome = Outcome(session.request)
        self._session, self._request = session, session.request
        self._force, self._wanted = force, wanted
        self._limit: int | None = None
        self._is_indivisible = False
        # A dry run leaves the rows as they were, so it has to remember what its earlier batches would have done.
        self._slots: set[str] = set()
        self._children_gone: Counter[JobRef] = Counter()

    async def on_ids(self, ids: Sequence[str], only: JobSelection | None = None) -> Outcome:
        """Passes over those that no longer belong to `only`."""
        if any(map(digest_in, ids)):
            async with self._session.connection.transaction(is_dry_run=True) as transaction:
                ids = await self._session.operator.true_ids(transaction, self._request.queue, ids)
        await self._batch(list(dict.fromkeys(ids)), only)
        return self.outcome

    async def _inspect(
        self, transaction: Transaction, ids: Sequence[str], only: JobSelection | None
    ) -> Sequence[Target]:
        action, queue = self._request.action, self._request.queue
        return await self._session.operator.inspect(transaction, action, queue, ids, only=only, force=self._force)

    async def _apply(self, transaction: Transaction, targets: Sequence[Target]) -> None:
        await self._session.operator.apply(transaction, self._request.action, self._request.queue, targets)

    async def on_selection(self, selection: JobSelection, limit: int | None = None) -> Outcome:
        session, outcome, self._limit = self._session, self.outcome, limit
        after: str | None = None
        while outcome.stopped_because is None and (limit is None or outcome.count < limit):
            try:
                async with session.connection.transaction(is_dry_run=True) as transaction:
                    ids = await session.operator.select(transaction, self._request.queue, selection, after, BATCH)
            except WriteError as error:
                if after is None:
                    raise
                outcome.stopped_because = str(error)
                break
            if ids:
                await self._batch(ids, selection)
            if len(ids) < BATCH:
                break
            after = ids[-1]
        return outcome

    async def _batch(self, ids: Sequence[str], only: JobSelection | None) -> None:
        outcome = self.outcome
        if time.monotonic() > self._session.deadline:
            outcome.stopped_because = outcome.stopped_because or OUT_OF_TIME
        if outcome.stopped_because:
            outcome.left(() if only else ids, f"Not attempted. {outcome.stopped_because}")
            return
        try:
            await self._attempt(ids, only)
        except BatchError as error:
            if len(ids) == 1 or self._is_indivisible:
                outcome.left(ids, str(error))
            else:
                await self._batch(ids[: len(ids) // 2], only)
                await self._batch(ids[len(ids) // 2 :], only)
        except (WriteError, AuditError) as error:
            if not outcome.count and not outcome.unknown and not isinstance(error, ConnectionLostError):
                raise
            outcome.stopped_because = str(error)
            outcome.left((job_id for job_id in ids if not only and job_id not in outcome.unknown), f"Not done. {error}")

    async def _attempt(self, ids: Sequence[str], only: JobSelection | None) -> None:
        session, request, outcome = self._session, self._request, self.outcome
        chosen: list[Target] = []
        try:
            async with session.connection.transaction(is_dry_run=request.is_dry_run) as transaction:
                by_id = {target.id: target for target in await self._inspect(transaction, ids, only)}
                chosen, refused = self._sort([by_id[job_id] for job_id in ids if job_id in by_id])
                if chosen and not request.is_dry_run:
                    await request.record.intent(self._intent(chosen))
                    await self._apply(transaction, chosen)
        except ConnectionLostError as error:
            outcome.unknown += [target.id for target in chosen] if error.may_have_committed else []
            raise
        outcome.not_found += [job_id for job_id in ids if job_id not in by_id and not only]
        for job_id, reason in refused.items():
            outcome.left([job_id], reason)
        outcome.done(chosen)
        outcome.released(self._released_by(chosen))
        if request.is_dry_run:
            self._slots.update(target.slot for target in chosen if target.slot is not None)

    def _sort(self, targets: Sequence[Target]) -> tuple[list[Target], dict[str, str]]:
        chosen: list[Target] = []
        refused: dict[str, str] = {}
        slots: set[str] = set()
        for target in filter(self._wanted, targets):
            if self._limit is not None and self.outcome.count + len(chosen) >= self._limit:
                break
            if target.refusal:
                refused[target.id] = target.refusal
            elif not all(self._request.caller.scope.match(other.queue) for other in _others(target)):
                refused[target.id] = _OUT_OF_SCOPE
            elif target.slot in slots or target.slot in self._slots:
                refused[target.id] = _SLOT_TAKEN
            else:
                chosen.append(target)
                slots.update([] if target.slot is None else [target.slot])
        return chosen, refused

    def _released_by(self, targets: Sequence[Target]) -> list[JobRef]:
        gone = self._children_gone if self._request.is_dry_run else Counter()
        released = []
        for parent in (parent for target in targets for parent in target.parents):
            gone[parent.job] += 1
            if gone[parent.job] == parent.waits_for:
                released.append(parent.job)
        return released

    def _intent(self, targets: Sequence[Target]) -> dict[str, JsonValue]:
        others: list[JsonValue] = [
            {"queue": other.queue, "id": shown_id(other.id)} for target in targets for other in target.also_changes
        ]
        return {
            "source": self._request.source.name,
            "count": len(targets),
            "erases": states_and_errors(targets),
            **({"alsoChanges": others} if others else {}),
        }


def _others(target: Target) -> list[JobRef]:
    return [*target.also_changes, *(parent.job for parent in target.parents)]


def states_and_errors(targets: Sequence[Target]) -> list[JsonValue]:
    alike: dict[tuple[str, str | None], list[JsonValue]] = defaultdict(list)
    for target in targets:
        alike[target.state, display(target.error) if target.error else None].append(shown_id(target.id))
    return [{"state": state, "error": error, "jobIds": ids} for (state, error), ids in alike.items()]
