"""Jobs whose job key is used repeatedly. Each use raises `revision` and sets `updated_at`, but not `created_at`."""

from datetime import datetime

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.graphile import expressions as job
from queue_doctor.backends.graphile import statements
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Pool, Question, Size, sample_ids, seconds_between
from queue_doctor.db.sql import Row, as_shown, bound, epoch, literal, time_of
from queue_doctor.model import remedies as do
from queue_doctor.model.dropped import DroppedWork, Holders, HolderState, ReplacedJobs, Timing
from queue_doctor.model.snapshot import Sections

_LONGEST_KEY = 200
_POLL_SECONDS = 2
_LONGEST_DEBOUNCE_SECONDS = 3602
"""An hour, and the time that an add takes. A job that is further ahead is taken for a reminder."""


def _is_multiple(seconds: str, unit: str, slack: float) -> str:
    return f"abs({seconds} - round({seconds} / {unit}) * {unit}) < {slack}"


# One row cannot show whether `run_at` moves. Near its end, a throttle or a reminder looks like a debounce, except that
# it is due on the minute, or a round time after it was first added. A long debounce is a whole number of minutes.
_TIMING = f"""CASE WHEN delay = 0 THEN '{Timing.DUE}'
    WHEN delay > least(age / 4, {_LONGEST_DEBOUNCE_SECONDS}) OR delay > 900 AND NOT {_is_multiple("delay", "60", 2)}
        OR {_is_multiple("due", "60", 0.0005)}
        OR {_is_multiple("(age + delay)", "CASE WHEN age < 3000 THEN 300 ELSE 1800 END", 1)} THEN '{Timing.PLANNED}'
    WHEN delay < {_POLL_SECONDS} AND delay < gap OR due < {epoch("now()")} - {5 * _POLL_SECONDS} AND delay < gap
    THEN '{Timing.DUE}' ELSE '{Timing.PUT_OFF}' END"""


def _ask(question: Question) -> Ask:
    plan = question.plan
    # A job that has been due for longer than this already shows in the backlog.
    lately = bound(plan.now - plan.long_wait)
    is_renewed = f"is_waiting AND attempts = 0 AND created_at < {lately} AND least(updated_at, due_at) > {lately}"
    pool = Pool(
        "reused",
        [Phase.WAITING, Phase.FAILED],
        "queue id key revision created_at updated_at due_at finished_at is_discarding",
        f"revision > 0 AND updated_at > {bound(plan.window_start)} "
        f"AND (is_discarding OR {is_renewed} AND NOT is_blocked)",
        size=Size.STORM,
    )
    select = f"""
        SELECT queue, CASE WHEN NOT is_discarding THEN {_TIMING} END AS timing, count(*) AS jobs,
               sum(revision) AS uses, {epoch("min(coalesce(finished_at, created_at))")} AS since,
               {epoch("max(updated_at)")} AS last_at, max({seconds_between("finished_at", "updated_at")}) AS outlived,
               avg(gap) AS gap, avg(delay) AS delay, {sample_ids("id")} AS ids,
               (array_agg(left(key, {_LONGEST_KEY}) ORDER BY id))[1] AS key
        FROM (SELECT *, age / revision AS gap, due - {epoch("updated_at")} AS delay FROM (
            SELECT *, {seconds_between("created_at", "updated_at")} AS age, {epoch("due_at")} AS due
            FROM reused) AS job) AS job
        WHERE is_discarding OR key IS NOT NULL AND gap < {plan.long_wait.total_seconds()} GROUP BY 1, 2
    """
    return Ask({"reused": select}, [pool])


def _replaced(row: Row) -> ReplacedJobs:
    return ReplacedJobs(
        queue=row["queue"],
        timing=Timing(row["timing"]),
        jobs=row["jobs"],
        replacements=row["uses"],
        first_added_at=time_of(row["since"]),
        gap_seconds=float(row["gap"]),
        delay_seconds=float(row["delay"]),
        sample_ids=row["ids"],
        sample_key=row["key"],
    )


def _holders(row: Row) -> Holders:
    return Holders(
        queue=row["queue"],
        task=None,
        state=HolderState.FAILED,
        by_key=True,
        jobs=row["jobs"],
        dropped=row["uses"],
        since=time_of(row["since"]),
        last_dropped_at=time_of(row["last_at"]),
        outlived_seconds=float(row["outlived"]),
        sample_id=row["ids"][0],
        sample_key=row["key"],
        is_upper_bound=True,
    )


def _parse(_question: Question, answers: Answers) -> Sections:
    rows = answers["reused"]
    replaced = [_replaced(row) for row in rows if row["timing"]]
    return {DroppedWork: DroppedWork(replaced, [_holders(row) for row in rows if not row["timing"]])}


REPLACED = Fact("the reused job keys", [DroppedWork], _ask, _parse)


def failed_holders(as_of: datetime) -> list[str]:
    """The conditions for the dead jobs that were discarding new ones."""
    return [job.IS_DISCARDING, statements.died_before(literal(as_of))]


def put_off(added_before: datetime) -> list[str]:
    """The conditions for the jobs that a debounce keeps ahead of the workers."""
    return [
        f"key IS NOT NULL AND revision > 0 AND attempts = 0 AND {job.IS_QUEUED}",
        f"created_at < {literal(added_before)} AND updated_at > {literal(added_before)}",
        "run_at > now() AND run_at < updated_at + least((updated_at - created_at) / 4, "
        f"interval '{_LONGEST_DEBOUNCE_SECONDS}s')",
    ]


def proof_of(layout: SchemaLayout, proof: do.Proof) -> str:
    return (
        f"SELECT id, {as_shown('key', proof.shown_ids)},\n"
        "  revision AS added_again, created_at, updated_at AS last_added_at, run_at, attempts, max_attempts\n"
        f"FROM {layout.name_of('jobs')} WHERE task_identifier = {literal(proof.queue or '')}\n"
        "  AND key IS NOT NULL AND revision > 0 ORDER BY revision DESC LIMIT 20;"
    )
