"""The failures in the window, grouped by error. In a huge storm the totals are exact, and the errors are a sample."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.reader import error_groups
from queue_doctor.backends.reader.error_groups import minute_of
from queue_doctor.backends.reader.fact import UNSORTABLE, Answers, Ask, Fact, Pool, Question, Size
from queue_doctor.backends.reader.jobs import TRIED, jobs_in
from queue_doctor.backends.reader.running import declared
from queue_doctor.db.sql import Row, bound, rows_as_json
from queue_doctor.model.failures import Ending, ErrorGroup, Failures, OlderFailures
from queue_doctor.model.snapshot import Sections
from queue_doctor.triage.fingerprint import READ_CHARACTERS

FAILURE_PHASES = (*TRIED, Phase.DELETED)
_SAMPLE_ABOVE = 20_000
"""Failures in one queue's window. Reading each error costs about as much as scanning a hundred rows."""
_SAMPLE_SIZE = 4000
_SMALLEST_SAMPLE = 50
_LATEST, _FIRST = "L", "F"
"""A retry overwrites a job's failure, so a storm would seem to start later at every reading. A job that has been
retried is therefore grouped again at the time of its first failure. One of these letters before the queue's name keeps
the two groupings apart."""

# A queue's stride says that one in so many of its errors is read. Up to twice the limit in all queues together, nothing
# is sampled on their account.
_STRIDES = f"""
    SELECT jsonb_object_agg(name, stride) FILTER (WHERE stride > 1) FROM (
        SELECT name, least(jobs / {_SMALLEST_SAMPLE},
                           alone * greatest(1, nullif(ceil(sum(jobs / alone) OVER () / {_SAMPLE_ABOVE})::int,
                               2))) AS stride
        FROM (SELECT name, sum(jobs)::int8 AS jobs FROM per_minute GROUP BY 1) AS sizes,
             greatest(1, (jobs > {_SAMPLE_ABOVE})::int * jobs / {_SAMPLE_SIZE}) AS alone) AS pooled
"""


def failed_since(since: str) -> str:
    """A condition on the jobs in `FAILURE_PHASES`: those whose latest run failed, at or after a time."""
    return f"(is_failed OR has_failed) AND failed_at >= {since}"


def _ask(question: Question, strides: Mapping[str, int] | None = None) -> Ask:
    """Counting a huge storm and sampling it are each a pass over all of it, so they do not share a statement."""
    system, plan = question.system, question.plan
    name, times, columns = "home", "", "home id is_failed is_running failed_at error"
    columns += "".join(f" {each}" for each in declared(system, "error_label first_failed_at"))
    if system.columns.first_failed_at:
        name = "mark || home"
        times = f", LATERAL (VALUES ('{_LATEST}', failed_at), ('{_FIRST}', first_failed_at)) AS dated (mark, at)"
    stride = f"coalesce(({bound(json.dumps(strides))}::jsonb->>home)::int, 1)"
    is_read = f"{system.id_type.hash_function}(id) % {stride} = 0" if strides else "(TABLE strides) IS NULL"
    read = f"""
        SELECT {name} AS name, left(error, {READ_CHARACTERS}) AS message, {"at" if times else "failed_at"} AS failed_at,
               is_failed AS is_final, {"error_label" if system.columns.error_label else "''"} AS labels, is_running
        FROM failures{times} WHERE {is_read}{times and " AND at IS NOT NULL"}
    """
    groups = error_groups.groups(read, 0 if strides else plan.burst_failures)
    where = failed_since(bound(plan.window_start))
    pools = [Pool("failures", FAILURE_PHASES, columns, where, plan.window_start, size=Size.STORM)]
    if strides:
        return Ask({"errors": groups}, pools)
    sampled = error_groups.totals("SELECT * FROM per_minute WHERE (TABLE strides) ? name")
    select = f"""
        WITH per_minute AS (
            SELECT home AS name, {minute_of("failed_at")} AS minute, count(*) AS jobs,
                   count(*) FILTER (WHERE NOT is_failed) AS retrying, min(failed_at) AS first_at,
                   max(failed_at) AS last_at
            FROM (SELECT home, is_failed, failed_at, {UNSORTABLE} AS hashed FROM failures OFFSET 0) AS dated
            GROUP BY 1, 2, hashed),
        strides AS ({_STRIDES})
        SELECT (TABLE strides) AS strides, {rows_as_json(groups)} AS errors, {rows_as_json(sampled)} AS sampled
    """

    def sample(answers: Answers) -> Ask | None:
        found = answers["counted"][0]["strides"]
        return _ask(question, found) if found else None

    return Ask({"counted": select}, pools, then=sample)


def _parse(question: Question, answers: Answers) -> Sections:
    [row], system = answers["counted"], question.system

    def ending(message: str | None) -> Ending:
        return next((each for start, each in system.endings.items() if (message or "").startswith(start)), Ending.ERROR)

    def groups(mark: str, sampled: list[Row]) -> Mapping[str, Sequence[ErrorGroup]]:
        errors = [
            each | {"name": each["name"].removeprefix(mark), "ending": ending(each["message"])}
            for each in (*row["errors"], *answers["errors"])
            if each["name"].startswith(mark)
        ]
        return error_groups.parse({"errors": errors, "sampled": sampled}).by_queue

    is_marked = system.columns.first_failed_at is not None
    latest, first = groups(_LATEST * is_marked, row["sampled"]), groups(_FIRST, []) if is_marked else {}

    def completed(queue: str, group: ErrorGroup) -> ErrorGroup:
        alike = next((each for each in first.get(queue, ()) if each.key == group.key), None)
        return replace(
            group, first_failures=alike, is_estimate=group.is_estimate or ERRORS.purpose in question.estimated
        )

    return {Failures: Failures({queue: [completed(queue, each) for each in own] for queue, own in latest.items()})}


ERRORS = Fact("the failed jobs", [Failures], _ask, _parse, is_urgent=True)


def _ask_older(question: Question) -> Ask | None:
    system, start = question.system, question.plan.window_start
    if not (storms := [storm for storm in question.plan.open_storms if storm.since < start]):
        return None
    queues, since = {storm.queue for storm in storms}, min(storm.since for storm in storms)
    columns = " ".join(["home finished_at", *declared(system, "error error_label")])
    jobs = jobs_in(system, system.failed_phases, columns, queues=queues, since=bound(since))
    read = f"""
        SELECT home AS name, left(error, {READ_CHARACTERS}) AS message, finished_at AS failed_at, true AS is_final,
               {"error_label" if system.columns.error_label else "''"} AS labels, false AS is_running
        FROM {jobs} AS job WHERE finished_at < {bound(start)} LIMIT {_SAMPLE_ABOVE}
    """
    return Ask({"errors": error_groups.groups(read, 0)}, subjects=queues)


def _parse_older(_question: Question, answers: Answers) -> Sections:
    errors = [row | {"ending": Ending.ERROR} for row in answers["errors"]]
    return {OlderFailures: OlderFailures(error_groups.parse({"errors": errors, "sampled": []}).by_queue)}


OLDER_ERRORS = Fact("the jobs of earlier storms", [OlderFailures], _ask_older, _parse_older, is_slow_moving=True)
