"""Groups failures by error inside the database, and finds the jobs with one of those errors again.

`read` is a SELECT with a row for each job that failed in the window:

    name text, message text, labels text     the queue; the error cut to READ_CHARACTERS; '' or its type and code
    failed_at timestamptz
    is_final boolean                         whether it has no attempts left
    is_running boolean                       whether a retry is under way, so that `failed_at` is only a guess

Where a queue has too many, `read` holds a sample of them, and `counted` counts them all, with these columns:

    name text, minute (as `minute_of` gives it), jobs, retrying, first_at timestamptz, last_at timestamptz
"""

from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from functools import lru_cache

from queue_doctor.backends.reader.error_shares import Totals, scaled_up, totals_of
from queue_doctor.db.sql import Row, epoch, literal, regex, time_of
from queue_doctor.model.failures import Ending, ErrorGroup, Failures, RawError
from queue_doctor.model.remedies import ErrorSelector, Proof
from queue_doctor.triage.fingerprint import COMPARED_CHARACTERS
from queue_doctor.triage.variable_parts import (
    ADDRESS,
    FIELD_VALUES,
    MAY_HAVE_FIELDS,
    RUN_OF_VARIABLES,
    STATUS_CODE,
    VARIABLE_WORD,
)

_GROUPS_PER_QUEUE = 30
KEYED_BYTES = 2_000_000
"""The bytes of differing errors, in all queues, that get a key. Each million takes up to half a second."""
_FEWEST_KEYED_PER_QUEUE = 200
_ALWAYS_KEYED_REPEATS = 10
"""An error text that occurs this often in one minute is always given a key."""
_NOT_KEYED = ""
# Groups share their minutes, of which a day has 1,440.
_minute = lru_cache(maxsize=2048)(time_of)
_MINUTES = "string_agg(concat_ws(' ', minute, jobs, retrying), ' ') AS minutes"


def error_key(message: str, labels: str = "''", *, has_fields: bool = True, collate: str = "") -> str:
    """The same for errors that differ only in ids, times, counts and what is masked. A hash, so that it can be shown.

    For an error with no field values in it, `has_fields=False` gives the same key with much less SQL.
    """
    shape = message + collate
    if has_fields:
        for pattern in FIELD_VALUES:
            shape = f"regexp_replace({shape}, {regex(pattern)}, '~', 'g')"
        shape = f"CASE WHEN {message} ~ {regex(MAY_HAVE_FIELDS)} THEN {shape} ELSE {message} END"
    for pattern in (ADDRESS, VARIABLE_WORD, RUN_OF_VARIABLES):
        shape = f"regexp_replace({shape}, {regex(pattern)}, '#', 'g')"
    shape = f"left({shape}, {COMPARED_CHARACTERS})"
    # Anchored and with no capture, it runs in under half the time.
    status = f"right(substring(lower({message}) FROM {regex(f'^.*?{STATUS_CODE}')}), 3)"
    return f"left(md5(concat({labels}, {status}, {shape})), 12)"


def minute_of(time: str) -> str:
    return f"floor({epoch(time)} / 60)"


def groups(read: str, burst_failures: int) -> str:
    """A SELECT of the `errors` that `parse` reads. They are given minute by minute if there are enough for a burst."""
    key = error_key("message", "labels", collate=' COLLATE "default"')
    # Identical messages are folded first, so that the regular expressions run once for each. If that still leaves too
    # much text, they run on the repeated ones and on a sample of the rest.
    return f"""
        WITH by_text AS (
            SELECT name, message COLLATE "C", labels COLLATE "C", {minute_of("failed_at")} AS minute,
                   count(*) AS jobs, count(*) FILTER (WHERE NOT is_final) AS retrying,
                   min(failed_at) AS first_at, max(failed_at) AS last_at,
                   max(failed_at) FILTER (WHERE NOT is_running) AS certain_at
            FROM ({read}) AS failure GROUP BY 1, 2, 3, 4
        ), by_key AS (
            SELECT *, row_number() OVER (PARTITION BY name ORDER BY key > '', jobs DESC, key) AS rank FROM (
                SELECT name, one_in < 2 OR jobs >= {_ALWAYS_KEYED_REPEATS} AS is_whole,
                       CASE WHEN jobs >= {_ALWAYS_KEYED_REPEATS} OR hashtext(concat(minute, message)) % one_in = 0
                            THEN {key} ELSE '' END COLLATE "C" AS key,
                       min(message) AS message, min(labels) AS labels,
                       sum(jobs) AS jobs, sum(retrying) AS retrying, min(first_at) AS first_at,
                       max(last_at) AS last_at, max(certain_at) AS certain_at, {_MINUTES}
                FROM (SELECT *, 1 + least(sum(octet_length(message)) OVER () / {KEYED_BYTES},
                                          count(*) OVER (PARTITION BY name) / {_FEWEST_KEYED_PER_QUEUE}) AS one_in
                      FROM by_text) AS thinned
                GROUP BY 1, 2, 3) AS by_shape
        )
        SELECT name, is_whole, CASE WHEN rank <= {_GROUPS_PER_QUEUE} THEN key END AS key,
               min(message) AS message, min(labels) AS labels,
               sum(jobs) AS jobs, sum(retrying) AS retrying, {epoch("min(first_at)")} AS first_at,
               -- A running retry may be about to succeed, so its start must not pass for a fresh failure.
               {epoch("coalesce(max(certain_at), max(last_at))")} AS last_at,
               CASE WHEN sum(sum(jobs)) OVER () >= {burst_failures}
                    THEN string_agg(minutes, ' ') END AS minutes
        FROM by_key GROUP BY 1, 2, 3
    """


def totals(counted: str) -> str:
    """A SELECT of the `sampled` that `parse` reads."""
    times = f"{epoch('min(first_at)')} AS first_at, {epoch('max(last_at)')} AS last_at"
    return f"SELECT name, {_MINUTES}, {times} FROM ({counted}) AS counted GROUP BY 1"


def parse(row: Row) -> Failures:
    by_queue: dict[str, list[ErrorGroup]] = defaultdict(list)
    thinned: dict[str, list[ErrorGroup]] = defaultdict(list)
    for item in row["errors"]:
        (by_queue if item["is_whole"] else thinned)[item["name"]].append(_group(item))
    for name, groups in thinned.items():
        by_queue[name] += _with_unkeyed_shared_out(groups)
    for item in row["sampled"]:
        totals = Totals(*_by_minute(item), time_of(item["first_at"]), time_of(item["last_at"]))
        by_queue[item["name"]] = scaled_up(by_queue[item["name"]], totals)
    return Failures(dict(by_queue))


def _with_unkeyed_shared_out(groups: list[ErrorGroup]) -> list[ErrorGroup]:
    """The failures whose text was passed over are given to the errors in the sample, in proportion."""
    if not all(group.per_minute for group in groups):
        return [replace(group, key=group.key or None, is_estimate=True) for group in groups]
    return scaled_up([group for group in groups if group.key != _NOT_KEYED], totals_of(groups))


def _by_minute(row: Row) -> tuple[dict[datetime, int], dict[datetime, int]]:
    """All failures, and those that will be retried."""
    failures: dict[datetime, int] = {}
    retrying: dict[datetime, int] = {}
    # In threes. A minute may come more than once.
    numbers = (row["minutes"] or "").split()
    for number, jobs, to_retry in zip(numbers[::3], map(int, numbers[1::3]), map(int, numbers[2::3]), strict=True):
        minute = _minute(60 * float(number))
        failures[minute] = failures.get(minute, 0) + jobs
        if to_retry:
            retrying[minute] = retrying.get(minute, 0) + to_retry
    return failures, retrying


def _group(row: Row) -> ErrorGroup:
    per_minute, retrying_per_minute = _by_minute(row)
    return ErrorGroup(
        key=row["key"],
        sample=RawError(row["message"] or "", row["labels"] or ""),
        ending=Ending(row["ending"]) if row["key"] else Ending.ERROR,
        count=row["jobs"],
        retrying=row["retrying"],
        first_at=time_of(row["first_at"]),
        last_at=time_of(row["last_at"]),
        per_minute=per_minute,
        retrying_per_minute=retrying_per_minute,
    )


def has_error(error: ErrorSelector, message: str, labels: str = "''", *, searched: str | None = None) -> str:
    """`message` and `labels` are what the errors were grouped by. A phrase is sought in `searched`, or the message."""
    if error.phrase:
        return f"strpos({searched or message}, {literal(error.phrase)}) > 0"
    return f"{error_key(message, labels, has_fields=error.has_fields)} IN ({', '.join(map(literal, error.keys))})"


def labelled_error(proof: Proof, message: str, labels: str = "''") -> str:
    """A column for a proof. It prints the finding's masked text for the rows that have that error, and no row's own."""
    if proof.error is None:
        return "'(not shown)' AS error"
    matches = has_error(proof.error.selector, message, labels)
    return f"CASE WHEN {matches}\n  THEN {literal(proof.error.text)} ELSE '(other or none)' END AS error"
