"""Keys that two rules put on their faults, to show that both are about the very same job, error or lock."""

from collections.abc import Iterable

from queue_doctor.model.failures import ErrorGroup, RawError
from queue_doctor.model.queues import settings_of
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.triage.fingerprint import fingerprint

CONNECTIONS_WAITING = "connections that wait for a lock"


def job(queue: str, job_id: str) -> str:
    return f"job {job_id} in {queue}"


def stuck_in(queue: str) -> str:
    return f"stuck in {queue}"


def keys_of(queue: str) -> str:
    return f"keys of {queue}"


def backlog(queue: str, group: str | None = None) -> str:
    return f"backlog {group!r} of {queue}"


def error(queue: str, raised: RawError) -> str:
    return f"error {fingerprint(raised)} in {queue}"


def errors(snapshot: Snapshot, queue: str, groups: Iterable[ErrorGroup]) -> set[str]:
    """In the queue itself, and in the one that takes its dead letters."""
    settings = settings_of(snapshot, queue)
    places = [queue, settings.dead_letter] if settings and settings.dead_letter else [queue]
    return {error(place, group.sample) for group in groups for place in places}
