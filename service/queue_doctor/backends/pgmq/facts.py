"""Where PGMQ's facts differ from the reader's own."""

from collections.abc import Sequence
from dataclasses import replace

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question, no_read, sample_ids
from queue_doctor.backends.reader.jobs import jobs_in
from queue_doctor.backends.reader.queues import QUEUES
from queue_doctor.backends.reader.running import REDELIVERIES, RUNNING
from queue_doctor.backends.reader.slices import FAILING_SLICES, WAITING_SLICES
from queue_doctor.backends.reader.tasks import RUNNING_TASKS
from queue_doctor.db.sql import bound, epoch, optional_time
from queue_doctor.model.failures import Failures
from queue_doctor.model.queues import Redelivered, Redeliveries, Retention
from queue_doctor.model.runs import FailingTasks
from queue_doctor.model.slices import Slices
from queue_doctor.model.snapshot import Sections

NO_FAILURES = (Failures, FailingTasks, Retention)
WHY_NO_FAILURES = "PGMQ records no failures. Messages that are read again and again are reported as poison-job."
CROWD = 20
"""When this many messages have each been read twice in vain, no higher count is waited for."""
FEWEST_IN_A_STREAK = 10
_MOST_IDS = 10


def _among(fact: Fact, phases: Sequence[Phase], where: str) -> Fact:
    """One of the reader's facts, about other messages than those in flight."""

    def ask(question: Question) -> Ask | None:
        usual = fact.ask(question)
        return usual and replace(usual, pools=[replace(pool, phases=phases, where=where) for pool in usual.pools])

    return replace(fact, ask=ask)


_CLAIMS = _among(RUNNING, [Phase.WAITING, Phase.RUNNING], "attempts > 0 AND (is_running OR due_at <= now())")
"""A claim that has run out is all that a dead consumer leaves, though its message counts as due."""
_RUNS = _among(RUNNING_TASKS, [Phase.RUNNING], "is_as_read")
"""After set_vt() a message may as well be backing off."""


def _parse_rereads(question: Question, answers: Answers) -> Sections:
    found = REDELIVERIES.parse(question, answers)[Redeliveries]
    assert isinstance(found, Redeliveries)
    # With a long timeout, a queue in which everything fails would take hours to reach the threshold.
    groups = [replace(group, is_past_limit=group.count >= CROWD) for group in found.groups]
    return {Redeliveries: Redeliveries(groups)}


def _ask_archived(question: Question) -> Ask:
    """A consumer that gives up on every message leaves the queue empty, and only this in the archive. Ids that lie
    far apart are those of a few failures among successes that were deleted."""
    start = bound(question.plan.window_start)
    columns = "id attempts created_at finished_at"
    archived = jobs_in(question.system, Phase.COMPLETED, columns, since=start, queues="name")
    select = f"""
        SELECT name AS queue, count(*) AS jobs, max(attempts) - 1 AS starts, {epoch("min(created_at)")} AS since,
               {sample_ids("finished_at DESC, id", _MOST_IDS)} AS ids
        FROM ({question.system.queues}) AS known,
             LATERAL (SELECT * FROM {archived} AS job ORDER BY finished_at DESC LIMIT {CROWD}) AS latest
        GROUP BY 1 HAVING count(*) >= {FEWEST_IN_A_STREAK} AND min(attempts) > 2 AND max(id) - min(id) < 5 * count(*)
    """
    return Ask({"streaks": select})


def _add_archived(question: Question, answers: Answers) -> Sections:
    streaks = [
        Redelivered(
            queue=row["queue"],
            count=row["jobs"],
            most_starts=row["starts"],
            is_past_limit=row["jobs"] >= CROWD,
            is_still_queued=False,
            since=optional_time(row["since"]),
            sample_ids=row["ids"],
            may_have_succeeded=True,
        )
        for row in answers["streaks"]
    ]
    return {Redeliveries: Redeliveries([*question.found[Redeliveries].groups, *streaks])}


def facts_for(names: Sequence[str], *, is_dated: bool) -> list[Fact]:
    known = {"queues": [{"name": name} for name in names]}
    return [
        replace(QUEUES, ask=no_read, parse=lambda question, _answers: QUEUES.parse(question, known)),
        _CLAIMS,
        *[_RUNS] * is_dated,
        replace(REDELIVERIES, parse=_parse_rereads),
        Fact("the latest archived messages", [Redeliveries], _ask_archived, _add_archived, uses=[Redeliveries]),
        # No failures can be contrasted, but a backlog can.
        replace(FAILING_SLICES, ask=no_read, parse=lambda _question, _answers: {Slices: Slices()}, after=()),
        WAITING_SLICES,
    ]
