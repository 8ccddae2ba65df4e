"""What the reader cannot know of the bus: its revision, its dead letters, and what keeps its recovery from working."""

from dataclasses import dataclass, replace
from datetime import datetime

from queue_doctor.backends.cortex import expressions as message
from queue_doctor.backends.cortex.expressions import DEAD_LETTER_HOURS, PENDING_HOURS
from queue_doctor.backends.cortex.revision import Revision, revision_of
from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.reader.backlog import LastCompleted, served_queues
from queue_doctor.backends.reader.error_groups import error_key
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Pool, Question, Size, error_of, no_read, sample_ids
from queue_doctor.backends.reader.queues import QueueRows
from queue_doctor.db.sql import bound, epoch, optional_time, time_of
from queue_doctor.model.backlog import Backlogs, DeadLetterBox, DeadLetters
from queue_doctor.model.maintenance import Drift, Drifts, Maintenance, SweepBlocker
from queue_doctor.model.queues import JobCounts, Queues
from queue_doctor.model.snapshot import Sections
from queue_doctor.model.traffic import Traffic
from queue_doctor.text import prose

_ERRORS_READ_PER_BOX = 500
# With what follows if it is missing. The bus's other functions are conveniences.
FUNCTIONS = {
    "send": "Producers cannot send messages.",
    "read": "Consumers cannot take messages, in any queue.",
    "archive": "A consumer cannot archive a message that it has handled, so the work is done again.",
    "requeue": "A consumer cannot hand back a message that failed, so it waits for its timeout.",
    "recover_timeouts": "Nothing takes back the messages of dead consumers, in any queue.",
}
_STOPS_WORK = "read"


@dataclass(frozen=True, kw_only=True)
class StrandedMessages(Drift):
    """Messages in a state that this revision no longer uses. The drift's subject is that state."""

    as_of: datetime


def _ask_functions(question: Question) -> Ask | None:
    """The fact does not list pg_proc among its `calls`, since without it the revision still has its defaults."""
    if question.layout.refused("pg_proc"):
        return None
    select = f"""
        SELECT proname AS name, CASE WHEN proname = 'recover_timeouts' THEN prosrc END AS source
        FROM pg_catalog.pg_proc WHERE pronamespace = {question.layout.oid}
    """
    return Ask({"functions": select})


def _parse_functions(question: Question, answers: Answers) -> Sections:
    rows, queues = answers["functions"], dict(question.found[Queues].by_name)
    present = {row["name"] for row in rows}
    revision = revision_of([row["source"] for row in rows if row["source"] is not None], present)
    for name, row in question.found[QueueRows].by_name.items():
        if row["is_dlq"] and revision.may_delete:
            queues[name] = replace(queues[name], keep_waiting_seconds=DEAD_LETTER_HOURS * 3600)
    return {Revision: revision, Queues: Queues(queues), Drifts: question.layout.refused("pg_proc") or _missing(present)}


def _missing(present: set[str]) -> Drifts:
    """The bus records no version, so only absences and strays show."""
    # With none at all this is a copy of the tables, as on a logical replica, where nothing is meant to run.
    missing = [
        Drift("missing", f"{name}()", f"the bus's function {name}() is missing", effect, stops_work=name == _STOPS_WORK)
        for name, effect in FUNCTIONS.items()
        if name not in present and FUNCTIONS.keys() & present
    ]
    return Drifts(missing)


def _ask_stranded(question: Question) -> Ask:
    messages = question.layout.name_of("messages")
    stranded = f"SELECT state, count(*) AS messages FROM {messages} WHERE {message.IS_STRANDED} GROUP BY 1 ORDER BY 1"
    return Ask({"stranded": stranded})


def _with_stranded(question: Question, answers: Answers) -> Sections:
    stranded = [
        StrandedMessages(
            "stranded_jobs",
            row["state"],
            f'the bus holds {prose.plural(row["messages"], "message")} in the state "{row["state"]}", '
            f"which it never delivers",
            "The table allows that state, but no function writes or reads it, so something else set it. Such a "
            "message is never handed out, recovered or dead-lettered.",
            as_of=question.plan.now,
        )
        for row in answers["stranded"]
    ]
    return {Drifts: Drifts([*question.found[Drifts].found, *stranded])}


def _ask_dead_letters(_question: Question) -> Ask:
    select = f"""
        SELECT queue, count(*) AS messages, {epoch("min(deleted_at)")} AS first_deletion_at,
               {epoch("min(finished_at)")} AS oldest_at, {epoch("max(finished_at)")} AS newest_at,
               {sample_ids("created_at, id")} AS ids
        FROM dead_letters GROUP BY 1
    """
    commonest = f"""
        SELECT DISTINCT ON (queue) queue, min(error) AS error
        FROM (SELECT queue, error, count(*) AS messages
              FROM (SELECT *, count(*) OVER (PARTITION BY queue) AS in_box FROM dead_letters WHERE error <> '') AS dead
              WHERE uuid_hash(id) % greatest(1, in_box / {_ERRORS_READ_PER_BOX}) = 0 GROUP BY 1, 2) AS worded
        GROUP BY queue, {error_key("error")} ORDER BY queue, sum(messages) DESC, 2
    """
    pool = Pool("dead_letters", [Phase.FAILED], "queue id created_at finished_at deleted_at error", size=Size.STORM)
    return Ask({"boxes": select, "commonest": commonest}, [pool])


def _parse_dead_letters(question: Question, answers: Answers) -> Sections:
    commonest = {row["queue"]: error_of(row) for row in answers["commonest"]}
    boxes = [
        DeadLetterBox(
            queue=row["queue"],
            count=row["messages"],
            oldest_at=time_of(row["oldest_at"]),
            newest_at=time_of(row["newest_at"]),
            first_deletion_at=optional_time(row["first_deletion_at"]) if question.found[Revision].may_delete else None,
            commonest_error=commonest.get(row["queue"]),
            sample_ids=row["ids"],
        )
        for row in answers["boxes"]
    ]
    return {DeadLetters: DeadLetters(boxes)}


def _ask_blockers(_question: Question) -> Ask:
    select = f"""
        SELECT queue, count(*) AS messages, {epoch("min(blocks_at)")} AS blocks_from,
               {sample_ids("blocks_at, id")} AS ids
        FROM blockers GROUP BY 1
    """
    return Ask({"blockers": select}, [Pool("blockers", [Phase.RUNNING], "queue id blocks_at", "blocks_at IS NOT NULL")])


def _parse_blockers(question: Question, answers: Answers) -> Sections:
    is_needed = question.found[Revision].needs_dead_letter_queue
    blockers = [
        SweepBlocker(row["queue"], row["messages"], time_of(row["blocks_from"]), row["ids"], is_certain=bool(is_needed))
        for row in answers["blockers"]
        if is_needed is not False
    ]
    return {Maintenance: Maintenance(blockers=blockers)}


def _ask_requeues(question: Question) -> Ask | None:
    """Only a consumer gives a reason for a failure, so one shows that the queue was being read."""
    if not served_queues(question):
        return None
    revision = question.found[Revision]
    # But recovery may move an old pending message long after its consumer died, and keeps the reason that it had.
    may_be_swept = f"""{revision.may_move_pending} AND is_dead AND NOT {message.HAS_FAILED_AS_DEAD_LETTER}
        AND visible_after > enqueued_at + interval '{PENDING_HOURS} hours'"""
    # A sweep stamps all that it moves with one time, and the next is minutes later. Two close times are a consumer's.
    select = f"""
        SELECT queue, {epoch("max(at)")} AS at FROM (
            SELECT *, at - lag(at) OVER (PARTITION BY queue, may_be_swept ORDER BY at) AS gap FROM (
                SELECT coalesce(came_from, queue_name) AS queue, visible_after AS at, {may_be_swept} AS may_be_swept
                FROM {question.system.source}
                WHERE {message.IS_LIVE} AND (is_dead OR retry_count > 0) AND visible_after <= now()
                  AND NOT {message.HAS_NO_REASON} AND error <> ALL ({bound(revision.own_errors)})) AS failed) AS spaced
        WHERE NOT may_be_swept OR gap > '0' AND gap < '50 seconds' GROUP BY 1
    """
    return Ask({"requeues": select})


def _with_requeues(question: Question, answers: Answers) -> Sections:
    backlogs, requeued_at = question.found[Backlogs], {row["queue"]: time_of(row["at"]) for row in answers["requeues"]}

    def latest(*times: datetime | None) -> datetime | None:
        return max(filter(None, times), default=None)

    entries = [
        replace(backlog, last_taken_at=latest(backlog.last_taken_at, requeued_at.get(backlog.queue)))
        for backlog in backlogs.entries
    ]
    return {Backlogs: Backlogs(entries, latest(backlogs.last_taken_anywhere_at, *requeued_at.values()))}


def _only_if_archiving(question: Question, _answers: Answers) -> Sections:
    """A queue that has archived nothing lately may have consumers that delete, which leaves no trace to count."""
    recently, last = question.plan.now - question.plan.long_wait, question.found[LastCompleted].by_queue
    paces = question.found[Traffic].by_queue
    return {
        Traffic: Traffic({queue: pace for queue, pace in paces.items() if queue in last and last[queue] >= recently})
    }


FACTS = (
    Fact("the bus's functions", [Revision, Drifts], _ask_functions, _parse_functions, uses=[Queues], improves=[Queues]),
    Fact("the dead letters", [DeadLetters], _ask_dead_letters, _parse_dead_letters, uses=[Revision]),
    Fact("what blocks recovery", [Maintenance], _ask_blockers, _parse_blockers, uses=[Revision]),
    Fact("the stray messages", [Drifts], _ask_stranded, _with_stranded, uses=[Drifts], is_slow_moving=True),
    Fact(
        "the requeued messages", [Backlogs], _ask_requeues, _with_requeues, after=[JobCounts, Revision], uses=[Backlogs]
    ),
    Fact(
        "the archiving queues", [Traffic], no_read, _only_if_archiving, after=[JobCounts], uses=[Traffic, LastCompleted]
    ),
)
