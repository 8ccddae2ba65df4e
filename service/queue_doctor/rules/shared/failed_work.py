"""The advice and the hints for jobs that have failed with one error, whichever rule found them."""

import hashlib
from collections.abc import Iterator, Sequence
from datetime import datetime

from queue_doctor.model import remedies
from queue_doctor.model.failures import ErrorClass, ErrorGroup
from queue_doctor.model.queues import settings_of
from queue_doctor.model.slices import Slices, TroubledSlice
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.verdict import Advice, Risk
from queue_doctor.rules.shared.playbooks import PLAYBOOKS
from queue_doctor.triage.fingerprint import Error, fingerprint
from queue_doctor.triage.selector import select_errors

_RETRY_BATCH = 50
_COPIES = "Do not both retry these jobs and redrive their copies in the dead-letter queue: the work would run twice."
_OF_ONE_JOB = (ErrorClass.BUG, ErrorClass.VALIDATION, ErrorClass.NOT_FOUND, ErrorClass.DATABASE, ErrorClass.UNKNOWN)
"""The errors that a single job of a batch can cause."""


def digest_of_error(error: ErrorGroup) -> str:
    return hashlib.sha256(fingerprint(error.sample).encode(errors="replace")).hexdigest()[:16]


def _key(queue: str, error: Error | None) -> tuple[str, str | None]:
    return queue, None if error is None or error.is_family else error.fingerprint


def slice_of(snapshot: Snapshot, queue: str, error: Error | None) -> TroubledSlice | None:
    """With no error, that of all the queue's failures."""
    slices = snapshot.get(Slices)
    return slices.of_failures.get(_key(queue, error)) if slices else None


def batch_size(snapshot: Snapshot, queue: str, error: Error) -> int | None:
    slices = snapshot.get(Slices)
    return slices.batch_sizes.get(_key(queue, error)) if slices and error.error_class in _OF_ONE_JOB else None


def avoid_for(snapshot: Snapshot, queue: str, error: Error) -> list[str]:
    settings = settings_of(snapshot, queue)
    has_copies = bool(settings and settings.dead_letter and settings.copies_dead_letters)
    return [*PLAYBOOKS[error.error_class].avoid, *[_COPIES] * has_copies]


def first_steps(snapshot: Snapshot, queue: str, error: Error, *, ongoing: bool) -> Iterator[Advice]:
    first, *others = PLAYBOOKS[error.error_class].first_steps
    if batch_size(snapshot, queue, error):
        step = "Find the job at fault: have the worker take one job at a time, and see which one fails."
        yield Advice(Risk.NONE, step, remedies.Tune(remedies.Lever.BATCHES))
    if (found := slice_of(snapshot, queue, error)) and found.slice.by != "task":
        yield Advice(
            Risk.NONE, "Start with what is particular to the jobs in evidence.slice, since the others succeed."
        )
    yield from (
        Advice(Risk.NONE, step) for step in ("Unless the cause is known to be gone: " * (not ongoing) + first, *others)
    )


def retry_step(
    snapshot: Snapshot, queue: str, error: Error, in_queue: Sequence[ErrorGroup], start: datetime, end: datetime
) -> Advice:
    """Ending at the snapshot keeps a job that fails again out of the next batch."""
    settings, found = settings_of(snapshot, queue), slice_of(snapshot, queue, error)
    # Where the task stands in for the error, the retry keeps to it already.
    is_implied = found and error.is_only_a_task and found.slice.by == "task"
    only = found.slice if found and found.can_be_selected and not is_implied else None
    selector, policy = select_errors(error.groups, in_queue), settings.policy if settings else None
    return Advice(
        Risk.RERUNS,
        f"{PLAYBOOKS[error.error_class].retry_when}, retry one job as a trial. If it succeeds, raise the LIMIT to "
        f"{_RETRY_BATCH} and repeat until none is left.",
        remedies.RetryFailed(queue, selector, start, min(end, snapshot.now), 1, policy, only),
    )
