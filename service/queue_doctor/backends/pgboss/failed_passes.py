"""Supervisor passes that begin and do not finish. pg-boss stamps a queue before the work, so the stamps look fresh."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.backends.pgboss.workers import TELLING_LEFTOVERS, reclaimable_from
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question
from queue_doctor.backends.reader.jobs import is_in
from queue_doctor.backends.reader.queues import QueueRows
from queue_doctor.db.sql import Row, bound
from queue_doctor.model.maintenance import FailedPasses, Maintenance
from queue_doctor.model.queues import ActiveJobs, Queues
from queue_doctor.model.snapshot import Section, Sections
from queue_doctor.model.storage import Leftovers
from queue_doctor.text import prose

_MARGIN = timedelta(minutes=2)
"""Work that was due this long before a pass began cannot have been too new for it."""


@dataclass(frozen=True)
class _LookedFor(Section):
    title = "passes that do not finish"


def _passed_over(question: Question) -> tuple[Mapping[str, datetime], Mapping[str, datetime]]:
    """By queue, since when expired jobs and old jobs have been due, if a pass has begun since."""
    found, queues = question.found, question.found[Queues].by_name
    # A pass ends at a queue whose table is missing, and never stamps those that come after it.
    fatal = [queues[name].supervised_at for name in _without_table(question)]

    def is_missed(name: str, due: datetime) -> bool:
        stamps = [queues[name].supervised_at, *fatal] if name in queues else []
        return any(stamp and stamp > due + _MARGIN for stamp in stamps)

    def earliest(work: list[tuple[str, datetime | None]]) -> Mapping[str, datetime]:
        return dict(sorted(((name, due) for name, due in work if due and is_missed(name, due)), reverse=True))

    leftovers = found.get(Leftovers)
    groups = [group for group in (leftovers.groups if leftovers else ()) if group.jobs >= TELLING_LEFTOVERS]
    return (
        earliest([(cohort.queue, reclaimable_from(cohort)) for cohort in found[ActiveJobs].cohorts]),
        earliest([(group.queue, group.overdue_since) for group in groups]),
    )


def _without_table(question: Question) -> list[str]:
    return [name for name, row in question.found[QueueRows].by_name.items() if row["table"] and not row["table_id"]]


def _ask(question: Question) -> Ask | None:
    """The jobs are looked for again: the counts may be old, or from just before a pass that did its work."""
    expired, old = _passed_over(question)
    if not expired and not old:
        return None
    layout = Layout(question.schema)
    jobs, queues = layout.name_of("job"), layout.name_of("queue")
    # Naming the jobs turns a pass over each queue into a probe of the primary key.
    overdue = (
        each
        for each in question.found[ActiveJobs].cohorts
        if each.queue in expired and reclaimable_from(each) == expired[each.queue]
    )
    ids = bound([job_id for cohort in overdue for job_id in cohort.sample_ids])
    is_expired = f"id = ANY ({ids}::uuid[]) AND state = 'active' AND {job.is_stuck(layout, 'now()', '1', '0')}"
    is_uncounted = "false"
    if layout.schema.has("queue", "monitor_claim_on") and layout.schema.has("version", "monitor_backoff_on"):
        is_uncounted = (
            "monitor_claim_on > coalesce(monitor_on, created_on) + interval '2min' AND NOT EXISTS "
            f"(SELECT FROM {layout.name_of('version')} WHERE monitor_backoff_on > monitor_on)"
        )
    selects = {
        name: f"SELECT name, {is_uncounted} AS is_uncounted FROM {queues} AS queue WHERE {is_in('name', names)} "
        f"AND (SELECT true FROM {jobs} WHERE name = queue.name AND {test} LIMIT 1)"
        for name, names, test in (
            ("expired", expired, is_expired),
            ("old", old, f"deletion_seconds > 0 AND {job.is_leftover('now()')}"),
        )
        if names
    }
    tables = (
        f"SELECT oid FROM pg_catalog.pg_class WHERE relnamespace = {layout.oid} "
        f"AND (relname = 'job' OR relname IN (SELECT {layout.partition_name}::name FROM {queues}))"
    )
    selects["obstacles"] = f"""
        SELECT conname::text AS name, conrelid::regclass::text AS owner, confdeltype::text AS kind
        FROM pg_catalog.pg_constraint WHERE confrelid IN ({tables}) AND confdeltype IN ('a', 'r') AND conparentid = 0
        UNION ALL SELECT tgname::text, NULL, 'trigger' FROM pg_catalog.pg_trigger
        WHERE tgrelid IN ({tables}) AND NOT tgisinternal AND tgenabled <> 'D' AND tgtype & 12 > 0 ORDER BY 3, 1
    """
    return Ask(selects)


def _parse(question: Question, answers: Answers) -> Sections:
    expired, old = _passed_over(question)
    if not (rows := [*answers["expired"], *answers["old"]]):
        return {_LookedFor: _LookedFor()}
    times = [expired[row["name"]] for row in answers["expired"]] + [old[row["name"]] for row in answers["old"]]
    failed = FailedPasses(
        since=min(times),
        leaves_stuck_jobs=bool(answers["expired"]),
        leaves_old_jobs=bool(answers["old"]),
        cause=_cause(question, rows, answers),
    )
    maintenance = question.found[Maintenance]
    sweeps = [replace(sweep, failed_passes=failed) for sweep in maintenance.sweeps]
    return {Maintenance: replace(maintenance, sweeps=sweeps), _LookedFor: _LookedFor()}


def _cause(question: Question, queues: list[Row], answers: Answers) -> str | None:
    if missing := _without_table(question):
        return f"a queue's table, {prose.name(question.found[QueueRows].by_name[missing[0]]['table'])}, is missing"
    if any(queue["is_uncounted"] for queue in queues):
        return "its first step, counting the jobs, fails, as under a statement timeout"
    for each in answers["obstacles"]:
        if each["kind"] == "trigger":
            return f"the trigger {prose.name(each['name'])} on the job table fails"
        # Failing a job deletes its row and puts it back, which only RESTRICT forbids.
        if each["kind"] == "r" or not answers["expired"]:
            return f"the foreign key {prose.name(each['name'])} of {prose.name(each['owner'])} forbids deleting jobs"
    return None


FAILED_PASSES = Fact(
    "the supervisor's unfinished work",
    [_LookedFor],
    _ask,
    _parse,
    after=[Maintenance, Queues, QueueRows, ActiveJobs],
    improves=[Maintenance],
)
