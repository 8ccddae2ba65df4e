"""Adds that were dropped for a jobId or a deduplication id, from the events that BullMQ writes for them.

Such an event names only the job that was kept, so a dropped add is counted under that job's name.
"""

from queue_doctor.backends.bullmq import expressions as job
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question
from queue_doctor.db.sql import Row, as_shown, is_one_of, literal, time_of
from queue_doctor.model import remedies as do
from queue_doctor.model.dropped import AddPeriod, DroppedWork, Holders, HolderState
from queue_doctor.model.snapshot import Sections

_DROPS = "'duplicated', 'deduplicated'"
_LATEST_ADDS = 10_000
_FEWEST_DROPS_OF_A_NAME = 5
"""Some applications give every job a name of its own."""
_LONGEST_TEXT = 200
_PERIODS_PER_E_FOLD = 10
"""Each period is about a tenth as long as it is old, so that weeks of events are a hundred rows."""

# A job that is waiting or running will still do the work. A deduplication id with no time to live that outlasts its
# job is among the held keys.
_HOLDER_STATE = f"""CASE WHEN event = 'added' OR scheduler_id IS NOT NULL THEN NULL
    WHEN state = 'delayed' AND attempts_started = 0 AND held.job_id IS NOT NULL THEN '{HolderState.DELAYED}'
    WHEN key IS NOT NULL AND (held.job_id = kept AND expire_at_ms > {job.NOW}) IS NOT TRUE THEN NULL
    WHEN state IN ('completed', 'failed') AND finished_at_ms <= at THEN state::text
    WHEN state IS NULL AND key IS NOT NULL THEN '{HolderState.COMPLETED}' END"""


def _ask(question: Question) -> Ask:
    table, plan = question.layout.name_of, question.plan
    age = f"greatest({job.milliseconds(plan.now)} - at, 0) / 6e4::float8"
    # Under `replace`, one add writes `deduplicated` and then `added`, and is counted once, as a drop.
    select = f"""
        SELECT queue, task, place, holder, by_key, count(*) FILTER (WHERE NOT is_drop) AS stored,
               count(*) FILTER (WHERE is_drop) AS dropped, count(holder) AS held, count(DISTINCT holder_id) AS jobs,
               min(at) AS first_ms, max(at) AS last_ms, max(at - finished_at_ms) AS outlived_ms,
               min(ARRAY[holder_id, left(key, {_LONGEST_TEXT})]) FILTER (WHERE holder IS NOT NULL) AS sample
        FROM (
            SELECT *, key IS NOT NULL AS by_key, floor({_PERIODS_PER_E_FOLD} * ln(1 + {age}))::int AS place,
                   CASE WHEN count(*) FILTER (WHERE is_drop) OVER (PARTITION BY queue, name)
                             >= {_FEWEST_DROPS_OF_A_NAME} THEN name END AS task
            FROM (
                SELECT dropping.queue, at, key, event <> 'added' AS is_drop, {_HOLDER_STATE} AS holder,
                       coalesce(held.job_id, kept) AS holder_id, finished_at_ms,
                       left(coalesce(added_name, job.name), {_LONGEST_TEXT}) AS name
                FROM (SELECT DISTINCT queue FROM {table("event")}
                      WHERE event IN ({_DROPS}) AND created_at_ms >= {job.milliseconds(plan.window_start)}) AS dropping
                CROSS JOIN LATERAL (
                    SELECT *, lag(event) OVER same AS prior, max(name) OVER (PARTITION BY kept) AS added_name
                    FROM (SELECT id, event, created_at_ms AS at, data->>'jobId' AS kept, data->>'name' AS name,
                                 data->>'deduplicationId' AS key
                          FROM {table("event")} WHERE queue = dropping.queue AND event IN ('added', {_DROPS})
                          ORDER BY id DESC LIMIT {_LATEST_ADDS}) AS adds
                    WINDOW same AS (PARTITION BY kept ORDER BY id)) AS adds
                LEFT JOIN {table("dedup")} AS held ON held.queue = dropping.queue AND held.dedup_id = key
                LEFT JOIN LATERAL (
                    SELECT name, state, attempts_started, finished_at_ms, scheduler_id FROM {table("job")}
                    WHERE event <> 'added' AND queue = dropping.queue AND id = coalesce(held.job_id, kept) OFFSET 0
                ) AS job ON true
                WHERE (event, prior) IS DISTINCT FROM ('added', 'deduplicated')) AS adds) AS adds
        GROUP BY queue, task, GROUPING SETS (place, (holder, by_key))
    """
    return Ask({"adds": select})


def _period(row: Row) -> AddPeriod:
    first, last = time_of(row["first_ms"] / 1000), time_of(row["last_ms"] / 1000)
    return AddPeriod(row["queue"], row["task"], row["place"], row["stored"], row["dropped"], row["held"], first, last)


def _holders(row: Row) -> Holders:
    return Holders(
        queue=row["queue"],
        task=row["task"],
        state=HolderState(row["holder"]),
        by_key=row["by_key"],
        jobs=row["jobs"],
        dropped=row["dropped"],
        since=time_of(row["first_ms"] / 1000),
        last_dropped_at=time_of(row["last_ms"] / 1000),
        outlived_seconds=(row["outlived_ms"] or 0) / 1000,
        sample_id=row["sample"][0],
        sample_key=row["sample"][1],
    )


def _parse(_question: Question, answers: Answers) -> Sections:
    holders = [_holders(row) for row in answers["adds"] if row["holder"]]
    periods = [_period(row) for row in answers["adds"] if row["place"] is not None]
    return {DroppedWork: DroppedWork(holders=holders, periods=periods)}


# No index has the kind of an event, so finding the queues that drop adds reads them all.
DROPPED = Fact("the dropped adds", [DroppedWork], _ask, _parse, is_slow_moving=True)


def _named_in_drops(layout: SchemaLayout, holding: do.Holding, field: str) -> str:
    kind = "deduplicated" if holding.by_key else "duplicated"
    return (
        f"(SELECT data->>'{field}' FROM {layout.name_of('event')} WHERE queue = {literal(holding.queue)}\n"
        f"      AND event = '{kind}' AND created_at_ms + 1 >= {job.pasted_time(holding.since)}\n"
        f"      AND created_at_ms <= {job.pasted_time(holding.as_of)})"
    )


def is_holder(layout: SchemaLayout, holding: do.Holding) -> str:
    """A condition on a job: it is one for which adds were dropped, and has not run since."""
    tests = [f"queue = {literal(holding.queue)} AND state = '{holding.state}' AND scheduler_id IS NULL"]
    tests += [is_one_of(f"left(name, {_LONGEST_TEXT})", [holding.task])] if holding.task is not None else []
    if holding.state is HolderState.DELAYED:
        # Each add under `replace` makes a new job, so these are found by what they hold.
        tests.append(f"attempts_started = 0 AND dedup_id IN {_named_in_drops(layout, holding, 'deduplicationId')}")
    else:
        tests.append(f"finished_at_ms <= {job.pasted_time(holding.as_of)}")
        tests.append(f"id IN {_named_in_drops(layout, holding, 'jobId')}")
    return "\n    AND ".join(tests)


def is_kept_id(layout: SchemaLayout, holding: do.Holding) -> str:
    """A condition on `dedup`: the ids whose holder has finished."""
    is_gone = f"\n    OR {job.is_gone(layout.name_of, 'dedup.queue', 'job_id')}"
    return (
        f"queue = {literal(holding.queue)} AND expire_at_ms IS NOT NULL\n"
        f"  AND job_id IN {_named_in_drops(layout, holding, 'jobId')}\n"
        f"  AND (job_id IN (SELECT id FROM {layout.name_of('job')} WHERE {is_holder(layout, holding)})"
        f"{is_gone * (holding.state is HolderState.COMPLETED)})"
    )


def proof_of(layout: SchemaLayout, proof: do.Proof) -> str:
    queue = literal(proof.queue or "")
    return (
        f"SELECT event, {as_shown('kept_id', proof.shown_ids)},\n"
        f"  state, dropped, {job.time('first_ms')} AS first_at, {job.time('last_ms')} AS last_at\n"
        "FROM (SELECT event, data->>'jobId' AS kept_id, count(*) AS dropped,\n"
        "    min(created_at_ms) AS first_ms, max(created_at_ms) AS last_ms\n"
        f"  FROM {layout.name_of('event')} WHERE queue = {queue} AND event IN ({_DROPS}) GROUP BY 1, 2) AS drops\n"
        f"LEFT JOIN {layout.name_of('job')} ON (queue, id) = ({queue}, kept_id)\n"
        "ORDER BY dropped DESC, last_ms DESC LIMIT 20;"
    )
