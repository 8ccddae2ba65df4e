"""Drafts the block for a table, from the names and types of its columns and from a sample of its rows."""

import re
from dataclasses import dataclass, field, replace
from statistics import median

from queue_doctor.backends.table.block import Block
from queue_doctor.backends.table.columns import JSONS, NUMBERS, TIMES, WITHOUT_ZONE
from queue_doctor.backends.table.draft_states import draft_states, is_time, per_second
from queue_doctor.backends.table.profile import Profile
from queue_doctor.backends.table.words import LOCK_TIMES, OTHER_NAMES, TIME_NAMES, bare, by_likelihood, meaning_of
from queue_doctor.text import prose

_MEANINGS = {
    "createdAt": "when the job was added",
    "dueAt": "when it may run",
    "retryAt": "when it may run again",
    "startedAt": "when a worker took it",
    "finishedAt": "when it ended",
    "failedAt": "when it last failed",
    "updatedAt": "it stands in for a start or an end that has no column",
    "heartbeatAt": "a worker's sign of life",
    "leaseEndsAt": "when a worker's claim runs out",
    "task": "the kind of job",
    "payload": "what the job was given",
    "priority": "it is only shown",
    "attempts": "how often it was tried",
    "maxAttempts": "the limit on that",
    "resets": "how often it was taken back from a dead worker",
    "error": "its latest error",
    "worker": "who took it",
}
_MOST_QUEUES = 200
_FREE_TEXT = ("name", "command")
"""These name a kind of job in some tables, and each single job in others."""
_ZERO_TIMES = {0: "1970-01-01T00:00:00Z", -62_135_596_800: "0001-01-01T00:00:00Z"}
"""What is written for no time where NULL is not allowed. The second is Go's and .NET's."""
_OF_NO_STATE = re.compile("expir|deadline|timeout|delet|cancel|^last|^first")
_YEAR_2000 = 946_684_800
_CLOCK_SKEW = 20 * 60
_SLOW_HEARTBEAT_SECONDS = 300


@dataclass
class _Draft:
    profile: Profile
    block: Block
    chosen: dict[str, str] = field(default_factory=dict)
    """The column for each key."""
    with_none: set[str] = field(default_factory=set)

    def put(self, key: str, name: str, how: dict[str, object], why: str) -> None:
        self.with_none |= {name} if "none" in how else set()
        self.block.put(key, {"column": name} | how if how else name, why)

    def pick(self, key: str) -> str | None:
        types, are_times = self.profile.table.types, key in TIME_NAMES
        free = [name for name in types if name not in self.chosen.values() and _can_be(key, types[name])]
        words = TIME_NAMES[key] if are_times else OTHER_NAMES[key]
        # Without a status to go by, it may as well mean that a worker has the job.
        words += " delivered" * (key == "finishedAt" and "state" in self.chosen)
        names = by_likelihood(free, words, are_times=are_times)
        if key == "state":
            alike = [*names, *(name for name in free if re.search("stat(e|us)$", bare(name)))]
            names = [name for name in alike if any(map(meaning_of, self.profile.known_values(name)))] or names
        for name in names:
            if self._holds(key, name):
                return self.chosen.setdefault(key, name)
        return None

    def values(self, name: str) -> list[object]:
        return [row[name] for row in self.profile.rows if row.get(name) is not None]

    def numbers(self, name: str) -> list[float]:
        return [value for value in self.values(name) if isinstance(value, int | float)]

    def _holds(self, key: str, name: str) -> bool:
        """Whether the sample allows that the column is what its name says."""
        if key in ("queue", "task"):
            values = self.values(name)
            most = min(_MOST_QUEUES, len(values) / 2 - 1) if bare(name) in _FREE_TEXT else _MOST_QUEUES
            return len(set(values)) <= most and [name] != self.profile.key
        is_number = key in TIME_NAMES and self.profile.table.types[name] in NUMBERS
        return not is_number or max(filter(None, self.numbers(name)), default=_YEAR_2000) >= _YEAR_2000

    def time(self, key: str, name: str) -> None:
        value: dict[str, object] = {}
        numbers, why = self.numbers(name), _MEANINGS[key]
        if self.profile.table.types[name] in NUMBERS:
            others = (self.numbers(each) for other, each in self.chosen.items() if other in TIME_NAMES)
            alike = [each for each in numbers if each] or [each for some in others for each in some if each]
            is_wide = self.profile.table.types[name] != "integer"
            if not alike and is_wide:
                self.block.ask(
                    f"Is {prose.name(name)} in seconds or in milliseconds? No row shows it. Give {key} its unit."
                )
            else:
                value["unit"] = per_second(median(alike or [0]))[0]
                why += ". Its size gives the unit"
            value |= {"none": 0} if 0 in numbers or self.profile.default_value(name) == "0" else {}
        else:
            default = self.profile.default_value(name) or ""
            zeros = [text for at, text in _ZERO_TIMES.items() if at in numbers or default[:10] == text[:10]]
            value |= {"none": zeros[0]} if zeros else {}
        self.put(key, name, value, why)

    def zone(self) -> None:
        profile = self.profile
        names = {key: name for key, name in self.chosen.items() if profile.table.types[name] == WITHOUT_ZONE}
        if not names:
            return
        past = [
            at
            for key, name in names.items()
            if key not in ("dueAt", "retryAt", "leaseEndsAt")
            for at in self.numbers(name)
        ]
        latest = max(past, default=0) - profile.now - _CLOCK_SKEW
        # Prisma gives its columns a default, and yet writes them itself, in UTC.
        by_server = [
            name
            for name in names.values()
            if name.islower() and name in profile.defaults and "utc" not in profile.defaults[name].lower()
        ]
        if profile.zone_offset and latest <= profile.zone_offset and (by_server or latest > 0):
            self.block.put("zone", profile.zone, "its times have no zone, and seem to be in the server's")
        elif latest > 0:
            self.block.ask(f"In which zone is {prose.name(next(iter(names.values())))}? It is ahead of UTC. Give zone.")
        else:
            self.block.put("zone", "UTC", "its times have no zone, and most applications write UTC")


def _can_be(key: str, kind: str) -> bool:
    if key in TIME_NAMES:
        return kind in (*TIMES, *NUMBERS) and kind != "smallint"
    if key in ("priority", "attempts", "maxAttempts", "resets"):
        return kind in NUMBERS
    if key in ("queue", "task", "state"):
        return kind not in (*TIMES, *JSONS, "bytea") and not kind.endswith("[]")
    return kind not in (*TIMES, "boolean") and (key == "worker" or kind not in NUMBERS)


def draft_block(profile: Profile, database: str | None) -> Block:
    block = Block(f"Drafted from the catalog and {prose.plural(len(profile.rows), 'row')}. Check each guess.")
    draft = _Draft(profile, block)
    block.put("table", str(profile.name))
    if database:
        block.put("database", database)
    if profile.why_no_rows:
        block.ask(f"Draft it again once rows can be read, to check these guesses. {profile.why_no_rows}")
    types = profile.table.types
    ids = [name for name in types if bare(name) in ("id", "jobid")][:1]
    # A partitioned table must add the time to its key, though its id is enough.
    is_id_enough = ids and [name for name in profile.key if types[name] not in TIMES] == ids
    if key := ids if is_id_enough or not profile.key else list(profile.key):
        block.put("id", key[0] if len(key) == 1 else key, "the primary key" if profile.key else "by its name")
    for each in ("state", "queue", *_MEANINGS):
        draft.pick(each)
    chosen = draft.chosen
    if queue := chosen.get("queue") or chosen.get("task"):
        block.put(
            "queue", queue, "by its name" if "queue" in chosen else "no column names a queue, so each kind is one"
        )
    for each, name in ((each, chosen[each]) for each in _MEANINGS if each in chosen):
        if each in TIME_NAMES:
            draft.time(each, name)
        else:
            may_be_empty = each in ("worker", "error") and "" in (*draft.values(name), profile.default_value(name))
            draft.put(each, name, {"none": ""} if may_be_empty else {}, _MEANINGS[each])
    draft.zone()
    if "heartbeatAt" in chosen:
        block.put("heartbeatSeconds", _SLOW_HEARTBEAT_SECONDS, "a slow guess: lower it to how often workers write it")
    if chosen.keys().isdisjoint(("createdAt", "dueAt")):
        block.ask(
            "Which column says when a job was added, or is due? Give createdAt or dueAt, or no wait can be judged."
        )
    states = draft_states(replace(profile, never_null=profile.never_null - draft.with_none), chosen, block)
    _ask_about_the_rest(draft, knows_success="state" in chosen or "completed" in states)
    if "attempts" in chosen:
        _draft_count(draft, states)
    stem = bare(profile.name.name).removesuffix("s")
    for name in (name for name in profile.neighbours if stem in bare(name) or "deadletter" in bare(name)):
        block.ask(
            f"Do jobs move to {prose.name(name)}? If so, describe it under [tables.failures] or [tables.archive]."
        )
    return block


def _ask_about_the_rest(draft: _Draft, *, knows_success: bool) -> None:
    """Deferred or finished jobs would pass for a backlog, if the column that marks them went unnoticed."""
    types = draft.profile.table.types
    rest = [name for name in types if name not in draft.chosen.values() and not _OF_NO_STATE.search(bare(name))]
    locks = by_likelihood(rest, f"started {LOCK_TIMES}", are_times=True)
    times = [name for name in rest if types[name] in TIMES and name not in locks]
    marks = [*times, *(name for name in rest if types[name] == "boolean" or "stat" in bare(name))]
    if not knows_success and marks:
        named = prose.listing(map(prose.name, marks))
        draft.block.ask(f"Is a finished job deleted, or marked in one of {named}? If marked, give states.completed.")
    if "dueAt" not in draft.chosen and times:
        named = prose.listing(map(prose.name, times))
        draft.block.ask(f"Does a job wait until a time in one of {named}? If so, give it as dueAt.")


def _draft_count(draft: _Draft, states: dict[str, list[str]]) -> None:
    """A job that is running or has succeeded was started, so a count of 0 there shows that only failures count."""
    name, status = draft.chosen["attempts"], draft.chosen.get("state", "")
    started = [*states.get("running", ()), *states.get("completed", ())]
    ended = "" if status else draft.chosen.get("finishedAt", "")
    run = (row for row in draft.profile.rows if str(row.get(status)) in started or is_time(row.get(ended)))
    counts = [row[name] for row in run if row.get(name) is not None]
    counts_failures = 0 in counts if counts else any(word in bare(name) for word in ("retr", "fail", "error"))
    why = "by the rows that have been run" if counts else "by its name alone"
    draft.block.put("attemptsCount", "failures" if counts_failures else "starts", f"{why}: starts, or failures")
