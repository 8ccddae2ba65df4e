"""Contrasts a sample of a queue's troubled jobs with its sound ones, to find what only the troubled have in common."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from queue_doctor.backends.declaration import Phase, System
from queue_doctor.backends.reader.backlog import deepest_backlogs
from queue_doctor.backends.reader.errors import failed_since
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Pool, Question, Size, by_queue, error_of
from queue_doctor.backends.reader.jobs import IS_DUE, TRIED, jobs_in, without_shortcuts
from queue_doctor.backends.reader.running import declared
from queue_doctor.db.sql import Row, bound, digest_of, regex, time_of
from queue_doctor.model.errors import UnsupportedError
from queue_doctor.model.failures import Failures
from queue_doctor.model.queues import JobCounts
from queue_doctor.model.runs import Runs
from queue_doctor.model.slices import PAYLOAD, TRAITS, Slice, Slices, TroubledSlice
from queue_doctor.model.snapshot import Sections
from queue_doctor.signs.hours import summed
from queue_doctor.text.identifiers import digest_in, shown_id
from queue_doctor.text.untrusted import MASK, excerpt_json, printable
from queue_doctor.triage.fingerprint import READ_CHARACTERS, fingerprint

_COLUMNS = {trait: "job_group" if trait == "group" else trait for trait in TRAITS}
_SAMPLE = 150
_MOST_QUEUES = 3
_MOST_SET_ASIDE = 10_000
_LONGEST_PAYLOAD, _LONGEST_VALUE = 1500, 100
_FEWEST_TROUBLED, _FEWEST_SOUND = 5, 10
_NOTABLE_SHARE = 0.03
"""Failures that are a smaller share of a queue's jobs or an everyday one, and hold no burst, are not looked into."""
_MOST_OF_THE_TROUBLE = 0.8
_FAR_LESS = 3
_AFTERMATH = timedelta(minutes=5)
_EMPTY = '""'
_SPELT_OUT = re.compile(r"\\(?:[nrt]|x[0-9a-f]{2}|u[0-9a-f]{4})")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_UNDECODABLE = r"\\u0000|\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f].."
"""An escaped NUL, or half of a surrogate pair. One of them anywhere in a value of type json fails its operators."""
# Escaped backslashes are respelt first, so that each one that is left begins an escape.
_DECODABLE = (
    "regexp_replace(replace(payload::text, repeat(chr(92), 2), chr(92) || 'u005c'), "
    f"{regex(_UNDECODABLE)}, '?', 'gi')::json"
)


def in_slice(system: System, wanted: Slice) -> str:
    """A condition on the names of `Columns`. Raises `UnsupportedError` where the system does not record the trait."""
    column = "payload" if wanted.by.startswith(PAYLOAD) else _COLUMNS[wanted.by]
    if column == "payload" and system.payload_is_bytes:
        raise UnsupportedError(f"Its jobs cannot be told apart by {wanted.by}: their payloads are plain bytes.")
    if not declared(system, column):
        why = system.why_no_payload if column == "payload" else None
        raise UnsupportedError(f"Its jobs cannot be told apart by {wanted.by}: {why or 'it records none'}.")
    if column == "payload":
        payload = _DECODABLE if system.payload_is_unchecked else "payload"
        names, values = _readings(wanted.by.removeprefix(PAYLOAD)), ", ".join(map(bound, _readings(wanted.value)))
        return "(" + " OR ".join(f"{payload}->>{bound(name)} IN ({values})" for name in names) + ")"
    digest = digest_in(wanted.value)
    if digest:
        return f"{digest_of(column)} = {bound(digest)}"
    return f"{column} IN ({', '.join(map(bound, _readings(wanted.value)))})"


def _readings(shown: str) -> list[str]:
    """What a text can stand for, since an answer spells out characters such as a line break."""
    if shown == _EMPTY:
        return [shown, ""]
    meant = _SPELT_OUT.sub(lambda found: found[0].encode().decode("unicode_escape"), shown)
    is_other = meant != shown and printable(meant) == shown and not _UNSTORABLE.search(meant)
    return [shown, meant] if is_other else [shown]


def _traits(question: Question) -> list[str]:
    """Empty where the table is too large for the passes that a sample takes, or holds only bytes to go by."""
    system, plan = question.system, question.plan
    if plan.too_slow or system.scan_seconds > plan.statement_seconds or system.payload_is_bytes:
        return []
    reads_payloads = plan.reads_payloads and not question.layout.refused("pg_column_size")
    return declared(system, " ".join([*_COLUMNS.values(), *["payload"] * reads_payloads]))


def _sample(question: Question, jobs: str, order: str = "", more: Sequence[str] = ()) -> str:
    """A SELECT of the traits of a few jobs of each queue in the relation `wanted`."""
    forms = {
        "payload": f"CASE WHEN pg_column_size(payload) <= {_LONGEST_PAYLOAD} "
        f"THEN left(payload::text, {_LONGEST_PAYLOAD}) END",
        "error": f"left(error, {READ_CHARACTERS})",
    }
    columns = "".join(
        f", {forms.get(name, f'left({name}::text, {2 * _LONGEST_VALUE})')} AS {name}"
        for name in (*_traits(question), *more)
    )
    return (
        f"SELECT wanted.queue{columns} FROM wanted, LATERAL (SELECT * FROM {jobs} AS job {order} LIMIT {_SAMPLE}) job"
    )


def _wanted(until: dict[str, datetime]) -> str:
    queues = sorted(until)
    pairs = f"unnest({bound(queues)}, {bound([until[queue] for queue in queues])})"
    return f"WITH wanted AS (SELECT * FROM {pairs} AS pair (queue, until))"


def _in_wanted_queue(question: Question, phases: Sequence[Phase], columns: str, where: str, since: str = "") -> str:
    names = f"{columns} {' '.join(_traits(question))}"
    if question.system.dates_are_looked_up:
        # The way to its recent jobs leads through those of every queue.
        return jobs_in(without_shortcuts(question.system), phases, f"id {names}", queues="wanted.queue", where=where)
    return jobs_in(question.system, phases, names, queues="wanted.queue", since=since or None, where=where)


def _latest_first(question: Question, time: str) -> str:
    return f"ORDER BY {'id' if question.system.dates_are_looked_up else time} DESC"


def _sound(question: Question, until: dict[str, datetime]) -> str:
    """The latest jobs that had completed by each queue's time. Where none is kept, those that are yet to be tried."""
    if Phase.COMPLETED not in question.system.rows:
        return (
            f"{_wanted(until)} "
            f"{_sample(question, _in_wanted_queue(question, [Phase.WAITING], 'id', 'attempts > 0 IS NOT TRUE'))}"
        )
    since = f"wanted.until - interval '{question.plan.window.total_seconds():.0f} s'"
    jobs = _in_wanted_queue(question, [Phase.COMPLETED], "finished_at", "finished_at <= wanted.until", since)
    return f"{_wanted(until)} {_sample(question, jobs, _latest_first(question, 'finished_at'))}"


def _failing_queues(question: Question) -> dict[str, datetime]:
    """The few with the most failures that could make a finding, each with the end of its commonest error."""
    plan, runs, notable = question.plan, question.found.get(Runs), []
    for queue, groups in question.found[Failures].by_queue.items():
        failures, top = sum(group.count for group in groups), max(groups, key=lambda group: group.count)
        own = runs.by_queue.get(queue, ()) if runs else ()
        finished = sum(run.weight for run in own if run.finished_at >= top.first_at.timestamp())
        is_burst = max(top.per_minute.values(), default=0) >= plan.burst_per_minute
        earlier = summed(run for run in own if run.finished_at < plan.window_start.timestamp())
        share = max(_NOTABLE_SHARE, 2 * earlier.failed / (earlier.arrived or 1))
        is_notable = top.count >= _FEWEST_TROUBLED and failures >= min(share, 0.1) * finished > 0
        notable += [(-failures, queue, top.last_at + _AFTERMATH)] * (is_burst or is_notable)
    return {queue: until for _, queue, until in sorted(notable)[:_MOST_QUEUES]}


def _from_one_scan(question: Question, until: dict[str, datetime], more: Sequence[str]) -> Ask:
    """Where no index leads to a queue's jobs, each sample would be a scan. These come from the closer look's."""
    start, traits = question.plan.window_start, " ".join(_traits(question))
    since = min(_enough_sound_since(question, queue, at) for queue, at in until.items())
    columns = f"queue failed_at {traits} {' '.join(more)}"
    pools = [
        Pool("troubled_jobs", TRIED, columns, failed_since(bound(start)), start, until, size=Size.STORM),
        Pool("sound_jobs", [Phase.COMPLETED], f"queue finished_at {traits}", "true", since, until, size=Size.BACKLOG),
    ]
    troubled = "(SELECT * FROM troubled_jobs WHERE queue = wanted.queue)"
    sound = "(SELECT * FROM sound_jobs WHERE queue = wanted.queue AND finished_at <= wanted.until)"
    selects = {
        "troubled": f"{_wanted(until)} {_sample(question, troubled, 'ORDER BY failed_at DESC', more)}",
        "sound": f"{_wanted(until)} {_sample(question, sound, 'ORDER BY finished_at DESC')}",
    }
    return Ask(selects, pools, subjects=until)


def _enough_sound_since(question: Question, queue: str, until: datetime) -> datetime:
    """From when on a queue has completed about twice a sample's worth of jobs, as far as its runs show."""
    runs, jobs = question.found.get(Runs), 0.0
    for run in reversed(runs.by_queue.get(queue, ()) if runs else ()):
        jobs += run.weight * (not run.has_failed and run.finished_at <= until.timestamp())
        if jobs >= 2 * _SAMPLE:
            return max(time_of(run.finished_at - 1), until - question.plan.window)
    return until - question.plan.window


def _ask_failures(question: Question) -> Ask | None:
    if not (until := _failing_queues(question)) or not _traits(question):
        return None
    start, more = bound(question.plan.window_start), declared(question.system, "error error_label batch")
    failures = sum(group.count for queue in until for group in question.found[Failures].by_queue[queue])
    if question.system.scans_finished_jobs and failures <= _MOST_SET_ASIDE:
        return _from_one_scan(question, until, more)
    failed = _in_wanted_queue(question, TRIED, f"failed_at {' '.join(more)}", failed_since(start), start)
    troubled = f"{_wanted(until)} {_sample(question, failed, _latest_first(question, 'failed_at'), more)}"
    return Ask({"troubled": troubled, "sound": _sound(question, until)}, subjects=until)


def _ask_backlogs(question: Question) -> Ask | None:
    counts = question.found[JobCounts].by_queue
    until = {queue: at for queue in deepest_backlogs(question, _MOST_QUEUES) if (at := counts[queue].oldest_due_at)}
    if not until or not _traits(question):
        return None
    due = _sample(question, _in_wanted_queue(question, [Phase.WAITING], "id", IS_DUE))
    return Ask({"troubled": f"{_wanted(until)} {due}", "sound": _sound(question, until)}, subjects=until)


def _values(row: Row) -> Iterator[tuple[str, str]]:
    yield from ((trait, row[column]) for trait, column in _COLUMNS.items() if row.get(column))
    # Numbers stay as they are written, which is how SQL gives them back. A payload that was cut short is passed over.
    with suppress(ValueError, RecursionError):
        payload = json.loads(row.get("payload") or "null", parse_int=str, parse_float=str)
        for name, value in payload.items() if isinstance(payload, dict) else ():
            text = str(value).lower() if isinstance(value, bool) else value
            if name and isinstance(text, str) and _can_be_named(text) and _can_be_named(name):
                yield PAYLOAD + name, text


def _can_be_named(text: str) -> bool:
    """Whether it can be shown whole, and then be passed back to PostgreSQL."""
    return len(printable(text)) <= _LONGEST_VALUE and not _UNSTORABLE.search(text)


def _contrast(troubled: Sequence[Row], sound: Sequence[Row], ignoring: str = "") -> TroubledSlice | None:
    if len(troubled) < _FEWEST_TROUBLED or len(sound) < _FEWEST_SOUND:
        return None
    among, elsewhere = (Counter(pair for row in rows for pair in _values(row)) for rows in (troubled, sound))
    recorded = {by for by, _ in elsewhere}
    telling = [
        pair
        for pair, jobs in among.items()
        if jobs / len(troubled) >= max(_MOST_OF_THE_TROUBLE, _FAR_LESS * elsewhere[pair] / len(sound))
        # A system may clear a trait, such as the worker, when a job succeeds.
        and (pair[0] in recorded or pair[0].startswith(PAYLOAD))
        and pair[0] != ignoring
    ]
    if not telling:
        return None
    by, value = pair = max(telling, key=lambda pair: among[pair] / len(troubled) - elsewhere[pair] / len(sound))
    shown = Slice(by, shown_id(value))
    if by.startswith(PAYLOAD):
        shown = _masked(Slice(by, value), next(row for row in troubled if pair in _values(row))["payload"])
    is_whole = by in _readings(shown.by) and value in _readings(shown.value)
    can_be_selected = is_whole if by.startswith(PAYLOAD) else len(value) < 2 * _LONGEST_VALUE
    return TroubledSlice(shown, can_be_selected, among[pair], len(troubled), elsewhere[pair] / len(sound))


def _masked(found: Slice, payload: str) -> Slice:
    """As job_detail would show the field, which depends on its name and on the fields beside it."""
    name, whole = found.by.removeprefix(PAYLOAD), json.loads(payload)
    shown = excerpt_json(whole, budget=10 * _LONGEST_PAYLOAD)
    if not isinstance(shown, dict) or _one_line(name) not in shown:
        return Slice(PAYLOAD + MASK, MASK)
    value = shown[_one_line(name)]
    is_harmless = value in (whole[name], _one_line(found.value))
    return Slice(printable(found.by), (printable(found.value) or _EMPTY) if is_harmless else str(value))


def _one_line(text: str) -> str:
    """What an excerpt makes of a text in which it masks nothing."""
    return printable(" ".join(text.split()))


def _batch_size(failures: Sequence[Row]) -> int:
    """How many jobs failed at once with the very same message, if most of them did so."""
    batches = Counter((row["batch"], row["error"]) for row in failures if row.get("batch"))
    together = sum(jobs for jobs in batches.values() if jobs >= _FEWEST_TROUBLED)
    return max(batches.values()) if together >= _MOST_OF_THE_TROUBLE * len(failures) else 0


def _parse_failures(_question: Question, answers: Answers) -> Sections:
    sound, slices, batches = by_queue(answers["sound"]), {}, {}
    for queue, rows in by_queue(answers["troubled"]).items():
        by_error: dict[str | None, list[Row]] = defaultdict(list, {None: rows})
        for row in rows:
            if error := error_of(row):
                by_error[fingerprint(error)].append(row)
        for key, failures in by_error.items():
            if found := _contrast(failures, sound[queue]):
                slices[queue, key] = found
            if size := _batch_size(failures):
                batches[queue, key] = size
    return {Slices: Slices(slices, batch_sizes=batches)}


def _parse_backlogs(question: Question, answers: Answers) -> Sections:
    sound, failures = by_queue(answers["sound"]), question.found[Slices]
    found = {queue: _contrast(rows, sound[queue], "worker") for queue, rows in by_queue(answers["troubled"]).items()}
    backlogs = {queue: each for queue, each in found.items() if each}
    return {Slices: Slices(failures.of_failures, backlogs, failures.batch_sizes)}


FAILING_SLICES = Fact(
    "what the failed jobs have in common",
    [Slices],
    _ask_failures,
    _parse_failures,
    after=[Failures],
    is_slow_moving=True,
)
WAITING_SLICES = Fact(
    "what the due jobs have in common",
    [Slices],
    _ask_backlogs,
    _parse_backlogs,
    after=[JobCounts],
    uses=[Slices],
    needs=lambda system: Phase.COMPLETED in system.rows,
    is_slow_moving=True,
)
