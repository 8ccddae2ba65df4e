from collections.abc import Iterator, Sequence
from dataclasses import replace

from queue_doctor.model import remedies
from queue_doctor.model.backlog import Backlogs
from queue_doctor.model.effects import Effect
from queue_doctor.model.keys import HeldKey, HeldKeys, Holder
from queue_doctor.model.queues import Queues
from queue_doctor.model.snapshot import Snapshot
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import Advice, CauseHints, Problem, Risk, Severity
from queue_doctor.rules.shared import shared_keys
from queue_doctor.rules.shared.backlog import LONG
from queue_doctor.rules.shared.keys import find_blocked_keys, find_latent_keys, is_certain
from queue_doctor.rules.shared.rule import rule
from queue_doctor.text import prose
from queue_doctor.triage.fingerprint import display

_LISTED = 5
_EFFECTS = (Effect.HOLDS_A_KEY, Effect.LEAVES_JOBS_UNTAKEN, Effect.DELAYS_JOBS)
_STORIES = {
    Holder.RUNNING: (
        "The holder is marked as running, but is stuck.",
        "Check that the holder's worker is gone. If it is alive, stop it first.",
        "Once it is gone, have the holder taken back. It starts again from the top.",
    ),
    Holder.FAILED: (
        "The holder has failed for good, and keeps its place until it is retried or removed.",
        "Read the holder's error with job_detail, and fix the cause.",
        "Retry the holder. The jobs behind it then run in order.",
    ),
    Holder.PARKED: (
        "The holder is due to run again, but no worker can take it.",
        "Read the holder with job_detail, and check that a worker for it is running.",
        "Get the holder moving again.",
    ),
    Holder.DEFERRED: (
        "The holder is first in line, but was scheduled for later. The others wait for it, however many workers idle.",
        "Read the holder with job_detail, and decide whether the others have to run after it.",
        "If they need not, put the holder behind them.",
    ),
    Holder.GONE: (
        "The lock outlived its job, as when a job is deleted while it runs.",
        "Check that the worker which took the lock is no longer running that job.",
        "Release the lock.",
    ),
    Holder.BUSY: (
        "The holder may be running normally. But the next job with its key is first in line, so each fetch tries to "
        "start that one, breaks the unique index, and comes back empty without an error.",
        "Read the holder with job_detail, and decide whether the others can wait until it ends.",
        "If they cannot, put them ahead of the jobs with its key.",
    ),
    Holder.CACHED: (
        "Workers pass over the keys that the cache lists as running, and nothing has renewed it since the job ended.",
        "Check that the process which renews the cache is running, and read its log.",
        "Correct the cache.",
    ),
    Holder.BATCHED: (
        "Its workers have taken jobs in batches. The next batch holds two jobs with this key, so it breaks the unique "
        "index, and comes back empty without an error.",
        "Check that a worker is running, and look for unique violations in PostgreSQL's log.",
        "Have the workers take one job at a time.",
    ),
}
_HARMLESS_TO_FREE = (Holder.BUSY, Holder.CACHED, Holder.BATCHED)


@rule(
    "blocked-key",
    needs=[HeldKeys],
    uses=[Backlogs, Queues],
    causes=_EFFECTS,
    explained_by=[Effect.HOLDS_JOBS, Effect.KILLS_WORKERS, Effect.FAILS_JOBS],
    tolerated_lag_seconds=10,
)
def blocked_key(snapshot: Snapshot, tuning: Tuning) -> Iterator[Problem]:
    """Jobs that share a key wait for one job, and that job cannot move.

    ## Example
    Each customer's mails are sent in order. A worker dies holding one customer's key, and that customer gets no more
    mail while every dashboard shows a working queue.

    ## When it fires
    A key's holder is stuck, has failed for good, cannot be taken by any worker, or is gone, and jobs wait behind it or
    are being discarded. The finding names the holder of the key with the most jobs behind it. It is critical once that
    has lasted four times `notDrainingAfterSeconds`. Jobs that have waited for `notDrainingAfterSeconds` behind one that
    was scheduled for later are a warning.

    It also fires when fetches have been kept from due jobs for `notDrainingAfterSeconds`, with nothing stuck:

    | `holderState` | Meaning |
    | --- | --- |
    | `busy` | Each fetch collides with a running job's key in a unique index, so other keys starve. A warning |
    | `batched` | Each batch holds two jobs with one key, and collides in the same way. A warning |
    | `cached` | A stale cache lists the key as running, though no job is |

    The last two are a note if the whole application may be off: nothing has lately been taken or supervised anywhere.

    ## When it stays quiet
    A holder that is running normally, however many jobs with its own key wait for it, and one that is in its backoff.
    """
    blocked = find_blocked_keys(snapshot, tuning)
    for queue, keys in (find_latent_keys(snapshot, tuning) | blocked).items():
        problem = _fault(snapshot, keys, tuning.for_queue(queue).not_draining_after_seconds)
        yield problem if queue in blocked else _as_note(problem)


def _as_note(problem: Problem) -> Problem:
    doubt = " Nothing shows that any worker is running, so this may not be why the jobs wait."
    hints = replace(problem.hints, rules_out=_EFFECTS)
    return replace(problem, severity=Severity.INFO, explanation=problem.explanation + doubt, hints=hints)


def _fault(snapshot: Snapshot, keys: Sequence[HeldKey], patience: float) -> Problem:
    first, queue, waiting = keys[0], keys[0].queue, sum(key.waiting for key in keys)
    is_wedge = first.holder in _HARMLESS_TO_FREE
    held_for = (snapshot.now - first.held_since).total_seconds() if first.held_since else None
    # The holder's id would tell a caller about a queue that it may not see.
    holder_queue = first.run.queue if first.run else first.holder_queue or queue
    is_foreign = holder_queue != queue
    holder = f"job {prose.key(first.holder_id)}" if first.holder_id else "a lock with no job"
    holder = "a job of another queue" if is_foreign else holder
    clause = f"{_name(first)} of {prose.name(queue)} is held by {holder}"
    effects = [f"{prose.plural(first.waiting, 'job')} waiting"] if first.waiting or not first.drops_new_jobs else []
    effect = prose.listing([*effects, "new jobs for it discarded"] if first.drops_new_jobs else effects)
    others = len(keys) - 1
    verb = "is" if others == 1 else "are"
    more = f" {prose.plural(others, 'other key')} {verb} blocked too." if others else ""
    lasting = f" for {prose.duration(held_for)}" if held_for is not None else ""
    summary = f"{prose.name(queue)} is blocked on {_name(first)}: held by {holder}{lasting}, with {effect}."
    if is_wedge:
        clause, detail = _wedge(first, holder, lasting)
        summary = f"{clause[0].upper()}{clause[1:]}: {detail}."
    why, check, free = _STORIES[first.holder]
    return Problem(
        subject=[queue],
        severity=Severity.CRITICAL if is_certain(first) and (held_for or 0) >= LONG * patience else Severity.WARNING,
        queues=[queue],
        since=first.held_since,
        ongoing=True,
        summary=summary + more,
        explanation=why + (" In this version, jobs with other keys are held up too." if first.stalls_queue else ""),
        evidence={
            "key": prose.key(first.key),
            "holderId": None if is_foreign else first.holder_id,
            "holderState": first.holder,
            **({"holder": [{"queue": holder_queue, "id": first.holder_id}]} if is_foreign else {}),
            **({"holderError": display(first.error)} if first.error else {}),
            "waiting": waiting,
            **({"waitingWithOtherKeys": first.others_waiting} if first.others_waiting else {}),
            **({"otherKeys": [prose.key(key.key) for key in keys[1:_LISTED]]} if keys[1:] else {}),
        },
        advice=[
            Advice(Risk.NONE, check),
            Advice(Risk.REVERSIBLE if is_wedge else Risk.RERUNS, free, remedies.FreeKey(first, snapshot.now)),
            Advice(
                Risk.DESTRUCTIVE,
                "Only if it can never succeed, give it up. The rest then run without it.",
                remedies.SkipHolder(first),
                only_if_supported=True,
            ),
        ],
        avoid=["Do not send the waiting jobs again under another key: they would run out of order, and twice."],
        proof=remedies.Proof(remedies.Topic.KEYS, queue),
        jobs_affected=waiting + (first.others_waiting if is_wedge else 0),
        hints=CauseHints(clause=clause, shared_keys=set(_marks(first))),
    )


def _wedge(held: HeldKey, holder: str, lasting: str) -> tuple[str, str]:
    """The fault as a clause, and what it has led to."""
    queue, waiting = prose.name(held.queue), prose.plural(held.waiting, "job")
    if held.holder is Holder.CACHED:
        clause = f"a stale cache of running keys makes {queue} pass over {_name(held)}"
        return clause, f"no job with it is running, and {waiting} could not be fetched{lasting}"
    clause = f"fetches from {queue} collide with its unique index on {_name(held)}"
    if held.holder is Holder.BATCHED:
        return clause, f"each batch holds two jobs with that key, and nothing has been taken{lasting}"
    starved = prose.plural(held.others_waiting, "job")
    return clause, f"{holder} is running with that key, and {starved} with other keys could not be fetched{lasting}"


def _name(held: HeldKey) -> str:
    return f'key "{prose.key(held.key)}"' if held.key else "the empty key"


def _marks(held: HeldKey) -> Iterator[str]:
    yield shared_keys.keys_of(held.queue)
    if held.run:
        yield shared_keys.stuck_in(held.run.queue)
    if held.holder_id:
        yield shared_keys.job(held.run.queue if held.run else held.queue, held.holder_id)
    if held.error:
        yield shared_keys.error(held.queue, held.error)
