"""Tells a key that is blocked from one that is merely in use."""

from collections import defaultdict
from dataclasses import replace

from queue_doctor.model.backlog import Backlogs
from queue_doctor.model.keys import HeldKey, HeldKeys, Holder
from queue_doctor.model.queues import Queues
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.rules.shared.stuck import is_unusually_stuck

_HANDOVER_SECONDS = 60


def find_blocked_keys(snapshot: Snapshot, tuning: Tuning) -> dict[str, list[HeldKey]]:
    """By queue, the key that holds up the most first."""
    held = snapshot.get(HeldKeys)
    blocked: dict[str, list[HeldKey]] = defaultdict(list)
    for key in sorted(held.keys if held else (), key=lambda key: (-key.waiting, key.key)):
        if _cannot_move(key, snapshot, tuning) and not _may_be_unattended(key, snapshot):
            blocked[key.queue].append(key)
        elif starving := _as_starving_others(key, snapshot, tuning):
            blocked[key.queue].append(starving)
    return dict(blocked)


def find_latent_keys(snapshot: Snapshot, tuning: Tuning) -> dict[str, list[HeldKey]]:
    """The keys that would stop a worker, where nothing shows that one is trying."""
    latent: dict[str, list[HeldKey]] = defaultdict(list)
    for key in sorted(snapshot[HeldKeys].keys, key=lambda key: (-key.waiting, key.key)):
        if _may_be_unattended(key, snapshot) and _cannot_move(key, snapshot, tuning):
            latent[key.queue].append(key)
    return dict(latent)


def _may_be_unattended(key: HeldKey, snapshot: Snapshot) -> bool:
    """An application that is simply switched off leaves the same cache, and the same jobs in line."""
    if key.holder not in (Holder.CACHED, Holder.BATCHED) or not key.held_since:
        return False
    backlogs, queues = snapshot.get(Backlogs), snapshot.get(Queues)
    signs = [backlogs.last_taken_anywhere_at if backlogs else None]
    signs += [queue.supervised_at for queue in queues.by_name.values()] if queues else []
    since = key.held_since
    return not any(sign and sign > since + (snapshot.now - since) / 2 for sign in signs)


def is_certain(key: HeldKey) -> bool:
    """Age alone, with no expiry to hold it against, is never sure enough to wake someone."""
    if key.holder in (Holder.DEFERRED, Holder.BUSY, Holder.BATCHED):
        # The order may be meant, a job that is running will end, and the size of a batch is only inferred.
        return False
    return not key.run or bool(key.run.lease_ends_at or key.run.heartbeat_seconds or key.run.expiry_seconds)


def _as_starving_others(key: HeldKey, snapshot: Snapshot, tuning: Tuning) -> HeldKey | None:
    if key.holder is not Holder.RUNNING or not key.others_since or not key.held_since:
        return None
    since = max(key.held_since, key.others_since)
    is_long = (snapshot.now - since).total_seconds() > tuning.for_queue(key.queue).not_draining_after_seconds
    return replace(key, holder=Holder.BUSY, held_since=since, run=None) if is_long else None


def _cannot_move(key: HeldKey, snapshot: Snapshot, tuning: Tuning) -> bool:
    if key.holder is Holder.RUNNING:
        return key.run is not None and is_unusually_stuck(key.run, snapshot, tuning)
    if key.holder is Holder.FAILED or key.held_since is None:
        return True
    patience = tuning.for_queue(key.queue).not_draining_after_seconds
    grace = min(patience, _HANDOVER_SECONDS) if key.holder is Holder.GONE else patience
    return (snapshot.now - key.held_since).total_seconds() > grace
