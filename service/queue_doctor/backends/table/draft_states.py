"""Guesses which rows of a table are in which state: by the words in its status column, or else by its other columns."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeGuard

from queue_doctor.backends.table.block import Block
from queue_doctor.backends.table.columns import NUMBERS, TIMES
from queue_doctor.backends.table.mapping import PER_SECOND, STATES
from queue_doctor.backends.table.profile import LONGEST_VALUE, Profile, word_of
from queue_doctor.backends.table.words import (
    CANCEL_TIMES,
    FINAL_FAILURES,
    FLAGS,
    LOCK_TIMES,
    STATE_WORDS,
    bare,
    by_likelihood,
    meaning_of,
)
from queue_doctor.db.sql import Row
from queue_doctor.text import prose

_MOST_VALUES = 30
_USUAL_WORDS = {"waiting": 3, "running": 5, "completed": 5, "failed": 3}
"""For a state that no row was in, how many of its usual words are listed."""
_DAY = 86_400
_FAR_AHEAD = 5e9
_SET: dict[str, object] = {"isNull": False}


def is_time(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and value > 0


def per_second(size: float) -> tuple[str, int]:
    """The unit of a time since 1970, by its size."""
    return next(((unit, per) for unit, per in PER_SECOND.items() if size < per * _FAR_AHEAD), ("seconds", 1))


def draft_states(profile: Profile, chosen: Mapping[str, str], block: Block) -> dict[str, list[str]]:
    """Returns the states that it has found, each with its values of the status column."""
    if "state" not in chosen:
        return {state: [] for state in _by_other_columns(profile, chosen, block)}
    column = chosen["state"]
    block.put("state", column, "by its name")
    declared, default = profile.declared_values(column), profile.default_value(column)
    values = [each for each in profile.known_values(column) if len(each) <= LONGEST_VALUE][:_MOST_VALUES]
    rows = {value: [row for row in profile.rows if word_of(row.get(column)) == value] for value in values}
    states: dict[str, list[str]] = defaultdict(list)
    for value in values:
        states[_state_of(value, rows, chosen, default, profile.now) or ""].append(value)
    if unknown := states.pop("", None):
        counted = prose.listing(f"{prose.key(value)} ({prose.plural(len(rows[value]), 'row')})" for value in unknown)
        how = "Add each to states.waiting, running, completed, failed, retrying, cancelled or parked."
        block.ask(f"What does {prose.name(column)} mean by {counted}? {how}")
    is_open = not declared and profile.table.types[column] not in (*NUMBERS, "boolean") and (states or not values)
    if (not values or (is_open and not profile.rows)) and not profile.why_no_rows:
        block.ask(f"No row shows which words {prose.name(column)} takes. Check the states, or draft it again later.")
    if "dueAt" in chosen and not states["retrying"]:
        for value in (value for value in states["failed"] if _is_weaker(value, values)):
            block.ask(f"Does a job that is {prose.key(value)} run again? If so, move that word to states.retrying.")
    # Some applications call a job off by a time alone, and leave its status as it was.
    called_off = [{column: states["waiting"], name: _SET} for name in _cancel_times(profile) if states["waiting"]]
    for state in reversed(STATES):
        if state == "cancelled" and called_off:
            block.put("states.cancelled", [*states[state], *called_off], "called off before it ran")
        elif own := states.get(state):
            block.put(f"states.{state}", *_with_limit(state, own, rows, chosen, profile.now))
        elif is_open and state in _USUAL_WORDS:
            spell = _spelling(values)
            usual = [spell(word) for word in STATE_WORDS[state].split()[: _USUAL_WORDS[state]]]
            block.put(f"states.{state}", [each for each in usual if each not in values], "no row shows it: usual words")
    if "attempts" in chosen and "maxAttempts" in chosen and not states["retrying"]:
        retried = [value for value in states["failed"] if _is_retried(rows[value], chosen, profile.now)]
        if retried:
            block.put("states.retrying", retried, "they have attempts left")
    return states


def _cancel_times(profile: Profile) -> list[str]:
    times = (name for name, kind in profile.table.types.items() if kind in TIMES and name not in profile.never_null)
    return by_likelihood(times, CANCEL_TIMES, are_times=True)


def _spelling(values: Sequence[str]) -> Callable[[str], str]:
    if values and all(value.isupper() for value in values):
        return str.upper
    return str.capitalize if values and all(value[:1].isupper() for value in values) else str.lower


def _state_of(
    value: str, rows: Mapping[str, Sequence[Row]], chosen: Mapping[str, str], default: str | None, now: float
) -> str | None:
    state, words, own = meaning_of(value), {bare(each) for each in rows}, rows[value]
    if value == default and state is None:
        return "waiting"
    has_no_running_word = all(meaning_of(each) != "running" for each in rows)
    if bare(value) == "pending" and words & {"queued", "enqueued"} and has_no_running_word:
        return "running" if own and all(is_time(row.get(chosen.get("startedAt", ""))) for row in own) else state
    # Rows that are never taken again would pass for a queue that has stopped.
    return "retrying" if state == "failed" and _is_weaker(value, rows) and _will_run_soon(own, chosen, now) else state


def _is_weaker(failure: str, values: Iterable[str]) -> bool:
    """Whether another word for a failure sounds more final."""
    words = set(map(bare, values))
    return bare(failure) not in FINAL_FAILURES and (
        not words.isdisjoint(FINAL_FAILURES) or (bare(failure) == "errored" and "failed" in words)
    )


def _will_run_soon(rows: Sequence[Row], chosen: Mapping[str, str], now: float) -> bool:
    """Whether some of the jobs are due later, and none has been left for a day."""
    dues = ([at for key in ("dueAt", "retryAt") if is_time(at := row.get(chosen.get(key, "")))] for row in rows)
    times = [max(some) / per_second(max(some))[1] for some in dues if some]
    return bool(times) and max(times) > now and min(times) > now - _DAY


def _is_retried(rows: Sequence[Row], chosen: Mapping[str, str], now: float) -> bool:
    """Whether one word is used both for the jobs that have attempts left, which then run again, and for the rest."""
    has_more = [row for row in rows if (row[chosen["attempts"]] or 0) < (row[chosen["maxAttempts"]] or 0)]
    return _will_run_soon(has_more, chosen, now)


def _with_limit(
    state: str, values: list[str], rows: Mapping[str, Sequence[Row]], chosen: Mapping[str, str], now: float
) -> tuple[object, str]:
    """The state's values, and the reason for them."""
    why = "the first is what printed SQL sets" if state == "waiting" and values[1:] else "by the words"
    if state != "failed" or "attempts" not in chosen or "maxAttempts" not in chosen:
        return values, why
    used_up = {chosen["attempts"]: {"atLeast": chosen["maxAttempts"]}}
    retried = [value for value in values if _is_retried(rows[value], chosen, now)]
    return [{chosen["state"]: value} | used_up if value in retried else value for value in values], why


def _by_other_columns(profile: Profile, chosen: Mapping[str, str], block: Block) -> list[str]:
    types = profile.table.types
    flags = [name for name in types if types[name] == "boolean"]
    found: dict[str, list[dict[str, object]]] = {
        state: [{name: True} for name in by_likelihood(flags, words)[:1]] for state, words in FLAGS.items()
    }
    found["cancelled"] += [{name: _SET} for name in _cancel_times(profile)]
    ended, error, started = (chosen.get(key) for key in ("finishedAt", "error", "startedAt"))
    if ended and not found["completed"]:
        found["completed"].append({ended: _SET})
    has_error: dict[str, object] = {error: _SET if "json" in types[error] else _SET | {"isNot": ""}} if error else {}
    ended_badly = [each | has_error for each in found["completed"] if has_error]
    if (failed := chosen.get("failedAt")) and not bare(failed).startswith("last"):
        found["failed"].append({failed: _SET})
    elif "attempts" not in chosen:
        found["failed"] += ended_badly
    if not found["running"]:
        # A start is often kept while a job awaits its retry, but a lock is given up.
        locks = by_likelihood(
            [name for name in types if types[name] in TIMES or name == started], LOCK_TIMES, are_times=True
        )
        claims = [*locks, chosen.get("worker"), started if started and "attempt" not in bare(started) else None]
        if "leaseEndsAt" in chosen:
            found["running"].append({chosen["leaseEndsAt"]: {"inFuture": True}})
        elif claim := next(filter(None, claims), None):
            found["running"].append({claim: _SET})
    if "attempts" in chosen and not found["failed"]:
        if "maxAttempts" in chosen and "retr" not in bare(chosen["maxAttempts"]):
            idle = {
                name: _negated(test) for each in found["running"] + found["completed"] for name, test in each.items()
            }
            used_up = {chosen["attempts"]: {"atLeast": chosen["maxAttempts"]}}
            found["failed"] += [used_up | each for each in (idle, *ended_badly)]
        else:
            example = f"states.failed = {{ {prose.name(chosen['attempts'])} = {{ atLeast = 5 }} }}"
            block.ask(f"Does a job stay once it has used up its attempts? If so, say so, as in {example}.")
    marks = {name for some in found.values() for each in some for name, test in each.items() if test == _SET}
    if always_set := sorted(marks & profile.never_null):
        # Every row would be in that state, which could pass for health. With no states, every row waits.
        named = prose.name(always_set[0])
        block.ask(f"What does {named} hold until it is set? Give that as its none, and the states, or draft it later.")
        return []
    for state in (state for state in STATES if found.get(state)):
        conditions = found[state]
        block.put(f"states.{state}", conditions if conditions[1:] else conditions[0], "it has no status column")
    block.put("states.waiting", {}, "every other row")
    return [state for state in found if found[state]]


def _negated(test: object) -> object:
    return {name: not value for name, value in test.items()} if isinstance(test, dict) else not test
