"""Drafts the block for a table, from the names and types of its columns and from a sample of its rows."""

from dataclasses import dataclass, field
from statistics import median

from queue_doctor.backends.table.block import Block
from queue_doctor.backends.table.columns import JSONS, NUMBERS, TIMES, WITHOUT_ZONE
from queue_doctor.backends.table.draft_states import draft_states
from queue_doctor.backends.table.mapping import PER_SECOND
from queue_doctor.backends.table.profile import Profile
from queue_doctor.backends.table.words import OTHER_NAMES, TIME_NAMES, bare, by_likelihood
from queue_doctor.text import prose

_MEANINGS = {
    "createdAt": "when the job was added",
    "dueAt": "when it may run",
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
_YEAR_2000, _FAR_AHEAD = 946_684_800, 5e9
_CLOCK_SKEW = 20 * 60
_SLOW_HEARTBEAT_SECONDS = 300


@dataclass
class _Draft:
    profile: Profile
    block: Block
    chosen: dict[str, str] = field(default_factory=dict)
    """The column for each key."""

    def pick(self, key: str) -> str | None:
        types, is_time = self.profile.table.types, key in TIME_NAMES
        free = [name for name in types if name not in self.chosen.values() and _can_be(key, types[name])]
        for name in by_likelihood(free, TIME_NAMES[key] if is_time else OTHER_NAMES[key], are_times=is_time):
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
            return len(set(self.values(name))) <= _MOST_QUEUES and [name] != self.profile.key
        is_number = key in TIME_NAMES and self.profile.table.types[name] in NUMBERS
        return not is_number or max(filter(None, self.numbers(name)), default=_YEAR_2000) >= _YEAR_2000

    def time(self, key: str, name: str) -> None:
        value: dict[str, object] = {"column": name}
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
                size = median(alike or [0])
                value["unit"] = next((unit for unit, per in PER_SECOND.items() if size < per * _FAR_AHEAD), "seconds")
                why += ". Its size gives the unit"
            value |= {"none": 0} if 0 in numbers else {}
        self.block.put(key, value if len(value) > 1 else name, why)

    def zone(self) -> None:
        profile = self.profile
        names = {key: name for key, name in self.chosen.items() if profile.table.types[name] == WITHOUT_ZONE}
        if not names:
            return
        past = [at for key, name in names.items() if key not in ("dueAt", "leaseEndsAt") for at in self.numbers(name)]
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
    if key := list(profile.key) or [name for name in profile.table.types if bare(name) in ("id", "jobid")][:1]:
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
            block.put(each, name, _MEANINGS[each])
    draft.zone()
    if "heartbeatAt" in chosen:
        block.put("heartbeatSeconds", _SLOW_HEARTBEAT_SECONDS, "a slow guess: lower it to how often workers write it")
    if chosen.keys().isdisjoint(("createdAt", "dueAt")):
        block.ask(
            "Which column says when a job was added, or is due? Give createdAt or dueAt, or no wait can be judged."
        )
    states = draft_states(profile, chosen, block)
    if "attempts" in chosen:
        _draft_count(draft, states)
    stem = bare(profile.name.name).removesuffix("s")
    for name in (name for name in profile.neighbours if stem in bare(name) or "deadletter" in bare(name)):
        block.ask(
            f"Do jobs move to {prose.name(name)}? If so, describe it under [tables.failures] or [tables.archive]."
        )
    return block


def _draft_count(draft: _Draft, states: dict[str, list[str]]) -> None:
    """A job that is running or has succeeded was started, so a count of 0 there shows that only failures count."""
    name, status = draft.chosen["attempts"], draft.chosen.get("state", "")
    started = [*states.get("running", ()), *states.get("completed", ())]
    counts = [row[name] for row in draft.profile.rows if str(row.get(status)) in started and row.get(name) is not None]
    counts_failures = 0 in counts if counts else any(word in bare(name) for word in ("retr", "fail", "error"))
    why = "by the rows that have been run" if counts else "by its name alone"
    draft.block.put("attemptsCount", "failures" if counts_failures else "starts", f"{why}: starts, or failures")
