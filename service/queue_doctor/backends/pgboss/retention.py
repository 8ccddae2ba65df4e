"""The unfinished jobs that retention is about to delete, and the queues in which no job is left."""

from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss.layout import INTERNAL_PREFIX, Layout
from queue_doctor.backends.reader.counts import Counted
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question, sample_ids, seconds_between
from queue_doctor.backends.reader.jobs import is_in
from queue_doctor.db.sql import epoch, time_of
from queue_doctor.model.queues import EmptyQueues, JobCounts, Queues
from queue_doctor.model.snapshot import Sections
from queue_doctor.model.storage import ExpiringUnrun, LapsingWork


def _ask(question: Question) -> Ask | None:
    counted = question.found[Counted]
    queues = {row["queue"] for row in counted.waiting if row["is_lapsing"]} - {*counted.dead_letter_queues}
    if not (queues := {queue for queue in queues if not queue.startswith(INTERNAL_PREFIX)}):
        return None
    # A retry moves start_after, and before 12.40 leaves keep_until where it was.
    kept_from = "CASE WHEN state = 'retry' OR keep_until < start_after THEN created_on ELSE start_after END"
    select = f"""
        SELECT name, keep_until < start_after AND start_after > now() AS is_before_due, count(*) AS jobs,
               min(ARRAY[{epoch("keep_until")}, {seconds_between(kept_from, "keep_until")}]) AS first,
               {sample_ids("keep_until, id")} AS ids
        FROM {question.layout.name_of("job")} WHERE {is_in("name", queues)} AND {job.is_lapsing("now()")} GROUP BY 1, 2
    """
    return Ask({"lapsing": select})


def _parse(_question: Question, answers: Answers) -> Sections:
    groups = [
        ExpiringUnrun(
            queue=row["name"],
            jobs=row["jobs"],
            first_deletion_at=time_of(row["first"][0]),
            kept_seconds=max(0, float(row["first"][1])),
            is_before_due=row["is_before_due"],
            sample_ids=row["ids"],
        )
        for row in answers["lapsing"]
    ]
    return {LapsingWork: LapsingWork(groups)}


def _ask_empty(question: Question) -> Ask | None:
    if not (idle := question.found[Queues].by_name.keys() - question.found[JobCounts].by_queue.keys()):
        return None
    # The ORDER BY holds the planner to the primary key: EXISTS may scan the table once per queue.
    layout = Layout(question.schema)
    first_job = f"SELECT true FROM {layout.all_jobs()} WHERE name = queue.name ORDER BY name, id LIMIT 1"
    select = f"""
        SELECT name, {epoch("created_on")} AS registered_at FROM {layout.name_of("queue")} AS queue
        WHERE {is_in("name", idle)} AND ({first_job}) IS NULL
    """
    return Ask({"empty": select})


def _parse_empty(_question: Question, answers: Answers) -> Sections:
    return {EmptyQueues: EmptyQueues({row["name"]: time_of(row["registered_at"]) for row in answers["empty"]})}


EMPTY_QUEUES = Fact("the empty queues", [EmptyQueues], _ask_empty, _parse_empty, after=[Queues, JobCounts])
LAPSING = Fact("the jobs that retention will delete", [LapsingWork], _ask, _parse, after=[Counted])
