"""Reads dead-letter queues, and writes the steps that empty them.

pg-boss copies a failed job there and keeps the original, so one piece of work has two rows. Sending a letter back
therefore retries the original: a new job could run beside it, and would lose its place in a flow or behind a key.
"""

from collections.abc import Sequence
from datetime import datetime

from queue_doctor.backends.declaration import IdType
from queue_doctor.backends.job_change import JobChange, has_id
from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss import statements
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question
from queue_doctor.db.sql import bound, epoch, literal, optional_time, time_of
from queue_doctor.model.backlog import DeadLetterBox, DeadLetters
from queue_doctor.model.changes import Action
from queue_doctor.model.failures import RawError
from queue_doctor.model.queues import JobCounts, Queues
from queue_doctor.model.snapshot import Sections

_SAMPLE_IDS = 3
_IS_ITS_ORIGINAL = "(job.name, job.id) = (letter.source_name, letter.source_id)"


def _ask(question: Question) -> Ask | None:
    """A row for each dead-letter queue that holds something."""
    layout, counts = Layout(question.schema), question.found[JobCounts].by_queue
    named = {queue.dead_letter for queue in question.found[Queues].by_name.values()}
    if not (boxes := [name for name in counts if name in named and counts[name].oldest_due_at]):
        return None
    jobs, error = layout.name_of("job"), f"coalesce({layout.optional('job', 'source_output', 'jsonb')}, output)"
    is_linked = "letter.source_id IS NOT NULL" if layout.links_dead_letters else "false"
    original = f"LEFT JOIN {jobs} AS job ON {_IS_ITS_ORIGINAL}" if layout.links_dead_letters else ""
    fate = "job.state" if original else "NULL::text"
    is_orphan = f"{is_linked} AND {fate} IS NULL"
    select = f"""
        SELECT box.*, (SELECT mode() WITHIN GROUP (ORDER BY {job.ERROR}) FROM (
                    SELECT {error} AS output FROM {jobs} AS job
                    WHERE job.name = box.name AND id = ANY (box.ids)) AS latest) AS error
        FROM (
            SELECT letter.name, coalesce({fate} <> 'failed', false) AS is_settled, count(*) AS jobs,
                   count(*) FILTER (WHERE NOT {is_linked}) AS unlinked, count(*) FILTER (WHERE {is_orphan}) AS orphans,
                   min(letter.id::text) FILTER (WHERE {is_orphan}) AS orphan_id,
                   {epoch("min(letter.created_on)")} AS oldest_at,
                   {epoch("max(letter.created_on)")} AS newest_at, {epoch("min(letter.keep_until)")} AS deletion_at,
                   (array_agg(letter.id ORDER BY letter.created_on DESC, letter.id))[1:20] AS ids
            FROM {jobs} AS letter {original}
            WHERE letter.name = ANY ({bound(boxes)}) AND letter.state < 'active' GROUP BY 1, 2
        ) AS box
    """
    return Ask({"boxes": select})


def _parse(_question: Question, answers: Answers) -> Sections:
    rows = answers["boxes"]
    settled = {row["name"]: row["jobs"] for row in rows if row["is_settled"]}
    # Letters that still need attention describe their queue, if it has any.
    telling = {row["name"]: row for row in sorted(rows, key=lambda row: not row["is_settled"])}
    boxes = [
        DeadLetterBox(
            queue=name,
            count=0 if row["is_settled"] else row["jobs"],
            oldest_at=time_of(row["oldest_at"]),
            newest_at=time_of(row["newest_at"]),
            first_deletion_at=optional_time(None if row["is_settled"] else row["deletion_at"]),
            commonest_error=RawError(*row["error"]) if row["error"] and any(row["error"]) else None,
            sample_ids=row["ids"][:_SAMPLE_IDS],
            settled=settled.get(name, 0),
            without_original=row["orphans"],
            id_without_original=row["orphan_id"],
            unlinked=row["unlinked"],
        )
        for name, row in telling.items()
    ]
    return {DeadLetters: DeadLetters(boxes)}


DEAD_LETTERS = Fact("the dead letters", [DeadLetters], _ask, _parse, after=[Queues, JobCounts])


def send_back(layout: Layout, queue: str, added_before: datetime | None, limit: int | None) -> JobChange:
    letters = (
        f"SELECT source_name, source_id FROM {layout.name_of('job')} AS letter WHERE {_waits(queue, added_before)}"
    )

    def has_letter(lock: str) -> str:
        # IS TRUE has the letters hashed once. As a join, this goes quadratic on statistics from before a storm.
        return f"((job.name, job.id) IN (\n  {letters}{lock})) IS TRUE"

    return JobChange(
        statements.changed_jobs(layout),
        f"{has_letter('')} AND {statements.allowed(layout, Action.RETRY)}",
        lambda also: _then_remove_letters(
            layout, queue, statements.retry_some(layout, has_letter(" FOR UPDATE") + also, limit)
        ),
        order=f"name, {statements.SLOT}, completed_on",
        limit=limit,
        slot=statements.SLOT,
    )


def send_as_new(layout: Layout, queue: str, letter_ids: Sequence[str]) -> JobChange:
    """The job gets its original's id, so two letters of one job make one, and an original that exists is left alone."""
    jobs = layout.name_of("job")
    own = ["data", "priority", "singleton_key", "group_id", "group_tier"]
    copied = ", ".join(column for column in own if layout.schema.has("job", column))
    inherited = f"retry_limit, {statements.INHERITED}{', heartbeat_seconds' if layout.has_heartbeats else ''}"
    these = f"{_waits(queue, None)} AND {has_id(IdType.UUID, letter_ids)}"

    # What ON CONFLICT would find, so that a dry run can foretell it.
    has_rival = (
        f"EXISTS (SELECT FROM {jobs} AS rival WHERE name = job.source_name\n"
        "  AND (policy IN ('short', 'stately') AND state = 'created' OR policy = 'exclusive' AND state <= 'active')\n"
        "  AND coalesce(singleton_key, '') = coalesce(job.singleton_key, ''))"
    )

    def insert(also: str) -> str:
        return (
            f"INSERT INTO {jobs} (id, name, keep_until, {copied},\n  {inherited})\n"
            f"SELECT source_id, name, now() + retention_seconds * interval '1s', {copied},\n  {inherited}\n"
            f"FROM {layout.name_of('queue')} JOIN (\n"
            f"  SELECT source_name, source_id, {copied} FROM {jobs} AS letter\n"
            f"  WHERE {these}{also}\n  FOR UPDATE) AS letter ON name = source_name\n"
            "ON CONFLICT DO NOTHING"
        )

    return JobChange(
        statements.changed_jobs(layout, "letter"),
        f"{these} AND source_name IN (SELECT name FROM {layout.name_of('queue')})\n"
        f"AND {_original(layout, 'true')} IS NULL AND NOT {has_rival}",
        lambda also: _then_remove_letters(layout, queue, insert(also)),
        also_changes="ARRAY[source_name, source_id::text]",
    )


def clear(layout: Layout, queue: str, added_before: datetime) -> JobChange:
    """An original that is waiting or running gets a new letter if it fails again."""
    where = f"{_waits(queue, added_before)}\nAND " + _original(layout, "state <> 'failed'")
    letters = statements.changed_jobs(layout, "letter")
    return JobChange(letters, where, lambda also: statements.change(layout, Action.REMOVE, where + also))


def _original(layout: Layout, value: str) -> str:
    return (
        f"(SELECT {value} FROM {layout.name_of('job')} AS original\n"
        "  WHERE (name, id) = (job.source_name, job.source_id))"
    )


def _waits(queue: str, added_before: datetime | None) -> str:
    is_old = f" AND created_on <= {literal(added_before)}" if added_before else ""
    return f"name = {literal(queue)} AND state < 'active'{is_old}"


def _then_remove_letters(layout: Layout, queue: str, send: str) -> str:
    """One statement, so that a letter goes only if its job was sent."""
    which = f"name = {literal(queue)} AND state < 'active' AND (source_name, source_id) IN (TABLE sent)"
    return f"WITH sent AS ({send} RETURNING name, id)\n{statements.change(layout, Action.REMOVE, which)}"
